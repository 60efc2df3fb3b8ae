"""`when` gives the same in each of its forms. `--like-accelerator` runs the other tests on them too."""

import jax
import jax.numpy as jnp
import pytest

from learners.core.arrays import control
from tests.support.helpers import assert_close

OPERAND = {"x": jnp.arange(3.0), "key": jax.random.key(0)}


@pytest.fixture(params=["cpu", "default"])
def platform(request, monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *given, **forms: forms[request.param](*given))


def add_root(condition, amount):
    return control.when(condition, lambda old: old | {"x": old["x"] + jnp.sqrt(amount)}, OPERAND)["x"]


def test_values_alone_and_under_vmap(platform):
    assert_close(jax.jit(add_root)(True, 4.0), jnp.array([2, 3, 4]))
    assert_close(jax.jit(add_root)(False, -1.0), jnp.array([0, 1, 2]))
    both = jax.vmap(add_root)(jnp.array([True, False]), jnp.array([4.0, -1.0]))
    assert_close(both, jnp.array([[2, 3, 4], [0, 1, 2]]))


def test_work_that_is_dropped_leaves_no_nan_in_the_derivative(platform):
    slope = jax.grad(jax.jit(lambda amount, condition: add_root(condition, amount).sum()))
    assert slope(4.0, True) == 0.75
    assert slope(-1.0, False) == 0


@pytest.mark.cpu_program
@pytest.mark.parametrize(
    ("target", "is_costly", "is_skipped"), [("cpu", False, True), ("cuda", False, False), ("tpu", True, True)]
)
def test_an_accelerator_skips_only_costly_work(target, is_costly, is_skipped):
    double = jax.jit(lambda condition, x: control.when(condition, lambda x: 2 * x, x, is_costly=is_costly))
    program = double.trace(True, 1.0).lower(lowering_platforms=(target,)).as_text()
    assert ("stablehlo.while" in program) == is_skipped
    assert ("stablehlo.select" in program) != is_skipped


def test_no_tracer_outlives_its_trace():
    with jax.checking_leaks():
        assert_close(jax.jit(lambda amount: add_root(amount > 0, amount))(4.0), jnp.array([2, 3, 4]))


def test_a_callback_runs_once_and_only_if_the_condition_holds(platform):
    calls = []

    def doubled(x, condition):
        return control.when(condition, lambda x: (jax.debug.callback(calls.append, x), 2 * x)[1], x)

    slopes = [jax.jit(jax.grad(doubled))(1.0, condition) for condition in (True, False)]
    jax.effects_barrier()
    assert (slopes, len(calls)) == ([2, 1], 1)
