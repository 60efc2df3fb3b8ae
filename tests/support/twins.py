"""A stacked tree and its unrolled twin, converted with NumPy alone."""

import jax
import jax.numpy as jnp
import numpy as np

import learners
from tests.support.helpers import ADAM, assert_close, random_like, random_tree

DEPTH = 4
LAYER = {"kernel": (8, 6), "scale": (8,)}
FROZEN = {"match": "layers/0/.*", "update": "none"}


def stack(tree, axis=0):
    """From `layers/N/...` to `layers/...`."""
    layers = [tree["layers"][str(index)] for index in range(len(tree["layers"]))]
    return tree | {"layers": jax.tree.map(lambda *arrays: jnp.asarray(np.stack(arrays, axis)), *layers)}


def stack_all(variables, axis=0):
    return {name: stack(tree, axis) for name, tree in variables.items()}


def unrolled(depth=DEPTH, layer=LAYER):
    layers = {str(index): random_tree(index, **layer) for index in range(depth)}
    return {"params": {"layers": layers, **random_tree(head=(6, 8))}}


def config(optimizer=ADAM, own=None, rules=(), **more):
    base = {"rules": [*rules, {"learner": "main"}], "learners": {"main": {"optimizer": optimizer, **(own or {})}}}
    return base | more


def with_stacks(config, axis=0):
    return learners.CompositeLearner(config | {"stacks": [{"match": "layers", "axis": axis}]})


def train(learner, variables, steps, state=None, first=0, axis=None, like=None, **kwargs):
    """With the same gradients for either form. `axis` is None for the unrolled one."""
    state, like = learner.init(variables) if state is None else state, like or unrolled()
    for step in range(first, first + steps):
        grads = random_like(like["params"], step + 1)
        grads = grads if axis is None else stack(grads, axis)
        variables, state, metrics = learner.update(variables, state, grads, **kwargs)
    return variables, state, metrics


def assert_twins(config, axis=0, like=None, steps=3, place=lambda tree: tree, tolerance=1e-5, **kwargs):
    """Returns the scanned run."""
    like, twin, learner = like or unrolled(), learners.CompositeLearner(config), with_stacks(config, axis)
    expected = train(twin, like, steps, like=like, **kwargs)
    found = train(learner, place(stack_all(like, axis)), steps, axis=axis, like=like, **kwargs)
    assert found[1].applied == steps
    assert_close(found[0], stack_all(expected[0], axis), tolerance)
    assert_close(found[2], expected[2], 10 * tolerance)
    for average in (None, *config.get("averages", ())):
        weights = twin.eval_variables(*expected[:2], average=average)
        assert_close(learner.eval_variables(*found[:2], average=average), stack_all(weights, axis), tolerance)
    return found
