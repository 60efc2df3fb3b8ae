"""Makes an optax transformation treat each layer of a stack as a leaf of its own.

An array of state then holds one value for each layer, along the axis that `Leaf.axis_in` names.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath

from learners.arrays import trees
from learners.config.calls import Stage
from learners.plan import PARAMS, Key, Leaf, Plan, PyTree


def lift(
    plan: Plan, learner: str, stage: Stage, make: Callable[[Plan], optax.GradientTransformation]
) -> optax.GradientTransformation:
    """A stage of a learner's chain, in the cheapest form that is right for it. `make` builds it for a plan's leaves."""
    if not any(leaf.layers for leaf in plan.owned[learner]) or all(x.traits.serves_stacks for x in stage.walk()):
        return make(plan)
    return _vectorized(plan, make(plan)) if stage.leaf_by_leaf else _unrolled(plan, make(plan.unrolled))


def _vectorized(plan: Plan, tx: optax.GradientTransformation) -> optax.GradientTransformation:
    """For one that works leaf by leaf: under `vmap`, once for all runs of one length."""

    def axes(tree: PyTree, axis_in: Callable[[Leaf, tuple[int, ...]], int]) -> PyTree:
        def axis(path: KeyPath, array: jax.Array) -> int | None:
            leaf = trees.locate(plan, path)[1]
            return None if leaf is None else axis_in(leaf, array.shape)

        return jax.tree.map_with_path(axis, tree)

    def groups(params: PyTree) -> Iterator[tuple[int, set[Key]]]:
        by_length: dict[int, set[Key]] = defaultdict(set)
        for path, _ in jax.tree.leaves_with_path(params):
            leaf = trees.leaf_at(plan, path)
            by_length[len(leaf.layers)].add(leaf.key)
        yield from by_length.items()

    def one_layer(path: KeyPath, array: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(trees.leaf_at(plan, path).layer_shape, array.dtype)

    def init(params: PyTree) -> PyTree:
        shapes, shares = jax.eval_shape(tx.init, jax.tree.map_with_path(one_layer, params)), []
        for length, keys in groups(params):
            own, make = trees.restrict(plan, params, keys), tx.init
            if length:
                out_axes = axes(trees.restrict(plan, shapes, keys), Leaf.axis_for)
                make = jax.vmap(make, (axes(own, Leaf.axis_in),), out_axes)
            shares.append(make(own))
        return trees.merge(shapes, shares) if shares else tx.init(params)

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        shares = []
        for length, keys in groups(grads):
            own = [trees.restrict(plan, tree, keys) for tree in (grads, state, params)]
            in_axes = tuple(axes(tree, Leaf.axis_in) for tree in own) if length else ()
            shares.append((jax.vmap(tx.update, in_axes, in_axes[:2]) if length else tx.update)(*own))
        # Every share advances the counts that they have in common in the same way, so any one of them serves.
        result: tuple[PyTree, PyTree] = trees.merge((grads, state), shares)
        return result

    return optax.GradientTransformation(init, update)


def _unrolled(plan: Plan, tx: optax.GradientTransformation) -> optax.GradientTransformation:
    """For any other: it is handed the very tree of the unrolled twin, and takes as long to compile."""
    leaves = [leaf for leaf in plan.leaves if leaf.collection == PARAMS]

    def split(tree: PyTree) -> PyTree:
        values, found = trees.unmasked(tree, leaves), {}
        for leaf in leaves:
            arrays, structure = jax.tree.flatten(values[leaf.key])
            if not leaf.layers:
                found[leaf.key] = values[leaf.key]
                continue
            pieces = [jnp.unstack(array, axis=leaf.axis_in(array.shape)) for array in arrays]
            for index, layer in enumerate(leaf.layers):
                found[layer.key] = jax.tree.unflatten(structure, [each[index] for each in pieces])
        return trees.masked(plan.unrolled, found)

    def join(tree: PyTree) -> PyTree:
        values = trees.unmasked(tree, (layer for leaf in leaves for layer in leaf.members))

        def stacked(leaf: Leaf) -> PyTree:
            layers = [values[layer.key] for layer in leaf.layers]
            return jax.tree.map(lambda *arrays: jnp.stack(arrays, leaf.axis_for(jnp.shape(arrays[0]))), *layers)

        return trees.masked(plan, {leaf.key: stacked(leaf) if leaf.layers else values[leaf.key] for leaf in leaves})

    def init(params: PyTree) -> PyTree:
        return _map_parameter_trees(plan.unrolled, join, tx.init(split(params)))

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        changes, state = tx.update(split(grads), _map_parameter_trees(plan, split, state), split(params))
        return join(changes), _map_parameter_trees(plan.unrolled, join, state)

    return optax.GradientTransformation(init, update)


def _map_parameter_trees(plan: Plan, function: Callable[[PyTree], PyTree], state: PyTree) -> PyTree:
    """Applies a function to each part of an optax state that is shaped like the parameters."""
    nodes = jax.tree.leaves_with_path(state, is_leaf=lambda node: isinstance(node, optax.MaskedNode))
    roots = {before for before, leaf, _ in (trees.locate(plan, path) for path, _ in nodes) if leaf}
    return jax.tree.map_with_path(
        lambda path, node: function(node) if path in roots else node,
        state,
        is_leaf=lambda path, _: path in roots,
        is_leaf_takes_path=True,
    )
