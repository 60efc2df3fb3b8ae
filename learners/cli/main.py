"""The command line. JAX is imported inside the commands, so that `--help` answers at once."""

import contextlib
import json
import os
import sys
from inspect import signature
from typing import TYPE_CHECKING, Annotated, Any

import typer

import learners
from learners.cli.flags import (
    AsJson,
    BatchSize,
    Config,
    Data,
    Mesh,
    Overrides,
    TaskName,
    TrainFlags,
    Transpose,
    Weights,
    option,
    parse_renames,
)
from learners.errors import CheckpointError, ConfigError, DivergenceError, MissingExtra, printable

if TYPE_CHECKING:
    from learners.reports.render import Report

app = typer.Typer(
    help="Train, explain and size JAX models from an optimizer config.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(learners.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_show_version)] = False,
) -> None: ...


@app.command(help=TrainFlags.__doc__)
def train(**flag_values: Any) -> None:
    flags = TrainFlags(**flag_values)
    keywords = flags.keywords()

    import jax

    from learners.cli import devices, resolve, tracebacks
    from learners.training import signals

    devices.start_devices(flags)
    # During start-up, a signal may end a lone host at once. Several hosts must end together, or the rest would wait.
    signal_handling = signals.caught() if jax.process_count() > 1 else contextlib.nullcontext()
    with signal_handling:
        # The task comes first, since its module may register an optimizer or a schedule that the config names.
        task = resolve.task(flags.task, flags.data, flags.batch_size)
        config = learners.load_config(flags.config, flags.overrides or ())
        learner = learners.CompositeLearner(config)
        workdir = flags.workdir or resolve.default_workdir(flags.config, flags.task)
        with tracebacks.hiding_save_tracebacks():
            learners.train(task, learner, workdir, **keywords)


# Typer reads a command's flags from its signature.
train.__signature__ = signature(TrainFlags)  # type: ignore[attr-defined]


@app.command()
def explain(
    config: Config,
    overrides: Overrides = None,
    task: TaskName = None,
    data: Data = None,
    weights: Weights = None,
    mesh: Mesh = None,
    plot: Annotated[str | None, option("Draws the schedules into this picture.", "FILE")] = None,
    as_json: AsJson = False,
) -> None:
    """Show who owns each parameter, and what its state costs."""
    from learners import CompositeLearner, Task, load_config
    from learners.cli import resolve
    from learners.jobs.job import Job
    from learners.jobs.meshes import sharded_shapes

    abstract_mesh = resolve.abstract_mesh(mesh)
    target = resolve.target(task, data, batch_size=None, weights=weights)
    learner = CompositeLearner(load_config(config, overrides or ()))
    if isinstance(target, Task):
        report = Job(target, learner, abstract_mesh).explain()
    else:
        report = learner.explain(sharded_shapes(learner, target, abstract_mesh))
    if plot:
        report.plot_schedules(plot)
    _show(report, as_json)


@app.command()
def fit(
    config: Config,
    overrides: Overrides = None,
    gpu: Annotated[str | None, option("The GPUs, such as h100:8, h200:256 or a100:1.", "CARD:COUNT")] = None,
    tpu: Annotated[str | None, option("Or a TPU slice, such as v5e:16x16 or v5p:4x4x4.", "SLICE")] = None,
    mesh: Mesh = None,
    slices: Annotated[int, option("How many such slices, or groups of GPUs.", "N", min=1)] = 1,
    task: TaskName = None,
    data: Data = None,
    batch_size: BatchSize = None,
    weights: Weights = None,
    as_json: AsJson = False,
) -> None:
    """Report what a step costs on GPUs or a TPU slice, without having them."""
    os.environ["JAX_PLATFORMS"] = "cpu"  # the GPU and TPU runtimes must only compile, and not look for chips
    from learners import fit, load_config
    from learners.cli import resolve

    target = resolve.target(task, data, batch_size, weights)
    loaded_config = load_config(config, overrides or ())
    report = fit(loaded_config, target, tpu=tpu, gpu=gpu, mesh=mesh, slices=slices)
    _show(report, as_json)


@app.command()
def inspect(
    directory: Annotated[str, typer.Argument(metavar="DIR", help="A checkpoint directory, or a workdir.")],
    as_json: AsJson = False,
) -> None:
    """Show a checkpoint directory's steps, learners and config."""
    from learners.cli import inspection

    _show(inspection.inspect(directory), as_json)


@app.command()
def export(
    checkpoints: Annotated[str, typer.Argument(help="A checkpoint directory or a workdir, or any stored weights.")],
    out: Annotated[str, typer.Argument(metavar="OUT.safetensors", help="A large model becomes shards beside it.")],
    step: Annotated[int | None, option("The newest by default.", "N", min=0)] = None,
    average: Annotated[str | None, option("Writes this average instead.", "NAME")] = None,
    slow: Annotated[bool | None, typer.Option(help="--no-slow writes the live weights, not those to evaluate.")] = None,
    ema_width: Annotated[float | None, option("Rebuilds a power EMA of this width instead.", "WIDTH")] = None,
    dtype: Annotated[str | None, option("For all floating-point arrays, such as bfloat16.", "TYPE")] = None,
    select: Annotated[str | None, option("Writes only the leaves with these paths.", "REGEX")] = None,
    unroll: Annotated[bool, typer.Option("--unroll", help="Writes stacks layer by layer.")] = False,
    experts: Annotated[str | None, option("With --unroll, also unrolls under this prefix of a layer.", "REGEX")] = None,
    rename: Annotated[list[str] | None, option("An empty NEW leaves a leaf out; 'A + B' joins.", "REGEX=NEW")] = None,
    transpose: Transpose = None,
    fused_axis: Annotated[int | None, option("The axis along which --rename joins leaves.", "N")] = None,
    max_shard_bytes: Annotated[int, option("The size of one file.", "N", min=1)] = 5 * 10**9,
) -> None:
    """Write a checkpoint's weights as safetensors."""
    from learners.cli import resolve
    from learners.weights.exporting import ExportOptions, export_stored
    from learners.weights.ours import WeightChoice

    options = ExportOptions(
        parse_renames(rename), resolve.transform(transpose), fused_axis, dtype, select, max_shard_bytes
    )
    choice = WeightChoice(average, slow, ema_width)
    expert_stacks = [{"match": experts}] if experts else []
    file_count = export_stored(checkpoints, out, step, choice, unroll, expert_stacks, options)
    if file_count == 1:
        print(f"Wrote {out}.")
    else:
        print(f"Wrote {file_count} shards and {out}.index.json.")


@app.command()
def schema() -> None:
    """Print the config's JSON Schema, for editors."""
    from learners.config.json_schema import json_schema

    print(json.dumps(json_schema(), indent=2))


def _show(report: "Report", as_json: bool) -> None:
    print(json.dumps(report.to_dict(), indent=2) if as_json else report)


def main() -> None:
    """Runs the command. An error that the user can mend ends in a message, without a traceback."""
    try:
        app(prog_name="learners")
    except DivergenceError as error:
        _fail(str(error), status=1)
    except (ConfigError, CheckpointError, MissingExtra, OSError) as error:
        _fail(str(error))
    except (MemoryError, RuntimeError, ValueError) as error:
        is_out_of_memory = isinstance(error, MemoryError) or str(error).startswith("RESOURCE_EXHAUSTED")
        if not is_out_of_memory:
            raise
        _fail(f"Out of memory. Lower --batch-size, or raise `microbatches` or the mesh's size.\n{error}")


def _fail(message: str, status: int = 2) -> None:
    print(printable(message), file=sys.stderr)
    sys.exit(status)
