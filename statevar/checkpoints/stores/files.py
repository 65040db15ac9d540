"""Reading files and listing folders, which may be local or in a bucket."""

from __future__ import annotations

import re
import stat
from collections.abc import Iterable
from pathlib import Path

from statevar.checkpoints.stores.objects import ObjectPath


def is_local(path: Path) -> bool:
    """Whether this is an ordinary path, which other libraries can be given."""
    return not isinstance(path, ObjectPath)


def is_file(file: Path) -> bool:
    """`Path.is_file` takes a disk that does not answer for a file that is not there."""
    if isinstance(file, ObjectPath):
        return file.is_file()
    try:
        return stat.S_ISREG(file.stat().st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False


def has_bytes(file: Path, count: int) -> bool:
    return file.has_bytes(count) if isinstance(file, ObjectPath) else file.stat().st_size >= count


def sizes_of(folder: Path, names: Iterable[str]) -> dict[str, int | None]:
    """Of those files that exist. A bucket tells no sizes, so there each is None."""
    if isinstance(folder, ObjectPath):
        return dict.fromkeys(set(folder.files()).intersection(names))
    return {name: (folder / name).stat().st_size for name in names if is_file(folder / name)}


def read_part(file: Path, start: int, count: int) -> bytes:
    """Fewer bytes than `count` if the file ends before."""
    if isinstance(file, ObjectPath):
        return file.read_bytes(start, start + count if file.has_bytes(start + count) else None)
    with file.open("rb") as stream:
        stream.seek(start)
        return stream.read(count)


def read_into(buffer: memoryview, file: Path, start: int) -> None:
    if isinstance(file, ObjectPath):
        buffer[:] = file.read_bytes(start, start + len(buffer))
        return
    with file.open("rb") as stream:
        stream.seek(start)
        if stream.readinto(buffer) != len(buffer):
            raise ValueError("the file is truncated")


def version_of(file: Path) -> object:
    """It changes when the file is replaced."""
    if isinstance(file, ObjectPath):
        return file.version()
    found = file.stat()
    return found.st_ino, found.st_mtime_ns


def names_in(folder: Path) -> set[str]:
    try:
        return {child.name for child in folder.iterdir()}
    except (FileNotFoundError, NotADirectoryError):
        return set()


def contents(folder: Path, wanted: re.Pattern[str]) -> dict[str, set[str]]:
    """By the name of each wanted thing in a folder, the names in it. A bucket is asked once."""
    if not isinstance(folder, ObjectPath):
        names = filter(wanted.fullmatch, sorted(names_in(folder)))
        return {name: names_in(folder / name) for name in names}
    found: dict[str, set[str]] = {}
    for name, *inner in (file.split("/") for file in folder.files()):
        if wanted.fullmatch(name):
            found.setdefault(name, set()).update(inner[:1])
    return found


def file_names(folder: Path) -> list[str]:
    """Every file below `folder`, by its relative path. A link to a folder counts as a file."""
    if isinstance(folder, ObjectPath):
        return folder.files()
    names = []
    for child in folder.iterdir():
        if child.is_dir() and not child.is_symlink():
            names += [f"{child.name}/{name}" for name in file_names(child)]
        else:
            names.append(child.name)
    return sorted(names)


def is_link(path: Path) -> bool:
    return is_local(path) and path.is_symlink()
