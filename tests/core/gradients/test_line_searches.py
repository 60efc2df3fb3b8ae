import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import learners
from tests.support.helpers import (
    SGD,
    assert_close,
    assert_identical,
    both_meshes,
    mesh_of,
    params,
    put,
    random_tree,
    single,
    sweep,
)

LBFGS = {"name": "lbfgs"}
REUSE = {"reuse_gradient": True}
X = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)
TREE = random_tree(layers=(2, 4, 8), bias=(8,))


def objective(tree, x):
    return jnp.mean((jnp.tanh(jnp.einsum("bi,lio->blo", x, tree["layers"]) / 4 + tree["bias"][None, None]) - 0.5) ** 2)


def loss_fn(variables, x, key):
    return objective(variables["params"], x)


def with_optax(tx, function, tree, batches, reuse=False):
    @jax.jit
    def step(tree, state, x):
        def value_fn(tree):
            return function(tree, x)

        value, grad = (
            optax.value_and_grad_from_state(value_fn)(tree, state=state)
            if reuse
            else jax.value_and_grad(value_fn)(tree)
        )
        updates, state = tx.update(optax.tree.conj(grad), state, tree, value=value, grad=grad, value_fn=value_fn)
        return optax.apply_updates(tree, updates), state

    state = tx.init(tree)
    for x in batches:
        tree, state = step(tree, state, x)
    return tree


def ours(learner, variables, batches, loss=loss_fn, state=None):
    step = jax.jit(lambda *run: learner.step(loss, *run, key=jax.random.key(0))[:2])
    run = variables, learner.init(variables) if state is None else state
    for x in batches:
        run = step(*run, x)
    return run


def counting(seen):
    def counted(tree, x):
        jax.debug.callback(lambda: seen.append(1))
        return objective(tree, x)

    return counted


@sweep("reuse", [True, False])
def test_lbfgs_takes_optaxs_steps_with_as_many_evaluations(reuse):
    mine, theirs = [], []
    learner = single(LBFGS, {"reuse_gradient": reuse}, rules=[{"match": "base", "update": "none"}, {"learner": "main"}])
    variables = {"params": TREE | {"base": jnp.ones(3)}}
    found, _ = ours(learner, variables, [X] * 6, lambda v, x, key: counting(mine)(v["params"], x))
    expected = with_optax(optax.lbfgs(), counting(theirs), TREE, [X] * 6, reuse)
    assert_close(found["params"], expected | {"base": jnp.ones(3)}, 1e-3)
    jax.effects_barrier()
    assert len(mine) == len(theirs) > 6


BACKTRACKING = {"name": "scale_by_backtracking_linesearch", "max_backtracking_steps": 9}


@sweep(
    ("optimizer", "tx", "config"),
    [
        (LBFGS, optax.lbfgs(), {"stacks": [{"match": "layers"}], "microbatches": 2}),
        (LBFGS, optax.lbfgs(), {"loss_scale": "dynamic", "own": {"offload": True}}),
        ([SGD, BACKTRACKING], optax.chain(optax.sgd(1), optax.scale_by_backtracking_linesearch(9)), {}),
        (
            LBFGS | {"linesearch": BACKTRACKING | {"store_grad": True}},
            optax.lbfgs(linesearch=optax.scale_by_backtracking_linesearch(9, store_grad=True)),
            {},
        ),
    ],
    quick=[],
)
def test_a_new_batch_gets_a_new_gradient(optimizer, tx, config):
    batches = [X, X, 2 * X, 2 * X]
    found, _ = ours(single(optimizer, **config), {"params": TREE}, batches)
    assert_close(found["params"], with_optax(tx, objective, TREE, batches), 1e-3)


@pytest.mark.slow
def test_beside_another_learner_it_searches_along_its_own_leaves():
    rules = [{"match": "bias", "learner": "other"}, {"learner": "main"}]
    learner = learners.CompositeLearner(
        {"rules": rules, "learners": {"main": {"optimizer": LBFGS}, "other": {"optimizer": SGD}}}
    )
    tx, tree = optax.lbfgs(), TREE

    @jax.jit
    def step(tree, state):
        value, grads = jax.value_and_grad(objective)(tree, X)
        extra = {"value": value, "grad": grads["layers"], "value_fn": lambda w: objective(tree | {"layers": w}, X)}
        change, state = tx.update(grads["layers"], state, tree["layers"], **extra)
        return {"layers": tree["layers"] + change, "bias": tree["bias"] - grads["bias"]}, state

    state = tx.init(tree["layers"])
    for _ in range(3):
        tree, state = step(tree, state)
    assert_close(ours(learner, {"params": TREE}, [X] * 3)[0]["params"], tree, 1e-3)


@pytest.mark.slow
@both_meshes
def test_on_a_mesh_and_through_a_checkpoint(kind, tmp_path):
    learner, mesh = single(LBFGS, REUSE, sharding={"state_axes": ["d"]}), mesh_of(kind, d=2, x=4)
    variables, x = (
        put({"params": TREE}, mesh, {"params": {"layers": P(None, None, "x"), "bias": P("x")}}),
        put(X, mesh, P("d")),
    )
    with jax.set_mesh(mesh):
        run = ours(learner, variables, [x] * 2)
        with learners.Checkpointer(tmp_path, learner) as checkpointer:
            checkpointer.save(*run)
            restored = checkpointer.restore(variables)
        found = ours(learner, restored.variables, [x] * 2, state=restored.state)
        assert_identical(found, ours(learner, run[0], [x] * 2, state=run[1]))
    assert_close(found[0]["params"], with_optax(optax.lbfgs(), objective, TREE, [X] * 4), 1e-3)


@pytest.mark.slow
def test_replicas_search_along_the_loss_of_the_whole_batch():
    learner, batches = single(LBFGS), [X, X, np.concatenate([X[:4], -X[4:]])]

    def step(variables, state, x):
        return learner.step(loss_fn, variables, state, x, axis_name="x")[:2]

    step = jax.jit(jax.shard_map(step, mesh=mesh_of(x=2), in_specs=(P(), P(), P("x")), out_specs=P()))
    run = {"params": TREE}, learner.init({"params": TREE})
    for x in batches:
        run = step(*run, x)
    assert_close(run[0]["params"], with_optax(optax.lbfgs(), objective, TREE, batches), 1e-3)


@sweep("backtracks", [False, True], quick=[])
def test_complex_weights_take_the_steps_of_their_two_parts(backtracks):
    optimizer, tx = LBFGS, optax.lbfgs()
    if backtracks:
        optimizer = LBFGS | {"linesearch": BACKTRACKING | {"store_grad": True}}
        tx = optax.lbfgs(linesearch=optax.scale_by_backtracking_linesearch(9))

    def function(z, x):
        return jnp.sum(abs(z * x - 1 - 2j) ** 4)

    z, x = jnp.array([1 + 1j, -0.5j, 2]), jnp.array([1j, 2, 1 - 1j])
    found, _ = ours(
        single(optimizer, REUSE), {"params": {"z": z}}, [x] * 4, lambda v, x, key: function(v["params"]["z"], x)
    )
    parts = with_optax(tx, lambda p, x: function(p[0] + 1j * p[1], x), (z.real, z.imag), [x] * 4)
    assert_close((found["params"]["z"].real, found["params"]["z"].imag), parts, 1e-3)


def test_where_a_search_cannot_work():
    learner, variables = single(LBFGS), params(w=1)
    for call, message in (
        (lambda: learner.update(variables, learner.init(variables), {"w": 1.0}), "needs the loss function"),
        (lambda: single([LBFGS, {"name": "scale", "step_size": 0.5}]), "must end its chain"),
        (lambda: single({"name": "masked", "inner": LBFGS, "mask": {}}), "cannot lie inside masked"),
        (lambda: single(LBFGS, sam=True), "needs the gradient of the loss itself"),
    ):
        with pytest.raises(learners.ConfigError, match=message):
            call()


def test_a_loss_that_reads_its_data_through_a_callback_gets_this_steps():
    data = [X]

    def loss(variables, _, key):
        return objective(
            variables["params"], jax.pure_callback(lambda: data[0], jax.ShapeDtypeStruct(X.shape, X.dtype))
        )

    learner = single(LBFGS)
    step = jax.jit(lambda *run: learner.step(loss, *run))
    variables, state, _ = jax.block_until_ready(step({"params": TREE}, learner.init({"params": TREE})))
    data[0] = -3 * X
    assert_close(step(variables, state)[2]["loss"], objective(variables["params"], -3 * X))


@pytest.mark.parametrize("optimizer", [LBFGS, LBFGS | {"linesearch": None, "learning_rate": 0.1}])
def test_lbfgs_takes_no_constraint_and_no_clip(optimizer):
    with pytest.raises(learners.ConfigError, match="lbfgs .* knows nothing of constraints"):
        single(optimizer, constraints=[{"name": "clip", "min": 0}]).init(params(w=[0, 0]))
    with pytest.raises(learners.ConfigError, match="knows nothing of the bound"):
        single([LBFGS | {"linesearch": None, "learning_rate": 0.1}, {"name": "keep_params_nonnegative"}])
    learner, variables = single(optimizer), {"params": TREE}
    with pytest.raises(learners.ConfigError, match="`after_update` writes bias, but lbfgs knows nothing of that"):
        learner.step(loss_fn, variables, learner.init(variables), X, after_update=lambda v, _: jax.tree.map(abs, v))
    clip = {"clip_global_norm": 1}
    for config in (clip, {"own": clip}, {"optimizer": [{"name": "clip_by_global_norm", "max_norm": 1}, optimizer]}):
        with pytest.raises(learners.ConfigError, match="stalls if `clip.*` changes them. Take the clip out"):
            single(**{"optimizer": optimizer} | config)


def test_where_the_last_gradient_would_be_stale():
    def step(learner, loss=loss_fn, dtype=jnp.float32, **options):
        variables = optax.tree.cast({"params": TREE}, dtype)
        jax.eval_shape(lambda: learner.step(loss, variables, learner.init(variables), X, **options))

    learner, variables = single(LBFGS, REUSE, averages={"ema": {"decay": 0.5}}), {"params": TREE}
    for call, message in (
        (lambda: single(SGD, REUSE), "no effect without a line search"),
        (lambda: single(LBFGS, REUSE | {"lookahead": True}), "beside `lookahead`, each step needs a new gradient"),
        (lambda: step(single([SGD, BACKTRACKING], REUSE)), "store_grad: true"),
        (lambda: step(learner, dtype=jnp.bfloat16), "rounding moves it"),
        (lambda: step(learner, lambda *x: learners.Loss(loss_fn(*x), metrics={"n": 1})), "only a new forward pass"),
        (lambda: step(learner, after_update=lambda v, aux: None), "`after_update` moves the weights"),
        (lambda: learner.reset(variables, learner.init(variables), (), weights_from="ema"), "in the same call"),
    ):
        with pytest.raises(learners.ConfigError, match=message):
            call()
