import ast
import doctest
import importlib
import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import learners
from tests.helpers import assert_close, assert_identical
from tests.models import LinenNet, NnxNet, X, as_linen, linen_loss

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = sorted((ROOT / "learners").rglob("*.py"))
LAYERS = """
    errors optimizers config core core.placing core.storing core.parts core.planning core.updating variables reports
    adapters.optax learner adapters jobs checkpoint weights tpu __init__ cli __main__
""".split()  # noqa: SIM905


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_and_the_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"jax": jax, "jnp": jnp, "np": np, "optax": optax, "nnx": nnx, "learners": learners}
    scope |= {"model": LinenNet(), "net": NnxNet(), "variables": as_linen(NnxNet()), "batch": X, "loss_fn": linen_loss}
    for language, code in re.findall(r"```(python|yaml)\n(.*?)```", page.read_text(), re.DOTALL):
        if code.startswith("# learners/"):
            continue  # a file of the package: see test_new_part.py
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


@pytest.mark.parametrize("path", [path for path in SOURCES if ">>>" in path.read_text()], ids=lambda path: path.stem)
def test_the_docstrings_examples(path):
    results = doctest.testmod(importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts)))
    assert (results.failed, results.attempted > 0) == (0, True)


def layer_of(module):
    """The position in LAYERS of a module such as `core.plan`. One that is not listed is an error."""
    fits = [layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")]
    assert fits, f"Add {module} to LAYERS."
    return LAYERS.index(max(fits, key=len))


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, path
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_run_one_way():
    for path in SOURCES:
        module = ".".join(path.relative_to(ROOT / "learners").with_suffix("").parts)
        layer = layer_of(module)
        for name in imports_of(path):
            top, _, rest = name.partition(".")
            assert "_src" not in name.split("."), path
            if top == "learners":
                exported = rest in ("", *learners.__all__)
                assert layer_of("__init__" if exported else rest) <= layer, f"{module} imports {name}"
            if module.startswith(("core.", "optimizers.")):
                assert top not in ("flax", "orbax", "yaml", "rich"), f"{module} imports {name}"


@pytest.mark.parametrize("name", learners.__all__)
def test_every_export_has_a_docstring_in_its_source(name):
    # Not `__doc__`, which dataclasses and named tuples make up.
    (definition,) = ast.parse(inspect.getsource(getattr(learners, name))).body
    assert ast.get_docstring(definition)


def test_the_comparisons_see_structure_and_shape():
    one = np.ones(2, np.float32)
    for compare in (assert_close, assert_identical):
        compare({"a": [one]}, {"a": [one]})
        for other in ({"b": [one]}, {"a": one}, [one], {"a": [one[0]]}, {"a": [one[None]]}, {"a": [2 * one]}, {}):
            with pytest.raises(AssertionError):
                compare({"a": [one]}, other)
