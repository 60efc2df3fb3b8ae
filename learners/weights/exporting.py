"""Variables, or a checkpoint's weights, into safetensors."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.typing import DTypeLike

from learners.adapters.views import ModelView
from learners.checkpoint import arguments, snapshot
from learners.checkpoint.manifest import Record, Request
from learners.checkpoint.storage import hosts
from learners.checkpoint.storage.files import Directory, resolve
from learners.checkpoint.stored import Rename, new_paths
from learners.config.selector import Selection, read_selection
from learners.errors import CheckpointError, ConfigError, listing
from learners.plan import PARAMS, RNGS, PyTree, Shape, without_axis
from learners.variables.binding import bind
from learners.variables.containers import Value
from learners.weights import safetensors, sources
from learners.weights.conversion import Source, Stacks, Transform, Transpose, as_function, cast, frozen_config
from learners.weights.ours import Choice


class Export(NamedTuple):
    """`export_variables`' arguments of these names."""

    rename: Rename | None
    transform: Transform | Transpose | None
    dtype: DTypeLike | None
    select: Selection
    max_shard_bytes: int


class _Piece(NamedTuple):
    """What becomes one tensor of the file: a variable, or a layer of one."""

    record: Record
    path: str
    shape: Shape
    number: int | None = None


def export_variables(
    path: Directory,
    variables: PyTree,
    *,
    rename: Rename | None = None,
    transform: Transform | None = None,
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
        transform: `transform(path, array)` may transpose or reshape each NumPy array. It gets the model's path.
        dtype: for all floating-point arrays.
        select: a regex or a selector, such as `{"match": ".*/lora_[ab]"}`, for the leaves to write.
        stacks: as in a config. These stacks are written layer by layer.

    Example:
        >>> import jax.numpy as jnp, learners, safetensors.numpy
        >>> learners.export_variables("model.safetensors", {"params": {"head": {"kernel": jnp.eye(2)}}})
        >>> list(safetensors.numpy.load_file("model.safetensors"))
        ['head.kernel']
    """
    binding = bind(
        frozen_config(stacks), ModelView(variables).variables if isinstance(variables, nnx.Module) else variables
    )

    leaves, records = binding.variables.leaves, []
    for key, variable in binding.plan.variables.items():
        if isinstance(leaves[key], jax.ShapeDtypeStruct | jax.core.Tracer):
            raise CheckpointError(f"{key[1]} has no values to write. Export real variables, outside `jit`.")
        if not jnp.issubdtype(variable.dtype, jax.dtypes.prng_key):
            record = Record.of_variable("", key, variable.shape, getattr(leaves[key], "dtype", variable.dtype))
            records.append(snapshot.with_layers(binding.plan, record))
    source = Source(records, lambda requests: [_on_host(leaves[x.record.key]) for x in requests])
    _write(path, source, Export(rename, transform, dtype, select, max_shard_bytes))


def export_stored(directory: str, path: str, step: int | None, choice: Choice, unroll: bool, export: Export) -> int:
    """`learners export`. It needs no model and no mesh, and returns the number of files."""

    def write_all(source: Source) -> int:
        if unroll and not any(record.layers for record in source.records):
            raise CheckpointError(f"--unroll: {directory} was saved by no config with `stacks`. Leave the option out.")
        weights = [record for record in source.records if record.key[0] != RNGS and not record.prng]
        return _write(
            path, source._replace(records=[x if unroll else x._replace(layers=None) for x in weights]), export
        )

    return sources.using(directory, step, choice, write_all)


def _on_host(value: Value) -> np.ndarray:
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return np.asarray(multihost_utils.process_allgather(value, tiled=True))
    # An array keeps the host copy that is made of it, so this is made of one that is soon dropped.
    return np.asarray(value.copy() if isinstance(value, jax.Array) else value)


def _write(path: Directory, source: Source, export: Export) -> int:
    """Writes each record that has `layers` layer by layer. Returns the number of files."""
    path, dtype = resolve(path), _floating(export.dtype)
    if not path.endswith(safetensors.SUFFIX):
        raise CheckpointError(f"{path} must end in {safetensors.SUFFIX}.")
    limit = arguments.count("max_shard_bytes", export.max_shard_bytes, least=1) or math.inf
    pieces = _named(_selected([piece for x in source.records for piece in _pieces(x)], export.select), export.rename)
    transform = as_function(export.transform, [piece.path for piece in pieces.values()])

    def type_for(own: np.dtype) -> np.dtype:
        return dtype if dtype and jnp.issubdtype(own, jnp.floating) else own

    groups: list[list[str]] = []
    filled = 0
    for name, piece in pieces.items():
        size = math.prod(piece.shape) * type_for(piece.record.type).itemsize
        if not groups or filled + size > limit:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += size

    def arrays() -> Iterator[np.ndarray]:
        for record, own in itertools.groupby(pieces.values(), lambda piece: piece.record):
            (whole,) = source.read([Request(record, record.type, None)])
            for piece in own:
                array = whole if record.layers is None else whole.take(piece.number, record.layers.axis)
                array = np.asarray(transform(piece.path, array) if transform else array)
                yield cast(array, type_for(array.dtype), piece.path)

    values = arrays()
    shards = ({name: next(values) for name in group} for group in groups)
    with hosts.sharing_errors():
        try:
            if jax.process_index() == 0:
                safetensors.write(path, shards, len(groups))
        finally:
            for _ in values if jax.process_count() > 1 else ():
                pass  # every host must take part in gathering each array
    return len(groups)


def _floating(dtype: DTypeLike | None) -> np.dtype | None:
    try:
        if dtype is None or jnp.issubdtype(jnp.dtype(dtype), jnp.floating):
            return None if dtype is None else jnp.dtype(dtype)
    except TypeError:
        pass
    raise CheckpointError(f"`dtype` must be a floating-point type, such as bfloat16 or float32; got {dtype!r}.")


def _pieces(record: Record) -> list[_Piece]:
    layers = record.layers
    if layers is None:
        return [_Piece(record, record.key[1], record.shape)]
    shape = without_axis(record.shape, layers.axis)
    return [_Piece(record, layers.path_of(number), shape, number) for number in range(record.shape[layers.axis])]


def _selected(pieces: list[_Piece], select: Selection) -> list[_Piece]:
    if select is None:
        return pieces
    selector = read_selection(select)
    chosen = [x for x in pieces if selector.fits(x.record.key[0] or PARAMS, x.path, len(x.shape))]
    if not chosen:
        raise ConfigError(f"select: {select!r} fits no leaf. The leaves: {listing(piece.path for piece in pieces)}.")
    return chosen


def _named(pieces: list[_Piece], rename: Rename | None) -> dict[str, _Piece]:
    """A name has the collection in front only where two collections have one path."""
    names, uses = new_paths({piece.path for piece in pieces}, rename), Counter(piece.path for piece in pieces)
    named: dict[str, _Piece] = {}
    for piece in pieces:
        name, collection = names[piece.path], piece.record.key[0]
        if name is None:
            continue
        name = (f"{collection}/{name}" if uses[piece.path] > 1 and collection != PARAMS else name).replace(".", "/")
        if named.setdefault(name, piece) is not piece:
            raise CheckpointError(f"Both {named[name].path} and {piece.path} would be written as {name}.")
    if not named:
        raise CheckpointError("`rename` leaves nothing to write.")
    return named
