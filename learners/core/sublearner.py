"""One learner on its own leaves: clip, K-FAC, optimizer, scales, lookahead."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from learners.config.calls import at
from learners.config.schema import Learner
from learners.core import chain, curvature, guard, lookahead, paths, placement
from learners.core.numerics import Flag, all_of, clip_factor, counter, wide, widen
from learners.core.plan import PARAMS, Flat, Key, Leaf, Plan
from learners.core.state import LearnerState, SubState


def init(plan: Plan, name: str, leaves: Flat) -> SubState:
    learner, owned = plan.config.learners[name], plan.owned[name]
    params = {leaf.key: widen(leaves[leaf.key]) for leaf in owned}
    optimizer = chain.build(plan, name, counter(), {}).init(paths.masked(plan, params))

    def stored(key_path: Any, array: Any) -> Any:
        array = jnp.asarray(array)
        narrow = learner.state_dtype and jnp.issubdtype(array.dtype, jnp.floating) and paths.locate(plan, key_path)[1]
        return array.astype(learner.state_dtype if narrow else array.dtype)  # the cast also drops a weak type

    halves = [leaf for leaf in owned if leaf.dtype != wide(leaf.dtype)]
    return SubState(
        clock=counter(),
        updates=counter(),
        optimizer=jax.tree.map_with_path(stored, optimizer),
        master={leaf.path: params[leaf.key] for leaf in halves if learner.master_weights},
        slow={leaf.path: params[leaf.key] for leaf in owned if learner.lookahead},
        kfac=curvature.init(plan, name),
        spike=guard.init_spike() if plan.config.skip.spike else None,
    )


def runs(learner: Learner, n: jax.Array) -> Flag:
    """Whether step `n` of its clock lies in the learner's phase."""
    return all_of(
        learner.start_step == 0 or n >= learner.start_step,
        learner.stop_step is None or n < learner.stop_step,
        learner.period == 1 or (n - learner.start_step) % learner.period == 0,
    )


def update(
    plan: Plan,
    name: str,
    state: SubState,
    leaves: Flat,
    grads: Flat,
    *,
    norm: jax.Array,
    clip: jax.Array | None,
    moments: Flat,
    extra: Mapping[str, Any],
) -> tuple[SubState, Flat, Flat]:
    """Returns the new state, the new leaves, and the change in each before it is rounded into the leaf.

    `norm` is that of `grads`, and `clip` the global clip's factor, which they have not been given yet.
    """
    learner, owned, n = plan.config.learners[name], [plan.by_key[key] for key in leaves], state.clock
    params = placement.as_state(plan, precise(state, leaves))

    if learner.clip_global_norm is not None:
        before = jnp.float32(1) if clip is None else clip
        clip = before * clip_factor(before * norm, at(learner.clip_global_norm, n))
    grads = {key: widen(grads[key]) if clip is None else widen(grads[key]) * clip for key in params}

    grads, kfac = curvature.precondition(plan, name, state, grads, moments)

    optimizer = placement.fetch(state.optimizer)
    if learner.state_dtype:
        optimizer = jax.tree.map(lambda x: widen(x) if x.dtype == learner.state_dtype else x, optimizer)
    tx = chain.build(plan, name, n, extra)
    tree, optimizer = tx.update(paths.masked(plan, grads), optimizer, paths.masked(plan, params))

    deltas = paths.unmasked(tree, owned)
    scales = [(at(s.scale or 0.0, n), at(s.layer_decay or 1.0, n)) for s in plan.config.lr_scales]
    deltas |= {leaf.key: deltas[leaf.key] * _scale(plan, leaf, scales) for leaf in owned if leaf.scales}
    fast, slow = {key: value + deltas[key] for key, value in params.items()}, state.slow
    if learner.lookahead:
        fast, slow = lookahead.update(learner.lookahead, state, fast)
        deltas = {key: fast[key] - value for key, value in params.items()}

    spike = state.spike
    if plan.config.skip.spike and spike:
        spike = guard.observe(plan.config.skip.spike, spike, norm, n)
    master = {path: fast[PARAMS, path] for path in state.master}
    new = SubState(n, state.updates + 1, optimizer, master, slow, kfac, spike)
    rounded = placement.store(fast, leaves)
    return placement.store(new, state), placement.as_variables(plan, rounded), deltas


def _scale(plan: Plan, leaf: Leaf, values: list[tuple[Any, Any]]) -> Any:
    factor: Any = 1.0
    for index, depth in leaf.scales:
        entry, (scale, decay) = plan.config.lr_scales[index], values[index]
        if entry.scale is not None:
            factor *= scale
        if entry.stack_axis is not None:
            last = leaf.shape[entry.stack_axis] - 1
            shape = [size if axis == entry.stack_axis % len(leaf.shape) else 1 for axis, size in enumerate(leaf.shape)]
            factor *= decay ** jnp.arange(last, -1, -1, dtype=jnp.float32).reshape(shape)
        elif entry.layer_decay is not None:
            factor *= decay**depth
    return factor


def precise(state: SubState, leaves: Flat) -> Flat:
    """The leaves in float32, taken from their master copies where there are any."""
    master = placement.fetch(state.master)
    return {key: master[key[1]] if key[1] in master else widen(value) for key, value in leaves.items()}


def overwrite(plan: Plan, state: SubState, write: Callable[[Key, jax.Array], jax.Array]) -> SubState:
    """Carries state updates into every copy of the weights that would otherwise undo them."""
    master, slow = ({path: write((PARAMS, path), x) for path, x in c.items()} for c in (state.master, state.slow))
    optimizer = chain.overwrite_iterates(plan, state.optimizer, write)
    return placement.store(state._replace(master=master, slow=slow, optimizer=optimizer), state)


def evaluation_weights(plan: Plan, state: SubState, leaves: Flat) -> Flat:
    """Lookahead's slow weights and schedule-free's averages, for the leaves that have them."""
    parts = placement.fetch(chain.schedule_free_parts(plan, state.optimizer))
    live = precise(state, {key: leaves[key] for key in parts})
    weights = {key: chain.schedule_free_weights(live[key], widen(z), b1) for key, (z, b1) in parts.items()}
    return weights | {(PARAMS, path): value for path, value in placement.fetch(state.slow).items()}


def slow_keys(plan: Plan, state: LearnerState) -> list[Key]:
    """The leaves that have evaluation weights of their own."""
    subs = state.learners.values()
    return [
        key for s in subs for key in (*chain.schedule_free_parts(plan, s.optimizer), *((PARAMS, p) for p in s.slow))
    ]
