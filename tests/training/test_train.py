"""`learners.train` as a library."""

import dataclasses
import inspect
import json
import multiprocessing
import signal
import time
from concurrent import futures
from pathlib import Path

import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import learners
from learners.cli.flags import TrainFlags
from learners.training.options import Options
from scripts.tools import kill_and_resume
from tests.support.helpers import ADAM, assert_identical, params, single, sweep
from tests.training import tasks
from tests.training.tasks import column, linear, log, weight_of


def test_it_returns_the_end_of_the_run_also_when_that_is_long_done(tmp_path):
    result = learners.train(linear(), single(), tmp_path, steps=4)
    assert (weight_of(result), int(result.state.step)) == (-10, 4)
    assert result.metrics == log(tmp_path, speed=True)[-1]
    again = learners.train(linear(), single(), tmp_path, steps=4)
    assert (weight_of(again), again.metrics) == (-10, log(tmp_path)[-1])


def test_the_keywords_are_the_flags_with_their_defaults():
    parameters = inspect.signature(learners.train).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    assert TrainFlags("default").keywords() == defaults | {"rename": {}, "input": {}}
    assert Options.model_fields.keys() == defaults.keys() - {"mesh"}
    assert all(f"\n    {name}: " in inspect.getdoc(learners.train) for name in defaults)


@pytest.mark.slow
def test_the_command_and_the_function_give_the_same_bytes(command):
    name = "scripts.tools.kill_and_resume:task"
    command(f"train default accumulate=2 --task {name} --workdir a --steps 7 --seed 3 --save-every 5 --recover 1")
    task = dataclasses.replace(kill_and_resume.task(), name=name)
    learner = learners.CompositeLearner(learners.load_config("default", ["accumulate=2"]))
    learners.train(task, learner, "b", steps=7, seed=3, save_every=5, recover=1)
    assert log("a") == log("b")
    for step in ("checkpoints/0", "checkpoints/5", "checkpoints/14", "final/ema/14"):  # a manifest has all checksums
        assert Path("a", step, "manifest/metadata").read_bytes() == Path("b", step, "manifest/metadata").read_bytes()


@pytest.mark.slow
def test_the_function_resumes_the_command_without_finding_a_change(command, capsys):
    command("train diffusion --task tests.training.tasks:streamed --workdir run --steps 2")
    learners.train(tasks.streamed(), learners.CompositeLearner("diffusion"), "run", steps=3, restart_stream=True)
    output = capsys.readouterr().out
    assert ("Resuming from step 2" in output, "differs" in output, "starts again" in output) == (True, False, False)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"log_every": 0}, "log_every: expected greater than 0, got 0"),
        ({"steps": 2.5}, "steps: expected a valid integer"),
        ({"profile": 5}, "profile: expected a list"),
        ({"profile": (5, 5)}, "must lie after"),
        ({"grow": "("}, "not a valid regex"),
        ({"input": {"x": 1}}, "has no input 'x'"),
        ({"watch": "accuracy"}, "Add --recover"),
        ({"mesh": {"data": 16}}, "data=16 has 16 devices"),
        ({"mesh": {"data": 0}}, "Cannot read the mesh"),
        ({"steps": None}, "Say how long"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(keywords, message, tmp_path):
    with pytest.raises(learners.ConfigError, match=message):
        learners.train(linear(), single(), tmp_path, **{"steps": np.int64(1)} | keywords)
    assert not list(tmp_path.iterdir())


def test_a_divergence_raises(tmp_path):
    with pytest.raises(learners.DivergenceError, match="Stopped at step 6: the last 3 steps .* step 2 is intact"):
        learners.train(linear(lambda n: np.nan if n > 2 else 1), single(), tmp_path, steps=9, save_every=2, max_skips=3)


def test_a_batch_of_another_size_is_refused(tmp_path):
    task = linear()
    shrinking = dataclasses.replace(task, batch=lambda step, rows: task.batch(step, rows)[: 2 - step])
    with pytest.raises(learners.ConfigError, match=r"shape \(1, 2\), but its `batch_size` is 2"):
        learners.train(shrinking, single(), tmp_path, steps=2)


@sweep(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_and_then_ends_the_program(number, raised, tmp_path):
    def gradient_at(index):
        if index == 2 and not (tmp_path / "checkpoints/3").exists():
            signal.raise_signal(number)
        return index + 1

    handler = signal.getsignal(number)
    with pytest.raises(raised):
        learners.train(linear(gradient_at), single(), tmp_path, steps=5)
    assert signal.getsignal(number) is handler
    assert weight_of(learners.train(linear(gradient_at), single(), tmp_path, steps=5)) == -15
    assert learners.Checkpointer(tmp_path / "checkpoints", single()).steps == [3, 5]


def test_one_task_serves_several_runs_and_any_thread(tmp_path):
    task = linear(is_stream=True)
    with futures.ThreadPoolExecutor() as pool:
        assert weight_of(pool.submit(learners.train, task, single(), tmp_path / "a", steps=3).result()) == -6
    assert weight_of(learners.train(task, single(), tmp_path / "b", steps=3)) == -6


@pytest.mark.slow
def test_each_way_to_give_a_mesh(tmp_path):
    def train(name, mesh):
        variables = learners.train(kill_and_resume.task(), single(ADAM), tmp_path / name, steps=2, mesh=mesh).variables
        assert variables["params"]["body"]["kernel"].sharding.shard_shape((8, 8)) == (4, 8)
        return variables

    explicit = jax.make_mesh((2,), ("fsdp",), axis_types=(jax.sharding.AxisType.Explicit,), devices=jax.devices()[:2])
    expected = train("text", "fsdp=2")
    assert_identical(train("sizes", {"fsdp": 2}), expected)
    assert_identical(train("mesh", explicit), expected)
    with jax.set_mesh(explicit):
        ambient = train("ambient", None)
    assert_identical(ambient, expected)


@sweep("mesh", [None, "data=2"])
def test_the_step_is_compiled_once_through_a_recovery(mesh, tmp_path):
    compiled = []

    def listen(event, seconds, fun_name="", **details):
        if event.endswith("backend_compile_duration") and "_traced_step" in fun_name:
            compiled.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        task = tasks.mean_of_rows(range(12, 20), np.nan)
        learners.train(task, single(ADAM), tmp_path, steps=20, mesh=mesh, recover=1, max_skips=5, save_every=10)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert (tasks.recoveries(tmp_path), len(compiled)) == ([(20, 10)], 1)


@pytest.mark.slow
def test_another_init_from_in_a_used_workdir_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in (("a", 100), ("b", 200)):
        learners.export_variables(f"{name}.safetensors", {"params": {"w": np.float32(value)}})
    learners.train(linear(), single(), "loaded", steps=1, init_from="a.safetensors")
    learners.train(linear(), single(), "new", steps=1)
    for workdir, keywords, source in (
        ("loaded", {}, "a.safetensors"),
        ("new", {}, "new weights"),
        ("branch", {"branch_from": "loaded"}, "a.safetensors"),
    ):
        with pytest.raises(learners.CheckpointError, match=f"holds a run that started from {source}"):
            learners.train(linear(), single(), workdir, steps=2, init_from="b.safetensors", **keywords)
    assert weight_of(learners.train(linear(), single(), "loaded", steps=2)) == 97
    assert weight_of(learners.train(linear(), single(), "loaded", steps=3, init_from=tmp_path / "a.safetensors")) == 94
    assert column("loaded", "step") == [1, 2, 3]


NOTEBOOK = """
import learners
from tests.support.helpers import single
from tests.training.tasks import linear
result = learners.train(linear(), single(), {workdir!r}, steps=25)
"""


@pytest.mark.slow
def test_a_notebook_shows_one_progress_bar(tmp_path):
    nbclient = pytest.importorskip("nbclient", reason="Needs the `dev` extra.")
    import nbformat

    cell = nbformat.v4.new_code_cell(NOTEBOOK.format(workdir=str(tmp_path)))
    nbclient.execute(nbformat.v4.new_notebook(cells=[cell]), cwd=kill_and_resume.ROOT, timeout=300)
    (bar,) = (output.data["text/html"] for output in cell.outputs if output.output_type == "display_data")
    assert all(text in bar for text in ("25/25", "loss 25.0000", "examples/s"))
    assert "Warning" not in json.dumps(cell.outputs)


def test_an_evaluation_that_cannot_work_is_refused_at_the_first_step(tmp_path):
    task = linear(evaluate=lambda variables, batch: 1.0, held_out=[np.zeros(2)])
    with pytest.raises(learners.ConfigError, match="must return a dict of scalars"):
        learners.train(task, single(), tmp_path, steps=10**6)


@pytest.mark.slow
def test_an_input_may_be_an_array_scalar(tmp_path):
    learner = single({"name": "sgd", "learning_rate": {"input": "rate"}}, inputs={"rate": 1})
    assert weight_of(learners.train(linear(), learner, tmp_path, steps=1, input={"rate": np.float32(0.5)})) == -0.5


@pytest.mark.slow
def test_the_programs_own_processes_and_alarm_outlast_a_run(tmp_path):
    tracker = multiprocessing.get_context("spawn").Process(target=time.sleep, args=(600,), daemon=True)
    stream = iter(grain.MapDataset.source(np.ones((9, 2, 2), np.float32)).to_iter_dataset())
    task = dataclasses.replace(linear(on_log=lambda *_: tracker.start()), batch=None, stream=stream)
    signal.alarm(1000)
    try:
        learners.train(task, single(), tmp_path, steps=1)
        assert (tracker.is_alive(), signal.getsignal(signal.SIGALRM)) == (True, signal.SIG_DFL)
    finally:
        seconds_left = signal.alarm(0)
        tracker.kill()
    assert seconds_left > 0


@sweep("mesh", [None, "data=8"])
def test_a_task_may_fill_one_buffer_again_and_again(mesh, tmp_path):
    memory = np.zeros(256 * 256 + 16, np.float32)
    start = -memory.ctypes.data % 64 // 4  # JAX reads an array with this alignment in place
    buffer = memory[start : start + 256 * 256].reshape(256, 256)

    def batch(step, rows):
        buffer[:] = step + 1
        return buffer[rows]

    def loss(variables, x, key):
        identity = jnp.eye(256) @ jnp.eye(256)  # so that the step is still running at the next batch
        return variables["params"]["w"] * jnp.mean(x @ identity)

    task = learners.Task(init=lambda key: params(w=0), loss=loss, batch_size=256, batch=batch)
    result = learners.train(task, single(), tmp_path, steps=20, mesh=mesh)
    assert result.variables["params"]["w"] == -sum(range(1, 21))
