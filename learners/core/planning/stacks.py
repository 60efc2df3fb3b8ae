"""Reads a scanned model as its unrolled twin, and joins the layers that a config treats alike into spans.

An entry of the config's `stacks` matches a *prefix* of paths, after which the layer's number is put: with the prefix
`layers`, the variable `layers/kernel` unrolls to `layers/0/kernel`, `layers/1/kernel` and so on.
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from learners.config.schema import Config, Stack
from learners.config.selector import Selector, fullmatch
from learners.core.parts import parts_of
from learners.core.plan import LeafKey, LeafSpec, Plan, Position, TransformCohorts, label, with_axis, without_axis
from learners.errors import ConfigError, listing, nearest


class StackedVariable(NamedTuple):
    """A variable that an entry of `stacks` fits."""

    variable: LeafSpec
    entry: int
    """The index of the entry."""
    axis: int
    """The axis of the layers as the entry gives it, which may be negative or out of range."""

    @property
    def depth(self) -> int | None:
        """The number of layers, or None if the variable lacks the axis."""
        shape = self.variable.shape
        return shape[self.axis] if -len(shape) <= self.axis < len(shape) else None


def find(config: Config, variables: Sequence[LeafSpec]) -> dict[str, list[StackedVariable]]:
    """Returns the variables under each prefix that `stacks` matches. The first entry that fits a variable applies."""
    by_prefix: dict[str, list[StackedVariable]] = defaultdict(list)
    for variable in variables:
        for index, stack in enumerate(config.stacks or ()):
            prefix = prefix_of(stack, variable)
            if prefix is not None:
                by_prefix[prefix].append(StackedVariable(variable, index, stack.axis))
                break
    return by_prefix


def prefix_of(stack: Stack, variable: LeafSpec) -> str | None:
    """Returns the shortest prefix of the variable's path that the entry matches, or None if the entry does not fit."""
    if stack.collection not in (None, variable.collection):
        return None
    if stack.exclude is not None and fullmatch(stack.exclude, variable.path):
        return None
    return next((prefix for prefix in variable.prefixes if fullmatch(stack.match, prefix)), None)


def is_unrolled(prefix: str, members: Sequence[StackedVariable]) -> bool:
    """Returns whether the prefix already holds numbered layers, so that one config can serve both forms of a model."""
    contents: dict[str, set[Hashable]] = defaultdict(set)
    for member in members:
        variable = member.variable
        after_prefix = variable.path[len(prefix) + 1 :]
        child, _, rest = after_prefix.partition("/")
        contents[child].add((variable.collection, rest, variable.shape))

    if not all(child.isdecimal() for child in contents):
        return False
    # The items of a scanned list, such as `[kernel, bias]`, are numbered too. But they differ, and share one depth.
    are_alike = len({frozenset(content) for content in contents.values()}) == 1
    return are_alike or not has_one_depth(members)


def has_one_depth(members: Sequence[StackedVariable]) -> bool:
    depths = {member.depth for member in members}
    return len(depths) == 1 and None not in depths


def unroll(config: Config, variables: Sequence[LeafSpec]) -> list[LeafSpec]:
    """Returns the leaves of the unrolled twin, and refuses `stacks` that do not fit the variables."""
    by_prefix = find(config, variables)
    stacks = {prefix: members for prefix, members in by_prefix.items() if not is_unrolled(prefix, members)}

    problems = [*_unused_entries(config, variables, by_prefix), *_depth_problems(stacks)]
    if problems:
        lines = [f"{config.source}: {problem}" for problem in problems]
        raise ConfigError(listing(lines, limit=20, separator="\n"))
    for prefix, members in by_prefix.items():
        if prefix not in stacks:
            _check_numbered_layers(config, prefix, members)

    layers: dict[LeafKey, list[LeafSpec]] = {}
    for prefix, members in stacks.items():
        for member in members:
            if member.depth:
                layers[member.variable.key] = _layers_of(prefix, member)
    leaves = [leaf for variable in variables for leaf in layers.get(variable.key, [variable])]

    if len({leaf.key for leaf in leaves}) < len(leaves):
        layer_keys = {layer.key for layer in itertools.chain.from_iterable(layers.values())}
        clashes = sorted(layer_keys & {variable.key for variable in variables})
        raise ConfigError(f"{config.source}: stacks: {listing(map(label, clashes))} would name two leaves.")
    return leaves


def _layers_of(prefix: str, member: StackedVariable) -> list[LeafSpec]:
    variable = member.variable
    axis = member.axis % len(variable.shape)
    layer_shape = without_axis(variable.shape, axis)
    layers = []
    for number in range(variable.shape[axis]):
        aliases = tuple(alias.replace(f"{prefix}/", f"{prefix}/{number}/", 1) for alias in variable.metadata.aliases)
        layer = variable._replace(
            keys=_insert_key(variable, prefix, str(number)),
            shape=layer_shape,
            position=Position(variable, prefix, axis, number),
            metadata=variable.metadata._replace(aliases=aliases),
        )
        layers.append(layer)
    return layers


def _insert_key(variable: LeafSpec, prefix: str, key: str) -> tuple[str, ...]:
    """Returns the keys of the variable's path, with one more key after the prefix."""
    keys = variable.path.split("/")
    prefix_length = prefix.count("/") + 1
    return *keys[:prefix_length], key, *keys[prefix_length:]


def _check_numbered_layers(config: Config, prefix: str, members: Sequence[StackedVariable]) -> None:
    """Refuses numbered layers that could each be a stack, unless the entry says that the model may have no stack."""
    index = members[0].entry
    is_optional = config.stacks and config.stacks[index].optional
    if has_one_depth(members) and not is_optional:
        raise ConfigError(
            f"{config.source}: stacks[{index}]: {prefix} holds numbered layers. If the model is "
            f"unrolled, say `optional: true`. If each of them is a stack, match '{prefix}/\\d+'."
        )


def _unused_entries(
    config: Config, variables: Sequence[LeafSpec], by_prefix: dict[str, list[StackedVariable]]
) -> Iterator[str]:
    used_indices = {member.entry for members in by_prefix.values() for member in members}
    for index, stack in enumerate(config.stacks or ()):
        if index not in used_indices and not stack.optional:
            yield f"stacks[{index}]: {_why_unused(stack, variables)}"


def _why_unused(stack: Stack, variables: Sequence[LeafSpec]) -> str:
    taken = [label(variable.key) for variable in variables if prefix_of(stack, variable) is not None]
    if taken:
        return (
            f"'{stack.match}' fits only leaves that earlier entries took: {listing(taken)}. "
            r"A leaf is in one stack at most. To export experts, match within a layer: 'layers/\d+/experts'."
        )

    message = (
        f"'{stack.match}' is a prefix of no path. It must match whole keys from the start of "
        f"a path, without the collection. The leaves: {listing(label(variable.key) for variable in variables)}."
    )
    prefixes = {prefix for variable in variables for prefix in variable.prefixes[:-1]}
    nearest_prefix = nearest(stack.match.replace(".*", ""), prefixes)
    if nearest_prefix:
        message += f" Nearest prefix: {nearest_prefix}"
    return message


def _depth_problems(stacks: dict[str, list[StackedVariable]]) -> Iterator[str]:
    """Yields a problem for each prefix whose variables do not all have the same number of layers."""
    fix = "Give the `axis` that `scan` added, and `exclude` leaves that the layers share."
    for prefix, members in stacks.items():
        by_depth: dict[int | None, list[str]] = defaultdict(list)
        for member in members:
            by_depth[member.depth].append(f"{label(member.variable.key)} {list(member.variable.shape)}")

        if None in by_depth:
            first = next(member for member in members if member.depth is None)
            yield f"stacks[{first.entry}].axis: there is no axis {first.axis} in {listing(by_depth[None])}. {fix}"
        elif len(by_depth) > 1:
            groups = [f"{depth} in {listing(names, limit=4)}" for depth, names in by_depth.items()]
            depths = listing(groups, separator="; ")
            yield f"stacks[{members[0].entry}]: the leaves under {prefix} differ in their depth: {depths}. {fix}"


def join(twin: Plan) -> Plan:
    """Returns the plan in which neighbouring layers are one leaf, as far as the config and cohorts treat them alike."""
    layers_by_stack: dict[LeafSpec, list[LeafSpec]] = defaultdict(list)
    for leaf in twin.leaves:
        if leaf.position:
            layers_by_stack[leaf.position.stack].append(leaf)
    if not layers_by_stack:
        return twin

    keys_by_average = [{leaf.key for leaf in leaves} for leaves in twin.averaged.values()]
    selectors = {learner: _selectors_of(twin, learner) for learner in twin.owned}
    paths_by_cohort = [set(group) for cohorts in twin.cohorts for group in cohorts.groups]

    def treatment(layer: LeafSpec) -> object:
        """Returns a value that is equal for two layers if they can share a span."""
        scale_indices = [index for index, _ in layer.scales]
        memberships = [layer.key in keys for keys in keys_by_average]
        if layer.learner:
            memberships += [layer.fits(selector) for selector in selectors[layer.learner]]
            memberships += [layer.path in paths for paths in paths_by_cohort]
        return layer.learner, layer.takes_state_updates, scale_indices, memberships

    leaves = [leaf for leaf in twin.leaves if not leaf.position]
    for layers in layers_by_stack.values():
        layers.sort(key=lambda layer: layer.start)
        for _, neighbours in itertools.groupby(layers, treatment):
            leaves.append(_span(tuple(neighbours)))
    leaves.sort(key=lambda leaf: leaf.key)
    return dataclasses.replace(twin, leaves=tuple(leaves))


def _selectors_of(plan: Plan, learner: str) -> list[Selector]:
    return [selector for part in parts_of(plan, learner) for selector in part.selectors()]


def with_cohorts(plan: Plan, cohorts: tuple[TransformCohorts, ...]) -> Plan:
    """Returns the plan with these cohorts, and with spans that also end where a cohort does."""
    twin = dataclasses.replace(plan.unrolled, cohorts=cohorts)
    return dataclasses.replace(plan, leaves=join(twin).leaves, cohorts=cohorts)


def _span(layers: tuple[LeafSpec, ...]) -> LeafSpec:
    """Returns one leaf for neighbouring layers of a stack."""
    first = layers[0]
    assert first.position is not None
    stack, prefix, axis, start = first.position
    shape = with_axis(first.shape, axis, len(layers))
    if shape == stack.shape:
        keys = stack.keys  # a whole stack keeps its path, so that its state is what it would be without `stacks`
    else:
        last = start + len(layers) - 1
        keys = _insert_key(stack, prefix, f"{{{start}..{last}}}")
    return first._replace(keys=keys, shape=shape, layers=layers)
