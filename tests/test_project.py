import ast
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import learners
from tests.support.helpers import assert_close, assert_identical

ROOT = Path(__file__).parents[1]
SOURCES = sorted((ROOT / "learners").rglob("*.py"))
LAYERS = """
    errors optimizers config
    core.plan core.state core.arrays.numerics core.jaxprs.analysis core.arrays core.jaxprs core.step core.parts
    core.gradients core.planning core.update core
    variables reports checkpoint optax_compat learner flax checkpoint.snapshot checkpoint.checkpointer
    weights jobs sizing training __init__ tasks cli __main__
""".split()  # noqa: SIM905
CORE = ("optimizers", "core")


def layer_of(module):
    """The position in LAYERS of a module such as `core.parts.clip`. One that is not listed is an error."""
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
            if module.startswith(CORE):
                assert top not in ("flax", "orbax", "yaml", "rich"), f"{module} imports {name}"


def test_one_package_looks_inside_jaxprs():
    readers = [
        path for path in SOURCES if re.search(r"make_jaxpr|\.jaxpr\b|jax\.extend(\.| import )core", path.read_text())
    ]
    assert {path.parent.name for path in readers} == {"jaxprs"}


def test_no_two_source_files_have_one_name():
    counts = Counter(path.name for path in SOURCES)
    assert [name for name, count in counts.items() if count > 1] == ["__init__.py"]


def test_no_test_file_imports_another():
    for path in (ROOT / "tests").rglob("*.py"):
        assert [name for name in imports_of(path) if re.match(r"tests\..*\btest_", name)] == [], path


def test_the_comparisons_see_structure_and_shape():
    one = np.ones(2, np.float32)
    for compare in (assert_close, assert_identical):
        compare({"a": [one]}, {"a": [one]})
        for other in ({"b": [one]}, {"a": one}, [one], {"a": [one[0]]}, {"a": [one[None]]}, {"a": [2 * one]}, {}):
            with pytest.raises(AssertionError):
                compare({"a": [one]}, other)


def test_a_dependency_that_fails_to_import_is_named(monkeypatch):
    def broken(name):
        raise AttributeError("module 'jax.core' has no attribute 'Effect'")

    monkeypatch.delitem(vars(learners), "Optimizer", raising=False)
    monkeypatch.setattr(learners.importlib, "import_module", broken)
    with pytest.raises(ImportError, match="'jax.core' has no attribute 'Effect'"):
        from learners import Optimizer  # noqa: F401
