import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax.sharding import PartitionSpec as P

import learners
from learners.optimizers import spread
from tests.support import twins
from tests.support.helpers import (
    ADAM,
    assert_close,
    assert_identical,
    both_meshes,
    collectives,
    mesh_of,
    plain,
    put,
    random_like,
    random_tree,
    run,
    run_optax,
    single,
    sweep,
)
from tests.support.soap import SOAP, by_the_paper, gradients


# One gradient must settle each basis up to signs, so a rotated side is at most one longer than the other.
@sweep(
    ("shape", "own", "paper"),
    [
        ((5, 5), {}, {}),
        ((4, 5), {"precondition_period": 1}, {"period": 1}),
        ((5, 4), *[{"b1": 0.8, "b2": 0.99, "factor_decay": 0.5, "weight_decay": 0.1}] * 2),
        ((12, 4), {"max_factor_size": 4}, {"largest": 4}),
        ((4, 12), {"max_factor_size": 11}, {"largest": 11}),
    ],
)
def test_equals_the_paper(shape, own, paper):
    tree = random_tree(w=shape)
    found, _ = run(single(SOAP | own), {"params": tree}, 9)
    assert_close(found["params"]["w"], by_the_paper(tree["w"], gradients(tree, 9)["w"], **paper), 2e-4)


def test_with_no_side_rotated_it_is_adamw():
    tree = random_tree(w=(6, 4))
    found, _ = run(single(SOAP | {"max_factor_size": 3, "weight_decay": 0.1}), {"params": tree}, 4)
    assert_close(found["params"], run_optax(optax.adamw(0.05, 0.95, 0.95, weight_decay=0.1), tree, 4)[0])


@pytest.mark.slow
def test_conv_and_attention_kernels_and_experts():
    tree = random_tree(conv=(2, 1, 3, 6), query=(6, 2, 3), experts=(4, 2, 4))
    axes = [
        {"match": "conv", "reduction_axis": [0, 1, 2], "output_axis": 3},
        {"match": "query", "reduction_axis": 0, "output_axis": [1, 2]},
    ]
    learner = single(SOAP | {"stack_axis": 1, "muon_weight_dimension_numbers": axes})
    found, grads = run(learner, {"params": tree}, 5)[0]["params"], gradients(tree, 5)
    for name in ("conv", "query"):
        assert_close(
            found[name].reshape(6, 6), by_the_paper(tree[name].reshape(6, 6), grads[name].reshape(5, 6, 6)), 1e-3
        )
    for index in range(2):
        expected = by_the_paper(tree["experts"][:, index], grads["experts"][:, :, index])
        assert_close(found["experts"][:, index], expected, 1e-3)


SQUARES = {"square": (4, 4), "oblong": (4, 5)}


def twin_recipe(optimizer):
    rules = [twins.FROZEN, {"match": "head", "learner": "rest"}]
    return twins.config(rules=rules) | {"learners": {"main": {"optimizer": optimizer}, "rest": {"optimizer": ADAM}}}


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("optimizer", [SOAP, {"name": "normuon", "learning_rate": 0.05}], ids=lambda x: x["name"])
@pytest.mark.slow
def test_a_stack_equals_its_twin_and_hands_it_its_state(optimizer, axis, tmp_path):
    # With 4 trained layers of 4 by 4, only the convention tells on which axis a factor's layers lie.
    like, recipe = twins.unrolled(5, SQUARES), twin_recipe(optimizer)
    variables, state, _ = twins.assert_twins(recipe, axis, like, tolerance=1e-4)
    learner, twin = twins.with_stacks(recipe, axis), learners.CompositeLearner(recipe)
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(variables, state)
    with learners.Checkpointer(tmp_path, twin) as checkpointer:
        restored = checkpointer.restore(like, migrate=True)
    found = twins.train(twin, restored.variables, 2, restored.state, first=3, like=like)[0]
    assert_close(found, twins.train(twin, like, 5, like=like)[0], 1e-3)


@both_meshes
@pytest.mark.parametrize("spec", [P(), P("x", "y")])
@pytest.mark.slow
def test_eight_devices_equal_one_and_each_holds_an_eighth(kind, spec):
    tree, learner = random_tree(a=(8, 8), b=(8, 8), c=(16, 16)), single(SOAP)
    mesh, update = mesh_of(kind, x=4, y=2), jax.jit(learner.update)
    variables = put({"params": tree}, mesh, spec)
    state = learner.init(variables)
    for step in range(4):
        variables, state, _ = update(variables, state, put(random_like(tree, step + 1), mesh, spec))
    assert_close(variables, run(learner, {"params": tree}, 4)[0], 1e-3)
    for array in jax.tree.leaves(state.learners["main"].optimizer[0][0][3:]):
        assert array.addressable_shards[0].data.size == array.size // 8


@pytest.mark.slow
def test_no_device_gathers_a_basis(monkeypatch):
    monkeypatch.setattr(spread, "CHUNK_BYTES", 1)
    tree, learner = random_tree(a=(27, 8, 8), b=(3, 8, 16)), single(SOAP | {"stack_axis": 0, "max_factor_size": 8})
    variables = put({"params": tree}, mesh_of(x=8), P(None, "x"))
    state, grads = learner.init(variables), variables["params"]
    update = jax.jit(learner.update).lower(variables, state, grads).compile()
    assert "all-gather" not in collectives(update)
    for step in range(4):
        variables, state, _ = update(variables, state, put(random_like(tree, step + 1), mesh_of(x=8), P(None, "x")))
    assert_close(variables, run(learner, {"params": tree}, 4)[0], 1e-3)


@pytest.mark.slow
def test_each_decomposition_runs_on_one_device_and_off_steps_run_none(monkeypatch):
    seen, eigh, qr = [], jnp.linalg.eigh, jnp.linalg.qr

    def counted(name, function):
        def call(matrix):
            jax.debug.callback(lambda is_real: seen.extend([name] * int(is_real)), jnp.abs(matrix).max() > 0.01)
            return function(matrix)

        return call

    monkeypatch.setattr(jnp.linalg, "eigh", counted("eigh", eigh))
    monkeypatch.setattr(jnp.linalg, "qr", counted("qr", qr))
    tree = put(random_tree(a=(24, 24), b=(24, 24), c=(24, 24)), mesh_of(x=8), P("x"))
    learner, variables, counts = single(SOAP | {"precondition_period": 3}), {"params": tree}, []
    state = learner.init(variables)
    for _ in range(5):
        variables, state, _ = jax.block_until_ready(learner.update(variables, state, tree))
        jax.effects_barrier()
        counts.append(list(seen))
        seen.clear()
    assert counts == [["eigh"] * 6, [], [], ["qr"] * 6, []]


@pytest.mark.parametrize("logical", [False, True])
@pytest.mark.slow
def test_flax_shards_the_factors(logical):
    mesh, names = mesh_of(data=4, model=2), ("embed", "mlp") if logical else ("data", None)
    model = linen.Dense(32, use_bias=False, kernel_init=linen.with_partitioning(linen.initializers.ones, names))

    def create():
        variables = model.init(jax.random.key(0), jnp.ones((1, 8)))
        return learners.TrainState.create(apply_fn=None, variables=variables, learner=single(SOAP))

    abstract = jax.eval_shape(create)
    if logical:
        shardings = linen.logical_to_mesh_sharding(linen.get_partition_spec(abstract), mesh, [("embed", "data")])
    else:
        shardings = linen.get_sharding(abstract, mesh)
    state = jax.jit(create, out_shardings=shardings)().opt_state.learners["main"].optimizer[0][0]
    assert [x.size // x.addressable_shards[0].data.size for x in jax.tree.leaves(state[3:])] == [
        4 if logical else 8
    ] * 4


def one_row(step):
    """All along one vector, or the paper's own result would depend on a solver's basis for a null space."""
    return jnp.zeros((6, 4)).at[step * step % 6].set(random_tree(step, x=())["x"] * random_tree(row=(4,))["row"])


@sweep(
    "gradient",
    [
        lambda step: jnp.zeros((6, 4)),
        lambda step: jnp.full((6, 4), 1e4),
        lambda step: jnp.outer(*random_tree(step, u=(6,), v=(4,)).values()),
        lambda step: random_tree(step, g=(6, 4))["g"] * (step > 2),
        lambda step: random_tree(step, g=(6, 4))["g"] * 1e-25,
        lambda step: random_tree(step, g=(6, 4))["g"] * 1e17,
        one_row,
    ],
    ids=["zero", "constant", "rank 1", "zero at first", "tiny", "huge", "one row"],
)
@pytest.mark.device
def test_odd_gradients_give_updates_of_an_ordinary_size(gradient):
    learner, variables = single(SOAP), {"params": {"w": jnp.zeros((6, 4))}}
    state = learner.init(variables)
    for step in range(12):
        new, state, metrics = learner.update(variables, state, {"w": gradient(step)})
        assert metrics["skipped"] == 0
        assert jnp.abs(new["params"]["w"]).max() < 10 * 0.05
    assert all(np.isfinite(leaf).all() for leaf in plain(state).values())


@pytest.mark.parametrize("own", [{}, {"state_dtype": "int8"}, {"offload": True}])
@pytest.mark.slow
@pytest.mark.device
def test_it_resumes_exactly(own, tmp_path):
    learner, variables = single(SOAP, own), {"params": random_tree(a=(6, 40), b=(3, 3))}
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(*run(learner, variables, 4))
        restored = checkpointer.restore(variables)
    assert_identical(run(learner, restored.variables, 3, restored.state, first=4), run(learner, variables, 7))


def test_moments_never_outlive_their_basis(tmp_path):
    variables = {"params": random_tree(w=(6, 4))}
    with learners.Checkpointer(tmp_path, single(SOAP)) as checkpointer:
        checkpointer.save(*run(single(SOAP), variables, 3))
    with learners.Checkpointer(tmp_path, single(SOAP | {"max_factor_size": 4})) as checkpointer:
        state = checkpointer.restore(variables, migrate=True).state.learners["main"].optimizer[0][0]
    assert (state.count, jnp.abs(state.mu["w"]).max()) == (0, 0)


@pytest.mark.parametrize("axis_name", ["x", ()])
@pytest.mark.slow
def test_inside_shard_map(axis_name):
    learner, tree = single(SOAP | {"max_factor_size": 300}), random_tree(w=(260, 260))

    def train(variables, grads):
        state = learner.init(variables)
        for step in range(3):
            variables, state, _ = learner.update(variables, state, {"w": grads[0, step]}, axis_name=axis_name)
        return variables["params"]["w"][None]

    grads = gradients(tree, 6)["w"].reshape(2, 3, 260, 260)
    mapped = jax.shard_map(train, mesh=mesh_of(x=2), in_specs=(P(), P("x")), out_specs=P("x"))
    found = np.asarray(jax.jit(mapped)({"params": tree}, grads))
    for replica in range(2):
        expected = by_the_paper(tree["w"], grads.mean(0) if axis_name else grads[replica])
        assert np.linalg.norm(found[replica] - expected) < 0.1 * np.linalg.norm(expected - tree["w"])


@pytest.mark.parametrize(
    ("shape", "arguments", "message"),
    [
        ((4,), {}, "soap cannot read w.*another learner"),
        ((4, 4), {"precondition_period": 0}, "precondition_period.*at least 1"),
        ((4, 4), {"factor_decay": 1}, "factor_decay"),
        ((4, 4), {"max_factor_size": -1}, "max_factor_size"),
    ],
)
def test_mistakes(shape, arguments, message):
    with pytest.raises(learners.ConfigError, match=message):
        single(SOAP | arguments).init({"params": {"w": jnp.ones(shape)}})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["soap", "normuon"])
def test_members_under_vmap_and_replicas_under_pmap_equal_one_run(name):
    learner = single(SOAP if name == "soap" else {"name": name, "learning_rate": 0.05})
    variables = {"params": random_tree(w=(4, 4))}
    grads = jax.random.normal(jax.random.key(1), (2, 4, 4, 4))  # members, steps, and a square gradient of full rank

    def train(grads, **keywords):
        def step(carry, grad):
            return learner.update(*carry, {"w": grad}, **keywords)[:2], None

        return jax.lax.scan(step, (variables, learner.init(variables)), grads)[0][0]["params"]["w"]

    assert_close(jax.vmap(train)(grads), jnp.stack([train(own) for own in grads]), 1e-3)
    replicas = jax.pmap(lambda own: train(own, axis_name="x"), "x")(grads)
    assert_close(replicas, jnp.stack([train(grads.mean(0))] * 2), 1e-3)
