"""The training loop."""

import contextlib
import itertools
import signal
import sys
import time
from collections.abc import Mapping

import jax
from rich import progress
from rich.console import Console

from learners.checkpoint.storage.files import Files, open_directory
from learners.checkpoint.storage.store import Store, checkpoint_directory
from learners.cli import sources
from learners.cli.options import Training
from learners.cli.sources import say
from learners.cli.train import feeds, journal, recovery, resuming, settings, signals, workers
from learners.cli.train.evaluation import Evaluator, Scores
from learners.cli.train.journal import Journal, Progress, on_host
from learners.cli.train.judge import Judge
from learners.cli.train.recovery import Recovery
from learners.cli.train.saving import Saver
from learners.config.cooldown import cooled
from learners.config.load import load_config
from learners.errors import ConfigError, suggest
from learners.jobs.job import Job
from learners.learner import CompositeLearner
from learners.reports import render

_JUDGE_EVERY = 10


def train(options: Training) -> int:
    """Returns the exit status."""
    sources.start_devices(options)
    task = sources.task(options.task, options.data, options.batch_size)  # the config may name what this registers
    mesh = sources.mesh_for(task, options.mesh)
    config = load_config(options.config, options.overrides or ())
    updates = options.cooldown or sources.updates(config, options.steps)
    job = Job(task, CompositeLearner(config), mesh, sources.inputs(config, options.input or ()))
    if options.cooldown:
        cooled(config, 0, options.cooldown)  # refuses a learner without a rate, before anything is written
    say(job.explain(), "")
    # Creating, loading, restoring and averaging the weights all read the model's annotations.
    with job.axes.rules_in_force(), contextlib.ExitStack() as stack:
        return _Run(job, options, updates, stack).to_the_end()


class _Run:
    def __init__(self, job: Job, options: Training, updates: int, stack: contextlib.ExitStack) -> None:
        self._job, self._options, self._updates, self._stack = job, options, updates, stack
        self._workdir = open_directory(options.workdir or sources.default_workdir(options.config, options.task))
        if options.branch_from:
            _check_apart(options.branch_from, self._workdir)
        stack.enter_context(workers.ending_them(job.task.stream))
        self._feed = feeds.feed_for(job, options.restart_stream)
        self._signals = stack.enter_context(signals.caught(self._feed.on_signal))
        self._evaluator = Evaluator(job, self._feed, self._workdir, options.seed)
        self._saver = saver = Saver(job.learner, options, self._workdir, stack)  # before the workdir is touched
        self._journal: Journal | None = None
        self._start()
        branch, learner = self._extra.get("branch", {}), job.learner
        if branch.get("cooldown"):
            self._updates = branch["updates"] + branch["cooldown"]
            learner = CompositeLearner(cooled(learner.config, branch["updates"], branch["cooldown"]))
        self._train_step = job.step(options.seed, learner)
        if not saver.has_saved and (options.recover or branch):  # a step to go back to, whatever the trunk does next
            extra = self._extra | self._feed.position() | ({} if branch else resuming.origin(options))
            saver.save(self._variables, self._state, extra)
            saver.checkpointer.wait()

    def _start(self) -> None:
        starter = resuming.Starter(self._job, self._options, self._workdir, self._saver.checkpointer, self._feed)
        self._variables, self._state, self._extra, watched, self._metrics_before = starter.start(self._updates)
        self._first = int(self._state.step)
        self._judge = Judge(self._job.plan, self._options, self._first, watched)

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

        train_step, saver, judge = self._train_step, self._saver, self._judge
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
                evaluating = last or _is_due(step, options.eval_every) or (saving and saver.ranks_by_evaluation)
                logging = evaluating or step == 1 or _is_due(step, options.log_every)
                stop_signal = 0 if last else signals.agreed(self._signals, sync=logging)
                # These steps do not depend on where the run was started, so nor does the outcome.
                judging = options.recover > 0 and (saving or last or _is_due(step, _JUDGE_EVERY))
                judge.note(step, on_device)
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
                stopping = last or bool(stop_signal)
                saving = saving or (evaluating and saver.is_best(metrics, self._extra))
                problem = (
                    judge.problem(self._variables, metrics, saving, last) if judging or not options.recover else None
                )
                if problem and judging and self._decide_to_recover(step, problem):
                    return None
                if stop_signal and not problem:  # no cause for a recovery, which an unbroken run would not make
                    problem = judge.unsound(self._variables, metrics, saving=True, stopping=True)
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

    def _decide_to_recover(self, step: int, problem: str) -> bool:
        watchdog = self._judge.watchdog()
        assert watchdog is not None
        self._saver.checkpointer.wait()
        number, limit = self._extra.get(recovery.COUNT, 0) + 1, self._options.recover
        found = recovery.step_to_go_back_to(self._saver.store, watchdog.sound_step, Recovery.read(self._workdir))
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

    def _after_first_step(self, metrics: Mapping[str, float]) -> None:
        if "step" in metrics:
            raise ConfigError("The task has a metric named 'step', which metrics.jsonl needs for the step. Rename it.")
        if (ranked := self._saver.metric) is not None and ranked not in metrics:
            names = [*metrics, *self._evaluator.metric_names()]
            if ranked not in names:
                raise ConfigError(f"--keep-best: there is no metric '{ranked}'. {suggest(ranked, names)}")
        if self._metrics_before is not None:
            logged = self._journal.lines[-1] if self._journal and self._journal.lines else {}  # format 1 stores none
            settings.show_rates(self._metrics_before or logged, metrics)

    def _save(self, metrics: Mapping[str, float], stopping: bool) -> None:
        if self._journal:
            self._journal.flush()
        saver, watchdog = self._saver, self._judge.watchdog()
        # A skip or an odd loss may be the start of a divergence, so then the steps before it stay.
        is_in_doubt = watchdog is not None and watchdog.sound_step < int(self._state.step)
        saver.keep_all(for_now=metrics["consecutive_skips"] > 0 or is_in_doubt)
        if saver.metric and saver.is_best(metrics, self._extra):
            self._extra["best"] = {saver.metric: metrics[saver.metric]}
        extra = self._extra | self._feed.position() | ({recovery.WATCHDOG: vars(watchdog)} if watchdog else {})
        saver.save(self._variables, self._state, extra, journal.without_culprits(metrics))
        if stopping or not saver.has_saved:
            saver.checkpointer.wait()
        if self._journal and not saver.has_saved:
            self._journal.note_saved()
        saver.has_saved = True

    def _give_up(self, step: int, problem: str) -> int:
        saved = self._saver.checkpointer.latest_step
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
