"""Lends the loss to line searches, and takes the next step's gradient from the last point that one has tried.

That gradient holds only for the very same loss, batch and weights. So a checksum of all three decides.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from learners.arrays import checksums, codec, placing
from learners.arrays.numerics import all_of, negate, when, widen
from learners.config.schema import Config
from learners.errors import ConfigError
from learners.gradients import microbatches
from learners.gradients.loss import Loss, Modes, Reported
from learners.gradients.stage import Gradients, Objective, Stage, StageState
from learners.parts import search
from learners.parts.base import Lent
from learners.plan import Flat, PyTree

AtWeights = Callable[[Flat], Gradients]
"""The inner stages, on this call's batch."""


class Lending(Stage):
    name = "lending"
    not_in_optax = "a line search: optax never sees the loss"

    @staticmethod
    def wanted(config: Config) -> bool:
        return any(learner.optimizer.searches for learner in config.learners.values())

    def __call__(
        self, loss: Objective | None, weights: Flat, batch: PyTree, key: jax.Array | None, state: StageState
    ) -> Gradients:
        call = self.call
        searching = [name for name in call.only if self.config.learners[name].optimizer.searches]
        if not searching:
            return self.inner(loss, weights, batch, key, state)
        if loss is None:
            raise ConfigError(
                f"{self.config.source}: learners.{searching[0]}.optimizer: a line search needs the loss function. "
                "Call `step` or `train_step`; or for `lbfgs`, set `linesearch: null` and a `learning_rate`."
            )

        def at(weights: Flat) -> Gradients:
            return self.inner(loss, weights, batch, key, state)

        setting = self._checksum_of_loss(loss, weights, batch, key)
        others = {name: self._checksum_of_others(name, weights, setting) for name in searching}
        found = at(weights) if setting is None else self._recalled(at, weights, others, state)
        functions = {name: jax.tree_util.Partial(self._loss_of(name, at, weights)) for name in searching}
        assert found.loss is not None
        return found._replace(lent={name: Lent(functions[name], found.loss, others[name]) for name in searching})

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
            terms = (jnp.sum(widen(grads[key]).conj() * x).real for key, x in tangents[0].items())
            return result, functools.reduce(jnp.add, terms).astype(result.dtype)

        return value

    def _checksum_of_loss(
        self, loss: Objective, weights: Flat, batch: PyTree, key: jax.Array | None
    ) -> jax.Array | None:
        """Of the program and of all that it reads, but for the weights. None if a gradient alone would not do."""
        call = self.call
        if call.observers or call.fp8_scales or self.config.loss_scale is not None:
            return None

        def traced(chosen: Flat, weights: Flat, key: jax.Array | None) -> tuple[jax.Array, Loss]:
            if self.config.parts_of_a_batch[0] == 1:
                return loss(weights | chosen, batch, key)
            return loss(weights | chosen, jax.tree.map(lambda x: x[0], microbatches.split(call.plan, batch)), key)

        trace = jax.make_jaxpr(jax.grad(traced, has_aux=True), return_shape=True)  # with any custom derivatives
        program, (_, result) = trace(call.differentiated(weights), weights, key)
        used = {id(var) for equation in program.jaxpr.eqns for var in equation.invars}
        reads_key = key is not None and id(program.jaxpr.invars[-1]) in used
        reads_ref = any(isinstance(jax.typeof(x), jax.ref.AbstractRef) for x in program.consts)
        if reads_key or reads_ref or result.metrics or result.aux or result.state_updates:
            return None
        own = checksums.of_program(program)
        if not call.axes:
            return own
        return jnp.asarray(jax.lax.psum(checksums.of_all([jax.lax.axis_index(call.axes), own]), call.axes))

    def _checksum_of_others(self, learner: str, weights: Flat, setting: jax.Array | None) -> jax.Array:
        if setting is None:
            return jnp.uint32(0)
        plan = self.call.plan
        keys = [leaf.key for leaf in plan.leaves if leaf.learner != learner]
        outside = [x for key, x in weights.items() if key not in plan.variables]
        return checksums.of_all([setting, *codec.take(plan, weights, keys).values(), *outside])

    def _recalled(self, at: AtWeights, weights: Flat, others: dict[str, jax.Array], state: StageState) -> Gradients:
        """What a search has found at these weights, if one has."""
        call, plan = self.call, self.call.plan
        grads = {key: widen(jnp.zeros_like(x)) for key, x in call.by_leaf(weights).items()}
        value, is_known = jnp.zeros((), plan.real), jnp.array(False)
        for name, checksum in others.items():
            last = search.last_point(plan, name, call.state.learners[name], weights, checksum)
            if last is not None:
                is_alone = all_of(*(negate(x) for other, x in call.running.items() if other != name))
                value, grads = jnp.where(last.holds, last.value, value), grads | last.grads
                is_known |= last.holds & is_alone

        def afresh(_: object) -> tuple[Flat, jax.Array, jax.Array]:
            found = at(weights)
            assert found.loss is not None
            return jax.tree.map(widen, call.by_leaf(found.grads)), found.loss, jnp.asarray(found.weight, plan.real)

        known = placing.replicated((value.astype(plan.real), jnp.ones((), plan.real)), placing.mesh_of(weights))
        grads, value, weight = when(~is_known, afresh, (grads, *known))
        return Gradients(grads, weight, state, True, {}, {}, Reported({"loss": value}, {}, Modes()), {})
