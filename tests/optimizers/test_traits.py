import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import learners
from learners.config import registry
from tests.support.helpers import (
    ADAM,
    SGD,
    assert_close,
    assert_identical,
    is_split_as,
    mesh_of,
    params,
    put,
    run,
    single,
)


class Preconditioner(NamedTuple):
    left: optax.Updates
    momentum: optax.Updates
    mean: optax.Params


def shampoo_like():
    def init(params):
        left = jax.tree.map(lambda x: jnp.eye(len(x)), params)
        return Preconditioner(left, optax.tree.zeros_like(params), params)

    def update(grads, state, params):
        left = jax.tree.map(lambda old, g: old + g @ g.T, state.left, grads)
        mean = jax.tree.map(lambda old, x: (old + x) / 2, state.mean, params)
        return jax.tree.map(jnp.negative, grads), Preconditioner(left, grads, mean)

    return optax.GradientTransformation(init, update)


learners.register("undeclared", shampoo_like)
learners.register(
    "declared",
    shampoo_like,
    roles={"left": "factor", "momentum": "moment", "mean": "weights"},
    evaluation_weights="mean",
    wants_matrices=True,
    tracks_weights=False,
)


@pytest.mark.parametrize("shape", [(8, 8), (8, 4)])
@pytest.mark.parametrize(("name", "spec"), [("declared", P()), ("undeclared", P(None, "x"))])
def test_a_factor_never_takes_the_sharding_of_its_kernel(name, spec, shape):
    variables = put({"params": {"w": jnp.ones(shape)}}, mesh_of(x=4, y=2), P("x", "y"))
    (state,) = single({"name": name}).init(variables).learners["main"].optimizer
    assert is_split_as(state.left["w"], spec)
    assert is_split_as(state.momentum["w"], P("x", "y"))


def test_declared_weights_take_state_updates_and_are_evaluated(tmp_path):
    learner, variables = single({"name": "declared"}), params(w=[[8.0]], v=[[0.0]])
    grads = {"w": jnp.full((1, 1), 4.0), "v": jnp.zeros((1, 1))}
    variables, state, _ = learner.update(variables, learner.init(variables), grads)
    variables, state, _ = learner.update(variables, state, grads, state_updates=params(v=[[3.0]]))
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(variables, state)
    for weights in (learner.eval_variables(variables, state), learners.load_variables(tmp_path, variables, slow=True)):
        assert_identical(weights, params(w=[[6.0]], v=[[3.0]]))
    with pytest.raises(learners.ConfigError, match="declared cannot read bias as matrices"):
        learner.init(params(bias=[1.0]))


def test_evaluation_weights_are_found_under_a_family_and_never_guessed(tmp_path, monkeypatch):
    learners.register("member", shampoo_like, family="shampoo", evaluation_weights="mean")
    learner, variables = single({"name": "member"}), params(w=[[8.0]])
    state = learner.init(variables)
    for _ in range(2):
        variables, state, _ = learner.update(variables, state, {"w": jnp.full((1, 1), 4.0)})
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(variables, state)
    for weights in (learner.eval_variables(variables, state), learners.load_variables(tmp_path, variables, slow=True)):
        assert_identical(weights, params(w=[[6.0]]))

    monkeypatch.delitem(registry._registered, "member")  # as in another program
    assert_identical(learners.load_variables(tmp_path, variables, slow=False), params(w=[[0.0]]))
    with pytest.raises(learners.CheckpointError, match="trained with shampoo, which may keep its own weights"):
        learners.load_variables(tmp_path, variables)


def test_declared_traits_act_like_those_of_the_table(tmp_path):
    learners.register("own_adam", lambda: optax.adam(0.1), family="adam")
    learners.register("steering", lambda: optax.sgd(1.0), tracks_weights=True)
    learners.register("needy", lambda: optax.polyak_sgd(), needs_loss=True)
    learners.register("coupled", lambda: optax.sgd(1.0, 0.9), couples_leaves=True)
    variables = params(a=1, b=2)
    with pytest.raises(learners.ConfigError, match="steering keeps its own track"):
        single({"name": "steering"}, {"lookahead": True})
    with pytest.raises(learners.ConfigError, match="needs the loss"):
        run(single({"name": "needy"}), variables, 1)

    for name in ("own_adam", "coupled"):
        with learners.Checkpointer(tmp_path / name, single({"name": name})) as checkpointer:
            checkpointer.save(*run(single({"name": name}), variables, 2))
    restored = learners.Checkpointer(tmp_path / "own_adam", single(ADAM)).restore(variables)
    assert_close(restored.state, run(single(ADAM), variables, 2)[1])
    with pytest.raises(learners.CheckpointError, match="couples its leaves"):
        learners.Checkpointer(tmp_path / "coupled", single({"name": "coupled"})).restore(params(a=1), migrate=True)


@pytest.mark.parametrize(
    ("traits", "message"),
    [
        ({"element_wise": True}, "Did you mean 'elementwise'"),
        ({"stays_finite": "yes"}, "takes a bool"),
        ({"roles": {"mu": "momentum"}}, "Did you mean 'moment'"),
    ],
)
def test_a_mistaken_trait_is_named(traits, message):
    with pytest.raises((TypeError, learners.ConfigError), match=message):
        learners.register("mistaken", optax.identity, **traits)


def test_annotations_decide_what_an_argument_takes():
    @learners.register("annotated")
    def annotated(k: float = 0.5, mask: float = 0.0, rank: "int" = 1, ramp_steps: float = 0, hold_steps=0, period=1):
        return optax.identity()

    def read(**given):
        return dict(
            single({"name": "annotated", **given}, total_steps=200).config.to_dict()["learners"]["main"]["optimizer"]
        )

    given = {"k": 0.25, "mask": 0.5, "rank": 3.0, "ramp_steps": 2.5, "hold_steps": "5%", "period": "1%"}
    assert read(**given) == given | {"name": "annotated", "hold_steps": 10, "period": 2}
    assert read(ramp_steps="5%")["ramp_steps"] == 10
    with pytest.raises(learners.ConfigError, match="rank: expected a whole number"):
        read(rank=0.5)


def test_a_state_can_be_pickled():
    state = single(SGD | {"momentum": 0.9}, {"lookahead": True}).init(params(w=np.arange(3)))
    assert jax.tree.structure(pickle.loads(pickle.dumps(state))) == jax.tree.structure(state)
