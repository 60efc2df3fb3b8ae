"""A model with its loss and data, as `learners train`, `explain` and `fit` take it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
from jax.typing import ArrayLike

from learners.errors import ConfigError
from learners.gradients.loss import Loss
from learners.plan import PyTree


class Stream(Protocol):
    """An iterator that can say where it is, and go back there. Grain's can."""

    def __next__(self) -> PyTree: ...
    def get_state(self) -> Any: ...
    def set_state(self, state: Any, /) -> None: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """What there is to train. Its data comes from either `batch` or `stream`.

    Attributes:
        init: from a PRNG key to Linen variables or an NNX model. It runs under `jit`.
        loss: `loss(variables, batch, key)` for Linen, `loss(model, batch)` for NNX; a scalar or a `Loss`.
        batch_size: the rows of one step's batch, over all hosts.
        batch: `batch(step, rows)` gives that slice of the step's batch as NumPy arrays. It depends on nothing else,
            which is what makes a resumed run exact, and lets each host load its own rows.
        stream: a Grain iterator, or any iterator with `get_state` and `set_state`. It gives this host's share of each
            batch: `batch_size / jax.process_count()` rows. Its state is saved with each checkpoint.
        evaluate: `evaluate(variables or model, batch)` gives mean metrics. An NNX model comes in evaluation mode.
        held_out: the batches to evaluate on.
        on_log: `on_log(step, metrics)` gets each line of the journal, on process 0. It is for a tracker.

    Example:
        >>> import jax.numpy as jnp, learners, numpy as np
        >>> from flax import nnx
        >>> task = learners.Task(
        ...     init=lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)),
        ...     loss=lambda model, x: jnp.mean((model(x) - x) ** 2),
        ...     batch_size=32,
        ...     batch=lambda step, rows: np.random.default_rng(step).standard_normal((32, 4), np.float32)[rows],
        ... )
        >>> task.batch(0, slice(8)).shape
        (8, 4)
    """

    init: Callable[[jax.Array], PyTree]
    loss: Callable[..., Loss | jax.Array]
    batch_size: int
    batch: Callable[[int, slice], PyTree] | None = None
    stream: Stream | None = None
    evaluate: Callable[[PyTree, PyTree], Mapping[str, ArrayLike]] | None = None
    held_out: Sequence[PyTree] = ()
    on_log: Callable[[int, Mapping[str, float]], object] | None = None

    def __post_init__(self) -> None:
        if self.stream is None and self.batch is None:
            raise ConfigError("A Task needs data: give `batch` or `stream`.")
        if self.stream is not None and self.batch is not None:
            raise ConfigError("A Task takes either `batch` or `stream`, not both.")
        lacking = [name for name in ("__next__", "get_state", "set_state") if not hasattr(self.stream, name)]
        if self.stream is not None and lacking:
            raise ConfigError(
                f"A Task's `stream` must be an iterator with `get_state` and `set_state`, so that a run can resume; "
                f"a {type(self.stream).__name__} has no `{lacking[0]}`. For a Grain dataset, pass `iter(dataset)`."
            )
