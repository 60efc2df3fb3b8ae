"""One update of all learners and averages."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from learners.config.calls import at
from learners.core import averages, blueprint, guard, metrics, offload, placement, sublearner
from learners.core.gradients import Evidence
from learners.core.numerics import Flag, all_of, clip_factor, finite, finite_where_changed, norm, when, widen
from learners.core.plan import PARAMS, Flat, Key, Plan
from learners.core.state import LearnerState


class Call(NamedTuple):
    """The static side of a call."""

    only: tuple[str, ...]
    """The learners that it includes."""
    extra: tuple[tuple[str, Any], ...] = ()
    """Keywords for optax that are no arrays."""
    deltas: bool = False
    """Whether to return each leaf's change."""


class Outcome(NamedTuple):
    leaves: Flat
    state: LearnerState
    deltas: Flat


def _update(
    plan: Plan, call: Call, leaves: Flat, state: LearnerState, evidence: Evidence, extra: Mapping[str, Any]
) -> tuple[Outcome, dict[str, jax.Array]]:
    config, extra = plan.config, {**extra, **dict(call.extra)}

    # 1. Gradients, and the one pass that measures them.
    grads = placement.as_state(plan, evidence.grads)
    running = {name: sublearner.runs(config.learners[name], state.learners[name].clock) for name in call.only}
    norms = _norms(plan, grads, running)
    total = norm(norms.values())

    # 2. One verdict, and one branch on it around everything that follows.
    sound = _sound(plan, call, leaves, evidence, extra)
    accepted = all_of(guard.verdict(config.skip, state, total, norms, sound), _known(evidence.weighty))

    def accept(outcome: Outcome) -> Outcome:
        # 3. The global clip, as one factor. Then each learner.
        limit = config.clip_global_norm
        clip = None if limit is None else clip_factor(total, at(limit, state.applied))
        step = functools.partial(sublearner.update, plan, grads=grads, clip=clip, moments=evidence.moments, extra=extra)
        for name in call.only:
            outcome = _run(plan, name, functools.partial(step, name, norm=norms[name]), running[name], outcome)
        # 4. State updates overwrite.
        outcome = _overwrite(plan, evidence.writes, leaves, outcome)
        # 5. Averages.
        return _average(plan, running, outcome)

    # Adding -0.0 changes no bit of any number, which is not true of 0.0.
    tracked = grads if call.deltas or config.metrics.update_norm else {}
    no_change = {key: jnp.full_like(widen(leaves[key]), -0.0) for key in tracked}
    new = when(accepted, accept, Outcome(leaves, blueprint.in_memory(plan, state), no_change))

    skips = jnp.where(accepted, 0, state.consecutive_skips + 1)
    counted = new.state.replace(step=state.step + 1, applied=state.applied + accepted, consecutive_skips=skips)
    report = {"grad_norm": total, "skipped": jnp.int32(1 - accepted), "consecutive_skips": skips}
    report |= {f"{name}/grad_norm": norms.get(name, jnp.float32(0)) for name in plan.owned}
    report |= metrics.schedules(plan, state) | metrics.requested(plan, new.leaves, grads, new.deltas)
    deltas = placement.as_variables(plan, new.deltas) if call.deltas else {}
    return Outcome(placement.as_variables(plan, new.leaves), blueprint.in_place(plan, counted), deltas), report


def _norms(plan: Plan, grads: Flat, running: dict[str, Flag]) -> dict[str, jax.Array]:
    """Each learner's gradient norm. That of a learner outside its phase is 0, so that it counts nowhere."""
    # Without the barrier, a CPU would store every squared gradient for the norm and Adam to share.
    grads = jax.lax.platform_dependent(grads, cpu=jax.lax.optimization_barrier, default=lambda same: same)
    return {name: jnp.where(runs, norm(_own(plan, name, grads).values()), 0) for name, runs in running.items()}


def _own(plan: Plan, name: str, values: Flat) -> Flat:
    return {leaf.key: values[leaf.key] for leaf in plan.owned[name] if leaf.key in values}


def _known(flag: Flag | None) -> Flag:
    return True if flag is None else flag


def _sound(plan: Plan, call: Call, leaves: Flat, evidence: Evidence, extra: Mapping[str, Any]) -> Flag:
    """Whether all that the step would write, besides the gradients, is finite in the type it would be stored in."""
    stages = [stage for name in call.only for stage in plan.config.learners[name].optimizer.stages]
    value = extra.get("value") if any(stage.needs_value or not stage.built_in for stage in stages) else None
    return all_of(
        _known(evidence.finite), finite_where_changed(evidence.writes, leaves), finite((evidence.moments, value))
    )


def _run(plan: Plan, name: str, step: Any, running: Flag, outcome: Outcome) -> Outcome:
    if (learner := plan.config.learners[name]).offload and offload.divisible(learner):
        step = functools.partial(offload.by_parts, plan, name, step)

    def run(mine: tuple[Any, Flat, Flat]) -> tuple[Any, Flat, Flat]:
        state, leaves, deltas = step(mine[0], mine[1])
        return state, leaves, {key: deltas[key].astype(old.dtype) for key, old in mine[2].items()}

    before = outcome.state.learners[name], _own(plan, name, outcome.leaves), _own(plan, name, outcome.deltas)
    state, leaves, deltas = when(running, run, before)
    learners = outcome.state.learners | {name: state._replace(clock=state.clock + 1)}
    return Outcome(outcome.leaves | leaves, outcome.state.replace(learners=learners), outcome.deltas | deltas)


def _overwrite(plan: Plan, writes: Flat, before: Flat, outcome: Outcome) -> Outcome:
    # Linen's `mutable=True` hands every parameter back. Taken as state updates, they would undo all training.
    trained = [leaf.key for leaf in plan.leaves if leaf.learner and leaf.takes_state_updates]
    echoed = {key: jnp.all(writes[key] == before[key]) for key in trained} if writes.keys() >= {*trained} else {}

    def write(key: Key, current: jax.Array) -> jax.Array:
        if key in echoed:
            return jnp.where(echoed[key], placement.fetch(current), writes[key])
        value: jax.Array = writes.get(key, current)
        return value

    leaves, state, deltas = outcome
    owners = {name for key in writes if (name := plan.by_key[key].learner)}
    learners = state.learners | {name: sublearner.overwrite(plan, state.learners[name], write) for name in owners}
    leaves = placement.store({key: write(key, value) for key, value in leaves.items()}, leaves)
    return Outcome(leaves, state.replace(learners=learners), deltas)


def _average(plan: Plan, ran: dict[str, Flag], outcome: Outcome) -> Outcome:
    state = outcome.state
    masters = {(PARAMS, path): copy for sub in state.learners.values() for path, copy in sub.master.items()}
    live = outcome.leaves | masters
    moved = {
        name: averages.update(plan, name, average, live, averages.ticks(plan, name, ran))
        for name, average in state.averages.items()
    }
    return outcome._replace(state=state.replace(averages=moved))


@functools.partial(jax.jit, static_argnums=(0, 1))
def update(
    plan: Plan, call: Call, leaves: Flat, state: LearnerState, evidence: Evidence, extra: Mapping[str, Any]
) -> tuple[Outcome, dict[str, jax.Array]]:
    """`leaves` are `plan.moving` ones. Jitted, so that an eager caller too compiles the branches only once."""

    def out_specs() -> Any:
        deltas = {key: leaves[key] for key in evidence.grads if call.deltas}
        return placement.type_specs(Outcome(leaves, state, deltas)), PartitionSpec()

    mesh = placement.mesh_of((leaves, state, evidence))
    function = functools.partial(_update, placement.seen_from(plan, mesh), call)
    return placement.on_mesh(mesh, function, leaves, state, evidence, extra, out_specs=out_specs)


@functools.partial(jax.jit, static_argnums=(0, 1))
def evaluation_weights(plan: Plan, average: str | None, leaves: Flat, state: LearnerState) -> Flat:
    """Only the leaves that differ from the live ones, in the live ones' dtypes and shardings."""

    def gather(leaves: Flat, state: LearnerState) -> Flat:
        if average is not None:
            weights = placement.fetch(averages.copies(state.averages[average]))
        else:
            each = (sublearner.evaluation_weights(plan, sub, leaves) for sub in state.learners.values())
            weights = {key: value for weights in each for key, value in weights.items()}
        # Copies, so that they outlive a state that is donated to the next step.
        weights = placement.store(jax.tree.map(jnp.copy, weights), {key: leaves[key] for key in weights})
        return placement.as_variables(placement.seen_from(plan, mesh), weights)

    def out_specs() -> Any:
        slow = (leaf.key for leaf in plan.averaged[average]) if average else sublearner.slow_keys(plan, state)
        return placement.type_specs({key: leaves[key] for key in slow})

    mesh = placement.mesh_of((leaves, state))
    return placement.on_mesh(mesh, gather, leaves, state, out_specs=out_specs)
