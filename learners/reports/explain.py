"""What a config does to a model, worked out from the plan alone."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Literal

import numpy as np

from learners.config.calls import Scalar, Schedule, to_plain
from learners.config.selector import Selector
from learners.core.parts import scales
from learners.core.placing import specs
from learners.core.plan import PARAMS, Key, Leaf, Plan, label
from learners.core.planning import blueprint
from learners.core.planning.blueprint import Entry
from learners.reports import advice, folding
from learners.reports.explanation import (
    AverageCosts,
    Explanation,
    LeafGroup,
    LearnerCosts,
    ReplicatedState,
    RuleEffect,
)


def explain(plan: Plan) -> Explanation:
    config, entries = plan.config, blueprint.of(plan).entries
    bytes_by_leaf: dict[Key | None, int] = defaultdict(int)
    for entry in entries:
        bytes_by_leaf[entry.slot.leaf] += 0 if entry.offloaded else _per_device(plan, entry)

    def of_learner(name: str) -> LearnerCosts:
        own = [entry for entry in entries if entry.slot.learner == name]
        return LearnerCosts(*_costs(plan, plan.owned[name], own), to_plain(config.learners[name].optimizer))

    def of_average(name: str) -> AverageCosts:
        own = [entry for entry in entries if entry.slot.of_average and entry.slot.owner == name]
        return AverageCosts(*_costs(plan, plan.averaged[name], own), to_plain(config.averages[name].decay))

    rules = [*range(len(config.rules)), *({leaf.rule for leaf in plan.leaves} & {None})]
    return Explanation(
        *_costs(plan, plan.leaves, entries),
        config=config.source,
        mesh=dict(plan.layout.mesh.shape) if plan.layout else None,
        trainable_parameters=sum(leaf.size for leaf in plan.leaves if leaf.learner),
        variable_bytes_per_device=sum(
            leaf.size * leaf.dtype.itemsize // specs.shards(plan, plan.specs[leaf.key]) for leaf in plan.leaves
        ),
        rules=[_rule(plan, index, bytes_by_leaf) for index in rules],
        learners={name: of_learner(name) for name in plan.owned},
        averages={name: of_average(name) for name in plan.averaged},
        replicated=_replicated(plan, entries),
        warnings=list(advice.likely_mistakes(plan)),
        _config=config,
    )


def _per_device(plan: Plan, entry: Entry) -> int:
    return entry.bytes // specs.shards(plan, entry.spec)


def _parameters(leaves: Sequence[Leaf]) -> int:
    return sum(leaf.size for leaf in leaves if leaf.collection == PARAMS)


def _costs(plan: Plan, leaves: Sequence[Leaf], entries: Sequence[Entry]) -> tuple[int, int, int, int, int]:
    """The fields of `Costs`."""
    on_device = sum(_per_device(plan, entry) for entry in entries if not entry.offloaded)
    offloaded = sum(_per_device(plan, entry) for entry in entries if entry.offloaded)
    return len(leaves), _parameters(leaves), sum(entry.bytes for entry in entries), on_device, offloaded


def _rule(plan: Plan, index: int | None, bytes_by_leaf: Mapping[Key | None, int]) -> RuleEffect:
    leaves = [leaf for leaf in plan.leaves if leaf.rule == index]
    rule = None if index is None else plan.config.rules[index]
    alike: dict[Hashable, list[Leaf]] = defaultdict(list)
    for leaf in leaves:
        name, decay = label(leaf.key), advice.weight_decay(plan, leaf)
        alike[folding.pattern(name), name.count("*"), leaf.shape, leaf.dtype, plan.specs[leaf.key], decay].append(leaf)
    return RuleEffect(
        index=index,
        selector={key: value for key, value in to_plain(rule or {}).items() if key in Selector.model_fields},
        learner=rule.learner if rule else None,
        update=rule.update if rule else "state",
        leaves=len(leaves),
        parameters=_parameters(leaves),
        groups=[_group(plan, members, bytes_by_leaf) for members in alike.values()],
    )


def _group(plan: Plan, leaves: list[Leaf], bytes_by_leaf: Mapping[Key | None, int]) -> LeafGroup:
    first = leaves[0]
    spec = plan.specs[first.key]
    return LeafGroup(
        path=folding.folded([label(leaf.key) for leaf in leaves]),
        paths=[leaf.path for leaf in leaves],
        collection=first.collection,
        shape=list(first.shape),
        dtype=str(first.dtype),
        parameters=_parameters(leaves),
        weight_decay=to_plain(advice.weight_decay(plan, first)),
        rate_scale=_rate_scale(plan, leaves),
        sharding=None if spec is None else to_plain(specs.axes_of(spec, len(first.shape))),
        state_bytes_per_device=sum(bytes_by_leaf[leaf.key] for leaf in leaves),
    )


def _rate_scale(plan: Plan, leaves: list[Leaf]) -> list[float] | Literal["scheduled"] | None:
    scheduled = False

    def read(value: Scalar) -> float:
        nonlocal scheduled
        scheduled |= isinstance(value, Schedule)
        return math.nan if isinstance(value, Schedule) else value

    factors = [x for leaf in leaves if leaf.learner for x in np.ravel(scales.factor(plan.config, leaf, read)).tolist()]
    if scheduled:
        return "scheduled"
    return [min(factors), max(factors)] if factors else None


def _replicated(plan: Plan, entries: Sequence[Entry]) -> list[ReplicatedState]:
    if plan.layout is None or plan.layout.mesh.size == 1:
        return []
    sizes: dict[tuple[str, str], int] = defaultdict(int)
    for entry in entries:
        if entry.slot.leaf and entry.spec is not None and specs.shards(plan, entry.spec) == 1:
            sizes[entry.slot.owner, folding.pattern(label(entry.slot.leaf))] += entry.bytes
    return [ReplicatedState(*names, size) for names, size in sorted(sizes.items(), key=lambda item: -item[1])]
