"""Where a run starts: afresh, from its newest step, or from an older one."""

import contextlib
import hashlib
import json
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from learners.checkpoint.checkpointer import Checkpointer
from learners.checkpoint.storage import hosts
from learners.checkpoint.storage.files import Files
from learners.checkpoint.storage.store import Store
from learners.checkpoint.storage.writer import Writer
from learners.cli.train import journal
from learners.cli.train.options import Options, say
from learners.core.plan import PyTree
from learners.errors import CheckpointError, listing
from learners.jobs.job import Job
from learners.variables.state import LearnerState

_SAMPLE_BYTES = 2**24


class Start(NamedTuple):
    variables: PyTree
    state: LearnerState
    extra: dict[str, Any]
    """To save with each step: the run's `settings`, and its last `rollback`."""
    metrics_before: Mapping[str, float | None] | None = None
    """Those of the restored step, if the settings or the config have changed since."""


def start(job: Job, options: Options, workdir: Files, checkpointer: Checkpointer, writer: Writer) -> Start:
    store, settings = Store(workdir.path("checkpoints")), _settings(job, options)
    if options.from_step is None and not store.steps():
        variables = job.create(options.seed)
        return Start(variables, job.learner.init(variables), {"settings": settings})

    config = json.loads(json.dumps(job.learner.config.to_dict()))
    rollback = _pending_rollback(options.from_step, {"settings": settings, "config": config}, store)
    like = job.create(options.seed) if options.migrate else job.shapes
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "rename: .* not applied again")  # running it again is how one resumes
        step = options.from_step if rollback else None
        restored = checkpointer.restore(like, step, options.migrate, rename=options.rename)
    stored = store.manifest(restored.step)
    before = stored.extra if isinstance(stored.extra, dict) else {}
    say(f"Resuming from step {restored.step}.", *[restored.report] * restored.report.changed)

    later = [step for step in store.steps() if step > restored.step] if rollback else []
    if later:
        hosts.on_first(lambda: journal.set_aside(workdir, after=restored.step))
        say(f"Rolled back. Set aside: {listing(writer.set_aside(later, 'rolled-back'))}.")
    changes = [*_differences(before.get("settings", settings), settings), *_differences(stored.config, config)]
    if changes:
        say("This differs from the run that saved it:", *(f"  {change}" for change in changes))
    extra = {"settings": settings, "rollback": rollback or before.get("rollback")}
    extra = {key: value for key, value in extra.items() if value is not None}
    return Start(restored.variables, restored.state, extra, stored.metrics if changes else None)


def show_rates(before: Mapping[str, float | None], after: Mapping[str, float]) -> None:
    for name, rate in after.items():
        if name.endswith("/learning_rate"):
            old = before.get(name)
            say(f"{name}: {'unknown' if old is None else format(old, 'g')} before, {rate:g} now")


def _pending_rollback(step: int | None, run: Mapping[str, Any], store: Store) -> dict[str, Any] | None:
    """The rollback to make, or None if the newest step descends from this very one."""
    if step is None:
        return None
    rollback = {"step": step, "run": hashlib.sha256(json.dumps(run, sort_keys=True).encode()).hexdigest()[:16]}
    newest = store.find(None, store.manifest).result
    if isinstance(newest.extra, dict) and newest.extra.get("rollback") == rollback:
        say(f"The rollback to step {step} has been made before.")
        return None
    steps = store.steps()
    if step not in steps:
        raise CheckpointError(
            f"--from-step {step}: {store.directory} has only the steps {listing(reversed(steps))}. "
            "Choose one of them, or leave the option out to resume the newest."
        )
    return rollback


def _settings(job: Job, options: Options) -> dict[str, Any]:
    """What decides a run's course, besides its config."""
    settings = {"task": options.task, "seed": options.seed, "batch size": job.task.batch_size, "data": options.data}
    return settings | {"data content": hosts.on_first(lambda: _sampled_digest(options.data))}


def _sampled_digest(path: str | None) -> str | None:
    """From a file's size and both of its ends, since it may be huge. None if `--data` names no local file."""
    if path is not None and os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            size, digest = os.path.getsize(path), hashlib.sha256(file.read(_SAMPLE_BYTES))
            file.seek(max(size - _SAMPLE_BYTES, 0))
            digest.update(file.read())
            return f"{size:,} bytes, {digest.hexdigest()[:12]}"
    return None


def _differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    if isinstance(old, list) and isinstance(new, list):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(old.get(key), new.get(key), f"{path}.{key}" if path else str(key))
    elif old != new:
        before, after = ("not set" if x is None else json.dumps(x, ensure_ascii=False) for x in (old, new))
        yield f"{path}: {before} -> {after}"
