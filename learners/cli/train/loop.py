"""The training loop."""

import contextlib
import functools
import itertools
import math
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from rich import progress
from rich.console import Console

from learners.arrays import codec
from learners.checkpoint.checkpointer import Checkpointer
from learners.checkpoint.storage import hosts
from learners.checkpoint.storage.files import Files, open_directory
from learners.checkpoint.storage.retention import Retention
from learners.checkpoint.storage.store import Store
from learners.checkpoint.storage.writer import Writer
from learners.cli import sources
from learners.cli.options import Training
from learners.cli.sources import say
from learners.cli.train import feeds, journal, recovery, resuming, workers
from learners.cli.train.evaluation import Evaluator, Scores
from learners.cli.train.journal import Journal, Progress, on_host, reason_of
from learners.cli.train.recovery import Recovery
from learners.config.cooldown import cooled
from learners.config.load import load_config
from learners.divergence import Watchdog
from learners.errors import ConfigError, suggest
from learners.gradients import loss_scale
from learners.jobs.job import Job
from learners.learner import CompositeLearner
from learners.plan import Plan, PyTree
from learners.reports import render
from learners.state import SkipReason
from learners.update.metrics import Metrics
from learners.variables.containers import Variables
from learners.weights.sources import checkpoint_directory

_JUDGE_EVERY = 10


def train(options: Training) -> int:
    """Returns the exit status."""
    mesh = sources.start_devices(options)
    task = sources.task(options.task, options.data, options.batch_size)  # the config may name what this registers
    config = load_config(options.config, options.overrides or ())
    updates = options.cooldown or sources.updates(config, options.steps)
    job = Job(task, CompositeLearner(config), mesh, sources.inputs(config, options.input or ()))
    if options.cooldown:
        cooled(config, 0, options.cooldown)  # refuses a learner without a rate, before anything is written
    say(job.learner.explain(job.shapes), "")
    with contextlib.ExitStack() as stack:
        return _Run(job, options, updates, stack).to_the_end()


class _Run:
    def __init__(self, job: Job, options: Training, updates: int, stack: contextlib.ExitStack) -> None:
        self._job, self._options, self._updates, self._stack = job, options, updates, stack
        self._workdir = open_directory(options.workdir or sources.default_workdir(options.config, options.task))
        if options.branch_from:
            _check_apart(options.branch_from, self._workdir)
        stack.enter_context(workers.ending_them(job.task.stream))
        self._feed = feeds.feed_for(job, options.restart_stream)
        self._signals = stack.enter_context(_caught_signals(self._feed.on_signal))
        self._evaluator = Evaluator(job, self._feed, self._workdir, options.seed)
        self._keep_best = options.keep_best and _with_weights(options.keep_best)
        self._best_metric = Retention(best=self._keep_best).metric

        directory = self._workdir.path("checkpoints")
        self._store = store = Store(directory)
        self._has_saved = store.latest() is not None
        if not self._has_saved:
            hosts.on_first(lambda: journal.check_not_orphaned(self._workdir))
        writer = stack.enter_context(contextlib.closing(Writer(store)))
        writer.lock()  # before anything in the workdir is touched
        self._new_checkpointer = functools.partial(
            Checkpointer,
            directory,
            job.learner,
            keep_every=options.keep_every,
            keep_best=self._keep_best,
            frozen=options.frozen,
            timeout=options.save_timeout,
        )
        self._keep = options.keep
        self._checkpointer = stack.enter_context(self._new_checkpointer(keep=self._keep))
        self._journal: Journal | None = None
        self._start()
        branch, learner = self._extra.get("branch", {}), job.learner
        if branch.get("cooldown"):
            self._updates = branch["updates"] + branch["cooldown"]
            learner = CompositeLearner(cooled(learner.config, branch["updates"], branch["cooldown"]))
        self._train_step = job.step(options.seed, learner)
        if not self._has_saved and (options.recover or branch):  # a step to go back to, whatever the trunk does next
            extra = self._extra | self._feed.position() | ({} if branch else resuming.origin(options))
            self._checkpointer.save(self._variables, self._state, extra=extra)
            self._checkpointer.wait()

    def _start(self) -> None:
        options = self._options
        start = resuming.start(self._job, options, self._updates, self._workdir, self._checkpointer, self._feed)
        self._variables, self._state, self._extra, self._metrics_before = start
        self._first = int(self._state.step)
        fields = {"sound_step": self._first, **self._extra.pop(recovery.WATCHDOG, {}), "max_skips": options.max_skips}
        self._watchdog = Watchdog(**fields) if options.recover else None
        self._unwatched: list[tuple[int, Metrics]] = []

    def to_the_end(self) -> int:
        self._stack.callback(self._close_journal)
        while (status := self._until_it_diverges()) is None:
            self._close_journal()
            self._variables = self._state = None  # type: ignore[assignment]  # makes room for the restored ones
            self._start()
        return status

    def _close_journal(self) -> None:
        closing, self._journal = self._journal, None
        if closing:
            closing.close()

    def _until_it_diverges(self) -> int | None:
        """The exit status, or None once a recovery is decided."""
        options, first, updates = self._options, self._first, int(self._state.applied)
        idle = first - updates  # the calls that made no update, as far as the loop has seen them
        self._evaluator.set_aside_final_models(after=first)
        if updates >= self._updates or (first and self._feed.has_ended()):
            if updates <= self._updates:  # it may have been killed before these were written
                self._evaluator.save_final_models(self._variables, self._state)
            advice = "Raise --steps" if updates >= self._updates else "Its stream has ended. Make that longer"
            advice = "Its cooldown has ended. Leave it" if self._extra.get("branch", {}).get("cooldown") else advice
            say(f"{self._workdir.root} is already at step {first}. {advice}, or choose another --workdir.")
            return 0
        if jax.process_index() == 0:
            rollbacks = [self._extra["rollback"]["step"]] if "rollback" in self._extra else []
            self._journal = Journal(self._workdir, first, options.tensorboard, rollbacks)

        train_step = self._train_step
        report = Progress(self._job.task, self._journal, first)
        with _progress_bar() as bar:
            line = bar.add_task("", total=self._updates, completed=updates, loss="")
            for step in itertools.count(first + 1):
                self._variables, self._state, on_device = train_step(self._variables, self._state, self._feed.next())
                if step - idle >= self._updates or _is_due(step, options.log_every):  # or the loop would wait each step
                    idle = step - int(self._state.applied)
                bar.update(line, completed=step - idle)
                last = step - idle >= self._updates or self._feed.has_ended()
                saving = _is_due(step, options.save_every) or _is_due(step, options.keep_every)
                evaluating = last or _is_due(step, options.eval_every) or (saving and self._ranks_by_evaluation)
                logging = evaluating or step == 1 or _is_due(step, options.log_every)
                stop_signal = 0 if last else _agreed_signal(self._signals, sync=logging)
                # These steps do not depend on where the run was started, so nor does the outcome.
                judging = self._watchdog is not None and (saving or last or _is_due(step, _JUDGE_EVERY))
                self._unwatched += [(step, on_device)] if self._watchdog else []
                if not logging:
                    report.unlogged(step, on_device)
                if not (logging or saving or judging or stop_signal or step == first + 1):
                    continue  # without waiting for the device

                metrics, finished_at = on_host(on_device), time.perf_counter()
                report.catch_up()
                bar.update(line, loss=f"loss {metrics['loss']:.4f}")
                if step == first + 1:
                    self._after_first_step(metrics)
                scores = self._evaluator.scores(self._variables, self._state, final=last) if evaluating else {}
                metrics |= {f"eval/{name}/{key}": x for name, each in scores.items() for key, x in each.items()}
                if logging:
                    report.log(step, metrics, finished_at)
                stopping, saving = last or bool(stop_signal), saving or (evaluating and self._is_best(metrics))
                problem = self._problem(metrics, saving, last) if judging or not self._watchdog else None
                if problem and judging and self._decide_to_recover(step, problem):
                    return None
                if stop_signal and not problem:  # no cause for a recovery, which an unbroken run would not make
                    problem = self._unsound(metrics, saving=True, stopping=True)
                if problem:
                    return self._give_up(step, problem)
                # In a run of skips nothing is learnt, and a save would only push a good step out.
                tolerated = 1 if _is_due(step, options.keep_every) else 0  # one bad batch does not cost a milestone
                if stopping or (saving and metrics["consecutive_skips"] <= tolerated):
                    self._save(metrics, stopping)
                if stop_signal:
                    say(f"{signal.Signals(stop_signal).name}: saved step {step}. Run the same command to resume.")
                    return 128 + stop_signal
                if last:
                    break

        if int(self._state.applied) < self._updates:
            say(f"The task's stream has ended, before step {self._updates}.")
        self._evaluator.save_final_models(self._variables, self._state)
        say(f"Step {step}: loss {metrics['loss']:.4f}. Metrics and checkpoints are in {self._workdir.root}.")
        _show(scores)
        return 0

    def _problem(self, metrics: Mapping[str, float], saving: bool, last: bool) -> str | None:
        """Why the run has diverged, if it has."""
        self._watch()
        return self._unsound(metrics, saving or last, last) or (self._watchdog.problem if self._watchdog else None)

    def _unsound(self, metrics: Mapping[str, float], saving: bool, stopping: bool) -> str | None:
        problem = _diverged_by_skips(self._job.plan, metrics, self._options.max_skips, stopping)
        return problem or (_diverged_weights(self._job.plan, self._variables) if saving else None)

    def _watch(self) -> None:
        for step, metrics in jax.device_get(self._unwatched):
            if self._watchdog and not loss_scale.is_settling(self._job.plan.config, metrics):
                self._watchdog.has_diverged(step, metrics)
        self._unwatched.clear()

    def _decide_to_recover(self, step: int, problem: str) -> bool:
        assert self._watchdog is not None
        self._checkpointer.wait()
        number, limit = self._extra.get(recovery.COUNT, 0) + 1, self._options.recover
        found = recovery.step_to_go_back_to(self._store, self._watchdog.sound_step, Recovery.read(self._workdir))
        if number > limit or found is None:
            say(
                f"All {limit} of --recover are used up."
                if number > limit
                else "No stored step lies before the trouble."
            )
            return False
        if self._journal:
            self._journal.flush()
        back_to, is_proven = found
        position = self._feed.position()
        Recovery(number, problem, step, back_to, is_proven, position, self._extra.get("rollback")).write(self._workdir)
        say(
            f"Diverged at step {step}: {problem}. Recovery {number} of {limit}: going back to step {back_to}, "
            f"and passing over the {step - back_to} batches since."
        )
        return True

    @property
    def _ranks_by_evaluation(self) -> bool:
        return self._best_metric is not None and self._best_metric.startswith("eval/")

    def _is_best(self, metrics: Mapping[str, float]) -> bool:
        """Whether a held-out score beats those of all saved steps."""
        ranking = Retention(best=self._keep_best if self._ranks_by_evaluation else None)
        score, best = ranking.score(metrics), ranking.score(self._extra.get("best", {}))
        return score is not None and math.isfinite(score) and (best is None or score < best)

    def _after_first_step(self, metrics: Mapping[str, float]) -> None:
        if "step" in metrics:
            raise ConfigError("The task has a metric named 'step', which metrics.jsonl needs for the step. Rename it.")
        if self._best_metric is not None and self._best_metric not in metrics:
            names = [*metrics, *self._evaluator.metric_names()]
            if self._best_metric not in names:
                raise ConfigError(
                    f"--keep-best: there is no metric '{self._best_metric}'. {suggest(self._best_metric, names)}"
                )
        if self._metrics_before is not None:
            logged = self._journal.lines[-1] if self._journal and self._journal.lines else {}  # format 1 stores none
            resuming.show_rates(self._metrics_before or logged, metrics)

    def _save(self, metrics: Mapping[str, float], stopping: bool) -> None:
        if self._journal:
            self._journal.flush()
        self._watch()
        # A skip or an odd loss may be the start of a divergence, so then the steps before it stay.
        is_in_doubt = self._watchdog is not None and self._watchdog.sound_step < int(self._state.step)
        keep = None if metrics["consecutive_skips"] or is_in_doubt else self._options.keep
        if keep != self._keep:
            self._checkpointer.close()
            self._keep, self._checkpointer = keep, self._stack.enter_context(self._new_checkpointer(keep=keep))
        if self._best_metric and self._is_best(metrics):
            self._extra["best"] = {self._best_metric: metrics[self._best_metric]}
        extra = (
            self._extra | self._feed.position() | ({recovery.WATCHDOG: vars(self._watchdog)} if self._watchdog else {})
        )
        self._checkpointer.save(self._variables, self._state, extra=extra, metrics=journal.without_culprits(metrics))
        if stopping or not self._has_saved:
            self._checkpointer.wait()
        if self._journal and not self._has_saved:
            self._journal.note_saved()
        self._has_saved = True

    def _give_up(self, step: int, problem: str) -> int:
        saved = self._checkpointer.latest_step
        checkpoint = "No checkpoint was written." if saved is None else f"The checkpoint of step {saved} is intact."
        print(
            f"Stopped at step {step}: {problem}. {checkpoint}\n"
            "Check the data, lower the learning rate, or loosen `skip`; then run the same command to resume.",
            file=sys.stderr,
        )
        return 1


def _check_apart(trunk: str, workdir: Files) -> None:
    if Store(checkpoint_directory(trunk)).files.identity == Store(workdir.path("checkpoints")).files.identity:
        raise ConfigError(f"--branch-from never writes to {trunk}. Give the branch a --workdir of its own.")


def _is_due(step: int, period: int | None) -> bool:
    return period is not None and step % period == 0


def _with_weights(metric: str) -> str:
    """`eval/loss` is short for `eval/live/loss`."""
    before, found, name = metric.partition("eval/")
    return f"{before}eval/live/{name}" if found and before in ("", "min:", "max:") and "/" not in name else metric


def _show(scores: Scores) -> None:
    if scores:
        rows = [[name, *(f"{value:.4f}" for value in each.values())] for name, each in scores.items()]
        say("", render.as_text([render.Table("On held-out data", ["weights", *scores["live"]], rows)]))


def _progress_bar() -> progress.Progress:
    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    return progress.Progress(*columns, "{task.fields[loss]}", console=Console(), disable=jax.process_index() != 0)


_PASSING = (SkipReason.SPIKE, SkipReason.EMPTY_BATCH, SkipReason.NONE)
"""These end by themselves, and say nothing against the weights. NONE is for a good call that waits for its group."""


def _diverged_by_skips(plan: Plan, metrics: Mapping[str, float], limit: int, stopping: bool) -> str | None:
    """What is wrong, if anything. A run that is about to stop cannot wait for `limit`, and forgives only one skip."""
    count, reason = int(metrics["consecutive_skips"]), SkipReason(int(metrics["skip_reason"]))
    if loss_scale.is_settling(plan.config, metrics):
        return None
    if count < limit and not (stopping and count > 1 and reason not in _PASSING):
        return None
    if reason == SkipReason.NONE:
        return f"the last {count} updates were skipped"
    return (
        f"the last {count} steps were skipped (reason: {reason_of(metrics)}; "
        f"loss {metrics['loss']:g}, gradient norm {metrics['grad_norm']:g})"
    )


def _diverged_weights(plan: Plan, variables: PyTree) -> str | None:
    """Only a config that switches the skip off can store such weights."""
    if plan.config.skip.nonfinite:
        return None
    leaves = codec.take(plan, Variables(variables).leaves, (leaf.key for leaf in plan.leaves if leaf.learner))
    bad = (path for (_, path), value in leaves.items() if not jnp.isfinite(value).all())
    return next((f"{path} is not finite, and `skip.nonfinite` is off" for path in bad), None)


@contextlib.contextmanager
def _caught_signals(then: Callable[[], None]) -> Iterator[list[int]]:
    """Notes the signals, for the loop to act on. A second Ctrl-C ends the process at once."""
    numbers: list[int] = []

    def note(number: int, frame: object) -> None:
        numbers.append(number)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        then()

    previous = {number: signal.signal(number, note) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield numbers
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _agreed_signal(numbers: list[int], sync: bool) -> int:
    """The signal to stop for, or 0. Several hosts compare notes on logged steps, so that all stop at the same one."""
    number = numbers[0] if numbers else 0
    if jax.process_count() == 1:
        return number
    return int(multihost_utils.process_allgather(np.asarray(number)).max()) if sync else 0
