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
    """One line of HLO: `[ROOT] %name = type opcode(operands), attributes`."""

    name: str
    opcode: str
    bytes: int
    """The size of its result in device memory."""
    operands: list[str]
    attributes: str
    is_root: bool

    def callees(self, *keys: str) -> list[str]:
        """Returns the names of the computations in the attributes with these keys, such as a loop's `body`."""
        any_key = "|".join(keys)
        # A value is one name, or a list of names in braces.
        values = re.findall(rf"\b(?:{any_key})=({_NAME}|\{{.*?\}})", self.attributes)
        return re.findall(_NAME, " ".join(values))


Computation = dict[str, Instruction]
"""A function of the program: its instructions, by name."""


@dataclasses.dataclass(frozen=True)
class Module:
    """A whole program."""

    computations: dict[str, Computation]
    entry: str
    """The name of the computation at which the program starts."""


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
    """Returns the size of an array type such as `f32[8,128]{1,0}`, or of a tuple, without arrays in host memory."""
    total = 0
    for array in _ARRAY.finditer(hlo_type):
        if _HOST_MEMORY in (array["layout"] or ""):
            continue
        elements = math.prod(int(length) for length in array["shape"].split(",") if length)
        bits = int(array["bits"] or 8)  # `pred` names no width, and takes a byte
        total += elements * bits // 8
    return total
