"""Tells from the metrics of each step when a run has diverged, and up to which step it was sound."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Mapping
from typing import SupportsFloat

_WINDOW, _RECENT, _FAR, _ABOVE = 100, 20, 15, 5
_HUGE = 1e38  # stands for a loss that is not finite, which JSON could not hold


@dataclasses.dataclass
class Watchdog:
    """Watches a run on the host. Its fields are JSON data, so `vars(watchdog)` can be saved as a step's `extra`.

    The loss's level is the lowest that its median over 100 steps has been. A loss is far from it by more than each of:
    five times the usual change from step to step, a tenth of the level, and a twentieth of its fall since the start.

    Attributes:
        max_skips: this many skips in a row are a divergence. So are 15 of 20 losses far from their level, if 5
            of them lie above it.
        sound_step: the last step before any trouble. Go back to the newest checkpoint up to it.
        problem: None until the run has diverged, and then the reason.
        is_retry: set it on going back. Two high losses among the next 20 are then a divergence too, since they are
            the end of the bad data, which has not been passed over yet.

    Example:
        >>> import learners
        >>> watchdog = learners.Watchdog()
        >>> for step in range(1, 100):
        ...     if watchdog.has_diverged(step, {"loss": 2.0 if step <= 50 else 9.0, "consecutive_skips": 0}):
        ...         break
        >>> step, watchdog.sound_step, watchdog.problem
        (65, 50, 'the loss has stayed far above its level of 2')
    """

    max_skips: int = 50
    sound_step: int = 0
    problem: str | None = None
    is_retry: bool = False
    _losses: list[float] = dataclasses.field(default_factory=list, repr=False)
    _first: float | None = dataclasses.field(default=None, repr=False)
    _lowest: float = dataclasses.field(default=_HUGE, repr=False)
    _last_sound: float = dataclasses.field(default=_HUGE, repr=False)
    """A falling loss runs below its level, so a drop is measured from here."""
    _wait: int = dataclasses.field(default=0, repr=False)
    """The usual losses that must follow before a step counts as sound again."""
    _retried: int = dataclasses.field(default=0, repr=False)

    def has_diverged(self, step: int, metrics: Mapping[str, SupportsFloat]) -> bool:
        """Call it for each step, in order. It reads `loss` and `consecutive_skips`."""
        skips = int(float(metrics["consecutive_skips"]))
        if self.problem is None and skips >= self.max_skips:
            self.problem = f"{skips} steps in a row were skipped"
        elif self.problem is None and not skips:
            loss = float(metrics["loss"])
            self._add(int(step), loss if math.isfinite(loss) else _HUGE)
        return self.problem is not None

    def _add(self, step: int, loss: float) -> None:
        self._losses = losses = [*self._losses[1 - _WINDOW :], loss]
        recent, level = losses[-_RECENT:], min(self._lowest, statistics.median(losses))
        if len(losses) <= _RECENT or self._first is None:
            self._first = level
        if len(losses) == _WINDOW:
            self._lowest = level
        noise = statistics.median_low([abs(a - b) for a, b in itertools.pairwise(losses)] or [0])
        margin = max(5 * noise, abs(level) / 10, (self._first - level) / 20)

        # Batches that a model can learn by heart bring the loss down while they wreck the weights.
        low, high = min(level, self._last_sound) - margin, level + margin
        is_usual = low <= loss <= high
        self._wait = max(self._wait - 1, 0) if is_usual or len(losses) < _RECENT else _RECENT
        if not self._wait and statistics.median(recent) <= level + margin / 2:
            self.sound_step, self._last_sound = step, statistics.median(losses[-5:])
        above, below = sum(x > high for x in recent), sum(x < low for x in recent)
        self._retried += self.is_retry
        if self._retried == _RECENT:
            self._retried = 0
            self.is_retry, self.problem = False, "the loss has leapt again" if above > 1 else None
        if above >= _ABOVE and above + below >= _FAR:
            self.problem = f"the loss has stayed far {'from' if below else 'above'} its level of {level:.3g}"
        elif recent.count(_HUGE) >= _FAR:
            self.problem = "the loss is not finite"
