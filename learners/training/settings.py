"""Collects a run's settings, and compares them with those of the run that saved a step.

The *settings* are what decides a run's course besides its config: the task, seed, batch size, data and inputs.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from learners.checkpoint.storage import hosts
from learners.jobs.job import Job
from learners.training.console import say
from learners.training.data import Changes
from learners.training.options import Options

Settings = dict[str, Any]

DATA_FILES = "data files"

_SAMPLE_BYTES = 2**24


def settings_of(job: Job, options: Options) -> Settings:
    settings: Settings = {
        "task": job.task.name,
        "seed": options.seed,
        "batch size": job.task.batch_size,
        "data": options.data,
    }
    settings |= {f"input {name}": value for name, value in job.inputs.items()}
    settings["data content"] = hosts.on_process_0(lambda: _sampled_digest(options.data))
    settings[DATA_FILES] = hosts.on_process_0(lambda: _listing_digest(options.data))
    return settings


def _sampled_digest(path: str | None) -> str | None:
    """Describes a file by its size and both of its ends, since it may be huge. None if it is no local file."""
    if path is None or not os.path.isfile(path):
        return None
    with contextlib.suppress(OSError), open(path, "rb") as file:
        size = os.path.getsize(path)
        digest = hashlib.sha256(file.read(_SAMPLE_BYTES))
        file.seek(max(size - _SAMPLE_BYTES, 0))
        digest.update(file.read())
        return f"{size:,} bytes, {digest.hexdigest()[:12]}"
    return None


def _listing_digest(path: str | None) -> str | None:
    """Describes a folder by the names in it. None if it is no local folder."""
    if path is None:
        return None
    with contextlib.suppress(OSError):
        names = sorted(name for name in os.listdir(path) if not name.startswith("."))
        digest = hashlib.sha256(json.dumps(names).encode())
        return f"{len(names):,} names, {digest.hexdigest()[:12]}"
    return None


def comparable(stored: Settings | None, current: Settings) -> Settings:
    """Returns a step's settings, with the current ones in place of those that either side does not know."""
    if stored is None:
        return current
    unknown = (name for name in ("task", DATA_FILES) if stored.get(name) is None or current[name] is None)
    return stored | {name: current[name] for name in unknown}


def changes_of_data(old: Settings, new: Settings) -> Changes:
    # A file that has only been moved holds the same data.
    data = "data content" if old.get("data content") and new["data content"] else "data"
    has_other_data = any(old[name] != new[name] for name in ("task", data))
    return Changes(has_other_data, old["batch size"])


def differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    """Yields a line for each place at which two pieces of JSON data differ."""
    if isinstance(old, list) and isinstance(new, list):
        old = dict(enumerate(old))
        new = dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key), new.get(key), f"{path}.{key}" if path else str(key))
    elif old != new:
        yield f"{path}: {_spell(old)} -> {_spell(new)}"


def _spell(value: Any) -> str:
    return "not set" if value is None else json.dumps(value, ensure_ascii=False)


def show_rates(before: Mapping[str, float | None], after: Mapping[str, float]) -> None:
    for name, rate in after.items():
        if name.endswith("/learning_rate"):
            old_rate = before.get(name)
            old_text = "unknown" if old_rate is None else f"{old_rate:g}"
            say(f"{name}: {old_text} before, {rate:g} now")
