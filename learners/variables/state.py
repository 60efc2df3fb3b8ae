"""`LearnerState`: the core's arrays together with their plan, as JAX and Flax see them."""

import dataclasses
from collections.abc import Iterable
from typing import Any, Self

import jax
from flax import serialization
from jax.tree_util import GetAttrKey

from learners.core.placing.specs import axes_of
from learners.core.plan import Plan, PyTree
from learners.core.planning import blueprint
from learners.core.state import AverageState, State, SubState


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False)
class LearnerState:
    """What `CompositeLearner.init` returns. The plan rides along as static metadata and is never saved."""

    step: jax.Array
    """Calls so far."""
    applied: jax.Array
    """Accepted updates so far."""
    consecutive_skips: jax.Array
    learners: dict[str, SubState]
    averages: dict[str, AverageState]
    plan: Plan

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def tree_flatten(self) -> tuple[tuple[PyTree, ...], "_Metadata"]:
        return (self.step, self.applied, self.consecutive_skips, self.learners, self.averages), _Metadata(self.plan)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[GetAttrKey, PyTree]], "_Metadata"]:
        children, metadata = self.tree_flatten()
        return list(zip(map(GetAttrKey, State._fields), children, strict=True)), metadata

    @classmethod
    def tree_unflatten(cls, metadata: "_Metadata", children: State) -> Self:
        return cls(*children, metadata.plan)


def arrays_of(state: LearnerState) -> State:
    return State(state.step, state.applied, state.consecutive_skips, state.learners, state.averages)


def assemble(plan: Plan, leaves: Iterable[PyTree]) -> LearnerState:
    """The state with these leaves, one for each entry of the plan's blueprint."""
    return LearnerState(*blueprint.of(plan).assemble(leaves), plan)


class _Metadata:
    """A plan as pytree metadata, where a spec that a traced `init` could not see agrees with any other.

    That lets the trees from `shardings`, `eval_shape(init)`, `jit(init)` and a plain `init` stand for each other.
    """

    __slots__ = ("plan",)

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Metadata):
            return False
        a, b = self.plan, other.plan
        if a is b:
            return True
        if (a.config, a.leaves, a.cohorts) != (b.config, b.leaves, b.cohorts):
            return False
        if a.layout is None or b.layout is None or a.layout.mesh != b.layout.mesh:
            return a.layout is b.layout
        return all(
            x is None or y is None or axes_of(x, len(leaf.shape)) == axes_of(y, len(leaf.shape))
            for leaf, x, y in zip(a.leaves, a.layout.specs, b.layout.specs, strict=True)
        )

    def __hash__(self) -> int:
        return hash(self.plan)

    def __repr__(self) -> str:
        return repr(self.plan)


def _to_state_dict(state: LearnerState) -> dict[str, Any]:
    stored: dict[str, Any] = serialization.to_state_dict(arrays_of(state))
    return stored


def _from_state_dict(state: LearnerState, stored: dict[str, Any]) -> LearnerState:
    restored: State = serialization.from_state_dict(arrays_of(state), stored)
    return LearnerState(*restored, state.plan)


serialization.register_serialization_state(LearnerState, _to_state_dict, _from_state_dict)
