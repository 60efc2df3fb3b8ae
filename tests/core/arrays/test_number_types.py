"""Complex and float64 weights."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from jax.sharding import PartitionSpec as P

import learners
from learners.config import registry
from tests.support.every_optimizer import NAMES, QUICK, arguments, descending
from tests.support.helpers import (
    ADAM,
    SGD,
    assert_identical,
    both_meshes,
    is_split_as,
    mesh_of,
    params,
    put,
    single,
    sweep,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


def complex_normal(seed, shape):
    return np.random.default_rng(seed).normal(size=(*shape, 2)).view(np.complex128)[..., 0]


@sweep("name", NAMES, quick=QUICK[:1])
@jax.numpy_rank_promotion("allow")  # one of optax's needs it
def test_an_optimizer_is_right_for_complex128_or_refused_by_name(name, x64):
    """Right: as in optax on conjugated gradients, to the last digits, and the same in any phase."""
    (ours, theirs), w, grads = arguments(name), complex_normal(0, (3, 4)), complex_normal(1, (4, 3, 4))
    chain, turn = descending({"name": name, **ours}), np.exp(0.7j)
    learner, value = single(chain), {"value": 1.0} if registry.traits_of(name).needs_loss else {}
    if registry.traits_of(name).is_real:
        with pytest.raises(learners.ConfigError, match=f"{name} cannot take complex numbers"):
            learner.init({"params": {"a": w}})
        return

    @jax.jit
    def train(w, grads):
        def step(run, grad):
            return learner.update(*run, {"a": grad}, **value)[:2], None

        return jax.lax.scan(step, ({"params": {"a": w}}, learner.init({"params": {"a": w}})), grads)[0][0]["params"][
            "a"
        ]

    tx = optax.chain(registry.OPTIMIZERS[name](**theirs), *[optax.scale(-1)] * (len(chain) - 1))
    tree, update = {"a": jnp.asarray(w)}, jax.jit(tx.update)
    state = tx.init(tree)
    for grad in grads:
        changes, state = update({"a": grad.conj()}, state, tree, **value)
        tree = optax.apply_updates(tree, changes)
    np.testing.assert_allclose(train(w, grads), tree["a"], 1e-12)
    if not registry.traits_of(name).draws_noise and name != "split_real_and_imaginary":
        np.testing.assert_allclose(train(w * turn, grads / turn) / turn, tree["a"], 1e-6)


def test_step_and_update_conjugate_and_as_optax_does_not():
    def loss_fn(variables, *_):
        return abs(variables["params"]["z"] - 1j) ** 2

    learner, variables = single(SGD | {"learning_rate": 0.5}), {"params": {"z": jnp.complex64(3)}}
    state, grads = learner.init(variables), jax.grad(loss_fn)(variables)["params"]
    stepped, _, metrics = learner.step(loss_fn, variables, state)
    changes, _ = learner.as_optax().update(optax.tree.conj(grads), state, variables["params"])
    found = stepped["params"]["z"], learner.update(variables, state, grads)[0]["params"]["z"], 3 + changes["z"]
    np.testing.assert_allclose([*found, metrics["grad_norm"]], [1j, 1j, 1j, 2 * 10**0.5], atol=1e-6)


@both_meshes
def test_complex_state_is_sharded_averaged_and_stored(kind, tmp_path):
    config = {"averages": {"ema": {"decay": 0.5, "dtype": "bfloat16"}}, "constraints": [{"name": "unit_norm"}]}
    learner = single(ADAM, {"lookahead": True}, stacks=[{"match": "z"}], metrics={"per_leaf": True}, **config)
    z = np.complex64(complex_normal(0, (2, 8)))
    variables = put({"params": {"z": z}}, mesh_of(kind, x=8), P(None, "x"))
    variables, state, _ = learner.update(variables, learner.init(variables), variables["params"])
    assert is_split_as(state.averages["ema"].copies["params"]["z"], P(None, "x"))
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(variables, state)
        assert_identical(checkpointer.restore(variables).state, state)
    moved = z - 0.1 * z.conj() / abs(z)
    expected = (z + moved / np.linalg.norm(moved, axis=1, keepdims=True)) / 2
    np.testing.assert_allclose(
        learners.load_variables(tmp_path, variables, average="ema")["params"]["z"], expected, 1e-4
    )
    assert "z/" in str(learner.explain(variables))


@pytest.mark.parametrize(
    ("optimizer", "own", "what"),
    [(ADAM | {"mu_dtype": "float32"}, {}, "a type for its state"), (ADAM, {"state_dtype": "int8"}, "`state_dtype`")],
)
def test_real_types_cannot_hold_complex_state(optimizer, own, what):
    with pytest.raises(learners.ConfigError, match=f"{what},? cannot take complex numbers"):
        single(optimizer, own).init({"params": {"z": jnp.ones((2, 2), jnp.complex64)}})


def test_polyak_reaches_what_optax_reaches(x64):
    learner, variables = single({"name": "polyak_sgd", "f_min": -1}), {"params": {"w": jnp.zeros(())}}

    def step(_, run):
        return learner.step(lambda v, *_: -1 + (v["params"]["w"] - 2) ** 2 / 2, *run)[:2]

    assert abs(jax.lax.fori_loop(0, 60, step, (variables, learner.init(variables)))[0]["params"]["w"] - 2) < 2e-8


@sweep(
    ("schedule", "expected"),
    [
        ({"name": "cosine_decay_schedule", "init_value": 0.1, "decay_steps": 7}, 0.05 * (1 + np.cos(np.pi / 7))),
        ({"name": "linear_schedule", "init_value": 0.1, "end_value": 0, "transition_steps": 7}, 0.6 / 7),
        ({"name": "multi_step", "init_value": 0.1, "factor": 0.3, "milestones": [1]}, 0.03),
        ({"name": "wsd", "peak_value": 0.1, "warmup_steps": 0, "stable_steps": 0, "decay_steps": 7}, 0.6 / 7),
        ({"name": "rsqrt", "peak_value": 0.1, "timescale_steps": 7}, 0.1 / np.sqrt(8 / 7)),
    ],
)
def test_scalars_are_float64(schedule, expected, x64):
    learner = single(SGD | {"learning_rate": {"input": "u", "times": schedule}}, inputs={"u": 1}, skip={"spike": True})
    ts = learners.TrainState.create(apply_fn=None, variables={"params": {"w": jnp.zeros(())}}, learner=learner)
    step = jax.jit(lambda ts, slope: ts.train_step(lambda v, *_: 1e-60 + slope * v["params"]["w"], inputs={"u": 0.1}))
    ts = step(step(ts, 0.0), 1e25)
    found = [ts.params["w"], ts.metrics["loss"], ts.metrics["grad_norm"], ts.metrics["main/learning_rate"]]
    np.testing.assert_allclose(found, [-1e24 * expected, 1e-60, 1e25, expected / 10], 1e-15)


@sweep("config", [{"accumulate": 2, "microbatches": 2}, {"sam": True, "loss_scale": "dynamic"}], quick=[])
def test_leaves_of_all_types_keep_them(config, x64):
    types = "bfloat16", "float32", "float64", "complex64"
    variables = {"params": {name: jnp.ones(2, name) for name in types}}
    rate = {"name": "cosine_decay_schedule", "init_value": 0.1, "decay_steps": 7}
    others = {
        "clip_global_norm": 1,
        "averages": {"ema": {"decay": 0.5, "debias": True}},
        "metrics": {"update_norm": True},
    }
    learner = single(ADAM | {"learning_rate": rate}, {"lookahead": True, "independent_decay": 0.1}, **others, **config)

    def step(_, run):
        return learner.step(
            lambda v, x, _: x.mean() * sum(jnp.sum(abs(w)) for w in v["params"].values()), *run, jnp.ones(2)
        )[:2]

    found, state = jax.lax.fori_loop(0, 4, step, (variables, learner.init(variables)))
    assert state.applied >= 2
    assert all(x.dtype == name and abs(x[0]) < 0.9 for name, x in found["params"].items())


@pytest.mark.slow
def test_float32_scalars_beside_float64_weights_still_open(x64, tmp_path):
    learner = single(ADAM, averages={"ema": {"decay": 0.5}}, skip={"spike": True})
    variables = {"params": {"w": jnp.ones(2)}}
    state = learner.init(variables)
    old = jax.tree.map(lambda x: np.float32(x) if x.dtype == np.float64 and not x.ndim else x, state)
    assert_identical(serialization.from_bytes(state, serialization.to_bytes(old)), state)
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(variables, old)
        assert_identical(checkpointer.restore(variables).state, state)


@pytest.mark.device
def test_float16_gradients_are_stored_before_they_are_measured():
    """A GPU's compiler may drop a cast to float16 and back (openxla/xla 41605), but not across a barrier."""
    learner, variables = single(ADAM), params(w=[0, 0, 0])
    update = jax.jit(lambda grad: learner.update(variables, learner.init(variables), {"w": grad.astype(jnp.float16)}))
    text = update.trace(jnp.ones(3)).lower(lowering_platforms=("cuda",)).as_text()
    assert any("optimization_barrier" in line and "3xf16" in line for line in text.splitlines())
    assert update(jnp.full(3, 1e5))[2]["skipped"] == 1
