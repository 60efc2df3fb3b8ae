"""Small configs that would take gigabytes. They are read in a process of their own, under a cap."""

import subprocess
import sys

import pytest

PROGRAM = """
import pathlib, resource, sys, psutil, learners

learners.load_config("default")
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**9,) * 2)

def refusal(source):
    try:
        learners.load_config(source if isinstance(source, pathlib.Path) else {"extends": "default", **source})
    except learners.ConfigError as error:
        print(str(error)[-80:].splitlines()[-1])

def file(name, text):
    path = pathlib.Path(sys.argv[1], name)
    path.write_text(text)
    return path

for pattern in ("a{100000000}", "((a{999}){999}){999}", "(" * 30 + "a" + ")+" * 30):
    refusal({"rules": [{"match": pattern, "update": "none"}]})
refusal(file("a.toml", "a." * 30_000 + "a = 1"))
refusal(file("b.toml", "[" + '"a" . ' * 30_000 + "a]"))
refusal({"learners": {"more": {"optimizer": {"name": "muon", "learning_rate": 0.1, "ns_steps": 1e9}}}})
refusal({"vars": {"a": "x" * 500_000, "b": "${vars.a}" * 4000}})
refusal(file("a.yaml", "vars: {a: &a " + "x" * 500_000 + ", b: [" + "*a, " * 4000 + "]}"))
nested = {}
for _ in range(40):
    nested = {"left": nested, "right": nested}
refusal({"vars": nested})
"""


@pytest.mark.slow
def test_each_is_refused(tmp_path):
    result = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], capture_output=True, text=True, timeout=120)
    expected = [*["repeats come to over"] * 3, *["50 levels deep"] * 2, "at most 100", *["10,000 values"] * 3]
    lines = result.stdout.splitlines()
    assert [phrase in line for phrase, line in zip(expected, lines, strict=False)] == [True] * 9, result
