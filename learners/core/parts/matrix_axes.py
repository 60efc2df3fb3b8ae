"""Decides which axes of a leaf are the rows and the columns of its matrices, and where a fused leaf is cut.

The first of these decides: the optimizer's `muon_weight_dimension_numbers`, what the model's modules say, and for a
kernel with more than two axes the names that Linen gives its layers. An axis that is neither a row nor a column, such
as a `stack_axis`, stacks several matrices.

All axes here are numbered as the config numbers them: those of one layer, even if the leaf is a span.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from learners.config.calls import TransformSpec
from learners.config.selector import Blocks, MatrixAxes
from learners.core.plan import PARAMS, LeafSpec, Matrix, Plan, Shape
from learners.errors import ConfigError
from learners.optimizers.matrix_view import Fused

VECTOR_FIX = "Route vectors and scalars to another learner, for example with `ndim: [0, 1]` in an earlier rule."
_ATTENTION_FIX = (
    "For Flax's attention, add `muon_weight_dimension_numbers: [{match: '.*(query|key|value)/kernel', reduction_axis: "
    "0, output_axis: [1, 2]}, {match: '.*out/kernel', reduction_axis: [0, 1], output_axis: 2}]`. If the leaf is a "
    "stack of layers, name it in `stacks` or with `stack_axis` instead."
)
_GENERAL_FIX = (
    "Name its axes with `stacks` or `stack_axis`, or with `muon_weight_dimension_numbers: "
    "[{match: ..., reduction_axis: ..., output_axis: ...}]`. A stack of vectors needs another learner."
)
_ATTENTION_KERNEL = re.compile(r"(?P<module>(.*/)?)(?P<projection>query|key|value|out)/kernel")
_CONVOLUTION_KERNEL = re.compile(r"(?P<module>(.*/)?(\w*Conv|ConvTranspose)_\d+/)kernel")


def rows_and_columns(plan: Plan, transform: TransformSpec, leaf: LeafSpec) -> Matrix:
    """Returns the axes that a transform reads as rows and as columns, or raises if the leaf holds no clear matrix."""
    layer = leaf.first_layer
    if len(layer.shape) < 2:
        fix = VECTOR_FIX if layer.path else "A vector or a scalar needs another optimizer, such as `adam`."
        raise _not_matrices(plan, transform, leaf, fix)

    entries: Sequence[MatrixAxes] = transform.argument("muon_weight_dimension_numbers") or ()
    entry = next((entry for entry in entries if leaf.path in plan.masks[entry]), None)
    if entry:
        rows = _normalize_axes(plan, transform, leaf, entry.reduction_axis)
        columns = _normalize_axes(plan, transform, leaf, entry.output_axis)
    else:
        rows, columns = _infer_axes(plan, transform, leaf)

    repeats_an_axis = len(set(rows + columns)) < len(rows + columns)
    if not rows or not columns or repeats_an_axis:
        fix = "`reduction_axis` and `output_axis` must name different axes, at least one each."
        raise _not_matrices(plan, transform, leaf, fix)
    return Matrix(rows, columns)


def _not_matrices(plan: Plan, transform: TransformSpec, leaf: LeafSpec, fix: str) -> ConfigError:
    layer = leaf.first_layer
    where = f"{plan.config.source}: learners.{leaf.learner}.optimizer"
    what = f"{layer.path or 'the one array of `params`'}, of shape {layer.shape}"
    return ConfigError(f"{where}: {transform.name} cannot read {what}, as matrices. {fix}")


def _normalize_axes(plan: Plan, transform: TransformSpec, leaf: LeafSpec, axes: Sequence[int]) -> tuple[int, ...]:
    """Returns the axes counted from the front, or raises if a layer of the leaf lacks one of them."""
    ndim = len(leaf.layer_shape)
    if not all(-ndim <= axis < ndim for axis in axes):
        hint = " Under `stacks`, number the axes of one layer." if leaf.position else ""
        raise _not_matrices(plan, transform, leaf, f"It lacks one of the axes {list(axes)}.{hint}")
    return tuple(axis % ndim for axis in axes)


def _infer_axes(plan: Plan, transform: TransformSpec, leaf: LeafSpec) -> Matrix:
    """Returns the rows and columns of a leaf that no entry of `muon_weight_dimension_numbers` fits."""
    layer = leaf.first_layer
    matrix_axes = _axes_besides_stack_axis(plan, transform, leaf)
    ndim = len(matrix_axes)

    matrix = layer.metadata.matrix
    if matrix is None:
        matrix = Matrix.inputs_first(1, 1) if ndim == 2 else _by_linen_name(plan, layer, ndim)
    if matrix is None and ndim == 3 and _ATTENTION_KERNEL.fullmatch(layer.path):
        raise _not_matrices(plan, transform, leaf, _ATTENTION_FIX)
    if matrix is None or len(matrix.rows + matrix.columns) != ndim:
        raise _not_matrices(plan, transform, leaf, _GENERAL_FIX)

    rows = tuple(matrix_axes[axis] for axis in matrix.rows)
    columns = tuple(matrix_axes[axis] for axis in matrix.columns)
    if transform.name == "soap":  # it treats both sides alike, and stored factors keep their order
        rows, columns = sorted((rows, columns))
    return Matrix(rows, columns)


def _axes_besides_stack_axis(plan: Plan, transform: TransformSpec, leaf: LeafSpec) -> list[int]:
    """Returns the axes of one layer, without the axis that the transform's `stack_axis` names."""
    ndim = len(leaf.layer_shape)
    stack_axis = transform.argument("stack_axis")
    # For a stack of plain matrices, `stack_axis` may name the very axis that `stacks` has already taken away.
    is_named_twice = leaf.position is not None and ndim == 2 and stack_axis in (leaf.axis, leaf.axis - 3)
    if stack_axis is None or is_named_twice:
        return list(range(ndim))
    stack_axes = _normalize_axes(plan, transform, leaf, [stack_axis])
    return [axis for axis in range(ndim) if axis not in stack_axes]


def _by_linen_name(plan: Plan, layer: LeafSpec, ndim: int) -> Matrix | None:
    """Returns the axes of a kernel of Linen's convolutions or attention, which has `ndim` axes besides a stack's.

    Returns None for another path, and where the shapes would also fit a stack of other layers.
    """
    convolution = _CONVOLUTION_KERNEL.fullmatch(layer.path)
    if convolution:
        bias_shape = _param_shape(plan, f"{convolution['module']}bias")
        stack_ndim = len(layer.shape) - ndim
        is_one_convolution = len(bias_shape) == stack_ndim + 1 if bias_shape else ndim <= 4
        return Matrix.inputs_first(ndim - 1, 1) if is_one_convolution else None

    attention = _ATTENTION_KERNEL.fullmatch(layer.path)
    if attention is None or ndim != 3 or not _is_attention(plan, attention["module"]):
        return None
    return Matrix.inputs_first(2, 1) if attention["projection"] == "out" else Matrix.inputs_first(1, 2)


def _is_attention(plan: Plan, module: str) -> bool:
    """Returns whether a module's kernels have three axes because of heads, and not because they stack Dense layers."""
    if re.search(r"Attention_\d+/$", module):
        return True
    # Attention has (features, heads, size) and (heads, size, features). A stack has the depth first in both.
    value_shape = _param_shape(plan, f"{module}value/kernel")[-3:]
    out_shape = _param_shape(plan, f"{module}out/kernel")[-3:]
    return len(value_shape) == 3 and value_shape[1:] == out_shape[:2] and value_shape[0] != out_shape[0]


def _param_shape(plan: Plan, path: str) -> Shape:
    """Returns the shape of a parameter of the unrolled twin, or () if there is none at the path."""
    leaf = plan.unrolled.by_key.get((PARAMS, path))
    return leaf.shape if leaf else ()


def fused_blocks(plan: Plan, transform: TransformSpec, leaf: LeafSpec) -> Fused | None:
    """Returns the blocks into which the transform's `split` cuts a leaf, or None if the leaf stays whole."""
    entry = _split_entry(plan, transform, leaf)
    if entry is None:
        return None
    axis = entry.axis % len(leaf.layer_shape)
    length = leaf.layer_shape[axis]
    sizes = (length // entry.sizes,) * entry.sizes if isinstance(entry.sizes, int) else entry.sizes
    if len(sizes) == 1:
        return None
    # The last block takes the rest, since the state is also probed with other shapes than the real ones.
    leading_sizes = sizes[:-1]
    return Fused(axis, (*leading_sizes, length - sum(leading_sizes)))


def split_problems(plan: Plan, transform: TransformSpec, leaves: Iterable[LeafSpec]) -> Iterator[str]:
    """Yields a problem for each leaf that cannot be cut as the transform's `split` says."""
    for leaf in leaves:
        entry = _split_entry(plan, transform, leaf)
        if entry is None:
            continue
        shape = leaf.layer_shape
        what = f"split: {leaf.first_layer.path}, of shape {shape},"
        if not -len(shape) <= entry.axis < len(shape):
            yield f"{what} has no axis {entry.axis}. Under `stacks`, number the axes of one layer."
            continue
        length = shape[entry.axis]
        if isinstance(entry.sizes, int):
            if length == 0 or length % entry.sizes != 0:
                yield f"{what} has no {entry.sizes} equal blocks along axis {entry.axis}. List their `sizes`."
        elif sum(entry.sizes) != length:
            yield f"{what} is {length} long on axis {entry.axis}, but `sizes` add up to {sum(entry.sizes)}."


def _split_entry(plan: Plan, transform: TransformSpec, leaf: LeafSpec) -> Blocks | None:
    entries = transform.argument("split") or ()
    return next((entry for entry in entries if leaf.path in plan.masks[entry]), None)
