"""How a leaf looks to an optimizer that wants matrices."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator

import jax
from jax.tree_util import KeyPath

from learners.config.calls import TransformSpec
from learners.config.selector import Blocks
from learners.core.arrays import trees
from learners.core.arrays.specs import annotated, axes_of, factor_spec, state_spec, to_spec, ways, work_spec
from learners.core.plan import PARAMS, LeafKey, LeafSpec, Matrix, Plan, Shape, with_axis, without_axis
from learners.core.state import Slot
from learners.errors import ConfigError
from learners.optimizers.matrix_view import Fused, MatrixView, Split

VECTOR_FIX = "Route vectors and scalars to another learner, for example with `ndim: [0, 1]` in an earlier rule."
_ATTENTION = re.compile(r"(?P<module>(.*/)?)(?P<projection>query|key|value|out)/kernel")
_CONVOLUTION = re.compile(r"(?P<module>(.*/)?(\w*Conv|ConvTranspose)_\d+/)kernel")
_ATTENTION_FIX = (
    "For Flax's attention, add `muon_weight_dimension_numbers: [{match: '.*(query|key|value)/kernel', reduction_axis: "
    "0, output_axis: [1, 2]}, {match: '.*out/kernel', reduction_axis: [0, 1], output_axis: 2}]`. If the leaf is a "
    "stack of layers, name it in `stacks` or with `stack_axis` instead."
)
TURN_BYTES = 128 * 2**20


def view_at(plan: Plan, link: TransformSpec, path: KeyPath, array: jax.Array) -> MatrixView:
    """The `Viewer` of a link. A path that goes on past its leaf is that of a block."""
    _, leaf, after = trees.locate(plan, path)
    assert leaf is not None
    view = matrix_view(plan, link, leaf, array.ndim)
    return view.block(after[0].idx) if after else view


def matrix_view(plan: Plan, link: TransformSpec, leaf: LeafSpec, ndim: int) -> MatrixView:
    """Which axes of a leaf are its rows, columns and stack. Under `vmap` it comes with an axis less, as one layer."""
    rows, columns = _rows_and_columns(plan, link, leaf)
    mesh, fused = jax.sharding.get_abstract_mesh(), _fused(plan, link, leaf)
    planned = work_spec(plan, leaf.key), state_spec(plan, leaf.key)
    split, own = (axes_of(spec if plan.layout else annotated(plan, leaf, mesh), len(leaf.shape)) for spec in planned)
    if ndim < len(leaf.shape):
        split, own, leaf = without_axis(split, leaf.axis), without_axis(own, leaf.axis), leaf.first_layer
    elif leaf.layers:
        rows, columns = (tuple(axis + (axis >= leaf.axis) for axis in axes) for axes in (rows, columns))
        fused = fused and fused._replace(axis=fused.axis + (fused.axis >= leaf.axis))
    stack = tuple(axis for axis in range(len(split)) if axis not in rows + columns)

    def split_factor(shape: Shape) -> Split:
        return axes_of(factor_spec(mesh, leaf, to_spec(own), shape), len(shape))

    return MatrixView(leaf.shape, stack, rows, columns, split, leaf.layer_axis, split_factor, fused)


def sizes(plan: Plan, leaf: LeafSpec) -> list[list[int]] | None:
    """The count, the rows and the columns of the matrices in each block of a leaf, if its optimizer sees any."""
    links = plan.config.learners[leaf.learner].optimizer.walk() if leaf.learner else ()
    link = next((x for x in links if x.name in ("muon", "normuon", "soap") and not x.is_registered), None)
    if link is None:
        return None
    rows, columns = _rows_and_columns(plan, link, leaf)
    stack, fused = [x for x in range(len(leaf.shape)) if x not in rows + columns], _fused(plan, link, leaf)
    shapes = (
        [(*leaf.shape[: fused.axis], n, *leaf.shape[fused.axis + 1 :]) for n in fused.sizes] if fused else [leaf.shape]
    )
    return [[math.prod(shape[x] for x in axes) for axes in (stack, rows, columns)] for shape in shapes]


def split_problems(plan: Plan, link: TransformSpec, leaves: Iterable[LeafSpec]) -> Iterator[str]:
    for leaf in leaves:
        entry, shape = _split_of(plan, link, leaf), leaf.layer_shape
        if entry is None:
            continue
        what = f"split: {leaf.first_layer.path}, of shape {shape},"
        if not -len(shape) <= entry.axis < len(shape):
            yield f"{what} has no axis {entry.axis}. Under `stacks`, number the axes of one layer."
        elif isinstance(entry.sizes, int):
            if shape[entry.axis] % entry.sizes or not shape[entry.axis]:
                yield f"{what} has no {entry.sizes} equal blocks along axis {entry.axis}. List their `sizes`."
        elif sum(entry.sizes) != shape[entry.axis]:
            yield f"{what} is {shape[entry.axis]} long on axis {entry.axis}, but `sizes` add up to {sum(entry.sizes)}."


def _split_of(plan: Plan, link: TransformSpec, leaf: LeafSpec) -> Blocks | None:
    return next((entry for entry in link.argument("split") or () if leaf.path in plan.masks[entry]), None)


def _fused(plan: Plan, link: TransformSpec, leaf: LeafSpec) -> Fused | None:
    """As the config numbers the axes. The last block takes the rest, since the blueprint also tries other shapes."""
    entry = _split_of(plan, link, leaf)
    if entry is None:
        return None
    axis = entry.axis % len(leaf.layer_shape)
    length = leaf.layer_shape[axis]
    *first, _ = (length // entry.sizes,) * entry.sizes if isinstance(entry.sizes, int) else entry.sizes
    return Fused(axis, (*first, length - sum(first))) if first else None


def sides(plan: Plan, slot: Slot) -> tuple[int, ...] | None:
    """For SOAP's state, the axes of its variable: 1, 2, ... for rows, -1, -2, ... for columns, and else 0.

    Its shapes may fit other axes just as well.
    """
    if slot.leaf is None or slot.learner is None or "soap" not in slot.algorithm:
        return None
    link = next((x for x in plan.config.learners[slot.learner].optimizer.walk() if x.name == "soap"), None)
    if link is None:
        return None
    leaf = plan.by_key[slot.leaf]
    rows, columns = _rows_and_columns(plan, link, leaf)
    numbers = {axis: n for n, axis in enumerate(rows, 1)} | {axis: -n for n, axis in enumerate(columns, 1)}
    of_layer = tuple(numbers.get(axis, 0) for axis in range(len(leaf.layer_shape)))
    return with_axis(of_layer, leaf.axis, 0) if leaf.position else of_layer


def turns(plan: Plan, learner: str) -> list[list[LeafKey]]:
    """Groups of leaves to update one after another. Otherwise each replica may gather all their updates at once.

    A group ends once it is large and has a matrix of its last shape for every device.
    """
    mesh, leaves = jax.sharding.get_abstract_mesh(), plan.owned[learner]
    link = next((x for x in plan.config.learners[learner].optimizer.links if x.traits.gathers_updates), None)
    if link is None or mesh.empty or mesh.manual_axes:
        return [[leaf.key for leaf in leaves]]
    views = {leaf.key: matrix_view(plan, link, leaf, len(leaf.shape)) for leaf in leaves}
    groups: list[list[LeafKey]] = [[]]
    counts: Counter[Shape] = Counter()
    gathered = 0
    for key, view in sorted(views.items(), key=lambda item: item[1].sizes[1:]):
        groups[-1].append(key)
        shards = ways(mesh, sum(view.spec, ()))
        gathered += 4 * math.prod(view.shape) // shards if shards < mesh.size else 0
        counts[view.sizes[1:]] += view.sizes[0]
        if gathered >= TURN_BYTES and counts[view.sizes[1:]] % mesh.size == 0:
            groups.append([])
            gathered = 0
    return [group for group in groups if group]


def _rows_and_columns(plan: Plan, link: TransformSpec, leaf: LeafSpec) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """As the config numbers the axes: those of one layer."""
    layer, ndim = leaf.first_layer, len(leaf.layer_shape)

    def refuse(fix: str) -> ConfigError:
        where = f"{plan.config.source}: learners.{leaf.learner}.optimizer"
        what = f"{layer.path or 'the one array of `params`'}, of shape {layer.shape}"
        return ConfigError(f"{where}: {link.name} cannot read {what}, as matrices. {fix}")

    def normal(*axes: int) -> tuple[int, ...]:
        if not all(-ndim <= axis < ndim for axis in axes):
            hint = " Under `stacks`, number the axes of one layer." if leaf.position else ""
            raise refuse(f"It lacks one of the axes {list(axes)}.{hint}")
        return tuple(axis % ndim for axis in axes)

    if ndim < 2:
        raise refuse(VECTOR_FIX if layer.path else "A vector or a scalar needs another optimizer, such as `adam`.")
    entries = link.argument("muon_weight_dimension_numbers") or ()
    entry = next((entry for entry in entries if leaf.path in plan.masks[entry]), None)
    if entry:
        rows, columns = normal(*entry.reduction_axis), normal(*entry.output_axis)
    else:
        given = link.argument("stack_axis")
        named_twice = leaf.position is not None and ndim == 2 and given in (leaf.axis, leaf.axis - 3)
        stacked = () if given is None or named_twice else normal(given)
        rest = tuple(axis for axis in range(ndim) if axis not in stacked)
        known = layer.metadata.matrix or (
            Matrix((0,), (1,)) if len(rest) == 2 else _by_linen_name(plan, layer, len(rest))
        )
        if known is None and len(rest) == 3 and _ATTENTION.fullmatch(layer.path):
            raise refuse(_ATTENTION_FIX)
        if known is None or len(known.rows + known.columns) != len(rest):
            raise refuse(
                "Name its axes with `stacks` or `stack_axis`, or with `muon_weight_dimension_numbers: "
                "[{match: ..., reduction_axis: ..., output_axis: ...}]`. A stack of vectors needs another learner."
            )
        rows, columns = (tuple(rest[axis] for axis in axes) for axes in known)
        if link.name == "soap":  # it treats both sides alike, and stored factors keep their order
            rows, columns = sorted((rows, columns))
    if not rows or not columns or len({*rows, *columns}) < len(rows + columns):
        raise refuse("`reduction_axis` and `output_axis` must name different axes, at least one each.")
    return rows, columns


def _by_linen_name(plan: Plan, layer: LeafSpec, ndim: int) -> Matrix | None:
    """For Linen's attention and convolutions, unless the shapes would also fit a stack of other layers."""

    def shape_of(path: str) -> Shape:
        sibling = plan.unrolled.by_key.get((PARAMS, path))
        return sibling.shape if sibling else ()

    stacked = len(layer.shape) - ndim
    if found := _CONVOLUTION.fullmatch(layer.path):
        bias = shape_of(f"{found['module']}bias")
        return Matrix.inputs_first(ndim - 1, 1) if (len(bias) == stacked + 1 if bias else ndim <= 4) else None
    found = _ATTENTION.fullmatch(layer.path)
    if found is None or ndim != 3:
        return None
    # (features, heads, size) and (heads, size, features); or in a stack of Dense layers, the depth first in both.
    value, out = (shape_of(f"{found['module']}{name}/kernel")[-3:] for name in ("value", "out"))
    is_attention = len(value) == 3 and value[1:] == out[:2] and value[0] != out[0]
    if not is_attention and not re.search(r"Attention_\d+/$", found["module"]):
        return None
    return Matrix.inputs_first(2, 1) if found["projection"] == "out" else Matrix.inputs_first(1, 2)
