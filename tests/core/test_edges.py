"""Every schedule at its edges, and single features that once went wrong there."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import learners
from learners.config import registry
from tests.support.helpers import (
    ADAM,
    SGD,
    assert_close,
    assert_identical,
    params,
    plain,
    random_tree,
    run,
    run_optax,
    single,
    sweep,
)

LEVELS = {"value": 0.3, "init_value": 0.01, "peak_value": 0.1, "end_value": 1e-4, "decay_rate": 0.5, "power": 0.9}
OTHERS = {
    "factor": 0.5,
    "stable_steps": 3,
    "milestones": [3],
    "boundaries": [3],
    "schedules": [0.1, 0.01],
    "interpolate_type": "cosine",
    "cosine_kwargs": [{"init_value": 0, "peak_value": 0.1, "warmup_steps": 0, "decay_steps": 7}],
}


def values_of(schedule, steps):
    rate = single(SGD | {"learning_rate": schedule}).config.learners["main"].optimizer.rate
    return np.array([jax.jit(rate)(jnp.int32(step)) for step in steps])


@pytest.mark.parametrize("name", registry.SCHEDULES)
@pytest.mark.parametrize(("length", "warmup"), [(1000, 10), (41, 0)])
def test_every_schedule_is_sound_at_its_ends_and_beyond(name, length, warmup):
    known = LEVELS | OTHERS | {"transition_steps": length, "decay_steps": length, "warmup_steps": warmup}
    required = [p.name for p in inspect.signature(registry.SCHEDULES[name]).parameters.values() if p.default is p.empty]
    given = {key: known[key] for key in required} | ({"width": 0.1} if name == "power_ema" else {})
    steps = [0, 1, length - 1, length, length + 1, 10 * length, 2**31 - 1]
    found = values_of({"name": name, **given}, steps)
    assert ((found >= 0) & (found <= 1)).all(), found
    if hasattr(optax.schedules, name) and name != "join_schedules" and (warmup or "warmup_constant" not in name):
        with np.errstate(all="ignore"):
            expected = [getattr(optax.schedules, name)(**given)(step) for step in steps[:-1]]
        np.testing.assert_allclose(found[:-1], np.float32(expected), atol=1e-7)


def test_a_polynomial_ends_at_its_end_value():
    schedule = {"name": "polynomial_schedule", "init_value": 0.01, "end_value": 1e-4, "power": 0.9}
    assert values_of(schedule | {"transition_steps": 1000}, [1000, 1001]).tolist() == [np.float32(1e-4)] * 2
    line = {"name": "linear_schedule", "init_value": 1, "end_value": 0}
    assert [values_of(line | {"transition_steps": n}, [n])[0] for n in (7, 41, 1000)] == [0, 0, 0]


def test_a_phase_of_no_steps_is_left_out():
    line = {"name": "linear_schedule", "init_value": 0, "end_value": 0.5, "transition_steps": 0}
    warmup = {"name": "warmup_constant_schedule", "init_value": 0, "peak_value": 0.5, "warmup_steps": 0}
    assert [values_of(each, [0, 9]).tolist() for each in (line, warmup)] == [[0.5, 0.5]] * 2
    assert values_of(line | {"transition_begin": 2}, [1, 2]).tolist() == [0, 0.5]
    free = {"name": "schedule_free_adamw"}
    assert_identical(run(single(free | {"warmup_steps": 0}), params(w=1), 2), run(single(free), params(w=1), 2))
    assert run(single(skip={"spike": {"warmup_steps": 0}}), params(w=1), 1)[1].applied == 1


def follow(learner, variables, gradients, **keywords):
    def step(carry, gradient):
        *carry, metrics = learner.update(*carry, {"w": gradient}, **keywords)
        return tuple(carry), metrics

    return jax.lax.scan(step, (variables, learner.init(variables)), jnp.float32(np.array(gradients)))


def test_float16_state_keeps_the_squares_that_adam_divides_by():
    learner = single(ADAM | {"learning_rate": 1e-3}, {"state_dtype": "float16"})
    (variables, state), _ = follow(learner, params(w=0), [1e-3, 0])
    assert variables["params"]["w"] == pytest.approx(-0.00167, abs=1e-5)
    assert state.learners["main"].optimizer[0][0].mu["w"].dtype == jnp.float16
    narrow, wide = (
        follow(each, params(w=0), [1e-3] + [0] * 20_000) for each in (learner, single(ADAM | {"learning_rate": 1e-3}))
    )
    assert_close(narrow[0][0], wide[0][0], 2e-4)


def test_state_dtype_narrows_no_sum():
    adagrad = {"name": "adagrad", "learning_rate": 0.01}
    assert_close(*(follow(single(adagrad, own), params(w=0), [1] * 999)[0][0] for own in ({"state_dtype": "bf16"}, {})))


learners.register("wrapped_free", lambda: optax.chain(optax.clip(9), optax.contrib.schedule_free_adamw(1e-4)))


@sweep(
    "optimizer",
    [
        {"name": "schedule_free_adamw", "learning_rate": 1e-4},
        {"name": "wrapped_free"},
        {"name": "madgrad", "learning_rate": 1e-4},
        {"name": "sam", "optimizer": SGD | {"learning_rate": 1e-4}, "adv_optimizer": SGD | {"learning_rate": 1e-4}},
    ],
    ids=lambda optimizer: optimizer["name"],
)
def test_state_dtype_narrows_no_copy_of_the_weights(optimizer):
    narrow, wide = (follow(single(optimizer, own), params(w=1.003), [1] * 50) for own in ({"state_dtype": "bf16"}, {}))
    moved = [float(variables["params"]["w"]) - 1.003 for (variables, _), _ in (narrow, wide)]
    assert moved[0] == pytest.approx(moved[1], rel=0.1)


def test_a_wrapper_around_schedule_free_is_seen_through(tmp_path):
    learner = single({"name": "wrapped_free"})
    variables, state = run(learner, params(w=[0, 0]), 5)
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(variables, state)
    expected = optax.contrib.schedule_free_eval_params(state.learners["main"].optimizer[0][1], variables["params"])
    assert not np.allclose(expected["w"], variables["params"]["w"], atol=1e-6)
    for weights in (learner.eval_variables(variables, state), learners.load_variables(tmp_path, variables, slow=True)):
        assert_close(weights["params"], expected, 1e-8)
    with pytest.raises(learners.ConfigError, match="wrapped_free keeps a copy of the weights.*tracks_weights"):
        single({"name": "wrapped_free"}, lr_scales=[{"scale": 2}]).init(variables)


def test_a_scale_cannot_carry_an_update_past_a_bound():
    chain = [SGD, {"name": "keep_params_nonnegative"}]
    with pytest.raises(learners.ConfigError, match="enlarges the update of w after keep_params_nonnegative"):
        single(chain, lr_scales=[{"scale": 10}]).init(params(w=1))
    assert follow(single(chain, lr_scales=[{"scale": 0.5}]), params(w=1), [5])[0][0] == params(w=0.5)


def test_a_decay_after_the_rate():
    decay = {"name": "add_decayed_weights", "weight_decay": 0.01}
    with pytest.raises(learners.ConfigError, match="comes after adam.*weights grow. Change the order"):
        single([ADAM, decay])
    with pytest.raises(learners.ConfigError, match="comes after adam"):
        single([ADAM, {"name": "masked", "inner": decay, "mask": {"ndim": 2}}])
    with pytest.raises(learners.ConfigError, match="comes before adam.*weights grow"):
        single([decay | {"weight_decay": -0.01}, ADAM])
    assert_close(follow(single([ADAM, decay | {"weight_decay": -0.01}]), params(w=1), [0])[0][0], params(w=0.99))


@pytest.mark.parametrize("loss", [1.0, -1.0])
def test_a_plateau_cuts_the_rate_and_the_metric_says_so(loss):
    chain = [SGD | {"learning_rate": 0.1}, {"name": "reduce_on_plateau", "factor": 0.5, "patience": 2}]
    (variables, _), metrics = follow(single(chain), params(w=0), [1] * 7, value=loss)
    rates = [0.1, 0.1, 0.05, 0.05, 0.025, 0.025, 0.0125]
    assert_close([metrics["main/learning_rate"], variables], [np.array(rates), params(w=-sum(rates))])


def test_an_average_and_the_weights_to_evaluate_hold_only_sams_true_iterates():
    sam = {"name": "sam", "optimizer": SGD, "adv_optimizer": SGD | {"learning_rate": 100}}
    learner, variables = single(sam, averages={"copy": {"decay": 0}}), params(w=0)
    state, seen = learner.init(variables), []
    for _ in range(4):
        variables, state, _ = learner.update(variables, state, {"w": 1.0})
        trees = (
            variables,
            learner.eval_variables(variables, state),
            learner.eval_variables(variables, state, average="copy"),
        )
        seen.append([float(tree["params"]["w"]) for tree in trees])
    assert seen == [[100, 0, 0], [-1, -1, -1], [99, -1, -1], [-2, -2, -2]]


@pytest.mark.parametrize("how", ["migration", "adopt"])
def test_a_uniform_average_that_joins_a_run_counts_from_there(how, tmp_path):
    learner = single(averages={"swa": {"decay": {"name": "uniform_average"}}})
    (variables, state), _ = follow(single(), params(w=0), [0] * 100)
    if how == "adopt":
        state = learner.adopt(variables, optax.sgd(1.0).init(variables["params"]), step=100)
    else:
        with learners.Checkpointer(tmp_path, single()) as checkpointer:
            checkpointer.save(variables, state)
        state = learners.Checkpointer(tmp_path, learner).restore(variables, migrate=True).state
    for _ in range(10):
        variables, state, _ = learner.update(variables, state, {"w": -1.0})
    assert_close(learner.eval_variables(variables, state, average="swa"), params(w=5.5), 1e-4)


@pytest.mark.parametrize("inner", [0.0, 3.0])
def test_the_derivative_of_a_step(inner):
    learner = single(
        SGD | {"learning_rate": 0.1}, {"clip_global_norm": 2}, clip_global_norm=1, averages={"e": {"decay": 0.75}}
    )

    def ours(target):
        variables = params(w=[0, 0])
        loss_fn = lambda v, *_: jnp.sum((v["params"]["w"] - target) ** 2)  # noqa: E731
        variables, state, _ = learner.step(loss_fn, variables, learner.init(variables))
        return variables["params"]["w"][0], learner.eval_variables(variables, state, average="e")["params"]["w"][0]

    # By hand: w = 0.2 target within the clip, and 0.1 target / |target| beyond it.
    expected = jnp.array([0.2, 0] if inner == 0 else [0.1 * 16 / 125, -0.1 * 12 / 125])
    assert_close(jax.jit(jax.jacrev(ours))(jnp.array([inner, inner * 4 / 3])), (expected, expected / 4))


RAW = {"name": "scale_by_adam"}


@pytest.mark.parametrize(
    "chain",
    [
        RAW,
        {"name": "adadelta"},
        [RAW, {"name": "scale_by_learning_rate"}],
        [{"name": "trace", "decay": 0.9}, {"name": "scale", "step_size": 0.1}],
        [RAW, {"name": "scale_by_schedule", "step_size_fn": {"name": "constant_schedule", "value": 0.1}}],
        [RAW, {"name": "scale_by_learning_rate", "learning_rate": 0.1, "flip_sign": False}],
        {"name": "schedule_free", "learning_rate": 0.1, "base_optimizer": RAW},
        [ADAM, {"name": "scale_by_learning_rate", "learning_rate": 0.1}],
    ],
    ids=str,
)
def test_a_chain_that_climbs_is_refused(chain):
    with pytest.raises(learners.ConfigError, match="learners.main.optimizer: .*the loss would rise"):
        single(chain)


def test_signs_that_are_right_or_written_out_are_accepted():
    def masked(inner, path):
        return {"name": "masked", "inner": inner, "mask": {"match": path}}

    after = {"name": "add_decayed_weights", "weight_decay": -0.5}
    for chain, expected in (
        ([RAW, {"name": "scale", "step_size": -0.1}], [0.9, 0.9]),
        ([SGD, {"name": "scale", "step_size": -1}], [2, 2]),
        ([RAW, {"name": "normalize_by_update_norm", "scale_factor": -(2**0.5)}], [0, 0]),
        ([masked([SGD, after], "a"), masked(ADAM, "b")], [-0.5, 0.9]),
    ):
        learner, variables = single(chain), params(a=1, b=1)
        found = learner.update(variables, learner.init(variables), variables["params"])[0]
        assert_close(found, params(a=expected[0], b=expected[1]))


GROWING = {"name": "multi_step", "init_value": 0.9, "factor": 4, "milestones": [10]}


@pytest.mark.parametrize(
    "learner",
    [
        single(SGD | {"momentum": GROWING}),
        single(SGD, {"lookahead": {"period": 1, "step_size": GROWING}}),
        single(SGD, {"independent_decay": GROWING}),
        single(averages={"ema": {"decay": GROWING}}),
    ],
    ids=["momentum", "lookahead", "decay", "average"],
)
def test_a_schedule_that_leaves_its_bounds_stores_nothing_infinite(learner):
    def step(carry, _):
        *carry, metrics = learner.update(*carry, {"w": 1.0})
        return tuple(carry), metrics["skip_reason"]

    end, reasons = jax.lax.scan(step, (params(w=1), learner.init(params(w=1))), length=300)
    assert all(np.isfinite(x).all() for x in plain(end).values())
    assert reasons.tolist() == [0] * 10 + [learners.SkipReason.HYPERPARAMETER] * 290


@sweep("own", [{}, {"offload": True}])
def test_an_empty_leaf_does_not_stop_the_count_of_leaves_that_take_turns(own):
    tree = random_tree(a=(300, 300), z=(0, 4))
    found, _ = run(single({"name": "adabelief", "learning_rate": 0.1}, own), {"params": tree}, 3)
    assert_close(found["params"], run_optax(optax.adabelief(0.1), tree, 3)[0])
