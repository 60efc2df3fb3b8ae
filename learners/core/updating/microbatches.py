"""From a batch to the inputs of one update, in one pass or in several."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike

from learners.core.numerics import finite_where_changed, widen
from learners.core.parts import observers
from learners.core.placing import arrays
from learners.core.plan import FP8, RNGS, Flat, Key, Plan, PyTree
from learners.core.state import State
from learners.core.updating import gradients
from learners.core.updating.gradients import FlatLoss, Pass
from learners.core.updating.inputs import Statistics, UpdateInputs
from learners.core.updating.metrics import Metrics
from learners.errors import ConfigError

OnePass = Callable[[Flat, PyTree, jax.Array | None], Pass]


class _Running(NamedTuple):
    """What one microbatch hands to the next."""

    leaves: Flat
    """Those that the loss may write, with the state updates so far."""
    peaks: Flat
    """The largest fp8 scales so far. Every microbatch starts from the old ones."""
    grads: Flat
    statistics: Statistics


def measure(
    plan: Plan,
    loss_fn: FlatLoss,
    leaves: Flat,
    state: State,
    batch: PyTree,
    key: jax.Array | None,
    only: tuple[str, ...],
) -> tuple[UpdateInputs, Metrics]:
    key = None if key is None else jax.random.fold_in(key, state.step)
    one_pass = functools.partial(gradients.differentiate, plan, loss_fn, state, only)
    if plan.config.microbatches > 1:
        return _accumulate(arrays.seen_from(plan, arrays.mesh_of(leaves)), one_pass, leaves, batch, key, only)
    found = one_pass(leaves, batch, key)
    known_to_count = isinstance(found.weight, int | float) and found.weight != 0
    has_weight = None if known_to_count else jnp.asarray(found.weight) != 0
    return UpdateInputs(found.grads, found.state_updates, found.statistics, None, has_weight), found.metrics


def _accumulate(
    plan: Plan, one_pass: OnePass, leaves: Flat, batch: PyTree, key: jax.Array | None, only: tuple[str, ...]
) -> tuple[UpdateInputs, Metrics]:
    written: set[Key] = set()

    def microbatch(running: _Running, inputs: tuple[jax.Array, PyTree]) -> tuple[_Running, PyTree]:
        index, rows = inputs
        found = one_pass(leaves | running.leaves, rows, None if key is None else jax.random.fold_in(key, index))
        weight = jnp.asarray(found.weight, jnp.float32)
        counts = weight != 0
        written.update(found.state_updates)

        def add(total: jax.Array | float, term: jax.Array) -> jax.Array:
            return total + jnp.where(counts, term, 0)  # a product with the weight would keep 0 * NaN

        threaded, peaks = dict(running.leaves), dict(running.peaks)
        for name, value in found.state_updates.items():
            if name in peaks:
                peaks[name] = jnp.where(counts, jnp.maximum(peaks[name], value), peaks[name])
            elif name[0] == RNGS:
                threaded[name] = value
            else:
                threaded[name] = jnp.where(counts, value.astype(threaded[name].dtype), threaded[name])
        grads = arrays.like_state(plan, found.grads)
        grads = {name: add(total, weight * widen(grads[name])) for name, total in running.grads.items()}
        statistics = jax.tree.map(
            add, running.statistics, _each_observer(plan, only, "weigh", found.statistics, weight)
        )
        is_finite = finite_where_changed(found.state_updates, {name: leaves[name] for name in found.state_updates})
        metrics = {name: add(0.0, weight * value) for name, value in found.metrics.items()}
        return _Running(threaded, peaks, grads, statistics), (weight, is_finite | ~counts, metrics)

    # Which leaves the loss writes is known only once it is traced. `scan` drops those that it leaves alone.
    writable = {name: x for name, x in leaves.items() if name[0] == RNGS or plan.by_key[name].takes_state_updates}
    zeros = {leaf.key: widen(jnp.zeros_like(leaves[leaf.key])) for name in only for leaf in plan.owned[name]}
    start = _Running(
        leaves={name: x for name, x in writable.items() if name[0] != FP8},
        peaks={name: jnp.full_like(x, -jnp.inf) for name, x in writable.items() if name[0] == FP8},
        grads=arrays.like_state(plan, zeros),
        statistics=gradients.probes(plan, only, (leaves, batch)),
    )
    inputs = jnp.arange(plan.config.microbatches), jax.tree.map_with_path(functools.partial(_split, plan), batch)
    end, (weights, is_finite, metrics) = jax.lax.scan(microbatch, start, inputs)

    total = jnp.sum(weights)
    result = UpdateInputs(
        grads={name: grad / total for name, grad in end.grads.items()},
        state_updates={name: value for name, value in (end.leaves | end.peaks).items() if name in written},
        statistics=_each_observer(plan, only, "normalize", end.statistics, weights),
        always_finite=jnp.all(is_finite),
        has_weight=total != 0,
    )
    return result, {name: jnp.sum(values) / total for name, values in metrics.items()}


def _each_observer(plan: Plan, only: tuple[str, ...], method: str, old: Statistics, weights: jax.Array) -> Statistics:
    new: Statistics = {learner: {} for learner in old}
    for part in observers(plan, only):
        new[part.learner][part.name] = getattr(part, method)(old[part.learner][part.name], weights)
    return new


def _split(plan: Plan, path: KeyPath, value: ArrayLike) -> jax.Array:
    """Microbatch i takes rows i, i + count, ...: every device then holds an equal part of each, and no row moves."""
    count, array = plan.config.microbatches, jnp.asarray(value)
    if array.ndim == 0:
        return jnp.broadcast_to(array, (count,))
    rows = len(array)
    local = jax.typeof(array).sharding.shard_shape(array.shape)[0]
    if local % count:
        share = f", {local} on each device," if local != rows else ","
        raise ConfigError(
            f"{plan.config.source}: microbatches: batch{keystr(path)} has {rows} rows{share} "
            f"which do not divide into {count} microbatches. Change one of the two numbers."
        )
    return array.reshape(rows // count, count, *array.shape[1:]).swapaxes(0, 1)
