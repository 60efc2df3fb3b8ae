"""What the modules of NNX and Equinox know about a variable: the axes of a matrix, or the paths of a tied weight."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from flax import nnx
from jax.tree_util import KeyPath

from learners.core.arrays.trees import names
from learners.core.plan import LeafKey, LeafMetadata, Matrix, PyTree
from learners.variables.containers import Variables, is_equinox

Ties = tuple[tuple[str, str], ...]
"""Pairs of a further path to a shared variable, and the path that it is known by."""

_METADATA = "learners_facts"


def joined(path: Iterable[object]) -> str:
    return "/".join(map(str, path))


def find_ties(model: nnx.Module) -> Ties:
    known = {id(node): joined(path) for path, node in nnx.to_flat_state(nnx.state(model, graph=True))}
    nodes = jax.tree.leaves_with_path(model, is_leaf=lambda node: isinstance(node, nnx.Variable))
    pairs = ((joined(names(path)), known.get(id(node))) for path, node in nodes if isinstance(node, nnx.Variable))
    return tuple((path, first) for path, first in pairs if first not in (None, path))  # type: ignore[misc]


def with_facts(state: nnx.State, model: nnx.Module, ties: Ties) -> nnx.State:
    """A state has no modules, so its variables carry the facts as metadata. The model's own are not touched."""
    found = _of_nnx(model, ties)

    def describe(path: tuple[object, ...], node: PyTree) -> PyTree:
        return node.replace(**{_METADATA: found[joined(path)]}) if joined(path) in found else node

    return nnx.map_state(describe, state)


def facts(tree: PyTree, variables: Variables) -> dict[LeafKey, LeafMetadata]:
    """For the variables that have any. `variables` is the view of `tree`."""
    if isinstance(tree, nnx.Module):
        by_path = _of_nnx(tree, find_ties(tree))
        return {key: by_path[key[1]] for key in variables.leaves if key[1] in by_path}
    found = {key: LeafMetadata(matrix) for key, matrix in _of_equinox(tree, ())}
    for key, box in variables.boxes.items():
        if isinstance(box, nnx.Variable) and _METADATA in box.get_metadata():
            found[key] = box.get_metadata(_METADATA)
    return found


def _of_nnx(model: nnx.Module, ties: Ties) -> dict[str, LeafMetadata]:
    found = {}
    for path, module in nnx.iter_modules(model, graph=True):
        matrix = _kernel_of(module)
        if matrix:
            found[joined((*path, "kernel"))] = LeafMetadata(matrix)
    for alias, first in ties:
        known = found.get(first, LeafMetadata())
        found[first] = known._replace(aliases=(*known.aliases, alias))
    return found


def _kernel_of(module: nnx.Module) -> Matrix | None:
    if isinstance(module, nnx.LinearGeneral) and not module.batch_axis:
        return Matrix.inputs_first(len(module.in_features), len(module.out_features))
    if isinstance(module, nnx.Conv | nnx.ConvTranspose):
        *window, inputs, outputs = range(len(module.kernel_shape))
        if getattr(module, "transpose_kernel", False):
            inputs, outputs = outputs, inputs
        return Matrix((*window, inputs), (outputs,))
    if isinstance(module, nnx.Einsum):
        before, kernel, after = re.split(",|->", module.einsum_str.replace(" ", ""))
        rows = tuple(axis for axis, letter in enumerate(kernel) if letter in before and letter not in after)
        columns = tuple(axis for axis, letter in enumerate(kernel) if letter in after and letter not in before)
        return Matrix(rows, columns) if rows and columns and len(rows + columns) == len(kernel) else None
    return None


def _of_equinox(tree: PyTree, before: KeyPath) -> Iterator[tuple[LeafKey, Matrix]]:
    """Its layers store their outputs first. Only an embedding is laid out as in Flax."""
    for path, module in jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is not tree and is_equinox(node)):
        if not is_equinox(module):
            continue
        collection, *keys = names((*before, *path))
        for field, ndim in _equinox_matrices(module).items():
            yield (collection, joined((*keys, field))), Matrix(tuple(range(1, ndim)), (0,))
        yield from _of_equinox(module, (*before, *path))


def _equinox_matrices(module: Any) -> dict[str, int]:
    """The fields of one of Equinox's own layers that hold (outputs, inputs, ...), each with its number of axes."""
    kinds = {base.__name__ for base in type(module).__mro__ if base.__module__.startswith("equinox.")}
    if kinds & {"Conv", "ConvTranspose"}:
        return {"weight": module.num_spatial_dims + 2}
    if kinds & {"GRUCell", "LSTMCell"}:
        return {"weight_ih": 2, "weight_hh": 2}
    return {"weight": 2} if "Linear" in kinds else {}


def equinox_settings(tree: PyTree) -> list[str]:
    """The paths of Python floats in Equinox modules, such as a dropout rate. They would pass for weights."""
    found = []
    for path, module in jax.tree.leaves_with_path(tree, is_leaf=is_equinox):
        leaves = jax.tree.leaves_with_path(module) if is_equinox(module) else []
        found += ["/".join(names((*path, *inner))[1:]) for inner, value in leaves if type(value) is float]
    return found
