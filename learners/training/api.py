"""Defines `learners.train`, which checks its arguments, opens the workdir, and runs the loop to the end."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from learners.checkpoint.storage.filesystems import Directory, Files, open_directory
from learners.checkpoint.storage.store import Store, checkpoint_directory
from learners.config import values
from learners.config.calls import default_clock, find_inputs
from learners.config.cooldown import cooled
from learners.config.schema import Config
from learners.errors import ConfigError, check_learner, suggest
from learners.jobs.job import Job, Task, axes_of_task
from learners.jobs.meshes import mesh_for
from learners.learner import CompositeLearner
from learners.training import signals
from learners.training.console import say
from learners.training.data import BatchesByStep, DataIterator
from learners.training.loop import Loop, Run
from learners.training.metrics_writer import MetricsWriter
from learners.training.options import Options
from learners.training.profiling import Profiler
from learners.training.result import TrainResult
from learners.training.resuming import Starter
from learners.training.saving import Saver
from learners.training.stepper import Stepper
from learners.training.streams import StreamedBatches


def train(
    task: Task,
    learner: CompositeLearner,
    workdir: Directory,
    *,
    steps: int | None = None,
    mesh: Mesh | Mapping[str, int] | str | None = None,
    seed: int = 0,
    data: Directory | None = None,
    input: Mapping[str, float] | None = None,
    log_every: int = 10,
    eval_every: int | None = None,
    tensorboard: bool = False,
    profile: tuple[int, int] | None = None,
    save_every: int = 200,
    keep: int | None = None,
    keep_every: int | None = None,
    keep_best: str | None = None,
    frozen: Literal["each_step", "once"] = "each_step",
    save_timeout: float = 1200,
    max_skips: int = 50,
    recover: int = 0,
    watch: str | None = "loss",
    from_step: int | None = None,
    skip_batches: int = 0,
    branch_from: Directory | None = None,
    cooldown: int | None = None,
    restart_stream: bool = False,
    init_from: Directory | None = None,
    transpose: str | Sequence[str] | None = None,
    allow_missing: str | Sequence[str] | None = None,
    allow_unused: str | Sequence[str] | None = None,
    grow: str | Sequence[str] | None = None,
    migrate: bool = False,
    rename: Mapping[Any, Any] | None = None,
) -> TrainResult:
    """Trains a task, or resumes the run in `workdir`. With several hosts, all call it.

    The keywords are the flags of `learners train`, and messages spell them that way: `--from-step` is `from_step`.
    A step takes one batch. It makes no update if it is skipped, or if it only accumulates.

    Args:
        task: the model, with its loss and its data.
        learner: the `CompositeLearner` that makes the updates.
        workdir: a folder or a `gs://` URL, for the checkpoints and `metrics.jsonl`.
        steps: how many updates the run makes in all. The config's `total_steps` by default.
        mesh: a mesh, or the sizes of its axes, as in "data=2,model=4". Its axes are used as Auto axes. The default is
            the mesh of `jax.set_mesh`. Without that, one host uses one device, and several split the batch.
        seed: the seed of the model's first weights, and of the PRNG keys that the loss gets.
        data: the file or folder that the task reads. The run stores its name, and tells you if it changes.
        input: values for the config's `inputs`.
        log_every: the steps between lines of `metrics.jsonl`.
        eval_every: the steps between evaluations. There is always one at the end.
        tensorboard: whether to write TensorBoard events too.
        profile: `(start, stop)` writes a JAX trace of the steps after `start`, up to `stop`.
        save_every: the steps between checkpoints.
        keep: how many of the newest checkpoints are kept. By default all are.
        keep_every: also saves each step whose number is a multiple of this, and keeps it for good.
        keep_best: also keeps the best step by a metric, such as "eval/loss" or "max:eval/accuracy".
        frozen: "each_step" stores frozen weights in every checkpoint. "once" stores them apart from the steps.
        save_timeout: the seconds after which a save counts as failed.
        max_skips: how many skipped steps in a row count as a divergence.
        recover: how many times the run may recover from a divergence. Each time, it goes back to a checkpoint before
            the trouble, and passes over the batches since.
        watch: the metric in which a leap counts as a divergence, under `recover`. With None, only skips count.
        from_step: the step to roll back to. Repeating the call does not roll back again. With `branch_from`, the step
            to branch from.
        skip_batches: with `from_step`, how many batches to pass over.
        branch_from: another run's workdir. A new run goes on from that run's state and position in the data.
        cooldown: with `branch_from`, the number of updates in which the learning rates fall to 0. The run then ends.
        restart_stream: whether to start the task's stream anew if the saved position does not fit the stream.
        init_from: stored weights for a new run to start from.
        transpose: regexes for the matrices that `init_from` holds transposed.
        allow_missing: regexes for the leaves that `init_from` need not give.
        allow_unused: regexes for the weights of `init_from` that may be left over.
        grow: regexes for the leaves that may be larger than stored.
        migrate: whether to resume even though the rules or the model have changed.
        rename: maps regexes for stored paths to new paths, for `init_from` or else for `migrate`.

    Returns:
        A `TrainResult`, with the final variables, the learner's state and the last metrics.

    Raises:
        DivergenceError: the run cannot go on. Its last sound checkpoint is intact.
        SystemExit: on SIGTERM, once the run has saved. Ctrl-C likewise saves, and then raises KeyboardInterrupt.

    Example:
        >>> import jax.numpy as jnp, learners, numpy as np
        >>> task = learners.Task(
        ...     init=lambda rng: {"params": {"w": jnp.zeros(())}},
        ...     loss=lambda variables, batch, rng: jnp.mean((variables["params"]["w"] - batch) ** 2),
        ...     batch_size=4,
        ...     batch=lambda step, rows: np.full(4, 3, np.float32)[rows],
        ... )
        >>> sgd = {"optimizer": {"name": "sgd", "learning_rate": 0.25}}
        >>> learner = learners.CompositeLearner({"rules": [{"learner": "a"}], "learners": {"a": sgd}})
        >>> result = learners.train(task, learner, "run", steps=2)
        config: ...
        Step 2: loss 2.2500. Metrics and checkpoints are in .../run.
        >>> float(result.variables["params"]["w"]), result.metrics["updates"]
        (2.25, 2)
    """
    options = Options.read(locals())
    if not isinstance(task, Task):
        raise TypeError(f"`task` must be a learners.Task, not a {type(task).__name__}.")
    check_learner(learner)
    _check_hosts()
    updates = _count_updates(learner.config, options)
    inputs = _read_inputs(learner.config, options.input or {})
    files = open_directory(workdir)
    if options.branch_from:
        _check_apart(options.branch_from, files)
    mesh = mesh_for(axes_of_task(task), mesh)

    # The job sets its mesh where it needs one. Creating, loading and averaging weights all read the axis rules.
    with jax.set_mesh(None), axes_of_task(task).rules_in_force():
        job = Job(task, learner, mesh, inputs)
        say(job.explain(), "")
        return _train(job, options, files, updates)


def _train(job: Job, options: Options, workdir: Files, updates: int) -> TrainResult:
    with contextlib.ExitStack() as stack:
        data = stack.enter_context(contextlib.closing(_open_data(job, options)))
        stack.enter_context(signals.caught(data.on_signal))
        saver = stack.enter_context(Saver(job.learner, options, workdir))
        writer = stack.enter_context(MetricsWriter(workdir, options.tensorboard, job.task.on_log))
        profiler = stack.enter_context(Profiler(workdir, options.profile))
        run = Run(job, options, workdir, data, Stepper(job, options.seed), saver, writer, profiler)
        starter = Starter(job, options, workdir, saver, data)
        while True:
            # After a divergence, the starter finds the decision to go back in the workdir, as it would after a kill.
            result = Loop(run, starter.start(updates), updates).run()
            if result is not None:
                return result


def _open_data(job: Job, options: Options) -> DataIterator:
    if job.task.stream is None:
        return BatchesByStep(job)
    return StreamedBatches(job, job.task.stream, options.restart_stream)


def _check_hosts() -> None:
    """Checks that several hosts have a coordinator.

    A TPU pod finds its chips without one and would train, but its hosts could not agree on a checkpoint.
    """
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        raise ConfigError(
            f"This is one of {jax.process_count()} hosts, and they need a coordinator to save. Add --detect-cluster, "
            "or give --coordinator, --num-processes and --process-id. In Python, call `jax.distributed.initialize`."
        )


def _count_updates(config: Config, options: Options) -> int:
    """Returns how many updates the run makes. For a cooldown, this leaves out the updates that its trunk has made."""
    if options.cooldown:
        cooled(config, 0, options.cooldown)  # refuses a learner without a rate, before anything is written
        return options.cooldown
    total = config.total_steps
    steps = options.steps or total
    if steps is None:
        raise ConfigError("Say how long to train, with --steps or with `total_steps` in the config.")
    if total is None or steps <= total:
        return steps
    last_clock = default_clock(config.inputs)._replace(step=jnp.int32(steps - 1))
    for name, learner in config.learners.items():
        is_active = learner.stop_step is None or steps <= learner.stop_step
        if is_active and any(schedule.at(last_clock) == 0 for schedule in learner.optimizer.rate_schedules):
            raise ConfigError(
                f"--steps {steps} lies beyond `total_steps` ({total}), and the rate of learner '{name}' would be 0 "
                f"there. Pass total_steps={steps} instead, which stretches the schedules."
            )
    return steps


def _read_inputs(config: Config, given: Mapping[str, Any]) -> dict[str, float]:
    """Checks the values of inputs now, since the update would skip every step on one that it cannot use."""
    inputs = {}
    for name, value in given.items():
        if name not in config.inputs:
            raise ConfigError(f"--input: the config has no input '{name}'. {suggest(name, config.inputs)}")
        is_array_scalar = isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0
        try:
            number = values.number(value.item() if is_array_scalar else value)
            inputs[name] = values.FINITE.check(number)
            for use in find_inputs(config):
                if use.name == name:
                    use.check(inputs[name])
        except ValueError as error:
            raise ConfigError(f"--input {name}={value}: {error}") from None
    return inputs


def _check_apart(trunk: str, workdir: Files) -> None:
    """Checks that a branch does not save into the directory of the run that it branches from."""
    trunk_store = Store(checkpoint_directory(trunk))
    branch_store = Store(workdir.path("checkpoints"))
    if trunk_store.files.identity == branch_store.files.identity:
        raise ConfigError(f"--branch-from never writes to {trunk}. Give the branch a --workdir of its own.")
