"""Finds the stored tensor for each variable, or for each layer of a stack. It reads no values."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from learners.config import patterns
from learners.errors import CheckpointError, bullets, listing
from learners.plan import PARAMS, RNGS, Key, Leaf, Plan, label, type_name, without_axis
from learners.weights.tensors import Reader, Rename, Tensor, Transform, new_names, reader_of, regexes

Allowed = bool | str | Sequence[str]
"""All, none, or the paths that these regexes match."""


class Source(NamedTuple):
    """Where a variable's values come from."""

    tensors: list[Tensor | None]
    """One for the whole variable, or one for each layer. None keeps the value that it had."""
    axis: int | None = None


class Result(NamedTuple):
    sources: dict[Key, Source]
    notes: list[str]
    """On what is missing or left over, and allowed to be."""


class _Layers(NamedTuple):
    prefix: str
    by_number: dict[int, Tensor]


def renamed(tensors: list[Tensor], rename: Rename | None) -> list[Tensor]:
    names = new_names({tensor.path for tensor in tensors}, rename)
    origins: dict[tuple[str | None, str], Tensor] = {}
    for tensor in tensors:
        path = names[tensor.path]
        if path is not None and origins.setdefault((tensor.collection, path), tensor) is not tensor:
            first = origins[tensor.collection, path].path
            raise CheckpointError(f"rename: both {first} and {tensor.path} would become {path}.")
    return [tensor._replace(path=path) for (_, path), tensor in origins.items()]


def transformed(tensor: Tensor, transform: Transform) -> Tensor:
    def apply(array: np.ndarray) -> np.ndarray:
        result = transform(tensor.path, array)
        if not hasattr(result, "shape"):
            raise CheckpointError(f"`transform` must return an array, but gave {result!r:.50} for {tensor.path}.")
        return np.asarray(result)

    def open_transformed() -> Reader:
        return reader_of(apply(tensor.read()))

    # On an array that takes no memory, so that all wrong shapes are known before anything is read.
    stand_in = np.broadcast_to(np.ones((), tensor.dtype), tensor.shape)
    result = apply(stand_in)
    return tensor._replace(shape=result.shape, dtype=result.dtype, open=open_transformed)


def match(tensors: list[Tensor], plan: Plan, allow_missing: Allowed, allow_unused: Allowed) -> Result:
    finder = _Finder(tensors, plan)
    sources: dict[Key, Source] = {}
    missing: _Missing = {}
    for key, variable in plan.variables.items():
        sources[key], own = finder.source_of(variable)
        missing |= own
    # A source may also hold collections that this model does not have, such as the fields of a TrainState.
    counted = {None, PARAMS, *(collection for collection, _ in plan.variables)}
    unused = [x for x in tensors if x.collection in counted and (x.collection, x.path) not in finder.used]

    may_miss, may_stay = _predicate("allow_missing", allow_missing), _predicate("allow_unused", allow_unused)
    found = [(f"{label(key)}: {why}", may_miss(key[1]) or may_miss(stack)) for (key, stack), why in missing.items()]
    found += [(f"{x.path}: left over, {type_name(x.shape, x.dtype)}", may_stay(x.path)) for x in unused]
    problems = [text for text, allowed in found if not allowed]
    if problems:
        # Some of each kind, since a wrong name shows as one that is missing and one that is left over.
        kinds = ([text for text in problems if (": left over" in text) == kind] for kind in (False, True))
        raise CheckpointError(
            f"The stored weights do not fit the variables:{''.join(bullets(kind, 12) for kind in kinds if kind)}\n"
            "Map names with `rename` and layouts with `transform`. `allow_missing` lets a new head or an adapter keep "
            "its first values, and `allow_unused` passes over stored weights. `learners train` has them as --rename, "
            "--transpose, --allow-missing and --allow-unused."
        )
    if not any(any(source.tensors) for source in sources.values()):
        raise CheckpointError(
            f"None of the stored weights fits a variable. Stored: {listing(tensor.path for tensor in tensors)}. "
            f"Wanted: {listing(map(label, plan.variables))}. Map the names with `rename`."
        )
    return Result(sources, [text for text, _ in found])


def _predicate(name: str, allowed: Allowed) -> Callable[[str], bool]:
    if isinstance(allowed, bool):
        return lambda _: allowed
    own = regexes(name, allowed)
    return lambda path: any(patterns.fullmatch(regex, path) for regex in own)


_Missing = dict[tuple[Key, str], str]
"""For a leaf and the path of its variable: why no stored tensor serves."""


class _Finder:
    def __init__(self, tensors: list[Tensor], plan: Plan) -> None:
        self.used: set[tuple[str | None, str]] = set()
        self._plan, self._whole = plan, {(x.collection, x.path): x for x in tensors if x.collection != RNGS}
        # Each number in a path may be that of a layer.
        self._numbered: dict[tuple[str | None, str], dict[str, dict[int, Tensor]]] = defaultdict(dict)
        for tensor in self._whole.values():
            keys = tensor.path.split("/")
            for place in (place for place, key in enumerate(keys) if key.isdecimal() and str(int(key)) == key):
                stack = self._numbered[tensor.collection, "/".join(keys[:place] + keys[place + 1 :])]
                stack.setdefault("/".join(keys[:place]), {})[int(keys[place])] = tensor

    def source_of(self, variable: Leaf) -> tuple[Source, _Missing]:
        whole = next((self._whole[name] for name in self._names(variable) if name in self._whole), None)
        layers = None if whole else self._layers(variable)
        if layers is None:
            tensor, why = self._take(whole, variable)
            return Source([tensor]), {(variable.key, variable.path): why} if why else {}

        axis, tensors, missing = self._axis(variable, layers), [], {}
        for number in range(variable.shape[axis]):
            stored, shape = layers.by_number.get(number), without_axis(variable.shape, axis)
            tensor, why = self._take(stored, variable._replace(shape=shape))
            tensors.append(tensor)
            if why:
                prefix = layers.prefix.removeprefix(f"{variable.collection}/")
                path = "/".join(filter(None, (prefix, str(number), variable.path[len(prefix) :].lstrip("/"))))
                missing[(variable.collection, path), variable.path] = why
        return Source(tensors, axis), missing

    def _names(self, variable: Leaf) -> Iterator[tuple[str | None, str]]:
        """Those under which it may be stored, the most exact first."""
        collection, path = variable.key
        yield from ((collection, path), (None, f"{collection}/{path}"))
        if collection == PARAMS or (PARAMS, path) not in self._plan.variables:
            yield None, path

    def _take(self, tensor: Tensor | None, leaf: Leaf) -> tuple[Tensor | None, str]:
        """The tensor if it fits, or else why not."""
        if tensor is None:
            return None, f"missing, {type_name(leaf.shape, leaf.dtype)}"
        self.used.add((tensor.collection, tensor.path))
        kinds = (jnp.floating, jnp.integer)
        castable = any(jnp.issubdtype(tensor.dtype, kind) and jnp.issubdtype(leaf.dtype, kind) for kind in kinds)
        if tensor.shape == leaf.shape and (castable or tensor.dtype == leaf.dtype):
            return tensor, ""
        return (
            None,
            f"stored as {type_name(tensor.shape, tensor.dtype)}, but wanted as {type_name(leaf.shape, leaf.dtype)}",
        )

    def _layers(self, variable: Leaf) -> _Layers | None:
        options = dict(next((self._numbered[name] for name in self._names(variable) if name in self._numbered), {}))
        position = self._plan.within[variable.key][0].position
        if position:
            options = {
                x: own for x, own in options.items() if x.removeprefix(f"{variable.collection}/") == position.prefix
            }
        if len(options) > 1:
            raise CheckpointError(
                f"The layers of {label(variable.key)} may be numbered after any of {listing(map(repr, options))}. "
                "Say which is the stack, with `stacks`."
            )
        return _Layers(*options.popitem()) if options and variable.shape else None

    def _axis(self, variable: Leaf, layers: _Layers) -> int:
        """The one that `stacks` names, or else the one that suits the shapes of all variables under this prefix."""
        position = self._plan.within[variable.key][0].position
        if position:
            return position.axis
        axes = _fitting_axes(variable, layers)
        for other in self._plan.variables.values() if len(axes) > 1 else ():
            theirs = self._layers(other) if other.collection == variable.collection else None
            if theirs and theirs.prefix == layers.prefix:
                axes = (axes & _fitting_axes(other, theirs)) or axes
        if len(axes) > 1:
            raise CheckpointError(
                f"The layers of {label(variable.key)}, of shape {list(variable.shape)}, may lie along any of the axes "
                f"{sorted(axes)}. Say which, with stacks=[{{'match': '{layers.prefix}', 'axis': {min(axes)}}}]."
            )
        return min(axes, default=0)


def _fitting_axes(variable: Leaf, layers: _Layers) -> set[int]:
    shape = next(iter(layers.by_number.values())).shape
    return {axis for axis in range(len(variable.shape)) if without_axis(variable.shape, axis) == shape}
