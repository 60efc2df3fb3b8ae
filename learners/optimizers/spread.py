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

Function = Callable[[jax.Array], jax.Array]
Stacks = list[jax.Array]


def spread(function: Function, stacks: Sequence[jax.Array], specs: Sequence[StackSpec]) -> Stacks:
    """`[vmap(function)(stack) for stack in stacks]` on the current mesh, each result split like its input.

    `function` maps a matrix to one of its shape.
    """
    each = jax.jit(jax.vmap(function))  # traced once for each shape

    def one_group(group: Stacks, spec: StackSpec) -> Stacks:
        mesh, count = _mesh(), sum(len(stack) for stack in group)
        # With too few matrices most devices would idle, where the compiler has them all share each product.
        if mesh is None or count == 1 or 2 * count < _devices(mesh, sum(spec, ())):
            return [each(stack) for stack in group]
        return _on_each_device(_in_chunks, each, group, mesh, spec)

    return _by_group(one_group, stacks, specs)


def spread_in_one_loop(function: Function, stacks: Sequence[jax.Array], specs: Sequence[StackSpec]) -> Stacks:
    """`spread` for a decomposition, which is slow to compile and which no compiler can split.

    All matrices of one shape pass through a single copy of it. It may change the size of an axis that is not split.
    """
    each = jax.jit(jax.vmap(function))

    def one_group(group: Stacks, spec: StackSpec) -> Stacks:
        mesh = _mesh()
        if mesh is None:
            return _in_one_loop(_Team(each, size=1, chunk=_chunk_of(group[0][0].nbytes)), group)
        return _on_each_device(_in_one_loop, each, group, mesh, spec)

    return _by_group(one_group, stacks, specs)


def _by_group(
    work: Callable[[Stacks, StackSpec], Stacks], stacks: Sequence[jax.Array], specs: Sequence[StackSpec]
) -> Stacks:
    groups: dict[Any, list[int]] = defaultdict(list)
    for index, (stack, spec) in enumerate(zip(stacks, specs, strict=True)):
        groups[stack.shape[1:], stack.dtype, spec].append(index)
    results: dict[int, jax.Array] = {}
    for (_, _, spec), indices in groups.items():
        results |= zip(indices, work([stacks[index] for index in indices], spec), strict=True)
    return [results[index] for index in range(len(stacks))]


def _mesh() -> AbstractMesh | None:
    """The current mesh, if there is one to spread over."""
    mesh = jax.sharding.get_abstract_mesh()
    return None if mesh.empty or mesh.size == 1 or mesh.manual_axes else mesh


def _devices(mesh: AbstractMesh, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _chunk_of(matrix_bytes: int) -> int:
    return max(1, CHUNK_BYTES // matrix_bytes)


class _Team(NamedTuple):
    """The devices that deal out some matrices among themselves."""

    work: Function
    """From this device's blocks of some matrices to its blocks of the results."""
    size: int
    chunk: int
    """How many matrices it takes on at a time."""


def _on_each_device(
    schedule: Callable[[_Team, Stacks], Stacks], each: Function, group: Stacks, mesh: AbstractMesh, spec: StackSpec
) -> Stacks:
    split = PartitionSpec(*(axes or None for axes in spec))

    @functools.partial(jax.shard_map, in_specs=(split,), out_specs=split, check_vma=False)
    def share(local: Stacks) -> Stacks:
        return schedule(_team(each, local, mesh, spec), local)

    results: Stacks = share(group)
    return results


def _team(each: Function, local: Stacks, mesh: AbstractMesh, spec: StackSpec) -> _Team:
    """`local` holds this device's block of every matrix."""
    _, rows, columns = spec
    count = sum(len(stack) for stack in local)
    sharers = _devices(mesh, rows + columns)
    idle = tuple(axis for axis in mesh.axis_names if axis not in spec[0] + rows + columns)
    replicas = _devices(mesh, idle)
    # The fewest replicas that give each matrix a device: more would gather padding.
    used = next(n for n in range(1, replicas + 1) if replicas % n == 0 and (n * sharers >= count or n == replicas))
    workers = sharers * used

    def work(blocks: jax.Array) -> jax.Array:
        size = len(blocks)
        blocks = jnp.pad(blocks, ((0, -size % workers), (0, 0), (0, 0)))
        if used > 1:
            share = len(blocks) // used
            blocks = lax.dynamic_slice_in_dim(blocks, lax.axis_index(idle) % used * share, share)
        exchanges = [(axes, dimension) for dimension, axes in ((1, rows), (2, columns)) if axes]
        for axes, dimension in exchanges:
            blocks = lax.all_to_all(blocks, axes, split_axis=0, concat_axis=dimension, tiled=True)
        blocks = each(blocks)
        for axes, dimension in reversed(exchanges):
            blocks = lax.all_to_all(blocks, axes, split_axis=dimension, concat_axis=0, tiled=True)
        if used > 1:
            teams = [list(range(first, first + used)) for first in range(0, replicas, used)]
            blocks = lax.all_gather(blocks, idle, axis_index_groups=teams if used < replicas else None, tiled=True)
        return blocks[:size]

    return _Team(work, workers, workers * _chunk_of(local[0][0].nbytes * sharers))


def _in_one_loop(team: _Team, local: Stacks) -> Stacks:
    blocks = jnp.concatenate(local)
    rounds = math.ceil(len(blocks) / team.chunk)
    chunk = math.ceil(len(blocks) / (rounds * team.size)) * team.size  # even rounds need the least padding
    padded = jnp.pad(blocks, ((0, rounds * chunk - len(blocks)), (0, 0), (0, 0)))
    results = lax.map(team.work, padded.reshape(rounds, chunk, *blocks.shape[1:]))
    return jnp.split(lax.collapse(results, 0, 2), np.cumsum([len(stack) for stack in local]))[:-1]


def _in_chunks(team: _Team, local: Stacks) -> Stacks:
    """Without a copy of all the matrices, which one loop over them would need."""
    work, chunk, count = team.work, team.chunk, sum(len(stack) for stack in local)

    def in_a_loop(stack: jax.Array) -> jax.Array:
        """Works on its whole chunks in place, with a program that does not grow with the stack's depth."""

        def one(index: jax.Array, stack: jax.Array) -> jax.Array:
            blocks = work(lax.dynamic_slice_in_dim(stack, index * chunk, chunk))
            return lax.dynamic_update_slice_in_dim(stack, blocks, index * chunk, 0)

        result: jax.Array = lax.fori_loop(0, len(stack) // chunk, one, stack)
        return result

    looped = [len(stack) // chunk * chunk if len(stack) >= 3 * chunk else 0 for stack in local]
    rest = [stack[size:] for stack, size in zip(local, looped, strict=True)]
    done: list[jax.Array] = []
    for start in range(0, count - sum(looped), chunk):
        pieces = _rows(rest, start, start + chunk)
        if done:  # or the compiler may hold every chunk at once
            pieces, done[-1] = lax.optimization_barrier((pieces, done[-1]))
        done.append(work(jnp.concatenate(pieces)))

    results, start = [], 0
    for stack, size in zip(local, looped, strict=True):
        stop = start + len(stack) - size
        head = [in_a_loop(stack[:size])] if size else []
        results.append(jnp.concatenate([*head, *_rows(done, start, stop)]))
        start = stop
    return results


def _rows(stacks: list[jax.Array], start: int, stop: int) -> list[jax.Array]:
    """The pieces of `concatenate(stacks)[start:stop]`, without building the whole."""
    pieces = []
    for stack in stacks:
        if start < len(stack) and stop > 0:
            pieces.append(stack[max(start, 0) : stop])
        start, stop = start - len(stack), stop - len(stack)
    return pieces
