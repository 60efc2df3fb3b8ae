import ast
import doctest
import importlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import learners
from tests.models import LinenNet, NnxNet, X, as_linen, linen_loss

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LAYERS = [
    "errors",
    "matrix",
    "config",
    "core",
    "variables",
    "reports",
    "learner",
    "adapters",
    "checkpoint",
    "tpu",
    "cli",
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_and_the_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"jax": jax, "jnp": jnp, "np": np, "optax": optax, "nnx": nnx, "learners": learners}
    scope |= {"model": LinenNet(), "net": NnxNet(), "variables": as_linen(NnxNet()), "batch": X, "loss_fn": linen_loss}
    for language, code in re.findall(r"```(python|yaml)\n(.*?)```", page.read_text(), re.DOTALL):
        if language == "python":
            exec(compile(code, page.name, "exec"), scope)
        else:
            path = Path(named[1] if (named := re.match(r"# (\S+\.yaml)", code)) else "example.yaml")
            path.write_text(code)
            assert learners.load_config(path).rules
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", (page.parent / target).read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("module", ["learner", "core.averages"])
def test_the_docstrings_examples(module):
    results = doctest.testmod(importlib.import_module(f"learners.{module}"))
    assert (results.failed, results.attempted > 0) == (0, True)


def test_imports_run_one_way():
    for path in (ROOT / "learners").rglob("*.py"):
        if (layer := path.relative_to(ROOT / "learners").parts[0].removesuffix(".py")) not in LAYERS:
            continue
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imported = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        imported += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        for top, *rest in (name.split(".") for name in imported):
            assert "_src" not in rest, path
            assert top != "learners" or LAYERS.index(rest[0] if rest else "cli") <= LAYERS.index(layer), path
            assert layer not in ("core", "matrix") or top not in ("flax", "orbax", "yaml", "rich"), path


def test_every_export_exists_and_is_documented():
    assert all(getattr(learners, name).__doc__ for name in learners.__all__)
