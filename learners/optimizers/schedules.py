"""The schedules that optax lacks: three for learning rates, and three for the decay of an average."""

from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from learners.optimizers.corrected import linear_schedule

_DECAY_SHAPES: dict[str, Callable[[jax.Array], jax.Array]] = {
    "linear": lambda progress: progress,
    "cosine": lambda progress: (1 - jnp.cos(jnp.pi * progress)) / 2,
    "sqrt": jnp.sqrt,
}
"""For `wsd`: from the share of the decay's steps that have passed to the share of the way to the end value."""


def multi_step(init_value: float, factor: float, milestones: Sequence[int]) -> optax.Schedule:
    """Returns the schedule `init_value * factor ** (milestones reached)`. Milestones may be unordered, and repeat."""
    levels = init_value * np.float64(factor) ** np.arange(len(milestones) + 1)

    def schedule(count: ArrayLike) -> jax.Array:
        milestones_reached = sum(jnp.int32(jnp.asarray(count) >= milestone) for milestone in milestones)
        return jnp.asarray(levels)[milestones_reached]

    return schedule


def wsd(
    peak_value: float,
    warmup_steps: int,
    stable_steps: int,
    decay_steps: int,
    init_value: float = 0.0,
    end_value: float = 0.0,
    shape: Literal["linear", "cosine", "sqrt"] = "linear",
) -> optax.Schedule:
    """Returns a schedule that warms up, stays stable at its peak, and then decays (Hu et al. 2024).

    `shape` is that of the decay. `sqrt` is the 1 - sqrt shape of Hägele et al. 2024.
    """
    if shape not in _DECAY_SHAPES:
        raise ValueError(f"`shape` is one of {', '.join(_DECAY_SHAPES)}, not {shape!r}")
    warmup = linear_schedule(init_value, peak_value, warmup_steps)

    def schedule(count: ArrayLike) -> jax.Array:
        steps_into_decay = jnp.asarray(count) - (warmup_steps + stable_steps)
        progress = jnp.maximum(steps_into_decay, 0) / decay_steps
        decayed_value = peak_value + _DECAY_SHAPES[shape](progress) * (end_value - peak_value)
        is_over = steps_into_decay >= decay_steps
        is_decaying = steps_into_decay > 0
        return jnp.select([is_over, is_decaying], [end_value, decayed_value], warmup(count))

    return schedule


def rsqrt(
    peak_value: float, warmup_steps: int = 0, init_value: float = 0.0, timescale_steps: int | None = None
) -> optax.Schedule:
    """Returns a schedule that warms up, and then is `peak_value / sqrt(1 + steps since the warm-up / timescale)`.

    The timescale defaults to the length of the warm-up.
    """
    warmup = linear_schedule(init_value, peak_value, warmup_steps)
    timescale = timescale_steps or warmup_steps or 1

    def schedule(count: ArrayLike) -> jax.Array:
        steps_since_warmup = jnp.maximum(count - warmup_steps, 0)
        return warmup(count) * jax.lax.rsqrt(1 + steps_since_warmup / timescale)

    return schedule


def ema_warmup(decay: float = 0.9999) -> optax.Schedule:
    """Returns the decay `min(decay, (1 + n) / (10 + n))`, with which a young average soon forgets its random start."""
    return lambda count: jnp.minimum(decay, (1.0 + count) / (10.0 + count))


def uniform_average(*, start_step: int = 0, period: int = 1) -> optax.Schedule:
    """Returns the decay under which every snapshot weighs the same, as in SWA (Izmailov et al. 2018)."""
    return power_ema(exponent=0.0, start_step=start_step, period=period)


def power_ema(
    width: float | None = None, exponent: float | None = None, *, start_step: int = 0, period: int = 1
) -> optax.Schedule:
    """Returns the decay `(1 - 1/k) ** (exponent + 1)` for the k-th snapshot (Karras et al. 2024, arXiv:2312.02696).

    Args:
        width: the standard deviation of the snapshots' weights over time, relative to the length of training. It
            implies the exponent, so give only one of the two.
        exponent: the power of k to which the weight of the k-th snapshot is about proportional.
        start_step: the step before which no snapshot is taken. An average passes its own.
        period: the number of steps between snapshots. An average passes its own.
    """
    if exponent is None and width is not None:
        exponent = power_ema_exponent(width)
    elif exponent is None or width is not None:
        raise ValueError("give either `width` or `exponent`")
    earliest_step = max(start_step, 1)
    first_snapshot_step = earliest_step + (-earliest_step % period)  # rounded up to a multiple of the period

    def schedule(count: ArrayLike) -> jax.Array:
        snapshot_number = jnp.maximum(count - (first_snapshot_step - 1), 0) // period + 1.0
        # `log1p` keeps the digits of 1/k that 1 - 1/k would lose for a large k.
        return jnp.exp((exponent + 1) * jnp.log1p(-1.0 / snapshot_number))

    return schedule


def power_ema_exponent(width: float) -> float:
    """Solves width² = (e + 1) / ((e + 2)² (e + 3)) for the exponent e."""
    if not 0 < width < 12**-0.5:  # the upper end is the width of a uniform average, whose exponent is 0
        raise ValueError(f"`width` must lie between 0 and 0.288, got {width}")
    cubic = [1, 7, 16 - width**-2, 12 - width**-2]
    return float(np.roots(cubic).real.max())


ALL = (multi_step, wsd, rsqrt, ema_warmup, uniform_average, power_ema)
