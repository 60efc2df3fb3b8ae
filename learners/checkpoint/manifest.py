"""The manifest: the JSON document of a step, with a `Record` for each stored array that says what the array means.

docs/checkpoint-format.md describes the format.
"""

import dataclasses
import functools
import hashlib
import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from learners.core.plan import LeafKey, Plan, Shape
from learners.core.state import VARIABLE, Slot
from learners.errors import CheckpointError, Damaged

FORMAT_VERSION = 3
EXTRA = "extra"
"""The kind of slot for an array of the user's `extra`."""
FIELDS = "train_state"
"""The collection under which the further fields of a TrainState subclass are stored."""
SHARED_FOLDER = re.compile(r"frozen-\d+(\.\d+)?")
"""The name of a folder of frozen weights that several steps refer to."""


class Layers(NamedTuple):
    """The layers of a stack that an array holds."""

    variable: str
    """The path of the stacked variable."""
    prefix: str
    """The part of that path which a layer's number follows."""
    axis: int
    """The axis of the layers in the array."""
    start: int
    """The number of the array's first layer."""
    owners: tuple[str, ...] = ()
    """For the variable itself: the learner that trains each layer."""

    def path_of(self, number: int) -> str:
        """Returns the path of one layer, such as `blocks/3/kernel` for the variable `blocks/kernel`."""
        suffix = self.variable[len(self.prefix) :]
        return f"{self.prefix}/{number}{suffix}"


class Record(NamedTuple):
    """The description of one stored array. Arrays in other formats, such as safetensors, get records too."""

    array: str
    """The name under which the array is stored."""
    slot: Slot
    shape: Shape
    dtype: str
    prng: str | None = None
    """The implementation behind typed PRNG keys, which are stored as their uint32 data."""
    checksum: int = 0
    batch: Shape = ()
    """The leading axes that `vmap` added, which `shape` leaves out."""
    folder: str | None = None
    """The shared folder that holds the array. None if the step's own folder does."""
    layers: Layers | None = None
    sides: tuple[int, ...] | None = None
    """Which axes of the variable SOAP took for rows and for columns."""
    scale: "Record | None" = None
    """For int8 codes, the record of their scales. A reader pairs the two; a manifest lists each by itself."""

    @classmethod
    def of_variable(cls, array: str, key: LeafKey, shape: Sequence[int], dtype: np.dtype) -> "Record":
        return cls(array, Slot(VARIABLE, leaf=key), tuple(shape), str(dtype))

    @property
    def key(self) -> LeafKey:
        """The key of the leaf that the array belongs to."""
        assert self.slot.leaf is not None
        return self.slot.leaf

    @property
    def variable(self) -> LeafKey:
        """The key of the variable that the array belongs to, whereas `key` may name only some of its layers."""
        return (self.key[0], self.layers.variable) if self.layers else self.key

    @property
    def size(self) -> int:
        return math.prod(self.batch + self.shape)

    @property
    def layer_axis(self) -> int | None:
        return self.layers.axis if self.layers else None

    @property
    def type(self) -> np.dtype:
        """The dtype itself, whereas `dtype` is its name."""
        if self.prng:
            return jax.eval_shape(lambda: jax.random.key(0, impl=self.prng)).dtype
        return jnp.dtype(self.dtype)

    @property
    def fits_jax(self) -> bool:
        """Whether JAX, as it is configured, has arrays of this dtype. By default it has none with 64 bits."""
        return self.prng is not None or jax.dtypes.canonicalize_dtype(self.type) == self.type

    @property
    def bytes(self) -> int:
        return int(self.size * self.type.itemsize)

    @property
    def content(self) -> "Record":
        """The record without where the array is stored and what a config said of its axes, for comparisons."""
        return self._replace(array="", folder=None, layers=None, sides=None)


def with_layers(plan: Plan, record: Record) -> Record:
    """Returns the record with its `layers` filled in, if it belongs to one of the plan's stacks."""
    slot = record.slot
    if slot.leaf is None or (slot.is_variable and slot.leaf not in plan.leaves_by_variable):
        return record
    # A stacked variable is stored whole, and may hold several leaves. An array of state belongs to one leaf.
    leaves = plan.leaves_by_variable[slot.leaf] if slot.is_variable else [plan.by_key[slot.leaf]]
    first_leaf = leaves[0]
    if first_leaf.position is None:
        return record
    stack, prefix, axis, start = first_leaf.position
    if not slot.is_variable:
        return record._replace(layers=Layers(stack.path, prefix, first_leaf.axis_in(record.shape), start))
    owners = []
    for leaf in leaves:
        owners += [leaf.learner or ""] * len(leaf.layers)
    return record._replace(layers=Layers(stack.path, prefix, axis, start, tuple(owners)))


@functools.cache  # NumPy is slow to name a type, and the training loop is waiting
def type_names(dtype: np.dtype) -> tuple[str, str | None]:
    """Returns a record's `dtype` and `prng`: the dtype's name, and for a PRNG key the name of its implementation."""
    if not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return str(dtype), None
    implementation = jax.random.key_impl(jnp.zeros((), dtype))
    return str(dtype), str(implementation)


class Request(NamedTuple):
    """A stored array to read, with the dtype and the sharding to read it into."""

    record: Record
    dtype: np.dtype
    sharding: Sharding | None
    """None for a NumPy array."""


Read = Callable[[Sequence[Request]], list[Any]]
"""A function that returns an array for each request. With several hosts, all call it together."""


@dataclasses.dataclass(frozen=True)
class Manifest:
    """Everything that a step stores apart from the values of its arrays."""

    step: int
    config: dict[str, Any]
    """The config that the step was saved with. Restoring never builds anything from it."""
    extra: Any
    """The user's data, with None in the place of each array."""
    arrays: tuple[Record, ...]
    extra_arrays: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """For each record of the kind `EXTRA`, where in `extra` its array belongs."""
    metrics: dict[str, float | None] = dataclasses.field(default_factory=dict)
    milestone: bool = False
    """Whether `keep_every` picked the step."""
    renames: list[list[str | None]] = dataclasses.field(default_factory=list)
    """The last `rename` that the run went through, as pairs."""
    keep_best: str | None = None
    """The metric that the run ranks its steps by, so that the best one outlasts a run that does not name it."""
    step_offset: int | list[Any] = 0
    """How far a TrainState's `step` is ahead of its learner's. Nested lists, if batched members differ."""
    extra_tuples: list[list[str | int]] = dataclasses.field(default_factory=list)
    """Where in `extra` a list stands for a tuple, inner ones first."""

    @property
    def records(self) -> list[Record]:
        """The records of the variables and the state, without those of `extra`."""
        return [record for record in self.arrays if record.slot.kind != EXTRA]

    def holds_the_same_as(self, other: "Manifest") -> bool:
        """Returns whether two steps have the same `extra` and, going by their checksums, the same arrays."""

        def content(manifest: Manifest) -> tuple[set[Record], str]:
            arrays = {record.content for record in manifest.arrays}
            return arrays, json.dumps(manifest.extra, sort_keys=True)

        return content(self) == content(other)

    def to_json(self) -> str:
        fields = {"format_version": FORMAT_VERSION, **vars(self)}
        fields["arrays"] = [_record_to_json(record) for record in self.arrays]
        # The digest must be that of the data as a reader will parse it.
        body = json.loads(json.dumps(fields))
        return json.dumps({**body, "sha256": digest(body)})

    @classmethod
    def from_json(cls, text: str, where: str) -> Self:
        """Parses a manifest, and raises `Damaged` if it is not sound. `where` names the step in errors."""
        try:
            body = json.loads(text)
            version = body["format_version"]
            if version > FORMAT_VERSION:
                raise CheckpointError(
                    f"{where} has format version {version}, and this release reads versions up to {FORMAT_VERSION}. "
                    "Upgrade composite-learners."
                )
            stored_digest = body.pop("sha256")
            if stored_digest != digest(body):
                raise Damaged(f"{where} is damaged: its manifest does not match its checksum.")
            del body["format_version"]
            body["arrays"] = tuple(_record_from_json(fields) for fields in body["arrays"])
            return cls(**body)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise Damaged(f"{where} is damaged: its manifest cannot be read ({error}).") from None


def _record_to_json(record: Record) -> dict[str, Any]:
    fields = record._asdict()
    del fields["scale"]
    fields["slot"] = record.slot._asdict()
    if record.layers:
        fields["layers"] = record.layers._asdict()
    return fields


def _record_from_json(fields: dict[str, Any]) -> Record:
    """Returns the record with these fields, with tuples again where JSON has lists."""
    record = Record(**fields)
    if record.folder is not None and not SHARED_FOLDER.fullmatch(record.folder):
        raise ValueError(f"{record.folder!r} is no folder of frozen weights")

    leaf = fields["slot"]["leaf"]
    slot = Slot(**fields["slot"])
    if leaf:
        slot = slot._replace(leaf=tuple(leaf))
    if record.layers:
        owners = tuple(fields["layers"]["owners"])
        record = record._replace(layers=Layers(**fields["layers"])._replace(owners=owners))
    if record.sides:
        record = record._replace(sides=tuple(record.sides))
    return record._replace(slot=slot, shape=tuple(record.shape), batch=tuple(record.batch))


def digest(body: dict[str, Any]) -> str:
    """Returns the SHA-256 of JSON data, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
