"""The GPUs that can be compiled for, with the figures that XLA lists for them."""

import dataclasses

GPUS_PER_NODE = 8

# These limits are the same on all of the cards below.
_LIMITS = {
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 49152,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "registers_per_core_limit": 65536,
    "registers_per_block_limit": 65536,
}


@dataclasses.dataclass(frozen=True)
class Card:
    """A model of GPU, as the compiler needs it described.

    The fields after `compute_capability` are named as in XLA's `GpuDeviceInfoProto`. Sizes are in bytes, and a core is
    a streaming multiprocessor.
    """

    name: str
    compute_capability: int
    device_memory_size: int
    memory_bandwidth: int
    l2_cache_size: int
    core_count: int
    fpus_per_core: int
    clock_rate_ghz: float
    shared_memory_per_core: int
    shared_memory_per_block_optin: int

    def target_config(self) -> str:
        """Returns the text proto that the compiler reads in place of a device."""
        figures = _LIMITS | dataclasses.asdict(self)
        del figures["name"], figures["compute_capability"]
        device_info = " ".join(f"{field}: {value}" for field, value in figures.items())
        return (
            f"gpu_device_info {{ {device_info} cuda_compute_capability {{ major: {self.compute_capability} }} }} "
            f'platform_name: "CUDA" dnn_version_info {{ major: 9 }} device_description_str: "{self.name}"'
        )


_A100_SXM_80GB = Card(
    name="A100",
    compute_capability=8,
    device_memory_size=85_100_068_864,
    memory_bandwidth=2_039_040_000_000,
    l2_cache_size=40 * 2**20,
    core_count=108,
    fpus_per_core=64,
    clock_rate_ghz=1.41,
    shared_memory_per_core=164 * 2**10,
    shared_memory_per_block_optin=163 * 2**10,
)
_H100_SXM = Card(
    name="H100",
    compute_capability=9,
    device_memory_size=84_942_979_072,
    memory_bandwidth=3_352_320_000_000,
    l2_cache_size=50 * 2**20,
    core_count=132,
    fpus_per_core=128,
    clock_rate_ghz=1.98,
    shared_memory_per_core=228 * 2**10,
    shared_memory_per_block_optin=227 * 2**10,
)
_H200_SXM = dataclasses.replace(
    _H100_SXM, name="H200", device_memory_size=151_397_597_184, memory_bandwidth=4_800_000_000_000
)
CARDS = {"a100": _A100_SXM_80GB, "h100": _H100_SXM, "h200": _H200_SXM}
