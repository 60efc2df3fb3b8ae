"""Folders of frozen weights that later steps may refer to.

All such steps are lost with the folder. So one is used again only if this process has written or read it, checksums
and all, and its files have not changed since.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from learners.checkpoint.manifest import Record
from learners.checkpoint.storage.files import Files


class _Sound(NamedTuple):
    folder: str
    names: dict[Record, str]
    """The name of each content in the folder."""
    fingerprint: object


_by_directory: dict[str, _Sound] = {}


def mark_sound(files: Files, records: Iterable[Record]) -> None:
    """Notes the shared ones among records that have just been written or read."""
    shared = [record for record in records if record.folder]
    folder = shared[0].folder if shared else None
    if folder:
        names = {record.content: record.array for record in shared}
        _by_directory[files.root] = _Sound(folder, names, files.fingerprint(folder))


def find(files: Files, records: Sequence[Record]) -> tuple[str, list[str]] | None:
    """A sound folder that holds all of these arrays, and their names in it."""
    known = _by_directory.get(files.root)
    if known is None or any(record.content not in known.names for record in records):
        return None
    if files.fingerprint(known.folder) != known.fingerprint:
        return None
    return known.folder, [known.names[record.content] for record in records]
