"""Explains what a config does to a model. All of it is worked out from the plan, so no array is needed."""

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
RateScale = list[float] | Literal["scheduled"] | None
"""The least and the greatest factor on the learning rate of some leaves. None if they do not train."""


@dataclasses.dataclass(frozen=True, repr=False)
class Costs:
    """The size of some leaves, and of the state that is kept for them."""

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
    """All the paths folded into one, such as `blocks/{0..3}/kernel`."""
    paths: list[str]
    collection: str
    shape: list[int]
    matrices: list[list[int]] | None
    """The matrices that a matrix optimizer sees in each leaf: their count, rows and columns, block by block."""
    dtype: str
    parameters: int
    weight_decay: Setting
    rate_scale: RateScale
    sharding: list[list[str]] | None
    """The mesh axes that split each axis of a leaf. None if that is unknown."""
    state_bytes_per_device: int


@dataclasses.dataclass(frozen=True)
class RuleEffect:
    """One of the config's rules, and the leaves that it owns."""

    index: int | None
    """The rule's index in `rules`. None for the leaves that no rule fits."""
    selector: dict[str, Any]
    learner: str | None
    update: str
    leaves: int
    parameters: int
    groups: list[LeafGroup]


@dataclasses.dataclass(frozen=True)
class ReplicatedState:
    """The state that a learner or an average keeps whole on every device, for the leaves of one path pattern."""

    owner: str
    path: str
    bytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(Costs, render.Report):
    """What a config does to a model: who owns each leaf, and what its state costs.

    `CompositeLearner.explain` returns it. It prints as tables and shows as HTML in a notebook. Its fields, or
    `to_dict`, give exact numbers.

    Attributes:
        leaves: the number of leaves. Each layer of a stack counts as one.
        parameters: the number of elements in `params`.
        state_bytes: the size of the whole state.
        state_bytes_per_device: one device's share of the state, in its own memory.
        offloaded_bytes_per_device: one device's share of the state, in its host's memory.
        config: where the config came from, such as its file or its recipe.
        mesh: the size of each mesh axis, or None without a mesh.
        trainable_parameters: the number of elements that a learner trains.
        variable_bytes_per_device: what the variables take on one device.
        rules: for each rule, the leaves that it owns.
        learners: for each learner, its leaves, parameters and bytes of state.
        averages: for each average, its leaves, parameters and bytes of state.
        replicated: the state of which every device holds the whole, largest first.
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
    warnings: list[str]
    _config: Config

    def plot_schedules(self, path: str | None = None) -> "Figure":
        """Draws every scheduled hyperparameter over the steps of the run. It needs the `plot` extra.

        Args:
            path: a file to save the picture to, such as `schedules.png`. Its suffix gives the format. By default,
                nothing is saved.

        Returns:
            The matplotlib figure, with a panel for each schedule.

        Example:
            >>> import jax.numpy as jnp, learners
            >>> rate = {"name": "cosine_decay_schedule", "init_value": 1e-3, "decay_steps": 1000}
            >>> optimizer = {"name": "adam", "learning_rate": rate}
            >>> config = {"rules": [{"learner": "all"}], "learners": {"all": {"optimizer": optimizer}}}
            >>> explanation = learners.CompositeLearner(config).explain({"params": {"kernel": jnp.eye(4)}})
            >>> figure = explanation.plot_schedules("schedules.png")
            >>> len(figure.axes)
            1
        """
        from learners.reports import plots

        return plots.schedules(self._config, path)

    def _document(self) -> Document:
        on_mesh = f" on {render.mesh(self.mesh)}" if self.mesh else ""
        summary = (
            f"{self.config}: {self.parameters:,} parameters, {self.trainable_parameters:,} of them trainable. "
            f"Per device{on_mesh}: {size(self.variable_bytes_per_device)} of variables, "
            f"{size(self.state_bytes_per_device)} of state."
        )
        document: Document = [summary]
        document += [_rule_table(rule, has_mesh=bool(self.mesh)) for rule in self.rules]
        document.append(_state_table(self.learners, self.averages))
        if self.replicated:
            document.append(_replicated_table(self.replicated))
        document += [f"\nWarning: {warning}" for warning in self.warnings]
        return document


def explain(plan: Plan) -> Explanation:
    config = plan.config
    state_arrays = state_spec.of(plan).entries
    unrolled = plan.unrolled

    bytes_by_leaf = _device_bytes_by_leaf(plan, state_arrays)
    rule_indices: list[int | None] = list(range(len(config.rules)))
    if any(leaf.rule is None for leaf in unrolled.leaves):
        rule_indices.append(None)

    learner_costs = {}
    for name in plan.owned:
        arrays = [array for array in state_arrays if array.slot.learner == name]
        costs = _cost_fields(plan, unrolled.owned[name], arrays)
        learner_costs[name] = LearnerCosts(**costs, optimizer=to_plain(config.learners[name].optimizer))

    average_costs = {}
    for name in plan.averaged:
        arrays = [array for array in state_arrays if array.slot.of_average and array.slot.owner == name]
        costs = _cost_fields(plan, unrolled.averaged[name], arrays)
        average_costs[name] = AverageCosts(**costs, decay=to_plain(config.averages[name].decay))

    return Explanation(
        **_cost_fields(plan, unrolled.leaves, state_arrays),
        config=config.source,
        mesh=dict(plan.layout.mesh.shape) if plan.layout else None,
        trainable_parameters=sum(leaf.size for leaf in plan.leaves if leaf.learner),
        variable_bytes_per_device=_variable_bytes_per_device(plan),
        rules=[_rule_effect(plan, index, bytes_by_leaf) for index in rule_indices],
        learners=learner_costs,
        averages=average_costs,
        replicated=_replicated_state(plan, state_arrays),
        warnings=list(advice.likely_mistakes(unrolled)),
        _config=config,
    )


def _bytes_per_device(plan: Plan, array: ArraySpec) -> int:
    return array.bytes // specs.shards(plan, array.spec)


def _variable_bytes_per_device(plan: Plan) -> int:
    total = 0
    for key, variable in plan.variables.items():
        variable_bytes = variable.size * variable.dtype.itemsize
        total += variable_bytes // specs.shards(plan, plan.specs[key])
    return total


def _device_bytes_by_leaf(plan: Plan, state_arrays: Sequence[ArraySpec]) -> dict[LeafKey, float]:
    """Returns the bytes of state that each leaf has on one device. The layers of a stack share its state evenly."""
    bytes_by_leaf: dict[LeafKey, float] = defaultdict(float)
    for array in state_arrays:
        if not array.slot.leaf or array.offloaded:
            continue
        leaf = plan.by_key[array.slot.leaf]
        layers = leaf.layers or [leaf]
        bytes_per_layer = _bytes_per_device(plan, array) / len(layers)
        for layer in layers:
            bytes_by_leaf[layer.key] += bytes_per_layer
    return bytes_by_leaf


def _count_parameters(leaves: Sequence[LeafSpec]) -> int:
    return sum(leaf.size for leaf in leaves if leaf.collection == PARAMS)


def _cost_fields(plan: Plan, leaves: Sequence[LeafSpec], state_arrays: Sequence[ArraySpec]) -> dict[str, int]:
    """Returns the fields of `Costs` for these leaves and their state."""
    return {
        "leaves": len(leaves),
        "parameters": _count_parameters(leaves),
        "state_bytes": sum(array.bytes for array in state_arrays),
        "state_bytes_per_device": sum(_bytes_per_device(plan, array) for array in state_arrays if not array.offloaded),
        "offloaded_bytes_per_device": sum(_bytes_per_device(plan, array) for array in state_arrays if array.offloaded),
    }


def _rule_effect(plan: Plan, index: int | None, bytes_by_leaf: Mapping[LeafKey, float]) -> RuleEffect:
    leaves = [leaf for leaf in plan.unrolled.leaves if leaf.rule == index]
    groups: dict[Hashable, list[LeafSpec]] = defaultdict(list)
    for leaf in leaves:
        path_pattern = render.text_around_numbers(label(leaf.key))
        weight_decay = advice.weight_decay(plan.unrolled, leaf)
        groups[path_pattern, leaf.shape, leaf.dtype, _mesh_axes(plan, leaf), weight_decay].append(leaf)

    rule = None if index is None else plan.config.rules[index]
    rule_fields = to_plain(rule or {})
    return RuleEffect(
        index=index,
        selector={key: value for key, value in rule_fields.items() if key in Selector.model_fields},
        learner=rule.learner if rule else None,
        update=rule.update if rule else "state",
        leaves=len(leaves),
        parameters=_count_parameters(leaves),
        groups=[_leaf_group(plan, members, bytes_by_leaf) for members in groups.values()],
    )


def _mesh_axes(plan: Plan, leaf: LeafSpec) -> tuple[Axes, ...] | None:
    """Returns the mesh axes that split each axis of a leaf. A layer has its stack's, less any that split the layers."""
    variable = leaf.position.stack if leaf.position else leaf
    spec = plan.specs[variable.key]
    if spec is None:
        return None
    mesh_axes = specs.axes_of(spec, len(variable.shape))
    return without_axis(mesh_axes, leaf.axis) if leaf.position else mesh_axes


def _leaf_group(plan: Plan, leaves: list[LeafSpec], bytes_by_leaf: Mapping[LeafKey, float]) -> LeafGroup:
    first = leaves[0]
    return LeafGroup(
        path=render.fold_paths([label(leaf.key) for leaf in leaves]),
        paths=[leaf.path for leaf in leaves],
        collection=first.collection,
        shape=list(first.shape),
        matrices=matrices.sizes(plan.unrolled, first),
        dtype=str(first.dtype),
        parameters=_count_parameters(leaves),
        weight_decay=to_plain(advice.weight_decay(plan.unrolled, first)),
        rate_scale=_rate_scale(plan, leaves),
        sharding=to_plain(_mesh_axes(plan, first)),
        state_bytes_per_device=round(sum(bytes_by_leaf[leaf.key] for leaf in leaves)),
    )


def _rate_scale(plan: Plan, leaves: list[LeafSpec]) -> RateScale:
    is_scheduled = False

    def read_constant(value: Scalar) -> float:
        nonlocal is_scheduled
        if isinstance(value, Varying):
            is_scheduled = True
            return math.nan
        return value

    factors = []
    for leaf in leaves:
        if leaf.learner:
            factors += np.ravel(scales.factor(plan.config, leaf, read_constant)).tolist()
    if is_scheduled:
        return "scheduled"
    return [min(factors), max(factors)] if factors else None


def _replicated_state(plan: Plan, state_arrays: Sequence[ArraySpec]) -> list[ReplicatedState]:
    """Returns the state of leaves that no mesh axis splits, largest first. On one device, none counts."""
    if plan.layout is None or plan.layout.mesh.size == 1:
        return []
    totals: dict[tuple[str, str], int] = defaultdict(int)
    for array in state_arrays:
        if array.slot.leaf and array.spec is not None and specs.shards(plan, array.spec) == 1:
            path_pattern = render.mask_numbers(label(array.slot.leaf))
            totals[array.slot.owner, path_pattern] += array.bytes
    replicated = [ReplicatedState(owner, path, total) for (owner, path), total in totals.items()]
    return sorted(replicated, key=lambda state: -state.bytes)


def _rule_table(rule: RuleEffect, has_mesh: bool) -> Table:
    selector = " ".join(f"{key}={value}" for key, value in rule.selector.items()) or "match=.*"
    origin = "no rule" if rule.index is None else f"rules[{rule.index}] {selector}"
    owner = f"learner {rule.learner}, " if rule.learner else ""
    title = f"{origin} -> {owner}update {rule.update}: {rule.parameters:,} parameters"

    header = ["leaves", "shape", "as matrices", "parameters", "decay", "rate scale", "sharding", "state/device"]
    if not has_mesh:
        header.remove("sharding")
    if not any(group.matrices for group in rule.groups):
        header.remove("as matrices")
    rows = []
    for group in rule.groups:
        cells = _group_cells(group)
        rows.append([cells[column] for column in header])
    return Table(title, header, rows)


def _group_cells(group: LeafGroup) -> dict[str, str]:
    return {
        "leaves": group.path,
        "shape": f"{group.dtype}{group.shape}",
        "as matrices": _format_matrices(group.matrices or []),
        "parameters": f"{group.parameters:,}",
        "decay": _format_setting(group.weight_decay),
        "rate scale": _format_rate_scale(group.rate_scale),
        "sharding": _format_sharding(group.sharding),
        "state/device": size(group.state_bytes_per_device),
    }


def _state_table(learners: Mapping[str, LearnerCosts], averages: Mapping[str, AverageCosts]) -> Table:
    rows = []
    for name, learner in learners.items():
        rows.append(_state_row(name, _format_setting(learner.optimizer), learner))
    for name, average in averages.items():
        rows.append(_state_row(name, f"average, decay {_format_setting(average.decay)}", average))
    return Table("State", ["owner", "kind", "leaves", "parameters", "per device", "offloaded"], rows)


def _state_row(owner: str, kind: str, costs: Costs) -> list[object]:
    on_device = size(costs.state_bytes_per_device)
    offloaded = size(costs.offloaded_bytes_per_device)
    return [owner, kind, costs.leaves, f"{costs.parameters:,}", on_device, offloaded]


def _replicated_table(replicated: Sequence[ReplicatedState]) -> Table:
    total = size(sum(state.bytes for state in replicated))
    rows = [[state.owner, state.path, size(state.bytes)] for state in replicated[:5]]
    return Table(f"Replicated on every device: {total} of state, the most for", ["owner", "leaves", "size"], rows)


def _format_setting(value: Setting) -> str:
    """Formats a hyperparameter, or a chain of optimizers, in a few characters."""
    if value is None:
        return "-"
    if isinstance(value, list):
        return " > ".join(_format_setting(transform) for transform in value)
    if not isinstance(value, dict):
        return f"{value:g}"
    if value.get("ns_dtype") == "bfloat16":
        return f"{value['name']}, iterating in bfloat16"
    if "name" in value:
        return str(value["name"])
    return f"input {value['input']}"


def _format_matrices(blocks: list[list[int]]) -> str:
    texts = []
    for count, rows, columns in blocks:
        matrix = f"{rows}x{columns}"
        texts.append(matrix if count == 1 else f"{count} of {matrix}")
    return " + ".join(texts)


def _format_rate_scale(rate_scale: RateScale) -> str:
    if rate_scale is None:
        return "-"
    if isinstance(rate_scale, str):
        return rate_scale
    least, greatest = (f"{factor:.3g}" for factor in rate_scale)
    return least if least == greatest else f"{least} to {greatest}"


def _format_sharding(sharding: list[list[str]] | None) -> str:
    if sharding is None:
        return "unknown"
    return ", ".join("+".join(mesh_axes) or "-" for mesh_axes in sharding)
