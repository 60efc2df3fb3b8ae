"""One update of all learners and averages. `_update` is the whole step, and calls the other files of this package."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from learners.core.arrays import codec, placing
from learners.core.arrays.numerics import fuse_counters, increment
from learners.core.gradients.loss import is_known_to_count
from learners.core.gradients.stage import Gradients
from learners.core.plan import Flat, PyTree
from learners.core.planning import state_spec
from learners.core.state import SkipReason, State
from learners.core.step import Call, Step
from learners.core.update import averaging, deltas, measuring, metrics, optimizing, overwrites, verdicts
from learners.core.update.metrics import Metrics
from learners.core.update.outcome import Outcome
from learners.core.update.skipping import outcome_if_skipped
from learners.core.update.verdicts import Verdict


def _update(step: Step, variables: Flat, gradients: Gradients) -> tuple[Outcome, Metrics]:
    """Starts from the outcome of a skipped step, and adds each change that the verdict allows."""
    plan = step.plan
    old_variables = plan.mutable(variables)

    step = measuring.with_gradients(step, gradients)
    outcome = outcome_if_skipped(step, old_variables, gradients)
    verdict = verdicts.reach(step, variables, gradients, outcome)

    outcome = optimizing.run_learners(step, outcome, verdict.trials, verdict.is_accepted)
    outcome = overwrites.apply(plan, outcome, verdict.loss_writes, verdict.keeps_loss_writes)
    outcome = overwrites.apply(plan, outcome, verdict.hook_writes, verdict.is_accepted)
    outcome = averaging.update_averages(step, outcome, verdict.trials, verdict.is_accepted)
    outcome = _count_step(outcome, verdict)

    step_metrics = metrics.of_step(step, verdict, outcome, gradients.stage_state)
    step_deltas = deltas.for_optax(step.call, old_variables, outcome, verdict.skip_reason)
    new_variables = placing.constrain_to_variable_sharding(plan, outcome.variables)
    new_state = state_spec.constrain_state(plan, outcome.state)
    return Outcome(new_variables, new_state, step_deltas), step_metrics


def _count_step(outcome: Outcome, verdict: Verdict) -> Outcome:
    """Advances the counters of the whole run."""
    state = outcome.state
    skips = increment(verdict.earlier_skips, verdict.skip_reason != 0)
    state = state._replace(
        step=increment(state.step),
        applied=increment(state.applied, verdict.is_accepted),
        consecutive_skips=jnp.where(verdict.is_accepted, 0, skips),
    )
    return outcome._replace(state=fuse_counters(state))


def update(step: Step, variables: Flat, gradients: Gradients) -> tuple[Outcome, Metrics]:
    """Compiles and runs `_update`.

    Of the variables, the outcome holds only those that are `plan.mutable`. Only `after_update` reads the others.
    """
    # This is decided here, since `jit` would turn a Python number into an array, whose check costs a branch.
    if not is_known_to_count(gradients.sample_weight):
        gradients = gradients.requiring(SkipReason.EMPTY_BATCH, jnp.asarray(gradients.sample_weight) != 0)
    # The stages are done with these. The replicas now agree, and so each makes the update by itself.
    call = step.call._replace(axes=(), value_fn=None)

    run = _cached_update_on_mesh
    if gradients.search_losses:
        # Their functions hold arrays of this very trace, which no cache may keep. A new `partial` has a new cache.
        run = jax.jit(functools.partial(_update_on_mesh), static_argnums=0)
    result: tuple[Outcome, Metrics] = run(call, variables, step.state, gradients, step.inputs, step.extra_args)
    return result


def _update_on_mesh(
    call: Call,
    variables: Flat,
    state: State,
    gradients: Gradients,
    inputs: dict[str, jax.Array],
    extra_args: Mapping[str, PyTree],
) -> tuple[Outcome, Metrics]:
    """Runs `_update` with all axes of the arrays' mesh switched to Auto, so that one code path serves every mesh."""
    mutable = call.plan.mutable(variables)
    mesh = placing.mesh_of((mutable, state, gradients, inputs, extra_args))
    call_on_mesh = call._replace(plan=placing.plan_on_mesh(call.plan, mesh))

    def run(
        variables: Flat, state: State, gradients: Gradients, inputs: dict[str, jax.Array], extra_args: PyTree
    ) -> tuple[Outcome, Metrics]:
        step = Step(call_on_mesh, state, inputs, extra_args=extra_args | dict(call.static_args))
        return _update(step, variables, gradients)

    def out_specs() -> PyTree:
        like_deltas = codec.variables_holding(call.plan, mutable, call.trained) if call.returns_deltas else {}
        return placing.type_specs(Outcome(mutable, state, like_deltas)), PartitionSpec()

    return placing.run_on_mesh(mesh, run, variables, state, gradients, inputs, extra_args, out_specs=out_specs)


# Even an eager caller gets a jitted update, or else its branches would be compiled on every call.
_cached_update_on_mesh = jax.jit(_update_on_mesh, static_argnums=0)
