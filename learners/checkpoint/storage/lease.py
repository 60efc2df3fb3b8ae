"""Lets only one process at a time write to a directory.

A bucket has no locks, so a writer keeps a *lease file* in the directory, whose name identifies its process. A thread
rewrites that file at every *heartbeat* to show that the process is alive. The lease file of another process is a
*rival*. A live rival keeps this process from writing, and a dead one is deleted.
"""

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

_LEASE_NAME = re.compile(
    rf"(?P<process>\.writer-(?P<machine>\w+)-(?P<pid>\d+)-(?P<started>\d+))-\w+({re.escape(UNFINISHED)})?"
)
_Rival = re.Match[str]
"""The name of another process's lease file, as matched by `_LEASE_NAME`. Its `string` is the whole name."""


class Lease:
    """The right to change a directory. The leases of one process do not exclude each other."""

    def __init__(self, files: Files) -> None:
        self._files = files
        self._process = _process_name(os.getpid())
        self._name = f"{self._process}-{secrets.token_hex(4)}"
        self._heartbeat: tuple[threading.Thread, threading.Event] | None = None

    @property
    def is_held(self) -> bool:
        return self._heartbeat is not None

    def acquire(self, briefly: bool = False) -> None:
        """Takes the lease, or raises if another process writes here. A later call checks that none has taken over.

        Args:
            briefly: for a reader that sets a damaged step aside. Such a reader waits for nobody, and a writer waits
                for it.
        """
        names = self._files.entries()
        for rival in self._rivals(names):
            if self._is_writing(rival, may_wait=not briefly):
                raise self._refusal(rival)
            self._files.delete(rival.string)

        if self._name not in names:
            if self.is_held and names:  # if there are none, the directory was deleted, and nothing can be lost
                raise CheckpointError(
                    f"Another run took over {self._files.root} while this one was silent, or this one's lease file was "
                    "deleted. Start again from the newest step, or choose another directory."
                )
            self._create_file(briefly)

        if self._heartbeat is None:
            self._start_heartbeat(briefly)

    def release(self) -> None:
        """Stops the heartbeat, whose thread deletes the lease file as it ends."""
        if self._heartbeat is not None:
            thread, stop = self._heartbeat
            stop.set()
            thread.join()
            self._heartbeat = None

    def _create_file(self, briefly: bool) -> None:
        """Writes the lease file, and withdraws it if another process has written one in the meantime."""
        _write_lease_file(self._files, self._name, briefly)
        # Of two processes that start together, the later one to list sees the other.
        rivals = self._rivals(self._files.entries())
        if rivals:
            self._files.delete(self._name)
            raise self._refusal(rivals[0])

    def _start_heartbeat(self, briefly: bool) -> None:
        stop = threading.Event()
        thread = threading.Thread(target=_run_heartbeat, args=(self._files, self._name, briefly, stop), daemon=True)
        thread.start()
        self._heartbeat = thread, stop
        weakref.finalize(self, stop.set)

    def _rivals(self, names: list[str]) -> list[_Rival]:
        matches = [_LEASE_NAME.fullmatch(name) for name in names]
        return [match for match in matches if match and match["process"] != self._process]

    def _is_writing(self, rival: _Rival, may_wait: bool) -> bool:
        """Returns whether a rival's process still writes here. Only on its own machine can that be seen at once."""
        if rival["machine"] == _machine_id():
            start_time = _start_time(int(rival["pid"]))
            if start_time is None or abs(start_time - int(rival["started"])) > 1:
                return False
            fields = self._read_fields(rival)
            # A file that names another directory may have been copied here.
            if fields.get("directory") == self._files.identity and not fields.get("briefly"):
                return True
        if not may_wait:
            return True
        return self._watch_for_heartbeat(rival.string)

    def _watch_for_heartbeat(self, name: str) -> bool:
        """Returns True once a lease file changes, and False once it is gone or has been silent for too long.

        A brief lease is waited out, however often its file changes.
        """
        content = self._files.read(name)
        fields = json_object(content) or {}
        is_brief = fields.get("briefly")
        pause = HEARTBEAT_SECONDS / 10
        silence = 0.0
        while content is not None and silence < SILENCE_SECONDS:
            time.sleep(pause)
            previous_content = content
            content = self._files.read(name)
            if content == previous_content:
                # Only the pauses count. While a read is slow, or this process stalls, the holder may be writing.
                silence += pause
            elif content is not None and not is_brief:
                return True
            else:
                silence = 0.0
        return False

    def _read_fields(self, rival: _Rival) -> dict[str, object]:
        return json_object(self._files.read(rival.string)) or {}

    def _refusal(self, rival: _Rival) -> CheckpointError:
        host = self._read_fields(rival).get("host", "another host")
        return CheckpointError(
            f"Another run is writing to {self._files.root}: process {rival['pid']} on {host}. "
            "Stop it, or choose another directory."
        )


@functools.cache
def _machine_id() -> str:
    """Returns an id shared by the processes that can see each other's pids, which those in two containers cannot."""
    parts = [socket.gethostname()]
    with contextlib.suppress(OSError):
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
        pid_namespace = os.readlink("/proc/self/ns/pid")
        parts += [boot_id, pid_namespace]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def _start_time(pid: int) -> int | None:
    """Returns the second at which a process started, or None if it is not running.

    The time tells the process from a later one with the same pid. It counts from the boot, so setting the clock is
    harmless.
    """
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if process.status() != psutil.STATUS_ZOMBIE:
            return round(process.create_time() - psutil.boot_time())
    return None


@functools.cache
def _process_name(pid: int) -> str:
    """Returns how the names of all of a process's lease files begin."""
    return f".writer-{_machine_id()}-{pid}-{_start_time(pid)}"


def _write_lease_file(files: Files, name: str, briefly: bool) -> None:
    fields = {"host": socket.gethostname(), "directory": files.identity, "briefly": briefly, "time": time.time()}
    files.write(name, json.dumps(fields).encode())


def _run_heartbeat(files: Files, name: str, briefly: bool, stop: threading.Event) -> None:
    """Rewrites a lease file until `stop` is set, and then deletes the file.

    A failure here is not fatal: the lease is checked again before each commit.
    """
    while not stop.wait(HEARTBEAT_SECONDS):
        with contextlib.suppress(OSError):
            if files.read(name) is not None:  # if the file is gone, another process has taken over
                _write_lease_file(files, name, briefly)
    with contextlib.suppress(OSError):
        files.delete(name)
