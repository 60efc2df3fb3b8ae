"""Lends the loss to line searches. Under `reuse_gradient`, the gradient comes from the last point that one tried."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from learners.config.schema import Config
from learners.core.arrays import codec, control, placing
from learners.core.arrays.numerics import upcast
from learners.core.gradients.loss import Modes, Reported
from learners.core.gradients.stage import Gradients, Objective, Stage, StageState
from learners.core.parts import line_search
from learners.core.parts.base import Lent
from learners.core.plan import Flat, PyTree
from learners.errors import ConfigError

AtWeights = Callable[[Flat], Gradients]
"""The inner stages, on this call's batch."""


class Lending(Stage):
    name = "lending"

    @staticmethod
    def is_enabled(config: Config) -> bool:
        return any(learner.optimizer.searches for learner in config.learners.values())

    def __call__(
        self, loss: Objective | None, weights: Flat, batch: PyTree, key: jax.Array | None, state: StageState
    ) -> Gradients:
        call = self.call
        searching = [name for name in call.only if self.config.learners[name].optimizer.searches]
        if not searching:
            return self.inner(loss, weights, batch, key, state)
        objective = loss or call.value_fn
        if objective is None:
            raise ConfigError(
                f"{self.config.source}: learners.{searching[0]}.optimizer: a line search needs the loss function. "
                "Call `step` or `train_step`; or for `lbfgs`, set `linesearch: null` and a `learning_rate`."
            )

        def at(weights: Flat) -> Gradients:
            return self.inner(objective, weights, batch, key, state)

        if loss is not None and self.config.learners[searching[0]].reuse_gradient:  # it is then the only learner
            found = self._reusing(searching[0], at, weights, state)
        else:
            found = self.inner(loss, weights, batch, key, state)
        functions = {name: jax.tree_util.Partial(self._loss_of(name, at, weights)) for name in searching}
        assert found.loss is not None
        return found._replace(lent={name: Lent(functions[name], found.loss) for name in searching})

    def _loss_of(self, learner: str, at: AtWeights, weights: Flat) -> Callable[[Flat], jax.Array]:
        """A function of one learner's leaves, whose derivative comes through the inner stages."""
        plan, keys = self.call.plan, self.call.plan.trained([learner])
        like, mesh = codec.take(plan, weights, keys), placing.mesh_of(weights)

        def evaluate(leaves: Flat) -> tuple[jax.Array, Flat]:
            found = at(codec.put(plan, weights, {key: x.astype(like[key].dtype) for key, x in leaves.items()}))
            assert found.loss is not None
            return found.loss, codec.take(plan, found.grads, leaves)

        def as_the_caller_would(leaves: Flat) -> tuple[jax.Array, Flat]:
            """The update makes all axes Auto, but the loss was written for the caller's mesh."""
            if mesh is None or not mesh.explicit_axes:
                return evaluate(leaves)
            specs = placing.type_specs({key: like[key] for key in leaves})
            return jax.sharding.explicit_axes(evaluate, axes=mesh.explicit_axes, in_sharding=(specs,))(leaves)

        @jax.custom_jvp
        def value(leaves: Flat) -> jax.Array:
            return as_the_caller_would(leaves)[0]

        @value.defjvp
        def slope(primals: tuple[Flat], tangents: tuple[Flat]) -> tuple[jax.Array, jax.Array]:
            result, grads = as_the_caller_would(*primals)
            terms = (jnp.sum(upcast(grads[key]).conj() * x).real for key, x in tangents[0].items())
            return result, functools.reduce(jnp.add, terms).astype(result.dtype)

        return value

    def _reusing(self, learner: str, at: AtWeights, weights: Flat, state: StageState) -> Gradients:
        """The loss and the gradient that the last search has found, or new ones if there are none."""
        call, plan = self.call, self.call.plan
        last = line_search.last_point(plan, learner, call.state.learners[learner])

        def compute(_: object) -> tuple[Flat, jax.Array, jax.Array]:
            found = at(weights)
            assert found.loss is not None
            if found.state_updates or found.reported.aux or found.reported.metrics.keys() != {"loss"}:
                raise ConfigError(
                    f"{self.config.source}: learners.{learner}.reuse_gradient: the loss has state updates, metrics or "
                    "`aux`, which only a new forward pass gives. Take the key out, or return the bare loss."
                )
            return jax.tree.map(upcast, call.by_leaf(found.grads)), found.loss, jnp.asarray(found.weight, plan.real)

        scalars = last.value.astype(plan.real), jnp.ones((), plan.real)
        reused = last.grads, *placing.replicated(scalars, placing.mesh_of(weights))
        grads, value, weight = control.branch(~last.is_known, compute, reused)
        return Gradients(grads, weight, state, True, {}, {}, Reported({"loss": value}, {}, Modes()), {})
