"""What a config does to a model, worked out from the plan alone."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from learners.config.calls import Schedule, Stage, to_plain
from learners.config.selector import Selector
from learners.core import blueprint, sharding
from learners.core.plan import PARAMS, Leaf, Plan, label
from learners.errors import listing
from learners.reports import render

_DECAYS = {"weight_decay": ("mask", "weight_decay_mask"), "weight_decay_rate": ("weight_decay_mask",)}
_EMBEDDING = re.compile(r"(?i)embed|(^|/)(wte|wpe|lm_head)(/|$)")
_NORM_OR_BIAS = re.compile(r"(?i)(^|/)(bias|scale)$|norm[^/]*/[^/]*$")


class Explanation(render.Report):
    def __init__(self, plan: Plan, facts: dict[str, Any]) -> None:
        super().__init__(facts, render.explanation(facts))
        self._plan = plan

    def plot_schedules(self, path: str | None = None) -> Any:
        """Draws every scheduled hyperparameter, and returns the matplotlib figure."""
        from learners.reports import plots

        return plots.schedules(self._plan.config, path)


def explain(plan: Plan) -> Explanation:
    config, entries = plan.config, blueprint.of(plan).entries
    by_leaf: dict[Any, int] = defaultdict(int)
    owners: dict[tuple[bool, str], list[blueprint.Entry]] = defaultdict(list)
    for entry in entries:
        owners[entry.slot.kind == "average", entry.slot.owner].append(entry)
        by_leaf[entry.slot.leaf] += 0 if entry.offloaded else entry.bytes // sharding.shards(plan, entry.spec)

    def counts(leaves: Sequence[Leaf]) -> dict[str, int]:
        return {"leaves": len(leaves), "parameters": sum(leaf.size for leaf in leaves if leaf.collection == PARAMS)}

    def rule(index: int | None) -> dict[str, Any]:
        leaves, own = [x for x in plan.leaves if x.rule == index], None if index is None else config.rules[index]
        return {
            "index": index,
            "selector": {key: x for key, x in to_plain(own or {}).items() if key in Selector.model_fields},
            "learner": own and own.learner,
            "update": own.update if own else "state",
            **counts(leaves),
            "groups": _fold(plan, leaves, by_leaf),
        }

    facts = {
        "config": config.source,
        "mesh": dict(plan.layout.mesh.shape) if plan.layout else None,
        **counts(plan.leaves),
        "trainable_parameters": sum(leaf.size for leaf in plan.leaves if leaf.learner),
        "variable_bytes_per_device": sum(_bytes(x) // sharding.shards(plan, plan.specs[x.key]) for x in plan.leaves),
        **_memory(plan, entries),
        "rules": [rule(index) for index in (*range(len(config.rules)), *{x.rule for x in plan.leaves} & {None})],
        "learners": {
            name: {
                "optimizer": to_plain(config.learners[name].optimizer),
                **counts(x),
                **_memory(plan, owners[False, name]),
            }
            for name, x in plan.owned.items()
        },
        "averages": {
            name: {"decay": to_plain(config.averages[name].decay), **counts(x), **_memory(plan, owners[True, name])}
            for name, x in plan.averaged.items()
        },
        "replicated": _replicated(plan, entries),
        "warnings": list(_warnings(plan)),
    }
    return Explanation(plan, facts)


def _bytes(leaf: Leaf) -> int:
    return int(leaf.size * leaf.dtype.itemsize)


def _memory(plan: Plan, entries: Sequence[blueprint.Entry]) -> dict[str, int]:
    shares = [(entry.bytes // sharding.shards(plan, entry.spec), entry.offloaded) for entry in entries]
    return {
        "state_bytes": sum(entry.bytes for entry in entries),
        "state_bytes_per_device": sum(size for size, offloaded in shares if not offloaded),
        "offloaded_bytes_per_device": sum(size for size, offloaded in shares if offloaded),
    }


def _pattern(name: str) -> str:
    return re.sub(r"(?<![^/_])\d+(?=/|$)", "*", name)


def _folded(names: list[str]) -> str:
    """`blocks/0/w`, `blocks/1/w` as `blocks/{0..1}/w`."""
    columns = zip(*(re.split(r"(?<![^/_])(\d+)(?=/|$)", name) for name in names), strict=True)
    return "".join(_span(sorted(map(int, set(column)))) if len(set(column)) > 1 else column[0] for column in columns)


def _span(numbers: list[int]) -> str:
    unbroken = numbers[-1] - numbers[0] == len(numbers) - 1
    return "{" + (f"{numbers[0]}..{numbers[-1]}" if unbroken else ",".join(map(str, numbers))) + "}"


def _fold(plan: Plan, leaves: list[Leaf], state_bytes: dict[Any, int]) -> list[dict[str, Any]]:
    """One row for leaves that differ only in a layer's number and in their rate scale."""
    groups: dict[Any, list[Leaf]] = defaultdict(list)
    for leaf in leaves:
        name = label(leaf.key)
        groups[
            _pattern(name), name.count("*"), leaf.shape, leaf.dtype, plan.specs[leaf.key], _decay(plan, leaf)
        ].append(leaf)
    rows = []
    for (_, _, shape, dtype, spec, decay), members in groups.items():
        scales = [scale for leaf in members for scale in _scales(plan, leaf)]
        rows.append(
            {
                "path": _folded([label(leaf.key) for leaf in members]),
                "paths": [leaf.path for leaf in members],
                "collection": members[0].collection,
                "shape": list(shape),
                "dtype": str(dtype),
                "parameters": sum(leaf.size for leaf in members if leaf.collection == PARAMS),
                "weight_decay": to_plain(decay),
                "rate_scale": "scheduled" if None in scales else [min(scales), max(scales)] if scales else None,
                "sharding": None if spec is None else to_plain(sharding.axes_of(spec, len(shape))),
                "state_bytes_per_device": sum(state_bytes[leaf.key] for leaf in members),
            }
        )
    return rows


def _scales(plan: Plan, leaf: Leaf) -> list[Any]:
    """The least and the greatest factor on a leaf's update; None if it follows a schedule."""
    if leaf.learner is None:
        return []
    first, last = 1.0, 1.0
    for index, depth in leaf.scales:
        entry = plan.config.lr_scales[index]
        scale, decay = 1.0 if entry.scale is None else entry.scale, entry.layer_decay or 1.0
        if isinstance(scale, Schedule) or isinstance(decay, Schedule):
            return [None]
        deepest = depth if entry.stack_axis is None else leaf.shape[entry.stack_axis] - 1
        first, last = first * scale * decay**deepest, last * scale * decay**depth
    return [first, last]


def _decay(plan: Plan, leaf: Leaf) -> Any:
    """The weight decay that reaches a leaf, optax's defaults included."""

    def passes(mask: Any) -> bool:
        return leaf.path in plan.masks[mask] if isinstance(mask, Selector) else mask is not False

    def search(stages: Sequence[Stage]) -> Any:
        for stage in stages:
            for argument, masks in _DECAYS.items():
                if (decay := stage.argument(argument)) and all(passes(stage.argument(mask)) for mask in masks):
                    return decay
            if passes(stage.argument("mask")) and (decay := search(list(stage.nested()))):
                return decay
        return None

    return search(plan.config.learners[leaf.learner].optimizer.stages) if leaf.learner else None


def _replicated(plan: Plan, entries: Sequence[blueprint.Entry]) -> list[dict[str, Any]]:
    """State of which every device of the mesh holds the whole, largest first."""
    sizes: dict[tuple[str, str], int] = defaultdict(int)
    for entry in entries if plan.layout and plan.layout.mesh.size > 1 else ():
        if entry.slot.leaf and entry.spec is not None and sharding.shards(plan, entry.spec) == 1:
            sizes[entry.slot.owner, _pattern(label(entry.slot.leaf))] += entry.bytes
    ranked = sorted(sizes.items(), key=lambda item: -item[1])
    return [{"owner": owner, "path": path, "bytes": size} for (owner, path), size in ranked]


def _warnings(plan: Plan) -> Iterator[str]:
    def some(leaves: list[Leaf]) -> str:
        return listing(dict.fromkeys(_pattern(leaf.path) for leaf in leaves), limit=3)

    for name, leaves in plan.owned.items():
        learner = plan.config.learners[name]
        stages = [stage.name for stage in learner.optimizer.walk()]
        if decayed := [x for x in leaves if (len(x.shape) < 2 or _NORM_OR_BIAS.search(x.path)) and _decay(plan, x)]:
            yield f"{name}: weight decay reaches norm scales or biases ({some(decayed)}). A mask can exclude them."
        if "muon" in stages and (embeddings := [leaf for leaf in leaves if _EMBEDDING.search(leaf.path)]):
            yield f"{name}: Muon gets an embedding or output layer ({some(embeddings)}). Adam suits these."
        if not learner.master_weights and (halves := [leaf for leaf in leaves if leaf.dtype.itemsize < 4]):
            yield f"{name}: small updates round away in half-precision leaves ({some(halves)}). Set `master_weights`."
        descends = {"scale", "scale_by_learning_rate", "scale_by_schedule"}.intersection(stages)
        if not descends and all(stage.startswith(("scale_by_", "clip", "add_", "trace")) for stage in stages):
            yield f"{name}: nothing flips the gradient's sign, so the loss would rise. Add `scale_by_learning_rate`."
        if plan.config.total_steps and learner.start_step >= plan.config.total_steps:
            yield f"{name}: starts at step {learner.start_step}, which is not before `total_steps`."
    for name, average in plan.config.averages.items():
        if average.dtype in ("bfloat16", "float16") and (isinstance(average.decay, Schedule) or average.decay > 0.99):
            yield f"{name}: at this decay most steps of a {average.dtype} average round away. Leave `dtype` out."
