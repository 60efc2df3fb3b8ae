"""What modules know about their weights: which axes are the rows, and which weights are tied."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import learners
from tests.support.helpers import SGD, assert_close, assert_identical, random_like, run, single

KEY = jax.random.key(0)
MUON = {"name": "muon", "learning_rate": 1.0}
MATRICES = [{"match": ".*bias.*", "update": "none", "optional": True}, {"learner": "main"}]


def change(optimizer, tree):
    learner, variables = single(optimizer, rules=MATRICES), {"params": tree}
    return optax.tree.sub(run(learner, variables, 1)[0]["params"], tree)


def change_of_matrix(optimizer, gradient):
    learner, variables = single(optimizer), {"params": {"kernel": jnp.zeros(gradient.shape)}}
    return learner.update(variables, learner.init(variables), {"kernel": gradient})[0]["params"]["kernel"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["muon", "normuon"])
def test_equinoxs_layers_store_their_outputs_first(name):
    layers = eqx.nn.Linear(4, 16, key=KEY), eqx.nn.Conv2d(2, 24, 2, key=KEY), eqx.nn.Embedding(4, 16, key=KEY)
    tree, optimizer = eqx.filter({"net": eqx.nn.Sequential(layers)}, eqx.is_array), MUON | {"name": name}
    found, grads = change(optimizer, tree)["net"], random_like(tree, 1)["net"]
    for index in (0, 1):
        matrix = grads[index].weight.reshape(len(grads[index].weight), -1).T
        assert_close(found[index].weight.reshape(matrix.T.shape), change_of_matrix(optimizer, matrix).T, 1e-4)
    assert_close(found[2].weight, change_of_matrix(optimizer, grads[2].weight), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "stacks"), [("normuon", []), ("normuon", [{"match": "layers"}]), ("soap", [])])
def test_state_that_was_stored_for_the_other_axes_opens_whole(name, stacks, tmp_path):
    def layer(key):
        return eqx.nn.Linear(4, 16, use_bias=False, key=key)

    variables = {"params": {"layers": jax.vmap(layer)(jax.random.split(KEY, 3)) if stacks else layer(KEY)}}
    optimizer, axes = MUON | {"name": name}, {"reduction_axis": 0, "output_axis": 1}
    before, now = (single(optimizer | more, stacks=stacks) for more in ({"muon_weight_dimension_numbers": axes}, {}))
    trained = run(before, variables, 2)
    with learners.Checkpointer(tmp_path, before) as checkpointer:
        checkpointer.save(*trained)
    restored = learners.Checkpointer(tmp_path, now).restore(variables)
    assert_identical(run(now, restored.variables, 2, restored.state), run(before, trained[0], 2, trained[1]))


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.SelfAttention(2, name="mixer")(linen.Conv(8, (3,), use_bias=False)(x))


class NnxNet(nnx.Module):
    def __init__(self, rngs):
        self.stem = nnx.Conv(2, 8, (3,), rngs=rngs)
        self.mixer = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.wide = nnx.LinearGeneral(2, (3, 8), rngs=rngs)
        self.turned = nnx.Einsum("...i,oi->...o", (8, 2), rngs=rngs)


def assert_reads_rows(found, grads, rows):
    for path, count in rows.items():
        found_leaf, grad = found, grads
        for key in (*path.split("/"), "kernel"):
            found_leaf, grad = found_leaf[key], grad[key]
        assert_close(found_leaf.reshape(count, -1), change_of_matrix(MUON, grad.reshape(count, -1)), 1e-4)


@pytest.mark.slow
def test_linens_layers_are_known_by_their_names():
    tree = LinenNet().init(KEY, jnp.ones((1, 5, 2)))["params"]
    assert_reads_rows(change(MUON, tree), random_like(tree, 1), {"Conv_0": 6, "mixer/query": 8, "mixer/out": 8})


@pytest.mark.parametrize(
    "shapes",
    [
        {"Dense_0": {"kernel": (3, 4, 4)}},
        {"Conv_0": {"kernel": (5, 3, 4, 4), "bias": (5, 4)}},
        {name: {"kernel": (4, 4, 4)} for name in ("query", "key", "value", "out")},
    ],
    ids=["stack", "stacked convolution", "attention or stack"],
)
def test_a_shape_that_leaves_the_rows_open_is_refused(shapes):
    tree = jax.tree.map(jnp.ones, shapes, is_leaf=lambda node: isinstance(node, tuple))
    with pytest.raises(learners.ConfigError, match="cannot read .* as matrices"):
        change(MUON, tree)


@pytest.mark.slow
def test_nnxs_layers_are_known_by_their_modules(tmp_path):
    learner, model = single(MUON, rules=MATRICES), NnxNet(nnx.Rngs(0))
    before = jax.tree.map(np.array, nnx.to_pure_dict(nnx.state(model)))
    grads, optimizer = random_like(nnx.state(model), 1), learners.Optimizer(model, learner)
    nnx.jit(lambda model, optimizer: optimizer.update(model, grads))(model, optimizer)
    found = optax.tree.sub(nnx.to_pure_dict(nnx.state(model)), before)
    assert_reads_rows(found, nnx.to_pure_dict(grads), {"stem": 6, "mixer/key": 8, "mixer/out": 8, "wide": 2})
    assert_close(found["turned"]["kernel"], change_of_matrix(MUON, grads["turned"]["kernel"][...].T).T, 1e-4)
    assert learner.explain(model).trainable_parameters == 368
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(model, optimizer)
        assert checkpointer.restore(model, optimizer=optimizer).state.step == 1
    assert jax.tree.structure(nnx.state(model)) == jax.tree.structure(grads)  # the model's metadata is its own


class Tied(nnx.Module):
    def __init__(self):
        self.wte, self.lm_head = nnx.Embed(4, 4, rngs=nnx.Rngs(0)), nnx.Linear(4, 4, rngs=nnx.Rngs(1))
        self.lm_head.kernel = self.wte.embedding


@pytest.mark.parametrize("path", ["wte/embedding", "lm_head/kernel"])
def test_rules_may_not_differ_on_a_tied_weight(path):
    learner = single(rules=[{"match": path, "update": "none"}, {"learner": "main"}])
    for make in (learner.explain, lambda model: learners.Optimizer(model, learner)):
        with pytest.raises(learners.ConfigError, match="lm_head/kernel and wte/embedding are one tied weight"):
            make(Tied())


@pytest.mark.parametrize("paths", [["wte/.*", ".*/kernel"], ["wte/.*"], [".*/kernel"]], ids=str)
def test_a_tied_weight_answers_to_each_of_its_paths(paths):
    rules = [{"match": path, "update": "none"} for path in paths]
    model, learner = Tied(), single(SGD, rules=[*rules, {"match": ".*/bias", "learner": "main"}])
    learners.Optimizer(model, learner).train_step(model, lambda m, x: m.lm_head(m.wte(x)).sum(), jnp.arange(4))
    assert_identical(model.wte.embedding[...], Tied().wte.embedding[...])
    assert model.lm_head.bias[...].tolist() == [-4] * 4


@pytest.mark.parametrize("path", ["wte/embedding", "lm_head/kernel"])
def test_every_selector_knows_both_paths_of_a_tied_weight(path):
    decayed = {"name": "adamw", "learning_rate": 1.0, "weight_decay": 0.5}

    def after_a_step(optimizer, gradient, **config):
        model = Tied()
        model.wte.embedding[...] = jnp.ones((4, 4))
        learner = learners.Optimizer(model, single(optimizer, **config))
        learner.train_step(model, lambda m, _: gradient * m.wte.embedding[...].sum(), None)
        return float(learner.eval_model(model, average="target" if "averages" in config else None).wte.embedding[0, 0])

    assert after_a_step(decayed | {"mask": {"exclude": path}}, 0) == 1
    assert after_a_step(decayed | {"mask": {"match": f"{path}|.*/bias"}}, 0) == 0.5
    assert after_a_step(SGD, 1, lr_scales=[{"match": f"{path}|.*/bias", "scale": 0.25}]) == 0.75
    assert after_a_step(SGD, 1, averages={"target": {"match": f"{path}|.*/bias", "decay": 0.5}}) == 0.5


def test_layer_decay_finds_the_layer_of_a_tied_weight_in_any_path():
    layers = nnx.List([nnx.Dict(w=nnx.Param(jnp.zeros(()))) for _ in range(2)])
    model = nnx.Dict(embed=layers[0].w, layers=layers)
    learner = single(SGD, lr_scales=[{"match": r"layers/(?P<layer>\d+)/w", "layer_decay": 0.5}])
    learners.Optimizer(model, learner).train_step(model, lambda m, _: sum(x.w[...] for x in m.layers), None)
    assert [float(layer.w[...]) for layer in layers] == [-0.5, -1]


def debiased_mean(collection, counter):
    """Haiku's ExponentialMovingAverage: evaluation reads `average`, which is made from `hidden`."""

    def forward(variables, batch):
        old = variables[collection]
        hidden, count = 0.9 * old["hidden"] + 0.1 * batch.mean(), old["counter"] + 1
        return {collection: {"hidden": hidden, "counter": count, "average": hidden / (1 - 0.9**count)}}

    state = {"hidden": jnp.ones(()), "counter": jnp.int32(counter), "average": jnp.ones(())}
    return learners.reestimate_batch_stats({"params": {}, collection: state}, forward, [jnp.full(4, 3.0)])


def test_statistics_are_estimated_as_evaluation_reads_them_or_refused():
    for collection, counter, message in (
        ("state", 1, "no `batch_stats`"),
        *(("batch_stats", n, "debiases") for n in (1, 30)),
    ):
        with pytest.raises(learners.ConfigError, match=message):
            debiased_mean(collection, counter)
    assert debiased_mean("batch_stats", 10_000)["batch_stats"]["average"] == pytest.approx(3, rel=1e-4)
