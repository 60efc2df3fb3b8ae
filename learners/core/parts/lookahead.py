"""Lookahead (Zhang et al. 2019), with the slow weights in the state instead of in the parameters' type.

Every `period` updates, the slow weights take a step towards the live, fast ones, which then start again from them. With
momentum in that step, and with the mean over an axis of workers as its goal, this is DiLoCo (Douillard et al. 2023).
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import optax

from learners.config.calls import Clock, value_at
from learners.config.schema import Config, Learner
from learners.core.arrays import control, placing
from learners.core.arrays.numerics import counter, increment
from learners.core.parts.base import Formula, Part, Update, by_key, by_path
from learners.core.parts.constraints import Constraints
from learners.core.plan import Flat, LeafKey, Plan
from learners.core.state import Slot
from learners.core.step import Step

ByPath = dict[str, jax.Array]
_Weights = tuple[Flat, Flat, Flat]
"""The fast weights, the slow weights and the momentum."""


class Outer(NamedTuple):
    """The state of the outer, slow optimizer."""

    weights: ByPath
    momentum: ByPath
    """Empty if the config has no momentum."""
    calls: jax.Array | None
    """The calls since a sync was last due. Workers count these, since skips make their update counts differ."""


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

    def init(self, params: Flat) -> State:
        slow = by_path(params)
        momentum = optax.tree.zeros_like(slow) if self.settings.momentum != 0 else {}
        calls = counter() if self.settings.axis_name else None
        return self._as_stored(Outer(slow, momentum, calls))

    @staticmethod
    def slot_name(fields: tuple[str, ...]) -> str:
        """Gives the slow weights the same slots in either form of the state, so that a migration keeps them."""
        return "" if fields == ("weights",) else ".".join(fields)

    def on_every_step(self, state: State, step: Step) -> State:
        outer = _as_outer(state)
        if outer.calls is None:
            return state
        return outer._replace(calls=increment(outer.calls))

    def is_due(self, state: State, step: Step) -> jax.Array:
        """Returns whether the slow weights move on this step. `state` is the one that `on_every_step` has returned."""
        calls = _as_outer(state).calls
        period = self.settings.period
        if calls is None:
            return step.update_count(self.learner) % period == period - 1
        return calls >= period

    def apply(self, state: State, update: Update) -> tuple[State, Update]:
        old = _as_outer(state)
        weights = (update.new_params, by_key(old.weights), by_key(old.momentum))
        is_due = self.is_due(state, update.step)
        slow_step = functools.partial(self._slow_step, update.clock)
        if self.settings.axis_name:  # a collective that a compiler moved out of a loop would wait for workers that skip
            fast, slow, momentum = control.branch(is_due, slow_step, weights)
        else:
            fast, slow, momentum = control.when(is_due, slow_step, weights, is_costly=control.is_large(weights))

        calls = None if old.calls is None else old.calls % self.settings.period
        new = Outer(old.weights | by_path(slow), old.momentum | by_path(momentum), calls)
        return self._as_stored(new), update.with_new_params(fast)

    def _slow_step(self, clock: Clock, stored: _Weights) -> _Weights:
        """Moves the slow weights towards the fast ones. It takes and returns the arrays as they are stored."""
        settings = self.settings
        fast, slow, momentum = placing.fetch(stored)
        step_size = value_at(settings.step_size, clock)
        decay = value_at(settings.momentum, clock)
        goal = fast
        if settings.axis_name:
            # After a skip, a worker's schedules lag. And where a reset has parted the slow weights, the mean of the
            # fast ones draws them together again, which that of the differences would not.
            goal, step_size, decay = jax.lax.pmean((fast, step_size, decay), settings.axis_name)

        outer_grads = optax.tree.sub(slow, goal)
        if momentum:  # in Nesterov's form
            momentum = optax.tree.add_scale(outer_grads, decay, momentum)
            outer_grads = optax.tree.add_scale(outer_grads, decay, momentum)
        slow = optax.tree.add_scale(slow, -step_size, outer_grads)

        if settings.sync:
            fast = slow  # the part for constraints comes later, and projects these
        slow = Constraints(self.plan, self.learner).project(slow, clock)
        return placing.store((fast, slow, momentum), stored)

    def _as_stored(self, outer: Outer) -> State:
        is_plain = self.settings.momentum == 0 and not self.settings.axis_name
        return outer.weights if is_plain else outer

    @staticmethod
    def evaluation_weights(slots: Sequence[Slot]) -> dict[LeafKey, Formula]:
        return {slot.leaf: Formula((slot,)) for slot in slots if slot.leaf and not slot.name}


def _as_outer(state: State) -> Outer:
    return state if isinstance(state, Outer) else Outer(state, {}, None)
