"""Kronecker factors, their eigenpairs, and the preconditioned gradient."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from learners.core.numerics import clip_factor
from learners.optimizers.spread import REPLICATED, spread

# A TPU multiplies float32 in bfloat16 by default, which would drown the small eigenvalues.
matmul = functools.partial(jnp.matmul, precision="highest")


class Moments(NamedTuple):
    """What one batch shows of a layer. Sums, so that several calls of the layer add up."""

    inputs: jax.Array
    """Σ a aᵀ over the rows."""
    outputs: jax.Array
    """N Σ d dᵀ, where d is the gradient at the output of a loss that is a mean over N."""
    rows: jax.Array


class Factor(NamedTuple):
    matrix: jax.Array
    vectors: jax.Array
    values: jax.Array


class Layer(NamedTuple):
    seen: jax.Array
    inputs: Factor
    outputs: Factor


class KfacState(NamedTuple):
    factor_age: jax.Array
    """Updates since the factors were last estimated, that one included; 0 before the first."""
    inverse_age: jax.Array
    layers: dict[str, Layer]


class Settings(NamedTuple):
    """The hyperparameters at one step."""

    damping: ArrayLike
    factor_decay: ArrayLike
    factor_period: jax.Array
    inverse_period: jax.Array
    kl_clip: ArrayLike | None


def no_moments(inputs: int, outputs: int) -> Moments:
    return Moments(*(jnp.zeros(shape, jnp.float32) for shape in ((inputs, inputs), (outputs, outputs), ())))


def init(sizes: Mapping[str, tuple[int, int]]) -> KfacState:
    def factor(size: int) -> Factor:
        return Factor(
            jnp.zeros((size, size), jnp.float32), jnp.eye(size, dtype=jnp.float32), jnp.zeros(size, jnp.float32)
        )

    layers = {path: Layer(jnp.zeros((), bool), factor(a), factor(g)) for path, (a, g) in sizes.items()}
    return KfacState(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), layers)


def is_due(age: jax.Array, period: jax.Array) -> jax.Array:
    return (age == 0) | (age >= period)


def refresh(state: KfacState, moments: Mapping[str, Moments], now: Settings) -> KfacState:
    """Folds in the batch's moments and decomposes the factors, each only if its period is over."""

    def estimate(layers: dict[str, Layer]) -> dict[str, Layer]:
        return {path: _estimate(layer, moments[path], now.factor_decay) for path, layer in layers.items()}

    estimating, decomposing = is_due(state.factor_age, now.factor_period), is_due(state.inverse_age, now.inverse_period)
    layers = jax.lax.cond(estimating, estimate, lambda unchanged: unchanged, state.layers)
    layers = jax.lax.cond(decomposing, _decompose, lambda unchanged: unchanged, layers)
    return KfacState(
        jnp.where(estimating, 0, state.factor_age) + 1, jnp.where(decomposing, 0, state.inverse_age) + 1, layers
    )


def _estimate(layer: Layer, moments: Moments, decay: ArrayLike) -> Layer:
    called = moments.rows > 0
    rate = jnp.where(called, jnp.where(layer.seen, 1 - decay, 1.0), 0.0)

    def blend(factor: Factor, batch: jax.Array) -> Factor:
        return factor._replace(matrix=(1 - rate) * factor.matrix + rate * batch)

    inputs = moments.inputs / jnp.maximum(moments.rows, 1)
    return Layer(layer.seen | called, blend(layer.inputs, inputs), blend(layer.outputs, moments.outputs))


def _eigenpairs(matrix: jax.Array) -> jax.Array:
    """The eigenvectors, with the eigenvalues in one more row."""
    # Scaled and shifted, because eigensolvers lose their way on tiny, singular or all-zero matrices.
    scale = jnp.maximum(jnp.max(jnp.diagonal(matrix)), 1e-30)
    shift = 1e-6
    values, vectors = jnp.linalg.eigh(matrix / scale + shift * jnp.eye(len(matrix), dtype=matrix.dtype))
    return jnp.concatenate([vectors, scale * jnp.maximum(values - shift, 0)[None]])


def _decompose(layers: dict[str, Layer]) -> dict[str, Layer]:
    factors = [factor for layer in layers.values() for factor in (layer.inputs, layer.outputs)]
    pairs = spread(_eigenpairs, [factor.matrix[None] for factor in factors], [REPLICATED] * len(factors))
    # Should a solver fail all the same, stale eigenpairs are better than NaN weights.
    kept = [
        jnp.where(jnp.all(jnp.isfinite(pair)), pair[0], jnp.concatenate([factor.vectors, factor.values[None]]))
        for factor, pair in zip(factors, pairs, strict=True)
    ]
    fresh = (Factor(factor.matrix, pair[:-1], pair[-1]) for factor, pair in zip(factors, kept, strict=True))
    return {path: Layer(layer.seen, next(fresh), next(fresh)) for path, layer in layers.items()}


def precondition(state: KfacState, grads: dict[str, jax.Array], now: Settings, rate: ArrayLike) -> dict[str, jax.Array]:
    """Qa [(Qaᵀ ∇ Qg) / (da dgᵀ + damping)] Qgᵀ for each layer's gradient ∇ (inputs by outputs), then `kl_clip`."""
    natural = {}
    for path, grad in grads.items():
        _, a, g = state.layers[path]
        rotated = matmul(matmul(a.vectors.T, grad), g.vectors) / (jnp.outer(a.values, g.values) + now.damping)
        natural[path] = matmul(matmul(a.vectors, rotated), g.vectors.T)
    if now.kl_clip is None:
        return natural
    change = jnp.abs(rate**2 * sum(jnp.sum(natural[path] * grad) for path, grad in grads.items()))
    scale = jnp.sqrt(clip_factor(change, now.kl_clip))
    return {path: scale * grad for path, grad in natural.items()}
