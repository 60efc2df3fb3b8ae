"""Applies a function to many matrices, so that each matrix is worked on by one device.

Left to itself, the compiler repeats the work on every device that holds a replica, and runs a collective
for every product of a split matrix. Here each device is handed whole matrices instead: two all-to-alls for
mesh axes that split them, and one all-gather for axes that replicate them.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

Axes = tuple[str, ...]
StackSpec = tuple[Axes, Axes, Axes]
"""The mesh axes that split a stack of matrices along its (stack, rows, columns)."""

REPLICATED: StackSpec = ((), (), ())
CHUNK_BYTES = 32 * 2**20
"""A device takes on matrices of about this size at a time, or one if that is larger."""


def spread(
    function: Callable[[jax.Array], jax.Array], stacks: Sequence[jax.Array], specs: Sequence[StackSpec]
) -> list[jax.Array]:
    """`[vmap(function)(stack) for stack in stacks]` on the current mesh, each result split like its input.

    `function` maps a matrix to a matrix, and must keep the size of any axis that is split.
    """
    mesh = jax.sharding.get_abstract_mesh()
    groups: dict[Any, list[int]] = defaultdict(list)
    for index, (stack, spec) in enumerate(zip(stacks, specs, strict=True)):
        groups[stack.shape[1:], stack.dtype, spec].append(index)

    each = jax.jit(jax.vmap(function))  # traced once for each shape
    results: dict[int, jax.Array] = {}
    for (_, _, spec), indices in groups.items():
        group = [stacks[index] for index in indices]
        if _pays(mesh, spec, count=sum(len(stack) for stack in group)):
            split = PartitionSpec(*(axes or None for axes in spec))
            group = jax.shard_map(
                lambda local, spec=spec: _on_one_device(each, local, mesh, spec),
                in_specs=(split,),
                out_specs=split,
                check_vma=False,
            )(group)
        else:
            group = [each(stack) for stack in group]
        results |= zip(indices, group, strict=True)
    return [results[index] for index in range(len(stacks))]


def _devices(mesh: AbstractMesh, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _pays(mesh: AbstractMesh, spec: StackSpec, count: int) -> bool:
    if mesh.empty or mesh.size == 1 or mesh.manual_axes or count == 1:
        return False
    # With too few matrices most devices would idle, where the compiler has them all share each product.
    return 2 * count >= _devices(mesh, spec[0] + spec[1] + spec[2])


def _on_one_device(
    each: Callable[[jax.Array], jax.Array], local: list[jax.Array], mesh: AbstractMesh, spec: StackSpec
) -> list[jax.Array]:
    """One device's share. `local` holds its block of every matrix."""
    _, rows, columns = spec
    count = sum(len(stack) for stack in local)
    sharers = _devices(mesh, rows + columns)
    idle = tuple(axis for axis in mesh.axis_names if axis not in spec[0] + rows + columns)
    replicas = _devices(mesh, idle)
    # The smallest team of replicas that gives each matrix a device: a larger one would gather padding.
    team = next(n for n in range(1, replicas + 1) if replicas % n == 0 and (n * sharers >= count or n == replicas))
    workers = sharers * team
    chunk = workers * max(1, CHUNK_BYTES // (local[0][0].nbytes * sharers))

    def work(blocks: jax.Array) -> jax.Array:
        size = len(blocks)
        blocks = jnp.pad(blocks, ((0, -size % workers), (0, 0), (0, 0)))
        if team > 1:
            share = len(blocks) // team
            blocks = lax.dynamic_slice_in_dim(blocks, lax.axis_index(idle) % team * share, share)
        exchanges = [(axes, dimension) for dimension, axes in ((1, rows), (2, columns)) if axes]
        for axes, dimension in exchanges:
            blocks = lax.all_to_all(blocks, axes, split_axis=0, concat_axis=dimension, tiled=True)
        blocks = each(blocks)
        for axes, dimension in reversed(exchanges):
            blocks = lax.all_to_all(blocks, axes, split_axis=dimension, concat_axis=0, tiled=True)
        if team > 1:
            teams = [list(range(first, first + team)) for first in range(0, replicas, team)]
            blocks = lax.all_gather(blocks, idle, axis_index_groups=teams if team < replicas else None, tiled=True)
        return blocks[:size]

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
