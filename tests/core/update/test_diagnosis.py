"""What the metrics tell about a skipped step, and about scheduled hyperparameters."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import learners
from tests.support.helpers import ADAM, SGD, assert_close, both_meshes, mesh_of, params, put, single, sweep

TWO = {
    "stacks": [{"match": "blocks"}],
    "rules": [
        {"match": "blocks/0/.*", "update": "none"},
        {"match": "blocks/.*", "learner": "body"},
        {"learner": "rest"},
    ],
    "learners": {"body": {"optimizer": ADAM}, "rest": {"optimizer": ADAM}},
}
MODEL = {"params": {"blocks": {"w": jnp.ones((8, 2))}, "head": jnp.ones(2)}}
NOT_FINITE = "The gradient is not finite, or its norm overflows, in "
FALLING = {"name": "linear_schedule", "init_value": 0.9, "end_value": 0.5, "transition_steps": 4}


def grads(value=np.nan, layers=(), head=False):
    own = jnp.ones((8, 2)).at[np.array(layers, int), 1].set(value)
    return {"blocks": {"w": own}, "head": jnp.array([value if head else 1, 1.0])}


def told(learner, variables, *gradients, **keywords):
    state = learner.init(variables)
    for each in gradients:
        variables, state, metrics = learner.update(variables, state, each, **keywords)
    assert not any(map(np.ndim, metrics.values()))
    return learner.explain_skip(json.loads(json.dumps({name: float(x) for name, x in metrics.items()})))


@sweep("more", [{}, {"accumulate": 3}, {"metrics": {"per_leaf": True}}])
def test_it_names_the_layers_whose_gradient_is_not_finite(more):
    learner = learners.CompositeLearner(TWO | more)
    assert told(learner, MODEL, grads(layers=[0])) == "The step was not skipped."
    assert told(learner, MODEL, grads(), grads(layers=[5])) == f"{NOT_FINITE}blocks/5/w of learner 'body'."
    expected = f"{NOT_FINITE}blocks/2/w, blocks/7/w of learner 'body' and in head of learner 'rest'."
    assert told(learner, MODEL, grads(1e30, [2, 7], head=True)) == expected
    expected = f"{NOT_FINITE}blocks/1/w, blocks/2/w, blocks/3/w of learner 'body' and in 5 more."
    assert told(learner, MODEL, grads(np.inf, range(8), head=True)) == expected


def test_a_large_norm_is_blamed_on_the_largest_leaves_of_the_learner_that_spiked():
    learner = learners.CompositeLearner(TWO | {"skip": {"max_norm": 50}})
    assert told(learner, MODEL, grads(100, [3])).endswith("`skip.max_norm`, in blocks/3/w of learner 'body'.")
    learner = learners.CompositeLearner(TWO | {"skip": {"spike": {"warmup_steps": 2}}})
    usual, leap = grads(1000, [3]), grads(1000, [3]) | {"head": jnp.array([9.0, 9])}
    assert told(learner, MODEL, usual, usual, leap) == "There is a spike, in head of learner 'rest'."


@sweep("more", [{}, {"accumulate": 2}])
def test_it_names_a_state_update_but_not_a_mask_that_was_infinite_before(more):
    variables = params(w=0) | {"stats": {"mask": jnp.array(-np.inf), "mean": jnp.zeros(())}}
    written = {"stats": variables["stats"] | {"mean": jnp.array(np.nan)}}
    found = told(single(**more), variables, {"w": jnp.ones(())}, state_updates=written)
    assert found == "A state update is not finite, in stats:mean."


@pytest.mark.slow
def test_it_names_what_a_hook_wrote_and_a_learner_that_failed_as_a_whole():
    ones = {"a": jnp.ones(()), "b": jnp.ones(())}
    found = told(single(), {"params": ones}, ones, after_update=lambda *_: {"params": {"b": jnp.array(np.inf)}})
    assert found == "A state update is not finite, in b of learner 'main'."
    rules = [{"match": "a", "learner": "sound"}, {"learner": "odd"}]
    for odd, expected in (
        (ADAM | {"eps": 0}, "The optimizer's result would not be finite"),
        (ADAM | {"learning_rate": {"input": "rate"}}, "A hyperparameter has a value that the config would refuse"),
    ):
        own = {"sound": {"optimizer": SGD}, "odd": {"optimizer": odd}}
        learner = single(rules=rules, learners=own, inputs={"rate": 1})
        inputs = None if "eps" in odd else {"rate": jnp.array(-1.0)}
        tree = {"a": jnp.ones(()), "b": jnp.array([0, 1.0])}
        assert told(learner, {"params": tree}, tree, inputs=inputs) == f"{expected}, in learner 'odd'."


def test_one_learner_tells_two_models_apart_and_shows_odd_names_as_text():
    learner, metrics = single(), []
    for name in ("actor", "crit\x1bic"):
        variables = params(**{name: 0})
        metrics.append(learner.update(variables, learner.init(variables), {name: jnp.array(np.nan)})[2])
    assert [learner.explain_skip(x).split()[-4] for x in metrics] == ["actor", r"crit\x1bic"]
    with pytest.raises(learners.ConfigError, match="one step of one run"):
        learner.explain_skip(jax.tree.map(lambda *x: jnp.stack(x), *metrics))


@both_meshes
def test_on_a_mesh(kind):
    specs, mesh = {"blocks": {"w": P(None, "x")}, "head": P("x")}, mesh_of(kind, x=2)
    variables = {"params": put(MODEL["params"], mesh, specs)}
    found = told(learners.CompositeLearner(TWO), variables, put(grads(layers=[4]), mesh, specs))
    assert found == f"{NOT_FINITE}blocks/4/w of learner 'body'."


@both_meshes
def test_a_dropped_call_with_leaves_of_one_shape_that_are_split_unlike(kind):
    tree, specs = {name: jnp.ones((2, 2)) for name in "abc"}, {"a": P("x"), "b": P(None, "x"), "c": P("x")}
    tree, spoilt = (put(x, mesh_of(kind, x=2), specs) for x in (tree, tree | {"c": tree["c"] * np.nan}))
    assert told(single(accumulate=2), {"params": tree}, spoilt) == f"{NOT_FINITE}c of learner 'main'."


@sweep("more", [{"accumulate": 2}, {}])
def test_replicas_name_the_same_leaf(more):
    learner, variables = single(**more), params(a=0, b=0)
    update = jax.pmap(lambda g: learner.update(variables, learner.init(variables), g, axis_name="i")[2], "i")
    metrics = jax.device_get(update({"a": np.ones(2, np.float32), "b": np.float32([1, np.nan])}))
    found = [learner.explain_skip({name: x[index] for name, x in metrics.items()}) for index in range(2)]
    assert found == [f"{NOT_FINITE}b of learner 'main'."] * 2


def test_through_a_train_state_and_an_nnx_optimizer():
    learner = single(ADAM | {"b1": FALLING})
    ts = learners.TrainState.create(apply_fn=None, variables=params(a=0, b=0), learner=learner)
    ts = jax.jit(lambda ts: ts.apply_gradients(grads={"a": jnp.ones(()), "b": jnp.array(np.nan)}))(ts)
    assert learner.explain_skip(ts.metrics) == f"{NOT_FINITE}b of learner 'main'."
    assert_close(ts.metrics["main/b1"], 0.9)
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    metrics = learners.Optimizer(model, learner).train_step(model, lambda m, x: m(x).sum(), jnp.full((1, 1), np.inf))
    assert learner.explain_skip(metrics) == f"{NOT_FINITE}kernel of learner 'main'."


def test_scheduled_momenta_and_decays_are_metrics():
    own = {"independent_decay": {"rate": FALLING}, "lookahead": {"momentum": FALLING}}
    averages = {"a": {"decay": FALLING}, "b": {"decay": {"name": "uniform_average"}}, "c": {"decay": 0.5}}
    learner = single({"name": "adamw", "learning_rate": FALLING, "b1": FALLING}, own, averages=averages)
    carry = params(w=0), learner.init(params(w=0))
    for _ in range(3):
        *carry, metrics = learner.update(*carry, {"w": jnp.ones(())})
    names = (
        "main/learning_rate",
        "main/b1",
        "main/independent_decay.rate",
        "main/lookahead.momentum",
        "averages/a/decay",
    )
    expected = dict.fromkeys(names, 0.7) | {"averages/b/decay": 2 / 3, "main/grad_norm": 1}
    assert_close({name: x for name, x in metrics.items() if "/" in name}, expected)


@sweep("level", [2.0, -2.0])
def test_a_watched_loss_may_not_leap(level):
    def reasons(watch):
        learner = single(skip={"spike": {"watch": watch, "warmup_steps": 3, "patience": 2}})
        carry, found = (params(w=0), learner.init(params(w=0))), []
        for rise, gradient in [(0, 1)] * 3 + [(5, 1), (0, 1), (0, 50), (-5, 1), (np.nan, 1)] + [(90, 1)] * 3:
            *carry, metrics = learner.update(*carry, {"w": jnp.float32(gradient)}, value=jnp.float32(level + rise))
            found.append(learner.explain_skip(metrics) if metrics["skipped"] else None)
        return found[3:]

    of_loss, of_norm = (f"There is a spike, in {what} of learner 'main'." for what in ("the loss", "w"))
    nan = "The loss is not finite, in the loss of learner 'main'."
    assert reasons(["grad_norm"]) == [None, None, of_norm, None, None, None, None, None]
    assert reasons(["loss"]) == [of_loss, None, None, None, nan, of_loss, of_loss, None]
    assert reasons(["grad_norm", "loss"]) == [of_loss, None, of_norm, None, nan, of_loss, of_loss, None]


def test_watching_the_loss_needs_it_and_survives_a_resume(tmp_path):
    learner = single(skip={"spike": {"watch": ["loss"], "warmup_steps": 1}})
    variables, state = params(w=0), learner.init(params(w=0))
    with pytest.raises(learners.ConfigError, match="Pass `value=loss`"):
        learner.update(variables, state, {"w": jnp.ones(())})
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(*learner.step(lambda v, *_: 1 + v["params"]["w"], variables, state)[:2])
        restored = checkpointer.restore(variables)
    metrics = learner.step(lambda v, *_: 9 + v["params"]["w"], restored.variables, restored.state)[2]
    assert metrics["skip_reason"] == learners.SkipReason.SPIKE


def test_a_hook_gets_the_count_of_updates_and_the_inputs_if_it_asks():
    def hook(variables, aux, *, step, inputs):
        return {"params": {"w": inputs["gain"] * (step + 1)}}

    learner = single(inputs={"gain": 1})
    carry, found = (params(w=0), learner.init(params(w=0))), []
    for gradient in (1, np.nan, 1):
        *carry, _ = learner.update(*carry, {"w": jnp.float32(gradient)}, after_update=hook, inputs={"gain": 10})
        found.append(carry[0]["params"]["w"])
    assert found == [10, 10, 20]
    own = learner.update(
        *carry, optax.tree.zeros_like(carry[0]["params"]), after_update=lambda v, _, step=0.5: params(w=step)
    )
    assert own[0]["params"]["w"] == 0.5
