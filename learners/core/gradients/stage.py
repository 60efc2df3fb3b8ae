"""What a gradient stage is: one step on the way from a loss to the gradients of an update."""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from learners.config.calls import Clock
from learners.config.schema import Config
from learners.core.arrays import codec, placing, varying
from learners.core.arrays.numerics import Condition, any_of, condensed, norm
from learners.core.gradients.loss import Loss, Reported
from learners.core.parts import parts_of
from learners.core.parts.base import Lent, Observer, is_in_phase
from learners.core.plan import FP8, Flat, LeafKey, Plan, PyTree
from learners.core.state import SkipReason, State
from learners.optimizers.traits import Role

Objective = Callable[[Flat, PyTree, jax.Array | None], tuple[jax.Array, Loss]]
"""From weights, a batch and a key to the number to differentiate, and to the loss as the user gave it."""
Statistics = dict[tuple[str, str], PyTree]
"""What parts have observed in the backward pass, by learner and part."""
StageState = dict[str, dict[str, PyTree]]
"""By stage, and then by learner."""
Check = tuple[SkipReason, Condition]
"""The reason to skip a step unless the condition holds."""

# Causes come before their effects: an empty batch also has NaN gradients. NONE is for a call that is not `ready`.
_CAUSES_FIRST = "NONE REPLICA EMPTY_BATCH GRADIENT STATE_UPDATE LOSS HYPERPARAMETER NORM SPIKE RESULT".split()  # noqa: SIM905


def in_order(checks: Iterable[Check]) -> list[Check]:
    return sorted(checks, key=lambda check: _CAUSES_FIRST.index(check[0].name))


def first_reason(checks: Sequence[Check]) -> jax.Array:
    found = jnp.int32(SkipReason.NONE)
    for why, holds in reversed(checks):
        found = found if holds is True else jnp.where(holds, found, int(why))
    return found


class Gradients(NamedTuple):
    """What a stage returns."""

    grads: Flat
    """By leaf, or by the variable that holds it. `Call.by_leaf` gives the former."""
    weight: ArrayLike
    """How much of the data they stand for."""
    state: StageState
    """It is stored whether or not the step is skipped."""
    ready: Condition
    """If False, the call writes only its state updates, and is not reported as skipped. Set it outside microbatches."""
    statistics: Statistics
    state_updates: Flat
    """By leaf. Advanced RNG state is among them."""
    reported: Reported
    checks: dict[SkipReason, jax.Array]
    """The reason to skip the step unless each holds."""
    value: jax.Array | None = None
    """The loss that the gradients belong to, if that is not the one reported."""
    dropped: jax.Array | None = None
    """A `SkipReason` for this call alone, where the gradients are those of others."""
    blamed: jax.Array | None = None
    """What `blame` found for that."""
    forgiven: jax.Array | None = None
    """How many of `consecutive_skips` were such calls, whose run this one ends."""
    filled: jax.Array | None = None
    """The share of the update's calls that have been made, if it has several."""
    lent: Mapping[str, Lent] = {}
    """For the learners that search along their update."""

    @property
    def loss(self) -> jax.Array | None:
        return self.reported.metrics.get("loss") if self.value is None else self.value

    def requiring(self, reason: SkipReason, holds: ArrayLike) -> Self:
        return self._replace(checks=self.checks | {reason: jnp.logical_and(self.checks.get(reason, True), holds)})


Compute = Callable[[Objective | None, Flat, PyTree, jax.Array | None, StageState], Gradients]
"""`(loss, weights, batch, key, state)`. There is no loss if the caller has brought gradients, as to `update`."""


class Call(NamedTuple):
    """What all stages know about a call."""

    plan: Plan
    state: State
    only: tuple[str, ...]
    """The learners that it includes."""
    axes: tuple[str, ...]
    """Those along which replicas share the batch."""
    inputs: dict[str, jax.Array]
    flush: Condition = False
    """Whether it ends a group of accumulated calls."""
    value_fn: Objective | None = None
    """The loss for a line search, from a caller who has brought the gradients."""

    @property
    def clock(self) -> Clock:
        """At which to read a stage's hyperparameters."""
        return Clock(self.state.applied, self.inputs, self.plan.real)

    def clock_of(self, learner: str) -> Clock:
        return self.clock._replace(step=self.state.learners[learner].clock)

    @property
    def splits_the_batch(self) -> bool:
        return self.plan.config.parts_of_a_batch[0] > 1 or any(jax.lax.axis_size(axis) > 1 for axis in self.axes)

    @property
    def keeps_gradients_apart(self) -> bool:
        """Whether each replica accumulates its own. State that is typed as the same on all cannot hold those."""
        if self.plan.config.accumulate == 1 or not self.axes:
            return False
        able = varying.axes_of(self.state.step) if varying.is_tracked() else varying.manual_axes()
        return {*self.axes} <= {*able}

    @property
    def trained(self) -> list[LeafKey]:
        return self.plan.trained(self.only)

    @property
    def fp8_scales(self) -> list[LeafKey]:
        """Their gradients are their next values."""
        return [leaf.key for leaf in self.plan.leaves if leaf.collection == FP8 and leaf.takes_state_updates]

    @property
    def running(self) -> dict[str, Condition]:
        """For each included learner, whether this step lies in its phase."""
        return {x: is_in_phase(self.plan.config.learners[x], self.state.learners[x].clock) for x in self.only}

    @property
    def needs_gradients(self) -> Condition:
        needed = any_of(bool(self.fp8_scales), *self.running.values())
        # Outside `jit`, a branch would be compiled on every call.
        return needed if isinstance(needed, jax.core.Tracer) else bool(needed)

    @property
    def observers(self) -> dict[tuple[str, str], Observer]:
        parts = (part for name in self.only for part in parts_of(self.plan, name))
        return {(part.learner, part.name): part for part in parts if isinstance(part, Observer)}

    def by_leaf(self, values: Flat) -> Flat:
        """The gradients or the weights of the leaves that train in this call, typed like their state."""
        leaves = codec.take(self.plan, values, self.trained)
        return placing.typed_like_state(self.plan, leaves)

    def norm(self, leaves: Flat) -> jax.Array:
        """Over the leaves that train. Those of a learner outside its phase count nowhere."""
        own = {name: norm(leaves[key] for key in self.plan.trained([name])) for name in self.only}
        return norm(jnp.where(running, own[name], 0) for name, running in self.running.items())

    def sizes(self, grads: Flat) -> Flat:
        """For each leaf that trains, a small array with the norm of its gradient, layer by layer."""
        leaves = codec.take(self.plan, grads, self.trained)
        return {key: condensed(grad, self.plan.by_key[key].layer_axis) for key, grad in leaves.items()}

    def are_finite(self, sizes: Flat) -> jax.Array:
        """Whether the gradients of these sizes are, on all replicas."""
        is_finite = jnp.isfinite(self.norm(sizes))
        return jax.lax.pmin(is_finite, self.axes) if self.keeps_gradients_apart else is_finite

    def differentiated(self, weights: Flat) -> Flat:
        """The variables to differentiate by. Those that cannot move stay out of the backward pass."""
        return codec.holding(self.plan, weights, self.trained + self.fp8_scales)

    def probes(self, near: PyTree) -> Statistics:
        """Zeros in the shape of all statistics, on the mesh of the arrays in `near`."""
        return placing.replicated({name: part.probe() for name, part in self.observers.items()}, placing.mesh_of(near))

    def weigh(self, statistics: Statistics, weight: jax.Array) -> Statistics:
        """As if the loss had been multiplied by `weight`."""
        return {name: part.weigh(statistics[name], weight) for name, part in self.observers.items()}


class Stage(abc.ABC):
    """Wraps the stage inside it. It may change that one's arguments, call it several times, and change its result.

    Its state is kept for each learner, as a part's is. So `roles` is all that the rest of the library needs to know.
    But unlike a part's, it is stored even on a skipped step, and for a learner that is not `running`. So a stage that
    keeps gradients must keep a NaN out itself.

    Weights and gradients are dicts by keys such as `("params", "head/kernel")`, and hold whole stacks. `call.by_leaf`
    takes out the leaves that train, and `codec.put` puts changed ones back. A key of the schema's type `NonNegative`
    takes a schedule: read it with `value_at(self.config.KEY, self.call.clock)`, and the verdict checks the value.

    The outermost stage sees the whole batch, and gradients that are unscaled and the same on all replicas. A stage that
    cannot do without the loss or a key raises a `ConfigError` where they are None, and sets `not_in_optax`.
    """

    name: ClassVar[str]
    """Its field in each learner's state, and its `kind` in checkpoints."""
    roles: Mapping[str, Role] = {}
    not_in_optax: ClassVar[str | None] = None
    """Its key in the config, and why `as_optax` cannot express it."""

    def __init__(self, call: Call, inner: Compute) -> None:
        self.call, self.inner, self.config = call, inner, call.plan.config

    @staticmethod
    @abc.abstractmethod
    def is_enabled(config: Config) -> bool: ...

    @staticmethod
    def init(config: Config, weights: Flat) -> PyTree:
        """The first state of a learner with these leaves, or None if it keeps none."""
        return None

    @staticmethod
    def metrics(config: Config, state: Mapping[str, PyTree]) -> dict[str, jax.Array]:
        """From the included learners' state after the call. Their names may depend on the config alone."""
        return {}

    @abc.abstractmethod
    def __call__(
        self, loss: Objective | None, weights: Flat, batch: PyTree, key: jax.Array | None, state: StageState
    ) -> Gradients: ...
