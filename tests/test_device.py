"""What only an accelerator can get wrong: rounded products, other solvers, and a second memory.

The tolerances leave room for a TPU, which rounds the factors of a product to bfloat16.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import learners
from learners.tasks import text
from tests.support.helpers import ADAM, assert_close, assert_identical, random_like, random_tree, run, single
from tests.support.kfac import by_hand, kfac, natural, one_step
from tests.support.muon import in_float64
from tests.support.soap import SOAP, by_the_paper, gradients

pytestmark = [pytest.mark.device, pytest.mark.slow]
ON_HOST = {("pinned_host", jax.memory.Space.Host)}


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("ns_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("rank", [4, 256])
@pytest.mark.parametrize("shape", [(256, 256), (256, 1024)])
def test_muon_at_default_precision(shape, rank, ns_dtype):
    tree = random_tree(u=(shape[0], rank), v=(rank, shape[1]), noise=shape)
    gradient = np.float64(tree["u"]) @ np.float64(tree["v"]) + np.float64(tree["noise"])
    learner = single({"name": "muon", "learning_rate": 1, "ns_dtype": ns_dtype})
    variables = {"params": {"w": jnp.zeros(shape)}}
    new, _, _ = learner.update(variables, learner.init(variables), {"w": jnp.float32(gradient)})
    expected = in_float64(gradient / np.linalg.norm(gradient), [(3.4445, -4.775, 2.0315)] * 5)
    assert distance(-new["params"]["w"] / np.sqrt(shape[1] / shape[0]), expected) < 0.05


@pytest.mark.parametrize("size", [16, 300])  # both sides of where a GPU and a TPU change their solver
def test_soap_at_default_precision(size):
    tree = {"w": jnp.zeros((size, size))}
    found, _ = run(single(SOAP), {"params": tree}, 5)
    assert distance(found["params"]["w"], by_the_paper(tree["w"], gradients(tree, 5)["w"])) < 0.05


def test_kfac_at_default_precision():
    x = random_tree(x=(512, 299))["x"] / 16
    layer, change, _ = one_step(kfac(), linen.Dense(4), x, 512)
    assert distance(change, natural(*by_hand(x, layer, 512))) < 0.02


def places(state):
    """The compiler goes by an array's type, which need not agree with where it lies."""
    return {(x.sharding.memory_kind, jax.typeof(x).memory_space) for x in jax.tree.leaves(state) if x.ndim}


@pytest.mark.parametrize("own", [{}, {"state_dtype": "int8"}, {"master_weights": True, "lookahead": {"period": 2}}])
def test_offloaded_state_is_saved_while_the_next_steps_donate_it(own, tmp_path):
    def learner_with(offload):
        return single(ADAM, own | {"offload": offload}, averages={"ema": {"decay": 0.9, "offload": offload}})

    def train(learner, carry, steps):
        update = jax.jit(learner.update, donate_argnums=(0, 1))
        for step in steps:
            grads = jax.tree.map(lambda x, step=step: x * (np.nan if step == 3 else 1), random_like(tree, step + 1))
            carry = update(*carry, grads)[:2]
        return carry

    def first(learner):
        variables = {"params": jax.tree.map(jnp.copy, tree)}
        return variables, learner.init(variables)

    tree, learner = random_tree(a=(1024, 1024), b=(1024,)), learner_with(True)
    tree["half"] = jnp.bfloat16(tree["a"][:64])
    saved = train(learner, first(learner), range(2))
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(*saved)
        last = train(learner, saved, range(2, 6))
        restored = checkpointer.restore({"params": tree})
    for state in (last[1], restored.state):
        assert places(state) == ON_HOST
    assert_identical(train(learner, (restored.variables, restored.state), range(2, 6)), last)
    plain = learner_with(False)
    assert distance(last[0]["params"]["a"], train(plain, first(plain), range(6))[0]["params"]["a"]) < 1e-4


def test_a_transformer_trains_and_resumes(tmp_path):
    learner, task = learners.CompositeLearner(learners.load_config("default", ["total_steps=60"])), text.task()

    @nnx.jit
    def train_step(model, optimizer, batch):
        return optimizer.train_step(model, text.loss, batch)["loss"]

    def train(model, optimizer, steps):
        return np.array([train_step(model, optimizer, task.batch(step, slice(None))) for step in steps])

    model, other = (text.Transformer(nnx.Rngs(seed)) for seed in range(2))
    optimizer, resumed = learners.Optimizer(model, learner), learners.Optimizer(other, learner)
    before = train(model, optimizer, range(40))
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(model, optimizer)
        checkpointer.restore(other, optimizer=resumed)
    assert_identical(nnx.state((other, resumed)), nnx.state((model, optimizer)))
    after = train(model, optimizer, range(40, 60))
    assert before[0] > 5 > 3 > after[-1]
    # A GPU adds up an embedding's gradient in no fixed order.
    assert_close(train(other, resumed, range(40, 60)), after, 1e-3)
