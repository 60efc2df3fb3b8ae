"""The mathematics of K-FAC (Martens and Grosse 2015): Kronecker factors, their eigenpairs, and the natural gradient.

For a span of layers in a stack, every array has one more axis, which comes first.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from learners.optimizers import decompositions
from learners.optimizers.decompositions import matmul
from learners.optimizers.spread import REPLICATED, spread_in_one_loop


class Sizes(NamedTuple):
    stack: tuple[int, ...]
    """The number of layers in a span, or nothing."""
    inputs: int
    """The rows of A."""
    outputs: int
    """The rows of G."""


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


def no_moments(sizes: Sizes) -> Moments:
    shapes = (sizes.inputs, sizes.inputs), (sizes.outputs, sizes.outputs), ()
    return Moments(*(jnp.zeros(sizes.stack + shape, jnp.float32) for shape in shapes))


def init(sizes: Mapping[str, Sizes]) -> KfacState:
    def factor(stack: tuple[int, ...], size: int) -> Factor:
        zeros = jnp.zeros((*stack, size, size), jnp.float32)
        return Factor(zeros, jnp.broadcast_to(jnp.eye(size, dtype=jnp.float32), zeros.shape), zeros[..., 0])

    layers = {
        path: Layer(jnp.zeros(stack, bool), factor(stack, inputs), factor(stack, outputs))
        for path, (stack, inputs, outputs) in sizes.items()
    }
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
    rate = jnp.where(called, jnp.where(layer.seen, 1 - decay, 1.0), 0.0)[..., None, None]

    def blend(factor: Factor, batch: jax.Array) -> Factor:
        return factor._replace(matrix=(1 - rate) * factor.matrix + rate * batch)

    inputs = moments.inputs / jnp.maximum(moments.rows, 1)[..., None, None]
    return Layer(layer.seen | called, blend(layer.inputs, inputs), blend(layer.outputs, moments.outputs))


def _eigenpairs(matrix: jax.Array) -> jax.Array:
    """The eigenvectors, with the eigenvalues in one more row."""
    values, vectors = decompositions.eigh(matrix)
    return jnp.concatenate([vectors, values[None]])


def _decompose(layers: dict[str, Layer]) -> dict[str, Layer]:
    def with_pairs(factor: Factor, pairs: jax.Array) -> Factor:
        pairs = pairs.reshape(*factor.matrix.shape[:-2], *pairs.shape[1:])
        # Should a solver fail all the same, stale eigenpairs are better than NaN weights.
        stale = jnp.concatenate([factor.vectors, factor.values[..., None, :]], axis=-2)
        pairs = jnp.where(jnp.all(jnp.isfinite(pairs), axis=(-2, -1), keepdims=True), pairs, stale)
        return Factor(factor.matrix, pairs[..., :-1, :], pairs[..., -1, :])

    factors = [factor for layer in layers.values() for factor in (layer.inputs, layer.outputs)]
    stacks = [factor.matrix.reshape(-1, *factor.matrix.shape[-2:]) for factor in factors]
    fresh = map(with_pairs, factors, spread_in_one_loop(_eigenpairs, stacks, [REPLICATED] * len(stacks)))
    return {path: Layer(layer.seen, next(fresh), next(fresh)) for path, layer in layers.items()}


def precondition(state: KfacState, grads: dict[str, jax.Array], now: Settings, rate: ArrayLike) -> dict[str, jax.Array]:
    """Qa [(Qaᵀ ∇ Qg) / (da dgᵀ + damping)] Qgᵀ for each layer's gradient ∇ (inputs by outputs), then `kl_clip`."""
    natural = {}
    for path, grad in grads.items():
        _, a, g = state.layers[path]
        curvature = a.values[..., :, None] * g.values[..., None, :] + now.damping
        rotated = matmul(matmul(a.vectors.mT, grad), g.vectors) / curvature
        natural[path] = matmul(matmul(a.vectors, rotated), g.vectors.mT)
    if now.kl_clip is None:
        return natural
    change = jnp.abs(rate**2 * sum(jnp.sum(natural[path] * grad) for path, grad in grads.items()))
    over = change > now.kl_clip
    scale = jnp.sqrt(jnp.where(over, now.kl_clip, 1.0) / jnp.where(over, change, 1.0))
    return {path: scale * grad for path, grad in natural.items()}
