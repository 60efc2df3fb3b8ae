"""The programs in examples/, each beside the same program in plain optax."""

import runpy
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import learners
from tests.support.helpers import assert_close

pytestmark = pytest.mark.slow


def run(name):
    return runpy.run_path(Path(__file__).parents[1] / "examples" / f"{name}.py")


def test_physics():
    example = run("physics")

    def loss(variables):
        return example["loss_fn"](variables, example["points"], None)

    def train(variables, tx, steps):
        def step(_, run):
            value, grad = jax.value_and_grad(loss)(run[0])
            updates, state = tx.update(grad, run[1], run[0], value=value, grad=grad, value_fn=loss)
            return optax.apply_updates(run[0], updates), state

        return jax.lax.fori_loop(0, steps, step, (variables, tx.init(variables)))[0]

    assert_close(example["rough"], train(example["first"], optax.adam(0.01), 200), 1e-10)
    # L-BFGS magnifies the last bit, so only its first steps can be compared.
    ours = example["train"](example["rough"], {"optimizer": {"name": "lbfgs"}, "reuse_gradient": True}, 15)
    assert_close(ours, train(example["rough"], optax.lbfgs(), 15), 1e-8)
    assert loss(example["fine"]) < 10 * loss(train(example["rough"], optax.lbfgs(), 300))


def test_fourier():
    example = run("fourier")
    model = example["Fourier"](modes=5)
    optimizer = nnx.Optimizer(model, optax.chain(optax.clip_by_global_norm(1), optax.adam(0.05)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, optax.tree.conj(nnx.grad(example["loss_fn"])(model, example["x"])))

    for _ in range(200):
        step(model, optimizer)
    np.testing.assert_allclose(example["model"].factors[...], model.factors[...], atol=1e-4)
    assert_close(example["model"].bias[...], model.bias[...], 1e-4)


def test_dpo():
    example = run("dpo")
    model, reference = (example["Model"](nnx.Rngs(0)) for _ in range(2))
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    grad = nnx.jit(nnx.grad(lambda model, reference, tokens: example["loss_fn"](model, tokens, reference).value))
    for group in np.split(example["batches"], [4, 8]):
        optimizer.update(model, grad(model, reference, np.concatenate(group)))
    assert_close(nnx.state(example["model"]), nnx.state(model), 1e-4)


def test_classifier(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    example = run("classifier")
    tx = optax.sgd(optax.warmup_cosine_decay_schedule(0, 0.1, 10, 40), momentum=0.9, nesterov=True)

    @jax.jit
    def step(variables, state, batch):
        def loss(params):
            result = example["loss_fn"](variables | {"params": params}, batch, None)
            return result.value, result.state_updates

        grads, mutated = jax.vmap(jax.grad(loss, has_aux=True), None, axis_name="batch", axis_size=1)(
            variables["params"]
        )
        grads, mutated = jax.tree.map(lambda x: x[0], (grads, mutated))
        updates, state = tx.update(grads, state)
        return mutated | {"params": optax.apply_updates(variables["params"], updates)}, state

    variables = ema = example["model"].init(jax.random.key(0), np.ones((1, 4, 4, 3)), train=False)
    state = tx.init(variables["params"])
    for number in range(1, 41):
        whole = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), example["batch_at"](number))
        variables, state = step(variables, state, whole)
        ema = optax.incremental_update(variables, ema, 0.1)
    assert_close(example["state"].variables, variables, 1e-4)

    capsys.readouterr()
    (tmp_path / "checkpoints/40").rename(tmp_path / "lost")
    run("classifier")
    assert capsys.readouterr().out.startswith("step 40")
    assert_close(learners.load_variables("ema.safetensors", variables), ema, 1e-4)
