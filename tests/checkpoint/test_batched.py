"""What reinforcement learning saves: many seeds under `vmap`, a step of its own, and arrays in `extra`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import jax_utils, nnx
from jax.sharding import PartitionSpec as P

import learners
from tests.support.helpers import (
    ADAM,
    assert_close,
    assert_identical,
    both_meshes,
    is_split_as,
    mesh_of,
    put,
    single,
    sweep,
)
from tests.support.models import LinenNet, NnxNet, X, linen_loss, nnx_loss
from tests.support.places import LEARNER, LIKE, at

RICH = {"own": {"lookahead": {"period": 2}}, "averages": {"ema": {"decay": 0.5}}}


def seeds(*batch):
    return {"params": {"w": jax.random.normal(jax.random.key(0), (*batch, 4, 2))}}


def over(batch, function):
    for _ in batch:
        function = jax.vmap(function)
    return function


def trained(learner, batch, variables, state, steps=3):
    step = jax.jit(over(batch, lambda v, s: learner.step(lambda v, *_: jnp.sum(v["params"]["w"] ** 2), v, s)[:2]))
    for _ in range(steps):
        variables, state = step(variables, state)
    return variables, state


@sweep("batch", [(4,), (1,), (2, 3)])
def test_a_batched_state_is_saved_and_restored_whole(tmp_path, batch):
    learner, variables = single(ADAM, **RICH), seeds(*batch)
    saved = trained(learner, batch, variables, over(batch, learner.init)(variables))
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(*saved)
        restored = checkpointer.restore(jax.eval_shape(lambda: variables))
        with pytest.raises(learners.CheckpointError, match=r"batched.* but w has the shape \[5, 4, 2\]"):
            checkpointer.restore(seeds(5))
    assert (restored.step, jax.tree.structure(restored.state)) == (3, jax.tree.structure(saved[1]))
    assert_identical(trained(learner, batch, restored.variables, restored.state), trained(learner, batch, *saved))
    assert_identical(
        learners.load_variables(tmp_path, variables, slow=True), over(batch, learner.eval_variables)(*saved)
    )


@pytest.mark.slow
def test_a_batched_migration_equals_each_members_own(tmp_path):
    rules = [{"match": "shared", "update": "none"}, {"learner": "main"}]
    old, new, shared = single(ADAM, rules=rules), single(ADAM, **RICH), {"shared": jnp.ones(3)}

    def whole(variables):
        return {"params": variables["params"] | shared}

    def migrated(name, variables, state):
        with learners.Checkpointer(tmp_path / name, old, frozen="once") as checkpointer:
            checkpointer.save(whole(variables), state, step=0)
        return learners.Checkpointer(tmp_path / name, new).restore(whole(variables), migrate=True).state

    variables = seeds(2)
    state = jax.vmap(lambda v: old.update(whole(v), old.init(whole(v)), v["params"])[1])(variables)
    together = migrated("all", variables, state)
    for index in range(2):
        member = jax.tree.map(lambda x, index=index: x[index], (variables, state, together))
        assert_identical(member[2], migrated(str(index), *member[:2]))


def test_a_shared_variable_can_be_renamed(tmp_path):
    learner = single(rules=[{"match": "w", "learner": "main"}, {"update": "none"}])
    old, new = ({name: jnp.arange(3.0)} for name in ("old", "new"))
    state = jax.vmap(lambda own: learner.init({"params": own | old}))(seeds(2)["params"])
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save({"params": seeds(2)["params"] | old}, state)
        like = {"params": seeds(2)["params"] | new}
        restored = checkpointer.restore(jax.eval_shape(lambda: like), migrate=True, rename={"old": "new"})
    assert_identical(restored.variables, like)


@pytest.mark.slow
@both_meshes
def test_members_that_lie_on_their_own_devices_go_back_there(tmp_path, kind):
    learner, variables = single(ADAM), put(seeds(4), mesh_of(kind, seed=4), P("seed"))
    saved = trained(learner, [4], variables, jax.vmap(learner.init)(variables))
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(*saved)
        restored = checkpointer.restore(variables)
    assert all(is_split_as(x, P("seed")) for x in jax.tree.leaves((restored.variables, restored.state)))
    assert_close(trained(learner, [4], restored.variables, restored.state), trained(learner, [4], *saved))


@pytest.mark.slow
def test_batched_train_states_and_nnx_models(tmp_path):
    learner = single(ADAM)

    def create(key):
        return learners.TrainState.create(apply_fn=None, variables=LinenNet().init(key, X), learner=learner)

    keys = jax.random.split(jax.random.key(0), 3)
    mapped = jax.jit(jax.vmap(lambda ts: ts.train_step(linen_loss, X)))
    replicated = jax.pmap(lambda ts: ts.train_step(linen_loss, X, axis_name="i"), "i")
    fresh = {mapped: jax.vmap(create)(keys), replicated: jax_utils.replicate(create(keys[0]))}
    for index, (step, ts) in enumerate(fresh.items()):
        with learners.Checkpointer(tmp_path / str(index), learner) as checkpointer:
            checkpointer.save(step(ts))
            assert_identical(step(checkpointer.restore(ts).train_state), step(step(ts)))

    @nnx.vmap
    def make(key):
        model = NnxNet()
        model = jax.tree.map(lambda x: x + jax.random.uniform(key) if x.dtype == jnp.float32 else x, model)
        return model, learners.Optimizer(model, learner)

    step = nnx.vmap(lambda model, optimizer: optimizer.train_step(model, nnx_loss, X))
    pair, again = make(keys), make(keys[::-1])
    step(*pair)
    with learners.Checkpointer(tmp_path / "nnx", learner) as checkpointer:
        checkpointer.save(*pair)
        checkpointer.restore(again[0], optimizer=again[1])
    assert_identical((step(*again), nnx.state(again)), (step(*pair), nnx.state(pair)))


def test_a_step_number_of_ones_own(tmp_path):
    variables, state = jax.tree.map(lambda *xs: jnp.stack(xs), at(1), at(2))
    with learners.Checkpointer(tmp_path, LEARNER) as checkpointer:
        with pytest.raises(learners.CheckpointError, match="at steps 1 to 2. Pass `step=`"):
            checkpointer.save(variables, state)
        with pytest.raises(learners.CheckpointError, match="cannot run under `jit` or `vmap`"):
            jax.vmap(checkpointer.save)(variables, state)
        checkpointer.save(variables, state, step=np.int64(10**10))
        restored = checkpointer.restore(variables)
    assert (restored.step, restored.state.step.tolist()) == (10**10, [1, 2])


def test_extra_keeps_arrays_and_keys_exactly(place):
    mesh, buffer = mesh_of(x=2), np.arange(6).reshape(2, 3) / 7
    arrays = {
        "buffer": buffer.copy(),
        "frames": np.array([2**40], np.int64),
        "strided": np.arange(8, dtype=np.uint8)[::2],
        "none": np.zeros((0, 2), bool),
        "keys": [jax.random.key(1), jax.random.split(jax.random.key(2, impl="rbg")), jax.random.PRNGKey(3)],
        "split": put(jnp.ones((4, 2), jnp.bfloat16), mesh, P("x")),
    }
    given = arrays | {"buffer": buffer, "frames": arrays["frames"].astype(">i8")}
    with learners.Checkpointer(place, LEARNER) as checkpointer:
        checkpointer.save(*at(1), extra={"arrays": given, "episode": jnp.int32(5), "x": (None,)})
        buffer += 1  # while it is being written
        extra = checkpointer.restore(put(LIKE, mesh, P())).extra
        assert_identical(extra.pop("arrays")["split"], checkpointer.restore(LIKE).extra["arrays"]["split"])
        found = checkpointer.restore(put(LIKE, mesh, P())).extra["arrays"]
        checkpointer.save(*at(2), extra=jax.random.key(4))
        assert checkpointer.restore(LIKE).extra == jax.random.key(4)
    assert (extra, type(extra["episode"])) == ({"episode": 5, "x": (None,)}, int)
    assert_identical(found, arrays)
    assert jax.tree.map(lambda x: (type(x), x.dtype), found) == jax.tree.map(lambda x: (type(x), x.dtype), arrays)
    assert (is_split_as(found["split"], P("x")), found["buffer"].flags.writeable) == (True, True)


@pytest.mark.parametrize("large", [np.array([2**40 + 1, 3]), np.uint64(2**32), 2**31])
def test_a_field_that_would_wrap_around_is_refused(large, tmp_path):
    class Runner(learners.TrainState):
        frames: np.ndarray

    ts = Runner.create(apply_fn=None, variables={"params": {"w": jnp.ones(2)}}, learner=single(), frames=large)
    with learners.Checkpointer(tmp_path, ts.learner) as checkpointer:
        with pytest.raises(learners.CheckpointError, match=r"frames holds integers that do not fit.*`extra=`"):
            checkpointer.save(ts)
        small = ts.replace(frames=np.array([2**31 - 1, -3]))
        checkpointer.save(small)
        assert checkpointer.restore(small).train_state.frames.tolist() == [2**31 - 1, -3]
