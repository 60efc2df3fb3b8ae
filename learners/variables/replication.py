"""Warns of large state that every device holds whole, though its parameter is split."""

import functools
import warnings
from collections.abc import Mapping, Sequence

import jax
from jax.sharding import AbstractMesh, NamedSharding

from learners.arrays import specs
from learners.errors import listing
from learners.parts import describe
from learners.plan import Key, Plan, PyTree
from learners.planning import blueprint

LARGE_BYTES = 2**20


def check_plan(plan: Plan) -> None:
    """For state that is meant to be replicated, such as matrix factors."""
    _warn(
        [entry for _, entry in _large(plan) if _is_meant(plan, entry)],
        "`sharding.state_axes` splits it.",
    )


def check_arrays(plan: Plan, state: PyTree, variables: Mapping[Key, object] | None = None) -> None:
    """For state that other code has placed. Without the variables, the plan has to say which of them are split."""
    large = [(index, entry) for index, entry in _large(plan) if not _is_meant(plan, entry)]
    arrays = jax.tree.leaves(state) if large else []
    if len(arrays) != len(blueprint.of(plan).entries):
        return
    found = []
    for index, entry in large:
        sharding, key = _sharding(arrays[index]), entry.slot.leaf
        if key is None or sharding is None or not sharding.is_fully_replicated or arrays[index].shape != entry.shape:
            continue
        if variables is None:
            split = _spec_is_split(plan, key) or _annotation_is_split(plan, key, sharding.mesh.abstract_mesh)
        else:
            own = _sharding(variables.get(plan.by_key[key].variable.key))
            split = own is not None and not own.is_fully_replicated
        found += [entry] if split else []
    _warn(found, "Look at the `out_shardings` or the restore that made it. `learner.shardings` gives the right ones.")


@functools.lru_cache(maxsize=32)
def _large(plan: Plan) -> list[tuple[int, blueprint.Entry]]:
    """The scales of int8 moments are left out: they are small beside their codes, and a split row has but one."""
    entries = enumerate(blueprint.of(plan).entries)
    return [(index, e) for index, e in entries if e.slot.leaf and e.bytes >= LARGE_BYTES and not e.slot.is_scale]


def _is_meant(plan: Plan, entry: blueprint.Entry) -> bool:
    """Whether the plan itself replicates this state of a split leaf."""
    return entry.spec is not None and specs.shards(plan, entry.spec) == 1 and _spec_is_split(plan, entry.slot.leaf)


def _spec_is_split(plan: Plan, key: Key | None) -> bool:
    return key is not None and specs.shards(plan, specs.weight_spec(plan, key)) > 1


def _annotation_is_split(plan: Plan, key: Key, mesh: AbstractMesh) -> bool:
    split = specs.axes_of(specs.annotated(plan, plan.by_key[key], mesh), len(plan.by_key[key].shape))
    return any(specs.ways(mesh, axes) > 1 for axes in split)


def _sharding(array: object) -> NamedSharding | None:
    """That of a concrete array on several devices."""
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        return None
    return array.sharding if isinstance(array.sharding, NamedSharding) and array.sharding.num_devices > 1 else None


def _warn(entries: Sequence[blueprint.Entry], fix: str) -> None:
    if entries:
        size = sum(entry.bytes for entry in entries) / 2**20
        names = listing((describe(entry.slot) for entry in entries), limit=3, separator="; ")
        # From this line, whoever found it, so that Python shows it once.
        warnings.warn(
            f"{size:,.0f} MiB of state is replicated on every device, though its parameters are split: {names}. {fix}",
            stacklevel=1,
        )
