"""From a batch to the inputs of one update, in one pass or in several."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike

from learners.core import varying
from learners.core.numerics import finite_where_changed, when, widen
from learners.core.placing import arrays, runs, specs
from learners.core.plan import FP8, RNGS, Flat, Key, Plan, PyTree
from learners.core.updating import gradients, narrowing, reductions, replicas
from learners.core.updating.gradients import Backward
from learners.core.updating.inputs import Statistics, UpdateInputs
from learners.core.updating.metrics import Metrics
from learners.core.updating.reductions import Reported
from learners.errors import ConfigError, listing


class _Running(NamedTuple):
    """What one microbatch hands to the next."""

    leaves: Flat
    """The variables that the loss may write, with the state updates so far."""
    peaks: Flat
    """The largest fp8 scales so far. Every microbatch starts from the old ones."""
    grads: Flat
    statistics: Statistics


def compute_inputs(
    backward: Backward, leaves: Flat, batch: PyTree, key: jax.Array | None
) -> tuple[UpdateInputs, Metrics]:
    axes = backward.axes
    key = None if key is None else replicas.own_key(jax.random.fold_in(key, backward.state.step), axes)
    if backward.plan.config.microbatches > 1:
        inputs, metrics = _accumulate(backward, leaves, batch, key)
    else:
        found = backward.run(leaves, batch, key)
        has_weight = None if gradients.is_known_to_count(found.weight) else jnp.asarray(found.weight) != 0
        inputs = _inputs(backward, found.grads, found.state_updates, found.statistics, found.reported)
        inputs, metrics = inputs._replace(has_weight=has_weight), found.reported.metrics
    if not axes:
        return inputs, metrics
    # One exchange for the whole step, and none if nothing was computed.
    own = runs.take(backward.plan, inputs.grads, backward.trained), inputs.statistics
    zeros = jax.tree.map(lambda x: widen(jnp.zeros(x.shape, x.dtype)), own)
    grads, statistics = when(backward.is_needed, lambda _: replicas.mean(own, axes), zeros)
    return inputs._replace(grads=grads, statistics=statistics), metrics


def _inputs(
    backward: Backward, grads: Flat, state_updates: Flat, statistics: Statistics, reported: Reported
) -> UpdateInputs:
    return UpdateInputs(grads, state_updates, statistics, backward.hyperparameters, reported.aux, backward.scale)


def _accumulate(backward: Backward, leaves: Flat, batch: PyTree, key: jax.Array | None) -> tuple[UpdateInputs, Metrics]:
    plan, only = arrays.seen_from(backward.plan, arrays.mesh_of(leaves)), backward.only
    _refuse_unequal_rows(plan, batch)
    written: set[Key] = set()

    def microbatch(running: _Running, inputs: tuple[jax.Array, PyTree]) -> tuple[_Running, PyTree]:
        index, rows = inputs
        found = backward.run(leaves | running.leaves, rows, None if key is None else jax.random.fold_in(key, index))
        weight = jnp.asarray(found.weight, jnp.float32)
        counts = weight != 0
        written.update(found.state_updates)

        def add(total: jax.Array | float, term: jax.Array) -> jax.Array:
            return total + jnp.where(counts, term, 0)  # a product with the weight would keep 0 * NaN

        old = runs.take(plan, leaves | running.leaves, found.state_updates)
        threaded, peaks = {}, dict(running.peaks)
        for name, value in found.state_updates.items():
            if name in peaks:
                peaks[name] = jnp.where(counts, jnp.maximum(peaks[name], value), peaks[name])
            elif name[0] == RNGS:
                threaded[name] = value
            else:
                count = backward.state.step * plan.config.microbatches + index
                value = narrowing.rounded(plan, name, value, old[name], "microbatch", count)
                threaded[name] = jnp.where(counts, value.astype(old[name].dtype), old[name])
        threaded = runs.put(plan, running.leaves, threaded)
        grads = arrays.like_state(plan, runs.take(plan, found.grads, running.grads))
        grads = {name: add(total, weight * widen(grads[name])) for name, total in running.grads.items()}
        statistics = jax.tree.map(
            add, running.statistics, gradients.weigh_statistics(plan, only, found.statistics, weight)
        )
        is_finite = finite_where_changed(found.state_updates, runs.take(plan, leaves, found.state_updates))
        running = varying.like(_Running(threaded, peaks, grads, statistics), running)
        return running, (weight, is_finite | ~counts, found.reported)

    # Which leaves the loss writes is known only once it is traced. `scan` drops those that it leaves alone.
    writable = [leaf.key for leaf in plan.leaves if leaf.takes_state_updates and leaf.collection != FP8]
    zeros = {name: widen(jnp.zeros_like(x)) for name, x in runs.take(plan, leaves, backward.trained).items()}
    start = _Running(
        leaves=runs.holding(plan, leaves, writable) | {name: x for name, x in leaves.items() if name[0] == RNGS},
        peaks={name: jnp.full_like(x, -jnp.inf) for name, x in runs.take(plan, leaves, backward.fp8_scales).items()},
        grads=arrays.like_state(plan, zeros),
        statistics=gradients.probes(plan, only, (leaves, batch)),
    )
    inputs = jnp.arange(plan.config.microbatches), jax.tree.map_with_path(functools.partial(_split, plan), batch)
    if varying.is_tracked():
        first = jax.tree.map(lambda x: x[0], inputs)
        start = varying.as_loop_carry(lambda running: microbatch(running, first)[0], start)
    end, (weights, is_finite, reported) = jax.lax.scan(microbatch, start, inputs)

    total, reported = jnp.sum(weights), reductions.over_microbatches(reported, weights)
    result = _inputs(
        backward,
        grads={name: grad / total for name, grad in end.grads.items()},
        state_updates=runs.take(plan, end.leaves | end.peaks, sorted(written)),
        statistics=gradients.normalize_statistics(plan, only, end.statistics, weights),
        reported=reported,
    )
    return result._replace(always_finite=jnp.all(is_finite), has_weight=total != 0), reported.metrics


def _refuse_unequal_rows(plan: Plan, batch: PyTree) -> None:
    shapes = ((keystr(path), jnp.shape(value)) for path, value in jax.tree.leaves_with_path(batch))
    by_rows = {shape[0]: path for path, shape in shapes if shape}
    if len(by_rows) > 1:
        found = listing(f"batch{path} has {rows}" for rows, path in by_rows.items())
        raise ConfigError(
            f"{plan.config.source}: microbatches: every array of the batch is split, but their rows differ: {found}. "
            "Give the loss function an array that is not per example, such as a table, by closure instead."
        )


def _split(plan: Plan, path: KeyPath, value: ArrayLike) -> jax.Array:
    """Microbatch i takes rows i, i + count, ...: every device then holds an equal part of each, and no row moves."""
    count, array = plan.config.microbatches, jnp.asarray(value)
    if array.ndim == 0:
        return jnp.broadcast_to(array, (count,))
    rows = len(array)
    sharding = jax.typeof(array).sharding
    local = rows // specs.ways(sharding.mesh, specs.axes_of(sharding.spec, 1)[0])
    if local % count:
        share = f", {local} on each device," if local != rows else ","
        raise ConfigError(
            f"{plan.config.source}: microbatches: batch{keystr(path)} has {rows} rows{share} "
            f"which do not divide into {count} microbatches. Change one of the two numbers."
        )
    return array.reshape(rows // count, count, *array.shape[1:]).swapaxes(0, 1)
