"""Stand-ins for devices that this machine does not have."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    device_kind: str
    coords: tuple[int, ...] = ()
    slice_index: int = 0
    platform: str = "tpu"
    core_on_chip: int = 0
    num_cores: int = 1
    process_index: int = 0


def gpu_nodes(count):
    return [Device(number, "H100", slice_index=number // 8, platform="gpu") for number in range(8 * count)]
