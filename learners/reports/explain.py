"""What a config does to a model, worked out from the plan alone, and how that is shown."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from learners.config.calls import Scalar, Varying, to_plain
from learners.config.schema import Config
from learners.config.selector import Selector
from learners.core.arrays import specs
from learners.core.parts import matrices, scales
from learners.core.plan import PARAMS, LeafKey, LeafSpec, Plan, label, without_axis
from learners.core.planning import state_spec
from learners.core.planning.state_spec import ArraySpec
from learners.optimizers.spread import Axes
from learners.reports import advice, render
from learners.reports.render import Document, Table, size

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Setting = float | dict[str, Any] | list[dict[str, Any]] | None
"""A part of a config, as plain data."""


@dataclasses.dataclass(frozen=True, repr=False)
class Costs:
    leaves: int
    parameters: int
    state_bytes: int
    state_bytes_per_device: int
    offloaded_bytes_per_device: int


@dataclasses.dataclass(frozen=True)
class LearnerCosts(Costs):
    optimizer: Setting


@dataclasses.dataclass(frozen=True)
class AverageCosts(Costs):
    decay: Setting


@dataclasses.dataclass(frozen=True)
class LeafGroup:
    """Leaves that differ only in a layer's number and in their rate scale."""

    path: str
    paths: list[str]
    collection: str
    shape: list[int]
    matrices: list[list[int]] | None
    """For a matrix optimizer: the count, the rows and the columns of what it sees in each leaf, block by block."""
    dtype: str
    parameters: int
    weight_decay: Setting
    rate_scale: list[float] | Literal["scheduled"] | None
    """The least and the greatest."""
    sharding: list[list[str]] | None
    state_bytes_per_device: int


@dataclasses.dataclass(frozen=True)
class RuleEffect:
    index: int | None
    """None for the leaves that no rule fits."""
    selector: dict[str, Any]
    learner: str | None
    update: str
    leaves: int
    parameters: int
    groups: list[LeafGroup]


@dataclasses.dataclass(frozen=True)
class ReplicatedState:
    owner: str
    path: str
    bytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(Costs, render.Report):
    """What a config does to a model: who owns each leaf, and what its state costs.

    It prints as tables and shows as HTML in a notebook. Its fields, or `to_dict`, give exact numbers.

    Attributes:
        parameters: the number of elements in `params`, of which `trainable_parameters` train.
        variable_bytes_per_device: what the variables take on one device.
        state_bytes: what the state takes in all. `state_bytes_per_device` and `offloaded_bytes_per_device` give
            one device's share, in its own memory and in its host's.
        rules: for each rule, the leaves that it owns.
        learners: for each learner its leaves, parameters and bytes. `averages` has the same.
        warnings: likely mistakes in the config.

    Example:
        >>> import jax.numpy as jnp, learners
        >>> learner = learners.CompositeLearner("default")
        >>> variables = {"params": {"body": {"kernel": jnp.eye(4)}, "head": {"kernel": jnp.ones((4, 1))}}}
        >>> explanation = learner.explain(variables)
        >>> explanation.parameters, explanation.learners["matrices"].parameters
        (20, 16)
    """

    config: str
    mesh: dict[str, int] | None
    trainable_parameters: int
    variable_bytes_per_device: int
    rules: list[RuleEffect]
    learners: dict[str, LearnerCosts]
    averages: dict[str, AverageCosts]
    replicated: list[ReplicatedState]
    """State of which every device holds the whole, largest first."""
    warnings: list[str]
    _config: Config

    def plot_schedules(self, path: str | None = None) -> "Figure":
        """Draws every scheduled hyperparameter, and returns the matplotlib figure."""
        from learners.reports import plots

        return plots.schedules(self._config, path)

    def _document(self) -> Document:
        where = f" on {render.mesh(self.mesh)}" if self.mesh else ""
        document: Document = [
            f"{self.config}: {self.parameters:,} parameters, {self.trainable_parameters:,} of them trainable. "
            f"Per device{where}: {size(self.variable_bytes_per_device)} of variables, "
            f"{size(self.state_bytes_per_device)} of state.",
            *(_rule_table(rule, sharded=bool(self.mesh)) for rule in self.rules),
        ]
        rows = [_owner_row(name, _brief(x.optimizer), x) for name, x in self.learners.items()]
        rows += [_owner_row(name, f"average, decay {_brief(x.decay)}", x) for name, x in self.averages.items()]
        document.append(Table("State", ["owner", "kind", "leaves", "parameters", "per device", "offloaded"], rows))
        if self.replicated:
            total = size(sum(each.bytes for each in self.replicated))
            rows = [[each.owner, each.path, size(each.bytes)] for each in self.replicated[:5]]
            title = f"Replicated on every device: {total} of state, the most for"
            document.append(Table(title, ["owner", "leaves", "size"], rows))
        return document + [f"\nWarning: {warning}" for warning in self.warnings]


def _brief(value: Setting) -> str:
    """A hyperparameter, or a chain of optimizers, in a few characters."""
    if isinstance(value, list):
        return " > ".join(map(_brief, value))
    if isinstance(value, dict) and value.get("ns_dtype") == "bfloat16":
        return f"{value['name']}, iterating in bfloat16"
    if isinstance(value, dict):
        return f"input {value['input']}" if "name" not in value else str(value["name"])
    return "-" if value is None else f"{value:g}"


def _owner_row(name: str, kind: str, costs: Costs) -> list[object]:
    memory = size(costs.state_bytes_per_device), size(costs.offloaded_bytes_per_device)
    return [name, kind, costs.leaves, f"{costs.parameters:,}", *memory]


def _rule_table(rule: RuleEffect, sharded: bool) -> Table:
    selector = " ".join(f"{key}={value}" for key, value in rule.selector.items()) or "match=.*"
    origin = "no rule" if rule.index is None else f"rules[{rule.index}] {selector}"
    owner = f"learner {rule.learner}, " if rule.learner else ""
    header = ["leaves", "shape", "as matrices", "parameters", "decay", "rate scale", "sharding", "state/device"]
    is_shown = {"sharding": sharded, "as matrices": any(group.matrices for group in rule.groups)}
    columns = [index for index, name in enumerate(header) if is_shown.get(name, True)]
    table = [[row[index] for index in columns] for row in (header, *map(_group_row, rule.groups))]
    return Table(f"{origin} -> {owner}update {rule.update}: {rule.parameters:,} parameters", table[0], table[1:])


def _group_row(group: LeafGroup) -> list[str]:
    scale = group.rate_scale or "-"
    return [
        group.path,
        f"{group.dtype}{group.shape}",
        " + ".join(f"{f'{n} of ' if n != 1 else ''}{rows}x{columns}" for n, rows, columns in group.matrices or ()),
        f"{group.parameters:,}",
        _brief(group.weight_decay),
        scale if isinstance(scale, str) else " to ".join(dict.fromkeys(f"{x:.3g}" for x in scale)),
        "unknown" if group.sharding is None else ", ".join("+".join(axes) or "-" for axes in group.sharding),
        size(group.state_bytes_per_device),
    ]


def explain(plan: Plan) -> Explanation:
    config, entries = plan.config, state_spec.of(plan).entries
    twin = plan.unrolled
    bytes_by_leaf: dict[LeafKey, float] = defaultdict(float)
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


def _per_device(plan: Plan, entry: ArraySpec) -> int:
    return entry.bytes // specs.shards(plan, entry.spec)


def _parameters(leaves: Sequence[LeafSpec]) -> int:
    return sum(leaf.size for leaf in leaves if leaf.collection == PARAMS)


def _costs(plan: Plan, leaves: Sequence[LeafSpec], entries: Sequence[ArraySpec]) -> tuple[int, int, int, int, int]:
    """The fields of `Costs`."""
    on_device = sum(_per_device(plan, entry) for entry in entries if not entry.offloaded)
    offloaded = sum(_per_device(plan, entry) for entry in entries if entry.offloaded)
    return len(leaves), _parameters(leaves), sum(entry.bytes for entry in entries), on_device, offloaded


def _rule(plan: Plan, index: int | None, bytes_by_leaf: Mapping[LeafKey, float]) -> RuleEffect:
    leaves = [leaf for leaf in plan.unrolled.leaves if leaf.rule == index]
    rule = None if index is None else plan.config.rules[index]
    alike: dict[Hashable, list[LeafSpec]] = defaultdict(list)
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


def _split(plan: Plan, leaf: LeafSpec) -> tuple[Axes, ...] | None:
    """The mesh axes along each of its axes. A layer has those of its stack, less any that split the layers."""
    variable = leaf.position.stack if leaf.position else leaf
    if plan.specs[variable.key] is None:
        return None
    split = specs.axes_of(plan.specs[variable.key], len(variable.shape))
    return without_axis(split, leaf.axis) if leaf.position else split


def _group(plan: Plan, leaves: list[LeafSpec], bytes_by_leaf: Mapping[LeafKey, float]) -> LeafGroup:
    first = leaves[0]
    return LeafGroup(
        path=render.folded([label(leaf.key) for leaf in leaves]),
        paths=[leaf.path for leaf in leaves],
        collection=first.collection,
        shape=list(first.shape),
        matrices=matrices.sizes(plan.unrolled, first),
        dtype=str(first.dtype),
        parameters=_parameters(leaves),
        weight_decay=to_plain(advice.weight_decay(plan.unrolled, first)),
        rate_scale=_rate_scale(plan, leaves),
        sharding=to_plain(_split(plan, first)),
        state_bytes_per_device=round(sum(bytes_by_leaf[leaf.key] for leaf in leaves)),
    )


def _rate_scale(plan: Plan, leaves: list[LeafSpec]) -> list[float] | Literal["scheduled"] | None:
    scheduled = False

    def read(value: Scalar) -> float:
        nonlocal scheduled
        scheduled |= isinstance(value, Varying)
        return math.nan if isinstance(value, Varying) else value

    factors = [x for leaf in leaves if leaf.learner for x in np.ravel(scales.factor(plan.config, leaf, read)).tolist()]
    if scheduled:
        return "scheduled"
    return [min(factors), max(factors)] if factors else None


def _replicated(plan: Plan, entries: Sequence[ArraySpec]) -> list[ReplicatedState]:
    if plan.layout is None or plan.layout.mesh.size == 1:
        return []
    sizes: dict[tuple[str, str], int] = defaultdict(int)
    for entry in entries:
        if entry.slot.leaf and entry.spec is not None and specs.shards(plan, entry.spec) == 1:
            sizes[entry.slot.owner, render.pattern(label(entry.slot.leaf))] += entry.bytes
    return [ReplicatedState(*names, size) for names, size in sorted(sizes.items(), key=lambda item: -item[1])]
