"""What a folder and a bucket both offer to writers."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from statevar.checkpoints.stores.locations import is_url, locate
from statevar.checkpoints.stores.objects import ObjectPath

#: Raises unless statevar wrote all that is at a path. Gives the attempt that is committed there.
CheckOurs: TypeAlias = Callable[[Any], str | None]

#: Adds files to a folder that has just been committed, and names them.
Publish: TypeAlias = Callable[[], Collection[str]]


class Site(NamedTuple):
    """Where the files of a draft go. It is plain data, so that other processes can be told.

    Attributes:
        location: The folder that will hold the file which commits the draft.
        attempt: If that folder is already the final one, the subfolder for all other files.
    """

    location: str
    attempt: str | None = None

    def folder(self) -> Any:
        found = locate(self.location)
        return ObjectPath.of(found) if self.attempt else found

    def is_visible(self) -> bool:
        """False in a process that does not share the file system of the one that made it."""
        return is_url(self.location) or Path(self.location).is_dir()


class Draft:
    """The next contents of a folder, which no reader sees until they are committed.

    This class itself suits a folder that someone else commits, as Orbax does for its items.
    """

    def __init__(self, site: Site, commit_file: str) -> None:
        self.site, self.commit_file = site, commit_file

    def commit(self, data: bytes, publish: Publish = tuple) -> None:
        """Write `data` as the last file, and replace what was there. Attempts then `publish`."""
        (self.site.folder() / self.commit_file).write_bytes(data)


class Store(abc.ABC):
    """Replaces and removes things so that a crash leaves the old or the new one whole.

    It deletes nothing unless `check_ours` accepts it, and raises `CheckpointError` on a failure.
    """

    @abc.abstractmethod
    def draft(
        self, folder: Path, commit_file: str, overwrite: bool, check_ours: CheckOurs
    ) -> contextlib.AbstractContextManager[Draft]:
        """A draft of `folder`, which is thrown away if the block ends without committing it."""

    @abc.abstractmethod
    def write_file(
        self, file: Path, write: Callable[[Path], object], overwrite: bool, check_ours: CheckOurs
    ) -> None:
        """Call `write` with a free local path, and make what it writes there become `file`."""

    @abc.abstractmethod
    def remove(self, checkpoint: Path, check_ours: CheckOurs) -> None:
        """Delete a checkpoint. No reader meets half of it."""

    @abc.abstractmethod
    def move(self, checkpoint: Path, to: Path) -> None:
        """Move a checkpoint, whole or damaged, to a free path."""

    @abc.abstractmethod
    def clear_debris(self, run: Path, before: int, check_ours: CheckOurs) -> None:
        """Delete what killed writers left in a run's folder, of the steps before this one."""
