"""Reads how variables are sharded, and adds that to a plan as its layout.

A variable's partition spec has three sources, of which the first that says anything wins: the sharding of its array,
Flax's metadata on its box, and the config's `sharding.rules`.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
from flax import linen, nnx
from flax.core import meta, spmd
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

from learners.core.arrays import specs
from learners.core.plan import RNGS, Annotation, Layout, LeafKey, LeafSpec, Plan, PyTree, label
from learners.errors import ConfigError, listing
from learners.variables.containers import Box, Value, Variables

AnyMesh = Mesh | AbstractMesh
_SpecAndMesh = tuple[PartitionSpec | None, AnyMesh | None]


class SpecSources(NamedTuple):
    """What one variable says about its sharding. A spec is None where its source says nothing."""

    array_spec: PartitionSpec | None
    metadata_spec: PartitionSpec | None
    state_spec: PartitionSpec | None
    """The spec that the variable's metadata asks for its optimizer state."""
    is_hidden: bool
    """True for a traced array on an Auto mesh, which may be split without showing it."""
    is_metadata_in_doubt: bool
    """True if the array was split when it was made, and may since have gained an axis that its metadata lacks."""


def is_traced(value: Value) -> bool:
    return isinstance(value, jax.core.Tracer)


def concrete_sharding(value: Value) -> Sharding | None:
    """Returns the sharding of an array, or None for a NumPy array or a traced one."""
    return None if is_traced(value) else getattr(value, "sharding", None)


def read_mesh_and_specs(
    variables: Variables, shardings: PyTree = None
) -> tuple[AnyMesh | None, dict[LeafKey, SpecSources]]:
    """Returns the variables' mesh, and what each says about its spec. `shardings` stand in for those of the arrays."""
    given = {} if shardings is None else Variables(shardings, "shardings").leaves
    unknown_keys = given.keys() - variables.leaves.keys()
    if unknown_keys:
        raise ConfigError(f"`shardings` must be shaped like the variables, which lack {listing(sorted(unknown_keys))}.")

    meshes = []
    sources = {}
    for key, value in variables.leaves.items():
        box = variables.boxes[key]
        array_spec, array_mesh = _read_sharding(given[key]) if key in given else _read_array(value)
        metadata_spec, metadata_mesh = _read_box(box)
        state_spec, _ = _read_nnx_box(box, "optimizer_sharding")
        meshes += [array_mesh, metadata_mesh]

        is_hidden = is_traced(value) and not _is_explicit(array_mesh)
        is_in_doubt = is_hidden and _may_lack_an_axis(metadata_spec, value, box)
        sources[key] = SpecSources(array_spec, metadata_spec, state_spec, is_hidden, is_in_doubt)
    return _common_mesh(meshes), sources


def _is_explicit(mesh: AnyMesh | None) -> bool:
    return mesh is not None and not mesh.empty and mesh.are_all_axes_explicit


def _may_lack_an_axis(metadata_spec: PartitionSpec | None, array: jax.Array, box: Box | None) -> bool:
    """Returns whether an NNX variable, which was split when it was made, has more axes than its metadata names.

    `nnx.vmap` without `transform_metadata` adds an axis to the array, and none to its annotation.
    """
    is_short = metadata_spec is not None and 0 < len(metadata_spec) < array.ndim
    return is_short and isinstance(box, nnx.Variable) and box.get_metadata("eager_sharding", True)


def read_annotations(variables: Variables) -> tuple[tuple[LeafKey, Annotation], ...]:
    """Returns the specs that Flax's helpers would find on the variables, before the axis rules of their context."""
    annotations = []
    for key, box in sorted(variables.boxes.items()):
        annotation = _read_annotation(box)
        if annotation != (None, None) and key[0] != RNGS:
            annotations.append((key, annotation))
    return tuple(annotations)


def _read_annotation(box: Box | None) -> Annotation:
    if _nnx_metadata(box):
        with linen.logical_axis_rules(()):
            variable_spec, _ = _read_nnx_box(box, "out_sharding")
            state_spec, _ = _read_nnx_box(box, "optimizer_sharding")
        return Annotation(variable_spec, state_spec)
    if isinstance(box, meta.Partitioned):
        return Annotation(box.get_partition_spec(), None)
    return Annotation(None, None)


def _read_sharding(sharding: object) -> _SpecAndMesh:
    if isinstance(sharding, NamedSharding):
        return sharding.spec, sharding.mesh
    if isinstance(sharding, PartitionSpec):
        return sharding, None
    return None, None


def _read_array(value: Value) -> _SpecAndMesh:
    sharding = jax.typeof(value).sharding if is_traced(value) else concrete_sharding(value)
    spec, mesh = _read_sharding(sharding)
    # Every array made under `jax.set_mesh` is replicated, so being replicated says nothing.
    if spec is None or not any(spec):
        return None, mesh
    return spec, mesh


def _read_box(box: Box | None) -> _SpecAndMesh:
    """Returns the spec that Flax's metadata asks for, with logical axis rules applied, and its mesh if it names one."""
    if not isinstance(box, meta.Partitioned):
        return _read_nnx_box(box, "out_sharding")
    rules = getattr(box, "rules", None) or linen.get_logical_axis_rules()
    has_logical_names = any(name in box.names for name, _ in rules) or isinstance(box, linen.LogicallyPartitioned)
    if not has_logical_names:
        return box.get_partition_spec(), box.mesh
    if not rules:
        return None, box.mesh
    return linen.logical_to_mesh_axes(box.names, rules), box.mesh  # type: ignore[arg-type]


def _read_nnx_box(box: Box | None, field: str) -> _SpecAndMesh:
    """Returns the spec in one field of an NNX variable's metadata, and its mesh."""
    metadata = _nnx_metadata(box)
    if not metadata.get(field):
        return None, None
    annotation = spmd.get_pspec(metadata[field], metadata.get("sharding_rules"))
    sharding = getattr(annotation, "sharding", annotation)  # a layout holds a sharding
    spec, mesh = _read_sharding(sharding)
    return spec, mesh or metadata.get("mesh")


def _nnx_metadata(box: Box | None) -> Mapping[str, Any]:
    if isinstance(box, nnx.bridge.NNXMeta):  # an NNX variable inside a Linen model
        return box.metadata
    return box.get_metadata() if isinstance(box, nnx.Variable) else {}


def _common_mesh(variable_meshes: Iterable[AnyMesh | None]) -> AnyMesh | None:
    """Returns the mesh of the variables, or else the current one. It has its devices, if those can be known."""
    meshes = list(dict.fromkeys(mesh for mesh in variable_meshes if mesh is not None and not mesh.empty))
    if len({mesh.shape_tuple for mesh in meshes}) > 1:
        raise ConfigError(f"The variables lie on different meshes: {listing(meshes)}. Put them all on one.")

    current_mesh = jax.sharding.get_abstract_mesh()
    with contextlib.suppress(ValueError):  # JAX refuses to name the devices inside `jit`
        meshes.append(jax.sharding.get_mesh())
    meshes.append(current_mesh)
    meshes = [mesh for mesh in meshes if not mesh.empty]
    if not meshes or current_mesh.manual_axes:
        return None

    for mesh in meshes:
        if isinstance(mesh, Mesh) and mesh.shape == meshes[0].shape:
            return mesh
    return meshes[0]


def with_layout(plan: Plan, mesh: AbstractMesh, sources: Mapping[LeafKey, SpecSources]) -> Plan:
    """Returns the plan with a layout: the mesh, and the spec of each variable on it."""
    config = plan.config
    variables = list(plan.variables.values())
    for axis in config.sharding.state_axes:
        if axis not in mesh.shape:
            raise ConfigError(f"{config.source}: sharding.state_axes: {specs.no_such_axis(axis, mesh)}")

    variable_specs = [_choose_spec(plan, mesh, leaf, sources[leaf.key]) for leaf in variables]
    if config.sharding.state_axes and None in variable_specs:
        warnings.warn(
            "`init` is traced on an Auto mesh and cannot see how the variables are sharded, so `state_axes` goes by "
            "their metadata, or takes them for replicated. Pass `shardings=` to `init`, or call it outside `jit`.",
            stacklevel=2,
        )
        for index, leaf in enumerate(variables):
            if variable_specs[index] is None:
                variable_specs[index] = sources[leaf.key].metadata_spec or PartitionSpec()

    state_specs = [
        _checked(plan, mesh, leaf, sources[leaf.key].state_spec, "`optimizer_sharding`") for leaf in variables
    ]
    return dataclasses.replace(plan, layout=Layout(mesh, tuple(variable_specs), tuple(state_specs)))


def _choose_spec(plan: Plan, mesh: AbstractMesh, leaf: LeafSpec, sources: SpecSources) -> PartitionSpec | None:
    """Returns a variable's spec from the first source that has one, or None if traced code cannot know the spec."""
    if sources.array_spec is not None:
        return _checked(plan, mesh, leaf, sources.array_spec, "the variable's sharding")
    if sources.is_metadata_in_doubt:
        return None
    if sources.metadata_spec is not None:
        return _checked(plan, mesh, leaf, sources.metadata_spec, "the model's sharding metadata")
    for index, rule in enumerate(plan.config.sharding.rules):
        if leaf.fits(rule):
            return _checked(plan, mesh, leaf, specs.to_spec(rule.spec), f"sharding.rules[{index}]", exact_rank=True)
    return None if sources.is_hidden else PartitionSpec()


def _checked(
    plan: Plan, mesh: AbstractMesh, leaf: LeafSpec, spec: PartitionSpec | None, origin: str, exact_rank: bool = False
) -> PartitionSpec | None:
    """Returns the spec, after checking that it can split the leaf. `origin` names its source in the error."""
    if spec is None:
        return None
    problem = specs.problem(spec, leaf.shape, mesh, exact_rank)
    if problem:
        failure = f"{label(leaf.key)}, of shape {leaf.shape}, cannot be split as {list(spec)}"
        raise ConfigError(f"{plan.config.source}: {origin}: {failure}: {problem}")
    return spec
