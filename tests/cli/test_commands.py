import dataclasses
import json

import numpy as np
import pytest
import typer
from safetensors.numpy import save_file
from typer.testing import CliRunner

import learners
from learners.cli.main import app
from learners.tasks import digits
from scripts.tools import kill_and_resume

TINY = "--task scripts.tools.kill_and_resume:task"


def records(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.slow
def test_digits_reaches_97_percent(command, tmp_path):
    output = command("train digits --task digits --workdir run --tensorboard")
    last = records(tmp_path / "run")[-1]
    assert (last["step"], "learner kernels" in output) == (600, True)
    assert min(last["eval/live/accuracy"], last["eval/ema/accuracy"]) >= 0.97
    assert (tmp_path / "run/metrics.png").read_bytes().startswith(b"\x89PNG")
    assert b"kernels/learning_rate" in next((tmp_path / "run/tensorboard").iterdir()).read_bytes()

    task = digits.task()
    like = task.init(np.zeros(2, np.uint32))
    final, ema = (
        learners.load_variables("run/final/ema", like),
        learners.load_variables("run/checkpoints", like, average="ema"),
    )
    assert np.array_equal(final["params"]["head"]["kernel"], ema["params"]["head"]["kernel"])
    assert not np.array_equal(final["batch_stats"]["norm_0"]["mean"], ema["batch_stats"]["norm_0"]["mean"])
    assert task.evaluate(final, task.held_out[0])["accuracy"] == pytest.approx(last["eval/ema/accuracy"])


@pytest.mark.slow
def test_kfac_trains_digits(command, tmp_path):
    command("train kfac --task digits --steps 30 --workdir run")
    first, *_, last = records(tmp_path / "run")
    assert last["loss"] < first["loss"] / 2
    assert (first["layers/inverse_period"], last["layers/inverse_period"]) == (5, 10)


@pytest.mark.slow
def test_text_learns_a_file_on_a_mesh(command, tmp_path):
    (tmp_path / "a.txt").write_text("to be or not to be, " * 40)
    output = command("train default total_steps=20 --data a.txt --steps 12 --mesh fsdp=2,model=2 --batch-size 4")
    lines = records(tmp_path / "runs/default-text")
    assert [line["step"] for line in lines] == [1, 10, 12]
    assert lines[-1]["eval/live/loss"] < lines[0]["loss"] / 2
    assert "fsdp, model" in output


@pytest.mark.slow
def test_resume_migrate_and_inspect(command, tmp_path):
    command(f"train default {TINY} --steps 2 --workdir run")
    assert "already at step 2" in command(f"train default {TINY} --steps 2 --workdir run")
    changed = f"train default averages.slow.decay=0.5 {TINY} --steps 4 --workdir run"
    assert "--migrate" in command(changed, status=2)
    assert "Started afresh" in command(f"{changed} --migrate")
    assert [line["step"] for line in records(tmp_path / "run")] == [1, 2, 4]

    facts = json.loads(command("inspect run --json"))
    assert [step["step"] for step in facts["steps"]] == [2, 4]
    assert facts["learners"]["matrices"] == {"algorithms": ["muon"], "leaves": 1, "bytes": 256 + 12}
    assert "total_steps: 400" in command("inspect run")
    assert json.loads(command("explain default --checkpoint run --json"))["parameters"] == 144


def poisoned():
    task = kill_and_resume.task()
    return dataclasses.replace(
        task, batch=lambda step, rows: task.batch(step, rows) * np.float32(1 if step < 5 else np.nan)
    )


@pytest.mark.slow
def test_a_long_run_of_skips_stops_and_keeps_the_last_good_step(command, tmp_path):
    task = "--task tests.cli.test_commands:poisoned"
    message = command(f"train default {task} --workdir run --save-every 2 --keep 1 --max-skips 7", status=1)
    assert "the last 7 steps were skipped" in message
    assert "step 4 is intact" in message
    assert records(tmp_path / "run")[-1]["loss"] is None


@pytest.mark.slow
def test_explain_from_a_safetensors_header_and_a_task(command, tmp_path):
    save_file({"blocks.0.kernel": np.ones((64, 8), np.float16), "norm.gain": np.ones(8, np.float32)}, "w.safetensors")
    (tmp_path / "w.safetensors").write_bytes((tmp_path / "w.safetensors").read_bytes()[:-1000])
    facts = json.loads(command("explain default --weights w.safetensors --mesh fsdp=64 --json --plot p.png"))
    assert (facts["parameters"], facts["variable_bytes_per_device"]) == (520, 16 + 32)
    assert facts["rules"][0]["groups"][0]["path"] == "blocks/0/kernel"
    assert (tmp_path / "p.png").exists()
    assert "blocks/{0..1}/query/kernel" in command("explain default --mesh data=128,model=2")
    assert "The model is the built-in task `text`" in command("explain maxtext_muon", status=2)
    assert "rules" in json.loads(command("schema"))["properties"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train defualt", "Did you mean 'default'"),
        ("train default vars.lr=fast", "expected a number"),
        ("train diffusion", "--steps"),
        ("train default --task nowhere:task", "No module named 'nowhere'"),
        ("train default --task scripts.tools.kill_and_resume:tsak", "Did you mean 'task'"),
        ("train default --task digits --data x", "unexpected keyword argument 'data'"),
        ("train default --data missing.txt", "missing.txt"),
        ("train default --data file", "at least 195"),
        ("train default --mesh data=x", "data=2,model=4"),
        ("train default --mesh data=16", "--simulate"),
        (f"train default {TINY} --mesh data=3", "does not divide"),
        (f"train default {TINY} --workdir file", "file"),
        ("train default --process-id 0", "together"),
        ("train gan --steps 1", "matches no"),
        ("explain default --weights file", "safetensors header"),
        ("explain default --weights file --task text", "only one"),
        ("fit default --tpu big", "v5e:16x16"),
        ("fit default --gpu big", "h100:8"),
        ("fit default", "--gpu h100:8 or --tpu"),
        ("inspect nowhere", "no checkpoint"),
        ("inspect nosuch://x", "neither a local path nor one in Cloud"),
        ("explain default --plot x.foo", "'.foo' is no format"),
        ("train default --batch-size 1000000000000", "Out of memory. Lower --batch-size"),
        ("train default --task tests.support.runs:with_a_step_metric", "metric named 'step'"),
    ],
)
def test_a_mistake_gets_a_short_message(command, tmp_path, line, message):
    (tmp_path / "file").write_text("short")
    assert message in command(line, status=2)


def test_no_option_has_its_own_name_as_placeholder():
    """Typer 0.27 would then spell the option like the placeholder, as `--TASK`."""
    for command in typer.main.get_command(app).commands.values():
        for parameter in command.params:
            assert (parameter.metavar or "").lower() != parameter.name


def test_version():
    assert CliRunner().invoke(app, ["--version"]).output == f"{learners.__version__}\n"
