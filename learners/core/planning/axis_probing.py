"""Finds the axes of a leaf that the axes of its optimizer state run along, so that both can be sharded alike.

No optimizer declares that. For a leaf of shape (128, 128), Adafactor keeps two vectors of shape (128,), and nothing
says which belongs to the rows. So the state's shapes are *probed*: worked out again for a leaf whose axes all differ
in size. For (128, 129) the vectors have the shapes (128,) and (129,), which tell.
"""

from learners.core.plan import LeafSpec, Shape, with_axis, without_axis

LeafAxes = tuple[int | None, ...]
"""For each axis of an array of state, the axis of its leaf that it runs along, or None."""


def with_distinct_sizes(leaf: LeafSpec) -> LeafSpec:
    """Returns the leaf to probe with, in which the axes of a layer all differ in size. A span keeps its length."""
    shape = _distinct_sizes(leaf.layer_shape)
    if leaf.layers:
        shape = with_axis(shape, leaf.axis, len(leaf.layers))
    layers = tuple(with_distinct_sizes(layer) for layer in leaf.layers)
    return leaf._replace(shape=shape, layers=layers)


def _distinct_sizes(shape: Shape) -> Shape:
    """Returns the shape with sizes raised until all differ. They keep their order by size, and ties go by position."""
    sizes = list(shape)
    previous = 0
    for axis in sorted(range(len(shape)), key=lambda axis: shape[axis]):
        sizes[axis] = max(shape[axis], previous + 1)
        previous = sizes[axis]
    return tuple(sizes)


def match_axes(leaf: LeafSpec, state_shape: Shape, probed_shape: Shape | None) -> LeafAxes:
    """Returns the axes of the leaf that an array of its state runs along.

    Args:
        leaf: The leaf, with its real shape.
        state_shape: The real shape of the array.
        probed_shape: The shape of the array for `with_distinct_sizes(leaf)`, or None if that is not known.
    """
    if not leaf.layers:
        return _match_layer_axes(leaf.shape, state_shape, probed_shape)

    # For a span, match the axes of one layer, and put the axis of the layers back.
    state_layer_axis = leaf.axis_in(state_shape)
    if probed_shape is not None:
        probed_layer_axis = with_distinct_sizes(leaf).axis_in(probed_shape)
        probed_shape = without_axis(probed_shape, probed_layer_axis)
    axes_in_layer = _match_layer_axes(leaf.layer_shape, without_axis(state_shape, state_layer_axis), probed_shape)
    axes_in_span = tuple(None if axis is None else leaf.span_axis(axis) for axis in axes_in_layer)
    return with_axis(axes_in_span, state_layer_axis, leaf.axis)


def _match_layer_axes(leaf_shape: Shape, state_shape: Shape, probed_shape: Shape | None) -> LeafAxes:
    if probed_shape is None or len(probed_shape) != len(state_shape):
        if state_shape == leaf_shape:
            return tuple(range(len(leaf_shape)))
        return (None,) * len(state_shape)

    unmatched_by_size = {size: axis for axis, size in enumerate(_distinct_sizes(leaf_shape))}
    leaf_axes: list[int | None] = [None] * len(state_shape)
    for axis in reversed(range(len(state_shape))):  # from the end, because a history of updates has its own axis first
        leaf_axis = unmatched_by_size.pop(probed_shape[axis], None)
        if leaf_axis is not None and leaf_shape[leaf_axis] == state_shape[axis]:
            leaf_axes[axis] = leaf_axis
    return tuple(leaf_axes)
