"""Arithmetic that the whole update shares: conditions, number types, norms, checks for finiteness, and counters."""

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
"""A traced boolean, or a Python bool, which is known while tracing and costs nothing in the compiled step."""

_SMALL_SIZE = 2**13
"""An array of at most this many elements is not worth a kernel of its own."""
_MIN_ARRAYS_TO_PACK = 3
_ARRAYS_PER_PACK = 64


def all_of(*conditions: Condition) -> Condition:
    """Returns the conjunction of the conditions, as a Python bool if it is known while tracing."""
    if any(condition is False for condition in conditions):
        return False
    traced = [condition for condition in conditions if condition is not True]
    return functools.reduce(jnp.logical_and, traced) if traced else True


def negate(condition: Condition) -> Condition:
    return not condition if isinstance(condition, bool) else ~condition


def any_of(*conditions: Condition) -> Condition:
    """Returns the disjunction of the conditions, as a Python bool if it is known while tracing."""
    negated = [negate(condition) for condition in conditions]
    return negate(all_of(*negated))


def upcast_dtype(dtype: DTypeLike) -> np.dtype:
    """Returns the type to compute in: float32 for a type of under four bytes, and otherwise the type itself."""
    return jnp.dtype(dtype if jnp.dtype(dtype).itemsize >= 4 else jnp.float32)


def upcast(array: jax.Array) -> jax.Array:
    """Converts an array to float32 if its type has under four bytes."""
    return array if array.dtype.itemsize >= 4 else array.astype(jnp.float32)


def is_narrow(dtype: DTypeLike) -> bool:
    """Returns whether `dtype` is a floating-point type with fewer digits than float32."""
    return bool(jnp.issubdtype(dtype, jnp.floating)) and jnp.dtype(dtype).itemsize < 4


def has_short_range(dtype: DTypeLike) -> bool:
    """Returns whether `dtype` is a floating-point type that overflows long before float32 does, as float16 does."""
    return bool(jnp.issubdtype(dtype, jnp.inexact)) and float(jnp.finfo(dtype).max) < 1e38


def is_inexact(array: ArrayLike) -> bool:
    """Returns whether an array has a real or complex floating-point type."""
    return bool(jnp.issubdtype(jax.typeof(array).dtype, jnp.inexact))


@functools.partial(jax.jit, static_argnums=1)  # with `jit` it is traced once for each shape, not for each leaf
def _sum_of_squares(array: jax.Array, axes: tuple[int, ...] | None = None) -> jax.Array:
    if jnp.iscomplexobj(array):
        return jnp.add(jnp.sum(jnp.square(array.real), axes), jnp.sum(jnp.square(array.imag), axes))
    return jnp.sum(jnp.square(upcast(array)), axes)


@jax.jit
def _safe_sqrt(squares: jax.Array) -> jax.Array:
    # The derivative of a root is infinite at 0. The inner `where` avoids that, for users who differentiate an update.
    return jnp.where(squares == 0, 0.0, jnp.sqrt(jnp.where(squares == 0, 1.0, squares)))


def norm(arrays: Iterable[jax.Array]) -> jax.Array:
    """Returns the norm of all the arrays together. It is not finite if an element is not, or if the sum overflows."""
    squares = [_sum_of_squares(array) for array in arrays]
    total = jnp.sum(jnp.stack(squares)) if squares else jnp.zeros((), jnp.float32)
    return _safe_sqrt(total)


def condense_to_norms(array: jax.Array, layer_axis: int | None) -> jax.Array:
    """Returns a small array that has the same norm as this one in each layer.

    Several readers need only those norms. With this stand-in, one pass over a large array serves them all.
    """
    if array.size <= _SMALL_SIZE:
        return array
    other_axes = tuple(axis for axis in range(array.ndim) if axis != layer_axis)
    norms = _safe_sqrt(_sum_of_squares(array, other_axes))
    return norms if layer_axis is None else jnp.expand_dims(norms, other_axes)


def norm_of_each(arrays: Sequence[jax.Array]) -> jax.Array:
    """Returns a vector with the norm of each array."""
    if not arrays:
        return jnp.zeros(0)

    # A kernel for each array is slow to compile, so small arrays of one shape and type are stacked and share one.
    groups: dict[object, list[int]] = defaultdict(list)
    for index, array in enumerate(arrays):
        group_key = jax.typeof(array) if array.size <= _SMALL_SIZE else index
        groups[group_key].append(index)

    squares = []
    grouped_order: list[int] = []
    for indices in groups.values():
        stacked = jnp.stack([arrays[index] for index in indices])
        squares.append(jax.vmap(_sum_of_squares)(stacked))
        grouped_order += indices
    norms = jnp.sqrt(jnp.concatenate(squares))
    return norms[np.argsort(grouped_order)]


def pack_small(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns the same elements in fewer arrays, by joining the small arrays into float32 vectors.

    A reduction over the result then needs fewer kernels, each of which is slow to compile and to start.
    """

    def is_small(array: jax.Array) -> bool:
        return array.size <= _SMALL_SIZE and array.dtype.itemsize <= 4

    small = [array for array in arrays if is_small(array)]
    if len(small) < _MIN_ARRAYS_TO_PACK:
        return list(arrays)

    packs = []
    for start in range(0, len(small), _ARRAYS_PER_PACK):
        vectors = [jnp.ravel(array).astype(jnp.float32) for array in small[start : start + _ARRAYS_PER_PACK]]
        packs.append(jax.lax.concatenate(vectors, 0))
    # Without a barrier, XLA would take each pack apart again.
    packs = [jax.lax.optimization_barrier(pack) for pack in packs]
    large = [array for array in arrays if not is_small(array)]
    return large + packs


def finite(tree: PyTree) -> Condition:
    """Returns whether every floating-point element of the tree is finite."""
    is_finite = [jnp.all(jnp.isfinite(array)) for array in jax.tree.leaves(tree) if is_inexact(array)]
    return all_of(*is_finite)


def finite_where_changed(new: PyTree, old: PyTree) -> Condition:
    """Returns whether every element of `new` that differs from `old` is finite, once it is cast to `old`'s type.

    Unchanged elements are exempt because a buffer may hold infinities on purpose, as an attention mask does.
    """
    masks = jax.tree.leaves(jax.tree.map(is_finite_or_same, new, old))
    return all_of(*(jnp.all(mask) for mask in masks))


def is_finite_or_same(new: jax.Array, old: jax.Array) -> jax.Array | None:
    """Returns a mask of the elements that are finite in `old`'s type or unchanged. None if `new` cannot hold a NaN."""
    if not is_inexact(new):
        return None
    return jnp.isfinite(jnp.astype(new, old.dtype)) | (new == old)


def stays_finite(new: jax.Array, old: jax.Array) -> jax.Array | None:
    """Returns a mask of the elements that are finite now, or were not finite before. None if `new` cannot hold a NaN.

    An old element that is not finite is a placeholder, such as the best loss so far, and may turn into anything.
    """
    if not is_inexact(new):
        return None
    return jnp.isfinite(new) | ~jnp.isfinite(old)


def all_true(masks: PyTree) -> Condition:
    """Returns whether every element of every mask is true."""
    # Masks of one shape share a reduction, so that the compiler computes them in one pass.
    masks_by_shape: dict[Shape, list[jax.Array]] = defaultdict(list)
    for mask in jax.tree.leaves(masks):
        masks_by_shape[mask.shape].append(mask)

    conditions = []
    for group in masks_by_shape.values():
        # A CPU reduces booleans slowly, so this takes a minimum of bytes in place of `jnp.all`.
        as_bytes = jnp.asarray(all_of(*group), jnp.uint8)
        conditions.append(jnp.min(as_bytes, initial=1) == 1)
    return all_of(*conditions)


def counter() -> jax.Array:
    """Returns a new int32 counter at 0."""
    return jnp.zeros((), jnp.int32)


def increment(count: jax.Array, condition: Condition = True) -> jax.Array:
    """Adds 1 to a counter if the condition holds.

    The counter stops at the largest int32. Wrapping around would send every schedule back before its start.
    """
    has_room = count < jnp.iinfo(jnp.int32).max
    return count + jnp.logical_and(condition, has_room)


def fuse_counters(tree: T) -> T:
    """Returns the same values, arranged so that one kernel computes all counters. A GPU would start one for each."""
    arrays, structure = jax.tree.flatten(tree)
    counters_by_type: dict[object, list[int]] = defaultdict(list)
    for index, array in enumerate(arrays):
        if _is_counter_on_device(array):
            counters_by_type[jax.typeof(array)].append(index)

    for indices in counters_by_type.values():
        stacked = jnp.stack([arrays[index] for index in indices])
        # XLA unstacks them in one kernel only if each needs some work. The cast to uint32 and back is that work.
        unsigned = jax.lax.optimization_barrier(stacked.view(jnp.uint32))
        for index, count in zip(indices, jnp.unstack(unsigned), strict=True):
            arrays[index] = count.view(jnp.int32)
    result: T = jax.tree.unflatten(structure, arrays)
    return result


def _is_counter_on_device(array: jax.Array) -> bool:
    is_counter = array.shape == () and array.dtype == jnp.int32
    return is_counter and jax.typeof(array).memory_space == jax.memory.Space.Device
