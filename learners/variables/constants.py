"""`constants=`: what a loss reads beside its batch, such as a table or a reference model."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import nnx

from learners.plan import PyTree

T = TypeVar("T")


def given_to(loss_fn: Callable[..., T], constants: PyTree) -> Callable[..., T]:
    """Each call gets modules of its own. NNX's transforms write to a module, and only at the level that made it."""
    if constants is None:
        return loss_fn

    def fresh(node: Any) -> Any:
        if isinstance(node, nnx.Module):
            graphdef, state = nnx.split(node)
            return nnx.merge(graphdef, jax.tree.map(fresh, state))
        return jax.lax.stop_gradient(node) if isinstance(node, jax.Array) else node

    def loss(*arguments: Any) -> T:
        return loss_fn(
            *arguments, constants=jax.tree.map(fresh, constants, is_leaf=lambda x: isinstance(x, nnx.Module))
        )

    return loss
