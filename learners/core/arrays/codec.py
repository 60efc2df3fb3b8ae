"""Converts between an array as it is stored and the plain array that a part works on.

A stored array can differ from the plain one in two ways:

- It is a whole stack, of which the leaf is only a span: some neighbouring layers. `take` and `put` deal with that.
- It has a narrow type, consists of codes and scales, or lies in host memory. A `Codec` deals with those.

Take a span in the place where it is used, and put it back in the same place. Only then does the compiler read and write
the stack in place. A span that is passed into or out of a branch is a copy.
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

_ROUND_TO_NEAREST = 0.5
"""The `chance` with which a `Code` rounds to the nearest code."""


class Scaled(NamedTuple):
    """An array that is stored as small codes, with one float32 scale for each row.

    A row runs along the last axis of a layer. GPU libraries give a scale to each block of a fixed size instead, but
    that would make a TPU copy every array.
    """

    codes: jax.Array
    scale: jax.Array
    """The scales. They lack the axis along which a row runs. For a span, the axis of the layers comes first."""


Coded = jax.Array | Scaled
"""An array as it is stored."""


def is_scaled(node: object) -> bool:
    return isinstance(node, Scaled)


def without_scales(state: PyTree) -> PyTree:
    """Replaces each `Scaled` by its codes, which gives the state the structure that its owner knows."""
    return jax.tree.map(lambda node: node.codes if is_scaled(node) else node, state, is_leaf=is_scaled)


def scale_axes(ndim: int, layer_axis: int | None) -> tuple[int, ...]:
    """Returns, for each axis of a `Scaled.scale`, the axis of the codes that it stands for."""
    axes_of_one_layer = tuple(axis for axis in range(ndim) if axis != layer_axis)
    if layer_axis is None:
        return axes_of_one_layer[:-1]
    return (layer_axis, *axes_of_one_layer[:-1])


def decode(stored: Coded, layer_axis: int | None = None) -> jax.Array:
    """Returns the plain values of a stored array: on the device, and in float32 if they were stored more narrowly."""
    stored = placing.fetch(stored)
    if not isinstance(stored, Scaled):
        return upcast(stored) if is_narrow(stored.dtype) else stored

    kept_axes = scale_axes(stored.codes.ndim, layer_axis)
    scale = jnp.transpose(stored.scale, np.argsort(kept_axes).tolist())  # into the order of the codes' axes
    scale = lax.broadcast_in_dim(scale, stored.codes.shape, sorted(kept_axes))
    shares = CODES[stored.codes.dtype].decode(stored.codes.astype(jnp.float32))
    return scale * shares


def _to_codes(
    values: jax.Array, dtype: np.dtype, layer_axis: int | None, chance: jax.Array | float = _ROUND_TO_NEAREST
) -> Scaled:
    """Encodes values as codes of this type. The scale of a row is its largest magnitude."""
    values = lax.stop_gradient(values).astype(jnp.float32)
    kept_axes = scale_axes(values.ndim, layer_axis)
    (row_axis,) = set(range(values.ndim)) - set(kept_axes)

    if jnp.issubdtype(dtype, jnp.unsignedinteger):
        # One array serves both the pass that finds the scale and the pass that encodes. With two arrays, a CPU would
        # keep both in memory between the passes.
        values = jnp.maximum(values, 0)
        magnitudes = values
    else:
        magnitudes = jnp.abs(values)

    scale = jnp.max(magnitudes, row_axis, keepdims=True)
    nonzero_scale = jnp.where(scale > 0, scale, 1)
    codes = CODES[dtype].encode(values, nonzero_scale, chance).astype(dtype)
    stored_scale = jnp.squeeze(jnp.transpose(scale, (*kept_axes, row_axis)), -1)
    return Scaled(codes, stored_scale)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _constant_to_codes(values: jax.Array, dtype: np.dtype, layer_axis: int | None) -> Scaled:
    # XLA would compute the scales of a constant while it compiles, which takes seconds for each matrix. Adding a zero
    # from behind a barrier hides that the values are constant.
    opaque_zero = lax.optimization_barrier(jnp.zeros((), values.dtype))
    return _to_codes(values + opaque_zero, dtype, layer_axis)


def recode(layer_axis: int | None, dtype: np.dtype | None, batch: int, given: Any) -> Any:
    """Turns values into codes of the type `dtype`, or codes into values if `dtype` is None.

    `batch` is the number of leading axes that `vmap` has added to the array.
    """
    if batch:
        return jax.vmap(functools.partial(recode, layer_axis, dtype, batch - 1))(given)
    if dtype is None:
        return decode(given, layer_axis)
    return _to_codes(placing.fetch(given), dtype, layer_axis)


class Codec(NamedTuple):
    """The encoder and decoder for one of a leaf's arrays: its weights, a moment, or a copy of the weights."""

    leaf: LeafSpec
    name: str = ""
    """A name that differs among the leaf's arrays, so that each is rounded with random bits of its own."""
    rounding: str = "nearest"
    """Either "nearest" or "stochastic"."""
    is_moment: bool = False

    @classmethod
    def of_weights(cls, plan: Plan, key: LeafKey, writer: str) -> "Codec":
        """Returns the codec for a leaf's live weights. `writer` names the code that changes them."""
        leaf = plan.by_key[key]
        if leaf.learner and not plan.config.learners[leaf.learner].rounds_weights_stochastically:
            return cls(leaf, writer, "nearest")
        return cls(leaf, writer, "stochastic")

    def first(self, values: jax.Array, form: np.dtype | Code) -> Coded:
        """Converts an array's initial values to the type or the code in which the array is to be stored."""
        if not isinstance(form, Code):
            return values.astype(form)
        layer_shape = self.leaf.layer_shape
        is_matrix = len(layer_shape) >= 2 and layer_shape[-1] != 1
        if values.shape != self.leaf.shape or not values.size or not is_matrix:
            return values  # only a matrix has rows that are worth a scale
        return _constant_to_codes(values, form.dtype, self.leaf.layer_axis)

    def decode(self, stored: Coded) -> jax.Array:
        return decode(stored, self.leaf.layer_axis)

    def encode(self, values: jax.Array, like: Coded, step: jax.Array) -> Any:
        """Converts new values to the form and the memory space of `like`, the stored array that they replace.

        `step` seeds stochastic rounding.
        """
        is_stochastic = self.rounding == "stochastic"
        if isinstance(like, Scaled):
            chance: jax.Array | float = _ROUND_TO_NEAREST
            if is_stochastic:
                chance = rounding.as_fraction(self._random_bits(values, step))
            coded = _to_codes(values, like.codes.dtype, self.leaf.layer_axis, chance)
            return placing.store(coded, like)

        if is_stochastic and is_narrow(like.dtype) and values.dtype != like.dtype:
            bits = self._random_bits(values, step)
            values = rounding.round_stochastically(values.astype(jnp.float32), like.dtype, bits)
        elif self.is_moment and like.dtype == jnp.float16:
            values = rounding.truncate_subnormals(values)
        return placing.store(values, like)

    def _random_bits(self, values: jax.Array, step: jax.Array) -> jax.Array:
        return rounding.random_bits(self.leaf, self.name, values.shape, step)


def take(plan: Plan, values: Flat, keys: Iterable[LeafKey]) -> Flat:
    """Returns the value of each leaf in `keys`. `values` has either the leaf itself, or the stack to cut it from."""
    return {key: values[key] if key in values else _take_span(plan, values, key) for key in keys}


def _take_span(plan: Plan, values: Flat, key: LeafKey) -> jax.Array:
    leaf = plan.by_key[key]
    stack = values[leaf.variable.key]
    if _is_split_by_layer(plan, leaf):
        stack = placing.constrain(stack, plan, specs.weight_spec(plan, key))
    return slice_layers(stack, leaf.start, len(leaf.layers), leaf.axis)


def put(plan: Plan, values: Flat, new: Flat) -> Flat:
    """Returns `values` with the leaves in `new` replaced, or written into their stacks. It is the reverse of `take`."""
    values = dict(values)
    for key, value in new.items():
        leaf = None if key in values else plan.by_key.get(key)
        if leaf is None or not leaf.is_partial:
            values[key] = value
            continue
        stack_key = leaf.variable.key
        if _is_split_by_layer(plan, leaf):
            values[stack_key] = _write_by_selecting(plan, leaf, values[stack_key], value)
        else:
            values[stack_key] = write_layers(values[stack_key], value, leaf.start, leaf.axis)
    return values


def variables_holding(plan: Plan, values: Flat, keys: Iterable[LeafKey]) -> Flat:
    """Returns the entries of `values` that hold these leaves, which are those that `take` would read."""
    holder_keys = (key if key in values else plan.by_key[key].variable.key for key in keys)
    return {key: values[key] for key in holder_keys}


def _is_split_by_layer(plan: Plan, leaf: LeafSpec) -> bool:
    """Returns whether the layers of the leaf's stack are spread over devices.

    To cut such a stack, the compiler would gather all of it on every device. So `take` and `put` first reshard it along
    its other axes, for which the devices only exchange shards.
    """
    split = specs.axes_of(plan.specs[leaf.variable.key], len(leaf.shape))
    return bool(split[leaf.axis])


def _write_by_selecting(plan: Plan, leaf: LeafSpec, stack: jax.Array, span: jax.Array) -> jax.Array:
    """Writes a span into a stack that is split by layer: pads it to the stack's shape, reshards it, and selects."""
    layers_before = leaf.start
    layers_after = stack.shape[leaf.axis] - leaf.start - len(leaf.layers)
    other_axes = span.ndim - 1

    padding = with_axis(((0, 0),) * other_axes, leaf.axis, (layers_before, layers_after))
    padded = jnp.pad(span.astype(stack.dtype), padding)
    padded = placing.constrain(padded, plan, specs.weight_spec(plan, leaf.key))
    padded = placing.constrain(padded, plan, specs.weight_spec(plan, leaf.variable.key))

    is_in_span = np.pad(np.ones(len(leaf.layers), bool), (layers_before, layers_after))
    is_in_span = is_in_span.reshape(with_axis((1,) * other_axes, leaf.axis, -1))
    return jnp.where(is_in_span, padded, stack)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def slice_layers(stack: jax.Array, start: int, count: int, axis: int) -> jax.Array:
    """Returns `count` layers of a stack from `start` on. On an Explicit mesh, the result is not split by layer."""

    def out_spec() -> jax.P:
        split = specs.axes_of(placing.type_specs(stack), stack.ndim)
        return specs.to_spec(with_axis(without_axis(split, axis), axis, ()))

    take_slice = functools.partial(lax.slice_in_dim, start_index=start, limit_index=start + count, axis=axis)
    return placing.run_on_mesh(placing.mesh_of(stack), take_slice, stack, out_specs=out_spec)


@functools.partial(jax.jit, static_argnums=(2, 3))
def write_layers(stack: jax.Array, span: jax.Array, start: int, axis: int) -> jax.Array:
    """Returns the stack with the layers from `start` on overwritten by a span."""

    def write(stack: jax.Array, span: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(stack, span.astype(stack.dtype), start, axis)

    mesh = placing.mesh_of((stack, span))
    return placing.run_on_mesh(mesh, write, stack, span, out_specs=lambda: placing.type_specs(stack))
