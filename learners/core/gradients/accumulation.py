"""One update from the gradients of several calls."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from learners.config.calls import Clock, value_at
from learners.config.schema import Config
from learners.core.arrays import codec, control
from learners.core.arrays.numerics import Condition, all_of, any_of, counter, finite, finite_where_changed, upcast
from learners.core.gradients import replicas, skip_source
from learners.core.gradients.stage import Gradients, Objective, Stage, StageState, first_reason, in_order
from learners.core.parts import averages
from learners.core.parts.base import by_key, by_path
from learners.core.plan import RNGS, Flat, PyTree
from learners.core.state import SkipReason, SubState

_NEVER_APART = -1


class Group(NamedTuple):
    """A learner's calls since its last update."""

    mean: dict[str, jax.Array]
    """Of their gradients. Unlike a sum it need not be cleared, since a group's first call takes its place."""
    loss: jax.Array
    weight: jax.Array
    calls: jax.Array
    drops: jax.Array
    """Calls that have been dropped since the last good one."""
    replica: jax.Array
    """Above 0, `mean` is that of this replica alone, counted from 1."""
    waited: jax.Array
    """Accepted calls that made no update, in the whole run. The first learner of each call counts it."""


def groups_of(learners: Mapping[str, SubState]) -> list[Group]:
    return [getattr(own, Accumulation.name) for own in learners.values() if hasattr(own, Accumulation.name)]


def calls_per_update(config: Config, clock: Clock) -> jax.Array:
    return jnp.round(value_at(config.accumulate, clock))


class Accumulation(Stage):
    name = "accumulate"
    roles = {field: "tally" if field == "waited" else "other" for field in Group._fields}

    @staticmethod
    def is_enabled(config: Config) -> bool:
        return config.accumulate != 1

    @staticmethod
    def init(config: Config, weights: Flat) -> Group:
        real = jnp.result_type(*(jnp.finfo(x.dtype).dtype for x in weights.values()))
        zeros = by_path({key: jnp.zeros_like(x) for key, x in weights.items()})
        return Group(zeros, jnp.zeros((), real), jnp.zeros((), real), *(counter() for _ in range(4)))

    def __call__(
        self, loss: Objective | None, weights: Flat, batch: PyTree, key: jax.Array | None, state: StageState
    ) -> Gradients:
        call, found = self.call, self.inner(loss, weights, batch, key, state)
        groups: dict[str, Group] = state[self.name]
        if not groups:
            return found
        written = {name: x for name, x in found.state_updates.items() if name[0] != RNGS}
        before = codec.take(call.plan, weights, written)
        grads = {name: upcast(x) for name, x in call.by_leaf(found.grads).items()}
        sizes = call.sizes(grads)
        checks = [(SkipReason.REPLICA, self._is_intact(groups)), *self._checks(found, sizes, written, before).items()]
        reason = first_reason(in_order(checks))
        # Or else XLA would compute the reason again in the kernels of each learner.
        dropped = jax.lax.optimization_barrier(reason)
        blamed = skip_source.find_if(dropped != 0, call, dropped, sizes, written, weights, {})
        counts = dropped == 0
        is_intact = dropped != SkipReason.REPLICA
        if call.keeps_gradients_apart:
            # The norm so far decides whether a call writes its state updates, so all replicas must see the same one.
            is_judged = bool(written) and (self.config.skip.max_norm is not None or self.config.skip.spike is not None)
            exchanges = any_of(is_judged, *(x.replica == _NEVER_APART for x in groups.values()))
            grads = control.branch(exchanges, self._exchanged, grads)

        groups = {name: _emptied(group, ~is_intact) for name, group in groups.items()}
        groups = {name: self._with_call(name, group, grads, found, counts) for name, group in groups.items()}
        calls = jnp.stack([group.calls for group in groups.values()])
        group_size = calls_per_update(self.config, call.clock)
        is_full = ~(calls.max() < group_size)  # not `>=`, so that a schedule that gives NaN is seen by the verdict
        ready = (counts & is_full) | (call.flush & (calls.max() > 0))
        means = {name: x for group in groups.values() for name, x in by_key(group.mean).items()}
        if call.keeps_gradients_apart:
            means = control.branch(ready, self._exchanged, means)

        groups = {name: x._replace(mean={}) for name, x in groups.items()}
        still_open = {name: self._after_call(name, x, counts, is_intact) for name, x in groups.items()}
        kept = control.when(ready, self._after_update, still_open)
        for name, group in state[self.name].items():
            kept[name] = kept[name]._replace(mean=by_path({key: means[key] for key in by_key(group.mean)}))
        written = {name: jnp.where(counts, x, before[name]) for name, x in written.items()}
        return found._replace(
            grads=means,
            weight=1,
            state=found.state | {self.name: kept},
            ready=ready,
            state_updates=found.state_updates | written,
            checks={},
            value=None if found.loss is None else jnp.stack([x.loss for x in groups.values()])[calls.argmax()],
            dropped=dropped,
            filled=jnp.where(ready, 1, calls.max() / group_size).astype(call.plan.real),
            blamed=blamed,
            forgiven=jnp.where(counts | ready, jnp.stack([x.drops for x in groups.values()]).max(), 0),
        )

    def _checks(self, found: Gradients, sizes: Flat, written: Flat, before: Flat) -> Mapping[SkipReason, Condition]:
        """Those of the verdict that concern one call."""
        plan = self.call.plan
        found = found.requiring(SkipReason.EMPTY_BATCH, jnp.asarray(found.weight) != 0)
        if self.config.skip.nonfinite:
            is_finite = self.call.are_finite(sizes) & jnp.isfinite(found.weight)
            can_store = all_of(finite_where_changed(written, before), averages.can_hold(plan, written))
            found = found.requiring(SkipReason.GRADIENT, is_finite).requiring(SkipReason.STATE_UPDATE, can_store)
            links = (link for name in self.call.only for link in self.config.learners[name].optimizer.walk())
            if any(link.traits.needs_loss is not False for link in links):
                found = found.requiring(SkipReason.LOSS, finite(found.loss))
        return found.checks

    def _with_call(self, name: str, group: Group, grads: Flat, found: Gradients, counts: jax.Array) -> Group:
        weight = jnp.where(counts, found.weight, 0).astype(group.weight.dtype)
        total = jnp.where(counts, group.weight + weight, 1)
        is_heavier = weight > group.weight
        lighter_share = jnp.where(is_heavier, group.weight, weight) / total

        def moved(old: jax.Array, new: jax.Array, is_usable: Condition) -> jax.Array:
            new = jnp.where(is_usable, new, 0)
            # From the heavier value towards the lighter one, which may be so large as to swallow the other's digits.
            heavier = jnp.where(is_heavier, new, old)
            lighter = jnp.where(is_heavier, old, new)
            mean = jnp.where(group.calls == 0, new, heavier + lighter_share * (lighter - heavier))
            return jnp.where(counts, mean, jnp.where(group.calls == 0, 0, old)).astype(old.dtype)

        running = self.call.running[name]
        return group._replace(
            mean=by_path({key: moved(old, grads[key], running) for key, old in by_key(group.mean).items()}),
            loss=group.loss if found.loss is None else moved(group.loss, found.loss, jnp.isfinite(found.loss)),
            weight=group.weight + weight,
            calls=group.calls + counts,
        )

    def _after_call(self, name: str, group: Group, counts: jax.Array, is_intact: jax.Array) -> Group:
        """The group's counters, for a call that makes no update."""
        holder = jnp.where(group.calls > 0, self._replica, 0)
        return group._replace(
            drops=jnp.where(counts, 0, group.drops + 1),
            replica=jnp.where(is_intact & (group.replica != _NEVER_APART), holder, _NEVER_APART),
            waited=group.waited + counts if name == self.call.only[0] else group.waited,
        )

    def _after_update(self, groups: dict[str, Group]) -> dict[str, Group]:
        """Empties the groups. The call has not waited after all."""
        return {
            name: _emptied(group, True)._replace(
                drops=jnp.zeros_like(group.drops),
                replica=jnp.where(group.replica == _NEVER_APART, _NEVER_APART, jnp.zeros_like(group.replica)),
                waited=group.waited - 1 if name == self.call.only[0] else group.waited,
            )
            for name, group in groups.items()
        }

    def _exchanged(self, grads: Flat) -> Flat:
        return replicas.mean(grads, self.call.axes)

    @functools.cached_property
    def _replica(self) -> jax.Array | int:
        return jax.lax.axis_index(self.call.axes) + 1 if self.call.keeps_gradients_apart else 0

    def _is_intact(self, groups: Mapping[str, Group]) -> jax.Array:
        """False if a program has copied one replica's state to the others. They then exchange on every call."""
        own = jnp.all(jnp.stack([(x.replica <= 0) | (x.replica == self._replica) for x in groups.values()]))
        return jax.lax.pmin(own, self.call.axes) if self.call.keeps_gradients_apart else own


def _emptied(group: Group, condition: Condition) -> Group:
    return group._replace(weight=jnp.where(condition, 0, group.weight), calls=jnp.where(condition, 0, group.calls))
