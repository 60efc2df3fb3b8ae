"""`learners train` on a stream and from stored weights, and what it tells as it goes."""

import dataclasses
import functools
import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import learners
from learners.checkpoint.storage.store import Store
from learners.jobs.job import Job
from learners.training import stream_state, stream_workers
from scripts.tools import kill_and_resume
from tests.support.helpers import assert_close, assert_identical, mesh_of, single, sweep
from tests.support.runs import free_address

TRAIN = "train lookahead --workdir run --log-every 1 --task tests.training.test_streams:"
HERE = "tests.training.test_streams"


def journal(name, workdir="run"):
    return [line.get(name) for line in map(json.loads, Path(workdir, "metrics.jsonl").read_text().splitlines())]


class Counter:
    """Fills one buffer again and again, and hands out its one state."""

    def __init__(self, stop=10**6, rows=2):
        self.state, self.stop, self.buffer = {"next": 0}, stop, np.zeros(rows, np.float32)

    def __next__(self):
        if self.state["next"] == self.stop:
            raise StopIteration
        self.state["next"] += 1
        self.buffer[:] = self.state["next"]
        return self.buffer

    def get_state(self):
        return self.state

    def set_state(self, state):
        self.state = state


def on(stream=None, batch=None, batch_size=2):
    """Its metric `seen` shows the batch."""

    def loss(variables, x, key):
        return learners.Loss(jnp.mean((variables["params"]["w"] - x[:1]) ** 2), metrics={"seen": x.mean()})

    def init(key):
        return {"params": {"w": jnp.ones(1)}}

    return learners.Task(init=init, loss=loss, batch_size=batch_size, stream=stream, batch=batch)


def counted(data=10**6):
    return on(Counter(int(data)))


def by_step():
    return on(batch=lambda step, rows: np.full(2, step + 1, np.float32)[rows])


def shuffled():
    hosts = jax.process_count()
    records = grain.MapDataset.source(np.float32(2 ** np.arange(12))).shuffle(seed=1).repeat()
    return on(iter(records[jax.process_index() :: hosts].to_iter_dataset().batch(2 // hosts)))


def ragged():
    return on(iter(grain.MapDataset.source(np.ones(5, np.float32)).to_iter_dataset().batch(2)))


def loaded():
    sampler = grain.samplers.IndexSampler(12, shuffle=True, seed=1)
    source, batching = list(np.float32(2 ** np.arange(12))), [grain.transforms.Batch(2)]
    return on(iter(grain.DataLoader(data_source=source, sampler=sampler, operations=batching)))


@sweep("task", ["counted", "shuffled", "loaded"], quick=["shuffled"])
def test_a_resumed_run_sees_the_records_of_an_unbroken_one(task, command):
    for steps in (2, 7):
        command(f"{TRAIN}{task} --steps {steps}")
    stream = globals()[task]().stream
    assert journal("seen") == ([*range(1, 8)] if task == "counted" else [next(stream).mean() for _ in range(7)])


@pytest.mark.parametrize("task", ["counted", "by_step"])
@pytest.mark.slow
def test_a_rollback_passes_over_batches_once(task, command):
    command(f"{TRAIN}{task} --steps 4 --save-every 2")
    for steps in (4, 6):
        command(f"{TRAIN}{task} --steps {steps} --from-step 2 --skip-batches 10")
    command(f"{TRAIN}{task} --steps 7")
    assert journal("seen") == [1, 2, 13, 14, 15, 16, 17]
    assert "needs --from-step" in command(f"{TRAIN}{task} --steps 9 --skip-batches 1", status=2)


@pytest.mark.slow
def test_a_stream_that_ends_is_saved_and_one_that_is_new_must_be_asked_for(command):
    assert "has ended, before step 9" in command(f"{TRAIN}counted --data 3 --steps 9")
    assert "Its stream has ended" in command(f"{TRAIN}counted --data 3 --steps 9")
    assert "Step 2: loss" in command(f"{TRAIN}ragged --steps 9 --workdir ragged")
    command(f"{TRAIN}by_step --steps 4")
    assert "had no stream" in command(f"{TRAIN}counted --steps 6", status=2)
    for steps in (5, 6):
        command(f"{TRAIN}counted --steps {steps} --restart-stream")
    assert journal("seen") == [1, 2, 3, 4, 1, 2]


def wrong_rows():
    return on(Counter(rows=3))


def test_streams_that_cannot_serve(command):
    assert "must give numbers in 2 rows" in command(f"{TRAIN}wrong_rows --steps 2", status=2)
    for options, message in (({"stream": iter([])}, "has no `get_state`"), ({}, "needs data")):
        with pytest.raises(learners.ConfigError, match=message):
            on(**options)
    with pytest.raises(learners.ConfigError, match="holds a set"):
        stream_state.encode({"seen": {1}})


def test_a_position_keeps_its_types():
    state = {1: random.Random(0).getstate(), "numpy": np.random.default_rng(0).bit_generator.state, "raw": [b"\xff"]}
    assert stream_state.decode(json.loads(json.dumps(stream_state.encode(state)))) == state
    arrays = [np.arange(3, dtype=np.uint32), np.float32(0.1), np.zeros((0, 4))]
    assert_identical(stream_state.decode(json.loads(json.dumps(stream_state.encode(arrays)))), arrays)


@pytest.mark.slow
def test_the_shape_of_a_batch_costs_no_record():
    job = Job(shuffled(), single(), None)
    assert job.batch_shapes.shape == (2,)
    assert_identical(next(job.task.stream), next(shuffled().stream))


def with_statistics():
    task = kill_and_resume.task()
    rows = np.concatenate([task.batch(step, slice(None)) for step in range(40)])
    return dataclasses.replace(task, batch=None, stream=iter(grain.MapDataset.source(rows).to_iter_dataset().batch(8)))


def with_statistics_by_step():
    return kill_and_resume.task()


@pytest.mark.slow
def test_final_statistics_come_from_the_start_of_the_stream(command):
    like, found = jax.eval_shape(kill_and_resume.task().init, jax.random.key(0)), []
    for task in ("with_statistics", "with_statistics_by_step"):
        command(f"train default --steps 2 --workdir {task} --task {HERE}:{task}")
        found.append(learners.load_variables(f"{task}/final/ema", like))
    assert_identical(*found)
    regression, key = kill_and_resume.task(), jax.random.key(0)
    blank = found[0] | {"batch_stats": {"mean": jnp.zeros(8)}}  # from here, a pass leaves a tenth of its batch's mean
    passes = [regression.loss(blank, regression.batch(step, slice(None)), key) for step in range(32)]
    tenths = [each.state_updates["batch_stats"]["mean"] for each in passes]
    assert_close(found[0]["batch_stats"]["mean"], 10 * np.mean(tenths, axis=0))
    for task in ("with_statistics", "with_statistics_by_step"):  # and they leave the saved position alone
        command(f"train default --steps 3 --workdir {task} --task {HERE}:{task}")
    assert_identical(*(learners.load_variables(task, like) for task in ("with_statistics", "with_statistics_by_step")))


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["data=2", "model=2"])
def test_each_of_two_hosts_keeps_its_position(mesh, command, tmp_path):
    save_file({"w": np.float32([3])}, "w.safetensors")
    for steps in (2, 5):
        options = [
            "--task",
            f"{HERE}:shuffled",
            "--mesh",
            mesh,
            "--simulate",
            "--init-from",
            str(tmp_path / "w.safetensors"),
        ]
        options += ["--coordinator", free_address(), "--num-processes", "2"]
        hosts = [
            kill_and_resume.start(tmp_path / "run", steps, *options, "--process-id", x, config="lookahead")
            for x in "01"
        ]
        try:
            for host in hosts:
                kill_and_resume.finish(host)
        finally:
            for host in hosts:
                host.kill()
    stream = shuffled().stream
    assert journal("seen") == [next(stream).mean() for _ in range(5)]
    assert "on each of 2 hosts, and this one has 1" in command(f"{TRAIN}shuffled --steps 6", status=2)


def tracked():
    def on_log(step, metrics):
        print("TRACKED", step, metrics["skip_reason"])
        if step == 8:
            raise ConnectionError("the tracker is down")

    task = on(batch=lambda step, rows: np.full(2, np.nan if step + 1 in (3, 5, 6) else 1, np.float32)[rows])
    return dataclasses.replace(task, on_log=on_log)


@pytest.mark.slow
def test_every_skip_is_reported_and_the_callback_gets_every_line(command):
    with pytest.warns(RuntimeWarning, match="the tracker is down"):
        output = command(f"{TRAIN}tracked --steps 6 --log-every 8")
    assert journal("step") == [1, 3, 5, 6, 8, 9]
    assert journal("skip_reason") == [0, 1, 1, 1, 0, 0]
    assert min(journal("examples_per_second")) > 0
    assert all(f"Step {step} was skipped (reason: gradient)" in output for step in (3, 5, 6))
    assert output.count("TRACKED") == 6


@pytest.mark.slow
def test_a_run_starts_from_stored_weights_once(command):
    stored = {f"{name}.weight": np.arange(64, dtype=np.float32).reshape(8, 8) for name in ("body", "old_head")}
    save_file(stored, "w.safetensors")
    train = "train lookahead learners.model.optimizer.learning_rate=0 --workdir run"
    train += " --task scripts.tools.kill_and_resume:task "
    train += r"--mesh fsdp=2 --init-from w.safetensors --rename (.*)/weight=\1/kernel --transpose .*/kernel"
    assert "old_head/kernel: left over" in command(f"{train} --steps 1", status=2)
    assert "matches none" in command(f"{train} --steps 1 --transpose body/weight", status=2)
    train += " --allow-missing head/.*|.*/bias|mean --allow-unused old_head/.*"
    assert "head/kernel: missing" in command(f"{train} --steps 1")
    Path("w.safetensors").unlink()
    assert "Resuming from step 1" in command(f"{train} --steps 2")
    first = jax.jit(kill_and_resume.task().init)(jax.random.key(0))
    first["params"]["body"]["kernel"] = stored["body.weight"].T
    assert_identical(learners.load_variables("run", first)["params"], first["params"])


@pytest.mark.slow
def test_a_run_starts_from_another_runs_shards(command, monkeypatch):
    task = kill_and_resume.task()
    stored = jax.jit(task.init)(jax.random.key(5))
    with learners.Checkpointer("first", single()) as checkpointer:
        checkpointer.save(stored, single().init(stored))
    requests, read = [], Store.read
    monkeypatch.setattr(Store, "read", lambda self, step, own: requests.extend(own) or read(self, step, own))
    train = "train lookahead learners.model.optimizer.learning_rate=0 --workdir run"
    train += " --task scripts.tools.kill_and_resume:task"
    command(f"{train} --mesh fsdp=2 --init-from first --steps 1")
    assert all(request.sharding for request in requests)  # none is read whole, as a NumPy array
    assert any(not request.sharding.is_fully_replicated for request in requests)
    assert_identical(learners.load_variables("run", stored)["params"], stored["params"])


def test_weights_that_init_loads_are_no_constants_of_a_program(tmp_path, monkeypatch):
    weights = {"params": {"w": np.arange(4096, dtype=np.float32)}}
    learners.export_variables(tmp_path / "w.safetensors", weights)
    task = dataclasses.replace(by_step(), init=lambda key: learners.load_variables(tmp_path, weights))
    job, programs, jit = Job(task, single(), mesh_of(fsdp=8)), [], jax.jit

    def spying(function, **options):
        def call(*args):
            programs.append(jit(function, **options).lower(*args).as_text())
            return jit(function, **options)(*args)

        return call

    monkeypatch.setattr(jax, "jit", spying)
    assert_identical(job.create(0), weights)
    assert 0 < len(programs[0]) < 4096


def numbered(data="0", batch_size=8, kind="iter"):
    """`seen` is the number of a batch's first record."""
    records = np.arange(int(data), int(data) + 1000, dtype=np.float32)
    source = grain.MapDataset.source(records)
    task = {
        "map": lambda: on(iter(source.batch(batch_size).to_iter_dataset()), batch_size=batch_size),
        "iter": lambda: on(iter(source.to_iter_dataset().batch(batch_size)), batch_size=batch_size),
        "in_order": lambda: on(batch=lambda step, rows: records[step * batch_size :][rows], batch_size=batch_size),
        "by_step": lambda: on(batch=lambda step, rows: records[100 * step :][rows], batch_size=batch_size),
    }[kind]()

    def loss(variables, x, key):
        return dataclasses.replace(task.loss(variables, x, key), metrics={"seen": x[0]})

    return dataclasses.replace(task, loss=loss)


of_map, in_order, seeded = (functools.partial(numbered, kind=kind) for kind in ("map", "in_order", "by_step"))


@sweep(
    ("task", "size", "first"),
    [("numbered", 4, 32), ("of_map", 4, None), ("in_order", 4, 32), ("in_order", 16, 32), ("seeded", 16, 400)],
    quick=[],
)
def test_another_batch_size_neither_replays_nor_drops(task, size, first, command):
    command(f"{TRAIN}{task} --steps 4")
    resume = f"{TRAIN}{task} --steps 5 --batch-size {size}"
    if first is None:
        assert "had a batch size of 8" in command(resume, status=2)
        resume += " --restart-stream"
    command(resume)
    assert journal("seen")[4] == (first or 0)


@pytest.mark.slow
def test_other_data_starts_at_its_beginning_once(command):
    command(f"{TRAIN}numbered --data 0 --steps 4")
    assert "had other data" in command(f"{TRAIN}numbered --data 5000 --steps 5", status=2)
    for steps in (5, 6):
        command(f"{TRAIN}numbered --data 5000 --steps {steps} --restart-stream")
    assert journal("seen") == [0, 8, 16, 24, 5000, 5008]


def with_workers():
    hosts = jax.process_count()
    records = grain.MapDataset.source(np.arange(10**5, dtype=np.float32))[jax.process_index() :: hosts]
    options = grain.MultiprocessingOptions(num_workers=2, per_worker_buffer_size=1)
    return on(iter(records.to_iter_dataset().batch(2 // hosts).mp_prefetch(options)))


class Stuck(Counter):
    """Its workers have died of the signal, and it waits for them."""

    def __next__(self):
        if self.state["next"] == 3:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(600)
        return super().__next__()


def stuck():
    return on(Stuck())


@pytest.mark.slow
def test_a_read_that_hangs_after_a_signal_is_given_up(command, monkeypatch):
    monkeypatch.setattr(stream_workers, "PATIENCE_SECONDS", 1)
    assert "SIGTERM: saved step 3" in command(f"{TRAIN}stuck --steps 9", status=128 + signal.SIGTERM)


@pytest.mark.slow
def test_a_signal_to_the_process_groups_of_two_hosts_and_their_workers(tmp_path):
    line = f"{TRAIN}with_workers --steps 40000 --log-every 500 --workdir {tmp_path} --mesh data=2 --simulate"
    cluster = ["--coordinator", free_address(), "--num-processes", "2", "--process-id"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    command = [sys.executable, "-m", "learners", *line.split(), *cluster]
    hosts = [subprocess.Popen([*command, index], cwd=kill_and_resume.ROOT, **pipes) for index in "01"]
    try:
        record = tmp_path / "metrics.jsonl"
        while hosts[0].poll() is None and not (record.exists() and record.read_text()):
            time.sleep(0.01)
        for host in hosts:
            os.killpg(host.pid, signal.SIGTERM)
        outputs = [host.communicate(timeout=120)[0] for host in hosts]
    finally:
        for host in hosts:
            if host.poll() is None:
                os.killpg(host.pid, signal.SIGKILL)
    assert [host.returncode for host in hosts] == [128 + signal.SIGTERM] * 2, outputs
    store = Store(tmp_path / "checkpoints")
    step = store.latest()
    assert store.manifest(step).metrics["seen"] == 2 * step - 1.5


def loading(data):
    def init(key):
        like = {"params": {"w": jnp.zeros(1), "new/kernel": jax.random.normal(key, (2, 2))}}
        return learners.load_variables(data, like, allow_missing="new/kernel")

    return dataclasses.replace(by_step(), init=init)


@pytest.mark.slow
def test_a_task_loads_its_own_weights_on_two_hosts(tmp_path):
    save_file({"w": np.float32([4])}, tmp_path / "w.safetensors")
    options = ["--task", f"{HERE}:loading", "--data", str(tmp_path / "w.safetensors"), "--mesh", "data=2", "--simulate"]
    options += ["--coordinator", free_address(), "--num-processes", "2", "--process-id"]
    hosts = [kill_and_resume.start(tmp_path / "run", 1, *options, index) for index in "01"]
    try:
        for host in hosts:
            kill_and_resume.finish(host)
    finally:
        for host in hosts:
            host.kill()
    assert journal("loss", tmp_path / "run") == [9]


@pytest.mark.slow
def test_a_stream_that_had_ended_goes_on_where_it_has_grown(command):
    for length in (2, 4):
        command(f"{TRAIN}counted --data {length} --steps 9")
    assert journal("seen") == [1, 2, 3, 4]


class Fed(Counter):
    """Passes for one of Grain's, and starts a worker that never ends by itself."""

    __module__ = "grain.fed"

    def __next__(self):
        if not self.state["next"]:
            multiprocessing.get_context("spawn").Process(target=time.sleep, args=(600,), daemon=True).start()
        return super().__next__()


def fed():
    return on(Fed())


@pytest.mark.slow
def test_shielded_workers_end_with_the_run(command):
    command(f"{TRAIN}fed --steps 2")
    for child in multiprocessing.active_children():
        child.join(60)
    assert not multiprocessing.active_children()
