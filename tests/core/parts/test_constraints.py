import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import learners
from tests.support.helpers import (
    SGD,
    assert_close,
    assert_identical,
    both_meshes,
    is_split_as,
    mesh_of,
    params,
    put,
    random_like,
    random_tree,
    run,
    run_optax,
    single,
    sweep,
)
from tests.support.models import X
from tests.support.twins import FROZEN, assert_twins, config

W = random_tree(w=(4, 6, 2))
CLIP = {"name": "clip", "min": -0.5, "max": 0.25}
UNIT = {"name": "unit_norm"}


def lengths(x, axis):
    return np.sqrt(np.sum(np.square(x), axis, keepdims=True))


@pytest.mark.parametrize(
    ("constraints", "by_hand"),
    [
        ([CLIP], lambda x: np.clip(x, -0.5, 0.25)),
        ([{"name": "clip", "min": 0}], lambda x: np.maximum(x, 0)),
        ([UNIT], lambda x: x / lengths(x, None)),
        ([UNIT | {"axis": 1, "norm": 3}], lambda x: 3 * x / lengths(x, 1)),
        ([UNIT | {"axis": [0, -1]}], lambda x: x / lengths(x, (0, 2))),
        ([{"name": "max_norm", "axis": 0, "norm": 3}], lambda x: x * np.minimum(1, 3 / lengths(x, 0))),
        ([CLIP, UNIT], lambda x: np.clip(x, -0.5, 0.25) / lengths(np.clip(x, -0.5, 0.25), None)),
    ],
)
def test_equals_numpy(constraints, by_hand):
    learner, expected = single(constraints=constraints), np.asarray(W["w"])
    for step in range(3):
        expected = by_hand(expected - random_like(W, step + 1)["w"])
    assert_close(run(learner, {"params": W}, 3)[0]["params"]["w"], expected)
    assert learners.load_config(learner.config.to_dict()) == learner.config


def test_a_vector_of_zeros_stays_and_has_a_finite_derivative():
    learner = single(constraints=[UNIT | {"axis": 1}])

    def after(w):
        variables = {"params": {"w": w}}
        return learner.update(variables, learner.init(variables), {"w": jnp.zeros_like(w)})[0]["params"]["w"]

    w = jnp.array([[0.0, 0.0], [3.0, 4.0]])
    assert_close(after(w), jnp.array([[0, 0], [0.6, 0.8]]))
    assert np.isfinite(jax.grad(lambda w: after(w).sum())(w)).all()


def test_only_leaves_whose_learner_has_run_are_constrained():
    rules = [{"match": "frozen", "update": "none"}, {"learner": "main"}]
    learner, variables = single(SGD, {"start_step": 1}, rules=rules, constraints=[CLIP]), params(w=9, frozen=9)
    assert_identical(run(learner, variables, 1)[0], variables)
    assert_identical(run(learner, variables, 2)[0], params(w=0.25, frozen=9))


@pytest.mark.parametrize("sync", [True, False])
def test_slow_weights_master_weights_and_averages_agree(sync):
    own = {"lookahead": {"period": 2, "sync": sync}, "master_weights": True, "offload": True}
    learner = single(SGD, own, constraints=[UNIT], averages={"copy": {"decay": 0}})
    variables, state = run(learner, {"params": optax.tree.cast(W, jnp.bfloat16)}, 2)
    own = state.learners["main"]
    assert_close([lengths(np.asarray(x["w"]), None).item() for x in (own.master, own.slow)], [1.0, 1.0])
    assert np.array_equal(own.master["w"], own.slow["w"]) == sync
    assert_identical(state.averages["copy"].copies["params"], own.master)
    assert_identical(variables["params"]["w"], np.asarray(own.master["w"]).astype(jnp.bfloat16))


@both_meshes
def test_a_split_axis_is_measured_whole(kind):
    learner = single(constraints=[UNIT | {"axis": 0}], sharding={"state_axes": "y"})
    found = run(learner, put({"params": W}, mesh_of(kind, x=4, y=2), {"params": {"w": P("x")}}), 2)[0]
    assert_close(found, run(learner, {"params": W}, 2)[0])
    assert is_split_as(found["params"]["w"], P("x"))


def test_layers_of_a_stack_are_constrained_one_by_one():
    constraints = [UNIT | {"match": "layers/[12]/kernel", "axis": 0}, {"name": "max_norm", "match": ".*/scale"}]
    own = {"independent_decay": {"match": "layers/[23]/.*", "rate": 0.1}}
    assert_twins(config(own=own, rules=[FROZEN], constraints=constraints), axis=1)


def test_as_optax_gives_the_constrained_weights():
    learner = single(constraints=[CLIP])
    assert_close(run_optax(learner.as_optax(), W, 2)[0], run(learner, {"params": W}, 2)[0]["params"])


def test_a_registered_constraint_is_applied_and_checked():
    @learners.register("logarithm")
    def logarithm(offset: float = 0.0):
        return lambda weights: jnp.log(weights + offset)

    learner = single(constraints=[{"name": "logarithm", "offset": 1}])
    state = learner.init(params(w=1))
    assert_close(learner.update(params(w=1), state, {"w": -1.0})[0], params(w=np.log(3)))
    assert learner.update(params(w=1), state, {"w": 5.0})[2]["skip_reason"] == learners.SkipReason.RESULT


@pytest.mark.parametrize(
    ("optimizer", "constraint", "message"),
    [
        (SGD, {"name": "unit_nrom"}, "Did you mean 'unit_norm'"),
        (SGD, {"name": "adam"}, "'adam' is no constraint"),
        (SGD, {"name": "clip"}, "needs `min`, `max` or both"),
        (SGD, {"name": "clip", "min": 1, "max": 0}, r"constraints\[0\].min: 1 lies above"),
        (SGD, UNIT | {"norm": 0}, "norm: must lie in"),
        (SGD, UNIT | {"axes": 0}, "Did you mean 'axis'"),
        (SGD, UNIT | {"axis": 3}, r"cannot act on w, of shape \(4, 6, 2\): it has no axis 3"),
        (SGD, UNIT | {"match": "v"}, "matches no trainable leaf"),
        ({"name": "schedule_free_sgd"}, UNIT, "keeps its own track of the weights"),
    ],
)
def test_mistakes_name_their_cause(optimizer, constraint, message):
    with pytest.raises(learners.ConfigError, match=message):
        single(optimizer, constraints=[constraint]).init({"params": W})


class Layer(nnx.Module):
    def __init__(self, normalises):
        self.normalises, self.kernel = normalises, nnx.Param(jnp.ones((2, 4, 4)))

    def __call__(self, x):
        if self.normalises:
            self.kernel[...] = self.kernel[...] / jnp.linalg.norm(self.kernel[...])
        return x @ self.kernel[...]


TRANSFORMS = {
    "plain": lambda layer, x: layer(x),
    "scan": nnx.scan(nnx.remat(lambda layer, x: layer(x)), in_axes=(0, nnx.Carry), out_axes=nnx.Carry),
    "vmap": nnx.jit(nnx.vmap(lambda layer, x: layer(x), in_axes=(0, None), out_axes=1)),
    "cond": lambda layer, x: nnx.cond(x.sum() > 0, lambda m: m(x), lambda m: 2 * m(x), layer),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_nnx_refuses_a_change_in_place_but_not_a_transform(name):
    def step(layer):
        optimizer = learners.Optimizer(layer, single())
        nnx.eval_shape(lambda m, o: o.train_step(m, lambda m, x: TRANSFORMS[name](m, x).sum(), X), layer, optimizer)

    step(Layer(normalises=False))
    with pytest.raises(learners.ConfigError, match="changes kernel in place.*`constraints`"):
        step(Layer(normalises=True))


def test_a_change_in_place_is_refused_outside_jit_too_and_a_rule_may_drop_it():
    def branching(layer, x):
        return layer(x).sum() if layer.kernel[0, 0, 0] > 0 else 0.0

    layer = Layer(normalises=True)
    with pytest.raises(learners.ConfigError, match="say `update: optimizer`"):
        learners.Optimizer(layer, single()).train_step(layer, branching, X)
    dropping = single(rules=[{"learner": "main", "update": "optimizer"}])
    learners.Optimizer(layer, dropping).train_step(layer, branching, 0 * X)
    assert (layer.kernel[...] == 1).all()


@sweep("own", [{}, {"rounding": "nearest"}, {"master_weights": True, "lookahead": {"period": 2}}], ids=str)
@sweep(("dtype", "bound", "stored"), [(jnp.bfloat16, 0.999, 1 - 2**-8), (jnp.float16, 0.9999, 1 - 2**-11)])
def test_a_clip_holds_in_the_stored_type(dtype, bound, stored, own):
    learner = single(SGD, own, constraints=[{"name": "clip", "min": -bound, "max": bound}])
    variables, grads = {"params": {"w": jnp.zeros((2, 64), dtype)}}, {"w": jnp.ones((2, 64)).at[0].set(-1)}

    def step(carry, _):
        variables, state, _ = learner.update(*carry, grads)
        return (variables, state), variables["params"]["w"]

    weights = np.float64(jax.lax.scan(step, (variables, learner.init(variables)), length=31)[1])
    assert (weights.min(), weights.max(), weights[-1, 0, 0]) == (-stored, stored, stored)


@pytest.mark.parametrize(("dtype", "expected"), [("float8_e4m3fn", 0.28125), ("float8_e5m2", 0.25)])
def test_a_float8_leaf_is_clipped_to_the_last_number_inside_its_bound(dtype, expected):
    learner = single(constraints=[{"name": "clip", "min": -1e6, "max": 0.3}])
    variables = {"params": {"w": jnp.ones(2, dtype)}}
    variables, _, _ = learner.update(variables, learner.init(variables), {"w": jnp.full(2, 0.1)})
    assert np.float32(variables["params"]["w"]).tolist() == [expected] * 2
