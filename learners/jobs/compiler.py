"""The TPU compiler, run without a TPU."""

import dataclasses
import importlib.util
import math
import os
import re
from collections.abc import Sequence

import jax
from jax.experimental import topologies

from learners.errors import ConfigError, listing, missing_extra

HBM_BYTES = {"v4": 32 * 2**30, "v5e": 16 * 2**30, "v5p": 95 * 2**30, "v6e": 32 * 2**30}
_OFFLINE = {
    # Without these, the runtime looks for a cloud metadata server when it loads.
    "TPU_SKIP_MDS_QUERY": "1",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
}
_COLLECTIVE = re.compile(
    r"= (?P<type>\(.*?\)|\S+) (?P<name>all-gather|all-reduce|all-to-all|reduce-scatter|collective-permute)(?:-start)?\("
)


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
            sizes.setdefault(match["name"], {})[channel[0] if channel else str(index)] = _bytes(match["type"])
    return {name: Collectives(len(found), max(found.values())) for name, found in sorted(sizes.items())}


def _bytes(hlo_type: str) -> int:
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", hlo_type)
    return sum(math.prod(int(n) for n in shape.split(",") if n) * int(bits or 8) // 8 for bits, shape in arrays)


def estimated_cycles(hlo: str, trips: int = 1) -> int:
    """The compiler's own estimate, with every loop run `trips` times. A branch counts both of its sides."""
    bodies = set(re.findall(r"body=(%[\w.-]+)", hlo))
    return sum(
        int(cycles) * (trips if computation.split(" ", 1)[0] in bodies else 1)
        for computation in hlo.split("\n\n")
        for cycles in re.findall(r'"estimated_cycles":"(\d+)"', computation)
    )
