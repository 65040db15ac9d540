"""Replacing and removing a file or folder so that a crash leaves the old or the new one whole.

A writer of `name` works in `.name.statevar-work` beside it. That folder holds a `lock`, which the
system releases if the writer dies, the `new-*` contents, and for a moment the `old` ones.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from statevar.checkpoints.stores.locations import WORK_SUFFIX, explained, surviving, work_folder
from statevar.errors import CheckpointError


@contextlib.contextmanager
def replacing(path: Path, *, overwrite: bool, check_ours: Callable[[Path], None]) -> Iterator[Path]:
    """Yield a free path for the block to make a file or folder at, which then becomes `path`.

    Args:
        path: A local path from `locate`. Its parents are made, and its writers take turns.
        overwrite: Whether `path` may exist. An empty folder always may.
        check_ours: Raises `CheckpointError` unless statevar wrote all that is at the given path.
    """

    def check() -> None:
        if os.path.lexists(path) and not (path.is_dir() and not any(path.iterdir())):
            if not overwrite:
                raise CheckpointError(
                    f"{path} already exists. Pass overwrite=True to replace it, or pick a new path."
                )
            check_ours(path)

    with explained(f"write {path}"):
        if path == Path.cwd() or os.path.ismount(path):
            raise CheckpointError(
                f"{path} is the current folder or a mount point, so it cannot be swapped for a "
                f"new one. Save to a path inside it, such as {path / 'checkpoint'}."
            )
        make_folder(path.parent)
        clear_debris(path.parent)
        with _workspace(path) as work:
            check()
            # A fresh name, since threads of a failed writer may still be adding to its folder.
            new = work / f"new-{secrets.token_hex(4)}"
            yield new
            _sync_tree(new)
            check()  # the user may have put something there in the meantime
            _commit(new, path)
            sync(path.parent)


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


def remove(path: Path, check_ours: Callable[[Path], None]) -> None:
    """Take `path` away in one step, and only then delete what it held."""
    with _workspace(path) as work:
        if path.exists():
            check_ours(path)
            path.rename(work / "removed")
            sync(path.parent)


def clear_debris(folder: Path) -> None:
    """Tidy up after writers that died in `folder`. Those still at work are left alone."""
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
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot
            raise
    finally:
        os.close(descriptor)


def _sync_tree(path: Path) -> None:
    for child in path.iterdir() if path.is_dir() else ():
        _sync_tree(child)
    sync(path)


@contextlib.contextmanager
def _workspace(path: Path, wait: bool = True) -> Iterator[Path]:
    work = work_folder(path)
    descriptor = _lock(work, wait)
    try:
        _tidy(work, path)
        try:
            yield work
        finally:
            with contextlib.suppress(OSError):  # what remains is the next writer's to clear
                _tidy(work, path)
                (work / "lock").unlink()
                work.rmdir()
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked data loader may share the descriptor
        os.close(descriptor)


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
    for part in (work / "old", work / "removed", *work.glob("new-*")):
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
