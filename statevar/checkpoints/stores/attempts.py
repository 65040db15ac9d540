"""Replacing a folder where nothing can be locked or renamed, as in an object store.

Each attempt writes into a subfolder of its own. It commits by writing one file that names that
subfolder, on condition that nobody else has written the file in the meantime.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

from statevar.checkpoints.stores import drafts
from statevar.checkpoints.stores.locations import UNFINISHED, already_exists
from statevar.checkpoints.stores.objects import ObjectPath
from statevar.errors import CheckpointError

#: Raises unless statevar wrote all that is at a path. Gives the attempt that is committed there.
CheckOurs = Callable[[Any], str | None]


class Attempt:
    """One writer's try at replacing a folder.

    Attributes:
        name: That of its subfolder.
        may_be_committed: Once this is set, its files must stay, whatever goes wrong.
    """

    def __init__(self, file: ObjectPath, name: str, overwrite: bool, check_ours: CheckOurs) -> None:
        self.name, self.may_be_committed = name, False
        self._file, self._folder = file, file.parent
        self._overwrite, self._check_ours = overwrite, check_ours
        files = self._folder.files()
        if UNFINISHED in files and file.name not in files:  # a removal was cut short
            _delete_all(self._folder, files)
        self._replaced()

    def _replaced(self) -> list[str]:
        """The files of what is stored now, if it may be replaced."""
        files = self._folder.files()
        loose = [name for name in files if not drafts.PATTERN.match(name)]
        if not loose:
            return []
        if not self._overwrite:
            raise already_exists(self._folder)
        committed = self._check_ours(self._folder)
        return loose + [name for name in files if committed and name.startswith(committed)]

    def commit(self, data: bytes, publish: Callable[[], Collection[str]] = tuple) -> None:
        """`publish` then adds any other files at the top of the folder, and names them."""
        while True:
            version = self._file.version()
            try:
                replaced = self._replaced()
            except CheckpointError:
                if self._file.version() == version:
                    raise
                continue
            self.may_be_committed = True
            if self._file.write_if(version, data):
                break
            self.may_be_committed = False
        kept = {self._file.name, *publish()}
        with contextlib.suppress(CheckpointError):  # what remains is the next writer's to clear
            self._folder.delete(name for name in replaced if name not in kept)
            clear_debris(self._folder, self._check_ours)


@contextlib.contextmanager
def attempting(file: ObjectPath, *, overwrite: bool, check_ours: CheckOurs) -> Iterator[Attempt]:
    """`file` is the one that commits its folder."""
    with drafts.new_name() as name:
        attempt = Attempt(file, name, overwrite, check_ours)
        try:
            yield attempt
        finally:
            if not attempt.may_be_committed:
                with contextlib.suppress(CheckpointError):
                    (file.parent / name).delete((file.parent / name).files())


def clear_debris(folder: ObjectPath, check_ours: CheckOurs) -> None:
    """Delete the attempts that were not committed, and never will be."""
    files = folder.files()
    # First see who has gone, and only then what is committed: a writer commits before it goes.
    gone = [name for name in files if drafts.PATTERN.match(name) and drafts.is_abandoned(name)]
    if gone:
        is_stored = not all(map(drafts.PATTERN.match, folder.files()))
        committed = check_ours(folder) if is_stored else None
        folder.delete(name for name in gone if not (committed and name.startswith(committed)))


def write_file(file: ObjectPath, data: bytes, overwrite: bool, check_ours: CheckOurs) -> None:
    while True:
        version = file.version()
        if version is not None or file.is_dir():
            if not overwrite:
                raise already_exists(file)
            if version is None:
                raise CheckpointError(f"{file} is a folder, and here a file cannot take its place.")
            check_ours(file)
        if file.write_if(version, data):
            return


def remove(file: ObjectPath) -> None:
    """Delete the folder that `file` commits. From the second step on, it no longer counts."""
    folder = file.parent
    (folder / UNFINISHED).write_bytes(b"")
    folder.delete([file.name])
    _delete_all(folder, folder.files())


def _delete_all(folder: ObjectPath, files: list[str]) -> None:
    folder.delete(name for name in files if name != UNFINISHED)
    folder.delete([UNFINISHED])


def move(file: ObjectPath, to: ObjectPath) -> None:
    """Copy the folder that `file` commits, whole or damaged, and then remove it."""
    folder = file.parent
    (to / UNFINISHED).write_bytes(b"")
    for name in sorted(folder.files(), key=lambda name: name == file.name):
        (to / name).write_bytes((folder / name).read_bytes())
    to.delete([UNFINISHED])
    remove(file)
