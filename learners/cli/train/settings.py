"""What decides a run's course besides its config, and how that differs from the run that saved a step."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from learners.checkpoint.storage import hosts
from learners.cli.options import Training
from learners.cli.sources import say
from learners.cli.train.feeds import Changes
from learners.jobs.job import Job

_SAMPLE_BYTES = 2**24


def settings_of(job: Job, options: Training) -> dict[str, Any]:
    settings = {
        "task": options.task or "text",
        "seed": options.seed,
        "batch size": job.task.batch_size,
        "data": options.data,
    }
    settings |= {f"input {name}": value for name, value in job.inputs.items()}
    return settings | {"data content": hosts.on_first(lambda: _sampled_digest(options.data))}


def changes_of_data(old: Mapping[str, Any], new: Mapping[str, Any]) -> Changes:
    """A file that has only been moved holds the same data."""
    names = "task", "data content" if old.get("data content") and new["data content"] else "data"
    has_other_data = any(old.get(name, new[name]) != new[name] for name in names)
    return Changes(has_other_data, old.get("batch size", new["batch size"]))


def _sampled_digest(path: str | None) -> str | None:
    """From a file's size and both of its ends, since it may be huge. None if `--data` names no local file."""
    if path is not None and os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            size, digest = os.path.getsize(path), hashlib.sha256(file.read(_SAMPLE_BYTES))
            file.seek(max(size - _SAMPLE_BYTES, 0))
            digest.update(file.read())
            return f"{size:,} bytes, {digest.hexdigest()[:12]}"
    return None


def differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    if isinstance(old, list) and isinstance(new, list):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key), new.get(key), f"{path}.{key}" if path else str(key))
    elif old != new:
        before, after = ("not set" if x is None else json.dumps(x, ensure_ascii=False) for x in (old, new))
        yield f"{path}: {before} -> {after}"


def show_rates(before: Mapping[str, float | None], after: Mapping[str, float]) -> None:
    for name, rate in after.items():
        if name.endswith("/learning_rate"):
            old = before.get(name)
            say(f"{name}: {'unknown' if old is None else format(old, 'g')} before, {rate:g} now")
