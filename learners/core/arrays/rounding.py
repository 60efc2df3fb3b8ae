"""Rounds float32 values to narrow types, for the cases in which rounding to the nearest number goes wrong.

Rounding to the nearest drops every change that is below half the gap between two numbers, however often it is made.
Stochastic rounding goes up or down at random instead, with chances that make the result right on average.
"""

import functools
import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from learners.core.plan import LeafSpec, Shape, label, with_axis

_RANDOM_BITS = 16
_FLOAT32_MANTISSA_BITS = 23
_FLOAT16_SMALLEST_NORMAL = 2.0**-14
_FLOAT16_SMALLEST_SUBNORMAL = 2.0**-24


def random_bits(leaf: LeafSpec, name: str, shape: Shape, step: jax.Array) -> jax.Array:
    """Returns 16 random bits for each element of one of a leaf's arrays. Each `name` gives other bits.

    The bits are a hash of the step, the layer's path and the element's position in the layer. So the state needs no
    PRNG key, each device computes its own shard, and a stack gets the bits that its layers would get if unrolled.
    """
    path_hashes = np.array([zlib.crc32(label(layer.key).encode()) for layer in leaf.members], np.uint32)
    step_hash = _hash(step.astype(jnp.uint32)[None])
    layer_seeds = _hash(step_hash + path_hashes)

    axes_of_one_layer = list(range(len(shape)))
    if leaf.layers:
        layer_axis = axes_of_one_layer.pop(leaf.axis_in(shape))
        seeds = layer_seeds.reshape(with_axis((1,) * (len(shape) - 1), layer_axis, -1))
    else:
        seeds = layer_seeds[0]

    # Each element's counter is its layer's seed plus its row-major position in the layer.
    counters = jnp.broadcast_to(seeds, shape)
    for index, axis in enumerate(axes_of_one_layer):
        stride = math.prod(shape[later_axis] for later_axis in axes_of_one_layer[index + 1 :])
        counters += lax.broadcasted_iota(jnp.uint32, shape, axis) * np.uint32(stride % 2**32)

    # The name enters last, so that the compiler shares all work up to here between the weights and the moments.
    # An odd multiplier loses no bits, and the high bits of the product are the best mixed.
    name_multiplier = np.uint32(zlib.crc32(name.encode()) | 1)
    return (_hash(counters) * name_multiplier) >> (32 - _RANDOM_BITS)


def _hash(words: jax.Array) -> jax.Array:
    """Applies the integer hash lowbias32, with the constants that Chris Wellons found."""
    words = (words ^ (words >> 16)) * np.uint32(0x7FEB352D)
    words = (words ^ (words >> 15)) * np.uint32(0x846CA68B)
    return words ^ (words >> 16)


def as_fraction(bits: jax.Array) -> jax.Array:
    """Turns random bits into a uniform number between 0 and 1.

    It keeps half a step clear of both ends, so that a float32 error cannot move a value that needs no rounding.
    """
    return (bits.astype(jnp.int32).astype(jnp.float32) + 0.5) * 2.0**-_RANDOM_BITS


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def round_stochastically(values: jax.Array, dtype: np.dtype, bits: jax.Array) -> jax.Array:
    """Rounds float32 values at random to a narrower floating-point type. The derivative is that of a cast."""
    info = jnp.finfo(dtype)
    rounded = _round_mantissa(values, info.nmant, bits)
    # A type with a shorter exponent has subnormal numbers where float32 has normal ones. They are evenly spaced, so
    # cutting off a fixed number of bits does not hit them.
    if info.minexp > jnp.finfo(jnp.float32).minexp:
        magnitudes = _round_magnitude(values, float(info.smallest_subnormal), bits)
        is_subnormal = jnp.abs(values) < float(info.smallest_normal)
        rounded = jnp.where(is_subnormal, jnp.copysign(magnitudes, values), rounded)
    # NaNs, infinities and values that overflow are left to the cast.
    is_in_range = jnp.abs(values) <= float(info.max)
    return jnp.where(is_in_range, rounded, values).astype(dtype)


@round_stochastically.defjvp
def _differentiate_as_cast(
    dtype: np.dtype, primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    values, bits = primals
    values_tangent, _ = tangents
    return round_stochastically(values, dtype, bits), values_tangent.astype(dtype)


def _round_mantissa(values: jax.Array, kept_bits: int, bits: jax.Array) -> jax.Array:
    """Adds noise to the low bits of each float32 mantissa, and then clears those bits.

    The larger the low bits were, the likelier is a carry out of them. A carry rounds the magnitude up, also into the
    next exponent.
    """
    dropped_bits = _FLOAT32_MANTISSA_BITS - kept_bits
    shift = dropped_bits - _RANDOM_BITS
    noise = bits << shift if shift >= 0 else bits >> -shift
    noisy = lax.bitcast_convert_type(values, jnp.uint32) + noise
    high_bits_mask = np.uint32(2**32 - 2**dropped_bits)
    return lax.bitcast_convert_type(noisy & high_bits_mask, jnp.float32)


def _round_magnitude(values: jax.Array, spacing: float, bits: jax.Array) -> jax.Array:
    """Rounds the magnitude of each value at random to a multiple of `spacing`."""
    below = jnp.floor(jnp.abs(values) / spacing)
    rounds_up = as_fraction(bits) < jnp.abs(values) / spacing - below
    return (below + rounds_up) * spacing


def truncate_subnormals(moment: jax.Array) -> jax.Array:
    """Rounds the elements that would be subnormal in float16 towards zero.

    Rounded to the nearest, a moment would stop decaying at 2e-7, while the second moment that divides it goes on.
    """
    is_subnormal = jnp.abs(moment) < _FLOAT16_SMALLEST_NORMAL
    spacing = _FLOAT16_SMALLEST_SUBNORMAL
    truncated = jnp.trunc(moment.astype(jnp.float32) / spacing) * spacing
    return jnp.where(is_subnormal, truncated, moment)


def inwards(bound: jax.Array, dtype: np.dtype, direction: jax.typing.ArrayLike) -> jax.Array:
    """Moves a bound to the nearest number at or inside it that a narrow type can hold exactly.

    A value that is clipped to the result cannot cross the bound when it is rounded. `direction` points inside: it is
    +1 for a lower bound and -1 for an upper one.
    """
    largest = float(jnp.finfo(dtype).max)  # some float8 types have no infinity, and would turn more into a NaN
    in_range = jnp.clip(lax.stop_gradient(bound), -largest, largest)
    # Without the barrier, XLA may drop a cast to a narrow type that is followed by a cast back.
    nearest = lax.optimization_barrier(in_range.astype(dtype))
    is_outside = direction * (bound - nearest.astype(bound.dtype)) > 0
    next_inside = jnp.nextafter(nearest, jnp.array(direction * largest, dtype))
    inside = jnp.where(is_outside, next_inside, nearest)
    # Added as a constant correction, so that the result keeps the bound's derivative.
    correction = jnp.where(jnp.isfinite(bound), inside.astype(bound.dtype) - bound, 0)
    return bound + lax.stop_gradient(correction)
