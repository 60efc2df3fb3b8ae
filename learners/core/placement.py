"""Keeps traced arrays where the plan wants them: on the mesh, and in device or host memory."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from learners.core.plan import Flat, Plan
from learners.core.sharding import work_spec

T = TypeVar("T")


def mesh_of(tree: Any) -> AbstractMesh | None:
    """The mesh that traced arrays live on. None inside `shard_map`, where the caller does the splitting."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    current = jax.sharding.get_abstract_mesh()
    mesh = next((mesh for mesh in meshes if not mesh.empty), None) if current.empty else current
    return None if mesh is None or mesh.manual_axes else mesh


def seen_from(plan: Plan, mesh: AbstractMesh | None) -> Plan:
    """The plan, less its layout if the arrays have since been moved off that mesh."""
    if plan.layout is None or (mesh is not None and mesh.shape == plan.layout.mesh.shape):
        return plan
    return dataclasses.replace(plan, layout=None)


def type_specs(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: jax.typeof(leaf).sharding.spec, tree)


def on_mesh(mesh: AbstractMesh | None, function: Callable[..., T], *args: Any, out_specs: Callable[[], Any]) -> T:
    """Runs `function` with every mesh axis Auto, so that one code path, optax's included, serves both kinds.

    Results on an Explicit mesh need a type, which `out_specs` gives.
    """
    if mesh is None:
        return function(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        if not mesh.explicit_axes:
            return function(*args)
        specs = jax.tree.map(lambda spec: _explicit_part(mesh, spec), out_specs())
        result: T = jax.sharding.auto_axes(function, out_sharding=specs)(*args)
        return result


def _explicit_part(mesh: AbstractMesh, spec: PartitionSpec) -> PartitionSpec:
    entries = ((entry,) if isinstance(entry, str) else entry or () for entry in spec)
    return PartitionSpec(*(tuple(axis for axis in axes if axis in mesh.explicit_axes) or None for axes in entries))


def constrain(array: jax.Array, plan: Plan, spec: PartitionSpec | None) -> jax.Array:
    if plan.layout is None or spec is None or (mesh := mesh_of(array)) is None:
        return array
    if mesh.explicit_axes:
        return jax.sharding.reshard(array, NamedSharding(mesh, _explicit_part(mesh, spec)))
    return jax.lax.with_sharding_constraint(array, NamedSharding(mesh, spec))


def as_variables(plan: Plan, leaves: Flat) -> Flat:
    return {key: constrain(value, plan, plan.specs[key]) for key, value in leaves.items()}


def as_state(plan: Plan, leaves: Flat) -> Flat:
    """Splits arrays like their leaves' state, so that under ZeRO-1 each device works on its own part."""
    return {key: constrain(value, plan, work_spec(plan, plan.by_key[key])) for key, value in leaves.items()}


def move(array: Any, space: Any) -> Any:
    return array if jax.typeof(array).memory_space == space else jax.device_put(array, space)


def fetch(tree: T) -> T:
    """Brings offloaded arrays to the device."""
    fetched: T = jax.tree.map(lambda array: move(array, jax.memory.Space.Device), tree)
    return fetched


def store(new: T, old: T) -> T:
    """Gives arrays the dtypes and memory spaces of those that they replace."""

    def like(array: Any, before: Any) -> Any:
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
