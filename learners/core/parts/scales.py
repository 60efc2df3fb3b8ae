"""Rate scales: factors on the update of some leaves, such as layer-wise decay."""

from collections.abc import Callable, Iterator

import jax
import numpy as np

from learners.config import ranges
from learners.config.calls import Scalar, find_inputs, value_at
from learners.config.schema import Config, Learner
from learners.core.parts.base import Part, Update
from learners.core.plan import Leaf, with_axis

Multiplier = float | np.ndarray | jax.Array


def factor(config: Config, leaf: Leaf, read: Callable[[Scalar], Multiplier]) -> Multiplier:
    """What multiplies a leaf's update: a number, or one for each layer of a stack. `read` evaluates schedules."""
    result: Multiplier = 1.0
    for index, _ in leaf.scales:
        entry = config.lr_scales[index]
        if entry.scale is not None:
            result = result * read(entry.scale)
        if entry.layer_decay is not None:
            result = result * read(entry.layer_decay) ** _depths(leaf, index, entry.stack_axis)
    return result


def largest(config: Config, leaf: Leaf) -> float:
    """A bound on `factor`. A registered schedule or an input is taken to stay at or below 1."""
    return float(np.max(factor(config, leaf, lambda value: float(ranges.largest(value, unknown=1))), initial=0))


def _depths(leaf: Leaf, entry: int, stack_axis: int | None) -> int | np.ndarray:
    """The distance from the last layer: the leaf's own, or that of each layer in it."""
    if leaf.layers:
        depths = [dict(layer.scales)[entry] for layer in leaf.layers]
        return np.reshape(depths, with_axis((1,) * len(leaf.layer_shape), leaf.axis, len(depths)))
    if stack_axis is None or leaf.position:
        return dict(leaf.scales)[entry]
    shape = [1] * len(leaf.shape)
    shape[stack_axis] = leaf.shape[stack_axis]
    return np.arange(leaf.shape[stack_axis])[::-1].reshape(shape)


class Scales(Part):
    name = "scales"
    leaf_by_leaf = True
    elementwise = True
    stays_finite = True

    @staticmethod
    def wanted(config: Config, options: Learner) -> bool:
        return bool(config.lr_scales)

    def hyperparameters(self) -> object:
        used = sorted({index for leaf in self.leaves for index, _ in leaf.scales})
        return tuple(self.plan.config.lr_scales[index] for index in used)

    def problems(self) -> Iterator[str]:
        scaled = next((leaf for leaf in self.leaves if leaf.scales), None)
        tracker = self.options.optimizer.first_with("tracks_weights")
        if scaled and tracker:
            yield (
                f"lr_scales[{scaled.scales[0][0]}]: fits {scaled.path}, but {tracker} (learner '{self.learner}') keeps "
                "its own track of the weights, which a scaled update would break. Give these leaves their own learner."
            )
        config = self.plan.config
        unbounded = any(find_inputs(self.hyperparameters()))
        enlarged = scaled if unbounded else next((leaf for leaf in self.leaves if largest(config, leaf) > 1), None)
        bound = self.options.optimizer.first_with("bounds_weights")
        if enlarged and bound:
            yield (
                f"lr_scales[{enlarged.scales[0][0]}]: enlarges the update of {enlarged.path} after {bound} (learner "
                f"'{self.learner}') has cut it, and so past the bound. Give these leaves a learner with a higher rate."
            )

    def apply(self, state: None, update: Update) -> tuple[None, Update]:
        config = self.plan.config
        hyperparameters = [x for entry in config.lr_scales for x in (entry.scale, entry.layer_decay) if x is not None]
        values = {value: value_at(value, update.context.clock) for value in hyperparameters}
        scaled = [leaf for leaf in self.leaves if leaf.scales and leaf.key in update.direction]
        return state, update.along(
            {leaf.key: update.direction[leaf.key] * factor(config, leaf, values.__getitem__) for leaf in scaled}
        )
