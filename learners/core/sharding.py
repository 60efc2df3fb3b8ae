"""Decides partition specs: each variable's from its sources, and from that the specs of its state."""

import dataclasses
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jax.sharding import AbstractMesh, PartitionSpec

from learners.core.plan import Key, Layout, Leaf, Plan, label
from learners.errors import ConfigError, listing
from learners.matrix.spread import Axes


class Sources(NamedTuple):
    """What a variable says about its own sharding."""

    array: PartitionSpec | None = None
    metadata: PartitionSpec | None = None
    visible: bool = True
    """False for a traced array on an Auto mesh, which may well be split."""


def lay_out(plan: Plan, mesh: AbstractMesh | None, sources: Mapping[Key, Sources]) -> Plan:
    """Adds a layout to a plan. Without a mesh there is none, so that a pod's config also runs on one device."""
    if mesh is None:
        return plan
    config = plan.config
    if unknown := [axis for axis in config.sharding.state_axes if axis not in mesh.shape]:
        raise ConfigError(f"{config.source}: sharding.state_axes: {_no_such_axis(unknown[0], mesh)}")
    specs = [_spec(plan, mesh, leaf, sources[leaf.key]) for leaf in plan.leaves]
    if config.sharding.state_axes and None in specs:
        warnings.warn(
            "`init` is traced on an Auto mesh and cannot see how the variables are sharded, so `state_axes` takes "
            "them for replicated. Pass `shardings=` to `init`, or call it outside `jit`.",
            stacklevel=2,
        )
        specs = [PartitionSpec() if spec is None else spec for spec in specs]
    return dataclasses.replace(plan, layout=Layout(mesh, tuple(specs)))


def _spec(plan: Plan, mesh: AbstractMesh, leaf: Leaf, sources: Sources) -> PartitionSpec | None:
    def checked(spec: PartitionSpec, origin: str, exact_rank: bool = False) -> PartitionSpec:
        if problem := _problem(spec, leaf.shape, mesh, exact_rank):
            what = f"{label(leaf.key)}, of shape {leaf.shape}, cannot be split as {list(spec)}"
            raise ConfigError(f"{plan.config.source}: {origin}: {what}: {problem}")
        return spec

    if sources.array is not None:
        return checked(sources.array, "the variable's sharding")
    if sources.metadata is not None:
        return checked(sources.metadata, "the model's sharding metadata")
    for index, rule in enumerate(plan.config.sharding.rules):
        if leaf.fits(rule):
            return checked(to_spec(rule.spec), f"sharding.rules[{index}]", exact_rank=True)
    return PartitionSpec() if sources.visible else None


def _problem(spec: PartitionSpec, shape: tuple[int, ...], mesh: AbstractMesh, exact_rank: bool) -> str | None:
    if len(spec) > len(shape) or (exact_rank and len(spec) < len(shape)):
        return f"give one entry for each of its {len(shape)} axes, or narrow the rule with `ndim`."
    split = axes_of(spec, len(shape))
    used = [axis for axes in split for axis in axes]
    if unknown := [axis for axis in used if axis not in mesh.shape]:
        return _no_such_axis(unknown[0], mesh)
    if len(set(used)) < len(used):
        return "a mesh axis can be used only once."
    for size, axes in zip(shape, split, strict=True):
        if size % ways(mesh, axes):
            return f"{size} does not divide into {ways(mesh, axes)} parts. Split another axis, or none."
    return None


def _no_such_axis(axis: str, mesh: AbstractMesh) -> str:
    return f"the mesh has no axis '{axis}', only {listing(mesh.axis_names)}."


def axes_of(spec: PartitionSpec | None, ndim: int) -> tuple[Axes, ...]:
    """A spec in normal form: for each dimension, the mesh axes that split it."""
    entries = [*(spec or ()), *[None] * ndim][:ndim]
    return tuple(() if entry is None else (entry,) if isinstance(entry, str) else tuple(entry) for entry in entries)


def to_spec(split: Sequence[Axes]) -> PartitionSpec:
    return PartitionSpec(*(axes[0] if len(axes) == 1 else axes or None for axes in split))


def ways(mesh: AbstractMesh, axes: Sequence[str]) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def shards(plan: Plan, spec: PartitionSpec | None) -> int:
    """Into how many different parts a spec splits an array."""
    if plan.layout is None or spec is None:
        return 1
    return ways(plan.layout.mesh, [axis for axes in axes_of(spec, len(spec)) for axis in axes])


def split_over(mesh: AbstractMesh, spec: PartitionSpec, shape: tuple[int, ...], names: Iterable[str]) -> PartitionSpec:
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


def split_further(plan: Plan, spec: PartitionSpec | None, shape: tuple[int, ...]) -> PartitionSpec | None:
    """ZeRO-1: splits an array of state over `state_axes` too."""
    if plan.layout is None or spec is None:
        return None
    return split_over(plan.layout.mesh, spec, shape, plan.config.sharding.state_axes)


def work_spec(plan: Plan, leaf: Leaf) -> PartitionSpec | None:
    """How a leaf is split while it is updated: like the state that has its shape."""
    return split_further(plan, plan.specs[leaf.key], leaf.shape)
