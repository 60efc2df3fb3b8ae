"""One update of all learners and averages: measure the gradients, reach one verdict, and apply it."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from learners.arrays import codec, placing
from learners.arrays.numerics import Condition, all_of, either, increment, negate, norm, packed, when
from learners.config.calls import Clock
from learners.gradients import blame
from learners.gradients.blame import Suspect
from learners.gradients.loss import is_known_to_count
from learners.gradients.stage import Call, Check, Gradients, first_reason, in_order
from learners.parts import averages, master
from learners.parts.base import Context
from learners.plan import Flat, Key, Plan, PyTree
from learners.planning import blueprint
from learners.state import SkipReason, State
from learners.update import copies, deltas, metrics, overflow, overwrites, sublearner, verdict, workers
from learners.update.deltas import Deltas
from learners.update.metrics import Metrics
from learners.update.overwrites import Writes
from learners.update.sublearner import Checking, Result, no_changes
from learners.update.verdict import Step
from learners.update.workers import Agree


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


_Judged = tuple[Outcome, jax.Array]
"""With those to blame for a skip."""

_BAD_BATCH = (SkipReason.STATE_UPDATE, SkipReason.NORM, SkipReason.SPIKE)
"""The checks that a call must pass to write its state updates, while its group of `accumulate` is not yet full."""


def update(
    call: Call, request: Request, variables: Flat, found: Gradients, keywords: Mapping[str, PyTree]
) -> tuple[Outcome, Metrics]:
    """Of the variables, it returns those that are `plan.moving`, and only `after_update` reads the others."""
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
    leaves = plan.moving(variables)

    def out_specs() -> PyTree:
        changes = codec.holding(plan, leaves, plan.trained(request.only)) if request.deltas else {}
        return placing.type_specs(Outcome(leaves, state, changes)), PartitionSpec()

    mesh = placing.mesh_of((leaves, state, rest))
    function = functools.partial(_update, placing.seen_from(plan, mesh), request)
    return placing.on_mesh(mesh, function, variables, state, *rest, out_specs=out_specs)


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
    leaves = plan.moving(variables)
    if found.forgiven is not None:
        state = state._replace(consecutive_skips=jnp.maximum(state.consecutive_skips - found.forgiven, 0))
    call = Call(plan, state, request.only, (), inputs)
    step = _measure(call, found, {**keywords, **dict(request.keywords)})
    if_skipped = _if_skipped(plan, request, leaves, state, found, step)
    agree = workers.agreement(plan, step, if_skipped.state)
    own = verdict.of_learners(plan, state, step)
    checks = in_order(itertools.chain(verdict.of_inputs(plan, leaves, state, found, step), *own.values()))

    # Learners that could make a NaN of their own run ahead of the verdict.
    inputs_pass, checked = agree(verdict.passes(checks)), [x for x in request.only if overflow.needs_check(plan, x)]
    trials = {name: _try(plan, name, step, inputs_pass, if_skipped, agree) for name in checked}
    for name, context in step.contexts.items():
        if name in trials:
            checks.append(verdict.of_result(plan, name, context, trials[name].is_finite))
        else:
            checks.append(_rehearse(plan, name, step, inputs_pass, if_skipped, agree))
        own[Suspect(name)].append(checks[-1])
    is_dropped = found.dropped is not None and found.dropped != 0
    of_loss = functools.partial(overwrites.of_loss, plan, request.only, found.state_updates, leaves, is_dropped)
    optimize = functools.partial(_optimize, plan, step, trials, of_loss)

    # The hook has a say too, so it gets a preview. The compiler computes only as much of that as it reads.
    of_hook = overwrites.NOTHING
    if request.after_update:
        hook = functools.partial(request.after_update, plan, found.reported.aux, step.clock)
        is_wanted = agree(verdict.passes(checks))
        of_hook = overwrites.of_hook(plan, hook, variables, lambda: optimize(if_skipped)[:2], is_wanted)
        checks += verdict.of_writes(plan, of_hook.values, leaves) if plan.config.skip.nonfinite else ()

    def accept(operand: _Judged) -> _Judged:
        return _average(plan, step, trials, _overwrite(plan, of_hook, optimize(operand[0]))), operand[1]

    accepted, reason = agree(verdict.passes(checks)), first_reason(checks)
    if any(plan.config.learners[name].workers for name in request.only):
        reason = jnp.where((reason == 0) & negate(accepted), int(SkipReason.WORKER), reason)

    def diagnose(operand: _Judged) -> _Judged:
        written, (outcome, nobody) = found.state_updates | of_hook.values, operand
        find = functools.partial(blame.find, call, reason, step.grads, written, outcome.leaves, own)
        return outcome, when(SkipReason.NONE not in found.checks or reason != 0, lambda _: find(), nobody)

    new, blamed = when(accepted, accept, (if_skipped, blame.nobody()), otherwise=diagnose)
    if found.dropped is not None and found.blamed is not None:
        reason, blamed = jnp.where(is_dropped, found.dropped, reason), jnp.where(is_dropped, found.blamed, blamed)
    if SkipReason.NONE in found.checks and found.state_updates:
        can_write = verdict.passes([check for check in checks if check[0] in _BAD_BATCH])
        is_waiting = all_of(~found.checks[SkipReason.NONE], reason == 0, can_write)
        new = when(is_waiting, functools.partial(_overwrite, plan, of_loss()), new)
    counted = new.state._replace(
        step=increment(state.step),
        applied=increment(state.applied, accepted),
        consecutive_skips=jnp.where(accepted, 0, increment(state.consecutive_skips, reason != 0)),
    )
    seen = metrics.Observed(step, state, counted, accepted, reason, blamed, new.changes, new.leaves, found.state)
    report = metrics.compute(plan, seen)
    changes = {}
    if request.deltas:
        changes = deltas.compute(plan, leaves, new.leaves, new.changes, request.deltas.gives_up(counted, reason))
    return Outcome(placing.like_variables(plan, new.leaves), blueprint.constrain_state(plan, counted), changes), report


def _measure(call: Call, found: Gradients, keywords: Mapping[str, Any]) -> Step:
    """The one pass over the gradients. The norm of a learner outside its phase is 0, so that it counts nowhere."""
    plan, state, running, norms = call.plan, call.state, call.running, {}
    grads = placing.like_state(plan, found.grads)
    # Without the barriers, a CPU would store every squared gradient for the norm and Adam to share. One barrier for
    # all would take time to compile that is quadratic in their number.
    apart = jax.lax.platform_dependent(
        grads, cpu=functools.partial(jax.tree.map, jax.lax.optimization_barrier), default=lambda same: same
    )
    for name in call.only:
        own = list(codec.take(plan, apart, plan.trained([name])).values())
        norms[name] = jnp.where(running[name], norm(own if placing.mesh_of(own) else packed(own)), 0).astype(plan.real)
    step = Step(call.clock, grads, norm(norms.values()).astype(plan.real), contexts={})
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
    state = blueprint.offload_state(plan, state._replace(learners=learners))
    state = copies.up_to_date(plan, leaves, state, {name: x.running for name, x in step.contexts.items()})
    tracked = request.only if request.deltas or plan.config.metrics.update_norm else ()
    return Outcome(leaves, state, no_changes(codec.take(plan, leaves, plan.trained(tracked))))


class _Trial(NamedTuple):
    result: Result
    is_finite: Condition


def _try(plan: Plan, name: str, step: Step, inputs_pass: Condition, old: Outcome, agree: Agree) -> _Trial:
    """Its result is held until the verdict, so it leaves out the layers of other learners."""
    unchanged = _share(plan, name, old, codec.take)._replace(finite=jnp.array(True))
    result = _run(plan, name, step, all_of(inputs_pass, step.contexts[name].running), unchanged, "held")
    return _Trial(result._replace(finite=None), agree(jnp.asarray(result.finite)))


def _rehearse(plan: Plan, name: str, step: Step, inputs_pass: Condition, old: Outcome, agree: Agree) -> Check:
    """Only the verdict leaves the branch, so the compiler need not keep the results."""
    context = step.contexts[name]
    is_ordinary = agree(overflow.is_ordinary(plan, name, context, old.leaves))
    is_needed = all_of(negate(is_ordinary), inputs_pass, context.running)
    if is_needed is False:
        return SkipReason.RESULT, True

    def is_finite(_: jax.Array) -> jax.Array:
        finite = _run(plan, name, step, True, _share(plan, name, old, codec.take), "dropped").finite
        # A GPU's compiler takes a branch of elementwise work and sums for cheap, and would run it on every step.
        return jax.lax.optimization_barrier(jnp.asarray(finite))

    return SkipReason.RESULT, when(is_needed, is_finite, jnp.array(True))


def _optimize(
    plan: Plan, step: Step, trials: dict[str, _Trial], of_loss: Callable[[], Writes], old: Outcome
) -> Outcome:
    """Each learner, and then the loss's state updates."""
    leaves, state, changes = old
    for name, context in step.contexts.items():
        so_far = Outcome(leaves, state, changes)
        if name in trials:
            own = either(trials[name].is_finite, trials[name].result, _share(plan, name, so_far, codec.take))
        else:
            own = _run(plan, name, step, context.running, _share(plan, name, so_far, codec.holding))
        ticked = own.state._replace(clock=increment(own.state.clock))  # it counts the steps outside its phase too
        leaves, changes = codec.put(plan, leaves, own.leaves), changes | own.changes
        state = state._replace(learners=state.learners | {name: ticked})
    return _overwrite(plan, of_loss(), Outcome(leaves, state, changes))


def _share(plan: Plan, name: str, outcome: Outcome, pick: Callable[[Plan, Flat, list[Key]], Flat]) -> Result:
    """A learner's state, its leaves or the variables that hold them, and their changes."""
    own = plan.trained([name])
    changes = {key: outcome.changes[key] for key in own if key in outcome.changes}
    return Result(outcome.state.learners[name], pick(plan, outcome.leaves, own), changes)


def _run(plan: Plan, name: str, step: Step, condition: Condition, unchanged: Result, check: Checking = None) -> Result:
    def run(old: Result) -> Result:
        weights, grads = (codec.take(plan, values, plan.trained([name])) for values in (old.leaves, step.grads))
        new = sublearner.update(plan, name, step.contexts[name], old.state, weights, grads, check)
        changes = {key: new.changes[key].astype(x.dtype) for key, x in old.changes.items()}
        return new._replace(leaves=codec.put(plan, old.leaves, new.leaves), changes=changes)

    return when(condition, run, unchanged)


def _overwrite(plan: Plan, writes: Writes, outcome: Outcome) -> Outcome:
    return Outcome(*overwrites.apply(plan, writes, outcome.leaves, outcome.state), outcome.changes)


def _average(plan: Plan, step: Step, trials: dict[str, _Trial], outcome: Outcome) -> Outcome:
    state, inputs = outcome.state, step.clock.inputs
    if not state.averages:
        return outcome
    ran = {name: all_of(x.running, name not in trials or trials[name].is_finite) for name, x in step.contexts.items()}
    iterates = {key: formula for key, formula in copies.formulas(plan).items() if formula.is_iterate}
    live = outcome.leaves | copies.compute(plan, iterates, outcome.leaves, state)
    masters = {key: x for key, x in master.of(state.learners.values()).items() if key not in iterates}
    moved = {name: averages.update(plan, name, x, live, masters, ran, inputs) for name, x in state.averages.items()}
    return outcome._replace(state=state._replace(averages=moved))
