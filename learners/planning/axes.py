"""Finds the axis of a leaf behind each axis of its state, such as the rows behind Adafactor's row statistics.

No optimizer says that. But if its state is made for a leaf whose axes all differ in size, the sizes tell.
"""

import dataclasses

from jax.sharding import PartitionSpec

from learners.arrays import specs
from learners.plan import Leaf, Plan, Shape, with_axis, without_axis

LeafAxes = tuple[int | None, ...]


def _distinct(shape: Shape) -> Shape:
    sizes, previous = list(shape), 0
    for axis in sorted(range(len(shape)), key=shape.__getitem__):  # stable, so that ties keep their order
        sizes[axis] = previous = max(shape[axis], previous + 1)
    return tuple(sizes)


def _with_distinct_sizes(leaf: Leaf) -> Leaf:
    """A run keeps its length."""
    shape = _distinct(leaf.layer_shape)
    shape = with_axis(shape, leaf.axis, len(leaf.layers)) if leaf.layers else shape
    return leaf._replace(shape=shape, layers=tuple(map(_with_distinct_sizes, leaf.layers)))


def with_distinct_sizes(plan: Plan) -> Plan:
    return dataclasses.replace(plan, leaves=tuple(map(_with_distinct_sizes, plan.leaves)), layout=None)


def trace_in_run(leaf: Leaf, state: Shape, probed: Shape | None) -> LeafAxes:
    """`trace` for one layer, with the axis of the layers put back."""
    axis = leaf.axis_in(state)
    if probed is not None:
        probed = without_axis(probed, _with_distinct_sizes(leaf).axis_in(probed))
    found = trace(leaf.layer_shape, without_axis(state, axis), probed)
    return with_axis(tuple(None if x is None else x + (x >= leaf.axis) for x in found), axis, leaf.axis)


def trace(leaf: Shape, state: Shape, probed: Shape | None) -> LeafAxes:
    """`probed` is the shape that this array of state takes under `with_distinct_sizes`."""
    if probed is None or len(probed) != len(state):
        return tuple(range(len(leaf))) if state == leaf else (None,) * len(state)
    unused = {size: axis for axis, size in enumerate(_distinct(leaf))}
    found: list[int | None] = [None] * len(state)
    for axis in reversed(range(len(state))):  # from the end, because a history of updates has its own axis first
        source = unused.pop(probed[axis], None)
        if source is not None and leaf[source] == state[axis]:
            found[axis] = source
    return tuple(found)


def project(spec: PartitionSpec, ndim: int, axes: LeafAxes) -> PartitionSpec:
    """The spec for an array of state, from that of its leaf, which has `ndim` axes."""
    if axes == tuple(range(ndim)):
        return spec
    own = specs.axes_of(spec, ndim)
    split = [() if axis is None else own[axis] for axis in axes]
    return specs.to_spec(split) if any(split) else PartitionSpec()
