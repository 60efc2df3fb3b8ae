"""The TPU's algorithms, run on the CPU against float64."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

from learners.optimizers import decompositions
from tests.support.helpers import SGD, assert_close, mesh_of, random_tree, single, sweep

ROWS = 300


def factors():
    rng = np.random.default_rng(0)
    basis, samples = np.linalg.qr(rng.normal(size=(ROWS, ROWS)))[0], rng.normal(size=(ROWS, 2 * ROWS))
    scales = np.logspace(0, -5, ROWS)
    return {
        "crowded": samples @ samples.T,
        "condition 1e10": basis * scales**2 @ basis.T,
        "graded": samples @ samples.T * np.outer(scales, scales),
        "rank 1": np.outer(basis[0], basis[0]) * 1e30,
        "projection": basis[:, :70] @ basis[:, :70].T * 1e-20,
        "dead rows": np.diag(np.arange(ROWS) % 3 * 1.0),
        "zero": np.zeros((ROWS, ROWS)),
    }


def xla_jacobi(matrices):
    """What JAX emits for a small `eigh` on a TPU. XLA expands it into plain operations, on a CPU too."""
    types = [jax.ShapeDtypeStruct(shape, matrices.dtype) for shape in (matrices.shape, matrices.shape[:-1])]
    call = jax.ffi.ffi_call("Eigh", types, custom_call_api_version=1, legacy_backend_config="1,1,100,1e-6")
    return call((matrices + matrices.mT) / 2)[::-1]


@functools.cache
def as_on_a_tpu(function, small):
    def call(matrix):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(jax.lax, "platform_dependent", lambda *x, default, tpu=None, **_: (tpu or default)(*x))
            patch.setattr(decompositions, "_library_eigh", small or decompositions._library_eigh)
            return function(matrix)

    return jax.jit(call)


@sweep("small", [None, xla_jacobi], quick=[None], ids=["lapack", "xla"])
@sweep("name", factors())
def test_block_jacobi(name, small):
    factor = np.float32(factors()[name])
    values, vectors = map(np.float64, as_on_a_tpu(decompositions.eigh, small)(factor))
    expected = np.linalg.eigvalsh(np.float64(factor))
    size = max(expected[-1], 1e-30)
    assert np.abs(values - expected).max() < 2e-6 * size
    assert np.linalg.norm(np.float64(factor) @ vectors - vectors * values, 2) < 2e-5 * size
    assert np.linalg.norm(vectors.T @ vectors - np.eye(ROWS), 2) < 2e-6


@pytest.mark.parametrize("name", factors())
def test_blocked_householder(name):
    matrix = factors()[name] / max(np.abs(factors()[name]).max(), 1e-30)
    q = np.float64(as_on_a_tpu(decompositions.orthonormalize, None)(np.float32(matrix)))
    assert np.linalg.norm(q.T @ q - np.eye(ROWS), 2) < 1e-5
    assert np.abs(np.tril(q.T @ matrix, -1)).max() < 2e-6
    if name == "crowded":
        assert_close(np.abs(np.sum(q * np.linalg.qr(matrix)[0], axis=0)), np.ones(ROWS))


@pytest.mark.slow
def test_a_large_factor_has_a_derivative():
    factor = np.float32(factors()["crowded"])
    derivative = jax.grad(lambda x: decompositions.eigh(x)[0].sum())
    assert_close(as_on_a_tpu(derivative, None)(factor), np.eye(ROWS), 1e-3)


def mlp_loss(variables, x, key):
    for layer in variables["params"].values():
        x = x @ layer["up"]["kernel"] @ layer["down"]["kernel"]
    return jnp.mean(x**2)


@pytest.mark.parametrize("devices", [1, 8])
@pytest.mark.parametrize(
    ("learner", "expected"),
    [
        (single(SGD, {"kfac": True}), ["Eigh"] * 2),
        (single({"name": "soap", "learning_rate": 1}), ["Eigh"] * 2 + ["Qr"] * 2),
    ],
    ids=["kfac", "soap"],
)
@pytest.mark.slow
def test_the_program_for_a_tpu_holds_one_small_decomposition_for_each_size(learner, expected, devices):
    sharding = jax.NamedSharding(mesh_of(x=devices), P())

    def like(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)

    layer = {"up": {"kernel": like(1024, 4096)}, "down": {"kernel": like(4096, 1024)}}
    variables = {"params": {str(index): layer for index in range(6)}}
    step = jax.jit(lambda *args: learner.step(mlp_loss, *args))
    text = step.trace(variables, learner.init(variables), like(8, 1024)).lower(lowering_platforms=("tpu",)).as_text()
    calls = re.findall(r"custom_call @(Eigh|Qr)\(.*: \(tensor<[\dx]*x(\d+)xf32>\)", text)
    assert sorted(calls) == [(name, "128") for name in expected]


@pytest.mark.slow
def test_soap_takes_the_same_steps_with_them():
    learner = single({"name": "soap", "learning_rate": 0.1, "precondition_period": 1, "max_factor_size": ROWS})
    grads = [random_tree(seed, w=(ROWS, 3 * ROWS)) for seed in range(3)]

    def train(variables):
        jax.clear_caches()  # or the update's trace would be found again
        state = learner.init(variables)
        for each in grads:
            variables, state, _ = learner.update(variables, state, each)
        return variables["params"]["w"]

    start = {"params": {"w": jnp.zeros((ROWS, 3 * ROWS))}}
    found, expected = as_on_a_tpu(train, None)(start), train(start)
    assert 0 < jnp.linalg.norm(found - expected) < 0.1 * jnp.linalg.norm(expected)
