"""Makes a plan: gives every leaf its owner and scales, and refuses a config that does not fit the model."""

import re
from collections.abc import Iterator, Sequence

import jax.numpy as jnp

from learners.config import registry
from learners.config.schema import Config, LrScale
from learners.config.selector import Selector
from learners.core import matrices
from learners.core.plan import PARAMS, Leaf, Plan, label
from learners.errors import ConfigError, bullets, listing, nearest


def route(config: Config, shapes: Sequence[Leaf]) -> Plan:
    """`shapes` are leaves of which only the collection, keys, shape and dtype are read."""
    leaves = [_own(config, leaf) for leaf in sorted(shapes, key=lambda leaf: leaf.key)]
    _refuse(config, list(_rule_problems(config, leaves)))
    for index, scale in enumerate(config.lr_scales):
        leaves = _scale(config, index, scale, leaves)
    plan = Plan(config, tuple(leaves))
    _refuse(config, [*_learner_problems(plan), *_selection_problems(plan), *matrices.kfac_problems(plan)])
    return plan


def _refuse(config: Config, problems: list[str]) -> None:
    if problems:
        raise ConfigError(listing((f"{config.source}: {problem}" for problem in problems), 20, "\n"))


def _own(config: Config, leaf: Leaf) -> Leaf:
    for index, rule in enumerate(config.rules):
        if leaf.fits(rule):
            learner = rule.learner if leaf.collection == PARAMS and leaf.floating else None
            return Leaf(*leaf[:4], index, rule.update, learner)
    return Leaf(*leaf[:4])


def _scale(config: Config, index: int, scale: LrScale, leaves: list[Leaf]) -> list[Leaf]:
    # Frozen layers count too, so that freezing one does not change the rates of the others.
    layers = {leaf.key: 0 for leaf in leaves if leaf.collection == PARAMS and leaf.fits(scale)}
    if scale.layer_decay is not None and scale.stack_axis is None:
        for key in layers:
            text = re.fullmatch(scale.match, key[1])["layer"]  # type: ignore[index]
            if not (text and text.isdecimal()):
                _refuse(config, [f"lr_scales[{index}]: in {key[1]} the group `layer` is {text!r}, not a number."])
            layers[key] = int(text)
    last = max(layers.values(), default=0)
    return [
        leaf._replace(scales=(*leaf.scales, (index, last - layers[leaf.key])))
        if leaf.learner and leaf.key in layers
        else leaf
        for leaf in leaves
    ]


def _rule_problems(config: Config, leaves: list[Leaf]) -> Iterator[str]:
    params = [leaf for leaf in leaves if leaf.collection == PARAMS]
    used = {leaf.rule for leaf in leaves}
    for index, rule in enumerate(config.rules):
        if index in used or rule.optional:
            continue
        if taken := [leaf for leaf in leaves if leaf.fits(rule)]:
            earlier = listing(f"rules[{i}]" for i in sorted({leaf.rule or 0 for leaf in taken}))
            yield (
                f"rules[{index}]: '{rule.match}' fits only leaves that earlier rules already took ({earlier}), such as "
                f"{label(taken[0].key)}. The first rule that fits owns a leaf: move this one up, or remove it."
            )
        else:
            yield f"rules[{index}]: {misses(rule, leaves)}"
    if unowned := [leaf.path for leaf in params if leaf.rule is None]:
        yield f"rules: no rule fits these parameters:{bullets(unowned)}\nEnd with a rule whose `match` is '.*'."
    for index, rule in enumerate(config.rules):
        mine = [leaf for leaf in params if leaf.rule == index and rule.update in ("all", "optimizer")]
        if rule.learner is None and (paths := [leaf.path for leaf in mine if leaf.floating]):
            yield f"rules[{index}]: names no `learner` for {listing(paths)}. Name one, or say `update: none`."
        if paths := [leaf.path for leaf in mine if jnp.issubdtype(leaf.dtype, jnp.complexfloating)]:
            yield f"rules[{index}]: complex parameters cannot be trained: {listing(paths)}. Store two real arrays."


def _learner_problems(plan: Plan) -> Iterator[str]:
    for name, learner in plan.config.learners.items():
        leaves = plan.owned.get(name, ())
        if not leaves:
            if not learner.optional:
                yield f"learners.{name}: gets no floating leaf of params. Add a rule for it, or `optional: true`."
            continue
        for stage in learner.optimizer.walk():
            for selector in stage.selectors():
                if not selector.optional and plan.masks[selector].isdisjoint(leaf.path for leaf in leaves):
                    cause = misses(selector, leaves, "leaf of this learner")
                    yield f"learners.{name}.optimizer: a selector of {stage.name}: {cause}"
        scaled = [leaf for leaf in leaves if leaf.scales]
        if scaled and (steering := learner.optimizer.among(registry.STEERING)):
            yield (
                f"lr_scales[{scaled[0].scales[0][0]}]: fits {scaled[0].path}, but {steering} (learner '{name}') keeps "
                "its own track of the weights, which a scaled update would break. Give these leaves their own learner."
            )


def _selection_problems(plan: Plan) -> Iterator[str]:
    config = plan.config
    trainable = [leaf for leaf in plan.leaves if leaf.learner]
    for index, scale in enumerate(config.lr_scales):
        mine = [leaf for leaf in trainable if index in dict(leaf.scales)]
        if not mine and not scale.optional:
            yield f"lr_scales[{index}]: {misses(scale, trainable, 'trainable leaf')}"
        axis = scale.stack_axis
        if axis is not None and (flat := [x.path for x in mine if not -len(x.shape) <= axis < len(x.shape)]):
            yield f"lr_scales[{index}].stack_axis: there is no axis {axis} in {listing(flat)}."
    for name, average in config.averages.items():
        if not plan.averaged[name] and not average.optional:
            yield f"averages.{name}: {misses(average, [x for x in plan.leaves if not x.frozen], 'leaf that changes')}"
        if average.follows is not None and average.follows not in plan.owned and plan.averaged[name]:
            yield f"averages.{name}.follows: learner '{average.follows}' has no leaves, so the copy would never move."
    for index, rule in enumerate(config.sharding.rules):
        if not rule.optional and not any(leaf.fits(rule) for leaf in plan.leaves):
            yield f"sharding.rules[{index}]: {misses(rule, plan.leaves)}"


def misses(selector: Selector, leaves: Sequence[Leaf], noun: str = "leaf") -> str:
    """Says that a selector picks nothing, and guesses why."""
    pattern, paths = selector.match, [leaf.path for leaf in leaves]

    def fits(candidate: str) -> bool:
        try:
            return any(re.fullmatch(candidate, path) for path in paths)
        except re.error:
            return False

    if fits(pattern):
        others = [f"`{key}`" for key in ("exclude", "ndim", "collection") if getattr(selector, key) is not None]
        return f"'{pattern}' matches no {noun} that also passes {listing(others) or 'its other keys'}."
    hint = "Add `optional: true` if that is intended."
    collection, _, rest = pattern.partition("/")
    wider = (f".*/{pattern}", f"{pattern}/.*", f".*/{pattern}/.*", f".*(?:{pattern}).*")
    if rest and collection in {PARAMS, *(leaf.collection for leaf in leaves)}:
        hint = f"Paths do not start with '{collection}/': they leave out the collection. Did you mean '{rest}'?"
    elif candidate := next(filter(fits, (*wider, ".*" + pattern.replace("/", "/(.*/)?"))), None):
        hint = f"It fits only part of a path, and patterns match the whole path. Did you mean '{candidate}'?"
        paths = [path for path in paths if re.fullmatch(candidate, path)]
    near = nearest(pattern.replace(".*", ""), paths)
    return f"'{pattern}' matches no {noun}.\n{hint}" + (f" Nearest path: {near}" if near else "")
