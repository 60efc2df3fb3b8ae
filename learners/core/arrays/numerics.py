"""Small pieces of arithmetic that the update shares."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from learners.core.plan import PyTree, Shape

T = TypeVar("T")
Condition = bool | jax.Array
"""A Python bool is known while tracing, and costs nothing in the compiled step."""

_SMALL, _FEW, _PACK = 2**13, 2, 64


def all_of(*conditions: Condition) -> Condition:
    if any(condition is False for condition in conditions):
        return False
    traced = [condition for condition in conditions if condition is not True]
    return functools.reduce(jnp.logical_and, traced) if traced else True


def negate(condition: Condition) -> Condition:
    return not condition if isinstance(condition, bool) else ~condition


def any_of(*conditions: Condition) -> Condition:
    return negate(all_of(*map(negate, conditions)))


def upcast_dtype(dtype: DTypeLike) -> np.dtype:
    """The type to compute in: float32, unless the leaf is wider."""
    return jnp.dtype(dtype if jnp.dtype(dtype).itemsize >= 4 else jnp.float32)


def upcast(array: jax.Array) -> jax.Array:
    return array if array.dtype.itemsize >= 4 else array.astype(jnp.float32)


def is_narrow(dtype: DTypeLike) -> bool:
    """Whether it is a floating-point type with fewer digits than float32."""
    return bool(jnp.issubdtype(dtype, jnp.floating)) and jnp.dtype(dtype).itemsize < 4


def has_short_range(dtype: DTypeLike) -> bool:
    """Whether it is a floating-point type that overflows long before float32 does."""
    return bool(jnp.issubdtype(dtype, jnp.inexact)) and float(jnp.finfo(dtype).max) < 1e38


def is_inexact(array: ArrayLike) -> bool:
    return bool(jnp.issubdtype(jax.typeof(array).dtype, jnp.inexact))


@functools.partial(jax.jit, static_argnums=1)  # traced once for each shape
def _squares(array: jax.Array, axes: tuple[int, ...] | None = None) -> jax.Array:
    parts = (array.real, array.imag) if jnp.iscomplexobj(array) else (upcast(array),)
    return functools.reduce(jnp.add, (jnp.sum(jnp.square(part), axes) for part in parts))


@jax.jit
def _root(squares: jax.Array) -> jax.Array:
    # The inner `where` keeps the derivative finite at 0, for those who differentiate through an update.
    return jnp.where(squares == 0, 0.0, jnp.sqrt(jnp.where(squares == 0, 1.0, squares)))


def norm(arrays: Iterable[jax.Array]) -> jax.Array:
    """The norm of all the arrays together: NaN or infinite if any element is, or if the sum overflows."""
    squares = [_squares(array) for array in arrays]
    return _root(jnp.sum(jnp.stack(squares)) if squares else jnp.zeros((), jnp.float32))


def condensed(array: jax.Array, layer_axis: int | None) -> jax.Array:
    """A small array with the same norm in each layer, so that one pass over a large one serves several readers."""
    if array.size <= _SMALL:
        return array
    axes = tuple(axis for axis in range(array.ndim) if axis != layer_axis)
    norms = _root(_squares(array, axes))
    return norms if layer_axis is None else jnp.expand_dims(norms, axes)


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
    joined = jax.tree.map(jax.lax.optimization_barrier, joined)  # or else XLA would take them apart again
    return [*(array for array in arrays if not is_small(array)), *joined]


def finite(tree: PyTree) -> Condition:
    return all_of(*(jnp.all(jnp.isfinite(leaf)) for leaf in jax.tree.leaves(tree) if is_inexact(leaf)))


def finite_where_changed(new: PyTree, old: PyTree) -> Condition:
    """Whether `new` is finite in `old`'s types. A buffer may keep the infinities that it had, as a mask does."""
    return all_of(*map(jnp.all, jax.tree.leaves(jax.tree.map(is_finite_or_same, new, old))))


def is_finite_or_same(new: jax.Array, old: jax.Array) -> jax.Array | None:
    """For each element, in `old`'s type. None for an array that cannot hold a NaN."""
    return jnp.isfinite(jnp.astype(new, old.dtype)) | (new == old) if is_inexact(new) else None


def stays_finite(new: jax.Array, old: jax.Array) -> jax.Array | None:
    """The same, where an element that was not finite is a placeholder, such as a best loss, and may be anything."""
    return jnp.isfinite(new) | ~jnp.isfinite(old) if is_inexact(new) else None


def all_true(masks: PyTree) -> Condition:
    """Masks of one shape share a reduction, so that the compiler computes them in one pass."""
    by_shape: dict[Shape, list[jax.Array]] = defaultdict(list)
    for mask in jax.tree.leaves(masks):
        by_shape[mask.shape].append(mask)
    joined = (jnp.asarray(all_of(*alike), jnp.uint8) for alike in by_shape.values())  # a CPU reduces booleans slowly
    return all_of(*(jnp.min(mask, initial=1) == 1 for mask in joined))


def counter() -> jax.Array:
    return jnp.zeros((), jnp.int32)


def increment(count: jax.Array, condition: Condition = True) -> jax.Array:
    """It stays at the largest value. Wrapping around would send every schedule back before its start."""
    return count + jnp.logical_and(condition, count < jnp.iinfo(jnp.int32).max)


def counted_together(tree: T) -> T:
    """The same values, with the counters computed in one kernel. A GPU would start one for each."""
    arrays, structure = jax.tree.flatten(tree)
    alike: dict[object, list[int]] = defaultdict(list)
    for index, array in enumerate(arrays):
        if array.shape == () and array.dtype == jnp.int32 and jax.typeof(array).memory_space == jax.memory.Space.Device:
            alike[jax.typeof(array)].append(index)
    for indices in alike.values():
        stacked = jnp.stack([arrays[index] for index in indices])
        # XLA takes them apart again in one kernel only if each needs some work, such as a cast.
        bits = jax.lax.optimization_barrier(stacked.view(jnp.uint32))
        for index, count in zip(indices, jnp.unstack(bits), strict=True):
            arrays[index] = count.view(jnp.int32)
    result: T = jax.tree.unflatten(structure, arrays)
    return result
