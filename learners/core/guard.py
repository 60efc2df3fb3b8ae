"""The verdict on a step: one flag for all learners, from norms that are already known."""

import jax
import jax.numpy as jnp

from learners.config.calls import at
from learners.config.schema import Skip, Spike
from learners.core.numerics import Flag, all_of, counter
from learners.core.state import LearnerState, SpikeState

# A constant norm has no variance, and must not make rounding noise look like a spike.
_LEAST_RELATIVE_DEVIATION = 0.05


def verdict(skip: Skip, state: LearnerState, total: jax.Array, norms: dict[str, jax.Array], finite: Flag) -> Flag:
    """`total` is the norm of all gradients, and `finite` speaks for everything else that the step would write."""
    checks: list[Flag] = []
    if skip.nonfinite:
        checks += [jnp.isfinite(total), finite]
    if skip.max_norm is not None:
        checks.append(total <= at(skip.max_norm, state.applied))
    if skip.spike is not None:
        checks.append(jnp.isfinite(total))
        calm = all_of(*(_calm(skip.spike, state, name, norm) for name, norm in norms.items()))
        # Skipped steps teach the statistics nothing, so without patience a lasting rise would end the run.
        checks.append(calm | (state.consecutive_skips >= skip.spike.patience))
    return all_of(*checks)


def _calm(spike: Spike, state: LearnerState, name: str, norm: jax.Array) -> jax.Array:
    stats, clock = state.learners[name].spike, state.learners[name].clock
    assert stats is not None
    deviation = jnp.maximum(jnp.sqrt(stats.variance), _LEAST_RELATIVE_DEVIATION * stats.mean)
    threshold = stats.mean + at(spike.deviations, clock) * deviation
    return (stats.seen < spike.warmup_steps) | (stats.mean == 0) | (norm <= threshold)


def init_spike() -> SpikeState:
    return SpikeState(counter(), jnp.zeros((), jnp.float32), jnp.zeros((), jnp.float32))


def observe(spike: Spike, stats: SpikeState, norm: jax.Array, clock: jax.Array) -> SpikeState:
    # A plain mean at first, so that the statistics need no start value.
    rate = jnp.maximum(1 - at(spike.decay, clock), 1 / (stats.seen + 1))
    gap = norm - stats.mean
    return SpikeState(stats.seen + 1, stats.mean + rate * gap, (1 - rate) * (stats.variance + rate * gap * gap))
