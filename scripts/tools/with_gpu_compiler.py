"""Runs a command with the `gpu` extra: python -m scripts.tools.with_gpu_compiler pytest tests/sizing

What the environment lacks of the extra is installed once, into a folder that only this command sees. Other runs then
do not load JAX's CUDA plugin. Under this command, tests that need the GPU compiler fail without it, and do not skip.
"""

import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
PREFIX = Path(sys.prefix) / "gpu-compiler"


def install():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    constraints = ROOT / "constraints.txt"
    pins = constraints.read_text()
    # Or pip might meet the extra with another release of jax, and remove the environment's.
    installed = [f"{name}=={importlib.metadata.version(name)}" for name in ("jax", "jaxlib")]
    arguments = [*project["optional-dependencies"]["gpu"], *installed]
    if set(installed) <= set(pins.splitlines()):
        arguments += ["--constraint", str(constraints)]

    stamp = PREFIX / "installed"
    digest = hashlib.sha256("\n".join([*arguments, pins]).encode()).hexdigest()
    if stamp.exists() and stamp.read_text() == digest:
        return
    shutil.rmtree(PREFIX, ignore_errors=True)
    PREFIX.mkdir()
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--prefix", PREFIX]
    if subprocess.call([*pip, *arguments]):
        sys.exit("The `gpu` extra could not be installed; pip's message is above.")
    stamp.write_text(digest)


def main(command):
    install()
    packages = sysconfig.get_path("platlib", vars={"platbase": PREFIX})
    python_path = os.pathsep.join(filter(None, [packages, os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": python_path, "JAX_PLATFORMS": "cpu", "LEARNERS_REQUIRE_GPU_COMPILER": "1"}
    return subprocess.call(command, env=os.environ | variables)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
