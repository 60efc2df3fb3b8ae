"""The scalars that every update reports. Their names depend on the plan alone."""

import jax
import jax.numpy as jnp

from learners.config.calls import at
from learners.core import curvature
from learners.core.numerics import norm
from learners.core.plan import Flat, Plan
from learners.core.state import LearnerState


def schedules(plan: Plan, state: LearnerState) -> dict[str, jax.Array]:
    """The hyperparameters that the next update will use."""
    metrics = {}
    for name in plan.owned:
        learner, n = plan.config.learners[name], state.learners[name].clock
        if (rate := learner.optimizer.rate) is not None:
            metrics[f"{name}/learning_rate"] = jnp.float32(at(rate, n))
        if learner.kfac is not None:
            now = curvature.settings(learner.kfac, n)
            metrics[f"{name}/damping"] = jnp.float32(now.damping)
            metrics[f"{name}/factor_period"] = now.factor_period
            metrics[f"{name}/inverse_period"] = now.inverse_period
    return metrics


def requested(plan: Plan, leaves: Flat, grads: Flat, deltas: Flat) -> dict[str, jax.Array]:
    """The norms that cost another pass over memory. A learner that was left out reports no gradient or update."""
    asked, metrics = plan.config.metrics, {}
    sources = {"update_norm": asked.update_norm and deltas, "param_norm": asked.param_norm and leaves}
    for name, owned in plan.owned.items():
        for metric, arrays in ({"grad_norm": grads} | sources).items():
            if arrays is False:
                continue
            present = {leaf.path: [arrays[leaf.key]] if leaf.key in arrays else [] for leaf in owned}  # type: ignore
            if metric != "grad_norm":
                metrics[f"{name}/{metric}"] = norm(array for arrays in present.values() for array in arrays)
            if asked.per_leaf:
                metrics |= {f"{name}/{metric}/{path}": norm(arrays) for path, arrays in present.items()}
    return metrics


def names(plan: Plan) -> list[str]:
    """The names of all that `update` reports, without running it."""
    asked, found = plan.config.metrics, ["grad_norm", "skipped", "consecutive_skips"]
    norms = ["grad_norm", *(name for name in ("update_norm", "param_norm") if getattr(asked, name))]
    for name, owned in plan.owned.items():
        learner = plan.config.learners[name]
        mine = norms + ["learning_rate"] * (learner.optimizer.rate is not None)
        mine += ["damping", "factor_period", "inverse_period"] * (learner.kfac is not None)
        mine += [f"{metric}/{leaf.path}" for metric in norms for leaf in owned if asked.per_leaf]
        found += [f"{name}/{metric}" for metric in mine]
    return found
