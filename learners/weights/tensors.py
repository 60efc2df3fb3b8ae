"""Which tensors an export writes: their names, and the pieces of variables that each is made of."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from learners.checkpoint.manifest import Record
from learners.checkpoint.migration.renaming import Rename, Route, routes
from learners.config.selector import Selection, read_selection
from learners.core.plan import PARAMS, LeafKey, Shape, with_axis, without_axis
from learners.errors import CheckpointError, ConfigError, listing
from learners.weights.experts import Inner
from learners.weights.names import in_collection


class Piece(NamedTuple):
    """A variable, a layer of one, or an expert in a layer."""

    record: Record
    path: str
    shape: Shape
    layer: int | None = None
    expert: tuple[int, int] | None = None
    """Its number, and the axis that it lies along."""

    def within(self, layer: np.ndarray) -> np.ndarray:
        """A part is copied, since `transform` may change it in place."""
        if self.expert:
            return np.take(layer, *self.expert)
        return layer if self.layer is None else layer.copy()


Tensor = list[tuple[str, Piece]]
"""The pieces to join, each with the path that `transform` gets."""


def pieces(record: Record, inner: Inner | None) -> Iterator[Piece]:
    layers = record.layers
    if layers is None:
        yield Piece(record, record.key[1], record.shape)
        return
    for layer in range(record.shape[layers.axis]):
        path, shape = layers.path_of(layer), without_axis(record.shape, layers.axis)
        if inner is None:
            yield Piece(record, path, shape, layer)
            continue
        for number in range(shape[inner.axis]):
            keys = with_axis(tuple(path.split("/")), inner.place, str(number))
            yield Piece(record, "/".join(keys), without_axis(shape, inner.axis), layer, (number, inner.axis))


def most_parts(rename: Rename | None) -> int:
    """How many pieces a tensor may have."""
    return max((len(key) for key in rename if isinstance(key, tuple)), default=1) if isinstance(rename, Mapping) else 1


def named(
    given: Sequence[Piece], ties: Mapping[LeafKey, tuple[str, ...]], select: Selection, rename: Rename | None
) -> dict[str, Tensor]:
    """A name has the collection in front only where two collections have one path."""
    selector, by_path = read_selection(select), dict[str, dict[str, Piece]]()
    for piece in given:
        collection = piece.record.key[0]
        paths = piece.path, *ties.get((collection, piece.path), ())
        if selector.fits(collection or PARAMS, paths, len(piece.shape)):
            for path in paths if isinstance(rename, Mapping) else paths[:1]:
                by_path.setdefault(path, {})[collection] = piece
    if not by_path:
        raise ConfigError(f"select: {select!r} fits no leaf. The leaves: {listing(piece.path for piece in given)}.")

    by_piece: dict[Piece, list[Route]] = {}
    for route in routes(by_path, rename):
        for piece in by_path[route.sources[0]].values():
            by_piece.setdefault(piece, []).append(route)
    found: dict[str, Tensor] = {}
    for piece, own in by_piece.items():
        collection = piece.record.key[0]
        for sources, targets, _ in _once(piece, own):
            front = f"{collection}/" if len(by_path[sources[0]]) > 1 and collection != PARAMS else ""
            parts = [(path, in_collection(by_path[path], collection)) for path in sources]
            for target in targets:
                name, tensor = (front + target).replace(".", "/"), [(target, piece)] if len(targets) > 1 else parts
                if found.setdefault(name, tensor) is not tensor:
                    raise CheckpointError(
                        f"Both {found[name][0][1].path} and {piece.path} would be written as {name}. "
                        "To join them, give `rename` their regexes as a tuple."
                    )
    if not found:
        raise CheckpointError("`rename` leaves nothing to write.")
    return found


def _once(piece: Piece, own: Sequence[Route]) -> list[Route]:
    """A tied weight is written once for each entry of `rename` that fits a path of it, or else under its first."""
    by_entry = {route.entry: route for route in reversed(own) if route.entry is not None and route.targets}
    return [*reversed(by_entry.values())] or [route for route in own if route.sources[0] == piece.path]
