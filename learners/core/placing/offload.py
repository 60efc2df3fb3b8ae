"""Passes offloaded state through the device a few leaves at a time.

Left alone, the TPU compiler starts every transfer at once, and the device ends up holding the whole state after all.
The same goes for updates that replicas gather, so those take turns too.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import jax

from learners.core.plan import Key, Leaf

T = TypeVar("T")
R = TypeVar("R")

_GROUPS = 32


def groups(leaves: Sequence[Leaf]) -> list[list[Key]]:
    """Groups of neighbouring leaves, each about a 32nd of the whole or else a single leaf."""
    limit, filled = sum(leaf.size for leaf in leaves) / _GROUPS, 0
    found: list[list[Key]] = []
    for leaf in leaves:
        if not found or filled + leaf.size > limit:
            found.append([])
            filled = 0
        found[-1].append(leaf.key)
        filled += leaf.size
    return found


def in_turns(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`map(work, items)`, where no item starts before the one before it is done."""
    done: list[R] = []
    for item in items:
        if done:
            item, done[-1] = jax.lax.optimization_barrier((item, done[-1]))
        done.append(work(item))
    return done
