"""What Flax's sharding helpers get from the state: for each array, the annotation of its parameter."""

import warnings

from jax.sharding import AbstractMesh, PartitionSpec

from learners.arrays import specs
from learners.plan import Plan, Shape
from learners.planning import axes, blueprint


def partition_specs(plan: Plan, mesh: AbstractMesh | None = None) -> list[PartitionSpec]:
    """One for each entry of the blueprint, in the model's own axis names. `state_axes` needs to know the mesh."""
    mesh = mesh or (plan.layout.mesh if plan.layout else None)
    state_axes, found, left_out = plan.config.sharding.state_axes, [], False
    for entry in blueprint.of(plan).entries:
        spec = _annotation(plan, entry, mesh)
        if state_axes and entry.slot.leaf and entry.shape:
            if mesh and {*state_axes} <= {*mesh.axis_names} and not specs.problem(spec, entry.shape, mesh):
                shape = specs.divisible_shape(plan.by_key[entry.slot.leaf], entry.shape)
                spec = specs.split_over(mesh, spec, shape, state_axes)
            else:
                left_out = True
        found.append(spec)
    if left_out:
        warnings.warn(
            "These specs leave out `sharding.state_axes`, which needs the mesh and annotations that name its axes. "
            "Take the state's shardings from `learner.shardings`, under `jax.set_mesh` and your logical axis rules.",
            stacklevel=2,
        )
    return found


def _annotation(plan: Plan, entry: blueprint.Entry, mesh: AbstractMesh | None) -> PartitionSpec:
    leaf = plan.by_key[entry.slot.leaf] if entry.slot.leaf else None
    annotation = plan.annotated.get(leaf.variable.key) if leaf else None
    if leaf is None or not entry.shape:
        return PartitionSpec()
    spec = annotation and (annotation.variable if annotation.state is None else annotation.state)
    spec = specs.for_leaf(mesh, leaf, spec or PartitionSpec())
    if entry.role != "split_factor":
        return axes.project(spec, len(leaf.shape), blueprint.leaf_axes(plan, entry)) if annotation else spec
    if mesh and not specs.problem(spec, leaf.shape, mesh):
        return specs.factor_spec(mesh, leaf, entry.shape)
    return _in_logical_names(spec, leaf.shape, entry.shape)


def _in_logical_names(spec: PartitionSpec, leaf: Shape, factor: Shape) -> PartitionSpec:
    """A name that splits an axis of the leaf can also split a side of the factor that is a multiple of that axis."""
    split: list[tuple[str, ...]] = [()] * len(factor)
    for size, names in sorted(zip(leaf, specs.axes_of(spec, len(leaf)), strict=True), reverse=True):
        free = [axis for axis, side in enumerate(factor) if size and side % size == 0 and not split[axis]]
        if free:
            split[free[-1]] = names
    return specs.to_spec(split)
