"""Which learners could make a NaN or an infinity out of finite gradients. Only their results are checked.

The check holds a learner's new weights and state beside the old ones, which the others are spared.
"""

import functools
import math

import jax
import jax.numpy as jnp

from learners.config import ranges
from learners.config.calls import Chain, Clock, Input, Scalar, Stage, find_inputs, value_at
from learners.core.numerics import Condition
from learners.core.parts import parts_of, scales
from learners.core.plan import Plan
from learners.core.planning import blueprint

# Accepted gradients are below 2e19, and it takes an update of 1e31 to push a float32 weight over the edge.
_LARGEST_RATE = 1e6
_LEAST_EPS = 1e-20
_LARGEST_DECAY = 1 - 1e-7  # above it, a bias correction rounds to 0 / 0
_SAFE_CHOICES = {
    **dict.fromkeys(("centered", "adaptive", "gram"), (False,)),
    "ns_coeffs": ("standard", "polar_express"),
    "preconditioning": ("frobenius",),
}


@functools.lru_cache(maxsize=256)
def needs_check(plan: Plan, learner: str) -> bool:
    chain = plan.config.learners[learner].optimizer
    return plan.config.skip.nonfinite and (
        not all(part.stays_finite for part in parts_of(plan, learner))
        or any(map(_is_unsafe, chain.walk()))
        or _may_diverge(chain, max(scales.largest(plan.config, leaf) for leaf in plan.owned[learner]))
        or _is_stored_in_float16(plan, learner)
    )


def _is_unsafe(stage: Stage) -> bool:
    if not stage.traits.stays_finite or stage.is_registered:
        return not stage.traits.stays_finite
    eps = stage.argument("eps")
    return (
        (eps is not None and (ranges.span(eps) or (0, 0))[0] < _LEAST_EPS)
        or any(ranges.largest(stage.argument(name) or 0, 1) > _LARGEST_DECAY for name in ("b1", "b2", "beta", "decay"))
        or any(stage.argument(name) not in (None, *safe) for name, safe in _SAFE_CHOICES.items())
        or stage.argument("threshold") not in (None, 5.0)  # RAdam's, which guards a square root
    )


def _may_diverge(chain: Chain, rate_scale: float) -> bool:
    """A registered schedule is taken to give an ordinary rate. So is an input, which is checked on each step."""
    gain, stages = 1.0, list(chain.walk())
    for index, stage in enumerate(stages):
        if stage.has_state and gain > 1:  # the stage may square what an earlier one has enlarged
            return True
        if isinstance(ranges.gain(stage), Input) and any(later.has_state for later in stages[index + 1 :]):
            return True
        if stage.name == "add_decayed_weights" and isinstance(stage.weight_decay, Input):  # its sign is not known
            return True
        gain *= ranges.largest(ranges.gain(stage), 1e-3 if ranges.gain(stage) else 1)
    decay = math.fsum(ranges.largest(stage.weight_decay, 0) for stage in chain.walk())
    rate = gain * rate_scale
    # A decay that overshoots multiplies the weights on every step.
    return rate > _LARGEST_RATE or decay * rate > 1 or decay > 1


def inputs_are_moderate(plan: Plan, learner: str, clock: Clock) -> Condition:
    """`_may_diverge` for this step's values. Checked results would let huge weights pass, if they are finite."""
    config, chain = plan.config, plan.config.learners[learner].optimizer
    sizes = tuple((ranges.gain(stage), stage.weight_decay) for stage in chain.walk())
    if not any(find_inputs((sizes, config.lr_scales))):
        return True

    def size(value: Scalar | None, default: float) -> jax.Array:
        return jnp.abs(default if value is None else value_at(value, clock))

    scaled = {leaf.scales: leaf for leaf in plan.owned[learner]}.values()
    scale = jnp.max(jnp.array([jnp.max(scales.factor(config, leaf, lambda x: size(x, 1))) for leaf in scaled]))
    rate = scale * math.prod(size(ranges.gain(stage), 1) for stage in chain.walk())
    # Up to 2, a decay that overshoots still shrinks the weights.
    return (rate <= _LARGEST_RATE) & (rate * sum(size(stage.weight_decay, 0) for stage in chain.walk()) <= 2)


def _is_stored_in_float16(plan: Plan, learner: str) -> bool:
    """Or in another type that has less range than float32. That counts its leaves, its state and their averages."""
    leaves = {leaf.key for leaf in plan.owned[learner]}
    types = {plan.by_key[key].dtype for key in leaves}
    types |= {entry.dtype for entry in blueprint.of(plan).entries if entry.slot.leaf in leaves}
    return any(jnp.issubdtype(dtype, jnp.floating) and float(jnp.finfo(dtype).max) < 1e38 for dtype in types)
