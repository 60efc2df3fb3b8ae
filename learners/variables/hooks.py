"""Turns a user's `after_update`, which works on variables, into a function of flat leaves."""

import dataclasses
from collections.abc import Callable

import jax
from jax.tree_util import PyTreeDef

from learners.core.plan import RNGS, Flat, Key, Plan, PyTree, by_collection
from learners.variables.containers import Variables, read_state_updates

AfterUpdate = Callable[[PyTree, dict[str, PyTree]], PyTree]


@dataclasses.dataclass(frozen=True)
class FlatHook:
    """It compares by value, so that an eager caller's update is compiled once."""

    function: AfterUpdate
    structure: PyTreeDef
    keys: tuple[Key, ...]

    def __call__(self, plan: Plan, aux: dict[str, PyTree], leaves: Flat) -> Flat:
        variables = jax.tree.unflatten(self.structure, [leaves[key] for key in self.keys])
        returned = self.function(variables, aux)
        written: Flat = {}
        for tree in (variables, {} if returned is None else returned):  # the first for what it wrote in place
            given = Variables(tree, "state updates of `after_update`").leaves
            written |= {key: x for key, x in given.items() if x is not leaves.get(key) and key[0] != RNGS}
        return read_state_updates(plan, leaves, by_collection(written))
