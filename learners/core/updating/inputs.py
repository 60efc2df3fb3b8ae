"""What an update is made from: the result of a loss function, and the gradients that follow from it."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from learners.core.plan import Flat, PyTree
from learners.errors import ConfigError


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loss:
    """What a loss function returns when a bare scalar is not enough.

    Attributes:
        value: the mean loss of this batch or microbatch.
        weight: how much that mean covers, such as its number of tokens. Microbatches are averaged by it,
            and one of weight 0 contributes nothing.
        state_updates: new values for some variables, such as the `mutated` collections of Linen's `apply`.
        metrics: scalars to report, averaged like the value.
    """

    value: ArrayLike
    weight: ArrayLike = 1.0
    state_updates: PyTree = None
    metrics: Mapping[str, ArrayLike] = dataclasses.field(default_factory=dict)


def as_loss(result: Loss | ArrayLike) -> Loss:
    if isinstance(result, tuple | list | dict) or result is None:
        raise ConfigError(
            f"A loss function returns a scalar or a `learners.Loss`, not a {type(result).__name__}. "
            "Pass anything else as Loss(value, state_updates=..., metrics=...)."
        )
    loss = result if isinstance(result, Loss) else Loss(result)
    if "loss" in loss.metrics:
        raise ConfigError("The learner already reports loss. Rename your own metric.")
    for name, value in {"value": loss.value, "weight": loss.weight, **loss.metrics}.items():
        if isinstance(value, Mapping) or jnp.shape(value) != ():
            raise ConfigError(f"The loss's `{name}` must be a scalar. Take its mean or its sum.")
    return loss


Statistics = dict[str, dict[str, PyTree]]
"""What parts have observed in the backward pass, by learner and by part."""


class UpdateInputs(NamedTuple):
    grads: Flat
    """By leaf, or by variable."""
    state_updates: Flat
    """By leaf."""
    statistics: Statistics
    always_finite: jax.Array | None = None
    """False if an earlier microbatch wrote a NaN that a later one covered up."""
    has_weight: jax.Array | None = None
    """False if the whole batch has weight 0."""
