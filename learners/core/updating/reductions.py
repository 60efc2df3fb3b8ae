"""Combines a loss function's metrics and `aux` over microbatches and replicas."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from learners.core.numerics import Condition, widen
from learners.core.plan import PyTree

Reduction = Literal["mean", "sum", "max", "min", "rows"]
Combine = Callable[[str, Reduction, jax.Array], jax.Array]


@jax.tree_util.register_static
class Modes(tuple[tuple[str, Reduction], ...]):
    """`Loss.reduce`, in a form that passes through JAX's transforms."""


class Reported(NamedTuple):
    metrics: dict[str, jax.Array]
    """`loss` is among them."""
    aux: dict[str, PyTree]
    modes: Modes

    def map(self, combine: Combine) -> "Reported":
        def each(values: Mapping[str, PyTree]) -> dict[str, PyTree]:
            return {name: one(name, tree) for name, tree in values.items()}

        def one(name: str, tree: PyTree) -> PyTree:
            return jax.tree.map(lambda x: combine(name, dict(self.modes).get(name, "mean"), jnp.asarray(x)), tree)

        return Reported(each(self.metrics), each(self.aux), self.modes)


def of_one_pass(_: str, mode: Reduction, value: jax.Array) -> jax.Array:
    """Gives a value the type that it would have after any number of microbatches."""
    if mode == "mean":
        return value.astype(jnp.result_type(widen(value), float))
    return jnp.sum(value[None], axis=0) if mode == "sum" else value  # a sum widens small integers


def over_microbatches(reported: Reported, weights: jax.Array) -> Reported:
    """Each array has one more axis in front, for the microbatches."""

    def combine(_: str, mode: Reduction, values: jax.Array) -> jax.Array:
        if mode == "rows":  # microbatch i took the rows i, i + count, ...
            return values.swapaxes(0, 1).reshape(values.shape[0] * values.shape[1], *values.shape[2:])
        weight = jnp.expand_dims(weights, range(1, values.ndim))
        if mode == "mean":
            return jnp.sum(_masked(weight != 0, mode, weight * values), axis=0) / jnp.sum(weights)
        reduce: Callable[..., jax.Array] = getattr(jnp, mode)
        return reduce(_masked(weight != 0, mode, values), axis=0)

    return reported.map(combine)


def over_replicas(reported: Reported, axes: tuple[str, ...], share: jax.Array | float, counts: Condition) -> Reported:
    """`share` is this replica's weight, relative to that of the average replica."""

    def combine(_: str, mode: Reduction, value: jax.Array) -> jax.Array:
        if mode == "mean":
            return jnp.asarray(lax.pmean(_masked(counts, mode, share * value), axes))
        number = lax.stop_gradient(value.astype(jnp.int32) if value.dtype == bool else value)
        if mode == "rows":
            # Unlike that of `all_gather`, the result of a sum is known to be the same everywhere.
            whole = jnp.zeros_like(number, shape=(lax.axis_size(axes) * len(number), *number.shape[1:]))
            placed = lax.dynamic_update_slice_in_dim(whole, number, lax.axis_index(axes) * len(number), 0)
            return jnp.astype(lax.psum(placed, axes), value.dtype)
        collective = {"sum": lax.psum, "max": lax.pmax, "min": lax.pmin}[mode]
        return jnp.astype(collective(_masked(counts, mode, number), axes), value.dtype)

    return reported.map(combine)


def _masked(counts: Condition, mode: Reduction, value: jax.Array) -> jax.Array:
    """What has weight 0 is often 0 / 0. It gives way to the value that changes no result."""
    if counts is True:
        return value
    if mode == "sum":  # the rows count, whatever the loss makes of them
        return jnp.where(counts | jnp.isfinite(value), value, jnp.zeros_like(value))
    neutral: float = 0
    if mode in ("max", "min") and value.dtype == bool:
        neutral = mode == "min"
    elif mode in ("max", "min") and jnp.issubdtype(value.dtype, jnp.integer):
        neutral = jnp.iinfo(value.dtype).min if mode == "max" else jnp.iinfo(value.dtype).max
    elif mode in ("max", "min"):
        neutral = -jnp.inf if mode == "max" else jnp.inf
    return jnp.where(counts, value, jnp.asarray(neutral, value.dtype))
