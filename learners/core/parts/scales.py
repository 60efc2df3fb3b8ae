"""Rate scales: factors on the update of some leaves, such as layer-wise decay."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from learners.config.calls import Scalar, largest_named, value_at
from learners.config.schema import Config, Learner
from learners.core.arrays.numerics import Condition, any_of, negate
from learners.core.parts.base import Part, Update
from learners.core.plan import LeafSpec
from learners.core.state import SkipReason
from learners.core.step import Step

Multiplier = float | np.ndarray | jax.Array


def factor(config: Config, leaf: LeafSpec, read: Callable[[Scalar], Multiplier]) -> Multiplier:
    """What multiplies a leaf's update: a number, or one for each layer of a stack. `read` evaluates schedules."""
    result: Multiplier = 1.0
    for index, _ in leaf.scales:
        entry = config.lr_scales[index]
        if entry.scale is not None:
            result = result * read(entry.scale)
        if entry.layer_decay is not None:
            result = result * read(entry.layer_decay) ** _depths(leaf, index, entry.stack_axis)
    return result


def _depths(leaf: LeafSpec, entry: int, stack_axis: int | None) -> np.ndarray:
    """The distance from the last layer: the leaf's own, or that of each layer in it."""
    if stack_axis is None or leaf.position:
        return leaf.by_member([dict(member.scales)[entry] for member in leaf.members])
    shape = [1] * len(leaf.shape)
    shape[stack_axis] = leaf.shape[stack_axis]
    return np.arange(leaf.shape[stack_axis])[::-1].reshape(shape)


def largest(config: Config, leaves: Sequence[LeafSpec], read: Callable[[Scalar], Multiplier]) -> Any:
    """The largest factor on any of these leaves. It is a Python number if `read` gives no traced ones."""
    unlike = {(leaf.scales, len(leaf.members)): leaf for leaf in leaves}.values()
    factors = [factor(config, leaf, read) for leaf in unlike]
    if any(isinstance(each, jax.Array) for each in factors):
        return jnp.max(jnp.concatenate([jnp.ravel(each) for each in factors]), initial=0)
    return max(float(np.max(each, initial=0)) for each in factors)


class Scales(Part):
    name = "scales"
    leaf_by_leaf = True
    elementwise = True
    stays_finite = True
    reads_weights = False

    @staticmethod
    def is_enabled(config: Config, options: Learner) -> bool:
        return bool(config.lr_scales)

    def shared_settings(self) -> tuple[object, ...]:
        used = {index for leaf in self.leaves for index, _ in leaf.scales}
        return tuple(self.plan.config.lr_scales[index] for index in sorted(used))

    def problems(self) -> Iterator[str]:
        scaled = next((leaf for leaf in self.leaves if leaf.scales), None)
        tracker = self.options.optimizer.first_with("tracks_weights")
        if scaled and tracker:
            yield (
                f"lr_scales[{scaled.scales[0][0]}]: fits {scaled.path}, but {tracker} (learner '{self.learner}') keeps "
                "its own track of the weights, which a scaled update would break. Give these leaves their own learner."
            )
        bound = self.options.optimizer.first_with("bounds_weights")
        for leaf in self.leaves if bound else ():
            if largest(self.plan.config, [leaf], largest_named) > 1:
                yield (
                    f"lr_scales[{leaf.scales[0][0]}]: enlarges the update of {leaf.path} after {bound} (learner "
                    f"'{self.learner}') has cut it, and so past the bound. Give it a learner with a higher rate."
                )

    def checks(self, state: None, step: Step) -> Iterator[tuple[SkipReason, Condition]]:
        if self.options.optimizer.first_with("bounds_weights"):  # `problems` has seen only the config's numbers
            scale = largest(self.plan.config, self.leaves, lambda value: value_at(value, step.clock_of(self.learner)))
            yield SkipReason.HYPERPARAMETER, any_of(negate(step.is_active(self.learner)), scale <= 1)

    def apply(self, state: None, update: Update) -> tuple[None, Update]:
        config = self.plan.config
        hyperparameters = [x for entry in config.lr_scales for x in (entry.scale, entry.layer_decay) if x is not None]
        values = {value: value_at(value, update.clock) for value in hyperparameters}
        scaled = [leaf for leaf in self.leaves if leaf.scales and leaf.key in update.updates]
        return state, update.with_updates(
            {leaf.key: update.updates[leaf.key] * factor(config, leaf, values.__getitem__) for leaf in scaled}
        )
