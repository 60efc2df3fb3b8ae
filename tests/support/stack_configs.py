"""Configs that use many features on a scanned model."""

from tests.support.helpers import (
    ADAM,
)
from tests.support.twins import FROZEN

MUON = {"name": "muon", "learning_rate": 0.1}
ADAFACTOR = {"name": "adafactor", "learning_rate": 0.1, "min_dim_size_to_factor": 2}
EVERYTHING = {
    "rules": [
        FROZEN,
        {"match": "layers/[12]/.*", "ndim": 2, "learner": "matrices"},
        {"match": "layers/3/kernel", "learner": "late"},
        {"learner": "rest"},
    ],
    "learners": {
        "matrices": {"optimizer": MUON, "lookahead": {"period": 2}},
        "late": {"optimizer": ADAFACTOR, "start_step": 1, "period": 2},
        "rest": {"optimizer": ADAM | {"name": "adamw", "weight_decay": 0.5, "mask": {"exclude": "layers/2/.*"}}},
    },
    "lr_scales": [{"match": r"layers/(?P<layer>\d+)/.*", "layer_decay": 0.5}, {"match": "layers/1/.*", "scale": 3}],
    "clip_global_norm": 1,
    "averages": {"ema": {"decay": 0.5}, "top": {"match": "layers/[23]/.*", "decay": 0.1, "period": 2}},
    "metrics": {"per_leaf": True, "update_norm": True, "param_norm": True},
}
