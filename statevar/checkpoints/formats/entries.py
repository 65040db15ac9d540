"""What every readable kind of file offers: a list of entries, and their arrays one at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from statevar._compat import pickled_as
from statevar._util.dtypes import DTYPES
from statevar.checkpoints.regions import Region, full_region
from statevar.checkpoints.stores.failures import brief, is_failed_request
from statevar.errors import CheckpointError
from statevar.state.variable import Variable


@pickled_as("damage error")
class DamagedError(CheckpointError):
    """What is stored is not what was written."""


@dataclasses.dataclass(frozen=True)
class Entry:
    """A stored array, as far as it is known without reading it.

    Attributes:
        dtype: The dtype's name, such as `float32` or `key<fry>`.
        kinds: The names of the variable's class and its bases. Other tools' files have none.
        aliases: The other paths of a tied variable.
        key_shape: For typed keys, the shape of the `uint32` data behind each key.
        is_raw: Whether this is what the variable stores, where its class computes another `.value`.
        meaning: The unit, transform and other fixed data of a constrained or structured variable.
        weak: Whether this was a Python number, which takes its dtype from the target.
    """

    path: str
    shape: tuple[int, ...]
    dtype: str
    kinds: tuple[str, ...] = ()
    aliases: tuple[str, ...] = ()
    key_shape: tuple[int, ...] = ()
    is_raw: bool = False
    meaning: str = ""
    weak: bool = False

    @property
    def kind(self) -> str | None:
        return self.kinds[0] if self.kinds else None

    def is_of_class(self, cls: type) -> bool | None:
        """None if the file does not say. It has the classes of our variables, but of no layer."""
        if cls is Variable or cls.__name__ in self.kinds:
            return True
        return False if self.kinds and issubclass(cls, Variable) else None

    @property
    def is_key(self) -> bool:
        return self.dtype.startswith("key<")

    @property
    def is_numeric(self) -> bool:
        """Other tools' files may also hold strings, objects, or dtypes that JAX lacks."""
        return self.is_key or self.dtype in DTYPES

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def data_shape(self) -> tuple[int, ...]:
        return self.shape + self.key_shape

    @property
    def data_dtype(self) -> np.dtype[Any]:
        if not self.is_numeric:
            raise CheckpointError(f"'{self.path}' has the dtype {self.dtype}, which JAX lacks.")
        return DTYPES["uint32" if self.is_key else self.dtype]

    @functools.cached_property
    def nbytes(self) -> int:
        return math.prod(self.data_shape) * self.data_dtype.itemsize


class Source:
    """An opened checkpoint or file. It holds nothing that needs closing.

    Attributes:
        format: `statevar`, `orbax`, `safetensors`, `npz`, `msgpack` or `mapping`.
        has_checksums: Whether `read` and `verify` notice a changed value.
        entries: By path.
        step: The step, if the checkpoint is one of a run.
        unread: The names of what the file holds that is no array, such as text.
        extras: The paths of entries that lie beside the model, so that a target need not have them.
    """

    format: str
    has_checksums = False

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: dict[str, Entry] = {}
        self.metadata: Any = None
        self.metrics: dict[str, float] = {}
        self.step: int | None = None
        self.unread: list[str] = []
        self.extras: set[str] = set()

    def read(self, path: str) -> np.ndarray:
        """One array, checked if the format allows. Typed keys come as their `uint32` data."""
        return self.read_regions(path, [full_region(self.entries[path].data_shape)])[0]

    def read_regions(self, path: str, regions: Sequence[Region]) -> list[np.ndarray]:
        """Parts of one array, each in memory of its own."""
        raise NotImplementedError

    def file_problems(self) -> list[str]:
        """The damage that shows without reading arrays."""
        return []

    def too_large(self, what: str) -> CheckpointError:
        return CheckpointError(
            f"There is not enough memory to read {what} of {self.path}. Free some, or restore a "
            "part with only=."
        )

    def damaged(self, problems: list[str]) -> CheckpointError:
        return DamagedError(f"{self.path} is damaged: {'; '.join(problems)}.")

    @contextlib.contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """Libraries report a bad file in exceptions of many types."""
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:
            if isinstance(error, MemoryError):
                raise self.too_large(what) from error
            if is_failed_request(error):
                raise CheckpointError(
                    f"In {self.path}, {what} cannot be read: {brief(error)}"
                ) from error
            raise self.damaged([f"{what} cannot be read: {brief(error)}"]) from error

    def verify(self) -> list[str]:
        """Read everything, one array at a time. Returns a line for each problem."""
        problems = self.file_problems()
        for path in self.entries:
            try:
                self._check(path)
            except DamagedError as error:
                problems.append(str(error))
        return problems

    def _check(self, path: str) -> None:
        if self.entries[path].is_numeric:  # text in another tool's file is no damage
            self.read(path)
