import dataclasses
import os
import re
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import learners
from scripts.tools.kill_and_resume import ROOT, check, finish, start
from tests.support.helpers import params, single
from tests.support.places import Place, save, start_python
from tests.support.runs import free_address, lines
from tests.training import tasks


@pytest.mark.slow
def test_kills_and_signals_change_nothing(tmp_path):
    check(tmp_path, [signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT])


@pytest.mark.slow
def test_two_processes_train_and_one_resumes_on_another_mesh(place, tmp_path):
    split, whole = place, Place(tmp_path / "whole")
    cluster = ["--mesh", "data=2,fsdp=2", "--simulate", "--coordinator", free_address(), "--num-processes", "2"]
    hosts = [start(split, 4, "sharding.state_axes=[data]", *cluster, "--process-id", index) for index in "01"]
    try:
        outputs = [finish(host) for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert ["On held-out data" in output for output in outputs] == [True, False]

    resumed, uninterrupted = start(split, 8, "--mesh", "fsdp=2,model=4", "--simulate"), start(whole, 8)
    assert "Resuming from step 4" in finish(resumed)
    finish(uninterrupted)
    ours, theirs = lines(split), lines(whole)
    assert len(ours) == 8
    for a, b in zip(ours, theirs, strict=True):
        assert {key: a[key] for key in b} == pytest.approx(b, rel=1e-3, abs=1e-5)


TWO_HOSTS = """
import contextlib, warnings
from jax.sharding import PartitionSpec as P
from learners.checkpoint.storage import array_reader, filesystems
from tests.support.helpers import mesh_of, put

def attempt(call):
    try:
        print("RESULT", call())
    except learners.CheckpointError as error:
        print("RESULT", str(error).rpartition(": ")[2])

@contextlib.contextmanager
def failing(host, owner, name):
    def fail(*args):
        raise OSError(f"{name} failed on {host}")
    sound = getattr(owner, name)
    setattr(owner, name, fail if host == jax.process_index() else sound)
    yield
    setattr(owner, name, sound)

like = put(LIKE, mesh_of(x=2), P("x"))
with learners.Checkpointer(sys.argv[1], LEARNER, keep=1, keep_best="loss", frozen="once") as checkpointer:
    if jax.process_index() == 1:
        assert checkpointer.steps == [10, 20, 30]
    for host in (0, 1):
        with failing(host, filesystems.Disk, "entries"):
            attempt(lambda: checkpointer.restore(like, 10).step)
    with failing(1, array_reader, "read"):
        attempt(lambda: checkpointer.restore(like))
    with warnings.catch_warnings(record=True) as caught:
        attempt(lambda: checkpointer.restore(like).step)
    attempt(lambda: "set aside as 30.damaged" in str(caught[0].message))
    restored = checkpointer.restore(like, 10)
    for step in (15, 15, 16):
        extra = {"key": jax.random.key(step), "buffer": np.arange(3.0), "split": like["params"]["w"]}
        checkpointer.save(restored.variables, restored.state, step=step, metrics={"loss": step}, extra=extra)
    if jax.process_index() == 0:  # as for a log
        assert (checkpointer.latest_step, checkpointer.best_step) == (16, 15)
    checkpointer.wait()
    with failing(0, array_reader, "check"):
        checkpointer.save(restored.variables, restored.state, step=17)
        attempt(checkpointer.wait)
    attempt(lambda: (checkpointer.steps, checkpointer.best_step, checkpointer.restore(like).extra["buffer"].tolist()))
"""
JOIN = """
import sys, jax, numpy as np
jax.config.update("jax_cpu_collectives_implementation", "gloo")
address, index = sys.argv[2:]
options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
jax.distributed.initialize(address, 2, int(index), **options)
"""


def on_two_hosts(program, directory):
    address = free_address()
    hosts = [start_python(program, directory, address, index, before=JOIN) for index in "01"]
    try:
        return [host.communicate(timeout=120) for host in hosts]
    finally:
        for host in hosts:
            host.kill()


@pytest.mark.slow
def test_two_hosts_agree_on_faults_that_one_of_them_meets(tmp_path):
    save(tmp_path, 10, 20, 30)
    Place(tmp_path / "30").largest_file().delete()
    outputs = on_two_hosts(TWO_HOSTS, tmp_path)
    expected = ["entries failed on 0", "entries failed on 1", "read failed on 1", "20", "True", "check failed on 0"]
    for output, errors in outputs:
        assert re.findall("RESULT (.*)", output) == [*expected, "([15, 16], 15, [0.0, 1.0, 2.0])"], errors
    assert [name for name in Place(tmp_path).names() if "tmp" not in name] == [
        "15", "16", "20.rolled-back", "30.damaged", "frozen-15",
    ]  # fmt: skip


def test_help_does_not_load_jax():
    command = [sys.executable, "-X", "importtime", "-m", "learners", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "train" in result.stdout
    assert "jax" not in result.stderr


@pytest.mark.slow
def test_a_program_that_forgets_to_close_still_gets_its_checkpoint(tmp_path):
    program = (
        "import learners, numpy; learner = learners.CompositeLearner('diffusion');"
        "variables = {'params': {'w': numpy.ones(10**6, 'float32')}};"
        f"learners.Checkpointer({str(tmp_path)!r}, learner).save(variables, learner.init(variables))"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)
    assert [path.name for path in tmp_path.iterdir()] == ["0"]


WEIGHTS_ON_TWO_HOSTS = """
from jax.sharding import PartitionSpec as P
from tests.support.helpers import mesh_of, put

whole = {"params": {"a": np.arange(8.0, dtype="f4").reshape(4, 2), "b": np.arange(6.0, dtype="f4")}}
split = put(whole, mesh_of(x=2), P("x"))
learners.export_variables(f"{sys.argv[1]}/model.safetensors", split, max_shard_bytes=32)
loaded = learners.load_variables(sys.argv[1], split)["params"]
print("RESULT", loaded["b"].addressable_data(0).tolist())
"""


@pytest.mark.slow
def test_two_hosts_export_together_and_each_loads_its_shard(tmp_path):
    outputs = on_two_hosts(WEIGHTS_ON_TWO_HOSTS, tmp_path)
    results = [re.findall("RESULT (.*)", out) for out, _ in outputs]
    assert results == [["[0.0, 1.0, 2.0]"], ["[3.0, 4.0, 5.0]"]], outputs
    assert load_file(tmp_path / "model-00001-of-00002.safetensors")["a"].tolist() == [[0, 1], [2, 3], [4, 5], [6, 7]]


EACH_HOSTS_OWN = """
from flax import jax_utils
from jax.experimental import multihost_utils
from jax.sharding import PartitionSpec as P
from tests.support.helpers import mesh_of, params, single

host, mesh = jax.process_index(), mesh_of(x=2)
ts = jax_utils.replicate(learners.TrainState.create(apply_fn=None, variables=params(w=0), learner=single()))
step = jax.pmap(lambda ts, x: ts.train_step(lambda v, x, _: (v["params"]["w"] + 1) * x, x, axis_name=()), "x")
ts = step(ts, np.float32([1 + host]))
with learners.Checkpointer(sys.argv[1], single()) as checkpointer:
    def attempt(*run, **options):
        try:
            checkpointer.save(*run, **options)
        except learners.CheckpointError as error:
            print("RESULT", str(error).partition(",")[0])

    attempt(ts)
    whole = multihost_utils.host_local_array_to_global_array(ts, mesh, P("x"))
    print("RESULT", whole.metrics["loss"].tolist())
    attempt(whole, extra={"position": 100 + host})
    attempt(whole, extra={"buffer": np.full(2, host)})
    attempt(whole, extra={"positions": multihost_utils.process_allgather(100 + host)})
    restored = checkpointer.restore(whole)
print("RESULT", restored.variables["params"]["w"].addressable_data(0).tolist(), restored.extra["positions"][host])
"""


@pytest.mark.slow
def test_what_each_host_holds_for_itself_is_stored_whole_or_refused(tmp_path):
    refusals = [f"The hosts hold different values for {name}" for name in ("w", "extra", "extra['buffer']")]
    for host, (output, errors) in enumerate(on_two_hosts(EACH_HOSTS_OWN, tmp_path)):
        expected = [refusals[0], f"[{1.0 + host}]", *refusals[1:], f"[{-1.0 - host}] {100 + host}"]
        assert re.findall("RESULT (.*)", output) == expected, errors


def on_two_hosts_train(workdir, *flags, config):
    """Returns each host's exit status and output."""
    cluster = ["--mesh", "data=2", "--simulate", "--coordinator", free_address(), "--num-processes", "2"]
    hosts = [start(workdir, 99, *flags, *cluster, "--process-id", index, config=config) for index in "01"]
    try:
        outputs = [host.communicate(timeout=120)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    return [host.returncode for host in hosts], outputs


def ending(data):
    """One host has so many batches. The other has two more, and then a short one."""
    length = int(data) + 3 * jax.process_index()
    rows = np.float32([[index + 1, 1] for index in range(length)])
    stream = tasks.Stream(lambda index: rows[index : min(index + 1, int(data) + 2)], length)
    return dataclasses.replace(tasks.linear(), batch=None, stream=stream)


@pytest.mark.slow
@pytest.mark.parametrize(("length", "accumulate", "expected"), [(20, 1, -210), (7, 4, -8.5)])
def test_two_hosts_stop_and_save_where_the_first_stream_ends(length, accumulate, expected, tmp_path):
    single(accumulate=accumulate).config.save(tmp_path / "sgd.yaml")
    flags = ["--task", "tests.training.test_processes:ending", "--data", str(length)]
    statuses, outputs = on_two_hosts_train(tmp_path / "run", *flags, config=tmp_path / "sgd.yaml")
    assert statuses == [0, 0], outputs
    assert Place(tmp_path / "run/checkpoints").names() == [str(length)]
    assert learners.load_variables(tmp_path / "run", params(w=0))["params"]["w"] == expected


def failing():
    def batch_at(index):
        if index == 13 and jax.process_index() == 1:
            raise OSError("a record is lost")
        return np.ones((1, 2), np.float32)

    return dataclasses.replace(tasks.linear(), batch=None, stream=tasks.Stream(batch_at))


@pytest.mark.slow
def test_an_error_in_one_hosts_stream_ends_both_at_its_step(tmp_path):
    flags = ["--task", "tests.training.test_processes:failing", "--save-every", "13"]
    statuses, outputs = on_two_hosts_train(tmp_path, *flags, config="diffusion")
    assert (statuses, Place(tmp_path / "checkpoints").names()) == ([2, 2], ["13"]), outputs
    assert all("a record is lost" in output for output in outputs)


def preempted():
    if jax.process_index() == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    return tasks.by_step()


@pytest.mark.slow
def test_a_signal_to_one_host_while_they_start_ends_both(tmp_path):
    flags = ["--task", "tests.training.test_processes:preempted"]
    statuses, outputs = on_two_hosts_train(tmp_path, *flags, config="diffusion")
    assert (statuses, Place(tmp_path).names()) == ([143, 143], []), outputs


@pytest.mark.parametrize(("variable", "expected"), [("127.0.0.1:2", "127.0.0.1:2"), ("", "127.0.0.1:1")])
def test_the_environment_may_name_the_address_to_bind(variable, expected, command, monkeypatch):
    def initialize(*arguments, coordinator_bind_address, **keywords):
        raise OSError(f"binding {coordinator_bind_address}")

    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", variable)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    cluster = "--coordinator 127.0.0.1:1 --num-processes 2 --process-id 0"
    assert command(f"train default {cluster}", status=2) == f"binding {expected}\n"
