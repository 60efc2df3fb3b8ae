import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import PartitionSpec as P

import learners
from learners.core.jaxprs import taps
from tests.support.helpers import (
    SGD,
    assert_close,
    assert_identical,
    both_meshes,
    compilations,
    mesh_of,
    plain,
    put,
    random_like,
    random_tree,
    single,
    sweep,
)
from tests.support.kfac import PLAIN, by_hand, joined, kfac, natural, one_step
from tests.support.models import NnxNet, X, as_linen, linen_loss, nnx_loss, train_state

LAYERS = [{"match": "norm/.*", "learner": "rest"}, {"learner": "main"}]


def beside_sgd(settings=None, **config):
    both = {"main": {"optimizer": SGD, "kfac": settings or {}}, "rest": {"optimizer": SGD}}
    return learners.CompositeLearner({"rules": LAYERS, "learners": both, **config})


@sweep("bias", [True, False])
@sweep("shape", [(12, 3), (4, 3, 3)])
@sweep("count", [1, 2], quick=[2])
def test_dense_equals_the_kronecker_product(shape, bias, count):
    x = random_tree(x=shape)["x"]
    layer, change, _ = one_step(kfac(config={"microbatches": count}), linen.Dense(2, use_bias=bias), x, 12 // count)
    assert_close(change, natural(*by_hand(np.reshape(x, (12, 3)), layer, 12)), 1e-4)


@sweep(
    ("stride", "padding", "dilation", "bias"),
    [(1, "SAME", 1, True), (2, [(1, 1)] * 2, 2, True), (1, "CIRCULAR", 1, False)],
)
def test_conv_equals_the_kronecker_product(stride, padding, dilation, bias):
    x = random_tree(x=(3, 5, 6, 2))["x"]
    module = linen.Conv(2, (3, 3), stride, padding, kernel_dilation=dilation, use_bias=bias)
    layer, change, _ = one_step(kfac(), module, x, 3)
    padded = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)], "wrap" if padding == "CIRCULAR" else "constant")
    span = 2 * dilation + 1
    corners = itertools.product(range(3), range(0, 8 - span, stride), range(0, 9 - span, stride))
    rows = np.stack([padded[n, i : i + span : dilation, j : j + span : dilation].ravel() for n, i, j in corners])
    assert_close(change, natural(*by_hand(rows, layer, 3)), 1e-3)


@pytest.mark.parametrize(
    "wrap", [jax.jit, jax.checkpoint, lambda f: jax.vmap(f, (None, 0))], ids=["jit", "remat", "vmap"]
)
def test_layers_are_seen_through_transforms(wrap):
    module = linen.Dense(2)
    layer, change, _ = one_step(kfac(), module, X, 8, wrap(module.apply))
    assert_close(change, natural(*by_hand(X, layer, 8)), 1e-4)


def test_a_layer_called_twice_counts_as_two_positions():
    module = linen.Dense(2)
    layer, change, _ = one_step(
        kfac(), module, X, 8, lambda v, x: jnp.stack([module.apply(v, x), module.apply(v, x**2)])
    )
    assert_close(change, natural(*by_hand(np.vstack([X, X**2]), layer, 8)), 1e-4)


def test_bf16_activations_give_float32_factors():
    layer, change, state = one_step(kfac(), linen.Dense(2, dtype=jnp.bfloat16), X, 8)
    assert_close(change, natural(*by_hand(X, layer, 8)), 0.03)
    assert state.learners["main"].kfac.layers["kernel"].inputs.matrix.dtype == jnp.float32


def dense_loss(variables, batch, key):
    return jnp.mean(jnp.sum(linen.Dense(2).apply(variables, batch) ** 2, axis=-1)) / 2


DENSE = {"params": random_tree(kernel=(4, 2), bias=(2,))}


def test_running_factors_stale_eigenpairs_a_new_damping_and_kl_clip():
    damping = {"name": "multi_step", "init_value": 0.4, "factor": 0.5, "milestones": [1, 3]}
    learner = kfac(0.1, damping=damping, factor_decay=0.8, inverse_period=2, kl_clip=1e-3)
    variables, state, running, used = DENSE, learner.init(DENSE), None, None
    for step, damping in enumerate([0.4, 0.2, 0.2, 0.1]):
        x = random_like(X, step)
        *batch, gradient = by_hand(x, variables["params"], 8)
        running = batch if step == 0 else [0.8 * old + 0.2 * new for old, new in zip(running, batch, strict=True)]
        used = running if step % 2 == 0 else used
        direction = natural(*used, gradient, damping)
        expected = joined(variables["params"]) - 0.1 * direction * min(
            1, np.sqrt(1e-3 / (0.01 * np.sum(direction * gradient)))
        )
        variables, state, metrics = learner.step(dense_loss, variables, state, x)
        assert_close([joined(variables["params"]), metrics["main/damping"]], [expected, damping], 1e-4)


def test_refreshes_follow_scheduled_periods_in_one_compilation_and_across_a_restore(tmp_path):
    factors = {"name": "multi_step", "init_value": 1, "factor": 2.5, "milestones": ["1 epoch"]}
    inverses = {"name": "multi_step", "init_value": 4, "factor": 0.5, "milestones": [10, 6, 12]}
    learner = kfac(0.01, {"steps_per_epoch": 3}, factor_period=factors, inverse_period=inverses)
    variables = jax.device_put(DENSE, jax.devices()[0])
    state, step = learner.init(variables), jax.jit(lambda *args: learner.step(dense_loss, *args))
    estimated, decomposed, periods = [], [], []
    for n in range(13):
        if n == 5:
            with learners.Checkpointer(tmp_path, learner) as checkpointer:
                checkpointer.save(variables, state)
                state = checkpointer.restore(variables).state
        old, batch = state.learners["main"].kfac.layers["kernel"].inputs, random_like(X, n)
        with compilations() as seen:
            variables, state, metrics = step(variables, state, batch)
        assert len(seen) == (n == 0)
        new = state.learners["main"].kfac
        estimated += [n] * (not np.array_equal(old.matrix, new.layers["kernel"].inputs.matrix))
        decomposed += [n] * int(new.inverse_age == 1)
        assert n in decomposed or np.array_equal(old.values, new.layers["kernel"].inputs.values)
        periods.append(int(metrics["main/inverse_period"]))
    assert estimated == [0, 1, 2, 4, 6, 8, 10, 12]
    assert decomposed == [0, 4, 6, 8, 10, 11, 12]
    assert periods == [4] * 6 + [2] * 4 + [1] * 3


def test_off_steps_compute_neither_products_nor_decompositions(monkeypatch, request):
    jax.clear_caches()  # a trace from another test would lack the callbacks, and ours must not reach others
    request.addfinalizer(jax.clear_caches)
    seen = set()

    def noted(name, function):
        def call(*arrays):
            jax.debug.callback(lambda: seen.add(name))
            return function(*arrays)

        return call

    monkeypatch.setattr(taps, "matmul", noted("product", taps.matmul))
    monkeypatch.setattr(jnp.linalg, "eigh", noted("eigh", jnp.linalg.eigh))
    learner = kfac(0.01, factor_period=2, inverse_period=3)
    step = jax.jit(lambda *args: learner.step(dense_loss, *args))
    variables, state, work = DENSE, learner.init(DENSE), []
    for _ in range(4):
        variables, state, _ = jax.block_until_ready(step(variables, state, X))
        jax.effects_barrier()
        work.append(sorted(seen))
        seen.clear()
    assert work == [["eigh", "product"], [], ["product"], ["eigh"]]


@pytest.mark.slow
def test_linen_equals_nnx_and_a_skip_leaves_the_factors():
    learner, model = beside_sgd({"inverse_period": 2}), NnxNet()
    ts, optimizer = train_state(learner), learners.Optimizer(model, learner)
    linen_step = jax.jit(lambda ts, x: ts.train_step(linen_loss, x))
    nnx_step = nnx.jit(lambda model, optimizer, x: optimizer.train_step(model, nnx_loss, x))
    for batch in (X, 2 * X, X + 1, X * jnp.nan):
        before, ts = ts, linen_step(ts, batch)
        nnx_step(model, optimizer, batch)
    assert_identical(ts.opt_state.learners, before.opt_state.learners)
    assert_close(as_linen(model), ts.variables, 1e-4)


@both_meshes
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.slow
def test_eight_devices_equal_one(kind, count):
    module = linen.Sequential([linen.Conv(8, (2,)), jnp.tanh, *[linen.Dense(8) for _ in range(3)]])
    x, mesh = random_tree(x=(16, 3, 4))["x"], mesh_of(kind, data=8)
    learner = kfac(0.1, {"microbatches": count, "sharding": {"state_axes": ["data"]}})

    def train(variables, x):
        state = learner.init(variables)
        step = jax.jit(lambda *args: learner.step(lambda v, x, _: jnp.mean(module.apply(v, x) ** 2), *args)[:2])
        return step(*step(variables, state, x), x)[0]

    variables = module.init(jax.random.key(0), x)
    assert_close(train(put(variables, mesh, P()), put(x, mesh, P("data"))), train(variables, x), 1e-4)


@pytest.mark.parametrize("x", [jnp.zeros((8, 4)), jnp.ones((8, 4)), X.at[:, 1].set(0) * 1e-20, X[:1] * 1e3])
@pytest.mark.device
def test_singular_factors_give_finite_updates(x):
    learner = kfac(damping=1e-4)
    new, state, metrics = learner.step(dense_loss, DENSE, learner.init(DENSE), x)
    assert metrics["skipped"] == 0
    assert all(np.isfinite(leaf).all() for leaf in plain((new, state)).values())


@pytest.mark.parametrize(
    ("rules", "settings", "message"),
    [
        (LAYERS[1:], {}, "norm/scale is no Dense or Conv"),
        ([{"match": "norm/.*|head/bias", "update": "none"}, LAYERS[1]], {}, "head/kernel is parted from its bias"),
        ([{"match": "norm/.*|head/kernel", "update": "none"}, LAYERS[1]], {}, "head/bias is parted from its kernel"),
        (
            [{"match": "norm/.*", "update": "none"}, LAYERS[1]],
            {"max_factor_size": 6},
            "head/kernel needs a factor of 7",
        ),
    ],
)
def test_leaves_that_cannot_be_served(rules, settings, message):
    with pytest.raises(learners.ConfigError, match=message):
        train_state(kfac(config={"rules": rules}, **settings))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda k: jax.lax.scan(lambda k, _: (2 * k, X @ k), k, length=2)[1], "`scan` changes it"),
        (lambda k: jax.lax.scan(lambda x, row: (x * row, None), X[0], k)[0], "Name that axis in `stacks`"),
        (lambda k: jax.lax.cond(True, lambda: X @ k, lambda: X), "enters a `cond`"),
        (lambda k: X @ k @ k.T, "enters a `transpose`"),
        (lambda k: X @ (2 * k), "never as the kernel"),
        (lambda k: k @ X.T, "transposed"),
    ],
)
def test_uses_that_cannot_be_served(use, message):
    learner, variables = kfac(), {"params": {"layer": {"kernel": jnp.eye(4)}}}
    with pytest.raises(learners.ConfigError, match=f"layer/kernel: .*{message}"):
        learner.step(lambda v, *_: use(v["params"]["layer"]["kernel"]).sum(), variables, learner.init(variables))


def test_gradients_alone_are_refused():
    with pytest.raises(learners.ConfigError, match="Call `step`"):
        kfac().update(DENSE, kfac().init(DENSE), DENSE["params"])
    with pytest.raises(learners.ConfigError, match="kl_clip"):
        single({"name": "scale", "step_size": -1}, {"kfac": True})


@pytest.mark.slow
def test_two_learners_with_kfac_equal_one():
    own = {"optimizer": SGD, "kfac": PLAIN}
    rules = [{"match": "norm/.*", "update": "none"}, {"match": "stem/.*", "learner": "a"}, {"learner": "main"}]
    two = learners.CompositeLearner({"rules": rules, "learners": {"a": own, "main": own}})
    one = kfac(config={"rules": [rules[0], rules[2]]})
    assert_close(*(train_state(learner).train_step(linen_loss, X).params for learner in (two, one)))
