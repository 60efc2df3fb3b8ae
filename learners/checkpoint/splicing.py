"""Makes an array out of layers that a checkpoint holds in other arrays, or in another encoding."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, Sharding

from learners.arrays import codec, placing, specs
from learners.arrays.codec import Scaled
from learners.checkpoint.manifest import Record
from learners.checkpoint.unstacking import Span
from learners.plan import with_axis, without_axis


class Splice(NamedTuple):
    """An array that is no stored one as a whole."""

    pieces: tuple[Span | int, ...]
    """In order. A number stands for so many layers that the checkpoint lacks."""
    axis: int | None
    """That of its layers, or None if it is one layer or only changes its encoding."""
    layer_ndim: int

    @property
    def spans(self) -> list[Span]:
        return [piece for piece in self.pieces if isinstance(piece, Span)]

    @property
    def has_gaps(self) -> bool:
        return len(self.spans) < len(self.pieces)

    @property
    def batch(self) -> tuple[int, ...]:
        return max((span.record.batch for span in self.spans), key=len)


def source_of(layers: Sequence[Span | None], axis: int | None) -> Record | Splice | None:
    """From where each layer is stored, where their array comes from."""
    pieces: list[Span | int] = []
    for span in layers:
        last = pieces[-1] if pieces else None
        if span is None and isinstance(last, int):
            pieces[-1] = last + 1
        elif span and isinstance(last, Span) and last.is_followed_by(span):
            pieces[-1] = last._replace(length=last.length + 1)
        else:
            pieces.append(span or 1)
    first = next(filter(None, layers), None)
    if first is None:
        return None
    if len(pieces) == 1 and first.axis == axis and len(layers) == (1 if axis is None else first.record.shape[axis]):
        return first.record
    return Splice(tuple(pieces), axis, len(first.record.shape) - (first.axis is not None))


def sharding_to_read(splice: Splice, span: Span, result: Sharding) -> Sharding:
    """Splits each layer as the result's are. The layers themselves need not divide, so they are not split."""
    if not isinstance(result, NamedSharding):
        return result
    batch, record = len(splice.batch), span.record
    split = specs.axes_of(result.spec, batch + splice.layer_ndim + (splice.axis is not None))
    members, layer = split[: len(record.batch)], split[batch:]
    shape = record.shape if span.axis is None else without_axis(record.shape, span.axis)
    if splice.axis is not None:
        spec = specs.to_spec(without_axis(layer, splice.axis))
        layer = specs.axes_of(specs.split_over(result.mesh.abstract_mesh, spec, shape, layer[splice.axis]), len(shape))
    own = layer if span.axis is None else with_axis(layer, span.axis, ())
    return result.update(spec=specs.to_spec(members + own))


def make(
    splice: Splice, stored: Mapping[Record, jax.Array], fresh: jax.Array | None, dtype: np.dtype, sharding: Sharding
) -> jax.Array:
    """`fresh` is a whole array, from which the gaps are filled."""

    def from_the_end(axis: int | None) -> int | None:  # so that the axes of `vmap` do not matter
        return None if axis is None else axis - splice.layer_ndim - 1

    sources, starts, cuts, position = [], [], [], 0
    for piece in splice.pieces:
        if isinstance(piece, Span):
            source, (_, axis, start, length) = _values(piece.record, stored), piece
        else:
            assert fresh is not None
            source, axis, start, length = fresh, splice.axis, position, piece
        sources.append(source)
        starts.append(start)
        cuts.append((from_the_end(axis), length))
        position += length
    splicer = _splicer(tuple(cuts), from_the_end(splice.axis), splice.layer_ndim, dtype, sharding)
    return jax.device_put(splicer(sources, starts), sharding)


def make_quantized(
    splice: Splice,
    stored: Mapping[Record, jax.Array],
    fresh: Scaled | None,
    dtype: np.dtype,
    layer_axis: int | None,
    shardings: tuple[Sharding, Sharding],
) -> Scaled:
    """`make`, for an int8 moment. Rows that were stored as one get the same codes again."""
    gaps = fresh and codec.recode(fresh, layer_axis, None, shardings[0], len(splice.batch))
    values = make(splice, stored, gaps, np.dtype("float32"), shardings[0])
    return codec.recode(values, layer_axis, dtype, Scaled._make(shardings), len(splice.batch))


def _values(record: Record, stored: Mapping[Record, jax.Array]) -> jax.Array:
    if record.scale is None:
        return stored[record]
    return codec.recode(
        Scaled(stored[record], stored[record.scale]),
        record.layer_axis,
        None,
        stored[record].sharding,
        len(record.batch),
    )


@functools.lru_cache(maxsize=64)
def _splicer(
    cuts: tuple[tuple[int | None, int], ...], axis: int | None, layer_ndim: int, dtype: np.dtype, sharding: Sharding
) -> Callable[..., jax.Array]:
    """The starts are traced, so that one program takes any layer out of a stack."""
    front = -layer_ndim - 1

    def splice(sources: list[jax.Array], starts: list[jax.Array]) -> jax.Array:
        pieces = []
        for source, start, (own_axis, length) in zip(placing.fetch(sources), starts, cuts, strict=True):
            if own_axis is None:
                pieces.append(jnp.expand_dims(source, front))
            else:
                piece = jax.lax.dynamic_slice_in_dim(source, start, length, own_axis % source.ndim)
                pieces.append(jnp.moveaxis(piece, own_axis, front))
        batch = max((piece.shape[:front] for piece in pieces), key=len)
        whole = jnp.concatenate([jnp.broadcast_to(x.astype(dtype), batch + x.shape[front:]) for x in pieces], front)
        return jnp.squeeze(whole, front) if axis is None else jnp.moveaxis(whole, front, axis)

    def on_mesh(sources: list[jax.Array], starts: list[jax.Array]) -> jax.Array:
        spec = getattr(sharding, "spec", None)
        return placing.on_mesh(placing.mesh_of(sources), splice, sources, starts, out_specs=lambda: spec)

    return jax.jit(on_mesh, out_shardings=sharding.with_memory_kind("device"))


def sharding_of_run(run: Record, stack: Sharding) -> Sharding:
    """For reading some layers that go into a stack."""
    assert run.layers is not None
    span = Span(run, run.layers.axis)
    return sharding_to_read(Splice((span,), span.axis, len(run.shape) - 1), span, stack)


def run_of(stack: jax.Array, run: Record) -> jax.Array:
    """The layers of a stack that a record is for."""
    assert run.layers is not None
    axis = run.layers.axis
    return codec.slice_layers(stack, run.layers.start, run.shape[axis], len(run.batch) + axis)


def with_run(stack: jax.Array, layers: jax.Array, run: Record) -> jax.Array:
    assert run.layers is not None
    whole = codec.write_layers(stack, layers, run.layers.start, len(run.batch) + run.layers.axis)
    return jax.device_put(whole, stack.sharding)
