"""Reads what variables say about their sharding: the arrays themselves, and Flax's metadata."""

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


class Sources(NamedTuple):
    """What a variable says about its own sharding."""

    array: PartitionSpec | None = None
    metadata: PartitionSpec | None = None
    visible: bool = True
    """False for a traced array on an Auto mesh, which may well be split."""
    state: PartitionSpec | None = None
    """What its metadata asks for its state."""
    metadata_in_doubt: bool = False
    """True if the array was split when it was made, and may have gained an axis since that its metadata lacks."""


def find(variables: Variables, shardings: PyTree = None) -> tuple[AnyMesh | None, dict[LeafKey, Sources]]:
    """The variables' mesh, and what each says of its spec. `shardings` stand in for those of the arrays."""
    given = {} if shardings is None else Variables(shardings, "shardings").leaves
    unknown = given.keys() - variables.leaves.keys()
    if unknown:
        raise ConfigError(f"`shardings` must be shaped like the variables, which lack {listing(sorted(unknown))}.")
    meshes, sources = [], {}
    for key, value in variables.leaves.items():
        spec, mesh = _spec_and_mesh(given[key]) if key in given else _of_array(value)
        box = variables.boxes[key]
        metadata, metadata_mesh = _of_box(box)
        meshes += [mesh, metadata_mesh]
        hidden = is_traced(value) and (mesh is None or mesh.empty or not mesh.are_all_axes_explicit)
        # `nnx.vmap` without `transform_metadata` adds an axis to the array, and none to its annotation.
        short = hidden and metadata is not None and 0 < len(metadata) < value.ndim
        in_doubt = short and isinstance(box, nnx.Variable) and box.get_metadata("eager_sharding", True)
        sources[key] = Sources(spec, metadata, not hidden, _of_nnx(box, "optimizer_sharding")[0], in_doubt)
    return _one_mesh(meshes), sources


def annotations(variables: Variables) -> tuple[tuple[LeafKey, Annotation], ...]:
    """What Flax's own helpers would find on each variable, before the axis rules of their context."""
    found = []
    for key, box in sorted(variables.boxes.items()):
        if _nnx_metadata(box):
            with linen.logical_axis_rules(()):
                annotation = Annotation(_of_nnx(box, "out_sharding")[0], _of_nnx(box, "optimizer_sharding")[0])
        else:
            annotation = Annotation(box.get_partition_spec() if isinstance(box, meta.Partitioned) else None, None)
        if annotation != (None, None) and key[0] != RNGS:
            found.append((key, annotation))
    return tuple(found)


def is_traced(value: Value) -> bool:
    return isinstance(value, jax.core.Tracer)


def own_sharding(value: Value) -> Sharding | None:
    """None for NumPy arrays and traced ones."""
    return None if is_traced(value) else getattr(value, "sharding", None)


def _spec_and_mesh(sharding: object) -> tuple[PartitionSpec | None, AnyMesh | None]:
    if isinstance(sharding, NamedSharding):
        return sharding.spec, sharding.mesh
    return sharding if isinstance(sharding, PartitionSpec) else None, None


def _of_array(value: Value) -> tuple[PartitionSpec | None, AnyMesh | None]:
    spec, mesh = _spec_and_mesh(jax.typeof(value).sharding if is_traced(value) else own_sharding(value))
    # Every array made under `jax.set_mesh` is replicated, so being replicated says nothing.
    return spec if spec and any(spec) else None, mesh


def _of_box(box: Box | None) -> tuple[PartitionSpec | None, AnyMesh | None]:
    """The spec that Flax's annotations ask for, with logical axis rules applied, and their mesh if they name one."""
    if isinstance(box, meta.Partitioned):
        rules = getattr(box, "rules", None) or linen.get_logical_axis_rules()
        if any(name in box.names for name, _ in rules) or isinstance(box, linen.LogicallyPartitioned):
            return linen.logical_to_mesh_axes(box.names, rules) if rules else None, box.mesh  # type: ignore[arg-type]
        return box.get_partition_spec(), box.mesh
    return _of_nnx(box, "out_sharding")


def _of_nnx(box: Box | None, name: str) -> tuple[PartitionSpec | None, AnyMesh | None]:
    metadata = _nnx_metadata(box)
    if not metadata.get(name):
        return None, None
    annotation = spmd.get_pspec(metadata[name], metadata.get("sharding_rules"))
    spec, mesh = _spec_and_mesh(getattr(annotation, "sharding", annotation))  # a layout holds a sharding
    return spec, mesh or metadata.get("mesh")


def _nnx_metadata(box: Box | None) -> Mapping[str, Any]:
    if isinstance(box, nnx.bridge.NNXMeta):  # an NNX variable inside a Linen model
        return box.metadata
    return box.get_metadata() if isinstance(box, nnx.Variable) else {}


def _one_mesh(candidates: Iterable[AnyMesh | None]) -> AnyMesh | None:
    """The mesh of the arrays, or else the current one; with its devices, if those can be known."""
    meshes = list(dict.fromkeys(mesh for mesh in candidates if mesh is not None and not mesh.empty))
    if len({mesh.shape_tuple for mesh in meshes}) > 1:
        raise ConfigError(f"The variables lie on different meshes: {listing(meshes)}. Put them all on one.")
    current = jax.sharding.get_abstract_mesh()
    with contextlib.suppress(ValueError):  # JAX refuses to name the devices inside `jit`
        meshes.append(jax.sharding.get_mesh())
    meshes = [mesh for mesh in (*meshes, current) if not mesh.empty]
    if not meshes or current.manual_axes:
        return None
    return next((mesh for mesh in meshes if isinstance(mesh, Mesh) and mesh.shape == meshes[0].shape), meshes[0])


def lay_out(plan: Plan, mesh: AbstractMesh | None, sources: Mapping[LeafKey, Sources]) -> Plan:
    """Adds a layout to a plan. Without a mesh there is none, so that a pod's config also runs on one device."""
    if mesh is None:
        return plan
    config, variables = plan.config, plan.variables.values()
    for axis in config.sharding.state_axes:
        if axis not in mesh.shape:
            raise ConfigError(f"{config.source}: sharding.state_axes: {specs.no_such_axis(axis, mesh)}")
    found = [_spec(plan, mesh, leaf, sources[leaf.key]) for leaf in variables]
    if config.sharding.state_axes and None in found:
        warnings.warn(
            "`init` is traced on an Auto mesh and cannot see how the variables are sharded, so `state_axes` goes by "
            "their metadata, or takes them for replicated. Pass `shardings=` to `init`, or call it outside `jit`.",
            stacklevel=2,
        )
        guesses = [sources[leaf.key].metadata or PartitionSpec() for leaf in variables]
        found = [guess if spec is None else spec for spec, guess in zip(found, guesses, strict=True)]
    of_state = [_checked(plan, mesh, leaf, sources[leaf.key].state, "`optimizer_sharding`") for leaf in variables]
    return dataclasses.replace(plan, layout=Layout(mesh, tuple(found), tuple(of_state)))


def _spec(plan: Plan, mesh: AbstractMesh, leaf: LeafSpec, sources: Sources) -> PartitionSpec | None:
    if sources.array is not None:
        return _checked(plan, mesh, leaf, sources.array, "the variable's sharding")
    if sources.metadata_in_doubt:
        return None
    if sources.metadata is not None:
        return _checked(plan, mesh, leaf, sources.metadata, "the model's sharding metadata")
    for index, rule in enumerate(plan.config.sharding.rules):
        if leaf.fits(rule):
            return _checked(plan, mesh, leaf, specs.to_spec(rule.spec), f"sharding.rules[{index}]", exact_rank=True)
    return PartitionSpec() if sources.visible else None


def _checked(
    plan: Plan, mesh: AbstractMesh, leaf: LeafSpec, spec: PartitionSpec | None, origin: str, exact_rank: bool = False
) -> PartitionSpec | None:
    problem = None if spec is None else specs.problem(spec, leaf.shape, mesh, exact_rank)
    if problem:
        what = f"{label(leaf.key)}, of shape {leaf.shape}, cannot be split as {list(spec or ())}"
        raise ConfigError(f"{plan.config.source}: {origin}: {what}: {problem}")
    return spec
