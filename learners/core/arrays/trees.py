"""Builds the trees that optax sees, and runs an optax transformation on each layer of a stack.

The update keeps leaves in flat dicts. optax gets a masked tree instead: the nested dicts of `params`, with an
`optax.MaskedNode` in place of each leaf that it is not to work on.

A transformation must treat a stack as it would treat the same layers in the unrolled twin: the model in which each
layer is a leaf of its own. `layerwise` sees to that. An array of state then holds one value for each layer, along the
axis that `LeafSpec.axis_in` names.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import DictKey, KeyPath, keystr

from learners.config.calls import TransformSpec
from learners.core.plan import PARAMS, Flat, LeafKey, LeafSpec, Plan, PyTree, Shape


def names(key_path: KeyPath) -> tuple[str, ...]:
    """Returns each entry of a key path as a plain string."""
    return tuple(keystr((key,), simple=True) for key in key_path)


def masked(plan: Plan, values: Flat) -> PyTree:
    """Returns the values in the tree of `params`, with an `optax.MaskedNode` for each leaf that has no value."""
    absent = optax.MaskedNode()

    def fill(node: PyTree) -> PyTree:
        if isinstance(node, LeafSpec):
            return values.get(node.key, absent)
        return {name: fill(child) for name, child in node.items()}

    return fill(plan.skeleton)


def unmasked(tree: PyTree, leaves: Iterable[LeafSpec]) -> Flat:
    """Returns what a masked tree holds for each of these leaves, as a flat dict."""
    values = {}
    for leaf in leaves:
        node = tree
        for key in leaf.keys:
            node = node[key]
        values[leaf.key] = node
    return values


def locate(plan: Plan, key_path: KeyPath) -> tuple[KeyPath, LeafSpec | None, KeyPath]:
    """Finds a parameter's path inside the key path of an array in an optax state.

    Returns the keys before the parameter's path, the parameter, and the keys after its path. For an array that belongs
    to no parameter, such as a count, it returns `(key_path, None, ())`.
    """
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
    """Returns the parameter at a key path of a masked tree."""
    _, leaf, _ = locate(plan, key_path)
    assert leaf is not None
    return leaf


def restrict(plan: Plan, tree: PyTree, keys: Collection[LeafKey]) -> PyTree:
    """Masks all parameters but those in `keys`, in a masked tree or an optax state. Counts and the like are kept."""

    def is_parameter(path: KeyPath, node: PyTree) -> bool:
        _, leaf, _ = locate(plan, path)
        return leaf is not None

    def keep_or_mask(path: KeyPath, node: PyTree) -> PyTree:
        _, leaf, _ = locate(plan, path)
        return node if leaf is None or leaf.key in keys else optax.MaskedNode()

    return jax.tree.map_with_path(keep_or_mask, tree, is_leaf=is_parameter, is_leaf_takes_path=True)


def merge(whole: PyTree, shares: Iterable[PyTree]) -> PyTree:
    """Returns `whole`, with each array replaced by the one at the same path in the last share that has one there."""
    replacements: dict[KeyPath, jax.Array] = {}
    for share in shares:
        replacements.update(jax.tree.leaves_with_path(share))
    return jax.tree.map_with_path(lambda path, array: replacements.get(path, array), whole)


def init_by_kind(
    plan: Plan, tx: optax.GradientTransformation, weights: Flat, kinds: Mapping[LeafKey, Hashable]
) -> PyTree:
    """Runs `tx.init` on one leaf of each kind, and repeats that leaf's state for the other leaves of its kind."""
    sample_by_kind = {kind: plan.by_key[key] for key, kind in kinds.items()}
    samples = sample_by_kind.values()

    def repeat_samples(tree: PyTree) -> PyTree:
        sample_states = unmasked(tree, samples)
        return masked(plan, {key: sample_states[sample_by_kind[kind].key] for key, kind in kinds.items()})

    sample_params = masked(plan, {leaf.key: weights[leaf.key] for leaf in samples})
    return _map_parameter_trees(plan, repeat_samples, tx.init(sample_params))


def layerwise(
    plan: Plan, learner: str, transform: TransformSpec, make: Callable[[Plan], optax.GradientTransformation]
) -> optax.GradientTransformation:
    """Builds one transform of a learner's chain, in the cheapest form that treats each layer of a stack as a leaf.

    `make(plan)` builds the plain optax transformation for the leaves of a plan.
    """
    has_stacks = any(leaf.layers for leaf in plan.owned[learner])
    if not has_stacks or all(inner.traits.serves_stacks for inner in transform.walk()):
        return make(plan)
    if transform.leaf_by_leaf:
        return _vectorized(plan, make(plan))
    return _unrolled(plan, make(plan.unrolled))


def _vectorized(plan: Plan, tx: optax.GradientTransformation) -> optax.GradientTransformation:
    """Wraps a transformation that works leaf by leaf, to run under `vmap`, once for all spans of one length."""

    def shape_of_one_layer(path: KeyPath, array: jax.Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf_at(plan, path).layer_shape, array.dtype)

    def init(params: PyTree) -> PyTree:
        one_layer_state = jax.eval_shape(tx.init, jax.tree.map_with_path(shape_of_one_layer, params))
        group_states = []
        for layer_count, keys in _group_by_layer_count(plan, params).items():
            group_params = restrict(plan, params, keys)
            if layer_count:
                in_axes = _layer_axes(plan, group_params, LeafSpec.axis_in)
                out_axes = _layer_axes(plan, restrict(plan, one_layer_state, keys), LeafSpec.axis_for)
                group_states.append(jax.vmap(tx.init, (in_axes,), out_axes)(group_params))
            else:
                group_states.append(tx.init(group_params))
        return merge(one_layer_state, group_states) if group_states else tx.init(params)

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        group_results = []
        for layer_count, keys in _group_by_layer_count(plan, grads).items():
            arguments = [restrict(plan, tree, keys) for tree in (grads, state, params)]
            if layer_count:
                in_axes = tuple(_layer_axes(plan, tree, LeafSpec.axis_in) for tree in arguments)
                out_axes = in_axes[:2]  # the updates and the new state are laid out like the gradients and the old one
                group_results.append(jax.vmap(tx.update, in_axes, out_axes)(*arguments))
            else:
                group_results.append(tx.update(*arguments))
        # Every group advances the counts that all groups have in common in the same way, so any group's counts serve.
        result: tuple[PyTree, PyTree] = merge((grads, state), group_results)
        return result

    return optax.GradientTransformation(init, update)


def _group_by_layer_count(plan: Plan, params: PyTree) -> dict[int, set[LeafKey]]:
    """Groups the leaves of a masked tree by their number of layers, which is 0 for a leaf that is no span."""
    groups: dict[int, set[LeafKey]] = defaultdict(set)
    for path, _ in jax.tree.leaves_with_path(params):
        leaf = leaf_at(plan, path)
        groups[len(leaf.layers)].add(leaf.key)
    return groups


def _layer_axes(plan: Plan, tree: PyTree, find_axis: Callable[[LeafSpec, Shape], int]) -> PyTree:
    """Returns a tree's axes for `vmap`: `find_axis(leaf, shape)` for an array of a parameter, and None for others."""

    def layer_axis(path: KeyPath, array: jax.Array) -> int | None:
        _, leaf, _ = locate(plan, path)
        return None if leaf is None else find_axis(leaf, array.shape)

    return jax.tree.map_with_path(layer_axis, tree)


def _unrolled(plan: Plan, tx: optax.GradientTransformation) -> optax.GradientTransformation:
    """Wraps any transformation, so that it gets the very trees of the unrolled twin. It takes as long to compile."""
    unstack = functools.partial(unstack_layers, plan)
    restack = functools.partial(stack_layers, plan)

    def init(params: PyTree) -> PyTree:
        unrolled_state = tx.init(unstack(params))
        return _map_parameter_trees(plan.unrolled, restack, unrolled_state)

    def update(grads: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        unrolled_grads = unstack(grads)
        unrolled_state = _map_parameter_trees(plan, unstack, state)
        updates, unrolled_state = tx.update(unrolled_grads, unrolled_state, unstack(params))
        return restack(updates), _map_parameter_trees(plan.unrolled, restack, unrolled_state)

    return optax.GradientTransformation(init, update)


def unstack_layers(plan: Plan, tree: PyTree) -> PyTree:
    """Converts a masked tree to that of the unrolled twin, by cutting each span into its layers."""
    leaves = [leaf for leaf in plan.leaves if leaf.collection == PARAMS]
    values = unmasked(tree, leaves)
    layer_values = {}
    for leaf in leaves:
        if not leaf.layers:
            layer_values[leaf.key] = values[leaf.key]
            continue
        # In an optax state, a leaf's value may be a tree of several arrays.
        arrays, structure = jax.tree.flatten(values[leaf.key])
        unstacked_arrays = [jnp.unstack(array, axis=leaf.axis_in(array.shape)) for array in arrays]
        for index, layer in enumerate(leaf.layers):
            layer_values[layer.key] = jax.tree.unflatten(structure, [slices[index] for slices in unstacked_arrays])
    return masked(plan.unrolled, layer_values)


def stack_layers(plan: Plan, tree: PyTree) -> PyTree:
    """Undoes `unstack_layers`: converts a masked tree of the unrolled twin back, by stacking each span's layers."""
    leaves = [leaf for leaf in plan.leaves if leaf.collection == PARAMS]
    layer_values = unmasked(tree, (layer for leaf in leaves for layer in leaf.members))

    def value_of(leaf: LeafSpec) -> PyTree:
        if not leaf.layers:
            return layer_values[leaf.key]

        def stack(*arrays: jax.Array) -> jax.Array:
            return jnp.stack(arrays, leaf.axis_for(jnp.shape(arrays[0])))

        return jax.tree.map(stack, *(layer_values[layer.key] for layer in leaf.layers))

    return masked(plan, {leaf.key: value_of(leaf) for leaf in leaves})


def _map_parameter_trees(plan: Plan, function: Callable[[PyTree], PyTree], state: PyTree) -> PyTree:
    """Applies a function to each subtree of an optax state that is shaped like the parameters, such as Adam's `mu`."""
    subtree_paths = set()
    for path, _ in jax.tree.leaves_with_path(state, is_leaf=lambda node: isinstance(node, optax.MaskedNode)):
        subtree_path, leaf, _ = locate(plan, path)
        if leaf is not None:
            subtree_paths.add(subtree_path)

    def is_subtree(path: KeyPath, node: PyTree) -> bool:
        return path in subtree_paths

    def apply(path: KeyPath, node: PyTree) -> PyTree:
        return function(node) if path in subtree_paths else node

    return jax.tree.map_with_path(apply, state, is_leaf=is_subtree, is_leaf_takes_path=True)
