"""One update of all learners and averages."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from learners.config.calls import Clock
from learners.core.numerics import Condition, all_of, any_of, either, increment, norm, packed, when, widen
from learners.core.parts import averages
from learners.core.parts.base import Context, Scaling
from learners.core.placing import arrays, runs
from learners.core.plan import Flat, Key, Plan, PyTree
from learners.core.planning import blueprint
from learners.core.reasons import SkipReason
from learners.core.state import State
from learners.core.updating import copies, evaluation, hazards, metrics, overwrites, sublearner, verdict
from learners.core.updating.inputs import UpdateInputs
from learners.core.updating.metrics import Metrics, Observed


class Call(NamedTuple):
    """The static side of a call."""

    only: tuple[str, ...]
    """The learners that it includes."""
    keywords: tuple[tuple[str, Any], ...] = ()
    """Those for optax that are no arrays."""
    wants_changes: bool = False
    after_update: Callable[[Plan, dict[str, PyTree], Flat], Flat] | None = None
    """From `aux` and all variables to state updates."""


class Outcome(NamedTuple):
    leaves: Flat
    """Whole variables."""
    state: State
    changes: Flat
    """The change in each trained leaf, if the call or a metric wants it."""


@functools.partial(jax.jit, static_argnums=(0, 1))
def update(
    plan: Plan, call: Call, variables: Flat, state: State, inputs: UpdateInputs, keywords: Mapping[str, PyTree]
) -> tuple[Outcome, Metrics]:
    """Jitted, so that an eager caller too compiles the branches only once.

    Of the variables, it returns those that are `plan.moving`, and only `after_update` reads the others.
    """
    leaves = plan.moving(variables)

    def out_specs() -> PyTree:
        changes = runs.holding(plan, leaves, _trained(plan, call.only)) if call.wants_changes else {}
        return arrays.type_specs(Outcome(leaves, state, changes)), PartitionSpec()

    mesh = arrays.mesh_of((leaves, state, inputs))
    function = functools.partial(_update, arrays.seen_from(plan, mesh), call)
    return arrays.on_mesh(mesh, function, variables, state, inputs, keywords, out_specs=out_specs)


def _update(
    plan: Plan, call: Call, variables: Flat, state: State, inputs: UpdateInputs, keywords: Mapping[str, PyTree]
) -> tuple[Outcome, Metrics]:
    # 1. Gradients, and the one pass that measures them.
    leaves, grads = plan.moving(variables), arrays.like_state(plan, inputs.grads)
    running = {
        name: sublearner.is_in_phase(plan.config.learners[name], state.learners[name].clock) for name in call.only
    }
    norms = _norms(plan, grads, running)
    total_norm = norm(norms.values())
    contexts = _contexts(state, inputs, {**keywords, **dict(call.keywords)}, running, norms, total_norm)

    # 2. One verdict. Learners that could make a NaN of their own run ahead of it, beside their old state.
    checks = list(verdict.check_inputs(plan, leaves, state, inputs, contexts, running, total_norm))
    inputs_pass, if_skipped = verdict.passes(checks), _unchanged(plan, call, leaves, state, contexts, running)
    ahead: dict[str, sublearner.Result] = {}
    is_finite: dict[str, Condition] = dict.fromkeys(call.only, True)
    for name in call.only:
        if hazards.needs_check(plan, name):
            old = _own_runs(plan, name, _share(plan, name, if_skipped))._replace(finite=jnp.array(True))
            result = _run(plan, name, contexts[name], grads, all_of(inputs_pass, running[name]), old)
            ahead[name], is_finite[name] = result._replace(finite=None), jnp.asarray(result.finite)
            may_stand_still = verdict.may_stand_still(plan, name, contexts[name])
            checks.append((SkipReason.RESULT, any_of(is_finite[name], may_stand_still)))

    def optimize(outcome: Outcome) -> Outcome:
        # 3. Each learner.
        for name in call.only:
            old = _share(plan, name, outcome)
            if name in ahead:
                own = either(is_finite[name], ahead[name], _own_runs(plan, name, old))
            else:
                own = _run(plan, name, contexts[name], grads, running[name], old)
            outcome = _with_share(plan, name, own, outcome)
        # 4. The loss's state updates.
        return _overwrite(plan, overwrites.of_loss(plan, inputs.state_updates, leaves), outcome)

    # The hook has a say in the verdict, so it gets a preview. The compiler computes only as much of that as it reads.
    hooked = overwrites.NOTHING
    if call.after_update:
        hook = functools.partial(call.after_update, plan, inputs.aux)
        hooked = overwrites.of_hook(plan, hook, variables, lambda: optimize(if_skipped)[:2], verdict.passes(checks))
        checks += verdict.check_writes(plan, hooked.values, leaves) if plan.config.skip.nonfinite else ()

    def accept(outcome: Outcome) -> Outcome:
        # 5. The hook's state updates.
        outcome = _overwrite(plan, hooked, optimize(outcome))
        # 6. Averages.
        ran = {name: all_of(running[name], is_finite[name]) for name in call.only}
        return _average(plan, ran, inputs.hyperparameters, outcome)

    accepted = verdict.passes(checks)
    new = when(accepted, accept, if_skipped)
    counted = new.state._replace(
        step=increment(state.step),
        applied=increment(state.applied, accepted),
        consecutive_skips=jnp.where(accepted, 0, increment(state.consecutive_skips)),
    )
    reason, given = verdict.reason(checks), inputs.hyperparameters
    observed = Observed(state, counted, reason, total_norm, norms, grads, new.changes, new.leaves, given, {})
    report = metrics.compute(plan, observed)
    changes = _deltas(plan, leaves, new) if call.wants_changes else {}
    return Outcome(arrays.like_variables(plan, new.leaves), blueprint.constrain_state(plan, counted), changes), report


def _contexts(
    state: State,
    inputs: UpdateInputs,
    keywords: Mapping[str, Any],
    running: dict[str, Condition],
    norms: dict[str, jax.Array],
    total_norm: jax.Array,
) -> dict[str, Context]:
    """One for each learner that the call includes."""
    scaling = None
    if inputs.loss_scale is not None:
        counts = all_of(any_of(*running.values()), inputs.has_weight is None or inputs.has_weight)
        scaling = Scaling(inputs.loss_scale, jnp.logical_not(verdict.gradients_are_finite(inputs, total_norm)), counts)
    return {
        name: Context(
            clock=Clock(state.learners[name].clock, inputs.hyperparameters),
            updates=state.learners[name].updates,
            shared_clock=Clock(state.applied, inputs.hyperparameters),
            consecutive_skips=state.consecutive_skips,
            norm=norms[name],
            total_norm=total_norm,
            statistics=inputs.statistics.get(name, {}),
            keywords=keywords,
            scaling=scaling,
        )
        for name in running
    }


def _unchanged(
    plan: Plan, call: Call, leaves: Flat, state: State, contexts: dict[str, Context], running: dict[str, Condition]
) -> Outcome:
    """The outcome of a skipped step, from which an accepted one starts."""
    judged = {name: sublearner.after_verdict(plan, name, contexts[name], state.learners[name]) for name in call.only}
    state = blueprint.offload_state(plan, state._replace(learners=state.learners | judged))
    state = copies.following(plan, leaves, state, running)
    tracked = call.only if call.wants_changes or plan.config.metrics.update_norm else ()
    return Outcome(leaves, state, _no_changes(runs.take(plan, leaves, _trained(plan, tracked))))


def _no_changes(leaves: Flat) -> Flat:
    # Adding -0.0 changes no bit of any number, which is not true of 0.0.
    return {key: jnp.full_like(widen(value), -0.0) for key, value in leaves.items()}


def _deltas(plan: Plan, leaves: Flat, new: Outcome) -> Flat:
    """The changes, by variable. Adding one rounds to the nearest, so stochastic rounding has to be part of it."""
    changes = dict(new.changes)
    for name, own in plan.owned.items():
        narrow = [leaf.key for leaf in own if leaf.key in changes and leaf.dtype.itemsize < 4]
        for key in narrow if plan.config.learners[name].rounds_weights_stochastically else ():
            before, after = (widen(runs.take(plan, values, [key])[key]) for values in (leaves, new.leaves))
            changes[key] = jnp.where(after == before, -0.0, after - before)
    return arrays.like_variables(plan, runs.put(plan, _no_changes(runs.holding(plan, leaves, changes)), changes))


def _trained(plan: Plan, learners: Iterable[str]) -> list[Key]:
    return [leaf.key for name in learners for leaf in plan.owned[name]]


def _norms(plan: Plan, grads: Flat, running: dict[str, Condition]) -> dict[str, jax.Array]:
    """Each learner's gradient norm. That of a learner outside its phase is 0, so that it counts nowhere."""
    # Without the barriers, a CPU would store every squared gradient for the norm and Adam to share. One barrier for
    # all would take time to compile that is quadratic in their number.
    grads = jax.lax.platform_dependent(
        grads, cpu=functools.partial(jax.tree.map, jax.lax.optimization_barrier), default=lambda same: same
    )
    norms = {}
    for name in running:
        own = list(runs.take(plan, grads, _trained(plan, [name])).values())
        norms[name] = norm(own if arrays.mesh_of(own) else packed(own))
    return {name: jnp.where(running[name], own, 0) for name, own in norms.items()}


def _share(plan: Plan, name: str, outcome: Outcome) -> sublearner.Result:
    """A learner's state, the variables that hold its leaves, and their changes."""
    (leaves, state, changes), own = outcome, _trained(plan, [name])
    tracked = {key: changes[key] for key in own if key in changes}
    return sublearner.Result(state.learners[name], runs.holding(plan, leaves, own), tracked)


def _own_runs(plan: Plan, name: str, share: sublearner.Result) -> sublearner.Result:
    """Without the layers of other learners, for a result that is held until the verdict."""
    return share._replace(leaves=runs.take(plan, share.leaves, _trained(plan, [name])))


def _with_share(plan: Plan, name: str, own: sublearner.Result, outcome: Outcome) -> Outcome:
    """It also advances the learner's clock, which counts the steps outside its phase too."""
    leaves, state, changes = outcome
    learners = state.learners | {name: own.state._replace(clock=increment(own.state.clock))}
    return Outcome(runs.put(plan, leaves, own.leaves), state._replace(learners=learners), changes | own.changes)


def _run(
    plan: Plan, name: str, context: Context, grads: Flat, running: Condition, unchanged: sublearner.Result
) -> sublearner.Result:
    def run(old: sublearner.Result) -> sublearner.Result:
        weights, own = (runs.take(plan, values, _trained(plan, [name])) for values in (old.leaves, grads))
        new = sublearner.update(plan, name, context, old.state, weights, own, check=old.finite is not None)
        changes = {key: new.changes[key].astype(x.dtype) for key, x in old.changes.items()}
        return new._replace(leaves=runs.put(plan, old.leaves, new.leaves), changes=changes)

    return when(running, run, unchanged)


def _overwrite(plan: Plan, writes: overwrites.Writes, outcome: Outcome) -> Outcome:
    return Outcome(*overwrites.apply(plan, writes, outcome.leaves, outcome.state), outcome.changes)


def _average(plan: Plan, ran: dict[str, Condition], inputs: Mapping[str, jax.Array], outcome: Outcome) -> Outcome:
    state = outcome.state
    if not state.averages:
        return outcome
    iterates = {key: formula for key, formula in evaluation.formulas(plan).items() if formula.is_iterate}
    live = outcome.leaves | evaluation.compute(plan, iterates, outcome.leaves, state)
    masters = {key: x for key, x in evaluation.masters(plan, state).items() if key not in iterates}
    moved = {name: averages.update(plan, name, x, live, masters, ran, inputs) for name, x in state.averages.items()}
    return outcome._replace(state=state._replace(averages=moved))
