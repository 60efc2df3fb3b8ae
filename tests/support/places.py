"""Directories to save into, on a disk and in the emulator's bucket, and a small run to save."""

import json
import os
import subprocess
import sys
import urllib.request
import uuid
from pathlib import Path

import fsspec
import jax.numpy as jnp
import pytest

import learners
from tests.support.helpers import single

ROOT = Path(__file__).parents[2]
LEARNER = single(rules=[{"match": "base", "update": "none"}, {"learner": "main"}])
LIKE = {"params": {"w": jnp.zeros(2), "base": jnp.sin(jnp.arange(4096.0))}}


class Place:
    """Looks at the files without the library's own code."""

    def __init__(self, root):
        self.root = str(root)
        self.system, self.path = fsspec.url_to_fs(self.root, use_listings_cache=False, auto_mkdir=True)

    def __fspath__(self):
        return self.root

    def __truediv__(self, name):
        return Place(f"{self.root}/{name}")

    def paths(self):
        return [path.removeprefix(f"{self.path}/") for path in self.system.find(self.path) if not path.endswith("/")]

    def files(self):
        """The content of each, by its path. Not for a folder with a live lease, whose heartbeat renames a file."""
        return {path: self.system.cat_file(f"{self.path}/{path}") for path in self.paths()}

    def names(self):
        return sorted({path.partition("/")[0] for path in self.paths()})

    def read(self):
        return self.system.cat_file(self.path)

    def write(self, data):
        self.system.pipe_file(self.path, data)

    def delete(self):
        self.system.rm_file(self.path)

    def index_file(self):
        """Orbax's merged index of a step's arrays. Those of single hosts, which it was made from, are never read."""
        (name,) = (name for name in self.paths() if "/d/" in name and "ocdbt.process" not in name)
        return self / name

    def largest_file(self):
        """One that holds array data. Small arrays lie in the indices, whose sizes vary from run to run."""
        files = {name: data for name, data in self.files().items() if "/d/" in name}
        name = max(files, key=lambda name: len(files[name]))
        assert len(files[name]) > 2 * len(self.index_file().read()), "No array is large enough. Use `index_file`."
        return self / name


def in_the_bucket():
    if "LEARNERS_BUCKET" not in os.environ:
        pytest.skip("Needs the emulator: python -m scripts.tools.with_emulator pytest -m cloud")
    return Place(f"{os.environ['LEARNERS_BUCKET']}/{uuid.uuid4().hex}")


def faults(**fault):
    """Adds a fault to the emulator. Returns a function that says how often it has yet to strike."""
    url = f"{os.environ['STORAGE_EMULATOR_HOST']}/faults"

    def ask(data=None):
        with urllib.request.urlopen(url, data) as response:
            return json.load(response)

    index = len(ask(json.dumps(fault).encode())) - 1
    return lambda: ask()[index]["times"]


def at(step, value=None, base=None):
    """A run whose `w` says which save it is."""
    weights = {"w": jnp.full(2, float(step if value is None else value))}
    variables = {"params": LIKE["params"] | weights | ({} if base is None else {"base": base})}
    return variables, LEARNER.init(variables).replace(step=jnp.int32(step))


def save(place, *steps, **options):
    with learners.Checkpointer(place, LEARNER, **options) as checkpointer:
        for step in steps:
            checkpointer.save(*at(step))
        return checkpointer.steps


def w_of(place, step=None):
    return float(learners.load_variables(place, LIKE, step=step)["params"]["w"][0])


def start_python(program, *arguments, before=""):
    """Another process, with this module's names at hand."""
    command = [sys.executable, "-c", f"{before}\nimport sys, learners\nfrom tests.support.places import *\n{program}"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([*command, *map(os.fspath, arguments)], cwd=ROOT, text=True, **pipes)
