"""The how-to pages on gradients, each beside the same program in plain optax."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

from tests.helpers import assert_close
from tests.test_docs import ROOT, blocks

pytestmark = pytest.mark.slow


def run_page(name):
    scope = {"__name__": "__main__"}
    for _, code in blocks(ROOT / f"docs/how-to/{name}.md"):
        exec(code, scope)
    return scope


def test_physics():
    page = run_page("physics")

    def loss(variables):
        return page["loss_fn"](variables, page["points"], None)

    def train(variables, tx, steps):
        def step(_, run):
            value, grad = jax.value_and_grad(loss)(run[0])
            updates, state = tx.update(grad, run[1], run[0], value=value, grad=grad, value_fn=loss)
            return optax.apply_updates(run[0], updates), state

        return jax.lax.fori_loop(0, steps, step, (variables, tx.init(variables)))[0]

    assert_close(page["rough"], train(page["first"], optax.adam(0.01), 200), 1e-10)
    # L-BFGS magnifies the last bit, so only its first steps can be compared.
    assert_close(page["train"](page["rough"], {"name": "lbfgs"}, 15), train(page["rough"], optax.lbfgs(), 15), 1e-8)
    assert loss(page["fine"]) < 10 * loss(train(page["rough"], optax.lbfgs(), 300))


def test_complex():
    page = run_page("complex")
    model = page["Fourier"](modes=5)
    optimizer = nnx.Optimizer(model, optax.chain(optax.clip_by_global_norm(1), optax.adam(0.05)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, optax.tree.conj(nnx.grad(page["loss_fn"])(model, page["x"])))

    for _ in range(200):
        step(model, optimizer)
    np.testing.assert_allclose(page["model"].factors[...], model.factors[...], atol=1e-4)
    assert_close(page["model"].bias[...], model.bias[...], 1e-4)


def test_dpo():
    page = run_page("dpo")
    model, reference = (page["Model"](nnx.Rngs(0)) for _ in range(2))
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)
    grad = nnx.jit(nnx.grad(lambda model, reference, tokens: page["loss_fn"](model, tokens, reference).value))
    for group in np.split(page["batches"], [4, 8]):
        optimizer.update(model, grad(model, reference, np.concatenate(group)))
    assert_close(nnx.state(page["model"]), nnx.state(model), 1e-4)
