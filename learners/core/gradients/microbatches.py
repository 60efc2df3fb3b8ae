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
from learners.core.gradients import observers, totals
from learners.core.gradients.loss import Reported, over_microbatches
from learners.core.gradients.stage import Gradients, Objective, Stage, StageState
from learners.core.plan import FP8, RNGS, Flat, LeafKey, Plan, PyTree
from learners.core.state import SkipReason
from learners.core.step import Statistics
from learners.errors import ConfigError, listing


class _Carry(NamedTuple):
    """What one microbatch hands to the next."""

    variables: Flat
    """The variables that the loss may write, with the state updates so far."""
    fp8_peaks: Flat
    """The largest fp8 scales so far. Every microbatch starts from the old scales."""
    statistics: Statistics
    stage_state: StageState
    """It holds the total of the gradients."""


class _Output(NamedTuple):
    """What is small enough to keep for every microbatch."""

    sample_weight: ArrayLike
    reported: Reported
    checks: dict[SkipReason, jax.Array]
    written: dict[LeafKey, None]
    """The leaves that the loss writes, as the keys of a dict. Their values are in the carry."""


class Microbatches(Stage):
    name = "microbatches"
    not_in_optax = "microbatches: optax never sees the batch"

    @staticmethod
    def is_enabled(config: Config) -> bool:
        return config.parts_of_a_batch[0] > 1

    def __call__(
        self, objective: Objective | None, variables: Flat, batch: PyTree, rng: jax.Array | None, state: StageState
    ) -> Gradients:
        if objective is None:
            return self.inner(objective, variables, batch, rng, state)
        plan = placing.plan_on_mesh(self.call.plan, placing.mesh_of(variables))

        def run_microbatch(carry: _Carry, numbered: tuple[jax.Array, PyTree]) -> tuple[_Carry, _Output]:
            index, microbatch = numbered
            microbatch_rng = None if rng is None else jax.random.fold_in(rng, index)
            gradients = self.inner(
                objective, variables | carry.variables, microbatch, microbatch_rng, carry.stage_state
            )
            writes = gradients.state_updates
            if self.config.skip.nonfinite:  # a later microbatch could cover up a NaN
                is_finite = finite_where_changed(writes, codec.take(plan, variables, writes))
                gradients = gradients.with_check(SkipReason.STATE_UPDATE, is_finite)
            output = _Output(gradients.sample_weight, gradients.reported, gradients.checks, dict.fromkeys(writes))
            new_carry = self._add(plan, carry, gradients, variables, index)
            return varying.like(new_carry, carry), output

        carry = self._first_carry(plan, variables, batch, state)
        count, _ = self.config.parts_of_a_batch
        microbatches = split(plan, batch)
        numbered = (jnp.arange(count), microbatches)
        if varying.is_tracked():
            first = jax.tree.map(lambda array: array[0], numbered)
            carry = varying.as_loop_carry(lambda carry: run_microbatch(carry, first)[0], carry)
        carry, outputs = jax.lax.scan(run_microbatch, carry, numbered)
        return self._combine(plan, carry, outputs, self._group_count(microbatches))

    def _first_carry(self, plan: Plan, variables: Flat, batch: PyTree, state: StageState) -> _Carry:
        # Which leaves the loss writes is known only once it is traced. `scan` drops those that it leaves alone.
        writable = [leaf.key for leaf in plan.leaves if leaf.takes_state_updates and leaf.collection != FP8]
        rng_state = {key: value for key, value in variables.items() if key[0] == RNGS}
        fp8_scales = codec.take(plan, variables, self.call.fp8_scales)
        trained = codec.variables_holding(plan, variables, self.call.trained)
        zeros = placing.zeros_like(trained, placing.mesh_of((variables, batch)))
        total = totals.Total(jax.tree.map(upcast, zeros), unit=jnp.ones((), plan.real))
        return _Carry(
            variables=codec.variables_holding(plan, variables, writable) | rng_state,
            fp8_peaks={key: jnp.full_like(scale, -jnp.inf) for key, scale in fp8_scales.items()},
            statistics=observers.probes(self.call, near=(variables, batch)),
            stage_state=totals.keep_in(state, _shard_total(plan, total)),
        )

    def _add(self, plan: Plan, carry: _Carry, gradients: Gradients, variables: Flat, index: jax.Array) -> _Carry:
        """Adds one microbatch's results to the carry. One of weight 0 advances only the RNG state."""
        has_weight = jnp.asarray(gradients.sample_weight, plan.real) != 0
        count, _ = self.config.parts_of_a_batch
        rounding_seed = self.step.state.step * count + index

        written = {}
        fp8_peaks = dict(carry.fp8_peaks)
        for key, old in codec.take(plan, variables | carry.variables, gradients.state_updates).items():
            new = gradients.state_updates[key]
            if key in fp8_peaks:
                fp8_peaks[key] = jnp.where(has_weight, jnp.maximum(fp8_peaks[key], new), fp8_peaks[key])
            elif key[0] == RNGS:
                written[key] = new
            else:
                new = Codec.of_weights(plan, key, "microbatch").encode(new, old, rounding_seed)
                written[key] = jnp.where(has_weight, new, old)

        def add_term(so_far: jax.Array, term: jax.Array) -> jax.Array:
            return so_far + jnp.where(has_weight, term, 0).astype(so_far.dtype)  # a product would keep 0 * NaN

        total = totals.kept_in(gradients.stage_state)
        assert total is not None
        statistics = observers.weigh(self.call, gradients.statistics, total.unit)
        return _Carry(
            variables=codec.put(plan, carry.variables, written),
            fp8_peaks=fp8_peaks,
            statistics=jax.tree.map(add_term, carry.statistics, statistics),
            stage_state=totals.keep_in(gradients.stage_state, _shard_total(plan, total)),
        )

    def _combine(self, plan: Plan, carry: _Carry, outputs: _Output, group_count: int) -> Gradients:
        """Returns the results of the whole batch. Each array of `outputs` has the microbatches on its first axis."""
        weights = jnp.asarray(outputs.sample_weight, plan.real)
        total_weight = jnp.sum(weights)
        total = totals.kept_in(carry.stage_state)
        assert total is not None
        sums = placing.constrain_to_state_sharding(plan, codec.take(plan, total.grads, self.call.trained))
        factor = total.unit / total_weight
        return Gradients(
            grads={key: (grad.conj() * factor).astype(grad.dtype) for key, grad in sums.items()},
            sample_weight=total_weight,
            stage_state=totals.keep_in(carry.stage_state, None),
            reported=over_microbatches(outputs.reported, weights, group_count),
            state_updates=codec.take(plan, carry.variables | carry.fp8_peaks, outputs.written),
            statistics=observers.normalize(self.call, carry.statistics, weights),
            checks={reason: jnp.all(ok | (weights == 0)) for reason, ok in outputs.checks.items()},
        )

    def _group_count(self, microbatches: PyTree) -> int:
        """Returns how many groups of rows one microbatch has, on all replicas together."""
        _, group_size = self.config.parts_of_a_batch
        row_counts = [array.shape[1] for array in jax.tree.leaves(microbatches) if array.ndim > 1]
        rows = row_counts[0] if row_counts else group_size
        return int(rows // group_size * jax.lax.axis_size(self.call.axes))


def _shard_total(plan: Plan, total: totals.Total) -> totals.Total:
    """Shards the total so that under ZeRO-1 each device keeps a part of it."""
    mesh = placing.mesh_of(total.grads)
    if mesh is None or mesh.explicit_axes:  # on an Explicit mesh it must keep the type of the gradients
        return total
    grads = {
        key: placing.constrain(grad, plan, specs.gradient_sum_spec(plan, key)) for key, grad in total.grads.items()
    }
    return total._replace(grads=grads)


def split(plan: Plan, batch: PyTree) -> PyTree:
    """Gives each array of the batch a new first axis, for the microbatches."""
    _refuse_unequal_rows(plan, batch)
    return jax.tree.map_with_path(functools.partial(_split_array, plan), batch)


def _refuse_unequal_rows(plan: Plan, batch: PyTree) -> None:
    path_by_rows = {}
    for path, value in jax.tree.leaves_with_path(batch):
        if jnp.shape(value):
            path_by_rows[jnp.shape(value)[0]] = keystr(path)
    if len(path_by_rows) > 1:
        sizes = listing(f"batch{path} has {rows}" for rows, path in path_by_rows.items())
        raise ConfigError(
            f"{plan.config.source}: microbatches: every array of the batch is split, but their rows differ: {sizes}. "
            "Give the loss function an array that is not per example, such as a table, as `constants=`."
        )


def _split_array(plan: Plan, path: KeyPath, value: ArrayLike) -> jax.Array:
    """Deals groups of rows out in turn: microbatch i takes the groups i, i + count, and so on.

    Every device then holds an equal part of each microbatch, and no row has to move.
    """
    count, group_size = plan.config.parts_of_a_batch
    array = jnp.asarray(value)
    if array.ndim == 0:
        return jnp.broadcast_to(array, (count,))

    rows = len(array)
    sharding = jax.typeof(array).sharding
    row_axes = specs.axes_of(sharding.spec, 1)[0]
    rows_per_device = rows // specs.device_count(sharding.mesh, row_axes)
    if rows_per_device % (count * group_size):
        groups = f" of whole groups of {group_size}" if group_size > 1 else ""
        share = f", {rows_per_device} on each device," if rows_per_device != rows else ","
        raise ConfigError(
            f"{plan.config.source}: microbatches: batch{keystr(path)} has {rows} rows{share} "
            f"which do not divide into {count} microbatches{groups}. Change one of the numbers."
        )
    row_shape = array.shape[1:]
    grouped = array.reshape(rows // (count * group_size), count, group_size, *row_shape)
    return grouped.swapaxes(0, 1).reshape(count, rows // count, *row_shape)
