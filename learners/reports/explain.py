"""What a config does to a model, worked out from the plan alone."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Literal

import numpy as np

from learners.arrays import specs
from learners.config.calls import Scalar, Varying, to_plain
from learners.config.selector import Selector
from learners.optimizers.spread import Axes
from learners.parts import scales
from learners.plan import PARAMS, Key, Leaf, Plan, label, without_axis
from learners.planning import blueprint
from learners.planning.blueprint import Entry
from learners.reports import advice, render
from learners.reports.explanation import AverageCosts, Explanation, LeafGroup, LearnerCosts, ReplicatedState, RuleEffect


def explain(plan: Plan) -> Explanation:
    config, entries = plan.config, blueprint.of(plan).entries
    twin = plan.unrolled
    bytes_by_leaf: dict[Key, float] = defaultdict(float)
    for entry in entries:
        if entry.slot.leaf and not entry.offloaded:
            layers = plan.by_key[entry.slot.leaf].layers or [plan.by_key[entry.slot.leaf]]
            for layer in layers:
                bytes_by_leaf[layer.key] += _per_device(plan, entry) / len(layers)

    def of_learner(name: str) -> LearnerCosts:
        own = [entry for entry in entries if entry.slot.learner == name]
        return LearnerCosts(*_costs(plan, twin.owned[name], own), to_plain(config.learners[name].optimizer))

    def of_average(name: str) -> AverageCosts:
        own = [entry for entry in entries if entry.slot.of_average and entry.slot.owner == name]
        return AverageCosts(*_costs(plan, twin.averaged[name], own), to_plain(config.averages[name].decay))

    rules = [*range(len(config.rules)), *({leaf.rule for leaf in twin.leaves} & {None})]
    return Explanation(
        *_costs(plan, twin.leaves, entries),
        config=config.source,
        mesh=dict(plan.layout.mesh.shape) if plan.layout else None,
        trainable_parameters=sum(leaf.size for leaf in plan.leaves if leaf.learner),
        variable_bytes_per_device=sum(
            x.size * x.dtype.itemsize // specs.shards(plan, plan.specs[key]) for key, x in plan.variables.items()
        ),
        rules=[_rule(plan, index, bytes_by_leaf) for index in rules],
        learners={name: of_learner(name) for name in plan.owned},
        averages={name: of_average(name) for name in plan.averaged},
        replicated=_replicated(plan, entries),
        warnings=list(advice.likely_mistakes(twin)),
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


def _rule(plan: Plan, index: int | None, bytes_by_leaf: Mapping[Key, float]) -> RuleEffect:
    leaves = [leaf for leaf in plan.unrolled.leaves if leaf.rule == index]
    rule = None if index is None else plan.config.rules[index]
    alike: dict[Hashable, list[Leaf]] = defaultdict(list)
    for leaf in leaves:
        decay = advice.weight_decay(plan.unrolled, leaf)
        alike[render.shape_of(label(leaf.key)), leaf.shape, leaf.dtype, _split(plan, leaf), decay].append(leaf)
    return RuleEffect(
        index=index,
        selector={key: value for key, value in to_plain(rule or {}).items() if key in Selector.model_fields},
        learner=rule.learner if rule else None,
        update=rule.update if rule else "state",
        leaves=len(leaves),
        parameters=_parameters(leaves),
        groups=[_group(plan, members, bytes_by_leaf) for members in alike.values()],
    )


def _split(plan: Plan, leaf: Leaf) -> tuple[Axes, ...] | None:
    """The mesh axes along each of its axes. A layer has those of its stack, less any that split the layers."""
    variable = leaf.position.stack if leaf.position else leaf
    if plan.specs[variable.key] is None:
        return None
    split = specs.axes_of(plan.specs[variable.key], len(variable.shape))
    return without_axis(split, leaf.axis) if leaf.position else split


def _group(plan: Plan, leaves: list[Leaf], bytes_by_leaf: Mapping[Key, float]) -> LeafGroup:
    first = leaves[0]
    return LeafGroup(
        path=render.folded([label(leaf.key) for leaf in leaves]),
        paths=[leaf.path for leaf in leaves],
        collection=first.collection,
        shape=list(first.shape),
        dtype=str(first.dtype),
        parameters=_parameters(leaves),
        weight_decay=to_plain(advice.weight_decay(plan.unrolled, first)),
        rate_scale=_rate_scale(plan, leaves),
        sharding=to_plain(_split(plan, first)),
        state_bytes_per_device=round(sum(bytes_by_leaf[leaf.key] for leaf in leaves)),
    )


def _rate_scale(plan: Plan, leaves: list[Leaf]) -> list[float] | Literal["scheduled"] | None:
    scheduled = False

    def read(value: Scalar) -> float:
        nonlocal scheduled
        scheduled |= isinstance(value, Varying)
        return math.nan if isinstance(value, Varying) else value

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
            sizes[entry.slot.owner, render.pattern(label(entry.slot.leaf))] += entry.bytes
    return [ReplicatedState(*names, size) for names, size in sorted(sizes.items(), key=lambda item: -item[1])]
