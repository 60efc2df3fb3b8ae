"""Shows a run's messages and progress in a terminal or a notebook. Only process 0 shows anything."""

import time
from collections.abc import Mapping
from typing import Any, Self

import jax
from rich import progress
from rich.console import Console

from learners.errors import printable
from learners.reports import render

_REFRESH_SECONDS = 0.5


def say(*lines: object) -> None:
    if jax.process_index() == 0:
        print(*map(printable, lines), sep="\n", flush=True)


class ProgressBar:
    """A bar with the count of updates, the time that is left, and the last logged loss and speed."""

    def __init__(self, updates: int, total: int) -> None:
        console = Console()
        columns = (
            progress.BarColumn(bar_width=None),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            "{task.description}",
        )
        is_shown = jax.process_index() == 0
        # In a notebook, Rich would need ipywidgets to redraw the bar. IPython can do that by itself.
        self._is_in_notebook = is_shown and console.is_jupyter
        is_live = is_shown and not console.is_jupyter
        self._progress = progress.Progress(*columns, console=console, auto_refresh=False, disable=not is_live)
        self._task = self._progress.add_task("", total=total, completed=updates)
        self._display: Any = None
        self._updates = updates
        self._line: Mapping[str, float] = {}
        self._next_refresh = 0.0

    def __enter__(self) -> Self:
        if self._is_in_notebook:
            from IPython.display import display

            self._display = display(self._progress, display_id=True)
        self._progress.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._refresh()
        if not self._progress.disable:
            self._progress.stop()

    def show(self, updates: int, line: Mapping[str, float]) -> None:
        """Notes how far the run is, and its newest line of `metrics.jsonl` if there is one."""
        self._updates = updates
        self._line = line or self._line
        if time.monotonic() >= self._next_refresh:
            self._refresh()

    def _refresh(self) -> None:
        description = _describe(self._line) if self._line else ""
        self._progress.update(self._task, completed=self._updates, description=description, refresh=True)
        if self._display:
            self._display.update(self._progress)
        self._next_refresh = time.monotonic() + _REFRESH_SECONDS


def _describe(line: Mapping[str, float]) -> str:
    data_share = line["data_wait_seconds"] / line["step_seconds"]
    parts = [f"loss {line['loss']:.4f}", f"{line['examples_per_second']:,.1f} examples/s", f"data {data_share:.0%}"]
    if "peak_memory_bytes" in line:
        parts.append(f"peak {render.size(line['peak_memory_bytes'])}")
    return ", ".join(parts)
