"""Rate scales: factors on the update of some leaves, such as layer-wise decay."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from learners.config.calls import Scalar, largest_written, value_at
from learners.config.schema import Config, Learner
from learners.core.arrays.numerics import Condition, any_of, negate
from learners.core.parts.base import Part, Update
from learners.core.plan import LeafSpec
from learners.core.state import SkipReason
from learners.core.step import Step

Multiplier = float | np.ndarray | jax.Array


def factor(config: Config, leaf: LeafSpec, read: Callable[[Scalar], Multiplier]) -> Multiplier:
    """Returns the factor on a leaf's update: a number, or one for each layer of a stack.

    `read` gives the value of a hyperparameter, which may be a schedule.
    """
    product: Multiplier = 1.0
    for index, _ in leaf.scales:
        entry = config.lr_scales[index]
        if entry.scale is not None:
            product = product * read(entry.scale)
        if entry.layer_decay is not None:
            decay = read(entry.layer_decay)
            if isinstance(decay, int):  # NumPy's powers of an integer wrap around
                decay = float(decay)
            product = product * decay ** _distances(leaf, index, entry.stack_axis)
    return product


def _distances(leaf: LeafSpec, entry_index: int, stack_axis: int | None) -> np.ndarray:
    """Returns how far each layer in the leaf is from the last layer, shaped to broadcast against the leaf."""
    if stack_axis is None or leaf.position:
        return leaf.broadcast_members([dict(member.scales)[entry_index] for member in leaf.members])
    # The plan has no layers for a stack that `stacks` does not name.
    depth = leaf.shape[stack_axis]
    shape = [1] * len(leaf.shape)
    shape[stack_axis] = depth
    return np.arange(depth)[::-1].reshape(shape)


def _unnamed_depths(config: Config, leaf: LeafSpec) -> tuple[int, ...]:
    """Returns the leaf's size along each `stack_axis`, which is its depth if it is a stack that `stacks` omits."""
    if leaf.position:
        return ()
    axes = [config.lr_scales[index].stack_axis for index, _ in leaf.scales]
    return tuple(leaf.shape[axis] for axis in axes if axis is not None)


def largest(config: Config, leaves: Sequence[LeafSpec], read: Callable[[Scalar], Multiplier]) -> Any:
    """Returns the largest factor on any of the leaves. It is a Python number if `read` gives no JAX arrays."""
    one_of_each_kind = {(leaf.scales, len(leaf.members), _unnamed_depths(config, leaf)): leaf for leaf in leaves}
    multipliers = [factor(config, leaf, read) for leaf in one_of_each_kind.values()]
    if any(isinstance(multiplier, jax.Array) for multiplier in multipliers):
        flattened = [jnp.ravel(multiplier) for multiplier in multipliers]
        return jnp.max(jnp.concatenate(flattened), initial=0)
    return max(float(np.max(multiplier, initial=0)) for multiplier in multipliers)


class Scales(Part):
    """Applies the config's `lr_scales` to one learner's updates."""

    name = "scales"
    leaf_by_leaf = True
    elementwise = True
    stays_finite = True
    reads_weights = False

    @staticmethod
    def is_enabled(config: Config, options: Learner) -> bool:
        return bool(config.lr_scales)

    def shared_settings(self) -> tuple[object, ...]:
        used_indices = {index for leaf in self.leaves for index, _ in leaf.scales}
        return tuple(self.plan.config.lr_scales[index] for index in sorted(used_indices))

    def problems(self) -> Iterator[str]:
        scaled_leaves = [leaf for leaf in self.leaves if leaf.scales]

        tracker = self.options.optimizer.first_with("tracks_weights")
        if tracker and scaled_leaves:
            leaf = scaled_leaves[0]
            index, _ = leaf.scales[0]
            yield (
                f"lr_scales[{index}]: fits {leaf.path}, but {tracker} (learner '{self.learner}') keeps "
                "its own track of the weights, which a scaled update would break. Give these leaves their own learner."
            )

        bounder = self.options.optimizer.first_with("bounds_weights")
        if not bounder:
            return
        for leaf in scaled_leaves:
            if largest(self.plan.config, [leaf], largest_written) > 1:
                index, _ = leaf.scales[0]
                yield (
                    f"lr_scales[{index}]: enlarges the update of {leaf.path} after {bounder} (learner "
                    f"'{self.learner}') has cut it, and so past the bound. Give it a learner with a higher rate."
                )

    def checks(self, state: None, step: Step) -> Iterator[tuple[SkipReason, Condition]]:
        if self.options.optimizer.first_with("bounds_weights"):  # `problems` has seen only the config's numbers
            largest_factor = largest(
                self.plan.config, self.leaves, lambda value: value_at(value, step.clock_of(self.learner))
            )
            yield SkipReason.HYPERPARAMETER, any_of(negate(step.is_active(self.learner)), largest_factor <= 1)

    def apply(self, state: None, update: Update) -> tuple[None, Update]:
        config = self.plan.config
        values = {}  # so that a schedule is not traced again for each leaf
        for entry in config.lr_scales:
            for hyperparameter in (entry.scale, entry.layer_decay):
                if hyperparameter is not None:
                    values[hyperparameter] = value_at(hyperparameter, update.clock)

        scaled_updates = {}
        for leaf in self.leaves:
            if leaf.scales and leaf.key in update.updates:
                multiplier = factor(config, leaf, lambda hyperparameter: values[hyperparameter])
                scaled_updates[leaf.key] = update.updates[leaf.key] * multiplier
        return state, update.with_updates(scaled_updates)
