"""The spike detector, on series whose true spikes are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from scripts.benchmarks.spikes import score, skipped
from tests.support.helpers import params, single


@pytest.mark.parametrize("name", ["steady", "bursts", "early outlier", "falling start", "slow rise"])
def test_it_catches_every_spike_and_skips_nothing_else(name):
    caught, spikes, lost, _ = score(name, seeds=3)
    assert caught == spikes > 50
    assert lost == 0


def test_heavy_noise_costs_few_batches():
    caught, spikes, lost, good = score("heavy noise", seeds=3)
    assert caught > 0.95 * spikes
    assert lost < 0.001 * good


@pytest.mark.parametrize("name", ["sparse rewards", "rare rewards", "mixed tasks"])
def test_high_values_that_keep_coming_are_accepted(name):
    _, _, lost, good = score(name, seeds=3)
    assert lost < 0.1 * good


def test_a_lasting_jump_costs_the_patience_once():
    caught, spikes, lost, _ = score("lasting jump", seeds=3)
    assert (caught, lost) == (spikes, 3 * 10)


def test_a_spike_above_sparse_rewards_is_still_caught():
    norms = np.where(np.arange(1000) % 4 == 3, 1000, 1).astype(np.float32)
    norms[900] = 20_000
    assert np.flatnonzero(skipped(norms)[500:]).tolist() == [400]


def test_other_skips_neither_teach_it_nor_use_up_its_patience():
    norms = np.ones(500, np.float32)
    norms[30:480:2] = np.nan
    norms[480:495] = np.nan
    norms[495] = 2
    assert skipped(norms)[495:].tolist() == [True, False, False, False, False]


@pytest.mark.parametrize("level", [-2.0, 2.0])
def test_a_loss_of_mixed_tasks_is_learnt_too(level):
    learner, variables = single(skip={"spike": {"watch": ["loss"]}}), params(w=0)

    def step(carry, loss):
        *carry, metrics = learner.update(*carry, {"w": jnp.ones(())}, value=loss)
        return tuple(carry), metrics["skipped"]

    losses = level + np.where(np.arange(1000) % 25 == 24, 4, 0).astype(np.float32)
    losses[990] += 100
    skips = jax.lax.scan(step, (variables, learner.init(variables)), losses)[1]
    assert skips[24] == 1
    assert np.flatnonzero(skips[500:]).tolist() == [490]
