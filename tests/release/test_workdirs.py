"""A workdir of every release resumes, and goes on as that release's own run did, whose log is `unbroken.jsonl`."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.helpers import sweep
from tests.training.tasks import SPEED, log

DATA = Path(__file__).parents[1] / "data" / "workdirs"
SGD = {"optimizer": {"name": "sgd", "learning_rate": 0.01, "momentum": 0.9}}
TRAIN = "train config.json --workdir run --steps 80 --save-every 20 --task tests.training.tasks:"


@sweep(
    ("release", "flags", "message"),
    [
        # It was killed once it had decided to go back.
        ("67436bb", "with_nans --recover 2 --max-skips 12 --keep 1", "Resuming from step 40"),
        ("b8cd465", "streamed --from-step 20 --skip-batches 5", "has been made before.\nResuming from step 30"),
        ("90c2c92", "by_step", "Resuming from step 20"),
    ],
)
def test_it_resumes(release, flags, message, command, tmp_path):
    shutil.copytree(DATA / release / "run", tmp_path / "run")
    (tmp_path / "config.json").write_text(json.dumps({"rules": [{"learner": "all"}], "learners": {"all": SGD}}))
    output = command(TRAIN + flags)
    assert message in output
    assert "differs" not in output

    unbroken = list(map(json.loads, (DATA / release / "unbroken.jsonl").read_text().splitlines()))
    for ours, theirs in zip(log("run"), unbroken, strict=True):
        for name in theirs.keys() - SPEED:
            expected = theirs[name]
            assert ours[name] == (pytest.approx(expected, rel=1e-4) if isinstance(expected, float) else expected)
