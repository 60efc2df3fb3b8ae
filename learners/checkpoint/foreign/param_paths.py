"""Finds the parameter that an array of optimizer state belongs to, from the array's keys alone.

An optimizer keeps its per-parameter state in trees that are shaped like the parameters. So the keys of an array have
up to three parts: the *root* of such a tree, the parameter's path, and a *suffix* if the tree has several arrays for
one parameter.

    keys                  root       parameter      suffix
    0/mu/head/kernel      0/mu       head/kernel              (Adam's first moment)
    0/mu/head/kernel/1    0/mu       head/kernel    1         (SM3 keeps an array for each axis)
    0/count               0/count    none                     (all parameters share the count)

A checkpoint stores fields and dict keys alike, so only the model's own paths show where the root ends. Even those can
mislead: if the model has both `kernel` and `head/kernel`, the first root above could also be `0/mu/head`. And the state
may belong to parameters that the model no longer has. So `ParamPaths.split_all` first lets all arrays vote on the
roots, and then splits each array's keys after the root that they start with.
"""

import re
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from learners.checkpoint.foreign.stored_tree import BOX_KEYS, Keys
from learners.core.plan import PARAMS, LeafKey

_LAYER_SPAN = re.compile(r"\{([0-9]+)\.\.([0-9]+)\}")
"""The key that selects some layers of a stack, as in `blocks/{2..5}/kernel`. Both ends are included."""


class SplitKeys(NamedTuple):
    """The keys of one array, split around its parameter's path."""

    root: Keys
    """The keys before the path, or all keys if there is no path."""
    variable: LeafKey | None = None
    """The parameter, which the model may no longer have. None if all parameters share the array."""
    suffix: Keys = ()
    """The keys after the path."""
    stack_prefix: str = ""
    """The part of the path that the span of layers follows: `blocks` in `blocks/{2..5}/kernel`."""
    layers: range | None = None
    """The layers that the array belongs to, if the path selects only some layers of a stack."""

    @property
    def leaf(self) -> LeafKey | None:
        """The key that a plan has for the variable, or for these layers of the variable."""
        if self.variable is None or self.layers is None:
            return self.variable
        collection, path = self.variable
        span = f"{{{self.layers[0]}..{self.layers[-1]}}}"
        rest_of_path = path[len(self.stack_prefix) :]
        return collection, f"{self.stack_prefix}/{span}{rest_of_path}"


class ParamPaths:
    """A model's variables, under every path by which a stored state may know them."""

    def __init__(self, variables: Collection[LeafKey]) -> None:
        self._variable_by_path: dict[str, LeafKey] = {}
        # An optimizer that was given all collections, or MaxText's layout, puts the collection first.
        for variable in variables:
            collection, path = variable
            path_with_collection = f"{collection or PARAMS}/{path}"
            self._variable_by_path[path_with_collection] = variable
            self._variable_by_path.setdefault(f"{PARAMS}/{path_with_collection}", variable)
        # A parameter's plain path goes in last, so that it wins over another variable's longer spelling.
        for variable in variables:
            collection, path = variable
            if collection in (PARAMS, ""):
                self._variable_by_path[path] = variable

    def split_all(self, all_keys: Collection[Keys], need_a_field: Collection[Keys]) -> dict[Keys, SplitKeys]:
        """Splits the keys of every array of one state.

        Args:
            all_keys: the keys of each array.
            need_a_field: the arrays that may vote only for a root which names a field. So a scalar field `mean` is not
                taken for the state of a parameter `mean`.
        """
        votes: Counter[Keys] = Counter()
        for keys in all_keys:
            splits = self._possible_splits(keys, needs_field=keys in need_a_field)
            if splits:
                votes[max(splits, key=_plausibility).root] += 1
        roots = _elect_roots(votes)
        return {keys: self._split_after_root(keys, roots) for keys in all_keys}

    def split_with_collection(self, keys: Keys) -> SplitKeys:
        """Reads keys that consist of a collection and a variable's path, as those of an average's copies do."""
        collection = keys[0]
        path = keys[1:]
        # A stored NNX model has no collections, so the path alone may fit.
        for spelling in (keys, path):
            split = self._match_variable((), spelling)
            if split is not None and not split.suffix:
                return split
        return _parse_path((), path, (), collection)

    def _possible_splits(self, keys: Keys, needs_field: bool) -> list[SplitKeys]:
        """Returns a split for each position in the keys at which the path of one of the model's variables starts."""
        splits = []
        for start in range(len(keys)):
            root = keys[:start]
            split = self._match_variable(root, keys[start:])
            if split is None or (needs_field and not fields_of(root)):
                continue
            splits.append(split)
        return splits

    def _split_after_root(self, keys: Keys, roots: Collection[Keys]) -> SplitKeys:
        """Splits keys after the root that they start with. An array under no root belongs to no parameter."""
        for start in range(len(keys)):
            root = keys[:start]
            if root not in roots:
                continue
            split = self._match_variable(root, keys[start:])
            if split is None:  # the model no longer has this parameter, so all further keys count as its path
                return _parse_path(root, keys[start:], ())
            return split
        return SplitKeys(keys)

    def _match_variable(self, root: Keys, rest: Keys) -> SplitKeys | None:
        """Finds the model's variable with the longest path that `rest` starts with. Returns None if there is none."""
        for stop in range(len(rest), 0, -1):
            split = _parse_path(root, rest[:stop], rest[stop:])
            assert split.variable is not None
            _, stored_path = split.variable
            variable = self._variable_by_path.get(stored_path)
            if variable is None:
                continue
            # The stored path may start with collections, which are no part of the model's path or its stack prefix.
            _, model_path = variable
            extra_length = len(stored_path) - len(model_path)
            return split._replace(variable=variable, stack_prefix=split.stack_prefix[extra_length:])
        return None


def fields_of(keys: Keys) -> Keys:
    """Returns the keys that name fields of a state.

    That leaves out the positions in a chain and the wrappers of masks, which change with hyperparameters.
    """
    return tuple(key for key in keys if not key.isdecimal() and key != "inner_state")


def _parse_path(root: Keys, path: Keys, suffix: Keys, collection: str = PARAMS) -> SplitKeys:
    """Builds a split from its three parts. Takes a span of layers out of the path, and a box's key off the suffix."""
    if suffix and suffix[-1] in BOX_KEYS:
        suffix = suffix[:-1]
    for index, key in enumerate(path):
        span = _LAYER_SPAN.fullmatch(key)
        if span:
            variable = collection, "/".join(path[:index] + path[index + 1 :])
            stack_prefix = "/".join(path[:index])
            layers = range(int(span[1]), int(span[2]) + 1)
            return SplitKeys(root, variable, suffix, stack_prefix, layers)
    variable = collection, "/".join(path)
    return SplitKeys(root, variable, suffix)


def _plausibility(split: SplitKeys) -> tuple[bool, bool, int]:
    """Ranks the possible splits of one array's keys, the likeliest highest.

    A path that reaches the last key counts most, then a root that names a field, then a short root. So `mu/mu` is the
    moment of a parameter that is itself called `mu`.
    """
    ends_with_path = not split.suffix
    root_names_a_field = bool(fields_of(split.root))
    return ends_with_path, root_names_a_field, -len(split.root)


def _elect_roots(votes: Counter[Keys]) -> set[Keys]:
    """Chooses the roots so that none lies within another.

    Of two that do, the one with more votes stays, or on a tie the outer one.
    """
    roots: set[Keys] = set()
    for candidate in sorted(votes, key=lambda root: (-votes[root], len(root))):
        if not any(_are_nested(candidate, root) for root in roots):
            roots.add(candidate)
    return roots


def _are_nested(first: Keys, second: Keys) -> bool:
    """Returns whether one root starts with the other."""
    return first[: len(second)] == second[: len(first)]
