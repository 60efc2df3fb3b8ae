"""Turns a user's `after_update` hook, which works on variables, into a function of flat leaves."""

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
    """An `after_update` hook that takes flat leaves, and returns its state updates as flat leaves."""

    function: AfterUpdate = dataclasses.field(compare=False)
    identity: Hashable
    """What hooks are compared by. Equal hooks share a trace of the update."""
    structure: PyTreeDef
    """The structure of the variables that `function` gets."""
    keys: tuple[LeafKey, ...]
    """The keys of those variables, in pytree order."""

    def __call__(self, plan: Plan, aux: dict[str, PyTree], clock: Clock, leaves: Flat) -> Flat:
        written = self._run(aux, clock, leaves)
        if written and aux and plan.config.accumulate != 1:
            raise ConfigError(
                f"{plan.config.source}: accumulate: `after_update` would get the `aux` of a group's last call alone. "
                "Use `microbatches`; or add it up in a variable by state updates, for the hook to read and clear."
            )
        state_updates = read_state_updates(plan, leaves, by_collection(written))
        _refuse_dropped_writes(plan, written)
        _refuse_writes_under_curvature(plan, state_updates)
        return state_updates

    def _run(self, aux: dict[str, PyTree], clock: Clock, leaves: Flat) -> Flat:
        """Calls the hook, and returns the variables that it has changed in place or returned anew, less RNG state."""
        variables = jax.tree.unflatten(self.structure, [leaves[key] for key in self.keys])
        available = {"step": clock.step, "inputs": dict(clock.inputs)}
        kwargs = {name: available[name] for name in keywords_of(self.function)}
        returned = self.function(variables, aux, **kwargs)
        if returned is None:
            returned = {}

        is_nnx = isinstance(variables, nnx.State)
        written: Flat = {}
        for tree in (variables, returned):
            for key, value in self._flatten(tree, is_nnx).items():
                if value is not leaves.get(key) and key[0] != RNGS:
                    written[key] = value
        return written

    def _flatten(self, tree: PyTree, is_nnx: bool) -> Flat:
        """Returns the leaves of a tree from the hook, under the keys of the variables that they are meant for."""
        leaves = Variables(tree, "state updates of `after_update`").leaves
        if not is_nnx:
            return leaves

        # In NNX the path alone tells the collection, so a hook may return an array without a variable around it.
        key_by_path = {key[1]: key for key in self.keys}
        by_variable = {}
        for key, value in leaves.items():
            collection, path = key
            if key_by_path.get(path) == key:
                by_variable[key] = value
                continue
            if not isinstance(tree, nnx.State):  # the first part of the path was read as a collection
                path = "/".join(part for part in (collection, path) if part)
            by_variable[key_by_path.get(path, key)] = value
        return by_variable


def _refuse_dropped_writes(plan: Plan, written: Flat) -> None:
    """Checks that the rules let state updates through to each variable that the hook has written."""
    for key in written:
        if not plan.takes_state_updates(key):
            leaf = plan.leaves_by_variable[key][0]
            raise ConfigError(
                f"`after_update` writes {label(key)}, but rules[{leaf.rule}] says `update: {leaf.update}`, which "
                "would drop that. Leave it out of the hook's result, or say `update: state` or `update: all`."
            )


def _refuse_writes_under_curvature(plan: Plan, state_updates: Flat) -> None:
    """Checks that the hook moves no leaf whose optimizer estimates the curvature."""
    for key in state_updates:
        learner = plan.by_key[key].learner
        if not learner:
            continue
        optimizer_name = plan.config.learners[learner].optimizer.first_with("estimates_curvature")
        if optimizer_name:
            raise ConfigError(
                f"`after_update` writes {label(key)}, but {optimizer_name} knows nothing of that, and would miss the "
                "minimum. Use a first-order optimizer there, or build the change into the model."
            )


def keywords_of(function: AfterUpdate | None) -> list[str]:
    """Returns which of the keywords `step` and `inputs` a hook takes.

    A parameter with a default other than None, such as a step size, is the hook's own, and is left alone.
    """
    if not function:
        return []
    parameters = list(inspect.signature(function).parameters.values())
    keywords = []
    for parameter in parameters[2:]:  # after `variables` and `aux`
        has_value = parameter.default is not parameter.empty and parameter.default is not None
        if parameter.name in ("step", "inputs") and not has_value:
            keywords.append(parameter.name)
    return keywords


def to_flat_hook(function: AfterUpdate, view: Variables) -> FlatHook:
    """Returns the hook as a function of the flat leaves of these variables."""
    # An eager caller's update is compiled once. A new outer trace runs the hook anew, since it may have changed.
    is_traced = any(shardings.is_traced(value) for value in view.leaves.values())
    can_reuse_trace = isinstance(function, Hashable) and not is_traced
    identity = function if can_reuse_trace else object()
    return FlatHook(function, identity, view.structure, tuple(view.leaves))
