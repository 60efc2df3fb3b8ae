"""Reads a scanned model as its unrolled twin, and joins the layers that a config treats alike into spans."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from learners.config.schema import Config, Stack
from learners.config.selector import fullmatch
from learners.core.parts import parts_of
from learners.core.plan import Cohorts, LeafSpec, Plan, Position, label, with_axis, without_axis
from learners.errors import ConfigError, listing, nearest


class Member(NamedTuple):
    """A variable that an entry of `stacks` fits."""

    variable: LeafSpec
    entry: int
    axis: int
    """As the entry gives it."""

    @property
    def depth(self) -> int | None:
        """None if the variable lacks the axis."""
        shape = self.variable.shape
        return shape[self.axis] if -len(shape) <= self.axis < len(shape) else None


def find(config: Config, variables: Sequence[LeafSpec]) -> dict[str, list[Member]]:
    """The variables under each prefix. The first entry that fits a variable applies."""
    found: dict[str, list[Member]] = defaultdict(list)
    for variable in variables:
        for index, stack in enumerate(config.stacks or ()):
            prefix = prefix_of(stack, variable)
            if prefix is not None:
                found[prefix].append(Member(variable, index, stack.axis))
                break
    return found


def prefix_of(stack: Stack, variable: LeafSpec) -> str | None:
    if stack.collection not in (None, variable.collection):
        return None
    if stack.exclude is not None and fullmatch(stack.exclude, variable.path):
        return None
    return next((prefix for prefix in variable.prefixes if fullmatch(stack.match, prefix)), None)


def is_unrolled(prefix: str, members: Sequence[Member]) -> bool:
    """Whether the prefix holds numbered layers, so that one config can serve both forms of a model."""
    layers: dict[str, set[Hashable]] = defaultdict(set)
    for variable, *_ in members:
        number, _, rest = variable.path[len(prefix) + 1 :].partition("/")
        layers[number].add((variable.collection, rest, variable.shape))
    # The items of a scanned list, such as `[kernel, bias]`, are numbered too. But they differ, and share one depth.
    alike = len(set(map(frozenset, layers.values()))) == 1
    return all(map(str.isdecimal, layers)) and (alike or not has_one_depth(members))


def has_one_depth(members: Sequence[Member]) -> bool:
    depths = {member.depth for member in members}
    return len(depths) == 1 and None not in depths


def layers_of(prefix: str, member: Member) -> list[LeafSpec]:
    variable, axis = member.variable, member.axis % len(member.variable.shape)
    shape, layers = without_axis(variable.shape, axis), []
    for index in range(variable.shape[axis]):
        aliases = (x.replace(f"{prefix}/", f"{prefix}/{index}/", 1) for x in variable.metadata.aliases)
        layers.append(
            variable._replace(
                keys=_keys(variable, prefix, str(index)),
                shape=shape,
                position=Position(variable, prefix, axis, index),
                metadata=variable.metadata._replace(aliases=tuple(aliases)),
            )
        )
    return layers


def _keys(variable: LeafSpec, prefix: str, key: str) -> tuple[str, ...]:
    keys, after = variable.path.split("/"), prefix.count("/") + 1
    return *keys[:after], key, *keys[after:]


def unroll(config: Config, variables: Sequence[LeafSpec]) -> list[LeafSpec]:
    """The leaves of the unrolled twin."""
    found = find(config, variables)
    stacks = {prefix: members for prefix, members in found.items() if not is_unrolled(prefix, members)}
    problems = [*_unused_entries(config, variables, found), *_problems(stacks)]
    if problems:
        raise ConfigError(listing((f"{config.source}: {problem}" for problem in problems), 20, "\n"))
    for prefix, members in found.items():
        is_optional = config.stacks and config.stacks[members[0].entry].optional
        if prefix not in stacks and has_one_depth(members) and not is_optional:
            raise ConfigError(
                f"{config.source}: stacks[{members[0].entry}]: {prefix} holds numbered layers. If the model is "
                f"unrolled, say `optional: true`. If each of them is a stack, match '{prefix}/\\d+'."
            )
    layers = {x.variable.key: layers_of(prefix, x) for prefix, members in stacks.items() for x in members if x.depth}
    leaves = [leaf for variable in variables for leaf in layers.get(variable.key, [variable])]
    if len({leaf.key for leaf in leaves}) < len(leaves):
        twice = {variable.key for variable in variables} & {x.key for each in layers.values() for x in each}
        raise ConfigError(f"{config.source}: stacks: {listing(map(label, sorted(twice)))} would name two leaves.")
    return leaves


def _unused_entries(config: Config, variables: Sequence[LeafSpec], found: dict[str, list[Member]]) -> Iterator[str]:
    used = {member.entry for members in found.values() for member in members}
    for index, stack in enumerate(config.stacks or ()):
        if index in used or stack.optional:
            continue
        taken = [label(variable.key) for variable in variables if prefix_of(stack, variable) is not None]
        if taken:
            yield (
                f"stacks[{index}]: '{stack.match}' fits only leaves that earlier entries took: {listing(taken)}. "
                r"A leaf is in one stack at most. To export experts, match within a layer: 'layers/\d+/experts'."
            )
            continue
        near = nearest(stack.match.replace(".*", ""), {x for leaf in variables for x in leaf.prefixes[:-1]})
        yield (
            f"stacks[{index}]: '{stack.match}' is a prefix of no path. It must match whole keys from the start of "
            f"a path, without the collection. The leaves: {listing(label(leaf.key) for leaf in variables)}."
        ) + (f" Nearest prefix: {near}" if near else "")


def _problems(stacks: dict[str, list[Member]]) -> Iterator[str]:
    fix = "Give the `axis` that `scan` added, and `exclude` leaves that the layers share."
    for prefix, members in stacks.items():
        by_depth: dict[int | None, list[str]] = defaultdict(list)
        for member in members:
            by_depth[member.depth].append(f"{label(member.variable.key)} {list(member.variable.shape)}")
        flat = next((member for member in members if member.depth is None), None)
        if flat:
            yield f"stacks[{flat.entry}].axis: there is no axis {flat.axis} in {listing(by_depth[None])}. {fix}"
        elif len(by_depth) > 1:
            depths = listing((f"{depth} in {listing(names, 4)}" for depth, names in by_depth.items()), separator="; ")
            yield f"stacks[{members[0].entry}]: the leaves under {prefix} differ in their depth: {depths}. {fix}"


def join(twin: Plan) -> Plan:
    """The plan in which neighbouring layers are one leaf, as far as the config and the cohorts treat them alike."""
    stacks: dict[LeafSpec, list[LeafSpec]] = defaultdict(list)
    for leaf in twin.leaves:
        if leaf.position:
            stacks[leaf.position.stack].append(leaf)
    if not stacks:
        return twin
    averaged = [{leaf.key for leaf in leaves} for leaves in twin.averaged.values()]
    selectors = {name: [x for part in parts_of(twin, name) for x in part.selectors()] for name in twin.owned}
    cohorts = [set(group) for link in twin.cohorts for group in link.groups]

    def treatment(layer: LeafSpec) -> object:
        selected = [layer.key in keys for keys in averaged]
        if layer.learner:
            selected += [*map(layer.fits, selectors[layer.learner]), *(layer.path in paths for paths in cohorts)]
        return layer.learner, layer.takes_state_updates, [index for index, _ in layer.scales], selected

    leaves = [leaf for leaf in twin.leaves if not leaf.position]
    for layers in stacks.values():
        layers.sort(key=lambda layer: layer.position or ())
        leaves += (_span(tuple(alike)) for _, alike in itertools.groupby(layers, treatment))
    return dataclasses.replace(twin, leaves=tuple(sorted(leaves, key=lambda leaf: leaf.key)))


def with_cohorts(plan: Plan, cohorts: tuple[Cohorts, ...]) -> Plan:
    """Its spans also end where a cohort does."""
    twin = dataclasses.replace(plan.unrolled, cohorts=cohorts)
    return dataclasses.replace(plan, leaves=join(twin).leaves, cohorts=cohorts)


def _span(layers: tuple[LeafSpec, ...]) -> LeafSpec:
    """A whole stack keeps its variable's path, so its state is what it would be without `stacks`."""
    first = layers[0]
    assert first.position is not None
    stack, prefix, axis, start = first.position
    shape = with_axis(first.shape, axis, len(layers))
    keys = stack.keys if shape == stack.shape else _keys(stack, prefix, f"{{{start}..{start + len(layers) - 1}}}")
    return first._replace(keys=keys, shape=shape, layers=layers)
