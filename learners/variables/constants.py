"""`constants=`: what a loss reads beside its batch, such as a table or a reference model."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import nnx

from learners.core.plan import PyTree
from learners.errors import ConfigError

T = TypeVar("T")

OWN_RNGS = (
    "An NNX model draws from its own `nnx.Rngs`. If its layers take them with each call, set `model.rngs = rngs` "
    "before you make the Optimizer, and pass `model.rngs` in the loss."
)


def given_to(loss_fn: Callable[..., T], constants: PyTree) -> Callable[..., T]:
    """Each call gets modules of its own. NNX's transforms write to a module, and only at the level that made it."""
    if constants is None:
        return loss_fn

    def fresh(node: Any) -> Any:
        if isinstance(node, nnx.Rngs | nnx.RngStream):
            raise ConfigError(f"constants: RNG streams would never advance here, and repeat their draws. {OWN_RNGS}")
        if isinstance(node, nnx.Module):
            graphdef, state = nnx.split(node, graph=True)
            return nnx.merge(graphdef, jax.tree.map(fresh, state))
        return jax.lax.stop_gradient(node) if isinstance(node, jax.Array) else node

    def loss(*arguments: Any) -> T:
        return loss_fn(*arguments, constants=jax.tree.map(fresh, constants, is_leaf=_is_whole))

    return loss


def _is_whole(node: object) -> bool:
    return isinstance(node, nnx.Module | nnx.Rngs | nnx.RngStream)
