"""EMAs, target networks, SWA and power EMAs: named slow copies of some leaves.

An average has a clock of its own, which a call may advance by one *tick*. On the ticks that its `period` and
`start_step` make due, it takes a *snapshot*: its copy moves by some *share* of the way towards the live weights. For a
plain EMA, that share is `1 - decay`.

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
from learners.core.plan import PARAMS, Flat, LeafKey, LeafSpec, Plan, by_collection
from learners.core.state import AVERAGE, AverageState, Slot
from learners.optimizers.traits import Role

T = TypeVar("T")


def init(plan: Plan, name: str, leaves: Flat) -> AverageState:
    average = plan.config.averages[name]
    first_copies = {leaf.key: _first_copy(average, leaf, leaves[leaf.key]) for leaf in plan.averaged[name]}
    weight = jnp.asarray(_first_weight(average), plan.real)
    return AverageState(clock=counter(), weight=weight, copies=by_collection(first_copies))


def _first_copy(average: Average, leaf: LeafSpec, value: jax.Array) -> jax.Array:
    if not leaf.floating:
        return value
    dtype = leaf.dtype if leaf.is_complex else average.dtype or upcast_dtype(leaf.dtype)
    copy = value.astype(dtype)
    return jnp.zeros_like(copy) if average.init == "zeros" else copy


def _first_weight(average: Average) -> int:
    """Returns 1 if the first copy counts as data, and 0 if the first snapshot is to replace it."""
    return 0 if average.debias or counts_snapshots(average.decay) else 1


def origin(plan: Plan, slot: Slot) -> float | LeafKey:
    """Returns the number that `init` fills the slot's array with, or the key of the leaf that it copies."""
    average = plan.config.averages[slot.owner]
    if slot.leaf:
        starts_at_zero = average.init == "zeros" and plan.by_key[slot.leaf].floating
        return 0 if starts_at_zero else slot.leaf
    return _first_weight(average) if slot.name == "weight" else 0


def describe(name: str, state: AverageState) -> Iterator[tuple[Slot, Role]]:
    """Yields the slot and the role of each array of an average's state, in pytree order."""
    yield Slot(AVERAGE, name, "clock"), "counter"
    yield Slot(AVERAGE, name, "weight"), "other"
    for key in sorted(copies(state)):
        yield Slot(AVERAGE, name, "copy", key), "weights"


def copies(state: AverageState) -> Flat:
    return {(collection, path): copy for collection, leaves in state.copies.items() for path, copy in leaves.items()}


def can_store(plan: Plan, values: Flat) -> Condition:
    """Returns whether new values of leaves can go into the float16 averages of those leaves without an overflow."""
    float16_keys: set[LeafKey] = set()
    for name, leaves in plan.averaged.items():
        if plan.config.averages[name].dtype == "float16":
            float16_keys.update(leaf.key for leaf in leaves if leaf.floating and not leaf.is_complex)
    return all_of(*(_fits_float16(values[key]) for key in sorted(float16_keys & values.keys())))


def _fits_float16(array: jax.Array) -> jax.Array:
    return jnp.all(jnp.isinf(array.astype(jnp.float16)) == jnp.isinf(array))


def ticks(plan: Plan, name: str, ran: dict[str, Condition]) -> Condition:
    """Returns whether a call advances an average's clock.

    `ran` holds each learner that the call includes, with whether that learner has run.
    """
    follows = plan.config.averages[name].follows
    if follows is not None:
        return ran.get(follows, False)
    owners = {leaf.learner for leaf in plan.averaged[name] if leaf.learner is not None}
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
    """Returns an average's state after one call.

    Args:
        plan: The plan.
        name: The name of the average.
        state: Its state before the call.
        live: The variables to move towards.
        masters: The master weights of the leaves that have any.
        tick: Whether the call advances the average's clock. If not, nothing changes.
        inputs: The values of the config's `inputs`, which the decay may read.
    """
    average = plan.config.averages[name]
    tick_number = increment(state.clock)
    is_copying = average.tracks_until_start and tick_number < average.start_step
    is_due = _is_due(average, tick_number) | is_copying

    def move(state: AverageState) -> AverageState:
        clock = Clock(state.clock, inputs, plan.real)
        share_fn = _share_by_count if counts_snapshots(average.decay) else _share_by_clock
        share, weight = share_fn(average, state, is_copying, clock)
        new_copies = _move_copies(plan, name, copies(state), live, masters, share, tick_number)
        return state._replace(weight=weight.astype(state.weight.dtype), copies=by_collection(new_copies))

    moves_on_every_call = is_due is True and average.follows is None and plan.config.accumulate == 1
    is_costly = not moves_on_every_call and control.is_large(state)
    moved = control.when(all_of(tick, is_due), move, state, is_costly=is_costly)
    return moved._replace(clock=increment(state.clock, tick))


def _move_copies(
    plan: Plan, name: str, old_copies: Flat, live: Flat, masters: Flat, share: ArrayLike, tick_number: jax.Array
) -> Flat:
    """Returns an average's copies, moved by `share` towards the live weights, in the form in which they are stored."""
    average = plan.config.averages[name]

    def operands_of(keys: list[LeafKey]) -> tuple[Flat, Flat, Flat]:
        group_copies = {key: old_copies[key] for key in keys}
        group_masters = {key: masters[key] for key in keys if key in masters}
        return group_copies, codec.take(plan, live, keys), group_masters

    def move_group(operands: tuple[Flat, Flat, Flat]) -> Flat:
        group_copies, group_live, group_masters = operands
        targets = master.merge_master(group_live, group_masters)
        moved = {}
        for key, old in group_copies.items():
            collection, _ = key
            is_averaged = collection == PARAMS or average.collections == "average"
            blended = _blend(placing.fetch(old), targets[key], share if is_averaged else 1)
            moved[key] = Codec(plan.by_key[key], AVERAGE, average.rounding).encode(blended, old, tick_number)
        return moved

    # Offloaded copies come onto the device a few at a time.
    groups = placing.group_neighbours(plan.averaged[name]) if average.offload else [list(old_copies)]
    new_copies: Flat = {}
    for moved in placing.sequential_map(move_group, map(operands_of, groups)):
        new_copies |= moved
    return new_copies


def _blend(old: jax.Array, new: jax.Array, share: ArrayLike) -> jax.Array:
    """Returns `old + share * (new - old)`, which unlike the two-weight form does not drift if 1 - share is rounded."""
    is_hard_copy = isinstance(share, int | float) and share == 1
    if is_hard_copy or not is_inexact(old):
        return new
    old = upcast(old)
    new = upcast(new)
    # An infinity, as in an attention mask, has no difference from anything.
    return jnp.where(jnp.isinf(old) | (share == 1), new, old + share * (new - old))


def _is_due(average: Average, tick_number: jax.Array) -> Condition:
    """Returns whether the average takes a snapshot on this tick of its clock, counted from 1."""
    has_started = average.start_step <= 1 or tick_number >= average.start_step
    is_on_period = average.period == 1 or tick_number % average.period == 0
    return all_of(has_started, is_on_period)


def _share_by_clock(
    average: Average, state: AverageState, is_copying: Condition, clock: Clock
) -> tuple[jax.Array | float, jax.Array]:
    """Returns the share of the live weights in the next copy, and the state's next `weight`, for an ordinary decay."""
    rate = 1 - decay(average, state, clock)
    old_weight = jnp.minimum(state.weight, 1)
    new_weight = old_weight + rate * (1 - old_weight)
    share = rate / jnp.where(new_weight > 0, new_weight, 1) if average.debias else rate
    if is_copying is False:
        return share, new_weight
    return jnp.where(is_copying, 1.0, share), jnp.where(is_copying, not average.debias, new_weight)


def _share_by_count(
    average: Average, state: AverageState, is_copying: Condition, clock: Clock
) -> tuple[jax.Array, jax.Array]:
    """Returns the share of the live weights, and the state's next `weight`, for a decay that counts snapshots.

    The `weight` keeps their number, plus 1. The clock cannot tell it, since `period` may change.
    """
    count = snapshots(state, average.period, average.start_step)
    rate = 1 - decay(average, state, clock)
    share = jnp.where(is_copying, 1.0, rate)
    new_weight = jnp.where(is_copying, 0.0, count + 2)
    return share, new_weight


def decay(average: Average, state: AverageState, clock: Clock) -> jax.Array | float:
    """Returns the decay of the average's next snapshot. The step in `clock` is ignored, as the state has its own."""
    if not counts_snapshots(average.decay):
        return value_at(average.decay, clock._replace(step=state.clock))
    count = snapshots(state, average.period, average.start_step)
    return value_at(by_snapshot(average.decay), clock._replace(step=count.astype(jnp.int32)))


def snapshots(state: AverageState, period: int, start_step: int) -> jax.Array:
    """Returns how many snapshots an average has taken. If its `weight` has not counted them, its clock tells."""
    due_so_far = jnp.maximum(state.clock // period - max(start_step - 1, 0) // period, 0)
    has_counted = state.weight > 1
    return jnp.where(has_counted, state.weight - 1, jnp.round(state.weight * due_so_far))


def before_last_tick(average: Average, state: AverageState) -> AverageState:
    """Returns the state with its counters set back by one tick, so that `decay` gives the value that was last used."""
    weight = state.weight
    if counts_snapshots(average.decay):
        count = snapshots(state, average.period, average.start_step)
        took_snapshot = _is_due(average, state.clock)
        earlier_count = jnp.maximum(count - took_snapshot, 0)
        weight = jnp.where(earlier_count > 0, earlier_count + 1, 0)
    return state._replace(clock=jnp.maximum(state.clock - 1, 0), weight=weight)


def periodic_incremental_update(new: T, old: T, steps: ArrayLike, update_period: int, step_size: ArrayLike) -> T:
    """Moves `old` by `step_size` towards `new` when `steps` is a multiple of `update_period`.

    It updates a target network that you keep yourself. On large trees, the other steps do no work.

    Args:
        new: A pytree of arrays to move towards, such as the online network's parameters.
        old: A pytree of the same structure to move from, such as the target network's parameters.
        steps: The current step. It may be traced.
        update_period: The number of steps from one move to the next, at least 1.
        step_size: The share of the way to move, from 0 to 1. Integer leaves and PRNG keys are copied instead.

    Returns:
        The moved tree in `old`'s dtypes, or `old`'s values on the other steps.

    Example:
        >>> import learners
        >>> float(learners.periodic_incremental_update(1.0, 0.0, steps=4, update_period=2, step_size=0.25))
        0.25
        >>> float(learners.periodic_incremental_update(1.0, 0.0, steps=5, update_period=2, step_size=0.25))
        0.0
    """
    if isinstance(update_period, int) and update_period < 1:
        raise ValueError(f"update_period must be at least 1, got {update_period}.")
    if isinstance(step_size, int | float) and not 0 <= step_size <= 1:
        raise ValueError(f"step_size must lie in [0, 1], got {step_size}.")
    is_due = jnp.asarray(steps) % update_period == 0
    return _move_when(is_due, new, old, share=step_size)


def delayed_update(new: T, old: T, steps: ArrayLike, start_step: ArrayLike) -> T:
    """Returns `old` while `steps < start_step`, and `new` from then on, in `old`'s dtypes.

    Args:
        new: A pytree of arrays to return from `start_step` on.
        old: A pytree of the same structure to return until then.
        steps: The current step. It may be traced.
        start_step: The first step on which `new` is returned.

    Example:
        >>> import learners
        >>> float(learners.delayed_update(1.0, 0.0, steps=3, start_step=10))
        0.0
        >>> float(learners.delayed_update(1.0, 0.0, steps=10, start_step=10))
        1.0
    """
    has_started = jnp.asarray(steps) >= start_step
    return _move_when(has_started, new, old, share=1)


def _move_when(is_due: jax.Array, new: T, old: T, share: ArrayLike) -> T:
    new = jax.tree.map(jnp.asarray, new)
    old = jax.tree.map(jnp.asarray, old)

    def move(old: T) -> T:
        blended = jax.tree.map(functools.partial(_blend, share=share), old, new)
        return placing.store(blended, old)

    return control.when(is_due, move, old, is_costly=control.is_large(old))
