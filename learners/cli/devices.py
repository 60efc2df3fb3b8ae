"""Simulated devices and other hosts. JAX must know of them before a task's module can use it."""

import math
import os

import jax

from learners.cli.flags import TrainFlags
from learners.errors import ConfigError
from learners.jobs.meshes import parse_mesh


def start_devices(flags: TrainFlags) -> None:
    if flags.simulate:
        _simulate(flags.mesh, flags.num_processes or 1)
    cluster = (flags.coordinator, flags.num_processes, flags.process_id)
    if flags.detect_cluster or cluster != (None, None, None):
        _join(*cluster, flags.detect_cluster)


def _simulate(mesh: str | None, hosts: int) -> None:
    count = math.prod(parse_mesh(mesh).values()) if mesh else 0
    if count == 0 or count % hosts:
        raise ConfigError("--simulate needs a --mesh whose devices divide evenly among the processes.")
    devices = count // hosts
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
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow a SIGTERM
    jax.distributed.initialize(
        address,
        count,
        index,
        # Detection may ask a cloud's metadata server, and an unbound coordinator listens on every interface.
        cluster_detection_method=None if detect else "deactivate",
        coordinator_bind_address=os.environ.get("JAX_COORDINATOR_BIND_ADDRESS") or address,
    )
