"""The training loop of `learners train`."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from etils import epath
from jax.experimental import multihost_utils
from rich import progress
from rich.console import Console

from learners.adapters.statistics import STATISTICS, reestimate_batch_stats
from learners.checkpoint.checkpointer import Checkpointer
from learners.cli.journal import Journal
from learners.core.plan import PyTree
from learners.core.reasons import SkipReason
from learners.core.updating import evaluation
from learners.core.updating.inputs import as_loss
from learners.errors import ConfigError
from learners.jobs.job import Job
from learners.learner import CompositeLearner
from learners.reports import render
from learners.variables.state import LearnerState

_STATISTICS_BATCHES = 32


class Options(NamedTuple):
    workdir: str
    steps: int
    seed: int
    log_every: int
    eval_every: int | None
    save_every: int
    keep: int
    max_skips: int
    migrate: bool
    rename: dict[str, str | None]
    tensorboard: bool


def train(job: Job, options: Options) -> int:
    """Returns the exit status."""
    workdir, leader = epath.Path(options.workdir), jax.process_index() == 0
    _say(job.learner.explain(job.shapes), "")
    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(_caught_signals())
        checkpointer = stack.enter_context(Checkpointer(workdir / "checkpoints", job.learner, keep=options.keep))
        variables, state = _start(job, checkpointer, options)
        first, train_step = int(state.step), job.step(options.seed)
        if first >= options.steps:
            _say(f"{workdir} is already at step {first}. Raise --steps, or choose another --workdir.")
            return 0
        journal = Journal(workdir, first, options.tensorboard) if leader else None
        stack.callback(journal.close if journal else lambda: None)

        scores: dict[str, dict[str, float]] = {}
        with _progress_bar() as bar:
            line = bar.add_task("", total=options.steps, completed=first, loss="")
            for step in range(first + 1, options.steps + 1):
                variables, state, on_device = train_step(variables, state, job.batch(step - 1))
                bar.update(line, completed=step)
                last = step == options.steps
                evaluating = last or step % (options.eval_every or options.steps) == 0
                logging, saving = (
                    evaluating or step == 1 or step % options.log_every == 0,
                    step % options.save_every == 0,
                )

                if logging or saving:  # other steps do not wait for the device
                    metrics = {name: value.item() for name, value in jax.device_get(on_device).items()}
                    bar.update(line, loss=f"loss {metrics['loss']:.4f}")
                    if evaluating:
                        scores = _evaluate(job, variables, state, options, final=last)
                        metrics |= {f"eval/{name}/{key}": x for name, each in scores.items() for key, x in each.items()}
                    if logging and journal:
                        journal.write(step, metrics)
                    if metrics["consecutive_skips"] >= options.max_skips:
                        print(_gave_up(step, metrics, checkpointer.latest_step), file=sys.stderr)
                        return 1
                    # In a run of skips nothing is learnt, and a save would only push a good step out.
                    if last or (saving and not metrics["consecutive_skips"]):
                        checkpointer.save(variables, state)
                number = 0 if last else _agreed(signals, sync=logging)
                if number:
                    checkpointer.save(variables, state)
                    checkpointer.wait()
                    _say(f"{signal.Signals(number).name}: saved step {step}. Run the same command to resume.")
                    return 128 + number

    _say(f"Step {options.steps}: loss {metrics['loss']:.4f}. Metrics and checkpoints are in {workdir}.")
    if scores:
        rows = [[name, *(f"{value:.4f}" for value in each.values())] for name, each in scores.items()]
        _say("", render.as_text([render.Table("On held-out data", ["weights", *scores["live"]], rows)]))
    return 0


def _start(job: Job, checkpointer: Checkpointer, options: Options) -> tuple[PyTree, LearnerState]:
    if checkpointer.latest_step is None:
        variables = job.create(options.seed)
        return variables, job.learner.init(variables)
    like = job.create(options.seed) if options.migrate else job.shapes
    restored = checkpointer.restore(like, migrate=options.migrate, rename=options.rename)
    _say(f"Resuming from step {int(restored.state.step)}.", *[restored.report] * restored.report.changed)
    return restored.variables, restored.state


def _evaluate(
    job: Job, variables: PyTree, state: LearnerState, options: Options, final: bool
) -> dict[str, dict[str, float]]:
    """Scores the live weights, the slow ones and each average, holding only one further copy at a time."""
    averages: dict[str, str | None] = {"slow": None} if evaluation.formulas(job.plan) else {}
    scorable = job.task.evaluate is not None and len(job.task.held_out) > 0
    scores = {"live": job.evaluate(variables)} if scorable else {}
    for name, average in [*averages.items(), *((name, name) for name in job.learner.config.averages)]:
        weights = job.learner.eval_variables(variables, state, average=average)
        if final and any(leaf.collection == STATISTICS and not leaf.frozen for leaf in job.plan.leaves):
            weights = _finish(job, weights, state, options, name)
        if scorable:
            scores[name] = job.evaluate(weights)
    return scores


def _finish(job: Job, weights: PyTree, state: LearnerState, options: Options, name: str) -> PyTree:
    """Gives slow or averaged weights batch statistics of their own, and saves the result as a final model."""

    def forward(variables: PyTree, batch: PyTree) -> PyTree:
        return as_loss(job.loss(variables, batch, jax.random.key(options.seed))).state_updates or {}

    batches = map(job.batch, range(_STATISTICS_BATCHES))
    try:
        with job.context():
            weights = reestimate_batch_stats(weights, forward, batches, learner=job.learner)
    except ConfigError:  # the task never updates its statistics
        return weights
    bare = CompositeLearner({"rules": [{"update": "none"}]})
    with Checkpointer(epath.Path(options.workdir) / "final" / name, bare, keep=1) as checkpointer:
        checkpointer.save(weights, bare.init(weights).replace(step=state.step))
    return weights


def _gave_up(step: int, metrics: dict[str, float], saved: int | None) -> str:
    checkpoint = "No checkpoint was written." if saved is None else f"The checkpoint of step {saved} is intact."
    reason = SkipReason(int(metrics["skip_reason"])).name.lower().replace("_", " ")
    return (
        f"Stopped at step {step}: the last {metrics['consecutive_skips']} steps were skipped "
        f"(reason: {reason}; loss {metrics['loss']:g}, gradient norm {metrics['grad_norm']:g}). {checkpoint}\n"
        "Check the data, lower the learning rate, or loosen `skip`; then run the same command to resume."
    )


def _say(*lines: object) -> None:
    if jax.process_index() == 0:
        print(*lines, sep="\n", flush=True)


def _progress_bar() -> progress.Progress:
    columns = (
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    return progress.Progress(*columns, "{task.fields[loss]}", console=Console(), disable=jax.process_index() != 0)


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Notes SIGTERM and Ctrl-C, for the loop to act on between steps. A second Ctrl-C ends the process at once."""
    caught: list[int] = []

    def note(number: int, frame: object) -> None:
        caught.append(number)
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    previous = {number: signal.signal(number, note) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _agreed(signals: list[int], sync: bool) -> int:
    """The signal to stop for, or 0. Several hosts compare notes on logged steps, so that all stop at the same one."""
    number = signals[0] if signals else 0
    if jax.process_count() == 1:
        return number
    return int(multihost_utils.process_allgather(np.asarray(number)).max()) if sync else 0
