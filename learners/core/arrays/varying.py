"""Inside `shard_map`, an array's type says along which mesh axes it varies. Branches and loops must keep that type."""

import inspect
import traceback
from collections.abc import Callable, Iterable
from typing import TypeVar

import jax

from learners.core.plan import PyTree

T = TypeVar("T")


def manual_axes() -> tuple[str, ...]:
    """The axes of the `shard_map` or `pmap` that is being traced."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def is_tracked() -> bool:
    """False under `pmap` and with `check_vma=False`, where no type varies."""
    return bool(manual_axes() and axes_of(jax.lax.axis_index(manual_axes()[0])))


def unchecked_axes() -> set[str]:
    """The axes with several devices, under a `shard_map` with `check_vma=False` that is no `pmap`."""
    sizes = jax.sharding.get_abstract_mesh().shape
    axes = {axis for axis in manual_axes() if sizes[axis] > 1}
    if not axes or is_tracked():
        return set()
    # JAX builds `pmap` on just such a `shard_map`, so only the callers tell them apart.
    pmap_file = inspect.getfile(inspect.unwrap(jax.pmap))
    is_pmap = any(frame.f_code.co_filename == pmap_file for frame, _ in traceback.walk_stack(None))
    return set() if is_pmap else axes


def axes_of(tree: PyTree) -> frozenset[str]:
    # `typeof` fails on a result of `eval_shape` if only some axes of the mesh are manual.
    types = (x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x) for x in jax.tree.leaves(tree))
    return frozenset(axis for each in types if each.manual_axis_type for axis in each.manual_axis_type.varying)


def along(tree: T, axes: Iterable[str]) -> T:
    """The same values, typed as varying along those of these axes that are manual."""
    wanted = [axis for axis in manual_axes() if axis in {*axes}]

    def cast(leaf: jax.Array) -> jax.Array:
        missing = tuple(axis for axis in wanted if axis not in axes_of(leaf))
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    result: T = jax.tree.map(cast, tree) if wanted else tree
    return result


def like(tree: T, other: PyTree) -> T:
    """Each array typed as varying wherever its counterpart does."""
    result: T = jax.tree.map(lambda leaf, counterpart: along(leaf, axes_of(counterpart)), tree, other)
    return result


def as_loop_carry(function: Callable[[T], T], operand: T) -> T:
    """The operand, typed as varying wherever the function would make it vary."""
    while True:
        wider = like(operand, jax.eval_shape(function, operand))
        if list(map(axes_of, jax.tree.leaves(wider))) == list(map(axes_of, jax.tree.leaves(operand))):
            return operand
        operand = wider
