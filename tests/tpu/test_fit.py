import importlib.util

import jax
import pytest

import learners
from learners.cli.tasks import digits, text
from learners.jobs import compiler
from scripts.workloads import ours, scanned_llama, shapes, transformer, upper_quarter
from tests.helpers import ADAM, single

needs_tpu = pytest.mark.skipif(importlib.util.find_spec("libtpu") is None, reason="needs the `tpu` extra")
pytestmark = pytest.mark.xdist_group("libtpu")  # one process at a time may load it
MODEL = {"params": transformer(2, 2048)}
GUARDED = {"clip_global_norm": 1, "averages": {"ema": {"decay": 0.9}}}


def fit(learner, target=MODEL, **options):
    return learners.fit(learner.config, target, **{"tpu": "v5e:2x2", **options}).to_dict()


@needs_tpu
def test_the_fsdp_update_needs_only_the_norms_collective_and_few_temporaries():
    facts = fit(single(ADAM, **GUARDED))
    state = facts["bytes"]["learner main"] + facts["bytes"]["average ema"]
    assert state == pytest.approx(3 * facts["parameters"], rel=1e-3)
    assert facts["fits"]
    assert facts["bytes"]["temporaries"] < 0.05 * state
    assert list(facts["collectives"]) == ["all-reduce"]
    assert facts["collectives"]["all-reduce"]["largest_bytes"] <= 4 * 33


@needs_tpu
def test_offloading_frees_device_memory():
    model = {"params": shapes({str(index): (4096, 4096) for index in range(48)})}
    before = fit(single(ADAM, **GUARDED), model)
    after = fit(
        single(ADAM, {"offload": True}, clip_global_norm=1, averages={"ema": {"decay": 0.9, "offload": True}}), model
    )
    assert before["total_bytes"] - after["total_bytes"] > 0.7 * after["offloaded_bytes"] > 0


@needs_tpu
def test_what_does_not_fit_gets_advice():
    facts = fit(single(ADAM, **GUARDED), {"params": shapes({"w": (32768, 32768)})}, mesh="data=4")
    assert not facts["fits"]
    assert facts["total_bytes"] >= 20 * 2**30
    assert {saving["change"]: round(saving["bytes"] / 2**30) for saving in facts["savings"]}[
        "sharding.state_axes=[data]"
    ] == 9


@needs_tpu
@pytest.mark.filterwarnings("ignore:2 MiB of state is replicated.*K-FAC")
@pytest.mark.parametrize(("recipe", "task"), [("default", text.task), ("kfac", digits.task)])
def test_whole_steps_with_muon_and_kfac_compile(recipe, task):
    report = learners.fit(recipe, task(), tpu="v5e:2x2", mesh={"data": 2, "fsdp": 2})
    assert "It fits" in str(report)
    assert report.to_dict()["collectives"]["all-reduce"]["count"] > 0


def test_mistakes(monkeypatch):
    with pytest.raises(learners.ConfigError, match="v5e:16x16"):
        fit(single(), tpu="v5e-256")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"pip install '.\[tpu\]'"):
        fit(single())


@needs_tpu
@pytest.mark.parametrize(("axis", "split"), [(0, 1), (1, 0)])
def test_the_upper_quarter_of_a_scanned_7b_is_updated_in_place(axis, split):
    mesh = jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Auto,), devices=compiler.devices("v5e:2x4"))
    (init, step), tree = upper_quarter(axis), scanned_llama("7B", mesh, axis, split)
    carry = init(tree)
    moments, weights = (sum(x.size for x in jax.tree.leaves(each) if x.ndim) for each in (carry[1], tree))
    assert moments == 2 * weights / 4
    compiled = jax.jit(step, donate_argnums=0).lower(carry, tree).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 4096 * 4  # one layer of one leaf


@needs_tpu
@pytest.mark.parametrize(("split", "share_of_cycles"), [(1, 0.9), (2, 1.05)], ids=["long rows", "split rows"])
def test_few_bytes_are_six_without_temporaries(split, share_of_cycles):
    mesh = jax.make_mesh((8,), ("x",), (jax.sharding.AxisType.Auto,), devices=compiler.devices("v5e:2x4"))
    sharding = jax.NamedSharding(mesh, jax.P(*[None] * split, "x"))
    model = {"params": {"blocks": jax.ShapeDtypeStruct((16, 4096, 16384), "bfloat16", sharding=sharding)}}
    master = ["learners.all.master_weights=true", "learners.all.state_dtype=null", "learners.all.rounding=nearest"]
    found = []
    for overrides in ([], master):
        init, step = ours(learners.CompositeLearner(learners.load_config("few_bytes", overrides)))
        found.append(jax.jit(step, donate_argnums=0).lower(init(model["params"]), model["params"]).compile())
    memory, size = found[0].memory_analysis(), 16 * 4096 * 16384 / 8
    assert memory.argument_size_in_bytes < 6.1 * size
    assert memory.temp_size_in_bytes < 0.1 * size
    few, with_master = (compiler.estimated_cycles(each.as_text()) for each in found)
    assert few < share_of_cycles * with_master


@needs_tpu
@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (ADAM, {"state_dtype=int8": 24, "state_dtype=bfloat16": 16, "master_weights=false": 16}),
        ({"name": "rmsprop", "learning_rate": 1, "centered": True}, {"master_weights=false": 16}),
        ({"name": "schedule_free_sgd"}, {}),
    ],
    ids=["adam", "centered", "schedule-free"],
)
def test_only_safe_savings_are_proposed(optimizer, expected):
    model = {"params": {"w": jax.ShapeDtypeStruct((2**16, 2**16), "bfloat16")}}
    savings = fit(single(optimizer, {"master_weights": True}), model, mesh="data=4")["savings"]
    found = {x["change"].replace("learners.main.", ""): round(x["bytes"] / 2**30) for x in savings}
    assert {change: size for change, size in found.items() if "rounding" in change} == {
        f"{change} rounding=stochastic": size for change, size in expected.items()
    }
