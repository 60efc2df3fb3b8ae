import importlib.util

import jax
import pytest

import learners
from learners.cli.tasks import digits, text
from learners.tpu import compiler
from scripts.workloads import scanned_llama, shapes, transformer, upper_quarter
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
