"""The last step's metrics as a TrainState holds them."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from learners.errors import ConfigError
from learners.update import metrics as core_metrics
from learners.variables.state import LearnerState

_OWN_METRICS = 64
_NAME_BYTES = 2048
_NO_LOSS = b"\xff"
"""The last byte of the names, after an update that was given no loss. UTF-8 has no such byte."""


@dataclasses.dataclass(frozen=True)
class _Hint:
    """The names, for traced code, which cannot read their array. All hints are equal, so the structure stays."""

    names: bytes = dataclasses.field(default=bytes(_NAME_BYTES), compare=False, repr=False)


class PackedMetrics(struct.PyTreeNode):
    """Metrics in two arrays of fixed size.

    A dict would gain the loss function's own metrics in the first step. That change of structure would cost a
    second compilation, and break `scan`, `out_shardings` and restoring into a new TrainState.
    """

    values: jax.Array
    """The learner's metrics in the plan's order, then the loss function's. `skipped` holds the reason."""
    names: jax.Array | np.ndarray
    """The loss function's names in UTF-8, each ended by a zero."""
    hint: _Hint = struct.field(pytree_node=False, default=_Hint())

    @classmethod
    def of(cls, state: LearnerState, metrics: Mapping[str, ArrayLike]) -> Self:
        fixed = _fixed_names(state)
        own = sorted(metrics.keys() - {*fixed, "skip_reason", "total_skips"})
        text = "".join(f"{name}\0" for name in own).encode()
        if len(own) > _OWN_METRICS or len(text) > _NAME_BYTES:
            raise ConfigError(
                f"A TrainState holds up to {_OWN_METRICS} metrics of your own, named in {_NAME_BYTES} bytes. "
                "`learner.step` returns any number."
            )
        text = text.ljust(_NAME_BYTES, b"\0") if "loss" in metrics else _NO_LOSS.rjust(_NAME_BYTES, b"\0")
        metrics = {"loss": 0, **metrics, "skipped": metrics["skip_reason"]}
        values = jnp.array([metrics[name] for name in (*fixed, *own)], jnp.float32)
        return cls(jnp.pad(values, (0, _OWN_METRICS - len(own))), np.frombuffer(text, np.uint8), _Hint(text))

    @classmethod
    def blank(cls, state: LearnerState) -> Self:
        """Zeros, derived from the step so as to lie on the same devices."""
        zero = jnp.expand_dims(state.step * 0, -1)  # the step has axes if the state is batched
        values = jnp.repeat(zero.astype(jnp.float32), len(_fixed_names(state)) + _OWN_METRICS, axis=-1)
        return cls(values, jnp.repeat(zero.astype(jnp.uint8), _NAME_BYTES, axis=-1))

    def unpack(self, state: LearnerState) -> dict[str, Any]:
        values, names = _as_read(self.values), _as_read(self.names).reshape(-1, _NAME_BYTES)[0]
        text = self.hint.names if isinstance(names, jax.core.Tracer) else names.tobytes()
        own = [name for name in text.removesuffix(_NO_LOSS).decode().split("\0") if name]
        stored = {name: values[..., index][()] for index, name in enumerate((*_fixed_names(state), *own))}
        if isinstance(names, jax.core.Tracer):  # a compiled function may since have been given another loss's
            is_current = jnp.all(names == np.frombuffer(text, np.uint8))
            stored |= {name: jnp.where(is_current, stored[name], jnp.nan) for name in own}
            stored["loss"] = jnp.where(names[-1] == 0, stored["loss"], jnp.nan)
        elif text.endswith(_NO_LOSS):
            del stored["loss"]
        reason, total = stored["skipped"], _as_read(state.step) - _as_read(state.applied)
        derived = {"skip_reason": reason, "total_skips": total.astype(np.float32)}
        return derived | stored | {"skipped": (reason != 0).astype(np.float32)}


def _as_read(array: ArrayLike) -> jax.Array | np.ndarray:
    """On the host, unless it is traced."""
    return array if isinstance(array, jax.core.Tracer) else np.asarray(array)


def _fixed_names(state: LearnerState) -> list[str]:
    return ["loss", *core_metrics.names(state.plan)]
