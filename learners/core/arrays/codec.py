"""The one place where an array as it is stored becomes the plain one that a part works on, and back.

A stored array may be some layers of a stack, narrow, codes with scales, or in host memory. `take` and `put` deal with
the first, and a `Codec` with the others. Take a span where it is used and put it back there. Only then does the
compiler read and write it in place: a span that crosses the edge of a branch is a copy.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from learners.core.arrays import placing, rounding, specs
from learners.core.arrays.numerics import is_narrow, upcast
from learners.core.plan import Flat, LeafKey, LeafSpec, Plan, PyTree, with_axis, without_axis
from learners.optimizers.state_dtypes import CODES, Code


class Scaled(NamedTuple):
    """A row runs along the last axis of a layer. Blocks, as in GPU libraries, would have a TPU copy every array."""

    codes: jax.Array
    scale: jax.Array
    """It lacks the axis of the rows. The axis of a span's layers comes first."""


Coded = jax.Array | Scaled


def is_scaled(node: object) -> bool:
    return isinstance(node, Scaled)


def without_scales(state: PyTree) -> PyTree:
    """With the structure that the state's owner knows."""
    return jax.tree.map(lambda node: node.codes if is_scaled(node) else node, state, is_leaf=is_scaled)


def scale_axes(ndim: int, layer_axis: int | None) -> tuple[int, ...]:
    """For each axis of a scale, that of the codes."""
    of_layer = tuple(axis for axis in range(ndim) if axis != layer_axis)
    return of_layer[:-1] if layer_axis is None else (layer_axis, *of_layer[:-1])


def decode(stored: Coded, layer_axis: int | None = None) -> jax.Array:
    """On the device, and in float32 if it was narrower."""
    stored = placing.fetch(stored)
    if not isinstance(stored, Scaled):
        return upcast(stored) if is_narrow(stored.dtype) else stored
    kept = scale_axes(stored.codes.ndim, layer_axis)
    scale = lax.broadcast_in_dim(
        jnp.transpose(stored.scale, np.argsort(kept).tolist()), stored.codes.shape, sorted(kept)
    )
    return scale * CODES[stored.codes.dtype].decode(stored.codes.astype(jnp.float32))


def scaled(values: jax.Array, dtype: np.dtype, layer_axis: int | None, chance: jax.Array | float = 0.5) -> Scaled:
    values, kept = lax.stop_gradient(values).astype(jnp.float32), scale_axes(values.ndim, layer_axis)
    (row,) = set(range(values.ndim)) - set(kept)
    # Unsigned codes get the very array that gives their scale. With two, a CPU would keep both between the passes.
    is_unsigned = jnp.issubdtype(dtype, jnp.unsignedinteger)
    sizes = jnp.maximum(values, 0) if is_unsigned else jnp.abs(values)
    scale = jnp.max(sizes, row, keepdims=True)
    codes = CODES[dtype].encode(sizes if is_unsigned else values, jnp.where(scale > 0, scale, 1), chance)
    return Scaled(codes.astype(dtype), jnp.squeeze(jnp.transpose(scale, (*kept, row)), -1))


class Codec(NamedTuple):
    """For one of the arrays that belong to a leaf: the weights, a moment or a copy."""

    leaf: LeafSpec
    name: str = ""
    """Tells it from the leaf's other arrays, so that each gets random bits of its own."""
    rounding: str = "nearest"
    is_moment: bool = False

    @classmethod
    def of_weights(cls, plan: Plan, key: LeafKey, writer: str) -> "Codec":
        leaf = plan.by_key[key]
        is_nearest = leaf.learner and not plan.config.learners[leaf.learner].rounds_weights_stochastically
        return cls(leaf, writer, "nearest" if is_nearest else "stochastic")

    def first(self, values: jax.Array, form: np.dtype | Code) -> Coded:
        """The first values of an array, in the form in which it is to be stored."""
        if not isinstance(form, Code):
            return values.astype(form)
        shape = self.leaf.layer_shape
        if values.shape != self.leaf.shape or not values.size or len(shape) < 2 or shape[-1] == 1:
            return values  # only a matrix has rows that are worth a scale
        # Hidden from XLA, which would find the scales of constants while it compiles, at seconds for each matrix.
        return _scaled_constant(values, form.dtype, self.leaf.layer_axis)

    def decode(self, stored: Coded) -> jax.Array:
        return decode(stored, self.leaf.layer_axis)

    def encode(self, values: jax.Array, like: Coded, step: jax.Array) -> Any:
        """In the form and the memory of the array that it replaces."""
        is_rounded = isinstance(like, Scaled) or (is_narrow(like.dtype) and values.dtype != like.dtype)
        bits = None
        if is_rounded and self.rounding == "stochastic":
            bits = rounding.random_bits(self.leaf, self.name, values.shape, step)
        if isinstance(like, Scaled):
            chance = 0.5 if bits is None else rounding.as_fraction(bits)
            return placing.store(scaled(values, like.codes.dtype, self.leaf.layer_axis, chance), like)
        if bits is not None:
            values = rounding.stochastically(values.astype(jnp.float32), like.dtype, bits)
        elif self.is_moment and like.dtype == jnp.float16:
            values = rounding.subnormals_towards_zero(values)
        return placing.store(values, like)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _scaled_constant(values: jax.Array, dtype: np.dtype, layer_axis: int | None) -> Scaled:
    return scaled(values + lax.optimization_barrier(jnp.zeros((), values.dtype)), dtype, layer_axis)


def take(plan: Plan, values: Flat, keys: Iterable[LeafKey]) -> Flat:
    """The values of some leaves. `values` holds either these themselves, or their variables."""

    def one(key: LeafKey) -> jax.Array:
        if key in values:
            return values[key]
        leaf = plan.by_key[key]
        stack = values[leaf.variable.key]
        if _is_split_by_layer(plan, leaf):
            stack = placing.constrain(stack, plan, specs.weight_spec(plan, key))
        return slice_layers(stack, leaf.start, len(leaf.layers), leaf.axis)

    return {key: one(key) for key in keys}


def put(plan: Plan, values: Flat, new: Flat) -> Flat:
    """The reverse of `take`: `values` with new ones for some leaves."""
    values = dict(values)
    for key, value in new.items():
        leaf = None if key in values else plan.by_key.get(key)
        if leaf is None or not leaf.is_partial:
            values[key] = value
        elif _is_split_by_layer(plan, leaf):
            values[leaf.variable.key] = _select_layers(plan, leaf, values[leaf.variable.key], value)
        else:
            values[leaf.variable.key] = write_layers(values[leaf.variable.key], value, leaf.start, leaf.axis)
    return values


def holding(plan: Plan, values: Flat, keys: Iterable[LeafKey]) -> Flat:
    """The part of `values` that `take` would read."""
    holders = (key if key in values else plan.by_key[key].variable.key for key in keys)
    return {key: values[key] for key in holders}


def _is_split_by_layer(plan: Plan, leaf: LeafSpec) -> bool:
    """Left to itself, the compiler gathers such a stack on every device to cut it. We have it exchange shards."""
    return bool(specs.axes_of(plan.specs[leaf.variable.key], len(leaf.shape))[leaf.axis])


def _select_layers(plan: Plan, leaf: LeafSpec, stack: jax.Array, span: jax.Array) -> jax.Array:
    before, after = leaf.start, stack.shape[leaf.axis] - leaf.start - len(leaf.layers)
    padded = jnp.pad(span.astype(stack.dtype), with_axis(((0, 0),) * (span.ndim - 1), leaf.axis, (before, after)))
    for key in (leaf.key, leaf.variable.key):
        padded = placing.constrain(padded, plan, specs.weight_spec(plan, key))
    inside = np.pad(np.ones(len(leaf.layers), bool), (before, after))
    return jnp.where(inside.reshape(with_axis((1,) * (span.ndim - 1), leaf.axis, -1)), padded, stack)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def slice_layers(stack: jax.Array, start: int, count: int, axis: int) -> jax.Array:
    def out_spec() -> jax.P:
        split = specs.axes_of(placing.type_specs(stack), stack.ndim)
        return specs.to_spec(with_axis(without_axis(split, axis), axis, ()))

    function = functools.partial(lax.slice_in_dim, start_index=start, limit_index=start + count, axis=axis)
    return placing.run_on_mesh(placing.mesh_of(stack), function, stack, out_specs=out_spec)


@functools.partial(jax.jit, static_argnums=(2, 3))
def write_layers(stack: jax.Array, span: jax.Array, start: int, axis: int) -> jax.Array:
    def write(stack: jax.Array, span: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(stack, span.astype(stack.dtype), start, axis)

    return placing.run_on_mesh(
        placing.mesh_of((stack, span)), write, stack, span, out_specs=lambda: placing.type_specs(stack)
    )


def recode(layer_axis: int | None, dtype: np.dtype | None, batch: int, given: Any) -> Any:
    """Turns values into codes of this type, or with None the reverse. `batch` counts the axes that `vmap` added."""
    if batch:
        return jax.vmap(functools.partial(recode, layer_axis, dtype, batch - 1))(given)
    return decode(given, layer_axis) if dtype is None else scaled(placing.fetch(given), dtype, layer_axis)
