"""Small pieces of arithmetic and control flow that the update shares."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from learners.arrays import varying
from learners.plan import PyTree

T = TypeVar("T")
Condition = bool | jax.Array
"""A Python bool is known while tracing, and costs nothing in the compiled step."""

_SMALL, _FEW, _PACK = 2**13, 4, 64


def all_of(*conditions: Condition) -> Condition:
    if any(condition is False for condition in conditions):
        return False
    traced = [condition for condition in conditions if condition is not True]
    return functools.reduce(jnp.logical_and, traced) if traced else True


def negate(condition: Condition) -> Condition:
    return not condition if isinstance(condition, bool) else ~condition


def any_of(*conditions: Condition) -> Condition:
    return negate(all_of(*map(negate, conditions)))


def when(
    condition: Condition, function: Callable[[T], T], operand: T, otherwise: Callable[[T], T] = lambda same: same
) -> T:
    """`function(operand) if condition else operand`. A branch, not a select: the side not taken does no work."""
    if isinstance(condition, bool):
        return function(operand) if condition else otherwise(operand)
    if not varying.is_tracked():
        result: T = jax.lax.cond(condition, function, otherwise, operand)
        return result
    sides = jax.jit(function), jax.jit(otherwise)  # so that finding their types and running them share one trace
    operand = varying.along(operand, varying.axes_of(condition))
    for side in sides:
        operand = varying.as_loop_carry(side, operand)
    taken, other = (lambda x, side=side: varying.like(side(x), x) for side in sides)
    result = jax.lax.cond(condition, taken, other, operand)
    return result


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def once_if(function: Callable[[Any, T], T], condition: Condition, given: Any, operand: T) -> T:
    """`when`, as a loop of one turn. A GPU's compiler copies whatever passes through two branches in a row.

    `function(given, operand)` must close over no traced array.
    """
    condition, function = jnp.asarray(condition), jax.jit(function)

    def turn(carry: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
        # Work that does not depend on the carry would be moved out of the loop, and done on every step.
        tied = jax.tree.map(lambda array: jax.lax.optimization_barrier((array, carry[0]))[0], given)
        return ~carry[0], varying.like(function(tied, carry[1]), carry[1])

    operand = varying.along(operand, varying.axes_of(condition))
    operand = varying.as_loop_carry(functools.partial(function, given), operand)
    return jax.lax.while_loop(lambda carry: carry[0], turn, (condition, operand))[1]


@once_if.defjvp
def _as_branch(function: Callable[[Any, T], T], primals: Any, tangents: Any) -> Any:
    """Such a loop has no reverse mode."""
    return jax.jvp(
        lambda condition, given, x: when(condition, functools.partial(function, given), x), primals, tangents
    )


def either(condition: Condition, chosen: T, otherwise: T) -> T:
    """One of two pytrees as a whole, wherever their arrays lie."""
    return when(condition, lambda _: chosen, otherwise)


def wide(dtype: DTypeLike) -> np.dtype:
    """The type to compute in: float32, unless the leaf is wider."""
    return jnp.dtype(dtype if jnp.dtype(dtype).itemsize >= 4 else jnp.float32)


def widen(array: jax.Array) -> jax.Array:
    return array if array.dtype.itemsize >= 4 else array.astype(jnp.float32)


def is_narrow(dtype: DTypeLike) -> bool:
    """Whether it is a floating-point type with fewer digits than float32."""
    return bool(jnp.issubdtype(dtype, jnp.floating)) and jnp.dtype(dtype).itemsize < 4


def is_inexact(array: ArrayLike) -> bool:
    return bool(jnp.issubdtype(jax.typeof(array).dtype, jnp.inexact))


@jax.jit  # traced once for each shape
def _squares(array: jax.Array) -> jax.Array:
    parts = (array.real, array.imag) if jnp.iscomplexobj(array) else (widen(array),)
    return functools.reduce(jnp.add, (jnp.sum(jnp.square(part)) for part in parts))


def norm(arrays: Iterable[jax.Array]) -> jax.Array:
    """The norm of all the arrays together: NaN or infinite if any element is, or if the sum overflows."""
    squares = [_squares(array) for array in arrays]
    total = jnp.sum(jnp.stack(squares)) if squares else jnp.zeros((), jnp.float32)
    # The inner `where` keeps the derivative finite at 0, for those who differentiate through an update.
    return jnp.where(total == 0, 0.0, jnp.sqrt(jnp.where(total == 0, 1.0, total)))


def each_norm(arrays: Sequence[jax.Array]) -> jax.Array:
    """The norm of each array. Small ones of one type share a kernel, since one for each is slow to compile."""
    alike: dict[object, list[int]] = defaultdict(list)
    for index, array in enumerate(arrays):
        alike[jax.typeof(array) if array.size <= _SMALL else index].append(index)
    squares = [jax.vmap(_squares)(jnp.stack([arrays[index] for index in own])) for own in alike.values()]
    order = np.argsort([index for own in alike.values() for index in own])
    return jnp.sqrt(jnp.concatenate(squares))[order] if squares else jnp.zeros(0)


def packed(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """The same elements in fewer arrays, if several are small: a kernel for each is slow to compile and to start."""

    def is_small(array: jax.Array) -> bool:
        return array.size <= _SMALL and array.dtype.itemsize <= 4

    small = list(filter(is_small, arrays))
    if len(small) <= _FEW:
        return list(arrays)
    packs = (small[start : start + _PACK] for start in range(0, len(small), _PACK))
    joined = [jax.lax.concatenate([jnp.ravel(array).astype(jnp.float32) for array in pack], 0) for pack in packs]
    return [*(array for array in arrays if not is_small(array)), *joined]


def finite(tree: PyTree) -> Condition:
    return all_of(*(jnp.all(jnp.isfinite(leaf)) for leaf in jax.tree.leaves(tree) if is_inexact(leaf)))


def finite_where_changed(new: PyTree, old: PyTree) -> Condition:
    """Whether `new` is finite in `old`'s types. A buffer may keep the infinities that it had, as a mask does."""

    def check(new: jax.Array, old: jax.Array) -> Condition:
        return jnp.all(jnp.isfinite(jnp.astype(new, old.dtype)) | (new == old)) if is_inexact(new) else True

    return all_of(*jax.tree.leaves(jax.tree.map(check, new, old)))


def stays_finite(new: PyTree, old: PyTree) -> Condition:
    """Whether each array is finite that was so before. One that was not holds placeholders, such as a best loss."""
    pairs = zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True)
    return all_of(*(any_of(finite(after), negate(finite(before))) for after, before in pairs))


def counter() -> jax.Array:
    return jnp.zeros((), jnp.int32)


def increment(count: jax.Array, condition: Condition = True) -> jax.Array:
    """It stays at the largest value. Wrapping around would send every schedule back before its start."""
    return count + jnp.logical_and(condition, count < jnp.iinfo(jnp.int32).max)
