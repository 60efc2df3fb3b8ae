"""Variables, or a checkpoint's weights, into safetensors."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from flax import nnx
from jax.experimental import multihost_utils
from jax.typing import DTypeLike

from learners.adapters.nnx import ModelView
from learners.checkpoint import arguments
from learners.checkpoint.manifest import Layers
from learners.checkpoint.storage import hosts
from learners.checkpoint.storage.files import Directory, resolve
from learners.checkpoint.storage.store import Store
from learners.config.selector import Selector
from learners.errors import CheckpointError, ConfigError, listing
from learners.plan import PARAMS, RNGS, Key, PyTree, without_axis
from learners.variables.binding import bind
from learners.variables.containers import Value
from learners.weights import ours, safetensors, sources
from learners.weights.ours import Choice
from learners.weights.tensors import (
    Reader,
    Rename,
    Stacks,
    Tensor,
    Transform,
    Transpose,
    as_function,
    cast,
    frozen_config,
    new_names,
    reader_of,
)


class Export(NamedTuple):
    """`export_variables`' arguments of these names."""

    rename: Rename | None
    transform: Transform | Transpose | None
    dtype: DTypeLike | None
    select: str | Mapping[str, object] | None
    max_shard_bytes: int


class _Piece(NamedTuple):
    """What becomes one tensor of the file: a variable, or a layer of one."""

    tensor: Tensor
    path: str
    number: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        layers = self.tensor.layers
        return self.tensor.shape if layers is None else without_axis(self.tensor.shape, layers.axis)


def export_variables(
    path: Directory,
    variables: PyTree,
    *,
    rename: Rename | None = None,
    transform: Transform | None = None,
    dtype: DTypeLike | None = None,
    select: str | Mapping[str, object] | None = None,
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

    def tensor(key: Key) -> Tensor:
        value, position = binding.variables.leaves[key], binding.plan.within[key][0].position
        if isinstance(value, jax.ShapeDtypeStruct | jax.core.Tracer):
            raise CheckpointError(f"{key[1]} has no values to write. Export real variables, outside `jit`.")
        layers = position and Layers(key[1], position.prefix, position.axis, 0)
        own_type = np.dtype(getattr(value, "dtype", binding.plan.variables[key].dtype))
        return Tensor(*key, np.shape(value), own_type, functools.partial(_on_host, value), layers)

    keys = [key for key, leaf in binding.plan.variables.items() if not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)]
    _write(path, list(map(tensor, keys)), Export(rename, transform, dtype, select, max_shard_bytes))


def export_stored(source: str, path: str, step: int | None, choice: Choice, unroll: bool, export: Export) -> int:
    """`learners export`. It needs no model and no mesh, and returns the number of files."""

    def write_all(tensors: list[Tensor]) -> int:
        if unroll and not any(tensor.layers for tensor in tensors):
            raise CheckpointError(f"--unroll: {source} was saved by no config with `stacks`. Leave the option out.")
        tensors = [x if unroll else x._replace(layers=None) for x in tensors if x.collection != RNGS]
        return _write(path, tensors, export)

    found = sources.find(source, step, choice)
    if isinstance(found, Store):  # if the newest step proves damaged meanwhile, it starts again with an older one
        return found.read_only(step, lambda step: write_all(ours.tensors(found, step, choice)))
    return write_all(found)


def _on_host(value: Value) -> Reader:
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return reader_of(multihost_utils.process_allgather(value, tiled=True))
    # An array keeps the host copy that is made of it, so this is made of one that is soon dropped.
    return reader_of(np.asarray(value.copy() if isinstance(value, jax.Array) else value))


def _write(path: Directory, tensors: list[Tensor], export: Export) -> int:
    """Writes each tensor that has `layers` layer by layer. Returns the number of files."""
    path, dtype = resolve(path), _floating(export.dtype)
    if not path.endswith(safetensors.SUFFIX):
        raise CheckpointError(f"{path} must end in {safetensors.SUFFIX}.")
    limit = arguments.count("max_shard_bytes", export.max_shard_bytes, least=1) or math.inf
    pieces = _named(_selected([piece for tensor in tensors for piece in _pieces(tensor)], export.select), export.rename)
    transform = as_function(export.transform, [piece.path for piece in pieces.values()])

    def type_for(own: np.dtype) -> np.dtype:
        return dtype if dtype and jnp.issubdtype(own, jnp.floating) else own

    groups: list[list[str]] = []
    filled = 0
    for name, piece in pieces.items():
        size = math.prod(piece.shape) * type_for(piece.tensor.dtype).itemsize
        if not groups or filled + size > limit:
            groups.append([])
            filled = 0
        groups[-1].append(name)
        filled += size

    def arrays() -> Iterator[np.ndarray]:
        for tensor, own in itertools.groupby(pieces.values(), lambda piece: piece.tensor):
            whole = tensor.read()
            for piece in own:
                array = whole if tensor.layers is None else whole.take(piece.number, tensor.layers.axis)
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


def _pieces(tensor: Tensor) -> list[_Piece]:
    if tensor.layers is None:
        return [_Piece(tensor, tensor.path)]
    return [_Piece(tensor, tensor.layers.path_of(n), n) for n in range(tensor.shape[tensor.layers.axis])]


def _selected(pieces: list[_Piece], select: str | Mapping[str, object] | None) -> list[_Piece]:
    if select is None:
        return pieces
    try:
        selector = Selector.model_validate({"match": select} if isinstance(select, str) else select)
    except pydantic.ValidationError as error:
        raise ConfigError(f"select: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None
    chosen = [x for x in pieces if selector.fits(x.tensor.collection or PARAMS, x.path, len(x.shape))]
    if not chosen:
        raise ConfigError(f"select: {select!r} fits no leaf. The leaves: {listing(piece.path for piece in pieces)}.")
    return chosen


def _named(pieces: list[_Piece], rename: Rename | None) -> dict[str, _Piece]:
    """A name has the collection in front only where two collections have one path."""
    names, uses = new_names({piece.path for piece in pieces}, rename), Counter(piece.path for piece in pieces)
    named: dict[str, _Piece] = {}
    for piece in pieces:
        name, collection = names[piece.path], piece.tensor.collection
        if name is None:
            continue
        name = (f"{collection}/{name}" if uses[piece.path] > 1 and collection != PARAMS else name).replace(".", "/")
        if named.setdefault(name, piece) is not piece:
            raise CheckpointError(f"Both {named[name].path} and {piece.path} would be written as {name}.")
    if not named:
        raise CheckpointError("`rename` leaves nothing to write.")
    return named
