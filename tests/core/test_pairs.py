"""Features that meet: each pair is right, or refused with its fix."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import jax_utils, linen
from jax.experimental import sparse
from jax.sharding import PartitionSpec as P

import learners
from tests.support.helpers import ADAM, SGD, assert_close, assert_identical, mesh_of, params, single, sweep

MUON = {"name": "muon", "learning_rate": 0.1}


def average_after(steps, **average):
    """The weight starts at 0, and is 1 from the first update on."""
    learner, variables = single(averages={"ema": average}), params(w=0)

    def step(carry, _):
        return learner.update(*carry, {"w": carry[0]["params"]["w"] - 1})[:2], None

    run = jax.lax.scan(step, (variables, learner.init(variables)), length=steps)[0]
    return float(learner.eval_variables(*run, average="ema")["params"]["w"])


def test_an_average_tracks_the_weights_until_it_starts():
    assert average_after(1200, decay=0.999, start_step=1000) == 1
    assert average_after(1200, decay=0.999, start_step=1000, before_start="hold") == pytest.approx(0.182, abs=1e-3)
    assert average_after(999, decay=0, start_step=1000) == 0  # the delayed copy


def test_epochs_beside_accumulate_count_updates():
    rate = {"name": "cosine_decay_schedule", "init_value": 1, "decay_steps": "2 epochs"}
    with pytest.raises(learners.ConfigError, match="steps_per_epoch: .* Write `updates_per_epoch`"):
        single(SGD | {"learning_rate": rate}, accumulate=4, steps_per_epoch=100)
    with pytest.raises(learners.ConfigError, match="takes the place of `steps_per_epoch`"):
        single(steps_per_epoch=100, updates_per_epoch=25)
    config = single(SGD | {"learning_rate": rate}, accumulate=4, updates_per_epoch=25, total_steps="2 epochs").config
    assert (config.total_steps, config.learners["main"].optimizer.rate(50)) == (50, 0)


def test_zero_nans_gets_the_nans_or_is_refused():
    chain, variables = [{"name": "zero_nans"}, SGD | {"learning_rate": 0.1}], params(w=[0, 0])
    for config in ({}, {"skip": {"nonfinite": False, "spike": True}}):
        with pytest.raises(learners.ConfigError, match="skip: a NaN skips the whole step before the `zero_nans`"):
            single(chain, **config)
    with pytest.raises(learners.ConfigError, match="`clip_by_global_norm` after `zero_nans`"):
        single(chain, skip={"nonfinite": False}, clip_global_norm=1)
    learner = single(chain, skip={"nonfinite": False})
    found = learner.update(variables, learner.init(variables), {"w": jnp.array([np.nan, 1])})[0]
    assert_close(found, params(w=[0, -0.1]))


NOISE = {"eta": 1, "gamma": 0, "key": 0}


@sweep("optimizer", [{"name": "noisy_sgd", "learning_rate": 1, **NOISE}, [{"name": "add_noise", **NOISE}, SGD]])
@sweep("make_key", [jax.random.key, jax.random.PRNGKey])
def test_noise_depends_on_the_key_and_is_the_same_on_replicas(optimizer, make_key):
    learner, variables = single(optimizer), params(w=np.zeros(1000))
    state, keys = learner.init(variables), jnp.stack([make_key(1), make_key(2), make_key(1)])

    def by_step(key, **options):
        return learner.step(lambda v, *_: 0 * v["params"]["w"].sum(), variables, state, key=key, **options)[0]

    def by_update(key, **options):
        return learner.update(variables, state, variables["params"], key=key, **options)[0]

    for call in (by_step, by_update):
        first, second, again = jax.vmap(call)(keys)["params"]["w"]
        assert_identical(first, again)
        assert abs(np.corrcoef(first, second)[0, 1]) < 0.1
        assert second.std() == pytest.approx(1, 0.1)
        replicas = jax.vmap(lambda key, call=call: call(key, axis_name="x"), axis_name="x")(keys)["params"]["w"]
        assert_identical(replicas[0], replicas[1])


def test_an_unchecked_shard_map_may_not_clip_each_shard_alone():
    learner, grads = single(clip_global_norm=1), jnp.array([3.0, 4.0])

    def update(grads, **options):
        variables = {"params": {"w": 0 * grads}}
        return learner.update(variables, learner.init(variables), {"w": grads}, **options)[0]["params"]["w"]

    def unchecked(function, spec):
        return jax.jit(jax.shard_map(function, mesh=mesh_of(x=2, y=2), in_specs=spec, out_specs=spec, check_vma=False))

    for function in (update, lambda x: update(x, axis_name="y")):
        with pytest.raises(learners.ConfigError, match="`clip_global_norm` would measure each shard by itself"):
            unchecked(function, P("x"))(grads)
    clipped = np.array([-0.6, -0.8])
    assert_close(unchecked(lambda x: update(x, axis_name=()), P())(grads), clipped)
    under_pmap = jax.pmap(lambda x: update(jax.lax.pmean(x, "x")), "x")(jax_utils.replicate(grads))
    assert_close(under_pmap[0], clipped)


@pytest.mark.parametrize("lookahead", [None, True])
def test_diloco_must_sync_every_learner(lookahead):
    synced = {"optimizer": SGD, "lookahead": {"axis_name": "workers"}}
    rules = [{"match": "a", "learner": "synced"}, {"learner": "alone"}]
    config = {"rules": rules, "learners": {"synced": synced, "alone": {"optimizer": SGD, "lookahead": lookahead}}}
    learner, variables = learners.CompositeLearner(config), params(a=0, b=0)
    state = learner.init(variables)  # a stored state must still open
    with pytest.raises(learners.ConfigError, match="learners.alone: it never syncs along workers"):
        jax.vmap(lambda x: learner.update(variables, state, {"a": x, "b": x}), axis_name="workers")(jnp.ones(2))


def largest_step(name, state_dtype):
    """In units of the rate, on rows whose gradients span 8 orders."""
    learner, variables = (
        single({"name": name, "learning_rate": 1}, {"state_dtype": state_dtype}),
        params(w=np.zeros((8, 64))),
    )
    grads = np.float32(np.random.default_rng(0).normal(size=(3000, 8, 64)) * np.logspace(0, -8, 64))

    def step(state, grad):
        new, state, _ = learner.update(variables, state, {"w": grad})
        return state, abs(new["params"]["w"]).max()

    return jax.lax.scan(step, learner.init(variables), grads)[1].max()


@sweep("state_dtype", ["int8", "float16"])
@sweep(("name", "bound"), [("adamax", 1.01), ("adamaxw", 1.01), ("amsgrad", 3.2), ("optimistic_adam_v2", 9.6)])
def test_coarse_moments_keep_the_optimizers_bound(name, bound, state_dtype):
    assert 0.9 < largest_step(name, state_dtype) < bound


@pytest.mark.parametrize(("name", "state_dtype"), [("adabelief", "int8"), ("ademamix", "float16")])
def test_coarse_moments_without_a_bound_are_refused(name, state_dtype):
    with pytest.raises(learners.ConfigError, match=f"{name} takes steps of many times its rate. Use bfloat16"):
        largest_step(name, state_dtype)


def test_errors_name_the_real_cause():
    model, x = linen.Sequential([linen.Dense(3), jnp.tanh, linen.Dense(1)]), jnp.ones((4, 2))
    variables, kfac = model.init(jax.random.key(0), x), single(SGD, {"kfac": True})

    def slope_loss(variables, x, key):
        return jnp.mean(jax.grad(lambda x: model.apply(variables, x).sum())(x) ** 2)

    with pytest.raises(learners.ConfigError, match="the loss holds a derivative of its layer, as by the input"):
        kfac.step(slope_loss, variables, kfac.init(variables), x)
    with pytest.raises(learners.ConfigError, match=r"the one array of `params`, of shape \(3,\), .* such as `adam`"):
        single(MUON).as_optax().init(jnp.ones(3))
    variables, gradient = params(w=np.eye(2)), sparse.BCOO.fromdense(jnp.eye(2))
    with pytest.raises(learners.ConfigError, match=r"The gradient of w is a sparse BCOO array. Pass its `todense"):
        single().update(variables, single().init(variables), {"w": gradient})


def shapes(**leaves):
    return {"params": {name.replace("__", "/"): jax.ShapeDtypeStruct(x, jnp.float32) for name, x in leaves.items()}}


BY_RANK = {
    "rules": [{"ndim": 2, "learner": "matrices", "optional": True}, {"learner": "rest", "optional": True}],
    "learners": {"matrices": {"optimizer": MUON, "optional": True}, "rest": {"optimizer": ADAM, "optional": True}},
}


@pytest.mark.parametrize(
    ("variables", "stack"),
    [
        (shapes(embed=(9, 4), h__mlp__kernel=(3, 4, 8), h__norm__scale=(3, 4)), {"match": "h", "axis": 0}),
        (shapes(embed=(9, 4), d__mlp__kernel=(8, 3, 4), d__norm__scale=(4, 3)), {"match": "d", "axis": 1}),
        (shapes(embed=(9, 4), body__kernel=(3, 4, 8), body__bias=(3, 8)), {"match": "body", "axis": 0}),
        (shapes(embed=(9, 4), layers__up=(3, 4, 8), layers__down=(3, 8, 4)), {"match": "layers", "axis": 0}),
        (shapes(embed=(9, 4), layers__up=(3, 4, 8), layers__gate=(3,)), {"match": "layers", "axis": 0}),
        (shapes(embed=(9, 4), h__up=(3, 4, 8), h__ln_1__weight=(3, 4)), {"match": "h", "axis": 0}),
        (shapes(kernel=(3, 4, 8), scale=(3, 4)), {"match": "[^/]+", "axis": 0}),
    ],
)
def test_ndim_may_not_meet_an_undeclared_stack(variables, stack):
    masked = single({"name": "adamw", "learning_rate": 0.1, "mask": {"ndim": 2, "optional": True}})
    for learner in (learners.CompositeLearner(BY_RANK), masked):
        with pytest.raises(learners.ConfigError) as error:
            learner.init(variables)
        assert f"stacks: [{{match: '{stack['match']}', axis: {stack['axis']}}}]" in str(error.value)

    def ranks_under_muon(stacks):
        plan = learners.CompositeLearner(BY_RANK | {"stacks": stacks}).init(variables).plan
        assert learners.load_config(plan.config.to_dict()) == plan.config
        return {len(leaf.shape) for leaf in plan.owned["matrices"]}

    assert 3 in ranks_under_muon([stack])
    assert ranks_under_muon([]) == {2}


def test_the_error_names_every_stack():
    variables = shapes(a__kernel=(3, 4, 8), a__scale=(3, 4), b__kernel=(2, 4, 8), b__scale=(2, 4))
    with pytest.raises(learners.ConfigError, match=r"\[{match: 'a', axis: 0}, {match: 'b', axis: 0}\]"):
        learners.CompositeLearner(BY_RANK).init(variables)
    with pytest.raises(learners.ConfigError, match=r"\[{match: 'b', axis: 0}\].* give that entry `exclude"):
        learners.CompositeLearner(BY_RANK | {"stacks": [{"match": "a"}]}).init(variables)
    stacks = [{"match": "a"}, {"match": "b", "exclude": ".*", "optional": True}]
    plan = learners.CompositeLearner(BY_RANK | {"stacks": stacks}).init(variables).plan
    assert [leaf.path for leaf in plan.owned["matrices"]] == ["a/kernel", "b/scale"]


def test_ordinary_layers_are_not_taken_for_a_stack():
    x, key = jnp.ones((1, 4, 4)), jax.random.key(0)
    layers = linen.SelfAttention(4, qkv_features=16), linen.Conv(4, (4,)), linen.DenseGeneral((4, 4))
    models = [jax.eval_shape(layer.init, key, x) for layer in (*layers, linen.Sequential([*layers[:2]]))]
    models.append(shapes(conv__weight=(8, 4, 3), conv__bias=(8, 1)))
    models.append(shapes(conv_layers__conv1__kernel=(3, 4, 8), conv_layers__conv2__kernel=(3, 8, 8)))
    for variables in models:
        state = learners.CompositeLearner(BY_RANK).init(variables)
        assert optax.tree.size(state.learners["rest"]) > 0
