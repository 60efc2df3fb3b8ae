import json
import signal
import socket
import subprocess
import sys

import pytest

from scripts.kill_and_resume import ROOT, check, finish, start


@pytest.mark.slow
def test_kills_and_signals_change_nothing(tmp_path):
    check(tmp_path, [signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT])


@pytest.mark.slow
def test_two_processes_train_and_one_resumes_on_another_mesh(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    split, whole = tmp_path / "split", tmp_path / "whole"
    cluster = ["--mesh", "data=2,fsdp=2", "--simulate", "--coordinator", address, "--num-processes", "2"]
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
    ours, theirs = ([json.loads(line) for line in (run / "metrics.jsonl").open()] for run in (split, whole))
    assert len(ours) == 8
    for a, b in zip(ours, theirs, strict=True):
        assert {key: a[key] for key in b} == pytest.approx(b, rel=1e-3, abs=1e-5)


def test_help_does_not_load_jax():
    command = [sys.executable, "-X", "importtime", "-m", "learners", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "train" in result.stdout
    assert "jax" not in result.stderr


def test_a_program_that_forgets_to_close_still_gets_its_checkpoint(tmp_path):
    program = (
        "import learners, numpy; learner = learners.CompositeLearner('diffusion');"
        "variables = {'params': {'w': numpy.ones(10**6, 'float32')}};"
        f"learners.Checkpointer({str(tmp_path)!r}, learner).save(variables, learner.init(variables))"
    )
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)
    assert [path.name for path in tmp_path.iterdir()] == ["0"]
