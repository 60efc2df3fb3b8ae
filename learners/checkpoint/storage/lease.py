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
from typing import NamedTuple, Self

import psutil

from learners.checkpoint.storage.files import UNFINISHED, Files, json_object
from learners.errors import CheckpointError

HEARTBEAT_SECONDS = 10.0
SILENCE_SECONDS = 45.0
"""A writer on another machine whose file stays the same for this long is taken for dead. No clocks are compared."""

_NAME = re.compile(rf"\.writer-(?P<machine>\w+)-(?P<pid>\d+)-(?P<started>\d+)-\w+({re.escape(UNFINISHED)})?")


class _Process(NamedTuple):
    machine: str
    pid: int
    started: int
    """Tells it from a later process with the same id."""

    @classmethod
    def local(cls, pid: int) -> Self | None:
        """None if there is no such process on this machine."""
        try:
            process = psutil.Process(pid)
            if process.status() == psutil.STATUS_ZOMBIE:
                return None
            # Counted from the boot, so that setting the clock does not change it.
            return cls(_machine(), pid, round(process.create_time() - psutil.boot_time()))
        except psutil.NoSuchProcess:
            return None


@functools.cache
def _machine() -> str:
    """The same for processes that can see each other's ids, which those in two containers cannot."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text(), os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


class Lease:
    """The right to change a directory. The leases of one process do not exclude each other."""

    def __init__(self, files: Files) -> None:
        self._files, self._token = files, secrets.token_hex(4)
        self._heartbeat: tuple[threading.Thread, threading.Event] | None = None

    @property
    def is_held(self) -> bool:
        return self._heartbeat is not None

    def acquire(self, briefly: bool = False) -> None:
        """Raises if another process writes here. Calling it again checks that none has taken over.

        A reader that sets a damaged step aside asks `briefly`. It waits for nobody, and a writer waits for it.
        """
        own = f".writer-{_machine()}-{os.getpid()}-{_own_start(os.getpid())}-{self._token}"
        names = self._files.entries()
        for name in _of_others(names):
            self._wait_until_stopped(name, wait=not briefly)
            self._files.delete(name)
        if own not in names:
            self._files.write(own, _content(self._files, briefly))
            # Of two processes that start together, the later one to list sees the other.
            rivals = _of_others(self._files.entries())
            if rivals:
                self._files.delete(own)
                raise self._refusal(rivals[0])
        if self._heartbeat is None:
            stop = threading.Event()
            beat = functools.partial(_beat, self._files, own, briefly, stop)
            thread = threading.Thread(target=beat, name="learners-lease", daemon=True)
            thread.start()
            self._heartbeat = thread, stop
            weakref.finalize(self, stop.set)

    def release(self) -> None:
        if self._heartbeat is not None:
            thread, stop = self._heartbeat
            stop.set()
            thread.join()
            self._heartbeat = None

    def _wait_until_stopped(self, name: str, wait: bool) -> None:
        """Returns once the process behind a lease file is known to have stopped writing here."""
        holder, content = _holder(name), self._files.read(name)
        is_brief = _fields(content).get("briefly")
        if holder.machine == _machine():
            running = _Process.local(holder.pid)
            if running is None or abs(running.started - holder.started) > 1:
                return
            # A file that names another directory may have been copied here.
            if _fields(content).get("directory") == self._files.identity and not is_brief:
                raise self._refusal(name)
        # Only the pauses count as silence. While a read is slow, or this process stalls, the holder may be writing.
        pause, silence = HEARTBEAT_SECONDS / 10, 0.0
        while content is not None and silence < SILENCE_SECONDS:
            if not wait:
                raise self._refusal(name)
            time.sleep(pause)
            before, content = content, self._files.read(name)
            if content in (None, before):
                silence += pause
            elif is_brief:
                silence = 0.0
            else:
                raise self._refusal(name)

    def _refusal(self, name: str) -> CheckpointError:
        host = _fields(self._files.read(name)).get("host", "another host")
        return CheckpointError(
            f"Another run is writing to {self._files.root}: process {_holder(name).pid} on {host}. "
            "Stop it, or choose another directory."
        )


@functools.cache
def _own_start(pid: int) -> int:
    process = _Process.local(pid)
    assert process is not None
    return process.started


def _holder(name: str) -> _Process:
    match = _NAME.fullmatch(name)
    assert match is not None
    return _Process(match["machine"], int(match["pid"]), int(match["started"]))


def _of_others(names: list[str]) -> list[str]:
    own = _Process(_machine(), os.getpid(), _own_start(os.getpid()))
    return [name for name in names if _NAME.fullmatch(name) and _holder(name) != own]


def _content(files: Files, briefly: bool) -> bytes:
    fields = {"host": socket.gethostname(), "directory": files.identity, "briefly": briefly, "time": time.time()}
    return json.dumps(fields).encode()


def _fields(content: bytes | None) -> dict[str, object]:
    return json_object(content) or {}


def _beat(files: Files, name: str, briefly: bool, stop: threading.Event) -> None:
    """A failure here is not fatal: the lease is checked before each change to the directory."""
    while not stop.wait(HEARTBEAT_SECONDS):
        with contextlib.suppress(OSError):
            if files.read(name) is not None:  # or else another process has taken over
                files.write(name, _content(files, briefly))
    with contextlib.suppress(OSError):
        files.delete(name)
