"""What `explain` finds, and how it is shown."""

import dataclasses
from typing import TYPE_CHECKING, Any, Literal

from learners.config.schema import Config
from learners.reports import render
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
    header = ["leaves", "shape", "parameters", "decay", "rate scale", "sharding", "state/device"]
    columns = [index for index, name in enumerate(header) if sharded or name != "sharding"]
    table = [[row[index] for index in columns] for row in (header, *map(_group_row, rule.groups))]
    return Table(f"{origin} -> {owner}update {rule.update}: {rule.parameters:,} parameters", table[0], table[1:])


def _group_row(group: LeafGroup) -> list[str]:
    scale = group.rate_scale or "-"
    return [
        group.path,
        f"{group.dtype}{group.shape}",
        f"{group.parameters:,}",
        _brief(group.weight_decay),
        scale if isinstance(scale, str) else " to ".join(dict.fromkeys(f"{x:.3g}" for x in scale)),
        "unknown" if group.sharding is None else ", ".join("+".join(axes) or "-" for axes in group.sharding),
        size(group.state_bytes_per_device),
    ]
