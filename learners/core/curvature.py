"""K-FAC for one learner: reads its schedules, and joins each kernel with its bias."""

import jax
import jax.numpy as jnp

from learners.config.calls import at
from learners.config.schema import Kfac
from learners.core import matrices, placement
from learners.core.plan import Flat, Plan
from learners.core.state import SubState
from learners.matrix import kfac


def init(plan: Plan, name: str) -> kfac.KfacState | None:
    sizes = {key[1]: size for key, size in matrices.factor_sizes(plan, name).items()}
    return kfac.init(sizes) if sizes else None


def settings(config: Kfac, n: jax.Array) -> kfac.Settings:
    def period(value: float) -> jax.Array:
        # 100 * 0.1 may come out as 9.999999 in float32, which should not be truncated to 9.
        return jnp.maximum(jnp.int32(value * (1 + 4e-7)), 1)

    return kfac.Settings(
        damping=at(config.damping, n),
        factor_decay=at(config.factor_decay, n),
        factor_period=period(at(config.factor_period, n)),
        inverse_period=period(at(config.inverse_period, n)),
        kl_clip=None if config.kl_clip is None else at(config.kl_clip, n),
    )


def factors_due(plan: Plan, name: str, state: SubState) -> jax.Array:
    config = plan.config.learners[name].kfac
    assert config is not None and state.kfac is not None
    return kfac.is_due(state.kfac.factor_age, settings(config, state.clock).factor_period)


def precondition(
    plan: Plan, name: str, state: SubState, grads: Flat, moments: Flat
) -> tuple[Flat, kfac.KfacState | None]:
    learner = plan.config.learners[name]
    if learner.kfac is None or state.kfac is None:
        return grads, None
    layers = matrices.kfac_layers(plan, name)
    joined = {}
    for kernel, bias in layers.items():
        matrix = grads[kernel].reshape(-1, grads[kernel].shape[-1])
        joined[kernel[1]] = jnp.concatenate([matrix, grads[bias][None]]) if bias else matrix

    now = settings(learner.kfac, state.clock)
    new = kfac.refresh(placement.fetch(state.kfac), {key[1]: moments[key] for key in layers}, now)
    joined = kfac.precondition(new, joined, now, at(learner.optimizer.rate or 0.0, state.clock))

    result = {}
    for kernel, bias in layers.items():
        matrix = joined[kernel[1]]
        result[kernel] = (matrix[:-1] if bias else matrix).reshape(grads[kernel].shape)
        result |= {bias: matrix[-1]} if bias else {}
    return placement.as_state(plan, result), new
