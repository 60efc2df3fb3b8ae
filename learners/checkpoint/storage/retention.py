"""Which steps a directory keeps, and the removal of the others."""

import contextlib
import dataclasses
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from learners.checkpoint.manifest import SHARED_FOLDER
from learners.checkpoint.storage.store import SET_ASIDE, Store
from learners.errors import Damaged, suggest

_LEFT_BY_FORMAT_1 = re.compile(r"\d+\.(expired|orbax-checkpoint-tmp)")


class Summary(NamedTuple):
    """What a step's manifest has to say on whether it stays."""

    step: int
    metrics: dict[str, float | None]
    milestone: bool
    keep_best: str | None


def has_direction(metric: str) -> bool:
    """Whether the name of a metric tells if lower or higher values are better."""
    return metric.startswith(("min:", "max:")) or metric.lower().endswith("loss")


@dataclasses.dataclass(frozen=True)
class Retention:
    last: int | None = None
    every: int | None = None
    best: str | None = None
    """A metric, after `max:` if higher is better."""

    @property
    def metric(self) -> str | None:
        return self.best and re.sub("^(min|max):", "", self.best)

    def is_milestone(self, step: int) -> bool:
        return self.every is not None and step % self.every == 0

    def continuing(self, summaries: Sequence[Summary]) -> "Retention":
        """Unless it names a metric, with that of the newest step that does."""
        stored = next((x.keep_best for x in reversed(summaries) if x.keep_best), None)
        return dataclasses.replace(self, best=self.best or stored)

    def best_of(self, summaries: Iterable[Summary]) -> int | None:
        """The earliest of equals. A step without the metric does not compete."""
        scores = [(score, x.step) for x in summaries if (score := self.score(x.metrics)) is not None]
        return min(scores)[1] if scores else None

    def score(self, metrics: Mapping[str, float | None]) -> float | None:
        """Lower is better."""
        value = metrics.get(self.metric) if self.metric else None
        return -value if value is not None and str(self.best).startswith("max:") else value

    def misnamed(self, summaries: Iterable[Summary]) -> str | None:
        """A warning, if the steps cannot be ranked by this metric. An earlier run may have stored it."""
        if self.best and not has_direction(self.best):
            return f"No step is removed until `keep_best` says which way is better, as in 'max:{self.best}'."
        names = sorted({name for summary in summaries for name in summary.metrics})
        if self.metric is None or not names or self.metric in names:
            return None
        return f"No step is removed, since none has `keep_best`'s metric '{self.metric}'. {suggest(self.metric, names)}"

    def expired(self, summaries: Sequence[Summary]) -> list[int]:
        """A milestone stays one, even if the run is resumed without `every`."""
        best, older = self.best_of(summaries), summaries[: -self.last] if self.last else []
        return [x.step for x in older if not (x.milestone or self.is_milestone(x.step) or x.step == best)]


def readable(store: Store, steps: Iterable[int]) -> list[Summary]:
    """Of those steps that are in their own place, and whose manifests are not damaged. On this host."""
    summaries = []
    for step in steps:
        with contextlib.suppress(Damaged):
            x = store.manifest_in(str(step))
            summaries += [Summary(step, x.metrics, x.milestone, x.keep_best)] if x.step == step else []
    return summaries


def prune(store: Store, retention: Retention, newest: int, known: dict[int, Summary]) -> str | None:
    """Call it once the step `newest` is known to open. On this host. It may return a warning.

    `known` has the steps that the writer has read before, and gains the others.
    """
    numbers, warning = [number for number in store.numbers() if number <= newest], None
    if retention.last is not None and len(numbers) > retention.last:
        # Those that the others are removed in favour of may have been damaged since.
        best = retention.continuing(sorted(known.values())).best_of(known.values())
        for stale in known.keys() - numbers | known.keys() & {*numbers[-3:], best}:
            del known[stale]
        unread = (x for x in numbers if x not in known and not store.files.is_link(str(x)) and store.is_step(x))
        known |= {summary.step: summary for summary in readable(store, unread)}
        summaries = [known[number] for number in numbers if number in known]
        retention = retention.continuing(summaries)
        expired = retention.expired(summaries)
        warning = retention.misnamed(summaries) if expired else None
        for summary in readable(store, [] if warning else expired):
            if known.pop(summary.step) == summary and not store.files.is_link(str(summary.step)):
                store.files.remove(str(summary.step))
    names = store.files.finished()
    _remove_unfinished(store, names, newest)
    _remove_unshared(store, names)
    return warning


def _remove_unfinished(store: Store, names: list[str], newest: int) -> None:
    """What the first release left when it was killed. An upload lies after the last step that it completed."""
    numbers = (number for number in reversed(store.numbers()) if number != newest)
    uploads = itertools.takewhile(lambda number: not store.is_step(number), numbers)
    for name in (*filter(_LEFT_BY_FORMAT_1.fullmatch, names), *map(str, uploads)):
        if store.is_ours(name):
            store.files.remove(name)


def _remove_unshared(store: Store, names: list[str]) -> None:
    shared = {x for x in names if SHARED_FOLDER.fullmatch(x) and store.is_ours(x) and not store.files.is_link(x)}
    # A folder is named after the first step that needs it, so the search mostly ends at once.
    firsts = set(map(_step_of, shared))
    users = [name for name in names if name.isdecimal() or SET_ASIDE.fullmatch(name)] if shared else []
    for user in sorted(users, key=lambda name: (_step_of(name) not in firsts, -_step_of(name))):
        if shared and (not user.isdecimal() or store.files.is_link(user) or store.is_ours(user)):
            shared -= _needed(store, user, shared)
    for name in shared:
        store.files.remove(name)


def _needed(store: Store, folder: str, shared: set[str]) -> set[str]:
    try:
        return {record.folder for record in store.manifest_in(folder).arrays if record.folder}
    except Damaged:  # it cannot say, so it may need any that was there before it
        return {name for name in shared if _step_of(name) <= _step_of(folder)}


def _step_of(folder: str) -> int:
    return int(re.findall(r"\d+", folder)[0])
