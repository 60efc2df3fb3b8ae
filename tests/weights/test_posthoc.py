"""A power EMA that is rebuilt from others, beside the same one tracked in the same run."""

import functools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import learners
from learners.checkpoint.storage.store import Store
from tests.support.helpers import assert_identical, single, sweep

LIKE = {"params": {"blocks": {"w": jnp.ones((3, 500))}, "frozen": jnp.ones(2)}, "stats": {"count": jnp.zeros(())}}


def learner_with(*widths, **timing):
    rules = [{"match": "frozen|blocks/0/w", "update": "none"}, {"learner": "main"}]
    averages = {f"w{n}": {"decay": {"name": "power_ema", "width": x}, **timing} for n, x in enumerate(widths)}
    return single(rules=rules, stacks=[{"match": "blocks"}], averages=averages)


def walk(learner, directory=None):
    """A random walk of 1,000 steps. It gives the live weights and the first average at every 50th."""

    def step(carry, index):
        grads = {"blocks": {"w": jax.random.normal(jax.random.key(index), (3, 500))}}
        return learner.update(*carry, grads, state_updates={"stats": {"count": jnp.float32(index)}})[:2], None

    fifty, carry, found = jax.jit(functools.partial(jax.lax.scan, step)), (LIKE, learner.init(LIKE)), {}
    for start in range(0, 1000, 50):
        carry = fifty(carry, jnp.arange(start, start + 50))[0]
        found[start + 50] = carry[0], learner.eval_variables(*carry, average="w0")
        if directory:
            with learners.Checkpointer(directory, learner) as checkpointer:
                checkpointer.save(*carry)
    return found


def distance(a, b):
    return np.linalg.norm(a["params"]["blocks"]["w"] - b["params"]["blocks"]["w"])


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    directory = tmp_path_factory.mktemp("two widths")
    walk(learner_with(0.05, 0.1), directory)
    return directory


@sweep(("width", "step"), [(0.075, None), (0.15, None), (0.04, None), (0.075, 700), (0.1, 50)])
def test_it_matches_the_average_that_was_tracked(stored, width, step):
    live, tracked = walk(learner_with(width))[step or 1000]
    found = learners.load_variables(stored, LIKE, ema_width=width, step=step)
    assert distance(found, tracked) < 0.002 * distance(live, tracked)
    assert abs(found["stats"]["count"] - tracked["stats"]["count"]) < 0.1
    assert_identical(found["params"]["blocks"]["w"][0], LIKE["params"]["blocks"]["w"][0])


@pytest.mark.slow
def test_with_a_period_a_late_start_and_copied_statistics(tmp_path):
    timing = {"collections": "copy", "period": 4, "start_step": 201}
    walk(learner_with(0.05, 0.1, **timing), tmp_path)
    live, tracked = walk(learner_with(0.075, **timing))[1000]
    found = learners.load_variables(tmp_path, LIKE, ema_width=0.075)
    assert distance(found, tracked) < 0.002 * distance(live, tracked)
    assert_identical(found["stats"], live["stats"])


@pytest.mark.slow
def test_an_export_reads_one_leaf_of_one_step_at_a_time(stored, command, monkeypatch):
    read, counts = Store.read, []
    monkeypatch.setattr(Store, "read", lambda *args: counts.append(len(args[-1])) or read(*args))
    command(["export", str(stored), "out.safetensors", "--ema-width", "0.075"])
    assert max(counts) == 2
    expected = learners.load_variables(stored, LIKE, ema_width=0.075)["params"]["blocks"]["w"]
    np.testing.assert_allclose(load_file("out.safetensors")["blocks.w"], expected, atol=1e-4)


def test_what_cannot_be_rebuilt_is_refused(stored, tmp_path):
    shutil.copytree(stored / "1000", tmp_path / "few/1000")
    with learners.Checkpointer(tmp_path / "none", single()) as checkpointer:
        checkpointer.save(LIKE, single().init(LIKE))
    shutil.copytree(stored, tmp_path / "damaged")
    (tmp_path / "damaged/900/arrays/manifest.ocdbt").unlink()
    for source, keywords, message in (
        (tmp_path / "damaged", {"ema_width": 0.075}, "900 is damaged.*Move that step away"),
        (tmp_path / "few", {"ema_width": 0.15}, "too few steps"),
        (stored, {"ema_width": 0.01}, "too few steps"),
        (stored, {"ema_width": 0.3}, "between 0 and 0.288"),
        (stored, {"ema_width": 0.1, "average": "w0"}, "either an average"),
        (tmp_path / "none", {"ema_width": 0.1}, "holds no average with"),
    ):
        with pytest.raises(learners.CheckpointError, match=message):
            learners.load_variables(source, LIKE, **keywords)


def test_widths_that_were_changed_at_a_resume_are_refused(tmp_path):
    state = learner_with(0.05, 0.1).init(LIKE)
    for widths in ((0.05, 0.1), (0.05, 0.1), (0.2, 0.02)):
        learner = learner_with(*widths)
        for _ in range(20):
            state = learner.update(LIKE, state, LIKE["params"])[1]
        with learners.Checkpointer(tmp_path, learner) as checkpointer:
            checkpointer.save(LIKE, state)
    with pytest.raises(learners.CheckpointError, match="'w0' got another `decay` after step 40.* Pass step=40"):
        learners.load_variables(tmp_path, LIKE, ema_width=0.05)
    found = learners.load_variables(tmp_path, LIKE, ema_width=0.05, step=40)
    assert found["params"]["blocks"]["w"][:, 0].tolist() == [1, 0, 0]
