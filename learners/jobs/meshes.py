"""Meshes from their description, and a model's shardings on one."""

import math
from collections.abc import Mapping, Sequence

import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from learners.arrays.specs import axes_of, split_over, to_spec
from learners.errors import ConfigError
from learners.learner import CompositeLearner
from learners.plan import PARAMS, Key, Leaf, PyTree, with_axis
from learners.variables.binding import bind
from learners.variables.containers import Value, Variables

MODEL_AXES = ("model", "tensor")
"""Every other mesh axis splits the batch."""


def parse_mesh(text: str) -> dict[str, int]:
    pairs = [[word.strip() for word in part.split("=")] for part in text.split(",")]
    sizes = {p[0]: int(p[1]) for p in pairs if len(p) == 2 and p[0].isidentifier() and p[1].isdecimal() and int(p[1])}
    if len(sizes) < len(pairs):
        raise ConfigError(f"Cannot read the mesh '{text}'. Give each axis once, with its size: data=2,model=4.")
    return sizes


def make_mesh(sizes: Mapping[str, int], devices: Sequence[jax.Device]) -> Mesh:
    """Several TPU slices or GPU nodes are joined by a slow network, which only axes of the batch cross."""
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    across = _across_slices(sizes, slices)
    within = [size // across[axis] for axis, size in sizes.items()]
    try:
        if slices == 1:
            grid = mesh_utils.create_device_mesh(within, devices, allow_split_physical_axes=True)
        else:
            between = [across[axis] for axis in sizes]
            grid = mesh_utils.create_hybrid_device_mesh(within, between, devices, allow_split_physical_axes=True)
    except (AssertionError, NotImplementedError, ValueError) as error:
        raise ConfigError(
            f"The mesh {dict(sizes)} cannot be laid over these {len(devices)} devices. Use all devices of equal "
            f"slices. JAX says: {error}"
        ) from None
    return Mesh(grid, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))


def _across_slices(sizes: Mapping[str, int], slices: int) -> dict[str, int]:
    """The factor of each axis that spans slices. `fsdp` is the last resort, as it sends the weights on every step."""
    across, left = dict.fromkeys(sizes, 1), slices
    for axis in sorted((axis for axis in sizes if axis not in MODEL_AXES), key=lambda axis: axis == "fsdp"):
        across[axis] = math.gcd(sizes[axis], left)
        left //= across[axis]
    if left > 1:
        raise ConfigError(
            f"The devices lie in {slices} slices or nodes, but the mesh's batch axes do not divide by that. "
            f"Add an axis such as data={slices}, so that no model axis crosses the slow network."
        )
    return across


def sharded_shapes(learner: CompositeLearner, variables: PyTree, mesh: Mesh | AbstractMesh | None) -> PyTree:
    """The variables as shapes with their shardings on a mesh.

    Unless the model or the config shards something, parameters are split along the mesh axes `model` and `fsdp`.
    """
    if mesh is None:
        return variables
    view = Variables(variables)

    def shapes(specs: Mapping[Key, PartitionSpec]) -> PyTree:
        def shape(key: Key, x: Value) -> jax.ShapeDtypeStruct:
            own = getattr(getattr(x, "sharding", None), "spec", PartitionSpec())
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, specs.get(key, own)))

        return view.rebuild({key: shape(key, value) for key, value in view.leaves.items()})

    plan = bind(learner.config, shapes({})).plan
    if learner.config.sharding.rules or any(any(spec or ()) for spec in plan.specs.values()):
        return shapes(plan.specs)  # type: ignore[arg-type]
    return shapes({key: _default_spec(plan.within[key][0], mesh) for key in plan.variables if key[0] == PARAMS})


def _default_spec(leaf: Leaf, mesh: Mesh | AbstractMesh) -> PartitionSpec:
    """A stack is split as its layers would be."""
    shape = leaf.layer_shape
    split: list[tuple[str, ...]] = [()] * len(shape)
    for axis in MODEL_AXES:
        if axis in mesh.shape and len(split) > 1 and not split[-1] and shape[-1] % mesh.shape[axis] == 0:
            split[-1] = (axis,)
    spec = split_over(mesh.abstract_mesh, to_spec(split), shape, {"fsdp"} & {*mesh.axis_names})
    return to_spec(with_axis(axes_of(spec, len(shape)), leaf.axis, ())) if leaf.layers else spec
