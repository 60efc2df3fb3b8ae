"""The mathematics of K-FAC (Martens and Grosse 2015): Kronecker factors, their eigenpairs, and the natural gradient.

K-FAC approximates a layer's curvature by the Kronecker product of two small matrices, its factors. A is the mean of
a aᵀ over the layer's inputs a, and G is that of d dᵀ over the gradients d at its outputs.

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
    """The sizes of a layer's factors."""

    stack: tuple[int, ...]
    """The number of layers in a span, or () for a single layer."""
    inputs: int
    """The number of rows of A."""
    outputs: int
    """The number of rows of G."""


class Moments(NamedTuple):
    """A layer's statistics from one batch. They are sums, so that several calls of the layer add up."""

    inputs: jax.Array
    """Σ a aᵀ over the rows of the layer's input."""
    outputs: jax.Array
    """N Σ d dᵀ, where d is the gradient at the output of a loss that is a mean over N."""
    rows: jax.Array
    """The number of rows in the sums. It is 0 if the layer was not called."""


class Factor(NamedTuple):
    """The running estimate of A or G, and its eigenpairs as of the last decomposition."""

    matrix: jax.Array
    vectors: jax.Array
    values: jax.Array


class Layer(NamedTuple):
    """The state of one layer."""

    seen: jax.Array
    """Whether the layer has ever been called, so that its factors hold an estimate."""
    inputs: Factor
    outputs: Factor


class KfacState(NamedTuple):
    factor_age: jax.Array
    """The number of updates since the factors were last estimated, that update included; 0 before the first."""
    inverse_age: jax.Array
    """The same number for the last decomposition."""
    layers: dict[str, Layer]


class Settings(NamedTuple):
    """The hyperparameters at one step."""

    damping: ArrayLike
    factor_decay: ArrayLike
    factor_period: jax.Array
    inverse_period: jax.Array
    kl_clip: ArrayLike | None


def no_moments(sizes: Sizes) -> Moments:
    """Returns the moments of a layer that was not called: all zeros."""
    return Moments(
        inputs=jnp.zeros((*sizes.stack, sizes.inputs, sizes.inputs), jnp.float32),
        outputs=jnp.zeros((*sizes.stack, sizes.outputs, sizes.outputs), jnp.float32),
        rows=jnp.zeros(sizes.stack, jnp.float32),
    )


def init(sizes: Mapping[str, Sizes]) -> KfacState:
    """Returns the first state for layers of these sizes, by their paths."""
    layers = {}
    for path, (stack, inputs, outputs) in sizes.items():
        layers[path] = Layer(jnp.zeros(stack, bool), _zero_factor(stack, inputs), _zero_factor(stack, outputs))
    return KfacState(factor_age=jnp.zeros((), jnp.int32), inverse_age=jnp.zeros((), jnp.int32), layers=layers)


def _zero_factor(stack: tuple[int, ...], size: int) -> Factor:
    zeros = jnp.zeros((*stack, size, size), jnp.float32)
    identity = jnp.broadcast_to(jnp.eye(size, dtype=jnp.float32), zeros.shape)
    return Factor(matrix=zeros, vectors=identity, values=zeros[..., 0])


def is_due(age: jax.Array, period: jax.Array) -> jax.Array:
    """Returns whether periodic work is due: on the first update, and whenever its period is over."""
    return (age == 0) | (age >= period)


def refresh(state: KfacState, moments: Mapping[str, Moments], now: Settings) -> KfacState:
    """Blends the batch's moments into the factors, and decomposes the factors, each only if it is due."""

    def estimate(layers: dict[str, Layer]) -> dict[str, Layer]:
        return {path: _estimate(layer, moments[path], now.factor_decay) for path, layer in layers.items()}

    should_estimate = is_due(state.factor_age, now.factor_period)
    should_decompose = is_due(state.inverse_age, now.inverse_period)
    layers = jax.lax.cond(should_estimate, estimate, lambda unchanged: unchanged, state.layers)
    layers = jax.lax.cond(should_decompose, _decompose, lambda unchanged: unchanged, layers)
    return KfacState(
        factor_age=jnp.where(should_estimate, 0, state.factor_age) + 1,
        inverse_age=jnp.where(should_decompose, 0, state.inverse_age) + 1,
        layers=layers,
    )


def _estimate(layer: Layer, moments: Moments, decay: ArrayLike) -> Layer:
    """Moves a layer's factors towards the moments of one batch."""
    was_called = moments.rows > 0
    # The first batch replaces the zeros outright, and a layer that was not called keeps its factors.
    rate_if_called = jnp.where(layer.seen, 1 - decay, 1.0)
    rate = jnp.where(was_called, rate_if_called, 0.0)[..., None, None]

    def blend(factor: Factor, batch_matrix: jax.Array) -> Factor:
        return factor._replace(matrix=(1 - rate) * factor.matrix + rate * batch_matrix)

    mean_inputs = moments.inputs / jnp.maximum(moments.rows, 1)[..., None, None]
    return Layer(layer.seen | was_called, blend(layer.inputs, mean_inputs), blend(layer.outputs, moments.outputs))


def _decompose(layers: dict[str, Layer]) -> dict[str, Layer]:
    """Computes the eigenpairs of every factor anew."""
    factors = [factor for layer in layers.values() for factor in (layer.inputs, layer.outputs)]
    stacks = [factor.matrix.reshape(-1, *factor.matrix.shape[-2:]) for factor in factors]
    eigenpairs = iter(spread_in_one_loop(_packed_eigenpairs, stacks, [REPLICATED] * len(stacks)))

    new_layers = {}
    for path, layer in layers.items():
        inputs = _with_eigenpairs(layer.inputs, next(eigenpairs))
        outputs = _with_eigenpairs(layer.outputs, next(eigenpairs))
        new_layers[path] = Layer(layer.seen, inputs, outputs)
    return new_layers


def _packed_eigenpairs(matrix: jax.Array) -> jax.Array:
    """Returns the eigenvectors with the eigenvalues as one more row, since `spread_in_one_loop` takes one result."""
    values, vectors = decompositions.eigh(matrix)
    return jnp.concatenate([vectors, values[None]])


def _with_eigenpairs(factor: Factor, packed: jax.Array) -> Factor:
    """Stores a stack of results of `_packed_eigenpairs` in their factor."""
    packed = packed.reshape(*factor.matrix.shape[:-2], *packed.shape[1:])
    # Should a solver fail all the same, stale eigenpairs are better than NaN weights.
    stale = jnp.concatenate([factor.vectors, factor.values[..., None, :]], axis=-2)
    is_finite = jnp.all(jnp.isfinite(packed), axis=(-2, -1), keepdims=True)
    packed = jnp.where(is_finite, packed, stale)
    return Factor(factor.matrix, vectors=packed[..., :-1, :], values=packed[..., -1, :])


def precondition(state: KfacState, grads: dict[str, jax.Array], now: Settings, rate: ArrayLike) -> dict[str, jax.Array]:
    """Returns the natural gradient for each layer's gradient, a matrix of inputs by outputs.

    With `kl_clip`, all are scaled down together, so that a step at the learning rate `rate` keeps within that bound.
    """
    natural_grads = {path: _natural_gradient(state.layers[path], grad, now.damping) for path, grad in grads.items()}
    if now.kl_clip is None:
        return natural_grads

    inner_product = sum(jnp.sum(natural_grads[path] * grad) for path, grad in grads.items())
    kl_estimate = jnp.abs(rate**2 * inner_product)
    is_over = kl_estimate > now.kl_clip
    # Selecting before the division keeps an estimate of 0 out of the denominator.
    scale = jnp.sqrt(jnp.where(is_over, now.kl_clip, 1.0) / jnp.where(is_over, kl_estimate, 1.0))
    return {path: scale * grad for path, grad in natural_grads.items()}


def _natural_gradient(layer: Layer, grad: jax.Array, damping: ArrayLike) -> jax.Array:
    """Divides a gradient by the damped curvature, in the eigenbases of A and G, where the curvature is diagonal."""
    curvature = layer.inputs.values[..., :, None] * layer.outputs.values[..., None, :] + damping
    rotated = matmul(matmul(layer.inputs.vectors.mT, grad), layer.outputs.vectors)
    return matmul(matmul(layer.inputs.vectors, rotated / curvature), layer.outputs.vectors.mT)
