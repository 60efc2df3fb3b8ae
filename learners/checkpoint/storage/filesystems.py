"""A directory whose folders appear and disappear whole, on a disk or in a bucket.

A folder is written between `begin` and `commit`, and `finished` does not list it until then. If a writer is killed on
the way, or during a `remove`, the next `sweep` clears up. `Disk` and `Bucket` have the same methods.

A failure to reach the files is always an OSError. It never passes for a file that is missing, or an empty folder.
"""

import contextlib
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
"""The suffix of anything that we have begun to write or to remove. It also proves that the entry is ours."""
COMMIT_FILE = "commit_success.txt"
ORBAX_METADATA = "_CHECKPOINT_METADATA"
ORBAX_UNFINISHED = ".orbax-checkpoint-tmp"
_OUR_ENTRIES = (
    "arrays",
    "manifest",
    "arrays" + ORBAX_UNFINISHED,
    "manifest" + ORBAX_UNFINISHED,
    COMMIT_FILE,
    ORBAX_METADATA,
)
"""What a Checkpointer puts into a folder. A removal deletes nothing else."""


class _Root:
    """A directory. All names that its methods take are relative to `root`."""

    root: str

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    @property
    def identity(self) -> str:
        """A name that is the same for every path to this directory."""
        return self.root if "://" in self.root else os.path.realpath(self.root)


class Disk(_Root):
    """A directory on a file system. A folder is written under another name, and appears by one rename."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._link_to_root = ""

    def path_for_orbax(self, name: str) -> str:
        """Returns a path without the characters that Orbax and TensorStore take for patterns or separators.

        If the root has any such character, the path leads through a symbolic link in a temporary folder.
        """
        if re.fullmatch(r"[\w./ =,+@-]*", self.root):
            return self.path(name)
        if not os.path.islink(self._link_to_root):  # on a long run, the temporary folder may have been cleaned
            folder = tempfile.mkdtemp(prefix="learners-")
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            self._link_to_root = os.path.join(folder, "link")
            os.symlink(self.root, self._link_to_root)
        return f"{self._link_to_root}/{name}"

    def entries(self, folder: str = "") -> list[str]:
        """Returns the sorted names in a folder, or an empty list if there is no such folder."""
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
        """Returns the entries of the root, without those that we are writing or removing."""
        return [name for name in self.entries() if UNFINISHED not in name]

    def is_committed(self, folder: str) -> bool:
        """Returns whether Orbax has finished writing a folder. On a disk, a folder gets its name only then."""
        return True

    def is_link(self, name: str) -> bool:
        return os.path.islink(self.path(name))

    def check_link(self, name: str) -> None:
        """Raises for a symbolic link that leads nowhere. Its target may be on a disk that is not mounted."""
        path = self.path(name).rstrip("/")
        if os.path.islink(path) and not os.path.exists(path):
            raise CheckpointError(
                f"{path} is a link to {os.readlink(path)}, which is not there. Bring that back, or delete the link."
            )

    def is_vacant(self, name: str) -> bool:
        """Returns whether a folder can be written under this name without touching anything."""
        return not self.entries(name) and self.read(name) is None

    def read(self, name: str) -> bytes | None:
        """Returns a file's content, or None if there is no such file."""
        try:
            return Path(self.path(name)).read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def write(self, name: str, data: bytes) -> None:
        """Writes a file so that a reader sees the old content or the new one, and never a part."""
        path = self.path(name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        try:
            with open(path + UNFINISHED, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            self.delete(name + UNFINISHED)  # on a full disk, the partial file would take the last room
            raise
        _rename_and_sync(path + UNFINISHED, path)

    def delete(self, name: str) -> None:
        """Deletes a file, if it exists."""
        Path(self.path(name)).unlink(missing_ok=True)

    def replace(self, name: str, target: str) -> None:
        """Renames a file, over any file that has the new name."""
        self.move(name, target)

    def begin(self, folder: str) -> str:
        """Returns the name under which to write a folder, until `commit`."""
        return folder + UNFINISHED

    def commit(self, folder: str) -> None:
        """Makes a folder that was begun appear under its own name."""
        self.move(folder + UNFINISHED, folder)

    def move(self, folder: str, target: str) -> None:
        _rename_and_sync(self.path(folder), self.path(target))

    def remove(self, folder: str) -> None:
        """Removes a folder of ours, except for any files that others have put into it."""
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
        """Deletes our entries in an unfinished folder. If others remain, the folder gets its name back."""
        path = Path(self.path(unfinished))
        for name in _OUR_ENTRIES:
            entry = path / name
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink(missing_ok=True)
        if self.entries(unfinished):
            self.move(unfinished, unfinished.removesuffix(UNFINISHED))
        else:
            path.rmdir()

    def fingerprint(self, folder: str) -> list[tuple[str, object]]:
        """Returns the path of everything below a folder, each with a value that changes if the file does."""
        fingerprint: list[tuple[str, object]] = []
        for path in sorted(Path(self.path(folder)).rglob("*")):
            stat = path.stat()
            fingerprint.append((str(path), (stat.st_size, stat.st_mtime_ns)))
        return fingerprint


def _rename_and_sync(source: str, target: str) -> None:
    """Renames, and waits for the disk, so that a power cut cannot undo the rename and keep a later deletion."""
    os.replace(source, target)
    with contextlib.suppress(OSError):  # not every file system can sync a folder
        descriptor = os.open(os.path.dirname(target), os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Bucket(_Root):
    """A directory in Cloud Storage. The methods do what those of `Disk` do.

    A folder cannot be renamed here, so it is written and removed in place. Meanwhile a *marker* lies beside it: a file
    with the folder's name and the suffix `UNFINISHED`. A folder with a marker does not count as finished.
    """

    def __init__(self, root: str) -> None:
        self.root = root
        scheme = root.partition("://")[0]
        with _as_os_errors():
            # A cached listing would hide other processes' steps for good.
            self._filesystem = fsspec.filesystem(scheme, use_listings_cache=False)

    def path_for_orbax(self, name: str) -> str:
        return self.path(name)

    def entries(self, folder: str = "") -> list[str]:
        path = self.path(folder).rstrip("/")
        prefix = _without_scheme(path) + "/"
        with contextlib.suppress(FileNotFoundError), _as_os_errors():
            listed = self._filesystem.ls(path, detail=False)
            names = {name.removeprefix(prefix).strip("/") for name in listed if name.startswith(prefix)}
            return sorted(names - {""})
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
        # Only files count: with a hierarchical namespace, folders outlast their files.
        return not self._files_below(name)

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError), _as_os_errors():
            return bytes(self._filesystem.cat_file(self.path(name)))
        return None

    def write(self, name: str, data: bytes) -> None:
        with _as_os_errors():
            self._filesystem.pipe_file(self.path(name), data)

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError), _as_os_errors():
            self._filesystem.rm_file(self.path(name))

    def replace(self, name: str, target: str) -> None:
        self._copy([self.path(name)], [self.path(target)])
        self.delete(name)

    def _copy(self, sources: list[str], targets: list[str]) -> None:
        with _as_os_errors():
            try:
                self._filesystem.copy(sources, targets, on_error="raise")
            except NotImplementedError:  # a zonal bucket cannot copy, so the bytes pass through this host
                for source, target in zip(sources, targets, strict=True):
                    with self._filesystem.open(source, "rb") as reader, self._filesystem.open(target, "wb") as writer:
                        shutil.copyfileobj(reader, writer)

    def begin(self, folder: str) -> str:
        self.write(folder + UNFINISHED, b"The folder of this name is being written or removed.\n")
        return folder

    def commit(self, folder: str) -> None:
        self.delete(folder + UNFINISHED)

    def move(self, folder: str, target: str) -> None:
        """Copies a folder, and removes the original only once the copy is committed."""
        self.begin(target)
        names = self._files_below(folder)
        source_paths = [self.path(name) for name in names]
        target_paths = [self.path(target + name.removeprefix(folder)) for name in names]
        self._copy(source_paths, target_paths)
        self.commit(target)

        self.begin(folder)
        with _as_os_errors():
            self._filesystem.rm(source_paths)
        self._end_removal(folder)

    def remove(self, folder: str) -> None:
        self.begin(folder)
        self._clear(folder)

    def sweep(self) -> None:
        for name in self.entries():
            if name.endswith(UNFINISHED):
                self._clear(name.removesuffix(UNFINISHED))

    def _clear(self, folder: str) -> None:
        """Deletes our entries in a folder that has a marker, and then the marker."""
        our_paths = []
        for name in self._files_below(folder):
            entry = name.removeprefix(f"{folder}/").split("/")[0]
            if entry in _OUR_ENTRIES:
                our_paths.append(self.path(name))
        if our_paths:
            with _as_os_errors():
                self._filesystem.rm(our_paths)
        self._end_removal(folder)

    def _end_removal(self, folder: str) -> None:
        """Deletes a folder if only empty folders are left in it, and then deletes its marker."""
        if self.entries(folder) and self.is_vacant(folder):
            with contextlib.suppress(OSError), _as_os_errors():  # empty folders only lengthen the listings
                self._filesystem.rm(self.path(folder), recursive=True)
        self.delete(folder + UNFINISHED)

    def _files_below(self, folder: str) -> list[str]:
        """Returns the names of the files at any depth below a folder, relative to the root."""
        return [name for name, _ in self.fingerprint(folder)]

    def fingerprint(self, folder: str) -> list[tuple[str, object]]:
        prefix = _without_scheme(self.root) + "/"
        with _as_os_errors():
            objects = self._filesystem.find(self.path(folder), detail=True)
        fingerprint: list[tuple[str, object]] = []
        for name in sorted(objects):
            if name.endswith("/"):  # such an object stands for a folder
                continue
            details = objects[name]
            version = details["size"], details.get("generation")
            fingerprint.append((name.removeprefix(prefix), version))
        return fingerprint


def _without_scheme(url: str) -> str:
    return url.partition("://")[2]


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    """Turns every error into an OSError, since gcsfs and the libraries under it have exceptions of their own."""
    try:
        yield
    except OSError:
        raise
    except Exception as error:
        raise OSError(str(error) or type(error).__name__) from error


Files = Disk | Bucket


def unused_name(files: Files, name: str, suffix: str = "") -> str:
    """Returns the first of `name`, `name.1`, `name.2` and so on that is free, each with the suffix at its end."""
    taken = files.entries()
    candidate = name + suffix
    number = 0
    while candidate in taken:
        number += 1
        candidate = f"{name}.{number}{suffix}"
    return candidate


def json_object(data: bytes | None) -> dict[str, object] | None:
    """Parses a file's content as a JSON object. Returns None if the file is missing, or holds anything else."""
    try:
        value = json.loads(data or b"")
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def resolve(directory: Directory) -> str:
    """Returns a directory as an absolute path or as a URL, and raises for one that cannot be used."""
    if not isinstance(directory, str | os.PathLike):
        raise CheckpointError(f"`directory` must be a path or a gs:// URL; got {directory!r}.")
    text = os.fspath(directory)
    if "://" not in text:
        return os.path.abspath(os.path.expanduser(text))

    scheme, _, path = text.partition("://")
    if scheme != "gs" or not path.strip("/"):
        raise CheckpointError(
            f"{text} is neither a local path nor one in Cloud Storage, such as gs://bucket/run. "
            "Mount other storage, or copy to and from it."
        )
    if re.search(r"[*?#\\\[\]]", path):
        raise CheckpointError(f"Orbax cannot use {text}: a path in a bucket must have none of * ? # [ ] \\.")
    parts = [part for part in path.split("/") if part]
    return f"{scheme}://{'/'.join(parts)}"


def open_directory(directory: Directory) -> Files:
    root = resolve(directory)
    return Bucket(root) if "://" in root else Disk(root)
