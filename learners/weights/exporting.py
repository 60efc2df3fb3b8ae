"""Writes variables, or the weights of a checkpoint, as safetensors."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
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
from learners.config.schema import Stack
from learners.config.selector import Selection
from learners.core.arrays import codec
from learners.core.plan import PARAMS, RNGS, LeafKey, PyTree
from learners.errors import CheckpointError, listing
from learners.flax.nnx_variables import ModelView
from learners.variables.binding import Binding
from learners.variables.containers import Value
from learners.weights import conversion, device_axis, experts, formats, safetensors, tensors
from learners.weights.conversion import Source, Transform, Transpose, checked_cast, resolve_transform
from learners.weights.experts import InnerStack, Stacks
from learners.weights.ours import WeightChoice
from learners.weights.tensors import Aliases, Piece, Tensor


class ExportOptions(NamedTuple):
    """The options of an export, as `export_variables` documents them."""

    rename: Rename | None
    transform: Transform | Transpose | None
    fused_axis: int | None
    dtype: DTypeLike | None
    select: Selection
    max_shard_bytes: int


ReadLayer = Callable[[Record, int | None], np.ndarray]
"""Reads the layer of this number from a variable, or with None the whole variable."""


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
    """Writes variables or an NNX model as safetensors, without RNG state.

    With several hosts, all of them must call it.

    Args:
        path: the file to write, which ends in `.safetensors`. An earlier export to this path is replaced.
        variables: the variables or the NNX model. For averaged or slow weights, pass the result of `eval_variables`.
        rename: maps regexes for the model's paths to new paths, or to None to leave those leaves out. A list of paths
            writes a leaf under each, and a tuple of regexes joins several leaves. It may also be a function of a path.
        transform: `transform(path, array)` may transpose or reshape each NumPy array. It gets the model's path.
            For a leaf that is written under several paths, it gets each new path instead, and may return a part.
        fused_axis: the axis along which leaves are joined, after `transform`. Without a `transform`, it defaults to
            the last axis.
        dtype: the type to write all floating-point arrays in. By default, each keeps its own.
        select: a regex or a selector, such as `{"match": ".*/lora_[ab]"}`, for the leaves to write. By default, all.
        stacks: the stacks to write layer by layer, named as in a config. A further entry may name the experts within
            each layer.
        max_shard_bytes: a larger model is written as several shards and an index, in the folder of `path`.

    Example:
        >>> import jax.numpy as jnp, learners, safetensors.numpy
        >>> learners.export_variables("model.safetensors", {"params": {"head": {"kernel": jnp.eye(2)}}})
        >>> list(safetensors.numpy.load_file("model.safetensors"))
        ['head.kernel']
    """
    tree = ModelView(variables).described() if isinstance(variables, nnx.Module) else variables
    binding, inner_stacks = experts.bind_stacks(stacks, tree)
    plan = binding.plan
    leaves = binding.variables.leaves
    pieces = _pieces_of_variables(binding, inner_stacks)
    device_axis.refuse_replicated([leaves[key] for key in plan.variables if key[0] == PARAMS])
    aliases = {leaf.key: leaf.metadata.aliases for leaf in plan.unrolled.leaves}

    def read_layer(record: Record, number: int | None) -> np.ndarray:
        value = leaves[record.key]
        axis = record.layer_axis
        if number is None or axis is None:
            return _on_host(value)
        if isinstance(value, jax.Array):
            # Sliced before it is gathered, since no chip may have room for the whole stack.
            layer = codec.slice_layers(value, number, 1, axis)
            return _on_host(layer).squeeze(axis)
        return np.take(value, number, axis)

    export = ExportOptions(rename, transform, fused_axis, dtype, select, max_shard_bytes)
    _write(path, pieces, aliases, read_layer, export)


def _pieces_of_variables(binding: Binding, inner_stacks: Mapping[LeafKey, InnerStack]) -> list[Piece]:
    pieces: list[Piece] = []
    for key, variable in binding.plan.variables.items():
        value = binding.variables.leaves[key]
        if isinstance(value, jax.ShapeDtypeStruct | jax.core.Tracer):
            raise CheckpointError(f"{key[1]} has no values to write. Export real variables, outside `jit`.")
        if jnp.issubdtype(variable.dtype, jax.dtypes.prng_key):
            continue
        record = Record.of_variable("", key, variable.shape, getattr(value, "dtype", variable.dtype))
        record = with_layers(binding.plan, record)
        pieces.extend(tensors.split_into_pieces(record, inner_stacks.get(key)))
    return pieces


def export_stored(
    directory: str,
    path: str,
    step: int | None,
    choice: WeightChoice,
    unroll: bool,
    inner: Stacks,
    export: ExportOptions,
) -> int:
    """Exports stored weights for `learners export`, with no model and no mesh. Returns the number of files.

    With `unroll`, stacks are written layer by layer, and `inner` may name the experts within each layer.
    """
    expert_entries = experts.config_with_stacks(inner).stacks or ()

    def write_source(source: Source) -> int:
        source = device_axis.unreplicate(source)
        if unroll and not any(record.layers for record in source.records):
            raise CheckpointError(f"--unroll: {directory} was saved by no config with `stacks`. Leave the option out.")
        records = [record for record in source.records if record.key[0] != RNGS and not record.prng]
        if not unroll:
            records = [record._replace(layers=None) for record in records]
        pieces = _pieces_of_records(records, expert_entries)

        # The cache keeps a stack from being read again for each of its layers.
        @functools.lru_cache(maxsize=tensors.max_pieces_per_tensor(export.rename))
        def read_variable(record: Record) -> np.ndarray:
            (array,) = source.read([Request(record, record.type, None)])
            return np.asarray(array)

        def read_layer(record: Record, number: int | None) -> np.ndarray:
            variable = read_variable(record)
            if number is None:
                return variable
            return np.take(variable, number, record.layer_axis)

        return _write(path, pieces, {}, read_layer, export)

    return formats.with_source(directory, step, choice, write_source)


def _pieces_of_records(records: Sequence[Record], expert_entries: Sequence[Stack]) -> list[Piece]:
    pieces: list[Piece] = []
    has_experts = False
    for record in records:
        inner_stack = None
        if record.layers is not None:
            layer_ndim = len(record.shape) - 1
            inner_stack = experts.find_inner_stack(expert_entries, record.key[0], record.layers, layer_ndim)
        if inner_stack is not None:
            has_experts = True
        pieces.extend(tensors.split_into_pieces(record, inner_stack))

    if expert_entries and not has_experts:
        layer_paths = [record.layers.path_of(0) for record in records if record.layers]
        layers = listing(layer_paths) or "none without --unroll"
        raise CheckpointError(
            f"--experts: '{expert_entries[0].match}' is a prefix within no layer. The layers: {layers}."
        )
    return pieces


def _on_host(value: Value) -> np.ndarray:
    """Returns the whole value as a NumPy array. If it is spread over several hosts, all of them must call this."""
    if not isinstance(value, jax.Array):
        return np.asarray(value)
    if not value.is_fully_addressable:
        return np.asarray(multihost_utils.process_allgather(value, tiled=True))
    # A JAX array keeps the host copy that is made of it, so that is made of a duplicate, which is soon dropped.
    return np.asarray(value.copy())


def _write(path: Directory, pieces: list[Piece], aliases: Aliases, read_layer: ReadLayer, export: ExportOptions) -> int:
    """Names, converts and writes the pieces, one file at a time. Returns the number of files."""
    path = resolve(path)
    float_dtype = _parse_float_dtype(export.dtype)
    if not path.endswith(safetensors.SUFFIX):
        raise CheckpointError(f"{path} must end in {safetensors.SUFFIX}.")
    max_shard_bytes = validation.count("max_shard_bytes", export.max_shard_bytes, least=1) or math.inf

    named_tensors = tensors.name_tensors(pieces, aliases, export.select, export.rename)
    transform_paths = [piece_path for tensor in named_tensors.values() for piece_path, _ in tensor]
    transform = resolve_transform(export.transform, transform_paths)
    # The cache keeps a layer from being read again for each of its experts.
    read_layer = functools.lru_cache(maxsize=tensors.max_pieces_per_tensor(export.rename))(read_layer)
    if float_dtype is not None and not callable(export.transform):
        _refuse_widened_codes(named_tensors, pieces)
    validation.count("fused_axis", export.fused_axis, least=-64)

    def make_array(name: str, tensor: Tensor) -> np.ndarray:
        paths = [piece_path for piece_path, _ in tensor]
        parts = [piece.take_from(read_layer(piece.record, piece.layer)) for _, piece in tensor]
        for index, part in enumerate(parts):
            parts[index] = np.asarray(transform(paths[index], part) if transform else part)
        array = parts[0] if len(parts) == 1 else _fuse(name, parts, export)
        return checked_cast(array, _written_dtype(array.dtype, float_dtype), paths[0])

    # Both are lazy, so that the host holds the arrays of one file at a time.
    names_by_shard = _group_into_shards(named_tensors, float_dtype, max_shard_bytes)
    arrays = (make_array(name, tensor) for name, tensor in named_tensors.items())
    shards = ({name: next(arrays) for name in names} for names in names_by_shard)
    with hosts.sharing_errors():
        try:
            if jax.process_index() == 0:
                safetensors.write(path, shards, len(names_by_shard))
        finally:
            # Every host must take part in gathering each array, even if it writes nothing or has failed to write.
            if jax.process_count() > 1:
                for _ in arrays:
                    pass
    return len(names_by_shard)


def _refuse_widened_codes(named_tensors: Mapping[str, Tensor], pieces: Sequence[Piece]) -> None:
    """Refuses to cast narrow floats that have scales, since in a wider type nothing tells codes from weights."""
    written_records = dict.fromkeys(piece.record for tensor in named_tensors.values() for _, piece in tensor)
    quantized = []
    for record in written_records:
        if conversion.may_be_quantized(record) and jnp.issubdtype(record.type, jnp.floating):
            quantized.append(record)
    conversion.refuse_unscaled(quantized, (piece.record for piece in pieces), "Leave the type as it is")


def _group_into_shards(
    named_tensors: Mapping[str, Tensor], float_dtype: np.dtype | None, max_shard_bytes: float
) -> list[list[str]]:
    """Returns the names of the tensors in each file. A tensor above the limit gets a file of its own."""
    names_by_shard: list[list[str]] = []
    shard_bytes = 0
    for name, tensor in named_tensors.items():
        tensor_bytes = 0
        for _, piece in tensor:
            tensor_bytes += math.prod(piece.shape) * _written_dtype(piece.record.type, float_dtype).itemsize
        if not names_by_shard or shard_bytes + tensor_bytes > max_shard_bytes:
            names_by_shard.append([])
            shard_bytes = 0
        names_by_shard[-1].append(name)
        shard_bytes += tensor_bytes
    return names_by_shard


def _fuse(name: str, parts: list[np.ndarray], export: ExportOptions) -> np.ndarray:
    """Joins the parts of a tensor along `fused_axis`. Vectors, such as biases, are joined along their only axis."""
    has_several_axes = parts[0].ndim > 1
    if export.fused_axis is None and export.transform and has_several_axes:
        raise CheckpointError(
            f"Say along which axis the transformed parts of {name} are joined, with `fused_axis` (--fused-axis): "
            "0 for PyTorch's Linear, which is (out, in), and -1 for (in, out)."
        )
    axis = -1 if export.fused_axis is None else export.fused_axis
    try:
        return np.concatenate(parts, axis if has_several_axes else 0)
    except ValueError:
        shapes = listing(list(part.shape) for part in parts)
        raise CheckpointError(f"The parts of {name} cannot be joined along axis {axis}: {shapes}.") from None


def _written_dtype(dtype: np.dtype, float_dtype: np.dtype | None) -> np.dtype:
    if float_dtype is not None and jnp.issubdtype(dtype, jnp.floating):
        return float_dtype
    return dtype


def _parse_float_dtype(dtype: DTypeLike | None) -> np.dtype | None:
    if dtype is None:
        return None
    try:
        is_floating = jnp.issubdtype(jnp.dtype(dtype), jnp.floating)
    except TypeError:
        is_floating = False
    if not is_floating:
        raise CheckpointError(f"`dtype` must be a floating-point type, such as bfloat16 or float32; got {dtype!r}.")
    return jnp.dtype(dtype)
