"""Declares the flags that commands share, and those of `learners train`. It imports no JAX, to keep `--help` quick."""

import dataclasses
import re
from typing import Annotated, Any, Literal

import typer

from learners.errors import ConfigError


def option(text: str, metavar: str | None = None, **limits: Any) -> Any:
    return typer.Option(help=text, metavar=metavar, **limits)


Config = Annotated[str, typer.Argument(help="A YAML, JSON or TOML file, or the name of a recipe such as `default`.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Such as vars.lr=1e-3.")]
TaskName = Annotated[str | None, option("text (the default), text-scanned, digits, or module:function.", "NAME")]
Data = Annotated[str | None, option("Passed to the task; for `text`, the file to learn.", "FILE")]
BatchSize = Annotated[int | None, option("Passed to the task.", "N", min=1)]
Weights = Annotated[
    str | None,
    typer.Option("--weights", "--checkpoint", help="Takes the shapes from any stored weights.", metavar="SOURCE"),
]
Mesh = Annotated[str | None, option("Mesh axes, such as data=2,model=4.", "AXES")]
Transpose = Annotated[list[str] | None, option("Transposes the matrices with these paths in the model.", "REGEX")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, with exact counts.")]


@dataclasses.dataclass(frozen=True)
class TrainFlags:
    """Train a task, or resume the run in its workdir."""

    config: Config
    overrides: Overrides = None
    task: TaskName = None
    data: Data = None
    batch_size: BatchSize = None
    steps: Annotated[int | None, option("The updates to make; total_steps by default.", "N", min=1)] = None
    workdir: Annotated[str | None, option("Where to write and resume; runs/CONFIG-TASK by default.", "DIR")] = None
    seed: Annotated[int, option("Seeds the model and the loss's keys.", "N", min=0, max=2**31 - 1)] = 0
    log_every: Annotated[int, option("Steps between lines of metrics.jsonl.", "N", min=1)] = 10
    eval_every: Annotated[int | None, option("Steps between evaluations; else only at the end.", "N", min=1)] = None
    save_every: Annotated[int, option("Steps between checkpoints.", "N", min=1)] = 200
    keep: Annotated[int | None, option("Keeps only the last N checkpoints.", "N", min=1)] = None
    keep_every: Annotated[int | None, option("Also saves every Nth step, and keeps it for good.", "N", min=1)] = None
    keep_best: Annotated[
        str | None, option("Also keeps the best step, as by eval/loss or max:eval/accuracy.", "METRIC")
    ] = None
    frozen: Annotated[
        Literal["each_step", "once"], option("How often frozen weights are stored.", "each_step|once")
    ] = "each_step"
    save_timeout: Annotated[int, option("Seconds after which a save has failed.", "N", min=1, max=10**6)] = 1200
    from_step: Annotated[int | None, option("Rolls back to this step, once; or branches from it.", "N", min=0)] = None
    skip_batches: Annotated[int, option("With --from-step, passes over this many batches.", "N", min=0)] = 0
    recover: Annotated[int, option("Goes back and on by itself after a divergence, up to N times.", "N", min=0)] = 0
    watch: Annotated[str, option("The metric in which --recover looks for a leap, or none.", "METRIC")] = "loss"
    branch_from: Annotated[str | None, option("A new run goes on from this one's state and data.", "WORKDIR")] = None
    cooldown: Annotated[int | None, option("Lowers a branch's rates to 0 in so many updates.", "STEPS", min=1)] = None
    restart_stream: Annotated[
        bool, typer.Option("--restart-stream", help="Starts the stream anew, if its position does not fit.")
    ] = False
    init_from: Annotated[str | None, option("A new run starts from these stored weights.", "SOURCE")] = None
    transpose: Transpose = None
    allow_missing: Annotated[list[str] | None, option("Leaves that --init-from need not give.", "REGEX")] = None
    allow_unused: Annotated[list[str] | None, option("Stored weights that may be left over.", "REGEX")] = None
    grow: Annotated[list[str] | None, option("Leaves that may be larger than stored.", "REGEX")] = None
    max_skips: Annotated[int, option("This many skipped steps in a row are a divergence.", "N", min=1)] = 50
    migrate: Annotated[bool, typer.Option("--migrate", help="Resume under changed rules or a changed model.")] = False
    rename: Annotated[
        list[str] | None, option("For --init-from, or else --migrate; an empty NEW discards.", "REGEX=NEW")
    ] = None
    input: Annotated[list[str] | None, option("A value for one of the config's inputs.", "NAME=NUMBER")] = None
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Also write TensorBoard events.")] = False
    profile: Annotated[str | None, option("Writes a JAX trace of the steps in between.", "START:STOP")] = None
    mesh: Mesh = None
    simulate: Annotated[bool, typer.Option("--simulate", help="Simulate the mesh's devices on the CPU.")] = False
    coordinator: Annotated[str | None, option("The address of process 0, for several hosts.", "HOST:PORT")] = None
    num_processes: Annotated[int | None, option("With --coordinator.", "N", min=1)] = None
    process_id: Annotated[int | None, option("With --coordinator.", "N", min=0)] = None
    detect_cluster: Annotated[bool, typer.Option("--detect-cluster", help="Let JAX find the other hosts.")] = False

    def keywords(self) -> dict[str, Any]:
        """Returns the keywords of `learners.train`: all flags but those for the task, the config and the devices."""
        keywords = {name: value for name, value in vars(self).items() if name not in _TASK_FLAGS + _DEVICE_FLAGS}
        return keywords | {
            "watch": None if self.watch.lower() == "none" else self.watch,
            "rename": parse_renames(self.rename),
            "input": _parse_inputs(self.input),
            "profile": _parse_profile(self.profile),
        }


# The command uses these itself, to make the positional arguments of `learners.train` and to start the devices.
_TASK_FLAGS = ("config", "overrides", "task", "batch_size", "workdir")
_DEVICE_FLAGS = ("simulate", "coordinator", "num_processes", "process_id", "detect_cluster")


def _parse_inputs(texts: list[str] | None) -> dict[str, str]:
    inputs = {}
    for text in texts or ():
        name, equals, number = text.partition("=")
        if not equals:
            raise ConfigError(f"--input takes NAME=NUMBER, not '{text}'.")
        inputs[name] = number
    return inputs


def _parse_profile(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r" *([0-9]{1,12}) *[:,] *([0-9]{1,12}) *", text)
    if match is None:
        raise ConfigError(f"--profile takes START:STOP, such as 10:20, not '{text}'.")
    return int(match[1]), int(match[2])


def parse_renames(texts: list[str] | None) -> dict[Any, Any]:
    """Converts the values of `--rename REGEX=NEW` to a `rename` mapping. An empty NEW becomes None."""
    renames = {}
    for text in texts or ():
        pattern, _, new_path = text.rpartition("=")
        if not pattern:
            raise ConfigError(r"--rename takes REGEX=NEW, as in 'encoder/(.*)=backbone/\1'.")
        renames[_split_at_plus(pattern)] = _split_at_plus(new_path) or None
    return renames


def _split_at_plus(text: str) -> str | tuple[str, ...]:
    """Splits a side of `--rename` that joins several paths with ` + `. The spaces tell it from a regex's `+`."""
    return tuple(text.split(" + ")) if " + " in text else text
