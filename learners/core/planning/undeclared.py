"""Finds a scanned stack that the config does not name, where that would mislead a selector with `ndim`.

Each leaf of a stack has one more axis than its layer. So `ndim: 2` would pick the norms' scales, and miss the kernels.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from learners.config.schema import Config
from learners.config.selector import Selector, fullmatch
from learners.core.plan import PARAMS, LeafSpec

_VECTOR = re.compile(r"(.*/)?(scale|bias|gamma|beta|b|(\w*norm\w*|ln_?\w*)(/w|/weight)?)", re.IGNORECASE)
_LAYERS = re.compile(r"(.*/)?(\w*layers|\w*blocks|Scan\w+)")
_USUAL_AXES = (0, 1)  # Flax's, and MaxText's


def problems(config: Config, leaves: Sequence[LeafSpec]) -> Iterator[str]:
    """`leaves` have their rules. Those under a prefix that `stacks` names are trusted, even if it excludes them."""
    if config.stacks == ():
        return
    named = [stack.match for stack in config.stacks or ()]
    covered = {leaf.key for leaf in leaves if any(fullmatch(x, prefix) for x in named for prefix in leaf.prefixes)}
    escape = "give that entry `exclude: '.*'` and `optional: true`" if covered else "write `stacks: []`"
    entries: list[str] = []
    examples: list[LeafSpec] = []
    for prefix, members in _modules(leaves).items():
        keys = {leaf.key for leaf in members}
        axis = _axis_of_layers(prefix, members) if covered.isdisjoint(keys) else None
        misread = [] if axis is None else [leaf for leaf in members if _is_misread(config, leaf)]
        if misread:
            entries.append(f"{{match: '{re.escape(prefix) or '[^/]+'}', axis: {axis}}}")
            examples.append(misread[0])
            covered |= keys
    if entries:
        yield (
            f"stacks: {examples[0].path}, of shape {examples[0].shape}, looks like a stack of scanned layers, so a "
            f"selector with `ndim` would count one axis too many. Add `stacks: [{', '.join(entries)}]`. "
            f"If `ndim` is meant for the arrays as they are, {escape} instead."
        )


def _modules(leaves: Sequence[LeafSpec]) -> dict[str, list[LeafSpec]]:
    """The parameters under each prefix, outer prefixes first. The whole model comes last, as it has no name."""
    modules: dict[str, list[LeafSpec]] = defaultdict(list)
    params = [leaf for leaf in leaves if leaf.collection == PARAMS]
    for leaf in params:
        for prefix in leaf.prefixes[:-1]:
            modules[prefix].append(leaf)
    return modules | {"": params}


def _is_misread(config: Config, leaf: LeafSpec) -> bool:
    """Whether a selector that reaches the leaf would decide otherwise for one axis fewer."""
    ndim = len(leaf.shape)
    return any(
        selector.fits(PARAMS, leaf.paths, ndim) != selector.fits(PARAMS, leaf.paths, ndim - 1)
        for selector in _selectors(config, leaf)
        if selector.ndim is not None
    )


def _selectors(config: Config, leaf: LeafSpec) -> Iterator[Selector]:
    yield from config.rules if leaf.rule is None else config.rules[: leaf.rule + 1]
    if not leaf.frozen:
        yield from config.averages.values()
    if leaf.learner:
        learner = config.learners[leaf.learner]
        yield from learner.optimizer.selectors()
        yield from [learner.independent_decay] if learner.independent_decay else []
        yield from config.lr_scales
        yield from (constraint.selector for constraint in config.constraints)


def _axis_of_layers(prefix: str, members: Sequence[LeafSpec]) -> int | None:
    """The axis that all members share, if their shapes and names look like a stack's."""
    ranks = [len(leaf.shape) for leaf in members]
    is_numbered = any(re.match(r"\w*\d/", leaf.path.removeprefix(f"{prefix}/")) for leaf in members)
    has_telling_name = _LAYERS.fullmatch(prefix) and not is_numbered and 3 in ranks
    if min(ranks) < 1 or max(ranks) < 3 or not (has_telling_name or _has_stacked_vector(members)):
        return None
    axes = [axis for axis in _USUAL_AXES if axis < min(ranks)]
    return next((axis for axis in axes if len({leaf.shape[axis] for leaf in members}) == 1), None)


def _has_stacked_vector(members: Sequence[LeafSpec]) -> bool:
    """A bias with the last axes of its kernel does not count: attention has such a one for its heads."""
    shapes = {leaf.path: leaf.shape for leaf in members}
    for leaf in members:
        kernel = shapes.get(leaf.path.removesuffix("bias") + "kernel", ())
        is_matrix = len(leaf.shape) == 2 and leaf.shape[1] > 1  # Equinox's convolutions have a bias of one column
        if is_matrix and _VECTOR.fullmatch(leaf.path) and kernel[-2:] != leaf.shape:
            return True
    return False
