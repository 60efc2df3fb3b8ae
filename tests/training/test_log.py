"""The lines of `metrics.jsonl`: whole updates, the speed of a run, and what a full disk does to them."""

import dataclasses
import errno
import gzip
import io
import json
import subprocess
import sys
import types

import jax
import numpy as np
import pytest

import learners
from learners.checkpoint.storage.filesystems import Disk
from learners.jobs.job import Job
from learners.training import data, metrics_file, speed
from learners.training.stepper import Stepper
from tests.support.helpers import single, sweep
from tests.support.places import ROOT
from tests.training import tasks
from tests.training.tasks import column, linear, log, weight_of


@sweep(("length", "expected"), [(7, -8.5), (8, -9), (1, -1)])
def test_the_end_of_a_stream_flushes_the_last_group(length, expected, tmp_path):
    result = learners.train(linear(length=length), single(accumulate=4), tmp_path, steps=9)
    assert (weight_of(result), result.metrics["step"], result.metrics["updated"]) == (expected, length, 1)


def test_a_line_is_the_first_whole_update_at_or_after_each_log_every(tmp_path):
    ramp = {"name": "linear_schedule", "init_value": 1, "end_value": 4, "transition_steps": 3}
    learners.train(linear(weight_at=lambda index: 1 + index % 3), single(accumulate=ramp), tmp_path, steps=15)
    ends = np.cumsum([1, 2, 3] + [4] * 12)
    lines = log(tmp_path)
    assert [line["step"] for line in lines] == [1, 10, 22, 30, 42, 50, 54]
    for line in lines:
        updates = list(ends).index(line["step"]) + 1
        steps = np.arange(ends[updates - 2] if updates > 1 else 0, line["step"]) + 1
        mean = np.average(steps, weights=1 + (steps - 1) % 3)
        expected = {"loss": mean, "mean": mean, "grad_norm": mean, "row_mean": steps.mean(), "sum": steps.sum()}
        expected |= {"max": steps[-1], "min": steps[0], "updated": 1, "updates": updates}
        expected["weight_seen"] = sum(1 + index % 3 for index in range(line["step"]))
        assert {name: line[name] for name in expected} == pytest.approx(expected)


@pytest.mark.slow
def test_a_dropped_call_has_a_line_of_its_own_and_no_part_in_its_group(tmp_path):
    task = linear(lambda index: np.nan if index in (1, 4, 7) else index + 1, length=8)
    result = learners.train(task, single(accumulate=3), tmp_path, steps=9, log_every=1)
    assert [(line["step"], line["loss"]) for line in log(tmp_path)] == [
        (2, None), (4, pytest.approx(8 / 3)), (5, None), (8, 6.5),
    ]  # fmt: skip
    assert weight_of(result) == pytest.approx(-8 / 3 - 6.5)


@pytest.mark.slow
def test_a_resume_in_the_middle_of_a_group_changes_no_line_and_evaluations_wait_for_the_update(tmp_path):
    scored = {"evaluate": lambda variables, batch: {"loss": variables["params"]["w"]}, "held_out": [np.zeros(2)]}
    keywords = {"steps": 4, "save_every": 6, "log_every": 5, "eval_every": 6}
    for name in ("whole", "resumed"):
        learners.train(linear(**scored), single(accumulate=4), tmp_path / name, **keywords)
    learners.train(linear(**scored), single(accumulate=4), tmp_path / "resumed", from_step=6, **keywords)
    assert log(tmp_path / "resumed") == log(tmp_path / "whole")
    assert column(tmp_path / "whole", "step") == [4, 8, 12, 16]
    assert column(tmp_path / "whole", "eval/live/loss") == [None, -9, -19.5, -34]


@pytest.mark.slow
def test_the_weight_is_that_of_all_microbatches_on_all_devices(tmp_path):
    def loss(variables, tokens, key):
        return learners.Loss(variables["params"]["w"], tokens.sum())

    task = tasks.task_of(loss, lambda index: np.arange(8), 8)
    result = learners.train(task, single(microbatches=2), tmp_path, steps=3, mesh="data=2")
    assert result.metrics["weight_seen"] == 3 * 28


def test_the_speed_leaves_out_compiling_saving_and_evaluating(tmp_path, monkeypatch):
    """The clock stands still, but for the work that the test makes it count."""
    now = [0.0]

    def taking(seconds, function):
        def slow(*arguments, **keywords):
            now[0] += seconds
            return function(*arguments, **keywords)

        return slow

    for module in (speed, data):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(Job, "evaluate", taking(1000, Job.evaluate))
    monkeypatch.setattr(learners.Checkpointer, "save", taking(1000, learners.Checkpointer.save))
    monkeypatch.setattr(Stepper, "read_reports", taking(3, Stepper.read_reports))
    task = linear(weight_at=lambda index: 5, evaluate=lambda variables, batch: {"loss": 0.0}, held_out=[np.zeros(2)])

    def compiling(step, rows):  # this is a wait for data like any other
        return np.asarray(jax.jit(lambda x: x)(task.batch(step, rows)))

    slow = dataclasses.replace(task, loss=taking(1000, task.loss), batch=taking(1, compiling))
    learners.train(slow, single(), tmp_path, steps=8, log_every=4, save_every=2, eval_every=4)

    first, _, last = log(tmp_path, speed=True)
    assert first["step_seconds"] < 10
    assert {name: last[name] for name in tasks.SPEED[:4]} == {
        "step_seconds": 2.5,
        "data_wait_seconds": 1,
        "examples_per_second": 2 / 2.5,
        "weight_per_second": 5 / 2.5,
    }


@pytest.mark.device
def test_the_peak_memory_is_logged_where_the_device_tells_it(tmp_path):
    metrics = learners.train(linear(), single(), tmp_path, steps=1).metrics
    statistics = jax.local_devices()[0].memory_stats()
    if statistics is None:
        assert "peak_memory_bytes" not in metrics
    else:
        assert 0 < metrics["peak_memory_bytes"] <= statistics["peak_bytes_in_use"]


def test_the_progress_line_shows_the_speed_and_the_fullest_device(tmp_path, monkeypatch, capsys):
    devices = [types.SimpleNamespace(memory_stats=lambda n=n: {"peak_bytes_in_use": n * 2**30}) for n in (1, 3, 2)]
    monkeypatch.setattr(Job, "local_devices", devices)
    assert learners.train(linear(), single(), tmp_path, steps=2).metrics["peak_memory_bytes"] == 3 * 2**30
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "2/2" in line)
    assert all(text in line for text in ("loss 2.0000", "examples/s", "data", "peak 3.0 GiB"))


@pytest.mark.slow
@pytest.mark.device
def test_a_profile_holds_the_steps_that_were_asked_for(command, tmp_path):
    train = "train diffusion --task tests.training.tasks:by_step --workdir run --profile"
    assert "The profile is in" in command(f"{train} 3:5 --steps 9")
    (trace,) = (tmp_path / "run/profile").rglob("*.trace.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    assert {int(event["args"]["step_num"]) for event in events if "step_num" in event.get("args", {})} == {4, 5}
    assert "took none of the steps 4 to 5" in command(f"{train} 3:5 --steps 10")
    assert "START:STOP" in command(f"{train} 3", status=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["updates", "step_seconds"])
def test_a_metric_may_not_take_a_name_of_the_log(name, tmp_path):
    task = dataclasses.replace(linear(), loss=lambda v, *_: learners.Loss(v["params"]["w"], metrics={name: 1.0}))
    with pytest.raises(learners.ConfigError, match=f"metric named '{name}'"):
        learners.train(task, single(), tmp_path, steps=1)


@pytest.mark.slow
def test_an_escape_character_in_a_name_stays_text(tmp_path, capsys):
    name = "\x1b[2J/loss"
    task = linear(evaluate=lambda variables, batch: {name: 0.0}, held_out=[np.zeros(2)])
    task = dataclasses.replace(task, loss=lambda v, *_: learners.Loss(v["params"]["w"], metrics={name: 1.0}))
    learners.train(task, single(), tmp_path, steps=2)  # a warning about a glyph, which quotes it, would fail the test
    output = capsys.readouterr().out
    assert ("\x1b" in output, r"\x1b[2J/loss" in output, column(tmp_path, name)) == (False, True, [1, 1])


def no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["metrics.png", "tensorboard", "profile"])
def test_a_full_disk_costs_only_a_warning_for_what_the_run_can_do_without(name, tmp_path, monkeypatch):
    write = Disk.write
    monkeypatch.setattr(Disk, "write", lambda self, path, data: (no_space if name in path else write)(self, path, data))
    if name == "tensorboard":
        monkeypatch.setattr("tensorboardX.summary.scalar", no_space)
    keywords = {"tensorboard": name == "tensorboard", "profile": (1, 2) if name == "profile" else None}
    with pytest.warns(RuntimeWarning, match=f"{name} could not be written: .*No space left"):
        assert weight_of(learners.train(linear(), single(), tmp_path, steps=30, log_every=1, **keywords)) == -465


def test_lines_wait_until_the_disk_has_room_again(tmp_path, monkeypatch):
    calls = []

    class Filling(io.FileIO):
        def write(self, data):
            calls.append(data)
            return no_space() if len(calls) == 3 else super().write(data[:9] if len(calls) == 2 else data)

    monkeypatch.setattr(metrics_file, "io", types.SimpleNamespace(FileIO=Filling))
    with pytest.warns(RuntimeWarning, match="metrics.jsonl is not up to date"):
        learners.train(linear(), single(), tmp_path, steps=5, log_every=1)
    assert column(tmp_path, "loss") == [1, 2, 3, 4, 5]


def large():
    return dataclasses.replace(
        linear(),
        init=lambda key: {"params": {"w": jax.random.normal(key, (512, 512))}},
        loss=lambda variables, batch, key: (variables["params"]["w"] ** 2).mean(),
    )


@pytest.mark.slow
def test_a_checkpoint_that_finds_no_room_ends_in_one_message(tmp_path):
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, 2**19))"
    program = f"import resource, learners.cli.main as cli; {limit}; cli.main()"
    flags = f"train diffusion --task tests.training.test_log:large --steps 2 --workdir {tmp_path}".split()
    result = subprocess.run([sys.executable, "-B", "-c", program, *flags], cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (2, False), result.stderr
    assert result.stderr.splitlines()[-1].startswith(f"Saving {tmp_path}/checkpoints/2 failed")


@pytest.mark.slow
def test_a_line_is_written_as_soon_as_its_update_is_made(tmp_path):
    asked, logged = [], []
    task = linear(lambda index: asked.append(index + 1) or 1, on_log=lambda step, _: logged.append((step, asked[-1])))
    learners.train(task, single(accumulate=3), tmp_path, steps=40, log_every=50)
    assert logged == [(3, 3), (51, 51), (102, 102), (120, 120)]


@pytest.mark.slow
def test_a_step_within_a_group_competes_with_the_loss_of_its_last_update(tmp_path):
    task = linear(lambda index: 5 if index == 4 else 20 - index)
    learners.train(task, single(accumulate=4), tmp_path, steps=3, save_every=5, keep=1, keep_best="loss")
    assert learners.Checkpointer(tmp_path / "checkpoints", single()).steps == [12]


def test_the_skips_before_a_crash_are_logged(tmp_path):
    with pytest.raises(IndexError):
        learners.train(linear([1, 1, np.nan, 1].__getitem__), single(), tmp_path, steps=9)
    assert column(tmp_path, "loss") == [1, None]
