"""Moments in one byte each, with a float32 scale for each row.

A row runs along the last axis of a layer, and its scale is its largest size. A signed moment is
`scale * (code / 127)**4` with the code's sign, and a second moment `scale * (code / 255)**8`. So neighbouring codes are
3% apart at the top, and still tell apart gradients that are a million times smaller than their row's largest.
Rows need no reshape. The blocks that GPU libraries use would have a TPU copy every array.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from learners.core.plan import Leaf, PyTree, Shape
from learners.core.storing import rounding
from learners.optimizers.roles import Role

CODE_TYPES: dict[Role | None, np.dtype] = {"moment": np.dtype("int8"), "second_moment": np.dtype("uint8")}

# Below this code, the square roots of neighbouring second moments would be more than 1.6 times apart, and rounding down
# would make an update that much larger. Smaller ones, under 1e-12 of their row's largest, are raised to it.
_LEAST_SECOND_MOMENT = 8


class Quantized(NamedTuple):
    codes: jax.Array
    scale: jax.Array
    """It lacks the axis of the rows. The axis of a run's layers comes first."""


def is_quantized(node: object) -> bool:
    return isinstance(node, Quantized)


def without_scales(state: PyTree) -> PyTree:
    """With the structure that the state's owner knows."""
    return jax.tree.map(lambda node: node.codes if is_quantized(node) else node, state, is_leaf=is_quantized)


def saves_bytes(leaf: Leaf, shape: Shape) -> bool:
    """Whether this is a moment for each element of a matrix. A single column is a vector."""
    return shape == leaf.shape and leaf.size > 0 and len(leaf.layer_shape) > 1 and leaf.layer_shape[-1] > 1


def scale_axes(ndim: int, layer_axis: int | None) -> tuple[int, ...]:
    """For each axis of the scale, that of the codes."""
    of_layer = tuple(axis for axis in range(ndim) if axis != layer_axis)
    return of_layer[:-1] if layer_axis is None else (layer_axis, *of_layer[:-1])


def encode(values: jax.Array, dtype: np.dtype, layer_axis: int | None, bits: jax.Array | None = None) -> Quantized:
    """With random bits it rounds stochastically, and else to the nearest."""
    values, top = jax.lax.stop_gradient(values).astype(jnp.float32), np.iinfo(dtype).max
    is_signed, kept = dtype == np.int8, scale_axes(values.ndim, layer_axis)
    sizes = jnp.abs(values) if is_signed else jnp.maximum(values, 0)
    (row,) = set(range(values.ndim)) - set(kept)
    scale = jnp.max(sizes, row, keepdims=True)
    shares = sizes / jnp.where(scale > 0, scale, 1)

    root = jnp.sqrt(jnp.sqrt(shares)) if is_signed else jnp.sqrt(jnp.sqrt(jnp.sqrt(shares)))
    below = jnp.minimum(jnp.floor(root * top), top - 1)
    # The chance follows from the values and not from their roots, which would be biased.
    low, high = _share(below, dtype), _share(below + 1, dtype)
    codes = below + (shares - low > (high - low) * (0.5 if bits is None else rounding.as_fraction(bits)))
    if is_signed:
        codes = jnp.where(values < 0, -codes, codes)
    else:
        codes = jnp.where(sizes > 0, jnp.maximum(codes, _LEAST_SECOND_MOMENT), 0)
    return Quantized(codes.astype(dtype), jnp.squeeze(jnp.transpose(scale, (*kept, row)), -1))


@functools.partial(jax.jit, static_argnums=(1, 2))
def encode_constant(values: jax.Array, dtype: np.dtype, layer_axis: int | None) -> Quantized:
    """Hides the values from XLA, which would find their scales while it compiles, at seconds for each matrix."""
    return encode(values + jax.lax.optimization_barrier(jnp.zeros((), values.dtype)), dtype, layer_axis)


def decode(stored: Quantized, layer_axis: int | None) -> jax.Array:
    codes, kept = stored.codes.astype(jnp.float32), scale_axes(stored.codes.ndim, layer_axis)
    scale = jax.lax.broadcast_in_dim(jnp.transpose(stored.scale, np.argsort(kept).tolist()), codes.shape, sorted(kept))
    return scale * _share(codes, stored.codes.dtype)


def _share(codes: jax.Array, dtype: np.dtype) -> jax.Array:
    """Of the scale."""
    root = codes * np.float32(1 / np.iinfo(dtype).max)
    square = root * root
    if dtype == np.int8:
        return square * root * jnp.abs(root)
    return jnp.square(square * square)
