"""Whether a learner could make a NaN or an infinity out of finite gradients, and so has to be checked.

- Most cannot, as long as the step's scalars are moderate.
- Some cannot while the gradients and the weights are of an ordinary size. Any other step gets a dry run: it is computed
  once for the verdict alone, and then again in place.
- The rest get a dry run on every step. K-FAC, L-BFGS and line searches hold their results until the verdict instead.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax

from learners.config import trial
from learners.config.calls import (
    Clock,
    Input,
    Scalar,
    Schedule,
    TransformSpec,
    Varying,
    constant,
    find_inputs,
    largest_named,
    value_at,
)
from learners.core.arrays import codec
from learners.core.arrays.numerics import Condition, all_of, has_short_range, norm
from learners.core.parts import parts_of, scales
from learners.core.parts.base import Context
from learners.core.plan import Flat, LeafSpec, Plan
from learners.core.planning import state_spec

# Accepted gradients are below 2e19, and it takes an update of 1e31 to push a float32 weight over the edge.
_LARGEST_RATE = 1e6
_ORDINARY_WEIGHTS = 1e12
_LEAST_EPS = 1e-20
_LEAST_EPS_ALONE = 1e-10  # where a momentum outlasts the second moment, `eps` may be all that divides it
_LARGEST_DECAY = 1 - 1e-7  # above it, a bias correction rounds to 0 / 0
_DECAYS = ("b1", "b2", "beta", "decay")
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
    rate: Any
    """The largest among some leaves, with their scales."""
    weight_decay: Any


def _sizes(plan: Plan, learner: str, read: Callable[[Scalar], Any]) -> list[_Sizes]:
    """One for each group of leaves that the same weight decays reach."""
    chain = plan.config.learners[learner].optimizer
    gain = math.prod(abs(read(link.gain)) for link in chain.walk() if link.gain is not None)
    groups: dict[tuple[Scalar, ...], list[LeafSpec]] = defaultdict(list)
    for leaf in plan.owned[learner]:
        groups[tuple(_weight_decays(plan, chain.links, leaf))].append(leaf)
    sizes = []
    for decays, leaves in groups.items():
        rate = gain * scales.largest(plan.config, leaves, read)
        sizes.append(_Sizes(rate, sum(abs(read(decay)) for decay in decays)))
    return sizes


def _weight_decays(plan: Plan, links: Iterable[TransformSpec], leaf: LeafSpec) -> Iterator[Scalar]:
    for link in links:
        masks = () if link.is_registered else link.masks().values()
        if all(leaf.path in plan.masks[selector] for selector in masks):
            yield from [link.weight_decay] if link.weight_decay else []
            yield from _weight_decays(plan, link.nested(), leaf)


def _sizes_read_inputs(plan: Plan, learner: str) -> bool:
    links = plan.config.learners[learner].optimizer.walk()
    values = [value for link in links for value in (link.gain, link.weight_decay)]
    return any(find_inputs((*values, *scales.Scales(plan, learner).shared_settings())))


def is_moderate(plan: Plan, learner: str, clock: Clock) -> Condition:
    """What `needs_check` asks of the config's numbers, for this step's values of schedules and inputs."""
    is_checked, conditions = needs_check(plan, learner), list[Condition]()
    if not is_checked or _sizes_read_inputs(plan, learner):
        for rate, decay in _sizes(plan, learner, lambda value: value_at(value, clock)):
            if isinstance(rate * decay, jax.Array):  # up to 2, a decay that overshoots still shrinks the weights
                conditions.append((rate <= _LARGEST_RATE) & (rate * decay <= 2))
    for link in () if is_checked else plan.config.learners[learner].optimizer.walk():
        decays = () if link.is_registered else map(link.argument, _DECAYS)
        conditions += [each.at(clock) <= _LARGEST_DECAY for each in decays if isinstance(each, Varying)]
    return all_of(*conditions)


@functools.lru_cache(maxsize=256)
def needs_check(plan: Plan, learner: str) -> bool:
    """Whether its results do. That follows from traits and the config's numbers; the rest is for `is_moderate`."""
    chain, sizes = plan.config.learners[learner].optimizer, _sizes(plan, learner, largest_named)
    return plan.config.skip.nonfinite and (
        not all(part.stays_finite for part in parts_of(plan, learner))
        or _is_unsafe(list(chain.walk()))
        or any(rate > _LARGEST_RATE for rate, _ in sizes)
        # A decay that overshoots, or has the wrong sign, multiplies the weights on every step.
        or any(max(rate, 1) * decay > 1 for rate, decay in sizes)
        or trial.decay_may_grow(chain)
        or _has_short_range(plan, learner)
    )


def holds_results(plan: Plan, learner: str) -> bool:
    """Whether its update is too costly for a dry run."""
    options = plan.config.learners[learner]
    # L-BFGS reads its new history, so a dry run would store that too.
    return bool(options.kfac or options.optimizer.searches or options.optimizer.first_with("estimates_curvature"))


def may_cancel(plan: Plan, learner: str) -> bool:
    """Whether a rounding error could decide if its state is finite, as in the root of a difference."""
    links = plan.config.learners[learner].optimizer.walk()
    return any(link.is_registered or link.traits.subtracts_moments or link.argument("centered") for link in links)


def is_ordinary(plan: Plan, learner: str, context: Context, leaves: Flat) -> Condition:
    """Whether the learner is known to stay finite on this step."""
    if needs_check(plan, learner):
        return False
    limited = [link.traits for link in plan.config.learners[learner].optimizer.walk() if link.traits.finite_below]
    if not limited or not plan.config.skip.nonfinite:
        return True
    conditions = [context.norm <= traits.finite_below for traits in limited]
    if any(traits.tracks_weights or not traits.elementwise for traits in limited):
        conditions.append(norm(codec.take(plan, leaves, plan.trained([learner])).values()) <= _ORDINARY_WEIGHTS)
    return all_of(*conditions)


def _is_unsafe(links: list[TransformSpec]) -> bool:
    gain = 1.0
    for index, link in enumerate(links):
        is_limited = link.traits.finite_below and all(x.name in ("clip", "clip_by_global_norm") for x in links[:index])
        if not (link.traits.stays_finite or is_limited):
            return True
        if link.has_state and gain > 1:  # it may square what has been enlarged
            return True
        if not link.is_registered and _has_unsafe_arguments(link):
            return True
        gain *= 1 if link.gain is None else abs(constant(link.gain, otherwise=math.inf))
        if is_limited:  # its updates may be huge, but the optimizer that it holds gets the gradients
            gain = 1.0 if any(link.nested()) else math.inf
    return False


def _has_unsafe_arguments(link: TransformSpec) -> bool:
    eps, decay, alpha = map(link.argument, ("eps", "decay", "alpha"))
    return (
        (eps is not None and constant(eps, otherwise=0) < _least_eps(link))
        or isinstance(decay, Varying)  # unlike the other decays, it may reach 1
        or any(constant(link.argument(name) or 0, otherwise=0) > _LARGEST_DECAY for name in _DECAYS)
        or any(link.argument(name) not in (None, *safe) for name, safe in _SAFE_CHOICES.items())
        # Polar Express leaves 1% of room for rounding, which bfloat16 can use up. The standard coefficients leave 4%.
        or (link.argument("ns_dtype") == "bfloat16" and link.argument("ns_coeffs") != "standard")
        or (alpha is not None and (_is_open_ended(alpha) or largest_named(alpha) > 100))
        or (link.traits.tracks_weights and link.argument("b1") < 0.1)  # schedule-free divides by it
        # AMSGrad stores its second moment after the bias correction, which is exact only for a moderate, constant b2.
        or (link.traits.family == "amsgrad" and constant(link.argument("b2"), otherwise=1) > 0.9999)
        # No rate may follow to scale these decays.
        or (link.name in ("add_decayed_weights", "adafactor") and _is_open_ended(link.weight_decay))
    )


def _least_eps(link: TransformSpec) -> float:
    if link.name == "adafactor":  # it is added to the squares
        return 1e-30
    if link.name == "lars":  # it leaves an update alone whose norm is 0
        return 0
    if link.traits.wants_matrices:  # it is all that divides a matrix whose squares underflow
        return _LEAST_EPS_ALONE
    b2, momenta = link.argument("b2"), [largest_named(link.argument(name) or 0) for name in ("b1", "b3")]
    return _LEAST_EPS_ALONE if b2 is not None and max(momenta) ** 2 > constant(b2, otherwise=0) else _LEAST_EPS


def _is_open_ended(value: Scalar | None) -> bool:
    return isinstance(value, Input) or (isinstance(value, Schedule) and not value.peak)


def _has_short_range(plan: Plan, learner: str) -> bool:
    """Whether its leaves, its state or their averages are stored in a type with less range than float32."""
    leaves = {leaf.key for leaf in plan.owned[learner]}
    types = {plan.by_key[key].dtype for key in leaves}
    types |= {entry.dtype for entry in state_spec.of(plan).entries if entry.slot.leaf in leaves}
    return any(map(has_short_range, types))
