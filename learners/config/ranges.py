"""What can be told about hyperparameters and chains from their arguments, without running them."""

import inspect
import math
from collections.abc import Iterable, Iterator

from learners.config import registry
from learners.config.calls import Chain, Input, Pairs, Scalar, Schedule, Stage, Varying

LEVELS = ("value", "init_value", "peak_value", "end_value")
"""The arguments that are values of a schedule."""
_BETWEEN_THEIR_LEVELS = ("constant_schedule", "linear_schedule", "polynomial_schedule", "warmup_constant_schedule")


def span(value: Scalar) -> tuple[float, float] | None:
    """Bounds on all values of a hyperparameter. None for a registered schedule, and for an input."""
    if not isinstance(value, Varying):
        return value, value
    if isinstance(value, Input) or not registry.is_built_in(value.name):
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


def growing_decays(chain: Chain) -> Iterator[str]:
    """Says where `add_decayed_weights` has the sign that makes weights grow."""
    stages = list(_unmasked(chain.stages))
    for index, stage in enumerate(stages):
        for _, argument in stage.arguments:
            yield from growing_decays(argument) if isinstance(argument, Chain) else ()
        bounds = span(stage.weight_decay or 0) if stage.name == "add_decayed_weights" else None
        if bounds is None:
            continue
        earlier = [each.name for each in stages[:index] if _descends(each)]
        later = [each.name for each in stages[index + 1 :] if _descends(each)]
        if earlier and not later and bounds[1] > 0:
            yield (
                f"add_decayed_weights comes after {earlier[-1]}, which has already flipped the update's sign, so it "
                "makes the weights grow. Change the order, or use an optimizer's own `weight_decay`. For a decay that "
                "the rate does not scale, keep the order and make it negative."
            )
        elif later and bounds[0] < 0:
            yield (
                f"add_decayed_weights comes before {later[0]}, which flips the update's sign, so a negative decay "
                "makes the weights grow. Change the order, or make it positive."
            )


def _unmasked(stages: Iterable[Stage]) -> Iterator[Stage]:
    for stage in stages:
        yield from _unmasked(stage.nested()) if stage.name == "masked" else [stage]


def _descends(stage: Stage) -> bool:
    if stage.name in ("scale", "scale_by_schedule"):
        bounds = span(gain(stage) or 0)
        return bounds is None or bounds[0] < 0
    if stage.name.startswith("scale_by_") and stage.name != "scale_by_learning_rate":
        return False
    takes_rate = any("learning_rate" in name for name in inspect.signature(stage.factory).parameters)
    return takes_rate and stage.argument("flip_sign") is not False
