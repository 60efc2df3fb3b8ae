"""Muon's iteration in bfloat16."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import learners
from learners.core.update import overflow
from learners.optimizers import newton_schulz, spread
from tests.support.helpers import (
    assert_identical,
    both_meshes,
    is_split_as,
    mesh_of,
    put,
    random_tree,
    run,
    run_optax,
    single,
    sweep,
)
from tests.support.muon import MUON, compile_on

BFLOAT16 = MUON | {"ns_dtype": "bfloat16"}
NAMES = ["standard", "polar_express", "dion"]
PRECONDITIONINGS = ["frobenius", "spectral", "aol", "schatten"]


def distance(actual, expected):
    return np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(expected)


def assert_moved_alike(actual, expected, start, tolerance):
    for name in start:
        assert distance(actual[name] - start[name], np.float64(expected[name] - start[name])) < tolerance, name


def orthogonalized(gradients, **arguments):
    """The first update for each of a stack of square or tall gradients, without the rate."""
    learner = single(BFLOAT16 | {"learning_rate": 1, "beta": 0, "stack_axis": 0} | arguments)
    variables = {"params": {"w": jnp.zeros(np.shape(gradients))}}
    new, _, metrics = learner.update(variables, learner.init(variables), {"w": jnp.asarray(np.array(gradients))})
    assert metrics["skip_reason"] == 0
    return -np.array(new["params"]["w"])


def with_singular_values(values, rows=96):
    rng = np.random.default_rng(0)
    u = np.linalg.qr(rng.normal(size=(rows, len(values))))[0]
    v = np.linalg.qr(rng.normal(size=(48, len(values))))[0]
    return u * values @ v.T


def by_svd(gradient, name):
    u, values, vt = np.linalg.svd(gradient, full_matrices=False)
    values = values / (np.linalg.norm(values) + 1e-8)
    for a, b, c in newton_schulz.coefficients(name, 5):
        values = a * values + b * values**3 + c * values**5
    return u * values @ vt


@sweep("name", NAMES, quick=NAMES[:2])
def test_equals_the_polynomials_of_the_singular_values_at_any_scale(name):
    matrix = with_singular_values(np.geomspace(1, 0.01, 48))
    gradients = [scale * matrix for scale in (1e-15, 1e-7, 1, 1e18)]
    for result, gradient in zip(orthogonalized(gradients, ns_coeffs=name), gradients, strict=True):
        assert 1e-3 < distance(result, by_svd(gradient, name)) < 0.04


@sweep("preconditioning", PRECONDITIONINGS)
@sweep("name", NAMES)
def test_hard_matrices_stay_near_float32(name, preconditioning):
    ill_conditioned = with_singular_values(np.geomspace(1, 1e-8, 48))
    rank_one = with_singular_values([1])
    one_entry = np.pad([[1.0]], ((0, 95), (0, 47)))
    matrices = [ill_conditioned, rank_one, one_entry, np.ones((96, 48)) / 70]
    gradients = [scale * matrix for scale in (0, 1e-30, 1, 1e8, 1e18) for matrix in matrices]
    arguments = {"ns_coeffs": name, "preconditioning": preconditioning}
    narrow = orthogonalized(gradients, **arguments)
    wide = orthogonalized(gradients, **arguments, ns_dtype="float32")
    assert not narrow[: len(matrices)].any()
    assert np.linalg.norm(narrow, 2, axis=(1, 2)).max() < 1.25
    # Where the gradient has no direction, the iteration enlarges the rounding errors.
    assert np.linalg.norm(narrow - wide, 2, axis=(1, 2)).max() < 0.75
    # Along the gradient, both lie somewhere in the band that the polynomials leave around 1.
    for gradient, ours, expected in zip(gradients, narrow, wide, strict=True):
        assert np.vdot(gradient, ours) == pytest.approx(np.vdot(gradient, expected), rel=0.35, abs=1e-20)


@sweep(("name", "steps"), [("polar_express", 10), ("standard", 20), ("dion", 5)])
def test_no_small_matrix_diverges(name, steps):
    """Their rounding errors do not average out."""
    gradients = np.random.default_rng(0).normal(size=(100_000, 2, 2))
    results = orthogonalized(gradients, ns_coeffs=name, ns_steps=steps)
    assert np.linalg.norm(results, 2, axis=(1, 2)).max() < 1.25


def test_each_matrix_is_rounded_exactly_once():
    def rounded(x):
        return np.float32(np.asarray(x, jnp.bfloat16))

    gradients = np.float32(np.random.default_rng(0).normal(size=(50, 16, 8)))
    x = rounded(gradients / np.linalg.norm(gradients, axis=(1, 2), keepdims=True))
    for a, b, c in [(3.4445, -4.775, 2.0315)] * 5:
        square = rounded(x.mT @ x)
        x = rounded(a * (x @ rounded(np.eye(8) + b / a * square + c / a * square @ square)))
    assert np.mean(orthogonalized(gradients) == x) > 0.9  # the order of a sum may tip a rounding


@sweep("arguments", [{}, {"adaptive": True, "consistent_rms": 0.2}, {"ns_coeffs": "dion", "preconditioning": "aol"}])
def test_is_near_optax(arguments):
    tree = random_tree(tall=(40, 12), wide=(12, 40))
    expected, _ = run_optax(optax.contrib.muon(0.02, **arguments), tree, 3)
    variables, _ = run(single(BFLOAT16 | arguments), {"params": tree}, 3)
    assert_moved_alike(variables["params"], expected, tree, 0.03)


def test_normuon_takes_it_too():
    tree = random_tree(w=(12, 40))
    narrow, _ = run(single(BFLOAT16 | {"name": "normuon"}), {"params": tree}, 2)
    wide, _ = run(single(MUON | {"name": "normuon"}), {"params": tree}, 2)
    assert 1e-3 < distance(narrow["params"]["w"] - tree["w"], wide["params"]["w"] - tree["w"]) < 0.03


@sweep(("ns_dtype", "tolerance"), [("float32", 1e-10), ("bfloat16", 0.03)])
def test_float64_weights_iterate_in_float64_unless_it_is_bfloat16(ns_dtype, tolerance):
    gradient = with_singular_values(np.geomspace(1, 0.1, 48))
    with jax.enable_x64():
        (result,) = orthogonalized([gradient], ns_dtype=ns_dtype)
    assert result.dtype == np.float64
    assert tolerance / 1e6 < distance(result, by_svd(gradient, "standard")) < tolerance


@both_meshes
@sweep(("spec", "count"), [(P("x", "y"), 8), (P(), 11), (P("x", "y"), 1)])
@sweep("arguments", [{}, {"preconditioning": "schatten"}, {"adaptive": True}])
def test_eight_devices_are_near_optax(kind, spec, count, arguments):
    tree = random_tree(**{f"w{index}": (32, 8) for index in range(count)})
    compiled, args = compile_on(mesh_of(kind, x=4, y=2), spec, tree, single(BFLOAT16 | arguments))
    params = compiled(*args)[0]["params"]
    expected, _ = run_optax(optax.contrib.muon(0.02, **arguments), tree, 1)
    assert_moved_alike(jax.device_get(params), expected, tree, 0.04)
    assert is_split_as(params["w0"], spec)


@pytest.mark.parametrize(
    ("spec", "preconditioning", "expected"),
    [
        (P(), "frobenius", {"bf16"}),
        (P(), "aol", {"bf16"}),
        (P(None, "x"), "frobenius", {"bf16"}),
        (P(None, "x"), "aol", {"f32", "bf16"}),
    ],
)
def test_matrices_travel_in_bfloat16(spec, preconditioning, expected, monkeypatch):
    monkeypatch.setattr(spread, "CHUNK_BYTES", 1)  # so that they pass through the loop
    learner = single(BFLOAT16 | {"stack_axis": 0, "preconditioning": preconditioning})
    variables = put({"params": random_tree(w=(24, 16, 8))}, mesh_of(x=8), spec)
    traced = jax.jit(learner.update).trace(variables, learner.init(variables), variables["params"])
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert set(re.findall(r"stablehlo\.all_(?:gather|to_all).*-> tensor<[\dx]+(\w+)>", text)) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ns_dtype": "float16"}, "ns_dtype.*too little range.*Use bfloat16"),
        ({"ns_dtype": "float8_e4m3fn"}, "ns_dtype.*too few digits.*Use bfloat16"),
        ({"ns_dtype": "float64"}, "ns_dtype.*float64 weights.*Leave the key out"),
        ({"ns_dtype": "int8"}, "ns_dtype.*not a floating-point type.*Use float32 or bfloat16"),
        ({"ns_dtype": "bfloat"}, "ns_dtype.*Use float32 or bfloat16"),
        ({"gram": True}, "Gram form.*Leave out `gram`"),
        ({"ns_coeffs": [0, 1, 0]}, "first coefficient.*Change `ns_coeffs`"),
    ],
)
@pytest.mark.parametrize("name", ["muon", "normuon"])
def test_refusals(name, arguments, message):
    with pytest.raises(learners.ConfigError, match=message):
        single(BFLOAT16 | {"name": name} | arguments)


@pytest.mark.parametrize(
    ("arguments", "is_checked"),
    [
        ({}, False),
        ({"ns_coeffs": "polar_express", "ns_dtype": "float32"}, False),
        ({"ns_coeffs": "polar_express"}, True),
        ({"ns_coeffs": "polar_express", "ns_dtype": jnp.bfloat16}, True),
    ],
)
def test_only_the_standard_coefficients_need_no_check(arguments, is_checked):
    state = single(BFLOAT16 | arguments).init({"params": random_tree(w=(4, 4))})
    assert overflow.needs_check(state.plan, "main") == is_checked


@sweep(("arguments", "options"), [({}, {}), ({"mu_dtype": "bfloat16"}, {}), ({}, {"state_dtype": "int8"})])
def test_the_state_is_the_same_and_a_run_may_switch(arguments, options, tmp_path):
    start = {"params": random_tree(w=(12, 40))}
    wide = single(MUON | arguments, options)
    narrow = single(BFLOAT16 | arguments, options)
    variables, state = run(wide, start, 2)
    assert_identical(jax.tree.leaves(run(narrow, start, 2)[1]), jax.tree.leaves(state))

    with learners.Checkpointer(tmp_path, wide) as checkpointer:
        checkpointer.save(variables, state)
    restored = learners.Checkpointer(tmp_path, narrow).restore(variables)
    assert_identical(jax.tree.leaves(restored.state), jax.tree.leaves(state))
    resumed, _ = run(narrow, variables, 1, restored.state, first=2)
    expected, _ = run(wide, variables, 1, state, first=2)
    assert_moved_alike(resumed["params"], expected["params"], variables["params"], 0.03)


def test_explain_names_it():
    explanation = single(BFLOAT16).explain({"params": random_tree(w=(4, 4))})
    assert "muon, iterating in bfloat16" in str(explanation)
