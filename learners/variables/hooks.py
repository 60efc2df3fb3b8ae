"""Turns a user's `after_update`, which works on variables, into a function of flat leaves."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable

import jax
from flax import nnx
from jax.tree_util import PyTreeDef

from learners.config.calls import Clock
from learners.core.plan import RNGS, Flat, LeafKey, Plan, PyTree, by_collection, label
from learners.errors import ConfigError
from learners.variables import shardings
from learners.variables.containers import Variables, read_state_updates

AfterUpdate = Callable[..., PyTree]


@dataclasses.dataclass(frozen=True)
class FlatHook:
    function: AfterUpdate = dataclasses.field(compare=False)
    identity: Hashable
    """Equal hooks share a trace of the update."""
    structure: PyTreeDef
    keys: tuple[LeafKey, ...]

    def __call__(self, plan: Plan, aux: dict[str, PyTree], clock: Clock, leaves: Flat) -> Flat:
        variables = jax.tree.unflatten(self.structure, [leaves[key] for key in self.keys])
        offered = {"step": clock.step, "inputs": dict(clock.inputs)}
        returned = self.function(variables, aux, **{name: offered[name] for name in keywords_of(self.function)})
        written: Flat = {}
        for tree in (variables, {} if returned is None else returned):  # the first for what it wrote in place
            given = self._by_key(tree, is_nnx=isinstance(variables, nnx.State))
            written |= {key: x for key, x in given.items() if x is not leaves.get(key) and key[0] != RNGS}
        if written and aux and plan.config.accumulate != 1:
            raise ConfigError(
                f"{plan.config.source}: accumulate: `after_update` would get the `aux` of a group's last call alone. "
                "Use `microbatches`; or add it up in a variable by state updates, for the hook to read and clear."
            )
        taken = read_state_updates(plan, leaves, by_collection(written))
        for key in written:
            if not plan.takes_state_updates(key):
                leaf = plan.within[key][0]
                raise ConfigError(
                    f"`after_update` writes {label(key)}, but rules[{leaf.rule}] says `update: {leaf.update}`, which "
                    "would drop that. Leave it out of the hook's result, or say `update: state` or `update: all`."
                )
        for key in taken:
            learner = plan.by_key[key].learner
            if learner and (name := plan.config.learners[learner].optimizer.first_with("estimates_curvature")):
                raise ConfigError(
                    f"`after_update` writes {label(key)}, but {name} knows nothing of that, and would miss the "
                    "minimum. Use a first-order optimizer there, or build the change into the model."
                )
        return taken

    def _by_key(self, tree: PyTree, is_nnx: bool) -> Flat:
        """In NNX a path tells the collection, so an array needs no variable around it."""
        view, by_path = Variables(tree, "state updates of `after_update`"), {key[1]: key for key in self.keys}
        found = {}
        for key, value in view.leaves.items():
            path = key[1] if isinstance(tree, nnx.State) else "/".join(filter(None, key))
            found[by_path.get(path, key) if is_nnx and by_path.get(key[1]) != key else key] = value
        return found


def keywords_of(function: AfterUpdate | None) -> list[str]:
    """Which of `step` and `inputs` it takes. A parameter that has a value, such as a step size, is its own."""
    later = list(inspect.signature(function).parameters.values())[2:] if function else []
    return [x.name for x in later if x.name in ("step", "inputs") and (x.default is x.empty or x.default is None)]


def flatten(function: AfterUpdate, view: Variables) -> FlatHook:
    """An eager caller's update is compiled once. A new outer trace runs the hook anew, since it may have changed."""
    is_reused = isinstance(function, Hashable) and not any(map(shardings.is_traced, view.leaves.values()))
    return FlatHook(function, function if is_reused else object(), view.structure, tuple(view.leaves))
