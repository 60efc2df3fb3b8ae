"""Refuses calls under `pmap` or `shard_map` whose results would be silently wrong."""

from collections.abc import Iterable

import jax

from learners.core.arrays import codec, varying
from learners.core.gradients import replicas
from learners.core.gradients.replicas import Axes, AxisName
from learners.core.parts import parts_of
from learners.core.plan import RNGS, Flat, Plan
from learners.errors import ConfigError, listing


def _has_several_devices(axes: Iterable[str]) -> bool:
    sizes = jax.sharding.get_abstract_mesh().shape
    return any(sizes[axis] > 1 for axis in axes)


def require_name(axis_name: AxisName) -> None:
    """Refuses a `step` that has replicas and no `axis_name`."""
    if axis_name is None and _has_several_devices(varying.manual_axes()):
        raise ConfigError(
            "`step` runs under `pmap` or `shard_map` without `axis_name`, so each replica would train a model of its "
            f"own. Pass the name of the batch's axis (here: {listing(varying.manual_axes())}). If the replicas are "
            "meant to be independent, pass `axis_name=()`."
        )


def refuse_own_state_updates(plan: Plan, state_updates: Flat, axis_name: AxisName) -> None:
    """Refuses state updates that may differ between replicas which have no `axis_name`.

    The caller of `update` may have averaged the gradients, but seldom the batch statistics.
    """
    values = [value for key, value in state_updates.items() if key[0] != RNGS]
    axes = varying.axes_of(values) if varying.is_tracked() else varying.manual_axes()
    if axis_name is None and values and plan.config.skip.nonfinite and _has_several_devices(axes):
        raise ConfigError(
            "The replicas may each have state updates of their own. One whose statistics are not finite would skip the "
            f"step alone, and their weights would drift apart. Pass `axis_name` (here: {listing(sorted(axes))}), or "
            "`axis_name=()` if they already agree or are meant to be independent."
        )


def refuse_summed_gradients(grads: Flat, axes: Axes) -> None:
    """Refuses gradients that were reduced over the replicas already, since nothing tells a sum from a mean."""
    if not grads or not varying.is_tracked():
        return
    for axis in axes:
        has_replicas = axis in varying.manual_axes() and _has_several_devices([axis])
        if has_replicas and axis not in varying.axes_of(grads):
            raise ConfigError(
                f"axis_name: the gradients are already the same along '{axis}'. Inside `shard_map`, `jax.grad` sums "
                "them over the replicas, so their mean would be too large. Call `step`; or differentiate by "
                f"`jax.lax.pcast(params, '{axis}', to='varying')`. If they are the mean already, pass `axis_name=()`."
            )


def refuse_shards(plan: Plan, variables: Flat, step_count: jax.Array, grads: Flat, axis_name: AxisName) -> None:
    """Refuses an update inside `shard_map` that would treat one shard of the parameters as if it were the whole.

    Parameters are shards of one model if they vary along an axis on which the state's `step_count` does not.
    """
    axes = replicas.read(axis_name)
    if axis_name is not None and not axes:  # the caller says that each device has a model of its own
        return
    worker_axes = {axis for learner in plan.config.learners.values() for axis in learner.workers}
    if varying.unchecked_axes() - set(axes) - worker_axes:
        _refuse_possible_shards(plan, grads)

    params = codec.variables_holding(plan, variables, grads)
    split_axes = varying.axes_of(params) - varying.axes_of(step_count)
    averaged_axes = split_axes & set(axes)
    if not averaged_axes and not split_axes & varying.axes_of(grads):
        return
    cause = f"Inside `shard_map`, the parameters are split along {listing(sorted(averaged_axes or split_axes))}"
    fix = (
        "Call the update outside `shard_map`, where `jit` splits it for you. If each device holds a model of its own, "
        "split the state along that axis too, or pass `axis_name=()`."
    )
    if averaged_axes:
        raise ConfigError(f"{cause}, so `axis_name` would average the gradients of different shards. {fix}")
    feature = _feature_that_needs_whole_leaves(plan, grads)
    if feature:
        raise ConfigError(f"{cause}, so {feature} would measure each shard by itself. {fix}")
    if plan.config.skip.nonfinite or plan.config.loss_scale is not None:
        raise ConfigError(f"{cause}, so a NaN would skip the step for its own shard alone. {fix}")


def _refuse_possible_shards(plan: Plan, grads: Flat) -> None:
    feature = _feature_that_needs_whole_leaves(plan, grads)
    if feature:
        raise ConfigError(
            f"Under `check_vma=False`, nothing tells whether the parameters are split. If they are, {feature} would "
            "measure each shard by itself: call the update outside `shard_map`. If each device has whole parameters, "
            "name every axis in `axis_name`, pass `axis_name=()`, or set `check_vma=True`."
        )


def _feature_that_needs_whole_leaves(plan: Plan, grads: Flat) -> str | None:
    """Returns the name of the first feature that would be wrong for one shard of these gradients, if there is any."""
    leaves = [leaf for leaf in plan.leaves if leaf.key in grads or leaf.variable.key in grads]
    for learner in sorted({leaf.learner for leaf in leaves if leaf.learner}):
        for part in parts_of(plan, learner):
            if not part.elementwise:
                return part.what_is_not_elementwise()
    return None if plan.config.skip.max_norm is None else "`skip.max_norm`"
