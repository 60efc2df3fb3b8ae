"""Makes compile-only TPUs and GPUs, and reads collectives and cycles from a program that was compiled for them.

A compile-only device describes a chip to the compiler. A program can be compiled for it on any host, but cannot run.
"""

import dataclasses
import functools
import importlib.util
import os
import re
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import topologies

from learners.errors import ConfigError, listing, missing_extra
from learners.sizing.cards import CARDS, GPUS_PER_NODE, Card
from learners.sizing.hlo import COLLECTIVES, device_bytes

HBM_BYTES = {"v4": 32 * 2**30, "v5e": 16 * 2**30, "v5p": 95 * 2**30, "v6e": 32 * 2**30}
_OFFLINE_ENVIRONMENT = {
    # Without these, the runtime looks for a cloud metadata server when it loads.
    "TPU_SKIP_MDS_QUERY": "1",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
}
_MAX_GPUS = 2**17  # each gets an object, so a slip of the finger could fill the memory
_COLLECTIVE = re.compile(rf"= (?P<type>\(.*?\)|\S+) (?P<name>{'|'.join(COLLECTIVES)})(?:-start)?\(")


def devices(topology: str, slices: int = 1) -> Sequence[jax.Device]:
    """Returns compile-only TPUs, such as the 256 of `v5e:16x16`, `slices` times over."""
    if not re.fullmatch(rf"({'|'.join(HBM_BYTES)}):\d+(x\d+){{1,2}}", topology):
        raise ConfigError(f"Cannot read the TPU '{topology}'. Write v5e:16x16 or v5p:4x4x4, for {listing(HBM_BYTES)}.")
    if importlib.util.find_spec("libtpu") is None:
        raise missing_extra("Compiling for a TPU", "tpu")
    for name, value in _OFFLINE_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    options = {"num_slices": slices} if slices > 1 else {}
    try:
        tpus: Sequence[jax.Device] = topologies.get_topology_desc(topology, "tpu", **options).devices
    except RuntimeError as error:
        raise ConfigError(f"The TPU compiler refuses '{topology}': {str(error).splitlines()[0]}") from None
    return tpus


def card_of(gpu: str) -> Card:
    """Returns the card that a text such as `h100:8` names."""
    name = gpu.partition(":")[0]
    if name not in CARDS:
        raise ConfigError(f"Unknown GPU '{name}'. Write a card and a count, such as h100:8, for {listing(CARDS)}.")
    return CARDS[name]


def gpus(gpu: str, slices: int = 1) -> Sequence[jax.Device]:
    """Returns compile-only GPUs, such as the 8 of `h100:8`, `slices` times over.

    A node has up to 8, and the devices of a node share a `process_index`.
    """
    card = card_of(gpu)
    count = _count_of(gpu)
    if not 1 <= count * slices <= _MAX_GPUS:
        raise ConfigError(f"Cannot compile for {slices} times {count:,} GPUs. The limit is {_MAX_GPUS:,} in all.")
    if not has_gpu_plugin():
        raise missing_extra("Compiling for a GPU", "gpu")
    per_node = min(count, GPUS_PER_NODE)
    nodes = count * slices // per_node
    return _gpu_devices(card, nodes, per_node)


def has_gpu_plugin() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (13, 12))


def _count_of(gpu: str) -> int:
    name, _, digits = gpu.partition(":")
    if not re.fullmatch(r"[1-9][0-9]{0,8}", digits):
        raise ConfigError(f"Cannot read the count of GPUs in '{gpu}'. Write {name}:1, {name}:8 or {name}:256.")
    count = int(digits)
    if count > GPUS_PER_NODE and count % GPUS_PER_NODE:
        raise ConfigError(
            f"{count} GPUs do not fill nodes of {GPUS_PER_NODE}. Give a multiple of {GPUS_PER_NODE}. For smaller "
            f"nodes, give one node's GPUs, such as {name}:4, and the number of nodes as `slices`."
        )
    return count


@functools.cache
def _gpu_devices(card: Card, nodes: int, per_node: int) -> Sequence[jax.Device]:
    try:
        topology = topologies.get_topology_desc(
            "", "cuda", target_config=card.target_config(), topology=f"{nodes}x1x{per_node}"
        )
    except NotImplementedError:
        raise ConfigError(
            "JAX has not loaded its CUDA plugin, which looks for a GPU and its libraries unless it is told not to. "
            "Set JAX_PLATFORMS=cpu in the environment before JAX is imported."
        ) from None
    _check_cuda_tools(topology.devices[0])
    return tuple(topology.devices)


def _check_cuda_tools(device: jax.Device) -> None:
    """Checks that the compiler finds ptxas and libdevice, by compiling a tiny program that needs both.

    Searching for the files would not do, since only the compiler knows all the places where it looks.
    """
    array = jax.ShapeDtypeStruct((8,), jnp.float32, sharding=jax.sharding.make_single_device_sharding(device))
    try:
        jax.jit(jnp.sin).lower(array).compile()
    except jax.errors.JaxRuntimeError as error:
        if not re.search("ptxas|libdevice", str(error)):
            raise
        raise missing_extra("The GPU compiler finds no working ptxas or libdevice. It", "gpu") from error


@dataclasses.dataclass(frozen=True)
class Collectives:
    """A program's collectives of one kind, such as its all-reduces."""

    count: int
    """How many there are. A collective in a loop counts once."""
    largest_bytes: int
    """The size of the largest result on one chip."""


def collectives(hlo: str) -> dict[str, Collectives]:
    """Returns the program's collectives, by kind."""
    sizes_by_kind: dict[str, dict[str, int]] = {}
    for line_number, line in enumerate(hlo.splitlines()):
        match = _COLLECTIVE.search(line)
        if match is None:
            continue
        # An asynchronous collective is printed once for each of its phases, which all have the same channel.
        channel = re.search(r"channel_id=\d+", line) if "async_collective" in line else None
        collective_id = channel[0] if channel else str(line_number)
        sizes = sizes_by_kind.setdefault(match["name"], {})
        sizes[collective_id] = device_bytes(match["type"])
    return {
        kind: Collectives(count=len(sizes), largest_bytes=max(sizes.values()))
        for kind, sizes in sorted(sizes_by_kind.items())
    }


def estimated_cycles(hlo: str, trips: int = 1) -> int:
    """Sums the TPU compiler's estimates of cycles, with every loop run `trips` times. A branch counts both sides."""
    loop_bodies = set(re.findall(r"body=(%[\w.-]+)", hlo))
    total = 0
    for computation in hlo.split("\n\n"):
        name = computation.partition(" ")[0]
        runs = trips if name in loop_bodies else 1
        estimates = re.findall(r'"estimated_cycles":"(\d+)"', computation)
        total += runs * sum(int(cycles) for cycles in estimates)
    return total
