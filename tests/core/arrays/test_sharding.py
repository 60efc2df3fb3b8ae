import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import learners
from tests.support.helpers import (
    ADAM,
    assert_close,
    both_meshes,
    compilations,
    is_split_as,
    mesh_of,
    put,
    random_like,
    random_tree,
    run,
    single,
    sweep,
)

EMA = {"ema": {"decay": 0.9}}
TREE = {"params": random_tree(w=(16, 8), v=(8, 24), b=(8,))}
SPECS = {"params": {"w": P("x", "y"), "v": P("y", "x"), "b": P()}}


def shaped(tree, shape):
    return [x for x in jax.tree.leaves(tree) if x.shape == shape]


def bytes_per_device(tree):
    return sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(tree))


@both_meshes
@pytest.mark.parametrize("how", ["eager", "jit", "jit with shardings", "out_shardings", "abstract"])
def test_state_is_born_with_its_parameters_sharding(kind, how):
    learner = single(ADAM, {"lookahead": True, "master_weights": True}, averages=EMA)
    variables = put(jax.tree.map(jnp.bfloat16, TREE), mesh_of(kind, x=4, y=2), SPECS)
    of_variables, of_state = learner.shardings(variables)
    state = {
        "eager": learner.init,
        "jit": jax.jit(learner.init),
        "jit with shardings": jax.jit(lambda v: learner.init(v, shardings=of_variables)),
        "out_shardings": jax.jit(learner.init, out_shardings=of_state),
        "abstract": lambda v: learner.init(
            jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), v)
        ),
    }[how](variables)
    assert [is_split_as(x, P("x", "y")) for x in shaped(state, (16, 8))] == [True] * 5
    assert all(x.sharding.num_devices == 8 for x in jax.tree.leaves(state))
    assert jax.tree.structure(state) == jax.tree.structure(of_state)


@both_meshes
@sweep(
    ("specs", "state_axes"),
    [(P(), []), (P("x"), []), (SPECS, []), (P(), ["x", "y"]), (P("y"), ["x"])],
    ids=["data parallel", "fsdp", "2-d", "zero-1", "zero-1 over tensor parallel"],
)
def test_eight_devices_equal_one_in_one_compilation(kind, specs, state_axes):
    learner = learners.CompositeLearner(
        {
            "rules": [{"match": "v", "learner": "factored"}, {"learner": "main"}],
            "learners": {
                "main": {"optimizer": ADAM, "lookahead": {"period": 2}, "start_step": 1},
                "factored": {"optimizer": {"name": "adafactor", "learning_rate": 0.1, "min_dim_size_to_factor": 4}},
            },
            "clip_global_norm": 1,
            "skip": {"spike": True},
            "averages": {"ema": {"decay": 0.9, "period": 2}},
            "sharding": {"state_axes": state_axes},
        }
    )
    mesh = mesh_of(kind, x=4, y=2)
    variables = put(TREE, mesh, specs)
    state, update = learner.init(variables), jax.jit(learner.update)
    before = [x.sharding for x in jax.tree.leaves((variables, state))]
    grads = [put({"params": random_like(TREE["params"], step + 1)}, mesh, specs)["params"] for step in range(4)]
    with compilations() as seen:
        for each in grads:
            variables, state, _ = update(variables, state, each)
    assert len(seen) == 1
    after = jax.tree.leaves((variables, state))
    assert all(x.sharding.is_equivalent_to(old, x.ndim) for x, old in zip(after, before, strict=True))
    assert_close((variables, state), run(learner, TREE, 4))

    ema = learner.eval_variables(variables, state, average="ema")["params"]["w"]
    assert ema.sharding.is_equivalent_to(variables["params"]["w"].sharding, 2)
    again = jax.tree.leaves(learner.reset(variables, state, "main"))
    assert all(
        x.sharding.is_equivalent_to(y.sharding, x.ndim) for x, y in zip(again, jax.tree.leaves(state), strict=True)
    )


@both_meshes
@sweep("shape", [(128, 256), (256, 128), (128, 128)])
def test_each_factor_keeps_its_own_axis(kind, shape):
    learner = single({"name": "adafactor", "learning_rate": 0.1})
    variables = put({"params": {"w": jnp.ones(shape)}}, mesh_of(kind, x=4, y=2), P("x", "y"))
    grads = {"w": variables["params"]["w"] * jnp.arange(1.0, shape[0] + 1)[:, None]}
    factored = learner.update(variables, learner.init(variables), grads)[1].learners["main"].optimizer[0][0]
    for factor in (factored.v_row["w"], factored.v_col["w"]):
        along_rows = len(set(factor.tolist())) > 1
        assert is_split_as(factor, P("x" if along_rows else "y"))


def test_other_optimizers_need_no_table():
    variables = put({"params": {"w": jnp.ones((8, 8))}}, mesh_of(x=4, y=2), P("x", "y"))
    rows, columns = shaped(single({"name": "sm3", "learning_rate": 0.1}).init(variables), (8,))
    assert (rows.sharding.spec, columns.sharding.spec) == (P("x"), P("y"))
    lbfgs = single({"name": "lbfgs", "linesearch": None, "memory_size": 8}).init(variables)
    assert [x.sharding.spec for x in shaped(lbfgs, (8, 8, 8))] == [P(None, "x", "y")] * 2


@pytest.mark.cpu_program
def test_zero_1_splits_the_state_and_the_work():
    variables = put({"params": random_tree(a=(256, 64), b=(63, 128), odd=(3, 5))}, mesh_of(data=8), P())
    costs = []
    for axes in ([], ["data"]):
        learner = single(ADAM, averages=EMA, sharding={"state_axes": axes})
        state = learner.init(variables)
        compiled = jax.jit(learner.update).lower(variables, state, variables["params"]).compile()
        costs.append((bytes_per_device(state), compiled.cost_analysis()["flops"]))
    assert costs[1][0] < 1.05 * costs[0][0] / 8
    assert costs[1][1] < 1.1 * costs[0][1] / 8
    assert {row["path"]: row["bytes"] for row in learner.explain(variables).to_dict()["replicated"][:1]} == {"odd": 120}


def test_a_traced_init_warns_that_zero_1_cannot_see():
    with pytest.warns(UserWarning, match="Pass `shardings=`"):
        jax.jit(single(ADAM, sharding={"state_axes": "x"}).init)(put(TREE, mesh_of(x=4, y=2), SPECS))


@both_meshes
@pytest.mark.parametrize("traced", [False, True])
def test_sources_in_order(kind, traced):
    mesh, ones = mesh_of(kind, x=4, y=2), jnp.ones((8, 8))
    tree = {
        "boxed": linen.Partitioned(ones, ("y", None)),
        "logical": linen.LogicallyPartitioned(ones, ("embed", "mlp")),
        "nnx": nnx.Param(ones, out_sharding=(None, "mlp"), eager_sharding=False),
        "bare": ones,
    }
    expected = {"boxed": P("y"), "logical": P(None, "x"), "nnx": P(None, "x"), "bare": P("x", "y")}
    if not traced:
        tree["own"], expected["own"] = linen.Partitioned(put(ones, mesh, P("x")), ("y", None)), P("x")
    learner = single(ADAM, sharding={"rules": [{"spec": ["x", "y"]}]})
    with jax.set_mesh(mesh), linen.logical_axis_rules([("mlp", "x")]):
        state = (jax.jit(learner.init) if traced else learner.init)({"params": tree})
    mu = state.learners["main"].optimizer[0][0].mu
    assert {name: is_split_as(mu[name], spec) for name, spec in expected.items()} == dict.fromkeys(expected, True)


@pytest.mark.parametrize(
    ("sharding", "message"),
    [
        ({"rules": [{"match": "w", "spec": ["z", None]}]}, "w, of shape .* no axis 'z'"),
        ({"rules": [{"match": "w", "spec": ["x"]}]}, "w, of shape .* each of its 2 axes"),
        ({"rules": [{"match": "w", "spec": [None, "x"]}]}, "w, of shape .* 6 does not divide into 4"),
        ({"rules": [{"match": "w", "spec": ["y", "y"]}]}, "only once"),
        ({"state_axes": ["z"]}, "state_axes: the mesh has no axis 'z'"),
    ],
)
def test_bad_specs(sharding, message):
    with jax.set_mesh(mesh_of(x=4, y=2)), pytest.raises(learners.ConfigError, match=message):
        single(sharding=sharding).init({"params": {"w": jax.ShapeDtypeStruct((8, 6), jnp.float32)}})


@sweep("kind", [None, AxisType.Auto, AxisType.Explicit], quick=[AxisType.Auto])
def test_offload_changes_no_result_even_across_a_skip(kind):
    def train(offload):
        own = {"offload": offload, "lookahead": {"period": 2}, "master_weights": True}
        learner = single(ADAM, own, averages={"ema": {"decay": 0.9, "offload": offload}})
        variables = jax.tree.map(jnp.copy, TREE | {"params": TREE["params"] | {"b": jnp.ones(8, jnp.bfloat16)}})
        variables = put(variables, mesh_of(kind, x=4, y=2), SPECS) if kind else variables
        state, update = learner.init(variables), jax.jit(learner.update, donate_argnums=(0, 1))
        for factor in (1, jnp.nan, 2, 3):
            variables, state, _ = update(variables, state, jax.tree.map(lambda x, f=factor: x * f, variables["params"]))
        return (
            variables,
            state,
            learner.eval_variables(variables, state, average="ema"),
            learner.eval_variables(variables, state),
        )

    variables, state, ema, slow = offloaded = train(True)
    assert {x.sharding.memory_kind for x in jax.tree.leaves(state) if x.ndim} == {"pinned_host"}
    assert {x.sharding.memory_kind for x in jax.tree.leaves((variables, ema, slow))} == {"device"}
    assert_close(offloaded, train(False), 1e-6)


def test_inside_shard_map_and_after_leaving_the_mesh():
    learner, mesh = single(ADAM, averages=EMA), mesh_of(x=8)
    variables = put(TREE, mesh, P())
    args = variables, learner.init(variables), variables["params"]
    expected = learner.update(TREE, learner.init(TREE), TREE["params"])
    assert_close(jax.jit(jax.shard_map(learner.update, mesh=mesh, in_specs=P(), out_specs=P()))(*args), expected)
    assert_close(learner.update(*jax.device_get(args)), expected)
    assert learner.shardings(variables)[0]["params"]["w"] == NamedSharding(mesh, P())


@pytest.mark.parametrize("name", ["adamw", "adafactor", "sm3", "muon", "schedule_free_adamw", "prodigy", "noisy_sgd"])
@pytest.mark.slow
def test_offloading_in_parts_changes_no_optimizer(name):
    optimizer = {"name": name, "learning_rate": 0.1} | ({"key": 0} if name == "noisy_sgd" else {})
    variables = {"params": random_tree(a=(4, 3), b=(4, 3), c=(2, 5))}
    assert_close(*(run(single(optimizer, {"offload": offload}), variables, 3) for offload in (True, False)))
