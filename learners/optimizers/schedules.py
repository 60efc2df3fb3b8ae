"""The schedules that optax lacks."""

from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from learners.optimizers.corrected import linear_schedule


def multi_step(init_value: float, factor: float, milestones: Sequence[int]) -> optax.Schedule:
    """`init_value * factor ** (milestones reached)`. Milestones may come in any order, and repeat."""
    levels = init_value * np.float64(factor) ** np.arange(len(milestones) + 1)

    def schedule(count: ArrayLike) -> jax.Array:
        return jnp.asarray(levels)[sum(jnp.int32(jnp.asarray(count) >= milestone) for milestone in milestones)]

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
    """Warm-up, stable, decay (Hu et al. 2024). `sqrt` is the 1 - sqrt shape of Hägele et al. 2024."""
    shapes = {"linear": lambda x: x, "cosine": lambda x: (1 - jnp.cos(jnp.pi * x)) / 2, "sqrt": jnp.sqrt}
    if shape not in shapes:
        raise ValueError(f"`shape` is one of {', '.join(shapes)}, not {shape!r}")
    warmup = linear_schedule(init_value, peak_value, warmup_steps)

    def schedule(count: ArrayLike) -> jax.Array:
        since = jnp.asarray(count) - (warmup_steps + stable_steps)
        decaying = peak_value + shapes[shape](jnp.maximum(since, 0) / decay_steps) * (end_value - peak_value)
        return jnp.select([since >= decay_steps, since > 0], [end_value, decaying], warmup(count))

    return schedule


def rsqrt(
    peak_value: float, warmup_steps: int = 0, init_value: float = 0.0, timescale_steps: int | None = None
) -> optax.Schedule:
    """A warm-up, and then `peak_value / sqrt(1 + steps since / timescale)`. The timescale defaults to the warm-up."""
    warmup, timescale = linear_schedule(init_value, peak_value, warmup_steps), timescale_steps or warmup_steps or 1
    return lambda count: warmup(count) * jax.lax.rsqrt(1 + jnp.maximum(count - warmup_steps, 0) / timescale)


def ema_warmup(decay: float = 0.9999) -> optax.Schedule:
    """`min(decay, (1 + n) / (10 + n))`: a young average forgets its random start quickly."""
    return lambda count: jnp.minimum(decay, (1.0 + count) / (10.0 + count))


def uniform_average(*, start_step: int = 0, period: int = 1) -> optax.Schedule:
    """The decay under which every snapshot weighs the same: SWA (Izmailov et al. 2018)."""
    return power_ema(exponent=0.0, start_step=start_step, period=period)


def power_ema(
    width: float | None = None, exponent: float | None = None, *, start_step: int = 0, period: int = 1
) -> optax.Schedule:
    """`(1 - 1/k) ** (exponent + 1)` at the k-th snapshot (Karras et al. 2024, arXiv:2312.02696).

    `width` is the profile's standard deviation relative to the length of training, and implies the exponent.
    `start_step` and `period` say when snapshots are taken; an average passes its own.
    """
    if exponent is None and width is not None:
        exponent = power_ema_exponent(width)
    elif exponent is None or width is not None:
        raise ValueError("give either `width` or `exponent`")
    first = -(-max(start_step, 1) // period) * period

    def schedule(count: ArrayLike) -> jax.Array:
        snapshot = jnp.maximum(count - (first - 1), 0) // period + 1.0
        return jnp.exp((exponent + 1) * jnp.log1p(-1.0 / snapshot))

    return schedule


def power_ema_exponent(width: float) -> float:
    """Solves width² = (e + 1) / ((e + 2)² (e + 3)) for the exponent e."""
    if not 0 < width < 12**-0.5:
        raise ValueError(f"`width` must lie between 0 and 0.288, got {width}")
    return float(np.roots([1, 7, 16 - width**-2, 12 - width**-2]).real.max())


ALL = (multi_step, wsd, rsqrt, ema_warmup, uniform_average, power_ema)
