"""Notices batch statistics that were loaded into an NNX model after its Optimizer was made.

`Optimizer.update` runs after the forward pass has overwritten the statistics, so it keeps a copy to put back. A load
leaves that copy behind, and NNX tells nobody. Only the values show it: no batch could have moved them so far.
"""

import weakref
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from learners.errors import ConfigError, listing
from learners.plan import Flat, Key, label
from learners.variables.containers import Variables
from learners.variables.modules import joined

# A batch's mean is not expected so many deviations away: by the old statistics, and by the batch's own.
_OLD_DEVIATIONS = 20
_BATCH_DEVIATIONS = 4


class Watch:
    """Knows the model and its Optimizer as they are outside `jit`. All watches are equal, so none recompiles."""

    def __init__(self, model: nnx.Module | None = None, optimizer: nnx.Pytree | None = None) -> None:
        self._references: list[weakref.ref[Any]] = [weakref.ref(x) for x in (model, optimizer) if x is not None]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Watch)

    def __hash__(self) -> int:
        return 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Watch, ()

    def end(self) -> None:
        self._references = []

    def loaded(self) -> list[Key]:
        """The running means of the BatchNorm layers in training mode that have been loaded since the copy was made."""
        alive = [x for reference in self._references if (x := reference()) is not None]
        if len(alive) < 2:
            return []
        model, optimizer = alive
        old, found = Variables(optimizer._accepted.get_value()).leaves, []
        for path, module in nnx.iter_modules(model):
            is_training = isinstance(module, nnx.BatchNorm) and not module.use_running_average
            if is_training and _was_loaded(module, path, old):
                found.append(_key(path, "mean"))
        return found


def refuse(loaded: list[Key]) -> None:
    if loaded:
        raise ConfigError(
            f"{listing(map(label, loaded))} seem to have been loaded after the Optimizer was made, and `update` would "
            "put the earlier statistics back. Call `optimizer.sync(model)` before the first forward pass and after any "
            "load, or use `train_step`."
        )


def _key(path: tuple[object, ...], name: str) -> Key:
    return "batch_stats", joined((*path, name))


def _was_loaded(norm: Any, path: tuple[object, ...], old: Flat) -> bool:
    values = old.get(_key(path, "mean")), old.get(_key(path, "var")), norm.mean.get_value(), norm.var.get_value()
    if norm.momentum == 1 or not all(map(_is_concrete, values)):
        return False
    with jax.ensure_compile_time_eval():
        old_mean, old_var, mean, var = (jnp.asarray(x, jnp.float32) for x in values)
        # The batch that one forward pass would have needed, to get from the old statistics to these.
        batch_gap = abs(mean - old_mean) / (1 - norm.momentum)
        batch_var = (var - norm.momentum * old_var) / (1 - norm.momentum)
        is_impossible = batch_var < -old_var
        is_far = batch_gap**2 > jnp.maximum(_OLD_DEVIATIONS**2 * old_var, _BATCH_DEVIATIONS**2 * batch_var)
        return bool(jnp.any(is_impossible | is_far) & jnp.all(jnp.isfinite(batch_var)))


def _is_concrete(value: Any) -> bool:
    if isinstance(value, jax.Array):
        return not isinstance(value, jax.core.Tracer) and not value.is_deleted()
    return value is not None and not isinstance(value, jax.ShapeDtypeStruct)
