"""Corrections to optax, where one of its factories gives a wrong value at an edge or wastes memory.

A corrected factory keeps the name, the arguments and the state of optax's. The second half of the file wraps optax's
`update` functions, to keep their steps bounded when the moments are stored coarsely.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike


def polynomial_schedule(
    init_value: float, end_value: float, power: float, transition_steps: int, transition_begin: int = 0
) -> optax.Schedule:
    """Returns optax's polynomial schedule, corrected to end at exactly `end_value`.

    Under `jit`, optax's overshoots the end by a rounding error, and a root of that negative number is NaN.
    """
    # With no steps to take, optax's would stay at its first value for good.
    transition = optax.polynomial_schedule(init_value, end_value, power, max(transition_steps, 1), transition_begin)

    def schedule(count: ArrayLike) -> jax.Array:
        is_over = count - transition_begin >= transition_steps  # type: ignore[operator]
        return jnp.where(is_over, end_value, transition(count))

    return schedule


def linear_schedule(
    init_value: float, end_value: float, transition_steps: int, transition_begin: int = 0
) -> optax.Schedule:
    return polynomial_schedule(init_value, end_value, 1, transition_steps, transition_begin)


def warmup_constant_schedule(init_value: float, peak_value: float, warmup_steps: int) -> optax.Schedule:
    return linear_schedule(init_value, peak_value, warmup_steps)


def _without_empty_warmup(factory: Callable[..., optax.GradientTransformation]) -> Callable[..., Any]:
    """Wraps a factory so that `warmup_steps=0` means no warm-up. optax's would stay at a rate of 0."""

    @functools.wraps(factory)
    def corrected(**arguments: Any) -> optax.GradientTransformation:
        arguments["warmup_steps"] = arguments.get("warmup_steps") or None
        return factory(**arguments)

    return corrected


@functools.wraps(optax.contrib.reduce_on_plateau)
def reduce_on_plateau(*, rtol: float = 1e-4, **arguments: Any) -> optax.GradientTransformationExtraArgs:
    # optax's counts a loss below (1 - rtol) * best as an improvement, which for a negative best includes worse losses.
    # So it is shown a stand-in for a negative best, which puts its threshold at (1 + rtol) * best.
    inner = optax.contrib.reduce_on_plateau(rtol=rtol, **arguments)

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, *, value: ArrayLike, **_: object
    ) -> Any:
        best: jax.Array = state.best_value
        stand_in = jnp.where(best < 0, best * (1 + rtol) / max(1 - rtol, 1e-9), best)
        new_state: Any
        updates, new_state = inner.update(updates, state._replace(best_value=stand_in), params, value=value)
        is_unchanged = new_state.best_value == stand_in
        return updates, new_state._replace(best_value=jnp.where(is_unchanged, best, new_state.best_value))

    return optax.GradientTransformationExtraArgs(inner.init, update)  # type: ignore[arg-type]


@functools.wraps(optax.contrib.mechanize)
def mechanize(**arguments: Any) -> optax.GradientTransformationExtraArgs:
    # optax's records its starting point `x0` in a branch on its count, and that branch copies `x0` on every step. So
    # `x0` is selected here, and optax's is shown a constant count of 1. It reads the count for nothing else.
    inner = optax.with_extra_args_support(optax.contrib.mechanize(**arguments))

    def update(updates: optax.Updates, state: Any, params: optax.Params, **extra_args: Any) -> Any:
        starting_point = optax.tree.where(state.count == 0, params, state.x0)
        started_state = state._replace(count=jnp.ones_like(state.count), x0=starting_point)
        new_state: Any
        updates, new_state = inner.update(updates, started_state, params, **extra_args)
        return updates, new_state._replace(count=optax.safe_increment(state.count))

    return optax.GradientTransformationExtraArgs(inner.init, update)  # type: ignore[arg-type]


SCHEDULES = (polynomial_schedule, linear_schedule, warmup_constant_schedule)
OPTIMIZERS = (
    mechanize,
    reduce_on_plateau,
    _without_empty_warmup(optax.contrib.schedule_free_sgd),
    _without_empty_warmup(optax.contrib.schedule_free_adamw),
)


Update = Callable[..., tuple[Any, Any]]
"""The `update` function of an optax transformation."""

_MOMENT_FIELDS: dict[type, tuple[str, str]] = {
    optax.ScaleByAdamState: ("mu", "nu"),
    optax.ScaleByAmsgradState: ("mu", "nu"),
    optax.contrib.ScaleByAdemamixState: ("m1", "nu"),
    optax.contrib.DAdaptAdamWState: ("exp_avg", "exp_avg_sq"),
    optax.contrib.MomoAdamState: ("exp_avg", "exp_avg_sq"),
    optax.contrib.ProdigyState: ("exp_avg", "exp_avg_sq"),
}
"""For each class of state, the fields that hold Adam's first and second moment."""


def within_adam_bound(update: Update, b1: jax.Array | float, b2: jax.Array | float) -> Update:
    """Wraps an update with Adam's moments, so that its steps keep their usual bound when those are stored coarsely.

    Among the lowest int8 codes, rounding errors add up until a second moment may be a hundredth of its true value. The
    first moment gives that away, since no gradients could have made both. The second is then raised until they could.
    """
    # Two bounds on the squared step, mean² / mean square. The first holds for any gradients, by Cauchy-Schwarz. The
    # second is the step of a lone gradient among zeros (Kingma and Ba 2015, section 2.1).
    strict_bound = (1 - b1) ** 2 * b2 / jnp.maximum((1 - b2) * (b2 - b1 * b1), 1e-30)
    lone_bound = (1 - b1) ** 2 / jnp.maximum(1 - b2, 1e-30)
    # At the default decays they are 53 and 10. Real gradients seldom come between the two, and rounding errors do.
    bound = jnp.clip(strict_bound, 1, jnp.maximum(lone_bound, 10))

    def raise_second_moments(state: Any, grads: optax.Updates) -> Any:
        count = optax.safe_increment(state.count)
        # The bound, with both bias corrections, as the least ratio of the new second moment to the squared first.
        min_ratio = (1 - b2**count) / ((1 - b1**count) ** 2 * bound)
        if hasattr(state, "estim_lr"):  # Prodigy and D-Adapt scale the gradients, so only the old moments are compared
            grads = optax.tree.zeros_like(grads)

        def raise_one(grad: jax.Array, mu: jax.Array, nu: jax.Array) -> jax.Array:
            new_mu = b1 * mu + (1 - b1) * grad
            # The update will compute b2 * nu + (1 - b2) * grad². This is the least that its first term may be.
            min_decayed_nu = min_ratio * new_mu**2 - (1 - b2) * grad**2
            return jnp.where(min_decayed_nu > b2 * nu, min_decayed_nu / jnp.maximum(b2, 1e-3), nu)

        mu_field, nu_field = _MOMENT_FIELDS[type(state)]
        raised_nu = jax.tree.map(raise_one, grads, getattr(state, mu_field), getattr(state, nu_field))
        return state._replace(**{nu_field: raised_nu})

    return _with_corrected_moments(update, raise_second_moments)


def within_adamax_bound(update: Update, b1: jax.Array | float) -> Update:
    """Wraps Adamax's update, so that no step exceeds the learning rate when the moments are stored coarsely.

    Adamax divides the mean gradient by `nu`, the largest one. No mean exceeds that, so `nu` is raised to the mean.
    """

    def raise_maxima(state: Any, grads: optax.Updates) -> Any:
        bias_correction = 1 - b1 ** optax.safe_increment(state.count)

        def raise_one(grad: jax.Array, mu: jax.Array, nu: jax.Array) -> jax.Array:
            mean = (b1 * mu + (1 - b1) * grad) / bias_correction
            return jnp.maximum(nu, abs(mean))

        return state._replace(nu=jax.tree.map(raise_one, grads, state.mu, state.nu))

    return _with_corrected_moments(update, raise_maxima)


def _with_corrected_moments(update: Update, correct: Callable[[Any, optax.Updates], Any]) -> Update:
    """Returns an update that first applies `correct(node, grads)` to each node of its state with Adam's moments."""

    def has_moments(node: object) -> bool:
        return type(node) in _MOMENT_FIELDS

    def corrected(grads: optax.Updates, state: Any, params: optax.Params | None = None) -> tuple[Any, Any]:
        state = jax.tree.map(
            lambda node: correct(node, grads) if has_moments(node) else node, state, is_leaf=has_moments
        )
        return update(grads, state, params)

    return corrected


def with_noise_from(key: jax.Array, state: optax.OptState) -> optax.OptState:
    """Mixes a PRNG key into the state of `add_noise`, which otherwise draws from the config's seed alone."""

    def is_noise_state(node: object) -> bool:
        return isinstance(node, optax.AddNoiseState)

    def reseed(node: Any) -> Any:
        if not is_noise_state(node):
            return node
        bits = jax.random.bits(key, dtype=jnp.uint32)
        return node._replace(rng_key=jax.random.fold_in(node.rng_key, bits))

    result: optax.OptState = jax.tree.map(reseed, state, is_leaf=is_noise_state)
    return result
