"""Where the bytes go, and how a write there is made all or nothing.

`store_for` picks one of the two `Store`s, and nothing outside this folder tells them apart.
"""

from __future__ import annotations

from pathlib import Path

from statevar.checkpoints.stores.buckets import BucketStore
from statevar.checkpoints.stores.failures import explained
from statevar.checkpoints.stores.folders import FolderStore, can_swap
from statevar.checkpoints.stores.objects import ObjectPath
from statevar.checkpoints.stores.store import Store


def store_for(path: Path) -> Store:
    """The store that can write `path`. A file system without locks or renaming is like a bucket."""
    with explained(f"write {path}"):
        if isinstance(path, ObjectPath) or not can_swap(path):
            return BucketStore()
        return FolderStore()
