import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import learners
from tests.support.helpers import (
    ADAM,
    SGD,
    assert_close,
    assert_identical,
    params,
    random_tree,
    run,
    run_optax,
    single,
    sweep,
)
from tests.support.models import NnxNet, X, as_linen, nnx_loss

TREE = random_tree(a=(3, 3), b=(3,), c=(2,))
SCHEDULE = {"init_value": 0.1, "end_value": 0.0, "transition_steps": 20}


def test_as_optax_gives_exact_deltas():
    learner = single(SGD | {"learning_rate": 1e-4}, rules=[{"match": "frozen", "update": "none"}, {"learner": "main"}])
    tx, tree = learner.as_optax(), params(w=1e4, frozen=-0.0)["params"]
    updates, state = tx.update({"w": 1.0, "frozen": 1.0}, tx.init(tree), tree)
    assert_identical([updates["w"], optax.apply_updates(tree, updates)["frozen"]], [jnp.float32(-1e-4), tree["frozen"]])
    assert tx.update({"w": jnp.nan}, state, tree)[0]["w"] == 0


def test_as_optax_equals_update_and_serves_nnx():
    learner = single(ADAM, {"lookahead": {"period": 2}}, averages={"ema": {"decay": 0.5}}, clip_global_norm=1)
    variables, state = run(learner, {"params": TREE}, 5)
    assert_close(run_optax(learner.as_optax(), TREE, 5), (variables["params"], state))
    ours, theirs = NnxNet(), NnxNet()
    for model, tx in ((ours, single(SGD).as_optax()), (theirs, optax.sgd(1.0))):
        nnx.Optimizer(model, tx, wrt=nnx.Param).update(model, nnx.compat.grad(nnx_loss)(model, X))
    assert_close(as_linen(ours), as_linen(theirs))


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"microbatches": 2}, "microbatches"),
        ({"own": {"kfac": True}}, "kfac"),
        ({"own": {"master_weights": True}}, "master_weights"),
        ({"rules": [{"match": "c", "update": "state"}, {"learner": "main"}]}, r"rules\[0\].update"),
    ],
)
def test_as_optax_refuses_by_name(config, name):
    with pytest.raises(learners.ConfigError, match=name):
        single(**config).as_optax()


SPLIT = {
    "rules": [{"match": "a", "learner": "x"}, {"match": "b", "learner": "y"}, {"update": "none"}],
    "learners": {"x": {"optimizer": ADAM}, "y": {"optimizer": SGD | {"momentum": 0.9}}},
}
PARTS = {"p": optax.adam(0.1), "q": optax.sgd(1.0, 0.9), "r": optax.set_to_zero()}


@sweep(
    ("tx", "config"),
    [
        (optax.adam(0.1), single(ADAM).config),
        (optax.inject_hyperparams(optax.adam)(0.1), single(ADAM).config),
        (
            optax.adam(0.1),
            {
                "rules": [{"match": "a", "learner": "x"}, {"learner": "y"}],
                "learners": {n: {"optimizer": ADAM} for n in "xy"},
            },
        ),
        (
            optax.chain(optax.clip_by_global_norm(1), optax.adamw(optax.linear_schedule(**SCHEDULE))),
            single(
                {"name": "adamw", "learning_rate": {"name": "linear_schedule", **SCHEDULE}}, clip_global_norm=1
            ).config,
        ),
        (optax.partition(PARTS, {"a": "p", "b": "q", "c": "r"}), SPLIT),
        (
            optax.adafactor(0.1, 2, momentum=0.9),
            single({"name": "adafactor", "learning_rate": 0.1, "min_dim_size_to_factor": 2, "momentum": 0.9}).config,
        ),
    ],
    ids=["plain", "injected", "split", "chained", "partition", "factored"],
)
def test_an_adopted_state_goes_on_the_same(tx, config):
    learner = learners.CompositeLearner(config)
    tree, opt_state = run_optax(tx, TREE, 5)
    state = learner.adopt({"params": tree}, opt_state)
    assert state.step == 5
    assert_close(run(learner, {"params": tree}, 5, state, first=5)[0]["params"], run_optax(tx, TREE, 10)[0])


def test_a_state_that_does_not_fit_is_not_adopted():
    variables = {"params": TREE}
    with pytest.raises(learners.ConfigError, match="ScaleByAdamState.mu of a is missing"):
        single(ADAM).adopt(variables, optax.lion(0.1).init(TREE))
    with pytest.raises(learners.ConfigError, match="has no place"):
        single(SGD).adopt(variables, optax.adam(0.1).init(TREE))
    with pytest.raises(learners.ConfigError, match="step="):
        single(SGD | {"momentum": 0.9}).adopt(variables, optax.sgd(1.0, 0.9).init(TREE))
    assert jax.tree.leaves(single(SGD).adopt(variables, optax.sgd(1.0).init(TREE), step=7))[0] == 7


@pytest.mark.parametrize("inner", [optax.adam(0.1), optax.sgd(0.1, 0.9)], ids=["adam", "sgd"])
def test_adopt_sees_through_multi_steps(inner, request):
    optimizer = ADAM if "adam" in request.node.name else {"name": "sgd", "learning_rate": 0.1, "momentum": 0.9}
    tx, learner = optax.MultiSteps(inner, 2), single(optimizer)
    tree, opt_state = run_optax(tx, random_tree(w=(3,)), 4)
    state = learner.adopt({"params": tree}, opt_state)
    assert state.step == 2
    expected, _ = run_optax(inner, tree, 2, opt_state.inner_opt_state)
    assert_close(run(learner, {"params": tree}, 2, state)[0]["params"], expected)
    with pytest.raises(learners.ConfigError, match="holds the gradients of 1 calls"):
        learner.adopt({"params": tree}, run_optax(tx, tree, 1, opt_state)[1])


def test_multi_steps_accumulates_around_as_optax():
    ours = optax.MultiSteps(single(ADAM, clip_global_norm=1).as_optax(), 3, should_skip_update_fn=optax.skip_not_finite)
    theirs, tree = optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1), optax.adam(0.1)), 3), random_tree(w=(3,))
    state = ours.update({"w": jnp.full(3, jnp.nan)}, ours.init(tree), tree)[1]
    found, state = run_optax(ours, tree, 7, state)
    assert_close(found, run_optax(theirs, tree, 7)[0])
    assert state.inner_opt_state.step == 2
