"""Finds a scanned stack that the config does not name, where that would mislead a selector with `ndim`.

Each leaf of a stack has one more axis than its layer. So `ndim: 2` would pick the norms' scales, and miss the kernels.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from learners.config.schema import Config
from learners.config.selector import Selector, fullmatch
from learners.core.plan import PARAMS, LeafSpec

_VECTOR_PATH = re.compile(r"(.*/)?(scale|bias|gamma|beta|b|(\w*norm\w*|ln_?\w*)(/w|/weight)?)", re.IGNORECASE)
_STACK_PREFIX = re.compile(r"(.*/)?(\w*layers|\w*blocks|Scan\w+)")
_USUAL_AXES = (0, 1)  # Flax's, and MaxText's


def problems(config: Config, leaves: Sequence[LeafSpec]) -> Iterator[str]:
    """Yields a problem that names the entries to add to `stacks`, if any are missing.

    The leaves must already have their rules. A leaf under a prefix that `stacks` matches is trusted, even if the entry
    excludes it.
    """
    if config.stacks == ():
        return
    covered_keys = {leaf.key for leaf in leaves if _is_under_a_named_prefix(config, leaf)}
    opt_out = "give that entry `exclude: '.*'` and `optional: true`" if covered_keys else "write `stacks: []`"

    entries: list[str] = []
    examples: list[LeafSpec] = []
    for prefix, params in _params_by_prefix(leaves).items():
        keys = {leaf.key for leaf in params}
        if not covered_keys.isdisjoint(keys):
            continue
        axis = _axis_of_layers(prefix, params)
        if axis is None:
            continue
        misread = [leaf for leaf in params if _is_misread(config, leaf)]
        if misread:
            pattern = re.escape(prefix) or "[^/]+"
            entries.append(f"{{match: '{pattern}', axis: {axis}}}")
            examples.append(misread[0])
            covered_keys |= keys

    if entries:
        yield (
            f"stacks: {examples[0].path}, of shape {examples[0].shape}, looks like a stack of scanned layers, so a "
            f"selector with `ndim` would count one axis too many. Add `stacks: [{', '.join(entries)}]`. "
            f"If `ndim` is meant for the arrays as they are, {opt_out} instead."
        )


def _is_under_a_named_prefix(config: Config, leaf: LeafSpec) -> bool:
    return any(fullmatch(stack.match, prefix) for stack in config.stacks or () for prefix in leaf.prefixes)


def _params_by_prefix(leaves: Sequence[LeafSpec]) -> dict[str, list[LeafSpec]]:
    """Returns the parameters under each prefix, outer prefixes first. The whole model comes last, as it has no name."""
    by_prefix: dict[str, list[LeafSpec]] = defaultdict(list)
    params = [leaf for leaf in leaves if leaf.collection == PARAMS]
    for leaf in params:
        for prefix in leaf.prefixes[:-1]:
            by_prefix[prefix].append(leaf)
    return by_prefix | {"": params}


def _is_misread(config: Config, leaf: LeafSpec) -> bool:
    """Returns whether a selector that is tested on the leaf would decide otherwise for one axis fewer."""
    ndim = len(leaf.shape)
    return any(
        selector.fits(PARAMS, leaf.paths, ndim) != selector.fits(PARAMS, leaf.paths, ndim - 1)
        for selector in _selectors_tested_on(config, leaf)
        if selector.ndim is not None
    )


def _selectors_tested_on(config: Config, leaf: LeafSpec) -> Iterator[Selector]:
    if leaf.rule is None:
        yield from config.rules
    else:
        yield from config.rules[: leaf.rule + 1]
    if not leaf.frozen:
        yield from config.averages.values()
    if leaf.learner:
        learner = config.learners[leaf.learner]
        yield from learner.optimizer.selectors()
        if learner.independent_decay:
            yield learner.independent_decay
        yield from config.lr_scales
        for constraint in config.constraints:
            yield constraint.selector


def _axis_of_layers(prefix: str, params: Sequence[LeafSpec]) -> int | None:
    """Returns the axis on which the parameters under a prefix have one size, if they look like a stack's."""
    ranks = [len(leaf.shape) for leaf in params]
    has_numbered_child = any(re.match(r"\w*\d/", leaf.path.removeprefix(f"{prefix}/")) for leaf in params)
    has_telling_name = _STACK_PREFIX.fullmatch(prefix) and not has_numbered_child and 3 in ranks
    if min(ranks) < 1 or max(ranks) < 3:
        return None
    if not has_telling_name and not _has_stacked_vector(params):
        return None
    for axis in _USUAL_AXES:
        if axis < min(ranks) and len({leaf.shape[axis] for leaf in params}) == 1:
            return axis
    return None


def _has_stacked_vector(params: Sequence[LeafSpec]) -> bool:
    """Returns whether a parameter has the name of a vector, such as a norm's scale, but two axes.

    A bias with the last axes of its kernel does not count: attention has such a bias for its heads.
    """
    shapes = {leaf.path: leaf.shape for leaf in params}
    for leaf in params:
        kernel_shape = shapes.get(leaf.path.removesuffix("bias") + "kernel", ())
        is_matrix = len(leaf.shape) == 2 and leaf.shape[1] > 1  # Equinox's convolutions have a bias of one column
        if is_matrix and _VECTOR_PATH.fullmatch(leaf.path) and kernel_shape[-2:] != leaf.shape:
            return True
    return False
