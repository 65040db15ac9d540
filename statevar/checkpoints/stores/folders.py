"""The store of an ordinary file system, which commits by renaming.

A writer of `name` works in `.name.statevar-work` beside it. That folder holds a `lock`, which the
system releases if the writer dies, the `new-*` contents, and for a moment the `old` ones.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from statevar.checkpoints.stores import drafts
from statevar.checkpoints.stores.failures import already_exists, explained
from statevar.checkpoints.stores.files import is_local
from statevar.checkpoints.stores.locations import WORK_SUFFIX, surviving, work_folder
from statevar.checkpoints.stores.store import CheckOurs, Draft, Publish, Site, Store
from statevar.errors import CheckpointError

try:
    import fcntl
except ImportError:  # as on Windows
    fcntl = None  # type: ignore[assignment]

#: How file systems say that they have no locks, or cannot rename a folder.
_UNSUPPORTED = {
    errno.ENOLCK,
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.EXDEV,
    errno.EPERM,
    errno.EMFILE,
    errno.EINVAL,
}


class FolderStore(Store):
    """Writers to one path take turns."""

    @contextlib.contextmanager
    def draft(
        self, folder: Path, commit_file: str, overwrite: bool, check_ours: CheckOurs
    ) -> Iterator[Draft]:
        with _replacing(folder, overwrite, check_ours) as (new, swap):
            new.mkdir()
            yield _FolderDraft(Site(str(new)), commit_file, swap)

    def write_file(
        self, file: Path, write: Callable[[Path], object], overwrite: bool, check_ours: CheckOurs
    ) -> None:
        with _replacing(file, overwrite, check_ours) as (new, swap):
            write(new)
            swap()

    def remove(self, checkpoint: Path, check_ours: CheckOurs) -> None:
        with explained(f"remove {checkpoint}"), _workspace(checkpoint) as work:
            if checkpoint.exists():
                check_ours(checkpoint)
                checkpoint.rename(work / "removed")  # leaving the workspace deletes its files
                sync(checkpoint.parent)

    def move(self, checkpoint: Path, to: Path) -> None:
        with explained(f"move {checkpoint} to {to}"):
            make_folder(to.parent)
            if checkpoint.is_symlink():  # a relative link would lead nowhere from its new place
                to.symlink_to(os.path.realpath(checkpoint))
                checkpoint.unlink()
            else:
                checkpoint.rename(to)
            sync(to.parent)
            sync(checkpoint.parent)

    def clear_debris(self, run: Path, before: int, check_ours: CheckOurs) -> None:
        clear_work_folders(run)


class _FolderDraft(Draft):
    def __init__(self, site: Site, commit_file: str, swap: Callable[[], None]) -> None:
        super().__init__(site, commit_file)
        self._swap = swap

    def commit(self, data: bytes, publish: Publish = tuple) -> None:
        super().commit(data)
        self._swap()


def can_swap(path: Path) -> bool:
    """Whether the file system of `path` has locks, and can rename a folder."""
    if fcntl is None:
        return False
    make_folder(path.parent)
    try:
        with _workspace(path, wait=False) as work, drafts.new_name() as name:
            (work / name / "inner").mkdir(parents=True)
            (work / name / "inner" / "file").touch()
            (work / name / "inner").rename(work / name / "renamed")
    except OSError as error:
        return error.errno not in _UNSUPPORTED  # anything else is for the writer to report
    return True


@contextlib.contextmanager
def _replacing(
    path: Path, overwrite: bool, check_ours: CheckOurs
) -> Iterator[tuple[Path, Callable[[], None]]]:
    """Yield a free path to make a file or folder at, and the function that makes it `path`."""

    def check() -> None:
        if os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir())):
            if not overwrite:
                raise already_exists(path)
            check_ours(path)

    def swap() -> None:
        _sync_tree(new)
        check()  # the user may have put something there in the meantime
        _commit(new, path)
        sync(path.parent)

    with explained(f"write {path}"):
        if path == Path.cwd() or os.path.ismount(path):
            raise CheckpointError(
                f"{path} is the current folder or a mount point, so it cannot be swapped for a "
                f"new one. Save to a path inside it, such as {path / 'checkpoint'}."
            )
        make_folder(path.parent)
        clear_work_folders(path.parent)
        with _workspace(path) as work, drafts.new_name() as name:
            check()
            new = work / name
            yield new, swap


def replace_file(path: str | os.PathLike[str], data: bytes) -> None:
    """Write a file of the user's own, such as a spreadsheet, so that a failure leaves the old one.

    It takes no lock and makes no parents, and fails with the `OSError` that `open` would raise.
    """
    file = Path(path).expanduser()
    if file.exists() and not file.is_file():  # a pipe or a device cannot be swapped
        file.write_bytes(data)
        return
    file = file.resolve()
    draft = file.with_name(f".{secrets.token_hex(16)}.draft")
    try:
        draft.write_bytes(data)
        sync(draft)
        _commit(draft, file)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def clear_work_folders(folder: Path) -> None:
    """Tidy up after writers that died in `folder`. Those still at work are left alone."""
    if fcntl is None or not is_local(folder):
        return
    for work in folder.glob(f".*{WORK_SUFFIX}"):
        path = folder / work.name[1:].removesuffix(WORK_SUFFIX)
        with contextlib.suppress(OSError), _workspace(path, wait=False):
            pass


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def sync(path: Path) -> None:
    if fcntl is None:  # Windows cannot open a folder, nor sync a file that is open for reading
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot
            raise
    finally:
        os.close(descriptor)


def _sync_tree(path: Path) -> None:
    if path.is_dir():
        for child in path.iterdir():
            _sync_tree(child)
    sync(path)


@contextlib.contextmanager
def _workspace(path: Path, wait: bool = True) -> Iterator[Path]:
    work = work_folder(path)
    try:
        descriptor = _lock(work, wait)
    except OSError as error:
        if error.errno in _UNSUPPORTED:
            with contextlib.suppress(OSError):
                (work / "lock").unlink()
                work.rmdir()
        raise
    try:
        _tidy(work, path)
        try:
            yield work
        finally:
            with contextlib.suppress(OSError):  # what remains is the next writer's to clear
                _tidy(work, path)
                (work / "lock").unlink()
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked data loader may share the descriptor
        os.close(descriptor)
        with contextlib.suppress(OSError):  # NFS keeps a deleted file for as long as it is open
            work.rmdir()


def _lock(work: Path, wait: bool) -> int:
    # The holder deletes the lock file before it lets go, so whoever waited must look again.
    while True:
        with contextlib.suppress(FileExistsError):
            work.mkdir()
        with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as unless_held:
            if work.is_symlink():
                raise NotADirectoryError(f"{work} is a link. Remove it.")
            descriptor = os.open(work / "lock", os.O_RDWR | os.O_CREAT, 0o666)
            unless_held.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            if os.path.samestat(os.fstat(descriptor), os.stat(work / "lock")):
                unless_held.pop_all()
                return descriptor


def _tidy(work: Path, path: Path) -> None:
    if surviving(path) != path:
        (work / "old").rename(path)
    abandoned = [new for new in work.glob("new-*") if drafts.is_abandoned(new.name)]
    for part in (work / "old", work / "removed", *abandoned):
        if part.is_dir() and not part.is_symlink():
            shutil.rmtree(part)
        else:
            part.unlink(missing_ok=True)


def _commit(new: Path, path: Path) -> None:
    if not path.exists() or (path.is_file() and new.is_file()):
        new.replace(path)
    elif not _exchange(new, path):
        path.rename(new.parent / "old")
        new.rename(path)


def _exchange(a: Path, b: Path) -> bool:
    """Swap two paths in one step, if the system and the file system can."""
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    at_cwd, exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE of Linux
    return swap is not None and swap(at_cwd, bytes(a), at_cwd, bytes(b), exchange) == 0
