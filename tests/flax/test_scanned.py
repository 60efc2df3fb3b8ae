"""`stacks` on models that Flax's own transforms have scanned."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import PartitionSpec as P

import learners
from learners.tasks import text
from tests.support.helpers import (
    SGD,
    assert_close,
    assert_identical,
    both_meshes,
    is_split_as,
    mesh_of,
    put,
    random_tree,
    sweep,
)
from tests.support.twins import FROZEN, config, stack

X = random_tree(x=(16, 8))["x"]
LAMB = {"name": "lamb", "learning_rate": 0.05}
RECIPE = config(LAMB, rules=[FROZEN], averages={"ema": {"decay": 0.5}})


class Block(linen.Module):
    @linen.compact
    def __call__(self, x, _=None):
        init = linen.with_logical_partitioning(linen.initializers.lecun_normal(), ("embed", "mlp"))
        x = linen.Dense(8, use_bias=False, kernel_init=init, name="dense")(x)
        return jnp.tanh(linen.BatchNorm(use_running_average=False, momentum=0.5, name="norm")(x)), None


class Scanned(linen.Module):
    """As MaxText does it: rematerialised, with the parameters' layers on axis 1."""

    @linen.compact
    def __call__(self, x):
        scan = linen.scan(
            linen.remat(Block),
            variable_axes={"params": 1, "batch_stats": 0},
            split_rngs={"params": True},
            length=4,
            metadata_params={linen.PARTITION_NAME: "layers"},
        )
        return scan(name="layers")(x, None)[0]


STACKS = [{"match": "layers", "collection": "params", "axis": 1}, {"match": "layers"}]
AXES = {"params": 1, "batch_stats": 0}


def scanned_loss(variables, x, key):
    out, mutated = Scanned().apply(variables, x, mutable=["batch_stats"])
    return learners.Loss(jnp.mean((out - 0.5) ** 2), state_updates=mutated)


def unrolled_loss(variables, x, key):
    statistics = {}
    for name in "0123":
        own = {collection: tree["layers"][name] for collection, tree in variables.items()}
        (x, _), mutated = Block().apply(own, x, mutable=["batch_stats"])
        statistics[name] = mutated["batch_stats"]
    return learners.Loss(jnp.mean((x - 0.5) ** 2), state_updates={"batch_stats": {"layers": statistics}})


def first_variables():
    return Scanned().init(jax.random.key(0), X)


def twin_after(recipe, steps, loss=unrolled_loss):
    def layers(tree, axis):
        return {"layers": {str(n): jax.tree.map(lambda x, n=n: x.take(n, axis), tree["layers"]) for n in range(4)}}

    variables = {name: layers(tree, AXES[name]) for name, tree in linen.unbox(first_variables()).items()}
    state = learners.TrainState.create(apply_fn=None, variables=variables, learner=learners.CompositeLearner(recipe))
    step = jax.jit(lambda state: state.train_step(loss, X))
    for _ in range(steps):
        state = step(state)
    return {name: stack(tree, AXES[name]) for name, tree in state.variables.items()}


@pytest.mark.parametrize("layers", [None, "stage"])
@pytest.mark.slow
def test_linen_scan_with_flaxs_sharded_init(layers):
    recipe, mesh = RECIPE | {"microbatches": 2}, mesh_of(stage=4, fsdp=2)
    learner = learners.CompositeLearner(recipe | {"stacks": STACKS})

    def create():
        return learners.TrainState.create(apply_fn=None, variables=first_variables(), learner=learner)

    specs = linen.get_partition_spec(jax.eval_shape(create))
    shardings = linen.logical_to_mesh_sharding(specs, mesh, (("embed", "fsdp"), ("layers", layers)))
    state = jax.jit(create, out_shardings=shardings)()
    step = jax.jit(lambda state: state.train_step(scanned_loss, X), out_shardings=shardings)
    state = step(step(state))
    assert_close(linen.unbox(state.variables), twin_after(recipe, 2), 1e-4)
    assert is_split_as(state.opt_state.averages["ema"].copies["params"]["layers/{1..3}/dense/kernel"], P("fsdp"))
    variance = state.variables["batch_stats"]["layers"]["norm"]["var"]
    assert (np.all(variance[0] == 1), np.any(variance[1:] == 1)) == (True, False)


@both_meshes
def test_a_whole_step_on_a_stack_that_is_split_along_its_layers(kind):
    def loss(variables, x, key):
        kernels = variables["params"]["layers"]
        return learners.Loss(jnp.sum(kernels**2) * x.mean(), state_updates={"seen": {"layers": kernels[:, 0]}})

    variables = {"params": random_tree(layers=(4, 8)), "seen": {"layers": jnp.zeros(4)}}
    rules = [{"match": "layers/0", "update": "none"}]
    learner = learners.CompositeLearner(config(SGD, rules=rules, stacks=[{"match": "layers"}], microbatches=2))
    mesh = mesh_of(kind, x=4)
    with jax.set_mesh(mesh):
        placed = put(variables, mesh, jax.tree.map(lambda _: P("x"), variables))
        found = jax.jit(lambda v, s: learner.step(loss, v, s, jnp.ones(2)))(placed, learner.init(placed))[0]
    kernels = variables["params"]["layers"]
    expected = {"params": {"layers": kernels.at[1:].multiply(-1)}, "seen": {"layers": kernels[:, 0].at[0].set(0)}}
    assert_close(found, expected)


@pytest.mark.slow
def test_replicas_share_a_stack():
    def mean_of_the_halves(variables, x, key):
        a, b = (unrolled_loss(variables, half, key) for half in jnp.split(x, 2))
        statistics = jax.tree.map(lambda a, b: (a + b) / 2, a.state_updates, b.state_updates)
        return learners.Loss((a.value + b.value) / 2, state_updates=statistics)

    learner = learners.CompositeLearner(RECIPE | {"stacks": STACKS})
    state = learners.TrainState.create(apply_fn=None, variables=linen.unbox(first_variables()), learner=learner)
    step = jax.shard_map(
        lambda state, x: state.train_step(scanned_loss, x, axis_name="x"),
        mesh=mesh_of(x=2),
        in_specs=(P(), P("x")),
        out_specs=P(),
    )
    assert_close(jax.jit(step)(state, X).variables, twin_after(RECIPE, 1, mean_of_the_halves), 1e-4)


def test_frozen_layers_keep_their_statistics_in_a_new_estimate():
    def forward(variables, x):
        return Scanned().apply(variables, x, mutable=["batch_stats"])[1]

    variables, learner = linen.unbox(first_variables()), learners.CompositeLearner(RECIPE | {"stacks": STACKS})
    ours, every = (learners.reestimate_batch_stats(variables, forward, [X], learner=x) for x in (learner, None))
    expected = jax.tree.map(lambda new, old: new.at[0].set(old[0]), every["batch_stats"], variables["batch_stats"])
    assert_identical(ours["batch_stats"], expected)


class NnxBlock(nnx.Module):
    def __init__(self, key):
        rngs = nnx.Rngs(key)
        self.dense, self.norm = nnx.Linear(8, 8, use_bias=False, rngs=rngs), nnx.BatchNorm(8, momentum=0.5, rngs=rngs)

    def __call__(self, x):
        return jnp.tanh(self.norm(self.dense(x)))


class NnxModel(nnx.Module):
    def __init__(self, axis):
        self.axis, keys = axis, jax.random.split(jax.random.key(0), 4)
        self.layers = nnx.List(map(NnxBlock, keys)) if axis is None else nnx.vmap(NnxBlock, out_axes=axis)(keys)

    def __call__(self, x):
        if self.axis is not None:
            return nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, self.axis), out_axes=nnx.Carry)(
                x, self.layers
            )
        for layer in self.layers:
            x = layer(x)
        return x


@sweep(("axis", "own_gradients"), [(0, False), (1, True)])
def test_nnx_vmap_and_scan(axis, own_gradients):
    def loss(model, x):
        return jnp.mean((model(x) - 0.5) ** 2)

    @nnx.jit
    def step(model, optimizer):
        if own_gradients:
            return optimizer.update(model, nnx.grad(loss)(model, X))
        return optimizer.train_step(model, loss, X)

    learner = learners.CompositeLearner(RECIPE | {"stacks": [{"match": "layers", "axis": axis, "optional": True}]})
    results = []
    for model in (NnxModel(axis), NnxModel(None)):
        optimizer = learners.Optimizer(model, learner)
        step(model, optimizer), step(model, optimizer)
        models = model, optimizer.eval_model(model, average="ema")
        results.append([nnx.to_pure_dict(nnx.state(each)) for each in models])
    twins = [stack({"layers": {str(n): x for n, x in tree["layers"].items()}}, axis) for tree in results[1]]
    assert_close(results[0], twins, 1e-4)


@pytest.mark.slow
def test_the_text_task_goes_on_in_its_other_form(command, tmp_path):
    train = "train upper_layers total_steps=10 vars.lr=1e-2 --log-every 1"
    command(f"{train} --workdir whole --steps 6")
    command(f"{train} --workdir changed --steps 3 --task text-scanned")
    assert "out of a stack" in command(f"{train} --workdir changed --steps 6 --migrate")
    like = text.Transformer(nnx.Rngs(0))
    whole, changed = (learners.load_variables(tmp_path / x / "checkpoints", like) for x in ("whole", "changed"))
    windows = text.task().held_out[0][:8]
    assert_close(text.loss(changed, windows).value, text.loss(whole, windows).value, 1e-4)
    assert_identical(nnx.state(changed.blocks[0]), nnx.state(whole.blocks[0]))
