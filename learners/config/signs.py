"""Checks the signs in a chain, so that neither the loss nor the weights grow by mistake.

A gradient points uphill, so a chain must *turn its sign* an odd number of times. `adam` turns it, since it multiplies
by minus the learning rate, while `scale_by_adam` does not. A weight decay is added to the update, so a positive decay
shrinks the weights only if the sign is turned after it. `optimizers/traits.py` says what each transformation does.
"""

import inspect
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from learners.config.calls import Chain, Input, Scalar, Schedule, TransformSpec, Varying
from learners.optimizers.traits import SIGN_SWITCH, SIGNED_FACTORS


class _Masked(NamedTuple):
    """A transformation, with the mask of the `masked` that wraps it, or None."""

    transform: TransformSpec
    mask: object


def sign_mistakes(chain: Chain) -> Iterator[str]:
    """Yields a message for each wrong sign that would make the loss or the weights grow."""
    if _chain_descends(chain) is False:
        if any(_rate_turns_sign(transform) for transform in chain.transforms):
            yield "each rate turns the gradient's sign, so with two the loss would rise. Use a `scale_by_*` for one."
        elif any(transform.traits.expects_gradients for transform in chain.walk()):
            yield (
                "nothing turns the gradient's sign, so the loss would rise. Give a `learning_rate`, to an optimizer "
                "such as `adam` or to a final `scale_by_learning_rate`."
            )
    yield from _decay_mistakes(chain)


def _chain_descends(chain: Chain) -> bool | None:
    """Returns whether the chain's rates turn the sign an odd number of times, or None if it is not to be judged."""
    turns = [_rate_turns_sign(transform) for transform in chain.transforms]
    if None in turns:
        return None
    return turns.count(True) % 2 == 1


def _rate_turns_sign(transform: TransformSpec) -> bool | None:
    """Returns whether the transformation turns the sign by its learning rate.

    Returns None where that is not known, and where the user has written the sign, as in a `scale` of -1. A chain with
    such a transformation is not judged.
    """
    if transform.is_registered or transform.traits.discards_updates:
        return None
    inner_chains = [value for _, value in transform.arguments if isinstance(value, Chain)]
    if any(_chain_descends(inner_chain) is not False for inner_chain in inner_chains):
        return None
    if inner_chains and not transform.traits.wraps_line_search:
        return False  # a wrapper passes on the sign of its inner chains, and none of them descends
    if not _turns_sign(transform):
        return False
    if transform.argument("learning_rate") is None:
        return None
    return True


def _turns_sign(transform: TransformSpec) -> bool:
    """Returns whether the transformation turns the sign by any means: a rate, a factor or an inner optimizer."""
    if not transform.is_registered and _may_have_negative_factor(transform):
        return True
    traits = transform.traits
    if traits.has_optional_rate and transform.argument("learning_rate") is None:
        return False
    if transform.argument(SIGN_SWITCH) is False:
        return False
    if traits.turns_sign is not None:
        return traits.turns_sign
    argument_names = inspect.signature(transform.factory).parameters
    takes_rate = any("learning_rate" in name for name in argument_names)
    return takes_rate or any(_turns_sign(inner) for inner in transform.nested())


def _may_have_negative_factor(transform: TransformSpec) -> bool:
    """Returns whether a signed factor is negative, or has no written value that would show its sign."""
    for name in SIGNED_FACTORS:
        factor = transform.argument(name)
        if not isinstance(factor, int | Scalar):
            continue
        written = _written_values(factor)
        if not written or min(written) < 0:
            return True
    return False


def _decay_mistakes(chain: Chain) -> Iterator[str]:
    """Yields a message for each `add_decayed_weights` whose sign does not suit its place in the chain."""
    flat_chain = list(_unwrap_masked(chain.transforms, mask=None))
    for index, (transform, _) in enumerate(flat_chain):
        for _, argument in transform.arguments:
            if isinstance(argument, Chain):
                yield from _decay_mistakes(argument)
        if transform.name == "add_decayed_weights":
            yield from _misplaced_decay(flat_chain, index)


def _misplaced_decay(flat_chain: list[_Masked], index: int) -> Iterator[str]:
    """Yields a message if the `add_decayed_weights` at this index makes the weights grow."""
    transform, outer_mask = flat_chain[index]
    decays = _written_values(transform.weight_decay or 0)
    if not decays:
        return
    mask = outer_mask or transform.argument("mask")
    earlier = _names_that_turn_sign(flat_chain[:index], mask)
    later = _names_that_turn_sign(flat_chain[index + 1 :], mask)
    if earlier and not later and max(decays) > 0:
        yield (
            f"add_decayed_weights comes after {earlier[-1]}, which has already turned the update's "
            "sign, so it makes the weights grow. Change the order, or use an optimizer's own `weight_decay`. For a "
            "decay that the rate does not scale, keep the order and make it negative."
        )
    elif later and min(decays) < 0:
        yield (
            f"add_decayed_weights comes before {later[0]}, which turns the update's sign, so a "
            "negative decay makes the weights grow. Change the order, or make it positive."
        )


def _names_that_turn_sign(flat_chain: list[_Masked], decay_mask: object) -> list[str]:
    """Returns the names of the transformations that turn the sign on leaves which a decay reaches."""
    names = []
    for transform, mask in flat_chain:
        # Under different masks, two transformations may never meet on a leaf.
        meets_decay = not decay_mask or mask in (None, decay_mask)
        if meets_decay and _turns_sign(transform):
            names.append(transform.name)
    return names


def decay_may_grow(chain: Chain) -> bool:
    """Returns whether a weight decay may make the weights grow, as it does under a `scale` of -1 after AdamW."""
    transforms = [transform for transform, _ in _unwrap_masked(chain.transforms, mask=None)]
    for index, transform in enumerate(transforms):
        decays = [inner.weight_decay for inner in transform.walk() if inner.weight_decay]
        if not decays:
            continue
        later_transforms = transforms[index + 1 :]
        if any(_has_factor_of_unknown_sign(later) for later in later_transforms):
            return True
        stateful = [later for later in later_transforms if later.has_state]
        if len(stateful) > 1:  # a decay that passes through two momenta can make the weights swing ever wider
            return True
        turning = [candidate for candidate in transforms[index:] if _turns_sign(candidate)]
        if _has_wrong_sign(decays, must_be_positive=len(turning) % 2 == 1):
            return True
    return False


def _has_factor_of_unknown_sign(transform: TransformSpec) -> bool:
    """Returns whether a signed factor is a schedule or an input whose written values do not show a single sign."""
    for name in SIGNED_FACTORS:
        factor = transform.argument(name)
        if isinstance(factor, Varying) and len(_written_signs(factor)) != 1:
            return True
    return False


def _has_wrong_sign(decays: list[Scalar], must_be_positive: bool) -> bool:
    signs: set[int] = set()
    for decay in decays:
        signs |= _written_signs(decay)
    if not signs:  # as for an input, which is then taken to be positive
        signs = {1}
    wrong_sign = -1 if must_be_positive else 1
    return wrong_sign in signs


def _unwrap_masked(transforms: Iterable[TransformSpec], mask: object) -> Iterator[_Masked]:
    """Yields the transformations in order, with the contents of each `masked` in its place."""
    for transform in transforms:
        if transform.name == "masked":
            yield from _unwrap_masked(transform.nested(), transform.argument("mask"))
        else:
            yield _Masked(transform, mask)


def _written_signs(hyperparameter: Scalar) -> set[int]:
    """Returns the signs, as 1 and -1, of the written values other than 0."""
    return {1 if value > 0 else -1 for value in _written_values(hyperparameter) if value}


def _written_values(hyperparameter: Scalar) -> list[float]:
    """Returns the values that the config writes for a hyperparameter. An input or a registered schedule has none."""
    if isinstance(hyperparameter, Schedule):
        return hyperparameter.levels
    if isinstance(hyperparameter, Input):
        return []
    return [hyperparameter]
