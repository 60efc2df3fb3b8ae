"""Arithmetic on partition specs."""

import math
from collections.abc import Iterable, Mapping, Sequence

from jax.sharding import AbstractMesh, PartitionSpec

from learners.core.plan import LeafKey, LeafSpec, Plan, Shape, with_axis, without_axis
from learners.errors import listing
from learners.optimizers.spread import Axes


def problem(spec: PartitionSpec, shape: Shape, mesh: AbstractMesh, exact_rank: bool = False) -> str | None:
    """Why an array cannot be split like this."""
    if len(spec) > len(shape) or (exact_rank and len(spec) < len(shape)):
        return f"give one entry for each of its {len(shape)} axes, or narrow the rule with `ndim`."
    split = axes_of(spec, len(shape))
    used = [axis for axes in split for axis in axes]
    for axis in used:
        if axis not in mesh.shape:
            return no_such_axis(axis, mesh)
    if len(set(used)) < len(used):
        return "a mesh axis can be used only once."
    for size, axes in zip(shape, split, strict=True):
        if size % ways(mesh, axes):
            return f"{size} does not divide into {ways(mesh, axes)} parts. Split another axis, or none."
    return None


def no_such_axis(axis: str, mesh: AbstractMesh) -> str:
    return f"the mesh has no axis '{axis}', only {listing(mesh.axis_names)}."


def axes_of(spec: PartitionSpec | None, ndim: int) -> tuple[Axes, ...]:
    """A spec in normal form: for each dimension, the mesh axes that split it."""
    entries = [*(spec or ()), *[None] * ndim][:ndim]
    return tuple((entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in entries)


def to_spec(split: Sequence[Axes]) -> PartitionSpec:
    return PartitionSpec(*(axes[0] if len(axes) == 1 else axes or None for axes in split))


def ways(mesh: AbstractMesh, axes: Sequence[str]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def shards(plan: Plan, spec: PartitionSpec | None) -> int:
    """Into how many different parts a spec splits an array."""
    if plan.layout is None or spec is None:
        return 1
    return ways(plan.layout.mesh, [axis for axes in axes_of(spec, len(spec)) for axis in axes])


def split_over(mesh: AbstractMesh, spec: PartitionSpec, shape: Shape, names: Iterable[str]) -> PartitionSpec:
    """Adds each mesh axis that a spec lacks to the first dimension that it divides, if there is one.

    The first, because a TPU stores a shard with a short last axis transposed, and copies it around a `cond`.
    """
    split = list(axes_of(spec, len(shape)))
    for axis in names:
        parts = [size // ways(mesh, axes) for size, axes in zip(shape, split, strict=True)]
        divisible = [d for d, part in enumerate(parts) if part and part % mesh.shape[axis] == 0]
        if divisible and not any(axis in axes for axes in split):
            split[divisible[0]] += (axis,)
            spec = to_spec(split)
    return spec


def divisible_shape(leaf: LeafSpec, shape: Shape) -> Shape:
    """The shape by which to split a leaf's state. A partial span's layers need not divide, so they count as one."""
    if not leaf.is_partial:
        return shape
    axis = leaf.axis_in(shape)
    return with_axis(without_axis(shape, axis), axis, 1)


def factor_spec(mesh: AbstractMesh, leaf: LeafSpec, spec: PartitionSpec | None, shape: Shape) -> PartitionSpec:
    """For the role `split_factor`. It lies with its matrix where the leaf's spec splits a stack, such as experts.

    Other mesh axes split what they can. A stack comes first, so where that divides, a device holds whole factors.
    """
    own = list(zip(leaf.shape, axes_of(spec, len(leaf.shape)), strict=True))
    if leaf.layers:
        own.insert(leaf.axis_in(shape), own.pop(leaf.axis))
    stack = [axes if size == length else () for length, (size, axes) in zip(shape[:-2], own, strict=False)]
    kept = to_spec(stack) if any(stack) and not problem(to_spec(stack), shape, mesh) else PartitionSpec()
    return split_over(mesh, kept, divisible_shape(leaf, shape), mesh.axis_names)


def for_leaf(mesh: AbstractMesh | None, leaf: LeafSpec, spec: PartitionSpec) -> PartitionSpec:
    """A variable's spec for a leaf in it. Mesh axes that split a stack's layers split a partial span's other axes."""
    split = axes_of(spec, len(leaf.shape)) if leaf.is_partial else ()
    if not split or not split[leaf.axis]:
        return spec
    others = to_spec(with_axis(without_axis(split, leaf.axis), leaf.axis, ()))
    if mesh is None or problem(spec, leaf.variable.shape, mesh):  # its names may be logical ones
        return others
    return split_over(mesh, others, divisible_shape(leaf, leaf.shape), split[leaf.axis])


def _planned(plan: Plan, by_variable: Mapping[LeafKey, PartitionSpec | None], key: LeafKey) -> PartitionSpec | None:
    if key in by_variable:
        return by_variable[key]
    leaf = plan.by_key[key]
    spec = by_variable[leaf.variable.key]
    return for_leaf(plan.layout.mesh, leaf, spec) if plan.layout and spec is not None else None


def weight_spec(plan: Plan, key: LeafKey) -> PartitionSpec | None:
    """Of a variable or a leaf."""
    return _planned(plan, plan.specs, key)


def state_spec(plan: Plan, key: LeafKey) -> PartitionSpec | None:
    """Of state with the shape of a variable or a leaf, before `state_axes`."""
    return _planned(plan, plan.state_specs, key)


def split_further(plan: Plan, spec: PartitionSpec | None, shape: Shape) -> PartitionSpec | None:
    """ZeRO-1: splits an array of state over `state_axes` too."""
    if plan.layout is None or spec is None:
        return None
    return split_over(plan.layout.mesh, spec, shape, plan.config.sharding.state_axes)


def work_spec(plan: Plan, key: LeafKey) -> PartitionSpec | None:
    """How a variable or a leaf is split while it is updated: like the state that has its shape."""
    leaf = plan.by_key.get(key) or plan.within[key][0]
    return split_further(plan, state_spec(plan, key), divisible_shape(leaf, leaf.shape))


def total_spec(plan: Plan, key: LeafKey) -> PartitionSpec | None:
    """Of the sum of a variable's gradients, to which a scanned model adds one layer at a time.

    `state_axes` split each layer. If they split the stack, every device would have to receive each layer whole.
    """
    shape, leaf = plan.variables[key].shape, plan.by_key.get(key) or plan.within[key][0]
    if leaf.layers or len(shape) > 2:
        axis = leaf.layer_axis or 0
        shape = with_axis(without_axis(shape, axis), axis, 1)
    return split_further(plan, weight_spec(plan, key), shape)


def annotated(plan: Plan, leaf: LeafSpec, mesh: AbstractMesh) -> PartitionSpec | None:
    """A leaf's annotation, if it names axes of this mesh. It is all that is known after an `init` outside the mesh."""
    annotation = plan.annotated.get(leaf.variable.key)
    spec = annotation.variable if annotation else None
    return None if spec is None or problem(spec, leaf.variable.shape, mesh) else for_leaf(mesh, leaf, spec)
