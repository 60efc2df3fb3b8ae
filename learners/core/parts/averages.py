"""EMAs, target networks, SWA and power EMAs: named slow copies of some leaves.

An average may span several learners, so it is no part of one. But it declares its state in the same way.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from learners.config.calls import Clock, by_snapshot, counts_snapshots, value_at
from learners.config.schema import Average
from learners.core.arrays import codec, control, placing
from learners.core.arrays.codec import Codec
from learners.core.arrays.numerics import Condition, all_of, counter, increment, is_inexact, upcast, upcast_dtype
from learners.core.parts import master
from learners.core.plan import PARAMS, Flat, LeafKey, Plan, by_collection
from learners.core.state import AVERAGE, AverageState, Slot
from learners.optimizers.traits import Role

T = TypeVar("T")


def init(plan: Plan, name: str, leaves: Flat) -> AverageState:
    average = plan.config.averages[name]
    first = {}
    for leaf in plan.averaged[name]:
        copy = leaves[leaf.key]
        if leaf.floating:
            copy = copy.astype(leaf.dtype if leaf.is_complex else average.dtype or upcast_dtype(leaf.dtype))
        if average.init == "zeros" and leaf.floating:
            copy = jnp.zeros_like(copy)
        first[leaf.key] = copy
    return AverageState(counter(), jnp.asarray(not _discounts_first_value(average), plan.real), by_collection(first))


def origin(plan: Plan, slot: Slot) -> float | LeafKey:
    """What `init` makes of one array: a number, or a copy of a leaf."""
    average = plan.config.averages[slot.owner]
    if slot.leaf:
        return 0 if average.init == "zeros" and plan.by_key[slot.leaf].floating else slot.leaf
    return 1 if slot.name == "weight" and not _discounts_first_value(average) else 0


def _discounts_first_value(average: Average) -> bool:
    return average.debias or counts_snapshots(average.decay)


def can_hold(plan: Plan, values: Flat) -> Condition:
    """Whether new values of leaves fit into the float16 averages of them."""
    narrow = (leaves for name, leaves in plan.averaged.items() if plan.config.averages[name].dtype == "float16")
    keys = sorted(
        {leaf.key for leaves in narrow for leaf in leaves if leaf.floating and not leaf.is_complex} & values.keys()
    )
    return all_of(*(jnp.all(jnp.isinf(values[key].astype(jnp.float16)) == jnp.isinf(values[key])) for key in keys))


def describe(name: str, state: AverageState) -> Iterator[tuple[Slot, Role]]:
    yield Slot(AVERAGE, name, "clock"), "counter"
    yield Slot(AVERAGE, name, "weight"), "other"
    yield from ((Slot(AVERAGE, name, "copy", key), "weights") for key in sorted(copies(state)))


def ticks(plan: Plan, name: str, ran: dict[str, Condition]) -> Condition:
    """Whether a call advances an average's clock. `ran` says that of each learner that the call includes."""
    follows = plan.config.averages[name].follows
    if follows is not None:
        return ran.get(follows, False)
    owners = {leaf.learner for leaf in plan.averaged[name]} - {None}
    return not owners or not owners.isdisjoint(ran)


def update(
    plan: Plan,
    name: str,
    state: AverageState,
    live: Flat,
    masters: Flat,
    tick: Condition,
    inputs: Mapping[str, jax.Array],
) -> AverageState:
    """If `tick` holds, advances its clock, and moves it where that is due."""
    average = plan.config.averages[name]
    t = increment(state.clock)
    is_copying = average.tracks_until_start and t < average.start_step
    due = _is_due(average, t) | is_copying

    def move(state: AverageState) -> AverageState:
        weigh = _by_count if counts_snapshots(average.decay) else _by_clock
        share, weight = weigh(average, state, is_copying, Clock(state.clock, inputs, plan.real))
        stored = copies(state)

        def operands(keys: list[LeafKey]) -> tuple[Flat, Flat, Flat]:
            precise = {key: masters[key] for key in keys if key in masters}
            return {key: stored[key] for key in keys}, codec.take(plan, live, keys), precise

        def blend(group: tuple[Flat, Flat, Flat]) -> Flat:
            new, blended = master.merge_master(*group[1:]), {}
            for key, old in group[0].items():
                is_averaged = key[0] == PARAMS or average.collections == "average"
                value = _blend(placing.fetch(old), new[key], share if is_averaged else 1)
                blended[key] = Codec(plan.by_key[key], AVERAGE, average.rounding).encode(value, old, t)
            return blended

        groups = placing.neighbours(plan.averaged[name]) if average.offload else [list(stored)]
        moved = {
            key: copy for group in placing.sequential_map(blend, map(operands, groups)) for key, copy in group.items()
        }
        return state._replace(weight=weight.astype(state.weight.dtype), copies=by_collection(moved))

    is_rare = due is not True or average.follows is not None or plan.config.accumulate != 1
    moved = control.when(all_of(tick, due), move, state, is_costly=is_rare and control.is_large(state))
    return moved._replace(clock=increment(state.clock, tick))


def _is_due(average: Average, tick: jax.Array) -> Condition:
    """Whether it takes a snapshot on this tick of its clock, counted from 1."""
    has_started = average.start_step <= 1 or tick >= average.start_step
    return all_of(has_started, average.period == 1 or tick % average.period == 0)


def before_last_tick(average: Average, state: AverageState) -> AverageState:
    """The counters from which the last tick has read its decay."""
    weight = state.weight
    if counts_snapshots(average.decay):
        taken = snapshots(state, average.period, average.start_step)
        earlier = jnp.maximum(taken - _is_due(average, state.clock), 0)
        weight = jnp.where(earlier > 0, earlier + 1, 0)
    return state._replace(clock=jnp.maximum(state.clock - 1, 0), weight=weight)


def decay(average: Average, state: AverageState, clock: Clock) -> jax.Array | float:
    """That of its next move."""
    if not counts_snapshots(average.decay):
        return value_at(average.decay, clock._replace(step=state.clock))
    taken = snapshots(state, average.period, average.start_step)
    return value_at(by_snapshot(average.decay), clock._replace(step=taken.astype(jnp.int32)))


def _by_clock(
    average: Average, state: AverageState, is_copying: Condition, clock: Clock
) -> tuple[jax.Array | float, jax.Array]:
    """The share of the live weights in the next copy, and the `weight` after that."""
    rate = 1 - decay(average, state, clock)
    before = jnp.minimum(state.weight, 1)
    weight = before + rate * (1 - before)
    share = rate / jnp.where(weight > 0, weight, 1) if average.debias else rate
    if is_copying is False:
        return share, weight
    return jnp.where(is_copying, 1.0, share), jnp.where(is_copying, not average.debias, weight)


def _by_count(
    average: Average, state: AverageState, is_copying: Condition, clock: Clock
) -> tuple[jax.Array, jax.Array]:
    """The same for a decay that counts snapshots. The clock cannot tell their number, since `period` may change."""
    taken = snapshots(state, average.period, average.start_step)
    rate = 1 - decay(average, state, clock)
    return jnp.where(is_copying, 1.0, rate), jnp.where(is_copying, 0.0, taken + 2)


def snapshots(state: AverageState, period: int, start_step: int) -> jax.Array:
    """How many it has taken. Where it has not counted them, the clock tells."""
    due = jnp.maximum(state.clock // period - max(start_step - 1, 0) // period, 0)
    return jnp.where(state.weight > 1, state.weight - 1, jnp.round(state.weight * due))


def copies(state: AverageState) -> Flat:
    return {(collection, path): copy for collection, leaves in state.copies.items() for path, copy in leaves.items()}


def _blend(old: jax.Array, new: jax.Array, share: ArrayLike) -> jax.Array:
    """`old + share * (new - old)`, which unlike the two-weight form does not drift when 1 - share is rounded."""
    if not is_inexact(old) or (isinstance(share, int | float) and share == 1):
        return new
    old, new = upcast(old), upcast(new)
    # An infinity, as in an attention mask, has no difference from anything.
    return jnp.where(jnp.isinf(old) | (share == 1), new, old + share * (new - old))


def periodic_incremental_update(new: T, old: T, steps: ArrayLike, update_period: int, step_size: ArrayLike) -> T:
    """Moves `old` by `step_size` towards `new` when `steps` is a multiple of `update_period`.

    On large trees, other steps do no work. Integer leaves and keys are copied, and the result keeps `old`'s dtypes.

    Example:
        >>> import learners
        >>> float(learners.periodic_incremental_update(1.0, 0.0, steps=4, update_period=2, step_size=0.25))
        0.25
    """
    if isinstance(update_period, int) and update_period < 1:
        raise ValueError(f"update_period must be at least 1, got {update_period}.")
    if isinstance(step_size, int | float) and not 0 <= step_size <= 1:
        raise ValueError(f"step_size must lie in [0, 1], got {step_size}.")
    return _update_when(jnp.asarray(steps) % update_period == 0, new, old, step_size)


def delayed_update(new: T, old: T, steps: ArrayLike, start_step: ArrayLike) -> T:
    """`old` while `steps < start_step`, and `new` from then on, in `old`'s dtypes.

    Example:
        >>> import learners
        >>> float(learners.delayed_update(1.0, 0.0, steps=3, start_step=10))
        0.0
    """
    return _update_when(jnp.asarray(steps) >= start_step, new, old, 1)


def _update_when(due: jax.Array, new: T, old: T, share: ArrayLike) -> T:
    new, old = jax.tree.map(jnp.asarray, (new, old))

    def move(old: T) -> T:
        return placing.store(jax.tree.map(functools.partial(_blend, share=share), old, new), old)

    return control.when(due, move, old, is_costly=control.is_large(old))
