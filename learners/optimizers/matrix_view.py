"""Reads an array of any shape as a stack of matrices.

Muon and SOAP work on matrices, but a leaf may have more than two axes. An attention kernel of the shape (layers,
features, heads, head size) is one matrix for each layer, with the features as its rows and the last two axes as its
columns. A `MatrixView` records that, and converts between the leaf and one array of the shape (count, rows, columns).

A fused leaf, such as a joint kernel for queries, keys and values, is first cut into blocks with a view each.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

from learners.optimizers.spread import Axes, StackSpec, axes_that_divide

Shape = tuple[int, ...]
Split = tuple[Axes, ...]
"""For each axis of an array, the mesh axes that split it."""


class Fused(NamedTuple):
    """The axis along which a leaf holds several blocks side by side, and their sizes. Each is a matrix of its own."""

    axis: int
    sizes: Shape


def _unsplit(shape: Shape) -> Split:
    return ((),) * len(shape)


class MatrixView(NamedTuple):
    """Which axes of an array number its matrices (`stack`), and which are their `rows` and their `columns`."""

    shape: Shape
    stack: tuple[int, ...] = ()
    rows: tuple[int, ...] = (0,)
    columns: tuple[int, ...] = (1,)
    split: Split = ((), ())
    layer_axis: int | None = None
    """The axis in `stack` that the config's `stacks` names."""
    split_factor: Callable[[Shape], Split] = _unsplit
    """A function from the shape of one of this leaf's factors to how the plan splits that factor."""
    fused: Fused | None = None
    fused_shape: Shape | None = None
    """For a block of a fused leaf, the shape of the whole leaf."""

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The number of matrices, of their rows and of their columns."""
        count = math.prod(self._sizes_of(self.stack))
        rows = math.prod(self._sizes_of(self.rows))
        columns = math.prod(self._sizes_of(self.columns))
        return count, rows, columns

    @property
    def spec(self) -> StackSpec:
        """The mesh axes that split each of the three axes of `fold`'s result."""
        return self._mesh_axes_of(self.stack), self._mesh_axes_of(self.rows), self._mesh_axes_of(self.columns)

    def matrices(self, array: jax.Array) -> jax.Array:
        """Rearranges an array to have the stack's axes first, then one axis for the rows and one for the columns."""
        _, rows, columns = self.sizes
        ordered = array.transpose(self.stack + self.rows + self.columns)
        return ordered.reshape(*self._sizes_of(self.stack), rows, columns)

    def from_matrices(self, matrices: jax.Array) -> jax.Array:
        """Reverses `matrices`."""
        order = self.stack + self.rows + self.columns
        ordered = matrices.reshape(self._sizes_of(order))
        return jnp.moveaxis(ordered, range(len(order)), order)

    def fold(self, array: jax.Array) -> jax.Array:
        """Rearranges an array to the shape (count, rows, columns).

        A plain reshape would interleave the matrices of different devices, which would then have to move. So the
        matrices are ordered by the device that holds them.
        """
        sizes, order = self._order_by_device()
        by_device = self.matrices(array).reshape(sizes).transpose(order)
        return by_device.reshape(self.sizes)

    def unfold(self, matrices: jax.Array) -> jax.Array:
        """Reverses `fold`."""
        sizes, order = self._order_by_device()
        by_device = matrices.reshape([sizes[axis] for axis in order])
        return self.from_matrices(jnp.moveaxis(by_device, range(len(order)), order))

    def _order_by_device(self) -> tuple[list[int], list[int]]:
        """Returns a shape and a transposition that together order the matrices by device.

        The shape cuts each axis of the stack in two: (devices, matrices on each device). The transposition moves all
        axes of devices to the front.
        """
        mesh = jax.sharding.get_abstract_mesh()
        stack_sizes = []
        for axis in self.stack:
            devices = math.prod(mesh.shape.get(name, 1) for name in self.split[axis])
            stack_sizes += [devices, self.shape[axis] // devices]

        stack_ndim = len(stack_sizes)
        device_axes = range(0, stack_ndim, 2)
        local_axes = range(1, stack_ndim, 2)
        _, rows, columns = self.sizes
        return [*stack_sizes, rows, columns], [*device_axes, *local_axes, stack_ndim, stack_ndim + 1]

    def stacked_like(self, other: "MatrixView") -> "MatrixView":
        """Returns a view that folds its matrices in the same order as `other`, and splits no rows or columns."""
        split = list(_unsplit(self.shape))
        for axis, other_axis in zip(self.stack, other.stack, strict=True):
            split[axis] = other.split[other_axis]
        return self._replace(split=tuple(split))

    def block(self, index: int) -> "MatrixView":
        """Returns the view of one block of a fused leaf."""
        assert self.fused is not None
        axis = self.fused.axis
        shape = list(self.shape)
        shape[axis] = self.fused.sizes[index]
        split = list(self.split)
        split[axis] = axes_that_divide(jax.sharding.get_abstract_mesh(), split[axis], shape[axis])
        return self._replace(shape=tuple(shape), split=tuple(split), fused=None, fused_shape=self.shape)

    def column_view(self) -> "MatrixView":
        """Returns the view of an array of state that holds one number for each column."""
        return self._state_view(row_sizes=(), column_sizes=self._sizes_of(self.columns))

    def factor_view(self, size: int | None) -> "MatrixView":
        """Returns the view of an array of state that holds, for each matrix, a square factor of this size.

        With `size=None`, the array holds a single number for each matrix.
        """
        sizes = () if size is None else (size,)
        view = self._state_view(row_sizes=sizes, column_sizes=sizes)
        return view._replace(split=self.split_factor(view.shape))

    def _state_view(self, row_sizes: Shape, column_sizes: Shape) -> "MatrixView":
        """Returns the view of an array of state with this leaf's stack, and with new axes for its rows and columns."""
        # Each axis gets an id that indexes `sizes`. The stack's axes keep their numbers in the leaf, and the new axes
        # are numbered from the leaf's last axis on.
        sizes = (*self.shape, *row_sizes, *column_sizes)
        first_column_id = len(self.shape) + len(row_sizes)
        row_ids = tuple(range(len(self.shape), first_column_id))
        column_ids = tuple(range(first_column_id, len(sizes)))

        order = [axis for axis in (*self.stack, *row_ids, *column_ids) if axis != self.layer_axis]
        if self.layer_axis is not None:
            # Checkpoints and `reset` expect the layers on the leaf's own layer axis in state that has the leaf's shape,
            # and on the first axis in any other state.
            leaf_shape = self.fused_shape or self.shape
            layer_shape = [size for axis, size in enumerate(leaf_shape) if axis != self.layer_axis]
            has_leaf_shape = [sizes[axis] for axis in order] == layer_shape
            order.insert(self.layer_axis if has_leaf_shape else 0, self.layer_axis)

        def positions(ids: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(order.index(axis) for axis in ids)

        shape = tuple(sizes[axis] for axis in order)
        return MatrixView(shape, positions(self.stack), positions(row_ids), positions(column_ids), _unsplit(shape))

    def _sizes_of(self, axes: tuple[int, ...]) -> Shape:
        return tuple(self.shape[axis] for axis in axes)

    def _mesh_axes_of(self, axes: tuple[int, ...]) -> Axes:
        return tuple(name for axis in axes for name in self.split[axis])


Viewer = Callable[[KeyPath, jax.Array], MatrixView]
"""A function that returns the view of the leaf at a key path. The plan makes it from the config and the shardings."""


def plain_matrix(path: KeyPath, leaf: jax.Array) -> MatrixView:
    """Reads every leaf as one unsharded matrix. This is the default `Viewer`."""
    return MatrixView(leaf.shape)


def views_of(tree: object, viewer: Viewer) -> list[MatrixView]:
    """Returns the view of each leaf, in the order of `jax.tree.leaves`."""
    return [viewer(path, leaf) for path, leaf in jax.tree.leaves_with_path(tree)]


def cut_into_blocks(tree: Any, viewer: Viewer) -> Any:
    """Replaces each fused leaf by the tuple of its blocks. The viewer knows the blocks' paths too."""

    def cut(path: KeyPath, leaf: jax.Array) -> jax.Array | tuple[jax.Array, ...]:
        fused = viewer(path, leaf).fused
        if fused is None:
            return leaf
        boundaries = list(itertools.accumulate(fused.sizes[:-1]))
        return tuple(jnp.split(leaf, boundaries, fused.axis))

    return jax.tree.map_with_path(cut, tree)


def join_blocks(blocks: Any, like: Any, viewer: Viewer) -> Any:
    """Joins the blocks of each fused leaf, to get a tree with the structure of `like`. Reverses `cut_into_blocks`."""

    def join(path: KeyPath, leaf: jax.Array, leaf_blocks: Any) -> Any:
        fused = viewer(path, leaf).fused
        return leaf_blocks if fused is None else jnp.concatenate(leaf_blocks, fused.axis)

    return jax.tree.map_with_path(join, like, blocks)
