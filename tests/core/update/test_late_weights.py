"""Weights that are loaded after the state is made."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import learners
from tests.support.helpers import (
    ADAM,
    SGD,
    assert_identical,
    both_meshes,
    mesh_of,
    put,
    random_tree,
    run,
    single,
    sweep,
)
from tests.support.models import NnxNet, X, as_linen, nnx_loss
from tests.support.twins import FROZEN, config, stack_all, train, unrolled, with_stacks

AVERAGES = {"ema": {"decay": 0.9}, "held": {"decay": 0.5, "start_step": 9}}
LOADED = {"params": optax.tree.cast(random_tree(a=(3, 2), b=(2,)), jnp.bfloat16)}
FIRST = optax.tree.zeros_like(LOADED)
COPYING = {
    "master": (ADAM, {"master_weights": True}),
    "lookahead": (ADAM, {"lookahead": {"period": 2}}),
    "offloaded": (ADAM, {"master_weights": True, "lookahead": {"period": 2}, "offload": True, "start_step": 1}),
    **{name: ({"name": name}, {}) for name in ("schedule_free_adamw", "cocob", "prodigy", "dog")},
    "madgrad": ({"name": "madgrad", "learning_rate": 0.1}, {}),
    "mechanize": ({"name": "mechanize", "base_optimizer": ADAM}, {}),
    "sam": ({"name": "sam", "optimizer": ADAM, "adv_optimizer": SGD}, {}),
}


def readings(learner, variables, state):
    return [learner.eval_variables(variables, state, average=name) for name in (None, *AVERAGES)]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@sweep("name", COPYING, quick=["offloaded", "schedule_free_adamw"])
def test_it_is_as_if_they_were_loaded_first(name):
    learner = single(*COPYING[name], averages=AVERAGES)
    stale = learner.init(FIRST)
    assert_identical(readings(learner, LOADED, stale), [LOADED] * 3)
    assert_identical(run(learner, LOADED, 5, stale), run(learner, LOADED, 5))


def test_also_after_a_skip_and_through_optax():
    learner = single(*COPYING["lookahead"], averages=AVERAGES)
    tx, tree, ends = learner.as_optax(), LOADED["params"], []
    for first in (FIRST["params"], tree):
        state = tx.update(jax.tree.map(lambda x: x * jnp.nan, tree), tx.init(first), first)[1]
        ends.append(tx.update(tree, state, tree))
    assert_identical(*ends)


@both_meshes
def test_in_a_split_stack(kind):
    learner = with_stacks(config(own={"lookahead": {"period": 2}}, rules=[FROZEN], averages=AVERAGES))
    specs = {"params": {"layers": {"kernel": P(None, "x"), "scale": P()}, "head": P()}}
    loaded, first = (
        put(x, mesh_of(kind, x=2), specs) for x in (stack_all(unrolled()), optax.tree.zeros_like(stack_all(unrolled())))
    )
    assert_identical(train(learner, loaded, 3, learner.init(first), axis=0), train(learner, loaded, 3, axis=0))


def test_a_checkpoint_and_a_reset_before_the_first_update_see_them(tmp_path):
    learner = single(*COPYING["offloaded"], averages=AVERAGES)
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(LOADED, learner.init(FIRST))
    for choice in ({"average": "ema"}, {"slow": True}):
        assert_identical(learners.load_variables(tmp_path, FIRST, **choice), LOADED)
    assert_identical(learner.reset(LOADED, learner.init(FIRST), (), weights_from="ema")[0], LOADED)


def test_master_weights_follow_a_change_at_any_time():
    learner, grads = single(SGD, {"master_weights": True}, averages={"copy": {"decay": 0}}), {"w": jnp.full(2, 2**-12)}
    variables = {"params": {"w": jnp.ones(2, jnp.bfloat16)}}
    variables, state, _ = learner.update(variables, learner.init(variables), grads)
    variables["params"]["w"] = variables["params"]["w"].at[1].set(5)
    idle = learner.update(variables, state, grads, only=())[1]
    assert_identical(idle.learners, state.learners)
    variables, state, _ = learner.update(variables, state, grads)
    assert state.learners["main"].master["w"].tolist() == [1 - 2**-11, 5 - 2**-12]
    assert_identical(state.averages["copy"].copies["params"], state.learners["main"].master)


@pytest.mark.parametrize("by_gradients", [False, True])
def test_an_nnx_backbone_keeps_the_statistics_that_were_loaded(by_gradients):
    learner, ends = (
        single(ADAM, rules=[{"match": "norm/.*", "update": "none"}, {"learner": "main"}], averages=AVERAGES),
        [],
    )
    for is_late in (False, True):
        model = NnxNet()
        model.norm.eval()
        optimizer = learners.Optimizer(model, learner)
        nnx.update(model, jax.tree.map(lambda x: x + 1, nnx.state(model, (nnx.Param, nnx.BatchStat))))
        optimizer = optimizer if is_late else learners.Optimizer(model, learner)
        for _ in range(2):
            if by_gradients:
                optimizer.update(model, nnx.compat.grad(nnx_loss)(model, X))
            else:
                optimizer.train_step(model, nnx_loss, X)
        ends.append([as_linen(model), as_linen(optimizer.eval_model(model, average="ema"))])
    assert_identical(*ends)
    assert np.all(model.norm.var[...] == 2)


def test_an_update_with_copies_can_be_differentiated():
    learner = single(SGD, {"lookahead": {"period": 1, "step_size": 0.5}}, averages={"ema": {"decay": 0.75}})
    state = learner.init({"params": {"w": jnp.zeros(())}})

    def average(w, gradient):
        new = learner.update({"params": {"w": w}}, state, {"w": gradient})[:2]
        return learner.eval_variables(*new, average="ema")["params"]["w"]

    assert jax.grad(jax.jit(average), (0, 1))(3.0, 2.0) == (1, -SGD["learning_rate"] * 0.5 * 0.25)


@sweep("transform", [nnx.jit, lambda step: step], ids=["jit", "eager"])
@pytest.mark.parametrize("is_frozen", [True, False], ids=["frozen", "skipped"])
def test_update_never_puts_back_statistics_from_before_a_load(is_frozen, transform):
    rules = [{"match": "norm/.*", "update": "none"}] * is_frozen + [{"learner": "main"}]
    model = NnxNet()
    optimizer = learners.Optimizer(model, single(ADAM, rules=rules))
    nnx.update(model, {"norm": {"mean": jnp.full(6, 5.0), "var": jnp.full(6, 9.0)}})

    @transform
    def step(model, optimizer):
        grads = jax.tree.map(lambda x: x if is_frozen else x * jnp.nan, nnx.compat.grad(nnx_loss)(model, X))
        optimizer.update(model, grads)

    with pytest.raises(learners.ConfigError, match=r"norm/var seem to have been loaded .* `optimizer.sync\(model\)`"):
        step(model, optimizer)
    nnx.update(model, {"norm": {"mean": jnp.full(6, 5.0), "var": jnp.full(6, 9.0)}})
    optimizer.sync(model)
    step(model, optimizer)
    assert_identical(as_linen(model)["batch_stats"], {"norm": {"mean": jnp.full(6, 5.0), "var": jnp.full(6, 9.0)}})


@sweep("batch", [X, X + 10, 128 + 50 * X, 1e4 * X, X * jnp.nan], ids=range(5))
def test_a_forward_pass_is_not_taken_for_a_load(batch):
    model = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    optimizer = learners.Optimizer(
        model, single(ADAM, rules=[{"match": "mean|var", "update": "none"}, {"learner": "main"}])
    )
    optimizer.update(model, nnx.compat.grad(nnx_loss)(model, batch))
    assert_identical(as_linen(model)["batch_stats"], {"mean": jnp.zeros(4), "var": jnp.ones(4)})


def test_a_step_that_is_already_compiled_keeps_loaded_statistics():
    learner = single(ADAM, rules=[{"match": "norm/.*", "update": "none"}, {"learner": "main"}])
    step = nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.compat.grad(nnx_loss)(model, X)))
    first, second = NnxNet(), NnxNet()
    step(first, learners.Optimizer(first, learner))
    optimizer = learners.Optimizer(second, learner)
    nnx.update(second, {"norm": {"mean": 5 * jnp.ones(6), "var": 9 * jnp.ones(6)}})
    after_one_batch = 0.9 * 5 + 0.1 * second.stem(X).mean(0)
    for _ in range(2):
        step(second, optimizer)
    np.testing.assert_allclose(second.norm.mean[...], after_one_batch, 1e-6)
