"""`Loss.aux`, `Loss.reduce` and `after_update`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import learners
from tests.support.helpers import (
    ADAM,
    SGD,
    assert_close,
    assert_identical,
    both_meshes,
    compilations,
    mesh_of,
    params,
    put,
    random_like,
    run,
    single,
    sweep,
)
from tests.support.models import NnxNet, X, nnx_loss
from tests.support.twins import FROZEN, config, stack_all, unrolled, with_stacks

ROWS = jnp.arange(86.0, 102.0)[np.random.default_rng(0).permutation(16)]
RULES = [{"match": "bias", "update": "state"}, {"learner": "main"}]
VARIABLES = params(w=1, bias=[0, 0])


def loss_fn(variables, rows, key):
    errors = variables["params"]["w"] * rows
    load = jnp.sum(jax.nn.one_hot(jnp.int32(rows > 89), 2, dtype=jnp.int32), axis=0)
    return learners.Loss(
        errors.mean(),
        metrics={"largest": errors.max(), "least": errors.min()},
        aux={"errors": errors, "load": load, "mean": {"of": jnp.stack([rows.mean()] * 3)}, "high": rows > 100},
        reduce={"largest": "max", "least": "min", "errors": "rows", "load": "sum", "mean": "mean", "high": "rows"},
    )


def balance(variables, aux):
    return {"params": {"bias": variables["params"]["bias"] + jnp.sign(aux["load"].mean() - aux["load"])}}


def assert_the_whole_batch(variables, metrics):
    assert (metrics["largest"], metrics["least"]) == (101, 86)
    expected = {"errors": ROWS, "load": jnp.array([4, 12]), "mean": {"of": jnp.full(3, 93.5)}, "high": ROWS > 100}
    assert_identical(metrics["aux"], expected)
    assert_identical(variables, params(w=-92.5, bias=[1, -1]))


def stepper(microbatches, **keywords):
    learner = single(rules=RULES, microbatches=microbatches)
    state = learner.init(VARIABLES)
    return lambda rows: learner.step(loss_fn, VARIABLES, state, rows, after_update=balance, **keywords)[::2]


@pytest.mark.parametrize("microbatches", [1, 4])
def test_microbatches_give_what_the_whole_batch_gives(microbatches):
    assert_the_whole_batch(*jax.jit(stepper(microbatches))(ROWS))


@pytest.mark.slow
@pytest.mark.parametrize("transform", [jax.pmap, jax.vmap])
def test_each_replica_gets_what_the_whole_batch_gives(transform):
    results = transform(stepper(2, axis_name="x"), axis_name="x")(ROWS.reshape(4, 4))
    assert_the_whole_batch(*jax.tree.map(lambda x: np.asarray(x)[3], results))


def test_under_shard_map_with_two_axes():
    step = stepper(2, axis_name=("x", "y"))
    mapped = jax.shard_map(step, mesh=mesh_of(x=2, y=2), in_specs=P(("x", "y")), out_specs=P())
    assert_the_whole_batch(*jax.jit(mapped)(ROWS))


@both_meshes
def test_on_a_split_batch(kind):
    mesh, learner = mesh_of(kind, x=2), single(rules=RULES, microbatches=4)
    variables = put(VARIABLES, mesh, {"params": {"w": P(), "bias": P("x")}})
    with jax.set_mesh(mesh):
        step = jax.jit(lambda v, s, rows: learner.step(loss_fn, v, s, rows, after_update=balance)[::2])
        results = step(variables, learner.init(variables), put(ROWS, mesh, P("x")))
    assert_the_whole_batch(*results)


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_what_has_no_weight_is_left_out(replicas):
    def padded(variables, rows, key):
        value, modes = jnp.sum(rows) / jnp.sum(rows != 0), {name: name for name in ("mean", "sum", "max", "min")}
        aux = dict.fromkeys(modes, value) | {"count": jnp.sum(rows != 0) - 5}
        return learners.Loss(variables["params"]["w"], jnp.sum(rows != 0), aux=aux, reduce=modes | {"count": "min"})

    learner = single(microbatches=4 // replicas)
    step = jax.vmap(lambda x: learner.step(padded, VARIABLES, learner.init(VARIABLES), x, axis_name="x"), axis_name="x")
    aux = step(jnp.array([-1.0, 0, -3, 0]).reshape(replicas, -1))[2]["aux"]
    assert {name: x[0] for name, x in aux.items()} == {"mean": -2, "sum": -4, "max": -1, "min": -3, "count": -4}


def test_the_hook_sees_the_results_once_and_the_averages_see_its_own():
    calls = []

    def hook(variables, aux):
        jax.debug.callback(calls.append, variables["params"]["w"])
        return {"params": {"w": 10 * variables["params"]["w"] + variables["params"]["frozen"]}}

    rules = [{"match": "frozen", "update": "none"}, {"learner": "main"}]
    learner = single(rules=rules, constraints=[{"name": "clip", "max": 2}], averages={"copy": {"decay": 0}})
    variables = params(w=1, frozen=3)
    variables, state, _ = learner.update(variables, learner.init(variables), {"w": -5.0}, after_update=hook)
    learner.update(variables, state, {"w": np.nan}, after_update=hook)
    jax.effects_barrier()
    assert calls == [2]
    assert_identical(
        [variables, learner.eval_variables(variables, state, average="copy")], [params(w=23, frozen=3)] * 2
    )


@pytest.mark.parametrize("optimizer", [ADAM, {"name": "lamb", "learning_rate": 0.1}], ids=["adam", "lamb"])
def test_a_write_that_is_not_finite_skips_the_whole_step(optimizer):
    learner = single(optimizer, rules=RULES, averages={"ema": {"decay": 0.5}})
    state = learner.init(VARIABLES)
    variables, new, metrics = learner.step(
        loss_fn, VARIABLES, state, ROWS, after_update=lambda v, aux: {"params": {"bias": aux["load"] / 0}}
    )
    assert metrics["skip_reason"] == learners.SkipReason.STATE_UPDATE
    assert_identical((variables, new.learners, new.averages), (VARIABLES, state.learners, state.averages))


def test_elements_that_the_hook_leaves_keep_their_master_and_slow_weights():
    def halve_the_second(variables, aux):
        return jax.tree.map(lambda w: w * jnp.array([1, 0.5]), variables)

    learner = single(SGD, {"master_weights": True, "lookahead": True})
    variables = {"params": {"w": jnp.ones(2, jnp.bfloat16)}}
    grads = {"w": jnp.full(2, 2**-12)}
    own = learner.update(variables, learner.init(variables), grads, after_update=halve_the_second)[1].learners["main"]
    assert_identical([own.master["w"], own.slow["w"]], [jnp.array([1, 0.5]) * (1 - 2**-12), jnp.array([1, 0.5])])


@dataclasses.dataclass
class Multiply:
    factor: float

    def __call__(self, variables, aux):
        return jax.tree.map(lambda w: w * self.factor, variables)

    def method(self, variables, aux):
        return self(variables, aux)


def test_a_hook_that_writes_every_element_loses_no_small_update():
    learner, variables = single(SGD, {"master_weights": True}), {"params": {"w": jnp.ones(2, jnp.bfloat16)}}

    def step(carry, _):
        return learner.update(*carry, {"w": jnp.full(2, 1e-3)}, after_update=Multiply(0.99999))[:2], None

    found = jax.lax.scan(step, (variables, learner.init(variables)), length=500)[0][0]["params"]["w"]
    np.testing.assert_allclose(np.float32(found), 0.496, atol=2e-3)


def test_a_new_trace_sees_a_changed_hook_and_gradients_pass_through():
    learner, hook, grads = single(), Multiply(2), {"w": 0.0}
    state = learner.init(params(w=1))

    def weight(variables, hook):
        return learner.update(variables, state, grads, after_update=hook)[0]["params"]["w"]

    for hook.factor in (2, 3):
        assert jax.jit(lambda variables: weight(variables, hook.method))(params(w=1)) == hook.factor
        assert weight(params(w=1), hook) == hook.factor
    assert jax.grad(lambda factor: weight(params(w=1), Multiply(factor)))(1.0) == 1


def assign(state, aux):
    state["bias"] = jnp.ones(2)


@pytest.mark.parametrize(
    "hook", [assign, lambda *_: {"bias": jnp.ones(2)}, lambda *_: nnx.State({"bias": jnp.ones(2)})]
)
def test_an_nnx_hook_may_give_bare_arrays(hook):
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    learners.Optimizer(model, single()).train_step(model, lambda m, x: m(x).sum(), jnp.ones((1, 2)), after_update=hook)
    assert model.bias[...].tolist() == [1, 1]


def test_a_sum_of_small_integers_does_not_wrap_across_replicas():
    def counting(variables, rows, key):
        return learners.Loss(variables["params"]["w"], aux={"n": jnp.uint8(100)}, reduce={"n": "sum"})

    learner, variables = single(), params(w=1)
    step = jax.vmap(
        lambda x: learner.step(counting, variables, learner.init(variables), x, axis_name="i"), axis_name="i"
    )
    assert step(jnp.ones((4, 1)))[2]["aux"]["n"].tolist() == [400] * 4


def test_a_hook_leaves_the_frozen_layers_of_a_stack():
    learner, variables = with_stacks(config(rules=[FROZEN])), stack_all(unrolled())
    grads, zero = variables["params"], lambda v, _: jax.tree.map(jnp.zeros_like, v)
    found = learner.update(variables, learner.init(variables), grads, after_update=zero)[0]["params"]["layers"]
    assert_identical(found, jax.tree.map(lambda x: x.at[1:].set(0), grads["layers"]))


def test_an_eager_step_is_compiled_once():
    step = stepper(1)
    step(ROWS)
    with compilations() as seen:
        step(ROWS)
    assert seen == []


@pytest.mark.cpu_program
def test_a_hook_that_reads_no_weights_needs_no_copy_of_them():
    tree = {
        "params": {"bias": jax.ShapeDtypeStruct((2,), jnp.float32), "w": jax.ShapeDtypeStruct((2**18,), jnp.float32)}
    }
    learner = single(ADAM, rules=RULES)

    def step(variables, state, grads, load):
        return learner.update(variables, state, grads, after_update=lambda v, _: balance(v, {"load": load}))

    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(tree, learner.init(tree), tree["params"], jnp.ones(2))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 2**18


@pytest.mark.slow
def test_a_train_state_hands_aux_back_and_keeps_its_structure():
    ts = learners.TrainState.create(apply_fn=None, variables=VARIABLES, learner=single(rules=RULES, microbatches=4))
    new, aux = jax.jit(lambda ts: ts.train_step(loss_fn, ROWS, after_update=balance, return_aux=True))(ts)
    assert_the_whole_batch(new.variables, new.metrics | {"aux": aux})
    assert jax.tree.structure(new) == jax.tree.structure(ts) == jax.tree.structure(ts.train_step(loss_fn, ROWS))


@pytest.mark.parametrize("update", ["none", "optimizer"])
def test_a_write_that_the_rules_would_drop_is_refused(update):
    owner = {"learner": "main"} if update == "optimizer" else {}
    learner = single(rules=[{"match": "bias", "update": update, **owner}, {"learner": "main"}])
    state = learner.init(VARIABLES)
    with pytest.raises(learners.ConfigError, match=rf"writes bias, but rules\[0\] says `update: {update}`"):
        learner.step(loss_fn, VARIABLES, state, ROWS, after_update=balance)
    learner.step(loss_fn, VARIABLES, state, ROWS, after_update=lambda variables, _: variables)  # only handed back


def test_lookahead_goes_on_under_a_hook_that_normalises():
    def normalise(variables, aux):
        return jax.tree.map(lambda w: w / jnp.linalg.norm(w), variables)

    fast = slow = np.array([0.6, 0.8, 0])
    found, _ = run(single(SGD, {"lookahead": {"period": 3}}), params(w=fast), 7, after_update=normalise)
    for step in range(1, 8):
        fast = fast - np.asarray(random_like({"w": np.float32(fast)}, step)["w"])
        if step % 3 == 0:
            fast = slow = (slow + fast) / 2
        fast, slow = fast / np.linalg.norm(fast), slow / np.linalg.norm(slow)
    assert_close(found, params(w=fast))


@sweep("replicas", [1, 2])
def test_a_sum_counts_the_rows_that_have_no_weight(replicas):
    def counting(variables, mask, key):
        return learners.Loss(variables["params"]["w"], mask.sum(), metrics={"rows": len(mask)}, reduce={"rows": "sum"})

    learner = single(microbatches=2 // replicas)
    step = jax.vmap(
        lambda x: learner.step(counting, VARIABLES, learner.init(VARIABLES), x, axis_name="x"), axis_name="x"
    )
    mask = jnp.tile(jnp.array([1.0, 0]), 8)[None] if replicas == 1 else jnp.array([[1.0] * 8, [0] * 8])
    assert step(mask)[2]["rows"][0] == 16


def test_with_nnx_the_hook_may_write_in_place():
    def loss(model, x):
        return learners.Loss(nnx_loss(model, x), aux={"top": x.max()}, reduce={"top": "max"})

    def hook(variables, aux):
        variables["head"]["bias"][...] = jnp.full(2, aux["top"])

    model = NnxNet(dropout=0.5)
    optimizer = learners.Optimizer(model, single(microbatches=2))
    metrics = nnx.jit(lambda model, optimizer: optimizer.train_step(model, loss, X, after_update=hook))(
        model, optimizer
    )
    assert_identical([model.head.bias[0], metrics["aux"]["top"]], [X.max()] * 2)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"aux": {"a": ROWS}, "reduce": {"b": "sum"}}, "no metric or entry of `aux` named 'b'"),
        ({"aux": {"a": ROWS}, "reduce": {"a": "maximum"}}, "Did you mean 'max'"),
        ({"aux": {"a": ROWS}, "reduce": "rows"}, "must be a dict"),
        ({"aux": ROWS}, "must be a dict"),
        ({"aux": {"a": ROWS[:3]}, "reduce": {"a": "rows"}}, "'a' has 3 rows"),
        ({"metrics": {"a": 1.0}, "reduce": {"a": "rows"}}, "has no rows"),
        ({"metrics": {"aux": 1.0}}, "already reports aux"),
        ({"metrics": {"total_skips": 1.0}}, "already reports total_skips"),
    ],
)
def test_mistakes_name_their_cause(fields, message):
    learner = single()
    with pytest.raises(learners.ConfigError, match=message):
        learner.step(lambda v, *_: learners.Loss(v["params"]["w"], **fields), VARIABLES, learner.init(VARIABLES), ROWS)


@pytest.mark.parametrize(("written", "message"), [({"v": 1.0}, "v: no such variable"), ({"w": ROWS}, "w: shape")])
def test_a_write_must_fit_the_variables(written, message):
    learner = single()
    with pytest.raises(learners.ConfigError, match=message):
        learner.step(loss_fn, VARIABLES, learner.init(VARIABLES), ROWS, after_update=lambda *_: {"params": written})
