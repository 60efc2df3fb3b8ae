"""What a gradient stage is: a wrapper around the backward pass, such as loss scaling, SAM or microbatches.

A stage is called like the backward pass itself, and calls `self.inner`, which is the next stage or that pass. It may
change the arguments, call it several times, and change its result. SAM, for one, calls it, moves the variables uphill,
and calls it again. docs/architecture.md builds a new stage.
"""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from learners.config.schema import Config
from learners.core.arrays.numerics import Condition
from learners.core.gradients.loss import Loss, Reported
from learners.core.plan import Flat, PyTree
from learners.core.state import SkipReason
from learners.core.step import SearchLoss, Statistics, Step
from learners.optimizers.traits import Role

Objective = Callable[[Flat, PyTree, jax.Array | None], tuple[jax.Array, Loss]]
"""Takes variables, a batch and an rng. Returns the number to differentiate, and the `Loss` as the user gave it."""
StageState = dict[str, dict[str, PyTree]]
"""The state of all stages: by the stage's name, and then by learner."""
Check = tuple[SkipReason, Condition]
"""A condition that must hold, and the reason for which the step is skipped if it does not."""

# Causes come before their effects: an empty batch also has NaN gradients.
_CAUSES_FIRST = (
    SkipReason.REPLICA,
    SkipReason.EMPTY_BATCH,
    SkipReason.GRADIENT,
    SkipReason.STATE_UPDATE,
    SkipReason.LOSS,
    SkipReason.HYPERPARAMETER,
    SkipReason.NORM,
    SkipReason.SPIKE,
    SkipReason.RESULT,
)


def causes_first(checks: Iterable[Check]) -> list[Check]:
    """Sorts checks so that the first one which fails is the likely cause of the others."""
    return sorted(checks, key=lambda check: _CAUSES_FIRST.index(check[0]))


def first_failure(checks: Sequence[Check]) -> jax.Array:
    """Returns the `SkipReason` of the first check that fails, which is 0 if none does."""
    first = jnp.int32(SkipReason.NONE)
    for reason, ok in reversed(checks):
        if ok is not True:
            first = jnp.where(ok, first, int(reason))
    return first


class GroupStatus(NamedTuple):
    """Under `accumulate`, what has become of this call, and of the group of calls that it belongs to."""

    should_emit: jax.Array
    """Whether this call is to make the group's update. A good call that is not writes only its state updates."""
    progress: jax.Array
    """The share of the group's calls that have been made, up to 1."""
    loss: jax.Array | None
    """The group's mean loss, if the caller has given losses."""
    drop_reason: jax.Array
    """The `SkipReason` for which this call was left out of the group, or 0."""
    drop_source: jax.Array
    """What `skip_source` has found for that reason."""
    ended_drops: jax.Array
    """If this call ends a series of dropped ones, their number, which is taken out of `consecutive_skips` again."""


class Gradients(NamedTuple):
    """What the backward pass returns, and so what each stage returns."""

    grads: Flat
    """By leaf, or by the variable that holds the leaf. `Call.trained_leaves` gives the former from either."""
    sample_weight: ArrayLike
    """How much data the gradients stand for, as `Loss.weight` says it."""
    stage_state: StageState
    """The stages' new state. It is stored whether or not the step is skipped."""
    reported: Reported
    state_updates: Flat
    """By leaf. Advanced RNG state is among them."""
    statistics: Statistics
    checks: dict[SkipReason, jax.Array]
    """Conditions that must hold, by the reason for which the step is skipped otherwise. `with_check` adds one."""
    group: GroupStatus | None = None
    """Accumulation sets this, and no other stage does."""
    search_losses: Mapping[str, SearchLoss] = {}
    """By learner, for those that have a line search."""

    @property
    def loss(self) -> jax.Array | None:
        """The loss that the gradients belong to, if it is known."""
        if self.group is not None:
            return self.group.loss
        return self.reported.metrics.get("loss")

    def with_check(self, reason: SkipReason, ok: ArrayLike) -> Self:
        """Returns a copy whose step is skipped, for this reason, unless `ok` holds."""
        all_ok = jnp.logical_and(self.checks.get(reason, True), ok)
        return self._replace(checks=self.checks | {reason: all_ok})


GradientFn = Callable[[Objective | None, Flat, PyTree, jax.Array | None, StageState], Gradients]
"""The backward pass with some stages around it. `Stage.__call__` describes its arguments."""


class Stage(abc.ABC):
    """One wrapper around the backward pass. An instance lives for one step.

    A stage keeps its state for each learner, as a part does, and `roles` is all that the rest of the library needs to
    know about it. But unlike a part's, this state is stored even on a skipped step, and for a learner that is not
    active. The verdict judges what a stage returns, but cannot undo its state. So a stage that keeps gradients must
    keep a NaN out itself, and an outlier stays in. State that a skip must hold back belongs in a part.

    A stage just inside `Accumulation` sees each call's gradients for the whole batch, unscaled and averaged over the
    replicas, unless those accumulate. One outside it would see a group's unfinished mean on every call.

    A config key of the type `Fraction`, `Positive` or `NonNegative` takes a schedule or an input. Read it with
    `value_at(self.config.KEY, self.step.clock)`. The verdict skips a step on which its value is out of range.
    """

    name: ClassVar[str]
    """The name of its field in each learner's state, and its `kind` in checkpoints."""
    roles: Mapping[str, Role] = {}
    """The role of each field of its state. If the state has no fields, as a dict by path has none, the key is ""."""
    not_in_optax: ClassVar[str | None] = None
    """If `as_optax` cannot express it: its key in the config, and the reason."""

    def __init__(self, step: Step, inner: GradientFn) -> None:
        self.step = step
        self.inner = inner
        self.call = step.call
        self.config = step.plan.config

    @staticmethod
    @abc.abstractmethod
    def is_enabled(config: Config) -> bool:
        """Returns whether this config has the stage."""

    @staticmethod
    def init(config: Config, params: Flat) -> PyTree:
        """Returns its first state for a learner with these leaves, or None if it keeps none."""
        return None

    @staticmethod
    def metrics(config: Config, state: Mapping[str, PyTree]) -> dict[str, jax.Array]:
        """Computes its metrics from its new state for each included learner. Their names may depend only on `config`.

        They are reported under the very names that it returns. To learn those,
        it is also called with no learner in `state`.
        """
        return {}

    @abc.abstractmethod
    def __call__(
        self, objective: Objective | None, variables: Flat, batch: PyTree, rng: jax.Array | None, state: StageState
    ) -> Gradients:
        """Computes the gradients.

        Args:
            objective: the loss function. It is None if the caller has brought the gradients, as to `update`. A stage
                that cannot do without it then raises a `ConfigError`, and sets `not_in_optax`.
            variables: by keys such as `("params", "head/kernel")`, with stacks whole. `self.call.trained_leaves` picks
                the leaves that train, and `codec.put` puts changed ones back.
            batch: the user's batch, or the part of it that an outer stage has cut out.
            rng: a PRNG key, or None if the caller has given none.
            state: the state of all stages. To change its own, a stage sets `stage_state[self.name]` in its result.
        """
