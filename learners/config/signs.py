"""Finds a chain that would climb, or a weight decay that would make the weights grow."""

import inspect
from collections.abc import Iterable, Iterator

from learners.config.calls import Chain, Input, Scalar, Schedule, Stage

_SIGNED_FACTORS = ("step_size", "step_size_fn", "scale_factor", "global_scale", "trust_coefficient")
_FOR_GRADIENTS = ("scale_by_", "trace", "clip", "add_", "adadelta")
"""A chain without any of these, such as `identity`, may be meant to pass on changes that its caller has computed."""
_SCALERS_THAT_DESCEND = ("scale_by_learning_rate", "scale_by_cocob", "scale_by_madgrad")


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
        decays = _written(stage.weight_decay or 0) if stage.name == "add_decayed_weights" else []
        if not decays:
            continue
        mask = mask or stage.argument("mask")
        # Under different masks, two stages may never meet on a leaf.
        turning = [i for i, (each, own) in enumerate(stages) if _descends(each) and (own in (None, mask) or not mask)]
        earlier, later = [i for i in turning if i < index], [i for i in turning if i > index]
        if earlier and not later and max(decays) > 0:
            yield (
                f"add_decayed_weights comes after {stages[earlier[-1]][0].name}, which has already turned the update's "
                "sign, so it makes the weights grow. Change the order, or use an optimizer's own `weight_decay`. For a "
                "decay that the rate does not scale, keep the order and make it negative."
            )
        elif later and min(decays) < 0:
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
        if isinstance(factor, int | Scalar) and min(_written(factor), default=-1) < 0:
            return True
    if stage.name in ("adadelta", "scale_by_learning_rate") and stage.argument("learning_rate") is None:
        return False
    if stage.name.startswith("scale_by_") and stage.name not in _SCALERS_THAT_DESCEND:
        return False
    takes_rate = any("learning_rate" in name for name in inspect.signature(stage.factory).parameters)
    turns = takes_rate or stage.name in _SCALERS_THAT_DESCEND or any(map(_descends, stage.nested()))
    return turns and stage.argument("flip_sign") is not False


def _written(value: Scalar) -> list[float]:
    """The values that the config writes for it. There are none for an input, or for a registered schedule."""
    return value.levels if isinstance(value, Schedule) else [] if isinstance(value, Input) else [value]
