"""Paths in an object store, which has keys and values, and no folders, locks or renaming.

All requests go through TensorStore, so that arrays and the files beside them share one endpoint
and one set of credentials.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import functools
import os
import posixpath
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import tensorstore as ts

from statevar.checkpoints.stores.failures import brief, is_failed_request
from statevar.errors import CheckpointError

#: About a minute in all. TensorStore's own limit is a quarter of an hour.
_RETRIES = {"max_retries": 8, "initial_delay": "250ms"}
#: A request is given up on after this long, and a second more for each `_SLOWEST_RATE` bytes.
_PATIENCE_SECONDS = 90.0
_SLOWEST_RATE = 32 << 10


def _bucket_spec(scheme: str, bucket: str) -> dict[str, Any]:
    if scheme == "gs":
        return {"driver": "gcs", "bucket": bucket, "gcs_request_retries": _RETRIES}
    spec = {
        "driver": "s3",
        "bucket": bucket,
        "s3_request_retries": _RETRIES,
        "use_conditional_write": True,
    }
    # TensorStore does not read these variables, and would send its requests to Amazon.
    if endpoint := _setting("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"):
        spec["endpoint"] = endpoint.rstrip("/")
    # Given no region, it asks Amazon for the bucket's. Other servers and GovCloud are not known
    # there.
    region = _setting("AWS_REGION", "AWS_DEFAULT_REGION")
    if region and (endpoint or region.startswith("us-gov-")):
        spec["aws_region"] = region
    if _setting("AWS_ACCESS_KEY_ID") and _setting("AWS_SECRET_ACCESS_KEY"):
        spec["aws_credentials"] = {"type": "environment"}
    return spec


@functools.cache
def shared_context() -> Any:
    """Each new context searches for credentials, and logs an error for every place without any."""
    return ts.Context()


def _setting(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")


@dataclasses.dataclass(frozen=True, order=True)
class ObjectPath:
    """It has the part of `pathlib.Path` that reading needs. A folder is a prefix of some key."""

    #: The URL of the bucket, or the root of a file system, with a slash at its end.
    root: str
    key: str
    #: The root as TensorStore describes it, and opened.
    spec: dict[str, Any] = dataclasses.field(compare=False, repr=False)
    store: Any = dataclasses.field(compare=False, repr=False)

    @staticmethod
    def of_url(url: str) -> ObjectPath:
        scheme, _, rest = url.partition("://")
        bucket, _, key = rest.partition("/")
        if scheme not in ("s3", "gs"):
            raise CheckpointError(
                f"Cannot use {url}: statevar knows the schemes s3://, gs:// and file://. For any "
                "other store, mount it or copy the files."
            )
        spec = _bucket_spec(scheme, bucket) | {"path": ""}
        try:
            store = ts.KvStore.open(spec, context=shared_context()).result()
        except ValueError as error:
            raise CheckpointError(f"Cannot use {url}: {brief(error)}") from error
        return ObjectPath(f"{scheme}://{bucket}/", "", spec, store) / key

    @staticmethod
    def of(path: Path) -> ObjectPath:
        """A local path is then written to with no locks, and no renaming of folders."""
        if isinstance(path, ObjectPath):
            return path
        root = Path(path.anchor).as_posix()
        spec = {"driver": "file", "path": root, "file_io_locking": {"mode": "none"}}
        below = path.as_posix().removeprefix(root)
        return ObjectPath(root, "", spec, ts.KvStore.open(spec).result()) / below

    def __truediv__(self, name: str) -> ObjectPath:
        key = posixpath.normpath(f"/{self.key}/{name}").lstrip("/")
        return dataclasses.replace(self, key=key)

    def __str__(self) -> str:
        return self.root + self.key

    __fspath__ = __str__

    @property
    def name(self) -> str:
        return posixpath.basename(self.key)

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.key)[1]

    @property
    def parent(self) -> ObjectPath:
        return self / ".."

    @property
    def below(self) -> Any:
        """The keys in this folder, as a `KvStore`."""
        return self.store / f"{self.key}/" if self.key else self.store

    def spec_below(self) -> dict[str, Any]:
        return self.spec | {"path": posixpath.join(self.spec["path"], self.key, "")}

    def is_done_in_time(self, future: Any, size: int = 0) -> bool:
        """Wait for a request that moves `size` bytes. TensorStore itself would wait for ever."""
        is_remote = "://" in self.root
        try:
            future.exception(_PATIENCE_SECONDS + size / _SLOWEST_RATE if is_remote else None)
        except TimeoutError:
            return False
        return True

    def require_answer(self, future: Any, size: int = 0) -> Any:
        """The future, once it has its result or its error."""
        if not self.is_done_in_time(future, size):
            raise self._given_up(future)
        return future

    def _given_up(self, future: Any) -> CheckpointError:
        future.cancel()
        return CheckpointError(f"A request for {self} failed: the server did not answer in time.")

    def wait(self, future: Any, size: int = 0) -> Any:
        """A failed request says nothing of what is stored, so it must not pass for damage."""
        try:
            return self.require_answer(future, size).result()
        except ValueError as error:
            if "NoSuchBucket" in str(error) or (
                str(error).startswith("NOT_FOUND") and "://" in self.root
            ):
                raise CheckpointError(
                    f"Cannot use {self}: there is no such bucket. Check its name, or create it."
                ) from error
            raise CheckpointError(f"A request for {self} failed: {brief(error)}") from error

    def files(self) -> list[str]:
        """The names of all that lies below this folder, at any depth."""
        if "://" not in self.root and not os.path.isdir(self):
            return []
        keys = (key.decode() for key in self.wait(self.below.list()))
        return sorted(key for key in keys if key and not key.endswith("/"))  # or it marks a folder

    def iterdir(self) -> Iterator[ObjectPath]:
        return map(self.__truediv__, dict.fromkeys(name.partition("/")[0] for name in self.files()))

    def is_dir(self) -> bool:
        return bool(self.files())

    def is_file(self) -> bool:
        return self.version() is not None

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def version(self) -> bytes | None:
        """Another at each write, or None if there is no such file."""
        if not self.key:
            return None
        found = self.wait(self.store.read(self.key, byte_range=slice(0, 0)))
        return found.stamp.generation if found.state == "value" else None

    def read_bytes(self, start: int | None = None, stop: int | None = None) -> bytes:
        future = self.store.read(self.key, byte_range=slice(start, stop))
        started = time.monotonic()
        while not self.is_done_in_time(future):
            # Its size is not known, so go on waiting while it is too large to have arrived.
            end = (start or 0) + int((time.monotonic() - started) * _SLOWEST_RATE)
            if (stop is not None and stop < end) or not self.has_bytes(end):
                raise self._given_up(future)
        found = self.wait(future)
        if found.state != "value":
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
        return found.value

    def has_bytes(self, count: int) -> bool:
        """Whether the file is at least this long. TensorStore does not tell sizes."""
        future = self.store.read(self.key, byte_range=slice(max(count - 1, 0), count))
        error = self.require_answer(future).exception()
        is_beyond_end = str(error).startswith(("OUT_OF_RANGE", "FAILED_PRECONDITION"))
        if is_beyond_end and not is_failed_request(error):
            return False
        return self.wait(future).state == "value"

    def start_write(self, data: bytes) -> Any:
        return self.store.write(self.key, data)

    def write_bytes(self, data: bytes) -> None:
        self.wait(self.start_write(data), len(data))

    def write_if(self, version: bytes | None, data: bytes) -> bool:
        """Write, unless the file has changed since it had this version. Returns whether it did."""
        expected = version or _absent()
        stamp = self.wait(self.store.write(self.key, data, if_equal=expected), len(data))
        # A request that was repeated, because its answer was lost, finds its own data.
        return bool(stamp.generation) or (self.is_file() and self.read_bytes() == data)

    def delete(self, names: Iterable[str]) -> None:
        """Delete these files of the folder."""
        names = list(names)
        for future in [self.below.write(name, None) for name in names]:
            self.wait(future)
        if "://" not in self.root:  # a file system keeps the emptied folders
            emptied = {parent for name in names for parent in Path(name).parents}
            for folder in sorted(emptied, reverse=True):
                with contextlib.suppress(OSError):
                    Path(self, folder).rmdir()


@functools.cache
def _absent() -> bytes:
    """The version of a file that does not exist."""
    return ts.KvStore.open({"driver": "memory"}).result().read("any").result().stamp.generation
