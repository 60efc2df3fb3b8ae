import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P
from optax.contrib import MuonDimensionNumbers as Axes

import learners
from learners.core.parts import matrices
from learners.optimizers import newton_schulz, spread
from tests.support.helpers import (
    assert_close,
    both_meshes,
    collectives,
    is_split_as,
    mesh_of,
    random_like,
    random_tree,
    run,
    run_optax,
    single,
    sweep,
)
from tests.support.muon import MUON, compile_on, in_float64


@sweep(
    "arguments",
    [
        {},
        {"nesterov": False, "beta": 0.8, "weight_decay": 0.1, "ns_steps": 3},
        {"adaptive": True, "consistent_rms": 0.2},
        {"ns_coeffs": "dion", "preconditioning": "aol"},
        {"ns_coeffs": [(3.0, -3.2, 1.2), (2.0, -1.5, 0.5)], "preconditioning": "schatten"},
        {"ns_coeffs": (2.0, -1.5, 0.5), "preconditioning": "spectral"},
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
@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "expected"), [(P(), ["all-gather"]), (P("x"), ["all-reduce", "all-to-all", "all-to-all"])]
)
def test_each_device_does_its_share_with_few_collectives(spec, expected):
    tree = random_tree(**{f"w{index}": (64, 64) for index in range(16)})
    many, one = (compile_on(mesh_of(x=n), spec, tree, single(MUON))[0] for n in (8, 1))
    assert sorted(collectives(many)) == expected
    assert many.cost_analysis()["flops"] < one.cost_analysis()["flops"] / 5


@pytest.mark.parametrize(
    ("loops", "depths", "exchanges"), [(False, (27, 32, 2), 6), (True, (32,), 2)], ids=["on a CPU", "elsewhere"]
)
@pytest.mark.slow
def test_the_program_does_not_grow_with_a_stack(loops, depths, exchanges, monkeypatch):
    monkeypatch.setattr(spread, "CHUNK_BYTES", 1)
    if loops:
        monkeypatch.setattr(jax.lax, "platform_dependent", lambda *given, default, **_: default(*given))
    tree = random_tree(**{f"w{depth}": (depth, 8, 4) for depth in depths})
    compiled, args = compile_on(mesh_of(x=4, y=2), P(None, "x"), tree, single(MUON | {"stack_axis": 0}))
    tx = optax.contrib.muon(0.02, muon_weight_dimension_numbers=dict.fromkeys(tree, Axes(1, 2)))
    assert_close(compiled(*args)[0]["params"], run_optax(tx, tree, 1)[0], 1e-4)
    assert collectives(compiled).count("all-to-all") == exchanges


def singular_values_after(learner, values, columns=64):
    """Those of the first update, for a gradient with these singular values."""
    rng = np.random.default_rng(0)
    u, v = (np.linalg.qr(rng.normal(size=(size, len(values))))[0] for size in (len(values), columns))
    variables = {"params": {"w": jnp.zeros((len(values), columns))}}
    new, _, _ = learner.update(variables, learner.init(variables), {"w": jnp.float32(u * values @ v.T)})
    return -np.diag(u.T @ new["params"]["w"] @ v) / np.sqrt(columns / len(values))


@sweep("gram", [True, False])
@sweep(("steps", "error"), [(5, 0.16), (6, 0.01), (10, 1e-4)])
def test_polar_express_meets_its_bound_down_to_a_thousandth(steps, error, gram):
    learner = single(
        {"name": "muon", "learning_rate": 1, "ns_coeffs": "polar_express", "ns_steps": steps, "gram": gram}
    )
    assert np.abs(singular_values_after(learner, np.geomspace(1.5e-3, 0.5, 16)) - 1).max() < error


@sweep("name", ["standard", "polar_express", "dion"])
@sweep("rank", [1, 4, 32])
def test_the_gram_form_is_as_accurate_as_the_plain_one(name, rank):
    tree, table = random_tree(u=(33, rank), v=(rank, 128)), newton_schulz.coefficients(name, 5)
    x = tree["u"] @ tree["v"]
    expected = in_float64(np.float64(x) / np.linalg.norm(x), table)
    for gram in (True, False):
        found = newton_schulz.orthogonalize(x, table, "frobenius", 1e-8, gram)
        assert np.linalg.norm(found - expected) < 2e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize("rank", [1, 4, 32])
def test_polar_express_stays_bounded_when_products_are_rounded_as_on_a_tpu(rank, monkeypatch):
    def rounded(a, b):
        return jnp.matmul(jnp.bfloat16(a), jnp.bfloat16(b.T), preferred_element_type=jnp.float32)

    tree, table = random_tree(u=(20, 32, rank), v=(20, rank, 128)), newton_schulz.coefficients("polar_express", 10)
    monkeypatch.setattr(newton_schulz, "_times_transpose", rounded)
    iterate = jax.vmap(lambda x: newton_schulz.orthogonalize(x, table, "frobenius", 1e-8, gram=False))
    assert np.linalg.norm(iterate(tree["u"] @ tree["v"]), 2, axis=(1, 2)).max() < 1.05


@pytest.mark.parametrize(
    ("platform", "precision", "gram", "expected"),
    [
        pytest.param("cpu", None, None, True, marks=pytest.mark.cpu_program),
        ("cpu", None, False, False),
        ("tpu", None, None, False),
        ("cuda", None, None, False),
        ("tpu", "highest", None, True),
        ("tpu", None, True, True),
    ],
)
def test_the_gram_form_is_the_default_only_where_products_are_exact(platform, precision, gram, expected):
    learner, variables = single(MUON | {"gram": gram}, skip={"nonfinite": False}), {"params": random_tree(w=(4, 16))}
    with jax.default_matmul_precision(precision):
        traced = jax.jit(learner.update).trace(variables, learner.init(variables), variables["params"])
        assert ("stablehlo.while" not in traced.lower(lowering_platforms=(platform,)).as_text()) == expected


@pytest.mark.slow
@pytest.mark.parametrize("rms", [None, 0.2])
def test_normuon_equals_the_paper(rms):
    tree = random_tree(wide=(4, 10), tall=(10, 4))
    arguments = {"name": "normuon", "learning_rate": 0.1, "b2": 0.8, "nesterov": False, "weight_decay": 0.1}
    found, _ = run(single(arguments | {"consistent_rms": rms}), {"params": tree}, 4)
    for name, w in tree.items():
        w, m, v = np.float64(w), 0, 0
        for step in range(4):
            m = 0.95 * m + 0.05 * np.float64(random_like(tree, step + 1)[name])
            o = in_float64(m / np.linalg.norm(m), [(3.4445, -4.775, 2.0315)] * 5)
            v = 0.8 * v + 0.2 * np.mean(o**2, axis=0)  # a Flax kernel's columns are its neurons
            norm = rms * np.sqrt(w.size) if rms else np.linalg.norm(o) * np.sqrt(max(1, w.shape[1] / w.shape[0]))
            o = o / (np.sqrt(v) + 1e-8)
            w = w - 0.1 * (0.1 * w + norm * o / np.linalg.norm(o))
        assert_close(found["params"][name], w, 1e-4)


def test_normuon_on_a_mesh_with_zero_gradients():
    tree = random_tree(**{f"w{index}": (16, 16) for index in range(4)})
    learner = single({"name": "normuon", "learning_rate": 0.1, "consistent_rms": 0.2})
    compiled, args = compile_on(mesh_of(x=4, y=2), P("x", "y"), tree, learner)
    variables, state, _ = compiled(*args)
    assert_close(variables, run(learner, {"params": tree}, 1)[0], 1e-4)
    assert is_split_as(state.learners["main"].optimizer[0][1].nu["w0"], P("y"))
    assert_close(compiled(*args[:2], jax.tree.map(jnp.zeros_like, args[2]))[0], args[0], 0)


@pytest.mark.slow
def test_replicas_gather_large_updates_in_turns(monkeypatch):
    monkeypatch.setattr(matrices, "TURN_BYTES", 1)
    tree = random_tree(**{f"w{index}": (12, 12) for index in range(20)})
    compiled, args = compile_on(mesh_of(x=8), P(), tree, single(MUON, clip_global_norm=1e9))
    assert_close(compiled(*args)[0]["params"], run_optax(optax.contrib.muon(0.02), tree, 1)[0], 1e-4)
    assert collectives(compiled) == ["all-gather"] * 3
    assert compiled(*args)[1].learners["main"].optimizer[0][0].count == 1
