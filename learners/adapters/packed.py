"""The last step's metrics as a TrainState holds them."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from learners.core.numerics import is_inexact
from learners.core.updating import metrics as core_metrics
from learners.errors import ConfigError
from learners.variables.state import LearnerState

_OWN_METRICS = 64
_NAME_BYTES = 2048


class PackedMetrics(NamedTuple):
    """Metrics in two arrays of fixed size.

    A dict would gain the loss function's own metrics in the first step. That change of structure would cost a
    second compilation, and break `scan`, `out_shardings` and restoring into a new TrainState.
    """

    values: jax.Array
    """The learner's metrics in the plan's order, then the loss function's. `skipped` holds the reason."""
    names: jax.Array | np.ndarray
    """The loss function's names in UTF-8, each ended by a zero."""

    @classmethod
    def of(cls, state: LearnerState, metrics: Mapping[str, ArrayLike]) -> Self:
        fixed = _fixed_names(state)
        # The learner's derived metrics are integers. A float of such a name is the loss function's.
        derived = {name for name in core_metrics.DERIVED if name in metrics and not is_inexact(metrics[name])}
        own = sorted(metrics.keys() - {*fixed} - derived)
        if "skip_reason" in derived:
            metrics = {**metrics, "skipped": metrics["skip_reason"]}
        text = "".join(f"{name}\0" for name in own).encode()
        if len(own) > _OWN_METRICS or len(text) > _NAME_BYTES:
            raise ConfigError(
                f"A TrainState holds up to {_OWN_METRICS} metrics of your own, named in {_NAME_BYTES} bytes. "
                "`learner.step` returns any number."
            )
        values = jnp.array([metrics.get(name, 0) for name in (*fixed, *own)], jnp.float32)
        return cls(
            jnp.pad(values, (0, _OWN_METRICS - len(own))), np.frombuffer(text.ljust(_NAME_BYTES, b"\0"), np.uint8)
        )

    @classmethod
    def blank(cls, state: LearnerState) -> Self:
        """Zeros, derived from the step so as to lie on the same devices."""
        zero = jnp.expand_dims(state.step * 0, -1)  # the step has axes if the state is batched
        return cls(*(jnp.repeat(zero.astype(x.dtype), x.size, axis=-1) for x in cls.of(state, {})))

    def unpack(self, state: LearnerState) -> dict[str, Any]:
        values, names = map(_as_read, self)
        text = b"" if isinstance(names, jax.core.Tracer) else names.reshape(-1, _NAME_BYTES)[0].tobytes()
        own = filter(None, text.decode().split("\0"))
        stored = {name: values[..., index][()] for index, name in enumerate((*_fixed_names(state), *own))}
        reason, total = stored["skipped"], _as_read(state.step) - _as_read(state.applied)
        derived = {"skip_reason": reason, "total_skips": total.astype(np.float32)}
        return derived | stored | {"skipped": (reason != 0).astype(np.float32)}


def _as_read(array: ArrayLike) -> jax.Array | np.ndarray:
    """On the host, unless it is traced."""
    return array if isinstance(array, jax.core.Tracer) else np.asarray(array)


def _fixed_names(state: LearnerState) -> list[str]:
    return ["loss", *core_metrics.names(state.plan)]
