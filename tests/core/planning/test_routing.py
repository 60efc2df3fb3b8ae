import json
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen, nnx
from flax.core import FrozenDict

import learners
from tests.support.helpers import ADAM, SGD, assert_close, assert_identical, params, run, single

TREE = {"params": {"a": {"kernel": jnp.ones((2, 2)), "bias": jnp.ones(2)}, "b": {"kernel": jnp.ones((2, 2))}}}
REST = {"learner": "main"}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"rules": [{"match": "a/.*", **REST}]}, r"no rule fits these parameters:\s+b/kernel"),
        ({"rules": [{"match": r"a/\d+/bias", **REST}, REST]}, "If the model is scanned, declare its `stacks`"),
        ({"rules": [{"match": "a/*", **REST}, REST]}, r"Did you mean 'a/\.\*'\?"),
        ({"rules": [{"match": "bias", **REST}, REST]}, r"(?s)only part of a path.*'\.\*/bias'.*Nearest path: a/bias"),
        ({"rules": [{"match": "params/a/bias", **REST}, REST]}, r"do not start with 'params/'.*Did you mean 'a/bias'"),
        ({"rules": [{"match": "a/kernal", **REST}, REST]}, r"(?s)rules\[0\].*Nearest path: a/kernel"),
        ({"rules": [REST, {"match": "a/bias", "update": "none"}]}, r"rules\[1\].*earlier rules already took"),
        ({"rules": [{"ndim": 3, **REST}, REST]}, "also passes `ndim`"),
        ({"rules": [{"match": ".*"}]}, "names no `learner` for a/bias"),
        ({"rules": [{"update": "none"}]}, "learners.main: gets no floating leaf"),
        ({"averages": {"ema": {"decay": 0.9, "match": "c/.*"}}}, "averages.ema: 'c/.*' matches no"),
        ({"lr_scales": [{"match": "c/.*", "scale": 2}]}, r"lr_scales\[0\]"),
        ({"lr_scales": [{"layer_decay": 0.5, "stack_axis": 1}]}, "no axis 1 in a/bias"),
        ({"lr_scales": [{"match": "(?P<layer>a)/.*", "layer_decay": 0.5}]}, "not a number"),
        ({"sharding": {"rules": [{"match": "c", "spec": []}]}}, r"sharding.rules\[0\]"),
        ({"optimizer": {"name": "adamw", "learning_rate": 1, "mask": {"match": "c"}}}, "selector of adamw"),
        ({"optimizer": {"name": "schedule_free_sgd"}, "lr_scales": [{"scale": 2}]}, "schedule_free_sgd"),
    ],
)
def test_a_config_that_does_not_fit_the_model(config, message):
    with pytest.raises(learners.ConfigError, match=message):
        single(**config).init(TREE)


def test_optional_parts_may_get_nothing():
    learner = learners.CompositeLearner(
        {
            "rules": [{"match": "lora", "learner": "spare", "optional": True}, REST],
            "learners": {"main": {"optimizer": SGD}, "spare": {"optimizer": ADAM, "optional": True}},
            "averages": {"ema": {"match": "lora", "decay": 0.5, "optional": True}},
        }
    )
    variables, state, _ = learner.update(TREE, learner.init(TREE), TREE["params"], only=("main", "spare"))
    assert_close(learner.eval_variables(variables, state, average="ema"), jax.tree.map(jnp.zeros_like, TREE))


CONTAINERS = {
    "frozen": FrozenDict,
    "boxed": lambda tree: jax.tree.map(lambda x: linen.Partitioned(x, (None,) * x.ndim), tree),
    "state": lambda tree: nnx.State(jax.tree.map(nnx.Param, tree["params"])),
    "state in a dict": lambda tree: {"params": nnx.State(jax.tree.map(nnx.Param, tree["params"]))},
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_has_the_same_paths_and_comes_back(container):
    variables = CONTAINERS[container](TREE)
    learner = single(rules=[{"match": ".*/kernel", **REST}, {"update": "none"}])
    new, _, _ = learner.update(
        variables, learner.init(variables), variables if container == "state" else variables["params"]
    )
    assert jax.tree.structure(new) == jax.tree.structure(variables)
    assert [float(x.sum()) for x in jax.tree.leaves(new)] == [2, 0, 0]


def test_lists_and_a_key_named_value_are_part_of_the_path():
    variables = {"params": {"blocks": [{"value": jnp.ones(())}, {"value": jnp.ones(())}]}}
    learner = single(rules=[{"match": "blocks/1/value", **REST}, {"update": "none"}])
    new, _, _ = learner.update(variables, learner.init(variables), variables["params"])
    assert new["params"]["blocks"] == [{"value": 1}, {"value": 0}]


def test_a_frozen_leaf_stays_and_has_no_state():
    rules = [{"match": "frozen", "update": "none"}, REST]
    learner = single(
        {"name": "adamw", "learning_rate": 0.1, "weight_decay": 0.5}, rules=rules, averages={"ema": {"decay": 0.5}}
    )
    variables, state = run(learner, params(frozen=[1.0] * 7, w=[1.0, 2.0]), 3)
    assert (variables["params"]["frozen"] == 1).all()
    assert all(x.shape != (7,) for x in jax.tree.leaves(state))
    assert state.learners["main"].optimizer[0][0].mu["frozen"] == optax.MaskedNode()


@pytest.mark.parametrize("frozen", [{"frozen": 4.0}, {"frozen": jnp.nan}, {"frozen": None}, {}])
def test_frozen_gradients_count_nowhere(frozen):
    learner, variables = (
        single(rules=[{"match": "frozen", "update": "none"}, REST], clip_global_norm=1),
        params(w=0, frozen=0),
    )
    new, _, metrics = learner.update(variables, learner.init(variables), {"w": 3.0, **frozen})
    assert (new["params"]["w"], metrics["grad_norm"]) == (-1, 3)


@pytest.mark.parametrize(
    ("whole", "each", "expected"), [(1, None, [-0.6, -0.8]), (None, 1, [-1, -1]), (1, 0.7, [-0.6, -0.7])]
)
def test_global_and_own_clips(whole, each, expected):
    own = {"optimizer": SGD, "clip_global_norm": each}
    rules = [{"match": "a", "learner": "a"}, {"learner": "b"}]
    learner = learners.CompositeLearner({"rules": rules, "learners": {"a": own, "b": own}, "clip_global_norm": whole})
    variables = params(a=0, b=0)
    new, _, metrics = learner.update(variables, learner.init(variables), {"a": 3.0, "b": 4.0})
    assert_close(new, params(a=expected[0], b=expected[1]))
    assert [metrics[name] for name in ("grad_norm", "a/grad_norm", "b/grad_norm", "a/learning_rate")] == [5, 3, 4, 1]


@pytest.mark.parametrize(("update", "expected"), [("all", 3), ("optimizer", 12), ("state", 3), ("none", 5)])
def test_update_types(update, expected):
    rule = {"match": "w", "update": update, **(REST if update in ("all", "optimizer") else {})}
    learner, variables = single(rules=[rule, REST]), params(w=5, other=0)
    new, _, _ = learner.update(variables, learner.init(variables), {"w": -7.0, "other": 0.0}, state_updates=params(w=3))
    assert new["params"]["w"] == expected


def test_a_state_update_is_written_not_added():
    learner, variables = single(), params(w=1e4)
    new, _, _ = learner.update(variables, learner.init(variables), {"w": 1.0}, state_updates=params(w=1e-4))
    assert_identical(new, params(w=1e-4))


def test_statistics_obey_the_first_rule_that_fits():
    variables = params(stem=1, head=1) | {"batch_stats": {"stem": jnp.zeros(()), "other": jnp.zeros(())}}
    learner = single(rules=[{"match": "stem", "update": "none"}, {"match": "head", **REST}])
    written = {"batch_stats": {"stem": 1.0, "other": 1.0}}
    new, _, _ = learner.update(variables, learner.init(variables), {"head": 1.0}, state_updates=written)
    assert new["batch_stats"] == {"stem": 0, "other": 1}


def test_integer_parameters_skip_the_optimizer():
    variables = {"params": {"w": jnp.ones(()), "index": jnp.arange(3)}}
    learner = single(ADAM)
    new, _, _ = learner.step(
        lambda v, *_: v["params"]["w"] * v["params"]["index"].sum(), variables, learner.init(variables)
    )
    assert_close(new, params(index=[0, 1, 2], w=0.9))


def test_axlearns_softmax_figures():
    chain = [{"name": "add_decayed_weights", "weight_decay": 1e-4}, {"name": "sgd", "learning_rate": 0.1}]
    learner, variables = single(chain), params(v=[0, 1, 2, -3])
    new, _, metrics = learner.step(
        lambda v, *_: -jax.nn.log_softmax(v["params"]["v"])[1], variables, learner.init(variables)
    )
    assert_close([metrics["loss"], metrics["grad_norm"]], [1.412078, 1.0093285], 1e-6)
    assert_close(new, params(v=[-0.00896288, 1.0756264, 1.9337528, -3.0004163]), 1e-6)


def test_axlearns_trajectory():
    def arrays(tree):
        return jax.tree.map(jnp.array, tree, is_leaf=lambda x: isinstance(x, list))

    data = json.loads((Path(__file__).parents[2] / "data/axlearn_trajectory.json").read_text())
    learner, variables = learners.CompositeLearner(data["config"]), arrays(data["variables"])
    state = learner.init(variables)
    for step in map(arrays, data["steps"]):
        variables, state, _ = learner.update(variables, state, step["grads"], state_updates=step["state_updates"])
        assert_close(variables, step["expected"])
        ema = learner.eval_variables(variables, state, average="ema")
        assert_close(
            {c: {path: ema[c][path] for path in x} for c, x in step["expected_ema"].items()}, step["expected_ema"]
        )


def test_what_does_not_fit_the_plan_is_named():
    learner, variables = single(), params(a=[1, 2], b=1)
    state, grads = learner.init(variables), variables["params"]
    with pytest.raises(learners.ConfigError, match=r"(?s)c: no such parameter.*b: missing.*a: shape \(\)"):
        learner.update(variables, state, {"a": 1.0, "c": 1.0})
    with pytest.raises(learners.ConfigError, match=r"(?s)a: float32\[3\].*b: missing"):
        learner.update(params(a=[1, 2, 3]), state, grads)
    with pytest.raises(learners.ConfigError, match="batch_stats:mean: no such variable"):
        learner.update(variables, state, grads, state_updates={"batch_stats": {"mean": 1.0}})
    with pytest.raises(learners.ConfigError, match="no collection 'params'"):
        learner.init({"dense": grads})
    with pytest.raises(learners.ConfigError, match="Did you mean 'main'"):
        learner.update(variables, state, grads, only="mian")
    with pytest.raises(TypeError, match="Did you mean 'state_updates'"):
        learner.update(variables, state, grads, state_update=variables)
    with pytest.raises(learners.ConfigError, match="not a tuple"):
        learner.step(lambda *_: (1.0, {}), variables, state)
    with pytest.raises(learners.ConfigError, match="Two leaves"):
        learner.init({"params": {"a/b": 1.0, "a": {"b": 1.0}}})


def test_hyperparameters_come_from_the_learner_not_from_the_state():
    variables = params(w=0)
    state = single(ADAM).init(variables)
    new, _, _ = single(ADAM | {"learning_rate": 0.5}).update(variables, state, {"w": 1.0})
    assert_close(new, params(w=-0.5))
    with pytest.raises(learners.ConfigError, match="keeps other state for: main"):
        single({"name": "adamax", "learning_rate": 0.1}).update(variables, state, {"w": 1.0})


def test_a_dot_matches_a_newline_in_a_name():
    learner = single(rules=[{"match": ".*", "learner": "main"}])
    variables = {"params": {"two\nlines": jnp.ones(())}}
    variables, _, _ = learner.update(variables, learner.init(variables), variables["params"])
    assert variables["params"]["two\nlines"] == 0
