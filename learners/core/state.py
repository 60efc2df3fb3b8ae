"""The pytrees that hold a run's state."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import optax
from jax.tree_util import GetAttrKey

from learners.core.plan import Plan
from learners.core.sharding import axes_of
from learners.matrix.kfac import KfacState


class SpikeState(NamedTuple):
    """Running statistics of a learner's accepted gradient norms."""

    seen: jax.Array
    mean: jax.Array
    variance: jax.Array


class SubState(NamedTuple):
    clock: jax.Array
    """Accepted calls that included the learner. Its schedules read this."""
    updates: jax.Array
    """How often it has run."""
    optimizer: tuple[optax.OptState, ...]
    """The state of its optax chain, with `optax.MaskedNode` at the leaves of others."""
    master: dict[str, jax.Array]
    slow: dict[str, jax.Array]
    kfac: KfacState | None
    spike: SpikeState | None


class AverageState(NamedTuple):
    clock: jax.Array
    weight: jax.Array
    """The share of the copy that counts as data: below 1 only while `debias` discounts the first value."""
    copies: dict[str, dict[str, jax.Array]]
    """By collection, then by path."""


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

    def tree_flatten(self) -> tuple[tuple[Any, ...], "_Metadata"]:
        return (self.step, self.applied, self.consecutive_skips, self.learners, self.averages), _Metadata(self.plan)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[GetAttrKey, Any]], "_Metadata"]:
        return [(GetAttrKey(name), getattr(self, name)) for name in ARRAY_FIELDS], _Metadata(self.plan)

    @classmethod
    def tree_unflatten(cls, metadata: "_Metadata", children: tuple[Any, Any, Any, Any, Any]) -> Self:
        return cls(*children, metadata.plan)


ARRAY_FIELDS = tuple(field.name for field in dataclasses.fields(LearnerState) if field.name != "plan")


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
