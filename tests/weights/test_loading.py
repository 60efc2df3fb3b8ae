import json
import tracemalloc

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState
from jax.sharding import PartitionSpec as P
from safetensors.numpy import save_file

import learners
from tests.support import twins
from tests.support.helpers import ADAM, assert_identical, is_split_as, mesh_of, params, put, random_tree, single
from tests.support.models import NnxNet, as_linen, train_state
from tests.support.weights import abstract, write_raw

TREE = {"params": {"dense": random_tree(kernel=(8, 4), bias=(4,))}}
NAMED = {f"dense.{name}": np.asarray(x) for name, x in TREE["params"]["dense"].items()}


def write_shards(folder):
    for name, array in NAMED.items():
        save_file({name: array}, folder / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in NAMED}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize("source", ["", "model.safetensors.index.json", "consolidated.safetensors"])
def test_a_folder_an_index_and_a_file_go_into_shards(source, tmp_path):
    write_shards(tmp_path)
    save_file(NAMED, tmp_path / "consolidated.safetensors")
    loaded = learners.load_variables(tmp_path / source, abstract(TREE, mesh_of(x=4, y=2), P("x")))
    assert_identical(loaded, TREE)
    assert is_split_as(loaded["params"]["dense"]["kernel"], P("x"))


def test_explain_counts_by_the_index_and_leaves_out_running_statistics(command, tmp_path):
    def parameters(source):
        return json.loads(command(f"explain lookahead --weights {source} --json"))["parameters"]

    write_shards(tmp_path)
    save_file(NAMED, tmp_path / "consolidated.safetensors")
    assert parameters(".") == 36
    (tmp_path / "dense.bias.safetensors").unlink()
    assert "missing: dense.bias.safetensors" in command("explain default --weights .", status=2)
    (tmp_path / "model.safetensors.index.json").unlink()
    assert "hold dense.kernel" in command("explain default --weights .", status=2)
    statistics = {
        "bn.running_mean": np.ones(4),
        "bn.running_var": np.ones(4),
        "bn.num_batches_tracked": np.ones((), int),
    }
    save_file(NAMED | statistics | {"rotary": np.ones(2, np.complex64)}, "resnet.safetensors")
    assert parameters("resnet.safetensors") == 36


@pytest.mark.parametrize(
    ("code", "data", "expected"),
    [
        ("F8_E8M0", [127, 129], [1, 4]),
        ("F8_E4M3FNUZ", [0x40, 0xC8], [1, -2]),
        ("F8_E4M3", [0x38, 0xC0], [1, -2]),
        ("F4", [0xC2], [1, -2]),
        ("BF16", [0x80, 0x3F, 0, 0xC0], [1, -2]),
    ],
)
def test_narrow_types(code, data, expected, tmp_path, command):
    write_raw(tmp_path / "w.safetensors", bytes(data), dtype=code, shape=[2])
    assert_identical(learners.load_variables(tmp_path, params(w=[0, 0])), params(w=expected))
    assert json.loads(command("explain lookahead --weights w.safetensors --json"))["parameters"] == 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        *(
            ({"dtype": "F32", "shape": shape}, "damaged safetensors header: w.shape")
            for shape in ([-1, 4], [1.5], "ab")
        ),
        ({"dtype": "Q3", "shape": [2]}, "w.dtype: expected .* got 'Q3'"),
        ({"dtype": "F8_E5M2", "shape": [2], "data_offsets": [-2, 0]}, "w.data_offsets"),
        ({"dtype": "F32", "shape": [2]}, "cut short or damaged"),
        ({"dtype": "F8_E5M2", "shape": [2]}, "cut short"),
    ],
)
def test_damaged_files(fields, message, tmp_path):
    write_raw(tmp_path / "w.safetensors", **fields)
    with pytest.raises(learners.CheckpointError, match=message):
        learners.load_variables(tmp_path, params(w=[0, 0]))


def test_all_that_does_not_fit_is_listed_unless_allowed(tmp_path):
    stored = {"body": np.ones(2, np.float32), "head": np.ones(9, np.float32), "pooler": np.ones(1, np.float32)}
    save_file(stored, tmp_path / "w.safetensors")
    like = params(body=[0, 0], head=[5, 5], lora=[7])
    with pytest.raises(
        learners.CheckpointError, match=r"(?s)head: stored as float32\[9\].*lora: missing.*pooler: left over"
    ):
        learners.load_variables(tmp_path, like)
    with pytest.raises(learners.CheckpointError, match="lora: missing"):
        learners.load_variables(tmp_path, like, allow_missing="head", allow_unused=True)
    for options in ({"allow_unused": ["pool.*"]}, {"rename": {"pooler": None}}):
        loaded = learners.load_variables(tmp_path, like, allow_missing="head|lora", **options)
        assert_identical(loaded, params(body=[1, 1], head=[5, 5], lora=[7]))
    loaded = learners.load_variables(tmp_path, abstract(like), allow_missing=True, allow_unused=True)["params"]
    assert (loaded["body"].tolist(), loaded["lora"]) == ([1, 1], jax.ShapeDtypeStruct((1,), jnp.float32))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename": {"dense/.*": "same"}}, "Both .* would fill same"),
        ({"rename": {"nothing": "x"}}, "matches no whole path"),
        ({"transform": lambda path, array: None}, "must return an array"),
        ({"average": "ema"}, "has no averages"),
        ({"step": 3}, "no steps"),
    ],
)
def test_mistakes(options, message, tmp_path):
    save_file(NAMED, tmp_path / "w.safetensors")
    with pytest.raises(learners.CheckpointError, match=message):
        learners.load_variables(tmp_path, TREE, **options)


def test_a_cast_never_overflows_silently(tmp_path):
    save_file({"w": np.float32([1e5])}, tmp_path / "w.safetensors")
    with pytest.raises(learners.CheckpointError, match="beyond the range of float16"):
        learners.load_variables(tmp_path, {"params": {"w": jnp.zeros(1, jnp.float16)}})


def as_pytorch(tree):
    layers = tree["params"]["layers"]
    return {f"model.layers.{n}.{name}": np.array(x.T, order="C") for n in layers for name, x in layers[n].items()}


FROM_PYTORCH = {"rename": lambda path: path.removeprefix("model/"), "transform": lambda path, array: array.T}


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("spec", [P(), P("x"), P(None, "x")])
def test_layers_fill_a_stack(axis, spec, tmp_path):
    unrolled = twins.unrolled(12, {"kernel": (12, 6), "scale": (8,)})
    unrolled["params"].pop("head")
    save_file(as_pytorch(unrolled), tmp_path / "w.safetensors")
    expected = twins.stack_all(unrolled, axis)
    # The kernel alone leaves the axis open, and the scale settles it.
    assert_identical(
        learners.load_variables(tmp_path, abstract(expected, mesh_of(x=4), spec), **FROM_PYTORCH), expected
    )


def test_a_stack_whose_axis_is_open_and_one_of_another_depth(tmp_path):
    unrolled = twins.unrolled(4, {"kernel": (4, 6)})
    save_file(as_pytorch(unrolled), tmp_path / "w.safetensors")
    stack = twins.stack_all(unrolled, 1)["params"]["layers"]["kernel"]

    def load(kernel, **options):
        like = put({"params": {"layers": {"kernel": kernel}}}, mesh_of(x=2), P("x"))
        return learners.load_variables(tmp_path, like, **FROM_PYTORCH, **options)["params"]["layers"]["kernel"]

    with pytest.raises(learners.CheckpointError, match=r"any of the axes \[0, 1\]"):
        load(stack)
    stacks = [{"match": "layers", "axis": 1}]
    assert_identical(load(0 * stack, stacks=stacks), stack)
    with pytest.raises(learners.CheckpointError, match="layers/3/kernel: left over"):
        load(stack[:, :3], stacks=stacks)
    with pytest.raises(learners.CheckpointError, match="layers/4/kernel: missing"):
        load(jnp.ones((4, 5, 6)), stacks=stacks)
    deeper = load(jnp.ones((4, 5, 6)), stacks=stacks, allow_missing="layers/4/.*")
    assert_identical(deeper, jnp.concatenate([stack, jnp.ones((4, 1, 6))], axis=1))


def test_the_host_holds_one_leaf_at_a_time(tmp_path):
    stored = {f"w{index}": np.ones((512, 512), ml_dtypes.bfloat16) for index in range(32)}
    save_file(stored, tmp_path / "w.safetensors")
    like = abstract({"params": stored}, mesh_of(x=8), P("x"))
    put_on_device, sizes = jax.make_array_from_callback, []

    def copying(*arguments):  # as an accelerator does; a CPU device may keep the NumPy array itself
        array = put_on_device(*arguments)
        sizes.append(tracemalloc.get_traced_memory()[1])
        return array.copy().block_until_ready()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "make_array_from_callback", copying)
        learners.load_variables(tmp_path, like)
        tracemalloc.start()
        learners.load_variables(tmp_path, like, transform=lambda path, array: array.T)
        tracemalloc.stop()
    assert 2**19 <= max(sizes) < 6 * 2**19  # of 32 leaves


def flax_state(variables, params=None):
    return TrainState.create(apply_fn=None, params=params or variables["params"], tx=optax.adam(1.0))


def with_manager(folder, args, **options):
    with ocp.CheckpointManager(folder, **options) as manager:
        manager.save(10, args=args)


def with_checkpointer(folder, tree, **options):
    with ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)) as checkpointer:
        checkpointer.save(folder, tree)


def boxed(tree):
    return jax.tree.map(lambda x: linen.Partitioned(x, (None,) * x.ndim), tree)


LAYOUTS = {
    "variables": lambda folder: with_checkpointer(folder, TREE),
    "bare params, zarr3, no OCDBT": lambda folder: with_checkpointer(
        folder, TREE["params"], use_zarr3=True, use_ocdbt=False
    ),
    "boxed TrainState": lambda folder: with_manager(folder, ocp.args.StandardSave(flax_state(boxed(TREE)))),
    "Flax's guide": lambda folder: with_checkpointer(
        folder, {"model": flax_state(TREE), "config": {"name": "x", "n": 3}}
    ),
    "MaxText": lambda folder: with_manager(
        folder, ocp.args.Composite(items=ocp.args.PyTreeSave(flax_state(TREE, TREE)))
    ),
    "legacy steps": lambda folder: with_checkpointer(folder / "checkpoint_7", flax_state(TREE)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_plain_orbax(layout, tmp_path, command):
    LAYOUTS[layout](tmp_path / "run")
    loaded = learners.load_variables(tmp_path / "run", abstract(TREE, mesh_of(x=4), P("x")))
    assert_identical(loaded, TREE)
    assert json.loads(command("explain lookahead --checkpoint run --json"))["parameters"] == 36


def test_plain_orbax_on_a_disk_or_in_a_bucket(place):
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(f"{place.root}/7", TREE)
    assert_identical(learners.load_variables(place.root, abstract(TREE, mesh_of(x=4), P("x"))), TREE)


def test_plain_orbax_steps_and_damage(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (2, 10):
            manager.save(step, args=ocp.args.StandardSave(params(w=[step])))
    for source, step, expected in (("", None, 10), ("", 2, 2), ("2", None, 2), ("2/default", None, 2)):
        assert_identical(learners.load_variables(tmp_path / source, params(w=[0]), step=step), params(w=[expected]))
    with pytest.raises(learners.CheckpointError, match="no step 3 .* 2, 10"):
        learners.load_variables(tmp_path, params(w=[0]), step=3)
    (tmp_path / "10/default/manifest.ocdbt").write_bytes(b"x")
    with pytest.raises(learners.CheckpointError, match="cannot be read"):
        learners.load_variables(tmp_path, params(w=[0]))


def test_plain_orbax_with_statistics_from_nnx_and_from_our_train_state(tmp_path):
    model = NnxNet()
    nnx.update(model, jax.tree.map(lambda x: x + 1, nnx.state(model, nnx.Any(nnx.Param, nnx.BatchStat))))
    optimizer = nnx.Optimizer(model, optax.adam(1.0), wrt=nnx.Param)
    with_checkpointer(tmp_path / "nnx", {"model": nnx.state(model), "optimizer": nnx.state(optimizer)})
    assert_identical(as_linen(learners.load_variables(tmp_path / "nnx", NnxNet())), as_linen(model))
    ours = train_state(single(ADAM))
    with_checkpointer(tmp_path / "ours", ours)
    assert_identical(learners.load_variables(tmp_path / "ours", abstract(ours.variables)), ours.variables)


def test_our_checkpoint_is_renamed_and_stacked(tmp_path):
    recipe = twins.config(averages={"ema": {"decay": 0.5}})
    learner = learners.CompositeLearner(recipe)
    variables, state, _ = twins.train(learner, twins.unrolled(), 2)
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(variables, state)
    expected = twins.stack_all(learner.eval_variables(variables, state, average="ema"))
    assert_identical(learners.load_variables(tmp_path, abstract(expected), average="ema"), expected)
    like = params(out=np.zeros((6, 8)))
    renamed = learners.load_variables(tmp_path, like, rename={"head": "out"}, allow_unused="layers/.*")
    assert_identical(renamed, params(out=variables["params"]["head"]))


def test_nothing_is_guessed(tmp_path):
    with_checkpointer(tmp_path / "two", {"student": flax_state(TREE), "reference": jax.tree.map(jnp.sin, TREE)})
    with pytest.raises(learners.CheckpointError, match="reference/params/dense/bias: left over"):
        learners.load_variables(tmp_path / "two", TREE)
    assert_identical(
        learners.load_variables(tmp_path / "two", TREE, rename={"student/params/(.*)": r"\1", ".*": None}), TREE
    )

    for name in ("checkpoint_10", "disc_20"):
        with_checkpointer(tmp_path / "gan" / name, TREE)
    with pytest.raises(learners.CheckpointError, match="several models: checkpoint_10, disc_20"):
        learners.load_variables(tmp_path / "gan", TREE)

    save_file(
        {f"stages.{s}.{b}.w": np.float32([10 * s + b]) for s in (0, 1) for b in (0, 1)}, tmp_path / "w.safetensors"
    )
    expected = params(**{"stages/0/w": [[0], [1]], "stages/1/w": [[10], [11]]})
    with pytest.raises(learners.CheckpointError, match="Say which is the stack"):
        learners.load_variables(tmp_path, expected)
    assert_identical(learners.load_variables(tmp_path, abstract(expected), stacks=[{"match": r"stages/\d"}]), expected)
    with pytest.raises(learners.CheckpointError, match="None of the stored weights fits"):
        learners.load_variables(tmp_path, TREE, allow_missing=True, allow_unused=True)


@pytest.mark.slow
def test_an_abstract_model_with_dropout_evaluates_but_needs_a_seed_to_train(tmp_path):
    def make():
        return nnx.Sequential(nnx.Linear(2, 64, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(dropout=1)))

    def load():
        return learners.load_variables(tmp_path / "m.safetensors", nnx.eval_shape(make))

    def forward(model):
        return model(jnp.ones((1, 2)))

    learners.export_variables(tmp_path / "m.safetensors", make())
    for call in (forward, nnx.jit(forward), jax.jit(forward)):
        with pytest.raises(learners.ConfigError, match="nnx.reseed"):
            call(load())
    model, expected = load(), make()
    model.eval()
    assert_identical(nnx.jit(forward)(model), forward(expected.layers[0]))
    model.train()
    for each in (model, expected):
        nnx.reseed(each, dropout=7)
    assert_identical(nnx.jit(forward)(model), forward(expected))

    learner, resumed = single(), load()
    with learners.Checkpointer(tmp_path / "early", learner) as checkpointer:  # saved before it was seeded
        checkpointer.save(resumed, learners.Optimizer(resumed, learner))
        checkpointer.restore(seeded := make(), optimizer=learners.Optimizer(seeded, learner))
    for each in (seeded, learners.load_variables(tmp_path / "early", make())):
        with pytest.raises(learners.ConfigError, match="nnx.reseed"):
            forward(each)
    with learners.Checkpointer(tmp_path / "run", learner) as checkpointer:
        checkpointer.save(model, learners.Optimizer(model, learner))
        checkpointer.restore(resumed, optimizer=learners.Optimizer(resumed, learner))
    assert_identical(forward(resumed), forward(expected))


def test_a_model_that_is_loaded_and_seeded_under_jit_trains(tmp_path):
    def make():
        return nnx.Sequential(nnx.Linear(2, 64, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))

    def init(key):  # as a task's
        model = learners.load_variables(tmp_path, nnx.eval_shape(make))
        nnx.reseed(model, default=key)
        return model

    learners.export_variables(tmp_path / "m.safetensors", make())
    assert set(np.unique(jax.jit(init)(jax.random.key(0)).layers[1](jnp.ones(64)))) == {0, 2}


@pytest.mark.parametrize("average", [None, "ema"])
def test_a_stored_stack_fills_unrolled_layers(average, tmp_path):
    learner = twins.with_stacks(twins.config(averages={"ema": {"decay": 0.5, "match": "layers/[12]/.*"}}))
    variables, state, _ = twins.train(learner, twins.stack_all(twins.unrolled()), 2, axis=0)
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(variables, state)
    loaded = learners.load_variables(tmp_path, abstract(twins.unrolled()), average=average)
    assert_identical(twins.stack_all(loaded), learner.eval_variables(variables, state, average=average))


def test_an_optional_stack_names_one_that_another_format_holds(tmp_path):
    layers = twins.stack(twins.unrolled()["params"], axis=1)["layers"]
    save_file({f"layers.{name}": np.ascontiguousarray(x) for name, x in layers.items()}, tmp_path / "model.safetensors")
    wanted = {"params": {"layers": twins.unrolled()["params"]["layers"]}}
    stacks = [{"match": "layers", "axis": 1, "optional": True}]
    assert_identical(learners.load_variables(tmp_path, abstract(wanted), stacks=stacks), wanted)


@pytest.mark.parametrize("depth", [2, 6])
def test_a_stack_of_another_depth_has_another_shape(depth, tmp_path):
    learner, variables = twins.with_stacks(twins.config()), twins.stack_all(twins.unrolled())
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(variables, learner.init(variables))
    like = jax.tree.map(jnp.zeros_like, twins.stack_all(twins.unrolled(depth)))
    with pytest.raises(learners.CheckpointError, match=rf"layers/scale: stored as float32\[4, 8\].*\[{depth}, 8\]"):
        learners.load_variables(tmp_path, like, stacks=learner.config.stacks)
    loaded = learners.load_variables(tmp_path, like, stacks=learner.config.stacks, allow_missing="layers/.*")
    assert_identical(loaded["params"], like["params"] | {"head": variables["params"]["head"]})


def test_a_stack_that_is_left_over_is_allowed_by_its_own_path(tmp_path):
    save_file({"layers.w": np.ones((4, 2), "f"), "layers.b": np.ones(4, "f")}, tmp_path / "model.safetensors")
    like, stacks = {"params": {"layers": {"w": jnp.ones((4, 2))}}}, [{"match": "layers"}]
    assert_identical(learners.load_variables(tmp_path, abstract(like), stacks=stacks, allow_unused="layers/b"), like)


@pytest.mark.parametrize(("stored", "wanted"), [(np.int32(-1), "uint32"), (np.uint32(2**32 - 5), "int32")])
def test_an_integer_never_wraps_around(stored, wanted, tmp_path):
    save_file({"n": np.array([stored])}, tmp_path / "model.safetensors")
    with pytest.raises(learners.CheckpointError, match=f"beyond the range of {wanted}"):
        learners.load_variables(tmp_path, {"params": {"n": jnp.zeros(1, wanted)}})


def test_two_tensors_for_one_leaf_are_refused(tmp_path):
    save_file({"w": np.zeros(1, "f"), "params.w": np.ones(1, "f")}, tmp_path / "model.safetensors")
    with pytest.raises(learners.CheckpointError, match="Both params/w and w would fill w"):
        learners.load_variables(tmp_path, params(w=[0]))


def test_small_arrays_are_read_together_though_they_are_cast(tmp_path, monkeypatch):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "plain", TREE)
    calls, restore = [], ocp.PyTreeCheckpointHandler.restore
    monkeypatch.setattr(ocp.PyTreeCheckpointHandler, "restore", lambda *a, **k: calls.append(1) or restore(*a, **k))
    narrow = jax.tree.map(lambda x: x.astype("bfloat16"), TREE)
    assert_identical(learners.load_variables(tmp_path / "plain", abstract(narrow)), narrow)
    assert len(calls) == 1


@pytest.mark.parametrize("nothing", [{}, {"rename": {}}, {"allow_missing": []}])
def test_rng_state_is_read_if_nothing_is_converted(nothing, tmp_path):
    def model(seed):
        return nnx.Sequential(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(seed)))

    saved = nnx.state(model(5))
    with learners.Checkpointer(tmp_path, single()) as checkpointer:
        checkpointer.save(saved, single().init(saved))
    assert_identical(nnx.state(learners.load_variables(tmp_path, model(6), **nothing)), saved)
