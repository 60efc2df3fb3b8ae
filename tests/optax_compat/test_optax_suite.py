"""Each kind of failure in `scripts/tools/optax_suite.py`: what the user sees, and that our way gives optax's result."""

import functools
import unittest

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import learners
from scripts.tools import optax_suite
from tests.support.helpers import ADAM, assert_close, assert_identical, mesh_of, random_tree, run_optax, single

TREE = random_tree(a=(8, 3), b=(3,))


def assert_same_steps(ours, theirs, **keywords):
    assert_close(run_optax(ours, TREE, 3, **keywords)[0], run_optax(theirs, TREE, 3, **keywords)[0], 1e-4)


def test_map_params_points_to_shardings():
    learner, adam, mesh = single(ADAM), optax.adam(0.1), mesh_of(x=2)
    shardings = {"a": NamedSharding(mesh, P("x")), "b": NamedSharding(mesh, P())}
    tree, tx = jax.device_put(TREE, shardings), learner.as_optax()
    with pytest.raises(learners.ConfigError, match="learner.shardings"):
        optax.tree.map_params(tx, lambda _, sharding: sharding, tx.init(tree), shardings)
    ours = optax.tree.get(learner.shardings({"params": tree})[1], "mu")
    theirs = optax.tree.map_params(adam, lambda _, sharding: sharding, adam.init(tree), shardings)[0].mu
    assert all(ours[name].is_equivalent_to(theirs[name], TREE[name].ndim) for name in TREE)


def test_inject_hyperparams_points_to_inputs():
    def in_the_config(learning_rate):
        return single(ADAM | {"learning_rate": learning_rate}).as_optax()

    rate = optax.linear_schedule(0.5, 0.1, 2)
    with pytest.raises(learners.ConfigError, match="learning_rate: .* traced number.*input: NAME"):
        run_optax(optax.inject_hyperparams(in_the_config)(rate), TREE, 1)

    tx = single(ADAM | {"learning_rate": {"input": "lr"}}, inputs={"lr": 1}).as_optax()

    def as_an_input(learning_rate):
        return tx._replace(update=functools.partial(tx.update, inputs={"lr": learning_rate}))

    assert_same_steps(optax.inject_hyperparams(as_an_input)(rate), optax.inject_hyperparams(optax.adam)(rate))


@pytest.mark.parametrize(("wrap", "key"), [(lambda x: x, ""), (lambda x: [x], "0")], ids=["bare", "list"])
def test_tree_get_gives_dicts_whatever_holds_the_parameters(wrap, key):
    tx, params = single(ADAM).as_optax(), wrap(TREE["b"])
    _, state = tx.update(params, tx.init(params))
    assert_close(optax.tree.get(state, "mu"), {key: 0.1 * TREE["b"]})


def test_schedule_free_eval_params_points_to_eval_variables():
    learner = single(ADAM | {"name": "schedule_free_adamw"})
    tree, state = run_optax(learner.as_optax(), TREE, 3)
    with pytest.raises(AttributeError, match="learner.eval_variables"):
        optax.contrib.schedule_free_eval_params(state, tree)
    their_tree, their_state = run_optax(optax.contrib.schedule_free_adamw(0.1), TREE, 3)
    expected = optax.contrib.schedule_free_eval_params(their_state, their_tree)
    assert_close(learner.eval_variables({"params": tree}, state)["params"], expected)


def test_complex_state_comes_from_leaving_the_type_out():
    params = jnp.array([1 + 2j, 3j])
    with pytest.raises(learners.ConfigError, match="mu_dtype: .* complex64. Leave the key out"):
        single(ADAM | {"mu_dtype": jnp.complex64})
    with pytest.raises(learners.ConfigError, match="the parameter is complex64. Leave the type out"):
        single(ADAM | {"mu_dtype": "float32"}).as_optax().init(params)
    ours, theirs = single(ADAM).as_optax(), optax.adam(0.1, mu_dtype=jnp.complex64)
    our_state, their_state = (tx.update(params, tx.init(params))[1] for tx in (ours, theirs))
    assert_identical(optax.tree.get(our_state, "mu")[""], optax.tree.get(their_state, "mu"))


def test_sophia_goes_ahead_in_a_chain():
    with pytest.raises(learners.ConfigError, match=r"`identity`.*optax.chain\(optax.contrib.sophia"):
        single({"name": "sophia", "learning_rate": 0.1})
    sophia = optax.contrib.sophia(0.1)
    chained = optax.chain(sophia, single({"name": "identity"}).as_optax())
    assert_same_steps(chained, sophia, obj_fn=lambda tree: optax.tree.norm(tree, squared=True))


def test_muon_leaves_vectors_to_another_learner():
    muon = {"name": "muon", "learning_rate": 0.1}
    with pytest.raises(learners.ConfigError, match="Route vectors and scalars to another learner"):
        single(muon).as_optax().init(TREE)
    assert_same_steps(learners.CompositeLearner(optax_suite.config_of(muon)).as_optax(), optax.contrib.muon(0.1))


def test_adadelta_needs_a_rate_since_it_climbs_without():
    with pytest.raises(learners.ConfigError, match="loss would rise. Give a `learning_rate`"):
        single({"name": "adadelta"})
    ours = single({"name": "adadelta", "learning_rate": 1}).as_optax()
    assert_same_steps(ours, optax.chain(optax.adadelta(), optax.scale(-1)))


def test_an_eps_that_float16_cannot_hold_needs_no_error():
    params = jnp.float16([0, 1])
    theirs = optax.contrib.ademamix(0.1, eps=1e-8)
    ours = single({"name": "ademamix", "learning_rate": 0.1, "eps": 1e-8}).as_optax()
    wide = params.astype(jnp.float32)
    expected, _ = theirs.update(wide, theirs.init(wide), wide)
    assert_close(ours.update(params, ours.init(params), params)[0], expected, 1e-3)


def test_a_known_failure_hides_no_later_one():
    class Case(unittest.TestCase):
        def runTest(self):
            with self.subTest():
                optax.tree.map_params(single().as_optax(), jnp.zeros_like, ())
            with self.subTest():
                self.fail("It does not converge.")

    assert optax_suite.run(Case()) == optax_suite.UNKNOWN


@pytest.mark.slow
def test_the_script_tallies_and_fails_on_an_unknown_kind(monkeypatch, capsys):
    arguments = ["-k", "preserve_dtype.*'(adam|sophia)'"]
    assert optax_suite.main(arguments) == 0
    assert capsys.readouterr().out.splitlines()[1:] == ["    2  passed", "    2  Sophia"]
    monkeypatch.setattr(optax_suite, "KINDS", ())
    assert optax_suite.main(arguments) == 1
