"""How a leaf looks to an optimizer that wants matrices, such as Muon or SOAP: their axes, sizes and sharding."""

import math
from collections import Counter

import jax
from jax.tree_util import KeyPath

from learners.config.calls import TransformSpec
from learners.core.arrays import trees
from learners.core.arrays.specs import annotated, axes_of, device_count, factor_spec, state_spec, to_spec, work_spec
from learners.core.parts.matrix_axes import fused_blocks, rows_and_columns
from learners.core.plan import LeafKey, LeafSpec, Plan, Shape, with_axis, without_axis
from learners.core.state import Slot
from learners.optimizers.matrix_view import MatrixView, Split

TURN_BYTES = 128 * 2**20
_FLOAT32_BYTES = 4


def view_at(plan: Plan, transform: TransformSpec, path: KeyPath, array: jax.Array) -> MatrixView:
    """Returns the view of the array at a path of a masked tree. With its first two arguments bound, it is a `Viewer`.

    A path that goes on past its leaf names one block of a fused leaf.
    """
    _, leaf, keys_below_leaf = trees.locate(plan, path)
    assert leaf is not None
    view = _matrix_view(plan, transform, leaf, array.ndim)
    return view.block(keys_below_leaf[0].idx) if keys_below_leaf else view


def _matrix_view(plan: Plan, transform: TransformSpec, leaf: LeafSpec, ndim: int) -> MatrixView:
    """Returns the view of a leaf that the optimizer gets as an array with `ndim` axes."""
    rows, columns = rows_and_columns(plan, transform, leaf)
    fused = fused_blocks(plan, transform, leaf)

    mesh = jax.sharding.get_abstract_mesh()
    if plan.layout:
        work_split = axes_of(work_spec(plan, leaf.key), len(leaf.shape))
        state_split = axes_of(state_spec(plan, leaf.key), len(leaf.shape))
    else:
        work_split = state_split = axes_of(annotated(plan, leaf, mesh), len(leaf.shape))

    if ndim < len(leaf.shape):  # under `vmap`, the optimizer sees one layer of a span
        work_split = without_axis(work_split, leaf.axis)
        state_split = without_axis(state_split, leaf.axis)
        leaf = leaf.first_layer
    elif leaf.layers:
        rows = tuple(leaf.span_axis(axis) for axis in rows)
        columns = tuple(leaf.span_axis(axis) for axis in columns)
        if fused:
            fused = fused._replace(axis=leaf.span_axis(fused.axis))
    stack = tuple(axis for axis in range(len(work_split)) if axis not in rows + columns)

    def split_factor(shape: Shape) -> Split:
        spec = factor_spec(mesh, leaf, to_spec(state_split), shape)
        return axes_of(spec, len(shape))

    return MatrixView(leaf.shape, stack, rows, columns, work_split, leaf.layer_axis, split_factor, fused)


def sizes(plan: Plan, leaf: LeafSpec) -> list[list[int]] | None:
    """Returns `[matrices, rows, columns]` for each block of a leaf of the unrolled twin.

    Returns None unless the leaf's optimizer is a built-in one that reads it as matrices.
    """
    if not leaf.learner:
        return None
    transforms = plan.config.learners[leaf.learner].optimizer.walk()
    is_built_in = (transform for transform in transforms if not transform.is_registered)
    transform = next((transform for transform in is_built_in if transform.name in ("muon", "normuon", "soap")), None)
    if transform is None:
        return None

    rows, columns = rows_and_columns(plan, transform, leaf)
    stack = tuple(axis for axis in range(len(leaf.shape)) if axis not in rows + columns)
    fused = fused_blocks(plan, transform, leaf)
    block_shapes = [leaf.shape]
    if fused:
        other_sizes = without_axis(leaf.shape, fused.axis)
        block_shapes = [with_axis(other_sizes, fused.axis, size) for size in fused.sizes]

    def sizes_of(shape: Shape) -> list[int]:
        return [math.prod(shape[axis] for axis in axes) for axes in (stack, rows, columns)]

    return [sizes_of(shape) for shape in block_shapes]


def sides(plan: Plan, slot: Slot) -> tuple[int, ...] | None:
    """Returns a number for each axis of a variable under SOAP: 1, 2, ... for rows, -1, -2, ... for columns, else 0.

    Checkpoints need it, since the shapes of SOAP's state may fit other axes just as well. For a slot that is not
    SOAP's state of a leaf, it returns None.
    """
    if slot.leaf is None or slot.learner is None or "soap" not in slot.algorithm:
        return None
    transforms = plan.config.learners[slot.learner].optimizer.walk()
    soap = next((transform for transform in transforms if transform.name == "soap"), None)
    if soap is None:
        return None

    leaf = plan.by_key[slot.leaf]
    rows, columns = rows_and_columns(plan, soap, leaf)
    numbers = [0] * len(leaf.layer_shape)
    for number, axis in enumerate(rows, start=1):
        numbers[axis] = number
    for number, axis in enumerate(columns, start=1):
        numbers[axis] = -number
    return with_axis(tuple(numbers), leaf.axis, 0) if leaf.position else tuple(numbers)


def turns(plan: Plan, learner: str) -> list[list[LeafKey]]:
    """Returns groups of a learner's leaves to update one after another.

    Otherwise each replica may gather all their updates at once. A group ends once it is large, and the matrices of its
    last shape can be dealt out evenly to the devices.
    """
    mesh = jax.sharding.get_abstract_mesh()
    leaves = plan.owned[learner]
    transforms = plan.config.learners[learner].optimizer.transforms
    transform = next((transform for transform in transforms if transform.traits.gathers_updates), None)
    if transform is None or mesh.empty or mesh.manual_axes:
        return [[leaf.key for leaf in leaves]]

    views = {leaf.key: _matrix_view(plan, transform, leaf, len(leaf.shape)) for leaf in leaves}
    matrix_shapes = {key: view.sizes[1:] for key, view in views.items()}

    groups: list[list[LeafKey]] = [[]]
    matrix_counts: Counter[Shape] = Counter()
    gathered_bytes = 0
    for key in sorted(views, key=lambda key: matrix_shapes[key]):
        view = views[key]
        groups[-1].append(key)
        shards = device_count(mesh, sum(view.spec, ()))
        if shards < mesh.size:
            gathered_bytes += _FLOAT32_BYTES * math.prod(view.shape) // shards
        matrix_counts[matrix_shapes[key]] += view.sizes[0]
        divides_evenly = matrix_counts[matrix_shapes[key]] % mesh.size == 0
        if gathered_bytes >= TURN_BYTES and divides_evenly:
            groups.append([])
            gathered_bytes = 0
    return [group for group in groups if group]
