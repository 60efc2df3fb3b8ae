"""Lookahead (Zhang et al. 2019), with the slow weights in the state instead of in the parameters' type."""

import jax

from learners.config.calls import at
from learners.config.schema import Lookahead
from learners.core import placement
from learners.core.numerics import when
from learners.core.plan import PARAMS, Flat
from learners.core.state import SubState

_Weights = tuple[Flat, dict[str, jax.Array]]


def update(lookahead: Lookahead, state: SubState, fast: Flat) -> _Weights:
    """The fast and the slow weights after the update that `state` has not counted yet."""

    def slow_step(weights: _Weights) -> _Weights:
        fast, stored = weights
        size = at(lookahead.step_size, state.clock)
        slow = {path: old + size * (fast[PARAMS, path] - old) for path, old in placement.fetch(stored).items()}
        if lookahead.sync:
            fast = {(PARAMS, path): value for path, value in slow.items()}
        return placement.store((fast, slow), weights)

    return when((state.updates + 1) % lookahead.period == 0, slow_step, (fast, state.slow))
