"""The command line. JAX is imported inside the commands, so that `--help` answers at once."""

import json
import os
import sys
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from learners.errors import CheckpointError, ConfigError, MissingExtra

if TYPE_CHECKING:
    from learners.reports.render import Report

app = typer.Typer(
    help="Train, explain and size JAX models from an optimizer config.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _option(text: str, metavar: str | None = None, **limits: Any) -> Any:
    return typer.Option(help=text, metavar=metavar, **limits)


Config = Annotated[str, typer.Argument(help="A YAML, JSON or TOML file, or the name of a recipe such as `default`.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as vars.lr=1e-3.")]
TaskName = Annotated[str | None, _option("text (the default), text-scanned, digits, or module:function.", "TASK")]
Data = Annotated[str | None, _option("Passed to the task; for `text`, the file to learn.", "FILE")]
BatchSize = Annotated[int | None, _option("Passed to the task.", "N", min=1)]
Weights = Annotated[
    str | None,
    typer.Option("--weights", "--checkpoint", help="Takes the shapes from any stored weights.", metavar="SOURCE"),
]
Mesh = Annotated[str | None, _option("Mesh axes, such as data=2,model=4.", "AXES")]
Transpose = Annotated[list[str] | None, _option("Transposes the matrices with these paths in the model.", "REGEX")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, with exact counts.")]


@app.command()
def train(
    config: Config,
    overrides: Overrides = None,
    task: TaskName = None,
    data: Data = None,
    batch_size: BatchSize = None,
    steps: Annotated[int | None, _option("The updates to make; total_steps by default.", "N", min=1)] = None,
    workdir: Annotated[str | None, _option("Where to write and resume; runs/CONFIG-TASK by default.", "DIR")] = None,
    seed: Annotated[int, _option("Seeds the model and the loss's keys.", "N", min=0, max=2**31 - 1)] = 0,
    log_every: Annotated[int, _option("Steps between lines of metrics.jsonl.", "N", min=1)] = 10,
    eval_every: Annotated[int | None, _option("Steps between evaluations; else only at the end.", "N", min=1)] = None,
    save_every: Annotated[int, _option("Steps between checkpoints.", "N", min=1)] = 200,
    keep: Annotated[int | None, _option("Keeps only the last N checkpoints.", "N", min=1)] = None,
    keep_every: Annotated[int | None, _option("Also saves every Nth step, and keeps it for good.", "N", min=1)] = None,
    keep_best: Annotated[
        str | None, _option("Also keeps the lowest, as in eval/live/loss; or the highest, after max:.", "METRIC")
    ] = None,
    frozen: Annotated[
        Literal["each_step", "once"], _option("How often frozen weights are stored.", "each_step|once")
    ] = "each_step",
    save_timeout: Annotated[int, _option("Seconds after which a save has failed.", "N", min=1, max=10**6)] = 1200,
    from_step: Annotated[int | None, _option("Rolls back to this step, once.", "N", min=0)] = None,
    skip_batches: Annotated[int, _option("With --from-step, passes over this many batches.", "N", min=0)] = 0,
    restart_stream: Annotated[
        bool, typer.Option("--restart-stream", help="If its position is for other hosts, starts the stream anew.")
    ] = False,
    init_from: Annotated[str | None, _option("A new run starts from these stored weights.", "SOURCE")] = None,
    transpose: Transpose = None,
    allow_missing: Annotated[list[str] | None, _option("Leaves that --init-from need not give.", "REGEX")] = None,
    allow_unused: Annotated[list[str] | None, _option("Stored weights that may be left over.", "REGEX")] = None,
    max_skips: Annotated[int, _option("Stops after this many skipped steps in a row.", "N", min=1)] = 50,
    migrate: Annotated[bool, typer.Option("--migrate", help="Resume under changed rules or a changed model.")] = False,
    rename: Annotated[
        list[str] | None, _option("For --init-from, or else --migrate; an empty NEW discards.", "REGEX=NEW")
    ] = None,
    input: Annotated[list[str] | None, _option("A value for one of the config's inputs.", "NAME=NUMBER")] = None,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Also write TensorBoard events.")] = False,
    mesh: Mesh = None,
    simulate: Annotated[bool, typer.Option("--simulate", help="Simulate the mesh's devices on the CPU.")] = False,
    coordinator: Annotated[str | None, _option("The address of process 0, for several hosts.", "HOST:PORT")] = None,
    num_processes: Annotated[int | None, _option("With --coordinator.", "N", min=1)] = None,
    process_id: Annotated[int | None, _option("With --coordinator.", "N", min=0)] = None,
    detect_cluster: Annotated[bool, typer.Option("--detect-cluster", help="Let JAX find the other hosts.")] = False,
) -> None:
    """Train a task, and resume by itself if the workdir has a checkpoint."""
    from learners import CompositeLearner, load_config
    from learners.cli import devices, sources
    from learners.cli.train import loop
    from learners.cli.train.options import Options
    from learners.jobs.job import Job
    from learners.weights.loading import Conversion

    if skip_batches and from_step is None:
        raise ConfigError("--skip-batches needs --from-step, which may name the newest step.")
    if init_from is None and (transpose or allow_missing or allow_unused):
        raise ConfigError("--transpose, --allow-missing and --allow-unused need --init-from.")
    renames = sources.renames(rename or ())
    grid = devices.start(mesh, simulate, devices.Cluster(coordinator, num_processes, process_id, detect_cluster))
    work = sources.task(task, data, batch_size)  # before the config, which may name what its module registers
    learner = CompositeLearner(load_config(config, overrides or ()))
    options = Options(
        workdir=workdir or sources.default_workdir(config, task),
        steps=sources.updates(learner.config, steps),
        seed=seed,
        task=task or "text",
        data=data,
        log_every=log_every,
        eval_every=eval_every,
        save_every=save_every,
        keep=keep,
        keep_every=keep_every,
        keep_best=keep_best,
        frozen=frozen,
        save_timeout=save_timeout,
        from_step=from_step,
        max_skips=max_skips,
        migrate=migrate,
        rename=renames if init_from is None else {},
        init_from=init_from,
        conversion=Conversion(renames, sources.transform(transpose), allow_missing or (), allow_unused or ()),
        skip_batches=skip_batches,
        restart_stream=restart_stream,
        tensorboard=tensorboard,
        inputs=sources.inputs(learner.config, input or ()),
    )
    raise typer.Exit(loop.train(Job(work, learner, grid), options))


@app.command()
def explain(
    config: Config,
    overrides: Overrides = None,
    task: TaskName = None,
    data: Data = None,
    weights: Weights = None,
    mesh: Mesh = None,
    plot: Annotated[str | None, _option("Draws the schedules into this picture.", "FILE")] = None,
    as_json: AsJson = False,
) -> None:
    """Show who owns each parameter, what happens to it, and what its state costs."""
    from learners import CompositeLearner, Task, load_config
    from learners.cli import devices, sources
    from learners.jobs.job import Job
    from learners.jobs.meshes import sharded_shapes

    grid, target = devices.abstract_mesh(mesh), sources.target(task, data, None, weights)
    learner = CompositeLearner(load_config(config, overrides or ()))
    report = learner.explain(
        Job(target, learner, grid).shapes if isinstance(target, Task) else sharded_shapes(learner, target, grid)
    )
    if plot:
        report.plot_schedules(plot)
    _show(report, as_json)


@app.command()
def fit(
    config: Config,
    tpu: Annotated[str, _option("The slice, such as v5e:16x16 or v5p:4x4x4.", "SLICE")],
    overrides: Overrides = None,
    mesh: Mesh = None,
    slices: Annotated[int, _option("How many such slices.", "N", min=1)] = 1,
    task: TaskName = None,
    data: Data = None,
    batch_size: BatchSize = None,
    weights: Weights = None,
    as_json: AsJson = False,
) -> None:
    """Compile for a TPU slice without having one, and report the memory per chip."""
    os.environ["JAX_PLATFORMS"] = "cpu"  # the TPU runtime is to compile, not to look for chips
    from learners import fit, load_config
    from learners.cli import sources

    target = sources.target(task, data, batch_size, weights)
    _show(fit(load_config(config, overrides or ()), target, tpu=tpu, mesh=mesh, slices=slices), as_json)


@app.command()
def inspect(
    directory: Annotated[str, typer.Argument(metavar="DIR", help="A checkpoint directory, or a workdir.")],
    as_json: AsJson = False,
) -> None:
    """Show the steps, sizes, learners and config of a checkpoint directory."""
    from learners.cli import inspection
    from learners.weights.sources import checkpoint_directory

    _show(inspection.inspect(checkpoint_directory(directory)), as_json)


@app.command()
def export(
    checkpoints: Annotated[str, typer.Argument(help="A checkpoint directory or a workdir, or any stored weights.")],
    out: Annotated[str, typer.Argument(metavar="OUT.safetensors", help="A large model becomes shards beside it.")],
    step: Annotated[int | None, _option("The newest by default.", "N", min=0)] = None,
    average: Annotated[str | None, _option("Writes this average instead of the live weights.", "NAME")] = None,
    slow: Annotated[bool, typer.Option("--slow", help="Writes the slow or evaluation weights instead.")] = False,
    dtype: Annotated[str | None, _option("For all floating-point arrays, such as bfloat16.", "TYPE")] = None,
    select: Annotated[str | None, _option("Writes only the leaves with these paths.", "REGEX")] = None,
    unroll: Annotated[bool, typer.Option("--unroll", help="Writes stacks layer by layer.")] = False,
    rename: Annotated[list[str] | None, _option("An empty NEW leaves a leaf out.", "REGEX=NEW")] = None,
    transpose: Transpose = None,
    max_shard_bytes: Annotated[int, _option("The size of one file.", "N", min=1)] = 5 * 10**9,
) -> None:
    """Write a checkpoint's weights as safetensors."""
    from learners.cli import sources
    from learners.weights.exporting import Export, export_stored
    from learners.weights.ours import Choice

    how = Export(sources.renames(rename or ()), sources.transform(transpose), dtype, select, max_shard_bytes)
    files = export_stored(checkpoints, out, step, Choice(average, slow), unroll, how)
    print(f"Wrote {out}." if files == 1 else f"Wrote {files} shards and {out}.index.json.")


@app.command()
def schema() -> None:
    """Print the config's JSON Schema, for editors."""
    from learners.config.json_schema import json_schema

    print(json.dumps(json_schema(), indent=2))


def _show(report: "Report", as_json: bool) -> None:
    print(json.dumps(report.to_dict(), indent=2) if as_json else report)


def main() -> None:
    try:
        app(prog_name="learners")
    except (ConfigError, CheckpointError, MissingExtra, OSError) as error:
        _fail(str(error))
    except (MemoryError, RuntimeError, ValueError) as error:
        if not isinstance(error, MemoryError) and not str(error).startswith("RESOURCE_EXHAUSTED"):
            raise
        _fail(f"Out of memory. Lower --batch-size, or raise `microbatches` or the mesh's size.\n{error}")


def _fail(message: str) -> None:
    print(message, file=sys.stderr)
    sys.exit(2)
