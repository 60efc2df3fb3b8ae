"""Checksums that are computed where an array lies, and do not depend on how it is sharded.

A checksum is the sum, modulo 2³², of each word mixed with its position. The mix is invertible: no flipped bit hides.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from learners.core.arrays.placing import fetch, mesh_of, run_on_mesh

Array = jax.Array | np.ndarray
A = TypeVar("A", jax.Array, np.ndarray)

_STRIDE = 0x9E3779B1
_BLOCK = 2**16
"""Words that the host mixes at a time. They fit into its cache."""


def checksums(arrays: Iterable[Array]) -> list[int]:
    return start(arrays)()


def start(arrays: Iterable[Array]) -> Callable[[], list[int]]:
    """Returns without waiting, and the arrays may then be donated. Any thread can call the result for the sums."""
    # A device runs its programs in turn, so at most one offloaded array is on it at a time. A CPU device would make
    # the next training step wait for them. Its arrays can be viewed without a copy, and summed later.
    pending = [np.asarray(array) if _is_on_host(array) else _on_device(array) for array in arrays]
    return lambda: [_on_host(each) if isinstance(each, np.ndarray) else int(each) for each in pending]


def _is_on_host(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return True
    devices: list[Any] = list(array.sharding.device_set)
    return len(devices) == 1 and devices[0].platform == "cpu"


def _mix(words: A) -> A:
    words ^= words >> 16
    words *= np.uint32(0x85EBCA6B)  # the constants of MurmurHash3's finalizer
    words ^= words >> 13
    words *= np.uint32(0xC2B2AE35)
    words ^= words >> 16
    return words


def _on_host(array: np.ndarray) -> int:
    words = np.ascontiguousarray(array).reshape(-1).view(f"uint{8 * min(array.itemsize, 4)}")
    bits = jax.dtypes.itemsize_bits(array.dtype)
    if 1 < bits < 8:  # NumPy gives each a byte
        words = words & np.uint8(2**bits - 1)
    positions, total = np.arange(min(words.size, _BLOCK), dtype=np.uint32) * np.uint32(_STRIDE), 0
    for first in range(0, words.size, _BLOCK):
        block = words[first : first + _BLOCK]
        total += int(_mix(block + positions[: block.size] + np.uint32(first * _STRIDE % 2**32)).sum(dtype=np.uint32))
    return total % 2**32


@jax.jit
def _on_device(array: jax.Array) -> jax.Array:
    return run_on_mesh(mesh_of(array), _sum, array, out_specs=jax.sharding.PartitionSpec)


def _sum(array: jax.Array) -> jax.Array:
    words, stride = _words(fetch(array)), _STRIDE
    for axis in reversed(range(words.ndim)):
        words += lax.broadcasted_iota(jnp.uint32, words.shape, axis) * jnp.uint32(stride)
        stride = stride * words.shape[axis] % 2**32
    return jnp.sum(_mix(words), dtype=jnp.uint32)


def _words(array: jax.Array) -> jax.Array:
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        array = jnp.stack([array.real, array.imag], axis=-1)
    if array.dtype != bool:
        array = lax.bitcast_convert_type(array, jnp.dtype(f"uint{min(jax.dtypes.itemsize_bits(array.dtype), 32)}"))
    return array.astype(jnp.uint32)
