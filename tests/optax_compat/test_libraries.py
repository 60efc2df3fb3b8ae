"""`as_optax()` inside NumPyro, Optimistix and Equinox, each beside plain optax."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import optax
import optimistix as optx
import pytest
from numpyro import distributions
from numpyro.infer import SVI, Trace_ELBO
from numpyro.infer.autoguide import AutoNormal

import learners
from tests.support.helpers import ADAM, SGD, assert_close, assert_identical, single, sweep

ADAMW = {"name": "adamw", "learning_rate": 0.01}
LBFGS = {"name": "lbfgs"}
X = np.random.default_rng(0).standard_normal((32, 3), np.float32)
Y = X @ np.float32([1, -2, 0.5])


def regression(targets):
    weights = numpyro.sample("weights", distributions.Normal(jnp.zeros(3), 5).to_event(1))
    with numpyro.plate("rows", len(X)):
        numpyro.sample("y", distributions.Normal(X @ weights, 0.5), obs=targets)


def infer(tx, model=regression, steps=100, **keywords):
    svi = SVI(model, AutoNormal(regression), tx, Trace_ELBO())
    return svi.run(jax.random.key(0), steps, Y, **{"progress_bar": False} | keywords)


def with_nan_gradient(targets):
    """Its loss is finite."""
    regression(targets)
    numpyro.factor("cusp", jnp.sqrt(numpyro.param("tip", 0.0) ** 2))


@sweep("keywords", [{}, {"stable_update": True}, {"progress_bar": True}], ids=["scan", "stable", "loop"])
def test_svi_equals_optax(keywords):
    ours, theirs = infer(single(ADAM).as_optax(), **keywords), infer(optax.adam(0.1), **keywords)
    assert_close((ours.params, ours.losses), (theirs.params, theirs.losses), 1e-3)
    assert_close(ours.params["weights_auto_loc"], np.float32([1, -2, 0.5]), 0.1)
    assert learners.metrics_of(ours.state)["updates"] == 100


@pytest.mark.slow
def test_svi_hands_its_loss_to_an_optimizer_that_needs_it():
    ours = infer(single({"name": "polyak_sgd", "max_learning_rate": 0.01}).as_optax(), steps=10)
    assert_close(ours.params, infer(optax.polyak_sgd(0.01), steps=10).params, 1e-4)


@pytest.mark.slow
def test_svi_shows_a_nan_gradient_as_with_optax():
    for tx in (single(ADAM).as_optax(), optax.adam(0.1)):
        result = infer(tx, with_nan_gradient, steps=3)
        assert np.isnan(result.losses).tolist() == [False, True, True]
        assert np.isnan(result.params["tip"])


def bowl(y, center):
    return sum(jnp.sum((x - center) ** 4 + (x - center) ** 2) for x in jax.tree.leaves(y))


def minimise(tx, fn, start, args=None, **keywords):
    solver = optx.OptaxMinimiser(tx, rtol=1e-4, atol=1e-4)
    return optx.minimise(fn, solver, start, args, max_steps=300, **keywords)


@sweep(
    ("optimizer", "theirs", "start"),
    [
        (ADAM, optax.adam(0.1), np.float32([0, 3])),
        (LBFGS, optax.lbfgs(), np.float32([0, 3])),
        (LBFGS, optax.lbfgs(), (np.float32(0), {"w": np.float32([2, 3])})),
        (SGD | {"learning_rate": 0.1}, optax.sgd(0.1), 0.0),
    ],
    ids=["adam", "lbfgs", "lbfgs_on_a_tree", "sgd_on_a_number"],
)
def test_optimistix_equals_optax(optimizer, theirs, start):
    ours, theirs = (minimise(tx, bowl, start, 1.0) for tx in (single(optimizer).as_optax(), theirs))
    assert ours.stats["num_steps"] == theirs.stats["num_steps"]
    assert_close(ours.value, theirs.value, 1e-4)
    assert_close(ours.value, jax.tree.map(np.ones_like, start), 0.01)


@sweep("adjoint", [optx.ImplicitAdjoint(), optx.RecursiveCheckpointAdjoint()], quick=[], ids=["implicit", "unrolled"])
def test_optimistix_differentiates_a_batch_of_solutions_as_with_optax(adjoint):
    def values_and_slopes(tx):
        def solution(center):
            return minimise(tx, bowl, jnp.zeros(()), center, adjoint=adjoint).value

        return jax.vmap(jax.value_and_grad(solution))(jnp.array([1.0, 2.0]))

    assert_close(values_and_slopes(single(ADAM).as_optax()), values_and_slopes(optax.adam(0.1)), 1e-3)


@sweep(("optimizer", "theirs"), [(ADAM, optax.adam(0.1)), (LBFGS, optax.lbfgs())], ids=["adam", "lbfgs"])
def test_optimistix_fails_on_a_nan_gradient_as_with_optax(optimizer, theirs):
    def cone(y, _):
        return jnp.sqrt(jnp.sum(y**2))

    ours, theirs = (minimise(tx, cone, jnp.zeros(2), throw=False) for tx in (single(optimizer).as_optax(), theirs))
    assert ours.result == theirs.result
    assert ours.result != optx.RESULTS.successful


@pytest.mark.slow
def test_with_max_skips_of_one_optimistix_fails_on_a_later_nan_gradient():
    def cliff(y, _):
        return y + 0 * jnp.sqrt(jnp.maximum(y, 0))

    ours = minimise(single(SGD).as_optax(max_skips=1), cliff, jnp.array(2.5), throw=False)
    assert ours.result == minimise(optax.sgd(1.0), cliff, jnp.array(2.5), throw=False).result
    assert ours.result != optx.RESULTS.successful


def mlp(dtype=jnp.float32):
    layers = [eqx.nn.MLP(3, "scalar", 16, 1, key=jax.random.key(0), dtype=dtype), eqx.nn.Dropout(0.0)]
    return eqx.nn.Sequential(layers)


def train(tx, model, steps, targets=Y, to_params=lambda model: eqx.filter(model, eqx.is_array)):
    """The loop of Equinox's tutorials. Returns the model, each loss, and how often the step was traced."""
    dtype = jax.tree.leaves(model)[0].dtype
    traces = []

    def loss_fn(model):
        return jnp.mean((jax.vmap(model)(X.astype(dtype)) - targets) ** 2)

    @eqx.filter_jit
    def step(model, opt_state):
        traces.append(None)
        loss, grads = eqx.filter_value_and_grad(loss_fn)(model)
        updates, opt_state = tx.update(grads, opt_state, to_params(model))
        return eqx.apply_updates(model, updates), opt_state, loss

    opt_state, losses = tx.init(to_params(model)), []
    for _ in range(steps):
        model, opt_state, loss = step(model, opt_state)
        losses.append(loss)
    return eqx.filter(model, eqx.is_array), np.float32(losses), len(traces)


def test_an_equinox_loop_with_the_whole_model_equals_optax():
    ours = train(single(ADAMW).as_optax(), mlp(), 20, to_params=lambda model: model)
    assert_close(ours, train(optax.adamw(0.01), mlp(), 20), 1e-4)


class Lookup(eqx.Module):
    table: jax.Array
    rows: jax.Array
    key: jax.Array


def test_an_equinox_model_may_hold_integers_and_a_key():
    model, tx = Lookup(jnp.ones(3), jnp.array([0, 2]), jax.random.key(7)), single(SGD).as_optax()
    grads = eqx.filter_grad(lambda model: model.table[model.rows].sum())(model)
    updates, _ = tx.update(grads, tx.init(model), model)
    assert_identical(eqx.apply_updates(model, updates), Lookup(jnp.array([0.0, 1.0, 0.0]), model.rows, model.key))


@pytest.mark.slow
def test_an_equinox_model_in_bfloat16_stays_so_and_follows_float32():
    model, losses, traces = train(single(ADAMW).as_optax(), mlp(jnp.bfloat16), 100)
    assert {x.dtype.name for x in jax.tree.leaves(model)} == {"bfloat16"}
    assert traces == 1
    in_float32 = jax.tree.map(lambda x: x.astype(jnp.float32) if eqx.is_array(x) else x, mlp(jnp.bfloat16))
    assert_close(losses, train(optax.adamw(0.01), in_float32, 100)[1], 0.1)
    assert losses[-1] < 0.05 * losses[0]


@pytest.mark.slow
def test_an_equinox_loop_shows_a_nan_gradient_as_with_optax():
    for tx in (single(ADAMW).as_optax(), optax.adamw(0.01)):
        model, _, _ = train(tx, mlp(), 1, targets=Y * np.nan)
        assert np.isnan(model.layers[0].layers[-1].weight).all()


@pytest.mark.slow
def test_equinox_stores_the_state(tmp_path):
    tx, params = single(ADAMW).as_optax(), eqx.filter(mlp(), eqx.is_array)
    _, opt_state = tx.update(params, tx.init(params), params)
    eqx.tree_serialise_leaves(tmp_path / "state.eqx", opt_state)
    assert_identical(eqx.tree_deserialise_leaves(tmp_path / "state.eqx", tx.init(params)), opt_state)
