"""`--branch-from`, `--cooldown`, `--grow` and the task's hook."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import learners
from learners.checkpoint.storage.store import Store
from learners.checkpoint.storage.writer import Writer
from learners.config.cooldown import cooled
from learners.jobs.job import Job
from learners.tasks import text
from scripts.tools import kill_and_resume
from tests.support.helpers import SGD, assert_close, params, single, sweep
from tests.support.places import Place
from tests.support.runs import TINY, lines

TRAIN = "train default --save-every 4 --log-every 1"
RISING = {"name": "linear_schedule", "init_value": 0, "end_value": 1, "transition_steps": 8}


def files(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def test_a_branch_without_a_change_equals_the_trunk_which_may_still_run(command, tmp_path, still_heartbeat):
    command(f"{TRAIN} {TINY} --workdir trunk --steps 12 --eval-every 8")
    running = Writer(Store(tmp_path / "trunk/checkpoints"))
    running.lock()
    branch = f"{TRAIN} {TINY} --workdir branch --branch-from trunk --from-step 4"
    before = files(tmp_path / "trunk")
    command(f"{branch} --steps 8")
    assert "Resuming from step 8" in command(f"{branch} --steps 12")
    assert files(tmp_path / "trunk") == before
    running.close()
    assert lines(Place(tmp_path / "branch")) == lines(Place(tmp_path / "trunk"))[4:]
    assert kill_and_resume.contents(tmp_path / "branch", 12)[0] == kill_and_resume.contents(tmp_path / "trunk", 12)[0]


@pytest.mark.slow
def test_a_cooldown_ends_by_itself_and_resumes_without_the_trunk(command, tmp_path, monkeypatch):
    command(f"{TRAIN} {TINY} --workdir trunk --steps 12")
    (Place(tmp_path) / "trunk/checkpoints/12").index_file().delete()
    before, branch = files(tmp_path / "trunk"), f"{TRAIN} {TINY} --workdir cool --branch-from trunk --cooldown 5"
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="Falling back to step 8"):
        patch.setattr("learners.training.metrics_writer.MetricsWriter.write", lambda *_: open("no such file"))  # noqa: SIM115
        command(branch, status=2)
    assert files(tmp_path / "trunk") == before
    (tmp_path / "trunk").rename(tmp_path / "gone")
    command(branch)
    trunk, cool = lines(Place(tmp_path / "gone")), lines(Place(tmp_path / "cool"))
    assert [line["step"] for line in cool] == [9, 10, 11, 12, 13]
    for name in ("matrices/learning_rate", "rest/learning_rate"):
        assert [line[name] for line in cool] == pytest.approx([trunk[8][name] * x for x in (1, 0.8, 0.6, 0.4, 0.2)])
    assert "already at step 13" in command(branch)


@pytest.mark.slow
def test_a_branch_needs_a_workdir_of_its_own(command):
    train = f"{TRAIN} {TINY}"
    for workdir in ("trunk", "other"):
        command(f"{train} --workdir {workdir} --steps 4")
    command(f"{train} --workdir branch --branch-from trunk --cooldown 2")
    for options, message in (
        ("--workdir trunk --branch-from ./trunk/checkpoints", "a --workdir of its own"),
        ("--workdir other --branch-from trunk", "already holds a run"),
        ("--workdir branch --branch-from trunk --cooldown 3", "from step 4 of trunk, with a --cooldown of 2"),
        ("--workdir branch --branch-from other --cooldown 2", "from step 4 of trunk"),
        ("--workdir new --branch-from branch", "branch is a cooldown"),
        ("--workdir new --branch-from trunk --from-step 3", "no step 3"),
        ("--workdir new --branch-from nowhere", "no checkpoint in"),
        ("--workdir new --cooldown 2", "needs --branch-from"),
    ):
        assert message in command(f"{train} {options}", status=2)


@sweep(
    ("optimizer", "more", "rate"),
    [
        (SGD | {"learning_rate": RISING}, {"lr_scales": [{"scale": RISING}]}, 0.25),
        (SGD, {}, 1),
        ([{"name": "scale", "step_size": 0.5}, {"name": "sign_sgd", "learning_rate": 2}], {}, 2),
        (SGD | {"learning_rate": {"input": "x", "times": RISING}}, {"inputs": {"x": 3}}, 1.5),
        ([{"name": "scale", "step_size": -2}, {"name": "scale_by_schedule", "step_size_fn": RISING}], {}, 1),
    ],
)
def test_every_form_of_a_rate_falls_on_a_line(optimizer, more, rate):
    learner, one = single(optimizer, **more), {"w": jnp.ones(())}
    state, changes = learner.init(params(w=0)), []
    for step in range(7):
        learner = learners.CompositeLearner(cooled(learner.config, 4, 2)) if step == 4 else learner
        variables, state, _ = learner.update(params(w=0), state, one)
        changes.append(-variables["params"]["w"])
    assert_close(changes[4:], [rate, rate / 2, 0])


def test_an_independent_decay_cools_too_and_a_learner_without_a_rate_is_refused():
    learner = single(SGD | {"learning_rate": RISING}, {"independent_decay": {"rate": 0.1}})
    state = learner.init(params(w=1))
    for _ in range(5):
        state = learner.update(params(w=1), state, {"w": jnp.zeros(())})[1]
    found = learners.CompositeLearner(cooled(learner.config, 4, 2)).update(params(w=1), state, {"w": jnp.zeros(())})[0]
    assert_close(found, params(w=1 - 0.1 * 0.5 * 0.5))
    for optimizer in ({"name": "lbfgs"}, {"name": "rprop", "learning_rate": 0.1}):
        with pytest.raises(learners.ConfigError, match="no rate to lower"):
            cooled(single(optimizer).config, 4, 2)


def vocabulary(data):
    def batch(step, rows):
        return np.arange(8)[rows]

    return learners.Task(
        init=lambda key: nnx.Embed(int(data), 4, rngs=nnx.Rngs(key)),
        loss=lambda model, x: model(x).sum(),
        batch_size=8,
        batch=batch,
    )


@pytest.mark.slow
def test_a_vocabulary_grows_on_a_resume_in_a_branch_and_from_weights(command, tmp_path):
    (tmp_path / "c.json").write_text(json.dumps(single().config.to_dict()))
    train = "train c.json --task tests.training.test_branching:vocabulary"
    command(f"{train} --data 32 --workdir a --steps 2")
    train += " --data 40 --steps 4"
    assert "grow='its/path'" in command(f"{train} --workdir a", status=2)
    command(f"{train} --workdir b --init-from a --grow embedding")
    for options in ("--workdir c --branch-from a", "--workdir a"):
        assert "embedding, grown from [32, 4]" in command(f"{train} {options} --grow embedding")


@sweep("make", [text.scanned_task, text.task])
@pytest.mark.slow
def test_muon_clip_holds_the_attention_logits_at_its_limit(make):
    def largest(task):
        job = Job(
            task,
            learners.CompositeLearner(learners.load_config("muon_clip", ["total_steps=20", "inputs.qk_clip=2"])),
            None,
        )
        step, variables = job.step(0), job.create(0)
        state = job.learner.init(variables)
        for _ in range(6):
            variables, state, _ = step(variables, state, job.batch(0))
        return job.loss(variables, job.batch(0), jax.random.key(0)).aux["largest"]

    assert largest(dataclasses.replace(make(), after_update=None)).min() > 3
    assert_close(largest(make()), np.full((2, 3), 2, np.float32), 0.25)
