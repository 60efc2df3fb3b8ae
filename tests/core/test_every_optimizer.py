import inspect

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import learners
from learners.config import registry
from tests.helpers import SGD, assert_close, params, random_tree, run, run_optax, single, sweep

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

NEED_FUNCTIONS = {"stateless", "stateless_with_tree_map", "conditionally_mask", "conditionally_transform"}
NEED_FUNCTIONS |= {"measure_with_ema", "snapshot"}
NAMES = sorted(registry.OPTIMIZERS.keys() - registry.REFUSED.keys() - NEED_FUNCTIONS - {"normuon", "soap"})
QUICK = ["adam", "lamb", "sm3", "novograd", "noisy_sgd", "schedule_free_adamw", "flatten", "zero_nans"]


def arguments(name):
    """The arguments for a config, and the same for optax."""
    ours, theirs = {}, {}
    for p in inspect.signature(registry.OPTIMIZERS[name]).parameters.values():
        if p.name in ("key", "linesearch"):
            ours[p.name] = theirs[p.name] = 0 if p.name == "key" else None
        elif p.default is not p.empty and p.name != "learning_rate":
            continue
        elif "GradientTransformation" in str(p.annotation):
            ours[p.name], theirs[p.name] = {"name": "sgd", "learning_rate": 0.1, "momentum": 0.5}, optax.sgd(0.1, 0.5)
        elif p.name == "mask":
            ours[p.name], theirs[p.name] = {"match": "a"}, {"a": True, "b": False}
        else:
            ours[p.name], theirs[p.name] = 0.05, optax.constant_schedule(0.05) if p.name == "step_size_fn" else 0.05
    return ours, theirs


def descending(optimizer):
    """As a chain, with a stage that turns the sign if it would be refused without."""
    try:
        single(optimizer)
    except learners.ConfigError as error:
        if "the loss would rise" in str(error):
            return [optimizer, {"name": "scale", "step_size": -1}]
    return [optimizer]


def test_no_optimizer_of_optax_is_missing():
    aliases = {name for name, f in vars(optax).items() if getattr(f, "__module__", "").endswith(".alias")}
    assert len(aliases) > 25
    assert aliases <= {*NAMES}


@sweep("name", NAMES, quick=QUICK)
@jax.numpy_rank_promotion("allow")  # one of optax's own relies on it
def test_equals_plain_optax_beside_another_learner(name):
    ours, theirs = arguments(name)
    chain = descending({"name": name, **ours})
    learner = learners.CompositeLearner(
        {
            "rules": [{"match": "other", "learner": "other"}, {"learner": "main"}],
            "learners": {"main": {"optimizer": chain}, "other": {"optimizer": SGD}},
        }
    )
    tree = random_tree(a=(4, 3), b=(3, 3), other=(2,))
    variables, _ = run(learner, {"params": tree}, 4, value=jnp.float32(1.5))

    tx = getattr(optax if hasattr(optax, name) else optax.contrib, name)(**theirs)
    extra = {"value": jnp.float32(1.5)} if any(word in name for word in ("polyak", "momo", "plateau")) else {}
    if name.startswith(("scale_by_", "trace")):  # it is refused exactly if it climbs
        ones = {"a": jnp.ones((4, 3))}
        change = jax.jit(lambda: tx.update(ones, tx.update(ones, tx.init(ones), ones, **extra)[1], ones, **extra)[0])()
        assert (change["a"].sum() > 0) == (len(chain) == 2)
    tx = optax.chain(tx, optax.scale(-1)) if len(chain) == 2 else tx
    expected, _ = run_optax(tx, {"a": tree["a"], "b": tree["b"]}, 4, **extra)
    assert_close({key: variables["params"][key] for key in "ab"}, expected, 1e-4)

    for dtype in (jnp.float32, jnp.bfloat16):
        variables = {"params": optax.tree.cast(tree, dtype)}
        state = jax.eval_shape(learner.init, variables)
        after = jax.eval_shape(learner.update, variables, state, tree, value=1.5)[:2]
        chex.assert_trees_all_equal_shapes_and_dtypes(after, (variables, state))
        assert not any(x.weak_type for x in jax.tree.leaves((state, after)))


@pytest.mark.parametrize("name", sorted({*registry.REFUSED, *NEED_FUNCTIONS, "lbfgs"}))
def test_what_cannot_work_is_refused_with_a_reason(name):
    with pytest.raises(learners.ConfigError, match="cannot work here|Python function"):
        single({"name": name})


def test_step_supplies_the_loss_and_update_asks_for_it():
    learner, variables = single({"name": "polyak_sgd"}), params(w=2)
    state = learner.init(variables)
    assert learner.step(lambda v, *_: v["params"]["w"] ** 2, variables, state)[0]["params"]["w"] == 1
    assert learner.update(variables, state, {"w": 1.0}, value=jnp.nan)[2]["skipped"] == 1
    with pytest.raises(learners.ConfigError, match="value=loss"):
        learner.update(variables, state, {"w": 1.0})


def test_schedule_free_in_a_chain_gives_its_evaluation_weights():
    chain = [{"name": "clip", "max_delta": 0.5}, {"name": "schedule_free_adamw", "learning_rate": 0.1}]
    learner = learners.CompositeLearner(
        {
            "rules": [{"match": "a", "learner": "a"}, {"learner": "b"}],
            "learners": {"a": {"optimizer": chain}, "b": {"optimizer": SGD}},
        }
    )
    tree = random_tree(a=(5,), b=(2,))
    variables, state = run(learner, {"params": tree}, 8)
    live, opt_state = run_optax(optax.chain(optax.clip(0.5), optax.contrib.schedule_free_adamw(0.1)), tree["a"], 8)
    expected = params(a=optax.contrib.schedule_free_eval_params(opt_state[1], live), b=variables["params"]["b"])
    assert_close(learner.eval_variables(variables, state), expected)


def test_a_registered_optimizer_gets_schedules_and_keywords():
    @learners.register("Tilted")
    def tilted(learning_rate, flavour="plain"):
        def update(grads, state, params=None, *, tilt, **_):
            return jax.tree.map(lambda g: -learning_rate * tilt(g), grads), state

        return optax.GradientTransformationExtraArgs(lambda _: (), update)

    learners.register("halving", lambda start: lambda count: start * 0.5**count)
    learner, variables = (
        single({"name": "tilted", "learning_rate": {"name": "halving", "start": 2}, "flavour": "x"}),
        params(w=0),
    )
    state = learner.init(variables)
    for _ in range(2):
        variables, state, _ = learner.update(variables, state, {"w": 3.0}, tilt=jnp.square)
    assert variables["params"]["w"] == -27
    with pytest.raises(learners.ConfigError, match="built in"):
        learners.register("Adam", tilted)
