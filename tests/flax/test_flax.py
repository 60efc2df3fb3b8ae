import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState as FlaxTrainState
from jax.sharding import PartitionSpec as P

import learners
from learners.core.update import metrics
from tests.support.helpers import (
    ADAM,
    SGD,
    assert_close,
    assert_identical,
    both_meshes,
    compilations,
    mesh_of,
    put,
    single,
)
from tests.support.models import LinenNet, NnxNet, X, as_linen, linen_loss, nnx_loss, train_state

MOMENTUM = {"name": "sgd", "learning_rate": 0.1, "momentum": 0.9}
FULL = {"own": {"lookahead": {"period": 2}}, "averages": {"ema": {"decay": 0.5}}, "clip_global_norm": 1}


def by_gradients(model, optimizer, batch):
    return optimizer.update(model, nnx.compat.grad(nnx_loss)(model, batch))


def by_step(model, optimizer, batch):
    return optimizer.train_step(model, nnx_loss, batch)


def drive(how, transform, graph=None):
    """A function from (model, optimizer, batch) to the model and optimizer after one step."""
    if transform == "jax.jit":
        return jax.jit(lambda model, optimizer, batch: (how(model, optimizer, batch), model, optimizer)[1:])
    step = nnx.jit(how, graph=graph) if transform == "nnx.jit" else how
    return lambda model, optimizer, batch: (step(model, optimizer, batch), model, optimizer)[1:]


every_way = pytest.mark.parametrize("how", [by_gradients, by_step])
every_transform = pytest.mark.parametrize("transform", ["eager", "nnx.jit", "jax.jit"])


@every_way
@every_transform
def test_linen_and_nnx_give_the_same_weights(how, transform):
    learner, model = single(MOMENTUM, **FULL), NnxNet()
    ts, optimizer, step = train_state(learner), learners.Optimizer(model, learner), drive(how, transform)
    for batch in (X, X * jnp.nan, 2 * X, X + 1):
        ts = ts.train_step(linen_loss, batch)
        model, optimizer = step(model, optimizer, batch)
        assert_close(as_linen(model), ts.variables)
    assert (ts.step, optimizer.step[...], optimizer.state.applied) == (4, 4, 3)
    for average in (None, "ema"):
        assert_close(as_linen(optimizer.eval_model(model, average=average)), ts.eval_variables(average=average))
    assert_close(as_linen(model), ts.variables)


@every_way
def test_a_frozen_backbone_keeps_its_statistics_but_draws_new_masks(how):
    model = NnxNet(dropout=0.5)
    learner = single(
        MOMENTUM, rules=[{"match": "head/.*", "learner": "main"}, {"update": "none"}], averages=FULL["averages"]
    )
    optimizer, before, masks = learners.Optimizer(model, learner), as_linen(model), set()
    for batch in (X, X * jnp.nan, X):
        nnx.jit(how)(model, optimizer, batch)
        masks.add(tuple(nnx.clone(model).dropout(jnp.ones(32)).tolist()))
    assert len(masks) == 3
    assert_identical(
        [as_linen(model)["batch_stats"], as_linen(model)["params"]["stem"]],
        [before["batch_stats"], before["params"]["stem"]],
    )
    assert optimizer.eval_model(model, average="ema").dropout.rngs.count[...] == 3


@pytest.mark.slow
def test_microbatches_advance_the_rng_and_thread_the_statistics():
    learner, model = single(MOMENTUM, microbatches=2), NnxNet(dropout=0.5)
    by_hand = nnx.clone(model)
    nnx.jit(by_step)(model, learners.Optimizer(model, learner), X)
    by_hand(X[0::2]), by_hand(X[1::2])
    assert model.dropout.rngs.count[...] == 2
    assert_close(as_linen(model)["batch_stats"], as_linen(by_hand)["batch_stats"])


class Tied(nnx.Module):
    def __init__(self):
        self.first = nnx.Param(jnp.float32(2))
        self.second = self.first

    def __call__(self, x):
        return self.first[...] * self.second[...] + 0 * x


@every_way
@every_transform
def test_tied_weights_get_the_sum_of_their_gradients(how, transform):
    model = Tied()
    optimizer = learners.Optimizer(model, single(SGD | {"learning_rate": 0.01}))
    step = drive(how, transform, graph=True)  # in tree mode, `nnx.jit` itself refuses a tie
    w = 2.0
    for _ in range(2):
        model, optimizer = step(model, optimizer, X)
        w -= 0.01 * 4 * w * (w * w - 1)
    assert_close([model.first[...], model.second[...]], [w, w])


@pytest.mark.parametrize("transform", ["eager", "jax.jit"])
def test_a_tied_weight_trains_in_tree_mode(transform):
    with nnx.set_graph_mode(False):
        model = Tied()
        optimizer = learners.Optimizer(model, single(SGD | {"learning_rate": 0.01}))
        model, optimizer = drive(by_step, transform)(model, optimizer, X)
        evaluated = optimizer.eval_model(model)
    assert_close([model.first[...], model.second[...], evaluated.second[...]], [2 - 0.01 * 4 * 2 * 3] * 3)


@pytest.mark.parametrize("has_statistics", [True, False])
def test_step_and_opt_state_are_all_that_a_trainer_must_save(has_statistics):
    def create():
        model = NnxNet() if has_statistics else nnx.Linear(4, 2, rngs=nnx.Rngs(0))
        return model, learners.Optimizer(model, single(ADAM, **FULL))

    def saved(model, optimizer):
        kept = nnx.to_pure_dict(nnx.state(optimizer, nnx.OptState))
        return {"model": as_linen(model), "step": kept["step"], "opt_state": kept["opt_state"]}

    (model, optimizer), (resumed, fresh) = create(), create()
    for batch in (X, 2 * X):
        by_gradients(model, optimizer, batch)
    stored = saved(model, optimizer)
    nnx.update(resumed, *stored.pop("model").values())
    nnx.update(fresh, stored)
    for batch in (X * jnp.nan, X + 1):
        by_gradients(model, optimizer, batch)
        by_gradients(resumed, fresh, batch)
    assert_identical(saved(resumed, fresh), saved(model, optimizer))
    assert_identical(fresh.step[...], jnp.uint32(4))
    assert learners.metrics_of(fresh.opt_state)["updates"] == 3
    assert fresh.opt_state.hyperparams["learning_rate"] == pytest.approx(0.1)


def test_a_cached_step_does_not_go_on_with_replaced_variables():
    model, learner = nnx.Linear(4, 2, rngs=nnx.Rngs(0)), single(ADAM)
    optimizer = learners.Optimizer(model, learner)
    with nnx.set_graph_mode(True), nnx.set_graph_updates(True):
        step = nnx.cached_partial(nnx.jit(by_step), model, optimizer)
        step(X)
        optimizer.set_state(single(ADAM | {"b1": 0.5}).adopt(model, optimizer.state))
        step(X)
        assert optimizer.state.step == 2
        optimizer.reset(model, "main", select="bias")
        with pytest.raises(learners.ConfigError, match="Call `nnx.cached_partial`"):
            step(X)
        nnx.cached_partial(nnx.jit(by_step), model, optimizer)(X)
    assert optimizer.state.step == 3


def test_lora_trains_alone():
    model = nnx.LoRALinear(4, 2, lora_rank=1, rngs=nnx.Rngs(0))
    optimizer = learners.Optimizer(model, single(rules=[{"match": "lora/.*", "learner": "main"}, {"update": "none"}]))
    kernel = model.kernel[...]
    grads = nnx.compat.grad(nnx_loss, argnums=nnx.DiffState(0, nnx.LoRAParam))(model, X)
    optimizer.update(model, grads)
    assert_identical(model.kernel[...], kernel)
    assert_close(model.lora.lora_b[...], -grads["lora"]["lora_b"][...])


def test_parameters_still_train_under_nnx_transforms_and_sown_values():
    def loss_fn(model, batch):
        model.seen = nnx.Intermediate(batch)
        return nnx.remat(nnx_loss)(model, batch)

    models = NnxNet(), NnxNet()
    for model, loss in zip(models, (loss_fn, nnx_loss), strict=True):
        learners.Optimizer(model, single()).train_step(model, loss, X)
    assert_close(*map(as_linen, models))


def test_sync_accepts_statistics_from_outside():
    model = NnxNet()
    optimizer = learners.Optimizer(model, single())
    model.norm.mean[...] = jnp.full(6, 7.0)
    optimizer.sync(model)
    by_gradients(model, optimizer, X * jnp.nan)
    assert model.norm.mean[...].tolist() == [7] * 6


@both_meshes
def test_both_adapters_compile_once_when_sharded_and_donated(kind):
    learner, mesh = single(MOMENTUM, **FULL, microbatches=2, sharding={"state_axes": ["data"]}), mesh_of(kind, data=2)
    model, batch = NnxNet(), put(X, mesh, P("data"))
    nnx.update(model, put(nnx.state(model), mesh, P()))
    ts = learners.TrainState.create(apply_fn=None, variables=as_linen(model), learner=learner)
    optimizer, reference = learners.Optimizer(model, learner), train_state(learner)
    linen_step = jax.jit(lambda ts, batch: ts.train_step(linen_loss, batch), donate_argnums=0)
    nnx_step = nnx.jit(by_step, donate_argnums=(0, 1))
    with jax.set_mesh(mesh), compilations() as seen:
        for _ in range(3):
            ts = linen_step(ts, batch)
            nnx_step(model, optimizer, batch)
    assert len(seen) == 2
    for _ in range(3):
        reference = reference.train_step(linen_loss, X)
    assert_close([ts.variables, as_linen(model)], [reference.variables] * 2, 1e-4)


@pytest.mark.slow
def test_train_state_is_flaxs_and_can_be_extended():
    class WithKey(learners.TrainState):
        key: jax.Array

    learner = single(MOMENTUM, metrics={"update_norm": True, "per_leaf": True})
    ts = train_state(learner, WithKey, key=0)
    grads = jax.grad(lambda p: linen_loss(ts.variables | {"params": p}, X).value)(ts.params)
    manual = ts.apply_gradients(grads=grads, state_updates=linen_loss(ts.variables, X).state_updates, key=5)
    assert isinstance(ts, FlaxTrainState)
    assert manual.key == 5
    assert_close(manual.variables, ts.train_step(linen_loss, X).variables)

    _, _, expected = learner.step(linen_loss, ts.variables, ts.opt_state, X)
    assert set(expected) == {
        "loss",
        "größe",
        "skip_reason",
        "total_skips",
        "updated",
        *metrics.names(ts.opt_state.plan),
        *metrics.further_names(ts.opt_state.plan),
    }
    last, inside = jax.lax.scan(lambda ts, x: (ts := ts.train_step(linen_loss, x), ts.metrics), ts, X[None])
    assert_close([last.metrics, jax.tree.map(jnp.squeeze, inside)], [expected, expected])


@pytest.mark.slow
def test_train_state_round_trips_through_the_users_own_code(tmp_path):
    learner = single(ADAM, **FULL, rules=[{"match": "stem/.*", "update": "none"}, {"learner": "main"}])
    ts = train_state(learner).train_step(linen_loss, X)
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(tmp_path / "own", ts)
        orbax.wait_until_finished()
        from_orbax = orbax.restore(tmp_path / "own", train_state(learner))
    for restored in (from_orbax, flax.serialization.from_bytes(train_state(learner), flax.serialization.to_bytes(ts))):
        assert restored.metrics == ts.metrics
        assert_identical(restored.train_step(linen_loss, X), ts.train_step(linen_loss, X))


def test_batch_statistics_are_estimated_anew():
    def forward(variables, batch):
        return LinenNet().apply(variables, batch, mutable=["batch_stats"])[1]

    model, batches = NnxNet(), [X, 3 * X[:4] + 1]
    outputs = [np.asarray(model.stem(batch)) for batch in batches]
    mean, var = (np.average([f(out, axis=0) for out in outputs], axis=0, weights=[8, 4]) for f in (np.mean, np.var))
    expected = {"norm": {"mean": mean, "var": var}}
    variables, optimizer = as_linen(model), learners.Optimizer(model, single())
    assert_close(learners.reestimate_batch_stats(variables, forward, iter(batches))["batch_stats"], expected, 1e-4)
    learners.reestimate_batch_stats(model, lambda model, batch: model(batch), batches, learner=optimizer)
    by_gradients(model, optimizer, X * jnp.nan)
    assert_close(as_linen(model)["batch_stats"], expected, 1e-4)

    frozen = single(rules=[{"match": "norm/.*", "update": "none"}, {"learner": "main"}])
    assert_identical(learners.reestimate_batch_stats(variables, forward, batches, learner=frozen), variables)
    with pytest.raises(learners.ConfigError, match="is empty"):
        learners.reestimate_batch_stats(variables, forward, [])
    with pytest.raises(learners.ConfigError, match="training mode"):
        learners.reestimate_batch_stats(nnx.view(model, use_running_average=True), nnx_loss, batches)


def test_a_collection_as_a_keyword_is_never_ignored():
    ts = train_state(single())
    stats = jax.tree.map(lambda x: x + 1, ts.variables["batch_stats"])
    assert_identical(ts.apply_gradients(grads=ts.params, batch_stats=stats).variables["batch_stats"], stats)
    with pytest.raises(TypeError, match="state_updates"):
        ts.learner.update(ts.variables, ts.opt_state, ts.params, batch_stats=stats)


@every_way
def test_a_mask_of_infinities_and_a_late_cache_do_no_harm(how):
    model = NnxNet()
    model.mask = nnx.Variable(jnp.array([0, -jnp.inf]))
    optimizer = learners.Optimizer(model, single(averages={"ema": {"decay": 0.5}}))
    model.cache = nnx.Cache(jnp.ones(3))
    assert how(model, optimizer, X)["skipped"] == 0
    assert optimizer.eval_model(model, average="ema").mask[...].tolist() == [0, -jnp.inf]


def test_shared_state_that_jax_jit_splits():
    def loss_fn(model, batch):
        return nnx_loss(model, batch) + model.again(jnp.ones(6)).sum()

    model = NnxNet(dropout=0.5)
    model.again = model.dropout
    optimizer = learners.Optimizer(model, single())
    after, _ = drive(lambda m, o, x: o.train_step(m, loss_fn, x), "jax.jit")(model, optimizer, X)
    assert after.dropout.rngs.count[...] == after.again.rngs.count[...] == 2
    with pytest.raises(learners.ConfigError, match="nnx.jit"):
        drive(by_gradients, "jax.jit")(model, optimizer, X)


@pytest.mark.slow
def test_a_field_with_the_name_of_a_collection_agrees_with_it(tmp_path):
    class WithStats(learners.TrainState):
        batch_stats: dict

    variables = as_linen(NnxNet())
    ts = WithStats.create(apply_fn=None, variables=variables, learner=single(), batch_stats=variables["batch_stats"])
    old, new = jax.tree.map(jnp.copy, ts.batch_stats), jax.tree.map(lambda x: x + 1, ts.batch_stats)
    outcomes = [
        (ts.apply_gradients(grads=ts.params, batch_stats=new), new),
        (ts.apply_gradients(grads=jax.tree.map(lambda x: x * jnp.nan, ts.params), batch_stats=new), old),
        (ts.replace(batch_stats=new), new),
    ]
    frozen = ts.replace(batch_stats=flax.core.freeze(ts.batch_stats)).apply_gradients(grads=ts.params, batch_stats=new)
    assert_identical(frozen.batch_stats, flax.core.freeze(new))
    with pytest.raises(learners.ConfigError, match="`batch_stats` is not shaped like the collection"):
        ts.replace(batch_stats=None).apply_gradients(grads=ts.params, batch_stats=new)

    # The first release stored them apart, and a restore must lose neither.
    apart = ts.replace(batch_stats=new, collections=ts.collections)
    with learners.Checkpointer(tmp_path, ts.learner) as checkpointer:
        checkpointer.save(apart)
        restored = checkpointer.restore(ts).train_state
    for each in (restored, flax.serialization.from_bytes(ts, flax.serialization.to_bytes(apart))):
        each = each.apply_gradients(grads=ts.params)
        assert_identical([each.batch_stats, each.variables["batch_stats"]], [new, old])

    for after, expected in outcomes:
        assert_identical([after.batch_stats, after.variables["batch_stats"]], [expected] * 2)
    expected = linen_loss(ts.variables, X).state_updates["batch_stats"]
    after = jax.jit(lambda ts: ts.train_step(linen_loss, X), donate_argnums=0)(ts)
    assert_close([after.batch_stats, after.variables["batch_stats"]], [expected] * 2)


@pytest.mark.parametrize("momentum", [0.9, 0.0])
def test_only_running_averages_are_estimated_anew(momentum):
    class Critic(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.SpectralNorm(linen.Dense(6, name="dense"), name="spectral")(x, update_stats=True)
            return linen.BatchNorm(use_running_average=False, momentum=momentum, name="norm")(x), x

    def forward(variables, batch):
        return Critic().apply(variables, batch, mutable=["batch_stats"])

    variables = Critic().init(jax.random.key(0), X)
    new = learners.reestimate_batch_stats(variables, lambda *args: forward(*args)[1], [X, X])["batch_stats"]
    (_, inputs), _ = forward(variables, X)
    assert_identical(new["spectral"], variables["batch_stats"]["spectral"])
    assert_close(new["norm"], {"mean": inputs.mean(0), "var": inputs.var(0)}, 1e-4)


@pytest.mark.slow
def test_the_step_counts_as_flaxs_does(tmp_path):
    learner = single(ADAM)
    ts = train_state(learner).replace(step=1000)
    ts = jax.jit(lambda ts: ts.train_step(linen_loss, X))(ts)
    assert (ts.step, ts.opt_state.step) == (1001, 1)
    for state in (learner.init(ts.variables), learner.reset(ts.variables, ts.opt_state, "main")):
        assert ts.with_state(ts.variables, state).apply_gradients(grads=ts.params).step == 1002
    assert ts.with_state(ts.variables, learner.adopt(ts.variables, optax.adam(1).init(ts.params), step=70)).step == 70
    own = train_state(learner)
    donated = jax.jit(learner.update, donate_argnums=1)(own.variables, own.opt_state, own.params)[:2]
    assert own.with_state(*donated).step == 1
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(ts)
        checkpointer.save(ts, step=5000)
        assert checkpointer.steps == [1001, 5000]
        assert checkpointer.restore(jax.eval_shape(lambda: train_state(learner))).train_state.step == 1001


def test_flaxs_float16_pattern_counts_the_steps_that_overflow():
    def step(ts, is_finite):
        new = ts.apply_gradients(grads=ts.params)
        kept = jax.tree.map(
            lambda a, b: jnp.where(is_finite, a, b), (new.opt_state, new.params), (ts.opt_state, ts.params)
        )
        return new.replace(opt_state=kept[0], params=kept[1]), None

    ts, _ = jax.lax.scan(step, train_state(single(ADAM)), jnp.arange(30) >= 4)
    assert (ts.step, ts.opt_state.step) == (30, 26)


def test_there_is_no_loss_unless_one_was_given():
    ts = train_state(single()).train_step(linen_loss, X)
    with jax.debug_nans(True):
        assert "loss" not in jax.jit(lambda ts: ts.apply_gradients(grads=ts.params))(ts).metrics
    assert np.isnan(jax.jit(lambda ts: ts.metrics["loss"])(ts.apply_gradients(grads=ts.params)))
    assert ts.apply_gradients(grads=ts.params, value=2.0).metrics["loss"] == 2


def test_own_metrics_come_through_a_scan_over_a_jitted_step():
    def loss_named(name):
        return lambda variables, x, key: learners.Loss(linen_loss(variables, x).value, metrics={name: x.max()})

    ts, step = train_state(single()), jax.jit(lambda ts, x: ts.train_step(loss_named("top"), x))
    last, inside = jax.lax.scan(lambda ts, x: (ts := step(ts, x), ts.metrics), ts, jnp.stack([X, 2 * X]))
    assert inside["top"].tolist() == [X.max(), 2 * X.max()] == [X.max(), last.metrics["top"]]

    read = jax.jit(lambda ts: ts.metrics["top"])
    assert read(step(ts, X)) == X.max()
    assert np.isnan(read(jax.jit(lambda ts: ts.train_step(loss_named("other"), X))(ts)))
