"""The store of a bucket, or of any place where nothing can be locked or renamed.

Each attempt writes into a subfolder of its own. It commits by writing one file that names that
subfolder, on condition that nobody else has written the file in the meantime.
"""

from __future__ import annotations

import collections
import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from statevar.checkpoints.stores import drafts
from statevar.checkpoints.stores.failures import already_exists, explained
from statevar.checkpoints.stores.files import is_local
from statevar.checkpoints.stores.locations import MANIFEST, STEP_NAME, UNFINISHED
from statevar.checkpoints.stores.objects import ObjectPath
from statevar.checkpoints.stores.store import CheckOurs, Draft, Publish, Site, Store
from statevar.errors import CheckpointError


class BucketStore(Store):
    """Writers to one path work side by side, and the last to commit wins."""

    @contextlib.contextmanager
    def draft(
        self, folder: Path, commit_file: str, overwrite: bool, check_ours: CheckOurs
    ) -> Iterator[Draft]:
        with explained(f"write {folder}"), drafts.new_name() as name:
            attempt = _Attempt(Site(str(folder), name), commit_file, overwrite, check_ours)
            if is_local(folder):  # so that the other processes can look for it
                folder.mkdir(parents=True, exist_ok=True)
            try:
                yield attempt
            finally:
                attempt.delete_unless_committed()

    def write_file(
        self, file: Path, write: Callable[[Path], object], overwrite: bool, check_ours: CheckOurs
    ) -> None:
        with explained(f"write {file}"), tempfile.TemporaryDirectory() as scratch:
            write(Path(scratch, "file"))
            data = Path(scratch, "file").read_bytes()
        stored = ObjectPath.of(file)
        while True:
            version = stored.version()
            if version is not None or stored.is_dir():
                if not overwrite:
                    raise already_exists(file)
                if version is None:
                    raise CheckpointError(
                        f"{file} is a folder, and here a file cannot take its place."
                    )
                check_ours(stored)
            if stored.write_if(version, data):
                return

    def remove(self, checkpoint: Path, check_ours: CheckOurs) -> None:
        with explained(f"remove {checkpoint}"):
            check_ours(checkpoint)
            _remove(ObjectPath.of(checkpoint))

    def move(self, checkpoint: Path, to: Path) -> None:
        old, new = ObjectPath.of(checkpoint), ObjectPath.of(to)
        with explained(f"move {checkpoint} to {to}"):
            (new / UNFINISHED).write_bytes(b"")
            for name in sorted(old.files(), key=lambda name: name == MANIFEST):
                (new / name).write_bytes((old / name).read_bytes())
            new.delete([UNFINISHED])
            _remove(old)

    def clear_debris(self, run: Path, before: int, check_ours: CheckOurs) -> None:
        bucket, by_folder = ObjectPath.of(run), collections.defaultdict(list)
        for file in bucket.files():
            folder, _, name = file.partition("/")
            step = STEP_NAME.fullmatch(folder)
            if name and step and folder.startswith("step_") and int(step[1]) < before:
                by_folder[folder].append(name)
        for folder, files in by_folder.items():
            with contextlib.suppress(CheckpointError):  # what remains is for the next save
                if _is_half_removed(files, MANIFEST):
                    _delete_all(bucket / folder, files)
                elif all(map(drafts.attempt_of, files)):
                    _clear_attempts(bucket / folder, check_ours)


class _Attempt(Draft):
    """One writer's try at replacing a folder."""

    def __init__(self, site: Site, commit_file: str, overwrite: bool, check_ours: CheckOurs):
        super().__init__(site, commit_file)
        self._folder: ObjectPath = site.folder()
        self._overwrite, self._check_ours = overwrite, check_ours
        #: Once this is set, its files must stay, whatever goes wrong.
        self._may_be_committed = False
        files = self._folder.files()
        if _is_half_removed(files, commit_file):
            _delete_all(self._folder, files)
        self._replaced()

    def _replaced(self) -> list[str]:
        """The files of what is stored now, if it may be replaced."""
        files = self._folder.files()
        if all(map(drafts.attempt_of, files)):
            return []
        if not self._overwrite:
            raise already_exists(self._folder)
        committed = self._check_ours(self._folder)
        return [name for name in files if drafts.attempt_of(name) in (None, committed)]

    def commit(self, data: bytes, publish: Publish = tuple) -> None:
        file = self._folder / self.commit_file
        while True:
            version = file.version()
            try:
                replaced = self._replaced()
            except CheckpointError:
                if file.version() == version:
                    raise
                continue
            self._may_be_committed = True
            if file.write_if(version, data):
                break
            self._may_be_committed = False
        kept = {self.commit_file, *publish()}
        with contextlib.suppress(CheckpointError):  # what remains is the next writer's to clear
            self._folder.delete(name for name in replaced if name not in kept)
            _clear_attempts(self._folder, self._check_ours)

    def delete_unless_committed(self) -> None:
        if not self._may_be_committed:
            with contextlib.suppress(CheckpointError):
                files = self._folder.files()
                self._folder.delete(n for n in files if drafts.attempt_of(n) == self.site.attempt)


def _clear_attempts(folder: ObjectPath, check_ours: CheckOurs) -> None:
    """Delete the attempts that were not committed, and never will be."""
    attempts = {name: drafts.attempt_of(name) for name in folder.files()}
    # First see who has gone, and only then what is committed: a writer commits before it goes.
    gone = [name for name, attempt in attempts.items() if attempt and drafts.is_abandoned(attempt)]
    if gone:
        is_stored = not all(map(drafts.attempt_of, folder.files()))
        committed = check_ours(folder) if is_stored else None
        folder.delete(name for name in gone if attempts[name] != committed)


def _remove(checkpoint: ObjectPath) -> None:
    """From the second request on, the checkpoint no longer counts as one."""
    (checkpoint / UNFINISHED).write_bytes(b"")
    checkpoint.delete([MANIFEST])
    _delete_all(checkpoint, checkpoint.files())


def _is_half_removed(files: list[str], commit_file: str) -> bool:
    return UNFINISHED in files and commit_file not in files


def _delete_all(folder: ObjectPath, files: list[str]) -> None:
    folder.delete(name for name in files if name != UNFINISHED)
    folder.delete([UNFINISHED])
