"""From the arguments of one call to the core's update. `update`, `step` and `as_optax` share these functions."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from learners.config.schema import Config
from learners.core.arrays import placing
from learners.core.gradients import backward, replica_checks, replicas, stage_storages, stages_of, wrap_in_stages
from learners.core.gradients.replicas import AxisName
from learners.core.gradients.stage import GradientFn, Gradients, Objective, StageState
from learners.core.plan import RNGS, Flat, Plan, PyTree
from learners.core.planning import state_spec
from learners.core.step import Call, Step
from learners.core.update import composite, extra_args
from learners.core.update.metrics import Metrics
from learners.core.update.outcome import Outcome
from learners.errors import ConfigError, listing, suggest
from learners.variables import hooks, replication
from learners.variables.binding import replan
from learners.variables.containers import Variables, read_grads, read_state_updates
from learners.variables.hooks import AfterUpdate
from learners.variables.learner_state import LearnerState, arrays_of, as_state, assemble, is_variable

Inputs = Mapping[str, ArrayLike] | None
Names = str | Iterable[str]


def open_state(config: Config, variables: PyTree, state: LearnerState) -> tuple[Variables, LearnerState]:
    """Checks that the variables and the state belong together. Returns both, the state with this config's plan."""
    state = as_state(state)
    view = Variables(variables)
    view.check(state.plan)
    if state.plan.config != config:  # hyperparameters come from this learner, whoever made the state
        plan = replan(config, state.plan)
        state = assemble(plan, jax.tree.leaves(state, is_leaf=is_variable))
    replication.check_arrays(state.plan, state, view.leaves)
    return view, state


def make_step(
    state: LearnerState,
    only: Names | None,
    axis_name: AxisName,
    inputs: Inputs,
    flush: ArrayLike,
    after_update: AfterUpdate | None,
) -> Step:
    """Checks the keywords that all interfaces take, and returns the step as the gradient stages get it."""
    plan = state.plan
    axes = replicas.read(axis_name)
    call = Call(plan, _included_learners(plan, only), axes)
    if jnp.ndim(flush):
        raise ConfigError("`flush` must be one boolean.")
    # If one replica flushes, all must.
    any_flushes = flush if isinstance(flush, bool) else jax.lax.pmax(jnp.asarray(flush, bool), axes)
    hook_reads_inputs = "inputs" in hooks.keywords_of(after_update)
    input_values = extra_args.read_inputs(plan, inputs, axes, hook_reads_inputs)
    step = Step(call, arrays_of(state), input_values, any_flushes)
    _warn_unless_offloaded(step)
    return step


def _included_learners(plan: Plan, only: Names | None) -> tuple[str, ...]:
    """Returns the learners that `only` names and that have any leaves, in the plan's order."""
    if only is None:
        return tuple(plan.owned)
    names = [only] if isinstance(only, str) else list(only)
    for name in names:
        if name not in plan.config.learners:
            raise ConfigError(f"There is no learner '{name}'. {suggest(name, plan.config.learners)}")
    return tuple(name for name in plan.owned if name in names)


def _warn_unless_offloaded(step: Step) -> None:
    """Warns if state that is to be offloaded enters a traced step in device memory.

    A step returns that state in host memory, but the shardings of the `jit` around it have the last word.
    """
    entries = state_spec.of(step.plan).entries
    if not isinstance(step.state.step, jax.core.Tracer) or not any(entry.offloaded for entry in entries):
        return
    owners = set()
    for entry, array in zip(entries, jax.tree.leaves(step.state), strict=True):
        if entry.offloaded and not placing.is_offloaded(array):
            owners.add(entry.slot.owner)
    if owners:
        warnings.warn(
            f"`offload` is set for {listing(sorted(owners))}, but that state enters the step in device memory. If the "
            "step's `out_shardings` put it back there, `offload` saves nothing. Take those from `learner.shardings`; "
            "or take `offload` out, and use the trainer's own option, such as MaxText's optimizer_memory_host_offload.",
            stacklevel=4,
        )


def run_stages(
    step: Step,
    innermost: GradientFn,
    objective: Objective | None,
    variables: Flat,
    batch: PyTree = None,
    rng: jax.Array | None = None,
) -> Gradients:
    """Computes the gradients, through the enabled stages around `innermost`."""
    gradient_fn = wrap_in_stages(step, innermost)
    return gradient_fn(objective, variables, batch, rng, _stage_state(step))


def _stage_state(step: Step) -> StageState:
    """Collects what the stages keep for the included learners, as plain arrays."""
    stage_state: StageState = {stage.name: {} for stage in stages_of(step.plan.config)}
    for learner in step.call.learners:
        for storage in stage_storages(step.plan, learner):
            stored = storage.state_in(step.state.learners[learner])
            if stored is not None:
                stage_state[storage.name][learner] = state_spec.decode_state(storage, stored)
    return stage_state


def from_gradients(
    step: Step,
    view: Variables,
    grads: PyTree,
    state_updates: PyTree,
    axis_name: AxisName,
    sample_weight: ArrayLike,
    value: ArrayLike | None,
    conjugate: bool,
) -> Gradients:
    """Checks the gradients and state updates that the caller has computed, and passes them through the stages."""
    plan = step.plan
    flat_grads = read_grads(plan, grads, step.call.learners)
    flat_updates = read_state_updates(plan, view.leaves, state_updates)
    replica_checks.refuse_shards(plan, view.leaves, step.state.step, flat_grads, axis_name)
    replica_checks.refuse_summed_gradients(flat_grads, step.call.axes)
    replica_checks.refuse_own_state_updates(plan, flat_updates, axis_name)
    stand_in = backward.given(step, flat_grads, flat_updates, sample_weight, value, conjugate)
    return run_stages(step, stand_in, None, view.leaves)


def apply(
    step: Step, view: Variables, gradients: Gradients, extra: dict[str, Any], after_update: AfterUpdate | None = None
) -> tuple[Outcome, Metrics]:
    """Makes the update. `extra` are the caller's further keywords, for optax."""
    call = step.call
    plan = call.plan
    extra_args.check(plan, call.learners, extra, may_be_chained=call.returns_deltas)
    extra = extra_args.in_use(plan, extra)
    if isinstance(extra.get("key"), jax.Array):  # replicas that drew other noise would drift apart
        extra = extra | {"key": replicas.first_key(extra["key"], call.axes)}
    static_args, traced_args = extra_args.split(extra)

    if after_update and any(plan.config.learners[learner].reuse_gradient for learner in call.learners):
        raise ConfigError("`after_update` moves the weights from the last search's point. Take `reuse_gradient` out.")
    hook = None if after_update is None else hooks.to_flat_hook(after_update, view)
    step = step._replace(call=call._replace(static_args=static_args, after_update=hook), extra_args=traced_args)

    # RNG state lies outside the plan, and advances whatever the verdict.
    rng_state = {key: value for key, value in gradients.state_updates.items() if key[0] == RNGS}
    state_updates = {key: value for key, value in gradients.state_updates.items() if key not in rng_state}
    variables = view.leaves if hook else plan.mutable(view.leaves)
    outcome, metrics = composite.update(step, variables, gradients._replace(state_updates=state_updates))
    return outcome._replace(variables=outcome.variables | rng_state), metrics
