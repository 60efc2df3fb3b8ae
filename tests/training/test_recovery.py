"""`--recover`, on a task that takes no time. `scripts/benchmarks/faults.py` does the same on the `text` task."""

import dataclasses
import json

import numpy as np
import pytest

import learners
from learners.reports import plots
from learners.training import metrics_file, recovery
from learners.training.metrics_writer import MetricsWriter
from scripts.tools import kill_and_resume
from tests.support.helpers import sweep
from tests.support.places import Place
from tests.support.runs import free_address, lines

TASK = "tests.training.test_recovery:task"
TRAIN = f"train c.json --task {TASK} --steps 120 --save-every 20 --max-skips 12"
CONFIG = {"rules": [{"learner": "all"}], "learners": {"all": {"optimizer": {"name": "sgd", "learning_rate": 0.005}}}}


class Counter:
    def __init__(self, rows):
        self.rows, self.index = rows, 0

    def __next__(self):
        self.index += 1
        return self.rows(self.index - 1, slice(None))

    def get_state(self):
        return self.index

    def set_state(self, index):
        self.index = index


def task(data):
    """It learns the mean of its rows. `data` is FIRST,COUNT,VALUE of the bad batches, and perhaps `stream`."""
    first, count, value, *is_stream = data.split(",")

    def batch(step, rows):
        shift = float(value) if 0 <= step - int(first) < int(count) else 0
        return np.float32(np.random.default_rng(step).normal(shift, size=(8, 16)))[rows]

    def loss(variables, x, key):
        return learners.Loss(((variables["params"]["w"] - x) ** 2).mean(), metrics={"first": x[0, 0]})

    found = learners.Task(
        init=lambda key: {"params": {"w": np.zeros((1, 1), np.float32)}}, loss=loss, batch_size=8, batch=batch
    )
    return dataclasses.replace(found, batch=None, stream=Counter(batch)) if is_stream else found


@pytest.fixture(autouse=True)
def config(tmp_path):
    (tmp_path / "c.json").write_text(json.dumps(CONFIG))


def decisions(workdir):
    return [(x["recovery"], x["diverged_at"], x["back_to"]) for x in lines(workdir) if "recovery" in x]


@sweep(
    ("data", "expected", "passed_over"),
    [
        ("45,18,nan", [(1, 60, 40)], 20),
        ("45,18,nan,stream", [(1, 60, 40)], 20),
        ("50,3,100", [(1, 70, 40)], 30),  # three batches wreck the weights
        ("50,24,3", [(1, 70, 40), (2, 60, 40)], 50),  # the first try has left four
        ("3,15,nan", [(1, 20, 0)], 20),  # before the first periodic save
        ("45,40,nan", [(1, 60, 40), (2, 60, 40)], 40),
        ("40,38,nan", [(1, 60, 40), (2, 60, 20)], 60),  # nothing has shown step 40 to be sound
    ],
)
def test_it_goes_back_and_passes_over_the_batches_since(data, expected, passed_over, command, tmp_path):
    output, run = command(f"{TRAIN} --workdir run --data {data} --recover 2 --keep 2"), Place(tmp_path / "run")
    assert decisions(run) == expected
    assert "Recovery 1 of 2" in output
    last = lines(run)[-1]
    assert last["first"] == pytest.approx(task("0,0,0").batch(last["step"] - 1 + passed_over, slice(1))[0, 0])
    assert (last["step"] - last["total_skips"], last["loss"] < 1.5) == (120, True)
    assert [x["step"] for x in lines(run)] == sorted(x["step"] for x in lines(run))


def test_it_recovers_under_accumulate_and_spike(command, tmp_path):
    options = "accumulate=4 skip.spike=true --steps 80 --save-every 50 --recover 5"
    command(f"train c.json {options} --task {TASK} --workdir run --data 160,100,5.4")  # 30 times the loss
    run = Place(tmp_path / "run")
    assert decisions(run) == [(1, 180, 150), *((number, 170, 150) for number in (2, 3, 4, 5))]
    assert lines(run)[-1]["loss"] < 1.5


@pytest.mark.slow
def test_it_stops_once_its_tries_are_used_up_and_a_restart_goes_on_counting(command, tmp_path):
    train = f"{TRAIN} --workdir run --data 45,60,nan"
    assert "Stopped at step 60" in command(f"{train} --recover 1", status=1)
    assert "Stopped at step 60" in command(f"{train} --recover 1", status=1)
    output = command(f"{train} --recover 5")
    assert decisions(Place(tmp_path / "run")) == [(n, 60, 40) for n in (1, 2, 3)]
    assert "(reason: gradient). The gradient is not finite, or its norm overflows, in w of learner 'all'." in output


@pytest.mark.slow
@pytest.mark.parametrize("data", ["50,3,100", "45,40,nan,stream"])
@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [
        (recovery.Recovery, "write", 1),
        (learners.Checkpointer, "rollback", 1),
        (metrics_file, "set_aside", 1),
        (metrics_file, "note_recovery", 1),
        (MetricsWriter, "open", 2),
        (learners.Checkpointer, "save", 5),
    ],
)
def test_a_kill_during_a_recovery_changes_nothing(data, owner, name, call, command, tmp_path, monkeypatch):
    train, sound, calls = f"{TRAIN} --data {data} --recover 3", getattr(owner, name), []
    command(f"{train} --workdir whole")

    def dying(*args, **keywords):
        calls.append(name)
        if len(calls) == call:
            raise OSError("killed")
        return sound(*args, **keywords)

    monkeypatch.setattr(owner, name, dying)
    assert "killed" in command(f"{train} --workdir broken", status=2)
    command(f"{train} --workdir broken")
    assert lines(Place(tmp_path / "broken")) == lines(Place(tmp_path / "whole"))


@pytest.mark.slow
def test_a_rollback_by_hand_is_made_once_though_a_recovery_goes_back_to_its_step(command, tmp_path):
    command(f"{TRAIN} --workdir run --data 0,0,0")
    train = f"{TRAIN} --workdir run --data 45,18,nan --recover 1 --from-step 40"
    assert command(train).count("Rolled back") == 1
    assert "has been made before" in command(train)
    assert decisions(Place(tmp_path / "run")) == [(1, 60, 40)]


@pytest.mark.slow
def test_it_goes_back_past_a_damaged_step(command, tmp_path):
    train, run = f"{TRAIN} --workdir run --data 50,3,100 --recover 1", Place(tmp_path / "run")
    command(f"{train} --steps 60")
    (run / "checkpoints/40").index_file().delete()
    assert "Falling back to step 20" in command(train)
    assert decisions(run) == [(1, 70, 20)]
    assert lines(run)[-1]["first"] == pytest.approx(task("0,0,0").batch(119 + 50, slice(1))[0, 0])


@pytest.mark.slow
def test_a_signal_decides_no_recovery_and_other_first_weights_are_not_ignored(command, tmp_path):
    train = "train default --task tests.support.runs:faulty --workdir run --steps 12 --recover 1"
    assert "the last 2 steps were skipped" in command(f"{train} --data 9,10,!10", status=1)
    assert "another --init-from or --seed" in command(f"{train} --data 9,10 --seed 1", status=2)
    command(f"{train} --data 9,10")
    assert decisions(Place(tmp_path / "run")) == []


@pytest.mark.slow
def test_two_processes_decide_alike(command, tmp_path):
    options = f"--task {TASK} --data 50,3,100 --recover 1 --save-every 20".split()
    cluster = ["--mesh", "data=2", "--simulate", "--coordinator", free_address(), "--num-processes", "2"]
    hosts = [
        kill_and_resume.start(tmp_path / "run", 120, *options, *cluster, "--process-id", x, config=tmp_path / "c.json")
        for x in "01"
    ]
    try:
        list(map(kill_and_resume.finish, hosts))
    finally:
        for host in hosts:
            host.kill()
    command(f"{TRAIN} --workdir one --data 50,3,100 --recover 1")
    one, two = Place(tmp_path / "one"), Place(tmp_path / "run")
    assert decisions(two) == decisions(one) == [(1, 70, 40)]
    assert lines(two)[-1]["loss"] == pytest.approx(lines(one)[-1]["loss"], rel=1e-5)


def test_one_skipped_spike_does_not_flatten_the_picture(tmp_path):
    records = [{"step": step, "loss": 1 / step, "grad_norm": 1.0, "skipped": 0} for step in range(1, 9)]
    records[4] |= {"loss": 1e9, "grad_norm": 1e9, "skipped": 1}
    figure = plots.run([*records, {"step": 3, "recovery": 1}], tmp_path / "metrics.png", rollbacks=[2])
    for axes in figure.axes:
        assert axes.get_ylim()[1] < 20
        assert [[line[0][0] for line in marks.get_segments()] for marks in axes.collections] == [[5], [2, 3]]
