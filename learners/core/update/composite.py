"""One update of all learners and averages: measure the gradients, reach one verdict, and apply it."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from learners.config.calls import Clock
from learners.core.arrays import codec, control, placing
from learners.core.arrays.numerics import Condition, all_of, any_of, counted_together, increment, negate, norm, packed
from learners.core.gradients import skip_source
from learners.core.gradients.loss import is_known_to_count
from learners.core.gradients.skip_source import Suspect
from learners.core.gradients.stage import Call, Gradients, first_reason, in_order
from learners.core.parts import averages, master, parts_of
from learners.core.parts.base import Context
from learners.core.plan import Flat, Plan, PyTree
from learners.core.planning import state_spec
from learners.core.state import SkipReason, State
from learners.core.update import copies, deltas, metrics, overflow, overwrites, sublearner, verdict, workers
from learners.core.update.deltas import Deltas
from learners.core.update.metrics import Metrics
from learners.core.update.overwrites import Writes
from learners.core.update.sublearner import Share, no_changes
from learners.core.update.verdict import Step
from learners.core.update.workers import Agree


class Request(NamedTuple):
    """The static side of an update."""

    only: tuple[str, ...]
    """The learners that it includes."""
    keywords: tuple[tuple[str, Any], ...] = ()
    """Those for optax that are no arrays."""
    deltas: Deltas | None = None
    after_update: Callable[[Plan, dict[str, PyTree], Clock, Flat], Flat] | None = None
    """From `aux`, the clock and all variables to state updates."""


class Outcome(NamedTuple):
    leaves: Flat
    """Whole variables."""
    state: State
    changes: Flat
    """The change in each trained leaf, if the request or a metric wants it. At the end, the request's deltas."""


_BAD_BATCH = (SkipReason.STATE_UPDATE, SkipReason.NORM, SkipReason.SPIKE)
"""The checks that a call must pass to write its state updates, while its group of `accumulate` is not yet full."""


def update(
    call: Call, request: Request, variables: Flat, found: Gradients, keywords: Mapping[str, PyTree]
) -> tuple[Outcome, Metrics]:
    """Of the variables, it returns those that are `plan.mutable`, and only `after_update` reads the others."""
    # What is known while tracing must not become an argument of `jit`, or it would cost a branch.
    if not is_known_to_count(found.weight):
        found = found.requiring(SkipReason.EMPTY_BATCH, jnp.asarray(found.weight) != 0)
    if found.ready is not True:
        found = found.requiring(SkipReason.NONE, found.ready)
    # A lent loss holds arrays of this very trace, which a cache of programs must not keep.
    run = jax.jit(functools.partial(_on_mesh), static_argnums=(0, 1)) if found.lent else _jitted
    result: tuple[Outcome, Metrics] = run(call.plan, request, variables, call.state, found, call.inputs, keywords)
    return result


def _on_mesh(plan: Plan, request: Request, variables: Flat, state: State, *rest: PyTree) -> tuple[Outcome, Metrics]:
    leaves = plan.mutable(variables)

    def out_specs() -> PyTree:
        changes = codec.holding(plan, leaves, plan.trained(request.only)) if request.deltas else {}
        return placing.type_specs(Outcome(leaves, state, changes)), PartitionSpec()

    mesh = placing.mesh_of((leaves, state, rest))
    function = functools.partial(_update, placing.plan_on_mesh(plan, mesh), request)
    return placing.run_on_mesh(mesh, function, variables, state, *rest, out_specs=out_specs)


_jitted = jax.jit(_on_mesh, static_argnums=(0, 1))  # so that an eager caller too compiles the branches only once


def _update(
    plan: Plan,
    request: Request,
    variables: Flat,
    state: State,
    found: Gradients,
    inputs: dict[str, jax.Array],
    keywords: Mapping[str, PyTree],
) -> tuple[Outcome, Metrics]:
    leaves = plan.mutable(variables)
    if found.forgiven is not None:
        state = state._replace(consecutive_skips=jnp.maximum(state.consecutive_skips - found.forgiven, 0))
    call = Call(plan, state, request.only, (), inputs)
    step = _measure(call, found, {**keywords, **dict(request.keywords)})
    if_skipped = _if_skipped(plan, request, leaves, state, found, step)
    agree = workers.agreement(plan, step, if_skipped.state)
    own = verdict.of_learners(plan, state, step)
    checks = in_order(itertools.chain(verdict.of_inputs(plan, leaves, state, found, step), *own.values()))

    # Learners that could make a NaN of their own run ahead of the verdict.
    inputs_pass = agree(verdict.passes(checks))
    trials = {}
    for name, context in step.contexts.items():
        trials[name] = _try(plan, name, context, inputs_pass, if_skipped, agree)
        checks.append(verdict.of_result(plan, name, context, trials[name].is_finite))
        own[Suspect(name)].append(checks[-1])
    is_dropped = found.dropped is not None and found.dropped != 0
    of_loss = overwrites.of_loss(plan, request.only, found.state_updates, leaves, is_dropped)

    # The hook has a say too, so it gets a preview. The compiler computes only as much of that as it reads.
    of_hook = overwrites.NOTHING
    if request.after_update:

        def preview() -> tuple[Flat, State]:
            return _overwrite(plan, of_loss, _optimize(plan, step, trials, if_skipped, True), True)[:2]

        hook = functools.partial(request.after_update, plan, found.reported.aux, step.clock)
        of_hook = overwrites.of_hook(plan, hook, variables, preview, agree(verdict.passes(checks)))
        checks += verdict.of_writes(plan, of_hook.values, leaves) if plan.config.skip.nonfinite else ()

    accepted, reason = agree(verdict.passes(checks)), first_reason(checks)
    if any(plan.config.learners[name].workers for name in request.only):
        reason = jnp.where((reason == 0) & negate(accepted), int(SkipReason.WORKER), reason)
    is_skipped = all_of(negate(accepted), reason != 0)  # a call that waits for others has no reason
    blamed = skip_source.find_if(
        is_skipped, call, reason, step.sizes, found.state_updates | of_hook.values, leaves, own
    )
    if found.dropped is not None and found.blamed is not None:
        reason, blamed = jnp.where(is_dropped, found.dropped, reason), jnp.where(is_dropped, found.blamed, blamed)
    is_waiting: Condition = False
    if SkipReason.NONE in found.checks:
        can_write = verdict.passes([check for check in checks if check[0] in _BAD_BATCH])
        is_waiting = all_of(~found.checks[SkipReason.NONE], reason == 0, can_write)

    new = _optimize(plan, step, trials, if_skipped, accepted)
    new = _overwrite(plan, of_loss, new, any_of(accepted, is_waiting))
    new = _overwrite(plan, of_hook, new, accepted)
    new = _average(plan, step, trials, new, accepted)
    counted = new.state._replace(
        step=increment(state.step),
        applied=increment(state.applied, accepted),
        consecutive_skips=jnp.where(accepted, 0, increment(state.consecutive_skips, reason != 0)),
    )
    counted = counted_together(counted)
    seen = metrics.Observed(step, state, counted, accepted, reason, blamed, new.changes, new.leaves, found.state)
    report = metrics.compute(plan, seen)
    changes = {}
    if request.deltas:
        changes = deltas.compute(plan, leaves, new.leaves, new.changes, request.deltas.gives_up(counted, reason))
    return Outcome(
        placing.constrain_to_variable_sharding(plan, new.leaves), state_spec.constrain_state(plan, counted), changes
    ), report


def _measure(call: Call, found: Gradients, keywords: Mapping[str, Any]) -> Step:
    """The one pass over the gradients. The norm of a learner outside its phase is 0, so that it counts nowhere."""
    plan, state, running, norms = call.plan, call.state, call.running, {}
    grads = placing.constrain_to_state_sharding(plan, found.grads)
    # Without the barriers, a CPU would store every squared gradient for the norm and Adam to share. One barrier for
    # all would take time to compile that is quadratic in their number.
    apart = jax.lax.platform_dependent(
        grads, cpu=functools.partial(jax.tree.map, jax.lax.optimization_barrier), default=lambda same: same
    )
    sizes = call.sizes(apart)
    for name in call.only:
        keys = plan.trained([name])
        whole = [sizes[key] for key in keys if placing.is_whole(plan, key, sizes[key])]
        split = [sizes[key] for key in keys if not placing.is_whole(plan, key, sizes[key])]
        norms[name] = jnp.where(running[name], norm(packed(whole) + split), 0).astype(plan.real)
    step = Step(call.clock, grads, sizes, norm(norms.values()).astype(plan.real), contexts={})
    for name in call.only:
        step.contexts[name] = Context(
            clock=call.clock_of(name),
            running=running[name],
            updates=state.learners[name].updates,
            shared_clock=step.clock,
            norm=norms[name],
            total_norm=step.total_norm,
            statistics={part: seen for (learner, part), seen in found.statistics.items() if learner == name},
            keywords=keywords,
            grads=grads,
            lent=found.lent.get(name),
            filled=found.filled,
        )
    return step


def _if_skipped(plan: Plan, request: Request, leaves: Flat, state: State, found: Gradients, step: Step) -> Outcome:
    """The outcome of a skipped step, from which an accepted one starts."""
    learners = dict(state.learners)
    for name, context in step.contexts.items():
        if SkipReason.NONE in found.checks:  # until a call is ready, its norm is that of no update
            context = context._replace(norm=jnp.where(found.checks[SkipReason.NONE], context.norm, 0))
        learners[name] = sublearner.after_verdict(plan, name, context, learners[name], found.state)
    state = state_spec.offload_state(plan, state._replace(learners=learners))
    running = {name: context.running for name, context in step.contexts.items()}
    # `as_optax` answers a failed first step with NaN updates. The steps after it must leave the state sound.
    leaves, state = copies.before_step(plan, leaves, state, running, drops_nans=request.deltas is not None)
    tracked = request.only if request.deltas or plan.config.metrics.update_norm else ()
    return Outcome(leaves, state, no_changes(codec.take(plan, leaves, plan.trained(tracked))))


class _Trial(NamedTuple):
    is_finite: Condition
    """Whether a learner's update is, or would be."""
    held: Share | None = None
    """That update, if it is too costly to compute again."""


def _try(plan: Plan, name: str, context: Context, inputs_pass: Condition, outcome: Outcome, agree: Agree) -> _Trial:
    is_ordinary = agree(overflow.is_ordinary(plan, name, context, outcome.leaves))
    if is_ordinary is True:
        return _Trial(True)
    is_needed = all_of(negate(is_ordinary), inputs_pass, context.running)
    old = _share(plan, name, outcome)
    if overflow.holds_results(plan, name):
        run = functools.partial(sublearner.checked_update, plan, name, context, old)
        held, is_finite = control.branch(is_needed, lambda _: run(), (old, jnp.array(True)))
        return _Trial(agree(is_finite), held)

    def dry_run(_: jax.Array) -> jax.Array:
        is_finite = sublearner.dry_run(plan, name, context, _share(plan, name, outcome))
        # A GPU's compiler takes a branch of elementwise work and sums for cheap, and would run it on every step.
        return jax.lax.optimization_barrier(is_finite)

    is_rare = not overflow.needs_check(plan, name) or _sits_out(plan, context)
    is_costly = plan.config.learners[name].offload or (is_rare and control.is_large(old.leaves))
    only_if = control.branch if is_costly else control.when
    return _Trial(agree(only_if(is_needed, dry_run, jnp.array(True))))


def _optimize(plan: Plan, step: Step, trials: dict[str, _Trial], outcome: Outcome, accepted: Condition) -> Outcome:
    """Runs each learner, if the step is accepted."""
    for name, context in step.contexts.items():
        keys = plan.trained([name])
        old = _share(plan, name, outcome)._replace(leaves=codec.holding(plan, outcome.leaves, keys))
        new = _run(plan, name, context, trials[name], old, accepted)
        ticked = new.state._replace(clock=increment(new.state.clock, accepted))  # outside its phase too
        state = outcome.state._replace(learners=outcome.state.learners | {name: ticked})
        outcome = Outcome(outcome.leaves | new.leaves, state, outcome.changes | new.changes)
    return outcome


def _share(plan: Plan, name: str, outcome: Outcome) -> Share:
    keys = plan.trained([name])
    changes = {key: outcome.changes[key] for key in keys if key in outcome.changes}
    return Share(outcome.state.learners[name], codec.take(plan, outcome.leaves, keys), changes)


def _run(plan: Plan, name: str, context: Context, trial: _Trial, old: Share, accepted: Condition) -> Share:
    """One learner, on the variables that hold its leaves."""
    keys = plan.trained([name])
    ok = all_of(accepted, context.running, trial.is_finite)
    if trial.held is None and trial.is_finite is not True:
        # Or else the compiler would keep the results of the dry run, or compute these ahead of the verdict.
        old, grads = control.after(ok, (old, codec.holding(plan, context.grads, keys)))
        context = context._replace(grads=context.grads | grads)

    def run(ok: Condition, old: Share) -> Share:
        variables = placing.constrain_to_variable_sharding(
            plan, old.leaves
        )  # or else a loop might split them like the state
        share = old._replace(leaves=codec.take(plan, variables, keys))
        if (held := trial.held) is not None:
            share = control.when(ok, lambda _: held, share)
        else:
            share = sublearner.update(plan, name, context, share, ok)
        return share._replace(leaves=codec.put(plan, variables, share.leaves))

    if _is_worth_a_branch(plan, name, context, old):
        return control.when(ok, functools.partial(run, True), old, is_costly=True)
    return run(ok, old)


def _sits_out(plan: Plan, context: Context) -> bool:
    """Whether a learner makes no update on some calls that are not skipped."""
    return context.running is not True or plan.config.accumulate != 1


def _is_worth_a_branch(plan: Plan, name: str, context: Context, old: Share) -> bool:
    """Whether selects would cost a learner a transfer, a pass on each call that it sits out, or a copy."""
    if plan.config.learners[name].offload:
        return True
    trains_some_layers = any(leaf.is_partial for leaf in plan.owned[name])
    fuses_selects = all(part.fuses_selects for part in parts_of(plan, name)) and not trains_some_layers
    return control.is_large(old.leaves) and (_sits_out(plan, context) or not fuses_selects)


def _overwrite(plan: Plan, writes: Writes, outcome: Outcome, ok: Condition) -> Outcome:
    return Outcome(*overwrites.apply(plan, writes, outcome.leaves, outcome.state, ok), outcome.changes)


def _average(plan: Plan, step: Step, trials: dict[str, _Trial], outcome: Outcome, accepted: Condition) -> Outcome:
    state, inputs = outcome.state, step.clock.inputs
    if not state.averages:
        return outcome
    ran = {name: all_of(context.running, trials[name].is_finite) for name, context in step.contexts.items()}
    iterates = {key: formula for key, formula in copies.formulas(plan).items() if formula.is_iterate}
    live = outcome.leaves | copies.compute(plan, iterates, outcome.leaves, state)
    masters = {key: x for key, x in master.of(state.learners.values()).items() if key not in iterates}
    moved = {}
    for name, average in state.averages.items():
        tick = all_of(accepted, averages.ticks(plan, name, ran))
        moved[name] = averages.update(plan, name, average, live, masters, tick, inputs)
    return outcome._replace(state=state._replace(averages=moved))
