"""A run's record: metrics.jsonl, TensorBoard events and a picture."""

import contextlib
import json
import math
import os
from collections.abc import Mapping
from typing import Any

from etils import epath

from learners.errors import MissingExtra, missing_extra


class Journal:
    """Forgets what was logged after `resumed_at`, since those steps are about to be taken again."""

    def __init__(self, workdir: epath.Path, resumed_at: int, tensorboard: bool) -> None:
        self._path = workdir / "metrics.jsonl"
        self._events: Any = _event_writer(workdir, resumed_at) if tensorboard else None
        workdir.mkdir(parents=True, exist_ok=True)
        self._records: list[dict[str, Any]] = []
        for line in self._path.read_text().splitlines() if self._path.exists() else ():
            with contextlib.suppress(ValueError, KeyError, TypeError):  # a kill may have cut the last line short
                record = json.loads(line)
                if record["step"] <= resumed_at:
                    self._records.append(record)
        scratch = workdir / "metrics.jsonl.tmp"
        scratch.write_text("".join(json.dumps(record) + "\n" for record in self._records))
        scratch.replace(self._path)

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        record = {"step": step} | {
            name: x if math.isfinite(x) else None for name, x in metrics.items()
        }  # JSON has no NaN
        self._records.append(record)
        with self._path.open("a") as file:
            file.write(json.dumps(record) + "\n")
        for name, value in metrics.items() if self._events else ():
            self._events.add_scalar(name, value, step)

    def close(self) -> None:
        if self._events:
            self._events.close()
        with contextlib.suppress(MissingExtra):
            from learners.reports import plots

            if self._records:
                with (self._path.parent / "metrics.png").open("wb") as file:
                    plots.run(self._records, file)


def _event_writer(workdir: epath.Path, resumed_at: int) -> Any:
    try:
        from tensorboardX import SummaryWriter
    except ImportError:
        raise missing_extra("--tensorboard", "tensorboard") from None
    return SummaryWriter(os.fspath(workdir / "tensorboard"), purge_step=resumed_at + 1)
