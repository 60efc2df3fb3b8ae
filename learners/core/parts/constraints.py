"""Constraints: after each update, the weights are moved to the nearest that are allowed."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from learners.config.calls import Clock, Constraint, default_clock
from learners.config.schema import Config, Learner
from learners.config.selector import Selector
from learners.core.arrays import rounding
from learners.core.arrays.numerics import is_narrow, upcast_dtype
from learners.core.parts.base import Part, Update
from learners.core.plan import Flat, LeafSpec, Plan
from learners.optimizers.projections import Projection


class Constraints(Part):
    name = "constraints"
    leaf_by_leaf = True

    def __init__(self, plan: Plan, learner: str) -> None:
        super().__init__(plan, learner)
        fitting = {leaf.key: [x for x in plan.config.constraints if leaf.fits(x.selector)] for leaf in self.leaves}
        self.of_leaf = {key: constraints for key, constraints in fitting.items() if constraints}
        self.used = [x for x in plan.config.constraints if any(x in own for own in self.of_leaf.values())]
        self.stays_finite = all(constraint.traits.stays_finite for constraint in self.used)
        self.elementwise = all(constraint.traits.elementwise for constraint in self.used)

    @staticmethod
    def is_enabled(config: Config, options: Learner) -> bool:
        return bool(config.constraints)

    def selectors(self) -> list[Selector]:
        return [constraint.selector for constraint in self.used]

    def shared_settings(self) -> tuple[object, ...]:
        return tuple(self.used)

    def problems(self) -> Iterator[str]:
        tracker = self.options.optimizer.first_with("tracks_weights")
        chain = self.options.optimizer
        searcher = chain.first_with("estimates_curvature") or ("the line search" if chain.searches else None)
        for constraint in self.used:
            where = f"constraints[{self.plan.config.constraints.index(constraint)}]"
            by_shape = {leaf.shape: leaf for leaf in self.leaves if constraint in self.of_leaf.get(leaf.key, ())}
            if tracker:
                yield (
                    f"{where}: fits {next(iter(by_shape.values())).path}, but {tracker} (learner '{self.learner}') "
                    "keeps its own track of the weights, which a constraint would break. Use another optimizer there."
                )
            if searcher:
                yield (
                    f"{where}: fits {next(iter(by_shape.values())).path}, but {searcher} (learner '{self.learner}') "
                    "knows nothing of constraints, and would miss the minimum. Use a first-order optimizer there, or "
                    "build the constraint into the model."
                )
            for leaf in by_shape.values():
                fault = _fault(constraint, leaf, default_clock(self.plan.config.inputs))
                if fault:
                    yield f"{where}: {constraint.name} cannot act on {leaf.path}, of shape {leaf.shape}: {fault}."

    def project(self, weights: Flat, clock: Clock) -> Flat:
        weights = dict(weights)
        for key in sorted(weights.keys() & self.of_leaf.keys()):
            leaf = self.plan.by_key[key]
            for constraint in self.of_leaf[key]:
                project = constraint.build(clock)
                if constraint.name == "clip" and is_narrow(leaf.dtype):
                    project = _clip_for(project, leaf.dtype)
                weights[key] = leaf.each_member(project)(weights[key])
        return weights

    def apply(self, state: None, update: Update) -> tuple[None, Update]:
        own = {key: weight for key, weight in update.new_params.items() if key in self.of_leaf}
        return state, update.with_new_params(self.project(own, update.clock))


def _clip_for(clip: Projection, dtype: np.dtype) -> Projection:
    """With bounds that the type can hold. Otherwise a maximum of 0.999 would be stored as 1."""
    low, high = clip(jnp.float32(-jnp.inf)), clip(jnp.float32(jnp.inf))
    return lambda weights: jnp.clip(weights, rounding.inwards(low, dtype, +1), rounding.inwards(high, dtype, -1))


def _fault(constraint: Constraint, leaf: LeafSpec, clock: Clock) -> str | None:
    try:
        result = jax.eval_shape(constraint.build(clock), jax.ShapeDtypeStruct(leaf.shape, upcast_dtype(leaf.dtype)))
    except Exception as error:  # a registered one may raise anything
        return str(error).strip().partition("\n")[0].rstrip(".")
    return None if getattr(result, "shape", None) == leaf.shape else "it must return one array of that shape"
