"""What `fit` finds, and how it is shown."""

import dataclasses
from typing import Literal

from learners.reports import render
from learners.reports.explanation import ReplicatedState
from learners.reports.render import Document, Table, size
from learners.tpu.compiler import Collectives


@dataclasses.dataclass(frozen=True)
class Saving:
    change: str
    bytes: int


@dataclasses.dataclass(frozen=True, repr=False)
class FitReport(render.Report):
    """The TPU compiler's figures for one chip of a slice.

    It prints as tables and shows as HTML in a notebook. Its fields, or `to_dict`, give exact numbers.

    Attributes:
        fits: whether `total_bytes` is within a chip's `capacity_bytes`.
        bytes: one chip's memory, by what takes it.
        compiled: "train step" for a task, and "update" for variables alone.

    Example:
        >>> import jax, jax.numpy as jnp, learners
        >>> layer = {"kernel": jax.ShapeDtypeStruct((64, 64), jnp.float32)}
        >>> report = learners.fit("default", {"params": {"body": layer, "head": layer}}, tpu="v5e:2x4")
        >>> report.chips, report.mesh, report.compiled
        (8, {'fsdp': 8}, 'update')
    """

    config: str
    tpu: str
    chips: int
    mesh: dict[str, int]
    capacity_bytes: int
    compiled: Literal["train step", "update"]
    parameters: int
    bytes: dict[str, int]
    total_bytes: int
    fits: bool
    collectives: dict[str, Collectives] | None
    """None, like `cycles`, if the program is too large to compile."""
    cycles: int | None
    offloaded_bytes: int
    replicated: list[ReplicatedState]
    savings: list[Saving]
    """If it does not fit: changes to the config, those first that free the most."""

    def _document(self) -> Document:
        rows: list[list[object]] = [[name, size(count)] for name, count in self.bytes.items()]
        if self.offloaded_bytes:
            rows.append(["offloaded to its host", size(self.offloaded_bytes)])
        document: Document = [
            f"{self.config}: the {self.compiled} for {self.parameters:,} parameters, "
            f"compiled for {self.tpu} ({render.mesh(self.mesh)}). These are the compiler's figures; nothing was run.",
            Table("Memory per chip", ["what", "size"], rows),
        ]
        if self.collectives:
            rows = [[name, each.count, size(each.largest_bytes)] for name, each in self.collectives.items()]
            document.append(Table("Collectives", ["kind", "count", "largest result"], rows))
        verdict = "It fits" if self.fits else "It does not fit"
        document.append(f"\n{verdict}: {size(self.total_bytes)} of {size(self.capacity_bytes)}.")
        if self.savings:
            rows = [[saving.change, size(saving.bytes)] for saving in self.savings]
            title = "What saves most (estimates; run `fit` again to check)"
            document.append(Table(title, ["change", "per chip"], rows))
        return document
