"""Flax's own way to shard: `eval_shape`, then its sharding helpers, then `jit(out_shardings=...)`."""

import contextlib

import flax
import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx
from flax.training import train_state
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import learners
from tests.support.helpers import (
    ADAM,
    SGD,
    assert_close,
    assert_identical,
    is_split_as,
    mesh_of,
    put,
    random_tree,
    single,
    sweep,
)

MESH = mesh_of(data=4, model=2)
RULES = (("embed", "data"), ("mlp", "model"))
X = random_tree(x=(8, 16))["x"]
FACTORED = [{"name": "scale_by_factored_rms", "min_dim_size_to_factor": 2}, ADAM]
LEARNER = single(FACTORED, averages={"ema": {"decay": 0.9}})
INIT = linen.initializers.lecun_normal()


def assert_split_like_the_kernel(tree, rows="data", columns="model"):
    """The kernel is (16, 8). All that has its shape, or the length of one of its axes, must be split likewise."""
    expected = {(16, 8): P(rows, columns), (16,): P(rows), (8,): P(columns)}
    arrays = [x for x in jax.tree.leaves(tree) if x.shape in expected]
    assert len(arrays) >= 5
    assert [x.sharding.spec for x in arrays if not is_split_as(x, expected[x.shape])] == []


def linen_create(holder, logical=False, learner=LEARNER):
    annotate = linen.with_logical_partitioning if logical else linen.with_partitioning
    model = linen.Dense(
        8, use_bias=False, kernel_init=annotate(INIT, ("embed", "mlp") if logical else ("data", "model"))
    )

    def create():
        variables = model.init(jax.random.key(0), X)
        if holder == "TrainState":
            return learners.TrainState.create(apply_fn=model.apply, variables=variables, learner=learner)
        return train_state.TrainState.create(apply_fn=model.apply, params=variables["params"], tx=learner.as_optax())

    return create


def linen_step(ts):
    return ts.apply_gradients(grads=jax.grad(lambda p: jnp.mean(ts.apply_fn({"params": p}, X) ** 2))(ts.params))


@sweep("holder", ["TrainState", "as_optax"], quick=["TrainState"])
@sweep("helper", ["get_sharding", "get_partition_spec", "logical", "logical, unboxed, in context"])
def test_linen(holder, helper):
    create = linen_create(holder, logical="logical" in helper)
    with contextlib.ExitStack() as stack:
        if "in context" in helper:  # as MaxText does it
            stack.enter_context(jax.set_mesh(MESH))
            stack.enter_context(linen.logical_axis_rules(RULES))
        abstract = jax.eval_shape(create)
        if helper == "get_sharding":
            shardings = linen.get_sharding(abstract, MESH)
        elif helper == "get_partition_spec":
            shardings = jax.tree.map(lambda spec: NamedSharding(MESH, spec), linen.get_partition_spec(abstract))
        else:
            shardings = linen.logical_to_mesh_sharding(linen.get_partition_spec(abstract), MESH, RULES)
        ts = jax.jit(create, out_shardings=shardings)()
        assert_split_like_the_kernel(ts)
        ts = linen.unbox(ts) if "unboxed" in helper else ts
        ts = jax.jit(linen_step, in_shardings=(shardings,), out_shardings=shardings, donate_argnums=0)(ts)
    assert_split_like_the_kernel(ts)
    assert_close(linen.unbox(ts), linen.unbox(jax.jit(lambda: linen_step(create()))()), 1e-4)


@pytest.mark.slow
def test_a_restored_state_fits_the_shardings_from_eval_shape(tmp_path):
    create = linen_create("TrainState")
    shardings = linen.get_sharding(jax.eval_shape(create), MESH)
    ts = jax.jit(create, out_shardings=shardings)()
    with learners.Checkpointer(tmp_path, LEARNER) as checkpointer:
        checkpointer.save(ts)
        restored = checkpointer.restore(ts).train_state
    step = jax.jit(linen_step, in_shardings=(shardings,), out_shardings=shardings)
    assert_close(step(restored), step(ts))
    assert jax.tree.leaves(linen.get_sharding(ts, MESH)) == jax.tree.leaves(shardings)


def test_code_that_unboxes_by_hand():
    def is_box(node):
        return isinstance(node, linen.meta.AxisMetadata)

    ts = linen_create("TrainState")()
    by_hand = jax.tree.map(lambda x: x.unbox() if is_box(x) else x, ts, is_leaf=is_box)
    assert_identical(linen_step(by_hand), linen_step(linen.unbox(ts)))


def test_zero_1_and_offload_reach_get_sharding():
    mesh = mesh_of(replica=2, data=2, model=2)
    learner = single(ADAM, {"offload": True}, sharding={"state_axes": ["replica"]})
    create = linen_create("TrainState", learner=learner)
    ts = jax.jit(create, out_shardings=linen.get_sharding(jax.eval_shape(create), mesh))()
    moment = ts.opt_state.learners["main"].optimizer[0][0].mu["kernel"]
    assert (moment.sharding.spec, moment.sharding.memory_kind) == (P(("data", "replica"), "model"), "pinned_host")
    with pytest.warns(UserWarning, match="leave out `sharding.state_axes`"):
        linen.get_partition_spec(jax.eval_shape(create))


def nnx_create(holder, **metadata):
    def create():
        model = nnx.Linear(16, 8, use_bias=False, rngs=nnx.Rngs(0), kernel_metadata=metadata)
        if holder == "Optimizer":
            return model, learners.Optimizer(model, LEARNER)
        return model, nnx.Optimizer(model, LEARNER.as_optax(), wrt=nnx.Param)

    return create


def nnx_step(model, optimizer):
    optimizer.update(model, nnx.grad(lambda model: jnp.mean(model(X) ** 2))(model))


@sweep("holder", ["Optimizer", "as_optax"], quick=["Optimizer"])
@sweep("helper", ["get_named_sharding", "logical", "get_abstract_model", "with_sharding_constraint"])
def test_nnx(holder, helper):
    create = nnx_create(holder, out_sharding=("embed", "mlp") if helper == "logical" else ("data", "model"))
    with jax.set_mesh(MESH), nnx.logical_axis_rules(RULES):
        graphdef, abstract = nnx.split(nnx.eval_shape(create))
        if helper == "get_abstract_model":
            shardings = jax.tree.map(lambda x: x.sharding, nnx.get_abstract_model(create, MESH)[1])
        else:
            shardings = nnx.get_named_sharding(abstract, MESH)

        def make():
            state = nnx.state(create())
            return jax.lax.with_sharding_constraint(state, nnx.get_partition_spec(state))

        state = (
            jax.jit(make)()
            if helper == "with_sharding_constraint"
            else jax.jit(lambda: nnx.state(create()), out_shardings=shardings)()
        )
        assert_split_like_the_kernel(state)
        model, optimizer = nnx.merge(graphdef, state)
        nnx.jit(nnx_step)(model, optimizer)
    assert_split_like_the_kernel(nnx.state((model, optimizer)))
    plain, reference = nnx_create(holder)()
    nnx.jit(nnx_step)(plain, reference)
    assert_close(model.kernel[...], plain.kernel[...], 1e-4)


@sweep("holder", ["Optimizer", "as_optax"])
@sweep("transform", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_optimizer_sharding(holder, transform):
    with jax.set_mesh(MESH):
        model, optimizer = transform(nnx_create(holder, optimizer_sharding=("data",), out_sharding=(None, None)))()
        nnx.jit(nnx_step)(model, optimizer)
        specs = nnx.get_partition_spec(nnx.state(optimizer))
    assert_split_like_the_kernel(nnx.state(optimizer), columns=None)
    assert P("data") in jax.tree.leaves(specs)
    assert is_split_as(model.kernel[...], P())


def test_layers_that_nnx_vmap_stacks_without_metadata():
    @nnx.jit
    def create():
        layer = nnx.vmap(
            lambda key: nnx.Linear(16, 8, rngs=nnx.Rngs(key), kernel_metadata={"out_sharding": ("data", "model")})
        )
        model = layer(jax.random.split(jax.random.key(0), 4))
        return model, learners.Optimizer(model, single(ADAM))

    with jax.set_mesh(MESH):
        model, optimizer = create()
        for _ in range(2):
            arrays = [x for x in jax.tree.leaves(nnx.state((model, optimizer))) if x.ndim == 3]
            assert [is_split_as(x, P(None, "data", "model")) for x in arrays] == [True] * 3
            nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model)))(model, optimizer)


@pytest.mark.slow
def test_an_optax_state_stored_without_nnx_variables_has_a_way_in(tmp_path):
    tx = LEARNER.as_optax()
    with jax.set_mesh(MESH):
        params = nnx.state(nnx_create("Optimizer", out_sharding=("data", "model"))()[0])
        state = tx.update(params, tx.init(params), params)[1]
    stored = LEARNER.update({"params": params}, LEARNER.init({"params": params}), params)[
        1
    ]  # as the first release had it
    assert jax.tree.structure(LEARNER.reset({"params": params}, state, "main")) == jax.tree.structure(state)
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(tmp_path / "old", stored)
        orbax.wait_until_finished()
        restored = orbax.restore(tmp_path / "old", nnx.as_pure(state))
    assert_identical(tx.update(params, restored, params)[0], tx.update(params, state, params)[0])
    assert_identical(flax.serialization.from_bytes(state, flax.serialization.to_bytes(stored)), state)


LARGE = {"params": {"w": jnp.zeros((512, 512))}}
WARNS = "2 MiB of state is replicated on every device, though its parameters are split: w: adam mu"


@pytest.mark.slow
def test_large_state_that_ends_up_replicated_is_reported(tmp_path):
    learner, everywhere = single(ADAM), NamedSharding(MESH, P())
    variables = put(LARGE, MESH, P("data"))
    state = jax.device_put(learner.init(variables), everywhere)
    with pytest.warns(UserWarning, match=WARNS):
        learner.update(variables, state, variables["params"])
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(put(LARGE, MESH, P()), state, step=0)  # with the parameters replicated too, all is well
        with pytest.warns(UserWarning, match=WARNS):
            checkpointer.save(variables, state, step=1)

    with pytest.warns(UserWarning, match="replicated .* K-FAC inputs.matrix.*state_axes"):
        single(SGD, {"kfac": True}).init({"params": {"kernel": variables["params"]["w"]}})


def test_a_compiled_step_is_not_reused_for_a_state_that_lies_otherwise():
    learner, tree = single(ADAM), {"params": random_tree(w=(8, 8))}
    by_rows, by_columns = (put(tree, MESH, spec) for spec in (P("data"), P(None, "model")))
    runs = [
        (by_rows, learner.init(by_rows)),
        (by_columns, jax.jit(learner.init)(by_columns)),
        (by_columns, learner.init(by_columns)),
    ]
    update = jax.jit(lambda variables, state: learner.update(variables, state, variables["params"])[:2])
    for variables, state in runs:
        spec = variables["params"]["w"].sharding.spec
        assert [is_split_as(x, spec) for x in jax.tree.leaves(update(variables, state)) if x.ndim] == [True] * 3
    a, b, c = (jax.tree.structure(state) for _, state in runs)
    assert (a == b, b == c, a == c) == (False, False, False)
    assert optax.tree.size(jax.device_put(runs[1][1], learner.shardings(by_columns)[1])) == 134
