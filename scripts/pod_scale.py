"""Compiles the update of Llama-shaped models for TPU slices: python -m scripts.pod_scale [7B] [70B]

Needs the `tpu` extra and no TPU. Prints the table in docs/sharding.md.
"""

import os
import sys

os.environ["JAX_PLATFORMS"] = "cpu"

import learners
from learners.reports.render import size
from scripts.workloads import llama

ADAMW = {"name": "adamw", "learning_rate": 3e-4, "mask": {"ndim": 2}}
EMA = {"decay": 0.999}
SETUPS = {
    "AdamW + EMA": ({"optimizer": ADAMW}, {"ema": EMA}),
    "Adafactor": ({"optimizer": {"name": "adafactor", "learning_rate": 1e-2}}, {}),
    "AdamW + EMA, offloaded": ({"optimizer": ADAMW, "offload": True}, {"ema": EMA | {"offload": True}}),
}


def row(model, tpu, setup):
    learner, averages = SETUPS[setup]
    config = {"rules": [{"learner": "all"}], "learners": {"all": learner}, "averages": averages, "clip_global_norm": 1}
    report = learners.fit(config, {"params": llama(model)}, tpu=tpu)
    parts = report.bytes
    state = parts["learner all"] + parts.get("average ema", 0)
    found = ", ".join(f"{x.count} {kind} ≤ {size(x.largest_bytes)}" for kind, x in report.collectives.items())
    sizes = (parts["variables"], state, parts["temporaries"], report.total_bytes)
    print("|", " | ".join([model, tpu, setup, *map(size, sizes), found]), "|", flush=True)


if __name__ == "__main__":
    print("| Model | Slice | Config | Params | State | Temporaries | Total | Collectives |\n" + "|---" * 8 + "|")
    for model in sys.argv[1:] or ("7B", "70B"):
        for tpu in ("v5e:16x16", "v5p:4x4x4"):
            for setup in list(SETUPS)[: 3 if (model, tpu) == ("7B", "v5p:4x4x4") else 2]:
                row(model, tpu, setup)
