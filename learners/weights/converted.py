"""Presents stored weights as a model would name and shape them: renamed, transformed, split or joined, and cast.

Each of the model's arrays gets a *recipe*, which says how to make it from stored tensors. All wrong shapes are to be
known before any array is read, so the user's `transform` is first tried on arrays of ones.
"""

import contextlib
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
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
from learners.weights.conversion import Source, Transform, Transpose, checked_cast, put_in_shards, resolve_transform
from learners.weights.names import NameResolver, ResolvedName, prefer_collection

_BYTES_AT_ONCE = 2**26
"""How many bytes may wait for their cast or their transform.

Such arrays are read in groups, not singly, because each call of Orbax takes time for every stored array.
"""

_RecordsByPath = Mapping[str, Mapping[str, Record]]
"""Stored records by their path, and then by their collection."""


class _Recipe(NamedTuple):
    """How one of the model's arrays is made."""

    path: str
    """The path that `transform` gets."""
    parts: tuple[Record, ...]
    """The stored tensors. Several are joined."""
    axis: int = 0
    """The axis along which several parts are joined, or one is cut."""
    cut: tuple[int, int] | None = None
    """The start and the stop of the slice to keep, if the stored tensor is split."""


class ConvertedSource:
    """A `Source` under the model's names and shapes, without RNG state.

    Attributes:
        records: a record for each converted array.
        resolved_names: by the key of each record, the model's leaf that it belongs to.
    """

    def __init__(
        self,
        source: Source,
        plan: Plan,
        rng_paths: Collection[str],
        rename: Rename | None,
        transform: Transform | Transpose | None,
    ) -> None:
        self.records: list[Record] = []
        self.resolved_names: dict[LeafKey, ResolvedName] = {}
        self._source = source
        self._recipes: dict[LeafKey, list[_Recipe]] = {}
        """A key has several recipes if a tied weight is stored under several of its paths."""

        resolver = NameResolver(plan)
        stored = _records_by_path(source)
        weight_routes = []
        for route in routes(stored, rename):
            if not any(path in rng_paths for path in route.targets):
                weight_routes.append(route)
        new_paths = [path for route in weight_routes for path in route.targets]
        self._transform = resolve_transform(transform, new_paths)
        self._has_user_transform = callable(transform)

        self._poison_transform(weight_routes, stored)
        for route in weight_routes:
            self._add_route(route, stored, resolver)
        self._poison_transform(weight_routes, stored)

    def check_scales(self, used_keys: Collection[LeafKey], float_keys: Iterable[LeafKey]) -> None:
        """Refuses quantized codes that would be taken for weights, unless their scales are used or applied.

        Args:
            used_keys: the keys of all records that are loaded.
            float_keys: the keys of the records that fill floating-point variables.
        """
        quantized = []
        for key in float_keys:
            for recipe in self._recipes[key]:
                for part in recipe.parts:
                    if conversion.may_be_quantized(part) and not self._transform_rescales(recipe.path, part):
                        quantized.append(part)
        if not quantized:
            return
        used_records = {part for key in used_keys for part in self._stored_parts(key)}
        unused_records = [record for record in self._source.records if record not in used_records]
        conversion.refuse_unscaled(quantized, unused_records, "Load those too")

    def read(self, requests: Sequence[Request]) -> list[Any]:
        return list(self.read_lazily(requests))

    def read_lazily(self, requests: Iterable[Request]) -> Iterator[Any]:
        """Yields the requested arrays, and reads ahead only until `_BYTES_AT_ONCE` wait to be converted."""
        group = []
        waiting_bytes = 0
        for request in requests:
            group.append(request)
            if self._is_made_on_host(request) or request.record.type != request.dtype:
                waiting_bytes += sum(part.bytes for part in self._stored_parts(request.record.key))
            if waiting_bytes >= _BYTES_AT_ONCE:
                yield from self._read_group(group)
                group = []
                waiting_bytes = 0
        yield from self._read_group(group)

    def _poison_transform(self, weight_routes: Sequence[Route], stored: _RecordsByPath) -> None:
        """Calls the user's `transform` on NaNs in place of every stored tensor.

        A transform that remembers one tensor to use it on another would silently use the ones that it is tried on.
        With this call before and after those trials, it remembers NaNs instead, and its result gives it away.
        """
        if not self._has_user_transform:
            return
        for route in weight_routes:
            for stored_path, new_path in itertools.product(route.sources, route.targets):
                for record in stored[stored_path].values():
                    self._try_on_nans(new_path, record)

    def _try_on_nans(self, path: str, record: Record) -> None:
        value = np.nan if jnp.issubdtype(record.type, jnp.inexact) else 1
        # A transform need not be able to take NaNs.
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            nans = np.broadcast_to(np.full((), value, record.type), record.shape)
            self._apply_transform(path, nans)

    def _try_on_ones(self, path: str, record: Record) -> np.ndarray:
        """Returns what `transform` makes of ones in the record's shape. They are broadcast, so take no memory."""
        ones = np.broadcast_to(np.ones((), record.type), record.shape)
        return self._apply_transform(path, ones)

    def _transform_rescales(self, path: str, record: Record) -> bool:
        if self._transform is None:
            return False
        return bool(np.any(self._try_on_ones(path, record) != 1))

    def _add_route(self, route: Route, stored: _RecordsByPath, resolver: NameResolver) -> None:
        """Adds a recipe for each target of the route, in each collection that has the route's first source."""
        for collection in stored[route.sources[0]]:
            parts = tuple(prefer_collection(stored[path], collection) for path in route.sources)
            names = [resolver.resolve(collection, path) for path in route.targets]
            recipes = [_Recipe(path, parts) for path in route.targets]
            if len(parts) > 1:
                recipes = [self._with_join_axis(route, recipes[0], names[0])]
            elif len(recipes) > 1:
                recipes = self._with_cuts(route, recipes, names)
            for name, recipe in zip(names, recipes, strict=True):
                self._add_recipe(name, recipe)

    def _with_join_axis(self, route: Route, recipe: _Recipe, name: ResolvedName) -> _Recipe:
        """Returns the recipe with the axis along which its parts add up to the model's shape."""
        part_shapes = [self._try_on_ones(recipe.path, part).shape for part in recipe.parts]
        for whole_shape in name.possible_shapes.values():
            axes = _concatenation_axes(whole_shape, part_shapes)
            if axes:
                return recipe._replace(axis=axes[0])
        model_shape = list(name.leaf.shape) if name.leaf else "none of that name"
        raise CheckpointError(
            f"rename: {route}: the shapes {listing(map(list, part_shapes))} do not add up along one axis to the "
            f"model's, which has {model_shape}. Give them its layout with `transform`."
        )

    def _with_cuts(self, route: Route, recipes: list[_Recipe], names: Sequence[ResolvedName]) -> list[_Recipe]:
        """Returns the recipes that share one stored tensor, each with its slice of that tensor.

        If the model's shapes do not add up to the tensor, each recipe takes all that `transform` gives it.
        """
        transformed_shapes = {self._try_on_ones(recipe.path, recipe.parts[0]).shape for recipe in recipes}
        if len(transformed_shapes) > 1:
            return recipes
        splits = _possible_splits(transformed_shapes.pop(), names)
        if not splits:
            return recipes
        if len(splits) > 1:
            raise CheckpointError(f"rename: {route} can be cut in several ways. Name the layers' axis, with `stacks`.")
        axis, sizes = splits.pop()
        cuts = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [recipe._replace(axis=axis, cut=cut) for recipe, cut in zip(recipes, cuts, strict=True)]

    def _add_recipe(self, name: ResolvedName, recipe: _Recipe) -> None:
        recipes = self._recipes.setdefault(name.key, [])
        if recipes:
            _check_is_tied(name, recipes[0], recipe)
        else:
            self.resolved_names[name.key] = name
            self.records.append(self._record_of_result(name.key, recipe))
        recipes.append(recipe)

    def _record_of_result(self, key: LeafKey, recipe: _Recipe) -> Record:
        """Describes the array that the recipe makes, without reading anything."""
        stored = recipe.parts[0]
        if not self._changes_array(recipe):
            if key == stored.key:
                return stored
            return stored._replace(slot=Slot(VARIABLE, leaf=key), layers=None)

        trials = [self._try_on_ones(recipe.path, part) for part in recipe.parts]
        shape = list(trials[0].shape)
        if recipe.cut is not None:
            start, stop = recipe.cut
            shape[recipe.axis] = stop - start
        elif len(trials) > 1:
            shape[recipe.axis] = sum(trial.shape[recipe.axis] for trial in trials)
        return Record.of_variable(stored.array, key, shape, np.result_type(*trials))

    def _changes_array(self, recipe: _Recipe) -> bool:
        return self._transform is not None or len(recipe.parts) > 1 or recipe.cut is not None

    def _stored_parts(self, key: LeafKey) -> list[Record]:
        return [part for recipe in self._recipes[key] for part in recipe.parts]

    def _is_made_on_host(self, request: Request) -> bool:
        """Returns whether the array is read whole into NumPy, and not straight into its shards."""
        recipe, *tied_recipes = self._recipes[request.record.key]
        if request.sharding is None or tied_recipes or self._changes_array(recipe):
            return True
        stored = recipe.parts[0]
        if stored.type == request.dtype:
            return False
        # Not every device has every type, and JAX compares integers of two types in too few bits to see a loss.
        return not stored.fits_jax or stored.type.itemsize < 2 or jnp.issubdtype(stored.type, jnp.integer)

    def _read_group(self, requests: Sequence[Request]) -> Iterator[Any]:
        """Reads the stored tensors of all requests in one call, and converts them one request at a time."""
        stored_requests = []
        for request in requests:
            sharding = None if self._is_made_on_host(request) else request.sharding
            for part in self._stored_parts(request.record.key):
                stored_requests.append(Request(part, part.type, sharding))
        if not stored_requests:
            return
        # Each array is popped off this list, so that it is freed once it has been converted.
        pending = self._source.read(stored_requests)[::-1]
        for request in requests:
            yield self._convert_next(request, pending)

    def _convert_next(self, request: Request, pending: list[Any]) -> Any:
        """Makes the requested array from the stored ones that it pops off `pending`."""
        recipe, *tied_recipes = self._recipes[request.record.key]
        if not self._is_made_on_host(request):
            array = checked_cast(pending.pop(), request.dtype, recipe.path)
            return jax.device_put(array, request.sharding)

        array = self._follow_recipe(recipe, pending)
        for tied_recipe in tied_recipes:
            if not np.array_equal(array, self._follow_recipe(tied_recipe, pending), equal_nan=True):
                raise CheckpointError(
                    f"{recipe.path} and {tied_recipe.path} are one tied weight, but their stored values differ. "
                    "Untie them in the model, or discard one with `rename`."
                )
        array = checked_cast(array, request.dtype, recipe.path)
        return put_in_shards(array, request.sharding)

    def _follow_recipe(self, recipe: _Recipe, pending: list[Any]) -> np.ndarray:
        """Pops the recipe's parts off `pending`, transforms them, and cuts or joins them."""
        stored_parts = [pending.pop() for _ in recipe.parts]
        parts = [self._apply_transform(recipe.path, array) for array in stored_parts]
        if self._has_user_transform:
            for before, after in zip(stored_parts, parts, strict=True):
                _check_no_new_nans(recipe.path, before, after)
        if recipe.cut is not None:
            _, kept, _ = np.split(parts[0], recipe.cut, recipe.axis)
            return kept
        if len(parts) > 1:
            return np.concatenate(parts, recipe.axis)
        return parts[0]

    def _apply_transform(self, path: str, array: np.ndarray) -> np.ndarray:
        result = self._transform(path, array) if self._transform else array
        if not hasattr(result, "shape"):
            raise CheckpointError(f"`transform` must return an array, but gave {result!r:.50} for {path}.")
        return np.asarray(result)


def _records_by_path(source: Source) -> _RecordsByPath:
    by_path: dict[str, dict[str, Record]] = {}
    for record in source.records:
        collection, path = record.key
        if collection != RNGS:
            by_path.setdefault(path, {})[collection] = record
    return by_path


def _check_is_tied(name: ResolvedName, first: _Recipe, second: _Recipe) -> None:
    """Checks that two recipes for one array are for two paths of a tied weight."""
    is_tied = name.leaf is not None and bool(name.leaf.metadata.aliases)
    if not is_tied or second.path == first.path:
        raise CheckpointError(
            f"Both {first.parts[0].key[1]} and {second.parts[0].key[1]} would fill {label(name.key)}. Discard one with "
            "`rename`; or to join them, give it their regexes as a tuple."
        )


def _check_no_new_nans(path: str, before: np.ndarray, after: np.ndarray) -> None:
    if np.isnan(after).any() and not np.isnan(before).any():
        raise CheckpointError(
            f"`transform` makes NaNs of {path}. If it remembers an earlier tensor, that was a trial "
            "value: it must be a function of its two arguments. To combine two tensors, load one beforehand."
        )


def _possible_splits(whole_shape: Shape, names: Sequence[ResolvedName]) -> set[tuple[int, Shape]]:
    """Returns each way to split a tensor among these names, as an axis and the sizes of the parts along it."""
    shapes_by_name = [name.possible_shapes for name in names]
    splits = set()
    # The parts of one tensor have their layers along the same axes. A part without numbers has only one shape.
    for numbered_axes in set().union(*shapes_by_name):
        part_shapes = [shapes.get(numbered_axes, shapes.get((), ())) for shapes in shapes_by_name]
        for axis in _concatenation_axes(whole_shape, part_shapes):
            sizes = tuple(shape[axis] for shape in part_shapes)
            splits.add((axis, sizes))
    return splits


def _concatenation_axes(whole_shape: Shape, part_shapes: Sequence[Shape]) -> list[int]:
    """Returns the axes along which the parts add up to the whole."""
    if any(len(shape) != len(whole_shape) for shape in part_shapes):
        return []
    axes = []
    for axis, size in enumerate(whole_shape):
        other_axes_agree = all(without_axis(shape, axis) == without_axis(whole_shape, axis) for shape in part_shapes)
        if other_axes_agree and sum(shape[axis] for shape in part_shapes) == size:
            axes.append(axis)
    return axes
