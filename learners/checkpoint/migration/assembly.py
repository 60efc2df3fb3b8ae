"""Builds the arrays of a run from stored ones.

Most arrays are read as they are stored. The others are joined on the devices: a stack from the layers of several
stored arrays, a single layer out of a stored stack, or int8 codes from floating-point values and the reverse.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from jax.tree_util import PyTreeDef

from learners.checkpoint.manifest import Read, Record, Request
from learners.checkpoint.migration.record_index import Span
from learners.core.arrays import codec, placing, specs
from learners.core.arrays.codec import Coded, Scaled, is_scaled
from learners.core.plan import Flat, LeafKey, Shape, label, with_axis, without_axis
from learners.core.planning.state_spec import StateSpec
from learners.errors import CheckpointError, listing

K = TypeVar("K")
Requests = tuple[Request, ...]
"""One request for a plain array, or two for int8 codes and their scales."""


class TargetArray(NamedTuple):
    """An array to build, and where its values are stored."""

    like: Any
    """A `ShapeDtypeStruct` with a sharding. For int8 codes and their scales, a `Scaled` of two."""
    members: Sequence[Span | None]
    """Where each layer is stored, or None for a layer that is not. An array without layers has one member."""
    axis: int | None = None
    """The axis of the layers, not counting the axes that `vmap` added."""

    @property
    def main(self) -> jax.ShapeDtypeStruct:
        """The type of the array itself, or of the codes if it has scales."""
        main: jax.ShapeDtypeStruct = codec.without_scales(self.like)
        return main


def assemble(read: Read, wanted: Mapping[K, TargetArray], fresh: Mapping[K, Coded]) -> dict[K, Any]:
    """Reads and builds arrays, and returns them under the keys of `wanted`.

    Args:
        read: reads stored arrays.
        wanted: the arrays to build.
        fresh: first values for the arrays that `lacking` lists. They fill the layers that are not stored.
    """
    direct_reads = {}
    reads_to_join = {}
    for key, target in wanted.items():
        requests = _direct_requests(target)
        if requests:
            direct_reads[key] = requests
        else:
            reads_to_join[key] = _requests_by_record(target)
    arrays = dict(zip(direct_reads, _read_all(read, direct_reads.values()), strict=True))

    # A record that serves several arrays is read once for each dtype and sharding, and is held until its last use.
    last_user = {requests: key for key, by_record in reads_to_join.items() for requests in by_record.values()}
    cache: dict[Requests, Coded] = {}
    for key, by_record in reads_to_join.items():
        if not by_record:
            arrays[key] = fresh[key]
            continue
        unread = [requests for requests in by_record.values() if requests not in cache]
        cache.update(zip(unread, _read_all(read, unread), strict=True))
        sources = {record: cache[requests] for record, requests in by_record.items()}
        arrays[key] = _join_pieces(wanted[key], sources, fresh.get(key))

        del sources  # or it would keep these arrays in memory during the next read
        for requests in by_record.values():
            if last_user[requests] == key:
                del cache[requests]
    return arrays


def lacking(wanted: Mapping[K, TargetArray]) -> list[K]:
    """Returns the keys of the arrays that are not stored, or that have a layer which is not."""
    return [key for key, target in wanted.items() if not all(target.members)]


def first_values(given: Flat, shardings: Mapping[LeafKey, Sharding], keys: Collection[LeafKey]) -> Flat:
    """Returns the caller's values for variables that are not stored whole, in their shardings. They must be real."""
    abstract = [label(key) for key in keys if isinstance(given[key], jax.ShapeDtypeStruct)]
    if abstract:
        raise CheckpointError(f"What is stored lacks {listing(abstract)}. Give real values in `variables_like`.")
    return {key: jax.device_put(given[key], shardings[key]) for key in keys}


def flatten_indices(spec: StateSpec) -> tuple[list[Any], PyTreeDef]:
    """Returns the index in `spec.entries` of each array of a state, and the structure to unflatten those arrays into.

    Int8 codes and their scales count as one array, and have a `Scaled` of two indices.
    """
    state_of_indices = spec.assemble(range(len(spec.entries)))
    return jax.tree.flatten(state_of_indices, is_leaf=is_scaled)


def requests_for(span: Span, result: TargetArray) -> Requests:
    """Returns the requests that read a span's stored array, in a dtype and a sharding that suit the array to build."""
    record = span.record
    sharding = result.main.sharding
    scale_sharding = sharding
    if isinstance(sharding, NamedSharding):
        scale_sharding = sharding.update(spec=PartitionSpec())
        sharding = sharding.update(spec=_spec_to_read_with(span, result))
    if record.scale:
        return Request(record, record.type, sharding), Request(record.scale, record.scale.type, scale_sharding)
    dtype = np.dtype("float32") if is_scaled(result.like) else result.main.dtype
    return (Request(record, dtype, sharding),)


def _spec_to_read_with(span: Span, target: TargetArray) -> PartitionSpec:
    """Returns a partition spec that splits each stored layer as the target's layers are split.

    The axis of the layers is not split, since the mesh need not divide the number of stored layers.
    """
    sharding = target.main.sharding
    mesh_axes = specs.axes_of(sharding.spec, target.main.ndim)
    batch_mesh_axes = mesh_axes[: len(span.record.batch)]
    layer_mesh_axes = mesh_axes[_count_batch_axes(span, target) :]
    if target.axis is not None:
        # The mesh axes that split the target by layer split another dimension instead, if they divide one.
        layer_shape = _layer_shape(span)
        spare_mesh_axes = layer_mesh_axes[target.axis]
        layer_spec = specs.to_spec(without_axis(layer_mesh_axes, target.axis))
        layer_spec = specs.split_over(sharding.mesh.abstract_mesh, layer_spec, layer_shape, spare_mesh_axes)
        layer_mesh_axes = specs.axes_of(layer_spec, len(layer_shape))
    if span.axis is not None:
        layer_mesh_axes = with_axis(layer_mesh_axes, span.axis, ())
    return specs.to_spec(batch_mesh_axes + layer_mesh_axes)


def _layer_shape(span: Span) -> Shape:
    return span.record.shape if span.axis is None else without_axis(span.record.shape, span.axis)


def _count_batch_axes(span: Span, target: TargetArray) -> int:
    """Returns how many leading axes `vmap` added to the target, given the span that one of its layers comes from."""
    unbatched_ndim = len(_layer_shape(span))
    if target.axis is not None:
        unbatched_ndim += 1
    return target.main.ndim - unbatched_ndim


def _pieces(target: TargetArray) -> list[Span | int]:
    """Returns a target's layers with neighbours merged: a span for stored layers, and a count for missing ones."""
    pieces: list[Span | int] = []
    for span in target.members:
        previous = pieces[-1] if pieces else None
        if span is None:
            if isinstance(previous, int):
                pieces[-1] = previous + 1
            else:
                pieces.append(1)
        elif isinstance(previous, Span) and previous.is_followed_by(span):
            pieces[-1] = previous._replace(length=previous.length + 1)
        else:
            pieces.append(span)
    return pieces


def _direct_requests(target: TargetArray) -> Requests:
    """Returns the requests that read a target as it is stored, with at most a cast. Empty if it has to be joined."""
    piece, *other_pieces = _pieces(target)
    if other_pieces or isinstance(piece, int) or piece.axis != target.axis:
        return ()
    record = piece.record
    if record.batch + record.shape != target.main.shape:
        return ()
    if record.scale and (record.dtype != str(target.main.dtype) or record.layer_axis != target.axis):
        return ()  # the stored codes are of another kind
    records = [record, record.scale] if record.scale else [record]
    likes = jax.tree.leaves(target.like)
    if len(records) != len(likes):
        return ()  # one side has codes, and the other has plain values
    return tuple(Request(record, like.dtype, like.sharding) for record, like in zip(records, likes, strict=True))


def _requests_by_record(target: TargetArray) -> dict[Record, Requests]:
    """Returns the requests for each stored array that a target takes layers from."""
    return {piece.record: requests_for(piece, target) for piece in _pieces(target) if isinstance(piece, Span)}


def _read_all(read: Read, groups: Collection[Requests]) -> list[Coded]:
    """Reads all requests in one call, and returns an array or a `Scaled` for each group."""
    if not groups:
        return []
    arrays = iter(read([request for group in groups for request in group]))
    return [next(arrays) if len(group) == 1 else Scaled(next(arrays), next(arrays)) for group in groups]


class _Cut(NamedTuple):
    """The static description of how to cut one piece out of its source array."""

    axis: int | None
    """The axis of the layers in the source. None if the whole source is one layer."""
    length: int
    """How many layers to take."""
    batch_ndim: int
    """How many leading axes `vmap` added to the source."""
    codes_axis: int | None
    """If the source holds int8 codes, the axis of the layers that they were made with."""


def _join_pieces(target: TargetArray, stored_arrays: Mapping[Record, Coded], fresh: Coded | None) -> Coded:
    """Builds a target from layers of stored arrays. Layers that are not stored come from `fresh`."""
    first_span = next(span for span in target.members if span is not None)
    batch_ndim = _count_batch_axes(first_span, target)
    cuts = []
    sources: list[Coded | None] = []
    starts = []
    layers_so_far = 0
    for piece in _pieces(target):
        if isinstance(piece, Span):
            cut = _Cut(piece.axis, piece.length, len(piece.record.batch), piece.record.layer_axis)
            sources.append(stored_arrays[piece.record])
            starts.append(piece.start)
        else:
            cut = _Cut(target.axis, piece, batch_ndim, target.axis)
            sources.append(fresh)
            starts.append(layers_so_far)
        cuts.append(cut)
        layers_so_far += cut.length

    batch_shape = target.main.shape[:batch_ndim]
    static_args = (tuple(cuts), target.axis, batch_shape, target.main.dtype, is_scaled(target.like))
    shardings = jax.tree.map(lambda like: like.sharding, target.like)
    joined: Coded = placing.call_with_out_shardings(shardings, _cut_and_concatenate, static_args, sources, starts)
    return joined


def _cut_and_concatenate(
    cuts: Sequence[_Cut],
    layer_axis: int | None,
    batch_shape: Shape,
    dtype: np.dtype,
    has_scale: bool,
    sources: list[Any],
    starts: list[jax.Array],
) -> Coded:
    """Cuts a piece out of each source, and concatenates the pieces along `layer_axis`. It runs under `jit`.

    The starts are traced, so that one compiled program can take any layer out of a stack.
    """
    pieces = []
    for cut, source, start in zip(cuts, sources, starts, strict=True):
        piece = _cut_out(cut, source, start)
        piece = piece.astype(np.float32 if has_scale else dtype)
        # A source may lack the batch axes, if the members of a batched run shared it.
        pieces.append(jnp.broadcast_to(piece, batch_shape + piece.shape[cut.batch_ndim :]))

    batch_ndim = len(batch_shape)
    joined = jnp.concatenate(pieces, batch_ndim)
    if layer_axis is None:
        joined = jnp.squeeze(joined, batch_ndim)
    else:
        joined = jnp.moveaxis(joined, batch_ndim, batch_ndim + layer_axis)
    coded: Coded = codec.recode(layer_axis, dtype, batch_ndim, joined) if has_scale else joined
    return coded


def _cut_out(cut: _Cut, source: Any, start: jax.Array) -> jax.Array:
    """Returns some layers of a source as plain values, with the axis of the layers directly after the batch axes."""
    values = codec.recode(cut.codes_axis, None, cut.batch_ndim, source) if is_scaled(source) else placing.fetch(source)
    if cut.axis is None:
        return jnp.expand_dims(values, cut.batch_ndim)
    axis = cut.batch_ndim + cut.axis
    layers = jax.lax.dynamic_slice_in_dim(values, start, cut.length, axis)
    return jnp.moveaxis(layers, axis, cut.batch_ndim)
