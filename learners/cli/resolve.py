"""Turns the command line's flags into a task, the shapes of stored weights, or a mesh to plan for."""

import dataclasses
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path

import jax
from jax.sharding import AbstractMesh, AxisType

from learners.errors import ConfigError, MissingExtra, suggest
from learners.jobs.job import Task
from learners.jobs.meshes import parse_mesh
from learners.weights.conversion import Transpose
from learners.weights.formats import shapes

_BUILT_IN_TASKS = {
    "text": "learners.tasks.text:task",
    "text-scanned": "learners.tasks.text:scanned_task",
    "digits": "learners.tasks.digits:task",
}


def task(name: str | None, data: str | None, batch_size: int | None) -> Task:
    """Calls the function that `--task` names, with those of `--data` and `--batch-size` that are given."""
    name = name or "text"
    factory = _import_factory(name)
    arguments: dict[str, object] = {}
    if data is not None:
        arguments["data"] = data
    if batch_size is not None:
        arguments["batch_size"] = batch_size
    try:
        inspect.signature(factory).bind(**arguments)
    except TypeError as error:
        raise ConfigError(
            f"--task {name}: {error}. A task gets `data` and `batch_size` if those options are given."
        ) from None
    result = factory(**arguments)
    if not isinstance(result, Task):
        raise ConfigError(f"--task {name} returned a {type(result).__name__}, not a learners.Task.")
    return dataclasses.replace(result, name=name)


def _import_factory(name: str) -> Callable[..., object]:
    """Imports the function that makes a task, given a built-in task's name or `module:function`."""
    module, _, attribute = _BUILT_IN_TASKS.get(name, name).rpartition(":")
    if not all(part.isidentifier() for part in (*module.split("."), attribute)):
        raise ConfigError(f"--task takes text, text-scanned, digits or module:function, not '{name}'.")
    sys.path.append(os.getcwd())  # unlike `python -m`, an installed command does not look here
    try:
        imported = importlib.import_module(module)
    except MissingExtra:
        raise
    except ImportError as error:
        raise ConfigError(f"--task {name}: {error}.") from None
    factory = getattr(imported, attribute, None)
    if not callable(factory):
        functions = [key for key, value in vars(imported).items() if inspect.isfunction(value)]
        raise ConfigError(f"--task {name}: {module} has no function '{attribute}'. {suggest(attribute, functions)}")
    return factory


def target(
    name: str | None, data: str | None, batch_size: int | None, weights: str | None
) -> Task | dict[str, dict[str, jax.ShapeDtypeStruct]]:
    """Returns what `explain` and `fit` work on: a task, or with `--weights` the stored variables as abstract arrays."""
    if weights is None:
        if name is None:
            print("The model is the built-in task `text`. For your own, give --task or --weights.", file=sys.stderr)
        return task(name, data, batch_size)
    if name or data or batch_size:
        raise ConfigError("Give only one of --task (with its options) and --weights.")
    return shapes(weights)


def default_workdir(config: str, task: str | None) -> str:
    config_name = Path(config).stem
    task_name = (task or "text").replace(":", "-")
    return os.path.join("runs", f"{config_name}-{task_name}")


def transform(transpose: list[str] | None) -> Transpose | None:
    return Transpose(transpose) if transpose else None


def abstract_mesh(mesh: str | None) -> AbstractMesh | None:
    """Returns the mesh that `--mesh` describes. It has no devices, since a plan needs none."""
    if mesh is None:
        return None
    sizes = parse_mesh(mesh)
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))
