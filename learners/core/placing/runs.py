"""Between variables and the plan's leaves, which may be runs of layers in a stacked variable.

Take a run where it is used and put it back there. Only then does the compiler read and write it in place: a run that
crosses the edge of a `cond` is a copy.
"""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from learners.core.placing import arrays, specs
from learners.core.plan import Flat, Key, Leaf, Plan, with_axis, without_axis


def take(plan: Plan, values: Flat, keys: Iterable[Key]) -> Flat:
    """The values of some leaves. `values` holds either these themselves, or their variables."""

    def one(key: Key) -> jax.Array:
        if key in values:
            return values[key]
        leaf = plan.by_key[key]
        stack = values[leaf.variable.key]
        if _is_split_by_layer(plan, leaf):
            stack = arrays.constrain(stack, plan, specs.weight_spec(plan, key))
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


def holding(plan: Plan, values: Flat, keys: Iterable[Key]) -> Flat:
    """The part of `values` that `take` would read."""
    holders = (key if key in values else plan.by_key[key].variable.key for key in keys)
    return {key: values[key] for key in holders}


def _is_split_by_layer(plan: Plan, leaf: Leaf) -> bool:
    """Left to itself, the compiler gathers such a stack on every device to cut it. We have it exchange shards."""
    return bool(specs.axes_of(plan.specs[leaf.variable.key], len(leaf.shape))[leaf.axis])


def _select_layers(plan: Plan, leaf: Leaf, stack: jax.Array, run: jax.Array) -> jax.Array:
    before, after = leaf.start, stack.shape[leaf.axis] - leaf.start - len(leaf.layers)
    padded = jnp.pad(run.astype(stack.dtype), with_axis(((0, 0),) * (run.ndim - 1), leaf.axis, (before, after)))
    for key in (leaf.key, leaf.variable.key):
        padded = arrays.constrain(padded, plan, specs.weight_spec(plan, key))
    inside = np.pad(np.ones(len(leaf.layers), bool), (before, after))
    return jnp.where(inside.reshape(with_axis((1,) * (run.ndim - 1), leaf.axis, -1)), padded, stack)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def slice_layers(stack: jax.Array, start: int, count: int, axis: int) -> jax.Array:
    def out_spec() -> jax.P:
        split = specs.axes_of(arrays.type_specs(stack), stack.ndim)
        return specs.to_spec(with_axis(without_axis(split, axis), axis, ()))

    function = functools.partial(lax.slice_in_dim, start_index=start, limit_index=start + count, axis=axis)
    return arrays.on_mesh(arrays.mesh_of(stack), function, stack, out_specs=out_spec)


@functools.partial(jax.jit, static_argnums=(2, 3))
def write_layers(stack: jax.Array, run: jax.Array, start: int, axis: int) -> jax.Array:
    def write(stack: jax.Array, run: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(stack, run.astype(stack.dtype), start, axis)

    return arrays.on_mesh(arrays.mesh_of((stack, run)), write, stack, run, out_specs=lambda: arrays.type_specs(stack))
