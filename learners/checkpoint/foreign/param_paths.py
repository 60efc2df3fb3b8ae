"""Finds the parameter that an array of optimizer state belongs to, from its keys alone.

In `0/mu/head/kernel`, the keys `0/mu` are the root of a tree like the parameters, and `head/kernel` is the parameter.
A checkpoint stores fields and dict keys alike, so only the model's own paths show where the root ends.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from learners.checkpoint.foreign.stored_tree import BOX_KEYS, Keys
from learners.core.plan import PARAMS, LeafKey

_SPAN = re.compile(r"\{([0-9]+)\.\.([0-9]+)\}")


class Located(NamedTuple):
    """The keys of one array, cut around its parameter's path."""

    before: Keys
    variable: LeafKey | None = None
    """None if all parameters share the array. It may be one that the model no longer has."""
    after: Keys = ()
    prefix: str = ""
    """For some layers of a stack, the part of the path that their numbers follow."""
    layers: range | None = None

    @property
    def leaf(self) -> LeafKey | None:
        """The key that a plan has for the variable, or for these layers of it."""
        if self.variable is None or self.layers is None:
            return self.variable
        collection, path = self.variable
        return collection, f"{self.prefix}/{{{self.layers[0]}..{self.layers[-1]}}}{path[len(self.prefix) :]}"


class ParamPaths:
    """The paths by which a state may know a model's variables."""

    def __init__(self, variables: Collection[LeafKey]) -> None:
        self._keys: dict[str, LeafKey] = {}
        for collection, path in variables:
            # An optimizer that was given all collections, or MaxText's layout, puts the collection first.
            self._keys[f"{collection or PARAMS}/{path}"] = collection, path
            self._keys.setdefault(f"{PARAMS}/{collection or PARAMS}/{path}", (collection, path))
        self._keys |= {path: (collection, path) for collection, path in variables if collection in (PARAMS, "")}

    def locate(self, arrays: Collection[Keys], need_a_field: Collection[Keys]) -> dict[Keys, Located]:
        """Cuts the keys of each array of one state.

        Args:
            need_a_field: those whose root must name a field. So the scalar field `mean` is no parameter `mean`.
        """
        readings = (self._readings(keys, needs_field=keys in need_a_field) for keys in arrays)
        best = (max(own, key=_plausibility, default=None) for own in readings)
        roots = _without_nesting(Counter(located.before for located in best if located))
        result = {}
        for keys in arrays:
            root = next((keys[:length] for length in range(len(keys)) if keys[:length] in roots), None)
            result[keys] = Located(keys) if root is None else self._under(root, keys[len(root) :])
        return result

    def with_collection(self, keys: Keys) -> Located:
        """Reads a collection and a path. A stored NNX model has no collections, so the path alone may fit."""
        unknown = _cut((), keys[1:], (), collection=keys[0])
        readings = (self._known((), keys), self._known((), keys[1:]))
        return next((located for located in readings if located and not located.after), unknown)

    def _under(self, root: Keys, keys: Keys) -> Located:
        """Reads keys that are known to start with a variable's path."""
        return self._known(root, keys) or _cut(root, keys, ())

    def _readings(self, keys: Keys, needs_field: bool) -> Iterator[Located]:
        for start in range(len(keys)):
            located = self._known(keys[:start], keys[start:])
            if located and (fields_of(located.before) or not needs_field):
                yield located

    def _known(self, root: Keys, keys: Keys) -> Located | None:
        for stop in range(len(keys), 0, -1):
            located = _cut(root, keys[:stop], keys[stop:])
            assert located.variable is not None
            variable = self._keys.get(located.variable[1])
            if variable is not None:
                leading = len(located.variable[1]) - len(variable[1])
                return located._replace(variable=variable, prefix=located.prefix[leading:])
        return None


def fields_of(keys: Keys) -> Keys:
    """Leaves out the positions in a chain and the wrappers of masks, which change with hyperparameters."""
    return tuple(key for key in keys if not key.isdecimal() and key != "inner_state")


def _cut(root: Keys, path: Keys, after: Keys, collection: str = PARAMS) -> Located:
    after = after[:-1] if after and after[-1] in BOX_KEYS else after
    for index, key in enumerate(path):
        if span := _SPAN.fullmatch(key):
            variable = collection, "/".join(path[:index] + path[index + 1 :])
            return Located(root, variable, after, "/".join(path[:index]), range(int(span[1]), int(span[2]) + 1))
    return Located(root, (collection, "/".join(path)), after)


def _without_nesting(votes: Counter[Keys]) -> set[Keys]:
    """No root lies within another. Of two that do, the one that explains more arrays stays, or else the outer one."""
    roots: set[Keys] = set()
    for root in sorted(votes, key=lambda root: (-votes[root], len(root))):
        if not any(root[: len(other)] == other[: len(root)] for other in roots):
            roots.add(root)
    return roots


def _plausibility(located: Located) -> tuple[bool, bool, int]:
    """Ranks the readings of one array's keys. `mu/mu` is the moment of a parameter that is itself called `mu`."""
    return not located.after, bool(fields_of(located.before)), -len(located.before)
