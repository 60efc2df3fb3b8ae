"""Warns of large state that every device holds whole, though its parameter is split."""

import functools
import warnings
from collections.abc import Mapping, Sequence

import jax
from jax.sharding import NamedSharding

from learners.core.arrays import specs
from learners.core.parts import describe
from learners.core.plan import LeafKey, Plan, PyTree
from learners.core.planning import state_spec
from learners.core.planning.state_spec import ArraySpec
from learners.errors import listing

LARGE_BYTES = 2**20


def check_plan(plan: Plan) -> None:
    """Warns of large state that the plan itself replicates, such as matrix factors."""
    replicated = [entry for _, entry in _large_entries(plan) if _is_replicated_by_plan(plan, entry)]
    _warn(replicated, "`sharding.state_axes` splits it.")


def check_arrays(plan: Plan, state: PyTree, variables: Mapping[LeafKey, object]) -> None:
    """Warns of large state that other code has replicated, where the plan would not."""
    candidates = [(index, entry) for index, entry in _large_entries(plan) if not _is_replicated_by_plan(plan, entry)]
    if not candidates:
        return
    arrays = jax.tree.leaves(state)
    replicated = []
    for index, entry in candidates:
        assert entry.slot.leaf is not None
        array = arrays[index]
        array_sharding = _mesh_sharding(array)
        param_sharding = _mesh_sharding(variables[plan.by_key[entry.slot.leaf].variable.key])
        if array_sharding is None or param_sharding is None:
            continue
        if array_sharding.is_fully_replicated and not param_sharding.is_fully_replicated and array.shape == entry.shape:
            replicated.append(entry)
    fix = "Look at the `out_shardings` or the restore that made it. `learner.shardings` gives the right ones."
    _warn(replicated, fix)


@functools.lru_cache(maxsize=32)
def _large_entries(plan: Plan) -> list[tuple[int, ArraySpec]]:
    """Returns the large arrays of state that belong to a leaf, each with its index in the state.

    The scales of int8 moments are left out: they are small beside their codes, and a split row has only one.
    """
    return [
        (index, entry)
        for index, entry in enumerate(state_spec.of(plan).entries)
        if entry.slot.leaf and entry.bytes >= LARGE_BYTES and not entry.slot.is_scale
    ]


def _is_replicated_by_plan(plan: Plan, entry: ArraySpec) -> bool:
    """Returns whether the plan splits the entry's leaf, but not the entry."""
    if entry.slot.leaf is None:
        return False
    is_leaf_split = specs.shards(plan, specs.weight_spec(plan, entry.slot.leaf)) > 1
    return is_leaf_split and entry.spec is not None and specs.shards(plan, entry.spec) == 1


def _mesh_sharding(array: object) -> NamedSharding | None:
    """Returns the sharding of a concrete array on a mesh of several devices, and None for anything else."""
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        return None
    if isinstance(array.sharding, NamedSharding) and array.sharding.num_devices > 1:
        return array.sharding
    return None


def _warn(entries: Sequence[ArraySpec], fix: str) -> None:
    if not entries:
        return
    size = sum(entry.bytes for entry in entries) / 2**20
    names = listing((describe(entry.slot) for entry in entries), limit=3, separator="; ")
    # The warning comes from this line whoever the caller is, so that Python shows it once.
    warnings.warn(
        f"{size:,.0f} MiB of state is replicated on every device, though its parameters are split: {names}. {fix}",
        stacklevel=1,
    )
