import json

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import PartitionSpec as P

import learners
from scripts.benchmarks.workloads import llama, shapes
from tests.support.helpers import ADAM, mesh_of, put, random_tree, single

BLOCK = {"kernel": (8, 8), "scale": (8,)}
MODEL = {"params": shapes({"embed": {"embedding": (16, 8)}, "blocks": [BLOCK] * 4})}


def test_counts_bytes_decay_and_scales():
    learner = single(
        {"name": "adamw", "learning_rate": 1, "weight_decay": 0.1, "mask": {"ndim": 2}},
        rules=[{"match": "blocks/1/.*|embed/.*", "update": "none"}, {"learner": "main"}],
        lr_scales=[{"match": r"blocks/(?P<layer>\d+)/.*", "layer_decay": 0.5}],
        averages={"ema": {"decay": 0.9, "offload": True}},
        sharding={"rules": [{"ndim": 2, "spec": ["x", None]}]},
    )
    with jax.set_mesh(mesh_of(x=8)):
        facts = json.loads(json.dumps(learner.explain(MODEL).to_dict()))
    assert (facts["parameters"], facts["trainable_parameters"], facts["warnings"]) == (416, 216, [])
    assert [rule["parameters"] for rule in facts["rules"]] == [200, 216]
    kernels, scales = facts["rules"][1]["groups"]
    assert (kernels["path"], kernels["sharding"], kernels["rate_scale"]) == (
        "blocks/{0,2,3}/kernel",
        [["x"], []],
        [0.125, 1],
    )
    assert (kernels["weight_decay"], scales["weight_decay"], kernels["state_bytes_per_device"]) == (0.1, None, 192)
    assert facts["averages"]["ema"]["offloaded_bytes_per_device"] == 3 * (32 + 32)
    assert facts["replicated"][0] == {"owner": "main", "path": "blocks/*/scale", "bytes": 192}


def test_the_bytes_are_those_of_the_real_state():
    learner = single(
        {"name": "adafactor", "learning_rate": 1, "min_dim_size_to_factor": 2}, averages={"ema": {"decay": 0.5}}
    )
    variables = put({"params": random_tree(w=(16, 8))}, mesh_of(x=4, y=2), P("x", "y"))
    real = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(learner.init(variables)))
    assert learner.explain(variables).to_dict()["state_bytes_per_device"] == real


def test_a_70b_model_needs_no_memory():
    report = single(ADAM).explain({"params": llama("70B")})
    assert report.to_dict()["parameters"] == 68_976_648_192
    assert "blocks/{0..79}/up/kernel" in str(report)


@pytest.mark.parametrize(
    ("config", "warning"),
    [
        ({"optimizer": {"name": "adamw", "learning_rate": 1}}, "weight decay reaches norm scales"),
        (
            {
                "optimizer": {"name": "muon", "learning_rate": 1},
                "rules": [{"ndim": 2, "learner": "main"}, {"update": "none"}],
            },
            "Muon gets an embedding",
        ),
    ],
)
def test_likely_mistakes(config, warning):
    assert warning in str(single(**config).explain(MODEL))


def test_users_text_stays_text():
    path = "[bold]<script>:smile:"
    report = single(rules=[{"match": "[^/]+", "learner": "main"}]).explain({"params": {path: jnp.ones(2)}})
    assert path in str(report)
    assert "[^/]+" in str(report)
    assert "[bold]&lt;script&gt;" in report._repr_html_()


def test_schedules_are_plotted(tmp_path):
    figure = learners.CompositeLearner("default").explain(MODEL).plot_schedules(tmp_path / "rates.png")
    assert [round(float(axes.lines[0].get_ydata().max()), 6) for axes in figure.axes] == [0.02, 0.004]
    assert (tmp_path / "rates.png").read_bytes().startswith(b"\x89PNG")
