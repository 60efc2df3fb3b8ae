"""Decides at which steps the loop logs, evaluates, saves and looks for a divergence.

None of this depends on the step at which a run was started, so a resumed run does what an unbroken one does.
"""

from typing import NamedTuple

from learners.training.options import Options
from learners.training.stepper import Stepper
from learners.training.summaries import Summary

_RECOVERY_CHECK_EVERY = 10
_READ_EVERY = 100
"""The metrics are read at least this often, so that a series of skips shows however rarely the run logs."""


class Due(NamedTuple):
    """What is to be done after a step."""

    is_last: bool
    evaluation: bool
    save: bool
    milestone: bool
    """Whether `keep_every` keeps this step for good."""
    may_save: bool
    """Whether the step is saved, or would be for the best score."""
    recovery_check: bool


class Timetable:
    def __init__(self, options: Options, updates: int, ranks_by_evaluation: bool) -> None:
        self._options = options
        self._updates = updates
        self._ranks_by_evaluation = ranks_by_evaluation
        self._save_periods = _given(options.save_every, options.keep_every)
        self._eval_periods = _given(options.eval_every)
        if ranks_by_evaluation:
            self._eval_periods += self._save_periods
        check_period = _RECOVERY_CHECK_EVERY if options.recover else _READ_EVERY
        self._periods = [options.log_every, check_period, *self._save_periods, *self._eval_periods]

    def next_stop(self, stepper: Stepper, last_update: int) -> int:
        """Returns the next step at which something may be due."""
        step = stepper.step
        stops = [(step // period + 1) * period for period in self._periods]
        stops += [edge for edge in self._options.profile or () if edge > step]
        # Under `accumulate`, a line or an evaluation waits for the end of its group.
        if last_update == 0 or _has_multiple([self._options.log_every, *self._eval_periods], last_update, step):
            stops.append(step + stepper.steps_to_update)
        earliest_end = step + self._updates - stepper.updates
        return min(*stops, earliest_end)

    def due(self, summary: Summary, is_last: bool) -> Due:
        step = summary.step
        evaluation = is_last or _is_first_update_since(self._eval_periods, summary)
        save = any(step % period == 0 for period in self._save_periods)
        milestone = self._options.keep_every is not None and step % self._options.keep_every == 0
        may_save = is_last or save or (evaluation and self._ranks_by_evaluation)
        recovery_check = self._options.recover > 0 and (may_save or step % _RECOVERY_CHECK_EVERY == 0)
        return Due(is_last, evaluation, save, milestone, may_save, recovery_check)

    def has_line(self, summary: Summary) -> bool:
        """Returns whether a step is logged: a skip, the first update, or the first at or after each `log_every`."""
        if summary.metrics["skip_reason"]:
            return True
        return summary.previous_update == 0 or _is_first_update_since([self._options.log_every], summary)


def _given(*periods: int | None) -> list[int]:
    return [period for period in periods if period is not None]


def _is_first_update_since(periods: list[int], summary: Summary) -> bool:
    """Returns whether a step made the first update at or after a multiple of one of the periods."""
    return summary.previous_update is not None and _has_multiple(periods, summary.previous_update, summary.step)


def _has_multiple(periods: list[int], after: int, up_to: int) -> bool:
    return any(after // period < up_to // period for period in periods)
