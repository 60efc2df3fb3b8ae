"""Decides which tensors an export writes: their names, and the pieces of variables that each is made of."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from learners.checkpoint.manifest import Record
from learners.checkpoint.migration.renaming import Rename, Route, routes
from learners.config.selector import Selection, read_selection
from learners.core.plan import PARAMS, LeafKey, Shape, with_axis, without_axis
from learners.errors import CheckpointError, ConfigError, listing
from learners.weights.experts import InnerStack
from learners.weights.names import prefer_collection


class Piece(NamedTuple):
    """A variable, a layer of one, or an expert in a layer."""

    record: Record
    """The record of the whole variable."""
    path: str
    shape: Shape
    layer: int | None = None
    """The layer's number, or None for the whole variable."""
    expert: tuple[int, int] | None = None
    """The expert's number, and the axis of the layer that the experts lie along."""

    def take_from(self, array: np.ndarray) -> np.ndarray:
        """Returns this piece, given the array of its layer, or of its variable if it has no layer."""
        if self.expert is not None:
            number, axis = self.expert
            return np.take(array, number, axis)
        if self.layer is not None:
            return array.copy()  # `transform` may change it in place
        return array


Tensor = list[tuple[str, Piece]]
"""The pieces to join into one written tensor, each with the path that `transform` gets."""
Aliases = Mapping[LeafKey, tuple[str, ...]]
"""The further paths of each tied weight."""
_PiecesByPath = Mapping[str, Mapping[str, Piece]]
"""Pieces by their path, and then by their collection."""


def split_into_pieces(record: Record, inner_stack: InnerStack | None) -> Iterator[Piece]:
    """Yields the whole variable; or if it is a stack, its layers; or with an inner stack, each layer's experts."""
    layers = record.layers
    if layers is None:
        yield Piece(record, record.key[1], record.shape)
        return

    layer_shape = without_axis(record.shape, layers.axis)
    for layer in range(record.shape[layers.axis]):
        layer_path = layers.path_of(layer)
        if inner_stack is None:
            yield Piece(record, layer_path, layer_shape, layer)
            continue
        expert_shape = without_axis(layer_shape, inner_stack.axis)
        for expert in range(layer_shape[inner_stack.axis]):
            segments = with_axis(tuple(layer_path.split("/")), inner_stack.number_position, str(expert))
            yield Piece(record, "/".join(segments), expert_shape, layer, (expert, inner_stack.axis))


def max_pieces_per_tensor(rename: Rename | None) -> int:
    """Returns the length of the longest tuple of regexes that `rename` joins, or 1 if it joins nothing."""
    if not isinstance(rename, Mapping):
        return 1
    return max((len(key) for key in rename if isinstance(key, tuple)), default=1)


def name_tensors(
    pieces: Sequence[Piece], aliases: Aliases, select: Selection, rename: Rename | None
) -> dict[str, Tensor]:
    """Returns the tensors to write, by their names."""
    by_path = _select_pieces(pieces, aliases, select, rename)
    routes_by_piece: dict[Piece, list[Route]] = {}
    for route in routes(by_path, rename):
        for piece in by_path[route.sources[0]].values():
            routes_by_piece.setdefault(piece, []).append(route)

    tensors: dict[str, Tensor] = {}
    for piece, piece_routes in routes_by_piece.items():
        for route in _routes_to_write(piece, piece_routes):
            for name, tensor in _tensors_of_route(route, piece, by_path):
                if name in tensors:
                    _, earlier_piece = tensors[name][0]
                    raise CheckpointError(
                        f"Both {earlier_piece.path} and {piece.path} would be written as {name}. "
                        "To join them, give `rename` their regexes as a tuple."
                    )
                tensors[name] = tensor
    if not tensors:
        raise CheckpointError("`rename` leaves nothing to write.")
    return tensors


def _select_pieces(
    pieces: Sequence[Piece], aliases: Aliases, select: Selection, rename: Rename | None
) -> _PiecesByPath:
    """Returns the pieces that `select` fits. A mapping for `rename` gets to see a tied weight under all its paths."""
    selector = read_selection(select)
    by_path: dict[str, dict[str, Piece]] = {}
    for piece in pieces:
        collection = piece.record.key[0]
        paths = (piece.path, *aliases.get((collection, piece.path), ()))
        if not selector.fits(collection or PARAMS, paths, len(piece.shape)):
            continue
        visible_paths = paths if isinstance(rename, Mapping) else (piece.path,)
        for path in visible_paths:
            by_path.setdefault(path, {})[collection] = piece
    if not by_path:
        raise ConfigError(f"select: {select!r} fits no leaf. The leaves: {listing(piece.path for piece in pieces)}.")
    return by_path


def _routes_to_write(piece: Piece, piece_routes: Sequence[Route]) -> list[Route]:
    """Picks among the routes of a piece, of which a tied weight has one for each of its paths.

    It is written once for each entry of `rename` that fits one of its paths, or else under its first path.
    """
    # Filled from the end, so that an entry keeps its first route.
    by_entry = {}
    for route in reversed(piece_routes):
        if route.entry is not None and route.targets:
            by_entry[route.entry] = route
    if by_entry:
        return list(reversed(by_entry.values()))
    return [route for route in piece_routes if route.sources[0] == piece.path]


def _tensors_of_route(route: Route, piece: Piece, by_path: _PiecesByPath) -> Iterator[tuple[str, Tensor]]:
    """Yields a name and a tensor for each target of a route whose first source is this piece."""
    collection = piece.record.key[0]
    # A name has the collection in front only where two collections have one path.
    is_ambiguous = len(by_path[route.sources[0]]) > 1
    prefix = f"{collection}/" if is_ambiguous and collection != PARAMS else ""
    for target in route.targets:
        name = (prefix + target).replace(".", "/")
        if len(route.targets) > 1:
            # `transform` gets the new path, so that it can return another part for each.
            yield name, [(target, piece)]
        else:
            yield name, [(path, prefer_collection(by_path[path], collection)) for path in route.sources]
