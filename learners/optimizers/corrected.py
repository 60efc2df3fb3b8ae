"""optax's factories, where one gives a wrong value at an edge or wastes memory.

Each keeps its name, its arguments and its state.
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
    """Ends at exactly `end_value`. Under `jit`, optax's overshoots by a rounding error, and a root of that is NaN."""
    # With no steps to take, optax's stays at its first value for good.
    during = optax.polynomial_schedule(init_value, end_value, power, max(transition_steps, 1), transition_begin)
    return lambda count: jnp.where(count - transition_begin >= transition_steps, end_value, during(count))


def linear_schedule(
    init_value: float, end_value: float, transition_steps: int, transition_begin: int = 0
) -> optax.Schedule:
    return polynomial_schedule(init_value, end_value, 1, transition_steps, transition_begin)


def warmup_constant_schedule(init_value: float, peak_value: float, warmup_steps: int) -> optax.Schedule:
    return linear_schedule(init_value, peak_value, warmup_steps)


def _without_empty_warmup(factory: Callable[..., optax.GradientTransformation]) -> Callable[..., Any]:
    """With `warmup_steps=0`, optax's would stay at a rate of 0."""

    @functools.wraps(factory)
    def corrected(**arguments: Any) -> optax.GradientTransformation:
        return factory(**arguments | {"warmup_steps": arguments.get("warmup_steps") or None})

    return corrected


@functools.wraps(optax.contrib.reduce_on_plateau)
def reduce_on_plateau(*, rtol: float = 1e-4, **arguments: Any) -> optax.GradientTransformationExtraArgs:
    # optax's asks for a loss below (1 - rtol) * best, which for a negative best is no improvement at all.
    inner = optax.contrib.reduce_on_plateau(rtol=rtol, **arguments)

    def update(
        updates: optax.Updates, state: Any, params: optax.Params | None = None, *, value: ArrayLike, **_: object
    ) -> Any:
        best: jax.Array = state.best_value
        stand_in = jnp.where(best < 0, best * (1 + rtol) / max(1 - rtol, 1e-9), best)
        new: Any
        updates, new = inner.update(updates, state._replace(best_value=stand_in), params, value=value)
        return updates, new._replace(best_value=jnp.where(new.best_value == stand_in, best, new.best_value))

    return optax.GradientTransformationExtraArgs(inner.init, update)  # type: ignore[arg-type]


@functools.wraps(optax.contrib.mechanize)
def mechanize(**arguments: Any) -> optax.GradientTransformationExtraArgs:
    # optax's takes its starting point in a branch, which copies it on every step. It reads its count for that alone.
    inner = optax.with_extra_args_support(optax.contrib.mechanize(**arguments))

    def update(updates: optax.Updates, state: Any, params: optax.Params, **keywords: Any) -> Any:
        started = state._replace(
            count=jnp.ones_like(state.count), x0=optax.tree.where(state.count == 0, params, state.x0)
        )
        new: Any
        updates, new = inner.update(updates, started, params, **keywords)
        return updates, new._replace(count=optax.safe_increment(state.count))

    return optax.GradientTransformationExtraArgs(inner.init, update)  # type: ignore[arg-type]


SCHEDULES = (polynomial_schedule, linear_schedule, warmup_constant_schedule)
OPTIMIZERS = (
    mechanize,
    reduce_on_plateau,
    _without_empty_warmup(optax.contrib.schedule_free_sgd),
    _without_empty_warmup(optax.contrib.schedule_free_adamw),
)


Update = Callable[..., tuple[Any, Any]]
_MOMENTS: dict[type, tuple[str, str]] = {
    optax.ScaleByAdamState: ("mu", "nu"),
    optax.ScaleByAmsgradState: ("mu", "nu"),
    optax.contrib.ScaleByAdemamixState: ("m1", "nu"),
    optax.contrib.DAdaptAdamWState: ("exp_avg", "exp_avg_sq"),
    optax.contrib.MomoAdamState: ("exp_avg", "exp_avg_sq"),
    optax.contrib.ProdigyState: ("exp_avg", "exp_avg_sq"),
}
"""The fields that hold Adam's two moments."""


def within_adam_bound(update: Update, b1: jax.Array | float, b2: jax.Array | float) -> Update:
    """Holds an update with the moments of Adam to its usual bound, when the moments are stored coarsely.

    Among the lowest int8 codes, rounding errors add up until a second moment may be a hundredth of its true value. The
    first moment gives that away, since no gradients could have made both. The second is then raised until they could.
    """
    # Squared bounds: for any gradients, by Cauchy-Schwarz, and for a lone one (Kingma and Ba 2015, section 2.1).
    exact = (1 - b1) ** 2 * b2 / jnp.maximum((1 - b2) * (b2 - b1 * b1), 1e-30)
    lone = (1 - b1) ** 2 / jnp.maximum(1 - b2, 1e-30)
    # At the default decays they are 53 and 10. Real gradients seldom come between the two, and rounding errors do.
    bound = jnp.clip(exact, 1, jnp.maximum(lone, 10))

    def raised(adam: Any, grads: optax.Updates) -> Any:
        count = optax.safe_increment(adam.count)
        factor = (1 - b2**count) / ((1 - b1**count) ** 2 * bound)
        first, second = _MOMENTS[type(adam)]
        if hasattr(adam, "estim_lr"):  # Prodigy and D-Adapt scale the gradients, so only the old moments are compared
            grads = optax.tree.zeros_like(grads)

        def one(grad: jax.Array, mu: jax.Array, nu: jax.Array) -> jax.Array:
            needed = factor * (b1 * mu + (1 - b1) * grad) ** 2 - (1 - b2) * grad**2
            return jnp.where(needed > b2 * nu, needed / jnp.maximum(b2, 1e-3), nu)

        return adam._replace(**{second: jax.tree.map(one, grads, getattr(adam, first), getattr(adam, second))})

    return _preceded_by(raised, update)


def within_adamax_bound(update: Update, b1: jax.Array | float) -> Update:
    """Holds Adamax's steps to its rate, when the moments are stored coarsely: no mean exceeds the largest gradient."""

    def raised(adamax: Any, grads: optax.Updates) -> Any:
        bias_correction = 1 - b1 ** optax.safe_increment(adamax.count)

        def one(grad: jax.Array, mu: jax.Array, nu: jax.Array) -> jax.Array:
            mean = (b1 * mu + (1 - b1) * grad) / bias_correction
            return jnp.maximum(nu, abs(mean))

        return adamax._replace(nu=jax.tree.map(one, grads, adamax.mu, adamax.nu))

    return _preceded_by(raised, update)


def _preceded_by(correct: Callable[[Any, optax.Updates], Any], update: Update) -> Update:
    """An update that first corrects the part of its state that holds Adam's two moments."""

    def has_moments(node: object) -> bool:
        return type(node) in _MOMENTS

    def corrected(grads: optax.Updates, state: Any, params: optax.Params | None = None) -> tuple[Any, Any]:
        state = jax.tree.map(lambda x: correct(x, grads) if has_moments(x) else x, state, is_leaf=has_moments)
        return update(grads, state, params)

    return corrected


def with_noise_from(key: jax.Array, state: optax.OptState) -> optax.OptState:
    """Mixes a key into the state of `add_noise`, which otherwise draws from the config's seed alone."""

    def is_noise(node: object) -> bool:
        return isinstance(node, optax.AddNoiseState)

    def mixed(noise: Any) -> Any:
        return noise._replace(rng_key=jax.random.fold_in(noise.rng_key, jax.random.bits(key, dtype=jnp.uint32)))

    result: optax.OptState = jax.tree.map(lambda x: mixed(x) if is_noise(x) else x, state, is_leaf=is_noise)
    return result
