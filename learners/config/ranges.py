"""What can be told about hyperparameters and chains from their arguments, without running them."""

import inspect
import math
from collections.abc import Iterable, Iterator

from learners.config.calls import Chain, Input, Pairs, Scalar, Schedule, Stage, Varying

LEVELS = ("value", "init_value", "peak_value", "end_value")
"""The arguments that are values of a schedule."""
_SIGNED_FACTORS = ("step_size", "step_size_fn", "scale_factor", "global_scale", "trust_coefficient")
_FOR_GRADIENTS = ("scale_by_", "trace", "clip", "add_", "adadelta")
"""A chain without any of these, such as `identity`, may be meant to pass on changes that its caller has computed."""
_SCALERS_THAT_DESCEND = ("scale_by_learning_rate", "scale_by_cocob", "scale_by_madgrad")
_BETWEEN_THEIR_LEVELS = ("constant_schedule", "linear_schedule", "polynomial_schedule", "warmup_constant_schedule")


def span(value: Scalar) -> tuple[float, float] | None:
    """Bounds on all values of a hyperparameter. None for a registered schedule, and for an input."""
    if not isinstance(value, Varying):
        return value, value
    if isinstance(value, Input) or value.is_registered:
        return None
    if value.name == "join_schedules":
        spans = [span(piece) for piece in value.argument("schedules")]
        known = [each for each in spans if each is not None]
        return (min(low for low, _ in known), max(high for _, high in known)) if known == spans else None
    levels = [level * growth for level in _levels(value.arguments) for growth in (1, _growth(value)) if level]
    if value.name not in _BETWEEN_THEIR_LEVELS or 0 in _levels(value.arguments):
        levels.append(0)
    # Those that name no level are the decays of averages.
    return (min(levels), max(levels)) if any(True for _ in _levels(value.arguments)) else (0, 1)


def largest(value: Scalar | None, unknown: float) -> float:
    """A bound on the size of a hyperparameter."""
    bounds = None if value is None else span(value)
    return unknown if bounds is None else max(map(abs, bounds))


def rate_schedules(chain: Chain) -> list[Schedule]:
    """Those whose product gives the size of the updates its course over time."""
    own = [schedule for stage in chain.stages if (schedule := _schedule_in(gain(stage)))]
    nested = _schedule_in(chain.rate)
    return own or ([nested] if nested else [])


def _schedule_in(value: Scalar | None) -> Schedule | None:
    if isinstance(value, Input):
        return _schedule_in(value.times)
    return value if isinstance(value, Schedule) else None


def peak(schedule: Schedule) -> float:
    """Its highest value; or 0 if its arguments do not say."""
    pieces = schedule.argument("schedules") if schedule.name == "join_schedules" else [schedule]
    return largest(schedule, 0) if all(span(piece) and _growth(piece) == 1 for piece in pieces) else 0


def _levels(arguments: object) -> Iterator[float]:
    if isinstance(arguments, Pairs):
        for name, value in arguments:
            yield from [value] if name in LEVELS and value is not None else _levels(value)
    elif isinstance(arguments, tuple):
        for item in arguments:
            yield from _levels(item)


def _growth(schedule: Schedule) -> float:
    """By how much a schedule may outgrow its levels."""
    factors = [scale for _, scale in schedule.argument("boundaries_and_scales") or ()]
    factors += [schedule.argument("factor") for _ in schedule.argument("milestones") or ()]
    factors.append(schedule.argument("alpha") or 1)
    if (schedule.argument("decay_rate") or 1) > 1 and schedule.argument("end_value") is None:
        return math.inf
    return math.prod(max(1.0, abs(factor)) for factor in factors)


def gain(stage: Stage) -> Scalar | None:
    """The factor that a stage puts on the whole update."""
    factors = (stage.argument(name) for name in ("learning_rate", "step_size", "step_size_fn"))
    return next((factor for factor in factors if isinstance(factor, int | Scalar)), None)


def why_it_climbs(chain: Chain) -> Iterator[str]:
    """Says where a sign is wrong, so that the loss or the weights would grow."""
    if _turns_the_sign(chain) is False:
        if any(map(_stage_turns_the_sign, chain.stages)):
            yield "each rate turns the gradient's sign, so with two the loss would rise. Make one stage a `scale_by_*`."
        elif any(stage.name.startswith(_FOR_GRADIENTS) for stage in chain.walk()):
            yield (
                "nothing turns the gradient's sign, so the loss would rise. Give a `learning_rate`, to an optimizer "
                "such as `adam` or to a last stage `scale_by_learning_rate`."
            )
    yield from _growing_decays(chain)


def _turns_the_sign(chain: Chain) -> bool | None:
    turns = [_stage_turns_the_sign(stage) for stage in chain.stages]
    return None if None in turns else turns.count(True) % 2 == 1


def _stage_turns_the_sign(stage: Stage) -> bool | None:
    """None where it is not known, and where the user has written the sign."""
    inner = [_turns_the_sign(value) for _, value in stage.arguments if isinstance(value, Chain)]
    if stage.is_registered or stage.name == "set_to_zero" or any(each is not False for each in inner):
        return None
    if inner or not _descends(stage):
        return False
    return None if stage.argument("learning_rate") is None else True


def _growing_decays(chain: Chain) -> Iterator[str]:
    stages = list(_unmasked(chain.stages, mask=None))
    for index, (stage, mask) in enumerate(stages):
        for _, argument in stage.arguments:
            yield from _growing_decays(argument) if isinstance(argument, Chain) else ()
        bounds = span(stage.weight_decay or 0) if stage.name == "add_decayed_weights" else None
        if bounds is None:
            continue
        mask = mask or stage.argument("mask")
        # Under different masks, two stages may never meet on a leaf.
        turning = [i for i, (each, own) in enumerate(stages) if _descends(each) and (own in (None, mask) or not mask)]
        earlier, later = [i for i in turning if i < index], [i for i in turning if i > index]
        if earlier and not later and bounds[1] > 0:
            yield (
                f"add_decayed_weights comes after {stages[earlier[-1]][0].name}, which has already turned the update's "
                "sign, so it makes the weights grow. Change the order, or use an optimizer's own `weight_decay`. For a "
                "decay that the rate does not scale, keep the order and make it negative."
            )
        elif later and bounds[0] < 0:
            yield (
                f"add_decayed_weights comes before {stages[later[0]][0].name}, which turns the update's sign, so a "
                "negative decay makes the weights grow. Change the order, or make it positive."
            )


def _unmasked(stages: Iterable[Stage], mask: object) -> Iterator[tuple[Stage, object]]:
    """Each with the mask of the `masked` that holds it."""
    for stage in stages:
        yield from _unmasked(stage.nested(), stage.argument("mask")) if stage.name == "masked" else [(stage, mask)]


def _descends(stage: Stage) -> bool:
    for factor in () if stage.is_registered else map(stage.argument, _SIGNED_FACTORS):
        if isinstance(factor, int | Scalar) and (span(factor) or (-1, 1))[0] < 0:
            return True
    if stage.name in ("adadelta", "scale_by_learning_rate") and stage.argument("learning_rate") is None:
        return False
    if stage.name.startswith("scale_by_") and stage.name not in _SCALERS_THAT_DESCEND:
        return False
    takes_rate = any("learning_rate" in name for name in inspect.signature(stage.factory).parameters)
    turns = takes_rate or stage.name in _SCALERS_THAT_DESCEND or any(map(_descends, stage.nested()))
    return turns and stage.argument("flip_sign") is not False
