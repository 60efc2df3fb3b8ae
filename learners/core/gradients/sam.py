"""Sharpness-aware minimisation (Foret et al. 2021), and its adaptive form (Kwon et al. 2021)."""

import functools

import jax
import jax.numpy as jnp

from learners.config import schema
from learners.config.calls import value_at
from learners.core.arrays import codec, placing
from learners.core.arrays.codec import Codec
from learners.core.arrays.numerics import upcast
from learners.core.gradients import norms
from learners.core.gradients.stage import Gradients, Objective, Stage, StageState
from learners.core.plan import Flat, Plan, PyTree
from learners.core.state import SkipReason
from learners.errors import ConfigError


class Sam(Stage):
    """Takes the gradient a second time, at a point that lies a distance of `rho` uphill.

    Only the gradients come from the second pass. It starts from the same statistics and RNG state as the first.
    """

    name = "sam"
    not_in_optax = "sam: optax never sees the loss"

    @staticmethod
    def is_enabled(config: schema.Config) -> bool:
        return config.sam is not None

    def __call__(
        self, objective: Objective | None, variables: Flat, batch: PyTree, rng: jax.Array | None, state: StageState
    ) -> Gradients:
        if objective is None:
            raise ConfigError(
                f"{self.config.source}: sam: `update` takes finished gradients, and cannot take a second. "
                "Call `step` or `train_step`, or take the key out."
            )
        plan = self.call.plan
        first = self.inner(objective, variables, batch, rng, state)
        ascent, grad_norm = self._ascent(variables, first.grads)
        uphill = _add(plan, codec.variables_holding(plan, variables, ascent), ascent, self.step.state.step)
        second = self.inner(objective, variables | uphill, batch, rng, state)

        gradients = first._replace(grads=second.grads)
        if self.config.skip.nonfinite:
            gradients = gradients.with_check(SkipReason.GRADIENT, jnp.isfinite(grad_norm))
        return gradients

    def _ascent(self, variables: Flat, grads: Flat) -> tuple[Flat, jax.Array]:
        """Returns the step uphill for each leaf, and the norm by which it was divided."""
        settings = self.config.sam
        assert settings is not None
        grads = {key: upcast(grad) for key, grad in self.call.trained_leaves(grads).items()}
        params = self.call.trained_leaves(variables)
        # The adaptive form measures each element's distance relative to that element's size.
        scales = {key: abs(upcast(param)) if settings.adaptive else 1 for key, param in params.items()}

        grad_norm = norms.active_norm(self.step, {key: scales[key] * grad for key, grad in grads.items()})
        factor = value_at(settings.rho, self.step.clock) / jnp.where(grad_norm == 0, 1, grad_norm)
        ascent = {}
        for learner, is_active in self.step.activity.items():
            for key in self.call.plan.trained([learner]):
                ascent[key] = jnp.where(is_active, factor * scales[key] ** 2 * grads[key], 0)
        return ascent, grad_norm


@functools.partial(jax.jit, static_argnums=0)
def _add(plan: Plan, variables: Flat, ascent: Flat, step_count: jax.Array) -> Flat:
    """Adds the ascent to the variables, which keep their types and shardings."""
    mesh = placing.mesh_of(variables)

    def add(variables: Flat, ascent: Flat, step_count: jax.Array) -> Flat:
        moved = {}
        for key, param in codec.take(plan, variables, ascent).items():
            # Rounded to the nearest, a narrow parameter would seldom move.
            param_codec = Codec(plan.by_key[key], Sam.name, "stochastic")
            moved[key] = param_codec.encode(upcast(param) + ascent[key], param, step_count)
        variables = codec.put(plan, variables, moved)
        return placing.constrain_to_variable_sharding(placing.plan_on_mesh(plan, mesh), variables)

    return placing.run_on_mesh(
        mesh, add, variables, ascent, step_count, out_specs=lambda: placing.type_specs(variables)
    )
