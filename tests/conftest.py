import os
import sys
from pathlib import Path

import jax
import pytest

from learners.checkpoint.storage import lease
from learners.cli.main import main
from tests.support.places import Place, in_the_bucket


@pytest.fixture(autouse=True)
def room_to_compile():
    """Each compiled kernel keeps its memory mappings. Linux allows 65,530 by default, and XLA crashes beyond that."""
    if sys.platform == "linux" and Path("/proc/self/maps").read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()


@pytest.fixture(autouse=True)
def without_x64():
    """A page of the manual turns it on for its whole program."""
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(autouse=True)
def environment_as_before():
    """A page of the manual sets JAX_NUM_CPU_DEVICES, which the processes that later tests start would inherit."""
    before = dict(os.environ)
    yield
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before.items() - os.environ.items())


@pytest.fixture
def still_heartbeat(monkeypatch):
    """For a test that compares files or counts reads. A writer's heartbeat would add its own after 10 seconds."""
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 86400)


@pytest.fixture(params=["disk", pytest.param("bucket", marks=pytest.mark.cloud)])
def place(request, tmp_path):
    return Place(tmp_path / "place") if request.param == "disk" else in_the_bucket()


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs `learners LINE` in a temporary folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def command(line, status=0):
        monkeypatch.setattr(sys, "argv", ["learners", *(line.split() if isinstance(line, str) else line)])
        with pytest.raises(SystemExit) as exit:
            main()
        output = capsys.readouterr()
        assert exit.value.code == status, output.err
        return output.err if status in (1, 2) else output.out

    return command
