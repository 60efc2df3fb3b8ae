"""Reads HLO, the text of a compiled program."""

import dataclasses
import math
import re

COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "reduce-scatter", "collective-permute")

_NAME = r"%[\w.-]+"
_HEADER = re.compile(rf"(?P<entry>ENTRY )?(?P<name>{_NAME}) \(.*\{{$")
_INSTRUCTION = re.compile(
    rf"\s+(?P<root>ROOT )?(?P<name>{_NAME}) = (?P<type>\(.*?\)|\S+) (?P<opcode>[\w-]+)"
    r"\((?P<operands>[^)]*)(?P<attributes>.*)"
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(?P<bits>\d+)\w*)\[(?P<shape>[\d,]*)\](?P<layout>\{[^}]*\})?")
_HOST_MEMORY = "S(5)"


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    opcode: str
    bytes: int
    """Of its result, in device memory."""
    operands: list[str]
    attributes: str
    is_root: bool

    def callees(self, *keys: str) -> list[str]:
        """The names of the computations in these attributes, such as a loop's `body`."""
        values = re.findall(rf"\b(?:{'|'.join(keys)})=({_NAME}|\{{.*?\}})", self.attributes)
        return re.findall(_NAME, " ".join(values))


Computation = dict[str, Instruction]


@dataclasses.dataclass(frozen=True)
class Module:
    computations: dict[str, Computation]
    entry: str


def parse(text: str) -> Module:
    computations: dict[str, Computation] = {}
    computation: Computation = {}
    entry = ""
    for line in text.splitlines():
        if header := _HEADER.match(line):
            computation = {}
            computations[header["name"]] = computation
            if header["entry"]:
                entry = header["name"]
        elif match := _INSTRUCTION.match(line):
            computation[match["name"]] = Instruction(
                name=match["name"],
                opcode=match["opcode"],
                bytes=device_bytes(match["type"]),
                operands=re.findall(_NAME, match["operands"]),
                attributes=match["attributes"],
                is_root=bool(match["root"]),
            )
    return Module(computations, entry)


def device_bytes(hlo_type: str) -> int:
    """The size of an array such as `f32[8,128]{1,0}`, or of a tuple of them, without those in host memory."""
    total = 0
    for array in _ARRAY.finditer(hlo_type):
        if _HOST_MEMORY in (array["layout"] or ""):
            continue
        elements = math.prod(int(length) for length in array["shape"].split(",") if length)
        total += elements * int(array["bits"] or 8) // 8
    return total
