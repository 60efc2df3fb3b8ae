"""Combines what the replicas under `pmap`, `shard_map` or a named `vmap` have each found in their share of a batch."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from learners.core import varying
from learners.core.numerics import Condition, is_inexact, widen
from learners.core.parts import parts_of
from learners.core.placing import runs
from learners.core.plan import FP8, RNGS, Flat, Key, Plan
from learners.errors import ConfigError, listing

T = TypeVar("T")
AxisName = str | tuple[str, ...] | list[str] | None
Axes = tuple[str, ...]


def read(axis_name: AxisName) -> Axes:
    if axis_name is None:
        return ()
    axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    for axis in axes:
        try:
            lax.axis_size(axis)
        except NameError:
            raise ConfigError(
                f"axis_name: there is no axis {axis!r} here. Name an axis of the enclosing `pmap`, `shard_map` or "
                "`vmap`. Under `jit` alone, a sharded batch needs no `axis_name`."
            ) from None
    return axes


def require_name(axis_name: AxisName) -> None:
    sizes = jax.sharding.get_abstract_mesh().shape
    if axis_name is None and any(sizes[axis] > 1 for axis in varying.manual_axes()):
        raise ConfigError(
            "`step` runs under `pmap` or `shard_map` without `axis_name`, so each replica would train a model of its "
            f"own. Pass the name of the batch's axis (here: {listing(varying.manual_axes())}). If the replicas are "
            "meant to be independent, pass `axis_name=()`."
        )


def refuse_own_state_updates(plan: Plan, state_updates: Flat, axis_name: AxisName) -> None:
    """For `update`, whose caller may have averaged the gradients, but seldom the batch statistics."""
    sizes, checked = jax.sharding.get_abstract_mesh().shape, [x for key, x in state_updates.items() if key[0] != RNGS]
    axes = varying.axes_of(checked) if varying.is_tracked() else varying.manual_axes()
    if axis_name is None and checked and plan.config.skip.nonfinite and any(sizes[axis] > 1 for axis in axes):
        raise ConfigError(
            "The replicas may each have state updates of their own. One whose statistics are not finite would skip the "
            f"step alone, and their weights would drift apart. Pass `axis_name` (here: {listing(sorted(axes))}), or "
            "`axis_name=()` if they already agree or are meant to be independent."
        )


def own_key(key: jax.Array, axes: Axes) -> jax.Array:
    """So that replicas do not all draw the same noise for their rows."""
    return jax.random.fold_in(key, lax.axis_index(axes)) if axes else key


def without_padding(tree: T, counts: Condition) -> T:
    """`counts` is False on a replica of weight 0. Its values are then often 0 / 0, and those are taken for 0."""
    result: T = tree if counts is True else jax.tree.map(lambda x: jnp.where(counts | jnp.isfinite(x), x, 0), tree)
    return result


def mean(tree: T, axes: Axes, counts: Condition = True) -> T:
    """In float32 at least."""
    if not axes:
        return tree
    result: T = lax.pmean(without_padding(jax.tree.map(lambda x: widen(jnp.asarray(x)), tree), counts), axes)
    return result


def agree(plan: Plan, state_updates: Flat, variables: Flat, axes: Axes, counts: Condition = True) -> Flat:
    """The same state updates on all replicas. Only RNG state stays each replica's own."""
    if not axes:
        return state_updates
    leaves = runs.take(plan, variables, state_updates)

    def combine(key: Key, value: jax.Array) -> jax.Array:
        if key[0] == RNGS or value is leaves[key] or jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return value
        if key[0] == FP8 or not is_inexact(value):
            return lax.pmax(lax.stop_gradient(value), axes)
        # A mean of equal values may round, and a parameter that was only handed back would pass for a changed one.
        unchanged = lax.pmin(jnp.all(value == leaves[key]), axes)
        usable = jnp.logical_or(counts, jnp.isfinite(value))
        share = 1.0 if counts is True else mean(jnp.float32(usable), axes)
        return jnp.where(unchanged, widen(leaves[key]), mean(value, axes, counts) / share)

    return {key: combine(key, value) for key, value in state_updates.items()}


def refuse_summed_gradients(grads: Flat, axes: Axes) -> None:
    """Gradients that do not vary were reduced already, and nothing tells a sum from a mean."""
    if not grads or not varying.is_tracked():
        return
    sizes = jax.sharding.get_abstract_mesh().shape
    for axis in axes:
        if axis in varying.manual_axes() and sizes[axis] > 1 and axis not in varying.axes_of(grads):
            raise ConfigError(
                f"axis_name: the gradients are already the same along '{axis}'. Inside `shard_map`, `jax.grad` sums "
                "them over the replicas, so their mean would be too large. Call `step`; or differentiate by "
                f"`jax.lax.pcast(params, '{axis}', to='varying')`. If they are the mean already, pass `axis_name=()`."
            )


def refuse_shards(plan: Plan, leaves: Flat, step: jax.Array, grads: Flat, axis_name: AxisName) -> None:
    """Inside `shard_map`, parameters that vary where the state's counters do not are shards of one model."""
    axes = read(axis_name)
    if axis_name is not None and not axes:
        return
    split = varying.axes_of(runs.holding(plan, leaves, grads)) - varying.axes_of(step)
    averaged = split & {*axes}
    if not averaged and not split & varying.axes_of(grads):
        return
    what = f"Inside `shard_map`, the parameters are split along {listing(sorted(averaged or split))}"
    fix = (
        "Call the update outside `shard_map`, where `jit` splits it for you. If each device holds a model of its own, "
        "split the state along that axis too, or pass `axis_name=()`."
    )
    if averaged:
        raise ConfigError(f"{what}, so `axis_name` would average the gradients of different shards. {fix}")
    given = [leaf for leaf in plan.leaves if leaf.key in grads or leaf.variable.key in grads]
    culprit = _first_not_elementwise(plan, {leaf.learner for leaf in given if leaf.learner})
    if culprit:
        raise ConfigError(f"{what}, so {culprit} would measure each shard by itself. {fix}")
    if plan.config.skip.nonfinite:
        raise ConfigError(f"{what}, so a NaN would skip the step for its own shard alone. {fix}")


def _first_not_elementwise(plan: Plan, learners: set[str]) -> str | None:
    found = [part.what_is_not_elementwise() for name in sorted(learners) for part in parts_of(plan, name)]
    return next(filter(None, found), None if plan.config.skip.max_norm is None else "`skip.max_norm`")
