"""The JSON document that gives each stored array its meaning. docs/checkpoints.md describes the format."""

import hashlib
import json
import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from learners.core.plan import Shape
from learners.core.slots import Slot
from learners.errors import CheckpointError

FORMAT_VERSION = 1


class Damaged(CheckpointError):
    """A step's files are not what was written."""


class Record(NamedTuple):
    array: str
    """Its name in the Orbax tree."""
    slot: Slot
    shape: Shape
    dtype: str
    prng: str | None
    """The implementation behind typed PRNG keys, which are stored as their uint32 data."""
    checksum: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type(self) -> np.dtype:
        return jax.eval_shape(lambda: jax.random.key(0, impl=self.prng)).dtype if self.prng else jnp.dtype(self.dtype)

    @property
    def bytes(self) -> int:
        return int(self.size * self.type.itemsize)


class Manifest(NamedTuple):
    step: int
    config: dict[str, Any]
    """For people to read. Restoring never builds anything from it."""
    extra: Any
    records: tuple[Record, ...]

    def to_json(self) -> dict[str, Any]:
        arrays = [{**record._asdict(), "slot": record.slot._asdict()} for record in self.records]
        body = {"format_version": FORMAT_VERSION, "step": self.step, "config": self.config, "extra": self.extra}
        body = json.loads(json.dumps(body | {"arrays": arrays}))
        return {**body, "sha256": _digest(body)}

    @classmethod
    def from_json(cls, text: bytes, where: str) -> Self:
        try:
            body = json.loads(text)
            version = body["format_version"]
            if version > FORMAT_VERSION:
                raise CheckpointError(
                    f"{where} has format version {version}, and this release reads versions up to {FORMAT_VERSION}. "
                    "Upgrade composite-learners."
                )
            if body.pop("sha256") != _digest(body):
                raise Damaged(f"{where} is damaged: its manifest does not match its checksum.")
            return cls(body["step"], body["config"], body["extra"], tuple(map(_record, body["arrays"])))
        except (ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{where} is damaged: its manifest cannot be read ({error}).") from None


def _record(raw: dict[str, Any]) -> Record:
    slot = Slot(**raw["slot"] | {"leaf": raw["slot"]["leaf"] and tuple(raw["slot"]["leaf"])})
    return Record(**raw)._replace(slot=slot, shape=tuple(raw["shape"]))


def _digest(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
