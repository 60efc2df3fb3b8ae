"""Applies a function to many matrices, so that each matrix is worked on by one device.

Left to itself, the compiler repeats the work on every device that holds a replica, and runs a collective for every
product of a split matrix. Here each device is handed whole matrices instead. That costs two all-to-alls for the mesh
axes that split the matrices, and one all-gather for the axes that replicate them.

A stack is an array of the shape (count, rows, columns). A block is the part of a matrix that one device holds. A team
is a set of devices that deal out some matrices among themselves, and collect the results.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

Axes = tuple[str, ...]
"""The names of some mesh axes."""
StackSpec = tuple[Axes, Axes, Axes]
"""The mesh axes that split a stack of matrices along its (stack, rows, columns)."""

REPLICATED: StackSpec = ((), (), ())
CHUNK_BYTES = 32 * 2**20
"""A device works on about this many bytes of matrices at a time, or on one matrix if that is larger."""
_MIN_CHUNKS_FOR_LOOP = 3

Matrices = Any
"""A stack, or a pytree of stacks whose matrices belong together and are split alike."""
Function = Callable[[Matrices], Matrices]


def spread(
    function: Function, stacks: Sequence[Matrices], specs: Sequence[StackSpec], always: bool = False
) -> list[Matrices]:
    """Returns `[vmap(function)(stack) for stack in stacks]`, with the work spread over the current mesh.

    Args:
        function: maps whole matrices to matrices of the same shapes. In place of a matrix that it only reads it may
            return None, and that matrix is not sent back. A result of a narrower type is sent back in that type, and
            then converted to its input's.
        stacks: the matrices.
        specs: how each stack is split. Its result is split in the same way.
        always: spreads even a few matrices. Most devices then idle, but none gathers a whole stack.
    """
    map_stack = jax.jit(jax.vmap(function))  # with `jit` it is traced once for each shape

    def map_group(group: list[Matrices], spec: StackSpec) -> list[Matrices]:
        mesh = _current_mesh()
        if mesh is None or (not always and _are_too_few(group, mesh, spec)):
            return [_like_inputs(map_stack(stack), stack) for stack in group]
        return _on_each_device(_in_chunks, map_stack, group, mesh, spec)

    return _by_group(map_group, stacks, specs)


def _are_too_few(group: list[Matrices], mesh: AbstractMesh, spec: StackSpec) -> bool:
    """Returns whether so many devices would idle that it is better to have all of them share each product.

    The price is that each device then holds a square product for every matrix.
    """
    stack_axes, row_axes, column_axes = spec
    devices = _device_count(mesh, stack_axes + row_axes + column_axes)
    count = _total_length(group)
    return count == 1 or (count <= 3 and 2 * count < devices)


def spread_in_one_loop(function: Function, stacks: Sequence[jax.Array], specs: Sequence[StackSpec]) -> list[jax.Array]:
    """Does what `spread` does, for a decomposition, which is slow to compile and which no compiler can split.

    All matrices of one shape pass through a single copy of `function`. It may change the size of an axis that is not
    split.
    """

    def one_by_one(stack: jax.Array) -> jax.Array:
        results: jax.Array = lax.map(function, stack)
        return results

    def in_batches(stack: jax.Array) -> jax.Array:
        batch_count = math.ceil(len(stack) / _matrices_per_device(stack, blocks_per_matrix=1))
        batches = _pad_to_multiple(stack, batch_count).reshape(batch_count, -1, *stack.shape[1:])
        results = lax.map(jax.vmap(function), batches)
        return lax.collapse(results, 0, 2)[: len(stack)]

    def map_stack(stack: jax.Array) -> jax.Array:
        # A batched LAPACK call blocks a thread while it waits for others. On two cores, two such calls wait for ever.
        results: jax.Array = lax.platform_dependent(stack, cpu=one_by_one, default=in_batches)
        return results

    def map_group(group: list[Matrices], spec: StackSpec) -> list[Matrices]:
        mesh = _current_mesh()
        if mesh is None:
            return _all_at_once(_Team(map_stack, chunk_length=1), group)
        return _on_each_device(_all_at_once, map_stack, group, mesh, spec)

    return _by_group(map_group, stacks, specs)


def axes_that_divide(mesh: AbstractMesh, axes: Axes, size: int) -> Axes:
    """Returns those of the mesh axes that can together split a dimension of this size. Earlier axes go first."""
    kept_axes = []
    for axis in axes:
        devices = mesh.shape.get(axis, 1)
        if size % devices == 0:
            kept_axes.append(axis)
            size //= devices
    return tuple(kept_axes)


def _by_group(
    map_group: Callable[[list[Matrices], StackSpec], list[Matrices]],
    stacks: Sequence[Matrices],
    specs: Sequence[StackSpec],
) -> list[Matrices]:
    """Calls `map_group` on each group of stacks that differ only in length. The results keep the stacks' order."""
    groups: dict[Any, list[int]] = defaultdict(list)
    for index, (stack, spec) in enumerate(zip(stacks, specs, strict=True)):
        arrays, structure = jax.tree.flatten(stack)
        matrix_types = tuple((array.shape[1:], array.dtype) for array in arrays)
        groups[spec, structure, matrix_types].append(index)

    results: dict[int, Matrices] = {}
    for (spec, _, _), indices in groups.items():
        group_results = map_group([stacks[index] for index in indices], spec)
        results.update(zip(indices, group_results, strict=True))
    return [results[index] for index in range(len(stacks))]


def _current_mesh() -> AbstractMesh | None:
    """Returns the current mesh, or None if there is none to spread over."""
    mesh = jax.sharding.get_abstract_mesh()
    return None if mesh.empty or mesh.size == 1 or mesh.manual_axes else mesh


def _device_count(mesh: AbstractMesh, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _matrices_per_device(blocks: Matrices, blocks_per_matrix: int) -> int:
    """Returns how many whole matrices one device works on at a time."""
    block_bytes = sum(array.nbytes // len(array) for array in jax.tree.leaves(blocks))
    return max(1, CHUNK_BYTES // (blocks_per_matrix * block_bytes))


class _Team(NamedTuple):
    """The devices that deal out some matrices among themselves."""

    work: Function
    """A function from this device's blocks of some matrices to its blocks of the results."""
    chunk_length: int
    """How many matrices the whole team works on at a time."""
    size: int = 1
    """The number of devices. A team of one has its matrices whole, and does not communicate."""


def _on_each_device(
    schedule: Callable[[_Team, list[Matrices]], list[Matrices]],
    map_stack: Function,
    group: list[Matrices],
    mesh: AbstractMesh,
    spec: StackSpec,
) -> list[Matrices]:
    """Runs `schedule`, which is `_in_chunks` or `_all_at_once`, on each device's blocks of a group of stacks."""
    partition_spec = PartitionSpec(*(axes or None for axes in spec))

    @functools.partial(jax.shard_map, in_specs=(partition_spec,), out_specs=partition_spec, check_vma=False)
    def on_one_device(local_stacks: list[Matrices]) -> list[Matrices]:
        team = _form_team(map_stack, local_stacks, mesh, spec)
        return schedule(team, local_stacks)

    results: list[Matrices] = on_one_device(group)
    return results


def _form_team(map_stack: Function, local_stacks: list[Matrices], mesh: AbstractMesh, spec: StackSpec) -> _Team:
    """Returns this device's team: the devices that hold blocks of the same matrices, in one or more replicas."""
    stack_axes, row_axes, column_axes = spec
    replica_axes = tuple(axis for axis in mesh.axis_names if axis not in stack_axes + row_axes + column_axes)
    blocks_per_matrix = _device_count(mesh, row_axes + column_axes)
    all_replicas = _device_count(mesh, replica_axes)
    team_replicas = _replicas_per_team(_total_length(local_stacks), blocks_per_matrix, all_replicas)
    team_size = blocks_per_matrix * team_replicas
    split_dimensions = [(dimension, axes) for dimension, axes in ((1, row_axes), (2, column_axes)) if axes]

    def deal(blocks: jax.Array) -> jax.Array:
        """Trades this device's blocks of all matrices for a few whole matrices."""
        blocks = _pad_to_multiple(blocks, team_size)
        if team_replicas > 1:
            # Replicas hold the same blocks, so each can take its share without communication.
            share_length = len(blocks) // team_replicas
            place_in_team = lax.axis_index(replica_axes) % team_replicas
            blocks = lax.dynamic_slice_in_dim(blocks, place_in_team * share_length, share_length)
        for dimension, axes in split_dimensions:
            blocks = lax.all_to_all(blocks, axes, split_axis=0, concat_axis=dimension, tiled=True)
        return blocks

    def collect(matrices: jax.Array) -> jax.Array:
        """Reverses `deal`, but keeps its padding."""
        for dimension, axes in reversed(split_dimensions):
            matrices = lax.all_to_all(matrices, axes, split_axis=dimension, concat_axis=0, tiled=True)
        if team_replicas == 1:
            return matrices
        teams = None
        if team_replicas < all_replicas:
            teams = [list(range(first, first + team_replicas)) for first in range(0, all_replicas, team_replicas)]
        gathered: jax.Array = lax.all_gather(matrices, replica_axes, axis_index_groups=teams, tiled=True)
        return gathered

    def work(blocks: Matrices) -> Matrices:
        whole_results = map_stack(jax.tree.map(deal, blocks))
        padded_results = jax.tree.map(collect, whole_results)
        return _like_inputs(_slice(padded_results, 0, _length(blocks)), blocks)

    chunk_length = team_size * _matrices_per_device(local_stacks[0], blocks_per_matrix)
    if team_size == 1:
        chunk_length = _chunk_length_for_one_device(local_stacks, chunk_length)
    return _Team(work, chunk_length, team_size)


def _replicas_per_team(matrix_count: int, blocks_per_matrix: int, all_replicas: int) -> int:
    """Returns the fewest replicas that have a device for each matrix, or else all. More would only gather padding."""
    for replicas in range(1, all_replicas):
        if all_replicas % replicas == 0 and replicas * blocks_per_matrix >= matrix_count:
            return replicas
    return all_replicas


def _chunk_length_for_one_device(stacks: list[Matrices], max_length: int) -> int:
    """Returns how many matrices a team of one works on at a time."""
    # Here a chunk costs no collective, and three chunks need less memory than the whole.
    max_length = min(max_length, max(1, _total_length(stacks) // 3))
    # Best is a length that leaves no remainder, for which the XLA of jax 0.12 copies the whole stack twice.
    for length in range(max_length, max_length // 2, -1):
        if all(_length(stack) % length == 0 for stack in stacks):
            return length
    return max_length


def _all_at_once(team: _Team, stacks: list[jax.Array]) -> list[jax.Array]:
    """Joins the stacks into one, so that the program holds a single copy of the team's work."""
    results = team.work(jnp.concatenate(stacks))
    boundaries = np.cumsum([len(stack) for stack in stacks[:-1]], dtype=int)
    return jnp.split(results, boundaries)


def _in_chunks(team: _Team, stacks: list[Matrices]) -> list[Matrices]:
    """Works on the stacks one chunk at a time, which avoids the copy of all matrices that `_all_at_once` makes.

    The head of a long stack, which is all its whole chunks, passes through a loop. Its tail, and all of a short stack,
    share chunks with the other tails.
    """
    head_lengths = [_head_length(stack, team.chunk_length) for stack in stacks]
    tails = [_slice(stack, length, _length(stack)) for stack, length in zip(stacks, head_lengths, strict=True)]
    tail_results = _work_on_joined_chunks(team, tails)

    in_a_loop = functools.partial(_work_in_a_loop, team)
    # XLA's CPU runtime may run a loop's collectives at the same time as others, mix them up, and abort.
    on_a_cpu = in_a_loop if team.size == 1 else team.work

    results = []
    tail_start = 0
    for stack, head_length in zip(stacks, head_lengths, strict=True):
        pieces = []
        if head_length:
            head = _slice(stack, 0, head_length)
            pieces.append(lax.platform_dependent(head, cpu=on_a_cpu, default=in_a_loop))
        tail_stop = tail_start + _length(stack) - head_length
        pieces += _pieces(tail_results, tail_start, tail_stop)
        results.append(_concatenate(pieces))
        tail_start = tail_stop
    return results


def _head_length(stack: Matrices, chunk_length: int) -> int:
    """Returns how many of a stack's matrices pass through a loop: its whole chunks, if it has enough of them."""
    chunk_count = _length(stack) // chunk_length
    return chunk_count * chunk_length if chunk_count >= _MIN_CHUNKS_FOR_LOOP else 0


def _work_in_a_loop(team: _Team, stack: Matrices) -> Matrices:
    """Works on a stack of whole chunks in place, with a program that does not grow with the stack's length."""
    length = team.chunk_length

    def one_chunk(index: jax.Array, stack: Matrices) -> Matrices:
        def read(array: jax.Array) -> jax.Array:
            return lax.dynamic_slice_in_dim(array, index * length, length)

        def write(array: jax.Array, chunk: jax.Array) -> jax.Array:
            return lax.dynamic_update_slice_in_dim(array, chunk, index * length, 0)

        results = team.work(jax.tree.map(read, stack))
        return jax.tree.map(write, stack, results)

    return lax.fori_loop(0, _length(stack) // length, one_chunk, stack)


def _work_on_joined_chunks(team: _Team, stacks: list[Matrices]) -> list[Matrices]:
    """Cuts the stacks into chunks as if they were joined, and returns the result of each chunk."""
    results: list[Matrices] = []
    for start in range(0, _total_length(stacks), team.chunk_length):
        pieces = _pieces(stacks, start, start + team.chunk_length)
        if results:
            # The barrier makes this chunk wait for the one before. Otherwise the compiler may hold all chunks at once.
            pieces, results[-1] = lax.optimization_barrier((pieces, results[-1]))
        results.append(team.work(_concatenate(pieces)))
    return results


def _pieces(stacks: list[Matrices], start: int, stop: int) -> list[Matrices]:
    """Returns the slices of the stacks that make up `concatenate(stacks)[start:stop]`, without building the whole."""
    pieces = []
    for stack in stacks:
        length = _length(stack)
        if start < length and stop > 0:
            pieces.append(_slice(stack, max(start, 0), stop))
        start -= length
        stop -= length
    return pieces


def _length(stack: Matrices) -> int:
    return len(jax.tree.leaves(stack)[0])


def _total_length(stacks: list[Matrices]) -> int:
    return sum(_length(stack) for stack in stacks)


def _slice(stack: Matrices, start: int, stop: int) -> Matrices:
    return jax.tree.map(lambda array: array[start:stop], stack)


def _concatenate(stacks: list[Matrices]) -> Matrices:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *stacks)


def _pad_to_multiple(stack: jax.Array, divisor: int) -> jax.Array:
    """Appends matrices of zeros until the stack's length is a multiple of `divisor`."""
    return jnp.pad(stack, ((0, -len(stack) % divisor), (0, 0), (0, 0)))


def _like_inputs(results: Matrices, inputs: Matrices) -> Matrices:
    """Converts each result to its input's type, and puts the input in place of a None."""

    def like_input(result: jax.Array | None, input_array: jax.Array) -> jax.Array:
        return input_array if result is None else result.astype(input_array.dtype)

    return jax.tree.map(like_input, results, inputs, is_leaf=lambda node: node is None)
