"""Presents an NNX model as pure variables, and a loss of the model as a pure loss of those variables."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from learners.core.gradients.loss import Loss, as_loss
from learners.core.jaxprs import analysis
from learners.core.plan import PARAMS, Flat, LeafKey, Plan, PyTree, by_collection, label
from learners.errors import ConfigError, listing
from learners.learner import LossFunction
from learners.variables.containers import Variables
from learners.variables.modules import Ties, find_ties, join_path, with_leaf_metadata

ModelLoss = Callable[..., Loss | jax.Array]

_SOWN = nnx.Any(nnx.Intermediate, nnx.Perturbation)


class ModelView:
    """A model's variables as an `nnx.State`, with each tied variable once.

    `jax.jit` treats a model as a tree, and so splits a tied variable into copies. The view ties them again.

    Args:
        model: the model, which `write` changes in place.
        ties: the ties that the model had before any `jax.jit`.
        plan: the model's plan, if it has one yet. A cache that the plan lacks is left out of the view.

    Attributes:
        variables: the variables that a learner works on. Sown values are not among them.
        split_ties: the aliases under which `jax.jit` has made a copy of a tied variable that is no parameter.
    """

    def __init__(self, model: nnx.Module, ties: Ties = (), plan: Plan | None = None) -> None:
        def is_late_cache(parts: tuple[object, ...], node: object) -> bool:
            """Returns whether the node is a cache made after `init`, such as attention's for sampling in training."""
            if plan is None or not isinstance(node, nnx.Cache):
                return False
            return ("cache", join_path(parts)) not in plan.variables

        self._model = model
        self._ties = dict(ties)
        self._left_out_filter = nnx.Any(_SOWN, is_late_cache)
        self._graphdef = nnx.graphdef(model, graph=True)
        self._left_out_state = nnx.state(model, self._left_out_filter, graph=True)

        state = self._state_of(model)
        self._with_aliases = Variables(state)
        without_aliases = [(parts, node) for parts, node in nnx.to_flat_state(state) if not self._is_alias(parts)]
        self.variables = nnx.from_flat_state(without_aliases)
        self.split_ties = [
            path for collection, path in self._with_aliases.leaves if path in self._ties and collection != PARAMS
        ]

    def described(self) -> nnx.State:
        """Returns `variables` with the metadata that only the modules know. A plan is made from these."""
        ties = tuple(self._ties.items()) or find_ties(self._model)
        return with_leaf_metadata(self.variables, self._model, ties)

    def merge(self, variables: nnx.State) -> Any:
        """Returns a new model around these variables, in which all paths of a tie hold one variable."""
        flat_state = nnx.to_flat_state(self._fill_aliases(variables))
        by_path = {join_path(parts): node for parts, node in flat_state}
        tied = [(parts, by_path[self._main_path(join_path(parts))]) for parts, _ in flat_state]
        # Mapping makes new variables, so that the new model cannot write to those of the old one.
        left_out_state = jax.tree.map(lambda array: array, self._left_out_state)
        return nnx.merge(self._graphdef, left_out_state, nnx.from_flat_state(tied), copy=False)

    def write(self, variables: nnx.State) -> None:
        """Sets the model's variables in place."""
        nnx.update(self._model, self._fill_aliases(variables))

    def functional(self, loss_fn: ModelLoss, plan: Plan) -> LossFunction:
        """Returns `loss_fn(model, batch)` as a pure loss, whose state updates are what the model wrote in place."""

        def is_trained(key: LeafKey) -> bool:
            return any(leaf.learner for leaf in plan.leaves_by_variable.get(key, ()))

        def lost_writes(writes: Flat) -> Flat:
            """Returns the writes to trained variables, unless `update: optimizer` says that they are to be dropped."""
            return {key: value for key, value in writes.items() if is_trained(key) and plan.takes_state_updates(key)}

        def pure_loss(variables: nnx.State, batch: PyTree, rng: None) -> Loss:
            def rerun_for_lost_writes() -> Flat:
                _, writes = self._run(loss_fn, variables, batch)
                return lost_writes(writes)

            loss, writes = self._run(loss_fn, variables, batch)
            if lost_writes(writes):
                _refuse_changes(rerun_for_lost_writes, Variables(variables).leaves)
            state_updates = {key: value for key, value in writes.items() if not is_trained(key)}
            if loss.state_updates is not None:
                state_updates |= Variables(loss.state_updates, "state updates").leaves
            return dataclasses.replace(loss, state_updates=by_collection(state_updates))

        return pure_loss

    def _run(self, loss_fn: ModelLoss, variables: nnx.State, batch: PyTree) -> tuple[Loss, Flat]:
        """Runs the loss on a new model around the variables. Returns the loss, and the leaves that the model wrote."""
        old_leaves = Variables(variables).leaves
        model = self.merge(variables)
        loss = as_loss(loss_fn(model, batch))
        writes = {}
        for (collection, path), value in Variables(self._state_of(model)).leaves.items():
            key = (collection, self._main_path(path))
            if value is not old_leaves.get(key):
                writes[key] = value
        return loss, writes

    def _state_of(self, model: nnx.Module) -> nnx.State:
        return nnx.state(model, nnx.Not(self._left_out_filter), graph=True)  # Flax's tree mode refuses a tied variable

    def _is_alias(self, parts: tuple[object, ...]) -> bool:
        return join_path(parts) in self._ties

    def _main_path(self, path: str) -> str:
        return self._ties.get(path, path)

    def _fill_aliases(self, variables: nnx.State) -> nnx.State:
        """Returns the variables in the structure of the model's state, with a tied value under each of its paths."""
        leaves = Variables(variables).leaves
        all_leaves = {
            (collection, path): leaves[collection, self._main_path(path)]
            for collection, path in self._with_aliases.leaves
        }
        return self._with_aliases.rebuild(all_leaves)


def _refuse_changes(run_for_writes: Callable[[], Flat], old_leaves: Flat) -> None:
    """Checks that what a forward pass writes to trained variables is only what they held before.

    NNX's own transforms write every parameter back, which must not pass for a change. The trace tells the two apart. A
    comparison of values would have a `scan` store every parameter once more, and could raise no error under `jit`.
    """
    try:
        is_passed_on = analysis.only_passes_on(run_for_writes)
        changed_keys = [key for key, flag in is_passed_on.items() if not flag]
    except jax.errors.JAXTypeError:  # outside `jit`, a model may branch on its data, and then cannot be traced
        changed_keys = [key for key, value in run_for_writes().items() if jnp.any(value != old_leaves[key])]
    if changed_keys:
        raise ConfigError(
            f"The forward pass changes {listing(map(label, changed_keys))} in place, but an optimizer trains them. To "
            "keep weights clipped or normalised, use `constraints`. For a parameter that the model maintains itself, "
            "say `update: state`. If the change is only for that pass, as in nnx.WeightNorm, say `update: optimizer`."
        )
