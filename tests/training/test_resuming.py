"""`learners train`, run again."""

import dataclasses
import errno
import json
import os
import shutil

import numpy as np
import pytest

import learners
from scripts.tools import kill_and_resume
from tests.support.helpers import SGD, single
from tests.support.places import Place, start_python
from tests.support.runs import TINY, lines

FAULTY = "--task tests.support.runs:faulty"


@pytest.mark.slow
def test_a_rollback_happens_once_for_one_command(command, place):
    train = f"train default {TINY} --workdir {place.root} --save-every 2 --log-every 1 --keep 3"
    command(f"{train} --steps 6")
    old = lines(place)
    assert "only the steps 6, 4, 2" in command(f"{train} --from-step 3", status=2)

    again = f"{train} vars.lr=1e-4 --from-step 2"
    assert "Set aside: 4.rolled-back, 6.rolled-back" in command(f"{again} --steps 4")
    assert "has been made before.\nResuming from step 4" in command(f"{again} --steps 8")
    assert (place / "checkpoints").names() == ["4", "4.rolled-back", "6", "6.rolled-back", "8"]
    assert ([line["step"] for line in lines(place)], lines(place, "metrics.rolled-back.jsonl")) == ([*range(1, 9)], old)
    assert (lines(place)[:2] == old[:2], lines(place)[3] == old[3]) == (True, False)
    assert (place / "final/ema").names() == ["6.rolled-back", "8"]
    assert "Set aside: 6.rolled-back" in command(f"inspect {place.root}")


@pytest.mark.slow
def test_another_command_rolls_back_to_the_same_step_again(command, tmp_path):
    train = f"train default {TINY} --workdir run --save-every 2 --steps 4"
    command(train)
    for rate in ("1e-4", "1e-5"):
        assert "Rolled back" in command(f"{train} vars.lr={rate} --from-step 2")
    assert Place(tmp_path / "run/checkpoints").names() == ["2", "4", "4.rolled-back", "4.rolled-back.1"]


@pytest.mark.slow
def test_a_rollback_is_remembered_though_its_only_step_was_damaged(command, tmp_path):
    train, run = f"train default {TINY} --workdir run --save-every 2", Place(tmp_path / "run")
    command(f"{train} --steps 4")
    assert "lies beyond" in command(f"{train} --steps 1 --from-step 2", status=2)
    command(f"{train} --steps 2 --from-step 2")
    assert [line["step"] for line in lines(run)] == [1]
    command(f"{train} --steps 3 --from-step 2")
    (run / "checkpoints/3").index_file().delete()
    with pytest.warns(RuntimeWarning, match="Falling back to step 2"):
        command(f"{train} --steps 4 --from-step 2")
    assert "has been made before.\nResuming from step 4" in command(f"{train} --steps 5 --from-step 2")


@pytest.mark.slow
def test_a_migration_applies_once(command, tmp_path):
    train = f"train default {TINY} --log-every 1"
    command(f"{train} --workdir whole --steps 2")
    shutil.copytree(tmp_path / "whole", tmp_path / "broken")
    train += " --migrate --rename head/kernel="
    command(f"{train} --workdir whole --steps 6")
    assert "Started afresh" in command(f"{train} --workdir broken --steps 4")
    assert "'head/kernel' was applied before step 4" in command(f"{train} --workdir broken --steps 6")
    assert lines(Place(tmp_path / "broken"))[-1] == lines(Place(tmp_path / "whole"))[-1]


def with_options(data, batch_size):
    task = kill_and_resume.task()
    return dataclasses.replace(task, batch_size=batch_size, batch=lambda *at: task.batch(*at)[:batch_size])


@pytest.mark.slow
def test_each_difference_from_the_saved_run_is_printed(command, tmp_path):
    (tmp_path / "c.json").write_text(json.dumps(kill_and_resume.CONFIG))
    (tmp_path / "a.txt").write_text("one")
    train = "train c.json --task tests.training.test_resuming:with_options --data a.txt --workdir run"
    command(f"{train} --batch-size 8 --steps 1")
    assert "differs" not in command(f"{train} --batch-size 8 --steps 2 --keep 1")
    (tmp_path / "a.txt").write_text("two")
    output = command(f"{train} learners.all.optimizer.learning_rate=0.5 --batch-size 4 --seed 1 --steps 3")
    for line in ("seed: 0 -> 1", "batch size: 8 -> 4", "data content: ", "optimizer.learning_rate: 0.01 -> 0.5"):
        assert line in output
    assert "all/learning_rate: 0.01 before, 0.5 now" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "status", "steps"),
    [
        ("--data 5,6,7 --max-skips 2", 1, ["4"]),
        ("--data 5,6,!6", 1, ["4"]),
        ("--data 5 skip.nonfinite=false", 1, ["4"]),
        ("--data 5,6,7", 0, ["10"]),  # the run makes up for them
        ("--data 3 --keep-every 3", 0, ["3", "6", "8"]),
        ("--data 5,!5", 143, ["4", "5"]),  # one bad batch is no divergence, but may be the start of one
    ],
)
def test_a_diverged_run_never_replaces_the_good_step(command, tmp_path, options, status, steps):
    output = command(f"train default {FAULTY} --workdir run --steps 7 --save-every 2 --keep 1 {options}", status)
    assert (Place(tmp_path / "run/checkpoints").names(), "step 4 is intact" in output) == (steps, status == 1)


@pytest.mark.slow
def test_final_models_come_after_the_checkpoint(command, tmp_path):
    train, run = f"train default {TINY} --workdir run --steps 2", tmp_path / "run"
    command(train)
    shutil.rmtree(run / "checkpoints")
    (run / "metrics.jsonl").unlink()
    command(f"{train} --seed 1")
    assert Place(run / "final/ema").names() == ["2", "2.rolled-back"]
    expected = (run / "final/ema/2/manifest/metadata").read_text()

    shutil.rmtree(run)
    Place(run / "final/ema/2/notes.txt").write(b"")
    assert "is in the way" in command(f"{train} --seed 1", status=2)
    shutil.rmtree(run / "final")
    assert "already at step 2" in command(f"{train} --seed 1")
    assert (run / "final/ema/2/manifest/metadata").read_text() == expected


@pytest.mark.slow
def test_milestones_and_the_best_step(command, place):
    train = f"train default {TINY} --workdir {place.root} --save-every 2 --keep 1 --keep-every 3 --steps 8"
    assert "Did you mean 'eval/ema/loss'" in command(f"{train} --keep-best eval/emma/loss", status=2)
    command(f"{train} --keep-best max:eval/loss")
    scores = {line["step"]: line["eval/live/loss"] for line in lines(place) if "eval/live/loss" in line}
    assert list(scores) == [2, 3, 4, 6, 8]
    assert (place / "checkpoints").names() == [str(step) for step in sorted({max(scores, key=scores.get), 3, 6, 8})]


@pytest.mark.slow
def test_the_record_survives_bad_bytes_and_a_listing_that_fails(command, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    train, run, listdir = f"train default {TINY} --workdir ~/run", Place(tmp_path / "home/run"), os.listdir
    command(f"{train} --steps 2")
    record = (run / "metrics.jsonl").read() + b'\xff\xfe\n[]\n{"step": "3"}\n{"step": 3, "lo'
    (run / "metrics.jsonl").write(record)

    def failing(path):
        if "checkpoints" in str(path):
            raise OSError(errno.EIO, "Input/output error")
        return listdir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", failing)
        assert "Input/output error" in command(f"{train} --steps 3", status=2)
    assert (run / "metrics.jsonl").read() == record
    command(f"{train} --steps 3")
    assert ([line["step"] for line in lines(run)], "~" in os.listdir(tmp_path)) == ([1, 2, 3], False)


@pytest.mark.slow
def test_a_second_run_on_one_workdir_touches_nothing(command, place):
    program = "c = learners.Checkpointer(sys.argv[1], LEARNER); c.save(*at(1)); print(c.steps, flush=True); input()"
    (place / "metrics.jsonl").write(b'{"step": 5}\n')
    with start_python(program, place / "checkpoints") as other:
        try:
            assert other.stdout.readline() == "[1]\n"
            assert "Another run is writing" in command(f"train default {TINY} --workdir {place.root}", status=2)
        finally:
            other.kill()
    assert lines(place) == [{"step": 5}]


def overflowing():
    """Its float16 gradients overflow at any loss scale above 2**15."""
    task = kill_and_resume.task()

    def loss(variables, x, key):
        value = task.loss(variables, x, key).value
        return learners.Loss(value.astype(np.float16).astype(np.float32), aux={"rows": x}, reduce={"rows": "rows"})

    return dataclasses.replace(task, loss=loss)


@pytest.mark.slow
def test_overflows_while_the_scale_settles_stop_nothing_and_inputs_are_set(command, tmp_path):
    (tmp_path / "half.yaml").write_text(
        "{extends: default, loss_scale: {init: 1048576}, inputs: {lr: 1},"
        " learners: {rest: {optimizer: {learning_rate: '${vars.rate}'}}}, vars: {rate: {input: lr}}}"
    )
    train = "train half.yaml --task tests.training.test_resuming:overflowing --workdir run --max-skips 2 --log-every 1"
    command(f"{train} --steps 1 --input lr=0.5")
    assert "input lr: 0.5 -> 0.25" in command(f"{train} --steps 3 --input lr=0.25")
    records = lines(Place(tmp_path / "run"))
    assert [line["skipped"] for line in records] == [1] * 5 + [0] * 3
    assert (records[-1]["loss_scale"], records[-1]["rest/learning_rate"]) == (2**15, 0.25)
    assert "Did you mean 'lr'" in command(f"{train} --input lrr=1", status=2)
    assert "must lie in [0, inf)" in command(f"{train} --input lr=-1", status=2)


@pytest.mark.slow
def test_skips_never_cut_a_cooldown_short(command, tmp_path):
    rate = {"name": "linear_schedule", "init_value": 0.1, "end_value": 0, "transition_steps": "100%"}
    single(SGD | {"learning_rate": rate}, total_steps=60).config.save(tmp_path / "cool.yaml")
    train = f"train cool.yaml {FAULTY} --data 7,55 --workdir run --save-every 10"
    command(train)
    last = lines(Place(tmp_path / "run"))[-1]
    assert (last["step"], last["total_skips"], last["main/learning_rate"]) == (62, 2, pytest.approx(0.1 / 60, rel=1e-4))
    assert Place(tmp_path / "run/checkpoints").names() == ["10", "20", "30", "40", "50", "60", "62"]
    assert "is already at step 62" in command(train)
    assert "beyond `total_steps` (60)" in command(f"{train} --steps 61", status=2)


@pytest.mark.slow
def test_a_constant_rate_may_run_past_total_steps(command, tmp_path):
    single(SGD, total_steps=2).config.save(tmp_path / "flat.yaml")
    assert "Step 3:" in command(f"train flat.yaml {TINY} --steps 3")
    assert "`total_steps` (20)" in command(f"train default total_steps=20 {TINY} --steps 60", status=2)


def test_an_average_cannot_take_the_name_of_other_weights(command):
    assert "`live` is the name" in command(f"train default averages.live.decay=0.9 {TINY}", status=2)
    overrides = "averages.slow.decay=0.9 learners.rest.lookahead=true"
    assert "averages.slow" in command(f"train default {overrides} {TINY}", status=2)


@pytest.mark.slow
def test_checkpoints_that_have_gone_cost_no_record(command, tmp_path):
    train, run = f"train default {FAULTY} --workdir run --steps 4", tmp_path / "run"
    assert "No checkpoint was written" in command(f"{train} --data 1,2 --max-skips 2 --log-every 1", status=1)
    command(f"{train} --data none")
    (run / "checkpoints").rename(tmp_path / "elsewhere")
    before = Place(run).files()
    assert "records a run up to step 4" in command(f"{train} --data none", status=2)
    assert not (run / "checkpoints").exists()
    (run / "checkpoints").symlink_to(tmp_path / "unmounted")
    assert "which is not there" in command(f"{train} --data none", status=2)
    (run / "checkpoints").unlink()
    assert Place(run).files() == before


def best_at_15():
    """Under SGD at a rate of 1, the weight is the number of the step."""
    return learners.Task(
        init=lambda key: {"params": {"w": np.float32(0)}},
        loss=lambda variables, batch, key: -variables["params"]["w"],
        batch_size=1,
        batch=lambda step, rows: np.zeros(1, np.float32)[rows],
        evaluate=lambda variables, batch: {"loss": abs(variables["params"]["w"] - 15)},
        held_out=[np.zeros(1, np.float32)],
    )


@pytest.mark.slow
def test_the_best_evaluation_is_saved_between_the_periodic_saves(command, tmp_path):
    (tmp_path / "sgd.json").write_text(json.dumps(single(SGD).config.to_dict()))
    train = "train sgd.json --task tests.training.test_resuming:best_at_15 --workdir run --eval-every 5 --save-every 10"
    for steps, kept in ((20, ["10", "15", "20", "5"]), (30, ["10", "15", "20", "30", "5"])):
        command(f"{train} --keep-best eval/loss --steps {steps}")
        assert Place(tmp_path / "run/checkpoints").names() == kept
    command(f"{train} --keep 1 --steps 40")
    assert Place(tmp_path / "run/checkpoints").names() == ["15", "40"]
