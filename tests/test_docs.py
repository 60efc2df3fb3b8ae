"""The manual and the docstrings: their examples run, print what they say, and their links lead somewhere."""

import ast
import doctest
import inspect
import re
from pathlib import Path

import jax
import pytest
import yaml

import learners
from learners.sizing import compiler

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
NUMBER = re.compile(r"(\d+\.\d+)")


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page.read_text())


def assert_prints(printed, shown):
    """Another processor or release of jax may round a loss differently."""
    printed, shown = NUMBER.split(printed), NUMBER.split(shown)
    assert printed[::2] == shown[::2]
    for actual, expected in zip(printed[1::2], shown[1::2], strict=True):
        last_digit = 10.0 ** -len(expected.partition(".")[2])
        assert float(actual) == pytest.approx(float(expected), rel=0.02, abs=1.01 * last_digit)


def with_examples(page):
    is_quick = page.name in ("README.md", "getting-started.md", "config.md")
    return pytest.param(page, id=name_of(page), marks=[] if is_quick else [pytest.mark.slow])


@pytest.mark.parametrize("page", [with_examples(page) for page in PAGES if {"python", "yaml"} & {*dict(blocks(page))}])
def test_the_examples_run_as_pasted(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    setup = blocks(ROOT / "docs" / "example-model.md") if "example-model.md)" in page.read_text() else []
    scope, printed = {"__name__": "__main__"}, ""
    for language, code in [*setup, *blocks(page)]:
        if language == "python" and not code.startswith("# learners/"):  # for that file, see test_extending.py
            exec(compile(code, page.name, "exec"), scope)
            printed = capsys.readouterr().out
        elif language == "yaml":
            named = re.match(r"# (\S+\.yaml)", code)
            path = Path(named[1] if named else "example.yaml")
            path.write_text(code)
            assert learners.load_config(path).rules
        elif language == "text":
            assert_prints(printed, code)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_lead_somewhere(page):
    """As GitHub shows the pages. Sphinx checks the links of the site."""
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def public_definitions():
    """The syntax trees of the exports and their methods. `__doc__` will not do, since dataclasses make one up."""
    for name in learners.__all__:
        (definition,) = ast.parse(inspect.getsource(getattr(learners, name))).body
        yield pytest.param(definition, id=name)
        for member in definition.body if isinstance(definition, ast.ClassDef) else []:
            if isinstance(member, ast.FunctionDef) and not member.name.startswith("_"):
                decorators = " ".join(ast.unparse(decorator) for decorator in member.decorator_list)
                if not re.search("property|setter|overload|validator", decorators):
                    yield pytest.param(member, id=f"{name}.{member.name}")


@pytest.mark.parametrize("definition", list(public_definitions()))
def test_every_public_function_has_an_example_that_runs(definition, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(compiler, "devices", lambda *_: jax.devices())  # the CPU's compiler stands in for the TPU's
    example = doctest.DocTestParser().get_doctest(ast.get_docstring(definition) or "", {}, definition.name, None, 0)
    results = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert (results.failed, results.attempted > 0) == (0, True)


@pytest.mark.parametrize("definition", list(public_definitions()))
def test_every_public_function_documents_its_arguments(definition):
    functions = [definition]
    if isinstance(definition, ast.ClassDef):
        functions = [member for member in definition.body if getattr(member, "name", None) == "__init__"]
    arguments = {node.arg for function in functions for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    documented = re.findall(r"(?m)^    \**(\w+): ", ast.get_docstring(definition) or "")
    assert arguments - {"self", "cls", *documented} == set()


def test_the_api_reference_lists_every_export():
    listed = re.findall(r"\.\. auto\w+:: (\w+)", (ROOT / "docs" / "api.md").read_text())
    assert sorted(listed) == sorted(learners.__all__)


def test_the_workflow_calls_the_checks():
    (job,) = yaml.safe_load((ROOT / ".github" / "workflows" / "ci.yml").read_text())["jobs"].values()
    assert job["steps"][-1]["run"].split()[0] == ".ci/run"
    assert (ROOT / ".ci" / "run").stat().st_mode & 0o100
