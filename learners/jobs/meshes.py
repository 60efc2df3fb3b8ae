"""Meshes from their description, and a model's shardings on one."""

import math
from collections.abc import Mapping, Sequence

import jax
from jax.experimental import mesh_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from learners.core.arrays.specs import axes_of, split_over, to_spec
from learners.core.plan import PARAMS, LeafKey, LeafSpec, PyTree, with_axis
from learners.errors import ConfigError, listing
from learners.jobs.axes import USUAL_AXES, TaskAxes
from learners.learner import CompositeLearner
from learners.reports import render
from learners.variables.binding import bind
from learners.variables.containers import Value, Variables


def parse_mesh(text: str) -> dict[str, int]:
    pairs = [[word.strip() for word in part.split("=")] for part in text.split(",")]
    sizes = {p[0]: int(p[1]) for p in pairs if len(p) == 2 and p[0].isidentifier() and p[1].isdecimal() and int(p[1])}
    if len(sizes) < len(pairs):
        raise ConfigError(f"Cannot read the mesh '{text}'. Give each axis once, with its size: data=2,model=4.")
    return sizes


def mesh_for(axes: TaskAxes, mesh: Mesh | Mapping[str, int] | str | None) -> Mesh | None:
    """Returns the mesh to train on, with Auto axes. None stands for one device.

    The default is the mesh of `jax.set_mesh`. Without that, one host uses one device, and several split the batch.
    """
    if not mesh and not jax.sharding.get_mesh().empty:
        mesh = jax.sharding.get_mesh()
    if not mesh and jax.process_count() == 1:
        return None
    if isinstance(mesh, Mesh):
        _check_device_count(mesh.shape)
        return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    mesh = mesh or axes.default_sizes(data=jax.device_count())
    sizes = parse_mesh(render.mesh(mesh) if isinstance(mesh, Mapping) else str(mesh))
    _check_device_count(sizes)
    return make_mesh(sizes, jax.devices()[: math.prod(sizes.values())], axes)


def _check_device_count(sizes: Mapping[str, int]) -> None:
    count = math.prod(sizes.values())
    leaves_hosts_out = jax.process_count() > 1 and count < jax.device_count()
    if count > jax.device_count() or leaves_hosts_out:
        raise ConfigError(
            f"The mesh {render.mesh(sizes)} has {count} devices, but JAX sees {jax.device_count()}. "
            "Change the mesh, or add --simulate to try it on the CPU."
        )


def make_mesh(
    sizes: Mapping[str, int], devices: Sequence[jax.Device], axes: TaskAxes = USUAL_AXES, *, by_process: bool = False
) -> Mesh:
    """Several TPU slices or GPU nodes are joined by a slow network, which only axes of the batch cross.

    `by_process` takes each process for a node. GPUs that are only compiled for all have the `slice_index` 0.
    """
    axes.check(sizes)
    slices = len({getattr(device, "process_index" if by_process else "slice_index", 0) for device in devices})
    across = _across_slices(sizes, slices, axes.splitting_batch(sizes))
    within = [size // across[axis] for axis, size in sizes.items()]
    try:
        if slices == 1:
            grid = mesh_utils.create_device_mesh(within, devices, allow_split_physical_axes=True)
        else:
            between = [across[axis] for axis in sizes]
            grid = mesh_utils.create_hybrid_device_mesh(
                within, between, devices, process_is_granule=by_process, allow_split_physical_axes=True
            )
    except (AssertionError, NotImplementedError, ValueError) as error:
        raise ConfigError(
            f"The mesh {dict(sizes)} cannot be laid over these {len(devices)} devices. Use all devices of equal "
            f"slices. JAX says: {error}"
        ) from None
    return Mesh(grid, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))


def _across_slices(sizes: Mapping[str, int], slices: int, batch_axes: Sequence[str]) -> dict[str, int]:
    """The factor of each axis that spans slices. `fsdp` is the last resort, as it sends the weights on every step."""
    across, left = dict.fromkeys(sizes, 1), slices
    for axis in sorted(batch_axes, key=lambda axis: axis == "fsdp"):
        across[axis] = math.gcd(sizes[axis], left)
        left //= across[axis]
    if left > 1:
        raise ConfigError(
            f"The devices lie in {slices} slices or nodes, but the mesh's batch axes ({listing(batch_axes) or 'none'}) "
            f"do not divide by that. Add an axis such as data={slices}, so that no model axis crosses the slow "
            "network. If the task has `batch_axes`, name it there too."
        )
    return across


def sharded_shapes(
    learner: CompositeLearner, variables: PyTree, mesh: Mesh | AbstractMesh | None, axes: TaskAxes = USUAL_AXES
) -> PyTree:
    """The variables as shapes with their shardings on a mesh.

    Unless the model or the config shards something, parameters are split along a model axis and `fsdp`.
    """
    if mesh is None:
        return variables
    view = Variables(variables)

    def shapes(specs: Mapping[LeafKey, PartitionSpec]) -> PyTree:
        def shape(key: LeafKey, x: Value) -> jax.ShapeDtypeStruct:
            own = getattr(getattr(x, "sharding", None), "spec", PartitionSpec())
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, specs.get(key, own)))

        return view.rebuild({key: shape(key, value) for key, value in view.leaves.items()})

    with axes.rules_in_force():
        plan = bind(learner.config, shapes({})).plan
    is_split = any(any(spec or ()) for spec in plan.specs.values())
    follows_axis_rules = bool(axes.rules and plan.annotations)  # even where they replicate every parameter
    if learner.config.sharding.rules or is_split or follows_axis_rules:
        return shapes(plan.specs)  # type: ignore[arg-type]
    model_axes = axes.splitting_model(mesh.axis_names)
    params = [key for key in plan.variables if key[0] == PARAMS]
    return shapes({key: _default_spec(plan.within[key][0], mesh, model_axes) for key in params})


def _default_spec(leaf: LeafSpec, mesh: Mesh | AbstractMesh, model_axes: Sequence[str]) -> PartitionSpec:
    """A stack is split as its layers would be."""
    shape = leaf.layer_shape
    split: list[tuple[str, ...]] = [()] * len(shape)
    dividing = [axis for axis in model_axes if axis != "fsdp" and len(shape) > 1 and shape[-1] % mesh.shape[axis] == 0]
    if dividing:
        # An axis of size 1 must not take the place of one that splits.
        split[-1] = (next((axis for axis in dividing if mesh.shape[axis] > 1), dividing[0]),)
    spec = split_over(mesh.abstract_mesh, to_spec(split), shape, {"fsdp"} & {*mesh.axis_names})
    return to_spec(with_axis(axes_of(spec, len(shape)), leaf.axis, ())) if leaf.layers else spec
