"""Stochastic rounding: up or down at random, with chances that make the result right on average."""

import functools
import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from learners.core.plan import LeafSpec, Shape, label, with_axis

_BITS = 16


def random_bits(leaf: LeafSpec, name: str, shape: Shape, step: jax.Array) -> jax.Array:
    """16 bits for each element of one of a leaf's arrays, which `name` tells from its others.

    They are a hash of the step, the layer's path and the position in the layer. So they need no key in the state, each
    device computes its own shard, and a stack gets those of its unrolled twin.
    """
    layers = np.array([zlib.crc32(label(layer.key).encode()) for layer in leaf.members], np.uint32)
    seeds = _mix(_mix(step.astype(jnp.uint32)[None]) + layers)
    axes = list(range(len(shape)))
    if leaf.layers:
        seeds = seeds.reshape(with_axis((1,) * (len(shape) - 1), axes.pop(leaf.axis_in(shape)), -1))
    counters = jnp.broadcast_to(seeds if leaf.layers else seeds[0], shape)
    for index, axis in enumerate(axes):
        stride = math.prod(shape[later] for later in axes[index + 1 :])
        counters += lax.broadcasted_iota(jnp.uint32, shape, axis) * np.uint32(stride % 2**32)
    # Only this last product differs between the weights and the moments, so the compiler shares the rest.
    return (_mix(counters) * np.uint32(zlib.crc32(name.encode()) | 1)) >> (32 - _BITS)


def _mix(x: jax.Array) -> jax.Array:
    """The integer hash lowbias32, with the constants that Chris Wellons found."""
    x = (x ^ (x >> 16)) * np.uint32(0x7FEB352D)
    x = (x ^ (x >> 15)) * np.uint32(0x846CA68B)
    return x ^ (x >> 16)


def as_fraction(bits: jax.Array) -> jax.Array:
    """Uniform, and clear of both 0 and 1, so that a float32 error cannot move a value that needs no rounding."""
    return (bits.astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-_BITS


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def stochastically(values: jax.Array, dtype: np.dtype, bits: jax.Array) -> jax.Array:
    """Rounds float32 values to a narrower floating-point type. Its derivative is that of a cast."""
    info = jnp.finfo(dtype)
    # A carry out of the bits that are cut off rounds the size up, also into the next exponent.
    cut = 23 - info.nmant
    noise = bits << (cut - _BITS) if cut >= _BITS else bits >> (_BITS - cut)
    raw = (lax.bitcast_convert_type(values, jnp.uint32) + noise) & np.uint32(2**32 - 2**cut)
    rounded = lax.bitcast_convert_type(raw, jnp.float32)
    if info.minexp > jnp.finfo(jnp.float32).minexp:  # its subnormal numbers are evenly spaced
        spacing = float(info.smallest_subnormal)
        below = jnp.floor(jnp.abs(values) / spacing)
        size = (below + (as_fraction(bits) < jnp.abs(values) / spacing - below)) * spacing
        rounded = jnp.where(jnp.abs(values) < float(info.smallest_normal), jnp.copysign(size, values), rounded)
    return jnp.where(jnp.abs(values) <= float(info.max), rounded, values).astype(dtype)


@stochastically.defjvp
def _as_a_cast(
    dtype: np.dtype, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return stochastically(primals[0], dtype, primals[1]), tangents[0].astype(dtype)


def subnormals_towards_zero(moment: jax.Array) -> jax.Array:
    """For float16. Rounded to the nearest, a moment would stop decaying at 2e-7, while its divisor goes on."""
    spacing = 2.0**-24
    return jnp.where(jnp.abs(moment) < 2.0**-14, jnp.trunc(moment.astype(jnp.float32) / spacing) * spacing, moment)


def inwards(bound: jax.Array, dtype: np.dtype, direction: jax.typing.ArrayLike) -> jax.Array:
    """The nearest number of a narrow type at or inside a bound. No rounding crosses that."""
    nearest = lax.optimization_barrier(lax.stop_gradient(bound).astype(dtype))  # or XLA may drop the cast
    is_outside = direction * (bound - nearest) > 0
    inside = jnp.where(is_outside, jnp.nextafter(nearest, jnp.array(direction * np.inf, dtype)), nearest)
    return bound + lax.stop_gradient(jnp.where(jnp.isfinite(bound), inside - bound, 0))
