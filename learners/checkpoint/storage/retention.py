"""Which steps a directory keeps, and the removal of the others."""

import contextlib
import dataclasses
import re
from collections.abc import Iterable

from learners.checkpoint.manifest import SHARED_FOLDER, Manifest
from learners.checkpoint.storage.store import SET_ASIDE, Store
from learners.errors import Damaged, suggest

_LEFT_BY_FORMAT_1 = re.compile(r"\d+\.(expired|orbax-checkpoint-tmp)")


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

    def best_of(self, manifests: Iterable[Manifest]) -> int | None:
        """The earliest of equals. A step without the metric does not compete."""
        if self.best is None or self.metric is None:
            return None
        sign, scores = -1 if self.best.startswith("max:") else 1, []
        for manifest in manifests:
            value = manifest.metrics.get(self.metric)
            if value is not None:
                scores.append((sign * value, manifest.step))
        return min(scores)[1] if scores else None

    def misnamed(self, manifests: list[Manifest]) -> str | None:
        """A warning, if the steps have metrics but never the one that ranks them."""
        names = sorted({name for manifest in manifests for name in manifest.metrics})
        if self.metric is None or not names or self.metric in names:
            return None
        return f"No step is removed, since none has `keep_best`'s metric '{self.metric}'. {suggest(self.metric, names)}"

    def expired(self, manifests: list[Manifest]) -> list[int]:
        """A milestone stays one, even if the run is resumed without `every`."""
        best, older = self.best_of(manifests), manifests[: -self.last] if self.last else []
        return [x.step for x in older if not (x.milestone or self.is_milestone(x.step) or x.step == best)]


def readable(store: Store, steps: Iterable[int]) -> list[Manifest]:
    """The manifests of those steps that are in their own place and not damaged. On this host."""
    manifests = []
    for step in steps:
        with contextlib.suppress(Damaged):
            manifest = store.manifest_in(str(step))
            manifests += [manifest] if manifest.step == step else []
    return manifests


def prune(store: Store, retention: Retention, newest: int) -> str | None:
    """Call it once the step `newest` is known to open. On this host. It may return a warning."""
    files, steps, warning = store.files, store.list_steps(), None
    if retention.last is not None:
        manifests = readable(store, [step for step in steps if step <= newest and not files.is_link(str(step))])
        expired = retention.expired(manifests)
        warning = retention.misnamed(manifests) if expired else None
        for step in () if warning else expired:
            files.remove(str(step))
            steps.remove(step)
    names = files.finished()
    for name in set(names).difference(map(str, steps)):
        unfinished = _LEFT_BY_FORMAT_1.fullmatch(name) or (name.isdecimal() and not files.is_committed(name))
        if unfinished and store.is_ours(name):
            files.remove(name)
    shared = {name for name in names if SHARED_FOLDER.fullmatch(name)}
    if shared:
        users = [*map(str, steps), *filter(SET_ASIDE.fullmatch, names)]
        for name in shared.difference(*(_needed(store, user, shared) for user in users)):
            if store.is_ours(name) and not files.is_link(name):
                files.remove(name)
    return warning


def _needed(store: Store, folder: str, shared: set[str]) -> set[str]:
    try:
        return {record.folder for record in store.manifest_in(folder).arrays if record.folder}
    except Damaged:  # it cannot say, so it may need any that was there before it
        return {name for name in shared if _step_of(name) <= _step_of(folder)}


def _step_of(folder: str) -> int:
    return int(re.findall(r"\d+", folder)[0])
