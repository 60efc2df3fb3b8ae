"""Checksums that are computed where an array lies, and do not depend on how it is sharded."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import lax

from learners.core.placing.arrays import fetch, mesh_of, on_mesh


def checksums(arrays: Iterable[jax.Array]) -> list[int]:
    # A device runs its programs in turn, so at most one offloaded array is on it at a time.
    return [int(value) for value in jax.device_get([_checksum(array) for array in arrays])]


@jax.jit
def _checksum(array: jax.Array) -> jax.Array:
    """The sum, modulo 2³², of each word mixed with its position. The mix is invertible: no flipped bit hides."""
    mesh = mesh_of(array)
    return on_mesh(mesh, _sum, array, out_specs=jax.sharding.PartitionSpec)


def _sum(array: jax.Array) -> jax.Array:
    words = _words(fetch(array))
    stride = 0x9E3779B1
    for axis in reversed(range(words.ndim)):
        words += lax.broadcasted_iota(jnp.uint32, words.shape, axis) * jnp.uint32(stride)
        stride = stride * words.shape[axis] % 2**32
    words = (words ^ (words >> 16)) * jnp.uint32(0x85EBCA6B)
    words = (words ^ (words >> 13)) * jnp.uint32(0xC2B2AE35)  # the constants of MurmurHash3's finalizer
    return jnp.sum(words ^ (words >> 16), dtype=jnp.uint32)


def _words(array: jax.Array) -> jax.Array:
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        array = jnp.stack([array.real, array.imag], axis=-1)
    if array.dtype != bool:
        array = lax.bitcast_convert_type(array, jnp.dtype(f"uint{min(jax.dtypes.itemsize_bits(array.dtype), 32)}"))
    return array.astype(jnp.uint32)
