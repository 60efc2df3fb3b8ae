"""Reads and widens the mesh axes along which arrays vary inside `shard_map`.

There, an array's type says along which manual mesh axes its value may differ between devices. Both sides of a branch
must give the same type, and a loop must keep the type of its carry. An array can always be retyped as varying along
more axes, which changes no value.
"""

import inspect
import traceback
from collections.abc import Callable, Iterable
from typing import TypeVar

import jax

from learners.core.plan import PyTree

T = TypeVar("T")


def manual_axes() -> tuple[str, ...]:
    """Returns the axes of the `shard_map` or `pmap` that is being traced."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def is_tracked() -> bool:
    """Returns whether types record varying axes here. They do not under `pmap`, nor with `check_vma=False`."""
    axes = manual_axes()
    if not axes:
        return False
    # A device's index certainly varies, so its type shows whether JAX keeps track.
    return bool(axes_of(jax.lax.axis_index(axes[0])))


def unchecked_axes() -> set[str]:
    """Returns the manual axes with several devices under a `shard_map` with `check_vma=False`, and otherwise none."""
    sizes = jax.sharding.get_abstract_mesh().shape
    axes = {axis for axis in manual_axes() if sizes[axis] > 1}
    if not axes or is_tracked() or _is_inside_pmap():
        return set()
    return axes


def _is_inside_pmap() -> bool:
    # JAX builds `pmap` on a `shard_map` with `check_vma=False`, so only the call stack tells the two apart.
    pmap_file = inspect.getfile(inspect.unwrap(jax.pmap))
    return any(frame.f_code.co_filename == pmap_file for frame, _ in traceback.walk_stack(None))


def axes_of(tree: PyTree) -> frozenset[str]:
    """Returns the mesh axes along which any array of the tree varies."""
    axes: set[str] = set()
    for array in jax.tree.leaves(tree):
        # `typeof` fails on a result of `eval_shape` if only some axes of the mesh are manual.
        array_type = array if isinstance(array, jax.ShapeDtypeStruct) else jax.typeof(array)
        if array_type.manual_axis_type:
            axes.update(array_type.manual_axis_type.varying)
    return frozenset(axes)


def along(tree: T, axes: Iterable[str]) -> T:
    """Returns the same values, typed as varying along these axes too. Axes that are not manual are ignored."""
    target_axes = [axis for axis in manual_axes() if axis in set(axes)]
    if not target_axes:
        return tree

    def cast(array: jax.Array) -> jax.Array:
        missing_axes = tuple(axis for axis in target_axes if axis not in axes_of(array))
        return jax.lax.pcast(array, missing_axes, to="varying") if missing_axes else array

    result: T = jax.tree.map(cast, tree)
    return result


def like(tree: T, other: PyTree) -> T:
    """Returns the same values, each typed as varying wherever its counterpart in `other` does."""
    result: T = jax.tree.map(lambda array, counterpart: along(array, axes_of(counterpart)), tree, other)
    return result


def as_loop_carry(function: Callable[[T], T], operand: T) -> T:
    """Returns the operand, typed as varying wherever repeated calls of the function would make it vary."""

    def axes_by_array(tree: T) -> list[frozenset[str]]:
        return [axes_of(array) for array in jax.tree.leaves(tree)]

    # One array that starts to vary can make another vary in the next call, so repeat until nothing changes.
    while True:
        widened = like(operand, jax.eval_shape(function, operand))
        if axes_by_array(widened) == axes_by_array(operand):
            return operand
        operand = widened
