"""`as_optax()` in code that was written for optax."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import learners
from tests.support.helpers import (
    ADAM,
    SGD,
    assert_close,
    assert_identical,
    compilations,
    mesh_of,
    random_like,
    random_tree,
    run_optax,
    single,
    sweep,
)

TREE = random_tree(a=(8, 3), b=(3,))
NANS = jax.tree.map(lambda x: x * jnp.nan, TREE)
DECAY = {"name": "linear_schedule", "init_value": 0.5, "end_value": 0.0, "transition_steps": 5}
FROZEN_B = [{"match": "b", "update": "none"}, {"learner": "main"}]
LBFGS = {"name": "lbfgs"}


def cast(tree, dtype):
    return jax.tree.map(lambda x: x.astype(dtype), tree)


@sweep("dtype", [jnp.bfloat16, jnp.float16])
@sweep("rounding", ["stochastic", "nearest"])
def test_updates_have_their_parameters_dtype(dtype, rounding):
    tx, tree = single(ADAM, {"rounding": rounding}, rules=FROZEN_B).as_optax(), cast(TREE, dtype)
    updates, _ = tx.update(TREE, tx.init(tree), tree)
    assert [x.dtype for x in jax.tree.leaves(updates)] == [dtype] * 2
    assert_close(updates["a"], -0.1 * jnp.sign(TREE["a"]), 0.02)


def test_updates_below_the_spacing_of_the_weights_add_up():
    tx, weights = single(SGD).as_optax(), jnp.ones(4096, jnp.bfloat16)

    def step(carry, _):
        updates, state = tx.update(jnp.full(4096, 1e-4), carry[1], carry[0])
        return (carry[0] + updates, state), None

    (weights, _), _ = jax.lax.scan(step, (weights, tx.init(weights)), length=1000)
    assert np.float32(weights).mean() == pytest.approx(0.9, abs=2e-3)


@pytest.mark.parametrize("rounding", ["stochastic", "nearest"])
def test_a_narrow_update_does_not_cross_a_bound(rounding):
    tx = single(SGD, {"rounding": rounding}, constraints=[{"name": "clip", "min": 1e-3}]).as_optax()
    weights = jnp.linspace(0.5, 4, 64).astype(jnp.bfloat16)
    weights += tx.update(jnp.full(64, 9.0), tx.init(weights), weights)[0]
    assert 1e-3 <= float(weights.min()) <= float(weights.max()) < 0.04


@sweep(
    ("ours", "theirs"),
    [
        (single(ADAM), optax.adam(0.1)),
        (single(ADAM, clip_global_norm=1), optax.chain(optax.clip_by_global_norm(1), optax.adam(0.1))),
        (single(SGD, lr_scales=[{"scale": 0.5}], skip={"spike": True}), optax.sgd(0.5)),
        (single({"name": "yogi", "learning_rate": 0.1}), optax.yogi(0.1)),
        (single({"name": "adagrad", "learning_rate": 0.1}), optax.adagrad(0.1)),
    ],
    ids=["adam", "clipped", "scaled", "yogi", "adagrad"],
)
def test_params_may_be_left_out(ours, theirs):
    def three_updates(tx):
        state = tx.init(TREE)
        for seed in range(3):
            updates, state = tx.update(random_like(TREE, seed), state)
        return updates

    assert_close(three_updates(ours.as_optax()), three_updates(theirs))


@sweep("kind", [AxisType.Explicit, "shard_map"])
def test_params_may_be_left_out_on_a_mesh(kind):
    tx = single(SGD | {"momentum": 0.5}).as_optax()
    with jax.set_mesh(mesh_of(AxisType.Explicit, x=2)):
        split = jax.device_put(TREE["a"], P("x"))
        if kind == "shard_map":
            update = jax.shard_map(lambda g, state: tx.update(g, state, axis_name="x")[0], out_specs=P())
            assert_close(update(split, tx.init(jnp.zeros((4, 3)))), -(TREE["a"][:4] + TREE["a"][4:]) / 2)
        else:
            assert_close(jax.jit(tx.update)(split, tx.init(split))[0], -TREE["a"])


@pytest.mark.parametrize(
    ("learner", "reader"),
    [
        (single(ADAM | {"name": "adamw"}), r"learner 'main' \(optimizer\)"),
        (single(ADAM | {"name": "lamb"}), r"learner 'main' \(optimizer\)"),
        (single(ADAM | {"name": "schedule_free_adamw"}), r"learner 'main' \(optimizer\)"),
        (single(ADAM, {"lookahead": True}), "slow weights"),
        (single(ADAM, {"independent_decay": {"rate": 0.1}}), "independent_decay"),
        (single(ADAM, constraints=[{"name": "clip", "min": 0}]), "constraints"),
        (single(ADAM, averages={"ema": {"decay": 0.9}}), "the average 'ema'"),
    ],
)
def test_params_are_required_where_something_reads_them(learner, reader):
    tx = learner.as_optax()
    with pytest.raises(learners.ConfigError, match=rf"tx.update\(grads, state, params\).*{reader}"):
        tx.update(TREE, tx.init(TREE))


def test_stochastic_rounding_reads_the_params():
    tree, tx = cast(TREE, jnp.bfloat16), single(SGD).as_optax()
    with pytest.raises(learners.ConfigError, match="rounding: nearest"):
        tx.update(tree, tx.init(tree))
    tx = single(SGD, {"rounding": "nearest"}).as_optax()
    assert_identical(tx.update(tree, tx.init(tree))[0], jax.tree.map(jnp.negative, tree))


@pytest.mark.parametrize("for_init", [lambda model: model, lambda model: eqx.filter(model, eqx.is_array)])
def test_params_may_be_a_whole_equinox_model(for_init):
    model = eqx.nn.Sequential([eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.1)])
    arrays = eqx.filter(model, eqx.is_array)
    ours, theirs = single(ADAM | {"name": "adamw"}).as_optax(), optax.adamw(0.1)
    updates, _ = ours.update(arrays, ours.init(for_init(model)), model)
    assert jax.tree.structure(updates) == jax.tree.structure(arrays)
    assert_close(updates, theirs.update(arrays, theirs.init(arrays), arrays)[0])


def test_empty_params_have_an_empty_state():
    tx = single(ADAM, rules=FROZEN_B).as_optax()
    assert tx.update({}, tx.init({}), {}) == ({}, optax.EmptyState())
    assert_identical(run_optax(optax.masked(tx, False), TREE, 1)[0], run_optax(optax.identity(), TREE, 1)[0])


def test_hyperparams_cannot_be_set():
    state = single(ADAM).as_optax().init(TREE)
    with pytest.raises(TypeError, match="input: NAME"):
        state.hyperparams["learning_rate"] = 0.0


def test_a_keyword_for_another_member_costs_no_compilation():
    tx = single().as_optax()
    tx.update(TREE, tx.init(TREE), TREE, value_fn=lambda: 0, context=object())
    state = tx.init(TREE)
    with compilations() as seen:
        tx.update(TREE, state, TREE, value_fn=lambda: 1, context=object())
    assert not seen


def quartic(tree, shift=0.0):
    return sum(jnp.sum((x - shift) ** 4 + x**2) for x in jax.tree.leaves(tree))


def searched(tx, **keywords):
    @jax.jit
    def step(tree, state):
        value, grads = jax.value_and_grad(quartic)(tree, **keywords)
        updates, state = tx.update(grads, state, tree, value=value, grad=grads, value_fn=quartic, **keywords)
        return optax.apply_updates(tree, updates), state

    return step(*step(*step(TREE, tx.init(TREE))))[0]


def test_a_line_search_takes_optaxs_keywords():
    assert_close(searched(single(LBFGS).as_optax(), shift=1.0), searched(optax.lbfgs(), shift=1.0), 1e-4)
    tx = single(LBFGS).as_optax()
    with pytest.raises(learners.ConfigError, match="value_fn=loss_of_params"):
        tx.update(TREE, tx.init(TREE), TREE)


@pytest.mark.slow
def test_a_line_search_behind_other_links_reads_the_true_gradient():
    search = {"name": "scale_by_backtracking_linesearch", "max_backtracking_steps": 20, "slope_rtol": 0.5}
    theirs = optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(20, slope_rtol=0.5))
    ours, theirs = (optax.chain(optax.scale(30.0), tx) for tx in (single([SGD, search]).as_optax(), theirs))
    assert_close(searched(ours), searched(theirs), 1e-4)


@pytest.mark.slow
def test_the_last_gradient_of_a_search_can_be_read_from_the_state():
    def solve(tx):
        def step(carry, _):
            tree, state = carry
            value, grads = optax.value_and_grad_from_state(quartic)(tree, state=state)
            updates, state = tx.update(grads, state, tree, value=value, grad=grads, value_fn=quartic)
            return (optax.apply_updates(tree, updates), state), value

        return jax.lax.scan(step, (TREE, tx.init(TREE)), length=4)[1]

    assert_close(solve(single(LBFGS).as_optax()), solve(optax.lbfgs()), 1e-4)


def nan_updates(tx, gradients):
    """For each step whether its updates are NaN, and the last weights and state."""
    tree, state, update, seen = TREE, tx.init(TREE), jax.jit(tx.update), []
    for grads in gradients:
        updates, state = update(grads, state, tree)
        tree = optax.apply_updates(tree, updates)
        seen.append(bool(jnp.isnan(updates["a"]).all()))
    return seen, tree, state


def test_a_run_of_nans_shows_from_the_fiftieth_skip():
    tx = single(ADAM).as_optax()
    seen, _, state = nan_updates(tx, [TREE, *[NANS] * 49, TREE, *[NANS] * 51])
    assert seen == [False] * 100 + [True] * 2
    assert_identical(state.learners, nan_updates(tx, [TREE] * 2)[2].learners)


def test_a_nan_in_the_first_step_shows_at_once_and_the_state_stays_sound():
    learner = single(ADAM, {"lookahead": True}, rules=FROZEN_B, averages={"ema": {"decay": 0.5}})
    tx = learner.as_optax()
    seen, tree, state = nan_updates(tx, [NANS] * 3)
    assert seen == [True] * 3
    assert_identical(tree["b"], TREE["b"])
    assert all(jnp.isfinite(x).all() for x in jax.tree.leaves(state))
    resumed, fresh = run_optax(tx, TREE, 2, state)[1], run_optax(tx, TREE, 2)[1]
    assert_identical((resumed.learners, resumed.averages), (fresh.learners, fresh.averages))


@pytest.mark.parametrize(
    ("config", "max_skips", "gradients", "expected"),
    [
        ({}, None, [NANS] * 3, [0, 0, 0]),
        ({}, 2, [TREE, NANS, NANS], [0, 0, 1]),
        ({"skip": {"max_norm": 1e-3}}, 1, [TREE] * 3, [0, 0, 0]),
        ({"accumulate": 2}, 2, [TREE, TREE, NANS, TREE, NANS, NANS], [0, 0, 0, 0, 0, 1]),
    ],
    ids=["never", "sooner", "finite", "accumulated"],
)
def test_max_skips(config, max_skips, gradients, expected):
    assert nan_updates(single(**config).as_optax(max_skips=max_skips), gradients)[0] == expected


@pytest.mark.parametrize("value", [0, True, 2.5])
def test_a_bad_max_skips_is_refused(value):
    with pytest.raises(learners.ConfigError, match="max_skips"):
        single().as_optax(max_skips=value)


def test_metrics_of_equals_the_last_steps_metrics():
    momentum = DECAY | {"init_value": 0.9}
    averages = {"power": {"decay": {"name": "power_ema", "width": 0.1}, "period": 2}, "plain": {"decay": momentum}}
    learner = single(SGD | {"learning_rate": DECAY, "momentum": momentum}, averages=averages)
    variables, state = {"params": TREE}, learner.init({"params": TREE})
    for step in range(1, 6):
        variables, state, metrics = learner.update(variables, state, TREE)
        found = jax.jit(learners.metrics_of)(state)
        assert found.pop("updates") == step
        assert found["main/learning_rate"] == pytest.approx(0.6 - 0.1 * step)
        assert {"main/momentum", "averages/power/decay", "averages/plain/decay"} < found.keys()
        assert_close(found, {name: metrics[name] for name in found})


def test_metrics_of_sees_through_wrappers_and_skips():
    inner = single(SGD | {"learning_rate": DECAY}).as_optax()
    tx = optax.partition({"x": optax.chain(optax.clip(1), inner), "y": optax.adam(1)}, {"a": "x", "b": "y"})
    state = nan_updates(tx, [TREE, NANS, TREE, NANS, NANS])[2]
    expected = {"updates": 2, "total_skips": 3, "consecutive_skips": 2, "main/learning_rate": 0.4}
    assert_close(learners.metrics_of(state), expected)
    batched = jax.tree.map(lambda x: jnp.stack([x, x]), state)
    assert_close(learners.metrics_of(batched), {name: np.full(2, x) for name, x in expected.items()})
    with pytest.raises(learners.ConfigError, match="holds no learner's state"):
        learners.metrics_of(optax.adam(1).init(TREE))
    with pytest.raises(learners.ConfigError, match="states of 2 learners"):
        learners.metrics_of([state, state])
    with pytest.raises(learners.ConfigError, match=r"Under `as_optax\(\)`.*`learner.update"):
        single().explain_skip(learners.metrics_of(state))


def test_hyperparams_has_the_first_learners_rate_as_optax_has_it():
    own = {"z": {"optimizer": SGD | {"learning_rate": DECAY}}, "a": {"optimizer": ADAM}}
    learner = learners.CompositeLearner(
        {"rules": [{"match": "bias", "learner": "a"}, {"learner": "z"}], "learners": own}
    )
    rates = []
    for tx in (learner.as_optax(), optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.5, 0.0, 5))):
        model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for _ in range(3):
            optimizer.update(model, nnx.state(model))
        rates.append(optimizer.opt_state.hyperparams["learning_rate"][...])
    assert_close(rates, [0.3, 0.3])


def test_a_rate_that_an_input_sets_is_not_guessed():
    tx = single(SGD | {"learning_rate": {"input": "lr"}, "momentum": DECAY}, inputs={"lr": 1}).as_optax()
    _, state = tx.update(TREE, tx.init(TREE), inputs={"lr": 0.25})
    assert learners.metrics_of(state).keys() == {"updates", "total_skips", "consecutive_skips", "main/momentum"}
    assert not state.hyperparams


def test_offloaded_state_that_a_trainer_keeps_on_the_device_gets_a_warning():
    tx, on_device = single(ADAM, {"offload": True}).as_optax(), NamedSharding(mesh_of(x=1), P())
    tree = jax.device_put(TREE, on_device)
    jax.jit(tx.update)(tree, tx.init(tree), tree)
    with pytest.warns(UserWarning, match="`offload` is set for main, but .* device memory"):
        jax.jit(tx.update)(tree, jax.device_put(tx.init(tree), on_device), tree)
