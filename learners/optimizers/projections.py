"""The built-in constraints. Each factory returns a function from a leaf to the nearest one that is allowed."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax

Projection = Callable[[jax.Array], jax.Array]


def clip(min: float = -math.inf, max: float = math.inf) -> Projection:
    """Keeps each element between `min` and `max`."""
    return lambda param: optax.projections.projection_box(param, min, max)


def max_norm(axis: int | Sequence[int] | None = None, norm: float = 1.0) -> Projection:
    """Shortens the vectors along `axis` that are longer than `norm`. With no axis, the leaf is one vector."""
    return _for_each_vector(axis, lambda vector: optax.projections.projection_l2_ball(vector, norm))


def unit_norm(axis: int | Sequence[int] | None = None, norm: float = 1.0) -> Projection:
    """Gives the vectors along `axis` the length `norm`. A vector of zeros has no direction, and stays as it is."""

    def project(vector: jax.Array) -> jax.Array:
        is_zero = jnp.sum(jnp.square(jnp.abs(vector))) < jnp.finfo(vector.dtype).tiny
        # Projecting zeros would divide by 0, and the NaN would reach the derivative although it is not selected.
        nonzero_vector = jnp.where(is_zero, 1, vector)
        return jnp.where(is_zero, vector, optax.projections.projection_l2_sphere(nonzero_vector, norm))

    return _for_each_vector(axis, project)


def _for_each_vector(axis: int | Sequence[int] | None, project: Projection) -> Projection:
    """Turns the projection of one vector into that of a leaf whose vectors run along these axes."""
    vector_axes = [axis] if isinstance(axis, int) else axis

    def project_leaf(param: jax.Array) -> jax.Array:
        if vector_axes is None:
            return project(param)
        if not all(-param.ndim <= vector_axis < param.ndim for vector_axis in vector_axes):
            raise ValueError(f"it has no axis {axis}")
        batch_axes = sorted(set(range(param.ndim)) - {vector_axis % param.ndim for vector_axis in vector_axes})
        project_batch = project
        for _ in batch_axes:
            project_batch = jax.vmap(project_batch)
        leading_axes = range(len(batch_axes))
        projected = project_batch(jnp.moveaxis(param, batch_axes, leading_axes))
        return jnp.moveaxis(projected, leading_axes, batch_axes)

    return project_leaf
