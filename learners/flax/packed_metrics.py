"""Packs a step's metrics into two arrays of fixed size, for a `TrainState` to hold.

A dict would gain the loss function's own metrics in the first step. That change of structure would cost a second
compilation, and break `scan`, `out_shardings` and restoring into a new TrainState.

The *fixed* metrics are those that the plan names, and each has its place in the array of values. After them come
`_FREE_SLOTS` places for *named* metrics, whose names are stored as bytes in the second array. The loss function's
metrics get these places first. Those that remain go to the leaves that caused a skip, and to scheduled values.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from learners.core.gradients.accumulation import groups_of
from learners.core.plan import Plan
from learners.core.update import metrics as core_metrics
from learners.errors import ConfigError
from learners.variables.learner_state import LearnerState

_FREE_SLOTS = 64
_NAME_BYTES = 2048
_NO_LOSS = b"\xff"
"""The last byte of the names, after an update that was given no loss. UTF-8 has no such byte."""
_DERIVED = ("skip_reason", "total_skips", "updated")
"""The metrics that need no free slot, since they follow from the fixed ones and the state."""


@dataclasses.dataclass(frozen=True)
class _Hint:
    """A static copy of the names, for traced code, which cannot read their array.

    All hints are equal, so that the structure of the pytree stays the same.
    """

    names: bytes = dataclasses.field(default=bytes(_NAME_BYTES), compare=False, repr=False)


class PackedMetrics(struct.PyTreeNode):
    """The metrics of one step, in two arrays of fixed size."""

    values: jax.Array
    """The fixed metrics in the plan's order, then the named ones. The place of `skipped` holds the skip's reason."""
    names: jax.Array | np.ndarray
    """The names of the named metrics, in UTF-8, each ended by a zero."""
    hint: _Hint = struct.field(pytree_node=False, default=_Hint())

    @classmethod
    def pack(cls, state: LearnerState, metrics: Mapping[str, ArrayLike]) -> Self:
        """Packs the metrics of the step that gave this state."""
        names = _names_for_free_slots(state.plan, metrics)
        if "loss" in metrics:
            encoded_names = _encode(names).ljust(_NAME_BYTES, b"\0")
        else:
            encoded_names = _encode(names).ljust(_NAME_BYTES - 1, b"\0") + _NO_LOSS

        to_store = {"loss": 0, **metrics, "skipped": metrics["skip_reason"]}
        values = jnp.array([to_store[name] for name in _fixed_names(state.plan) + names], state.plan.real)
        values = jnp.pad(values, (0, _FREE_SLOTS - len(names)))
        return cls(values, np.frombuffer(encoded_names, np.uint8), _Hint(encoded_names))

    @classmethod
    def blank(cls, state: LearnerState) -> Self:
        """Returns all zeros, which say that no step has measured anything."""
        # Made from the step, the zeros lie on its devices, and have its axes if the state is batched.
        zero = jnp.expand_dims(state.step * 0, -1)
        size = len(_fixed_names(state.plan)) + _FREE_SLOTS
        values = jnp.repeat(zero.astype(state.plan.real), size, axis=-1)
        names = jnp.repeat(zero.astype(jnp.uint8), _NAME_BYTES, axis=-1)
        return cls(values, names)

    def unpack(self, state: LearnerState) -> dict[str, Any]:
        """Returns the metrics by name, all as floats. They are on the host, unless they are traced."""
        values = _to_host(self.values)
        name_bytes = _to_host(self.names).reshape(-1, _NAME_BYTES)[0]  # the members of a batch have the same names
        stored = self._read_values(state.plan, values, name_bytes)

        skip_reason = stored["skipped"]
        step = _to_host(state.step)
        accumulating_calls = sum(_to_host(group.waited) for group in groups_of(state.learners))
        counts = {
            "skipped": skip_reason != 0,
            "skip_reason": skip_reason,
            "consecutive_skips": _to_host(state.consecutive_skips),
            "total_skips": step - _to_host(state.applied) - accumulating_calls,
        }

        # After `create`, a restore or `with_state` nothing has been measured, and a loss of 0 would pass for the best.
        is_blank = ~(values.any(axis=-1) | name_bytes.any())
        where = jnp.where if isinstance(is_blank, jax.core.Tracer) else np.where
        measured = {name: where(is_blank, np.nan, value)[()] for name, value in stored.items() if name != "updated"}

        is_updated = (skip_reason == 0) & (step > 0)  # under `accumulate`, a stored value takes its place
        metrics = {"updated": is_updated} | stored | measured | counts
        return {name: value.astype(values.dtype) for name, value in metrics.items()}

    def _read_values(
        self, plan: Plan, values: jax.Array | np.ndarray, name_bytes: jax.Array | np.ndarray
    ) -> dict[str, Any]:
        """Returns the stored values by name. A loss that the update was not given is left out, or if traced is NaN."""
        is_traced = isinstance(name_bytes, jax.core.Tracer)
        encoded_names = self.hint.names if is_traced else name_bytes.tobytes()
        names = _decode(encoded_names)
        # `[()]` makes a scalar of a NumPy array without axes.
        stored = {name: values[..., index][()] for index, name in enumerate(_fixed_names(plan) + names)}
        if is_traced:
            # The compiled function may later be given the metrics of another loss, which the hint does not describe.
            is_hint_current = jnp.all(name_bytes == np.frombuffer(encoded_names, np.uint8))
            for name in names:
                stored[name] = jnp.where(is_hint_current, stored[name], jnp.nan)
            has_loss = name_bytes[-1] == 0
            stored["loss"] = jnp.where(has_loss, stored["loss"], jnp.nan)
        elif encoded_names.endswith(_NO_LOSS):
            del stored["loss"]
        return stored


def _fixed_names(plan: Plan) -> list[str]:
    return ["loss", *core_metrics.names(plan)]


def _names_for_free_slots(plan: Plan, metrics: Mapping[str, ArrayLike]) -> list[str]:
    """Returns the names of the loss function's metrics, and of as many of the learner's optional ones as still fit."""
    optional_names = core_metrics.further_names(plan)
    names = sorted(metrics.keys() - {*_fixed_names(plan), *optional_names, *_DERIVED})
    size = len(_encode(names))
    if len(names) > _FREE_SLOTS or size > _NAME_BYTES:
        raise ConfigError(
            f"A TrainState holds up to {_FREE_SLOTS} metrics of your own, named in {_NAME_BYTES} bytes. "
            "`learner.step` returns any number."
        )
    for name in optional_names:
        new_size = size + len(_encode([name]))
        if len(names) < _FREE_SLOTS and new_size < _NAME_BYTES:  # the last byte is kept for `_NO_LOSS`
            names.append(name)
            size = new_size
    return names


def _encode(names: list[str]) -> bytes:
    return "".join(f"{name}\0" for name in names).encode()


def _decode(encoded_names: bytes) -> list[str]:
    text = encoded_names.removesuffix(_NO_LOSS).decode()
    return [name for name in text.split("\0") if name]


def _to_host(array: ArrayLike) -> jax.Array | np.ndarray:
    """Returns an array as a NumPy array, unless it is traced. Of one that is split between hosts, this host's part."""
    if isinstance(array, jax.core.Tracer):
        return array
    if not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    values = np.zeros(array.shape, array.dtype)
    is_local = np.zeros(array.shape, bool)
    for shard in array.addressable_shards:
        values[shard.index] = shard.data
        is_local[shard.index] = True
    local_indices = [np.unique(indices) for indices in is_local.nonzero()]  # along each axis
    return values[np.ix_(*local_indices)]
