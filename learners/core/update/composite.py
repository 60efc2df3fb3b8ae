"""One update of all learners and averages. `_update` is the whole step, and calls the other files of this package.

A `Call` is the static side of one call of `learner.update` or `learner.step`, and a `Step` adds its arrays. The
gradient stages, which wrap the backward pass, have run by now and have left `Gradients`.
"""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from learners.core.arrays import codec, placing
from learners.core.arrays.numerics import fuse_counters, increment
from learners.core.gradients.loss import is_statically_nonzero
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

    step = measuring.with_norms(step, gradients)
    outcome = outcome_if_skipped(step, old_variables, gradients)
    verdict = verdicts.reach(step, variables, gradients, outcome)

    outcome = optimizing.run_learners(step, outcome, verdict.trials, verdict.is_accepted)
    outcome = overwrites.apply(plan, outcome, verdict.loss_writes, verdict.keeps_loss_writes)
    outcome = overwrites.apply(plan, outcome, verdict.hook_writes, verdict.is_accepted)
    outcome = averaging.update_averages(step, outcome, verdict.trials, verdict.is_accepted)
    outcome = _count_step(outcome, verdict)

    step_metrics = metrics.of_step(step, verdict, outcome, gradients.stage_state)
    # Only `as_optax` needs these: it must return what to add to each variable, and not the new variables.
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
    return outcome._replace(state=fuse_counters(state))  # the same values, from one kernel instead of many


def update(step: Step, variables: Flat, gradients: Gradients) -> tuple[Outcome, Metrics]:
    """Compiles and runs `_update`.

    Of the variables, the outcome holds only those that are `plan.mutable`. Only `after_update` reads the others.
    """
    # Only outside `jit` can a weight still be seen to be a Python number, which needs no check in the compiled step.
    if not is_statically_nonzero(gradients.sample_weight):
        gradients = gradients.with_check(SkipReason.EMPTY_BATCH, jnp.asarray(gradients.sample_weight) != 0)
    # Only the gradient stages need `axes` and `value_fn`. A new `value_fn` in each call would also defeat the cache.
    call = step.call._replace(axes=(), value_fn=None)

    jitted_update = _cached_update_on_mesh
    if gradients.search_losses:
        # A line search's loss function holds arrays of this very trace, which no cache may keep. A new `partial` has a
        # cache of its own, so outside `jit` such an update is compiled on every call.
        jitted_update = jax.jit(functools.partial(_update_on_mesh), static_argnums=0)
    outcome, step_metrics = jitted_update(call, variables, step.state, gradients, step.inputs, step.extra_args)
    return outcome, step_metrics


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

    def update_from_arrays(
        variables: Flat, state: State, gradients: Gradients, inputs: dict[str, jax.Array], extra_args: PyTree
    ) -> tuple[Outcome, Metrics]:
        step = Step(call_on_mesh, state, inputs, extra_args=extra_args | dict(call.static_args))
        return _update(step, variables, gradients)

    def out_specs() -> PyTree:
        """On an Explicit mesh, the results get the shardings that the arguments had, and metrics are replicated."""
        deltas_template = codec.variables_holding(call.plan, mutable, call.trained) if call.returns_deltas else {}
        return placing.type_specs(Outcome(mutable, state, deltas_template)), PartitionSpec()

    return placing.run_on_mesh(
        mesh, update_from_arrays, variables, state, gradients, inputs, extra_args, out_specs=out_specs
    )


# Even an eager caller gets a jitted update, or else its branches would be compiled on every call.
_cached_update_on_mesh = jax.jit(_update_on_mesh, static_argnums=0)
