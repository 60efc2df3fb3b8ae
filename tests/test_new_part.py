"""Builds the part that docs/architecture.md shows, in a copy of the package and from that page alone."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import learners
from tests.helpers import SGD, assert_close, assert_identical, is_split_as, mesh_of, params, put, single

ROOT = Path(__file__).parents[1]


def test_the_part_in_the_manual_needs_nothing_else(tmp_path):
    shutil.copytree(ROOT / "learners", tmp_path / "learners")
    page = (ROOT / "docs/architecture.md").read_text()
    ((path, code),) = re.findall(r"```python\n# (learners/\S+)\n(.*?)```", page, re.DOTALL)
    (tmp_path / path).write_text(code)
    for path, context, added in re.findall(r"(?m)^--- (\S+)\n (.*\n)\+(.*\n)", page):
        source = (tmp_path / path).read_text()
        assert source.count(context) == 1, context
        (tmp_path / path).write_text(source.replace(context, context + added))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT)))}
    command = [sys.executable, "-c", "import conftest, tests.test_new_part as test; test.use_the_part()"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def use_the_part():
    halving = {"name": "multi_step", "init_value": 2, "factor": 0.5, "milestones": [1]}
    learner, plain = single(SGD, {"smoothing": halving}), single(SGD)
    variables = put(params(w=[0] * 8), mesh_of(x=8), P("x"))
    state = learner.init(variables)
    for gradient in (1, jnp.nan, 1):
        variables, state, _ = learner.update(variables, state, {"w": jnp.full(8, gradient, jnp.float32)})
    assert_close(variables, params(w=[-(1 + 2 * 0.1) - (1 + 0.19)] * 8))
    assert is_split_as(state.learners["main"].smoothing["w"], P("x"))
    assert not learner.reset(variables, state, "main").learners["main"].smoothing["w"].any()
    assert learner.explain(variables).state_bytes == plain.explain(variables).state_bytes + 32
    assert not hasattr(plain.init(variables).learners["main"], "smoothing")

    small = single(SGD, {"smoothing": 1, "offload": True, "state_dtype": "bfloat16"})
    mean = small.update(variables, small.init(variables), variables["params"])[1].learners["main"].smoothing["w"]
    assert (mean.dtype, mean.sharding.memory_kind) == (jnp.bfloat16, "pinned_host")

    with tempfile.TemporaryDirectory() as directory:
        with learners.Checkpointer(directory, learner) as checkpointer:
            checkpointer.save(variables, state)
            assert_identical(checkpointer.restore(variables).state, state)
        report = learners.Checkpointer(directory, plain).restore(variables, migrate=True).report
    assert report.dropped == ["w: smoothing of learner 'main'"]
