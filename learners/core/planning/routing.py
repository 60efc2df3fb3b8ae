"""Makes a plan: gives every leaf its learner and its rate scales, and refuses a config that does not fit the model."""

import warnings
from collections.abc import Iterator, Sequence

from learners.config.schema import Config, LrScale, Rule
from learners.config.selector import Selector, fullmatch
from learners.core.parts import parts_of
from learners.core.plan import PARAMS, LeafSpec, Plan, TransformCohorts, label, why_nothing_matches
from learners.core.planning import stacks, undeclared
from learners.errors import ConfigError, bullets, listing


def route(config: Config, variables: Sequence[LeafSpec], cohorts: tuple[TransformCohorts, ...] = ()) -> Plan:
    """Returns the plan for a config and a model, without a layout.

    Of each variable, only the collection, keys, shape, dtype and metadata are read.
    """
    variables = [_without_routing(variable) for variable in variables]
    leaves = sorted(stacks.unroll(config, variables), key=lambda leaf: leaf.key)

    leaves = [_apply_rules(config, leaf) for leaf in leaves]
    _refuse(config, list(undeclared.problems(config, leaves)))
    _refuse(config, list(_rule_problems(config, leaves)))

    for index, scale in enumerate(config.lr_scales):
        leaves = _apply_scale(config, index, scale, leaves)

    twin = Plan(config, tuple(leaves), cohorts=cohorts)
    _refuse(config, [*_learner_problems(twin), *_selection_problems(twin, variables)])
    for mistake in _shadowed_sharding_rules(config, variables):
        warnings.warn(f"{config.source}: {mistake}", stacklevel=2)
    return stacks.join(twin)


def _without_routing(variable: LeafSpec) -> LeafSpec:
    return LeafSpec(variable.collection, variable.keys, variable.shape, variable.dtype, metadata=variable.metadata)


def _refuse(config: Config, problems: list[str]) -> None:
    """Raises a `ConfigError` that lists the problems, if there are any."""
    if problems:
        lines = [f"{config.source}: {problem}" for problem in problems]
        raise ConfigError(listing(lines, limit=20, separator="\n"))


def _apply_rules(config: Config, leaf: LeafSpec) -> LeafSpec:
    """Returns the leaf with the rule, the update type and the learner that the config gives it."""
    rule_indices = _rules_by_path(config, leaf)
    if not rule_indices:
        return leaf
    (path, index), *aliases = rule_indices.items()
    rule = config.rules[index]
    for alias, alias_index in aliases:
        alias_rule = config.rules[alias_index]
        if alias_rule.learner != rule.learner or alias_rule.update != rule.update:
            problem = (
                f"rules: {path} and {alias} are one tied weight, but rules[{index}] and rules[{alias_index}] differ on "
                "it. Let one rule match both paths."
            )
            _refuse(config, [problem])

    can_train = leaf.collection == PARAMS and leaf.floating
    learner = rule.learner if can_train else None
    wants_matrices = learner and config.learners[learner].optimizer.first_with("wants_matrices")
    if not wants_matrices:  # metadata that changes nothing must not make two plans differ
        leaf = leaf._replace(metadata=leaf.metadata._replace(matrix=None))
    return leaf._replace(rule=index, update=rule.update, learner=learner)


def _rules_by_path(config: Config, leaf: LeafSpec) -> dict[str, int]:
    """Returns, for each of a leaf's paths that a rule fits, the index of the first such rule."""
    rule_indices = {}
    for path in leaf.paths:
        for index, rule in enumerate(config.rules):
            if rule.fits(leaf.collection, [path], len(leaf.shape)):
                rule_indices[path] = index
                break
    return rule_indices


def _apply_scale(config: Config, index: int, scale: LrScale, leaves: list[LeafSpec]) -> list[LeafSpec]:
    """Returns the leaves, with one entry of `lr_scales` added to the `scales` of each trainable leaf that it fits."""
    # Frozen layers count too, so that freezing one does not change the rates of the others.
    selected = [leaf for leaf in leaves if leaf.collection == PARAMS and leaf.fits(scale)]
    if scale.layer_decay is not None and scale.stack_axis is None:
        layer_numbers = {leaf.key: _layer_number(config, index, scale, leaf) for leaf in selected}
    else:
        layer_numbers = {leaf.key: 0 for leaf in selected}
    last_layer = max(layer_numbers.values(), default=0)
    distances = {key: last_layer - number for key, number in layer_numbers.items()}

    if scale.stack_axis is not None:
        trainable = [leaf for leaf in selected if leaf.learner]
        _check_stack_axis(config, f"lr_scales[{index}].stack_axis", scale.stack_axis, trainable)
        for leaf in trainable:
            if leaf.position:
                depth = leaf.position.stack.shape[leaf.axis]
                distances[leaf.key] = depth - 1 - leaf.start

    def with_scale(leaf: LeafSpec) -> LeafSpec:
        if not leaf.learner or leaf.key not in distances:
            return leaf
        return leaf._replace(scales=(*leaf.scales, (index, distances[leaf.key])))

    return [with_scale(leaf) for leaf in leaves]


def _layer_number(config: Config, index: int, scale: LrScale, leaf: LeafSpec) -> int:
    """Returns the number that the group `layer` of the scale's regex captures in the leaf's path."""
    matches = (fullmatch(scale.match, path) for path in leaf.paths)
    text = next(match for match in matches if match)["layer"]
    if not text or not text.isdecimal():
        _refuse(config, [f"lr_scales[{index}]: in {leaf.path} the group `layer` is {text!r}, not a number."])
    return int(text)


def _check_stack_axis(config: Config, where: str, axis: int, leaves: list[LeafSpec]) -> None:
    """Checks that the leaves' layers can lie along the axis.

    The axis counts those of the array as it is stored, so that it means the same with `stacks` and without.
    """
    lacking_axis = []
    on_other_axis = set()
    for leaf in leaves:
        ndim = len(leaf.shape)
        if leaf.position:
            stack_ndim = ndim + 1
            if axis not in (leaf.axis, leaf.axis - stack_ndim):
                on_other_axis.add(leaf.position.stack.path)
        elif not -ndim <= axis < ndim:
            lacking_axis.append(leaf.path)

    if lacking_axis:
        _refuse(config, [f"{where}: there is no axis {axis} in {listing(lacking_axis)}."])
    if on_other_axis:
        paths = listing(sorted(on_other_axis))
        _refuse(config, [f"{where}: `stacks` has the layers of {paths} on another axis than {axis}."])


def _rule_problems(config: Config, leaves: list[LeafSpec]) -> Iterator[str]:
    yield from _unused_rules(config, leaves)

    unowned = [leaf.path for leaf in leaves if leaf.collection == PARAMS and leaf.rule is None]
    if unowned:
        yield f"rules: no rule fits these parameters:{bullets(unowned)}\nEnd with a rule whose `match` is '.*'."

    for index, rule in enumerate(config.rules):
        rule_leaves = [leaf for leaf in leaves if leaf.rule == index]
        yield from _learner_key_problems(index, rule, rule_leaves)


def _unused_rules(config: Config, leaves: list[LeafSpec]) -> Iterator[str]:
    used_indices = {leaf.rule for leaf in leaves}
    for leaf in leaves:
        if leaf.metadata.aliases:
            used_indices.update(_rules_by_path(config, leaf).values())

    for index, rule in enumerate(config.rules):
        if index in used_indices or rule.optional:
            continue
        taken = [leaf for leaf in leaves if leaf.fits(rule)]
        if taken:
            earlier_indices = sorted({leaf.rule or 0 for leaf in taken})
            earlier = listing(f"rules[{earlier_index}]" for earlier_index in earlier_indices)
            yield (
                f"rules[{index}]: '{rule.match}' fits only leaves that earlier rules already took ({earlier}), such as "
                f"{label(taken[0].key)}. The first rule that fits owns a leaf: move this one up, or remove it."
            )
        else:
            yield f"rules[{index}]: {why_nothing_matches(rule, leaves)}"


def _learner_key_problems(index: int, rule: Rule, rule_leaves: list[LeafSpec]) -> Iterator[str]:
    """Yields a problem if a rule lacks a learner that its leaves need, or has one although they cannot train."""
    if rule.learner is None and rule.update in ("all", "optimizer"):
        paths = [leaf.path for leaf in rule_leaves if leaf.collection == PARAMS and leaf.floating]
        if paths:
            yield f"rules[{index}]: names no `learner` for {listing(paths)}. Name one, or say `update: none`."

    is_catch_all = rule.match == ".*" and rule.collection is None
    if not rule.learner or is_catch_all or rule.optional:
        return
    if rule_leaves and not any(leaf.learner for leaf in rule_leaves):
        labels = listing(label(leaf.key) for leaf in rule_leaves)
        yield (
            f"rules[{index}]: gives {labels} to learner '{rule.learner}', but "
            "only floating leaves of `params` train. Move them there, or take `learner` off the rule."
        )


def _learner_problems(plan: Plan) -> Iterator[str]:
    for name, learner in plan.config.learners.items():
        if name in plan.owned:
            for part in parts_of(plan, name):
                yield from part.problems()
        elif not learner.optional:
            yield (
                f"learners.{name}: gets no floating leaf of params, and only `params` train. "
                "Add a rule for it, or `optional: true`."
            )


def _selection_problems(plan: Plan, variables: Sequence[LeafSpec]) -> Iterator[str]:
    """Yields a problem for each rate scale, constraint, average and sharding rule that would have no effect."""
    config = plan.config
    trainable = [leaf for leaf in plan.leaves if leaf.learner]

    for index, scale in enumerate(config.lr_scales):
        if not scale.optional and not any(index in dict(leaf.scales) for leaf in trainable):
            yield f"lr_scales[{index}]: {why_nothing_matches(scale, trainable, 'trainable leaf')}"

    for index, constraint in enumerate(config.constraints):
        if _needs_a_leaf(constraint.selector, trainable):
            yield f"constraints[{index}]: {why_nothing_matches(constraint.selector, trainable, 'trainable leaf')}"

    for name, average in config.averages.items():
        if not plan.averaged[name] and not average.optional:
            mutable = [leaf for leaf in plan.leaves if not leaf.frozen]
            yield f"averages.{name}: {why_nothing_matches(average, mutable, 'leaf that changes')}"
        if average.follows is not None and average.follows not in plan.owned and plan.averaged[name]:
            yield f"averages.{name}.follows: learner '{average.follows}' has no leaves, so the copy would never move."

    for index, rule in enumerate(config.sharding.rules):
        if _needs_a_leaf(rule, variables):
            yield f"sharding.rules[{index}]: {why_nothing_matches(rule, variables)}"


def _needs_a_leaf(selector: Selector, leaves: Sequence[LeafSpec]) -> bool:
    """Returns whether a selector fits none of the leaves, although it is not optional."""
    return not selector.optional and not any(leaf.fits(selector) for leaf in leaves)


def _shadowed_sharding_rules(config: Config, variables: Sequence[LeafSpec]) -> Iterator[str]:
    rules = config.sharding.rules
    used_indices = set()
    for variable in variables:
        for index, rule in enumerate(rules):
            if variable.fits(rule):
                used_indices.add(index)
                break

    for index, rule in enumerate(rules):
        if index not in used_indices and not rule.optional:
            yield f"sharding.rules[{index}]: '{rule.match}' fits only leaves that earlier rules took. Move it up."
