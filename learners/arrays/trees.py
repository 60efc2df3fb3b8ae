"""Between flat dicts and the masked trees that optax sees."""

from collections.abc import Collection, Iterable

import jax
import optax
from jax.tree_util import DictKey, KeyPath, keystr

from learners.plan import Flat, Key, Leaf, Plan, PyTree


def names(key_path: KeyPath) -> tuple[str, ...]:
    return tuple(keystr((key,), simple=True) for key in key_path)


def masked(plan: Plan, values: Flat) -> PyTree:
    """The tree of `params`, with `optax.MaskedNode` wherever `values` has nothing."""
    absent = optax.MaskedNode()

    def fill(node: PyTree) -> PyTree:
        return values.get(node.key, absent) if isinstance(node, Leaf) else {k: fill(v) for k, v in node.items()}

    return fill(plan.skeleton)


def unmasked(tree: PyTree, leaves: Iterable[Leaf]) -> Flat:
    values = {}
    for leaf in leaves:
        node = tree
        for key in leaf.keys:
            node = node[key]
        values[leaf.key] = node
    return values


def locate(plan: Plan, key_path: KeyPath) -> tuple[KeyPath, Leaf | None, KeyPath]:
    """Finds the parameter that a leaf of an optax state belongs to, and the keys before and after its path."""
    for start in range(len(key_path)):
        node: PyTree = plan.skeleton
        for stop, key in enumerate(key_path[start:], start + 1):
            if not isinstance(key, DictKey) or key.key not in node:
                break
            node = node[key.key]
            if isinstance(node, Leaf):
                return key_path[:start], node, key_path[stop:]
    return key_path, None, ()


def leaf_at(plan: Plan, key_path: KeyPath) -> Leaf:
    """The parameter at a key path of a masked tree."""
    _, leaf, _ = locate(plan, key_path)
    assert leaf is not None
    return leaf


def restrict(plan: Plan, tree: PyTree, keys: Collection[Key]) -> PyTree:
    """A masked tree or an optax state, with `optax.MaskedNode` for all other leaves than these."""

    def owner(path: KeyPath) -> Leaf | None:
        return locate(plan, path)[1]

    def keep(path: KeyPath, node: PyTree) -> PyTree:
        leaf = owner(path)
        return node if leaf is None or leaf.key in keys else optax.MaskedNode()

    return jax.tree.map_with_path(keep, tree, is_leaf=lambda path, _: bool(owner(path)), is_leaf_takes_path=True)


def merge(whole: PyTree, shares: Iterable[PyTree]) -> PyTree:
    """`whole`, with each array that a share has at the same path taken from there."""
    by_path = {path: array for share in shares for path, array in jax.tree.leaves_with_path(share)}
    return jax.tree.map_with_path(by_path.get, whole)
