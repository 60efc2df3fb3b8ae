"""EMAs, target networks, SWA and power EMAs: named slow copies of some leaves."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from learners.config.calls import at
from learners.core import offload, placement
from learners.core.numerics import Flag, all_of, counter, when, wide, widen
from learners.core.plan import PARAMS, Flat, Plan, by_collection
from learners.core.state import AverageState

T = TypeVar("T")


def init(plan: Plan, name: str, leaves: Flat) -> AverageState:
    average = plan.config.averages[name]
    first = {}
    for leaf in plan.averaged[name]:
        copy = leaves[leaf.key]
        if leaf.floating:
            copy = copy.astype(average.dtype or wide(leaf.dtype))
        if average.init == "zeros" and leaf.floating:
            copy = jnp.zeros_like(copy)
        first[leaf.key] = copy
    return AverageState(counter(), jnp.float32(0 if average.debias else 1), by_collection(first))


def ticks(plan: Plan, name: str, ran: dict[str, Flag]) -> Flag:
    """Whether a call advances an average's clock. `ran` has an entry for each learner that the call included."""
    if (follows := plan.config.averages[name].follows) is not None:
        return ran.get(follows, False)
    owners = {leaf.learner for leaf in plan.averaged[name]} - {None}
    return not owners or not owners.isdisjoint(ran)


def update(plan: Plan, name: str, state: AverageState, live: Flat, tick: Flag) -> AverageState:
    average = plan.config.averages[name]
    t = state.clock + 1
    due = all_of(average.start_step <= 1 or t >= average.start_step, average.period == 1 or t % average.period == 0)
    rate = 1 - at(average.decay, state.clock)
    if average.before_start == "copy":
        due, rate = due | (t < average.start_step), jnp.where(t < average.start_step, 1.0, rate)

    def move(state: AverageState) -> AverageState:
        weight = state.weight + rate * (1 - state.weight)
        share = jnp.where(weight > 0, rate / weight, 0.0) if average.debias else rate
        stored = copies(state)

        def blend(part: tuple[Flat, Flat]) -> Flat:
            old, new = placement.fetch(part)
            averaged = {key for key in old if key[0] == PARAMS or average.collections == "average"}
            return placement.store({k: _blend(old[k], new[k], share if k in averaged else 1) for k in old}, part[0])

        groups = offload.groups(plan.averaged[name]) if average.offload else [list(stored)]
        parts = (({key: stored[key] for key in keys}, {key: live[key] for key in keys}) for keys in groups)
        moved = {key: copy for part in offload.in_turns(blend, parts) for key, copy in part.items()}
        return state._replace(weight=weight, copies=by_collection(moved))

    return when(all_of(tick, due), move, state)._replace(clock=state.clock + tick)


def copies(state: AverageState) -> Flat:
    return {(collection, path): copy for collection, leaves in state.copies.items() for path, copy in leaves.items()}


def _blend(old: Any, new: Any, share: Any) -> Any:
    """`old + share * (new - old)`, which unlike the two-weight form does not drift when 1 - share is rounded."""
    if not jnp.issubdtype(old.dtype, jnp.inexact) or (isinstance(share, int | float) and share == 1):
        return new
    old, new = widen(old), widen(new)
    # Equal infinities, as in an attention mask, have no difference.
    return jnp.where((old == new) | (share == 1), new, old + share * (new - old))


def periodic_incremental_update(new: T, old: T, steps: ArrayLike, update_period: int, step_size: ArrayLike) -> T:
    """Moves `old` by `step_size` towards `new` when `steps` is a multiple of `update_period`.

    Other steps do no work. Integer leaves and keys are copied, and the result keeps `old`'s dtypes.

    >>> float(periodic_incremental_update(1.0, 0.0, steps=4, update_period=2, step_size=0.25))
    0.25
    """
    if isinstance(update_period, int) and update_period < 1:
        raise ValueError(f"update_period must be at least 1, got {update_period}.")
    if isinstance(step_size, int | float) and not 0 <= step_size <= 1:
        raise ValueError(f"step_size must lie in [0, 1], got {step_size}.")
    return _update_when(jnp.asarray(steps) % update_period == 0, new, old, step_size)


def delayed_update(new: T, old: T, steps: ArrayLike, start_step: ArrayLike) -> T:
    """`old` while `steps < start_step`, and `new` from then on, in `old`'s dtypes.

    >>> float(delayed_update(1.0, 0.0, steps=3, start_step=10))
    0.0
    """
    return _update_when(jnp.asarray(steps) >= start_step, new, old, 1)


def _update_when(due: jax.Array, new: T, old: T, share: ArrayLike) -> T:
    new, old = jax.tree.map(jnp.asarray, (new, old))
    return when(due, lambda old: placement.store(jax.tree.map(lambda o, n: _blend(o, n, share), old, new), old), old)
