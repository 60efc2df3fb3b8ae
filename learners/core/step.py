"""The two bundles that describe one call of `update` or `step`: `Call` is its static side, and `Step` holds its arrays.

Gradient stages, the verdict and parts all read a `Step`.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from learners.config.calls import Clock
from learners.core.arrays import codec, placing, varying
from learners.core.arrays.numerics import Condition, all_of, any_of
from learners.core.plan import FP8, Flat, LeafKey, Plan, PyTree
from learners.core.state import State

Statistics = dict[tuple[str, str], PyTree]
"""What parts have observed in the backward pass, by the names of the learner and of the part."""


class Call(NamedTuple):
    """What is known about a call before it is traced. It is hashable, and a static argument of the jitted update."""

    plan: Plan
    learners: tuple[str, ...]
    """The names of the learners that the call includes: all, unless the caller has passed `only`."""
    axes: tuple[str, ...] = ()
    """The axes along which replicas share the batch. Only the gradient stages see them, and `value_fn`."""
    static_args: tuple[tuple[str, Any], ...] = ()
    """The extra arguments for optax that are no arrays."""
    after_update: Callable[[Plan, dict[str, PyTree], Clock, Flat], Flat] | None = None
    """The user's hook. It takes the plan, `aux`, the clock and all variables, and returns state updates."""
    value_fn: Callable[..., Any] | None = None
    """The loss for a line search, from a caller who has brought the gradients."""
    returns_deltas: bool = False
    """Whether the caller is `as_optax`, which needs what to add to each variable."""
    max_skips: int | None = None
    """The `max_skips` of `as_optax`, which decides when those deltas are NaN."""

    @property
    def trained(self) -> list[LeafKey]:
        """The leaves of the included learners."""
        return self.plan.trained(self.learners)

    @property
    def fp8_scales(self) -> list[LeafKey]:
        """The leaves whose gradients are their next values."""
        return [leaf.key for leaf in self.plan.leaves if leaf.collection == FP8 and leaf.takes_state_updates]

    @property
    def splits_the_batch(self) -> bool:
        """Whether the loss sees only a part of the batch at a time, because of microbatches or replicas."""
        microbatch_count, _ = self.plan.config.parts_of_a_batch
        return microbatch_count > 1 or any(jax.lax.axis_size(axis) > 1 for axis in self.axes)

    def may_read_the_loss(self, learner: str) -> bool:
        """Returns whether the learner's optimizer reads `value=`. A registered one may, unless it says otherwise."""
        transforms = self.plan.config.learners[learner].optimizer.walk()
        return any(transform.traits.needs_loss is not False for transform in transforms)

    def trained_leaves(self, values: Flat) -> Flat:
        """Picks the leaves that train out of variables or their gradients, and types them like their state."""
        leaves = codec.take(self.plan, values, self.trained)
        return placing.reshard_like_state(self.plan, leaves)

    def differentiated(self, variables: Flat) -> Flat:
        """Picks the variables to differentiate by. Those that cannot move stay out of the backward pass."""
        return codec.variables_holding(self.plan, variables, self.trained + self.fp8_scales)


class SearchLoss(NamedTuple):
    """The loss as one learner's line search needs it."""

    value_fn: Callable[[Flat], jax.Array]
    """The loss as a function of that learner's leaves. It can be differentiated."""
    value: jax.Array
    grads: Flat | None = None
    """The caller's `grad=`, which takes the place of the step's gradients."""


class Step(NamedTuple):
    """A call with its arrays, as they are before anything moves.

    The gradient stages run first, so they see the fields from `extra_args` on still empty.
    """

    call: Call
    state: State
    inputs: dict[str, jax.Array]
    """The value of each of the config's `inputs`."""
    flush: Condition = False
    """Whether this call ends a group of accumulated calls. Only the gradient stages see it."""

    extra_args: Mapping[str, Any] = {}
    """The caller's further keywords for optax, such as `value`."""
    grads: Flat = {}
    """The gradients of all included learners, before any clip. `codec.take` picks a leaf's."""
    partial_norms: Flat = {}
    """For each leaf that trains, a small array that has the norm of its gradient, layer by layer."""
    norms: Mapping[str, jax.Array] = {}
    """Each learner's gradient norm. It is 0 for a learner that is not active."""
    total_norm: jax.Array | float = 0.0
    statistics: Statistics = {}
    search_losses: Mapping[str, SearchLoss] = {}
    """By learner, for those that have a line search."""
    progress: jax.Array | None = None
    """Under `accumulate`, the share of the update's calls that have been made, up to 1."""

    @property
    def plan(self) -> Plan:
        return self.call.plan

    @property
    def clock(self) -> Clock:
        """The clock at which to read the hyperparameters that all learners share."""
        return Clock(self.state.applied, self.inputs, self.plan.real)

    def clock_of(self, learner: str) -> Clock:
        """Returns the clock at which to read one learner's hyperparameters."""
        return self.clock._replace(step=self.state.learners[learner].clock)

    def update_count(self, learner: str) -> jax.Array:
        """Returns how many updates the learner has made before this step."""
        return self.state.learners[learner].updates

    def is_active(self, learner: str) -> Condition:
        """Returns whether this step lies between the learner's `start_step` and `stop_step`, and on its `period`."""
        options = self.plan.config.learners[learner]
        clock = self.state.learners[learner].clock
        has_started = options.start_step == 0 or clock >= options.start_step
        has_not_stopped = options.stop_step is None or clock < options.stop_step
        is_on_period = options.period == 1 or (clock - options.start_step) % options.period == 0
        return all_of(has_started, has_not_stopped, is_on_period)

    def may_sit_out(self, learner: str) -> bool:
        """Returns whether there are calls, other than skipped ones, on which the learner makes no update."""
        return self.is_active(learner) is not True or self.plan.config.accumulate != 1

    @property
    def activity(self) -> dict[str, Condition]:
        """`is_active` for each included learner."""
        return {learner: self.is_active(learner) for learner in self.call.learners}

    @property
    def needs_gradients(self) -> Condition:
        """Whether anything reads this step's gradients. If nothing does, the backward pass can be left out."""
        is_needed = any_of(bool(self.call.fp8_scales), *self.activity.values())
        # Outside `jit`, a branch would be compiled on every call.
        return is_needed if isinstance(is_needed, jax.core.Tracer) else bool(is_needed)

    @property
    def accumulates_per_replica(self) -> bool:
        """Whether each replica accumulates its own gradients, so that they are exchanged only once for each update.

        That takes a state which may differ between the replicas. Under `shard_map`, its type may forbid that.
        """
        if self.plan.config.accumulate == 1 or not self.call.axes:
            return False
        may_vary_along = varying.axes_of(self.state.step) if varying.is_tracked() else varying.manual_axes()
        return set(self.call.axes) <= set(may_vary_along)
