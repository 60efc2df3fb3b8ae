"""Turns whole arrays into int8 moments and back, outside a step: for checkpoints, and for `adopt`."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Sharding

from learners.core.placing import arrays
from learners.core.plan import PyTree
from learners.core.storing import quantization
from learners.core.storing.quantization import Quantized


def encoded(
    values: jax.Array, dtype: np.dtype, layer_axis: int | None, shardings: tuple[Sharding, Sharding], batch: int = 0
) -> Quantized:
    """`shardings` are those of the codes and the scale, and `batch` counts the leading axes that `vmap` added."""
    made = _program(quantization.encode, (dtype, layer_axis), Quantized._make(shardings), batch)(values)
    placed: Quantized = jax.device_put(made, Quantized._make(shardings))
    return placed


def decoded(stored: Quantized, layer_axis: int | None, batch: int) -> jax.Array:
    """In device memory, split like the codes."""
    values: jax.Array = _program(quantization.decode, (layer_axis,), stored.codes.sharding, batch)(stored)
    return values


@functools.lru_cache(maxsize=64)
def _program(
    function: Callable[..., PyTree], arguments: tuple[object, ...], shardings: PyTree, batch: int
) -> Callable[[PyTree], PyTree]:
    def convert(given: PyTree) -> PyTree:
        return function(arrays.fetch(given), *arguments)

    for _ in range(batch):
        convert = jax.vmap(convert)

    def on_mesh(given: PyTree) -> PyTree:
        specs = jax.tree.map(lambda sharding: getattr(sharding, "spec", None), shardings)
        return arrays.on_mesh(arrays.mesh_of(given), convert, given, out_specs=lambda: specs)

    return jax.jit(on_mesh, out_shardings=jax.tree.map(lambda sharding: sharding.with_memory_kind("device"), shardings))
