"""Fused, tied, stacked and quantized weights, in and out."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P
from safetensors.numpy import load_file, save_file

import learners
from examples import gpt2_scanned
from learners.weights import exporting
from tests.support.helpers import assert_identical, both_meshes, compilations, is_split_as, mesh_of, put, single, sweep
from tests.support.weights import abstract

EXPERTS = [{"match": "layers"}, {"match": r"layers/\d+/experts"}]


def publish(folder, **shapes):
    rng = np.random.default_rng(0)
    tensors = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    return tensors


def zeros(**shapes):
    return {"params": {name: jnp.zeros(shape) for name, shape in shapes.items()}}


def exported(folder, variables, **options):
    learners.export_variables(folder / "out/model.safetensors", variables, **options)
    return load_file(folder / "out/model.safetensors")


def transposed(path, array):
    return array.T


@pytest.mark.slow
def test_gpt2_goes_into_a_scanned_model_and_back(tmp_path):
    layer = {"attn.c_attn": (8, 24), "attn.c_proj": (8, 8), "mlp.c_fc": (8, 32), "mlp.c_proj": (32, 8)}
    modules = {f"h.{n}.{name}": x for n in range(3) for name, x in (layer | {"ln_1": (8,), "ln_2": (8,)}).items()}
    shapes = {"wte.weight": (11, 8), "wpe.weight": (5, 8), "h.0.attn.bias": (1, 1, 5, 5)}
    for name, shape in (modules | {"ln_f": (8,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    publish(tmp_path, **{f"transformer.{name}": shape for name, shape in shapes.items()})
    sizes = {"width": 8, "heads": 2, "layers": 3, "vocabulary": 11, "positions": 5}
    ours, expected, count = gpt2_scanned.there_and_back(tmp_path / "model.safetensors", np.array([3, 1, 4]), **sizes)
    np.testing.assert_allclose(ours, expected, atol=1e-3)
    assert count == 40


def test_a_fused_tensor_comes_apart_by_the_models_shapes_and_together_again(tmp_path):
    stored = publish(tmp_path, qkv_proj=(8, 4))  # (out, in), with fewer keys than queries
    like = zeros(q=(4, 4), k=(4, 2), v=(4, 2))
    loaded = learners.load_variables(tmp_path, like, rename={"qkv_proj": ["q", "k", "v"]}, transform=transposed)
    assert_identical(loaded["params"], dict(zip("qkv", np.split(stored["qkv_proj"].T, [4, 6], 1), strict=True)))
    options = {"rename": {("q", "k", "v"): "qkv_proj"}, "transform": transposed}
    assert_identical(exported(tmp_path, loaded, fused_axis=0, **options), stored)
    with pytest.raises(learners.CheckpointError, match="with `fused_axis`"):
        exported(tmp_path, loaded, **options)
    with pytest.raises(learners.CheckpointError, match="cannot be joined along axis 1"):
        exported(tmp_path, loaded, fused_axis=1, **options)


def test_separate_tensors_fill_a_fused_leaf_and_come_back(tmp_path):
    stored = publish(tmp_path, gate=(3, 2), up=(3, 2))
    loaded = learners.load_variables(tmp_path, zeros(wi=(2, 6)), rename={("up", "gate"): "wi"}, transform=transposed)
    assert_identical(loaded["params"]["wi"], np.concatenate([stored["up"], stored["gate"]]).T)

    def part(path, array):
        return np.split(array.T, 2)[path == "gate"]

    assert_identical(exported(tmp_path, loaded, rename={"wi": ["up", "gate"]}, transform=part), stored)
    back = learners.load_variables(tmp_path / "out", zeros(a=(3, 2), b=(3, 2)), rename={"up": ["a", "b"], "gate": None})
    assert_identical(back["params"], {"a": stored["up"], "b": stored["up"]})


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ({("a", "b"): "w"}, r"shapes \[2, 2\], \[2, 3\] do not add up"),
        ({("(a)", "(b)"): r"\1"}, "each regex must give one part"),
        ({"a": ["w", "x"], "b": None}, r"w: stored as float32\[2, 2\]"),
        ({"a{100000000}": "w"}, "its repeats come to over"),
    ],
)
def test_parts_that_do_not_fit(rename, message, tmp_path):
    publish(tmp_path, a=(2, 2), b=(2, 3))
    with pytest.raises(learners.CheckpointError, match=message):
        learners.load_variables(tmp_path, zeros(w=(2, 6), x=(2, 6)), rename=rename)


def test_a_migration_cannot_split_state(tmp_path):
    learner, variables = single(), zeros(w=(2,))
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(variables, learner.init(variables))
        with pytest.raises(learners.CheckpointError, match="Use `load_variables`"):
            checkpointer.restore(zeros(a=(1,), b=(1,)), migrate=True, rename={"w": ["a", "b"]})


class Tied(nnx.Module):
    def __init__(self):
        self.lm_head = self.wte = nnx.Param(jnp.zeros(3))


@pytest.mark.parametrize("names", [["wte"], ["lm_head"], ["lm_head", "wte"]])
def test_a_tied_weight_answers_to_each_of_its_paths(names, tmp_path):
    stored = {f"model.{name}": np.float32([1, 2, 3]) for name in names}
    save_file(stored, tmp_path / "model.safetensors")
    model = learners.load_variables(tmp_path, Tied(), rename={"model/(.*)": r"\1"})
    assert (model.wte is model.lm_head, model.wte[...].tolist()) == (True, [1, 2, 3])
    assert_identical(exported(tmp_path, model, rename={name: f"model/{name}" for name in names}), stored)
    assert [*exported(tmp_path, model, select="wte"), *exported(tmp_path, model, rename={"(.*)": r"x/\1"})] == [
        "lm_head",
        "x.lm_head",
    ]


def test_two_values_cannot_fill_a_tied_weight(tmp_path):
    publish(tmp_path, wte=(3,), lm_head=(3,))
    with pytest.raises(learners.CheckpointError, match="one tied weight, but their stored values differ"):
        learners.load_variables(tmp_path, Tied())


def mixtral(folder, layers=2, experts=4):
    """With the names of Mixtral's published files."""
    shapes = {f"model.layers.{n}.block_sparse_moe.gate.weight": (experts, 6) for n in range(layers)}
    for n, expert in np.ndindex(layers, experts):
        shapes |= {f"model.layers.{n}.block_sparse_moe.experts.{expert}.{w}.weight": (8, 6) for w in ("w1", "w3")}
    return publish(folder, **shapes)


@both_meshes
@sweep(("layer_axis", "stacks"), [(0, None), (1, None), (0, EXPERTS[:1]), (1, [EXPERTS[0] | {"axis": 1}, EXPERTS[1]])])
def test_experts_fill_a_stack_of_layers_and_come_back(kind, layer_axis, stacks, tmp_path):
    stored, moe = mixtral(tmp_path), r"model/layers/(\d+)/block_sparse_moe"
    rename = {
        (rf"{moe}/experts/(\d+)/w1/weight", rf"{moe}/experts/(\d+)/w3/weight"): r"layers/\1/experts/\2/wi",
        rf"{moe}/gate/weight": r"layers/\1/router",
    }

    def expert(n, e):
        return np.concatenate(
            [stored[f"model.layers.{n}.block_sparse_moe.experts.{e}.{w}.weight"] for w in ("w1", "w3")]
        ).T

    wi = np.array([[expert(n, e) for e in range(4)] for n in range(2)])
    router = np.array([stored[f"model.layers.{n}.block_sparse_moe.gate.weight"].T for n in range(2)])
    expected = {"params": {"layers": {"experts": {"wi": wi}, "router": router}}}
    expected = jax.tree.map(lambda x: np.moveaxis(x, 0, layer_axis), expected)
    spec = P("e", None, "x") if layer_axis else P(None, "e", "x")
    blank = jax.tree.map(np.zeros_like, expected)
    like = put(blank, mesh_of(kind, e=2, x=2, y=2), {"params": {"layers": {"experts": spec, "router": P()}}})
    loaded = learners.load_variables(tmp_path, like, rename=rename, transform=transposed, stacks=stacks)
    assert_identical(loaded, expected)
    assert is_split_as(loaded["params"]["layers"]["experts"]["wi"], spec)

    def part(path, array):
        return np.split(array.T, 2)["w3" in path] if "experts" in path else array.T

    back = r"model/layers/\1/block_sparse_moe"
    rename = {
        r"layers/(\d+)/experts/(\d+)/wi": [rf"{back}/experts/\2/{w}/weight" for w in ("w1", "w3")],
        r"layers/(\d+)/router": rf"{back}/gate/weight",
    }
    stacks = [EXPERTS[0] | {"axis": layer_axis}, EXPERTS[1]]
    assert_identical(exported(tmp_path, loaded, rename=rename, transform=part, stacks=stacks), stored)


def test_experts_that_leave_a_doubt(tmp_path):
    shapes = {f"layers.{n}.experts.{e}.w": (3,) for n, e in np.ndindex(2, 2)}
    stored, like = publish(tmp_path, **shapes), zeros(**{"layers/experts/w": (2, 2, 3)})
    with pytest.raises(learners.CheckpointError, match="Say which, with stacks="):
        learners.load_variables(tmp_path, like)
    loaded = learners.load_variables(tmp_path, like, stacks=[{"match": "layers", "axis": 1}])
    assert_identical(loaded["params"]["layers/experts/w"][1, 0], stored["layers.0.experts.1.w"])
    del shapes["layers.1.experts.0.w"]
    publish(tmp_path, **shapes)
    with pytest.raises(learners.CheckpointError, match="lack the experts 0 of layers/1/experts/w"):
        learners.load_variables(tmp_path, like, stacks=EXPERTS)


@pytest.mark.slow
def test_the_command_line_joins_and_unrolls_experts(command, tmp_path):
    a, b = np.arange(24, dtype=np.float32).reshape(2, 2, 3, 2)
    learner, variables = single(stacks=EXPERTS[:1]), {"params": {"layers": {"experts": {"a": a, "b": b}}}}
    with learners.Checkpointer("run", learner) as checkpointer:
        checkpointer.save(variables, learner.init(variables))
    assert "a prefix within no layer" in command("export run x.safetensors --unroll --experts experts", status=2)
    command(["export", "run", "x.safetensors", "--unroll", "--experts", ".*/experts", "--rename", r"(.*)a + (.*)b=\1w"])
    expected = {f"layers.{n}.experts.{e}.w": np.append(a[n, e], b[n, e]) for n, e in np.ndindex(2, 3)}
    assert_identical(load_file("x.safetensors"), expected)


@sweep("stacks", [None, [{"match": "layers", "axis": 1}]])
def test_a_very_deep_stack_needs_no_program(stacks, tmp_path):
    stored = publish(tmp_path, **{f"layers.{n}.w": (2,) for n in range(200)})
    like = abstract(zeros(**{"layers/w": (2, 200)}))
    with compilations() as compiled:
        loaded = learners.load_variables(tmp_path, like, stacks=stacks)
    assert_identical(loaded["params"]["layers/w"], np.stack([stored[f"layers.{n}.w"] for n in range(200)], 1))
    assert not compiled


@both_meshes
def test_a_stack_leaves_the_devices_one_layer_at_a_time(kind, tmp_path, monkeypatch):
    stack, gathered, on_host = np.arange(64, dtype=np.float32).reshape(4, 16), [], exporting._on_host
    monkeypatch.setattr(exporting, "_on_host", lambda value: gathered.append(value.size) or on_host(value))
    variables = put({"params": {"layers": {"w": stack}}}, mesh_of(kind, x=4, y=2), P("x", "y"))
    assert_identical(exported(tmp_path, variables, stacks=EXPERTS[:1]), {f"layers.{n}.w": stack[n] for n in range(4)})
    assert gathered == [16] * 4


@pytest.mark.parametrize("scale", ["weight_scale", "weight_scale_inv"])
def test_codes_are_never_taken_for_weights(scale, command, tmp_path):
    codes = np.array([[448, -224]], ml_dtypes.float8_e4m3fn)
    save_file({"up.weight": codes, f"up.{scale}": np.float32([0.25])}, tmp_path / "model.safetensors")
    like = zeros(**{"up/weight": (1, 2)})
    for options in ({}, {"transform": lambda path, x: x.astype(np.float32)}, {"rename": {f"up/{scale}": None}}):
        with pytest.raises(learners.CheckpointError, match=f"no weights without their scales in up/{scale}"):
            learners.load_variables(tmp_path, like, allow_unused=True, **options)
    line = "export model.safetensors x.safetensors --dtype float32 --select up/weight --transpose up/weight"
    assert "without their scales" in command(line, status=2)
    scaled = learners.load_variables(tmp_path, like, allow_unused=True, transform=lambda path, x: np.float32(x) / 4)
    both = learners.load_variables(tmp_path, zeros(**{"up/weight": (1, 2), f"up/{scale}": (1,)}))
    assert [x["params"]["up/weight"].tolist() for x in (scaled, both)] == [[[112, -56]], [[448, -224]]]


def test_a_function_builds_only_what_is_not_stored(tmp_path):
    stored, built = publish(tmp_path, kernel=(4, 4), bias=(4,)), []

    def noted(key, shape, dtype):
        return jax.pure_callback(
            lambda: built.append(shape) or np.zeros(shape, dtype), jax.ShapeDtypeStruct(shape, dtype)
        )

    def build():
        return nnx.LoRALinear(4, 4, lora_rank=2, kernel_init=noted, rngs=nnx.Rngs(0))

    model = learners.load_variables(tmp_path, build, allow_missing="lora/.*")
    assert_identical(model.kernel[...], stored["kernel"])
    assert not built
    np.testing.assert_allclose(model.lora.lora_a[...], build().lora.lora_a[...], 1e-6)
    partly = learners.load_variables(tmp_path, nnx.eval_shape(build), allow_missing="lora/.*")
    assert_identical(partly.kernel[...], stored["kernel"])
    assert isinstance(partly.lora.lora_a.get_value(), jax.ShapeDtypeStruct)


def test_a_cut_does_not_take_the_layers_for_features(tmp_path):
    stored = publish(tmp_path, **{f"layers.{n}.qkv": (16,) for n in range(6)})
    like, rename = zeros(**{"layers/q": (6, 8), "layers/k": (6, 4), "layers/v": (6, 4)}), [rf"\1/{x}" for x in "qkv"]
    loaded = learners.load_variables(tmp_path, like, rename={"(.*)/qkv": rename})
    assert_identical(loaded["params"]["layers/k"][1], stored["layers.1.qkv"][8:12])


def test_a_scanned_tie_answers_to_its_second_path(tmp_path):
    stored = publish(tmp_path, **{f"layers.{n}.wte": (3,) for n in range(2)})
    model = nnx.Dict(layers=nnx.vmap(lambda _: Tied(), graph=True)(jnp.arange(2)))
    assert_identical(learners.load_variables(tmp_path, model).layers.lm_head[1], stored["layers.1.wte"])
    with pytest.raises(learners.ConfigError, match="fits no leaf"):
        exported(tmp_path, model, select={"exclude": ".*/wte"})


def test_further_numbered_tensors_are_no_experts(tmp_path):
    stored = publish(tmp_path, **{"layers.0.n.w": (3,), "layers.1.n.w": (3,), "layers.0.n.1.w": (3,)})
    loaded = learners.load_variables(tmp_path, zeros(**{"layers/n/w": (2, 3)}), allow_unused=True)
    doubled = exported(tmp_path, loaded, stacks=EXPERTS[:1], transform=lambda path, x: np.multiply(x, 2, out=x))
    assert_identical(doubled["layers.0.n.w"], 2 * stored["layers.0.n.w"])


def test_a_jitted_function_gives_its_shardings(tmp_path):
    publish(tmp_path, w=(8,))
    build = jax.jit(lambda: zeros(w=(8,), new=(8,)), out_shardings=jax.NamedSharding(mesh_of(x=8), P("x")))
    loaded = learners.load_variables(tmp_path, build, allow_missing="new")
    assert [x.sharding.spec for x in jax.tree.leaves(loaded)] == [P("x")] * 2


def test_a_number_in_front_of_the_collection_names_no_layer(tmp_path):
    save_file({"0.params.k": np.ones(2, "f4")}, tmp_path / "model.safetensors")
    with pytest.raises(learners.CheckpointError, match="0/params/k"):
        learners.load_variables(tmp_path / "model.safetensors", {"params": {"k": np.ones((1, 2), "f4")}})
