import importlib.util
import json
from unittest import mock

import jax
import pytest
from jax.experimental import topologies

import learners
from learners.sizing import compiler
from learners.tasks import digits, text
from scripts.benchmarks.workloads import ours, scanned_llama, shapes, transformer, upper_quarter
from tests.sizing.marks import loads_libtpu, needs_gpu, needs_tpu
from tests.support.helpers import ADAM, single

MODEL = {"params": transformer(2, 2048)}
GUARDED = {"clip_global_norm": 1, "averages": {"ema": {"decay": 0.9}}}
SMALL = {"params": shapes({"w": (1024, 1024)})}


@pytest.fixture(params=[pytest.param("tpu", marks=[needs_tpu, loads_libtpu]), pytest.param("gpu", marks=needs_gpu)])
def platform(request):
    return request.param


@pytest.fixture
def four_chips(platform):
    return {"tpu": "v5e:2x2"} if platform == "tpu" else {"gpu": "h100:4"}


@pytest.fixture
def mesh_of_eight(platform):
    devices = compiler.devices("v5e:2x4") if platform == "tpu" else compiler.gpus("h100:8")
    return jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Auto,), devices=devices)


def fit(learner, target=MODEL, **options):
    return learners.fit(learner.config, target, **options).to_dict()


def test_the_fsdp_update_needs_only_the_norms_collective_and_few_temporaries(four_chips):
    facts = fit(single(ADAM, **GUARDED), **four_chips)
    state = facts["bytes"]["learner main"] + facts["bytes"]["average ema"]
    assert state == pytest.approx(3 * facts["parameters"], rel=1e-3)
    assert facts["fits"]
    assert facts["bytes"]["temporaries"] < 0.05 * state
    assert list(facts["collectives"]) == ["all-reduce"]
    assert facts["collectives"]["all-reduce"]["largest_bytes"] <= 8 * 33  # two norms for each leaf


def test_offloading_frees_device_memory(four_chips):
    model = {"params": shapes({str(index): (4096, 4096) for index in range(48)})}
    offloading = single(ADAM, {"offload": True}, clip_global_norm=1, averages={"ema": {"decay": 0.9, "offload": True}})
    before = fit(single(ADAM, **GUARDED), model, **four_chips)
    after = fit(offloading, model, **four_chips)
    assert after["bytes"]["padding and code"] < 0.1 * after["offloaded_bytes"]
    assert before["total_bytes"] - after["total_bytes"] > 0.7 * after["offloaded_bytes"] > 0


def test_what_does_not_fit_gets_advice(platform, four_chips):
    scale = {"tpu": 1, "gpu": 4}[platform]
    model = {"params": shapes({"w": (scale * 32768, 32768)})}
    facts = fit(single(ADAM, **GUARDED), model, mesh="data=4", **four_chips)
    assert not facts["fits"]
    assert facts["total_bytes"] >= scale * 20 * 2**30
    savings = {saving["change"]: round(saving["bytes"] / 2**30) for saving in facts["savings"]}
    assert savings["sharding.state_axes=[data]"] == scale * 9


@pytest.mark.filterwarnings("ignore:2 MiB of state is replicated.*K-FAC")
@pytest.mark.parametrize(("recipe", "task"), [("default", text.task), ("kfac", digits.task)])
def test_whole_steps_with_muon_and_kfac_compile(recipe, task, four_chips):
    report = learners.fit(recipe, task(), mesh={"data": 2, "fsdp": 2}, **four_chips)
    assert "It fits" in str(report)
    assert report.to_dict()["collectives"]["all-reduce"]["count"] > 0


@pytest.mark.parametrize(("axis", "split"), [(0, 1), (1, 0)])
def test_the_upper_quarter_of_a_scanned_7b_is_updated_in_place(axis, split, platform, mesh_of_eight):
    init, step = upper_quarter(axis)
    tree = scanned_llama("7B", mesh_of_eight, axis, split)
    carry = init(tree)
    moments, weights = (sum(x.size for x in jax.tree.leaves(each) if x.ndim) for each in (carry[1], tree))
    assert moments == 2 * weights / 4
    compiled = jax.jit(step, donate_argnums=0).lower(carry, tree).compile()
    layers = {"tpu": 1, "gpu": 4.1}[platform]  # of one square kernel; 56 kernels of that size or more train
    assert compiled.memory_analysis().temp_size_in_bytes < layers * 4096 * 4096 * 4


@pytest.mark.parametrize(("split", "share_of_cycles"), [(1, 0.9), (2, 1.05)], ids=["long rows", "split rows"])
def test_few_bytes_are_six_without_temporaries(split, share_of_cycles, platform, mesh_of_eight):
    sharding = jax.NamedSharding(mesh_of_eight, jax.P(*[None] * split, "x"))
    model = {"params": {"blocks": jax.ShapeDtypeStruct((16, 4096, 16384), "bfloat16", sharding=sharding)}}
    master = ["learners.all.master_weights=true", "learners.all.state_dtype=null", "learners.all.rounding=nearest"]

    def compile_with(overrides):
        init, step = ours(learners.CompositeLearner(learners.load_config("few_bytes", overrides)))
        return jax.jit(step, donate_argnums=0).lower(init(model["params"]), model["params"]).compile()

    compiled = compile_with([])
    memory = compiled.memory_analysis()
    size = 16 * 4096 * 16384 / 8
    assert memory.argument_size_in_bytes < 6.1 * size
    assert memory.temp_size_in_bytes < 0.1 * size
    if platform == "tpu":
        with_master = compiler.estimated_cycles(compile_with(master).as_text())
        assert compiler.estimated_cycles(compiled.as_text()) < share_of_cycles * with_master


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (ADAM, {"state_dtype=int8": 24, "state_dtype=bfloat16": 16, "master_weights=false": 16}),
        ({"name": "rmsprop", "learning_rate": 1, "centered": True}, {"master_weights=false": 16}),
        ({"name": "schedule_free_sgd"}, {}),
    ],
    ids=["adam", "centered", "schedule-free"],
)
def test_only_safe_savings_are_proposed(optimizer, expected, platform, four_chips):
    scale = {"tpu": 1, "gpu": 2}[platform]
    model = {"params": {"w": jax.ShapeDtypeStruct((scale * 2**16, 2**16), "bfloat16")}}
    facts = fit(single(optimizer, {"master_weights": True}), model, mesh="data=4", **four_chips)
    assert not facts["fits"]
    sizes = {x["change"].replace("learners.main.", ""): round(x["bytes"] / 2**30) for x in facts["savings"]}
    assert {change: size for change, size in sizes.items() if "rounding" in change} == {
        f"{change} rounding=stochastic": scale * size for change, size in expected.items()
    }


@needs_gpu
@pytest.mark.parametrize(("card", "gibibytes"), [("a100", 79), ("h100", 79), ("h200", 141)])
def test_the_costs_of_plain_sgd(card, gibibytes):
    report = learners.fit(single(skip={"nonfinite": False}).config, SMALL, gpu=f"{card}:1")
    weights = 4 * 2**20
    assert (report.gpu, report.tpu, report.chips, report.cycles) == (f"{card}:1", None, 1, None)
    assert report.capacity_bytes // 2**30 == gibibytes
    assert report.peak_bytes == report.total_bytes == pytest.approx(2 * weights, rel=0.01)
    assert 3 * weights <= report.memory_traffic_bytes < 4.1 * weights  # the norm may read the gradients again
    assert (report.network_traffic_bytes, report.waits) == (0, 0)
    assert 0 < report.kernels < 20
    for shown in (str(report), report._repr_html_()):
        assert all(name in shown for name in ("peak memory", "memory traffic", "network traffic", "kernels", "waits"))
        assert "XLA_PYTHON_CLIENT_MEM_FRACTION" not in shown


@needs_gpu
def test_what_fits_only_beyond_the_default_share_says_so():
    model = {"params": shapes({"w": (2**17, 2**16)})}  # 32 GiB, and as much for the gradients
    report = learners.fit(single(skip={"nonfinite": False}).config, model, gpu="h100:1")
    assert report.fits
    assert "Raise XLA_PYTHON_CLIENT_MEM_FRACTION" in str(report)


@needs_gpu
@pytest.mark.parametrize(
    ("options", "mesh"),
    [
        ({"gpu": "h100:256"}, {"fsdp": 256}),
        ({"gpu": "h100:8", "slices": 4}, {"data": 4, "fsdp": 8}),
        ({"gpu": "h100:2", "slices": 3}, {"data": 3, "fsdp": 2}),
        ({"gpu": "h100:32", "mesh": "model=8,fsdp=4"}, {"model": 8, "fsdp": 4}),
    ],
)
def test_several_nodes(options, mesh):
    facts = fit(single(ADAM), SMALL, **options)
    assert facts["mesh"] == mesh
    assert facts["bytes"]["variables"] == 4 * 2**20 // (mesh["fsdp"] * mesh.get("model", 1))


@needs_gpu
def test_a_model_axis_does_not_cross_nodes():
    with pytest.raises(learners.ConfigError, match="2 slices or nodes"):
        fit(single(), gpu="h100:16", mesh="model=16")


@needs_gpu
def test_the_command_gives_the_costs_as_json(command, tmp_path):
    (tmp_path / "sgd.json").write_text(json.dumps(single().config.to_dict()))
    facts = json.loads(command("fit sgd.json --gpu h100:2 --mesh data=2 --task digits --json"))
    assert (facts["gpu"], facts["compiled"]) == ("h100:2", "train step")
    assert facts["memory_traffic_bytes"] > facts["peak_bytes"] > facts["network_traffic_bytes"] > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--gpu h100:8 or --tpu v5e:16x16"),
        ({"tpu": "v5e:2x2", "gpu": "h100:4"}, "not both"),
        ({"tpu": "v5e-256"}, "v5e:16x16"),
        ({"gpu": "v100:8"}, "Unknown GPU 'v100'.*a100, h100, h200"),
        ({"gpu": "h100"}, "count of GPUs.*h100:8"),
        ({"gpu": "h100:0"}, "count of GPUs"),
        ({"gpu": "h100:2x4"}, "count of GPUs"),
        ({"gpu": "h100:12"}, "multiple of 8"),
        ({"gpu": "h100:8000000"}, "The limit is 131,072"),
        ({"gpu": "h100:8", "slices": 0}, "`slices` must be 1 or more"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(learners.ConfigError, match=message):
        fit(single(), **options)


@pytest.mark.parametrize(("extra", "hardware"), [("tpu", "v5e:2x2"), ("gpu", "h100:4")])
def test_a_missing_extra_is_named(monkeypatch, extra, hardware):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=rf"pip install '.\[{extra}\]'"):
        fit(single(), **{extra: hardware})


@needs_gpu
@pytest.mark.parametrize(
    ("owner", "name", "error", "message"),
    [
        (jax.stages.Lowered, "compile", jax.errors.JaxRuntimeError("Couldn't find ptxas"), "no working ptxas.*`gpu`"),
        (jax.stages.Lowered, "compile", jax.errors.JaxRuntimeError("libdevice not found"), "no working ptxas.*`gpu`"),
        (topologies, "get_topology_desc", NotImplementedError("topology not implemented"), "JAX_PLATFORMS=cpu"),
    ],
    ids=["ptxas", "libdevice", "plugin not loaded"],
)
def test_a_compiler_that_cannot_work_names_the_fix(monkeypatch, owner, name, error, message):
    monkeypatch.setattr(owner, name, mock.Mock(side_effect=error))
    with pytest.raises((ImportError, learners.ConfigError), match=message):
        compiler.gpus("h100:7")  # a count that no other test has left in the cache
