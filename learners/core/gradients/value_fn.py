"""Gives each line search the loss as a function, optax's `value_fn`.

Under `reuse_gradient`, it also takes this step's gradient from the last point that the search before has tried.
"""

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
from learners.core.plan import Flat, PyTree
from learners.core.step import SearchLoss
from learners.errors import ConfigError

GradientsAt = Callable[[Flat], Gradients]
"""Runs the inner stages at these variables, on this call's batch."""


class ValueFunctions(Stage):
    name = "value_fn"

    @staticmethod
    def is_enabled(config: Config) -> bool:
        return any(learner.optimizer.searches for learner in config.learners.values())

    def __call__(
        self, objective: Objective | None, variables: Flat, batch: PyTree, rng: jax.Array | None, state: StageState
    ) -> Gradients:
        searchers = [learner for learner in self.call.learners if self.config.learners[learner].optimizer.searches]
        if not searchers:
            return self.inner(objective, variables, batch, rng, state)
        search_objective = objective or self.call.value_fn
        if search_objective is None:
            raise ConfigError(
                f"{self.config.source}: learners.{searchers[0]}.optimizer: a line search needs the loss function. "
                "Call `step` or `train_step`; or for `lbfgs`, set `linesearch: null` and a `learning_rate`."
            )

        def gradients_at(variables: Flat) -> Gradients:
            return self.inner(search_objective, variables, batch, rng, state)

        # A learner with `reuse_gradient` is the only one of its config.
        if objective is not None and self.config.learners[searchers[0]].reuse_gradient:
            gradients = self._reuse(searchers[0], gradients_at, variables, state)
        else:
            gradients = self.inner(objective, variables, batch, rng, state)

        assert gradients.loss is not None
        search_losses = {}
        for learner in searchers:
            value_fn = self._value_fn(learner, gradients_at, variables)
            # `Partial` makes a pytree of the function, which can then be an argument of `jit`.
            search_losses[learner] = SearchLoss(jax.tree_util.Partial(value_fn), gradients.loss)
        return gradients._replace(search_losses=search_losses)

    def _value_fn(self, learner: str, gradients_at: GradientsAt, variables: Flat) -> Callable[[Flat], jax.Array]:
        """Returns the loss as a function of one learner's leaves. Its derivative comes through the inner stages."""
        plan = self.call.plan
        old_leaves = codec.take(plan, variables, plan.trained([learner]))
        mesh = placing.mesh_of(variables)

        def value_and_grad(leaves: Flat) -> tuple[jax.Array, Flat]:
            leaves = {key: leaf.astype(old_leaves[key].dtype) for key, leaf in leaves.items()}
            gradients = gradients_at(codec.put(plan, variables, leaves))
            assert gradients.loss is not None
            return gradients.loss, codec.take(plan, gradients.grads, leaves)

        def on_the_callers_mesh(leaves: Flat) -> tuple[jax.Array, Flat]:
            # The update makes all axes Auto, but the loss was written for the caller's mesh.
            if mesh is None or not mesh.explicit_axes:
                return value_and_grad(leaves)
            specs = placing.type_specs({key: old_leaves[key] for key in leaves})
            explicit = jax.sharding.explicit_axes(value_and_grad, axes=mesh.explicit_axes, in_sharding=(specs,))
            return explicit(leaves)

        @jax.custom_jvp
        def value_fn(leaves: Flat) -> jax.Array:
            value, _ = on_the_callers_mesh(leaves)
            return value

        @value_fn.defjvp
        def value_and_slope(primals: tuple[Flat], tangents: tuple[Flat]) -> tuple[jax.Array, jax.Array]:
            value, grads = on_the_callers_mesh(*primals)
            (direction,) = tangents
            terms = [jnp.sum(upcast(grads[key]).conj() * tangent).real for key, tangent in direction.items()]
            slope = functools.reduce(jnp.add, terms)
            return value, slope.astype(value.dtype)

        return value_fn

    def _reuse(self, learner: str, gradients_at: GradientsAt, variables: Flat, state: StageState) -> Gradients:
        """Returns the loss and the gradient that the last search has ended with, or new ones if there are none."""
        plan = self.call.plan
        last = line_search.last_point(plan, learner, self.step.state.learners[learner])

        def compute_anew(_: object) -> tuple[Flat, jax.Array, jax.Array]:
            gradients = gradients_at(variables)
            assert gradients.loss is not None
            reported = gradients.reported
            if gradients.state_updates or reported.aux or reported.metrics.keys() != {"loss"}:
                raise ConfigError(
                    f"{self.config.source}: learners.{learner}.reuse_gradient: the loss has state updates, metrics or "
                    "`aux`, which only a new forward pass gives. Take the key out, or return the bare loss."
                )
            grads = jax.tree.map(upcast, self.call.trained_leaves(gradients.grads))
            return grads, gradients.loss, jnp.asarray(gradients.sample_weight, plan.real)

        scalars = (last.value.astype(plan.real), jnp.ones((), plan.real))
        last_value, last_weight = placing.replicated(scalars, placing.mesh_of(variables))
        grads, value, sample_weight = control.branch(
            ~last.is_known, compute_anew, (last.grads, last_value, last_weight)
        )
        reported = Reported({"loss": value}, {}, Modes())
        return Gradients(grads, sample_weight, state, reported, state_updates={}, statistics={}, checks={})
