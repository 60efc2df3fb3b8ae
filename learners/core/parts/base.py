"""What a part is: one feature of a learner, with its checks, its state and its share of the update."""

import abc
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import jax
from jax.tree_util import DictKey, KeyPath

from learners.config.calls import Clock
from learners.config.schema import Config, Learner
from learners.config.selector import Selector
from learners.core.arrays import trees
from learners.core.arrays.codec import is_scaled
from learners.core.arrays.numerics import Condition, all_of
from learners.core.plan import PARAMS, Flat, LeafKey, Plan, PyTree
from learners.core.state import SkipReason, Slot, SubState
from learners.optimizers.traits import Role

T = TypeVar("T")


class Lent(NamedTuple):
    """The loss, for a learner's line search."""

    loss: Callable[[Flat], jax.Array]
    """Of that learner's leaves. It can be differentiated."""
    value: jax.Array
    grads: Flat | None = None
    """The caller's `grad=`, in the place of the step's own gradients."""


class Context(NamedTuple):
    """What is known about a learner's step before anything moves."""

    clock: Clock
    """At which to read the learner's hyperparameters."""
    running: Condition
    """Whether this step lies in the learner's phase."""
    updates: jax.Array
    """How often the learner has run before."""
    shared_clock: Clock
    """At which to read hyperparameters that all learners share."""
    norm: jax.Array
    """Of the learner's gradients, before any clip."""
    total_norm: jax.Array
    """Of all learners' gradients."""
    statistics: Mapping[str, PyTree]
    """What each `Observer` has seen in the backward pass."""
    keywords: Mapping[str, Any]
    """The caller's further keywords, such as `value`."""
    grads: Flat
    """Of all learners, before any clip. `codec.take` gives a leaf's."""
    lent: Lent | None
    filled: jax.Array | None
    """Under `accumulate`, the share of the update's calls that have been made."""


@dataclasses.dataclass(frozen=True)
class Update:
    """A learner's update in progress. All of its arrays are float32, or wider."""

    context: Context
    weights: Flat
    """The leaves before the update. Under offload, these may be only some of the learner's."""
    direction: Flat
    """The gradients at first. From the optimizer on, what is to be added to the weights."""
    target: Flat | None = None
    """The new weights, where a part has set them outright. Adding a difference would round them."""

    @property
    def new_weights(self) -> Flat:
        if self.target is not None:
            return self.target
        return {key: weight + self.direction[key] for key, weight in self.weights.items()}

    def along(self, direction: Flat) -> Self:
        """This update, with another direction for these leaves."""
        return dataclasses.replace(self, direction=self.direction | direction, target=None)

    def to(self, target: Flat) -> Self:
        """This update, ending at exactly these weights for these leaves."""
        direction = self.direction | {key: new - self.weights[key] for key, new in target.items()}
        return dataclasses.replace(self, direction=direction, target=self.new_weights | target)


class Formula(NamedTuple):
    """How to get the weights to evaluate for one leaf."""

    slots: tuple[Slot, ...]
    compute: Callable[..., jax.Array] | None = None
    """Takes the live weights and the arrays in the slots. Without it, the one slot holds the result."""
    is_iterate: bool = False
    """True if the live weights are only a probe, so that averages too must follow these."""


Metric = Callable[[PyTree, Clock], jax.Array]
"""From a part's state after an update, and the clock that the update read, to a scalar."""


class Part(abc.ABC):
    """One feature of one learner. A part is static: all that changes is in the state that it is handed.

    State that belongs to a leaf goes into dicts by the leaf's path. Sharding, storage types, offload, `reset`,
    checkpoints and `explain` then follow from `roles`.
    """

    name: str
    """Its field in the learner's state, and its `kind` in checkpoints."""
    title: ClassVar[str] = ""
    """How messages name its state, if not by `name`."""
    roles: Mapping[str, Role] = {}
    """The role of each field of its state. The key is "" if the state has no fields."""
    leaf_by_leaf: bool = False
    """Whether `apply` gives the same for a few leaves at a time as for all together."""
    elementwise: bool = False
    """Whether what it does to an element depends on that element alone, and so holds for one shard of a leaf."""
    starts_at_zero: bool = False
    """Whether its state does, or in an optax state the moments and counts. They then need no program to make them."""
    stays_finite: bool = False
    """Whether it cannot make a NaN or an infinity out of a finite update. If not, the learner's results are checked."""
    fuses_selects: bool = True
    """Whether the compiler can select between its results and the old values without storing both."""
    reads_weights: bool = True
    """Whether its share of the update depends on them. If none does, `as_optax` needs no `params`."""
    checks_the_loss: ClassVar[bool] = False
    """Whether a skip that it asks for is blamed on the loss, and not on its learner."""
    fetches_own_state: ClassVar[bool] = False
    """Whether `apply` takes offloaded state as it lies, to move it only on the steps that need it."""
    not_in_optax: ClassVar[str | None] = None
    """Its key in the config, and why `as_optax` cannot express it."""

    def __init__(self, plan: Plan, learner: str) -> None:
        self.plan, self.learner = plan, learner
        self.options = plan.config.learners[learner]
        self.leaves = plan.owned[learner]

    @staticmethod
    @abc.abstractmethod
    def is_enabled(config: Config, options: Learner) -> bool:
        """Whether a learner with these options has this part."""

    def apply(self, state: PyTree, update: Update) -> tuple[PyTree, Update]:
        """Its share of an accepted update."""
        return state, update

    def shared_settings(self) -> tuple[object, ...]:
        """The entries outside the learner's own options whose schedules it reads, for the verdict to check."""
        return ()

    def problems(self) -> Iterator[str]:
        """Why its config does not fit the model."""
        return iter(())

    def selectors(self) -> list[Selector]:
        """Those by which it tells leaves apart. A span of layers ends wherever one of them does."""
        return []

    def init(self, weights: Flat) -> PyTree:
        """Its first state, or None if it keeps none."""
        return None

    def state_in(self, own: SubState) -> PyTree:
        return getattr(own, self.name, None)

    def describe(self, state: PyTree) -> Iterator[tuple[Slot, Role | None]]:
        """The slot and the role of each array of its state, in pytree order."""
        for path, _ in jax.tree.leaves_with_path(state):
            leaf, fields = self._split(path)
            yield Slot(self.name, self.learner, self.slot_name(fields), leaf), self.roles[fields[-1] if fields else ""]

    @staticmethod
    def slot_name(fields: tuple[str, ...]) -> str:
        """The name of an array in checkpoints, from the keys that lead to it, less its leaf's path."""
        return ".".join(fields)

    def what_is_not_elementwise(self) -> str:
        return f"`{self.name}`"

    def restrict(self, state: PyTree, keys: Collection[LeafKey]) -> PyTree:
        """Its state without the arrays of other leaves than these."""

        def keep(path: KeyPath, array: jax.Array) -> jax.Array | None:
            leaf, _ = self._split(path)
            return array if leaf is None or leaf in keys else None

        return jax.tree.map_with_path(keep, state, is_leaf=is_scaled)

    def checks(self, state: PyTree, context: Context) -> Iterator[tuple[SkipReason, Condition]]:
        """Conditions that must hold, or else all learners skip the step."""
        return iter(())

    def after_verdict(self, state: PyTree, context: Context) -> PyTree:
        """The one way to change its state on a skipped step. It runs on accepted steps too, ahead of `apply`."""
        return state

    def metrics(self) -> dict[str, Metric]:
        return {}

    @staticmethod
    def evaluation_weights(slots: Sequence[Slot]) -> dict[LeafKey, Formula]:
        """Where the weights to evaluate are not the live ones. Given slots alone, it also serves checkpoints."""
        return {}

    def _split(self, path: KeyPath) -> tuple[LeafKey | None, tuple[str, ...]]:
        """The leaf that a path into the state names, and its other keys."""
        for index, entry in enumerate(path):
            if isinstance(entry, DictKey) and (PARAMS, entry.key) in self.plan.by_key:
                return (PARAMS, str(entry.key)), trees.names(path[:index] + path[index + 1 :])
        return None, trees.names(path)


class Observer(Part):
    """A part that needs more from the backward pass than gradients. It gets that as the gradient of a probe."""

    @abc.abstractmethod
    def why_gradients_are_not_enough(self) -> str: ...

    @abc.abstractmethod
    def probe(self) -> PyTree:
        """Zeros in the shape of its statistics."""

    @abc.abstractmethod
    def due(self, state: PyTree, clock: Clock) -> jax.Array:
        """Whether the next update wants statistics."""

    @abc.abstractmethod
    def watch(self, loss: Callable[[Flat], T], weights: Flat, probe: PyTree, due: jax.Array) -> T:
        """`loss(weights)`, whose gradient by the probe is the statistics."""

    @abc.abstractmethod
    def weigh(self, statistics: PyTree, weight: jax.Array) -> PyTree:
        """One microbatch's term in a sum over all of them."""

    @abc.abstractmethod
    def normalize(self, total: PyTree, weights: jax.Array) -> PyTree:
        """From that sum and the microbatches' weights to the statistics of the whole batch."""


def by_path(leaves: Flat) -> dict[str, jax.Array]:
    return {path: value for (_, path), value in leaves.items()}


def by_key(state: Mapping[str, jax.Array | None]) -> Flat:
    """The reverse of `by_path`, for the leaves that `restrict` has left."""
    return {(PARAMS, path): value for path, value in state.items() if value is not None}


def is_in_phase(options: Learner, clock: jax.Array) -> Condition:
    """Whether this step of its clock lies in a learner's phase."""
    return all_of(
        options.start_step == 0 or clock >= options.start_step,
        options.stop_step is None or clock < options.stop_step,
        options.period == 1 or (clock - options.start_step) % options.period == 0,
    )
