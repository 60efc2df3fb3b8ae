"""The fingerprints that refactorings are checked with must see every change in the computation, and nothing else."""

import jax
import jax.numpy as jnp
import pytest

from scripts.tools.jaxprs import fingerprint


def original(x, y):
    sine = jnp.sin(x)
    double = 2 * y
    return jax.lax.while_loop(lambda total: total < 9, lambda total: total + sine * double, x)


def test_names_order_and_unread_work_do_not_count():
    @jax.jit
    def rewritten(a, b):
        jnp.cos(a)
        first = 2 * b
        second = jnp.sin(a)
        return jax.lax.while_loop(lambda c: c < 9, lambda c: c + second * first, a)

    assert fingerprint(rewritten, 1.0, 2.0) == fingerprint(original, 1.0, 2.0)


@pytest.mark.parametrize(
    "changed",
    [
        lambda x, y: original(y, x),
        lambda x, y: original(x, jax.lax.optimization_barrier(y)),
        lambda x, y: jax.lax.while_loop(lambda total: total < 8, lambda total: total + jnp.sin(x) * (2 * y), x),
        lambda x, y: original(x, y).astype(jnp.bfloat16),
    ],
)
def test_another_computation_has_another_fingerprint(changed):
    assert fingerprint(changed, 1.0, 2.0) != fingerprint(original, 1.0, 2.0)
