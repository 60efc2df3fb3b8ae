"""Arithmetic on partition specs."""

import math
from collections.abc import Iterable, Sequence

from jax.sharding import AbstractMesh, PartitionSpec

from learners.core.plan import Leaf, Plan, Shape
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


def split_further(plan: Plan, spec: PartitionSpec | None, shape: Shape) -> PartitionSpec | None:
    """ZeRO-1: splits an array of state over `state_axes` too."""
    if plan.layout is None or spec is None:
        return None
    return split_over(plan.layout.mesh, spec, shape, plan.config.sharding.state_axes)


def work_spec(plan: Plan, leaf: Leaf) -> PartitionSpec | None:
    """How a leaf is split while it is updated: like the state that has its shape."""
    return split_further(plan, plan.state_specs[leaf.key], leaf.shape)


def annotated(plan: Plan, leaf: Leaf, mesh: AbstractMesh) -> PartitionSpec | None:
    """A leaf's annotation, if it names axes of this mesh. It is all that is known after an `init` outside the mesh."""
    annotation = plan.annotated.get(leaf.key)
    spec = annotation.variable if annotation else None
    return None if spec is None or problem(spec, leaf.shape, mesh) else spec
