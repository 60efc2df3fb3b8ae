"""Makes the arrays that are wanted out of those that are stored: as they are, or from layers of several."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from learners.checkpoint.manifest import Read, Record, Request
from learners.checkpoint.migration.record_index import Span
from learners.core.arrays import codec, placing, specs
from learners.core.arrays.codec import Coded, Scaled, is_scaled
from learners.core.plan import Flat, LeafKey, Shape, label, with_axis, without_axis
from learners.errors import CheckpointError, listing

K = TypeVar("K")
Requests = tuple[Request, ...]
"""For one array, or for codes and their scales."""


class Wanted(NamedTuple):
    like: Any
    """A `ShapeDtypeStruct` with its sharding, or a `Scaled` of two."""
    members: Sequence[Span | None]
    """Where it is stored, or each of its layers. None for what is not."""
    axis: int | None = None
    """That of its layers, not counting the axes that `vmap` added."""

    @property
    def main(self) -> jax.ShapeDtypeStruct:
        main: jax.ShapeDtypeStruct = codec.without_scales(self.like)
        return main

    @property
    def pieces(self) -> list[Span | int]:
        """Its members, with neighbours joined. A number stands for so many that are not stored."""
        pieces: list[Span | int] = []
        for span in self.members:
            last = pieces[-1] if pieces else None
            if span is None and isinstance(last, int):
                pieces[-1] = last + 1
            elif span and isinstance(last, Span) and last.is_followed_by(span):
                pieces[-1] = last._replace(length=last.length + 1)
            else:
                pieces.append(span or 1)
        return pieces

    @property
    def as_stored(self) -> Requests:
        """What to read, if one record holds it in this very form, though perhaps in another floating-point type."""
        first, *others = self.pieces
        if others or isinstance(first, int) or first.axis != self.axis:
            return ()
        record, likes = first.record, jax.tree.leaves(self.like)
        records = [record, record.scale] if record.scale else [record]
        other_codes = record.scale and (record.dtype, record.layer_axis) != (str(self.main.dtype), self.axis)
        if other_codes or len(records) != len(likes) or record.batch + record.shape != self.main.shape:
            return ()
        return tuple(Request(each, like.dtype, like.sharding) for each, like in zip(records, likes, strict=True))


def assemble(read: Read, wanted: Mapping[K, Wanted], fresh: Mapping[K, Coded]) -> dict[K, Any]:
    """`fresh` has first values for those that lack a member."""
    whole = {key: requests for key, each in wanted.items() if (requests := each.as_stored)}
    made = dict(zip(whole, _read(read, whole.values()), strict=True))
    # A record that serves several arrays is read once for each type and sharding, and held until its last use.
    needs = {key: _needs(each) for key, each in wanted.items() if key not in whole}
    last_use = {requests: key for key, own in needs.items() for requests in own.values()}
    held: dict[Requests, Coded] = {}
    for key, own in needs.items():
        new = [requests for requests in own.values() if requests not in held]
        held |= zip(new, _read(read, new), strict=True)
        sources = {record: held.pop(x) if last_use[x] == key else held[x] for record, x in own.items()}
        made[key] = _joined(wanted[key], sources, fresh.get(key)) if own else fresh[key]
        del sources
    return made


def _needs(wanted: Wanted) -> dict[Record, Requests]:
    return {span.record: requests_for(span, wanted) for span in wanted.pieces if isinstance(span, Span)}


def lacking(wanted: Mapping[K, Wanted]) -> list[K]:
    return [key for key, each in wanted.items() if not all(each.members)]


def first_values(given: Flat, shardings: Mapping[LeafKey, Sharding], keys: Collection[LeafKey]) -> Flat:
    """For variables that are not stored whole, those that the caller gave."""
    abstract = [label(key) for key in keys if isinstance(given[key], jax.ShapeDtypeStruct)]
    if abstract:
        raise CheckpointError(f"What is stored lacks {listing(abstract)}. Give real values in `variables_like`.")
    return {key: jax.device_put(given[key], shardings[key]) for key in keys}


def _read(read: Read, groups: Collection[Requests]) -> list[Coded]:
    arrays = iter(read([request for group in groups for request in group]) if groups else ())
    return [next(arrays) if len(group) == 1 else Scaled(next(arrays), next(arrays)) for group in groups]


def requests_for(span: Span, result: Wanted) -> Requests:
    """Splits each layer as the result's are. The layers themselves need not divide, so they are not split."""
    record, sharding = span.record, result.main.sharding
    whole = sharding
    if isinstance(sharding, NamedSharding):
        shape = record.shape if span.axis is None else without_axis(record.shape, span.axis)
        split = specs.axes_of(sharding.spec, result.main.ndim)
        members, layer = split[: len(record.batch)], split[len(split) - len(shape) - (result.axis is not None) :]
        if result.axis is not None:
            others = specs.to_spec(without_axis(layer, result.axis))
            spec = specs.split_over(sharding.mesh.abstract_mesh, others, shape, layer[result.axis])
            layer = specs.axes_of(spec, len(shape))
        own = layer if span.axis is None else with_axis(layer, span.axis, ())
        sharding, whole = sharding.update(spec=specs.to_spec(members + own)), sharding.update(spec=PartitionSpec())
    if record.scale:
        return Request(record, record.type, sharding), Request(record.scale, record.scale.type, whole)
    return (Request(record, np.dtype("float32") if is_scaled(result.like) else result.main.dtype, sharding),)


class _Cut(NamedTuple):
    """What a program has to know about one piece."""

    axis: int | None
    length: int
    batch: int
    codes_axis: int | None


def _joined(wanted: Wanted, held: Mapping[Record, Coded], fresh: Coded | None) -> Coded:
    first = next(filter(None, wanted.members))
    batch = wanted.main.ndim - len(first.record.shape) + (first.axis is not None) - (wanted.axis is not None)
    sources, starts, cuts, position = [], [], [], 0
    for piece in wanted.pieces:
        if isinstance(piece, Span):
            cut = _Cut(piece.axis, piece.length, len(piece.record.batch), piece.record.layer_axis)
        else:
            cut = _Cut(wanted.axis, piece, batch, wanted.axis)
        sources.append(held[piece.record] if isinstance(piece, Span) else fresh)
        starts.append(piece.start if isinstance(piece, Span) else position)
        cuts.append(cut)
        position += cut.length
    static = tuple(cuts), wanted.axis, wanted.main.shape[:batch], wanted.main.dtype, is_scaled(wanted.like)
    joined: Coded = placing.call_into(jax.tree.map(lambda x: x.sharding, wanted.like), _join, static, sources, starts)
    return joined


def _join(
    cuts: Sequence[_Cut],
    axis: int | None,
    batch: Shape,
    dtype: np.dtype,
    has_scale: bool,
    sources: list[Any],
    starts: list[jax.Array],
) -> Coded:
    """The starts are traced, so that one program takes any layer out of a stack."""
    pieces = []
    for cut, source, start in zip(cuts, sources, starts, strict=True):
        values = codec.recode(cut.codes_axis, None, cut.batch, source) if is_scaled(source) else placing.fetch(source)
        if cut.axis is None:
            piece = jnp.expand_dims(values, cut.batch)
        else:
            piece = jax.lax.dynamic_slice_in_dim(values, start, cut.length, cut.batch + cut.axis)
            piece = jnp.moveaxis(piece, cut.batch + cut.axis, cut.batch)
        pieces.append(
            jnp.broadcast_to(piece.astype(np.float32 if has_scale else dtype), batch + piece.shape[cut.batch :])
        )
    whole, front = jnp.concatenate(pieces, len(batch)), len(batch)
    whole = jnp.squeeze(whole, front) if axis is None else jnp.moveaxis(whole, front, front + axis)
    coded: Coded = codec.recode(axis, dtype, front, whole) if has_scale else whole
    return coded
