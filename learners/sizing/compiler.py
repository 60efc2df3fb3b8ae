"""The compilers for TPUs and GPUs, run without such a device."""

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
_OFFLINE = {
    # Without these, the runtime looks for a cloud metadata server when it loads.
    "TPU_SKIP_MDS_QUERY": "1",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
}
_MAX_GPUS = 2**17  # each gets an object, so a slip of the finger could fill the memory
_COLLECTIVE = re.compile(rf"= (?P<type>\(.*?\)|\S+) (?P<name>{'|'.join(COLLECTIVES)})(?:-start)?\(")


def devices(topology: str, slices: int = 1) -> Sequence[jax.Device]:
    """Devices to compile for, such as the 256 of `v5e:16x16`. Nothing can run on them."""
    if not re.fullmatch(rf"({'|'.join(HBM_BYTES)}):\d+(x\d+){{1,2}}", topology):
        raise ConfigError(f"Cannot read the TPU '{topology}'. Write v5e:16x16 or v5p:4x4x4, for {listing(HBM_BYTES)}.")
    if importlib.util.find_spec("libtpu") is None:
        raise missing_extra("Compiling for a TPU", "tpu")
    for name, value in _OFFLINE.items():
        os.environ.setdefault(name, value)
    try:
        several = {"num_slices": slices} if slices > 1 else {}
        found: Sequence[jax.Device] = topologies.get_topology_desc(topology, "tpu", **several).devices
    except RuntimeError as error:
        raise ConfigError(f"The TPU compiler refuses '{topology}': {str(error).splitlines()[0]}") from None
    return found


def card_of(gpu: str) -> Card:
    """The card of `h100:8`."""
    name = gpu.partition(":")[0]
    if name not in CARDS:
        raise ConfigError(f"Unknown GPU '{name}'. Write a card and a count, such as h100:8, for {listing(CARDS)}.")
    return CARDS[name]


def gpus(gpu: str, slices: int = 1) -> Sequence[jax.Device]:
    """Devices to compile for, such as the 8 of `h100:8`, `slices` times over. Nothing can run on them.

    A node has up to 8, and the devices of a node share a `process_index`.
    """
    card = card_of(gpu)
    count = _count_of(gpu)
    if not 1 <= count * slices <= _MAX_GPUS:
        raise ConfigError(f"Cannot compile for {slices} times {count:,} GPUs. The limit is {_MAX_GPUS:,} in all.")
    if not has_gpu_plugin():
        raise missing_extra("Compiling for a GPU", "gpu")
    per_node = min(count, GPUS_PER_NODE)
    return _gpu_devices(card, count * slices // per_node, per_node)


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
    """Only the compiler knows all the places where it looks, so it gets a tiny program that needs both tools."""
    array = jax.ShapeDtypeStruct((8,), jnp.float32, sharding=jax.sharding.make_single_device_sharding(device))
    try:
        jax.jit(jnp.sin).lower(array).compile()
    except jax.errors.JaxRuntimeError as error:
        if not re.search("ptxas|libdevice", str(error)):
            raise
        raise missing_extra("The GPU compiler finds no working ptxas or libdevice. It", "gpu") from error


@dataclasses.dataclass(frozen=True)
class Collectives:
    count: int
    """One in a loop counts once."""
    largest_bytes: int
    """Of a result on one chip."""


def collectives(hlo: str) -> dict[str, Collectives]:
    """The program's collectives, by kind."""
    sizes: dict[str, dict[str, int]] = {}
    for index, line in enumerate(hlo.splitlines()):
        match = _COLLECTIVE.search(line)
        if match:
            # An asynchronous collective is printed once for each of its phases.
            channel = re.search(r"channel_id=\d+", line) if "async_collective" in line else None
            sizes.setdefault(match["name"], {})[channel[0] if channel else str(index)] = device_bytes(match["type"])
    return {name: Collectives(len(found), max(found.values())) for name, found in sorted(sizes.items())}


def estimated_cycles(hlo: str, trips: int = 1) -> int:
    """The TPU compiler's own estimate, with every loop run `trips` times. A branch counts both of its sides."""
    bodies = set(re.findall(r"body=(%[\w.-]+)", hlo))
    return sum(
        int(cycles) * (trips if computation.split(" ", 1)[0] in bodies else 1)
        for computation in hlo.split("\n\n")
        for cycles in re.findall(r'"estimated_cycles":"(\d+)"', computation)
    )
