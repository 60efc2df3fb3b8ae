"""Replicas under `pmap`, `shard_map` or a named `vmap`, which each have a share of the batch.

It takes two stages, one on each side of the microbatches. The inner one makes the replicas agree after every backward
pass. The outer one exchanges their gradients, only once for each call.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from learners.config.schema import Config
from learners.core.arrays import codec, control, varying
from learners.core.arrays.numerics import Condition, any_of, is_inexact, negate, upcast
from learners.core.gradients.loss import Loss, is_statically_nonzero, masked, over_replicas, weighted_mean
from learners.core.gradients.stage import Gradients, Objective, Stage, StageState
from learners.core.plan import FP8, RNGS, Flat, LeafKey, Plan, PyTree
from learners.errors import ConfigError

T = TypeVar("T")
AxisName = str | tuple[str, ...] | list[str] | None
Axes = tuple[str, ...]


class Exchange(Stage):
    """Gives each replica an rng of its own, and all of them the mean of their gradients."""

    name = "exchange"

    @staticmethod
    def is_enabled(config: Config) -> bool:
        return True  # it is the call that names the axes

    def __call__(
        self, objective: Objective | None, variables: Flat, batch: PyTree, rng: jax.Array | None, state: StageState
    ) -> Gradients:
        axes = self.call.axes
        if not axes:
            return self.inner(objective, variables, batch, rng, state)
        replica_rng = None if rng is None else jax.random.fold_in(rng, lax.axis_index(axes))
        gradients = self.inner(objective, variables, batch, replica_rng, state)
        if self.step.accumulates_per_replica:
            return gradients

        local = (self.call.trained_leaves(gradients.grads), gradients.statistics)  # frozen layers need no exchange
        zeros = jax.tree.map(lambda array: upcast(jnp.zeros(jnp.shape(array), jnp.result_type(array))), local)
        grads, statistics = control.branch(self.step.needs_gradients, lambda _: mean(local, axes), zeros)
        return gradients._replace(grads=grads, statistics=statistics)


class Agreement(Stage):
    """Weighs each replica's loss, and gives all replicas the same weight, state updates and metrics."""

    name = "agreement"

    @staticmethod
    def is_enabled(config: Config) -> bool:
        return True

    def __call__(
        self, objective: Objective | None, variables: Flat, batch: PyTree, rng: jax.Array | None, state: StageState
    ) -> Gradients:
        plan = self.call.plan
        axes = self.call.axes
        if not axes:
            return self.inner(objective, variables, batch, rng, state)

        def weighed_objective(*arguments: Any) -> tuple[jax.Array, Loss]:
            assert objective is not None
            value, loss = objective(*arguments)
            share = _relative_weight(loss.weight, axes, plan.real)
            return varying.along(share * value, axes), loss

        # They are typed as varying, or else `shard_map` would sum their gradients over the replicas at once.
        local_variables = variables | varying.along(self.call.differentiated(variables), axes)
        inner_objective = None if objective is None else weighed_objective
        gradients = self.inner(inner_objective, local_variables, batch, rng, state)

        sample_weight = gradients.sample_weight
        has_weight = _has_weight(sample_weight)
        share = _relative_weight(sample_weight, axes, plan.real)
        grads = _without_padding(gradients.grads, has_weight)
        if has_weight is not True:
            sample_weight = mean(jnp.asarray(sample_weight, plan.real), axes)
            if objective is None:  # the caller's gradients have not been weighed yet
                grads = {key: (share * grad).astype(upcast(grad).dtype) for key, grad in grads.items()}
        return gradients._replace(
            grads=grads,
            sample_weight=sample_weight,
            statistics=_without_padding(gradients.statistics, has_weight),
            state_updates=_combine_state_updates(plan, gradients.state_updates, variables, axes, has_weight),
            reported=over_replicas(gradients.reported, axes, share, has_weight),
        )


def _has_weight(sample_weight: ArrayLike) -> Condition:
    return True if is_statically_nonzero(sample_weight) else jnp.asarray(sample_weight) != 0


def _relative_weight(sample_weight: ArrayLike, axes: Axes, dtype: DTypeLike) -> jax.Array | float:
    """Returns this replica's weight, divided by the mean weight of all replicas."""
    if is_statically_nonzero(sample_weight):
        return 1.0
    weight = lax.stop_gradient(jnp.asarray(sample_weight, dtype))
    return jnp.where(weight == 0, 0, weight / mean(weight, axes))


def _without_padding(tree: T, has_weight: Condition) -> T:
    """On a replica of weight 0, whose values are often 0 / 0, replaces those that are not finite by 0."""
    if has_weight is True:
        return tree
    result: T = jax.tree.map(lambda array: jnp.where(has_weight | jnp.isfinite(array), array, 0), tree)
    return result


def mean(tree: T, axes: Axes) -> T:
    """Returns the mean over the replicas, in float32 at least."""
    if not axes:
        return tree
    wide = jax.tree.map(lambda array: upcast(jnp.asarray(array)), tree)
    result: T = lax.pmean(wide, axes)
    return result


def mean_loss(value: ArrayLike, weight: ArrayLike, axes: Axes, dtype: DTypeLike) -> jax.Array:
    """Averages the replicas' losses by their weights, as `step` does for the loss that it reports."""
    loss = jnp.asarray(value, dtype)
    if not axes:
        return loss
    return weighted_mean(loss, axes, _relative_weight(weight, axes, dtype), _has_weight(weight))


def first_key(rng: jax.Array, axes: Axes) -> jax.Array:
    """Gives all replicas the PRNG key of the first."""
    if not axes:
        return rng
    is_first = lax.axis_index(axes) == 0
    data = lax.psum(jnp.where(is_first, jax.random.key_data(rng), 0), axes)
    is_typed = jnp.issubdtype(rng.dtype, jax.dtypes.prng_key)
    return jax.random.wrap_key_data(data, impl=jax.random.key_impl(rng)) if is_typed else data


def _combine_state_updates(plan: Plan, state_updates: Flat, variables: Flat, axes: Axes, has_weight: Condition) -> Flat:
    """Gives all replicas the same state updates, from those whose weight is not 0. Each keeps its own RNG state."""
    old_values = codec.take(plan, variables, state_updates)

    def combine(key: LeafKey, new: jax.Array) -> jax.Array:
        collection, _ = key
        old = old_values[key]
        if collection == RNGS or new is old or jnp.issubdtype(new.dtype, jax.dtypes.prng_key):
            return new
        if collection == FP8 or not is_inexact(new):
            return lax.pmax(lax.stop_gradient(masked(has_weight, "max", new)), axes)
        # A mean of equal values may round, and a parameter that was only handed back would pass for a changed one.
        is_unchanged = lax.pmin(any_of(jnp.all(new == old), negate(has_weight)), axes)
        average = weighted_mean(upcast(new), axes, _relative_weight(has_weight, axes, plan.real), has_weight)
        return jnp.where(is_unchanged, upcast(old), average.astype(upcast(new).dtype))

    return {key: combine(key, new) for key, new in state_updates.items()}


def read(axis_name: AxisName) -> Axes:
    """Returns the user's `axis_name` as a tuple, and checks that the call lies under each of those axes."""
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
