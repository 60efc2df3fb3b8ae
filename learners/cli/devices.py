"""Sets up simulated devices and joins the other hosts. This must happen before a task's module uses JAX."""

import math
import os

import jax

from learners.cli.flags import TrainFlags
from learners.errors import ConfigError
from learners.jobs.meshes import parse_mesh


def start_devices(flags: TrainFlags) -> None:
    if flags.simulate:
        _simulate(flags.mesh, flags.num_processes or 1)
    cluster_flags = (flags.coordinator, flags.num_processes, flags.process_id)
    if flags.detect_cluster or any(flag is not None for flag in cluster_flags):
        _join_cluster(flags.coordinator, flags.num_processes, flags.process_id, flags.detect_cluster)


def _simulate(mesh: str | None, hosts: int) -> None:
    """Gives this process its share of the mesh's devices, as simulated CPU devices."""
    mesh_size = math.prod(parse_mesh(mesh).values()) if mesh else 0
    if mesh_size == 0 or mesh_size % hosts:
        raise ConfigError("--simulate needs a --mesh whose devices divide evenly among the processes.")
    devices = mesh_size // hosts
    # A device that waits in a collective blocks a thread, and it may wait in several at once. With XLA's default of
    # one thread for each device or core, none may be left to run the device that all the others are waiting for.
    os.environ.setdefault("PJRT_NPROC", str(max(32, 4 * devices)))
    # Simulated devices also deadlock in a program that was loaded from the compilation cache.
    jax.config.update("jax_enable_compilation_cache", False)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices)


def _join_cluster(address: str | None, process_count: int | None, process_id: int | None, detect: bool) -> None:
    if not detect and (address is None or process_count is None or process_id is None):
        raise ConfigError("Give --coordinator, --num-processes and --process-id together, or --detect-cluster.")
    if address is not None and not address.rpartition(":")[2].isdecimal():
        raise ConfigError(f"--coordinator takes HOST:PORT, not '{address}'.")
    if process_count is not None and process_id is not None and process_id >= process_count:
        raise ConfigError(f"--process-id counts from 0, so it must be below --num-processes ({process_count}).")
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow a SIGTERM
    jax.distributed.initialize(
        address,
        process_count,
        process_id,
        # Detection may ask a cloud's metadata server, and an unbound coordinator listens on every interface.
        cluster_detection_method=None if detect else "deactivate",
        coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or address,
    )
