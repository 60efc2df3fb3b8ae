"""Sharpness-aware minimisation (Foret et al. 2021), and its adaptive form (Kwon et al. 2021)."""

import functools

import jax
import jax.numpy as jnp

from learners.config.calls import value_at
from learners.config.schema import Config
from learners.core.arrays import codec, placing
from learners.core.arrays.codec import Codec
from learners.core.arrays.numerics import upcast
from learners.core.gradients.stage import Gradients, Objective, Stage, StageState
from learners.core.plan import Flat, Plan, PyTree
from learners.core.state import SkipReason
from learners.errors import ConfigError


class Sam(Stage):
    """Only the gradients come from the second pass. It starts from the same statistics and RNG state as the first."""

    name = "sam"
    not_in_optax = "sam: optax never sees the loss"

    @staticmethod
    def is_enabled(config: Config) -> bool:
        return config.sam is not None

    def __call__(
        self, loss: Objective | None, weights: Flat, batch: PyTree, key: jax.Array | None, state: StageState
    ) -> Gradients:
        call, settings = self.call, self.config.sam
        assert settings is not None
        if loss is None:
            raise ConfigError(
                f"{self.config.source}: sam: `update` takes finished gradients, and cannot take a second. "
                "Call `step` or `train_step`, or take the key out."
            )
        first = self.inner(loss, weights, batch, key, state)
        grads = {name: upcast(x) for name, x in call.by_leaf(first.grads).items()}
        sizes = {name: abs(upcast(x)) if settings.adaptive else 1 for name, x in call.by_leaf(weights).items()}
        length = call.norm({name: sizes[name] * grad for name, grad in grads.items()})
        factor = value_at(settings.rho, call.clock) / jnp.where(length == 0, 1, length)
        uphill = {
            name: jnp.where(running, factor * sizes[name] ** 2 * grads[name], 0)
            for learner, running in call.running.items()
            for name in call.plan.trained([learner])
        }
        moved = _moved(call.plan, codec.holding(call.plan, weights, uphill), uphill, call.state.step)
        second = self.inner(loss, weights | moved, batch, key, state)
        found = first._replace(grads=second.grads)
        return found.requiring(SkipReason.GRADIENT, jnp.isfinite(length)) if self.config.skip.nonfinite else found


@functools.partial(jax.jit, static_argnums=0)
def _moved(plan: Plan, variables: Flat, changes: Flat, step: jax.Array) -> Flat:
    """In the variables' own types and shardings. Rounded to the nearest, a narrow weight would seldom move."""
    mesh = placing.mesh_of(variables)

    def move(variables: Flat, changes: Flat, step: jax.Array) -> Flat:
        leaves = codec.take(plan, variables, changes)
        codecs = {key: Codec(plan.by_key[key], Sam.name, "stochastic") for key in leaves}
        new = {key: codecs[key].encode(upcast(x) + changes[key], x, step) for key, x in leaves.items()}
        return placing.constrain_to_variable_sharding(placing.plan_on_mesh(plan, mesh), codec.put(plan, variables, new))

    return placing.run_on_mesh(mesh, move, variables, changes, step, out_specs=lambda: placing.type_specs(variables))
