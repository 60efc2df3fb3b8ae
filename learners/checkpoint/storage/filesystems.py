"""A directory whose folders appear and disappear whole, on a disk or in a bucket.

A failure to reach the files is always an OSError. It never passes for a file that is missing, or an empty folder.
"""

import contextlib
import itertools
import json
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

import fsspec

from learners.errors import CheckpointError

Directory = str | os.PathLike[str]

UNFINISHED = ".learners-tmp"
"""Ends the name of what we have begun to write or to remove, and so proves that it is ours."""
COMMIT_FILE = "commit_success.txt"
ORBAX_METADATA = "_CHECKPOINT_METADATA"
ORBAX_UNFINISHED = ".orbax-checkpoint-tmp"
_ITEMS = ("arrays", "manifest")
_OUR_ENTRIES = (*_ITEMS, *(item + ORBAX_UNFINISHED for item in _ITEMS), COMMIT_FILE, ORBAX_METADATA)


class _Root:
    """All names are relative to `root`."""

    root: str

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    @property
    def identity(self) -> str:
        """The same for every path to this directory."""
        return self.root if "://" in self.root else os.path.realpath(self.root)


class Disk(_Root):
    """A folder is written under another name, and appears by one rename."""

    def __init__(self, root: str) -> None:
        self.root, self._link = root, ""

    def path_for_orbax(self, name: str) -> str:
        """A path without the characters that Orbax and TensorStore take for patterns or separators."""
        if re.fullmatch(r"[\w./ =,+@-]*", self.root):
            return self.path(name)
        if not os.path.islink(self._link):  # on a long run, the temporary folder may have been cleaned
            folder = tempfile.mkdtemp(prefix="learners-")
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            self._link = os.path.join(folder, "link")
            os.symlink(self.root, self._link)
        return f"{self._link}/{name}"

    def entries(self, folder: str = "") -> list[str]:
        """The sorted names in a folder, and none if there is no such folder."""
        try:
            return sorted(os.listdir(self.path(folder)))
        except FileNotFoundError:
            self.check_link(folder)
            return []
        except NotADirectoryError:
            if not folder:
                raise
            return []

    def finished(self) -> list[str]:
        """The entries of the root, less those that we are writing or removing."""
        return [name for name in self.entries() if UNFINISHED not in name]

    def is_committed(self, folder: str) -> bool:
        """Whether Orbax has finished writing it."""
        return True

    def is_link(self, name: str) -> bool:
        return os.path.islink(self.path(name))

    def check_link(self, name: str) -> None:
        """Raises for a link that leads nowhere. What it stood for may be on a disk that is not mounted."""
        path = self.path(name).rstrip("/")
        if os.path.islink(path) and not os.path.exists(path):
            raise CheckpointError(
                f"{path} is a link to {os.readlink(path)}, which is not there. Bring that back, or delete the link."
            )

    def is_vacant(self, name: str) -> bool:
        """Whether a folder can be written under this name without touching anything."""
        return not self.entries(name) and self.read(name) is None

    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""
        try:
            return Path(self.path(name)).read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def write(self, name: str, data: bytes) -> None:
        """A reader sees the old content or the new one, and never a part."""
        path = self.path(name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        try:
            with open(path + UNFINISHED, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            self.delete(name + UNFINISHED)  # on a full disk, it would take the last room
            raise
        _rename(path + UNFINISHED, path)

    def delete(self, name: str) -> None:
        Path(self.path(name)).unlink(missing_ok=True)

    def replace(self, name: str, target: str) -> None:
        """Renames a file, over any that has the new name."""
        self.move(name, target)

    def begin(self, folder: str) -> str:
        """Returns the name to write under, until `commit`."""
        return folder + UNFINISHED

    def commit(self, folder: str) -> None:
        self.move(folder + UNFINISHED, folder)

    def move(self, folder: str, target: str) -> None:
        _rename(self.path(folder), self.path(target))

    def remove(self, folder: str) -> None:
        """Removes a folder of ours, but for any files that others have put into it."""
        self.move(folder, folder + UNFINISHED)
        self._clear(folder + UNFINISHED)

    def sweep(self) -> None:
        """Removes what a killed or failed writer left unfinished."""
        for name in self.entries():
            if name.endswith(UNFINISHED + ORBAX_UNFINISHED):
                shutil.rmtree(self.path(name))
            elif name.endswith(UNFINISHED) and os.path.isdir(self.path(name)):
                self._clear(name)

    def _clear(self, unfinished: str) -> None:
        path = Path(self.path(unfinished))
        for entry in (path / name for name in _OUR_ENTRIES):
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink(missing_ok=True)
        if self.entries(unfinished):
            self.move(unfinished, unfinished.removesuffix(UNFINISHED))
        else:
            path.rmdir()

    def fingerprint(self, folder: str) -> list[tuple[str, object]]:
        """Changes if any file in the folder does."""
        stats = {str(path): path.stat() for path in sorted(Path(self.path(folder)).rglob("*"))}
        return [(name, (stat.st_size, stat.st_mtime_ns)) for name, stat in stats.items()]


def _rename(source: str, target: str) -> None:
    """Waits for the disk, so that a power cut cannot undo this and keep a later deletion."""
    os.replace(source, target)
    with contextlib.suppress(OSError):  # not every file system can sync a folder
        descriptor = os.open(os.path.dirname(target), os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Bucket(_Root):
    """`Disk`'s methods. A folder cannot be renamed, so it is written in place, and does not count beside a marker."""

    def __init__(self, root: str) -> None:
        self.root = root
        with _as_os_errors():
            # A cached listing would hide other processes' steps for good.
            self._system = fsspec.filesystem(root.partition("://")[0], use_listings_cache=False)

    def path_for_orbax(self, name: str) -> str:
        return self.path(name)

    def entries(self, folder: str = "") -> list[str]:
        path = self.path(folder).rstrip("/")
        prefix = path.partition("://")[2] + "/"
        with contextlib.suppress(FileNotFoundError), _as_os_errors():
            found = [name for name in self._system.ls(path, detail=False) if name.startswith(prefix)]
            return sorted({name.removeprefix(prefix).strip("/") for name in found} - {""})
        return []

    def finished(self) -> list[str]:
        names = set(self.entries())
        return sorted(name for name in names if not name.endswith(UNFINISHED) and name + UNFINISHED not in names)

    def is_committed(self, folder: str) -> bool:
        return self.read(f"{folder}/{COMMIT_FILE}") is not None

    def is_link(self, name: str) -> bool:
        return False

    def check_link(self, name: str) -> None:
        pass

    def is_vacant(self, name: str) -> bool:
        """With a hierarchical namespace, folders outlast their files."""
        return not self.fingerprint(name)

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), _as_os_errors():
            return bytes(self._system.cat_file(self.path(name)))
        return None

    def write(self, name: str, data: bytes) -> None:
        with _as_os_errors():
            self._system.pipe_file(self.path(name), data)

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), _as_os_errors():
            self._system.rm_file(self.path(name))

    def replace(self, name: str, target: str) -> None:
        self._copy([self.path(name)], [self.path(target)])
        self.delete(name)

    def _copy(self, sources: list[str], targets: list[str]) -> None:
        with _as_os_errors():
            try:
                self._system.copy(sources, targets, on_error="raise")
            except NotImplementedError:  # a zonal bucket cannot copy, so the bytes pass through this host
                for source, target in zip(sources, targets, strict=True):
                    with self._system.open(source, "rb") as reader, self._system.open(target, "wb") as writer:
                        shutil.copyfileobj(reader, writer)

    def begin(self, folder: str) -> str:
        self.write(folder + UNFINISHED, b"The folder of this name is being written or removed.\n")
        return folder

    def commit(self, folder: str) -> None:
        self.delete(folder + UNFINISHED)

    def move(self, folder: str, target: str) -> None:
        self.begin(target)
        names = [name for name, _ in self.fingerprint(folder)]
        sources = [self.path(name) for name in names]
        self._copy(sources, [self.path(target + name.removeprefix(folder)) for name in names])
        self.commit(target)
        self.begin(folder)
        with _as_os_errors():
            self._system.rm(sources)
        self._end_removal(folder)

    def remove(self, folder: str) -> None:
        self.begin(folder)
        self._clear(folder)

    def sweep(self) -> None:
        for name in self.entries():
            if name.endswith(UNFINISHED):
                self._clear(name.removesuffix(UNFINISHED))

    def _clear(self, folder: str) -> None:
        names = [name for name, _ in self.fingerprint(folder)]
        paths = [self.path(name) for name in names if name.removeprefix(f"{folder}/").split("/")[0] in _OUR_ENTRIES]
        if paths:
            with _as_os_errors():
                self._system.rm(paths)
        self._end_removal(folder)

    def _end_removal(self, folder: str) -> None:
        if self.entries(folder) and self.is_vacant(folder):
            with contextlib.suppress(OSError), _as_os_errors():  # empty folders only lengthen the listings
                self._system.rm(self.path(folder), recursive=True)
        self.delete(folder + UNFINISHED)

    def fingerprint(self, folder: str) -> list[tuple[str, object]]:
        prefix = self.root.partition("://")[2] + "/"
        with _as_os_errors():
            found = self._system.find(self.path(folder), detail=True)
        files = sorted((name, x) for name, x in found.items() if not name.endswith("/"))  # those stand for folders
        return [(name.removeprefix(prefix), (x["size"], x.get("generation"))) for name, x in files]


Files = Disk | Bucket


def unused_name(files: Files, name: str, suffix: str = "") -> str:
    """`name`, or else `name.1`, `name.2` and so on."""
    taken = files.entries()
    stems = itertools.chain([name], (f"{name}.{number}" for number in itertools.count(1)))
    return next(stem + suffix for stem in stems if stem + suffix not in taken)


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    """gcsfs and the libraries under it have exceptions of their own."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(str(error) or type(error).__name__) from error


def json_object(data: bytes | None) -> dict[str, object] | None:
    """None for a file that is missing, or holds anything else."""
    try:
        value = json.loads(data or b"")
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def resolve(directory: Directory) -> str:
    """A URL, or an absolute path."""
    if not isinstance(directory, str | os.PathLike):
        raise CheckpointError(f"`directory` must be a path or a gs:// URL; got {directory!r}.")
    text = os.fspath(directory)
    scheme, is_url, rest = text.partition("://")
    if not is_url:
        return os.path.abspath(os.path.expanduser(text))
    if scheme != "gs" or not rest.strip("/"):
        raise CheckpointError(
            f"{text} is neither a local path nor one in Cloud Storage, such as gs://bucket/run. "
            "Mount other storage, or copy to and from it."
        )
    if re.search(r"[*?#\\\[\]]", rest):
        raise CheckpointError(f"Orbax cannot use {text}: a path in a bucket must have none of * ? # [ ] \\.")
    return f"{scheme}://{'/'.join(filter(None, rest.split('/')))}"


def open_directory(directory: Directory) -> Files:
    root = resolve(directory)
    return Bucket(root) if "://" in root else Disk(root)
