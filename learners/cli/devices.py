"""From command-line options to a mesh, across one host or several, of which one speaks."""

import math
import os

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh

from learners.cli.options import Training
from learners.errors import ConfigError
from learners.jobs.meshes import make_mesh, parse_mesh


def start(options: Training) -> Mesh | None:
    """Starts JAX, and returns the mesh. One host with no mesh asked for uses one device."""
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
        return make_mesh({"data": jax.device_count()}, jax.devices()) if jax.process_count() > 1 else None
    if count > jax.device_count() or (jax.process_count() > 1 and count < jax.device_count()):
        raise ConfigError(
            f"The mesh {mesh} has {count} devices, but JAX sees {jax.device_count()}. "
            "Change the mesh, or add --simulate to try it on the CPU."
        )
    return make_mesh(sizes, jax.devices()[:count])


def _simulate(devices: int) -> None:
    # A device that waits in a collective blocks a thread, and it may wait in several at once. With XLA's default of
    # one thread for each device or core, none may be left to run the device that all the others are waiting for.
    os.environ.setdefault("PJRT_NPROC", str(max(32, 4 * devices)))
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
        print(*lines, sep="\n", flush=True)
