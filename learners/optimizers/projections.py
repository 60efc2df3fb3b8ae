"""The built-in constraints. Each factory returns a function from a leaf to the nearest one that is allowed."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax

Projection = Callable[[jax.Array], jax.Array]


def clip(min: float = -math.inf, max: float = math.inf) -> Projection:
    return lambda weights: optax.projections.projection_box(weights, min, max)


def max_norm(axis: int | Sequence[int] | None = None, norm: float = 1.0) -> Projection:
    """Shortens the vectors along `axis` that are longer than `norm`. With no axis, the leaf is one vector."""
    return _along(axis, lambda vector: optax.projections.projection_l2_ball(vector, norm))


def unit_norm(axis: int | Sequence[int] | None = None, norm: float = 1.0) -> Projection:
    """Gives the vectors along `axis` the length `norm`. One of zeros has no direction, and stays."""

    def project(vector: jax.Array) -> jax.Array:
        is_zero = jnp.sum(jnp.square(jnp.abs(vector))) < jnp.finfo(vector.dtype).tiny
        return jnp.where(is_zero, vector, optax.projections.projection_l2_sphere(jnp.where(is_zero, 1, vector), norm))

    return _along(axis, project)


def _along(axis: int | Sequence[int] | None, project: Projection) -> Projection:
    axes = [axis] if isinstance(axis, int) else axis

    def along(weights: jax.Array) -> jax.Array:
        if axes is None:
            return project(weights)
        if not all(-weights.ndim <= each < weights.ndim for each in axes):
            raise ValueError(f"it has no axis {axis}")
        others = sorted({*range(weights.ndim)} - {each % weights.ndim for each in axes})
        each_vector = project
        for _ in others:
            each_vector = jax.vmap(each_vector)
        front = range(len(others))
        return jnp.moveaxis(each_vector(jnp.moveaxis(weights, others, front)), front, others)

    return along
