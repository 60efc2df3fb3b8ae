"""What a part is: one feature of a learner, such as its clip, its optax chain or its lookahead.

In a step, each of a learner's parts is asked three things, in this order:

1. `on_every_step` may change its state, whether or not the step is skipped.
2. `checks` names conditions that must hold, or else all learners skip the step.
3. `apply` changes the `Update` on its way from gradients to new parameters. Its results are kept only if the step is
   accepted.

A new part needs a `name`, `is_enabled` and `apply`, and if it keeps state also `init` and `roles`. All else has a
default that is safe. docs/architecture.md builds one.
"""

import abc
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple, Self, TypeVar, get_args

import jax
from jax.tree_util import DictKey, KeyPath

from learners.config.calls import Clock
from learners.config.schema import Config, Learner
from learners.config.selector import Selector
from learners.core.arrays import trees
from learners.core.arrays.codec import is_scaled
from learners.core.arrays.numerics import Condition
from learners.core.plan import PARAMS, Flat, LeafKey, Plan, PyTree
from learners.core.state import SkipReason, Slot, SubState
from learners.core.step import Step
from learners.errors import listing
from learners.optimizers.traits import Role

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Update:
    """One learner's update, as it passes through that learner's parts. All of its arrays are float32, or wider."""

    step: Step
    clock: Clock
    """The clock at which to read this learner's hyperparameters."""
    params: Flat
    """The leaves before the update. If every part works `leaf_by_leaf`, these may be only some of the learner's."""
    updates: Flat
    """The gradients at first. From the optimizer on, what is to be added to the parameters."""
    target: Flat | None = None
    """The new parameters, if a part has set them outright. Adding a difference would round them."""

    @property
    def new_params(self) -> Flat:
        """The parameters at which the update ends, as it now stands."""
        if self.target is not None:
            return self.target
        return {key: param + self.updates[key] for key, param in self.params.items()}

    def with_updates(self, updates: Flat) -> Self:
        """Returns a copy in which these leaves have other `updates`."""
        return dataclasses.replace(self, updates=self.updates | updates, target=None)

    def with_new_params(self, new_params: Flat) -> Self:
        """Returns a copy that ends at exactly these values for these leaves."""
        differences = {key: new - self.params[key] for key, new in new_params.items()}
        return dataclasses.replace(self, updates=self.updates | differences, target=self.new_params | new_params)


class Formula(NamedTuple):
    """How to get one leaf's weights to evaluate out of the state."""

    slots: tuple[Slot, ...]
    compute: Callable[..., jax.Array] | None = None
    """Takes the live weights and the arrays in the slots. If it is None, the one slot holds the result."""
    is_iterate: bool = False
    """Whether the live weights are only a trial point, as under optax's SAM. Averages then follow these."""


Metric = Callable[[PyTree, Clock], jax.Array]
"""Computes a scalar from a part's state after an update, and from the clock that the update read.

The state comes as it is stored. `codec.decode` turns an array that may be offloaded or int8 into a plain one.
"""


class Part(abc.ABC):
    """One feature of one learner. A part is static: all that changes is in the state that it is handed.

    State that belongs to a leaf goes into a dict by the leaf's path; `by_path` and `by_key` convert. Sharding, storage
    types, offload, `reset`, checkpoints and `explain` then follow from `roles`. A stack of layers is one leaf here,
    unless the plan has split it.
    """

    name: str
    """The name of its field in the learner's state, and its `kind` in checkpoints."""
    title: ClassVar[str] = ""
    """How messages name its state, if not by `name`."""
    roles: Mapping[str, Role] = {}
    """The role of each field of its state. If the state has no fields, as a dict by path has none, the key is ""."""
    leaf_by_leaf: bool = False
    """Whether `apply` gives the same results for a few leaves at a time as for all together."""
    elementwise: bool = False
    """Whether what it does to an element depends on that element alone, and so is right for one shard of a leaf."""
    starts_at_zero: bool = False
    """Whether its state starts at zero, or in an optax state the moments and counts. No program need then make them."""
    stays_finite: bool = False
    """Whether it cannot make a NaN or an infinity out of a finite update. If it can, the learner gets a dry run."""
    fuses_selects: bool = True
    """Whether the compiler can select between its results and the old values without storing both."""
    reads_weights: bool = True
    """Whether its results depend on the parameters. If no part's do, `as_optax` needs no `params`."""
    checks_the_loss: ClassVar[bool] = False
    """Whether `explain_skip` names the loss, and not the learner, if one of its checks fails."""
    fetches_own_state: ClassVar[bool] = False
    """Whether `apply` takes its state as stored, in order to fetch it from the host only on steps that need it."""
    not_in_optax: ClassVar[str | None] = None
    """If `as_optax` cannot express it: its key in the config, and the reason."""

    def __init__(self, plan: Plan, learner: str) -> None:
        self.plan = plan
        self.learner = learner
        self.options = plan.config.learners[learner]
        self.leaves = plan.owned[learner]

    # Before the first step.

    @staticmethod
    @abc.abstractmethod
    def is_enabled(config: Config, options: Learner) -> bool:
        """Returns whether a learner with these options has this part."""

    def problems(self) -> Iterator[str]:
        """Yields a message for each way in which its config does not fit the model."""
        return iter(())

    def selectors(self) -> list[Selector]:
        """Returns the selectors by which it tells leaves apart, so that the plan splits a stack where they do."""
        return []

    def init(self, params: Flat) -> PyTree:
        """Returns its first state, or None if it keeps none."""
        return None

    # In each step.

    def on_every_step(self, state: PyTree, step: Step) -> PyTree:
        """Returns its state with the changes that outlast a skip. On an accepted step, `apply` gets the result."""
        return state

    def checks(self, state: PyTree, step: Step) -> Iterator[tuple[SkipReason, Condition]]:
        """Yields conditions that must hold, each with the reason for which the step is skipped if it does not.

        `state` is that of the step before, without the changes of `on_every_step`. The learner's gradient norm is
        `step.norms[self.learner]`. A new reason needs a member of `SkipReason`, a place in `stage._CAUSES_FIRST` and a
        sentence in `skip_source.py`.
        """
        return iter(())

    def shared_settings(self) -> tuple[object, ...]:
        """Returns the config's entries outside the learner's options that it reads, to have their schedules checked."""
        return ()

    def apply(self, state: PyTree, update: Update) -> tuple[PyTree, Update]:
        """Returns its new state, and the update as the next part is to get it."""
        return state, update

    def metrics(self) -> dict[str, Metric]:
        """Returns its metrics by name. They are computed from its state, so it must store whatever it reports.

        They are reported as `LEARNER/NAME`. So is each scheduled key of the learner, whose name they should not take.
        """
        return {}

    # For checkpoints, reports and evaluation.

    def state_in(self, sub_state: SubState) -> PyTree:
        """Returns its field of a learner's state, or None if there is none."""
        return getattr(sub_state, self.name, None)

    def describe(self, state: PyTree) -> Iterator[tuple[Slot, Role | None]]:
        """Yields the slot and the role of each array of its state, in pytree order."""
        for path, _ in jax.tree.leaves_with_path(state):
            leaf, fields = self._split_path(path)
            slot = Slot(self.name, self.learner, self.slot_name(fields), leaf)
            yield slot, self._role_of(fields[-1] if fields else "")

    def _role_of(self, field: str) -> Role:
        role = self.roles.get(field)
        if role is None or role not in get_args(Role):
            raise TypeError(
                f"`roles` of '{self.name}' must map the field '{field}' to one of {listing(get_args(Role))}."
            )
        return role

    @staticmethod
    def slot_name(fields: tuple[str, ...]) -> str:
        """Returns an array's name in checkpoints. `fields` are the keys that lead to it, less its leaf's path."""
        return ".".join(fields)

    def what_is_not_elementwise(self) -> str:
        """Returns the words by which an error names the setting that keeps it from being `elementwise`."""
        return f"`{self.name}`"

    def restrict(self, state: PyTree, keys: Collection[LeafKey]) -> PyTree:
        """Returns its state with None in the place of the arrays that belong to other leaves than these."""

        def keep(path: KeyPath, array: jax.Array) -> jax.Array | None:
            leaf, _ = self._split_path(path)
            return array if leaf is None or leaf in keys else None

        return jax.tree.map_with_path(keep, state, is_leaf=is_scaled)

    @staticmethod
    def evaluation_weights(slots: Sequence[Slot]) -> dict[LeafKey, Formula]:
        """Returns a formula for each leaf whose weights to evaluate are in its state.

        It is given slots and no plan, so that it can also serve a checkpoint that is read without its config.
        """
        return {}

    def _split_path(self, path: KeyPath) -> tuple[LeafKey | None, tuple[str, ...]]:
        """Splits a path into the state into the leaf that it names, if any, and its other keys."""
        for index, entry in enumerate(path):
            if isinstance(entry, DictKey) and (PARAMS, entry.key) in self.plan.by_key:
                other_entries = path[:index] + path[index + 1 :]
                return (PARAMS, str(entry.key)), trees.names(other_entries)
        return None, trees.names(path)


class Observer(Part):
    """A part that needs more from the backward pass than gradients, as K-FAC needs each layer's moments.

    It adds a dummy argument to the loss, the probe, whose gradient is the statistics that it wants.
    """

    @abc.abstractmethod
    def why_gradients_are_not_enough(self) -> str:
        """Returns the reason that an error gives if the caller has brought finished gradients."""

    @abc.abstractmethod
    def probe(self) -> PyTree:
        """Returns zeros in the shape of its statistics."""

    @abc.abstractmethod
    def due(self, state: PyTree, clock: Clock) -> jax.Array:
        """Returns whether the next update needs statistics."""

    @abc.abstractmethod
    def watch(self, loss: Callable[[Flat], T], weights: Flat, probe: PyTree, due: jax.Array) -> T:
        """Returns `loss(weights)`, computed so that its gradient by the probe is the statistics."""

    @abc.abstractmethod
    def weigh(self, statistics: PyTree, weight: jax.Array) -> PyTree:
        """Returns the statistics as they would be if the loss had been multiplied by `weight`."""

    @abc.abstractmethod
    def normalize(self, total: PyTree, weights: jax.Array) -> PyTree:
        """Returns the statistics of the whole batch, from their weighed sum and each microbatch's weight."""


def by_path(leaves: Flat) -> dict[str, jax.Array]:
    """Turns keys such as `("params", "head/kernel")` into paths such as "head/kernel", by which state is stored."""
    return {path: value for (_, path), value in leaves.items()}


def by_key(state: Mapping[str, jax.Array | None]) -> Flat:
    """Undoes `by_path`, and leaves out the leaves that `Part.restrict` has set to None."""
    return {(PARAMS, path): value for path, value in state.items() if value is not None}
