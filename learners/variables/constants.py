"""Passes `constants=` to a loss: what it reads beside its batch, such as a table or a reference model."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import nnx

from learners.core.plan import PyTree
from learners.errors import ConfigError

T = TypeVar("T")

NNX_RNGS_FIX = (
    "An NNX model draws from its own `nnx.Rngs`. If its layers take them with each call, set `model.rngs = rngs` "
    "before you make the Optimizer, and pass `model.rngs` in the loss."
)


def with_constants(loss_fn: Callable[..., T], constants: PyTree) -> Callable[..., T]:
    """Returns `loss_fn` with its keyword `constants` filled in. No gradient reaches the constants."""
    if constants is None:
        return loss_fn

    def loss_with_constants(*arguments: Any) -> T:
        detached = jax.tree.map(_detach, constants, is_leaf=_is_nnx_object)
        return loss_fn(*arguments, constants=detached)

    return loss_with_constants


def _detach(node: Any) -> Any:
    """Returns an array without its gradient, or a copy of a module around such arrays."""
    if isinstance(node, nnx.Rngs | nnx.RngStream):
        raise ConfigError(f"constants: RNG streams would never advance here, and repeat their draws. {NNX_RNGS_FIX}")
    if isinstance(node, nnx.Module):
        # NNX's transforms write to a module, and may do so only at the trace level that made it. So each call of the
        # loss gets a new one.
        graphdef, state = nnx.split(node, graph=True)
        return nnx.merge(graphdef, jax.tree.map(_detach, state))
    if isinstance(node, jax.Array):
        return jax.lax.stop_gradient(node)
    return node


def _is_nnx_object(node: object) -> bool:
    return isinstance(node, nnx.Module | nnx.Rngs | nnx.RngStream)
