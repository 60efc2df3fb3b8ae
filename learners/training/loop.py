"""The training loop.

It hands the device one step after another without waiting. Only at a step where something is due does it wait, read
the metrics of the steps since, and then evaluate, log, look for a divergence and save.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from learners.checkpoint.storage.filesystems import Files
from learners.config.cooldown import cooled
from learners.core.gradients import skip_source
from learners.errors import ConfigError, DivergenceError, suggest
from learners.jobs.job import Job
from learners.learner import CompositeLearner
from learners.training import evaluation, metrics_file, recovery, settings, signals
from learners.training.console import ProgressBar, say
from learners.training.data import DataIterator
from learners.training.evaluation import Evaluator, Scores
from learners.training.metrics_writer import MetricsWriter
from learners.training.monitor import DivergenceMonitor
from learners.training.options import Options
from learners.training.profiling import Profiler
from learners.training.recovery import Recovery
from learners.training.result import TrainResult
from learners.training.resuming import Start
from learners.training.saving import Saver
from learners.training.speed import SPEED_METRICS, SpeedMeter
from learners.training.stepper import Stepper
from learners.training.summaries import Summarizer, Summary
from learners.training.timetable import Due, Timetable


class Run(NamedTuple):
    """The parts of a run that last through its recoveries. Each recovery makes a new `Loop` from them."""

    job: Job
    options: Options
    workdir: Files
    data: DataIterator
    stepper: Stepper
    saver: Saver
    writer: MetricsWriter
    profiler: Profiler


class Loop:
    """A run from one start, until it ends or decides to go back."""

    def __init__(self, run: Run, start: Start, updates: int) -> None:
        self._run = run
        self._record = start.record
        self._stored_metrics = start.metrics
        self._has_changed = start.has_changed
        self._is_retry = start.is_retry
        self._total_updates = updates
        learner = run.job.learner
        branch = self._record.branch
        if branch and branch["cooldown"]:
            self._total_updates = branch["updates"] + branch["cooldown"]
            learner = CompositeLearner(cooled(learner.config, branch["updates"], branch["cooldown"]))

        run.stepper.load(start.variables, start.state, learner)
        self._first_step = run.stepper.step
        self._timetable = Timetable(run.options, self._total_updates, run.saver.ranks_by_evaluation)
        self._summarizer = Summarizer(run.stepper, self._record.progress)
        self._monitor = DivergenceMonitor(run.job.plan, run.options, run.stepper, self._record.watchdog)
        if start.has_changed:  # with other data or another loss, the old level says nothing
            self._monitor.restart()
        if start.is_retry:  # the last try puts up with more, since nothing could follow it
            self._monitor.note_retry(is_strict=self._record.recoveries < run.options.recover)
        self._evaluator = Evaluator(run.job, run.data, run.workdir, run.options.seed)
        self._meter = SpeedMeter(run.job, run.data, self._summarizer.weight_seen)
        self._bar = ProgressBar(run.stepper.updates, self._total_updates)

    def run(self) -> TrainResult | None:
        """Trains to the end. Returns None instead if the run has diverged and is to go back."""
        self._prepare_workdir()
        if self._has_ended():
            return self._finish_again()
        signals.stop_if_received()
        self._run.writer.open(self._first_step, self._run.saver.has_saved, self._record.rollback)

        with self._meter, self._bar:
            while True:
                summaries = self._take_steps()
                current = summaries[-1]
                due = self._timetable.due(current, is_last=self._has_ended())
                stop_signal = None if due.is_last else signals.agree()

                scores = self._evaluate(final=due.is_last) if due.evaluation else {}
                metrics = current.metrics | evaluation.as_metrics(scores)
                line = self._log(summaries, evaluated={current.step: metrics} if due.evaluation else {})

                if due.recovery_check and self._decide_to_recover(due):
                    return None
                self._raise_if_broken(due, is_interrupted=bool(stop_signal))
                self._save_if_due(due, metrics, is_interrupted=bool(stop_signal))
                if stop_signal:
                    say(f"{stop_signal}: saved step {current.step}. Run the same command to resume.")
                    signals.stop()
                if due.is_last:
                    break
        return self._finish(line, scores)

    def _prepare_workdir(self) -> None:
        """Saves a first step if a recovery may need it, or if a branch must outlast its trunk."""
        saver = self._run.saver
        if not saver.has_saved and (self._run.options.recover or self._record.branch):
            self._save(metrics={}, is_scheduled=True)
            saver.wait()
        self._evaluator.set_aside_final_models(after=self._first_step)

    def _has_ended(self) -> bool:
        stepper = self._run.stepper
        if stepper.updates >= self._total_updates:
            return True
        # A stream that is empty from the start is an error, which taking a batch raises.
        has_used_data = stepper.step > 0 or self._record.recoveries > 0
        return has_used_data and self._run.data.has_ended()

    def _take_steps(self) -> list[Summary]:
        """Takes steps until something is due, and returns what each of them has measured."""
        stepper = self._run.stepper
        if self._run.profiler.switches_at(stepper.step):
            with self._meter.paused():
                self._run.profiler.switch()
        if stepper.step == self._first_step:
            stop = stepper.step + 1  # so that a mistake in the names of metrics shows at once
        else:
            stop = self._timetable.next_stop(stepper, self._summarizer.last_update)
        try:
            self._dispatch(until=stop)
        except Exception:
            self._log(self._read_summaries(), evaluated={})  # a skip before a crash may explain it
            raise
        return self._read_summaries()

    def _dispatch(self, until: int) -> None:
        """Hands steps to the device, without waiting for it."""
        stepper = self._run.stepper
        data = self._run.data
        while stepper.step < until:
            batch = data.next()
            flush = stepper.accumulates and data.has_ended()
            self._meter.begin_step()
            with self._run.profiler.marking(stepper.step + 1):
                stepper.take_step(batch, flush)
            self._meter.end_step()
            if data.has_ended() or signals.can_stop_alone():
                break

    def _read_summaries(self) -> list[Summary]:
        summaries = []
        for report in self._run.stepper.read_reports():
            if report.step == self._first_step + 1:
                with self._meter.paused():
                    self._check_first_metrics(report.metrics)
            self._monitor.observe(report)
            summaries.append(self._summarizer.add(report))
        return summaries

    def _check_first_metrics(self, metrics: Mapping[str, float]) -> None:
        for name in ("step", *Summarizer.METRICS, *SPEED_METRICS):
            if name in metrics:
                raise ConfigError(f"The task has a metric named '{name}', which metrics.jsonl needs. Rename it.")
        names = [*metrics, *self._evaluator.metric_names()]
        ranked = self._run.saver.metric
        if ranked is not None and ranked not in names:
            raise ConfigError(f"--keep-best: there is no metric '{ranked}'. {suggest(ranked, names)}")
        if self._has_changed:
            # The first release stored no metrics with a step.
            settings.show_rates(self._stored_metrics or metrics_file.last_line(self._run.workdir), metrics)

    def _evaluate(self, final: bool) -> Scores:
        with self._meter.paused():
            return self._evaluator.scores(*self._run.stepper.arrays(), final)

    def _log(self, summaries: Sequence[Summary], evaluated: dict[int, dict[str, float]]) -> dict[str, float]:
        """Writes the lines that are due and those of `evaluated` steps, and returns the last."""
        lines = {summary.step: summary.metrics for summary in summaries if self._timetable.has_line(summary)}
        lines |= evaluated
        speed = self._meter.measure(self._summarizer.weight_seen) if lines else {}
        line = {}
        for step, metrics in lines.items():
            line = self._run.writer.write(step, metrics | speed)
        self._bar.show(self._run.stepper.updates, line)
        return line

    def _decide_to_recover(self, due: Due) -> bool:
        """Returns whether the run has diverged and can go back. If so, stores the decision to go back."""
        run = self._run
        failure = self._monitor.failure(is_saving=due.may_save, is_stopping=due.is_last)
        problem = failure or self._monitor.alarm
        if problem is None:
            return False
        run.saver.wait()
        step = run.stepper.step
        number = self._record.recoveries + 1
        limit = run.options.recover
        target = recovery.choose_target(run.saver.store, self._monitor.sound_step, Recovery.read(run.workdir))
        if number > limit or target is None:
            cause = f"All {limit} of --recover are used up" if number > limit else "No stored step lies before that"
            outcome = "" if failure else " The steps are finite, so the run goes on."
            say(f"At step {step}, {problem}. {cause}.{outcome}")
            if not failure:
                self._monitor.restart()
            return False
        run.writer.flush()
        decision = Recovery(number, problem, step, *target, run.data.position(), self._record.rollback)
        decision.write(run.workdir)
        say(
            f"Diverged at step {step}: {problem}. Recovery {number} of {limit}: going back to step {decision.back_to}, "
            f"and passing over the {step - decision.back_to} batches since."
        )
        run.stepper.unload()  # the devices may have no room for a second state
        return True

    def _raise_if_broken(self, due: Due, is_interrupted: bool) -> None:
        if self._run.options.recover and not due.recovery_check and not is_interrupted:
            return  # the next check may still recover
        is_saving = due.may_save or is_interrupted
        failure = self._monitor.failure(is_saving, is_stopping=due.is_last or is_interrupted)
        if failure is None:
            return
        saved = self._run.saver.checkpointer.latest_step
        checkpoint = "No checkpoint was written." if saved is None else f"The checkpoint of step {saved} is intact."
        raise DivergenceError(
            f"Stopped at step {self._run.stepper.step}: {failure}. {checkpoint}\n"
            "Check the data, or lower the learning rate. If sound steps were skipped, raise the limits in `skip`. "
            "Then run the same command to resume."
        )

    def _save_if_due(self, due: Due, metrics: Mapping[str, float], is_interrupted: bool) -> None:
        saver = self._run.saver
        is_best = saver.is_best(metrics, self._record.best)
        # In a series of skips nothing is learnt, and a save would only push a good step out.
        # But one bad batch does not cost a milestone.
        is_learning = metrics["consecutive_skips"] <= (1 if due.milestone else 0)
        is_scheduled = due.is_last or ((due.save or is_best) and is_learning)
        if not (is_scheduled or is_interrupted):
            return
        if saver.metric and is_best:
            self._record.best = {saver.metric: metrics[saver.metric]}
        # A recovery goes back to a scheduled step, so no other may push that out.
        needs_earlier_steps = self._monitor.is_in_doubt or (self._run.options.recover > 0 and not is_scheduled)
        is_first_save = not saver.has_saved
        with self._meter.paused():
            self._run.writer.flush()
            saver.suspend_pruning(needs_earlier_steps)
            self._save(skip_source.without_culprits(metrics), is_scheduled)
            if is_first_save or is_interrupted or due.is_last:
                saver.wait()
                self._run.writer.note_saved()

    def _save(self, metrics: Mapping[str, float], is_scheduled: bool) -> None:
        self._record.is_unscheduled = not is_scheduled
        self._record.position = self._run.data.position()
        self._record.progress = self._summarizer.progress()
        self._record.watchdog = self._monitor.stored()
        self._run.saver.save(*self._run.stepper.arrays(), self._record, metrics)

    def _finish(self, line: dict[str, float], scores: Scores) -> TrainResult:
        stepper = self._run.stepper
        if stepper.updates < self._total_updates:
            say(f"The task's stream has ended, before step {self._total_updates}.")
        variables, state = stepper.arrays()
        self._evaluator.save_final_models(variables, state)
        say(f"Step {stepper.step}: loss {line['loss']:.4f}. Metrics and checkpoints are in {self._run.workdir.root}.")
        evaluation.show(scores)
        return TrainResult(variables, state, line)

    def _finish_again(self) -> TrainResult:
        """Ends a run that had no step left to take."""
        stepper = self._run.stepper
        variables, state = stepper.arrays()
        if stepper.updates <= self._total_updates:  # it may have been killed before these were written
            self._evaluator.save_final_models(variables, state)
        if self._record.cooldown:
            advice = "Its cooldown has ended. Leave it"
        elif stepper.updates >= self._total_updates:
            advice = "Raise --steps"
        else:
            advice = "Its stream has ended. Make that longer"
        say(f"{self._run.workdir.root} is already at step {stepper.step}. {advice}, or choose another --workdir.")
        metrics = {name: math.nan if value is None else value for name, value in self._stored_metrics.items()}
        if self._is_retry:  # the bad batches were the stream's last, so the step that it went back to is the result
            scores = self._evaluate(final=True)
            evaluation.show(scores)
            metrics |= evaluation.as_metrics(scores)
        return TrainResult(variables, state, metrics | {"step": stepper.step, "updates": stepper.updates})
