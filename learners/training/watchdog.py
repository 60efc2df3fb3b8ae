"""Tells from the metrics of each step when a run has diverged, and up to which step it was sound.

The latest losses give a *usual range*. A loss far outside of that range starts an *excursion*, which lasts for as long
as most of its losses are outliers. An excursion that is sudden, large and lasting is a *leap*, and so a divergence.
"""

import dataclasses
import itertools
from collections.abc import Mapping
from statistics import median
from typing import NamedTuple, SupportsFloat

from learners.errors import ConfigError, suggest

# Counts of values. The benchmarks `healthy_runs` and `faults` judge any change to this file's numbers.
_WINDOW = 100  # the usual range is taken from this many of the latest values
_WARMUP = 20  # this many first values are not judged
_FEW = 5  # enough for a median that ignores an outlier or two
_LASTING = 15  # fewer outliers are a spike, which heals by itself
_SETTLED = 30  # enough to tell whether the loss is on its way back
_LONGEST_EXCURSION = 50  # after so many, a change that is no leap is the new level
_RETRY = 20  # after going back, this many values are watched more strictly

_FENCE = 2  # an outlier lies more than this many widths outside of the usual range
_HUGE = 1e38  # stands for a value that is not finite, which JSON could not hold


class _UsualRange(NamedTuple):
    """The 15th and 85th percentile of the latest values. As in a box plot, an outlier lies well outside of them."""

    bottom: float
    top: float

    @classmethod
    def of(cls, values: list[float]) -> "_UsualRange":
        ordered = sorted(values)
        tail = len(ordered) * 15 // 100
        return cls(ordered[tail], ordered[-1 - tail])

    @property
    def width(self) -> float:
        return self.top - self.bottom

    def fences(self) -> tuple[float, float]:
        """Returns the lowest and the highest value that is no outlier."""
        margin = _FENCE * self.width
        return self.bottom - margin, self.top + margin

    def allows(self, value: float) -> bool:
        """Returns whether a value is finite, and no outlier."""
        lowest, highest = self.fences()
        return lowest <= value <= highest and abs(value) < _HUGE

    def high_outliers(self, values: list[float]) -> list[float]:
        _, highest = self.fences()
        return [value for value in values if value > highest]

    def low_outliers(self, values: list[float]) -> list[float]:
        lowest, _ = self.fences()
        return [value for value in values if value < lowest]


class _Rise(NamedTuple):
    """How far an excursion lies above the old level: in its first step, in each of its thirds, and in the median."""

    first_step: float
    early: float
    middle: float
    late: float
    height: float
    length: int

    @classmethod
    def of(cls, excursion: list[float], level: float, previous: float, height: float) -> "_Rise":
        third = len(excursion) // 3
        early = median(excursion[:third]) - level
        middle = median(excursion[third:-third]) - level
        late = median(excursion[-third:]) - level
        return cls(excursion[0] - previous, early, middle, late, height, len(excursion))

    @property
    def is_exploding(self) -> bool:
        """Whether the rise keeps growing exponentially. A loss that leaves 0 grows fast at first, but then slows."""
        keeps_growing = self.middle > 20 * self.early > 0 and self.late > 20 * self.middle
        return keeps_growing and self.length >= _SETTLED

    @property
    def heals_fast(self) -> bool:
        return self.early > 3 * self.late and self.middle > 1.25 * self.late

    def is_like_bad_data(self, progress: float, noise: float) -> bool:
        """Returns whether the rise came suddenly and stays. `progress` is how far the loss has fallen in the run."""
        may_be_climbing = self.early - noise / 2 < 0.6 * self.late
        if may_be_climbing or self.heals_fast:
            return False
        # Warm restarts and the stages of a curriculum undo progress too. The less that a rise undoes, the more it must
        # look like bad data, which comes in one step and does not heal.
        took_one_step = self.first_step > self.height / 2
        has_settled = self.length >= _SETTLED and self.middle < 1.1 * self.late
        if not took_one_step:
            return has_settled and self.late > 2 * progress
        if self.height > progress:
            return True
        # Label noise that starts to grow makes a small rise, with noise of its own size.
        return has_settled and self.late > progress / 10 and self.height > 3 * noise


@dataclasses.dataclass
class Watchdog:
    """Watches a run on the host. Its fields are JSON data, so `vars(watchdog)` can be saved as a step's `extra`.

    Going back and passing over data cures a leap, so a leap is what it looks for: a sudden rise of the loss that lasts
    for 15 steps or more, and is far larger than the loss's noise and than any rise that the run has shown before. Its
    level follows a slow rise, however far that goes, and neither the loss's offset nor its scale matters.

    Args:
        max_skips: how many skipped steps in a row count as a divergence too.
        sound_step: the last step before any trouble. Go back to the newest checkpoint up to it.
        problem: None until the run has diverged, and then the reason.
        is_retry: set it on going back. Two outliers among the next 20 losses are then a divergence too, since they are
            the end of the bad data, which has not been passed over yet.
        watch: the metric to watch, in which higher must be worse, or None for skips alone.

    Example:
        >>> import learners
        >>> watchdog = learners.Watchdog()
        >>> for step in range(1, 100):
        ...     if watchdog.has_diverged(step, {"loss": 2.0 if step <= 50 else 9.0, "consecutive_skips": 0}):
        ...         break
        >>> step, watchdog.sound_step, watchdog.problem
        (65, 50, 'the loss has leapt from its level of 2')
    """

    max_skips: int = 50
    sound_step: int = 0
    problem: str | None = None
    is_retry: bool = False
    _losses: list[float] = dataclasses.field(default_factory=list, repr=False)
    """The latest values before the excursion. Lists are replaced, not changed, since a save may still hold them."""
    # Only the checkpoints of older releases hold these four.
    _first: dataclasses.InitVar[float | None] = None
    _lowest: dataclasses.InitVar[float] = _HUGE
    _last_sound: dataclasses.InitVar[float] = _HUGE
    _wait: dataclasses.InitVar[int] = 0
    _retried: int = dataclasses.field(default=0, repr=False)
    _: dataclasses.KW_ONLY
    watch: str | None = "loss"
    _excursion: list[float] = dataclasses.field(default_factory=list, repr=False)
    """The values from an outlier on, for as long as most of them are outliers. Their steps are in doubt."""
    _skipped_in_excursion: bool = dataclasses.field(default=False, repr=False)
    """Whether a step was skipped during the excursion, or just before it."""
    _highest: float = dataclasses.field(default=-_HUGE, repr=False)
    """The highest that the top of the usual range has been."""
    _largest_rise: float = dataclasses.field(default=0.0, repr=False)
    """The largest quick rise that was no leap."""
    _skips: int = dataclasses.field(default=0, repr=False)
    """The last call's `consecutive_skips`."""

    def __post_init__(self, first: float | None, lowest: float, last_sound: float, wait: int) -> None:
        if first is not None:
            self._highest = first
        if wait:  # its last losses were in doubt, so they must not set the level
            self._losses = self._losses[:-_WARMUP]

    def has_diverged(self, step: int, metrics: Mapping[str, SupportsFloat]) -> bool:
        """Takes in one step's metrics, and returns whether the run has diverged by now.

        Call it for each step, in order. It needs `consecutive_skips` and the watched metric, whose value on a skipped
        step does not count.

        Args:
            step: the number of the step that has just been taken.
            metrics: that step's metrics, as the learner returned them.

        Raises:
            ConfigError: if the watched metric is not among the metrics.

        Example:
            >>> import learners
            >>> watchdog = learners.Watchdog(max_skips=2)
            >>> watchdog.has_diverged(1, {"loss": 2.0, "consecutive_skips": 0})
            False
            >>> watchdog.has_diverged(2, {"loss": float("nan"), "consecutive_skips": 1})
            False
            >>> watchdog.has_diverged(3, {"loss": float("nan"), "consecutive_skips": 2})
            True
            >>> watchdog.sound_step, watchdog.problem
            (1, '2 steps in a row were skipped')
        """
        if self.watch is not None and self.watch not in metrics:
            raise ConfigError(f"Watchdog: there is no metric '{self.watch}' to watch. {suggest(self.watch, metrics)}")
        if self.problem is not None:
            return True

        # Under `accumulate` the count stays above 0 through the next group's calls, so only a rise marks a skip.
        skips = int(float(metrics["consecutive_skips"]))
        is_skipped = float(metrics.get("skipped", skips > self._skips)) > 0
        self._skips = skips

        if skips >= self.max_skips:
            self.problem = f"{skips} steps in a row were skipped"
        elif is_skipped:
            self._skipped_in_excursion = True
        elif self.watch is not None:
            self._observe(float(metrics[self.watch]))

        if self.problem is None and not skips and not self._excursion:
            self.sound_step = int(step)
        return self.problem is not None

    def restarted(self, step: int) -> "Watchdog":
        """Returns a watchdog that learns the level anew after this step, for when the data or the loss changes.

        Unlike a new one, it knows how far the loss has fallen, and so does not take a warm restart for a leap.

        Args:
            step: the last step before the change. It becomes the new watchdog's `sound_step`.

        Example:
            >>> import learners
            >>> watchdog = learners.Watchdog()
            >>> for step in range(1, 100):
            ...     if step == 51:  # harder data begins, and the loss is expected to rise
            ...         watchdog = watchdog.restarted(50)
            ...     _ = watchdog.has_diverged(step, {"loss": 2.0 if step <= 50 else 9.0, "consecutive_skips": 0})
            >>> watchdog.sound_step, watchdog.problem
            (99, None)
        """
        return Watchdog(
            self.max_skips, int(step), watch=self.watch, _highest=self._highest, _largest_rise=self._largest_rise
        )

    def _observe(self, value: float) -> None:
        """Takes a usual value into the level, and any other into the excursion."""
        is_calm = not self._excursion and not self.is_retry and len(self._losses) >= _WARMUP
        if is_calm and self._usual_range().allows(value):
            self._accept([value])
            self._remember_quick_rise()
        else:
            self._extend_excursion(value)

    def _usual_range(self) -> _UsualRange:
        """Returns the usual range, and notes how high it has been."""
        usual = _UsualRange.of(self._losses)
        self._highest = max(self._highest, usual.top)
        return usual

    def _extend_excursion(self, value: float) -> None:
        self._excursion = [*self._excursion, value if abs(value) < _HUGE else _HUGE]
        not_finite = self._excursion.count(_HUGE)
        if not_finite >= _LASTING:
            self.problem = f"the {self.watch} is not finite"
        elif len(self._losses) >= _WARMUP:
            self._judge_excursion()
        elif 2 * not_finite <= len(self._excursion):
            self.is_retry = False  # there is no level yet to hold the retry to
            self._end_excursion()

    def _judge_excursion(self) -> None:
        usual = self._usual_range()
        level = median(self._losses[-_FEW:])
        highs = usual.high_outliers(self._excursion)
        lows = usual.low_outliers(self._excursion)
        outliers = len(highs) + len(lows)

        if outliers >= _LASTING and self._is_leap(usual, level, highs, lows):
            self.problem = f"the {self.watch} has leapt from its level of {level:.3g}"
            return
        if self.is_retry:
            self._judge_retry(usual)
        if self.problem is not None or (self.is_retry and outliers):
            return

        is_back = 2 * outliers <= len(self._excursion)
        if is_back or len(self._excursion) >= _LONGEST_EXCURSION:
            self._end_excursion()
            self._remember_quick_rise()
            if len(highs) >= _LASTING and _HUGE not in highs:
                self._largest_rise = max(self._largest_rise, median(highs) - level)

    def _is_leap(self, usual: _UsualRange, level: float, highs: list[float], lows: list[float]) -> bool:
        """Returns whether the excursion is a leap. Only differences are compared, so offset and scale do not matter."""
        youth = _WINDOW / len(self._losses)  # a young run may not have shown its usual swings yet
        bar = 6 * youth * usual.width
        progress = self._highest - usual.bottom
        noise = median(abs(after - before) for before, after in itertools.pairwise(self._excursion))
        # In reinforcement learning the loss jumps with each rollout, so the earlier jumps raise the bar.
        earlier_rises = 8 * self._largest_rise

        # A drop is good news, unless it wrecks the weights, as batches do that a model can learn by heart.
        # The wreck shows as a high loss, or as gradients that are skipped.
        if len(lows) >= _FEW:
            has_rebounded = len(highs) >= _FEW
            depth = (median(highs) if has_rebounded else level) - median(lows)
            is_deep = depth > max(bar, earlier_rises, progress, 4 * noise)
            return is_deep and (has_rebounded or self._skipped_in_excursion)

        # Noise that grows still comes back to the old level now and then.
        if len(highs) < 0.9 * len(self._excursion):
            return False
        height = median(highs) - level
        rise = _Rise.of(self._excursion, level, previous=self._losses[-1], height=height)
        if rise.is_exploding and rise.late > progress:
            return True
        # A loss that has been all but constant, like GRPO's at first, shows its noise only now.
        was_constant = 1000 * progress < noise
        noise_factor = 10 if was_constant else 1.5
        if height <= max(bar, noise_factor * noise):
            return False
        # A skip shows that the gradients have leapt too. Then the loss may climb on, or be small beside its past.
        if self._skipped_in_excursion and rise.first_step > max(rise.early / 2, bar) and not rise.heals_fast:
            return True
        return height > earlier_rises and rise.is_like_bad_data(progress, noise)

    def _judge_retry(self, usual: _UsualRange) -> None:
        """Judges a retry only once all its values are in, so that the next try passes over as many batches."""
        self._retried += 1
        if self._retried < _RETRY:
            return
        self._retried = 0
        self.is_retry = False
        values = self._excursion[-_RETRY:]
        if len(usual.high_outliers(values) + usual.low_outliers(values)) >= 2:
            self.problem = f"the {self.watch} has leapt again"

    def _end_excursion(self) -> None:
        self._accept([value for value in self._excursion if value != _HUGE])
        self._excursion = []

    def _accept(self, values: list[float]) -> None:
        """Lets values that are no longer in doubt set the level."""
        self._losses = (self._losses + values)[-_WINDOW:]
        self._skipped_in_excursion = False

    def _remember_quick_rise(self) -> None:
        """Notes how far the last few values lie above those before them."""
        rise = median(self._losses[-_FEW:]) - median(self._losses[-_WARMUP:-_FEW])
        self._largest_rise = max(self._largest_rise, rise)
