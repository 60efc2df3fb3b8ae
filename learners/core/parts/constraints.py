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
from learners.core.plan import Flat, LeafKey, LeafSpec, Plan
from learners.optimizers.projections import Projection


class Constraints(Part):
    """Applies the config's `constraints` to one learner's leaves."""

    name = "constraints"
    leaf_by_leaf = True

    def __init__(self, plan: Plan, learner: str) -> None:
        super().__init__(plan, learner)
        self.by_leaf: dict[LeafKey, list[Constraint]] = {}
        for leaf in self.leaves:
            fitting = [constraint for constraint in plan.config.constraints if leaf.fits(constraint.selector)]
            if fitting:
                self.by_leaf[leaf.key] = fitting
        self.used = [constraint for constraint in plan.config.constraints if self._fits_any_leaf(constraint)]
        self.stays_finite = all(constraint.traits.stays_finite for constraint in self.used)
        self.elementwise = all(constraint.traits.elementwise for constraint in self.used)

    def _fits_any_leaf(self, constraint: Constraint) -> bool:
        return any(constraint in fitting for fitting in self.by_leaf.values())

    @staticmethod
    def is_enabled(config: Config, options: Learner) -> bool:
        return bool(config.constraints)

    def selectors(self) -> list[Selector]:
        return [constraint.selector for constraint in self.used]

    def shared_settings(self) -> tuple[object, ...]:
        return tuple(self.used)

    def problems(self) -> Iterator[str]:
        chain = self.options.optimizer
        tracker = chain.first_with("tracks_weights")
        searcher = chain.first_with("estimates_curvature")
        if not searcher and chain.searches:
            searcher = "the line search"

        for constraint in self.used:
            where = f"constraints[{self.plan.config.constraints.index(constraint)}]"
            by_shape = {leaf.shape: leaf for leaf in self.leaves if constraint in self.by_leaf.get(leaf.key, ())}
            examples = list(by_shape.values())
            if tracker:
                yield (
                    f"{where}: fits {examples[0].path}, but {tracker} (learner '{self.learner}') "
                    "keeps its own track of the weights, which a constraint would break. Use another optimizer there."
                )
            if searcher:
                yield (
                    f"{where}: fits {examples[0].path}, but {searcher} (learner '{self.learner}') "
                    "knows nothing of constraints, and would miss the minimum. Use a first-order optimizer there, or "
                    "build the constraint into the model."
                )
            for leaf in examples:
                reason = _why_it_cannot_act(constraint, leaf, default_clock(self.plan.config.inputs))
                if reason:
                    yield f"{where}: {constraint.name} cannot act on {leaf.path}, of shape {leaf.shape}: {reason}."

    def project(self, weights: Flat, clock: Clock) -> Flat:
        """Returns the weights after the constraints that fit each, in the config's order and layer by layer."""
        projected = dict(weights)
        for key in sorted(weights.keys() & self.by_leaf.keys()):
            leaf = self.plan.by_key[key]
            for constraint in self.by_leaf[key]:
                projection = constraint.build(clock)
                if constraint.name == "clip" and is_narrow(leaf.dtype):
                    projection = _with_storable_bounds(projection, leaf.dtype)
                projected[key] = leaf.vmap_members(projection)(projected[key])
        return projected

    def apply(self, state: None, update: Update) -> tuple[None, Update]:
        params = {key: param for key, param in update.new_params.items() if key in self.by_leaf}
        return state, update.with_new_params(self.project(params, update.clock))


def _with_storable_bounds(clip: Projection, dtype: np.dtype) -> Projection:
    """Returns the clip with its bounds rounded inwards to the dtype. Otherwise a maximum of 0.999 is stored as 1."""
    low = clip(jnp.float32(-jnp.inf))
    high = clip(jnp.float32(jnp.inf))

    def clip_to_storable(param: jax.Array) -> jax.Array:
        return jnp.clip(param, rounding.inwards(low, dtype, +1), rounding.inwards(high, dtype, -1))

    return clip_to_storable


def _why_it_cannot_act(constraint: Constraint, leaf: LeafSpec, clock: Clock) -> str | None:
    """Traces the constraint for the leaf, and returns what went wrong, if anything did."""
    param = jax.ShapeDtypeStruct(leaf.shape, upcast_dtype(leaf.dtype))
    try:
        result = jax.eval_shape(constraint.build(clock), param)
    except Exception as error:  # a registered constraint may raise anything
        first_line = str(error).strip().partition("\n")[0]
        return first_line.rstrip(".")
    if getattr(result, "shape", None) != leaf.shape:
        return "it must return one array of that shape"
    return None
