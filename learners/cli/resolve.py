"""From the command line's flags to a task, to stored weights, or to a mesh to plan for."""

import dataclasses
import importlib
import inspect
import os
import sys
from pathlib import Path

import jax
from jax.sharding import AbstractMesh, AxisType

from learners.errors import ConfigError, MissingExtra, suggest
from learners.jobs.job import Task
from learners.jobs.meshes import parse_mesh
from learners.weights.conversion import Transpose
from learners.weights.formats import shapes

_BUILT_IN = {
    "text": "learners.tasks.text:task",
    "text-scanned": "learners.tasks.text:scanned_task",
    "digits": "learners.tasks.digits:task",
}


def task(name: str | None, data: str | None, batch_size: int | None) -> Task:
    name = name or "text"
    module, _, attribute = _BUILT_IN.get(name, name).rpartition(":")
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
    given = {key: value for key, value in {"data": data, "batch_size": batch_size}.items() if value is not None}
    try:
        inspect.signature(factory).bind(**given)
    except TypeError as error:
        raise ConfigError(
            f"--task {name}: {error}. A task gets `data` and `batch_size` if those options are given."
        ) from None
    result = factory(**given)
    if not isinstance(result, Task):
        raise ConfigError(f"--task {name} returned a {type(result).__name__}, not a learners.Task.")
    return dataclasses.replace(result, name=name)


def target(
    name: str | None, data: str | None, batch_size: int | None, weights: str | None
) -> Task | dict[str, dict[str, jax.ShapeDtypeStruct]]:
    """A task, or abstract variables."""
    if weights is not None and (name or data or batch_size):
        raise ConfigError("Give only one of --task (with its options) and --weights.")
    return task(name, data, batch_size) if weights is None else shapes(weights)


def default_workdir(config: str, task: str | None) -> str:
    return os.path.join("runs", f"{Path(config).stem}-{(task or 'text').replace(':', '-')}")


def transform(transpose: list[str] | None) -> Transpose | None:
    return Transpose(transpose) if transpose else None


def abstract_mesh(mesh: str | None) -> AbstractMesh | None:
    """A mesh without devices, which is enough to plan for."""
    if mesh is None:
        return None
    sizes = parse_mesh(mesh)
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))
