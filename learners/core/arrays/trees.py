"""The masked trees that optax sees: to and from flat dicts, and with each layer of a stack as a leaf of its own.

An array of state then holds one value for each layer, along the axis that `LeafSpec.axis_in` names.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import DictKey, KeyPath, keystr

from learners.config.calls import TransformSpec
from learners.core.plan import PARAMS, Flat, LeafKey, LeafSpec, Plan, PyTree


def names(key_path: KeyPath) -> tuple[str, ...]:
    return tuple(keystr((key,), simple=True) for key in key_path)


def masked(plan: Plan, values: Flat) -> PyTree:
    """The tree of `params`, with `optax.MaskedNode` wherever `values` has nothing."""
    absent = optax.MaskedNode()

    def fill(node: PyTree) -> PyTree:
        return values.get(node.key, absent) if isinstance(node, LeafSpec) else {k: fill(v) for k, v in node.items()}

    return fill(plan.skeleton)


def unmasked(tree: PyTree, leaves: Iterable[LeafSpec]) -> Flat:
    values = {}
    for leaf in leaves:
        node = tree
        for key in leaf.keys:
            node = node[key]
        values[leaf.key] = node
    return values


def locate(plan: Plan, key_path: KeyPath) -> tuple[KeyPath, LeafSpec | None, KeyPath]:
    """Finds the parameter that a leaf of an optax state belongs to, and the keys before and after its path."""
    for start in range(len(key_path)):
        node: PyTree = plan.skeleton
        for stop, key in enumerate(key_path[start:], start + 1):
            if not isinstance(key, DictKey) or key.key not in node:
                break
            node = node[key.key]
            if isinstance(node, LeafSpec):
                return key_path[:start], node, key_path[stop:]
    return key_path, None, ()


def leaf_at(plan: Plan, key_path: KeyPath) -> LeafSpec:
    """The parameter at a key path of a masked tree."""
    _, leaf, _ = locate(plan, key_path)
    assert leaf is not None
    return leaf


def restrict(plan: Plan, tree: PyTree, keys: Collection[LeafKey]) -> PyTree:
    """A masked tree or an optax state, with `optax.MaskedNode` for all other leaves than these."""

    def owner(path: KeyPath) -> LeafSpec | None:
        return locate(plan, path)[1]

    def keep(path: KeyPath, node: PyTree) -> PyTree:
        leaf = owner(path)
        return node if leaf is None or leaf.key in keys else optax.MaskedNode()

    return jax.tree.map_with_path(keep, tree, is_leaf=lambda path, _: bool(owner(path)), is_leaf_takes_path=True)


def merge(whole: PyTree, shares: Iterable[PyTree]) -> PyTree:
    """`whole`, with each array that a share has at the same path taken from there."""
    by_path = {path: array for share in shares for path, array in jax.tree.leaves_with_path(share)}
    return jax.tree.map_with_path(by_path.get, whole)


def init_by_kind(
    plan: Plan, tx: optax.GradientTransformation, weights: Flat, kinds: Mapping[LeafKey, Hashable]
) -> PyTree:
    """The first state of one leaf of each kind, repeated for the others."""
    samples = {kind: plan.by_key[key] for key, kind in kinds.items()}

    def repeated(tree: PyTree) -> PyTree:
        own = unmasked(tree, samples.values())
        return masked(plan, {key: own[samples[kind].key] for key, kind in kinds.items()})

    state = tx.init(masked(plan, {leaf.key: weights[leaf.key] for leaf in samples.values()}))
    return _map_parameter_trees(plan, repeated, state)


def layerwise(
    plan: Plan, learner: str, link: TransformSpec, make: Callable[[Plan], optax.GradientTransformation]
) -> optax.GradientTransformation:
    """A link of a learner's chain, in the cheapest form that is right for it. `make` builds it for a plan's leaves."""
    if not any(leaf.layers for leaf in plan.owned[learner]) or all(x.traits.serves_stacks for x in link.walk()):
        return make(plan)
    return _vectorized(plan, make(plan)) if link.leaf_by_leaf else _unrolled(plan, make(plan.unrolled))


def _vectorized(plan: Plan, tx: optax.GradientTransformation) -> optax.GradientTransformation:
    """For one that works leaf by leaf: under `vmap`, once for all spans of one length."""

    def axes(tree: PyTree, axis_in: Callable[[LeafSpec, tuple[int, ...]], int]) -> PyTree:
        def axis(path: KeyPath, array: jax.Array) -> int | None:
            leaf = locate(plan, path)[1]
            return None if leaf is None else axis_in(leaf, array.shape)

        return jax.tree.map_with_path(axis, tree)

    def groups(params: PyTree) -> Iterator[tuple[int, set[LeafKey]]]:
        by_length: dict[int, set[LeafKey]] = defaultdict(set)
        for path, _ in jax.tree.leaves_with_path(params):
            leaf = leaf_at(plan, path)
            by_length[len(leaf.layers)].add(leaf.key)
        yield from by_length.items()

    def one_layer(path: KeyPath, array: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf_at(plan, path).layer_shape, array.dtype)

    def init(params: PyTree) -> PyTree:
        shapes, shares = jax.eval_shape(tx.init, jax.tree.map_with_path(one_layer, params)), []
        for length, keys in groups(params):
            own, make = restrict(plan, params, keys), tx.init
            if length:
                out_axes = axes(restrict(plan, shapes, keys), LeafSpec.axis_for)
                make = jax.vmap(make, (axes(own, LeafSpec.axis_in),), out_axes)
            shares.append(make(own))
        return merge(shapes, shares) if shares else tx.init(params)

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        shares = []
        for length, keys in groups(grads):
            own = [restrict(plan, tree, keys) for tree in (grads, state, params)]
            in_axes = tuple(axes(tree, LeafSpec.axis_in) for tree in own) if length else ()
            shares.append((jax.vmap(tx.update, in_axes, in_axes[:2]) if length else tx.update)(*own))
        # Every share advances the counts that they have in common in the same way, so any one of them serves.
        result: tuple[PyTree, PyTree] = merge((grads, state), shares)
        return result

    return optax.GradientTransformation(init, update)


def _unrolled(plan: Plan, tx: optax.GradientTransformation) -> optax.GradientTransformation:
    """For any other: it is handed the very tree of the unrolled twin, and takes as long to compile."""
    cut, join = functools.partial(split, plan), functools.partial(joined, plan)

    def init(params: PyTree) -> PyTree:
        return _map_parameter_trees(plan.unrolled, join, tx.init(cut(params)))

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        changes, state = tx.update(cut(grads), _map_parameter_trees(plan, cut, state), cut(params))
        return join(changes), _map_parameter_trees(plan.unrolled, join, state)

    return optax.GradientTransformation(init, update)


def split(plan: Plan, tree: PyTree) -> PyTree:
    """A masked tree as that of the unrolled twin."""
    leaves = [leaf for leaf in plan.leaves if leaf.collection == PARAMS]
    values, found = unmasked(tree, leaves), {}
    for leaf in leaves:
        arrays, structure = jax.tree.flatten(values[leaf.key])
        if not leaf.layers:
            found[leaf.key] = values[leaf.key]
            continue
        pieces = [jnp.unstack(array, axis=leaf.axis_in(array.shape)) for array in arrays]
        for index, layer in enumerate(leaf.layers):
            found[layer.key] = jax.tree.unflatten(structure, [each[index] for each in pieces])
    return masked(plan.unrolled, found)


def joined(plan: Plan, tree: PyTree) -> PyTree:
    """The reverse of `split`."""
    leaves = [leaf for leaf in plan.leaves if leaf.collection == PARAMS]
    values = unmasked(tree, (layer for leaf in leaves for layer in leaf.members))

    def stacked(leaf: LeafSpec) -> PyTree:
        layers = [values[layer.key] for layer in leaf.layers]
        return jax.tree.map(lambda *arrays: jnp.stack(arrays, leaf.axis_for(jnp.shape(arrays[0]))), *layers)

    return masked(plan, {leaf.key: stacked(leaf) if leaf.layers else values[leaf.key] for leaf in leaves})


def _map_parameter_trees(plan: Plan, function: Callable[[PyTree], PyTree], state: PyTree) -> PyTree:
    """Applies a function to each part of an optax state that is shaped like the parameters."""
    nodes = jax.tree.leaves_with_path(state, is_leaf=lambda node: isinstance(node, optax.MaskedNode))
    roots = {before for before, leaf, _ in (locate(plan, path) for path, _ in nodes) if leaf}
    return jax.tree.map_with_path(
        lambda path, node: function(node) if path in roots else node,
        state,
        is_leaf=lambda path, _: path in roots,
        is_leaf_takes_path=True,
    )
