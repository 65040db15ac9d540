"""How arrays get into Orbax's format and out again.

Orbax does it, for every checkpoint in a folder. TensorStore, on which Orbax is built, is called
directly only where Orbax cannot work: in a bucket, on a file system without locks, and once Python
has begun to exit. Each route reads what the other wrote.
"""

from __future__ import annotations

from pathlib import Path

from statevar.checkpoints.background import is_exiting
from statevar.checkpoints.routes.direct_reader import DirectReader
from statevar.checkpoints.routes.direct_writer import DirectWriter
from statevar.checkpoints.routes.interface import Reader, Writer, top_file
from statevar.checkpoints.routes.through_orbax import OrbaxReader, OrbaxWriter, orbax
from statevar.checkpoints.stores.files import is_file, is_local
from statevar.checkpoints.stores.locations import INDEX
from statevar.checkpoints.stores.store import Site

__all__ = ["Reader", "Writer", "orbax_can_use", "prepare", "reader_for", "writer_for"]


def orbax_can_use(folder: Path) -> bool:
    return is_local(folder) and not is_exiting()


def prepare(folder: Path) -> None:
    """Import Orbax now if it will be needed, and not in the middle of a training loop."""
    if orbax_can_use(folder):
        orbax()


def writer_for(site: Site, for_manager: bool, uses_orbax: bool) -> Writer:
    """All processes must agree on `uses_orbax`."""
    return (OrbaxWriter if uses_orbax else DirectWriter)(site, for_manager)


def reader_for(
    folder: Path, *, attempt: str | None = None, is_ocdbt: bool = True, is_zarr3: bool = False
) -> Reader:
    if orbax_can_use(folder) and (attempt is None or _is_published(folder, attempt)):
        return OrbaxReader(folder, is_ocdbt, is_zarr3)
    return DirectReader(folder, top_file(attempt, INDEX) if is_ocdbt else None, is_zarr3)


def _is_published(folder: Path, attempt: str) -> bool:
    """Whether Orbax would find this attempt. Its writer may have died just after its commit."""
    own, top = folder / top_file(attempt, INDEX), folder / INDEX
    return is_file(own) and is_file(top) and own.read_bytes() == top.read_bytes()
