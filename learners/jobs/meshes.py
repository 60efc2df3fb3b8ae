"""Builds a mesh from the sizes of its axes, and chooses a model's shardings on a mesh."""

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
from learners.variables.containers import Variables


def parse_mesh(text: str) -> dict[str, int]:
    """Reads the sizes of a mesh's axes from a text such as `data=2,model=4`."""
    sizes: dict[str, int] = {}
    for part in text.split(","):
        axis, _, digits = (word.strip() for word in part.partition("="))
        is_new_axis = axis.isidentifier() and axis not in sizes
        if not is_new_axis or not digits.isdecimal() or int(digits) == 0:
            raise ConfigError(f"Cannot read the mesh '{text}'. Give each axis once, with its size: data=2,model=4.")
        sizes[axis] = int(digits)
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
    # A mapping is written out as text, so that it passes the same checks.
    text = render.mesh(mesh) if isinstance(mesh, Mapping) else str(mesh)
    sizes = parse_mesh(text)
    _check_device_count(sizes)
    device_count = math.prod(sizes.values())
    return make_mesh(sizes, jax.devices()[:device_count], axes)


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
    """Lays a mesh with Auto axes over the devices.

    Several TPU slices or GPU nodes are joined by a slow network, so only the batch axes may span them.

    `by_process` treats each process as a node. Compile-only GPUs need that, since they all have the `slice_index` 0.
    """
    axes.check(sizes)
    slice_attribute = "process_index" if by_process else "slice_index"
    slice_count = len({getattr(device, slice_attribute, 0) for device in devices})
    factors = _factors_across_slices(sizes, slice_count, axes.splitting_batch(sizes))
    shape_in_slice = [size // factors[axis] for axis, size in sizes.items()]
    shape_of_slices = [factors[axis] for axis in sizes]
    try:
        if slice_count == 1:
            grid = mesh_utils.create_device_mesh(shape_in_slice, devices, allow_split_physical_axes=True)
        else:
            grid = mesh_utils.create_hybrid_device_mesh(
                shape_in_slice, shape_of_slices, devices, process_is_granule=by_process, allow_split_physical_axes=True
            )
    except (AssertionError, NotImplementedError, ValueError) as error:
        raise ConfigError(
            f"The mesh {dict(sizes)} cannot be laid over these {len(devices)} devices. Use all devices of equal "
            f"slices. JAX says: {error}"
        ) from None
    return Mesh(grid, tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))


def _factors_across_slices(sizes: Mapping[str, int], slices: int, batch_axes: Sequence[str]) -> dict[str, int]:
    """Returns, for each mesh axis, the factor of its size that spans slices. Their product is the number of slices."""
    factors = dict.fromkeys(sizes, 1)
    slices_left = slices
    # `fsdp` is the last resort, since it sends the parameters over the network on every step.
    for axis in sorted(batch_axes, key=lambda axis: axis == "fsdp"):
        factors[axis] = math.gcd(sizes[axis], slices_left)
        slices_left //= factors[axis]
    if slices_left > 1:
        raise ConfigError(
            f"The devices lie in {slices} slices or nodes, but the mesh's batch axes ({listing(batch_axes) or 'none'}) "
            f"do not divide by that. Add an axis such as data={slices}, so that no model axis crosses the slow "
            "network. If the task has `batch_axes`, name it there too."
        )
    return factors


def sharded_shapes(
    learner: CompositeLearner, variables: PyTree, mesh: Mesh | AbstractMesh | None, axes: TaskAxes = USUAL_AXES
) -> PyTree:
    """Returns the variables as abstract arrays with their shardings on a mesh, or unchanged if there is no mesh.

    Unless the model or the config shards something, parameters are split along a model axis and `fsdp`.
    """
    if mesh is None:
        return variables
    view = Variables(variables)
    with axes.rules_in_force():
        plan = bind(learner.config, _shapes_on_mesh(view, mesh, specs={})).plan
    is_split = any(any(spec or ()) for spec in plan.specs.values())
    follows_axis_rules = bool(axes.rules and plan.annotations)  # even where they replicate every parameter
    if learner.config.sharding.rules or is_split or follows_axis_rules:
        return _shapes_on_mesh(view, mesh, plan.specs)  # type: ignore[arg-type]
    model_axes = axes.splitting_model(mesh.axis_names)
    param_keys = [key for key in plan.variables if key[0] == PARAMS]
    default_specs = {key: _default_spec(plan.leaves_by_variable[key][0], mesh, model_axes) for key in param_keys}
    return _shapes_on_mesh(view, mesh, default_specs)


def _shapes_on_mesh(view: Variables, mesh: Mesh | AbstractMesh, specs: Mapping[LeafKey, PartitionSpec]) -> PyTree:
    """Returns the variables as abstract arrays on a mesh. A variable that is not in `specs` keeps its current spec."""
    shapes = {}
    for key, array in view.leaves.items():
        current_sharding = getattr(array, "sharding", None)
        current_spec = getattr(current_sharding, "spec", PartitionSpec())
        sharding = NamedSharding(mesh, specs.get(key, current_spec))
        shapes[key] = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
    return view.rebuild(shapes)


def _default_spec(leaf: LeafSpec, mesh: Mesh | AbstractMesh, model_axes: Sequence[str]) -> PartitionSpec:
    """Splits a matrix's last dimension over a model axis, and a parameter's first dimension that divides over `fsdp`.

    A stack is split as its layers would be.
    """
    shape = leaf.layer_shape
    axes_by_dimension: list[tuple[str, ...]] = [()] * len(shape)
    if len(shape) > 1:
        axes_by_dimension[-1] = _choose_model_axis(shape[-1], mesh, model_axes)
    fsdp_axes = ["fsdp"] if "fsdp" in mesh.axis_names else []
    layer_spec = split_over(mesh.abstract_mesh, to_spec(axes_by_dimension), shape, fsdp_axes)
    if not leaf.layers:
        return layer_spec
    layer_axes = axes_of(layer_spec, len(shape))
    return to_spec(with_axis(layer_axes, leaf.axis, ()))


def _choose_model_axis(length: int, mesh: Mesh | AbstractMesh, model_axes: Sequence[str]) -> tuple[str, ...]:
    """Returns a tuple with a model axis other than `fsdp` whose size divides a dimension's length, or an empty one."""
    dividing = [axis for axis in model_axes if axis != "fsdp" and length % mesh.shape[axis] == 0]
    # An axis of size 1 must not take the place of one that splits.
    splitting = [axis for axis in dividing if mesh.shape[axis] > 1]
    candidates = splitting or dividing
    return tuple(candidates[:1])
