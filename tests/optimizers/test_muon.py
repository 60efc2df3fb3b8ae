import jax
import jax.numpy as jnp
import optax
import pytest
from jax.sharding import PartitionSpec as P
from optax.contrib import MuonDimensionNumbers as Axes

import learners
from learners.optimizers import spread
from tests.helpers import (
    assert_close,
    both_meshes,
    collectives,
    is_split_as,
    mesh_of,
    put,
    random_like,
    random_tree,
    run,
    run_optax,
    single,
)

MUON = {"name": "muon", "learning_rate": 0.02}


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"nesterov": False, "beta": 0.8, "weight_decay": 0.1, "ns_steps": 3},
        {"adaptive": True, "consistent_rms": 0.2},
        {"ns_coeffs": "dion", "preconditioning": "aol"},
        {"ns_coeffs": (2.0, -1.5, 0.5), "preconditioning": "spectral", "mu_dtype": "bfloat16"},
    ],
)
def test_equals_optax_on_matrices(arguments):
    tree = random_tree(embedding=(20, 6), wide=(6, 20), square=(6, 6), twin=(6, 6))
    expected, _ = run_optax(optax.contrib.muon(0.02, **arguments), tree, 4)
    assert_close(run(single(MUON | arguments), {"params": tree}, 4)[0]["params"], expected, 1e-4)


def test_axes_say_what_the_matrices_are():
    tree = random_tree(stacked=(3, 4, 6), attention=(6, 2, 4), conv=(3, 3, 2, 5))
    entries = [
        {"match": "attention", "reduction_axis": 0, "output_axis": [1, 2]},
        {"ndim": 4, "reduction_axis": [0, 1, 2], "output_axis": -1},
    ]
    learner = single(MUON | {"stack_axis": 0, "muon_weight_dimension_numbers": entries})
    numbers = {"stacked": Axes(1, 2), "attention": Axes(0, (1, 2)), "conv": Axes((0, 1, 2), 3)}
    expected, _ = run_optax(optax.contrib.muon(0.02, muon_weight_dimension_numbers=numbers), tree, 3)
    assert_close(run(learner, {"params": tree}, 3)[0]["params"], expected, 1e-4)


@pytest.mark.parametrize(
    ("shape", "arguments", "message"),
    [
        ((4,), {}, "cannot read w.*another learner"),
        ((2, 4, 4), {}, "cannot read w.*stack_axis"),
        ((2, 4), {"stack_axis": 0}, "stack of vectors"),
        ((4, 4), {"muon_weight_dimension_numbers": {"reduction_axis": 0, "output_axis": -2}}, "different axes"),
        ((4, 4), {"adam_b1": 0.9}, "hands no leaf to Adam"),
    ],
)
def test_what_is_no_matrix_is_refused(shape, arguments, message):
    with pytest.raises(learners.ConfigError, match=message):
        single(MUON | arguments).init({"params": {"w": jnp.ones(shape)}})


def compile_on(mesh, spec, tree, learner):
    variables = put({"params": tree}, mesh, spec)
    args = variables, learner.init(variables), put(random_like(tree, 1), mesh, spec)
    return jax.jit(learner.update).lower(*args).compile(), args


@both_meshes
@pytest.mark.parametrize(
    ("spec", "count", "state_axes"),
    [
        (P(), 3, []),
        (P(), 11, []),
        (P(("x", "y")), 11, []),
        (P("x", "y"), 5, []),
        (P(None, "y"), 3, []),
        (P("x", "y"), 2, []),
        (P(), 8, ["x"]),
    ],
)
def test_eight_devices_equal_one(kind, spec, count, state_axes):
    tree = random_tree(**{f"w{index}": (16, 8) for index in range(count)})
    compiled, args = compile_on(mesh_of(kind, x=4, y=2), spec, tree, single(MUON, sharding={"state_axes": state_axes}))
    variables, state, _ = compiled(*args)
    assert_close(variables["params"], run_optax(optax.contrib.muon(0.02), tree, 1)[0], 1e-4)
    assert is_split_as(variables["params"]["w0"], spec)
    assert is_split_as(state.learners["main"].optimizer[0][0].mu["w0"], P("x") if state_axes else spec)


@pytest.mark.parametrize("spec", [P("y", "x"), P(None, "x", "y")])
def test_stacked_layers_in_bounded_chunks(spec, monkeypatch):
    monkeypatch.setattr(spread, "CHUNK_BYTES", 1)
    tree = random_tree(a=(14, 8, 4), b=(6, 8, 4))
    compiled, args = compile_on(mesh_of(x=4, y=2), spec, tree, single(MUON | {"stack_axis": 0}))
    numbers = dict.fromkeys(tree, Axes(1, 2))
    assert_close(
        compiled(*args)[0]["params"],
        run_optax(optax.contrib.muon(0.02, muon_weight_dimension_numbers=numbers), tree, 1)[0],
        1e-4,
    )
    assert collectives(compiled).count("all-to-all") >= 6


@pytest.mark.parametrize(
    ("spec", "expected"), [(P(), ["all-gather"]), (P("x"), ["all-reduce", "all-to-all", "all-to-all"])]
)
def test_each_device_does_its_share_with_few_collectives(spec, expected):
    tree = random_tree(**{f"w{index}": (64, 64) for index in range(16)})
    many, one = (compile_on(mesh_of(x=n), spec, tree, single(MUON))[0] for n in (8, 1))
    assert sorted(collectives(many)) == expected
    assert many.cost_analysis()["flops"] < one.cost_analysis()["flops"] / 5


def test_a_deep_stack_is_worked_through_in_a_loop(monkeypatch):
    monkeypatch.setattr(spread, "CHUNK_BYTES", 1)
    tree = random_tree(a=(27, 8, 4), b=(32, 8, 4), c=(2, 8, 4))
    compiled, args = compile_on(mesh_of(x=4, y=2), P(None, "x"), tree, single(MUON | {"stack_axis": 0}))
    tx = optax.contrib.muon(0.02, muon_weight_dimension_numbers=dict.fromkeys(tree, Axes(1, 2)))
    assert_close(compiled(*args)[0]["params"], run_optax(tx, tree, 1)[0], 1e-4)
    assert collectives(compiled).count("all-to-all") == 6
