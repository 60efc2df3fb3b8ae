"""A model with its loss and data, as `learners train`, `explain` and `fit` take it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
from jax.typing import ArrayLike

from learners.core.plan import PyTree
from learners.core.updating.inputs import Loss


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """What there is to train.

    Attributes:
        init: from a PRNG key to Linen variables or an NNX model. It runs under `jit`.
        loss: `loss(variables, batch, key)` for Linen, `loss(model, batch)` for NNX; a scalar or a `Loss`.
        batch_size: the rows of one step's batch, over all hosts.
        batch: `batch(step, rows)` gives that slice of the step's batch as NumPy arrays. It depends on nothing else,
            which is what makes a resumed run exact, and lets each host load its own rows.
        evaluate: `evaluate(variables or model, batch)` gives mean metrics. An NNX model comes in evaluation mode.
        held_out: the batches to evaluate on.
    """

    init: Callable[[jax.Array], PyTree]
    loss: Callable[..., Loss | jax.Array]
    batch_size: int
    batch: Callable[[int, slice], PyTree]
    evaluate: Callable[[PyTree, PyTree], Mapping[str, ArrayLike]] | None = None
    held_out: Sequence[PyTree] = ()
