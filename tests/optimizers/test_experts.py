"""A scanned mixture of experts: a matrix that is whole on its device stays there."""

import re

import jax
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from learners.optimizers import spread
from scripts.benchmarks import workloads
from tests.support.helpers import (
    assert_close,
    both_meshes,
    mesh_of,
    of_a_good_step,
    put,
    random_like,
    random_tree,
    run,
    single,
    sweep,
)

AXES = {"muon_weight_dimension_numbers": {"reduction_axis": -2, "output_axis": -1}}
LAYOUTS = {
    "layers first": ((3, 8), P(None, "e"), {"e": 4}, {}),
    "a depth that the mesh divides": ((4, 8), P(None, "e"), {"e": 4}, {"stacks": [{"match": "w"}]}),
    "experts first": ((8, 4), P("e"), {"e": 4}, {"stacks": [{"match": "w", "axis": 1}]}),
    "both split": ((4, 8), P("l", "e"), {"l": 2, "e": 4}, {}),
    "a frozen layer": (
        (4, 8),
        P(None, "e"),
        {"e": 4},
        {"stacks": [{"match": "w"}], "rules": [{"match": "w/0", "update": "none"}, {"learner": "main"}]},
    ),
    "state_axes": ((4, 8), P(None, "e"), {"d": 2, "e": 4}, {"sharding": {"state_axes": ["d"]}}),
    "state_axes at an odd depth": ((3, 8), P(None, "e"), {"d": 2, "e": 4}, {"sharding": {"state_axes": ["d"]}}),
}


def exchanges(compiled):
    """The kind of each collective that moves more than a scalar."""
    pattern = r"= \(?\w+\[\d[^=]*? (all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
    return re.findall(pattern, of_a_good_step(compiled))


@both_meshes
@sweep("name", ["muon", "normuon", "soap"])
@sweep("layout", LAYOUTS)
def test_no_matrix_leaves_its_device(layout, name, kind, monkeypatch):
    monkeypatch.setattr(spread, "CHUNK_BYTES", 1)
    stack, spec, sizes, config = LAYOUTS[layout]
    own = {"precondition_period": 2} if name == "soap" else {}
    learner, tree = (
        single({"name": name, "learning_rate": 0.05, **AXES, **own}, **config),
        random_tree(w=(*stack, 4, 5)),
    )
    mesh = mesh_of(kind, **sizes)
    variables = put({"params": tree}, mesh, spec)
    state = learner.init(variables)
    update = jax.jit(learner.update).lower(variables, state, variables["params"]).compile()
    assert exchanges(update) == (["all-gather"] if "d" in sizes else [])  # ZeRO-1 gathers the new weights
    for step in range(4):
        variables, state, _ = update(variables, state, put(random_like(tree, step + 1), mesh, spec))
    assert_close(variables, run(learner, {"params": tree}, 4)[0], 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("stack", [(27, 16, 512, 1024), (28, 16, 512, 1024), (3, 8, 64, 128)])
def test_muon_needs_no_more_temporaries_than_optax_under_vmap(stack):
    sharding = NamedSharding(mesh_of(e=4), P(None, "e"))
    tree, tx = {"w": jax.ShapeDtypeStruct(stack, np.float32, sharding=sharding)}, optax.contrib.muon(0.02)
    init, step = workloads.ours(single({"name": "muon", "learning_rate": 0.02, **AXES}))
    ours = jax.jit(step, donate_argnums=0).lower(init(tree), tree).compile()

    init, step = (jax.vmap(jax.vmap(f)) for f in workloads.peer(tx))
    carry = jax.tree.map(lambda x: x.update(sharding=sharding), jax.eval_shape(init, tree))
    theirs = jax.jit(step, donate_argnums=0).lower(carry, tree).compile()
    assert exchanges(ours) == []
    assert ours.memory_analysis().temp_size_in_bytes <= theirs.memory_analysis().temp_size_in_bytes
