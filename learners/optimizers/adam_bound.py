"""Holds Adam's update to its usual bound when the moments are stored coarsely.

Among the lowest int8 codes, rounding errors add up until a second moment may be a hundredth of its true value. The
first moment gives that away, since no gradients could have made both. The second is then raised until they could.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

Update = Callable[..., tuple[Any, Any]]


def kept(update: Update, b1: jax.Array | float, b2: jax.Array | float) -> Update:
    """`update`, for an optimizer whose first step on the gradients is `scale_by_adam`'s."""
    # Squared bounds: for any gradients, by Cauchy-Schwarz, and for a lone one (Kingma and Ba 2015, section 2.1).
    exact = (1 - b1) ** 2 * b2 / jnp.maximum((1 - b2) * (b2 - b1 * b1), 1e-30)
    lone = (1 - b1) ** 2 / jnp.maximum(1 - b2, 1e-30)
    # At the default decays they are 53 and 10. Real gradients seldom come between the two, and rounding errors do.
    bound = jnp.clip(exact, 1, jnp.maximum(lone, 10))

    def raised(adam: Any, grads: optax.Updates) -> Any:
        count = optax.safe_increment(adam.count)
        factor = (1 - b2**count) / ((1 - b1**count) ** 2 * bound)

        def one(grad: jax.Array, mu: jax.Array, nu: jax.Array) -> jax.Array:
            needed = factor * (b1 * mu + (1 - b1) * grad) ** 2 - (1 - b2) * grad**2
            return jnp.where(needed > b2 * nu, needed / jnp.maximum(b2, 1e-3), nu)

        return adam._replace(nu=jax.tree.map(one, grads, adam.mu, adam.nu))

    def bounded(grads: optax.Updates, state: Any, params: optax.Params | None = None) -> tuple[Any, Any]:
        state = jax.tree.map(lambda node: raised(node, grads) if _is_adam(node) else node, state, is_leaf=_is_adam)
        return update(grads, state, params)

    return bounded


def _is_adam(node: object) -> bool:
    return isinstance(node, optax.ScaleByAdamState)
