"""State updates: new values from the loss or from `after_update`, which take the place of the optimizers' results."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from learners.core.numerics import Condition, when
from learners.core.placing import arrays, runs
from learners.core.plan import Flat, Key, Plan
from learners.core.planning import blueprint
from learners.core.state import State


class Writes(NamedTuple):
    values: Flat
    unchanged: Flat
    """For some leaves: whether, or where, the value was only handed back."""


NOTHING = Writes({}, {})


def of_loss(plan: Plan, state_updates: Flat, before: Flat) -> Writes:
    # Linen's `mutable=True` hands every parameter back. Taken as state updates, they would undo all training.
    trained = [leaf.key for leaf in plan.leaves if leaf.learner and leaf.takes_state_updates]
    handed_back = runs.take(plan, before, trained if state_updates.keys() >= {*trained} else [])
    return Writes(state_updates, {key: jnp.all(state_updates[key] == old) for key, old in handed_back.items()})


def of_hook(plan: Plan, hook: Callable[[Flat], Flat], preview: Callable[[], Flat], wanted: Condition) -> Writes:
    """Calls the hook on the variables that `preview` gives, on the steps that are `wanted`."""

    @jax.jit  # so that finding its shapes and running it share one trace
    def call() -> Writes:
        variables = preview()
        values = hook(variables)
        # Elements that it leaves alone keep their slow weights, as most do under a clip.
        copied = {e.slot.leaf for e in blueprint.of(plan).entries if e.role == "weights" and e.slot.learner}
        seen = runs.take(plan, variables, (key for key in values if key in copied))
        return Writes(values, {key: values[key] == old for key, old in seen.items()})

    blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), call.eval_shape())
    return when(wanted, lambda _: call(), blank)


def apply(plan: Plan, writes: Writes, leaves: Flat, state: State) -> tuple[Flat, State]:
    """Writes into the leaves, and into every copy of the weights that would otherwise undo that."""
    if not writes.values:
        return leaves, state

    def write(key: Key, old: jax.Array) -> jax.Array:
        new = writes.values[key]
        if key in writes.unchanged:
            new = jnp.where(writes.unchanged[key], arrays.fetch(old), new)
        return arrays.store(new, old)

    written = {key: write(key, old) for key, old in runs.take(plan, leaves, writes.values).items()}
    return runs.put(plan, leaves, written), blueprint.map_weights(plan, write, writes.values, state)
