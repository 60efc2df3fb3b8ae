"""Lookahead (Zhang et al. 2019), with the slow weights in the state instead of in the parameters' type.

With momentum and an axis of workers, it is DiLoCo (Douillard et al. 2023).
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import optax

from learners.config.calls import value_at
from learners.config.schema import Config, Learner
from learners.core.arrays import control, placing
from learners.core.arrays.numerics import counter, increment
from learners.core.parts.base import Context, Formula, Part, Update, by_key, by_path
from learners.core.parts.constraints import Constraints
from learners.core.plan import Flat, LeafKey, Plan
from learners.core.state import Slot

ByPath = dict[str, jax.Array]


class Outer(NamedTuple):
    weights: ByPath
    momentum: ByPath
    """Empty without it."""
    calls: jax.Array | None
    """Since a sync was last due. Workers count these, since skips may leave each with another number of updates."""


State = ByPath | Outer
"""Plain lookahead stores the slow weights alone: plain Orbax restores only into the structure that it stored."""


class Lookahead(Part):
    name = "slow"
    title = "slow weights"
    roles = {"": "weights", "weights": "weights", "momentum": "other", "calls": "counter"}
    leaf_by_leaf = True
    elementwise = True
    stays_finite = True
    fuses_selects = False  # its results come out of a branch
    fetches_own_state = True

    @staticmethod
    def is_enabled(config: Config, options: Learner) -> bool:
        return options.lookahead is not None

    def __init__(self, plan: Plan, learner: str) -> None:
        super().__init__(plan, learner)
        assert self.options.lookahead is not None
        self.settings = self.options.lookahead

    def init(self, weights: Flat) -> State:
        momentum = optax.tree.zeros_like(by_path(weights)) if self.settings.momentum != 0 else {}
        return self._stored(Outer(by_path(weights), momentum, counter() if self.settings.axis_name else None))

    @staticmethod
    def slot_name(fields: tuple[str, ...]) -> str:
        """The slow weights have the same slots in either form of the state, so that a migration keeps them."""
        return "" if fields == ("weights",) else ".".join(fields)

    def after_verdict(self, state: State, context: Context) -> State:
        outer = _as_outer(state)
        return state if outer.calls is None else outer._replace(calls=increment(outer.calls))

    def is_due(self, state: State, context: Context) -> jax.Array:
        """For a state that `after_verdict` has seen."""
        calls, period = _as_outer(state).calls, self.settings.period
        return context.updates % period == period - 1 if calls is None else calls >= period

    def apply(self, state: State, update: Update) -> tuple[State, Update]:
        settings, context, old = self.settings, update.context, _as_outer(state)
        constraints = Constraints(self.plan, self.learner)

        def slow_step(stored: tuple[Flat, Flat, Flat]) -> tuple[Flat, Flat, Flat]:
            clock = context.clock
            fast, slow, momentum = placing.fetch(stored)
            size, decay = value_at(settings.step_size, clock), value_at(settings.momentum, clock)
            goal = fast
            if settings.axis_name:
                # After a skip, a worker's schedules lag. And where a reset has parted the slow weights, the mean of the
                # fast ones draws them together again, which that of the differences would not.
                goal, size, decay = jax.lax.pmean((fast, size, decay), settings.axis_name)
            lag = optax.tree.sub(slow, goal)
            if momentum:
                momentum = optax.tree.add_scale(lag, decay, momentum)
                lag = optax.tree.add_scale(lag, decay, momentum)
            slow = optax.tree.add_scale(slow, -size, lag)
            return placing.store((slow if settings.sync else fast, constraints.project(slow, clock), momentum), stored)

        stored = update.new_weights, by_key(old.weights), by_key(old.momentum)
        is_due = self.is_due(state, context)
        if settings.axis_name:  # a collective that a compiler moved out of a loop would wait for workers that skip
            fast, slow, momentum = control.branch(is_due, slow_step, stored)
        else:
            fast, slow, momentum = control.when(is_due, slow_step, stored, is_costly=control.is_large(stored))
        calls = None if old.calls is None else old.calls % settings.period
        new = Outer(old.weights | by_path(slow), old.momentum | by_path(momentum), calls)
        return self._stored(new), update.to(fast)

    def _stored(self, outer: Outer) -> State:
        return outer if self.settings.momentum != 0 or self.settings.axis_name else outer.weights

    @staticmethod
    def evaluation_weights(slots: Sequence[Slot]) -> dict[LeafKey, Formula]:
        return {slot.leaf: Formula((slot,)) for slot in slots if slot.leaf and not slot.name}


def _as_outer(state: State) -> Outer:
    return state if isinstance(state, Outer) else Outer(state, {}, None)
