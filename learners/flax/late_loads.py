"""Notices batch statistics that were loaded into an NNX model after its Optimizer was made.

`Optimizer.update` runs after the forward pass has overwritten the statistics, so the Optimizer keeps a copy to put
back. A load makes that copy stale, and NNX tells nobody. Only the values show it: the copy still holds a new
BatchNorm's zeros and ones, and no single batch could have moved the statistics from there to where they are.
"""

import weakref
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from learners.core.plan import Flat, LeafKey, label
from learners.errors import ConfigError, listing
from learners.variables.modules import join_path

# A batch's mean is not expected so far from 0, both in absolute terms and in the batch's standard deviations.
_LARGEST_MEAN = 20
_LARGEST_DEVIATIONS = 4
_LEAST_VARIANCE = -0.1  # below 0, since recovering it from a running average magnifies rounding


def detect(model: nnx.Module, accepted: Flat) -> Flat:
    """Returns, for each statistic of a BatchNorm in training mode, whether it seems to have been loaded.

    `accepted` is the Optimizer's copy of the statistics. Those that it lacks are left out.
    """
    is_loaded = {}
    for parts, module in nnx.iter_modules(model, graph=True):
        if not isinstance(module, nnx.BatchNorm):
            continue
        is_updating = not module.use_running_average and module.momentum < 1
        if not is_updating:
            continue
        mean_key = ("batch_stats", join_path((*parts, "mean")))
        var_key = ("batch_stats", join_path((*parts, "var")))
        if mean_key in accepted and var_key in accepted:
            is_copy_initial = jnp.all(accepted[mean_key] == 0) & jnp.all(accepted[var_key] == 1)
            is_loaded[mean_key] = is_loaded[var_key] = is_copy_initial & _is_beyond_one_batch(module)
    return is_loaded


def _is_beyond_one_batch(norm: nnx.BatchNorm) -> jax.Array:
    """Returns whether it would take an implausible batch to get from zeros and ones to the layer's statistics."""
    batch_mean = jnp.float32(norm.mean[...]) / (1 - norm.momentum)
    batch_var = (jnp.float32(norm.var[...]) - norm.momentum) / (1 - norm.momentum)
    is_mean_far = batch_mean**2 > jnp.maximum(_LARGEST_MEAN**2, _LARGEST_DEVIATIONS**2 * batch_var)
    is_var_negative = batch_var < _LEAST_VARIANCE
    return jnp.any(is_mean_far | is_var_negative) & jnp.all(jnp.isfinite(batch_var))


class Watch:
    """Looks for a late load until the Optimizer's first `sync`.

    Only concrete values can raise an error, and under `jit` a method gets traced copies of the model and the Optimizer.
    So a watch keeps weak references to the originals. It is static metadata of the Optimizer, and all watches are
    equal, so that none causes a compilation.
    """

    def __init__(self, model: nnx.Module | None = None, optimizer: nnx.Pytree | None = None) -> None:
        self._originals: list[weakref.ref[Any]] = [weakref.ref(node) for node in (model, optimizer) if node is not None]
        self._has_ended = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Watch)

    def __hash__(self) -> int:
        return 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Watch, ()  # weak references cannot be pickled

    def end(self) -> None:
        self._has_ended = True

    def loaded_keys(self, model: Any, optimizer: Any) -> list[LeafKey]:
        """Returns the statistics that seem to have been loaded. Without concrete values to go by, there are none."""
        if self._has_ended:
            return []
        if not _is_concrete([model, optimizer]):
            originals = [reference() for reference in self._originals]
            if not originals or None in originals or not _is_concrete(originals):
                return []
            model, optimizer = originals
        with jax.ensure_compile_time_eval():
            is_loaded = detect(model, optimizer._accepted_statistics)
            return [key for key, flag in is_loaded.items() if flag]


def refuse(loaded_keys: list[LeafKey]) -> None:
    """Raises the error for a late load, if there are any such statistics."""
    if loaded_keys:
        raise ConfigError(
            f"{listing(map(label, loaded_keys))} seem to have been loaded after the Optimizer was made, and `update` "
            "would put the earlier statistics back. Call `optimizer.sync(model)` after any load and before the first "
            "forward pass, or use `train_step`."
        )


def _is_concrete(tree: object) -> bool:
    """Returns whether all arrays of the tree can be read: none is traced, abstract or donated."""
    for value in jax.tree.leaves(tree):
        if isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct):
            return False
        if isinstance(value, jax.Array) and value.is_deleted():
            return False
    return True
