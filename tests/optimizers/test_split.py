"""`split`: the blocks of a fused leaf train as separate leaves would."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import learners
from tests.support.helpers import (
    assert_close,
    assert_identical,
    both_meshes,
    mesh_of,
    put,
    random_like,
    random_tree,
    run,
    single,
    sweep,
)

OPTIMIZERS = {
    "muon": {"weight_decay": 0.1},
    "normuon": {"consistent_rms": 0.2},
    "soap": {"precondition_period": 2},
}


def optimizer(name, **arguments):
    return {"name": name, "learning_rate": 0.05, **OPTIMIZERS[name], **arguments}


def train(learner, tree, steps=4, grads_for=lambda grads: grads, like=None):
    variables, update = {"params": tree}, jax.jit(learner.update)
    state = learner.init(variables)
    for step in range(steps):
        variables, state, _ = update(variables, state, grads_for(random_like(like or tree, step + 1)))
    return variables["params"]


def by_separate_leaves(learner, tree, axis, sizes):
    def cut(tree):
        return {"w": dict(zip("abc", jnp.split(tree["w"], np.cumsum(sizes[:-1]), axis), strict=False))}

    return {"w": jnp.concatenate(jax.tree.leaves(train(learner, cut(tree), 4, cut, tree)), axis)}


def test_each_block_gets_an_update_of_the_usual_size():
    grads = random_tree(w=(16, 48))
    grads["w"] *= np.repeat([1, 1, 100], 16)[None]
    learner, zeros = single({"name": "muon", "learning_rate": 1, "split": {"sizes": 3}}), optax.tree.zeros_like(grads)
    new, _, _ = learner.update({"params": zeros}, learner.init({"params": zeros}), grads)
    tx, blocks = optax.contrib.muon(1.0), jnp.split(grads["w"], 3, 1)
    assert_close(jnp.split(new["params"]["w"], 3, 1), tx.update(blocks, tx.init(blocks), blocks)[0], 1e-4)
    assert [np.linalg.norm(x) for x in np.split(new["params"]["w"], 3, 1)] == [pytest.approx(3.7, abs=0.3)] * 3


@sweep("name", OPTIMIZERS, quick=OPTIMIZERS)
@sweep(("shape", "axis", "sizes"), [((5, 15), -1, [6, 4, 5]), ((9, 4), 0, [5, 4])])
def test_the_result_is_that_of_separate_leaves(name, shape, axis, sizes):
    tree, split = random_tree(w=shape), [{"match": "w", "axis": axis, "sizes": sizes}]
    expected = by_separate_leaves(single(optimizer(name)), tree, axis, sizes)
    assert_close(train(single(optimizer(name, split=split)), tree), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("axis", [0, 1])
def test_in_a_stack_that_is_stored_and_unrolled(name, axis, tmp_path):
    """With 4 trained layers and blocks of 4 by 4, only the convention tells on which axis a factor's layers lie."""
    own = optimizer(name, split=[{"match": r"w/[2-5]", "sizes": 2}])
    rules, layers = [{"match": "w/0", "update": "none"}, {"learner": "main"}], random_tree(w=(6, 4, 8))["w"]
    own["max_factor_size" if name == "soap" else "ns_steps"] = 5
    stacked, unrolled = single(own, rules=rules, stacks=[{"match": "w", "axis": axis}]), single(own, rules=rules)

    def stack(tree):
        return {"w": jnp.stack(jax.tree.leaves(tree), axis)}

    twin = {"w": {str(index): layer for index, layer in enumerate(layers)}}
    variables = {"params": stack(twin)}
    state = stacked.init(variables)
    for step in range(3):
        variables, state, _ = stacked.update(variables, state, stack(random_like(twin, step + 1)))
    with learners.Checkpointer(tmp_path, stacked) as checkpointer:
        checkpointer.save(variables, state)
    restored = learners.Checkpointer(tmp_path, unrolled).restore({"params": twin}, migrate=True)
    found = run(unrolled, restored.variables, 2, restored.state, first=3)[0]
    assert_close(found, run(unrolled, {"params": twin}, 5)[0], 1e-3)


@pytest.mark.slow
@both_meshes
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_blocks_that_the_mesh_does_not_divide(name, kind):
    tree, mesh, spec = random_tree(w=(2, 8, 24)), mesh_of(kind, x=4, y=2), P(None, "y", "x")
    learner = single(optimizer(name, stack_axis=0, split={"sizes": [9, 7, 8]}))
    found = train(learner, put(tree, mesh, spec), grads_for=lambda grads: put(grads, mesh, spec))
    assert_close(found, by_separate_leaves(single(optimizer(name, stack_axis=0)), tree, -1, [9, 7, 8]), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_turned_on_at_a_resume(name, tmp_path):
    """Muon's momentum means the same. SOAP's moments lie in bases that are gone, and start afresh."""
    before, after = single(optimizer(name)), single(optimizer(name, split={"sizes": 2}))
    variables, state = run(before, {"params": random_tree(w=(4, 8))}, 3)
    with learners.Checkpointer(tmp_path, before) as checkpointer:
        checkpointer.save(variables, state)
    restored = learners.Checkpointer(tmp_path, after).restore(variables, migrate=name != "muon")
    found, stored = (optax.tree.get(x.learners, "mu") for x in (restored.state, state))
    if name == "muon":
        assert_identical(found, stored)
    else:
        assert_close(run(after, variables, 3, restored.state)[0], run(after, variables, 3)[0])


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"sizes": 5}, r"split: w, of shape \(4, 12\), has no 5 equal blocks"),
        ({"sizes": [4, 4]}, "is 12 long on axis -1, but `sizes` add up to 8"),
        ({"sizes": 2, "axis": 2}, "has no axis 2"),
        ({"sizes": [12, 0]}, "at least 1"),
        ({"sizes": []}, "1 to 256 blocks"),
        ({"sizes": 10**9}, "1 to 256 blocks"),
        ({"sizes": 3, "match": "qkv"}, "a selector of muon"),
    ],
)
def test_mistakes(split, message):
    with pytest.raises(learners.ConfigError, match=message):
        single(optimizer("muon", split=[split])).init({"params": random_tree(w=(4, 12))})


def test_it_is_saved_with_its_config(tmp_path):
    config = single(optimizer("soap", split=[{"match": "a", "sizes": [1, 2], "axis": 0}, {"sizes": 3}])).config
    config.save(tmp_path / "c.yaml")
    assert learners.load_config(tmp_path / "c.yaml") == config
