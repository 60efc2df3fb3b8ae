"""Notices batch statistics that were loaded into an NNX model after its Optimizer was made.

`Optimizer.update` runs after the forward pass has overwritten the statistics, so it keeps a copy to put back. A load
leaves that copy behind, and NNX tells nobody. Only the values show it: the copy still holds a new BatchNorm's zeros and
ones, and no single batch could have moved the statistics from there to where they are.
"""

import weakref
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from learners.core.plan import Flat, LeafKey, label
from learners.errors import ConfigError, listing
from learners.variables.modules import joined

# A batch's mean is not expected so far from 0: in absolute terms, and in the batch's own deviations.
_LARGEST_MEAN = 20
_LARGEST_DEVIATIONS = 4
_LEAST_VARIANCE = -0.1  # below 0, since recovering it from a running average magnifies rounding


def find(model: nnx.Module, accepted: Flat) -> Flat:
    """For each statistic of a BatchNorm in training mode, whether it seems to have been loaded since `accepted`."""
    found = {}
    for path, module in nnx.iter_modules(model, graph=True):
        if isinstance(module, nnx.BatchNorm) and not module.use_running_average and module.momentum < 1:
            mean, var = (("batch_stats", joined((*path, name))) for name in ("mean", "var"))
            if mean in accepted and var in accepted:
                is_new = jnp.all(accepted[mean] == 0) & jnp.all(accepted[var] == 1)
                found[mean] = found[var] = is_new & _is_beyond_one_batch(module)
    return found


def _is_beyond_one_batch(norm: nnx.BatchNorm) -> jax.Array:
    """Judges the batch that one forward pass would have needed, to get from zeros and ones to these statistics."""
    batch_mean = jnp.float32(norm.mean[...]) / (1 - norm.momentum)
    batch_var = (jnp.float32(norm.var[...]) - norm.momentum) / (1 - norm.momentum)
    is_far = batch_mean**2 > jnp.maximum(_LARGEST_MEAN**2, _LARGEST_DEVIATIONS**2 * batch_var)
    return jnp.any(is_far | (batch_var < _LEAST_VARIANCE)) & jnp.all(jnp.isfinite(batch_var))


class Watch:
    """Lasts until the first `sync`. It knows the model outside `jit`, since only real values can raise an error.

    All watches are equal, so none causes a compilation.
    """

    def __init__(self, model: nnx.Module | None = None, optimizer: nnx.Pytree | None = None) -> None:
        self._outside: list[weakref.ref[Any]] = [weakref.ref(x) for x in (model, optimizer) if x is not None]
        self._is_over = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Watch)

    def __hash__(self) -> int:
        return 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Watch, ()

    def end(self) -> None:
        self._is_over = True

    def loaded(self, model: nnx.Module, optimizer: nnx.Pytree) -> list[LeafKey]:
        """The statistics that seem to have been loaded, as far as real values are at hand."""
        if self._is_over:
            return []
        outside = [reference() for reference in self._outside]
        pair: list[Any] = [model, optimizer] if _has_values([model, optimizer]) else outside
        if not pair or None in pair or not _has_values(pair):
            return []
        with jax.ensure_compile_time_eval():
            flags = find(pair[0], pair[1]._accepted)
            return [key for key, is_loaded in flags.items() if is_loaded]


def refuse(loaded: list[LeafKey]) -> None:
    if loaded:
        raise ConfigError(
            f"{listing(map(label, loaded))} seem to have been loaded after the Optimizer was made, and `update` would "
            "put the earlier statistics back. Call `optimizer.sync(model)` after any load and before the first forward "
            "pass, or use `train_step`."
        )


def _has_values(tree: object) -> bool:
    def is_real(value: object) -> bool:
        if isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct):
            return False
        return not (isinstance(value, jax.Array) and value.is_deleted())

    return all(map(is_real, jax.tree.leaves(tree)))
