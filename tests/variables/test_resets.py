import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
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
    random_tree,
    run,
    single,
    sweep,
)
from tests.support.models import NnxNet, X, as_linen, nnx_loss
from tests.support.twins import FROZEN, config, stack_all, train, unrolled, with_stacks

TARGET = {"target": {"decay": 0.9}}
VARIABLES = {"params": random_tree(body=(3,), head=(2,))}


def test_a_plasticity_reset_reaches_the_target_network():
    learner = single(ADAM, averages=TARGET)
    variables, old = run(learner, VARIABLES, 3)
    variables["params"]["head"] = jnp.ones(2)
    new = jax.jit(lambda v, s: learner.reset(v, s, ["main", "target"], select="head"))(variables, old)
    copies = old.averages["target"].copies["params"] | {"head": jnp.ones(2)}
    assert_identical(new.averages["target"], old.averages["target"]._replace(copies={"params": copies}))


def test_an_average_starts_afresh_as_a_copy():
    learner = single(averages={"swa": {"decay": {"name": "uniform_average"}, "init": "zeros"}})
    variables, old = run(learner, VARIABLES, 3)
    state = learner.reset(variables, old, "swa")
    assert_identical(
        (learner.eval_variables(variables, state, average="swa"), state.learners), (variables, old.learners)
    )
    variables, state = run(learner, variables, 1, state)
    assert_identical(learner.eval_variables(variables, state, average="swa"), variables)


def test_an_average_becomes_the_live_the_master_and_the_slow_weights():
    learner = single(ADAM, {"master_weights": True, "lookahead": True, "offload": True}, averages=TARGET)
    variables, old = run(learner, optax.tree.cast(VARIABLES, jnp.bfloat16), 3)
    found, state = learner.reset(variables, old, (), weights_from="target")
    assert_identical(found, learner.eval_variables(variables, old, average="target"))
    own, copies = state.learners["main"], old.averages["target"].copies["params"]
    assert_identical([own.master, own.slow, own.optimizer], [copies, copies, old.learners["main"].optimizer])
    assert own.master["head"].sharding.memory_kind == "pinned_host"


@pytest.mark.slow
@both_meshes
def test_single_layers_of_a_split_stack(kind):
    learner = with_stacks(config(own={"offload": True}, rules=[FROZEN], averages=TARGET))
    specs = {"params": {"layers": {"kernel": P(None, "x"), "scale": P()}, "head": P()}}
    variables, old, _ = train(learner, put(stack_all(unrolled()), mesh_of(kind, x=2), specs), 2, axis=0)
    found, state = learner.reset(
        variables, old, "main", select={"match": "layers/2/.*", "ndim": 2}, weights_from="target"
    )

    expected = jax.tree.map(np.array, variables)
    target = learner.eval_variables(variables, old, average="target")
    expected["params"]["layers"]["kernel"][2] = np.asarray(target["params"]["layers"]["kernel"])[2]
    assert_identical(found, expected)
    before = old.learners["main"].optimizer[0][0].mu["layers"]["{1..3}"]["kernel"]
    others, picked = (x.inner_state[0].mu["layers"] for x in state.learners["main"].optimizer[0].inner_states.values())
    after = [others["{1..1}"]["kernel"], picked["{2..2}"]["kernel"], others["{3..3}"]["kernel"]]
    assert np.array_equal(np.concatenate(after), np.asarray(before) * np.float32([1, 0, 1])[:, None, None])
    assert all(is_split_as(x, P(None, "x")) and x.sharding.memory_kind == "pinned_host" for x in after)


def test_an_nnx_model_takes_its_average_in_place():
    model = NnxNet()
    optimizer = learners.Optimizer(model, single(averages=TARGET))
    optimizer.train_step(model, nnx_loss, X)
    expected = as_linen(optimizer.eval_model(model, average="target"))
    optimizer.reset(model, "main", weights_from="target")
    assert_identical(as_linen(model), expected)


@pytest.mark.parametrize(
    ("names", "keywords", "message"),
    [
        ("targte", {}, "Did you mean 'target'"),
        ((), {"weights_from": "ema"}, "there is no average 'ema'"),
        ("target", {"select": "hed"}, "'hed' matches no leaf of target"),
        ("target", {"select": {"mach": "head"}}, "Did you mean 'match'"),
        ("target", {"select": "("}, "not a valid regex"),
        ("main", {"select": "head"}, "prodigy couples its leaves"),
    ],
)
def test_mistakes_name_their_cause(names, keywords, message):
    learner = single({"name": "prodigy"}, averages=TARGET)
    with pytest.raises(learners.ConfigError, match=message):
        learner.reset(VARIABLES, learner.init(VARIABLES), names, **keywords)


def test_an_optimizer_that_would_lead_the_weights_back_is_reset_with_them():
    learner = single({"name": "cocob"}, averages={"target": {"decay": 1}})
    variables, state = run(learner, VARIABLES, 3)
    with pytest.raises(learners.ConfigError, match="Reset learner 'main' in the same call"):
        learner.reset(variables, state, (), weights_from="target")
    variables, state = learner.reset(variables, state, "main", weights_from="target")
    assert_identical(learner.update(variables, state, jax.tree.map(jnp.zeros_like, variables["params"]))[0], VARIABLES)


@sweep(
    "optimizer", [ADAM, {"name": "lamb", "learning_rate": 0.1}, {"name": "schedule_free_adamw"}], quick=[ADAM], ids=str
)
def test_the_selected_leaves_go_on_as_under_a_new_optimizer(optimizer, tmp_path):
    learner = single(optimizer)
    variables, old = run(learner, VARIABLES, 5)
    state = jax.jit(lambda v, s: learner.reset(v, s, "main", select="head"))(variables, old)
    unbroken, fresh, found = (run(learner, variables, 4, each, first=5) for each in (old, None, state))
    assert_close(found[0]["params"], {"body": unbroken[0]["params"]["body"], "head": fresh[0]["params"]["head"]})
    assert jax.tree.structure(learner.reset(*found, "main", select="head")) == jax.tree.structure(state)
    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(*found)
        restored = checkpointer.restore(VARIABLES)
    assert_identical(run(learner, restored.variables, 2, restored.state)[0], run(learner, found[0], 2, found[1])[0])


@pytest.mark.slow
@sweep("own", [{}, {"state_dtype": "int8", "rounding": "nearest"}], quick=[{}], ids=str)
def test_resets_of_layers_equal_those_of_the_unrolled_model(own):
    recipe, ends = config(own=own, rules=[FROZEN], averages=TARGET), []
    for learner, axis in ((learners.CompositeLearner(recipe), None), (with_stacks(recipe, 1), 1)):
        variables, state = unrolled() if axis is None else stack_all(unrolled(), 1), None
        for select in ("layers/[23]/.*", "layers/[12]/kernel"):
            variables, state, _ = train(learner, variables, 2, state, axis=axis)
            state = learner.reset(variables, state, ["main", "target"], select=select)
        variables, state, _ = train(learner, variables, 2, state, axis=axis)
        ends.append([variables, learner.eval_variables(variables, state, average="target")])
    assert_close(ends[1], [stack_all(each, 1) for each in ends[0]])


def test_a_learner_with_lookahead_is_reset_only_as_a_whole():
    learner = single(ADAM, {"lookahead": True})
    with pytest.raises(learners.ConfigError, match="share the period of `lookahead`"):
        learner.reset(VARIABLES, learner.init(VARIABLES), "main", select="head")
