"""Small pieces of arithmetic and control flow that the update shares."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")
Flag = bool | jax.Array
"""A condition. A Python bool is known while tracing, and costs nothing in the compiled step."""


def all_of(*flags: Flag) -> Flag:
    if any(flag is False for flag in flags):
        return False
    return functools.reduce(jnp.logical_and, traced) if (traced := [f for f in flags if f is not True]) else True


def when(flag: Flag, function: Callable[[T], T], operand: T) -> T:
    """`function(operand) if flag else operand`. A branch, not a select: the side not taken does no work."""
    if isinstance(flag, bool):
        return function(operand) if flag else operand
    result: T = jax.lax.cond(flag, function, lambda unchanged: unchanged, operand)
    return result


def wide(dtype: Any) -> Any:
    """The type to compute in: float32, unless the leaf is wider."""
    return dtype if jnp.dtype(dtype).itemsize >= 4 else jnp.dtype(jnp.float32)


def widen(array: Any) -> Any:
    return array if (dtype := wide(array.dtype)) == array.dtype else array.astype(dtype)


@jax.jit  # traced once for each shape
def _squares(array: jax.Array) -> jax.Array:
    return jnp.sum(jnp.square(widen(array))).astype(jnp.float32)


def norm(arrays: Iterable[jax.Array]) -> jax.Array:
    """The norm of all the arrays together: NaN or infinite if any element is, or if the sum overflows."""
    squares = [_squares(array) for array in arrays]
    return jnp.sqrt(jnp.sum(jnp.stack(squares))) if squares else jnp.zeros((), jnp.float32)


def finite(tree: Any) -> Flag:
    floats = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)]
    return all_of(*(jnp.all(jnp.isfinite(leaf)) for leaf in floats))


def finite_where_changed(new: dict[Any, Any], old: dict[Any, Any]) -> Flag:
    """Lets a buffer keep the infinities that it had, as an attention mask does."""
    floats = [key for key, value in new.items() if jnp.issubdtype(value.dtype, jnp.inexact)]
    return all_of(*(jnp.all(jnp.isfinite(new[k].astype(old[k].dtype)) | (new[k] == old[k])) for k in floats))


def clip_factor(norm: jax.Array, limit: Any) -> jax.Array:
    return jnp.where(norm > limit, limit / norm, 1.0)


def counter() -> jax.Array:
    return jnp.zeros((), jnp.int32)
