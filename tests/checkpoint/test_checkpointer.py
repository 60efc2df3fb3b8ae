import errno
import functools

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import learners
from learners.checkpoint.storage.store import Store
from learners.core.arrays.checksums import checksums
from tests.support.helpers import (
    ADAM,
    assert_close,
    assert_identical,
    both_meshes,
    mesh_of,
    params,
    put,
    random_tree,
    run,
    single,
)
from tests.support.models import NnxNet, X, as_linen, linen_loss, nnx_loss, train_state

RATE = {"name": "cosine_decay_schedule", "init_value": 0.1, "decay_steps": 20}
RICH = {
    "rules": [{"match": "a", "learner": "a"}, {"match": "b", "learner": "b"}, {"update": "none"}],
    "learners": {
        "a": {"optimizer": ADAM | {"learning_rate": RATE}, "lookahead": {"period": 3}, "master_weights": True},
        "b": {
            "optimizer": [{"name": "add_noise", "eta": 0.1, "gamma": 0.5, "key": 0}, {"name": "schedule_free_adamw"}]
        },
    },
    "skip": {"spike": True},
    "averages": {"ema": {"decay": 0.9, "debias": True, "period": 2}},
}
LEARNER = learners.CompositeLearner(RICH)
VARIABLES = {"params": random_tree(b=(8, 8), frozen=(8,)) | {"a": jnp.ones((16, 8), jnp.bfloat16)}}


def saved(directory, steps=(4,), learner=LEARNER, variables=VARIABLES, **options):
    state, done, history = learner.init(variables), 0, {}
    with learners.Checkpointer(directory, learner, **options) as checkpointer:
        for step in steps:
            variables, state = history[step] = run(learner, variables, step - done, state, first=done)
            checkpointer.save(variables, state, extra={"epoch": np.int64(step)})
            done = step
    return history


def restore(directory, learner=LEARNER, like=VARIABLES, **options):
    return learners.Checkpointer(directory, learner).restore(like, **options)


def test_resumed_equals_uninterrupted(tmp_path):
    assert learners.Checkpointer(tmp_path / "new", LEARNER).latest_step is None
    saved(tmp_path)
    restored = restore(tmp_path, like=jax.eval_shape(lambda: VARIABLES))
    assert (restored.extra, restored.report.changed) == ({"epoch": 4}, False)
    assert_identical(run(LEARNER, restored.variables, 5, restored.state, first=4), run(LEARNER, VARIABLES, 9))


def test_new_hyperparameters_apply_to_the_old_moments(tmp_path):
    _, state = saved(tmp_path, learner=single(ADAM), variables=params(w=0))[4]
    chain = [{"name": "clip", "max_delta": 9}, {"name": "adamw", "learning_rate": RATE | {"init_value": 0}}]
    changed = single(chain, clip_global_norm=1)
    restored = restore(tmp_path, changed, params(w=0))
    assert_identical(jax.tree.leaves(restored.state), jax.tree.leaves(state))  # Adam is now the second stage
    assert_identical(run(changed, restored.variables, 1, restored.state)[0], restored.variables)


def test_awkward_trees_and_a_relative_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {
        "params": {
            "a.b": jnp.ones(2),
            "a": {"b": jnp.zeros(2)},
            "ints": {0: jnp.ones(1), 10: jnp.ones(2)},
            "no": jnp.ones((0, 3)),
        },
        "other": {
            "key": jax.random.split(jax.random.key(3, impl="rbg")),
            "flag": jnp.array([True]),
            "f8": jnp.ones(3, jnp.float8_e4m3fn),
            "z": jnp.array([1 + 2j]),
            "nan": jnp.array([-0.0, jnp.nan]),
        },
    }
    learner = single(ADAM, averages={"ema": {"decay": 0.5}})
    expected = saved("relative", learner=learner, variables=variables)[4]
    restored = restore("relative", learner, jax.eval_shape(lambda: variables))
    assert jax.tree.structure(restored.variables) == jax.tree.structure(variables)
    assert_identical((restored.variables, restored.state), expected)


@pytest.mark.slow
def test_saves_queue_up_and_the_state_may_be_donated(tmp_path):
    learner, variables = single(), {"params": {"w": jnp.zeros(2**22)}}
    state, update = learner.init(variables), jax.jit(learner.update, donate_argnums=(0, 1))
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        for _ in range(4):
            checkpointer.save(variables, state)
            variables, state, _ = update(variables, state, {"w": -jnp.ones(2**22)})
        assert checkpointer.steps == [0, 1, 2, 3]
        for step in (1, 2, 3):
            assert (checkpointer.restore(variables, step).variables["params"]["w"] == step).all()


def test_a_step_is_never_overwritten(tmp_path):
    variables, state = saved(tmp_path)[4]
    with learners.Checkpointer(tmp_path, LEARNER) as checkpointer:
        checkpointer.save(variables, state, extra={"epoch": 4})
        with pytest.raises(learners.CheckpointError, match="never overwritten"):
            checkpointer.save(VARIABLES, state)
        with pytest.raises(learners.CheckpointError, match="JSON"):
            checkpointer.save(variables, state, extra={"x": object()})
        with pytest.raises(learners.CheckpointError, match="no step 5"):
            checkpointer.restore(variables, 5)


@both_meshes
@pytest.mark.parametrize("devices", [2, 1])
@pytest.mark.slow
def test_from_eight_devices_onto_fewer(tmp_path, kind, devices):
    config = RICH | {"averages": {"ema": {"decay": 0.9, "offload": True}}, "sharding": {"state_axes": ["x"]}}
    learner = learners.CompositeLearner(config)
    expected = saved(tmp_path, learner=learner, variables=put(VARIABLES, mesh_of(kind, x=4, y=2), P("y")))[4]
    like = put(VARIABLES, mesh_of(kind, x=2), P()) if devices == 2 else VARIABLES
    restored = restore(tmp_path, learner, like)
    assert_identical((restored.variables, restored.state), expected)
    for array, sharding in zip(
        jax.tree.leaves(restored.state), jax.tree.leaves(learner.shardings(like)[1]), strict=True
    ):
        assert array.sharding.is_equivalent_to(sharding, array.ndim)
        assert (array.sharding.num_devices, array.sharding.memory_kind) == (devices, sharding.memory_kind)
    assert run(learner, restored.variables, 1, restored.state)[1].applied == 5


@pytest.mark.slow
def test_linen_and_nnx_restore_each_other(tmp_path):
    class WithKey(learners.TrainState):
        key: jax.Array

    learner = single(ADAM, averages={"ema": {"decay": 0.5}})
    ts = train_state(learner, WithKey, key=jax.random.key(7)).train_step(linen_loss, X)
    model = NnxNet(dropout=0.5)
    optimizer = learners.Optimizer(model, learner)
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(ts)
        again = checkpointer.restore(train_state(learner, WithKey, key=jax.random.key(0))).train_state
        assert_identical(again.train_step(linen_loss, X), ts.train_step(linen_loss, X))

        checkpointer.restore(model, optimizer=optimizer)
        optimizer.update(model, nnx.compat.grad(nnx_loss)(model, X * jnp.nan))
        assert_identical((as_linen(model), optimizer.state.learners), (ts.variables, ts.opt_state.learners))

        checkpointer.save(model, optimizer)
        back, twin = checkpointer.restore(train_state(learner)).train_state, NnxNet(dropout=0.5)
        assert_identical((back.variables, back.opt_state, back.step), (as_linen(model), optimizer.state, jnp.int32(2)))
        checkpointer.restore(twin, optimizer=learners.Optimizer(twin, learner))
        assert_identical(nnx.state(twin), nnx.state(model))
    loaded = learners.load_variables(tmp_path, nnx.eval_shape(NnxNet), average="ema")
    assert_identical(as_linen(loaded), ts.eval_variables(average="ema"))


def test_load_variables_reads_no_optimizer_state(tmp_path, monkeypatch):
    variables, state = saved(tmp_path)[4]
    kinds, read = set(), Store.read
    monkeypatch.setattr(
        Store,
        "read",
        lambda self, step, wishes: kinds.update(w[0].slot.kind for w in wishes) or read(self, step, wishes),
    )
    assert_identical(learners.load_variables(tmp_path, VARIABLES, slow=False), variables)
    assert_identical(
        learners.load_variables(tmp_path, VARIABLES, average="ema"),
        LEARNER.eval_variables(variables, state, average="ema"),
    )
    assert kinds == {"variable", "average", "counter"}
    assert_close(
        learners.load_variables(tmp_path, VARIABLES, slow=True), LEARNER.eval_variables(variables, state), 1e-6
    )
    with pytest.raises(learners.CheckpointError, match="Did you mean 'ema'"):
        learners.load_variables(tmp_path, VARIABLES, average="emma")


@pytest.mark.parametrize(
    ("leaf", "value", "message"),
    [
        ("new", jnp.ones(2), "new"),
        ("frozen", jnp.ones(9), r"frozen: stored as float32\[8\]"),
        ("frozen", jnp.ones(8, jnp.int32), "frozen.* float32"),
    ],
)
def test_a_leaf_that_does_not_fit_is_named(tmp_path, leaf, value, message):
    saved(tmp_path)
    like = {"params": VARIABLES["params"] | {leaf: value}}
    for load in (lambda: restore(tmp_path, like=like), lambda: learners.load_variables(tmp_path, like)):
        with pytest.raises(learners.CheckpointError, match=message):
            load()


def test_another_floating_point_type_is_a_migration_to_restore_and_a_cast_to_load(tmp_path):
    saved(tmp_path)
    narrow = VARIABLES["params"]["frozen"].astype(jnp.bfloat16)
    like = {"params": VARIABLES["params"] | {"frozen": 0 * narrow}}
    with pytest.raises(learners.CheckpointError, match="frozen, cast from float32 to bfloat16"):
        restore(tmp_path, like=like)
    assert_identical(learners.load_variables(tmp_path, like)["params"]["frozen"], narrow)


def test_checksums_see_every_flipped_bit_and_swap_whatever_the_sharding():
    array = np.float32(np.arange(16).reshape(8, 2))
    flips = [(array.view(np.uint32) ^ np.uint32(np.eye(8, 2) * 2**bit)).view(np.float32) for bit in range(32)]
    assert len(set(checksums([array, array[::-1], array[:, ::-1], *flips]))) == 35
    assert checksums([put(array, mesh_of(x=4, y=2), P("x", "y"))]) == checksums([array])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "bool", "complex64", "int4", "float8_e4m3fn"])
def test_the_host_and_the_devices_compute_the_same_checksum(dtype):
    array = jnp.asarray(np.random.default_rng(0).integers(-7, 7, (300, 250))).astype(dtype)
    assert len(set(checksums([np.asfortranarray(array), array, put(array, mesh_of(x=2), P("x"))]))) == 1


def test_a_failed_background_write_surfaces_and_costs_no_old_step(tmp_path, monkeypatch):
    def full_disk(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    saved(tmp_path)
    variables, state = run(LEARNER, VARIABLES, 5)
    with learners.Checkpointer(tmp_path, LEARNER, keep=1) as checkpointer:
        with monkeypatch.context() as patch:
            patch.setattr(ocp.CompositeCheckpointHandler, "finalize", full_disk)
            checkpointer.save(variables, state)
            with pytest.raises(learners.CheckpointError, match="No space left"):
                checkpointer.wait()
        assert checkpointer.steps == [4]
        checkpointer.save(variables, state)
    assert [path.name for path in tmp_path.iterdir()] == ["5"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("keep", value) for value in (1.0, "3", True, 0)),
        *(("keep_every", value) for value in (2.5, 0)),
        *(("keep_best", value) for value in (True, "max:")),
        *(("timeout", value) for value in ("1", 0, float("nan"))),
        ("frozen", True),
        ("learner", "default"),
        ("directory", None),
    ],
)
def test_a_wrong_argument_is_named_at_once(tmp_path, name, value):
    with pytest.raises(learners.CheckpointError, match=f"`{name}` must"):
        learners.Checkpointer(**{"directory": tmp_path, "learner": LEARNER, name: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": "1"}, "`step` must be an integer"),
        ({"step": 1.0}, "`step` must be an integer"),
        ({"step": -1}, "`step` must be at least 0"),
        ({"metrics": 2.1}, "`metrics` must map"),
        ({"metrics": {"loss": np.ones(2)}}, "'loss' is an array"),
        ({"metrics": {"loss": "2"}}, "'loss' is '2'"),
        ({"extra": {"a": [np.array(["x"])]}}, r"`extra\['a'\]\[0\]` is an array of <U1"),
        ({"extra": {1: 2}}, "key 1 would come back as text"),
    ],
)
def test_a_wrong_save_is_refused_before_anything_is_written(tmp_path, options, message):
    checkpointer = learners.Checkpointer(tmp_path / "run", LEARNER)
    calls = [functools.partial(checkpointer.save, VARIABLES, LEARNER.init(VARIABLES))]
    if "step" in options:
        calls += [
            functools.partial(f, VARIABLES)
            for f in (checkpointer.restore, functools.partial(learners.load_variables, tmp_path))
        ]
    for call in calls:
        with pytest.raises(learners.CheckpointError, match=message):
            call(**options)
    assert not (tmp_path / "run").exists()


def test_an_abstract_nnx_model_is_restored_in_place(tmp_path):
    learner, model = single(ADAM), NnxNet()
    optimizer = learners.Optimizer(model, learner)
    optimizer.train_step(model, nnx_loss, X)
    model.seen = nnx.Intermediate(X)
    bare, whole = nnx.eval_shape(NnxNet), nnx.eval_shape(NnxNet)
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(model, optimizer)
        checkpointer.restore(bare)
        checkpointer.restore(whole, optimizer=(again := learners.Optimizer(whole, learner)))
    assert_identical(again.state, optimizer.state)
    for restored in (bare, whole, learners.load_variables(tmp_path, model)):
        assert_identical(as_linen(restored), as_linen(model))


@pytest.mark.parametrize("depth", [5000, None])
def test_an_extra_that_is_nested_without_end_is_refused(depth, tmp_path):
    nested = []
    for _ in range(depth or 0):
        nested = [nested]
    nested.append(0 if depth else nested)
    with pytest.raises(learners.CheckpointError, match=r"`extra\['x'\]` is nested more than 100 deep"):
        learners.Checkpointer(tmp_path, single()).save(params(w=0), single().init(params(w=0)), extra={"x": nested})
