"""Checksums that are computed where an array lies, and do not depend on how it is sharded.

An array is read as words of at most 32 bits. Each word is added to a multiple of its position and then hashed, and the
checksum is the sum of the hashes, modulo 2³². A sum can be taken in any order, so the sharding does not matter. The
hash is invertible, so one flipped bit always changes the checksum.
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

_POSITION_MULTIPLIER = 0x9E3779B1
_BLOCK_WORDS = 2**16
"""How many words the host hashes at a time. A block of this size fits into its cache."""


def checksums(arrays: Iterable[Array]) -> list[int]:
    """Computes the checksum of each array, and waits for the results."""
    finish = start(arrays)
    return finish()


def start(arrays: Iterable[Array]) -> Callable[[], list[int]]:
    """Starts the checksums without waiting for them, and returns a function that finishes them.

    The arrays may be donated as soon as `start` has returned. Any thread can call the returned function.
    """
    pending: list[Array] = []
    for array in arrays:
        if _is_on_host(array):
            # A program on a CPU device would make the next training step wait. So take a view, which costs no copy,
            # and sum it later.
            pending.append(np.asarray(array))
        else:
            # A device runs its programs in turn, so it holds at most one offloaded array at a time.
            pending.append(_checksum_on_device(array))

    def finish() -> list[int]:
        return [_checksum_on_host(item) if isinstance(item, np.ndarray) else int(item) for item in pending]

    return finish


def _is_on_host(array: Array) -> bool:
    if isinstance(array, np.ndarray):
        return True
    devices: list[Any] = list(array.sharding.device_set)
    return len(devices) == 1 and devices[0].platform == "cpu"


def _hash(words: A) -> A:
    """Applies MurmurHash3's finalizer to each word. A NumPy array is changed in place."""
    words ^= words >> 16
    words *= np.uint32(0x85EBCA6B)
    words ^= words >> 13
    words *= np.uint32(0xC2B2AE35)
    words ^= words >> 16
    return words


def _checksum_on_host(array: np.ndarray) -> int:
    words = _words_on_host(array)
    offsets_in_block = np.arange(min(words.size, _BLOCK_WORDS), dtype=np.uint32) * np.uint32(_POSITION_MULTIPLIER)
    total = 0
    for block_start in range(0, words.size, _BLOCK_WORDS):
        block = words[block_start : block_start + _BLOCK_WORDS]
        block_offset = np.uint32(block_start * _POSITION_MULTIPLIER % 2**32)
        hashes = _hash(block + offsets_in_block[: block.size] + block_offset)
        total += int(hashes.sum(dtype=np.uint32))
    return total % 2**32


def _words_on_host(array: np.ndarray) -> np.ndarray:
    word_bits = 8 * min(array.itemsize, 4)
    words = np.ascontiguousarray(array).reshape(-1).view(f"uint{word_bits}")
    element_bits = jax.dtypes.itemsize_bits(array.dtype)
    if 1 < element_bits < 8:
        # NumPy gives a whole byte to an element such as an int4. The spare bits do not exist on a device.
        words = words & np.uint8(2**element_bits - 1)
    return words


@jax.jit
def _checksum_on_device(array: jax.Array) -> jax.Array:
    return run_on_mesh(mesh_of(array), _sum_of_hashes, array, out_specs=jax.sharding.PartitionSpec)


def _sum_of_hashes(array: jax.Array) -> jax.Array:
    words = _words_on_device(fetch(array))
    # Each word's position is added axis by axis, so that the array keeps its shape and thus its sharding.
    stride = _POSITION_MULTIPLIER
    for axis in reversed(range(words.ndim)):
        words += lax.broadcasted_iota(jnp.uint32, words.shape, axis) * jnp.uint32(stride)
        stride = stride * words.shape[axis] % 2**32
    return jnp.sum(_hash(words), dtype=jnp.uint32)


def _words_on_device(array: jax.Array) -> jax.Array:
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        array = jnp.stack([array.real, array.imag], axis=-1)
    if array.dtype != bool:
        word_bits = min(jax.dtypes.itemsize_bits(array.dtype), 32)
        array = lax.bitcast_convert_type(array, jnp.dtype(f"uint{word_bits}"))
    return array.astype(jnp.uint32)
