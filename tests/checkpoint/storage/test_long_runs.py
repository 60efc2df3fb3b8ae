"""Rollbacks, retention and frozen weights."""

import jax
import jax.numpy as jnp
import pytest

import learners
from learners.checkpoint import validation
from tests.support.helpers import assert_identical, params, run, single, sweep
from tests.support.places import LEARNER, LIKE, at, in_the_bucket, save, w_of


def test_a_rollback_sets_later_steps_aside_and_a_restart_resumes_the_new_line(place, caplog):
    save(place, 10, 20, 30)
    (place / "20/notes.txt").write(b"It moves with its step.")
    old = {step: (place / step).files() for step in (20, 30)}
    with learners.Checkpointer(place, LEARNER) as checkpointer:
        checkpointer.restore(LIKE, 10)
        assert checkpointer.steps == [10, 20, 30]  # looking changes nothing
        checkpointer.save(*at(15))
    with learners.Checkpointer(place, LEARNER, keep=2) as checkpointer:
        assert checkpointer.restore(LIKE).step == 15
        checkpointer.save(*at(20, value=-1))
    assert (place.names(), w_of(place)) == (["15", "20", "20.rolled-back", "30.rolled-back"], -1)
    assert "back to step 10. Set aside: 20.rolled-back, 30.rolled-back" in caplog.text
    assert old == {step: (place / f"{step}.rolled-back").files() for step in old}


@sweep(("step", "expected"), [(10, [10]), (20, [10, 20]), (25, [10, 25])])
def test_a_rollback_whatever_the_next_step_and_then_another(place, step, expected):
    save(place, 10, 20, 30)
    with learners.Checkpointer(place, LEARNER) as checkpointer:
        checkpointer.restore(LIKE, 10)
        checkpointer.save(*at(step))
        assert checkpointer.steps == expected
        checkpointer.save(*at(step + 10))
        checkpointer.restore(LIKE, 10)
        checkpointer.save(*at(11))
        assert checkpointer.steps == [10, 11]
    assert len([name for name in place.names() if "rolled-back" in name]) == 2 + len(expected)


def test_a_look_at_an_old_step_sets_nothing_aside(tmp_path):
    save(tmp_path, 10, 20, 30)
    with learners.Checkpointer(tmp_path, LEARNER) as trainer:
        trainer.restore(LIKE, 10)
        with pytest.raises(learners.CheckpointError, match="never overwritten"):
            trainer.save(*at(10, value=0))
        trainer.save(*at(30))
        trainer.save(*at(40))
        assert trainer.steps == [10, 20, 30, 40]
        with pytest.raises(learners.CheckpointError, match=r"later steps \(20, 30, 40\).*`rollback`"):
            trainer.save(*at(15))


def test_another_checkpointers_restore_is_no_leave_to_roll_back(tmp_path):
    save(tmp_path, 10, 20, 30)
    learners.Checkpointer(tmp_path, LEARNER).restore(LIKE, 10)
    with pytest.raises(learners.CheckpointError, match="`rollback`"):
        save(tmp_path, 15)
    assert save(tmp_path) == [10, 20, 30]


def test_rollback_acts_at_once(place):
    save(place, 10, 20, 30)
    with learners.Checkpointer(place, LEARNER) as checkpointer:
        with pytest.raises(learners.CheckpointError, match="no step 15, only: 30, 20, 10"):
            checkpointer.rollback(15)
        assert checkpointer.rollback(30) == []
        assert checkpointer.rollback(10) == ["20.rolled-back", "30.rolled-back"]
    assert (w_of(place), save(place, 40)) == (10, [10, 40])


def test_a_rename_is_applied_once(tmp_path):
    learner, renames = single(), {"head": None, "old": "body"}

    def restart(like):
        with learners.Checkpointer(tmp_path, learner) as checkpointer:
            restored = checkpointer.restore(like, migrate=True, rename=renames)
            checkpointer.save(*run(learner, restored.variables, 1, restored.state))
        return restored.variables

    with learners.Checkpointer(tmp_path, learner) as checkpointer:
        checkpointer.save(params(old=1, head=2), learner.init(params(old=1, head=2)))
    assert_identical(restart(params(body=0, head=0)), params(body=1, head=0))
    for _ in range(2):
        trained = learners.load_variables(tmp_path, params(body=0, head=0))
        with pytest.warns(UserWarning, match="rename: 'head' was applied before"):
            assert_identical(restart(params(body=0, head=0)), trained)
    del renames["old"]
    assert_identical(restart(params(body=0, head=[7, 7]))["params"]["head"], jnp.full(2, 7.0))  # a third head


@pytest.mark.slow
@pytest.mark.parametrize(("best", "expected"), [("loss", 3), ("min:loss", 3), ("max:loss", 5)])
def test_the_last_the_milestones_and_the_best_stay(place, best, expected):
    losses = {1: float("nan"), 2: None, 3: jnp.float32(1), 4: 2, 5: 9, 6: 1, 7: float("-inf"), 8: 3, 9: 4}
    for steps in ((1, 2, 3, 4), (5, 6, 7, 8, 9)):
        with learners.Checkpointer(place, LEARNER, keep=1, keep_every=4, keep_best=best) as checkpointer:
            for step in steps:
                checkpointer.save(*at(step), metrics=losses[step] and {"loss": losses[step]})
    assert (checkpointer.best_step, checkpointer.steps) == (expected, sorted([expected, 4, 8, 9]))
    for step in (10, 11):  # later runs that do not name it
        assert save(place, step, keep=1) == sorted([expected, 4, 8, step])
    assert learners.Checkpointer(place, LEARNER).best_step == expected


def test_metrics_can_follow_a_save_and_a_rollback_forgets_the_best(place):
    with learners.Checkpointer(place, LEARNER, keep=1, keep_best="eval/loss") as checkpointer:
        checkpointer.save(*at(1))
        assert checkpointer.best_step is None
        checkpointer.save(*at(1), metrics={"eval/loss": 2})
        checkpointer.save(*at(2), metrics={"loss": 0})
        assert (checkpointer.best_step, checkpointer.steps) == (1, [1, 2])
        checkpointer.save(*at(3), metrics={"eval/loss": 3})
        checkpointer.save(*at(3), metrics={"eval/loss": 1})
        assert checkpointer.best_step == 3
        checkpointer.restore(LIKE, 1)
        checkpointer.save(*at(2), metrics={"eval/loss": 5})
        assert checkpointer.best_step == 1


def test_old_steps_can_be_scored(tmp_path):
    save(tmp_path, 1, 2, 3)
    with learners.Checkpointer(tmp_path, LEARNER, keep_best="loss") as checkpointer:
        for step in checkpointer.steps:
            restored = checkpointer.restore(LIKE, step)
            checkpointer.save(restored.variables, restored.state, metrics={"loss": abs(step - 2)})
    assert (checkpointer.best_step, checkpointer.steps) == (2, [1, 2, 3])


def test_a_metric_that_no_step_has_is_reported(tmp_path):
    with learners.Checkpointer(tmp_path, LEARNER, keep=1, keep_best="eval/loss") as checkpointer:
        for step in (1, 2):
            checkpointer.save(*at(step), metrics={"loss": 1})
        with pytest.warns(RuntimeWarning, match="none has `keep_best`'s metric 'eval/loss'. Did you mean 'loss'"):
            checkpointer.wait()
        assert checkpointer.steps == [1, 2]


def test_a_step_without_a_manifest_holds_on_to_earlier_frozen_weights_only(place):
    save(place, 1, frozen="once")
    (place / "1/manifest/metadata").write(b"")
    with learners.Checkpointer(place, LEARNER, keep=1, frozen="once") as checkpointer:
        for step in (2, 3):
            checkpointer.save(*at(step, base=jnp.full(4096, float(step))))
    assert place.names() == ["1", "3", "frozen-1", "frozen-3"]


def test_frozen_weights_are_stored_once_and_stay_while_a_step_needs_them(place):
    def size(folder):
        return sum(len(data) for name, data in (place / folder).files().items() if "/d/" in name)

    other = jnp.cos(jnp.arange(4096.0))
    save(place, 1, 2, keep=2, frozen="once")
    save(place, 3, keep=2, frozen="once")
    assert (place.names(), size("3") < size("frozen-1") / 3) == (["2", "3", "frozen-1"], True)
    with learners.Checkpointer(place, LEARNER, keep=2, frozen="once") as checkpointer:
        checkpointer.save(*at(4, base=other))  # the user has changed them
        assert_identical(checkpointer.restore(LIKE, 3).variables, at(3)[0])
        assert_identical(checkpointer.restore(LIKE).variables, at(4, base=other)[0])
        checkpointer.save(*at(5, base=other))
    assert place.names() == ["4", "5", "frozen-4"]
    with learners.Checkpointer(place, LEARNER, keep=1) as checkpointer:
        checkpointer.rollback(4)
        checkpointer.save(*at(6))
    assert place.names() == ["5.rolled-back", "6", "frozen-4"]


def test_no_new_step_refers_to_frozen_weights_that_have_been_damaged(place):
    with learners.Checkpointer(place, LEARNER, keep=1, frozen="once") as checkpointer:
        checkpointer.save(*at(1))
        checkpointer.wait()
        path = (place / "frozen-1").largest_file()
        path.write(path.read()[:100])
        with pytest.raises(learners.CheckpointError, match="1 needs .*frozen-1, which is damaged"):
            checkpointer.restore(LIKE)
        checkpointer.save(*at(2))
        assert_identical(checkpointer.restore(LIKE).variables, at(2)[0])
    assert place.names() == ["2", "frozen-2"]


def test_shared_weights_can_be_unfrozen(tmp_path):
    save(tmp_path, 1, frozen="once")
    zeros = jax.tree.map(jnp.zeros_like, LIKE)
    learner = single(averages={"ema": {"decay": 0.5}})
    with learners.Checkpointer(tmp_path, learner, keep=1, frozen="once") as checkpointer:
        restored = checkpointer.restore(zeros, migrate=True)
        checkpointer.save(restored.variables, restored.state, step=2)
    assert_identical(learners.load_variables(tmp_path, zeros, average="ema"), at(1)[0])
    assert [path.name for path in tmp_path.iterdir()] == ["2"]


def test_a_step_that_was_scored_later_rolls_nothing_back_and_stays_the_best(tmp_path):
    save(tmp_path, 10, 20, 30)
    with learners.Checkpointer(tmp_path, LEARNER, keep_best="loss") as checkpointer:
        for restored in [checkpointer.restore(LIKE, step) for step in (20, 10)]:
            checkpointer.save(restored.variables, restored.state, metrics={"loss": restored.step})
        assert checkpointer.steps == [10, 20, 30]
    assert (save(tmp_path, 40), save(tmp_path, 50, keep=1)) == ([10, 20, 30, 40], [10, 50])


def test_keep_best_must_say_which_way_is_better(tmp_path):
    with pytest.raises(learners.CheckpointError, match="Write 'max:val_accuracy' or 'min:val_accuracy'"):
        learners.Checkpointer(tmp_path, LEARNER, keep=1, keep_best="val_accuracy")
    with learners.Checkpointer(tmp_path, LEARNER, keep=1, keep_best="max:val_accuracy") as checkpointer:
        for step, accuracy in enumerate([0.31, 0.74, 0.92, 0.88]):
            checkpointer.save(*at(step), metrics={"val_accuracy": accuracy})
        assert checkpointer.steps == [2, 3]


def test_an_inherited_metric_without_a_direction_removes_nothing(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:  # as release 0.1.0 allowed
        patch.setattr(validation, "has_direction", lambda metric: True)
        with learners.Checkpointer(tmp_path, LEARNER, keep_best="accuracy") as checkpointer:
            checkpointer.save(*at(1), metrics={"accuracy": 0.3})
            checkpointer.save(*at(2), metrics={"accuracy": 0.9})
    with learners.Checkpointer(tmp_path, LEARNER, keep=1) as checkpointer:
        checkpointer.save(*at(3), metrics={"accuracy": 0.8})
        with pytest.warns(match="No step is removed until `keep_best` says which way is better"):
            assert checkpointer.steps == [1, 2, 3]
        with pytest.raises(learners.CheckpointError, match="max:accuracy"):
            _ = checkpointer.best_step


@pytest.mark.cloud
def test_a_bucket_that_cannot_copy_still_rolls_back_and_exports(monkeypatch):
    async def refuse(*args, **kwargs):
        raise NotImplementedError("Server-side copy involving Zonal buckets is not supported.")

    place = in_the_bucket()
    monkeypatch.setattr(type(place.system), "_cp_file", refuse)
    save(place, 10, 20)
    with learners.Checkpointer(place, LEARNER) as checkpointer:
        assert checkpointer.rollback(10) == ["20.rolled-back"]
    assert (w_of(place), w_of(place / "20.rolled-back")) == (10, 20)
    learners.export_variables(f"{place.root}/out/model.safetensors", at(7)[0])
    assert w_of(place / "out") == 7
