"""Matches the records of stored weights to a model's variables, and reports what is missing or left over."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.sharding import Sharding

from learners.checkpoint import validation
from learners.checkpoint.manifest import Record
from learners.checkpoint.migration import growth
from learners.checkpoint.migration.assembly import TargetArray
from learners.checkpoint.migration.record_index import RecordIndex, Span, type_mismatch
from learners.config.selector import fullmatch
from learners.core.plan import PARAMS, LeafKey, LeafSpec, Plan, Shape, label, type_name, with_axis, without_axis
from learners.errors import CheckpointError, bullets, listing
from learners.weights.experts import GatheredSource
from learners.weights.names import without_numbers

Allowed = bool | str | Sequence[str]
"""All paths, none, or the paths that these regexes match."""


class _Allowance:
    """The value of `allow_missing` or of `allow_unused`."""

    def __init__(self, argument_name: str, allowed: Allowed) -> None:
        self._allows_all = allowed is True
        self._regexes = [] if isinstance(allowed, bool) else validation.regexes(argument_name, allowed)

    def covers(self, *paths: str) -> bool:
        """Returns whether any of a leaf's paths is allowed: a regex may name a layer, its stack, or a tied path."""
        return self._allows_all or any(fullmatch(regex, path) for regex in self._regexes for path in paths)


class _Mismatch(NamedTuple):
    description: str
    is_allowed: bool


class _Lookup(NamedTuple):
    """Where to look for a variable among the stored records."""

    keys: list[LeafKey]
    """The variable's own key, or a key for each of its layers."""
    layer_axis: int | None = None


class WeightMatching:
    """The stored records for each of a model's variables. It reads no array.

    Attributes:
        wanted: what to assemble, for each variable of which anything is stored.
        grown_from: the stored shapes of the variables that `grow` lets be larger.
    """

    def __init__(
        self,
        source: GatheredSource,
        plan: Plan,
        shardings: Mapping[LeafKey, Sharding],
        allow_missing: Allowed,
        allow_unused: Allowed,
        grow: str | Sequence[str],
    ) -> None:
        self._source = source
        self._plan = plan

        # A record of another size is kept whole. A stack of another depth is then a variable of another shape, and
        # not some layers too few or too many.
        resized = {}
        for record in source.records:
            if record.key in plan.variables and record.size != plan.variables[record.key].size:
                resized[record.key] = record
        grow_regexes = validation.regexes("grow", grow)
        self.grown_from: dict[LeafKey, Shape] = {}
        for key, record in resized.items():
            if growth.has_grown(grow_regexes, plan.variables[key], record):
                self.grown_from[key] = record.shape

        self._stored = RecordIndex([record for record in source.records if record.key not in resized], plan)
        self._allow_missing = _Allowance("allow_missing", allow_missing)
        self._allow_unused = _Allowance("allow_unused", allow_unused)
        self._unclaimed = self._records_in_model_collections() | resized
        lookups = _find_lookups(self._stored, plan) | {key: _Lookup([key]) for key in resized}

        self.wanted: dict[LeafKey, TargetArray] = {}
        self._missing: list[_Mismatch] = []
        for key, lookup in lookups.items():
            self._match_variable(key, lookup, shardings[key])
        self._left_over = [self._describe_left_over(key, record) for key, record in self._unclaimed.items()]

    def converted_keys(self, key: LeafKey) -> list[LeafKey]:
        """Returns the keys of the converted records that fill this variable."""
        gathered_keys = {span.record.key for span in self.wanted[key].members if span is not None}
        converted_keys = []
        for gathered_key in gathered_keys:
            converted_keys += self._source.converted_keys(gathered_key)
        return converted_keys

    def check(self) -> None:
        """Checks that every mismatch is allowed, and that there is something to load."""
        # Some of each kind are listed, since a wrong name shows as one leaf missing and one left over.
        problems = ""
        for mismatches in (self._missing, self._left_over):
            refused = [mismatch.description for mismatch in mismatches if not mismatch.is_allowed]
            if refused:
                problems += bullets(refused, 12)
        if problems:
            raise CheckpointError(
                f"The stored weights do not fit the variables:{problems}\n"
                "Map names with `rename` and layouts with `transform`. `allow_missing` lets a new head or an adapter "
                "keep its first values, `allow_unused` passes over stored weights, and `grow` lets a leaf be larger. "
                "`learners train` has them as --rename, --transpose, --allow-missing, --allow-unused and --grow."
            )
        if not self.wanted:
            stored_paths = listing(record.key[1] for record in self._source.records)
            model_paths = listing(label(key) for key in self._plan.variables)
            raise CheckpointError(
                f"None of the stored weights fits a variable. Stored: {stored_paths}. "
                f"Wanted: {model_paths}. Map the names with `rename`."
            )

    def notes(self) -> list[str]:
        """Returns a line for each leaf that is missing or left over."""
        return [mismatch.description for mismatch in self._missing + self._left_over]

    def _records_in_model_collections(self) -> dict[LeafKey, Record]:
        """Returns the records that count as left over if unused. Others, such as a TrainState's fields, do not."""
        collections = {PARAMS, *(collection for collection, _ in self._plan.variables)}
        records = {}
        for slot, record in self._stored.by_slot.items():
            if slot.leaf is not None and slot.leaf[0] in collections:
                records[slot.leaf] = record
        return records

    def _match_variable(self, key: LeafKey, lookup: _Lookup, sharding: Sharding) -> None:
        """Claims the records of a variable or of its layers, and notes those that are missing or do not fit."""
        variable = self._plan.variables[key]
        like = growth.as_stored(variable, self.grown_from.get(key, variable.shape), sharding)
        shape = like.shape if lookup.layer_axis is None else without_axis(like.shape, lookup.layer_axis)

        spans: list[Span | None] = []
        for member_key in lookup.keys:
            record = self._unclaimed.pop(member_key, None)
            problem: str | None
            if record is None:
                problem = f"missing, {type_name(shape, variable.dtype)}"
            else:
                problem = type_mismatch(record, shape, variable.dtype, [jnp.integer])
            if problem:
                is_allowed = self._allow_missing.covers(member_key[1], key[1], *variable.metadata.aliases)
                self._missing.append(_Mismatch(f"{label(member_key)}: {problem}", is_allowed))
                spans.append(None)
            else:
                spans.append(self._stored.span(record))

        if any(span is not None for span in spans):
            self.wanted[key] = TargetArray(like, spans, lookup.layer_axis)

    def _describe_left_over(self, key: LeafKey, record: Record) -> _Mismatch:
        # A regex may name the record itself, the stack that it is a layer of, or all that it was gathered from.
        origin = self._stored.origins.get(record)
        whole_record = record if origin is None else origin.record
        is_allowed = self._allow_unused.covers(key[1], whole_record.key[1])
        if not is_allowed:
            is_allowed = all(self._allow_unused.covers(path) for _, path in self._source.converted_keys(key))
        return _Mismatch(f"{label(key)}: left over, {type_name(record.shape, record.dtype)}", is_allowed)


class _Numbering(NamedTuple):
    """One way to read stored paths as the numbered layers of a variable."""

    number_position: int
    layer_shape: Shape


def _find_lookups(stored: RecordIndex, plan: Plan) -> dict[LeafKey, _Lookup]:
    """Returns, for each variable, the keys under which to look for it or for its layers.

    A variable that is stored layer by layer, though `stacks` does not name it, is an undeclared stack. Its axis of
    layers is inferred from the shapes.
    """
    numberings = _find_numberings(stored)
    lookups: dict[LeafKey, _Lookup] = {}
    # By collection, prefix and position of the number: the possible layer axes of each variable under that prefix.
    undeclared_stacks: dict[tuple[str, str, int], dict[LeafKey, set[int]]] = defaultdict(dict)
    for key, variable in plan.variables.items():
        by_prefix = numberings.get(key)
        if stored.variable(key) or not by_prefix:
            lookups[key] = _Lookup([key])
            continue
        leaves = plan.leaves_by_variable[key]
        layer_axis = leaves[0].layer_axis
        lookups[key] = _Lookup([member.key for leaf in leaves for member in leaf.members], layer_axis)
        if layer_axis is not None or not variable.shape:
            continue

        if len(by_prefix) > 1:
            raise CheckpointError(
                f"The layers of {label(key)} may be numbered after any of {listing(map(repr, by_prefix))}. "
                "Say which is the stack, with `stacks`."
            )
        prefix, (number_position, layer_shape) = next(iter(by_prefix.items()))
        axes = {axis for axis in range(len(variable.shape)) if without_axis(variable.shape, axis) == layer_shape}
        undeclared_stacks[key[0], prefix, number_position][key] = axes

    for (_, prefix, number_position), axes_by_key in undeclared_stacks.items():
        for key, axes in axes_by_key.items():
            variable = plan.variables[key]
            axis = _infer_layer_axis(variable, prefix, axes, axes_by_key.values())
            lookups[key] = _Lookup(_layer_keys(key, number_position, variable.shape[axis]), axis)
    return lookups


def _find_numberings(stored: RecordIndex) -> dict[LeafKey, dict[str, _Numbering]]:
    """Returns every stack that the stored records could be layers of, and then the prefixes that a number follows."""
    numberings: dict[LeafKey, dict[str, _Numbering]] = defaultdict(dict)
    for slot, record in stored.by_slot.items():
        assert slot.leaf is not None
        collection, path = slot.leaf
        for stack_path, number_positions in without_numbers(path, at_most=1):
            for position in number_positions:
                prefix = "/".join(stack_path.split("/")[:position])
                numberings[collection, stack_path].setdefault(prefix, _Numbering(position, record.shape))
    return numberings


def _layer_keys(key: LeafKey, number_position: int, num_layers: int) -> list[LeafKey]:
    collection, path = key
    segments = tuple(path.split("/"))
    layer_keys = []
    for number in range(num_layers):
        layer_path = "/".join(with_axis(segments, number_position, str(number)))
        layer_keys.append((collection, layer_path))
    return layer_keys


def _infer_layer_axis(variable: LeafSpec, prefix: str, axes: set[int], sibling_axes: Iterable[set[int]]) -> int:
    """Picks among a variable's possible layer axes the one that also suits the other variables under its prefix."""
    if len(axes) > 1:
        for axes_of_sibling in sibling_axes:
            shared_axes = axes & axes_of_sibling
            if shared_axes:
                axes = shared_axes
    if len(axes) > 1:
        raise CheckpointError(
            f"The layers of {label(variable.key)}, of shape {list(variable.shape)}, may lie along any of the axes "
            f"{sorted(axes)}. Say which, with stacks=[{{'match': '{prefix}', 'axis': {min(axes)}}}]."
        )
    return min(axes, default=0)
