"""Builds the features that docs/architecture.md shows, in a copy of the package, as that page has them."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import learners
from learners.core.parts.master import MasterWeights
from tests.support.helpers import (
    ADAM,
    SGD,
    assert_close,
    assert_identical,
    is_split_as,
    mesh_of,
    params,
    put,
    random_tree,
    run,
    single,
)

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_features_in_the_manual_need_nothing_else(tmp_path):
    shutil.copytree(ROOT / "learners", tmp_path / "learners")
    page = (ROOT / "docs/architecture.md").read_text()
    for path, code in re.findall(r"```python\n# (learners/\S+)\n(.*?)```", page, re.DOTALL):
        (tmp_path / path).write_text(code)
    for path, context, added in re.findall(r"(?m)^--- (\S+)\n (.*\n)\+(.*\n)", page):
        source = (tmp_path / path).read_text()
        assert source.count(context) == 1, context
        (tmp_path / path).write_text(source.replace(context, context + added))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, ROOT)))}
    uses = "test.use_the_part(); test.use_the_stage(); test.use_the_storage_type()"
    command = [sys.executable, "-c", f"import conftest, tests.test_extending as test; {uses}"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("roles", [{}, {"": "count"}])
def test_a_part_without_a_valid_role_is_told_so(roles, monkeypatch):
    monkeypatch.setattr(MasterWeights, "roles", roles)
    learner, variables = single(SGD, {"master_weights": True}), {"params": {f"w{len(roles)}": jnp.ones(3, "bfloat16")}}
    with pytest.raises(TypeError, match="`roles` of 'master' must map the field '' to one of moment, "):
        learner.init(variables)


def use_the_part():
    halving = {"name": "multi_step", "init_value": 2, "factor": 0.5, "milestones": [1]}
    learner, plain = single(SGD, {"smoothing": halving}), single(SGD)
    variables = put(params(w=[0] * 8), mesh_of(x=8), P("x"))
    state = learner.init(variables)
    for gradient in (1, jnp.nan, 1):
        variables, state, metrics = learner.update(variables, state, {"w": jnp.full(8, gradient, jnp.float32)})
    assert metrics["main/mean_norm"] == pytest.approx(0.19 * 8**0.5)
    assert_close(variables, params(w=[-(1 + 2 * 0.1) - (1 + 0.19)] * 8))
    assert is_split_as(state.learners["main"].smoothing["w"], P("x"))
    assert not learner.reset(variables, state, "main").learners["main"].smoothing["w"].any()
    assert learner.explain(variables).state_bytes == plain.explain(variables).state_bytes + 32
    assert not hasattr(plain.init(variables).learners["main"], "smoothing")

    small = single(SGD, {"smoothing": 1, "offload": True, "state_dtype": "bfloat16"})
    mean = small.update(variables, small.init(variables), variables["params"])[1].learners["main"].smoothing["w"]
    assert (mean.dtype, mean.sharding.memory_kind) == (jnp.bfloat16, "pinned_host")

    assert_identical(through_a_checkpoint(learner, variables, state).state, state)
    report = through_a_checkpoint(learner, variables, state, into=plain).report
    assert report.dropped == ["w: smoothing of learner 'main'"]


def through_a_checkpoint(learner, variables, state, into=None):
    with tempfile.TemporaryDirectory() as directory:
        with learners.Checkpointer(directory, learner) as checkpointer:
            checkpointer.save(variables, state)
        return learners.Checkpointer(directory, into or learner).restore(variables, migrate=into is not None)


def use_the_stage():
    def loss(variables, x, key):
        return jnp.mean(x) * jnp.sum(variables["params"]["w"])

    learner = single(SGD, {"offload": True}, pairs=True, microbatches=2, loss_scale="dynamic")
    variables = put(params(w=[0] * 8), mesh_of(x=8), P("x"))
    variables, state, metrics = learner.step(loss, variables, learner.init(variables), jnp.array([1.0, 3.0]))
    assert_close(variables, params(w=[-1] * 8))
    assert metrics["last_grad_norm"] == pytest.approx(2 * 8**0.5)
    kept = state.learners["main"].pairs["w"]
    assert (is_split_as(kept, P("x")), kept.sharding.memory_kind) == (True, "pinned_host")
    state = through_a_checkpoint(learner, variables, state).state
    assert_close(learner.step(loss, variables, state, jnp.array([4.0, 8.0]))[0], params(w=[-1 - 4] * 8))

    learner, variables = single(SGD, pairs=True, accumulate=3), params(w=0)
    state = learner.init(variables)
    for gradient in (2.0, 6.0, 2.0):
        variables, state, metrics = learner.update(variables, state, {"w": gradient})
    assert_close(variables, params(w=-(1 + 4 + 4) / 3))
    assert (state.applied, metrics["total_skips"]) == (1, 0)

    learner = single(SGD, pairs=True, sharding={"state_axes": ["data"]})
    variables = put(params(w=[0] * 8), mesh_of(AxisType.Explicit, data=4, model=2), P("model"))
    for update in (learner.update, jax.jit(learner.update)):
        found = variables, learner.init(variables)
        for gradient in (jnp.nan, 6):
            *found, _ = update(*found, {"w": variables["params"]["w"] + gradient})
        assert_close(found[0], params(w=[-3] * 8))
        assert is_split_as(found[1].learners["main"].pairs["w"], P(("model", "data")))

    tx, weights = single(SGD, pairs=True).as_optax(), {"w": jnp.zeros(())}
    _, state = tx.update({"w": 2.0}, tx.init(weights), weights)
    assert tx.update({"w": 6.0}, state, weights)[0] == {"w": -4}


def use_the_storage_type():
    learner, variables = single(ADAM, {"state_dtype": "int16"}), {"params": random_tree(w=(4, 8))}
    (found, state), (expected, exact) = run(learner, variables, 5), run(single(ADAM), variables, 5)
    assert state.learners["main"].optimizer[0][0].mu["w"].codes.dtype == jnp.int16
    assert_close(found, expected, 1e-3)
    assert_identical(through_a_checkpoint(learner, found, state).state, state)
    assert_close(through_a_checkpoint(learner, found, state, into=single(ADAM)).state, exact, 1e-3)
