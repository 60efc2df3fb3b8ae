"""`state_dtype: int8`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from jax.sharding import PartitionSpec as P

import learners
from learners.optimizers import state_dtypes
from tests.support.helpers import (
    ADAM,
    SGD,
    assert_identical,
    both_meshes,
    compilations,
    is_split_as,
    mesh_of,
    params,
    put,
    random_tree,
    run,
    run_optax,
    single,
    sweep,
)
from tests.support.int8 import INT8, moment, value_of
from tests.support.twins import FROZEN, config, stack_all, train, unrolled, with_stacks

NEAREST = INT8 | {"rounding": "nearest"}
both_roundings = pytest.mark.parametrize("own", [NEAREST, INT8], ids=["nearest", "stochastic"])


def own_momentum(learning_rate: float):
    def update(grads, state, params):
        state = {"sum": jax.tree.map(jnp.add, state["sum"], grads)}
        return optax.tree.scale(-learning_rate, state["sum"]), state

    return optax.GradientTransformation(lambda params: {"sum": optax.tree.zeros_like(params)}, update)


def summing(role):
    """An optimizer whose state is the sum of all gradients, in this role."""
    learners.register(f"sum_as_{role}", own_momentum, roles={"sum": role} if role else {})
    return {"name": f"sum_as_{role}", "learning_rate": 1}


def steps_along(learner, grads):
    """The change in a weight of 0 for each gradient, and the last state."""
    variables = params(w=np.zeros(grads.shape[1:]))

    def step(state, gradient):
        new, state, _ = learner.update(variables, state, {"w": gradient})
        return state, new["params"]["w"]

    state, changes = jax.lax.scan(step, learner.init(variables), jnp.float32(grads))
    return np.asarray(changes), state


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def test_only_the_moments_of_matrices_are_quantized_and_explain_counts_them():
    variables = {"params": random_tree(w=(3, 5, 16), vector=(16,), column=(16, 1), scalar=(), empty=(0, 4))}
    learner = single(ADAM, INT8 | {"lookahead": True})
    state = run(learner, variables, 1)[1]
    assert [(x.dtype, x.shape) for name in ("mu", "nu") for x in moment(state, name)] == [
        (jnp.int8, (3, 5, 16)),
        (jnp.float32, (3, 5)),
        (jnp.uint8, (3, 5, 16)),
        (jnp.float32, (3, 5)),
    ]
    assert sum(x.dtype.itemsize == 1 for x in jax.tree.leaves(state)) == 2
    assert learner.explain(variables).state_bytes == sum(x.nbytes for x in jax.tree.leaves(state))


@both_roundings
@sweep(
    ("optimizer", "tx", "error"),
    [
        ({"name": "adamw"}, optax.adamw(1.0), 0.1),
        ({"name": "sgd", "momentum": 0.9}, optax.sgd(1.0, 0.9), 0.04),
        ({"name": "muon"}, optax.contrib.muon(1.0), 0.08),
        ({"name": "lion"}, optax.lion(1.0), 0.3),  # a sign that flips is an error of 2
    ],
    ids=["adamw", "sgd", "muon", "lion"],
)
@pytest.mark.device
def test_updates_stay_near_optaxs(own, optimizer, tx, error):
    grads = np.float32(noise(100, 16, 64) * np.geomspace(1, 1e-3, 64))
    zeros = jnp.zeros(grads.shape[1:])
    _, expected = jax.lax.scan(lambda state, g: tx.update(g, state, zeros)[::-1], tx.init(zeros), grads)
    assert distance(steps_along(single(optimizer | {"learning_rate": 1}, own), grads)[0], expected) < error


@pytest.mark.device
def test_stochastic_codes_are_right_on_average():
    row = np.array([1, -0.51, 0.03, 1e-3, -2e-5, 0])
    _, state = steps_along(single(ADAM, INT8), np.broadcast_to(row, (1, 2**14, 6)))
    np.testing.assert_allclose(value_of(moment(state, "mu")).mean(0), 0.1 * row, rtol=4e-3)
    np.testing.assert_allclose(value_of(moment(state, "nu")).mean(0), 1e-3 * row**2, rtol=4e-3)


def test_a_slow_second_moment_follows_a_gradient_that_shrinks():
    grads = np.ones((2000, 256, 2))
    grads[1000:, :, 1] = 0.1
    expected = (1 - 0.999**1000) * (0.999**1000 + 0.01)
    assert value_of(moment(steps_along(single(ADAM, INT8), grads)[1], "nu"))[:, 1].mean() == pytest.approx(
        expected, 0.03
    )


@pytest.mark.slow
@both_roundings
@pytest.mark.device
def test_a_moment_that_does_not_change_is_stored_unchanged(own):
    grads = np.concatenate([noise(1, 64, 512) ** 5, np.zeros((100, 64, 512))])
    for role, given in (("moment", grads), ("second_moment", grads**2)):
        learner = single(summing(role), own)
        assert_identical(*(moment(steps_along(learner, each)[1], "sum") for each in (given, given[:1])))


@pytest.mark.slow
@both_roundings
@pytest.mark.parametrize("before", [0, 3000])
def test_no_update_after_a_spike_exceeds_ten_times_the_rate(own, before):
    grads = np.concatenate([noise(before + 1, 32, 128), np.zeros((200, 32, 128))])
    grads[before, :, 0] = np.append(np.geomspace(1e2, 1e12, 24), [1e6] * 8)
    changes, state = steps_along(single(ADAM | {"learning_rate": 1}, own), grads)
    assert state.applied == len(grads)
    assert np.abs(changes).max() < 10
    assert (moment(state, "nu").codes > 0).all()


@both_roundings
def test_rows_of_zeros_short_rows_and_rare_rows(own):
    grads = noise(300, 4, 2)
    grads[:, 0], grads[:, 1, 0] = 0, 0
    grads[np.arange(300) % 140 > 0, 2] = 0
    found, expected = (steps_along(single(ADAM, each), grads)[0] for each in (own, {}))
    assert not found[:, 0].any() and not found[:, 1, 0].any()
    assert max(distance(found[:, row], expected[:, row]) for row in (1, 2, 3)) < 0.06


@pytest.mark.device
def test_a_skipped_step_and_a_checked_result_leave_the_codes():
    usual, checked = single(ADAM, INT8), single(ADAM | {"eps": 0}, INT8)
    variables, gradient = {"params": random_tree(w=(2, 4))}, jnp.arange(8.0).reshape(2, 4)
    state = usual.update(variables, usual.init(variables), {"w": gradient})[1]
    assert np.count_nonzero(moment(state, "mu").codes) == 7
    # Without `eps`, the first element's update is 0 / 0.
    for factor, reason in ((np.nan, learners.SkipReason.GRADIENT), (-1, learners.SkipReason.RESULT)):
        new, after, metrics = checked.update(variables, state, {"w": factor * gradient})
        assert metrics["skip_reason"] == reason
        assert_identical((new, after.learners), (variables, state.learners))


@both_meshes
@sweep(
    ("spec", "more", "codes", "scale"),
    [
        (P("x"), {}, P("x"), P("x")),
        (P("y", "x"), {"offload": True}, P("y", "x"), P("y")),
        (P(), {"state_axes": ["x"]}, P("x"), P("x")),
    ],
    ids=["rows", "last axis, offloaded", "zero-1"],
)
def test_a_mesh_gives_the_bits_of_one_device(kind, spec, more, codes, scale):
    optimizer, variables = SGD | {"momentum": 0.5}, {"params": random_tree(w=(8, 16), other=(4, 4))}
    sharding = {"state_axes": more.get("state_axes", [])}
    learner = single(optimizer, INT8 | {"offload": "offload" in more}, sharding=sharding)
    found = run(learner, put(variables, mesh_of(kind, x=4, y=2), {"params": {"w": spec, "other": P()}}), 3)
    assert_identical(found, run(single(optimizer, INT8), variables, 3))
    assert all(map(is_split_as, moment(found[1], "trace"), (codes, scale)))


def test_flaxs_sharded_init_splits_codes_and_scales():
    model, mesh = nn.Dense(16, kernel_init=nn.with_partitioning(nn.initializers.ones, ("x", "y"))), mesh_of(x=4, y=2)

    def create():
        variables = model.init(jax.random.key(0), jnp.ones((1, 8)))
        return learners.TrainState.create(apply_fn=None, variables=variables, learner=single(ADAM, INT8))

    ts = jax.jit(create, out_shardings=nn.get_sharding(jax.eval_shape(create), mesh))()
    ts = jax.jit(lambda ts: ts.apply_gradients(grads=ts.params), donate_argnums=0)(ts)
    assert all(map(is_split_as, moment(ts.opt_state, "nu", "kernel"), (P("x", "y"), P("x"))))


def test_replicas_agree_and_shards_are_refused():
    learner, variables, mesh = single(ADAM, INT8), {"params": random_tree(w=(4, 8))}, mesh_of(x=2)
    state, grads = learner.init(variables), random_tree(1, w=(2, 4, 8))
    both = jax.pmap(lambda own: learner.update(variables, state, own, axis_name="i")[1], "i")(grads)
    assert_identical(*(jax.tree.map(lambda x, index=index: np.asarray(x)[index], both) for index in (0, 1)))

    def on_shards(variables):
        return learner.update(variables, learner.init(variables), variables["params"])[0]

    with pytest.raises(learners.ConfigError, match="`state_dtype: int8` would measure each shard"):
        jax.shard_map(on_shards, mesh=mesh, in_specs=P(None, "x"), out_specs=P(None, "x"))(variables)


@sweep("axis", [0, 1, -1])
def test_a_stack_has_the_rows_of_its_twin(axis):
    recipe = config(SGD | {"momentum": 0.5}, INT8, [FROZEN])
    twin, learner = learners.CompositeLearner(recipe), with_stacks(recipe, axis)
    expected, found = train(twin, unrolled(), 2), train(learner, stack_all(unrolled(), axis), 2, axis=axis)
    assert moment(found[1], "trace", "layers")["{1..3}"]["scale"].dtype == jnp.float32  # a vector for each layer
    states = [each.reset(*run[:2], "main", select="layers/2/.*") for each, run in ((twin, expected), (learner, found))]
    expected = train(twin, expected[0], 2, states[0], 2)
    assert_identical(train(learner, found[0], 2, states[1], 2, axis=axis)[0], stack_all(expected[0], axis))


@pytest.mark.parametrize("wrap", [lambda init: init, jax.jit], ids=["eager", "jit"])
def test_first_moments_are_the_optimizers_own(wrap):
    learner = single({"name": "rmsprop", "learning_rate": 1, "initial_scale": 0.5}, INT8)
    np.testing.assert_allclose(value_of(moment(wrap(learner.init)(params(w=jnp.ones((3, 4)))), "nu")), 0.5, rtol=1e-6)
    first = moment(wrap(single(ADAM, INT8).init)(params(w=jnp.ones((3, 4)))), "mu")
    assert_identical(tuple(first), (np.zeros((3, 4), np.int8), np.zeros(3, np.float32)))


def test_init_compiles_nothing_for_small_zeros():
    learner, variables = single(ADAM, INT8), params(w=jnp.ones((5, 7)))
    with compilations() as seen:
        learner.init(variables)
    assert seen == []


def test_init_leaves_the_compiler_no_matrix_to_evaluate():
    variables = params(w=jnp.ones((256, 256)))
    program = jax.jit(single(ADAM, INT8).init).lower(variables)
    assert "optimization_barrier" in program.as_text()
    assert program.compile().memory_analysis().temp_size_in_bytes < 256 * 256


def test_adopt_quantizes():
    tree, opt_state = run_optax(optax.adam(0.1), random_tree(w=(4, 8)), 3)
    state = single(ADAM, INT8).adopt({"params": tree}, opt_state)
    for name in ("mu", "nu"):
        np.testing.assert_allclose(value_of(moment(state, name)), getattr(opt_state[0], name)["w"], rtol=0.1)


def test_a_registered_optimizer_needs_its_roles():
    with pytest.raises(learners.ConfigError, match=r"state of sum_as_none holds.*roles="):
        single(summing(None), INT8)
    found, state = steps_along(single(summing("moment"), INT8), noise(5, 4, 8))
    assert distance(found, -noise(5, 4, 8).cumsum(0)) < 0.04
    assert moment(state, "sum").codes.dtype == jnp.int8


@pytest.mark.parametrize("debiased", [False, True])
def test_centered_rmsprop_is_found_inside_a_registered_optimizer(debiased):
    learners.register(f"centered_{debiased}", lambda: optax.rmsprop(1, centered=True, bias_correction=debiased))
    with pytest.raises(learners.ConfigError, match="subtracts one moment from another"):
        single({"name": f"centered_{debiased}"}, INT8)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (SGD, "sgd keeps no moment"),
        ({"name": "adagrad", "learning_rate": 1}, "adagrad keeps no moment"),
        ({"name": "rmsprop", "learning_rate": 1, "centered": True}, "subtracts one moment from another"),
    ],
)
def test_what_int8_cannot_serve_is_refused_at_load(optimizer, message):
    with pytest.raises(learners.ConfigError, match=message):
        single(optimizer, NEAREST)


@sweep(
    ("dtype", "size", "b2", "bound"),
    [("int8", 1, 0.999, 3.17), ("int8", 1, 0.95, 1.17), ("float16", 3e-9, 0.999, 3.17)],
)
@pytest.mark.device
def test_coarse_moments_make_no_update_beyond_adams_own_bound(dtype, size, b2, bound):
    learner = single(ADAM | {"learning_rate": 1, "b2": b2, "eps": 1e-16}, {"state_dtype": dtype})
    variables = {"params": {"w": jnp.zeros((16, 64))}}

    def step(state, key):
        grads = {"w": size * jax.random.normal(key, (16, 64)).at[:, 0].multiply(1e5)}
        new, state, _ = learner.update(variables, state, grads)
        return state, new["params"]["w"][:, 1:]

    updates = np.asarray(jax.lax.scan(step, learner.init(variables), jax.random.split(jax.random.key(0), 2000))[1])
    assert np.abs(updates).max() <= bound
    assert 0.1 < updates[1000:].std() < (0.5 if dtype == "int8" else 1)  # 0.23 in float32


@sweep("b1", [0, 0.5, 0.9])
def test_the_bound_leaves_a_rare_gradient_its_whole_update(b1):
    def moved(own):
        learner, variables = single(ADAM | {"b1": b1}, own), {"params": {"w": jnp.zeros((4, 4))}}

        def step(run, size):
            return learner.update(*run, {"w": jnp.full((4, 4), size)})[:2], None

        sizes = jnp.float32(jnp.arange(1010) % 200 == 0)
        return jax.lax.scan(step, (variables, learner.init(variables)), sizes)[0][0]["params"]["w"]

    np.testing.assert_allclose(moved(INT8), moved({}), rtol=0.01)


def test_a_dtype_says_which_code_a_checkpoint_holds():
    forms = {form for by_role in state_dtypes.STORAGE.values() for form in by_role.values()}
    assert {form for form in forms if isinstance(form, state_dtypes.Code)} == set(state_dtypes.CODES.values())
