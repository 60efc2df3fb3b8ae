"""Guesses why a selector picks nothing."""

from collections.abc import Sequence

import regex

from learners.config import patterns
from learners.config.selector import Selector
from learners.core.plan import PARAMS, Leaf
from learners.errors import ConfigError, listing, nearest


def misses(selector: Selector, leaves: Sequence[Leaf], noun: str = "leaf") -> str:
    """Says that a selector picks nothing, and guesses why."""
    pattern, paths = selector.match, [leaf.path for leaf in leaves]

    def fits(candidate: str) -> bool:
        try:
            return any(patterns.fullmatch(candidate, path) for path in paths)
        except (regex.error, ConfigError):  # a guess may be no regex, or a slow one
            return False

    hint = "Add `optional: true` if that is intended."
    collections = sorted({leaf.collection for leaf in leaves})
    if selector.collection not in (None, *collections):
        hint = f"The collections: {listing(collections)}. {hint}"
    if fits(pattern):
        others = [f"`{key}`" for key in ("exclude", "ndim", "collection") if getattr(selector, key) is not None]
        return f"'{pattern}' matches no {noun} that also passes {listing(others) or 'its other keys'}. {hint}"
    collection, _, rest = pattern.partition("/")
    wider = (f".*/{pattern}", f"{pattern}/.*", f".*/{pattern}/.*", f".*(?:{pattern}).*")
    candidate = next(filter(fits, (*wider, ".*" + pattern.replace("/", "/(.*/)?"))), None)
    if rest and collection in {PARAMS, *(leaf.collection for leaf in leaves)}:
        hint = f"Paths do not start with '{collection}/': they leave out the collection. Did you mean '{rest}'?"
    elif any(leaf.position and patterns.fullmatch(pattern, leaf.position.stack.path) for leaf in leaves):
        hint = r"Under `stacks`, a path holds its layer's number. Put '/\d+' after the stack's prefix."
    elif candidate:
        hint = f"It fits only part of a path, and patterns match the whole path. Did you mean '{candidate}'?"
        paths = [path for path in paths if patterns.fullmatch(candidate, path)]
    near = nearest(pattern.replace(".*", ""), paths)
    return f"'{pattern}' matches no {noun}.\n{hint}" + (f" Nearest path: {near}" if near else "")
