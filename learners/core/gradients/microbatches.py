"""Microbatches: the gradients of one part of the batch after another, and then their mean by `Loss.weight`."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath, keystr
from jax.typing import ArrayLike

from learners.config.schema import Config
from learners.core.arrays import codec, placing, specs, varying
from learners.core.arrays.codec import Codec
from learners.core.arrays.numerics import finite_where_changed, upcast
from learners.core.gradients import totals
from learners.core.gradients.loss import Reported, over_microbatches
from learners.core.gradients.stage import Gradients, Objective, Stage, StageState, Statistics
from learners.core.plan import FP8, RNGS, Flat, LeafKey, Plan, PyTree
from learners.core.state import SkipReason
from learners.errors import ConfigError, listing


class _Sums(NamedTuple):
    """What one microbatch hands to the next."""

    weights: Flat
    """The variables that the loss may write, with the state updates so far."""
    peaks: Flat
    """The largest fp8 scales so far. Every microbatch starts from the old ones."""
    statistics: Statistics
    state: StageState
    """The total of the gradients is in it."""


class _Each(NamedTuple):
    """What is small enough to keep for every microbatch."""

    weight: ArrayLike
    reported: Reported
    checks: dict[SkipReason, jax.Array]
    written: dict[LeafKey, None]
    """The leaves that the loss writes. Their values are in the sums."""


class Microbatches(Stage):
    name = "microbatches"
    not_in_optax = "microbatches: optax never sees the batch"

    @staticmethod
    def is_enabled(config: Config) -> bool:
        return config.parts_of_a_batch[0] > 1

    def __call__(
        self, loss: Objective | None, weights: Flat, batch: PyTree, key: jax.Array | None, state: StageState
    ) -> Gradients:
        if loss is None:
            return self.inner(loss, weights, batch, key, state)
        plan = placing.plan_on_mesh(self.call.plan, placing.mesh_of(weights))

        def microbatch(sums: _Sums, numbered: tuple[jax.Array, PyTree]) -> tuple[_Sums, _Each]:
            index, rows = numbered
            own_key = None if key is None else jax.random.fold_in(key, index)
            found = self.inner(loss, weights | sums.weights, rows, own_key, sums.state)
            if self.config.skip.nonfinite:  # a later microbatch could cover up a NaN
                is_finite = finite_where_changed(found.state_updates, codec.take(plan, weights, found.state_updates))
                found = found.requiring(SkipReason.STATE_UPDATE, is_finite)
            own = _Each(found.weight, found.reported, found.checks, dict.fromkeys(found.state_updates))
            return varying.like(self._add(plan, sums, found, weights, index), sums), own

        start = self._nothing_yet(plan, weights, batch, state)
        count, group_size = self.config.parts_of_a_batch
        parts = split(plan, batch)
        numbered = jnp.arange(count), parts
        own_rows = next((x.shape[1] for x in jax.tree.leaves(parts) if x.ndim > 1), group_size)
        group_count = own_rows // group_size * jax.lax.axis_size(self.call.axes)  # on all replicas together
        if varying.is_tracked():
            first = jax.tree.map(lambda x: x[0], numbered)
            start = varying.as_loop_carry(lambda sums: microbatch(sums, first)[0], start)
        sums, each = jax.lax.scan(microbatch, start, numbered)

        shares = jnp.asarray(each.weight, plan.real)
        weight = jnp.sum(shares)
        total = totals.kept_in(sums.state)
        assert total is not None
        grads = placing.constrain_to_state_sharding(plan, codec.take(plan, total.grads, self.call.trained))
        return Gradients(
            grads={name: (grad.conj() * (total.unit / weight)).astype(grad.dtype) for name, grad in grads.items()},
            weight=weight,
            state=totals.keep_in(sums.state, None),
            ready=True,
            statistics={name: x.normalize(sums.statistics[name], shares) for name, x in self.call.observers.items()},
            state_updates=codec.take(plan, sums.weights | sums.peaks, each.written),
            reported=over_microbatches(each.reported, shares, group_count),
            checks={reason: jnp.all(holds | (shares == 0)) for reason, holds in each.checks.items()},
        )

    def _nothing_yet(self, plan: Plan, weights: Flat, batch: PyTree, state: StageState) -> _Sums:
        # Which leaves the loss writes is known only once it is traced. `scan` drops those that it leaves alone.
        writable = [leaf.key for leaf in plan.leaves if leaf.takes_state_updates and leaf.collection != FP8]
        scales = codec.take(plan, weights, self.call.fp8_scales)
        trained = codec.holding(plan, weights, self.call.trained)
        zeros = placing.zeros_like(trained, placing.mesh_of((weights, batch)))
        total = totals.Total(jax.tree.map(upcast, zeros), unit=jnp.ones((), plan.real))
        return _Sums(
            weights=codec.holding(plan, weights, writable)
            | {name: x for name, x in weights.items() if name[0] == RNGS},
            peaks={name: jnp.full_like(x, -jnp.inf) for name, x in scales.items()},
            statistics=self.call.probes(near=(weights, batch)),
            state=totals.keep_in(state, _split_total(plan, total)),
        )

    def _add(self, plan: Plan, sums: _Sums, found: Gradients, weights: Flat, index: jax.Array) -> _Sums:
        weight = jnp.asarray(found.weight, plan.real)
        counts, count = weight != 0, self.call.state.step * self.config.parts_of_a_batch[0] + index

        def add(total: jax.Array, term: jax.Array) -> jax.Array:
            return total + jnp.where(counts, term, 0).astype(total.dtype)  # a product would keep 0 * NaN

        written, peaks = {}, dict(sums.peaks)
        for name, old in codec.take(plan, weights | sums.weights, found.state_updates).items():
            new = found.state_updates[name]
            if name in peaks:
                peaks[name] = jnp.where(counts, jnp.maximum(peaks[name], new), peaks[name])
            elif name[0] == RNGS:
                written[name] = new
            else:
                written[name] = jnp.where(
                    counts, Codec.of_weights(plan, name, "microbatch").encode(new, old, count), old
                )
        total = totals.kept_in(found.state)
        assert total is not None
        return _Sums(
            weights=codec.put(plan, sums.weights, written),
            peaks=peaks,
            statistics=jax.tree.map(add, sums.statistics, self.call.weigh(found.statistics, total.unit)),
            state=totals.keep_in(found.state, _split_total(plan, total)),
        )


def _split_total(plan: Plan, total: totals.Total) -> totals.Total:
    """Under ZeRO-1, each device keeps a part of it. On an Explicit mesh it must have the type of the gradients."""
    mesh = placing.mesh_of(total.grads)
    if mesh is None or mesh.explicit_axes:
        return total
    grads = {key: placing.constrain(grad, plan, specs.total_spec(plan, key)) for key, grad in total.grads.items()}
    return total._replace(grads=grads)


def split(plan: Plan, batch: PyTree) -> PyTree:
    """With a new first axis for the microbatches."""
    _refuse_unequal_rows(plan, batch)
    return jax.tree.map_with_path(functools.partial(_split, plan), batch)


def _refuse_unequal_rows(plan: Plan, batch: PyTree) -> None:
    shapes = ((keystr(path), jnp.shape(value)) for path, value in jax.tree.leaves_with_path(batch))
    by_rows = {shape[0]: path for path, shape in shapes if shape}
    if len(by_rows) > 1:
        found = listing(f"batch{path} has {rows}" for rows, path in by_rows.items())
        raise ConfigError(
            f"{plan.config.source}: microbatches: every array of the batch is split, but their rows differ: {found}. "
            "Give the loss function an array that is not per example, such as a table, as `constants=`."
        )


def _split(plan: Plan, path: KeyPath, value: ArrayLike) -> jax.Array:
    """Microbatch i takes groups i, i + count, ...: every device then holds an equal part of each, and none moves."""
    (count, size), array = plan.config.parts_of_a_batch, jnp.asarray(value)
    if array.ndim == 0:
        return jnp.broadcast_to(array, (count,))
    rows = len(array)
    sharding = jax.typeof(array).sharding
    local = rows // specs.ways(sharding.mesh, specs.axes_of(sharding.spec, 1)[0])
    if local % (count * size):
        groups = f" of whole groups of {size}" if size > 1 else ""
        share = f", {local} on each device," if local != rows else ","
        raise ConfigError(
            f"{plan.config.source}: microbatches: batch{keystr(path)} has {rows} rows{share} "
            f"which do not divide into {count} microbatches{groups}. Change one of the numbers."
        )
    grouped = array.reshape(rows // (count * size), count, size, *array.shape[1:])
    return grouped.swapaxes(0, 1).reshape(count, rows // count, *array.shape[1:])
