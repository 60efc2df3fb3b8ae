"""Variables, or a checkpoint's weights, into safetensors."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.typing import DTypeLike

from learners.checkpoint import validation
from learners.checkpoint.manifest import Record, Request, with_layers
from learners.checkpoint.migration.renaming import Rename
from learners.checkpoint.storage import hosts
from learners.checkpoint.storage.filesystems import Directory, resolve
from learners.config.selector import Selection
from learners.core.arrays import codec
from learners.core.plan import PARAMS, RNGS, LeafKey, PyTree
from learners.errors import CheckpointError, listing
from learners.flax.nnx_variables import ModelView
from learners.variables.containers import Value
from learners.weights import conversion, device_axis, experts, formats, safetensors, tensors
from learners.weights.conversion import Source, Transform, Transpose, as_function, cast
from learners.weights.experts import Stacks
from learners.weights.ours import Choice
from learners.weights.tensors import Piece, Tensor


class Export(NamedTuple):
    """`export_variables`' arguments of these names."""

    rename: Rename | None
    transform: Transform | Transpose | None
    fused_axis: int | None
    dtype: DTypeLike | None
    select: Selection
    max_shard_bytes: int


ReadLayer = Callable[[Record, int | None], np.ndarray]
"""Gives a layer of a variable by its number, or with None the whole."""


def export_variables(
    path: Directory,
    variables: PyTree,
    *,
    rename: Rename | None = None,
    transform: Transform | None = None,
    fused_axis: int | None = None,
    dtype: DTypeLike | None = None,
    select: Selection = None,
    stacks: Stacks | None = None,
    max_shard_bytes: int = 5 * 10**9,
) -> None:
    """Writes variables or an NNX model as safetensors, without RNG state. With several hosts, all call it.

    For averaged or slow weights, pass the result of `eval_variables`.

    Args:
        path: ends in `.safetensors`. A model above `max_shard_bytes` becomes shards and an index beside it.
        rename: maps regexes for the model's paths to new paths, or to None to leave them out. Or a function of a path.
            A list of paths writes a leaf under each, and a tuple of regexes joins several leaves.
        transform: `transform(path, array)` may transpose or reshape each NumPy array. It gets the model's path.
            For a leaf that is written under several paths it gets each of those, and may return a part.
        fused_axis: that along which leaves are joined, after `transform`. Without that, the last by default.
        dtype: for all floating-point arrays.
        select: a regex or a selector, such as `{"match": ".*/lora_[ab]"}`, for the leaves to write.
        stacks: as in a config. These stacks are written layer by layer. A further entry may name the experts
            within each layer.

    Example:
        >>> import jax.numpy as jnp, learners, safetensors.numpy
        >>> learners.export_variables("model.safetensors", {"params": {"head": {"kernel": jnp.eye(2)}}})
        >>> list(safetensors.numpy.load_file("model.safetensors"))
        ['head.kernel']
    """
    tree = ModelView(variables).described() if isinstance(variables, nnx.Module) else variables
    binding, inner = experts.bind_stacks(stacks, tree)
    plan, leaves, pieces = binding.plan, binding.variables.leaves, list[Piece]()
    for key, variable in plan.variables.items():
        if isinstance(leaves[key], jax.ShapeDtypeStruct | jax.core.Tracer):
            raise CheckpointError(f"{key[1]} has no values to write. Export real variables, outside `jit`.")
        if not jnp.issubdtype(variable.dtype, jax.dtypes.prng_key):
            record = Record.of_variable("", key, variable.shape, getattr(leaves[key], "dtype", variable.dtype))
            pieces += tensors.pieces(with_layers(plan, record), inner.get(key))
    device_axis.refuse_replicated([leaves[key] for key in plan.variables if key[0] == PARAMS])
    ties = {leaf.key: leaf.metadata.aliases for leaf in plan.unrolled.leaves}

    def read(record: Record, number: int | None) -> np.ndarray:
        value, axis = leaves[record.key], record.layer_axis
        if number is None or axis is None:
            return _on_host(value)
        if isinstance(value, jax.Array):  # no chip may have room for the whole stack
            return _on_host(codec.slice_layers(value, number, 1, axis)).squeeze(axis)
        return np.take(value, number, axis)

    _write(path, pieces, ties, read, Export(rename, transform, fused_axis, dtype, select, max_shard_bytes))


def export_stored(
    directory: str, path: str, step: int | None, choice: Choice, unroll: bool, inner: Stacks, export: Export
) -> int:
    """`learners export`. It needs no model and no mesh, and returns the number of files."""
    entries = experts.frozen_config(inner).stacks or ()

    def write_all(source: Source) -> int:
        source = device_axis.unreplicated(source)
        if unroll and not any(record.layers for record in source.records):
            raise CheckpointError(f"--unroll: {directory} was saved by no config with `stacks`. Leave the option out.")
        weights = [x if unroll else x._replace(layers=None) for x in source.records if x.key[0] != RNGS and not x.prng]
        found = [x.layers and experts.inner_stack(entries, x.key[0], x.layers, len(x.shape) - 1) for x in weights]
        if entries and not any(found):
            layers = listing(x.layers.path_of(0) for x in weights if x.layers) or "none without --unroll"
            raise CheckpointError(f"--experts: '{entries[0].match}' is a prefix within no layer. The layers: {layers}.")

        @functools.lru_cache(maxsize=tensors.most_parts(export.rename))
        def whole(record: Record) -> np.ndarray:
            return np.asarray(source.read([Request(record, record.type, None)])[0])

        def read(record: Record, number: int | None) -> np.ndarray:
            return whole(record) if number is None else np.take(whole(record), number, record.layer_axis)

        pieces = [piece for x, own in zip(weights, found, strict=True) for piece in tensors.pieces(x, own)]
        return _write(path, pieces, {}, read, export)

    return formats.using(directory, step, choice, write_all)


def _on_host(value: Value) -> np.ndarray:
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return np.asarray(multihost_utils.process_allgather(value, tiled=True))
    # An array keeps the host copy that is made of it, so this is made of one that is soon dropped.
    return np.asarray(value.copy() if isinstance(value, jax.Array) else value)


def _write(
    path: Directory, pieces: list[Piece], ties: Mapping[LeafKey, tuple[str, ...]], read: ReadLayer, export: Export
) -> int:
    """Returns the number of files."""
    path, dtype = resolve(path), _floating(export.dtype)
    if not path.endswith(safetensors.SUFFIX):
        raise CheckpointError(f"{path} must end in {safetensors.SUFFIX}.")
    limit = validation.count("max_shard_bytes", export.max_shard_bytes, least=1) or math.inf
    named = tensors.named(pieces, ties, export.select, export.rename)
    transform = as_function(export.transform, [path for tensor in named.values() for path, _ in tensor])
    read = functools.lru_cache(maxsize=tensors.most_parts(export.rename))(read)
    if dtype and not callable(export.transform):  # once they are wider, nothing tells codes from weights
        written = dict.fromkeys(piece.record for tensor in named.values() for _, piece in tensor)
        codes = [x for x in written if conversion.may_be_codes(x) and jnp.issubdtype(x.type, jnp.floating)]
        conversion.refuse_unscaled(codes, (piece.record for piece in pieces), "Leave the type as it is")
    validation.count("fused_axis", export.fused_axis, least=-64)

    def type_for(own: np.dtype) -> np.dtype:
        return dtype if dtype and jnp.issubdtype(own, jnp.floating) else own

    def made(name: str, tensor: Tensor) -> np.ndarray:
        parts = [(path, piece.within(read(piece.record, piece.layer))) for path, piece in tensor]
        arrays = [np.asarray(transform(path, array) if transform else array) for path, array in parts]
        array = arrays[0] if len(arrays) == 1 else _fused(name, arrays, export)
        return cast(array, type_for(array.dtype), tensor[0][0])

    groups: list[list[str]] = []
    filled = 0
    for name, tensor in named.items():
        size = sum(math.prod(piece.shape) * type_for(piece.record.type).itemsize for _, piece in tensor)
        if not groups or filled + size > limit:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += size

    values = (made(*item) for item in named.items())
    shards = ({name: next(values) for name in group} for group in groups)
    with hosts.sharing_errors():
        try:
            if jax.process_index() == 0:
                safetensors.write(path, shards, len(groups))
        finally:
            for _ in values if jax.process_count() > 1 else ():
                pass  # every host must take part in gathering each array
    return len(groups)


def _fused(name: str, parts: list[np.ndarray], export: Export) -> np.ndarray:
    if export.fused_axis is None and export.transform and parts[0].ndim > 1:
        raise CheckpointError(
            f"Say along which axis the transformed parts of {name} are joined, with `fused_axis` (--fused-axis): "
            "0 for PyTorch's Linear, which is (out, in), and -1 for (in, out)."
        )
    axis = -1 if export.fused_axis is None else export.fused_axis
    try:
        return np.concatenate(parts, axis if parts[0].ndim > 1 else 0)
    except ValueError:
        shapes = listing(list(part.shape) for part in parts)
        raise CheckpointError(f"The parts of {name} cannot be joined along axis {axis}: {shapes}.") from None


def _floating(dtype: DTypeLike | None) -> np.dtype | None:
    try:
        if dtype is None or jnp.issubdtype(jnp.dtype(dtype), jnp.floating):
            return None if dtype is None else jnp.dtype(dtype)
    except TypeError:
        pass
    raise CheckpointError(f"`dtype` must be a floating-point type, such as bfloat16 or float32; got {dtype!r}.")
