"""`accumulate`: one update from the gradients of several calls, which form a group.

Each call goes through three steps:

1. It is checked by itself. A bad call is dropped, so that it does not spoil the others of its group.
2. A good call joins the group's running mean.
3. If the group is then full, or the caller flushes it, the mean is emitted as an update, and the group starts anew.

Each learner has a group of its own, since with `only=` learners may take part in different calls. When the fullest
group of a call's learners is full, all of them are emitted.

Replicas each accumulate their own gradients where they can, and exchange them only when an update is emitted. That goes
wrong if a program copies one replica's state over the others', as a save and restore under `pmap` does. So each mean is
stamped with the number of its replica. A mean with another's stamp is discarded, and from then on the replicas exchange
their gradients on every call.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from learners.config.calls import Clock, value_at
from learners.config.schema import Config
from learners.core.arrays import codec, control
from learners.core.arrays.numerics import Condition, all_of, any_of, counter, finite, finite_where_changed, upcast
from learners.core.gradients import norms, replicas, skip_source
from learners.core.gradients.stage import (
    Check,
    Gradients,
    GroupStatus,
    Objective,
    Stage,
    StageState,
    causes_first,
    first_failure,
)
from learners.core.parts import averages
from learners.core.parts.base import by_key, by_path
from learners.core.plan import RNGS, Flat, PyTree
from learners.core.state import SkipReason, SubState

_ALWAYS_EXCHANGE = -1


class Group(NamedTuple):
    """A learner's calls since its last update."""

    mean: dict[str, jax.Array]
    """The mean of their gradients, in float32 at least. It is never cleared: a group's first call overwrites it."""
    loss: jax.Array
    """The mean of their losses."""
    weight: jax.Array
    """The sum of their `Loss.weight`."""
    calls: jax.Array
    drops: jax.Array
    """How many calls have been dropped since the last good one."""
    replica: jax.Array
    """The stamp that says whose gradients `mean` holds.

    - Above 0: those of one replica, counted from 1.
    - 0: those of all replicas, or none yet.
    - `_ALWAYS_EXCHANGE`: those of all replicas, for the rest of the run.
    """
    waited: jax.Array
    """How many good calls have made no update, in the whole run.

    The metric `total_skips` is `step - applied`, less the sum of this over all learners. So that the sum counts each
    call once, only the first of a call's learners counts it.
    """


Groups = dict[str, Group]
"""By learner."""


def groups_of(learners: Mapping[str, SubState]) -> list[Group]:
    """Returns the groups in these learners' states. There are none without `accumulate`."""
    return [getattr(state, Accumulation.name) for state in learners.values() if hasattr(state, Accumulation.name)]


def calls_per_update(config: Config, clock: Clock) -> jax.Array:
    return jnp.round(value_at(config.accumulate, clock))


class Accumulation(Stage):
    name = "accumulate"
    # A "tally" outlasts `learner.reset`. All other fields start anew with it.
    roles = {field: "tally" if field == "waited" else "other" for field in Group._fields}

    @staticmethod
    def is_enabled(config: Config) -> bool:
        return config.accumulate != 1

    @staticmethod
    def init(config: Config, params: Flat) -> Group:
        real = jnp.result_type(*(jnp.finfo(param.dtype).dtype for param in params.values()))
        return Group(
            mean=by_path({key: jnp.zeros_like(param) for key, param in params.items()}),
            loss=jnp.zeros((), real),
            weight=jnp.zeros((), real),
            calls=counter(),
            drops=counter(),
            replica=counter(),
            waited=counter(),
        )

    def __call__(
        self, objective: Objective | None, variables: Flat, batch: PyTree, rng: jax.Array | None, state: StageState
    ) -> Gradients:
        gradients = self.inner(objective, variables, batch, rng, state)
        old_groups: Groups = state[self.name]
        if not old_groups:  # the call includes no learner
            return gradients
        grads = {key: upcast(grad) for key, grad in self.call.trained_leaves(gradients.grads).items()}
        writes = {key: value for key, value in gradients.state_updates.items() if key[0] != RNGS}
        old_values = codec.take(self.call.plan, variables, writes)

        # Check this call.
        partial_norms = norms.partial_norms(self.call, grads)
        checks = self._checks(gradients, old_groups, partial_norms, writes, old_values)
        # Without the barrier, XLA would compute the reason again in the kernels of each learner.
        drop_reason = jax.lax.optimization_barrier(first_failure(checks))
        drop_source = skip_source.find_if(
            drop_reason != 0, self.step, drop_reason, partial_norms, writes, variables, {}
        )
        is_good = drop_reason == 0
        is_intact = drop_reason != SkipReason.REPLICA  # that reason comes first, so no other can hide it
        writes = {key: jnp.where(is_good, value, old_values[key]) for key, value in writes.items()}

        # Add it to each learner's group.
        grads = self._exchange_early(grads, old_groups, has_writes=bool(writes))
        groups = {}
        for learner, group in old_groups.items():
            group = _empty_if(~is_intact, group)
            groups[learner] = self._add_call(learner, group, grads, gradients, is_good)

        # Emit an update if one is due.
        calls = jnp.stack([group.calls for group in groups.values()])
        group_size = calls_per_update(self.config, self.step.clock)
        # With `>=`, a schedule that gives NaN would never emit. This way, the check of hyperparameters reports it.
        is_full = ~(calls.max() < group_size)
        is_flushed = self.step.flush & (calls.max() > 0)
        should_emit = (is_good & is_full) | is_flushed
        means = self._means(groups, should_emit)
        new_groups = self._next_groups(groups, means, should_emit, is_good, is_intact)

        loss_of_fullest = None
        if gradients.loss is not None:
            loss_of_fullest = jnp.stack([group.loss for group in groups.values()])[calls.argmax()]
        drops = jnp.stack([group.drops for group in groups.values()]).max()
        status = GroupStatus(
            should_emit=should_emit,
            progress=jnp.where(should_emit, 1, calls.max() / group_size).astype(self.call.plan.real),
            loss=loss_of_fullest,
            drop_reason=drop_reason,
            drop_source=drop_source,
            ended_drops=jnp.where(is_good | should_emit, drops, 0),
        )
        return gradients._replace(
            grads=means,
            sample_weight=1,  # an emitted group has at least one call with weight, so it is no empty batch
            stage_state=gradients.stage_state | {self.name: new_groups},
            state_updates=gradients.state_updates | writes,
            checks={},  # they have decided about this call, and must not skip the update of its group
            group=status,
        )

    def _checks(
        self, gradients: Gradients, groups: Groups, partial_norms: Flat, writes: Flat, old_values: Flat
    ) -> list[Check]:
        """Returns those of the verdict's checks that can be made on one call, causes first."""
        gradients = gradients.with_check(SkipReason.EMPTY_BATCH, jnp.asarray(gradients.sample_weight) != 0)
        if self.config.skip.nonfinite:
            is_finite = norms.are_finite(self.step, partial_norms) & jnp.isfinite(gradients.sample_weight)
            gradients = gradients.with_check(SkipReason.GRADIENT, is_finite)
            # A finite state update may still overflow in the float16 copy that an average keeps of it.
            can_store = all_of(finite_where_changed(writes, old_values), averages.can_store(self.call.plan, writes))
            gradients = gradients.with_check(SkipReason.STATE_UPDATE, can_store)
            if any(self.call.may_read_the_loss(learner) for learner in self.call.learners):
                gradients = gradients.with_check(SkipReason.LOSS, finite(gradients.loss))
        return causes_first([(SkipReason.REPLICA, self._are_intact(groups)), *gradients.checks.items()])

    def _add_call(self, learner: str, group: Group, grads: Flat, gradients: Gradients, is_good: jax.Array) -> Group:
        """Adds this call to a learner's group, if it is good."""
        weight = jnp.where(is_good, gradients.sample_weight, 0).astype(group.weight.dtype)
        total_weight = jnp.where(is_good, group.weight + weight, 1)  # the 1 avoids 0 / 0
        is_call_heavier = weight > group.weight
        lighter_share = jnp.where(is_call_heavier, group.weight, weight) / total_weight
        is_first = group.calls == 0

        def running_mean(old: jax.Array, new: jax.Array, is_usable: Condition) -> jax.Array:
            new = jnp.where(is_usable, new, 0)
            # Start from the value with more weight. The other may be huge, and its digits would swallow this one's.
            heavier = jnp.where(is_call_heavier, new, old)
            lighter = jnp.where(is_call_heavier, old, new)
            with_call = jnp.where(is_first, new, heavier + lighter_share * (lighter - heavier))
            without_call = jnp.where(is_first, 0, old)
            return jnp.where(is_good, with_call, without_call).astype(old.dtype)

        is_active = self.step.is_active(learner)
        mean = {key: running_mean(old, grads[key], is_active) for key, old in by_key(group.mean).items()}
        loss = group.loss
        if gradients.loss is not None:  # where anything reads it, one that is not finite has dropped the call
            loss = running_mean(loss, gradients.loss, jnp.isfinite(gradients.loss))
        return group._replace(mean=by_path(mean), loss=loss, weight=group.weight + weight, calls=group.calls + is_good)

    def _next_groups(
        self, groups: Groups, means: Flat, should_emit: jax.Array, is_good: jax.Array, is_intact: jax.Array
    ) -> Groups:
        """Returns the groups to store: with this call counted, and started anew if they are emitted."""
        counters = {}
        for learner, group in groups.items():
            without_mean = group._replace(mean={})  # it stays as it is, and so need not pass through the branch
            counters[learner] = self._count_drop_or_wait(learner, without_mean, is_good, is_intact)
        counters = control.when(should_emit, self._start_anew, counters)

        next_groups = {}
        for learner, group in groups.items():
            mean = {key: means[key] for key in by_key(group.mean)}
            next_groups[learner] = counters[learner]._replace(mean=by_path(mean))
        return next_groups

    def _count_drop_or_wait(self, learner: str, group: Group, is_good: jax.Array, is_intact: jax.Array) -> Group:
        """Counts this call as dropped or as waiting, and stamps the mean, as if no update were emitted."""
        holder = jnp.where(group.calls > 0, self._replica, 0)
        may_defer_exchange = is_intact & (group.replica != _ALWAYS_EXCHANGE)
        return group._replace(
            drops=jnp.where(is_good, 0, group.drops + 1),
            replica=jnp.where(may_defer_exchange, holder, _ALWAYS_EXCHANGE),
            waited=group.waited + is_good if self._counts_waiting(learner) else group.waited,
        )

    def _start_anew(self, groups: Groups) -> Groups:
        """Empties the groups once they are emitted. One of their good calls has then made an update, and not waited."""
        emptied = {}
        for learner, group in groups.items():
            always_exchanges = group.replica == _ALWAYS_EXCHANGE
            emptied[learner] = _empty_if(True, group)._replace(
                drops=jnp.zeros_like(group.drops),
                replica=jnp.where(always_exchanges, _ALWAYS_EXCHANGE, jnp.zeros_like(group.replica)),
                waited=group.waited - 1 if self._counts_waiting(learner) else group.waited,
            )
        return emptied

    def _counts_waiting(self, learner: str) -> bool:
        return learner == self.call.learners[0]

    # The rest serves replicas that each accumulate their own gradients.

    def _exchange_early(self, grads: Flat, groups: Groups, has_writes: bool) -> Flat:
        """Averages this call's gradients over the replicas, if that cannot wait until the update."""
        if not self.step.accumulates_per_replica:
            return grads
        # A call that only accumulates stores its state updates unless the verdict finds its norm too large (see
        # `grouped_calls.is_accumulating`). All replicas must then see the same norm.
        judges_the_norm = self.config.skip.max_norm is not None or self.config.skip.spike is not None
        always_exchanges = [group.replica == _ALWAYS_EXCHANGE for group in groups.values()]
        cannot_wait = any_of(has_writes and judges_the_norm, *always_exchanges)
        # `control.when` may run its function either way, and a collective is too costly for that.
        return control.branch(cannot_wait, self._mean_over_replicas, grads)

    def _means(self, groups: Groups, should_emit: jax.Array) -> Flat:
        """Returns all groups' mean gradients. If they are emitted, they are the same on all replicas."""
        means: Flat = {}
        for group in groups.values():
            means |= by_key(group.mean)
        if not self.step.accumulates_per_replica:
            return means
        return control.branch(should_emit, self._mean_over_replicas, means)

    def _mean_over_replicas(self, grads: Flat) -> Flat:
        return replicas.mean(grads, self.call.axes)

    @functools.cached_property
    def _replica(self) -> jax.Array | int:
        """What `Group.replica` says of a mean that was accumulated here."""
        return jax.lax.axis_index(self.call.axes) + 1 if self.step.accumulates_per_replica else 0

    def _are_intact(self, groups: Groups) -> jax.Array:
        """Returns False if any replica holds a mean that another one has accumulated."""
        belongs_here = [(group.replica <= 0) | (group.replica == self._replica) for group in groups.values()]
        is_intact = jnp.all(jnp.stack(belongs_here))
        return jax.lax.pmin(is_intact, self.call.axes) if self.step.accumulates_per_replica else is_intact


def _empty_if(condition: Condition, group: Group) -> Group:
    return group._replace(weight=jnp.where(condition, 0, group.weight), calls=jnp.where(condition, 0, group.calls))
