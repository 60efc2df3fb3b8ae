"""Finds the model's leaf that a stored name refers to.

Other formats name no collections, and number the layers and experts that the model keeps in one array. So the stored
`layers/3/kernel` may be slice 3 of the variable `("params", "layers/kernel")`.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeVar

from learners.core.plan import PARAMS, LeafKey, LeafSpec, Plan, Shape, with_axis
from learners.weights.conversion import NO_COLLECTION

T = TypeVar("T")


class ResolvedName(NamedTuple):
    """A stored name in the model's terms."""

    key: LeafKey
    """The name as the model would spell it, with its numbers."""
    leaf: LeafSpec | None = None
    """A variable, or a layer of a stack that the config names. None if the model has no such leaf."""
    number_positions: tuple[int, ...] = ()
    """Which segments of the path number a slice of the leaf: a layer, an expert, or both."""

    @property
    def possible_shapes(self) -> dict[tuple[int, ...], Shape]:
        """The shapes that a tensor of this name may have, by the leaf's axes that its numbers would count along."""
        if self.leaf is None:
            return {}
        leaf_shape = self.leaf.shape
        shapes = {}
        for numbered_axes in itertools.combinations(range(len(leaf_shape)), len(self.number_positions)):
            shapes[numbered_axes] = tuple(size for axis, size in enumerate(leaf_shape) if axis not in numbered_axes)
        return shapes


class NameResolver:
    """An index of every name under which a model's leaves may be stored."""

    def __init__(self, plan: Plan) -> None:
        # A later entry replaces an earlier one, so parameters win over other collections, and paths over aliases.
        leaves = [*plan.variables.values(), *plan.unrolled.leaves]
        leaves.sort(key=lambda leaf: leaf.collection == PARAMS)
        spellings = [(leaf, alias) for leaf in leaves for alias in leaf.metadata.aliases]
        spellings += [(leaf, leaf.path) for leaf in leaves]

        self._leaves: dict[LeafKey, tuple[LeafSpec, str]] = {}
        """By stored collection and path: the leaf, and the prefix by which that path names the leaf's collection."""
        for leaf, path in spellings:
            self._leaves[leaf.collection, path] = (leaf, "")
            self._leaves[NO_COLLECTION, path] = (leaf, "")
        for leaf, path in spellings:
            prefix = f"{leaf.collection}/"
            self._leaves[NO_COLLECTION, prefix + path] = (leaf, prefix)

    def resolve(self, collection: str, path: str) -> ResolvedName:
        """Returns what a stored name refers to.

        A name without a collection may have one at the start of its path. Otherwise it means the parameter of that
        path, or else any variable of that path.
        """
        stored_segments = path.split("/")
        for bare_path, stored_positions in without_numbers(path, at_most=2):
            if (collection, bare_path) not in self._leaves:
                continue
            leaf, prefix = self._leaves[collection, bare_path]
            positions = tuple(position - prefix.count("/") for position in stored_positions)
            if any(position < 0 for position in positions):  # a number in front of the collection counts no layers
                continue
            # The numbers go into the leaf's own path, since the stored one may be another path of a tied weight.
            segments = tuple(leaf.path.split("/"))
            for position, stored_position in zip(positions, stored_positions, strict=True):
                segments = with_axis(segments, position, stored_segments[stored_position])
            return ResolvedName((leaf.collection, "/".join(segments)), leaf, positions)
        return ResolvedName((collection or PARAMS, path))


def without_numbers(path: str, at_most: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yields the path with up to `at_most` of its numbers removed, fewest first, and the positions of those numbers.

    For `layers/3/kernel`, that is `("layers/3/kernel", ())` and then `("layers/kernel", (1,))`.
    """
    segments = path.split("/")
    number_positions = [position for position, segment in enumerate(segments) if _is_plain_number(segment)]
    for count in range(at_most + 1):
        for removed in itertools.combinations(number_positions, count):
            kept = [segment for position, segment in enumerate(segments) if position not in removed]
            yield "/".join(kept), removed


def _is_plain_number(segment: str) -> bool:
    """Returns whether the segment is a number as Python prints it, which `03` is not."""
    return segment.isdecimal() and str(int(segment)) == segment


def prefer_collection(by_collection: Mapping[str, T], collection: str) -> T:
    """Returns the entry of this collection, or else the first entry."""
    if collection in by_collection:
        return by_collection[collection]
    return next(iter(by_collection.values()))
