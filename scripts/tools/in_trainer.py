"""Installs a trainer from PyPI beside this project, and runs its tests. Further arguments go to pytest.

    ./run python -m scripts.tools.in_trainer maxtext
    ./run python -m scripts.tools.in_trainer tunix -k resumes

Each trainer gets an environment of its own, such as .venv-maxtext, since they need different releases of jax.
"""

import argparse
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
TESTS = ROOT / "tests" / "trainers"


def set_up(trainer: str, python: str) -> Path:
    """Returns the environment's interpreter."""
    home = ROOT / f".venv-{trainer}"
    uv = [sys.executable, "-m", "uv", "--quiet"]
    if not home.exists():
        subprocess.run([*uv, "venv", "--python", python, home], check=True)
    packages = ["--requirements", TESTS / f"{trainer}.txt", "--editable", ROOT, "pytest"]
    subprocess.run([*uv, "pip", "install", "--python", home, *packages], check=True)
    return home / "bin" / "python"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trainer", choices=["maxtext", "tunix"])
    parser.add_argument("--python", default="3.12", help="a version or a path; both trainers need 3.12 or newer")
    options, for_pytest = parser.parse_known_args()
    python = set_up(options.trainer, options.python)
    sys.exit(subprocess.call([python, "-m", "pytest", TESTS / f"test_{options.trainer}.py", *for_pytest], cwd=ROOT))


if __name__ == "__main__":
    main()
