"""Decides each variable's partition spec, from the array itself, the model's metadata or the config's rules."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import NamedTuple

from jax.sharding import AbstractMesh, PartitionSpec

from learners.core.placing import specs
from learners.core.plan import Key, Layout, Leaf, Plan, label
from learners.errors import ConfigError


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


def lay_out(plan: Plan, mesh: AbstractMesh | None, sources: Mapping[Key, Sources]) -> Plan:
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


def _spec(plan: Plan, mesh: AbstractMesh, leaf: Leaf, sources: Sources) -> PartitionSpec | None:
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
    plan: Plan, mesh: AbstractMesh, leaf: Leaf, spec: PartitionSpec | None, origin: str, exact_rank: bool = False
) -> PartitionSpec | None:
    problem = None if spec is None else specs.problem(spec, leaf.shape, mesh, exact_rank)
    if problem:
        what = f"{label(leaf.key)}, of shape {leaf.shape}, cannot be split as {list(spec or ())}"
        raise ConfigError(f"{plan.config.source}: {origin}: {what}: {problem}")
    return spec
