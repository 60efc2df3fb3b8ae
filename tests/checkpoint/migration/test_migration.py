import random

import jax
import jax.numpy as jnp
import pytest

import learners
from learners.checkpoint.migration.matching import variable_slot
from learners.core.parts import describe
from learners.core.planning import state_spec
from tests.support.helpers import ADAM, SGD, assert_close, assert_identical, params, random_tree, run, single, sweep

TREE = params(a=[1, 2], b=[3, 4])
A_ALONE = [{"match": "b", "update": "none"}, {"learner": "main"}]


def routed(**owners):
    """A learner from `name=(pattern, optimizer)`."""
    return learners.CompositeLearner(
        {
            "rules": [{"match": pattern, "learner": name} for name, (pattern, _) in owners.items()],
            "learners": {name: {"optimizer": optimizer} for name, (_, optimizer) in owners.items()},
        }
    )


def carry(directory, trained, old, new, like=None, **options):
    """Saves under one learner and migrates to another, having checked that a strict restore refuses."""
    with learners.Checkpointer(directory, old) as checkpointer:
        checkpointer.save(*trained)
    like = trained[0] if like is None else like
    with pytest.raises(learners.CheckpointError):
        learners.Checkpointer(directory, new).restore(like)
    return learners.Checkpointer(directory, new).restore(like, migrate=True, **options)


def test_an_unfrozen_leaf_takes_its_first_steps(tmp_path):
    old, new, ones = single(ADAM, rules=A_ALONE), single(ADAM), {"a": jnp.ones(2), "b": jnp.ones(2)}
    trained = jax.lax.fori_loop(0, 10_000, lambda _, c: old.update(*c, ones)[:2], (TREE, old.init(TREE)))
    restored = carry(tmp_path, trained, old, new)
    with pytest.raises(learners.CheckpointError, match=r"(?s)migrate=True.*b: adam mu of learner 'main'"):
        learners.Checkpointer(tmp_path, new).restore(TREE)
    assert "a: adam nu of learner 'main'" in restored.report.kept
    variables, state, _ = new.update(restored.variables, restored.state, ones)
    assert_close(variables["params"]["b"], jnp.array([2.9, 3.9]))
    assert_identical(variables["params"]["a"], old.update(*trained, ones)[0]["params"]["a"])

    with learners.Checkpointer(tmp_path, new) as checkpointer:  # cohorts last, and need no further migration
        checkpointer.save(variables, state)
        again = checkpointer.restore(TREE)
    assert_identical(run(new, again.variables, 2, again.state), run(new, variables, 2, state))


def test_a_clip_in_the_chain_still_spans_all_cohorts(tmp_path):
    chain = [{"name": "clip_by_global_norm", "max_norm": 1}, {"name": "ema", "decay": 0}, SGD]
    old, new, tree = single(chain, rules=A_ALONE), single(chain), params(a=0, b=0)
    restored = carry(tmp_path, old.update(tree, old.init(tree), {"a": 0.0})[:2], old, new)
    assert len(restored.state.plan.cohorts) == 1
    assert_close(new.update(restored.variables, restored.state, {"a": 3.0, "b": 4.0})[0], params(a=-0.6, b=-0.8))


DECAYING = ADAM | {
    "learning_rate": {"name": "linear_schedule", "init_value": 0.1, "end_value": 0, "transition_steps": 9}
}
WHOLE, SPLIT = routed(main=(".*", DECAYING)), routed(x=("a", DECAYING), y=("b", DECAYING))


@sweep(("old", "new"), [(WHOLE, routed(other=(".*", DECAYING))), (WHOLE, SPLIT), (SPLIT, WHOLE)])
def test_renaming_splitting_and_merging_learners_changes_no_step(tmp_path, old, new):
    restored = carry(tmp_path, run(old, TREE, 3), old, new)
    assert (restored.report.fresh, restored.state.plan.cohorts) == ([], ())
    buffers = [x.unsafe_buffer_pointer() for x in jax.tree.leaves(restored.state)]
    assert len({*buffers}) == len(buffers)
    assert_close(run(new, restored.variables, 3, restored.state, first=3)[0], run(old, TREE, 6)[0], 1e-6)


@pytest.mark.parametrize("name", ["lion", "adabelief", "adamax"])
def test_another_algorithm_never_gets_adams_state(tmp_path, name):
    new = single(ADAM | {"name": name})
    restored = carry(tmp_path, run(single(ADAM), TREE, 3), single(ADAM), new)
    assert_identical(restored.state.learners["main"].optimizer, new.init(TREE).learners["main"].optimizer)
    assert "a: adam mu of learner 'main'" in restored.report.dropped


def test_new_copies_start_from_the_restored_weights(tmp_path):
    new = single(ADAM, {"lookahead": True}, averages={"ema": {"decay": 0.9, "init": "zeros"}})
    trained = run(single(ADAM), TREE, 3)
    restored = carry(tmp_path, trained, single(ADAM), new, like=TREE)
    for average in (None, "ema"):
        assert_identical(new.eval_variables(TREE, restored.state, average=average), trained[0])
    assert restored.state.averages["ema"].clock == 3


def test_paths_renamed_added_removed_and_resized(tmp_path):
    learner = single(ADAM, averages={"ema": {"decay": 0.9}})
    variables, state = run(learner, params(old_1=[1, 2], gone=1, head=[1, 2]), 3)
    like = params(new_1=[0, 0], added=7, head=[5, 5, 5])
    restored = carry(
        tmp_path, (variables, state), learner, learner, like, rename={r"old_(\d)": r"new_\1", "head": None}
    )
    assert_identical(restored.variables, {"params": like["params"] | {"new_1": variables["params"]["old_1"]}})
    assert_identical(
        restored.state.averages["ema"].copies["params"]["new_1"], state.averages["ema"].copies["params"]["old_1"]
    )
    assert {"gone", "head"} <= {*restored.report.dropped}
    assert "new_1, renamed from old_1" in restored.report.moved
    for rename, message in (({"nothing": "x"}, "matches no"), ({"old_1|gone": "x"}, "both"), ({"(": "x"}, "not valid")):
        with pytest.raises(learners.CheckpointError, match=message):
            learners.Checkpointer(tmp_path, learner).restore(like, migrate=True, rename=rename)
    with pytest.raises(learners.CheckpointError, match="only has a new name, also pass `rename`"):
        learners.Checkpointer(tmp_path, learner).restore(params(new_1=[0, 0], gone=1, head=[1, 2]))
    with pytest.raises(learners.CheckpointError, match="Dropped") as refusal:
        learners.Checkpointer(tmp_path, single({"name": "lion", "learning_rate": 0.1})).restore(variables)
    assert "`rename`" not in str(refusal.value)


def test_a_change_of_precision_keeps_the_precise_weights(tmp_path):
    old, new = single(ADAM), single(ADAM, {"master_weights": True})
    trained = run(old, TREE, 3)
    half = carry(tmp_path / "down", trained, old, new, jax.tree.map(jnp.bfloat16, TREE))
    full = carry(tmp_path / "up", (half.variables, half.state), new, old, TREE)
    assert_identical((full.variables, full.state), trained)


@pytest.mark.parametrize(
    "optimizer", [{"name": "prodigy"}, {"name": "lbfgs", "linesearch": None, "learning_rate": 0.1}]
)
def test_optimizers_that_couple_their_leaves_refuse_new_ones(tmp_path, optimizer):
    old = single(optimizer, rules=A_ALONE)
    with pytest.raises(learners.CheckpointError, match="couples its leaves.*learner of their own"):
        carry(tmp_path, run(old, TREE, 2), old, single(optimizer))
    assert not learners.Checkpointer(tmp_path, old).restore(TREE).report.changed


def test_learners_with_different_clocks_merge_only_under_one_of_their_names(tmp_path):
    trained = run(SPLIT, TREE, 2, only="x")
    with pytest.raises(learners.CheckpointError, match="clocks differ"):
        carry(tmp_path, trained, SPLIT, WHOLE)
    assert carry(tmp_path, trained, SPLIT, routed(x=(".*", DECAYING))).state.learners["x"].clock == 2


def random_run(rng):
    names = rng.sample(["a", "b/c", "b/d", "e/0", "e/1", "f"], 4)
    optimizers = [
        ADAM,
        ADAM | {"name": "adamw"},
        ADAM | {"name": "lion"},
        SGD | {"momentum": 0.5},
        ADAM | {"name": "sm3"},
    ]
    owners = {name: rng.choice(["x", "y", None]) for name in names} | {names[0]: "x"}
    config = {
        "rules": [{"match": n, **({"learner": owner} if owner else {"update": "none"})} for n, owner in owners.items()],
        "learners": {
            owner: {"optimizer": rng.choice(optimizers[:2] * 2 + optimizers), "lookahead": rng.random() < 0.5}
            for owner in sorted({*owners.values()} - {None})
        },
        "averages": {name: {"decay": 0.5} for name in ("p", "q") if rng.random() < 0.6},
    }
    return learners.CompositeLearner(config), {
        "params": random_tree(rng.randrange(99), **{n: (len(n), 2) for n in names})
    }


def by_meaning(variables, state):
    arrays = {describe(variable_slot(state.plan, ("params", path))): x for path, x in variables["params"].items()}
    return arrays | {
        describe(e.slot): x for e, x in zip(state_spec.of(state.plan).entries, jax.tree.leaves(state), strict=True)
    }


@sweep("seed", range(10), quick=range(3))
def test_what_the_report_calls_kept_is_bit_identical(tmp_path, seed):
    rng = random.Random(seed)
    (old, variables), (new, like) = random_run(rng), random_run(rng)
    trained = run(old, variables, 3)
    restored = carry(tmp_path, trained, old, new, like)
    before, after, report = by_meaning(*trained), by_meaning(restored.variables, restored.state), restored.report
    assert len(report.kept) + len(report.moved) + len(report.fresh) == len(after)
    assert {*report.dropped} <= before.keys()
    for name in report.kept:
        assert_identical(after[name], before[name])
    assert run(new, restored.variables, 1, restored.state)[1].applied == 4


def test_a_new_leaf_joins_an_optimizer_without_a_count_and_a_running_average(tmp_path):
    learner = single(SGD | {"momentum": 0.9}, averages={"ema": {"decay": 0.9, "init": "zeros", "debias": True}})
    trained = run(learner, params(a=1), 3)
    restored = carry(tmp_path, trained, learner, learner, params(a=0, b=7))
    variables, state, _ = learner.update(restored.variables, restored.state, {"a": 0.0, "b": 0.0})
    assert_identical(variables["params"]["a"], learner.update(*trained, {"a": 0.0})[0]["params"]["a"])
    assert learner.eval_variables(variables, state, average="ema")["params"]["b"] == 7


def test_the_report_says_that_a_new_learners_schedules_go_on(tmp_path):
    own = {"main": {"optimizer": ADAM}, "late": {"optimizer": ADAM}}
    frozen = single(ADAM, rules=[{"match": "b", "update": "none"}, {"learner": "main"}])
    unfrozen = learners.CompositeLearner(
        {"rules": [{"match": "b", "learner": "late"}, {"learner": "main"}], "learners": own}
    )
    restored = carry(tmp_path, run(frozen, params(a=1, b=2), 3), frozen, unfrozen)
    assert restored.state.learners["late"].clock == 3
    assert any(line.startswith("clock of learner 'late', at the run's count") for line in restored.report.fresh)
