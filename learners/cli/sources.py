"""From the command line's options to a task or stored weights, to a mesh, and to the length of a run."""

import importlib
import inspect
import math
import os
import sys
from collections.abc import Iterable
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, Mesh

from learners.cli.options import Training
from learners.config import values
from learners.config.calls import default_clock, find_inputs
from learners.config.schema import Config
from learners.errors import ConfigError, MissingExtra, printable, suggest
from learners.jobs.job import Task, axes_of_task
from learners.jobs.meshes import make_mesh, parse_mesh
from learners.weights.conversion import Transpose
from learners.weights.sources import shapes

_BUILT_IN = {
    "text": "learners.cli.tasks.text:task",
    "text-scanned": "learners.cli.tasks.text:scanned_task",
    "digits": "learners.cli.tasks.digits:task",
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
    return result


def target(
    name: str | None, data: str | None, batch_size: int | None, weights: str | None
) -> Task | dict[str, dict[str, jax.ShapeDtypeStruct]]:
    """A task, or abstract variables."""
    if weights is not None and (name or data or batch_size):
        raise ConfigError("Give only one of --task (with its options) and --weights.")
    return task(name, data, batch_size) if weights is None else shapes(weights)


def updates(config: Config, steps: int | None) -> int:
    """How many a run makes."""
    total = config.total_steps
    if steps is None:
        if total is None:
            raise ConfigError("Say how long to train, with --steps or with `total_steps` in the config.")
        return total
    for name, learner in config.learners.items() if total and steps > total else ():
        last = default_clock(config.inputs)._replace(step=jnp.int32(steps - 1))
        runs = learner.stop_step is None or steps <= learner.stop_step
        if runs and any(schedule.at(last) == 0 for schedule in learner.optimizer.rate_schedules):
            raise ConfigError(
                f"--steps {steps} lies beyond `total_steps` ({total}), and the rate of learner '{name}' would be 0 "
                f"there. Pass total_steps={steps} instead, which stretches the schedules."
            )
    return steps


def default_workdir(config: str, task: str | None) -> str:
    return os.path.join("runs", f"{Path(config).stem}-{(task or 'text').replace(':', '-')}")


def transform(transpose: list[str] | None) -> Transpose | None:
    return Transpose(transpose) if transpose else None


def inputs(config: Config, texts: Iterable[str]) -> dict[str, float]:
    """Checked now, since the update would skip every step on a value that it cannot use."""
    given = {}
    for text in texts:
        name, equals, number = text.partition("=")
        if not equals or name not in config.inputs:
            raise ConfigError(
                f"--input {text}: expected NAME=NUMBER for one of `inputs`. {suggest(name, config.inputs)}"
            )
        try:
            given[name] = values.FINITE.check(values.number(number))
            for use in find_inputs(config):
                if use.name == name:
                    use.check(given[name])
        except ValueError as error:
            raise ConfigError(f"--input {text}: {error}") from None
    return given


def start_devices(options: Training) -> None:
    """Starts JAX, which must happen before a task's module can use it."""
    mesh, cluster = options.mesh, (options.coordinator, options.num_processes, options.process_id)
    sizes, hosts = parse_mesh(mesh) if mesh else None, options.num_processes or 1
    count = math.prod(sizes.values()) if sizes else hosts
    if options.simulate:
        if sizes is None or count % hosts:
            raise ConfigError("--simulate needs a --mesh whose devices divide evenly among the processes.")
        _simulate(count // hosts)
    if options.detect_cluster or cluster != (None, None, None):
        _join(*cluster, options.detect_cluster)
    if jax.process_count() > 1 and not jax.distributed.is_initialized():
        # A TPU pod finds its chips by itself and would train, but its hosts could not agree on a checkpoint.
        raise ConfigError(
            f"This is one of {jax.process_count()} hosts, and they need a coordinator to save. Add --detect-cluster, "
            "or give --coordinator, --num-processes and --process-id."
        )
    if sizes is None:
        return
    if count > jax.device_count() or (jax.process_count() > 1 and count < jax.device_count()):
        raise ConfigError(
            f"The mesh {mesh} has {count} devices, but JAX sees {jax.device_count()}. "
            "Change the mesh, or add --simulate to try it on the CPU."
        )


def mesh_for(task: Task, mesh: str | None) -> Mesh | None:
    """With no mesh asked for, one host uses one device, and several split the batch over all devices."""
    if not mesh and jax.process_count() == 1:
        return None
    axes = axes_of_task(task)
    sizes = parse_mesh(mesh) if mesh else axes.default_sizes(data=jax.device_count())
    return make_mesh(sizes, jax.devices()[: math.prod(sizes.values())], axes)


def _simulate(devices: int) -> None:
    # A device that waits in a collective blocks a thread, and it may wait in several at once. With XLA's default of
    # one thread for each device or core, none may be left to run the device that all the others are waiting for.
    os.environ.setdefault("PJRT_NPROC", str(max(32, 4 * devices)))
    jax.config.update("jax_enable_compilation_cache", False)  # they deadlock too in a program that was loaded from it
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)


def _join(address: str | None, count: int | None, index: int | None, detect: bool) -> None:
    if not detect and (address is None or count is None or index is None):
        raise ConfigError("Give --coordinator, --num-processes and --process-id together, or --detect-cluster.")
    if address is not None and not address.rpartition(":")[2].isdecimal():
        raise ConfigError(f"--coordinator takes HOST:PORT, not '{address}'.")
    if count is not None and index is not None and index >= count:
        raise ConfigError(f"--process-id counts from 0, so it must be below --num-processes ({count}).")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address,
        count,
        index,
        # Detection may ask a cloud's metadata server, and an unbound coordinator listens on every interface.
        cluster_detection_method=None if detect else "deactivate",
        coordinator_bind_address=address,
    )


def abstract_mesh(mesh: str | None) -> AbstractMesh | None:
    """A mesh without devices, which is enough to plan for."""
    if mesh is None:
        return None
    sizes = parse_mesh(mesh)
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))


def say(*lines: object) -> None:
    if jax.process_index() == 0:
        print(*map(printable, lines), sep="\n", flush=True)
