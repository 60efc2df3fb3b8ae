"""One writer at a time. A bucket has no locks, so a writer keeps a file that it rewrites to show that it is alive."""

import contextlib
import functools
import hashlib
import json
import os
import re
import secrets
import socket
import threading
import time
import weakref
from pathlib import Path

import psutil

from learners.checkpoint.storage.filesystems import UNFINISHED, Files, json_object
from learners.errors import CheckpointError

HEARTBEAT_SECONDS = 10.0
SILENCE_SECONDS = 45.0
"""A writer on another machine whose file stays the same for this long is taken for dead. No clocks are compared."""

_NAME = re.compile(
    rf"(?P<process>\.writer-(?P<machine>\w+)-(?P<pid>\d+)-(?P<started>\d+))-\w+({re.escape(UNFINISHED)})?"
)


class Lease:
    """The right to change a directory. The leases of one process do not exclude each other."""

    def __init__(self, files: Files) -> None:
        self._files, self._name = files, f"{_prefix(os.getpid())}-{secrets.token_hex(4)}"
        self._heartbeat: tuple[threading.Thread, threading.Event] | None = None

    @property
    def is_held(self) -> bool:
        return self._heartbeat is not None

    def acquire(self, briefly: bool = False) -> None:
        """Raises if another process writes here. Calling it again checks that none has taken over.

        A reader that sets a damaged step aside asks `briefly`. It waits for nobody, and a writer waits for it.
        """
        names = self._files.entries()
        for rival in self._rivals(names):
            if self._is_writing(rival, may_watch=not briefly):
                raise self._refusal(rival)
            self._files.delete(rival[0])
        if self._name not in names:
            if self.is_held and names:  # if there are none, the directory was deleted, and nothing can be lost
                raise CheckpointError(
                    f"Another run took over {self._files.root} while this one was silent, or this one's lease file was "
                    "deleted. Start again from the newest step, or choose another directory."
                )
            _sign(self._files, self._name, briefly)
            # Of two processes that start together, the later one to list sees the other.
            for rival in self._rivals(self._files.entries()):
                self._files.delete(self._name)
                raise self._refusal(rival)
        if self._heartbeat is None:
            stop = threading.Event()
            thread = threading.Thread(target=_beat, args=(self._files, self._name, briefly, stop), daemon=True)
            thread.start()
            self._heartbeat = thread, stop
            weakref.finalize(self, stop.set)

    def release(self) -> None:
        if self._heartbeat is not None:
            thread, stop = self._heartbeat
            stop.set()
            thread.join()
            self._heartbeat = None

    def _rivals(self, names: list[str]) -> list[re.Match[str]]:
        own = self._name.rpartition("-")[0]
        return [lease for lease in map(_NAME.fullmatch, names) if lease and lease["process"] != own]

    def _is_writing(self, rival: re.Match[str], may_watch: bool) -> bool:
        """Only on its own machine can that be seen at once."""
        if rival["machine"] == _machine():
            started = _started(int(rival["pid"]))
            if started is None or abs(started - int(rival["started"])) > 1:
                return False
            fields = json_object(self._files.read(rival[0])) or {}
            # A file that names another directory may have been copied here.
            if fields.get("directory") == self._files.identity and not fields.get("briefly"):
                return True
        return not may_watch or self._shows_life(rival[0])

    def _shows_life(self, name: str) -> bool:
        """Only the pauses count as silence. While a read is slow, or this process stalls, the holder may be writing."""
        content, pause, silence = self._files.read(name), HEARTBEAT_SECONDS / 10, 0.0
        is_brief = (json_object(content) or {}).get("briefly")
        while content is not None and silence < SILENCE_SECONDS:
            time.sleep(pause)
            before, content = content, self._files.read(name)
            if content not in (None, before) and not is_brief:
                return True
            silence = silence + pause if content == before else 0.0
        return False

    def _refusal(self, rival: re.Match[str]) -> CheckpointError:
        host = (json_object(self._files.read(rival[0])) or {}).get("host", "another host")
        return CheckpointError(
            f"Another run is writing to {self._files.root}: process {rival['pid']} on {host}. "
            "Stop it, or choose another directory."
        )


@functools.cache
def _machine() -> str:
    """The same for processes that can see each other's ids, which those in two containers cannot."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _started(pid: int) -> int | None:
    """Tells a running process from a later one with its id. Counted from the boot, so setting the clock is harmless."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return round(process.create_time() - psutil.boot_time())
    return None


@functools.cache
def _prefix(pid: int) -> str:
    return f".writer-{_machine()}-{pid}-{_started(pid)}"


def _sign(files: Files, name: str, briefly: bool) -> None:
    fields = {"host": socket.gethostname(), "directory": files.identity, "briefly": briefly, "time": time.time()}
    files.write(name, json.dumps(fields).encode())


def _beat(files: Files, name: str, briefly: bool, stop: threading.Event) -> None:
    """A failure here is not fatal: the lease is checked before each change to the directory."""
    while not stop.wait(HEARTBEAT_SECONDS):
        with contextlib.suppress(OSError):
            if files.read(name) is not None:  # or else another process has taken over
                _sign(files, name, briefly)
    with contextlib.suppress(OSError):
        files.delete(name)
