"""Counts what one run of a program that was compiled for GPUs costs each of them."""

import dataclasses
import re
from collections import Counter, defaultdict
from typing import Any

import jax

from learners.sizing import hlo
from learners.sizing.hlo import Computation, Instruction, Module

_NO_KERNEL = {
    "add-dependency",
    "after-all",
    "bitcast",
    "constant",
    "get-tuple-element",
    "opt-barrier",
    "parameter",
    "partition-id",
    "tuple",
}
# What these do to their first operand:
_READS_A_PART = {"dynamic-slice", "gather", "slice"}
_WRITES_IN_PLACE = {"dynamic-update-slice", "scatter"}


@dataclasses.dataclass(frozen=True)
class Costs:
    """The costs of one run of a program, for one device.

    A loop counts once for each trip, or once in all if its trips are not known ahead. A branch counts as its side with
    the most memory traffic, which for a training step is the side that applies the update.

    Attributes:
        peak_bytes: the device memory for arguments, results and temporaries. Offloaded arrays take none.
        memory_traffic_bytes: what kernels read from device memory and write to it, as if there were no cache.
        network_traffic_bytes: the sum of each collective's input or result, whichever is larger. An all-reduce counts
            twice, as it is a reduce-scatter and an all-gather.
        kernels: the launches of kernels and copies, without collectives.
        waits: the branches, and the loops whose trips are not known ahead. At each, the host waits for a value from
            the device before it can launch more.
    """

    peak_bytes: int
    memory_traffic_bytes: int
    network_traffic_bytes: int
    kernels: int
    waits: int


def count(compiled: jax.stages.Compiled) -> Costs:
    """Counts the costs of `jax.jit(f).lower(...).compile()` from its text. Nothing is run."""
    module = hlo.parse(compiled.as_text() or "")
    totals = _count_computation(module, module.entry)
    memory: Any = compiled.memory_analysis()
    new_results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Costs(
        peak_bytes=memory.argument_size_in_bytes + new_results + memory.temp_size_in_bytes,
        memory_traffic_bytes=totals["memory"],
        network_traffic_bytes=totals["network"],
        kernels=totals["kernels"],
        waits=totals["waits"],
    )


def _count_computation(module: Module, name: str) -> Counter[str]:
    computation = module.computations[name]
    # An asynchronous operation is a pair. Its `-start` has the operands, and its `-done` has the result.
    async_result_bytes = {
        instruction.operands[0]: instruction.bytes
        for instruction in computation.values()
        if instruction.opcode.endswith("-done")
    }
    totals: Counter[str] = Counter()
    for instruction in computation.values():
        if instruction.opcode in _NO_KERNEL or instruction.opcode.endswith("-done"):
            continue
        operand_bytes = sum(computation[operand].bytes for operand in instruction.operands)
        result_bytes = async_result_bytes.get(instruction.name, instruction.bytes)
        totals += _count_instruction(module, instruction, operand_bytes, result_bytes)
    return totals


def _count_instruction(module: Module, instruction: Instruction, operand_bytes: int, result_bytes: int) -> Counter[str]:
    opcode = instruction.opcode.removesuffix("-start")
    if opcode == "while":
        return _count_loop(module, instruction)
    if opcode == "conditional":
        return _count_branch(module, instruction)
    if opcode in ("call", "async"):
        (callee,) = instruction.callees("to_apply", "calls")
        return _count_computation(module, callee)
    if opcode == "all-reduce":
        return Counter(network=2 * operand_bytes)
    if opcode in hlo.COLLECTIVES:
        return Counter(network=max(operand_bytes, result_bytes))
    if opcode == "fusion":
        (callee,) = instruction.callees("calls")
        fusion = module.computations[callee]
        return Counter(kernels=1, memory=_bytes_read(fusion) + _bytes_written(fusion))
    if opcode in _READS_A_PART:
        return Counter(kernels=1, memory=2 * result_bytes)
    return Counter(kernels=1, memory=operand_bytes + result_bytes)


def _count_loop(module: Module, loop: Instruction) -> Counter[str]:
    (body,) = loop.callees("body")
    one_trip = _count_computation(module, body)
    match = re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes)
    if match is None:
        return one_trip + Counter(waits=1)
    trips = int(match[1])
    return Counter({name: trips * amount for name, amount in one_trip.items()})


def _count_branch(module: Module, branch: Instruction) -> Counter[str]:
    names = branch.callees("branch_computations", "true_computation", "false_computation")
    sides = [_count_computation(module, name) for name in names]
    heaviest = max(sides, key=lambda side: side["memory"])
    return heaviest + Counter(waits=1)


def _bytes_read(fusion: Computation) -> int:
    """Returns how many bytes a fused kernel reads. An input that it only slices, such as a stack, is read in part."""
    uses = defaultdict(list)
    for instruction in fusion.values():
        for position, operand in enumerate(instruction.operands):
            uses[operand].append((instruction, position))

    def bytes_read_from(array: Instruction) -> int:
        if array.name not in uses:
            return array.bytes
        total = 0
        for user, position in uses[array.name]:
            reads_a_part = position == 0 and user.opcode in _READS_A_PART
            writes_in_place = position == 0 and user.opcode in _WRITES_IN_PLACE
            if user.opcode == "bitcast":
                total += bytes_read_from(user)
            elif reads_a_part:
                total += user.bytes
            elif not writes_in_place:
                total += array.bytes
        return min(total, array.bytes)

    inputs = [instruction for instruction in fusion.values() if instruction.opcode == "parameter"]
    return sum(bytes_read_from(array) for array in inputs)


def _bytes_written(fusion: Computation) -> int:
    """Returns how many bytes a fused kernel writes. Of a result that it updates in place, only the slice counts."""
    (root,) = (instruction for instruction in fusion.values() if instruction.is_root)
    written = root.bytes
    for instruction in fusion.values():
        if instruction.opcode == "dynamic-update-slice":
            update = fusion[instruction.operands[1]]
            written -= instruction.bytes - update.bytes
    return max(written, 0)
