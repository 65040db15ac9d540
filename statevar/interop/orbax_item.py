"""`OrbaxItem`: variables as one item of a checkpoint that the user's own Orbax code manages.

The item's folder is a checkpoint of statevar's with no packs, so both libraries read it. Orbax
makes the folder and commits it.
"""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import Awaitable
from typing import Any, TypedDict, Unpack

from statevar.checkpoints.matching import Options
from statevar.checkpoints.renaming import Convert, Rename
from statevar.checkpoints.routes.through_orbax import orbax
from statevar.checkpoints.save_restore import RestoreReport, load_arrays, restore_with
from statevar.checkpoints.snapshot import Snapshot, between_steps
from statevar.checkpoints.stores.locations import locate
from statevar.checkpoints.team import Team
from statevar.checkpoints.writer import Save
from statevar.graph.filters import Filter
from statevar.graph.paths import Graph, Target

ocp = orbax()


class OrbaxItemHandler(ocp.AsyncCheckpointHandler):  # type: ignore[misc,name-defined]
    """For Orbax's v0 API."""

    @classmethod
    def typestr(cls) -> str:
        return "statevar.OrbaxItem"  # it is stored with each step, so must not follow this module

    async def async_save(self, directory: Any, args: OrbaxItem) -> list[Any]:
        writing = args._taken_now().write_to(directory)
        # This kind of future waits until Orbax has made the folder.
        return [ocp.future.CommitFutureAwaitingContractedSignals(writing)]

    def save(self, directory: Any, args: OrbaxItem) -> None:
        args._taken_now().write(directory)

    def restore(self, directory: Any, args: OrbaxItem | None = None) -> Any:
        return _restored(directory, args)

    def metadata(self, directory: Any) -> Any:
        return ocp.StandardCheckpointHandler().metadata(directory)


class _RestoreOptions(TypedDict, total=False):
    only: Filter | None
    rename: Rename | None
    strict: bool
    cast: bool
    convert: Convert | None
    skip_mismatched: bool
    restack: bool


class OrbaxItem(ocp.args.CheckpointArgs):  # type: ignore[misc,name-defined]
    """A target as one item of your own Orbax checkpoint, for saving and for restoring.

    Give it to `ocp.args.Composite`, or among the checkpointables of Orbax's v1 API. A save takes
    the values at once, and writes them in the background if Orbax does. A restore assigns all
    variables or none, in place, and gives the item itself as its result.

    Args:
        target: A variable, a module, or any list, tuple or dict of them.
        **restore_options: The keywords of `sv.restore`, such as `strict` or `rename`.

    Attributes:
        report: What `sv.restore` would have returned, once the item has been restored.

    Raises:
        CheckpointError: From Orbax's `restore`, if the item is damaged or does not fit.

    Examples:
        >>> import os, orbax.checkpoint as ocp
        >>> w = sv.TrainVar(1.0)
        >>> items = ocp.args.Composite(model=sv.OrbaxItem({"w": w}))
        >>> with ocp.CheckpointManager(os.path.abspath("run")) as manager:
        ...     started = manager.save(1, args=items)
        ...     w.value = 2.0
        ...     manager.wait_until_finished()
        ...     restored = manager.restore(1, args=items)
        >>> print(w.value)
        1.0
    """

    # Orbax's class is a dataclass with no fields, for which all instances would be equal.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(
        self, target: Target | None = None, **restore_options: Unpack[_RestoreOptions]
    ) -> None:
        known = [field.name for field in dataclasses.fields(Options)]
        if unknown := restore_options.keys() - known:
            raise TypeError(f"OrbaxItem has no option {min(unknown)}. Its options are {known}.")
        if target is not None:
            Graph(target)  # a wrong target fails here, not inside Orbax
        self.target: Any = target
        self._options = Options(**restore_options)
        self.report: RestoreReport | None = None

    def __repr__(self) -> str:
        return f"OrbaxItem({type(self.target).__name__})"

    async def save(self, directory: Any) -> Awaitable[None]:
        """For Orbax's v1 API to call. It takes the values, and returns the work of writing them."""
        pending = self._taken_now()

        async def write() -> None:
            await asyncio.to_thread(pending.write, await directory.await_creation())

        return write()

    async def load(self, directory: Any) -> Awaitable[Any]:
        """For Orbax's v1 API to call."""
        return _restored_at_once(directory, self)

    def _taken_now(self) -> _PendingItem:
        with between_steps("save"):
            return _PendingItem(Snapshot(self.target, copy=True), Team())


# As a decorator, this would hide the class from type checkers.
ocp.args.register_with_handler(OrbaxItemHandler, for_save=True, for_restore=True)(OrbaxItem)


@dataclasses.dataclass
class _PendingItem:
    snapshot: Snapshot
    team: Team

    def write(self, directory: Any) -> None:
        save = Save(locate(directory), self.snapshot, pack=False, is_item=True, team=self.team)
        del self.snapshot  # Orbax keeps its futures, and so this object, until the next save
        save.run(show_progress=False)

    async def write_to(self, directory: Any) -> None:
        self.write(directory)


def _restored(directory: Any, item: OrbaxItem | None) -> Any:
    if item is None or item.target is None:  # Orbax was asked for all items as they are stored
        return load_arrays(directory)
    item.report = restore_with(item._options, directory, item.target)
    return item


def _restored_at_once(directory: Any, item: OrbaxItem | None) -> Awaitable[Any]:
    """Orbax would report an error of the work that is left for later as a wrong handler."""
    return asyncio.sleep(0, _restored(directory, item))


@ocp.v1.handlers.register_handler
class _CheckpointableHandler:
    """For Orbax's v1 API.

    That would take an `OrbaxItem` for its methods alone, but then note that only such an object can
    load it. With this handler's name, a program without statevar gets a plain tree.
    """

    # Orbax stores this name with each step.
    __module__, __qualname__ = "statevar", "OrbaxItem"

    async def save(self, directory: Any, checkpointable: OrbaxItem) -> Awaitable[None]:
        return await checkpointable.save(directory)

    async def load(
        self, directory: Any, abstract_checkpointable: OrbaxItem | None = None
    ) -> Awaitable[Any]:
        return _restored_at_once(directory, abstract_checkpointable)

    async def metadata(self, directory: Any) -> Any:
        return await ocp.v1.handlers.PyTreeHandler().metadata(directory)

    def is_handleable(self, checkpointable: Any) -> bool:
        return isinstance(checkpointable, OrbaxItem)

    is_abstract_handleable = is_handleable
