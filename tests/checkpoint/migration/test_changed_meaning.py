"""Keys that leave every shape as it was, but change what the stored numbers mean."""

import jax
import numpy as np
import pytest

import learners
from tests.support.helpers import ADAM, assert_close, assert_identical, params, random_tree, run, single, sweep


def resumed(folder, old, new, variables, steps=3, **options):
    variables, state = run(old, variables, steps)
    with learners.Checkpointer(folder, old) as checkpointer:
        checkpointer.save(variables, state)
    return variables, state, learners.Checkpointer(folder, new).restore(variables, **options)


@sweep(("shape", "dtype"), [((4, 4), "float32"), ((4, 6), "float32"), ((4, 4, 4), "int8")])
def test_another_axis_for_the_same_stack_turns_nothing(shape, dtype, tmp_path):
    old, new = (single(ADAM, {"state_dtype": dtype}, stacks=[{"match": "layers", "axis": x}]) for x in (0, 1))
    variables, state, restored = resumed(tmp_path, old, new, {"params": {"layers": random_tree(w=shape)}})
    assert_identical(restored.variables, variables)
    assert_identical(learners.load_variables(tmp_path, variables, stacks=[{"match": "layers", "axis": 1}]), variables)
    ours, expected = run(new, variables, 1, restored.state, first=3), run(old, variables, 1, state, first=3)
    assert_close(ours[0], expected[0], 1e-2 if dtype == "int8" else 1e-6)


def soap(rows, columns):
    axes = {"reduction_axis": rows, "output_axis": columns}
    return single({"name": "soap", "learning_rate": 0.1, "muon_weight_dimension_numbers": axes})


@pytest.mark.slow
def test_soap_starts_afresh_on_other_axes(tmp_path):
    with pytest.raises(learners.CheckpointError, match="since its rows and columns lie along other axes"):
        resumed(tmp_path, soap(0, 1), soap(1, 0), {"params": random_tree(w=(4, 4))})
    like = {"params": random_tree(w=(4, 4))}
    assert not learners.Checkpointer(tmp_path, soap(-2, -1)).restore(like).report.changed
    restored = learners.Checkpointer(tmp_path, soap(1, 0)).restore(like, migrate=True)
    assert_close(run(soap(1, 0), restored.variables, 3, restored.state)[0], run(soap(1, 0), restored.variables, 3)[0])


def count_up(learner, variables, state, steps):
    """The weight is the number of the step."""
    return jax.lax.fori_loop(0, steps, lambda _, run: learner.update(*run, {"w": -1.0})[:2], (variables, state))


@sweep(("before", "after"), [(100, 10), (10, 100), (100, 1500)])
def test_swa_stays_the_mean_of_its_snapshots_under_another_period(before, after, tmp_path):
    old, new = (single(averages={"swa": {"decay": {"name": "uniform_average"}, "period": x}}) for x in (before, after))
    with learners.Checkpointer(tmp_path, old) as checkpointer:
        checkpointer.save(*count_up(old, params(w=0), old.init(params(w=0)), 1000))
    restored = learners.Checkpointer(tmp_path, new).restore(params(w=0))
    mean = new.eval_variables(*count_up(new, restored.variables, restored.state, 1000), average="swa")
    assert_close(mean, params(w=np.mean([t for t in range(1, 2001) if t % (before if t <= 1000 else after) == 0])))


def test_debias_turned_on_is_a_migration(tmp_path):
    old, new = (single(averages={"ema": {"decay": 0.5, "init": "zeros", "debias": x}}) for x in (False, True))
    with pytest.raises(learners.CheckpointError, match="`debias` cannot take the first value out"):
        resumed(tmp_path, old, new, params(w=0), steps=1)
    restored = learners.Checkpointer(tmp_path, new).restore(params(w=0), migrate=True)
    found = new.eval_variables(*count_up(new, params(w=0), restored.state, 2), average="ema")
    assert_close(found, params(w=(0.5 * 1 + 2) / 1.5))


@pytest.mark.slow
def test_another_axis_and_another_name_turn_nothing(tmp_path):
    old, new = (single(ADAM, stacks=[{"match": name, "axis": x}]) for name, x in (("layers", 0), ("blocks", 1)))
    variables, *_ = resumed(tmp_path, old, old, {"params": {"layers": random_tree(w=(3, 3))}})
    like = {"params": {"blocks": {"w": np.zeros((3, 3), np.float32)}}}
    restored = learners.Checkpointer(tmp_path, new).restore(like, migrate=True, rename={"layers(.*)": r"blocks\1"})
    assert_identical(restored.variables, {"params": {"blocks": variables["params"]["layers"]}})


@pytest.mark.slow
def test_snapshots_that_were_not_counted_go_by_the_stored_period(tmp_path):
    old, new = (single(averages={"swa": {"decay": {"name": "uniform_average"}, "period": x}}) for x in (100, 10))
    variables, state = count_up(old, params(w=0), old.init(params(w=0)), 1000)
    as_in_format_2 = state.replace(averages={"swa": state.averages["swa"]._replace(weight=np.float32(1))})
    with learners.Checkpointer(tmp_path, old) as checkpointer:
        checkpointer.save(variables, as_in_format_2)
    restored = learners.Checkpointer(tmp_path, new).restore(variables)
    assert_close(new.eval_variables(*count_up(new, variables, restored.state, 1000), average="swa"), params(w=1418.18))
    with pytest.raises(learners.ConfigError, match="Give `period` to the average alone"):
        single(averages={"swa": {"decay": {"name": "uniform_average", "period": 5}}})


RATE, TRACE = {"name": "scale_by_learning_rate", "learning_rate": 1e-3}, {"name": "trace", "decay": 0.9}
MOMENTUM = {"name": "sgd", "learning_rate": 1e-3, "momentum": 0.9}


@sweep(
    ("old", "new"),
    [(MOMENTUM, [RATE, TRACE]), ([RATE, TRACE], MOMENTUM), ([{"name": "scale_by_rms"}, MOMENTUM], MOMENTUM)],
)
def test_a_momentum_of_other_values_starts_afresh(old, new, tmp_path):
    with pytest.raises(learners.CheckpointError, match="the chain now scales its input differently"):
        resumed(tmp_path, single(old), single(new), params(w=0))
    restored = learners.Checkpointer(tmp_path, single(new)).restore(params(w=0), migrate=True)
    assert_close(single(new).update(params(w=0), restored.state, {"w": 1.0})[0], params(w=-1e-3), 1e-7)


def test_also_behind_a_second_factor(tmp_path):
    half = {"name": "scale", "step_size": 0.5}
    with pytest.raises(learners.CheckpointError, match="scales its input differently"):
        resumed(tmp_path, single([half, TRACE, RATE]), single([half, RATE, TRACE]), params(w=0))


def test_a_momentum_of_the_same_values_is_kept(tmp_path):
    new = single([{"name": "clip", "max_delta": 9}, TRACE, RATE])
    variables, state, restored = resumed(tmp_path, single(MOMENTUM), new, params(w=0))
    assert_close(run(new, variables, 1, restored.state)[0], run(single(MOMENTUM), variables, 1, state)[0], 1e-7)


def test_the_report_gives_the_reason_for_state_that_starts_in_a_new_cohort(tmp_path):
    scaled_adam = [{"name": "scale", "step_size": 2}, ADAM]
    rules = [{"match": "a", "learner": "main"}, {"learner": "other"}]
    old = single(rules=rules, learners={"main": {"optimizer": ADAM}, "other": {"optimizer": scaled_adam}})
    *_, restored = resumed(tmp_path, old, single(ADAM), params(a=[1], b=[1]), migrate=True)
    reason = "since the chain now scales its input differently"
    assert f"b: adam mu of learner 'main', {reason}" in restored.report.fresh
