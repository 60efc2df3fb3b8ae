"""The JSON document that gives each stored array its meaning. docs/checkpoint-format.md describes the format."""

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
    """Says which layers of a stack an array holds."""

    variable: str
    """The path of the stacked variable."""
    prefix: str
    """The part of that path which a layer's number follows."""
    axis: int
    start: int
    owners: tuple[str, ...] = ()
    """For the variable itself: the learner that trains each layer."""

    def path_of(self, number: int) -> str:
        return f"{self.prefix}/{number}{self.variable[len(self.prefix) :]}"


class Record(NamedTuple):
    """One stored array. Those of other formats are described in the same way."""

    array: str
    """Its name where it is stored."""
    slot: Slot
    shape: Shape
    dtype: str
    prng: str | None = None
    """The implementation behind typed PRNG keys, which are stored as their uint32 data."""
    checksum: int = 0
    batch: Shape = ()
    """The leading axes that `vmap` added, which `shape` leaves out."""
    folder: str | None = None
    """The shared folder that holds it, if its step does not."""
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
        assert self.slot.leaf is not None
        return self.slot.leaf

    @property
    def variable(self) -> LeafKey:
        """The key of the variable that it belongs to. `key` may name only some of its layers."""
        return (self.key[0], self.layers.variable) if self.layers else self.key

    @property
    def size(self) -> int:
        return math.prod(self.batch + self.shape)

    @property
    def layer_axis(self) -> int | None:
        return self.layers.axis if self.layers else None

    @property
    def type(self) -> np.dtype:
        return jax.eval_shape(lambda: jax.random.key(0, impl=self.prng)).dtype if self.prng else jnp.dtype(self.dtype)

    @property
    def fits_jax(self) -> bool:
        """Whether JAX, as it is configured, has arrays of this type."""
        return self.prng is not None or jax.dtypes.canonicalize_dtype(self.type) == self.type

    @property
    def bytes(self) -> int:
        return int(self.size * self.type.itemsize)

    @property
    def content(self) -> "Record":
        """Without the place where it is stored, and without what a config has said of its axes."""
        return self._replace(array="", folder=None, layers=None, sides=None)


def with_layers(plan: Plan, record: Record) -> Record:
    """The record, saying which layers it holds if it belongs to one of the plan's stacks."""
    slot = record.slot
    if slot.leaf is None or (slot.is_variable and slot.leaf not in plan.within):
        return record
    spans = plan.within[slot.leaf] if slot.is_variable else [plan.by_key[slot.leaf]]
    if spans[0].position is None:
        return record
    stack, prefix, axis, start = spans[0].position
    if not slot.is_variable:
        return record._replace(layers=Layers(stack.path, prefix, spans[0].axis_in(record.shape), start))
    owners = tuple(span.learner or "" for span in spans for _ in span.layers)
    return record._replace(layers=Layers(stack.path, prefix, axis, start, owners))


@functools.cache  # NumPy is slow to name a type, and the training loop is waiting
def type_names(dtype: np.dtype) -> tuple[str, str | None]:
    """Its name, and the implementation behind it if it is the type of a PRNG key."""
    is_key = jnp.issubdtype(dtype, jax.dtypes.prng_key)
    return str(dtype), str(jax.random.key_impl(jnp.zeros((), dtype))) if is_key else None


class Request(NamedTuple):
    record: Record
    dtype: np.dtype
    sharding: Sharding | None
    """None for a NumPy array."""


Read = Callable[[Sequence[Request]], list[Any]]
"""Gives an array of its own for each request. With several hosts, all call it together."""


@dataclasses.dataclass(frozen=True)
class Manifest:
    step: int
    config: dict[str, Any]
    """Restoring never builds anything from it."""
    extra: Any
    arrays: tuple[Record, ...]
    extra_arrays: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    """Where in `extra` each record of that kind belongs."""
    metrics: dict[str, float | None] = dataclasses.field(default_factory=dict)
    milestone: bool = False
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
        """Those of the variables and the state."""
        return [record for record in self.arrays if record.slot.kind != EXTRA]

    def holds_the_same_as(self, other: "Manifest") -> bool:
        def content(manifest: Manifest) -> tuple[set[Record], str]:
            return {record.content for record in manifest.arrays}, json.dumps(manifest.extra, sort_keys=True)

        return content(self) == content(other)

    def to_json(self) -> str:
        arrays = list(map(_plain, self.arrays))
        body = json.loads(json.dumps({"format_version": FORMAT_VERSION} | vars(self) | {"arrays": arrays}))
        return json.dumps({**body, "sha256": digest(body)})

    @classmethod
    def from_json(cls, text: str, where: str) -> Self:
        try:
            body = json.loads(text)
            version = body["format_version"]
            if version > FORMAT_VERSION:
                raise CheckpointError(
                    f"{where} has format version {version}, and this release reads versions up to {FORMAT_VERSION}. "
                    "Upgrade composite-learners."
                )
            if body.pop("sha256") != digest(body):
                raise Damaged(f"{where} is damaged: its manifest does not match its checksum.")
            del body["format_version"]
            return cls(**body | {"arrays": tuple(map(_record, body["arrays"]))})
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise Damaged(f"{where} is damaged: its manifest cannot be read ({error}).") from None


def _plain(record: Record) -> dict[str, Any]:
    fields = {name: value for name, value in record._asdict().items() if name != "scale"}
    return fields | {"slot": record.slot._asdict(), "layers": record.layers and record.layers._asdict()}


def _record(raw: dict[str, Any]) -> Record:
    record = Record(**raw)
    if record.folder is not None and not SHARED_FOLDER.fullmatch(record.folder):
        raise ValueError(f"{record.folder!r} is no folder of frozen weights")
    slot = Slot(**raw["slot"] | {"leaf": raw["slot"]["leaf"] and tuple(raw["slot"]["leaf"])})
    layers = record.layers and Layers(**raw["layers"] | {"owners": tuple(raw["layers"]["owners"])})
    record = record._replace(slot=slot, layers=layers, sides=record.sides and tuple(record.sides))
    return record._replace(shape=tuple(record.shape), batch=tuple(record.batch))


def digest(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
