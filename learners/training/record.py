"""What a restart needs to know besides the arrays. It is each step's `extra`, under the manifest's checksum."""

import dataclasses
from typing import Any, Self

from learners.checkpoint.manifest import Manifest


@dataclasses.dataclass
class RunRecord:
    """A run's bookkeeping at one step, as JSON data. A field that the stored step lacks has its default."""

    settings: dict[str, Any] | None = None
    """What decides the run's course besides its config, from `settings_of`."""
    origin: list[Any] | None = None
    """The `init_from` and the `seed` that made the first weights."""
    branch: dict[str, Any] | None = None
    """The `trunk` that the run has branched from, that one's `step` and `updates`, and the length of any `cooldown`."""
    rollback: dict[str, Any] | None = None
    """The last `from_step`: its `step`, and a digest of the `run` that went on from there."""
    recoveries: int = 0
    is_unscheduled: bool = False
    """Whether the step was saved only because a signal stopped the run."""
    best: dict[str, float] = dataclasses.field(default_factory=dict)
    """The best held-out score of all saved steps."""
    watchdog: dict[str, Any] = dataclasses.field(default_factory=dict)
    progress: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The totals of the log, and the metrics of an unfinished group of accumulated calls."""
    position: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The position in the data. Its keys are stored beside the other fields."""

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        extra = dict(manifest.extra) if isinstance(manifest.extra, dict) else {}
        names = [field.name for field in dataclasses.fields(cls) if field.name != "position"]
        fields = {name: extra.pop(name) for name in names if name in extra}
        return cls(**fields, position=extra)

    def as_extra(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if value and name != "position"}
        return fields | self.position

    @property
    def cooldown(self) -> int | None:
        return self.branch.get("cooldown") if self.branch else None
