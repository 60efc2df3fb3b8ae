"""What a restart finds in the workdir: a recovery, a damaged file, other data."""

import dataclasses
import shutil
import signal

import jax
import numpy as np
import pytest

import learners
from learners.checkpoint.storage.filesystems import open_directory
from learners.training.recovery import Recovery
from scripts.tools import kill_a_recovery, kill_and_resume
from tests.support.helpers import SGD, assert_identical, single, sweep
from tests.support.places import Place
from tests.training.tasks import Stream, column, linear, log, mean_of_rows, recoveries, weight_of

SLOW_SGD = single(SGD | {"learning_rate": 0.005})


def interrupted(task, before_batch, action):
    def batch(step, rows):
        if step == before_batch:
            action()
        return task.batch(step, rows)

    return dataclasses.replace(task, batch=batch)


def test_a_run_whose_tries_are_used_up_goes_on_while_its_steps_are_finite(tmp_path, capsys):
    task = mean_of_rows(range(50, 10**6), 5)
    result = learners.train(task, SLOW_SGD, tmp_path, steps=150, save_every=20, recover=1, keep=2)
    assert "All 1 of --recover are used up. The steps are finite, so the run goes on." in capsys.readouterr().out
    assert (recoveries(tmp_path), result.metrics["updates"]) == ([(70, 40)], 150)
    assert Place(tmp_path / "checkpoints").names() == ["140", "150", "60.rolled-back"]


@pytest.mark.slow
def test_a_loss_that_is_not_finite_does_not_go_on(tmp_path):
    def loss(variables, batch, key):
        return variables["params"]["w"] + batch[0, 0]

    task = dataclasses.replace(linear(lambda index: np.inf if index > 30 else 0), loss=loss)
    with pytest.raises(learners.DivergenceError, match="the loss is not finite"):
        learners.train(task, SLOW_SGD, tmp_path, steps=150, save_every=20, recover=1)


@sweep(("watch", "expected"), [("loss", []), ("error", [(70, 40)]), (None, [])], quick=[])
def test_watch_names_the_metric_that_must_not_leap(watch, expected, tmp_path):
    def loss(variables, x, key):
        return learners.Loss(x.var() + 0 * variables["params"]["w"], metrics={"error": x.mean()})

    task = dataclasses.replace(mean_of_rows(range(50, 70), 5), loss=loss)
    learners.train(task, SLOW_SGD, tmp_path, steps=100, save_every=20, recover=1, watch=watch)
    assert recoveries(tmp_path) == expected


@pytest.mark.slow
def test_a_branch_that_is_killed_before_its_second_save_recovers_as_an_unbroken_one(tmp_path):
    task = mean_of_rows(range(62, 80), 5)
    keywords = {"steps": 120, "save_every": 20, "recover": 2, "branch_from": tmp_path / "trunk"}
    learners.train(task, SLOW_SGD, tmp_path / "trunk", steps=60, recover=2)
    unbroken = learners.train(task, SLOW_SGD, tmp_path / "unbroken", **keywords)
    with pytest.raises(ZeroDivisionError):
        learners.train(interrupted(task, 61, lambda: 1 / 0), SLOW_SGD, tmp_path / "killed", **keywords)
    resumed = learners.train(task, SLOW_SGD, tmp_path / "killed", **keywords)
    assert recoveries(tmp_path / "killed") == [(80, 60)]
    assert (weight_of(resumed), log(tmp_path / "killed")) == (weight_of(unbroken), log(tmp_path / "unbroken"))


@pytest.mark.slow
def test_a_step_that_was_saved_for_a_signal_does_not_change_a_recovery(tmp_path):
    task = mean_of_rows(range(50, 70), 5)
    keywords = {"steps": 80, "save_every": 20, "recover": 1, "keep": 1}
    preempted = interrupted(task, 44, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        learners.train(preempted, SLOW_SGD, tmp_path, **keywords)
    learners.train(task, SLOW_SGD, tmp_path, **keywords)
    assert recoveries(tmp_path) == [(70, 40)]


@pytest.mark.slow
@pytest.mark.parametrize("is_branch", [False, True])
def test_real_signals_at_random_moments_change_nothing(is_branch, tmp_path):
    signals = [signal.SIGKILL, signal.SIGTERM, signal.SIGKILL]
    assert kill_a_recovery.check(tmp_path, signals, is_branch) > 0


def test_every_damage_to_the_decision_is_found_and_named(tmp_path):
    workdir = open_directory(tmp_path)
    decision = Recovery(1, "a leap", 90, 60, True, {"batches passed over": 30}, None)
    decision.write(workdir)
    assert Recovery.read(workdir) == decision
    sound = workdir.read("recovery.json")
    flipped = [sound[:n] + bytes([sound[n] ^ 1 << n % 8]) + sound[n + 1 :] for n in range(len(sound))]
    for content in [*flipped, *(sound[:n] for n in range(0, len(sound), 7))]:
        (tmp_path / "recovery.json").write_bytes(content)
        with pytest.raises(learners.CheckpointError, match=f"{tmp_path}/recovery.json is damaged"):
            Recovery.read(workdir)


@pytest.mark.slow
@pytest.mark.parametrize("damaged", ["manifest", "arrays"])
def test_a_recovery_that_is_long_done_does_not_ask_for_its_step(damaged, tmp_path):
    task = mean_of_rows(range(75, 90), np.nan)
    keywords = {"steps": 95, "save_every": 30, "keep": 1, "keep_every": 50, "recover": 1, "max_skips": 12}
    expected = weight_of(learners.train(task, SLOW_SGD, tmp_path, **keywords))
    checkpoints = Place(tmp_path / "checkpoints")
    assert (recoveries(tmp_path), checkpoints.names()) == ([(90, 60)], ["0", "50", "95"])
    (checkpoints / "95/manifest/metadata" if damaged == "manifest" else (checkpoints / "95").index_file()).write(b"?")
    with pytest.warns(RuntimeWarning, match="Falling back to step 50"):
        assert weight_of(learners.train(task, SLOW_SGD, tmp_path, **keywords)) == expected
    assert recoveries(tmp_path) == [(90, 60)]


def reading(folder):
    records = [int(text) for path in sorted(folder.iterdir()) for text in path.read_text().split()]
    return linear(records.__getitem__, length=len(records))


@sweep(("name", "steps", "is_refused"), [("a", 3, True), ("z", 3, False), ("a", 9, True), ("z", 9, False)])
def test_a_stream_goes_on_only_if_a_new_file_leaves_its_records_in_place(name, steps, is_refused, tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    (folder / "m").write_text("1 2 3 4 5")
    learners.train(reading(folder), single(), tmp_path / "run", steps=steps, log_every=1)
    (folder / name).write_text("6 7 8")
    if is_refused:
        with pytest.raises(learners.CheckpointError, match="had other data"):
            learners.train(reading(folder), single(), tmp_path / "run", steps=9, log_every=1)
    else:
        learners.train(reading(folder), single(), tmp_path / "run", steps=9, log_every=1)
        assert column(tmp_path / "run", "loss") == [*range(1, 9)]


@pytest.mark.slow
def test_a_stream_with_noise_that_its_state_leaves_out_still_resumes(tmp_path):
    rng = np.random.default_rng(0)
    for steps in (2, 4):
        task = linear(lambda index: index + 1 + rng.uniform(0, 0.1), is_stream=True)
        learners.train(task, single(), tmp_path, steps=steps, log_every=1)
    assert list(map(int, column(tmp_path, "loss"))) == [1, 2, 3, 4]


@pytest.mark.slow
def test_a_final_model_is_written_from_a_short_stream_and_again_once_it_is_damaged(tmp_path):
    task = kill_and_resume.task()
    rows = np.concatenate([task.batch(step, slice(None)) for step in range(6)])[:-3]
    task = dataclasses.replace(task, batch=None, stream=Stream(lambda index: rows[8 * index :][:8], length=6))
    learner = learners.CompositeLearner("default")
    result = learners.train(task, learner, tmp_path, steps=9)
    final = learners.load_variables(tmp_path / "final/ema", result.variables)

    blank = final | {"batch_stats": {"mean": np.zeros(8)}}  # from here, a pass leaves a tenth of its batch's mean
    passes = [task.loss(blank, batch, jax.random.key(0)) for batch in np.split(rows[:40], 5)]
    tenths = [each.state_updates["batch_stats"]["mean"] for each in passes]
    np.testing.assert_allclose(final["batch_stats"]["mean"], 10 * np.mean(tenths, axis=0), atol=1e-5)

    Place(tmp_path / "final/ema/5").index_file().delete()
    learners.train(task, learner, tmp_path, steps=9)
    assert Place(tmp_path / "final/ema").names() == ["5", "5.damaged"]
    assert_identical(learners.load_variables(tmp_path / "final/ema", result.variables), final)


@pytest.mark.slow
def test_checkpoints_that_go_missing_after_a_crash_under_recover_are_noticed(tmp_path):
    with pytest.raises(ZeroDivisionError):
        learners.train(interrupted(linear(), 5, lambda: 1 / 0), single(), tmp_path, steps=9, recover=1)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(learners.CheckpointError, match="Put the checkpoints back"):
        learners.train(linear(), single(), tmp_path, steps=9, recover=1)


@pytest.mark.slow
@pytest.mark.parametrize(("save_every", "step"), [(4, 4), (100, 0)])
def test_a_recovery_from_a_streams_last_batches_ends_with_the_step_before(save_every, step, tmp_path):
    scored = {"evaluate": lambda variables, batch: {"loss": variables["params"]["w"]}, "held_out": [np.zeros(2)]}
    task = linear(lambda index: 1 if index < 6 else np.nan, length=10, **scored)
    metrics = learners.train(task, single(), tmp_path, steps=99, recover=1, save_every=save_every).metrics
    assert (metrics["step"], metrics["eval/live/loss"]) == (step, -step)


@pytest.mark.slow
def test_a_new_file_in_the_data_folder_is_a_difference_but_no_reason_to_roll_back_again(tmp_path, capsys):
    folder = tmp_path / "data"
    folder.mkdir()
    learners.train(linear(), single(), tmp_path / "run", data=folder, steps=2)
    learners.train(linear(), single(), tmp_path / "run", data=folder, steps=3, from_step=2)
    assert "differs" not in capsys.readouterr().out
    (folder / "new").touch()
    learners.train(linear(), single(), tmp_path / "run", data=folder, steps=4, from_step=2)
    output = capsys.readouterr().out
    assert ('data files: "0 names' in output, "has been made before" in output) == (True, True)


@pytest.mark.slow
def test_a_run_that_adds_recover_later_knows_how_far_its_loss_has_fallen(tmp_path):
    def loss_at(index):  # a curriculum's next stage undoes a twentieth of the fall
        return 4 * np.exp(-index / 30) + 0.15 * (index >= 400) + 0.002 * np.random.default_rng(index).normal()

    learners.train(linear(loss_at), single(), tmp_path, steps=300)
    learners.train(linear(loss_at), single(), tmp_path, steps=500, recover=1, seed=1)
    assert recoveries(tmp_path) == []
