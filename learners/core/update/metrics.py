"""The scalars that every update reports. Their names depend on the plan alone."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from learners.config.calls import Clock, Varying, default_clock, find_varying
from learners.core.arrays import codec
from learners.core.arrays.numerics import Condition, is_inexact, norm
from learners.core.gradients import accumulation, skip_source, stages_of
from learners.core.gradients.stage import StageState
from learners.core.jaxprs import analysis
from learners.core.parts import averages, parts_of
from learners.core.plan import Flat, Plan
from learners.core.state import STORED_FIELDS, State
from learners.core.update.verdict import Step

Metrics = dict[str, Any]
"""Scalars, and under `aux` the loss function's arrays."""


class Observed(NamedTuple):
    """What metrics are computed from."""

    step: Step
    before: State
    after: State
    accepted: Condition
    skip_reason: jax.Array
    blamed: jax.Array
    changes: Flat
    leaves: Flat
    of_stages: StageState


@functools.lru_cache(maxsize=32)
def names(plan: Plan) -> list[str]:
    """Those that a TrainState stores, in their order, which must not change. The others follow from these."""
    found = ["grad_norm", "skipped", "consecutive_skips", *(f"inputs/{name}" for name in sorted(plan.config.inputs))]
    found += ["updated"] if accumulation.Accumulation.is_enabled(plan.config) else []
    for stage in stages_of(plan.config):
        found += jax.eval_shape(functools.partial(stage.metrics, plan.config, {}))
    for learner, leaves in plan.owned.items():
        norms = _norms(plan)
        parts = sorted(parts_of(plan, learner), key=lambda part: (*STORED_FIELDS, part.name).index(part.name))
        own = [*norms, *(name for part in parts for name in part.metrics())]
        if plan.config.metrics.per_leaf:
            own += [f"{name}/{member.path}" for name in norms for leaf in leaves for member in leaf.members]
        found += [f"{learner}/{name}" for name in own]
    return found


def further_names(plan: Plan) -> list[str]:
    """Those that a TrainState holds as far as the loss's own leave room."""
    return [*skip_source.METRICS, *_scheduled(plan)]


@functools.lru_cache(maxsize=32)
def _scheduled(plan: Plan) -> dict[str, Callable[[State, Clock], ArrayLike]]:
    """The hyperparameters that vary, apart from the rates. Each is read as the step from that state reads it."""

    def of_learner(name: str, value: Varying, state: State, clock: Clock) -> ArrayLike:
        return value.at(clock._replace(step=state.learners[name].clock))

    def of_average(name: str, state: State, clock: Clock) -> ArrayLike:
        return averages.decay(plan.config.averages[name], state.averages[name], clock)

    found: dict[str, Callable[[State, Clock], ArrayLike]] = {}
    for name in plan.owned:
        values = {place: x for place, x in find_varying(plan.config.learners[name]) if "learning_rate" not in place}
        short = {place: place.rpartition(".")[2] if place.startswith("optimizer.") else place for place in values}
        for place, value in values.items():
            is_unique = list(short.values()).count(short[place]) == 1
            found[f"{name}/{short[place] if is_unique else place}"] = functools.partial(of_learner, name, value)
    for name in plan.averaged:
        if isinstance(plan.config.averages[name].decay, Varying):
            found[f"averages/{name}/decay"] = functools.partial(of_average, name)
    return found


def _norms(plan: Plan) -> list[str]:
    """The last two cost another pass over memory."""
    return ["grad_norm", *(name for name in ("update_norm", "param_norm") if getattr(plan.config.metrics, name))]


def compute(plan: Plan, seen: Observed) -> Metrics:
    found = {
        "grad_norm": seen.step.total_norm,
        "skipped": jnp.int32(seen.skip_reason != 0),
        "skip_reason": seen.skip_reason,
        **dict(zip(skip_source.METRICS, jnp.unstack(seen.blamed), strict=True)),
        **_skips(seen.after),
        "updated": jnp.int32(seen.accepted),
        **{f"inputs/{name}": value for name, value in seen.step.clock.inputs.items()},
    }
    for stage in stages_of(plan.config):
        found |= stage.metrics(plan.config, seen.of_stages[stage.name])
    for learner in plan.owned:
        found |= {f"{learner}/{name}": value for name, value in _of_learner(plan, learner, seen)}
    found |= _hyperparameters(plan, seen.before, seen.after, seen.step.clock)
    return {name: x.astype(plan.real) if is_inexact(x) else x for name, x in found.items()}


@functools.partial(jax.jit, static_argnums=0)
def of_state(plan: Plan, state: State) -> Metrics:
    """The metrics that need no gradient: the counts, and the hyperparameters that the last update has used.

    A value that depends on an input is left out, since the state does not hold the inputs.
    """
    if jnp.ndim(state.step):
        return dict(jax.vmap(functools.partial(of_state, plan))(state))
    before = state._replace(
        learners={name: x._replace(clock=jnp.maximum(x.clock - 1, 0)) for name, x in state.learners.items()},
        averages={name: averages.before_last_tick(plan.config.averages[name], x) for name, x in state.averages.items()},
    )

    def hyperparameters(inputs: Mapping[str, jax.Array]) -> Metrics:
        return _hyperparameters(plan, before, state, Clock(jnp.maximum(state.applied - 1, 0), inputs, plan.real))

    defaults = default_clock(plan.config.inputs).inputs
    values = hyperparameters(defaults)
    is_unknown = dict(zip(sorted(values), analysis.depends_on_arguments(hyperparameters, defaults), strict=True))
    known = {name: value for name, value in values.items() if not is_unknown[name]}
    return {"updates": state.applied, **_skips(state), **known}


def _skips(state: State) -> Metrics:
    waited = sum(group.waited for group in accumulation.groups_of(state.learners))
    return {"consecutive_skips": state.consecutive_skips, "total_skips": state.step - state.applied - waited}


def _hyperparameters(plan: Plan, before: State, after: State, clock: Clock) -> Metrics:
    """The rates, and the other values that vary, in the step between these states."""
    values = {name: jnp.asarray(read(before, clock), plan.real) for name, read in _scheduled(plan).items()}
    for learner in plan.owned:
        own_clock = clock._replace(step=before.learners[learner].clock)
        for part in parts_of(plan, learner):
            for name, metric in part.metrics().items():
                values[f"{learner}/{name}"] = metric(part.state_in(after.learners[learner]), own_clock)
    return values


def _of_learner(plan: Plan, learner: str, seen: Observed) -> Iterator[tuple[str, jax.Array]]:
    """A learner that the call left out reports no gradient and no update."""
    context, sources = seen.step.contexts.get(learner), {"param_norm": seen.leaves}
    if context:
        sources |= {"grad_norm": seen.step.grads, "update_norm": seen.changes}
    for name in _norms(plan):
        own = codec.take(plan, sources[name], plan.trained([learner])) if name in sources else {}
        yield name, context.norm if context and name == "grad_norm" else norm(own.values())
        for leaf in plan.owned[learner] if plan.config.metrics.per_leaf else ():
            norms = (
                leaf.of_members(lambda x: norm([x]), own[leaf.key])
                if own
                else jnp.zeros(len(leaf.members), jnp.float32)
            )
            yield from zip((f"{name}/{member.path}" for member in leaf.members), jnp.unstack(norms), strict=True)
