"""Decides which steps a directory keeps, and removes the others.

A step stays if it is among the last few, if it has the best value of a metric, or if it is a *milestone*: a multiple
of `keep_every`. Nothing here is a collective, so one host can call it alone.
"""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from learners.checkpoint.manifest import SHARED_FOLDER
from learners.checkpoint.storage.store import SET_ASIDE, Store
from learners.errors import Damaged, suggest

_LEFT_BY_FORMAT_1 = re.compile(r"\d+\.(expired|orbax-checkpoint-tmp)")


class Summary(NamedTuple):
    """The fields of a step's manifest that decide whether the step stays."""

    step: int
    metrics: dict[str, float | None]
    milestone: bool
    keep_best: str | None


def has_direction(metric: str) -> bool:
    """Returns whether the name of a metric tells if lower or higher values are better."""
    return metric.startswith(("min:", "max:")) or metric.lower().endswith("loss")


@dataclasses.dataclass(frozen=True)
class Retention:
    """The policy for which steps to keep."""

    last: int | None = None
    """How many of the newest steps stay. With None, all steps do."""
    every: int | None = None
    """The period of the milestones."""
    best: str | None = None
    """The metric whose best step stays, after `max:` if higher is better."""

    @property
    def metric(self) -> str | None:
        """The name of the metric, without `min:` or `max:`."""
        if self.best is None:
            return None
        return re.sub("^(min|max):", "", self.best)

    def is_milestone(self, step: int) -> bool:
        return self.every is not None and step % self.every == 0

    def continuing(self, summaries: Sequence[Summary]) -> "Retention":
        """Returns this policy, with the metric of the newest step that names one if the policy itself names none."""
        stored_metrics = [summary.keep_best for summary in summaries if summary.keep_best]
        newest_metric = stored_metrics[-1] if stored_metrics else None
        return dataclasses.replace(self, best=self.best or newest_metric)

    def best_of(self, summaries: Iterable[Summary]) -> int | None:
        """Returns the step with the best score, the earliest of equals. A step without the metric does not compete."""
        scored_steps = []
        for summary in summaries:
            score = self.score(summary.metrics)
            if score is not None:
                scored_steps.append((score, summary.step))
        if not scored_steps:
            return None
        _, best_step = min(scored_steps)
        return best_step

    def score(self, metrics: Mapping[str, float | None]) -> float | None:
        """Returns the metric's value, signed so that lower is better, or None if there is no value."""
        value = metrics.get(self.metric) if self.metric else None
        if value is None:
            return None
        higher_is_better = str(self.best).startswith("max:")
        return -value if higher_is_better else value

    def ranking_warning(self, summaries: Iterable[Summary]) -> str | None:
        """Returns a warning if the steps cannot be ranked by the metric, which an earlier run may have stored."""
        if self.best and not has_direction(self.best):
            return f"No step is removed until `keep_best` says which way is better, as in 'max:{self.best}'."
        names = sorted({name for summary in summaries for name in summary.metrics})
        if self.metric is None or not names or self.metric in names:
            return None
        return f"No step is removed, since none has `keep_best`'s metric '{self.metric}'. {suggest(self.metric, names)}"

    def expired(self, summaries: Sequence[Summary]) -> list[int]:
        """Returns the steps that the policy does not keep. The summaries are in the order of their steps."""
        best_step = self.best_of(summaries)
        older = summaries[: -self.last] if self.last else []
        expired = []
        for summary in older:
            # A step that was saved as a milestone stays one, even if the run is resumed without `every`.
            is_milestone = summary.milestone or self.is_milestone(summary.step)
            if not is_milestone and summary.step != best_step:
                expired.append(summary.step)
        return expired


def readable(store: Store, steps: Iterable[int]) -> list[Summary]:
    """Reads the steps' summaries, leaving out a step whose manifest is damaged or names another step."""
    summaries = []
    for step in steps:
        with contextlib.suppress(Damaged):
            manifest = store.manifest_in(str(step))
            if manifest.step == step:
                summaries.append(Summary(step, manifest.metrics, manifest.milestone, manifest.keep_best))
    return summaries


def prune(store: Store, retention: Retention, newest: int, cache: dict[int, Summary]) -> str | None:
    """Removes the expired steps, and the folders that no step needs. Returns a warning, or None.

    Args:
        store: the directory.
        retention: which steps to keep.
        newest: the step that has just been saved. It must be known to open.
        cache: the summaries that the writer has read before, by step. It is updated in place.
    """
    numbers = [number for number in store.numbers() if number <= newest]
    warning = None
    if retention.last is not None and len(numbers) > retention.last:
        _refresh_cache(store, retention, numbers, cache)
        warning = _remove_expired(store, retention, numbers, cache)
    names = store.files.finished()
    _remove_format_1_leftovers(store, names, newest)
    _remove_unused_shared_folders(store, names)
    return warning


def _refresh_cache(store: Store, retention: Retention, numbers: list[int], cache: dict[int, Summary]) -> None:
    """Drops the cached summaries that may be out of date, and reads the summaries that the cache lacks."""
    vanished = cache.keys() - numbers
    # Older steps are removed in favour of the newest and the best, which may have been damaged since they were read.
    best_step = retention.continuing(sorted(cache.values())).best_of(cache.values())
    to_read_again = cache.keys() & {*numbers[-3:], best_step}
    for step in vanished | to_read_again:
        del cache[step]

    def needs_reading(number: int) -> bool:
        return number not in cache and not store.files.is_link(str(number)) and store.is_step(number)

    for summary in readable(store, filter(needs_reading, numbers)):
        cache[summary.step] = summary


def _remove_expired(store: Store, retention: Retention, numbers: list[int], cache: dict[int, Summary]) -> str | None:
    """Removes the steps that the policy does not keep. If they cannot be ranked, returns a warning instead."""
    summaries = [cache[number] for number in numbers if number in cache]
    retention = retention.continuing(summaries)
    expired = retention.expired(summaries)
    if not expired:
        return None
    warning = retention.ranking_warning(summaries)
    if warning:
        return warning
    # A step is removed only if its manifest still says what the decision was based on.
    for summary in readable(store, expired):
        is_unchanged = cache.pop(summary.step) == summary
        if is_unchanged and not store.files.is_link(str(summary.step)):
            store.files.remove(str(summary.step))
    return None


def _remove_format_1_leftovers(store: Store, names: list[str], newest: int) -> None:
    """Removes the unfinished folders that the first release left when it was killed."""
    leftovers = [name for name in names if _LEFT_BY_FORMAT_1.fullmatch(name)]
    # An unfinished upload has a step's name, and lies after the last step that the first release completed.
    for number in reversed(store.numbers()):
        if number == newest:
            continue
        if store.is_step(number):
            break
        leftovers.append(str(number))
    for name in leftovers:
        if store.is_ours(name):
            store.files.remove(name)


def _remove_unused_shared_folders(store: Store, names: list[str]) -> None:
    """Removes the folders of frozen weights to which no step refers, not even one that has been set aside."""
    unused = set()
    for name in names:
        if SHARED_FOLDER.fullmatch(name) and store.is_ours(name) and not store.files.is_link(name):
            unused.add(name)
    if not unused:
        return

    # A shared folder is named after the first step that needs it. With those steps first, the search mostly ends at
    # once. The other steps follow, newest first.
    first_users = {_step_of(name) for name in unused}
    step_folders = [name for name in names if name.isdecimal() or SET_ASIDE.fullmatch(name)]
    step_folders.sort(key=lambda name: (_step_of(name) not in first_users, -_step_of(name)))
    for folder in step_folders:
        if not unused:
            break
        is_set_aside = not folder.isdecimal()
        if is_set_aside or store.files.is_link(folder) or store.is_ours(folder):
            unused -= _shared_folders_needed_by(store, folder, unused)

    for name in unused:
        store.files.remove(name)


def _shared_folders_needed_by(store: Store, folder: str, candidates: set[str]) -> set[str]:
    try:
        return {record.folder for record in store.manifest_in(folder).arrays if record.folder}
    except Damaged:  # without its manifest, the step may need any shared folder that was there before it
        return {name for name in candidates if _step_of(name) <= _step_of(folder)}


def _step_of(folder: str) -> int:
    """Returns the step in a folder's name, such as 20 for `frozen-20` or `20.damaged.1`."""
    return int(re.findall(r"\d+", folder)[0])
