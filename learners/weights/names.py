"""The variable that a stored name means. Other formats name no collections, and number the layers of a stack."""

import itertools
from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeVar

from learners.core.plan import PARAMS, LeafKey, LeafSpec, Plan, Shape, with_axis
from learners.weights.conversion import NO_COLLECTION

T = TypeVar("T")


class Meaning(NamedTuple):
    key: LeafKey
    """The name as the model would spell it, with its numbers."""
    leaf: LeafSpec | None = None
    """A variable, or a layer of a stack that the config names."""
    places: tuple[int, ...] = ()
    """Those of the path's keys that number the slices of that leaf: a layer, an expert, or both."""

    @property
    def shapes(self) -> dict[tuple[int, ...], Shape]:
        """Those that a tensor of this name may have, by the axes that its numbers would count along."""
        shape = self.leaf.shape if self.leaf else ()
        choices = itertools.combinations(range(len(shape)), len(self.places)) if self.leaf else ()
        return {axes: tuple(size for axis, size in enumerate(shape) if axis not in axes) for axes in choices}


class Names:
    def __init__(self, plan: Plan) -> None:
        leaves = sorted((*plan.variables.values(), *plan.unrolled.leaves), key=lambda x: x.collection == PARAMS)
        self._known: dict[LeafKey, tuple[LeafSpec, str]] = {}
        """By collection and path, with what is to be taken off the front of that path."""
        spellings = [(leaf, alias) for leaf in leaves for alias in leaf.metadata.aliases] + [
            (x, x.path) for x in leaves
        ]
        for leaf, path in spellings:
            self._known[leaf.collection, path] = self._known[NO_COLLECTION, path] = leaf, ""
        for leaf, path in spellings:
            self._known[NO_COLLECTION, f"{leaf.collection}/{path}"] = leaf, f"{leaf.collection}/"

    def meaning(self, collection: str, path: str) -> Meaning:
        """A name may start with its collection. Otherwise it means the parameter, or else any variable of that path."""
        for rest, places in without_numbers(path, most=2):
            if (collection, rest) in self._known:
                leaf, front = self._known[collection, rest]
                keys, own = tuple(leaf.path.split("/")), tuple(place - front.count("/") for place in places)
                for place, number in zip(own, places, strict=True):  # the name may be another path of a tied weight
                    keys = with_axis(keys, place, path.split("/")[number])
                return Meaning((leaf.collection, "/".join(keys)), leaf, own)
        return Meaning((collection or PARAMS, path))


def without_numbers(path: str, most: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The path less none of its numbers, less each one, and so on, with their places."""
    keys = path.split("/")
    numbers = [place for place, key in enumerate(keys) if key.isdecimal() and str(int(key)) == key]
    for count in range(most + 1):
        for places in itertools.combinations(numbers, count):
            yield "/".join(key for place, key in enumerate(keys) if place not in places), places


def in_collection(found: Mapping[str, T], collection: str) -> T:
    """Of what has one path, that in this collection, or else any."""
    return found[collection] if collection in found else next(iter(found.values()))
