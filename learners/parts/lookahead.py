"""Lookahead (Zhang et al. 2019), with the slow weights in the state instead of in the parameters' type."""

from collections.abc import Sequence

import jax

from learners.arrays import placing
from learners.arrays.numerics import when
from learners.config.calls import value_at
from learners.config.schema import Config, Learner
from learners.parts.base import Formula, Part, Update, by_key, by_path
from learners.parts.constraints import Constraints
from learners.plan import Flat, Key
from learners.state import Slot

SlowWeights = dict[str, jax.Array]


class Lookahead(Part):
    name = "slow"
    title = "slow weights"
    roles = {"": "weights"}
    leaf_by_leaf = True
    elementwise = True
    stays_finite = True
    fetches_own_state = True

    @staticmethod
    def wanted(config: Config, options: Learner) -> bool:
        return options.lookahead is not None

    def init(self, weights: Flat) -> SlowWeights:
        return by_path(weights)

    def apply(self, state: SlowWeights, update: Update) -> tuple[SlowWeights, Update]:
        options, context = self.options.lookahead, update.context
        assert options is not None
        constraints = Constraints(self.plan, self.learner)

        def slow_step(weights: tuple[Flat, Flat]) -> tuple[Flat, Flat]:
            fast, stored = weights
            size = value_at(options.step_size, context.clock)
            slow = {key: old + size * (fast[key] - old) for key, old in placing.fetch(stored).items()}
            return placing.store((slow if options.sync else fast, constraints.project(slow, context.clock)), weights)

        due = context.updates % options.period == options.period - 1
        fast, slow = when(due, slow_step, (update.new_weights, by_key(state)))
        return state | by_path(slow), update.to(fast)

    @staticmethod
    def evaluation_weights(slots: Sequence[Slot]) -> dict[Key, Formula]:
        return {slot.leaf: Formula((slot,)) for slot in slots if slot.leaf}
