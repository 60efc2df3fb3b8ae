"""Replicas under `pmap`, `shard_map` or a named `vmap`, which each have a share of the batch.

That takes two stages. They agree on every pass, but exchange their gradients only once for each call.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from learners.config.schema import Config
from learners.core.arrays import codec, control, varying
from learners.core.arrays.numerics import Condition, any_of, is_inexact, negate, upcast
from learners.core.gradients.loss import Loss, is_known_to_count, masked, over_replicas, weighted_mean
from learners.core.gradients.stage import Gradients, Objective, Stage, StageState
from learners.core.parts import parts_of
from learners.core.plan import FP8, RNGS, Flat, LeafKey, Plan, PyTree
from learners.errors import ConfigError, listing

T = TypeVar("T")
AxisName = str | tuple[str, ...] | list[str] | None
Axes = tuple[str, ...]


class Exchange(Stage):
    """Gives each replica a key of its own, and all of them the mean of their gradients."""

    name = "exchange"

    @staticmethod
    def is_enabled(config: Config) -> bool:
        return True  # it is the call that names the axes

    def __call__(
        self, loss: Objective | None, weights: Flat, batch: PyTree, key: jax.Array | None, state: StageState
    ) -> Gradients:
        axes = self.call.axes
        if not axes:
            return self.inner(loss, weights, batch, key, state)
        own_key = None if key is None else jax.random.fold_in(key, lax.axis_index(axes))
        found = self.inner(loss, weights, batch, own_key, state)
        if self.call.keeps_gradients_apart:
            return found
        own = self.call.by_leaf(found.grads), found.statistics  # frozen layers need no exchange
        zeros = jax.tree.map(lambda x: upcast(jnp.zeros(jnp.shape(x), jnp.result_type(x))), own)
        grads, statistics = control.branch(self.call.needs_gradients, lambda _: mean(own, axes), zeros)
        return found._replace(grads=grads, statistics=statistics)


class Agreement(Stage):
    """Weighs each replica's loss, and gives all of them the same weight, state updates and metrics."""

    name = "agreement"

    @staticmethod
    def is_enabled(config: Config) -> bool:
        return True

    def __call__(
        self, loss: Objective | None, weights: Flat, batch: PyTree, key: jax.Array | None, state: StageState
    ) -> Gradients:
        axes, real = self.call.axes, self.call.plan.real
        if not axes:
            return self.inner(loss, weights, batch, key, state)

        def weighed(*arguments: Any) -> tuple[jax.Array, Loss]:
            assert loss is not None
            value, result = loss(*arguments)
            return varying.along(_share(result.weight, axes, real) * value, axes), result

        # Typed as varying, or else `shard_map` would sum their gradients over the replicas at once.
        own = weights | varying.along(self.call.differentiated(weights), axes)
        found = self.inner(loss and weighed, own, batch, key, state)
        counts = _counts(found.weight)
        share, grads = _share(found.weight, axes, real), _without_padding(found.grads, counts)
        if loss is None and counts is not True:
            grads = {name: (share * grad).astype(upcast(grad).dtype) for name, grad in grads.items()}
        return found._replace(
            grads=grads,
            weight=found.weight if counts is True else mean(jnp.asarray(found.weight, real), axes),
            statistics=_without_padding(found.statistics, counts),
            state_updates=_agreed(self.call.plan, found.state_updates, weights, axes, counts),
            reported=over_replicas(found.reported, axes, share, counts),
        )


def _counts(weight: ArrayLike) -> Condition:
    return True if is_known_to_count(weight) else jnp.asarray(weight) != 0


def _share(weight: ArrayLike, axes: Axes, dtype: DTypeLike) -> jax.Array | float:
    """This replica's weight, relative to that of the average replica."""
    if is_known_to_count(weight):
        return 1.0
    weight = lax.stop_gradient(jnp.asarray(weight, dtype))
    return jnp.where(weight == 0, 0, weight / mean(weight, axes))


def _without_padding(tree: T, counts: Condition) -> T:
    """`counts` is False on a replica of weight 0. Its values are then often 0 / 0, and those are taken for 0."""
    result: T = tree if counts is True else jax.tree.map(lambda x: jnp.where(counts | jnp.isfinite(x), x, 0), tree)
    return result


def mean(tree: T, axes: Axes) -> T:
    """The mean over the replicas, in float32 at least."""
    if not axes:
        return tree
    result: T = lax.pmean(jax.tree.map(lambda x: upcast(jnp.asarray(x)), tree), axes)
    return result


def mean_loss(value: ArrayLike, weight: ArrayLike, axes: Axes, dtype: DTypeLike) -> jax.Array:
    """The replicas' losses averaged by their weights, as `step` reports it."""
    loss = jnp.asarray(value, dtype)
    return weighted_mean(loss, axes, _share(weight, axes, dtype), _counts(weight)) if axes else loss


def first_key(key: jax.Array, axes: Axes) -> jax.Array:
    """The first replica's PRNG key, on all of them."""
    if not axes:
        return key
    data = lax.psum(jnp.where(lax.axis_index(axes) == 0, jax.random.key_data(key), 0), axes)
    is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(key)) if is_typed else data


def _agreed(plan: Plan, state_updates: Flat, variables: Flat, axes: Axes, counts: Condition) -> Flat:
    """The same state updates on all replicas, from those whose weight is not 0. RNG state stays each replica's own."""
    leaves = codec.take(plan, variables, state_updates)

    def combine(key: LeafKey, value: jax.Array) -> jax.Array:
        if key[0] == RNGS or value is leaves[key] or jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return value
        if key[0] == FP8 or not is_inexact(value):
            return lax.pmax(lax.stop_gradient(masked(counts, "max", value)), axes)
        # A mean of equal values may round, and a parameter that was only handed back would pass for a changed one.
        unchanged = lax.pmin(any_of(jnp.all(value == leaves[key]), negate(counts)), axes)
        average = weighted_mean(upcast(value), axes, _share(counts, axes, plan.real), counts)
        return jnp.where(unchanged, upcast(leaves[key]), average.astype(upcast(value).dtype))

    return {key: combine(key, value) for key, value in state_updates.items()}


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
    workers = (axis for learner in plan.config.learners.values() for axis in learner.workers)
    if varying.unchecked_axes() - {*axes, *workers}:
        _refuse_possible_shards(plan, grads)
    split = varying.axes_of(codec.holding(plan, leaves, grads)) - varying.axes_of(step)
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
    if measure := _what_measures_whole_leaves(plan, grads):
        raise ConfigError(f"{what}, so {measure} would measure each shard by itself. {fix}")
    if plan.config.skip.nonfinite or plan.config.loss_scale is not None:
        raise ConfigError(f"{what}, so a NaN would skip the step for its own shard alone. {fix}")


def _refuse_possible_shards(plan: Plan, grads: Flat) -> None:
    if measure := _what_measures_whole_leaves(plan, grads):
        raise ConfigError(
            f"Under `check_vma=False`, nothing tells whether the parameters are split. If they are, {measure} would "
            "measure each shard by itself: call the update outside `shard_map`. If each device has whole parameters, "
            "name every axis in `axis_name`, pass `axis_name=()`, or set `check_vma=True`."
        )


def _what_measures_whole_leaves(plan: Plan, grads: Flat) -> str | None:
    """The name of the first feature that would be wrong for one shard of these gradients."""
    given = [leaf for leaf in plan.leaves if leaf.key in grads or leaf.variable.key in grads]
    for name in sorted({leaf.learner for leaf in given if leaf.learner}):
        for part in parts_of(plan, name):
            if not part.elementwise:
                return part.what_is_not_elementwise()
    return None if plan.config.skip.max_norm is None else "`skip.max_norm`"
