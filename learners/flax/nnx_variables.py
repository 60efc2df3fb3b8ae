"""An NNX model as pure variables, and a loss of the model as one of those."""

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
from learners.variables.modules import Ties, find_ties, joined, with_facts

ModelLoss = Callable[..., Loss | jax.Array]


_SOWN = nnx.Any(nnx.Intermediate, nnx.Perturbation)


class ModelView:
    """A model's variables as an `nnx.State`, each tied variable once.

    `jax.jit` treats a model as a tree, and so splits a shared variable into copies. The view ties them again.
    """

    def __init__(self, model: nnx.Module, ties: Ties = (), plan: Plan | None = None) -> None:
        def late_cache(path: tuple[object, ...], node: object) -> bool:
            """One that was made after `init`, such as attention's for sampling during training."""
            return isinstance(node, nnx.Cache) and plan is not None and ("cache", joined(path)) not in plan.variables

        self._model, self._aside, self._ties = model, nnx.Any(_SOWN, late_cache), dict(ties)
        self._graphdef = nnx.graphdef(model, graph=True)
        self._others = nnx.state(model, self._aside, graph=True)
        state = self._state_of(model)
        self._whole = Variables(state)
        self.variables = nnx.from_flat_state([x for x in nnx.to_flat_state(state) if joined(x[0]) not in self._ties])
        self.split_state = [path for kind, path in self._whole.leaves if path in self._ties and kind != PARAMS]

    def described(self) -> nnx.State:
        """`variables`, with what only the modules know about them. A plan is made from these."""
        return with_facts(self.variables, self._model, tuple(self._ties.items()) or find_ties(self._model))

    def merge(self, variables: nnx.State) -> Any:
        """A new model around these variables."""
        flat = nnx.to_flat_state(self._untie(variables))
        nodes = {joined(path): node for path, node in flat}
        state = nnx.from_flat_state([(path, nodes[self._ties.get(joined(path), joined(path))]) for path, _ in flat])
        return nnx.merge(self._graphdef, jax.tree.map(lambda x: x, self._others), state, copy=False)

    def write(self, variables: nnx.State) -> None:
        nnx.update(self._model, self._untie(variables))

    def _state_of(self, model: nnx.Module) -> nnx.State:
        return nnx.state(model, nnx.Not(self._aside), graph=True)  # Flax's tree mode refuses a tied variable

    def _untie(self, variables: nnx.State) -> nnx.State:
        leaves = Variables(variables).leaves
        return self._whole.rebuild({k: leaves[k[0], self._ties.get(k[1], k[1])] for k in self._whole.leaves})

    def functional(self, loss_fn: ModelLoss, plan: Plan) -> LossFunction:
        """`loss_fn(model, batch)` as a pure loss, whose state updates are what the model wrote in place."""

        def run(variables: nnx.State, batch: PyTree) -> tuple[Loss, Flat]:
            before, model = Variables(variables).leaves, self.merge(variables)
            loss, writes = as_loss(loss_fn(model, batch)), {}
            for (collection, path), value in Variables(self._state_of(model)).leaves.items():
                target = collection, self._ties.get(path, path)
                if value is not before.get(target):
                    writes[target] = value
            return loss, writes

        def trains(key: LeafKey) -> bool:
            return any(leaf.learner for leaf in plan.within.get(key, ()))

        def would_be_lost(writes: Flat) -> Flat:
            """Under `update: optimizer`, the rules say to drop them."""
            return {key: x for key, x in writes.items() if trains(key) and plan.takes_state_updates(key)}

        def pure(variables: nnx.State, batch: PyTree, key: None) -> Loss:
            loss, writes = run(variables, batch)
            # NNX's own transforms write every parameter back, which must not pass for a change.
            if would_be_lost(writes):
                _refuse_changes(lambda: would_be_lost(run(variables, batch)[1]), Variables(variables).leaves)
            writes = {key: value for key, value in writes.items() if not trains(key)}
            if loss.state_updates is not None:
                writes |= Variables(loss.state_updates, "state updates").leaves
            return dataclasses.replace(loss, state_updates=by_collection(writes))

        return pure


def _refuse_changes(writes: Callable[[], Flat], before: Flat) -> None:
    try:
        changed = _computed(writes)
    except jax.errors.JAXTypeError:  # outside `jit`, a model may branch on its data
        changed = [key for key, value in writes().items() if jnp.any(value != before[key])]
    if changed:
        raise ConfigError(
            f"The forward pass changes {listing(map(label, changed))} in place, but an optimizer trains them. To keep "
            "weights clipped or normalised, use `constraints`. For a parameter that the model maintains itself, say "
            "`update: state`. If the change is only for that pass, as in nnx.WeightNorm, say `update: optimizer`."
        )


def _computed(function: Callable[[], Flat]) -> list[LeafKey]:
    """The keys of its results that it has not merely passed on.

    A check of the values would have a `scan` store every parameter once more, and could raise no error under `jit`.
    """
    return [key for key, is_passed_on in analysis.only_passes_on(function).items() if not is_passed_on]
