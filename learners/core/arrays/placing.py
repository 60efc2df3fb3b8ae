"""Keeps traced arrays where the plan wants them: on the mesh, and in device or host memory."""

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


def mesh_of(tree: PyTree) -> AbstractMesh | None:
    """The mesh that traced arrays live on. None inside `shard_map`, where the caller does the splitting."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
        mesh = next((each for each in meshes if not each.empty), mesh)
    return None if mesh.empty or mesh.manual_axes else mesh


def plan_on_mesh(plan: Plan, mesh: AbstractMesh | None) -> Plan:
    """The plan, less its layout if the arrays have since been moved off that mesh."""
    if plan.layout is None or (mesh is not None and mesh.shape == plan.layout.mesh.shape):
        return plan
    return dataclasses.replace(plan, layout=None)


def type_specs(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jax.typeof(leaf).sharding.spec, tree)


def run_on_mesh(
    mesh: AbstractMesh | None, function: Callable[..., T], *args: PyTree, out_specs: Callable[[], PyTree]
) -> T:
    """Runs `function` with every mesh axis Auto, so that one code path, optax's included, serves both kinds.

    Results on an Explicit mesh need a type, which `out_specs` gives.
    """
    current = jax.sharding.get_abstract_mesh()
    if mesh is None and not (current.manual_axes and current.explicit_axes):  # `shard_map` may leave some axes out
        return function(*args)
    mesh = mesh or current
    with jax.sharding.use_abstract_mesh(mesh):
        if not mesh.explicit_axes:
            return function(*args)
        specs = jax.tree.map(lambda spec: _explicit_part(mesh, spec), out_specs())
        result: T = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(*args)
        return result


def _explicit_part(mesh: AbstractMesh, spec: PartitionSpec) -> PartitionSpec:
    entries = axes_of(spec, len(spec))
    return PartitionSpec(*(tuple(axis for axis in axes if axis in mesh.explicit_axes) or None for axes in entries))


def constrain(array: jax.Array, plan: Plan, spec: PartitionSpec | None) -> jax.Array:
    mesh = None if plan.layout is None or spec is None else mesh_of(array)
    if mesh is None or spec is None:
        return array
    if mesh.explicit_axes:
        return jax.sharding.reshard(array, NamedSharding(mesh, _explicit_part(mesh, spec)))
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec))


def constrain_to_variable_sharding(plan: Plan, leaves: Flat) -> Flat:
    """Splits arrays like their leaves."""
    return {key: constrain(value, plan, weight_spec(plan, key)) for key, value in leaves.items()}


def constrain_to_state_sharding(plan: Plan, leaves: Flat) -> Flat:
    """Splits arrays like their leaves' state, so that under ZeRO-1 each device works on its own part."""
    return {key: constrain(value, plan, work_spec(plan, key)) for key, value in leaves.items()}


def is_whole(plan: Plan, key: LeafKey, array: jax.Array) -> bool:
    """Whether each device is known to hold all of an array that is split like this leaf's state."""
    mesh = mesh_of(array)
    if mesh is None or mesh.size == 1:
        return True
    spec = None if plan.layout is None else work_spec(plan, key)
    return spec is not None and shards(plan, spec) == 1


def typed_like_state(plan: Plan, leaves: Flat) -> Flat:
    """Outside `run_on_mesh`, arrays on an Explicit mesh can be combined with their state only if their types agree."""
    mesh = mesh_of(leaves)
    return _retyped(plan_on_mesh(plan, mesh), mesh, leaves) if mesh is not None and mesh.explicit_axes else leaves


@functools.partial(jax.jit, static_argnums=(0, 1))
def _retyped(plan: Plan, mesh: AbstractMesh, leaves: Flat) -> Flat:
    with jax.sharding.use_abstract_mesh(mesh):
        return constrain_to_state_sharding(plan, leaves)


def move(array: jax.Array, space: object) -> jax.Array:
    return array if jax.typeof(array).memory_space == space else jax.device_put(array, space)


def from_host(shape: tuple[int, ...], sharding: Sharding, shard: Callable[[Any], np.ndarray]) -> jax.Array:
    """`jax.make_array_from_callback`, which without a mesh would type an offloaded array as one on the device."""
    if len(sharding.device_set) == 1:
        return jax.device_put(shard((slice(None),) * len(shape)), sharding)
    return jax.make_array_from_callback(shape, sharding, shard)


def is_offloaded(array: jax.Array) -> bool:
    return bool(jax.typeof(array).memory_space == jax.memory.Space.Host)


def fetch(tree: T) -> T:
    """Brings offloaded arrays to the device."""
    fetched: T = jax.tree.map(lambda array: move(array, jax.memory.Space.Device), tree)
    return fetched


def store(new: T, old: T) -> T:
    """Gives arrays the dtypes and memory spaces of those that they replace."""

    def like(array: jax.Array, before: jax.Array) -> jax.Array:
        if jax.typeof(array).dtype != before.dtype or jax.typeof(array).weak_type:
            array = jnp.asarray(array).astype(before.dtype)
        return move(array, jax.typeof(before).memory_space)

    stored: T = jax.tree.map(like, new, old)
    return stored


def replicated(tree: T, mesh: AbstractMesh | None) -> T:
    """Types fresh arrays as living on an Explicit mesh, as those that are computed from the model do."""
    if mesh is None or not mesh.explicit_axes:
        return tree
    typed: T = jax.sharding.reshard(tree, NamedSharding(mesh, PartitionSpec()))
    return typed


def zeros_like(tree: T, mesh: AbstractMesh | None) -> T:
    """On an Explicit mesh they have the types of gradients, even for arrays that were not put on it."""

    def zeros(array: jax.Array) -> jax.Array:
        if mesh is None or not mesh.explicit_axes:
            return jnp.zeros_like(array)
        return jax.sharding.reshard(jnp.zeros_like(array), NamedSharding(mesh, type_specs(array)))

    result: T = jax.tree.map(zeros, tree)
    return result


R = TypeVar("R")


def neighbours(leaves: Sequence[LeafSpec], parts: int = 32) -> list[list[LeafKey]]:
    """Groups of neighbouring leaves, each about one of so many parts of the whole, or else a single leaf."""
    limit, filled = sum(leaf.size for leaf in leaves) / parts, 0
    found: list[list[LeafKey]] = []
    for leaf in leaves:
        if not found or filled + leaf.size > limit:
            found.append([])
            filled = 0
        found[-1].append(leaf.key)
        filled += leaf.size
    return found


def sequential_map(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`map(work, items)`, where no item starts before the one before it is done.

    Left alone, the TPU compiler starts every transfer at once, and the device ends up holding all offloaded state after
    all. The same goes for updates that replicas gather.
    """
    done: list[R] = []
    for item in items:
        if done:
            item, done[-1] = jax.lax.optimization_barrier((item, done[-1]))
        done.append(work(item))
    return done


def call_into(shardings: PyTree, function: Callable[..., T], static: tuple[Hashable, ...], *args: PyTree) -> T:
    """`function(*static, *args)` outside a step, compiled so that its results are made in these shardings."""
    result: T = jax.device_put(_program(function, static, shardings)(*args), shardings)
    return result


@functools.lru_cache(maxsize=128)
def _program(function: Callable[..., PyTree], static: tuple[Hashable, ...], shardings: PyTree) -> Callable[..., PyTree]:
    def run(*args: PyTree) -> PyTree:
        specs = jax.tree.map(lambda sharding: getattr(sharding, "spec", None), shardings)
        return run_on_mesh(mesh_of(args), functools.partial(function, *static), *args, out_specs=lambda: specs)

    return jax.jit(run, out_shardings=jax.tree.map(lambda sharding: sharding.with_memory_kind("device"), shardings))
