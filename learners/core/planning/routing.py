"""Makes a plan: gives every leaf its owner and scales, and refuses a config that does not fit the model."""

import warnings
from collections.abc import Iterator, Sequence

from learners.config.schema import Config, LrScale
from learners.config.selector import fullmatch
from learners.core.parts import parts_of
from learners.core.plan import PARAMS, Cohorts, LeafSpec, Plan, label, misses
from learners.core.planning import stacks, undeclared
from learners.errors import ConfigError, bullets, listing


def route(config: Config, variables: Sequence[LeafSpec], cohorts: tuple[Cohorts, ...] = ()) -> Plan:
    """`variables` are leaves of which only the collection, keys, shape, dtype and facts are read."""
    variables = [LeafSpec(*variable[:4], metadata=variable.metadata) for variable in variables]
    leaves = [_own(config, leaf) for leaf in sorted(stacks.unroll(config, variables), key=lambda leaf: leaf.key)]
    _refuse(config, list(undeclared.problems(config, leaves)))
    _refuse(config, list(_rule_problems(config, leaves)))
    for index, scale in enumerate(config.lr_scales):
        leaves = _scale(config, index, scale, leaves)
    twin = Plan(config, tuple(leaves), cohorts=cohorts)
    _refuse(config, [*_learner_problems(twin), *_selection_problems(twin, variables)])
    for mistake in _shadowed_sharding_rules(config, variables):
        warnings.warn(f"{config.source}: {mistake}", stacklevel=2)
    return stacks.join(twin)


def _refuse(config: Config, problems: list[str]) -> None:
    if problems:
        raise ConfigError(listing((f"{config.source}: {problem}" for problem in problems), 20, "\n"))


def _own(config: Config, leaf: LeafSpec) -> LeafSpec:
    rules = _rules_by_path(config, leaf)
    if not rules:
        return leaf
    (path, index), *others = rules.items()
    rule = config.rules[index]
    for alias, other in others:
        if (config.rules[other].learner, config.rules[other].update) != (rule.learner, rule.update):
            problem = f"{path} and {alias} are one tied weight, but rules[{index}] and rules[{other}] differ on it."
            _refuse(config, [f"rules: {problem} Let one rule match both paths."])
    learner = rule.learner if leaf.collection == PARAMS and leaf.floating else None
    # A fact that changes nothing must not make two plans differ.
    if not (learner and config.learners[learner].optimizer.first_with("wants_matrices")):
        leaf = leaf._replace(metadata=leaf.metadata._replace(matrix=None))
    return leaf._replace(rule=index, update=rule.update, learner=learner)


def _rules_by_path(config: Config, leaf: LeafSpec) -> dict[str, int]:
    """The first rule that fits each of a leaf's paths."""
    found = {}
    for path in leaf.paths:
        for index, rule in enumerate(config.rules):
            if rule.fits(leaf.collection, [path], len(leaf.shape)):
                found[path] = index
                break
    return found


def _scale(config: Config, index: int, scale: LrScale, leaves: list[LeafSpec]) -> list[LeafSpec]:
    # Frozen layers count too, so that freezing one does not change the rates of the others.
    layers = {leaf.key: 0 for leaf in leaves if leaf.collection == PARAMS and leaf.fits(scale)}
    if scale.layer_decay is not None and scale.stack_axis is None:
        for leaf in (leaf for leaf in leaves if leaf.key in layers):
            text = next(found for path in leaf.paths if (found := fullmatch(scale.match, path)))["layer"]
            if not (text and text.isdecimal()):
                _refuse(config, [f"lr_scales[{index}]: in {leaf.path} the group `layer` is {text!r}, not a number."])
            layers[leaf.key] = int(text)
    last = max(layers.values(), default=0)
    depths = {key: last - layer for key, layer in layers.items()}
    if scale.stack_axis is not None:
        scaled = [leaf for leaf in leaves if leaf.learner and leaf.key in layers]
        _check_stack_axis(config, f"lr_scales[{index}].stack_axis", scale.stack_axis, scaled)
        depths |= {x.key: x.position.stack.shape[x.axis] - 1 - x.start for x in scaled if x.position}
    return [
        leaf._replace(scales=(*leaf.scales, (index, depths[leaf.key]))) if leaf.learner and leaf.key in layers else leaf
        for leaf in leaves
    ]


def _check_stack_axis(config: Config, where: str, axis: int, leaves: list[LeafSpec]) -> None:
    """It counts the axes of the array as it is stored, so that it means the same with `stacks` and without."""
    flat = [leaf.path for leaf in leaves if not leaf.position and not -len(leaf.shape) <= axis < len(leaf.shape)]
    if flat:
        _refuse(config, [f"{where}: there is no axis {axis} in {listing(flat)}."])
    others = {x.position.stack.path for x in leaves if x.position and axis not in (x.axis, x.axis - len(x.shape) - 1)}
    if others:
        _refuse(config, [f"{where}: `stacks` has the layers of {listing(sorted(others))} on another axis than {axis}."])


def _rule_problems(config: Config, leaves: list[LeafSpec]) -> Iterator[str]:
    params = [leaf for leaf in leaves if leaf.collection == PARAMS]
    used = {leaf.rule for leaf in leaves}
    used.update(index for leaf in leaves if leaf.metadata.aliases for index in _rules_by_path(config, leaf).values())
    for index, rule in enumerate(config.rules):
        if index in used or rule.optional:
            continue
        taken = [leaf for leaf in leaves if leaf.fits(rule)]
        if taken:
            earlier = listing(f"rules[{i}]" for i in sorted({leaf.rule or 0 for leaf in taken}))
            yield (
                f"rules[{index}]: '{rule.match}' fits only leaves that earlier rules already took ({earlier}), such as "
                f"{label(taken[0].key)}. The first rule that fits owns a leaf: move this one up, or remove it."
            )
        else:
            yield f"rules[{index}]: {misses(rule, leaves)}"
    unowned = [leaf.path for leaf in params if leaf.rule is None]
    if unowned:
        yield f"rules: no rule fits these parameters:{bullets(unowned)}\nEnd with a rule whose `match` is '.*'."
    for index, rule in enumerate(config.rules):
        mine = [leaf for leaf in params if leaf.rule == index and rule.update in ("all", "optimizer")]
        paths = [leaf.path for leaf in mine if leaf.floating]
        if paths and rule.learner is None:
            yield f"rules[{index}]: names no `learner` for {listing(paths)}. Name one, or say `update: none`."
        own = [leaf for leaf in leaves if leaf.rule == index]
        is_particular = rule.match != ".*" or rule.collection is not None
        if rule.learner and own and is_particular and not rule.optional and not any(leaf.learner for leaf in own):
            yield (
                f"rules[{index}]: gives {listing(label(leaf.key) for leaf in own)} to learner '{rule.learner}', but "
                "only floating leaves of `params` train. Move them there, or take `learner` off the rule."
            )


def _learner_problems(plan: Plan) -> Iterator[str]:
    for name, learner in plan.config.learners.items():
        if name not in plan.owned:
            if not learner.optional:
                yield (
                    f"learners.{name}: gets no floating leaf of params, and only `params` train. "
                    "Add a rule for it, or `optional: true`."
                )
            continue
        for part in parts_of(plan, name):
            yield from part.problems()


def _selection_problems(plan: Plan, variables: Sequence[LeafSpec]) -> Iterator[str]:
    config = plan.config
    trainable = [leaf for leaf in plan.leaves if leaf.learner]
    for index, scale in enumerate(config.lr_scales):
        mine = [leaf for leaf in trainable if index in dict(leaf.scales)]
        if not mine and not scale.optional:
            yield f"lr_scales[{index}]: {misses(scale, trainable, 'trainable leaf')}"
    for index, constraint in enumerate(config.constraints):
        if not constraint.selector.optional and not any(leaf.fits(constraint.selector) for leaf in trainable):
            yield f"constraints[{index}]: {misses(constraint.selector, trainable, 'trainable leaf')}"
    for name, average in config.averages.items():
        if not plan.averaged[name] and not average.optional:
            yield f"averages.{name}: {misses(average, [x for x in plan.leaves if not x.frozen], 'leaf that changes')}"
        if average.follows is not None and average.follows not in plan.owned and plan.averaged[name]:
            yield f"averages.{name}.follows: learner '{average.follows}' has no leaves, so the copy would never move."
    for index, rule in enumerate(config.sharding.rules):
        if not rule.optional and not any(variable.fits(rule) for variable in variables):
            yield f"sharding.rules[{index}]: {misses(rule, variables)}"


def _shadowed_sharding_rules(config: Config, variables: Sequence[LeafSpec]) -> Iterator[str]:
    rules = config.sharding.rules
    applied = {next((index for index, rule in enumerate(rules) if leaf.fits(rule)), None) for leaf in variables}
    for index, selector in enumerate(rules):
        if index not in applied and not selector.optional:
            yield f"sharding.rules[{index}]: '{selector.match}' fits only leaves that earlier rules took. Move it up."
