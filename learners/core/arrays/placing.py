"""Keeps traced arrays where the plan wants them: on the mesh, and in device or host memory.

JAX has two kinds of mesh axes. Along an Auto axis, the compiler chooses shardings, and code can only constrain them.
Along an Explicit axis, the sharding is part of an array's type, and operations refuse operands whose types disagree.
The functions here serve both kinds.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, Sharding

from learners.core.arrays.specs import axes_of, shards, weight_spec, work_spec
from learners.core.plan import Flat, LeafKey, LeafSpec, Plan, PyTree

T = TypeVar("T")
R = TypeVar("R")


def mesh_of(tree: PyTree) -> AbstractMesh | None:
    """Returns the current mesh, or else the mesh of the first array that lies on one.

    Returns None if there is no mesh, and also inside `shard_map`, where the caller does the splitting.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        for array in jax.tree.leaves(tree):
            mesh = jax.typeof(array).sharding.mesh
            if not mesh.empty:
                break
    if mesh.empty or mesh.manual_axes:
        return None
    return mesh


def plan_on_mesh(plan: Plan, mesh: AbstractMesh | None) -> Plan:
    """Returns the plan, without its layout if the arrays have been moved off the mesh for which it was made."""
    if plan.layout is None:
        return plan
    if mesh is not None and mesh.shape == plan.layout.mesh.shape:
        return plan
    return dataclasses.replace(plan, layout=None)


def type_specs(tree: PyTree) -> PyTree:
    """Returns the partition spec in each array's type, which shows only Explicit mesh axes."""
    return jax.tree.map(lambda array: jax.typeof(array).sharding.spec, tree)


def run_on_mesh(
    mesh: AbstractMesh | None, function: Callable[..., T], *args: PyTree, out_specs: Callable[[], PyTree]
) -> T:
    """Calls `function(*args)` with every mesh axis Auto, so that one code path, optax's included, serves both kinds.

    On an Explicit mesh the results need a sharding in their types. Only then is `out_specs` called, to give those.
    """
    current_mesh = jax.sharding.get_abstract_mesh()
    # A `shard_map` over only some of the mesh's axes may leave the others Explicit.
    is_partly_manual = current_mesh.manual_axes and current_mesh.explicit_axes
    if mesh is None and not is_partly_manual:
        return function(*args)

    mesh = mesh or current_mesh
    with jax.sharding.use_abstract_mesh(mesh):
        if not mesh.explicit_axes:
            return function(*args)
        specs = jax.tree.map(lambda spec: _explicit_part(mesh, spec), out_specs())
        result: T = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(*args)
        return result


def _explicit_part(mesh: AbstractMesh, spec: PartitionSpec) -> PartitionSpec:
    """Returns the spec with only its Explicit mesh axes, since a type may name no others."""
    entries = []
    for axes in axes_of(spec, len(spec)):
        explicit_axes = tuple(axis for axis in axes if axis in mesh.explicit_axes)
        entries.append(explicit_axes or None)
    return PartitionSpec(*entries)


def constrain(array: jax.Array, plan: Plan, spec: PartitionSpec | None) -> jax.Array:
    """Shards an array by a spec. Does nothing without a spec, a layout in the plan, or a mesh."""
    if plan.layout is None or spec is None:
        return array
    mesh = mesh_of(array)
    if mesh is None:
        return array
    if mesh.explicit_axes:
        return jax.sharding.reshard(array, NamedSharding(mesh, _explicit_part(mesh, spec)))
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec))


def constrain_to_variable_sharding(plan: Plan, leaves: Flat) -> Flat:
    """Shards each array like the weights of its leaf."""
    return {key: constrain(array, plan, weight_spec(plan, key)) for key, array in leaves.items()}


def constrain_to_state_sharding(plan: Plan, leaves: Flat) -> Flat:
    """Shards each array like the state of its leaf, so that under ZeRO-1 each device works on its own part."""
    return {key: constrain(array, plan, work_spec(plan, key)) for key, array in leaves.items()}


def is_replicated(plan: Plan, key: LeafKey, array: jax.Array) -> bool:
    """Returns whether every device is known to hold all of an array that is sharded like this leaf's state."""
    mesh = mesh_of(array)
    if mesh is None or mesh.size == 1:
        return True
    if plan.layout is None:
        return False
    spec = work_spec(plan, key)
    return spec is not None and shards(plan, spec) == 1


def reshard_like_state(plan: Plan, leaves: Flat) -> Flat:
    """Reshards each array like the state of its leaf, but only on an Explicit mesh.

    There, outside `run_on_mesh`, an array can be combined with its state only if their types agree.
    """
    mesh = mesh_of(leaves)
    if mesh is None or not mesh.explicit_axes:
        return leaves
    return _reshard_like_state(plan_on_mesh(plan, mesh), mesh, leaves)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _reshard_like_state(plan: Plan, mesh: AbstractMesh, leaves: Flat) -> Flat:
    with jax.sharding.use_abstract_mesh(mesh):
        return constrain_to_state_sharding(plan, leaves)


def replicated(tree: T, mesh: AbstractMesh | None) -> T:
    """Types fresh arrays as replicated on an Explicit mesh, to match arrays that are computed from the model."""
    if mesh is None or not mesh.explicit_axes:
        return tree
    typed: T = jax.sharding.reshard(tree, NamedSharding(mesh, PartitionSpec()))
    return typed


def zeros_like(tree: T, mesh: AbstractMesh | None) -> T:
    """Returns zeros that have the types of the arrays' gradients.

    On an Explicit mesh a gradient lies on the mesh, even if its array was not put there.
    """

    def zeros(array: jax.Array) -> jax.Array:
        if mesh is None or not mesh.explicit_axes:
            return jnp.zeros_like(array)
        return jax.sharding.reshard(jnp.zeros_like(array), NamedSharding(mesh, type_specs(array)))

    result: T = jax.tree.map(zeros, tree)
    return result


def move(array: jax.Array, space: object) -> jax.Array:
    """Moves an array to a `jax.memory.Space`, unless it is there already."""
    return array if jax.typeof(array).memory_space == space else jax.device_put(array, space)


def from_host(shape: tuple[int, ...], sharding: Sharding, shard: Callable[[Any], np.ndarray]) -> jax.Array:
    """Builds an array from `shard(index)`, which returns the NumPy data of one shard."""
    if len(sharding.device_set) == 1:
        # Without a mesh, `make_array_from_callback` would type an offloaded array as one in device memory.
        whole_index = (slice(None),) * len(shape)
        return jax.device_put(shard(whole_index), sharding)
    return jax.make_array_from_callback(shape, sharding, shard)


def is_offloaded(array: jax.Array) -> bool:
    return bool(jax.typeof(array).memory_space == jax.memory.Space.Host)


def copy_offloaded(array: jax.Array) -> jax.Array:
    """Copies an offloaded array within host memory."""
    # Passing the format keeps the array's layout, which jax 0.12 cannot change on a CPU.
    copy: jax.Array = jax.device_put(array, array.format, may_alias=False)  # type: ignore[attr-defined]
    return copy


def fetch(tree: T) -> T:
    """Brings offloaded arrays to the device."""
    fetched: T = jax.tree.map(lambda array: move(array, jax.memory.Space.Device), tree)
    return fetched


def store(new: T, old: T) -> T:
    """Gives each new array the dtype and the memory space of the old array that it replaces."""

    def store_one(new_array: jax.Array, old_array: jax.Array) -> jax.Array:
        new_type = jax.typeof(new_array)
        if new_type.dtype != old_array.dtype or new_type.weak_type:
            new_array = jnp.asarray(new_array).astype(old_array.dtype)
        return move(new_array, jax.typeof(old_array).memory_space)

    stored: T = jax.tree.map(store_one, new, old)
    return stored


def group_neighbours(leaves: Sequence[LeafSpec], parts: int = 32) -> list[list[LeafKey]]:
    """Cuts the leaves, in their order, into groups that each hold at most `1 / parts` of all elements.

    A leaf that is larger than that forms a group by itself.
    """
    max_group_size = sum(leaf.size for leaf in leaves) / parts
    groups: list[list[LeafKey]] = []
    group_size = 0
    for leaf in leaves:
        if not groups or group_size + leaf.size > max_group_size:
            groups.append([])
            group_size = 0
        groups[-1].append(leaf.key)
        group_size += leaf.size
    return groups


def sequential_map(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Returns `[work(item) for item in items]`, and makes the compiler finish each item before it starts the next.

    Left alone, the TPU compiler starts every transfer at once, and the device ends up holding all offloaded state after
    all. The same goes for updates that replicas gather.
    """
    results: list[R] = []
    for item in items:
        if results:
            # No output of a barrier is ready before all its inputs are, so the item waits for the previous result.
            item, results[-1] = jax.lax.optimization_barrier((item, results[-1]))
        results.append(work(item))
    return results


def call_with_out_shardings(
    shardings: PyTree, function: Callable[..., T], static: tuple[Hashable, ...], *args: PyTree
) -> T:
    """Calls `function(*static, *args)` outside a step, compiled so that it makes its results in these shardings."""
    on_device = _jit_into(function, static, shardings)(*args)
    # The program's results lie in device memory. This moves those that are to be offloaded.
    result: T = jax.device_put(on_device, shardings)
    return result


@functools.lru_cache(maxsize=128)  # `jit` would compile a new closure anew on every call
def _jit_into(
    function: Callable[..., PyTree], static: tuple[Hashable, ...], shardings: PyTree
) -> Callable[..., PyTree]:
    def run(*args: PyTree) -> PyTree:
        specs = jax.tree.map(lambda sharding: getattr(sharding, "spec", None), shardings)
        return run_on_mesh(mesh_of(args), functools.partial(function, *static), *args, out_specs=lambda: specs)

    device_shardings = jax.tree.map(lambda sharding: sharding.with_memory_kind("device"), shardings)
    return jax.jit(run, out_shardings=device_shardings)
