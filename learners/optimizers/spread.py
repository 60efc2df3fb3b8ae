"""Applies a function to many matrices, so that each matrix is worked on by one device.

Left to itself, the compiler repeats the work on every device that holds a replica, and runs a collective
for every product of a split matrix. Here each device is handed whole matrices instead: two all-to-alls for
mesh axes that split them, and one all-gather for axes that replicate them.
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
StackSpec = tuple[Axes, Axes, Axes]
"""The mesh axes that split a stack of matrices along its (stack, rows, columns)."""

REPLICATED: StackSpec = ((), (), ())
CHUNK_BYTES = 32 * 2**20
"""A device takes on matrices of about this size at a time, or one if that is larger."""

Matrices = Any
"""An array of matrices, or a pytree of such arrays whose matrices belong together. Those are split alike."""
Function = Callable[[Matrices], Matrices]


def spread(
    function: Function, stacks: Sequence[Matrices], specs: Sequence[StackSpec], always: bool = False
) -> list[Matrices]:
    """`[vmap(function)(stack) for stack in stacks]` on the current mesh, each result split like its input.

    Args:
        function: keeps the shapes. In place of a matrix that it only reads it returns None, and that is not sent back.
            A result of a narrower type is sent back in that type, and then converted to its input's.
        always: spreads even a few matrices. Most devices then idle, but none gathers a whole stack.
    """
    each = jax.jit(jax.vmap(function))  # traced once for each shape

    def one_group(group: list[Matrices], spec: StackSpec) -> list[Matrices]:
        mesh, count = _mesh(), sum(map(_length, group))
        if mesh is None or (not always and _are_few(count, _devices(mesh, sum(spec, ())))):
            return [_like_inputs(each(stack), stack) for stack in group]
        return _on_each_device(_in_chunks, each, group, mesh, spec)

    return _by_group(one_group, stacks, specs)


def _are_few(count: int, devices: int) -> bool:
    """Whether it is better to have all devices share each product. Each device then holds a square for every matrix."""
    return count == 1 or (count <= 3 and 2 * count < devices)


def spread_in_one_loop(function: Function, stacks: Sequence[jax.Array], specs: Sequence[StackSpec]) -> list[jax.Array]:
    """`spread` for a decomposition, which is slow to compile and which no compiler can split.

    All matrices of one shape pass through a single copy of it. It may change the size of an axis that is not split.
    """

    def in_batches(matrices: jax.Array) -> jax.Array:
        rounds = math.ceil(len(matrices) / _chunk_of(matrices, sharers=1))
        padded = jnp.pad(matrices, ((0, -len(matrices) % rounds), (0, 0), (0, 0)))
        results = lax.map(jax.vmap(function), padded.reshape(rounds, -1, *matrices.shape[1:]))
        return lax.collapse(results, 0, 2)[: len(matrices)]

    def each(matrices: jax.Array) -> jax.Array:
        # A batched LAPACK call blocks a thread while it waits for others. On two cores, two such calls wait for ever.
        results: jax.Array = lax.platform_dependent(matrices, cpu=lambda x: lax.map(function, x), default=in_batches)
        return results

    def one_group(group: list[Matrices], spec: StackSpec) -> list[Matrices]:
        mesh = _mesh()
        if mesh is None:
            return _all_at_once(_Team(each, chunk=1), group)
        return _on_each_device(_all_at_once, each, group, mesh, spec)

    return _by_group(one_group, stacks, specs)


def _by_group(
    work: Callable[[list[Matrices], StackSpec], list[Matrices]], stacks: Sequence[Matrices], specs: Sequence[StackSpec]
) -> list[Matrices]:
    groups: dict[Any, list[int]] = defaultdict(list)
    for index, (stack, spec) in enumerate(zip(stacks, specs, strict=True)):
        arrays, structure = jax.tree.flatten(stack)
        groups[spec, structure, *((array.shape[1:], array.dtype) for array in arrays)].append(index)
    results: dict[int, Matrices] = {}
    for (spec, *_), indices in groups.items():
        results |= zip(indices, work([stacks[index] for index in indices], spec), strict=True)
    return [results[index] for index in range(len(stacks))]


def _mesh() -> AbstractMesh | None:
    """The current mesh, if there is one to spread over."""
    mesh = jax.sharding.get_abstract_mesh()
    return None if mesh.empty or mesh.size == 1 or mesh.manual_axes else mesh


def _devices(mesh: AbstractMesh, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def dividing(mesh: AbstractMesh, axes: Axes, size: int) -> Axes:
    """Those of the mesh axes that can together split an axis of this size."""
    kept: Axes = ()
    for axis in axes:
        devices = mesh.shape.get(axis, 1)
        if size % devices == 0:
            size, kept = size // devices, (*kept, axis)
    return kept


def _chunk_of(blocks: Matrices, sharers: int) -> int:
    """How many matrices one device takes on at a time."""
    matrix_bytes = sharers * sum(array.nbytes // len(array) for array in jax.tree.leaves(blocks))
    return max(1, CHUNK_BYTES // matrix_bytes)


class _Team(NamedTuple):
    """The devices that deal out some matrices among themselves."""

    work: Function
    """From this device's blocks of some matrices to its blocks of the results."""
    chunk: int
    """How many matrices it takes on at a time."""
    size: int = 1
    """A team of one has its matrices whole, and does not communicate."""


def _on_each_device(
    schedule: Callable[[_Team, list[Matrices]], list[Matrices]],
    each: Function,
    group: list[Matrices],
    mesh: AbstractMesh,
    spec: StackSpec,
) -> list[Matrices]:
    split = PartitionSpec(*(axes or None for axes in spec))

    @functools.partial(jax.shard_map, in_specs=(split,), out_specs=split, check_vma=False)
    def share(local: list[Matrices]) -> list[Matrices]:
        return schedule(_team(each, local, mesh, spec), local)

    results: list[Matrices] = share(group)
    return results


def _team(each: Function, local: list[Matrices], mesh: AbstractMesh, spec: StackSpec) -> _Team:
    """`local` holds this device's block of every matrix."""
    _, rows, columns = spec
    count = sum(map(_length, local))
    sharers = _devices(mesh, rows + columns)
    idle = tuple(axis for axis in mesh.axis_names if axis not in spec[0] + rows + columns)
    replicas = _devices(mesh, idle)
    # The fewest replicas that give each matrix a device: more would gather padding.
    used = next(n for n in range(1, replicas + 1) if replicas % n == 0 and (n * sharers >= count or n == replicas))
    workers = sharers * used
    exchanges = [(axes, dimension) for dimension, axes in ((1, rows), (2, columns)) if axes]

    def deal(blocks: jax.Array) -> jax.Array:
        blocks = jnp.pad(blocks, ((0, -len(blocks) % workers), (0, 0), (0, 0)))
        if used > 1:
            share = len(blocks) // used
            blocks = lax.dynamic_slice_in_dim(blocks, lax.axis_index(idle) % used * share, share)
        for axes, dimension in exchanges:
            blocks = lax.all_to_all(blocks, axes, split_axis=0, concat_axis=dimension, tiled=True)
        return blocks

    def collect(matrices: jax.Array) -> jax.Array:
        for axes, dimension in reversed(exchanges):
            matrices = lax.all_to_all(matrices, axes, split_axis=dimension, concat_axis=0, tiled=True)
        if used == 1:
            return matrices
        teams = [list(range(first, first + used)) for first in range(0, replicas, used)] if used < replicas else None
        gathered: jax.Array = lax.all_gather(matrices, idle, axis_index_groups=teams, tiled=True)
        return gathered

    def work(blocks: Matrices) -> Matrices:
        results = jax.tree.map(collect, each(jax.tree.map(deal, blocks)))
        return _like_inputs(_slice(results, 0, _length(blocks)), blocks)

    chunk = workers * _chunk_of(local[0], sharers)
    if workers > 1:
        return _Team(work, chunk, workers)
    # Where a chunk costs no collective, three of them need less memory than the whole.
    most = min(chunk, max(1, count // 3))
    # Best is one that leaves no rest, for which the XLA of jax 0.12 copies the whole stack twice.
    even = (size for size in range(most, most // 2, -1) if all(_length(stack) % size == 0 for stack in local))
    return _Team(work, next(even, most))


def _all_at_once(team: _Team, local: list[jax.Array]) -> list[jax.Array]:
    return jnp.split(team.work(jnp.concatenate(local)), np.cumsum([len(stack) for stack in local[:-1]], dtype=int))


def _in_chunks(team: _Team, local: list[Matrices]) -> list[Matrices]:
    """Without the copy of all matrices that `_all_at_once` makes."""
    chunk, lengths = team.chunk, list(map(_length, local))

    def in_a_loop(stack: Matrices) -> Matrices:
        """Works on its whole chunks in place, with a program that does not grow with the stack's depth."""

        def one(index: jax.Array, stack: Matrices) -> Matrices:
            blocks = team.work(jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, index * chunk, chunk), stack))
            return jax.tree.map(lambda x, new: lax.dynamic_update_slice_in_dim(x, new, index * chunk, 0), stack, blocks)

        return lax.fori_loop(0, _length(stack) // chunk, one, stack)

    # XLA's CPU runtime may run a loop's collectives at the same time as others, mix them up, and abort.
    on_a_cpu = in_a_loop if team.size == 1 else team.work
    looped = [length // chunk * chunk if length >= 3 * chunk else 0 for length in lengths]
    rest = list(map(_slice, local, looped, lengths))
    done: list[Matrices] = []
    for start in range(0, sum(lengths) - sum(looped), chunk):
        pieces = _pieces(rest, start, start + chunk)
        if done:  # or the compiler may hold every chunk at once
            pieces, done[-1] = lax.optimization_barrier((pieces, done[-1]))
        done.append(team.work(_concatenate(pieces)))

    results, start = [], 0
    for stack, length, size in zip(local, lengths, looped, strict=True):
        stop = start + length - size
        head = [lax.platform_dependent(_slice(stack, 0, size), cpu=on_a_cpu, default=in_a_loop)] if size else []
        results.append(_concatenate([*head, *_pieces(done, start, stop)]))
        start = stop
    return results


def _pieces(stacks: list[Matrices], start: int, stop: int) -> list[Matrices]:
    """Those of `concatenate(stacks)[start:stop]`, without building the whole."""
    pieces = []
    for stack in stacks:
        if start < _length(stack) and stop > 0:
            pieces.append(_slice(stack, max(start, 0), stop))
        start, stop = start - _length(stack), stop - _length(stack)
    return pieces


def _length(stack: Matrices) -> int:
    return len(jax.tree.leaves(stack)[0])


def _slice(stack: Matrices, start: int, stop: int) -> Matrices:
    return jax.tree.map(lambda array: array[start:stop], stack)


def _concatenate(stacks: list[Matrices]) -> Matrices:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *stacks)


def _like_inputs(results: Matrices, inputs: Matrices) -> Matrices:
    """Converts each result to its input's type, and puts the input in place of a None."""

    def one(result: jax.Array | None, given: jax.Array) -> jax.Array:
        return given if result is None else result.astype(given.dtype)

    return jax.tree.map(one, results, inputs, is_leaf=lambda node: node is None)
