"""Reads what the modules of NNX and Equinox know about a variable: a matrix's axes, and a tied weight's paths.

A *tied* variable is one object that a model holds under several paths, such as an embedding that also serves as the
output layer. It goes by the path under which `nnx.state` lists it, and the other paths are its *aliases*.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import jax
from flax import nnx
from jax.tree_util import KeyPath

from learners.core.arrays.trees import names
from learners.core.plan import LeafKey, LeafMetadata, Matrix, PyTree
from learners.variables.containers import Variables, is_equinox
from learners.variables.learner_state import is_variable

Ties = tuple[tuple[str, str], ...]
"""Pairs of an alias of a tied variable, and the path that the variable goes by."""

_METADATA = "learners_facts"
"""The name under which an `nnx.Variable` carries its `LeafMetadata`."""


def join_path(parts: Iterable[object]) -> str:
    return "/".join(map(str, parts))


def find_ties(model: nnx.Module) -> Ties:
    """Returns the model's ties. As a graph, a model lists a tied variable once; as a pytree, under each path."""
    flat_state = nnx.to_flat_state(nnx.state(model, graph=True))
    main_paths = {id(variable): join_path(parts) for parts, variable in flat_state}
    ties = []
    for key_path, node in jax.tree.leaves_with_path(model, is_leaf=is_variable):
        if not is_variable(node):
            continue
        path = join_path(names(key_path))
        main_path = main_paths.get(id(node), path)
        if main_path != path:
            ties.append((path, main_path))
    return tuple(ties)


def with_leaf_metadata(state: nnx.State, model: nnx.Module, ties: Ties) -> nnx.State:
    """Returns a state whose variables carry what the model's modules know, since a state has no modules to ask.

    The model's own variables are not touched.
    """
    metadata_by_path = _nnx_metadata(model, ties)

    def attach_metadata(parts: tuple[object, ...], variable: PyTree) -> PyTree:
        path = join_path(parts)
        if path not in metadata_by_path:
            return variable
        return variable.replace(**{_METADATA: metadata_by_path[path]})

    return nnx.map_state(attach_metadata, state)


def leaf_metadata(tree: PyTree, variables: Variables) -> dict[LeafKey, LeafMetadata]:
    """Returns the metadata of the variables that have any. `variables` is the flat view of `tree`."""
    if isinstance(tree, nnx.Module):
        by_path = _nnx_metadata(tree, find_ties(tree))
        return {(collection, path): by_path[path] for collection, path in variables.leaves if path in by_path}
    metadata = {key: LeafMetadata(matrix) for key, matrix in _equinox_matrices(tree, ())}
    for key, box in variables.boxes.items():
        if isinstance(box, nnx.Variable) and _METADATA in box.get_metadata():
            metadata[key] = box.get_metadata(_METADATA)
    return metadata


def _nnx_metadata(model: nnx.Module, ties: Ties) -> dict[str, LeafMetadata]:
    """Returns the metadata of an NNX model's variables, by path."""
    by_path = {}
    for parts, module in nnx.iter_modules(model, graph=True):
        matrix = _kernel_axes(module)
        if matrix:
            by_path[join_path((*parts, "kernel"))] = LeafMetadata(matrix)
    for alias, main_path in ties:
        metadata = by_path.get(main_path, LeafMetadata())
        by_path[main_path] = metadata._replace(aliases=(*metadata.aliases, alias))
    return by_path


def _kernel_axes(module: nnx.Module) -> Matrix | None:
    """Returns the input and output axes of the module's kernel, for the layers whose kernel may have more than two."""
    if isinstance(module, nnx.LinearGeneral) and not module.batch_axis:
        return Matrix.inputs_first(len(module.in_features), len(module.out_features))
    if isinstance(module, nnx.Conv | nnx.ConvTranspose):
        *window_axes, input_axis, output_axis = range(len(module.kernel_shape))
        if getattr(module, "transpose_kernel", False):
            input_axis, output_axis = output_axis, input_axis
        return Matrix((*window_axes, input_axis), (output_axis,))
    if isinstance(module, nnx.Einsum):
        return _einsum_axes(module.einsum_str)
    return None


def _einsum_axes(equation: str) -> Matrix | None:
    """Returns the kernel's axes in `inputs,kernel->outputs`, or None if one belongs to both sides or to neither."""
    inputs, kernel, outputs = re.split(",|->", equation.replace(" ", ""))
    rows = tuple(axis for axis, letter in enumerate(kernel) if letter in inputs and letter not in outputs)
    columns = tuple(axis for axis, letter in enumerate(kernel) if letter in outputs and letter not in inputs)
    if rows and columns and len(rows) + len(columns) == len(kernel):
        return Matrix(rows, columns)
    return None


def _equinox_matrices(tree: PyTree, prefix: KeyPath) -> Iterator[tuple[LeafKey, Matrix]]:
    """Yields the axes of each weight matrix in the Equinox modules below `tree`, which lies at the path `prefix`.

    Equinox's layers store their outputs first. Only an embedding is laid out as in Flax.
    """

    def is_submodule(node: object) -> bool:
        return node is not tree and is_equinox(node)

    for inner_path, module in jax.tree.leaves_with_path(tree, is_leaf=is_submodule):
        if not is_equinox(module):
            continue
        module_path = (*prefix, *inner_path)
        collection, *parts = names(module_path)
        for field, ndim in _equinox_matrix_fields(module).items():
            key = (collection, join_path((*parts, field)))
            yield key, Matrix(rows=tuple(range(1, ndim)), columns=(0,))
        yield from _equinox_matrices(module, module_path)


def _equinox_matrix_fields(module: Any) -> dict[str, int]:
    """Returns the fields of a layer of Equinox's own that hold (outputs, inputs, ...), with their numbers of axes."""
    class_names = {base.__name__ for base in type(module).__mro__ if base.__module__.startswith("equinox.")}
    if class_names & {"Conv", "ConvTranspose"}:
        return {"weight": module.num_spatial_dims + 2}
    if class_names & {"GRUCell", "LSTMCell"}:
        return {"weight_ih": 2, "weight_hh": 2}
    if "Linear" in class_names:
        return {"weight": 2}
    return {}


def equinox_settings(tree: PyTree) -> list[str]:
    """Returns the paths of Python floats in Equinox modules, such as a dropout rate. They would pass for parameters."""
    paths = []
    for module_path, module in jax.tree.leaves_with_path(tree, is_leaf=is_equinox):
        if not is_equinox(module):
            continue
        for inner_path, value in jax.tree.leaves_with_path(module):
            if type(value) is float:
                parts = names((*module_path, *inner_path))
                paths.append(join_path(parts[1:]))  # a path leaves out the collection
    return paths
