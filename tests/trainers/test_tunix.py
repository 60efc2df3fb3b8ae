"""Tunix's PeftTrainer on four simulated devices, with examples/in_tunix.py's optimizer and with the same in optax."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import learners
from examples.in_tunix import STEPS, make_model, make_optimizer, train

RATE = optax.warmup_cosine_decay_schedule(0, 1e-2, warmup_steps=2, decay_steps=STEPS)


def in_optax():
    def is_b(params):
        return jax.tree.map_with_path(lambda path, _: "lora_b" in jax.tree_util.keystr(path), params)

    adam = optax.inject_hyperparams(optax.adam)(RATE)
    return optax.chain(optax.clip_by_global_norm(1), adam, optax.masked(optax.scale(4), is_b))


def logged(trainer, name):
    return np.asarray(trainer.metrics_logger.get_metric_history(trainer.metrics_prefix, name, "train"))


def adapters(model):
    return jax.tree.leaves(nnx.state(model, nnx.LoRAParam))


def is_same(first, second):
    return all(np.array_equal(a, b) for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True))


@pytest.mark.parametrize("accumulation", [1, 2])
def test_the_losses_and_the_logged_rates_are_those_of_optax(accumulation):
    ours, theirs = (train(tx, accumulation=accumulation) for tx in (make_optimizer(), in_optax()))
    np.testing.assert_allclose(logged(ours, "loss"), logged(theirs, "loss"), atol=1e-5)
    assert logged(ours, "loss")[-1] < logged(ours, "loss")[0] - 0.05
    np.testing.assert_allclose(logged(ours, "learning_rate"), logged(theirs, "learning_rate"), atol=1e-8)
    assert logged(ours, "learning_rate").max() == pytest.approx(1e-2)
    assert learners.metrics_of(ours.optimizer)["updates"] == STEPS


def test_a_run_resumes_to_the_same_bytes_and_gives_its_average(tmp_path):
    unbroken = train(make_optimizer(), accumulation=2)
    train(make_optimizer(), tmp_path, steps=7, accumulation=2)
    resumed = train(make_optimizer(), tmp_path, accumulation=2)
    assert len(logged(resumed, "loss")) == STEPS - 7
    assert is_same([resumed.model, resumed.optimizer], [unbroken.model, unbroken.optimizer])

    # Tunix stores only the adapters.
    averaged = learners.load_variables(tmp_path, make_model(), average="ema", allow_missing="(?!.*lora_).*")
    expected = jax.tree.leaves(unbroken.optimizer.opt_state.averages["ema"].copies)
    assert is_same(adapters(averaged), expected)
    assert not is_same(adapters(averaged), adapters(unbroken.model))
