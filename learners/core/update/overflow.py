"""Whether a learner could make a NaN or an infinity out of finite gradients, and so has to be checked.

- Most cannot, as long as the step's scalars are moderate.
- Some cannot while the gradients and the weights are of an ordinary size. Any other step gets a dry run: it is computed
  once for the verdict alone, and then again in place.
- The rest get a dry run on every step. K-FAC, L-BFGS and line searches precompute their results instead.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax

from learners.config import signs
from learners.config.calls import (
    Clock,
    Input,
    Scalar,
    Schedule,
    TransformSpec,
    Varying,
    constant,
    find_inputs,
    largest_written,
    value_at,
)
from learners.core.arrays import codec
from learners.core.arrays.numerics import Condition, all_of, has_short_range, norm
from learners.core.parts import parts_of, scales
from learners.core.plan import Flat, LeafSpec, Plan
from learners.core.planning import state_spec
from learners.core.step import Step

# Accepted gradients are below 2e19, and it takes an update of 1e31 to push a float32 weight over the edge.
_LARGEST_RATE = 1e6
_ORDINARY_WEIGHTS = 1e12
_LEAST_EPS = 1e-20
_LEAST_EPS_ALONE = 1e-10  # where a momentum outlasts the second moment, `eps` may be all that divides it
_LARGEST_DECAY = 1 - 1e-7  # above it, a bias correction rounds to 0 / 0
_DECAYS = ("b1", "b2", "beta", "decay")
# The values of further arguments under which the built-in optimizers are known to stay finite.
_SAFE_CHOICES: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("centered", "adaptive", "gram"), (False,)),
    "ns_coeffs": ("standard", "polar_express"),
    "preconditioning": ("frobenius",),
    "threshold": (5.0,),  # RAdam's, which guards a square root
    "weight_lr_power": (0, 1, 2),
    **dict.fromkeys(("decay_offset", "step_offset"), (0,)),
    "decay_rate": (0.8,),
    "clipping_threshold": (1,),
    "epsilon": (1e-30,),
    "trust_coefficient": (0.001,),
}


class _Sizes(NamedTuple):
    """How large a step can be for a group of leaves. The values are Python numbers, or arrays inside a step."""

    rate: Any
    """The largest rate among the leaves, with their `lr_scales`."""
    weight_decay: Any


@functools.lru_cache(maxsize=256)
def needs_check(plan: Plan, learner: str) -> bool:
    """Returns whether the learner's results must be checked on every step.

    That follows from traits and from the numbers in the config. `is_moderate` covers what is known only in a step.
    """
    if not plan.config.skip.nonfinite:
        return False
    chain = plan.config.learners[learner].optimizer
    sizes = _sizes(plan, learner, largest_written)
    return (
        not all(part.stays_finite for part in parts_of(plan, learner))
        or _is_unsafe(list(chain.walk()))
        or any(rate > _LARGEST_RATE for rate, _ in sizes)
        # A decay that overshoots, or has the wrong sign, multiplies the weights on every step.
        or any(max(rate, 1) * weight_decay > 1 for rate, weight_decay in sizes)
        or signs.decay_may_grow(chain)
        or _has_short_range(plan, learner)
    )


def is_moderate(plan: Plan, learner: str, clock: Clock) -> Condition:
    """Returns whether this step's schedules and inputs keep the limits that `needs_check` sets for plain numbers."""
    is_checked = needs_check(plan, learner)
    conditions: list[Condition] = []
    if not is_checked or _sizes_read_inputs(plan, learner):
        for rate, weight_decay in _sizes(plan, learner, lambda value: value_at(value, clock)):
            shrinkage = rate * weight_decay
            if isinstance(shrinkage, jax.Array):  # up to 2, a decay that overshoots still shrinks the weights
                conditions.append((rate <= _LARGEST_RATE) & (shrinkage <= 2))
    if not is_checked:
        conditions += [decay.at(clock) <= _LARGEST_DECAY for decay in _varying_decays(plan, learner)]
    return all_of(*conditions)


def is_known_to_stay_finite(step: Step, learner: str, variables: Flat) -> Condition:
    """Returns whether the learner's results are sure to be finite on this step, so that it needs no dry run."""
    plan = step.plan
    if needs_check(plan, learner):
        return False
    limited = [transform.traits for transform in _transforms(plan, learner) if transform.traits.finite_below]
    if not limited or not plan.config.skip.nonfinite:
        return True
    conditions = [step.norms[learner] <= traits.finite_below for traits in limited]
    if any(traits.tracks_weights or not traits.elementwise for traits in limited):
        params = codec.take(plan, variables, plan.trained([learner]))
        conditions.append(norm(params.values()) <= _ORDINARY_WEIGHTS)
    return all_of(*conditions)


def precomputes_results(plan: Plan, learner: str) -> bool:
    """Returns whether the learner's update is too costly for a dry run, so that its results wait for the verdict."""
    options = plan.config.learners[learner]
    # L-BFGS reads its new history, so a dry run would store that too.
    return bool(options.kfac or options.optimizer.searches or options.optimizer.first_with("estimates_curvature"))


def may_cancel(plan: Plan, learner: str) -> bool:
    """Returns whether a rounding error could decide if the state is finite, as in the root of a difference."""
    return any(
        transform.is_registered or transform.traits.subtracts_moments or transform.argument("centered")
        for transform in _transforms(plan, learner)
    )


def _transforms(plan: Plan, learner: str) -> list[TransformSpec]:
    """Returns all transformations in the learner's chain, with those that others wrap."""
    return list(plan.config.learners[learner].optimizer.walk())


def _sizes(plan: Plan, learner: str, read: Callable[[Scalar], Any]) -> list[_Sizes]:
    """Returns the sizes for each group of leaves that the same weight decays reach. `read` gives a setting's value."""
    chain = plan.config.learners[learner].optimizer
    gains = [transform.gain for transform in chain.walk() if transform.gain is not None]
    total_gain = math.prod(abs(read(gain)) for gain in gains)
    leaves_by_decays: dict[tuple[Scalar, ...], list[LeafSpec]] = defaultdict(list)
    for leaf in plan.owned[learner]:
        decays = tuple(_weight_decays(plan, chain.transforms, leaf))
        leaves_by_decays[decays].append(leaf)

    sizes = []
    for decays, leaves in leaves_by_decays.items():
        rate = total_gain * scales.largest(plan.config, leaves, read)
        sizes.append(_Sizes(rate, sum(abs(read(decay)) for decay in decays)))
    return sizes


def _weight_decays(plan: Plan, transforms: Iterable[TransformSpec], leaf: LeafSpec) -> Iterator[Scalar]:
    """Yields the weight decays of those transformations whose masks include the leaf."""
    for transform in transforms:
        # Nothing tells what a registered one does with its masks.
        masks = () if transform.is_registered else transform.masks().values()
        if all(leaf.path in plan.masks[selector] for selector in masks):
            if transform.weight_decay:
                yield transform.weight_decay
            yield from _weight_decays(plan, transform.nested(), leaf)


def _sizes_read_inputs(plan: Plan, learner: str) -> bool:
    settings: list[object] = []
    for transform in _transforms(plan, learner):
        settings += [transform.gain, transform.weight_decay]
    settings += scales.Scales(plan, learner).shared_settings()
    return any(find_inputs(tuple(settings)))


def _varying_decays(plan: Plan, learner: str) -> Iterator[Varying]:
    """Yields the decays of moments, such as Adam's `b2`, that are schedules or inputs."""
    for transform in _transforms(plan, learner):
        if transform.is_registered:
            continue
        for name in _DECAYS:
            decay = transform.argument(name)
            if isinstance(decay, Varying):
                yield decay


def _is_unsafe(transforms: list[TransformSpec]) -> bool:
    """Returns whether a chain could overflow on gradients that the verdict accepts."""
    gain = 1.0  # by how much the transformations so far may have enlarged the gradients
    for index, transform in enumerate(transforms):
        # A limit on the gradient norm helps only where nothing but clips has changed the gradients.
        follows_only_clips = all(earlier.name in ("clip", "clip_by_global_norm") for earlier in transforms[:index])
        is_limited = transform.traits.finite_below and follows_only_clips
        if not (transform.traits.stays_finite or is_limited):
            return True
        if transform.has_state and gain > 1:  # it may square what has been enlarged
            return True
        if not transform.is_registered and _has_unsafe_arguments(transform):
            return True
        if transform.gain is not None:
            gain *= abs(constant(transform.gain, otherwise=math.inf))
        if is_limited:  # its updates may be huge, but an optimizer that it wraps gets the gradients
            gain = 1.0 if any(transform.nested()) else math.inf
    return False


def _has_unsafe_arguments(transform: TransformSpec) -> bool:
    """Returns whether a transformation that stays finite with its usual arguments might not with these."""
    argument = transform.argument
    eps = argument("eps")
    alpha = argument("alpha")
    return (
        (eps is not None and constant(eps, otherwise=0) < _least_eps(transform))
        or isinstance(argument("decay"), Varying)  # unlike the other decays, it may reach 1
        or any(constant(argument(name) or 0, otherwise=0) > _LARGEST_DECAY for name in _DECAYS)
        or any(argument(name) not in (None, *safe) for name, safe in _SAFE_CHOICES.items())
        # Polar Express leaves 1% of room for rounding, which bfloat16 can use up. The standard coefficients leave 4%.
        or (argument("ns_dtype") == "bfloat16" and argument("ns_coeffs") != "standard")
        or (alpha is not None and (_is_open_ended(alpha) or largest_written(alpha) > 100))
        or (transform.traits.tracks_weights and argument("b1") < 0.1)  # schedule-free divides by it
        # AMSGrad stores its second moment after the bias correction, which is exact only for a moderate, constant b2.
        or (transform.traits.family == "amsgrad" and constant(argument("b2"), otherwise=1) > 0.9999)
        # No rate may follow to scale these decays.
        or (transform.name in ("add_decayed_weights", "adafactor") and _is_open_ended(transform.weight_decay))
    )


def _least_eps(transform: TransformSpec) -> float:
    """Returns the smallest `eps` under which a transformation's division is safe."""
    if transform.name == "adafactor":  # it is added to the squares
        return 1e-30
    if transform.name == "lars":  # it leaves an update alone whose norm is 0
        return 0
    if transform.traits.wants_matrices:  # it is all that divides a matrix whose squares underflow
        return _LEAST_EPS_ALONE
    b2 = transform.argument("b2")
    momentum = max(largest_written(transform.argument(name) or 0) for name in ("b1", "b3"))
    momentum_outlasts_second_moment = b2 is not None and momentum**2 > constant(b2, otherwise=0)
    return _LEAST_EPS_ALONE if momentum_outlasts_second_moment else _LEAST_EPS


def _is_open_ended(value: Scalar | None) -> bool:
    """Returns whether the config does not tell how large a value can get."""
    return isinstance(value, Input) or (isinstance(value, Schedule) and not value.peak)


def _has_short_range(plan: Plan, learner: str) -> bool:
    """Returns whether its leaves, their state or their averages are stored in a type with less range than float32."""
    keys = {leaf.key for leaf in plan.owned[learner]}
    dtypes = {plan.by_key[key].dtype for key in keys}
    dtypes |= {entry.dtype for entry in state_spec.of(plan).entries if entry.slot.leaf in keys}
    return any(has_short_range(dtype) for dtype in dtypes)
