"""Arithmetic on partition specs, and the specs that a plan gives to a leaf's weights, state and gradients.

Most functions work on a spec's normal form, called a split: for each dimension of the array, the tuple of the mesh axes
that split it. `axes_of` and `to_spec` convert between the two.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

from jax.sharding import AbstractMesh, PartitionSpec

from learners.core.plan import LeafKey, LeafSpec, Plan, Shape, with_axis, without_axis
from learners.errors import listing
from learners.optimizers.spread import Axes


def problem(spec: PartitionSpec, shape: Shape, mesh: AbstractMesh, exact_rank: bool = False) -> str | None:
    """Returns why an array of this shape cannot be split by the spec, or None if it can."""
    if len(spec) > len(shape) or (exact_rank and len(spec) < len(shape)):
        return f"give one entry for each of its {len(shape)} axes, or narrow the rule with `ndim`."
    split = axes_of(spec, len(shape))
    used_axes = [axis for axes in split for axis in axes]
    for axis in used_axes:
        if axis not in mesh.shape:
            return no_such_axis(axis, mesh)
    if len(set(used_axes)) < len(used_axes):
        return "a mesh axis can be used only once."
    for size, axes in zip(shape, split, strict=True):
        if size % device_count(mesh, axes):
            return f"{size} does not divide into {device_count(mesh, axes)} parts. Split another axis, or none."
    return None


def no_such_axis(axis: str, mesh: AbstractMesh) -> str:
    return f"the mesh has no axis '{axis}', only {listing(mesh.axis_names)}."


def axes_of(spec: PartitionSpec | None, ndim: int) -> tuple[Axes, ...]:
    """Returns, for each of `ndim` dimensions, the mesh axes that split it under this spec."""
    entries = list(spec or ())[:ndim]
    split = [(entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in entries]
    unsplit = [()] * (ndim - len(split))
    return (*split, *unsplit)


def to_spec(split: Sequence[Axes]) -> PartitionSpec:
    """Returns the spec of a split. It is the reverse of `axes_of`."""
    entries: list[str | Axes | None] = []
    for axes in split:
        if len(axes) == 1:
            entries.append(axes[0])
        else:
            entries.append(axes or None)
    return PartitionSpec(*entries)


def device_count(mesh: AbstractMesh, axes: Sequence[str]) -> int:
    """Returns into how many parts these mesh axes together split a dimension."""
    return math.prod(mesh.shape[axis] for axis in axes)


def shards(plan: Plan, spec: PartitionSpec | None) -> int:
    """Returns into how many different parts a spec splits an array."""
    if plan.layout is None or spec is None:
        return 1
    used_axes = [axis for axes in axes_of(spec, len(spec)) for axis in axes]
    return device_count(plan.layout.mesh, used_axes)


def split_over(mesh: AbstractMesh, spec: PartitionSpec, shape: Shape, names: Iterable[str]) -> PartitionSpec:
    """Adds each named mesh axis that the spec lacks to the first dimension that it divides, if there is one.

    The first is best, because a TPU stores a shard with a short last axis transposed, and copies it around a `cond`.
    """
    split = list(axes_of(spec, len(shape)))
    for name in names:
        shard_shape = [size // device_count(mesh, axes) for size, axes in zip(shape, split, strict=True)]
        divisible = [dimension for dimension, size in enumerate(shard_shape) if size and size % mesh.shape[name] == 0]
        is_used = any(name in axes for axes in split)
        if divisible and not is_used:
            split[divisible[0]] += (name,)
            spec = to_spec(split)
    return spec


def divisible_shape(leaf: LeafSpec, shape: Shape) -> Shape:
    """Returns the shape by which to choose how an array of a leaf's state is split.

    The layers of a partial span need not divide among the devices, so they count as one.
    """
    if not leaf.is_partial:
        return shape
    return _with_one_layer(shape, leaf.axis_in(shape))


def _with_one_layer(shape: Shape, layer_axis: int) -> Shape:
    """Sets the number of layers to 1, which keeps `split_over` from splitting them."""
    return with_axis(without_axis(shape, layer_axis), layer_axis, 1)


def factor_spec(mesh: AbstractMesh, leaf: LeafSpec, spec: PartitionSpec | None, shape: Shape) -> PartitionSpec:
    """Returns the spec for an array with the role `split_factor` and this shape, given the spec of its leaf.

    Where the leaf's spec splits a stack, such as one of experts, each factor lies with its matrix. The other mesh axes
    split what they can. They try the stack's axes first, so where those divide, a device holds whole factors.
    """
    # The size and the mesh axes of each of the leaf's dimensions, with the layers where the factor has them.
    leaf_dimensions = list(zip(leaf.shape, axes_of(spec, len(leaf.shape)), strict=True))
    if leaf.layers:
        layer_dimension = leaf_dimensions.pop(leaf.axis)
        leaf_dimensions.insert(leaf.axis_in(shape), layer_dimension)

    stack_split = []
    for size, (size_in_leaf, axes) in zip(shape[:-2], leaf_dimensions, strict=False):
        stack_split.append(axes if size == size_in_leaf else ())

    inherited_spec = PartitionSpec()
    if any(stack_split) and not problem(to_spec(stack_split), shape, mesh):
        inherited_spec = to_spec(stack_split)
    return split_over(mesh, inherited_spec, divisible_shape(leaf, shape), mesh.axis_names)


def for_leaf(mesh: AbstractMesh | None, leaf: LeafSpec, spec: PartitionSpec) -> PartitionSpec:
    """Returns the spec of a leaf, given the spec of the variable that holds it.

    The two differ only for a partial span. Mesh axes that split the stack's layers split the span's other axes instead.
    """
    if not leaf.is_partial:
        return spec
    split = axes_of(spec, len(leaf.shape))
    axes_over_layers = split[leaf.axis]
    if not axes_over_layers:
        return spec

    with_whole_layers = to_spec(with_axis(without_axis(split, leaf.axis), leaf.axis, ()))
    if mesh is None or problem(spec, leaf.variable.shape, mesh):  # the spec may name logical axes, not the mesh's
        return with_whole_layers
    return split_over(mesh, with_whole_layers, divisible_shape(leaf, leaf.shape), axes_over_layers)


def _look_up(plan: Plan, by_variable: Mapping[LeafKey, PartitionSpec | None], key: LeafKey) -> PartitionSpec | None:
    """Returns the spec of a variable from the table, or derives that of a partial span from its variable's."""
    if key in by_variable:
        return by_variable[key]
    leaf = plan.by_key[key]
    variable_spec = by_variable[leaf.variable.key]
    if plan.layout is None or variable_spec is None:
        return None
    return for_leaf(plan.layout.mesh, leaf, variable_spec)


def weight_spec(plan: Plan, key: LeafKey) -> PartitionSpec | None:
    """Returns the spec of the weights of a variable or a leaf."""
    return _look_up(plan, plan.specs, key)


def state_spec(plan: Plan, key: LeafKey) -> PartitionSpec | None:
    """Returns the spec of state that has the shape of a variable or a leaf, before `state_axes` split it further."""
    return _look_up(plan, plan.state_specs, key)


def split_further(plan: Plan, spec: PartitionSpec | None, shape: Shape) -> PartitionSpec | None:
    """Adds the config's `state_axes` to the spec of an array of state, as ZeRO-1 does."""
    if plan.layout is None or spec is None:
        return None
    return split_over(plan.layout.mesh, spec, shape, plan.config.sharding.state_axes)


def work_spec(plan: Plan, key: LeafKey) -> PartitionSpec | None:
    """Returns the spec of a variable or a leaf while it is updated, which is that of the state with its shape."""
    leaf = _first_leaf(plan, key)
    return split_further(plan, state_spec(plan, key), divisible_shape(leaf, leaf.shape))


def gradient_sum_spec(plan: Plan, key: LeafKey) -> PartitionSpec | None:
    """Returns the spec of the running sum of a variable's gradients.

    A scanned model adds to that sum one layer at a time, so `state_axes` split each layer and not the stack. If they
    split the stack, every device would have to receive each layer whole.
    """
    shape = plan.variables[key].shape
    leaf = _first_leaf(plan, key)
    may_be_stack = leaf.layers or len(shape) > 2
    if may_be_stack:
        shape = _with_one_layer(shape, leaf.layer_axis or 0)
    return split_further(plan, weight_spec(plan, key), shape)


def _first_leaf(plan: Plan, key: LeafKey) -> LeafSpec:
    """Returns the leaf with this key, or the first span if the key is that of a stack which is cut into several."""
    return plan.by_key.get(key) or plan.leaves_by_variable[key][0]


def annotated(plan: Plan, leaf: LeafSpec, mesh: AbstractMesh) -> PartitionSpec | None:
    """Returns the spec in a leaf's Flax metadata, or None if it has none that fits this mesh.

    After an `init` outside the mesh, nothing else is known of the leaf's sharding.
    """
    annotation = plan.annotated.get(leaf.variable.key)
    spec = annotation.variable if annotation else None
    if spec is None or problem(spec, leaf.variable.shape, mesh):
        return None
    return for_leaf(mesh, leaf, spec)
