"""K-FAC inside `scan`, against the same layers in a Python loop."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx
from jax.sharding import PartitionSpec as P

import learners
from learners.tasks import text
from tests.support import twins
from tests.support.helpers import SGD, assert_close, both_meshes, mesh_of, put, random_tree

X = random_tree(x=(16, 4))["x"]
KFAC = {"optimizer": SGD | {"learning_rate": 0.3}, "kfac": {"inverse_period": 2, "kl_clip": 0.01}}
LIKE = twins.unrolled(layer={"kernel": (4, 4), "bias": (4,)})
LIKE["params"].pop("head")


class Layer(linen.Dense):
    def __call__(self, x, _=None):
        return jnp.tanh(super().__call__(x) / 2), None


def scanned_loss(axis, reverse=False):
    layers = linen.scan(
        linen.remat(Layer), variable_axes={"params": axis}, split_rngs={"params": True}, length=4, reverse=reverse
    )(4)
    return lambda variables, x, key: jnp.mean(
        (layers.apply({"params": variables["params"]["layers"]}, x, None)[0] - 1) ** 2
    )


def unrolled_loss(order="0123"):
    def loss(variables, x, key):
        for name in order:
            x, _ = Layer(4).apply({"params": variables["params"]["layers"][name]}, x)
        return jnp.mean((x - 1) ** 2)

    return loss


def train(learner, loss, variables, x=X, state=None, steps=3):
    state, step = learner.init(variables) if state is None else state, jax.jit(lambda *args: learner.step(loss, *args))
    for _ in range(steps):
        variables, state, _ = step(variables, state, x)
    return variables, state


WHOLE = {"rules": [{"learner": "a"}], "learners": {"a": KFAC}}
CUT = {
    "rules": [twins.FROZEN, {"match": "layers/2/.*", "learner": "b"}, {"learner": "a"}],
    "learners": {"a": KFAC, "b": KFAC},
    "microbatches": 2,
}
UNEVEN = WHOLE | {"averages": {"ema": {"decay": 0.5, "match": "layers/[01]/kernel|layers/3/bias"}}}


@pytest.mark.parametrize(("recipe", "axis"), [(WHOLE, 0), (WHOLE, 1), (CUT, 1), (UNEVEN, 0)])
@pytest.mark.slow
def test_a_scanned_model_equals_its_twin(recipe, axis):
    found, _ = train(twins.with_stacks(recipe, axis), scanned_loss(axis), twins.stack_all(LIKE, axis))
    expected, _ = train(learners.CompositeLearner(recipe), unrolled_loss(), LIKE)
    assert_close(found, twins.stack_all(expected, axis), 1e-4)


@pytest.mark.slow
def test_a_reversed_scan_and_a_checkpoint_for_the_twin(tmp_path):
    learner, twin = twins.with_stacks(WHOLE, 1), learners.CompositeLearner(WHOLE)
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(*train(learner, scanned_loss(1, reverse=True), twins.stack_all(LIKE, 1), steps=1))
    with learners.Checkpointer(tmp_path, twin) as checkpointer:
        restored = checkpointer.restore(LIKE, migrate=True)
    found, _ = train(twin, unrolled_loss("3210"), restored.variables, state=restored.state, steps=2)
    assert_close(found, train(twin, unrolled_loss("3210"), LIKE)[0], 1e-4)


@pytest.mark.slow
def test_a_layer_that_every_step_of_a_scan_shares():
    def recurrent(variables, x, key):
        def step(x, _):
            return Layer(4).apply({"params": variables["params"]["layers"]["0"]}, x)

        return jnp.mean((jax.lax.scan(step, x, length=3)[0] - 1) ** 2)

    learner = learners.CompositeLearner(WHOLE)
    assert_close(train(learner, recurrent, LIKE)[0], train(learner, unrolled_loss("000"), LIKE)[0], 1e-4)


@both_meshes
@pytest.mark.slow
def test_eight_devices_equal_one(kind):
    mesh, learner, variables = mesh_of(kind, data=8), twins.with_stacks(CUT), twins.stack_all(LIKE)
    found, _ = train(learner, scanned_loss(0), put(variables, mesh, P()), put(X, mesh, P("data")))
    assert_close(found, train(learner, scanned_loss(0), variables)[0], 1e-4)


@pytest.mark.slow
def test_a_transformer_that_nnx_scans_twice():
    rules = [{"match": "blocks/.*/(kernel|bias)", "learner": "a"}, {"update": "none"}]
    recipe, windows = {"rules": rules, "learners": {"a": KFAC}}, text.task(batch_size=4).batch(0, slice(None))
    models = [text.Transformer(nnx.Rngs(0), 32, scanned=scanned) for scanned in (True, False)]

    def loss(model, windows):
        return text.loss(model, windows[:2]).value + text.loss(model, windows[2:]).value

    for model, stacks in zip(models, ([{"match": "blocks"}], []), strict=True):
        optimizer = learners.Optimizer(model, learners.CompositeLearner(recipe | {"stacks": stacks}))
        nnx.jit(lambda model, optimizer: optimizer.train_step(model, loss, windows))(model, optimizer)
    expected = jax.tree.map(lambda *layers: jnp.stack(layers), *map(nnx.state, models[1].blocks))
    assert_close(nnx.state(models[0].blocks), expected, 1e-4)
