"""Passes offloaded state through the device a part at a time.

Left alone, the TPU compiler starts every transfer at once, and the device ends up holding the whole state after all.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import optax

from learners.config import registry
from learners.config.schema import Learner
from learners.core import paths
from learners.core.plan import PARAMS, Flat, Key, Leaf, Plan
from learners.core.state import SubState

T = TypeVar("T")
Step = Callable[[SubState, Flat], tuple[SubState, Flat, Flat]]

_PARTS = 32
_DRAW_NOISE = frozenset({"add_noise", "noisy_sgd"})  # every part would draw the same


def groups(leaves: Sequence[Leaf]) -> list[list[Key]]:
    """Runs of leaves, each about a 32nd of the whole or else a single leaf."""
    limit, filled = sum(leaf.size for leaf in leaves) / _PARTS, 0
    runs: list[list[Key]] = []
    for leaf in leaves:
        if not runs or filled + leaf.size > limit:
            runs.append([])
            filled = 0
        runs[-1].append(leaf.key)
        filled += leaf.size
    return runs


def in_turns(work: Callable[[Any], T], parts: Iterable[Any]) -> list[T]:
    """`map(work, parts)`, where no part starts before the one before it is done."""
    done: list[T] = []
    for part in parts:
        if done:
            part, done[-1] = jax.lax.optimization_barrier((part, done[-1]))
        done.append(work(part))
    return done


def divisible(learner: Learner) -> bool:
    """Whether updating a learner's leaves in parts gives the same as updating them together."""
    chain = learner.optimizer
    known = all(stage.built_in for stage in chain.stages)
    return known and not learner.kfac and not chain.among(registry.COUPLED | _DRAW_NOISE)


def by_parts(plan: Plan, name: str, step: Step, state: SubState, leaves: Flat) -> tuple[SubState, Flat, Flat]:
    """`step(state, leaves)`, for one group of leaves at a time."""

    def owner(at: jax.tree_util.KeyPath) -> Leaf | None:
        return paths.locate(plan, at)[1]

    def part(keys: list[Key]) -> tuple[SubState, Flat]:
        mine = {key: leaves[key] for key in keys}
        optimizer = jax.tree.map_with_path(
            lambda at, node: optax.MaskedNode() if (leaf := owner(at)) and leaf.key not in mine else node,
            state.optimizer,
            is_leaf=lambda at, _: owner(at) is not None,
            is_leaf_takes_path=True,
        )
        master, slow = ({p: x for p, x in each.items() if (PARAMS, p) in mine} for each in (state.master, state.slow))
        return state._replace(optimizer=optimizer, master=master, slow=slow), mine

    states, *others = zip(*in_turns(lambda each: step(*each), map(part, groups(plan.owned[name]))), strict=True)
    # Every part advances the counts that they share in the same way, so any one of them serves.
    arrays = {at: array for each in states for at, array in jax.tree.leaves_with_path(each)}
    moved, deltas = ({key: value for flat in each for key, value in flat.items()} for each in others)
    return jax.tree.map_with_path(lambda at, _: arrays[at], state), moved, deltas
