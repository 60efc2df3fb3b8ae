"""Stored weights as a model would name and shape them: renamed, transformed, split or joined, and cast."""

import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from learners.checkpoint.manifest import Record, Request
from learners.checkpoint.migration.renaming import Rename, Route, routes
from learners.core.plan import RNGS, LeafKey, Plan, Shape, label, without_axis
from learners.core.state import VARIABLE, Slot
from learners.errors import CheckpointError, listing
from learners.weights import conversion
from learners.weights.conversion import Source, Transform, Transpose, as_function, cast, placed
from learners.weights.names import Meaning, Names, in_collection

_BYTES_AT_ONCE = 2**26
"""Of arrays that wait for their cast or their transform. Each call of Orbax takes time for every stored array."""


class _Recipe(NamedTuple):
    """How one of the model's arrays is made."""

    path: str
    """The one that `transform` gets."""
    parts: tuple[Record, ...]
    axis: int = 0
    """That along which several parts are joined, or one is cut."""
    cut: tuple[int, int] | None = None


class Converted:
    """Like a `Source`, without RNG state."""

    def __init__(
        self,
        source: Source,
        plan: Plan,
        rngs: Collection[str],
        rename: Rename | None,
        transform: Transform | Transpose | None,
    ) -> None:
        self._source, names = source, Names(plan)
        stored: dict[str, dict[str, Record]] = {}
        for record in (record for record in source.records if record.key[0] != RNGS):
            stored.setdefault(record.key[1], {})[record.key[0]] = record
        found = [route for route in routes(stored, rename) if not any(path in rngs for path in route.targets)]
        self._transform = as_function(transform, [path for route in found for path in route.targets])
        self._may_remember = callable(transform)
        paths = [(old, new) for route in found for old in route.sources for new in route.targets]
        calls = [(new, record) for old, new in paths for record in stored[old].values()]
        self._poison(calls)
        self._recipes: dict[LeafKey, list[_Recipe]] = {}
        """Several, if a tied weight is stored under several of its paths."""
        self.meanings: dict[LeafKey, Meaning] = {}
        self.records: list[Record] = []
        for route in found:
            for collection in stored[route.sources[0]]:
                parts = tuple(in_collection(stored[path], collection) for path in route.sources)
                meanings = [names.meaning(collection, path) for path in route.targets]
                for meaning, recipe in zip(meanings, self._recipes_for(route, parts, meanings), strict=True):
                    self._add(meaning, recipe)
        self._poison(calls)

    def _poison(self, calls: Sequence[tuple[str, Record]]) -> None:
        """Calls `transform` on NaNs, before and after it is tried on ones.

        One that remembers a tensor for another would otherwise use those ones. Now its result shows that it does.
        """
        for path, record in calls if self._may_remember else ():
            value = np.nan if jnp.issubdtype(record.type, jnp.inexact) else 1
            with contextlib.suppress(Exception), np.errstate(all="ignore"):  # it need not be able to take NaNs
                self._transformed(path, np.broadcast_to(np.full((), value, record.type), record.shape))

    def _recipes_for(self, route: Route, parts: tuple[Record, ...], meanings: Sequence[Meaning]) -> list[_Recipe]:
        """The model's shapes tell along which axis, and where, a fused tensor comes apart or together."""
        recipes = [_Recipe(path, parts) for path in route.targets]
        if len(parts) > 1:
            shapes = [self._tried(recipes[0].path, part).shape for part in parts]
            axis = next(filter(None, (_seam(whole, shapes) for whole in meanings[0].shapes.values())), None)
            if axis is None:
                wanted = list(meanings[0].leaf.shape) if meanings[0].leaf else "none of that name"
                raise CheckpointError(
                    f"rename: {route}: the shapes {listing(map(list, shapes))} do not add up along one axis to the "
                    f"model's, which has {wanted}. Give them its layout with `transform`."
                )
            return [recipes[0]._replace(axis=axis[0])]
        wholes = {self._tried(recipe.path, parts[0]).shape for recipe in recipes} if len(recipes) > 1 else set()
        if len(wholes) != 1:
            return recipes
        found, (whole,), options = set[tuple[int, ...]](), wholes, [meaning.shapes for meaning in meanings]
        for axes in set().union(*options):  # the parts of one tensor have their layers along the same axes
            shapes = [each.get(axes, each.get((), ())) for each in options]
            found |= {(axis, *(shape[axis] for shape in shapes)) for axis in _seam(whole, shapes)}
        if len(found) > 1:
            raise CheckpointError(f"rename: {route} can be cut in several ways. Name the layers' axis, with `stacks`.")
        for seam, *sizes in found:
            cuts = itertools.pairwise(itertools.accumulate(sizes, initial=0))
            return [recipe._replace(axis=seam, cut=cut) for recipe, cut in zip(recipes, cuts, strict=True)]
        return recipes

    def _add(self, meaning: Meaning, recipe: _Recipe) -> None:
        key, (record, *_) = meaning.key, recipe.parts
        others = self._recipes.setdefault(key, [])
        if others and (not (meaning.leaf and meaning.leaf.metadata.aliases) or recipe.path == others[0].path):
            raise CheckpointError(
                f"Both {others[0].parts[0].key[1]} and {record.key[1]} would fill {label(key)}. Discard one with "
                "`rename`; or to join them, give it their regexes as a tuple."
            )
        others.append(recipe)
        if len(others) > 1:
            return
        if self._changes(recipe):  # all wrong shapes are to be known before a read
            tried = [self._tried(recipe.path, part) for part in recipe.parts]
            shape = list(tried[0].shape)
            if len(tried) > 1 or recipe.cut:
                shape[recipe.axis] = len(range(*recipe.cut)) if recipe.cut else sum(x.shape[recipe.axis] for x in tried)
            record = Record.of_variable(record.array, key, shape, np.result_type(*tried))
        self.meanings[key] = meaning
        renamed = record._replace(slot=Slot(VARIABLE, leaf=key), layers=None)
        self.records.append(record if key == record.key else renamed)

    def _changes(self, recipe: _Recipe) -> bool:
        return self._transform is not None or len(recipe.parts) > 1 or recipe.cut is not None

    def _tried(self, path: str, record: Record) -> np.ndarray:
        """The transform of ones, which take no memory."""
        return self._transformed(path, np.broadcast_to(np.ones((), record.type), record.shape))

    def check_scales(self, used: Collection[LeafKey], as_numbers: Iterable[LeafKey]) -> None:
        """Refuses codes that would be taken for numbers, unless their scales are used or `transform` scales them."""
        parts = ((x.path, part) for key in as_numbers for x in self._recipes[key] for part in x.parts)
        codes = [part for path, part in parts if conversion.may_be_codes(part) and not self._scales(path, part)]
        taken = {part for key in used for recipe in self._recipes[key] for part in recipe.parts} if codes else set()
        conversion.refuse_unscaled(codes, (x for x in self._source.records if x not in taken), "Load those too")

    def _scales(self, path: str, record: Record) -> bool:
        return self._transform is not None and bool(np.any(self._tried(path, record) != 1))

    def read(self, requests: Sequence[Request]) -> list[Any]:
        return list(self.one_by_one(requests))

    def one_by_one(self, requests: Iterable[Request]) -> Iterator[Any]:
        group, size = [], 0
        for request in requests:
            group.append(request)
            is_waiting = self._is_on_host(request) or request.record.type != request.dtype
            size += sum(part.bytes for part in self._parts(request)) if is_waiting else 0
            if size >= _BYTES_AT_ONCE:
                yield from self._read_together(group)
                group, size = [], 0
        yield from self._read_together(group)

    def _parts(self, request: Request) -> list[Record]:
        return [part for recipe in self._recipes[request.record.key] for part in recipe.parts]

    def _is_on_host(self, request: Request) -> bool:
        """Not every device has every type, and JAX compares integers of two types in too few bits to see a loss."""
        recipe, *twins = self._recipes[request.record.key]
        record = recipe.parts[0]
        is_awkward = not record.fits_jax or record.type.itemsize < 2 or jnp.issubdtype(record.type, jnp.integer)
        is_computed = self._changes(recipe) or bool(twins) or (is_awkward and record.type != request.dtype)
        return is_computed or request.sharding is None

    def _read_together(self, requests: Sequence[Request]) -> Iterator[Any]:
        wanted = [
            Request(part, part.type, None if self._is_on_host(request) else request.sharding)
            for request in requests
            for part in self._parts(request)
        ]
        arrays = self._source.read(wanted)[::-1] if wanted else []
        for request in requests:
            recipe, *twins = self._recipes[request.record.key]
            if not self._is_on_host(request):
                yield jax.device_put(cast(arrays.pop(), request.dtype, recipe.path), request.sharding)
                continue
            array = self._made(recipe, [arrays.pop() for _ in recipe.parts])
            for twin in twins:
                if not np.array_equal(array, self._made(twin, [arrays.pop() for _ in twin.parts]), equal_nan=True):
                    raise CheckpointError(
                        f"{recipe.path} and {twin.path} are one tied weight, but their stored values differ. "
                        "Untie them in the model, or discard one with `rename`."
                    )
            yield placed(cast(array, request.dtype, recipe.path), request.sharding)

    def _made(self, recipe: _Recipe, stored: Sequence[np.ndarray]) -> np.ndarray:
        parts = [self._transformed(recipe.path, array) for array in stored]
        for before, after in zip(stored, parts, strict=True) if self._may_remember else ():
            if np.isnan(after).any() and not np.isnan(before).any():
                raise CheckpointError(
                    f"`transform` makes NaNs of {recipe.path}. If it remembers an earlier tensor, that was a trial "
                    "value: it must be a function of its two arguments. To combine two tensors, load one beforehand."
                )
        if recipe.cut:
            return np.split(parts[0], recipe.cut, recipe.axis)[1]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, recipe.axis)

    def _transformed(self, path: str, array: np.ndarray) -> np.ndarray:
        result = self._transform(path, array) if self._transform else array
        if not hasattr(result, "shape"):
            raise CheckpointError(f"`transform` must return an array, but gave {result!r:.50} for {path}.")
        return np.asarray(result)


def _seam(whole: Shape, parts: Sequence[Shape]) -> list[int]:
    """The axis along which the parts add up to the whole, if there is one."""
    return [
        axis
        for axis in range(len(whole))
        if all(len(part) == len(whole) and without_axis(part, axis) == without_axis(whole, axis) for part in parts)
        and sum(part[axis] for part in parts) == whole[axis]
    ]
