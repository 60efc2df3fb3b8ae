"""Reads an array as a stack of matrices."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

from learners.optimizers.spread import Axes, StackSpec, dividing

Shape = tuple[int, ...]
Split = tuple[Axes, ...]
"""For each axis of an array, the mesh axes that split it."""


class Fused(NamedTuple):
    """Where a leaf holds several blocks side by side, each a matrix of its own."""

    axis: int
    sizes: Shape


class MatrixView(NamedTuple):
    """Which axes of an array number its matrices, and which are their rows and columns."""

    shape: Shape
    stack: tuple[int, ...] = ()
    rows: tuple[int, ...] = (0,)
    columns: tuple[int, ...] = (1,)
    split: Split = ((), ())
    layer_axis: int | None = None
    """The axis in `stack` that the config's `stacks` names."""
    split_factor: Callable[[Shape], Split] = lambda shape: ((),) * len(shape)
    """How the plan splits a factor of this leaf."""
    fused: Fused | None = None
    whole: Shape | None = None
    """For a block of a fused leaf, the shape of that leaf."""

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The number of matrices, of their rows and of their columns."""
        count, rows, columns = (math.prod(self._sizes_of(axes)) for axes in (self.stack, self.rows, self.columns))
        return count, rows, columns

    @property
    def spec(self) -> StackSpec:
        """How the result of `fold` is split."""
        stack, rows, columns = (
            sum((self.split[x] for x in axes), ()) for axes in (self.stack, self.rows, self.columns)
        )
        return stack, rows, columns

    def matrices(self, array: jax.Array) -> jax.Array:
        """With the stack's axes first, then one for the rows and one for the columns."""
        ordered = array.transpose(self.stack + self.rows + self.columns)
        return ordered.reshape(*self._sizes_of(self.stack), *self.sizes[1:])

    def from_matrices(self, matrices: jax.Array) -> jax.Array:
        order = self.stack + self.rows + self.columns
        return jnp.moveaxis(matrices.reshape(self._sizes_of(order)), range(len(order)), order)

    def fold(self, array: jax.Array) -> jax.Array:
        """With one axis for the whole stack, on which each device's matrices lie together. So none has to move."""
        sizes, order = self._by_device()
        return self.matrices(array).reshape(sizes).transpose(order).reshape(self.sizes)

    def unfold(self, matrices: jax.Array) -> jax.Array:
        sizes, order = self._by_device()
        return self.from_matrices(jnp.moveaxis(matrices.reshape([sizes[x] for x in order]), range(len(order)), order))

    def _by_device(self) -> tuple[list[int], list[int]]:
        """The sizes with each axis of the stack cut into (devices, matrices), and the order with the devices first."""
        mesh, sizes = jax.sharding.get_abstract_mesh(), []
        for axis in self.stack:
            devices = math.prod(mesh.shape.get(name, 1) for name in self.split[axis])
            sizes += [devices, self.shape[axis] // devices]
        count = len(sizes)
        return [*sizes, *self.sizes[1:]], [*range(0, count, 2), *range(1, count, 2), count, count + 1]

    def stacked_like(self, other: "MatrixView") -> "MatrixView":
        """The view that folds its matrices in the same order as another, and splits nothing else."""
        split = {own: other.split[theirs] for own, theirs in zip(self.stack, other.stack, strict=True)}
        return self._replace(split=tuple(split.get(axis, ()) for axis in range(len(self.shape))))

    def block(self, index: int) -> "MatrixView":
        """The view of one block of a fused leaf."""
        assert self.fused is not None
        axis, size = self.fused.axis, self.fused.sizes[index]
        mesh, shape, split = jax.sharding.get_abstract_mesh(), list(self.shape), list(self.split)
        shape[axis], split[axis] = size, dividing(mesh, split[axis], size)
        return self._replace(shape=tuple(shape), split=tuple(split), fused=None, whole=self.shape)

    def of_columns(self) -> "MatrixView":
        """The view of state that holds a number for each column."""
        return self._of_state((), self._sizes_of(self.columns))

    def of_factor(self, size: int | None) -> "MatrixView":
        """The view of state that holds a square factor for each matrix, or with no size a single number."""
        sizes = () if size is None else (size,)
        view = self._of_state(sizes, sizes)
        return view._replace(split=self.split_factor(view.shape))

    def _sizes_of(self, axes: tuple[int, ...]) -> Shape:
        return tuple(self.shape[axis] for axis in axes)

    def _of_state(self, rows: Shape, columns: Shape) -> "MatrixView":
        # Each axis gets a number: that in the leaf, or for the new ones a number past the leaf's.
        sizes, ndim = (*self.shape, *rows, *columns), len(self.shape)
        new = tuple(range(ndim, len(sizes)))
        order = [axis for axis in (*self.stack, *new) if axis != self.layer_axis]
        if self.layer_axis is not None:
            # Checkpoints and `reset` look for the layers on the leaf's own axis in state of its shape, or else first.
            one_layer = [size for axis, size in enumerate(self.whole or self.shape) if axis != self.layer_axis]
            order.insert(self.layer_axis if [sizes[axis] for axis in order] == one_layer else 0, self.layer_axis)

        def placed(axes: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(map(order.index, axes))

        shape, split = tuple(sizes[axis] for axis in order), ((),) * len(order)
        return MatrixView(shape, placed(self.stack), placed(new[: len(rows)]), placed(new[len(rows) :]), split)


Viewer = Callable[[KeyPath, jax.Array], MatrixView]
"""The view of the leaf at a key path. The plan makes it from the config's axes and the leaf's sharding."""


def plain_matrix(path: KeyPath, leaf: jax.Array) -> MatrixView:
    return MatrixView(leaf.shape)


def views_of(tree: object, viewer: Viewer) -> list[MatrixView]:
    return [viewer(path, leaf) for path, leaf in jax.tree.leaves_with_path(tree)]


def cut(tree: Any, viewer: Viewer) -> Any:
    """With a tuple of blocks in place of each fused leaf. The viewer knows their paths too."""

    def one(path: KeyPath, leaf: jax.Array) -> jax.Array | tuple[jax.Array, ...]:
        fused = viewer(path, leaf).fused
        return tuple(jnp.split(leaf, [*itertools.accumulate(fused.sizes[:-1])], fused.axis)) if fused else leaf

    return jax.tree.map_with_path(one, tree)


def join(blocks: Any, like: Any, viewer: Viewer) -> Any:
    """The reverse of `cut(like)`."""

    def one(path: KeyPath, leaf: jax.Array, own: Any) -> Any:
        fused = viewer(path, leaf).fused
        return jnp.concatenate(own, fused.axis) if fused else own

    return jax.tree.map_with_path(one, like, blocks)
