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
from learners.errors import listing

LARGE_BYTES = 2**20


def check_plan(plan: Plan) -> None:
    """For state that is meant to be replicated, such as matrix factors."""
    _warn(
        [entry for _, entry in _large(plan) if _is_meant(plan, entry)],
        "`sharding.state_axes` splits it.",
    )


def check_arrays(plan: Plan, state: PyTree, variables: Mapping[LeafKey, object]) -> None:
    """For state that other code has placed."""
    large = [(index, entry) for index, entry in _large(plan) if not _is_meant(plan, entry)]
    arrays, found = jax.tree.leaves(state) if large else [], []
    for index, entry in large:
        assert entry.slot.leaf is not None
        own, of_leaf = _sharding(arrays[index]), _sharding(variables[plan.by_key[entry.slot.leaf].variable.key])
        if own and of_leaf and own.is_fully_replicated and not of_leaf.is_fully_replicated:
            found += [entry] if arrays[index].shape == entry.shape else []
    _warn(found, "Look at the `out_shardings` or the restore that made it. `learner.shardings` gives the right ones.")


@functools.lru_cache(maxsize=32)
def _large(plan: Plan) -> list[tuple[int, state_spec.ArraySpec]]:
    """The scales of int8 moments are left out: they are small beside their codes, and a split row has but one."""
    entries = enumerate(state_spec.of(plan).entries)
    return [(index, e) for index, e in entries if e.slot.leaf and e.bytes >= LARGE_BYTES and not e.slot.is_scale]


def _is_meant(plan: Plan, entry: state_spec.ArraySpec) -> bool:
    """Whether the plan itself replicates this state of a split leaf."""
    is_split = entry.slot.leaf is not None and specs.shards(plan, specs.weight_spec(plan, entry.slot.leaf)) > 1
    return is_split and entry.spec is not None and specs.shards(plan, entry.spec) == 1


def _sharding(array: object) -> NamedSharding | None:
    """That of a concrete array on several devices."""
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        return None
    return array.sharding if isinstance(array.sharding, NamedSharding) and array.sharding.num_devices > 1 else None


def _warn(entries: Sequence[state_spec.ArraySpec], fix: str) -> None:
    if entries:
        size = sum(entry.bytes for entry in entries) / 2**20
        names = listing((describe(entry.slot) for entry in entries), limit=3, separator="; ")
        # From this line, whoever found it, so that Python shows it once.
        warnings.warn(
            f"{size:,.0f} MiB of state is replicated on every device, though its parameters are split: {names}. {fix}",
            stacklevel=1,
        )
