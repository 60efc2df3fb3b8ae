import jax
import jax.numpy as jnp
import numpy as np
import optax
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
    is_split_as,
    mesh_of,
    params,
    put,
    random_tree,
    run_optax,
    single,
    sweep,
)

ROWS = np.random.default_rng(0).normal(size=(24, 4)).astype(np.float32)
VARIABLES = {"params": random_tree(w=(4, 8)), "stats": {"seen": jnp.zeros(())}}


def loss_fn(variables, rows, key):
    """Rows whose first number is negative are padding."""
    mask = rows[:, 0] > 0
    errors = jnp.sum(jnp.tanh(rows @ variables["params"]["w"]) ** 2, axis=1)
    seen = {"stats": {"seen": variables["stats"]["seen"] + 1}}
    return learners.Loss(jnp.sum(errors * mask) / mask.sum(), weight=mask.sum(), state_updates=seen)


def through(learner, batches, variables=VARIABLES, state=None):
    step, reports = jax.jit(lambda *run: learner.step(loss_fn, *run)), []
    state = learner.init(variables) if state is None else state
    for batch in batches:
        variables, state, metrics = step(variables, state, batch)
        reports.append(jax.device_get(metrics))
    return variables, state, {name: [x[name].item() for x in reports] for name in metrics}


@sweep(
    "config",
    [
        {"clip_global_norm": 0.5, "averages": {"ema": {"decay": 0.5}}},
        {"microbatches": 2, "loss_scale": "dynamic"},
        {"stacks": [{"match": "w"}], "own": {"offload": True, "lookahead": {"period": 2}}},
        {"optimizer": {"name": "polyak_sgd"}},
    ],
)
def test_three_calls_are_one_on_all_their_rows(config):
    config, rows = {"optimizer": ADAM} | config, ROWS.copy()
    rows[::4, 0] = 1  # so that no call is empty
    ours, state, metrics = through(single(accumulate=3, **config), rows.reshape(6, 4, 4))
    expected, whole, _ = through(single(**config), rows.reshape(2, 12, 4))
    assert_close(ours["params"], expected["params"])
    for name, average in whole.averages.items():
        assert_close(state.averages[name].copies["params"], average.copies["params"])
    assert (state.step, state.applied, metrics["updated"]) == (6, 2, [0, 0, 1] * 2)


def test_a_call_that_is_not_finite_is_dropped_and_not_counted():
    learner, (a, b, c) = single(ADAM, accumulate=2, skip={"spike": True}), abs(ROWS).reshape(3, 8, 4)
    ours, _, metrics = through(learner, [a, b * np.float32([1, np.nan, 1, 1]), -b, c])
    assert_identical(ours, through(learner, [a, c])[0])
    assert (metrics["skip_reason"], metrics["updated"]) == ([0, 1, 6, 0], [0, 0, 0, 1])
    assert (metrics["total_skips"], metrics["consecutive_skips"], ours["stats"]["seen"]) == (
        [0, 1, 2, 2],
        [0, 1, 2, 0],
        2,
    )


def updates(learner, grads, flushes=None):
    def call(run, given):
        *run, metrics = learner.update(*run, {"w": given[0]}, flush=given[1])
        return tuple(run), (run[0]["params"]["w"], metrics)

    given = jnp.float32(grads), jnp.array(flushes or [False] * len(grads), bool)
    weights, metrics = jax.lax.scan(call, (params(w=0), learner.init(params(w=0))), given)[1]
    return weights.tolist(), jax.tree.map(lambda x: x.tolist(), metrics)


def test_a_ramp_is_read_at_the_count_of_updates():
    ramp = {"name": "linear_schedule", "init_value": 0.2, "end_value": 3.1, "transition_steps": 2}
    assert updates(single(accumulate=ramp), [1, 2, 4, 3, 6, 9])[0] == [-1, -1, -4, -4, -4, -10]


def test_flush_ends_a_group_even_with_a_call_that_is_dropped():
    weights, metrics = updates(single(accumulate=3), [1, 3, 4, np.nan, np.nan, 8], [0, 1, 0, 1, 1, 1])
    assert (weights, metrics["updated"]) == ([0, -2, -2, -6, -6, -14], [0, 1, 0, 1, 0, 1])
    assert metrics["total_skips"] == [0, 0, 0, 1, 2, 2]


def test_the_verdict_sees_whole_updates():
    weights, metrics = updates(single(accumulate=2, skip={"max_norm": 5}), [9, -7, 9, 9, 1, 1])
    assert (weights, metrics["skip_reason"], metrics["total_skips"][-1]) == (
        [0, -1, -1, -1, -1, -2],
        [0, 0, 0, 4, 0, 0],
        1,
    )


def test_as_optax_equals_multisteps():
    tree, ours = random_tree(w=(3,)), single(ADAM, accumulate=3).as_optax()
    assert_close(run_optax(ours, tree, 7)[0], run_optax(optax.MultiSteps(optax.adam(0.1), 3), tree, 7)[0])


@pytest.mark.slow
def test_both_adapters():
    learner, model = single(accumulate=2), nnx.Dict(w=nnx.Param(jnp.zeros(())))
    ts = learners.TrainState.create(apply_fn=None, variables=params(w=0), learner=learner)
    optimizer = learners.Optimizer(model, learner)
    for grad, weight, updated in ((1.0, 3, 0), (5.0, 1, 1)):
        ts = jax.jit(lambda ts, grad, weight: ts.apply_gradients(grads={"w": grad}, weight=weight))(ts, grad, weight)
        metrics = optimizer.train_step(model, lambda model, x: learners.Loss(model.w[...] * x[0], x[1]), (grad, weight))
        assert [ts.metrics["updated"], metrics["updated"], ts.metrics["total_skips"]] == [updated, updated, 0]
    assert (ts.params["w"], model.w[...], ts.step) == (-2, -2, 2)


@both_meshes
def test_the_buffer_is_declared_state(kind, tmp_path):
    rules = [{"match": "base", "update": "none"}, {"learner": "main"}]
    learner = single(ADAM, accumulate=3, rules=rules, sharding={"state_axes": ["d"]})
    specs = {"params": {"w": P(None, "x"), "base": P()}, "stats": P()}
    variables = put(VARIABLES | {"params": random_tree(w=(4, 8), base=(9,))}, mesh_of(kind, d=2, x=4), specs)
    batches = list(abs(ROWS).reshape(6, 4, 4))
    half, state, _ = through(learner, batches[:2], variables)
    (buffer,) = state.learners["main"].accumulate.mean.values()
    assert is_split_as(buffer, P("d", "x"))
    added = learner.explain(variables).state_bytes - single(ADAM, rules=rules).explain(variables).state_bytes
    assert added == buffer.nbytes + 6 * 4
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(half, state)
        restored = checkpointer.restore(variables)
    assert_identical(through(learner, batches[2:], half, restored.state)[:2], through(learner, batches, variables)[:2])

    # A leaf that joins has missed the group's calls, so the group starts again.
    wider = single(ADAM, accumulate=3)
    migrated = learners.Checkpointer(tmp_path, wider).restore(variables, migrate=True)
    metrics = through(wider, batches[:3], half, migrated.state)[2]
    assert (metrics["updated"], metrics["total_skips"]) == ([0, 0, 1], [0, 0, 0])


def on_replicas(how, learner):
    """A step, and what it makes of variables and a state."""

    def step(variables, state, rows):
        return learner.step(loss_fn, variables, state, rows, axis_name="x")

    def each(tree):
        return jax.tree.map(lambda x: jnp.stack([x, x]), tree)

    if how == "shard_map":
        mapped = jax.shard_map(step, mesh=mesh_of(x=2), in_specs=(P(), P(), P("x")), out_specs=P())
        return jax.jit(lambda *run: mapped(*run[:2], run[2].reshape(-1, 4))), lambda run: run
    return (jax.pmap(step, "x") if how == "pmap" else jax.jit(jax.vmap(step, axis_name="x"))), each


@sweep("how", ["pmap", "shard_map", "vmap"])
def test_replicas(how):
    learner = single(ADAM, accumulate=3, loss_scale="dynamic")
    step, placed = on_replicas(how, learner)
    run, batches = placed((VARIABLES, learner.init(VARIABLES))), ROWS.reshape(6, 2, 2, 4)
    spoilt = np.stack([abs(ROWS[:2]), np.float32([[1, np.nan, 1, 1]] * 2)])
    for batch in (batches[0], spoilt, *batches[1:]):
        *run, _ = step(*run, batch)
    assert_close(run[0]["params"], placed(through(single(ADAM, accumulate=3), ROWS.reshape(6, 4, 4))[0]["params"]))


def exchanges(jaxpr, is_in_branch=False):
    """For each sum of a whole gradient over the replicas, whether it lies in a branch."""
    for equation in jaxpr.eqns:
        if equation.primitive.name.startswith("psum") and any(x.aval.shape == (4, 8) for x in equation.invars):
            yield is_in_branch
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from exchanges(inner, is_in_branch or equation.primitive.name == "cond")


@pytest.mark.slow
def test_replicas_that_each_hold_a_state_exchange_only_for_an_update(tmp_path):
    learner, batches = single(accumulate=2), abs(ROWS).reshape(6, 2, 2, 4)
    step, each = on_replicas("pmap", learner)
    run = each((VARIABLES, learner.init(VARIABLES)))
    assert set(exchanges(jax.make_jaxpr(step)(*run, batches[0]).jaxpr)) == {True}
    *run, _ = step(*run, batches[0])
    first = jax.tree.map(lambda x: np.asarray(x)[0], run)
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        with pytest.raises(learners.CheckpointError, match="only one replica"):
            checkpointer.save(*first)
        checkpointer.save(*run)
        restored = checkpointer.restore(run[0])
    assert_identical(step(*jax.device_get((restored.variables, restored.state)), batches[1]), step(*run, batches[1]))

    # A program that keeps only the first replica's results loses one group, and is told so.
    reasons = []
    for batch in batches[1:4]:
        *run, metrics = step(*each(first), batch)
        first, reasons = jax.tree.map(lambda x: np.asarray(x)[0], run), [*reasons, metrics["skip_reason"][0]]
    assert reasons == [learners.SkipReason.REPLICA, 0, 0]
    assert_close(first[0]["params"], through(single(), [batches[2:4].reshape(-1, 4)])[0]["params"])


@pytest.mark.parametrize(
    "config", [{"sam": True}, {"own": {"kfac": True}}, {"optimizer": {"name": "lbfgs"}}], ids=["sam", "kfac", "lbfgs"]
)
def test_what_needs_all_rows_at_once_is_refused(config):
    with pytest.raises(learners.ConfigError, match="needs all rows of an update in one call"):
        single(accumulate=2, **config)


@pytest.mark.slow
def test_the_command_line_counts_updates(command, tmp_path):
    train = "train lookahead accumulate=3 steps_per_epoch=null updates_per_epoch=7 --workdir run --log-every 1"
    train += " --task tests.training.test_streams:counted --steps"
    assert "Step 6: loss" in command(f"{train} 2")
    assert "Step 9: loss" in command(f"{train} 3")
    assert (tmp_path / "run/metrics.jsonl").read_text().count('"updated": 1') == 3


def test_dropped_calls_do_not_use_up_the_patience_for_spikes():
    learner = single(accumulate=2, skip={"spike": {"warmup_steps": 2, "patience": 2}})
    weights, metrics = updates(learner, [1] * 6 + [np.nan, np.nan, 99, np.nan, 99] + [99] * 4)
    assert metrics["consecutive_skips"][6:] == [1, 2, 0, 1, 1, 1, 2, 2, 0]
    assert weights[-5:] == [-3, -3, -3, -3, -102]


def test_a_hook_is_not_given_one_calls_aux_for_a_groups():
    learner, variables = single(accumulate=2), params(w=0)
    with pytest.raises(learners.ConfigError, match="a group's last call alone"):
        learner.step(
            lambda v, *_: learners.Loss(v["params"]["w"], aux={"n": jnp.ones(2)}),
            *(variables, learner.init(variables)),
            after_update=lambda variables, aux: {"params": {"w": aux["n"][0]}},
        )


@pytest.mark.slow
def test_a_reset_and_a_split_leave_the_others_groups_and_the_tally(tmp_path):
    learner, variables = single(accumulate=3), params(a=0, b=0)
    state = learner.init(variables)
    for _ in range(2):
        variables, state, _ = learner.update(variables, state, {"a": 1.0, "b": 1.0})
    last = {"a": 4.0, "b": 4.0}
    assert_close(
        learner.update(variables, learner.reset(variables, state, "main", select="a"), last)[0], params(a=-4 / 3, b=-2)
    )
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(variables, state)
    two = {"rules": [{"match": x, "learner": x} for x in "ab"], "learners": {x: {"optimizer": SGD} for x in "ab"}}
    split = learners.CompositeLearner(two | {"accumulate": 3})
    found, _, metrics = split.update(
        variables, learners.Checkpointer(tmp_path, split).restore(variables, migrate=True).state, last
    )
    assert_close([found, metrics["total_skips"]], [params(a=-2, b=-2), 0])
