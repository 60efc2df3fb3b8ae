"""Records a JAX trace of some of a run's steps."""

import contextlib
import tempfile
import warnings
from pathlib import Path
from typing import Self

import jax

from learners.checkpoint.storage.filesystems import Files
from learners.training.console import say

_NO_MARK = contextlib.nullcontext()


class Profiler:
    """Traces the steps after `start`, up to `stop`, into the workdir's `profile` folder. Each host writes its own."""

    def __init__(self, workdir: Files, window: tuple[int, int] | None) -> None:
        self._workdir = workdir
        self._window = range(*window) if window else range(0)
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        """Where JAX writes, while a trace is under way. The workdir may be a bucket."""
        self._has_traced = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._folder:
            self.switch()
        if self._window and not self._has_traced:
            say(f"--profile: this run took none of the steps {self._window.start + 1} to {self._window.stop}.")

    def switches_at(self, step: int) -> bool:
        """Returns whether the trace starts or stops after this step."""
        should_trace = step in self._window
        is_tracing = self._folder is not None
        return should_trace != is_tracing

    def switch(self) -> None:
        """Starts the trace, or stops it."""
        if self._folder is None:
            self._start()
        else:
            self._stop(self._folder)

    def _start(self) -> None:
        folder = tempfile.TemporaryDirectory(prefix="learners-")
        try:
            jax.profiler.start_trace(folder.name)
        except RuntimeError as error:  # another trace is under way, which is no reason to end the run
            folder.cleanup()
            self._window = range(0)
            warnings.warn(f"The profile could not be started: {error}", RuntimeWarning, stacklevel=1)
            return
        self._folder = folder
        self._has_traced = True

    def _stop(self, folder: tempfile.TemporaryDirectory[str]) -> None:
        with folder as name:
            self._folder = None
            try:
                jax.profiler.stop_trace()
                self._copy_to_workdir(Path(name))
            except OSError as error:
                warnings.warn(f"The profile could not be written: {error}", RuntimeWarning, stacklevel=1)

    def _copy_to_workdir(self, folder: Path) -> None:
        for path in folder.rglob("*"):
            if path.is_file():
                self._workdir.write(f"profile/{path.relative_to(folder)}", path.read_bytes())
        say(f"The profile is in {self._workdir.path('profile')}.")

    def marking(self, step: int) -> contextlib.AbstractContextManager[object]:
        """Returns a context that marks this step in the trace, if a trace is under way."""
        return jax.profiler.StepTraceAnnotation("train", step_num=step) if self._folder else _NO_MARK
