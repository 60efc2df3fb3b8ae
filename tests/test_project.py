import ast
from pathlib import Path

import numpy as np
import pytest

import learners
from tests.helpers import assert_close, assert_identical

ROOT = Path(__file__).parents[1]
SOURCES = sorted((ROOT / "learners").rglob("*.py"))
LAYERS = """
    errors divergence optimizers config plan state arrays parts gradients planning update variables reports checkpoint
    adapters.optax learner adapters checkpoint.snapshot checkpoint.checkpointer weights jobs training
    __init__ cli __main__
""".split()  # noqa: SIM905
CORE = ("optimizers", *LAYERS[LAYERS.index("plan") : LAYERS.index("variables")])


def layer_of(module):
    """The position in LAYERS of a module such as `parts.clip`. One that is not listed is an error."""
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
