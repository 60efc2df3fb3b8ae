"""The scalars that every update reports. Their names depend on the plan alone."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from learners.config.calls import Clock, Varying, default_clock, find_varying
from learners.core.arrays import codec
from learners.core.arrays.numerics import is_inexact, norm
from learners.core.gradients import accumulation, skip_source, stages_of
from learners.core.gradients.stage import StageState
from learners.core.jaxprs import analysis
from learners.core.parts import averages, parts_of
from learners.core.parts.base import Part
from learners.core.plan import Flat, Plan
from learners.core.state import STORED_FIELDS, State
from learners.core.step import Step
from learners.core.update.outcome import Outcome
from learners.core.update.verdicts import Verdict

Metrics = dict[str, Any]
"""Scalars, and under `aux` the loss function's arrays."""
_Reader = Callable[[State, Clock], ArrayLike]
"""Returns a hyperparameter's value in the step that starts from this state, given the shared clock."""


def of_step(step: Step, verdict: Verdict, outcome: Outcome, stage_state: StageState) -> Metrics:
    """Returns all metrics of one step."""
    plan = step.plan
    metrics = {
        "grad_norm": step.total_norm,
        "skipped": jnp.int32(verdict.skip_reason != 0),
        "skip_reason": verdict.skip_reason,
        **dict(zip(skip_source.METRICS, jnp.unstack(verdict.skip_source), strict=True)),
        **_skip_counts(outcome.state),
        "updated": jnp.int32(verdict.is_accepted),
        **{f"inputs/{name}": value for name, value in step.inputs.items()},
    }
    for stage in stages_of(plan.config):
        metrics |= stage.metrics(plan.config, stage_state[stage.name])
    for learner in plan.owned:
        metrics |= _norms(step, learner, outcome)
    metrics |= _hyperparameters(plan, step.state, outcome.state, step.clock)
    return {name: value.astype(plan.real) if is_inexact(value) else value for name, value in metrics.items()}


@functools.partial(jax.jit, static_argnums=0)
def of_state(plan: Plan, state: State) -> Metrics:
    """Returns the metrics that need no gradient: the counts, and the hyperparameters that the last update has used.

    A value that depends on an input is left out, since the state does not hold the inputs.
    """
    if jnp.ndim(state.step):
        return dict(jax.vmap(functools.partial(of_state, plan))(state))
    before = _with_clocks_turned_back(plan, state)

    def hyperparameters(inputs: Mapping[str, jax.Array]) -> Metrics:
        clock = Clock(jnp.maximum(state.applied - 1, 0), inputs, plan.real)
        return _hyperparameters(plan, before, state, clock)

    defaults = default_clock(plan.config.inputs).inputs
    values = hyperparameters(defaults)
    reads_inputs = dict(zip(sorted(values), analysis.depends_on_arguments(hyperparameters, defaults), strict=True))
    known = {name: value for name, value in values.items() if not reads_inputs[name]}
    return {"updates": state.applied, **_skip_counts(state), **known}


def _with_clocks_turned_back(plan: Plan, state: State) -> State:
    """Returns the state with each learner's and each average's clock as it stood before its last tick."""
    sub_states = {}
    for learner, sub_state in state.learners.items():
        sub_states[learner] = sub_state._replace(clock=jnp.maximum(sub_state.clock - 1, 0))
    average_states = {}
    for name, average in state.averages.items():
        average_states[name] = averages.before_last_tick(plan.config.averages[name], average)
    return state._replace(learners=sub_states, averages=average_states)


@functools.lru_cache(maxsize=32)
def names(plan: Plan) -> list[str]:
    """Returns the names of the metrics that a TrainState stores. It stores them by position, so the order is fixed."""
    stored = ["grad_norm", "skipped", "consecutive_skips"]
    stored += [f"inputs/{name}" for name in sorted(plan.config.inputs)]
    if accumulation.Accumulation.is_enabled(plan.config):
        stored.append("updated")
    for stage in stages_of(plan.config):
        stored += jax.eval_shape(functools.partial(stage.metrics, plan.config, {}))
    for learner in plan.owned:
        stored += [f"{learner}/{name}" for name in _names_of_learner(plan, learner)]
    return stored


def _names_of_learner(plan: Plan, learner: str) -> list[str]:
    def position_in_state(part: Part) -> int:
        return STORED_FIELDS.index(part.name) if part.name in STORED_FIELDS else len(STORED_FIELDS)

    learner_names = _norm_names(plan)
    for part in sorted(parts_of(plan, learner), key=position_in_state):
        learner_names += part.metrics()
    if plan.config.metrics.per_leaf:
        paths = [member.path for leaf in plan.owned[learner] for member in leaf.members]
        for norm_name in _norm_names(plan):
            learner_names += [f"{norm_name}/{path}" for path in paths]
    return learner_names


def further_names(plan: Plan) -> list[str]:
    """Returns the names of the metrics that a TrainState also holds, as far as the loss's own leave room for them."""
    return [*skip_source.METRICS, *_scheduled(plan)]


def _skip_counts(state: State) -> Metrics:
    accumulating_calls = sum(group.waited for group in accumulation.groups_of(state.learners))
    total_skips = state.step - state.applied - accumulating_calls
    return {"consecutive_skips": state.consecutive_skips, "total_skips": total_skips}


def _norm_names(plan: Plan) -> list[str]:
    """Returns the norms to report for each learner. The optional ones cost another pass over memory."""
    optional = [name for name in ("update_norm", "param_norm") if getattr(plan.config.metrics, name)]
    return ["grad_norm", *optional]


def _norms(step: Step, learner: str, outcome: Outcome) -> Metrics:
    """Returns one learner's norms. If the call has left it out, those of its gradients and updates are 0."""
    plan = step.plan
    is_included = learner in step.call.learners
    sources = {"param_norm": outcome.variables}
    if is_included:
        sources |= {"grad_norm": step.grads, "update_norm": outcome.updates}

    metrics = {}
    for name in _norm_names(plan):
        arrays = codec.take(plan, sources[name], plan.trained([learner])) if name in sources else {}
        is_measured = is_included and name == "grad_norm"
        metrics[f"{learner}/{name}"] = step.norms[learner] if is_measured else norm(arrays.values())
        if plan.config.metrics.per_leaf:
            for path, leaf_norm in _norm_by_path(plan, learner, arrays).items():
                metrics[f"{learner}/{name}/{path}"] = leaf_norm
    return metrics


def _norm_by_path(plan: Plan, learner: str, arrays: Flat) -> dict[str, jax.Array]:
    """Returns the norm of each of a learner's leaves, and of each layer in a stack. Without arrays, all are 0."""
    by_path: dict[str, jax.Array] = {}
    for leaf in plan.owned[learner]:
        if arrays:
            norms = leaf.map_members(lambda layer: norm([layer]), arrays[leaf.key])
        else:
            norms = jnp.zeros(len(leaf.members), jnp.float32)
        paths = [member.path for member in leaf.members]
        by_path.update(zip(paths, jnp.unstack(norms), strict=True))
    return by_path


def _hyperparameters(plan: Plan, before: State, after: State, clock: Clock) -> Metrics:
    """Returns the parts' metrics, such as the rates, and all other scheduled values of the step between two states."""
    values = {name: jnp.asarray(read(before, clock), plan.real) for name, read in _scheduled(plan).items()}
    for learner in plan.owned:
        learner_clock = clock._replace(step=before.learners[learner].clock)
        for part in parts_of(plan, learner):
            for name, metric in part.metrics().items():
                values[f"{learner}/{name}"] = metric(part.state_in(after.learners[learner]), learner_clock)
    return values


@functools.lru_cache(maxsize=32)
def _scheduled(plan: Plan) -> dict[str, _Reader]:
    """Returns a reader for each hyperparameter that varies, by its metric's name. Rates are the optimizer's metrics."""

    def read_for_learner(learner: str, value: Varying, state: State, clock: Clock) -> ArrayLike:
        return value.at(clock._replace(step=state.learners[learner].clock))

    def read_decay(name: str, state: State, clock: Clock) -> ArrayLike:
        return averages.decay(plan.config.averages[name], state.averages[name], clock)

    readers: dict[str, _Reader] = {}
    for learner in plan.owned:
        for name, value in _varying_by_name(plan, learner).items():
            readers[f"{learner}/{name}"] = functools.partial(read_for_learner, learner, value)
    for name in plan.averaged:
        if isinstance(plan.config.averages[name].decay, Varying):
            readers[f"averages/{name}/decay"] = functools.partial(read_decay, name)
    return readers


def _varying_by_name(plan: Plan, learner: str) -> dict[str, Varying]:
    """Names a learner's schedules and inputs by their places: "optimizer.b1" becomes "b1", unless that is ambiguous."""

    def short_name(place: str) -> str:
        return place.rpartition(".")[2] if place.startswith("optimizer.") else place

    varying = find_varying(plan.config.learners[learner])
    by_place = {place: value for place, value in varying if "learning_rate" not in place}
    uses = Counter(short_name(place) for place in by_place)
    by_name = {}
    for place, value in by_place.items():
        is_unique = uses[short_name(place)] == 1
        by_name[short_name(place) if is_unique else place] = value
    return by_name
