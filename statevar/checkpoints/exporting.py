"""`save_safetensors`: the weights under the names, and in the layout, that another tool wants."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from statevar.checkpoints.formats import safetensors_io
from statevar.checkpoints.formats.entries import Entry
from statevar.checkpoints.renaming import Convert, by_prefix, converted, prefixes_of
from statevar.checkpoints.snapshot import Snapshot, between_steps
from statevar.checkpoints.stores import store_for
from statevar.checkpoints.stores.locations import PathLike, locate
from statevar.errors import CheckpointError
from statevar.graph.paths import Target
from statevar.state.arraylike import unwrap

#: One name, a name for each row, or None to leave the variable out.
Names: TypeAlias = str | Sequence[str] | None


def save_safetensors(
    path: PathLike,
    target: Target,
    *,
    overwrite: bool = False,
    rename: Mapping[str, str] | Callable[[str], Names] | None = None,
    convert: Convert | None = None,
) -> None:
    """Write the values of `target` to one `.safetensors` file, for other tools.

    A tied variable is stored once, and typed keys as their `uint32` data. The file's metadata has
    checksums, which statevar checks when it reads the file.

    Args:
        path: The file to make.
        target: A variable, a module, or any list, tuple or dict of them.
        overwrite: Whether to replace a file that this function wrote earlier.
        rename: Maps the target's path prefixes to the stored ones, which is the reverse of what
            `sv.restore` takes. Or a function from the target's path to the stored name. It may
            return None to leave that path out, or a list of names to store each row of stacked
            layers under its own. A tied variable is stored under the first of its paths that
            `rename` changes.
        convert: `convert(path, array)` gets each array, or each such row, under the target's path,
            and returns the one to store. As in `sv.restore`, a tied variable has its first path.

    Raises:
        CheckpointError: If it cannot be written. What was stored before is unharmed.

    Examples:
        >>> import safetensors.numpy
        >>> sv.save_safetensors("model.safetensors", {"w": sv.TrainVar((2,))}, rename={"": "net"})
        >>> safetensors.numpy.load_file("model.safetensors")
        {'net.w': array([0., 0.], dtype=float32)}
    """
    file = locate(path)
    with between_steps("save"):
        entries, arrays = _laid_out(Snapshot(target, is_raw=False), rename, convert)
        write = safetensors_io.writer(entries, arrays)
        store_for(file).write_file(file, write, overwrite, safetensors_io.check_ours)


def _laid_out(
    snapshot: Snapshot, rename: Any, convert: Convert | None
) -> tuple[dict[str, Entry], dict[str, np.ndarray]]:
    originals = snapshot.entries()
    names_of = _naming(rename, [p for e in originals.values() for p in (e.path, *e.aliases)])
    entries: dict[str, Entry] = {}
    arrays: dict[str, np.ndarray] = {}
    owners: dict[str, str] = {}
    for path, original in originals.items():
        on_host = snapshot.arrays[path]
        if on_host.is_global and on_host.is_split:
            raise CheckpointError(
                f"'{path}' is spread over several processes, and a safetensors file is "
                "written by one. Use sv.save, and convert that checkpoint in a single process."
            )
        for entry, array in _pieces(original, on_host.joined(), names_of):
            for name in (entry.path, *entry.aliases):
                if name in owners:
                    raise CheckpointError(
                        f"rename gives the name '{name}' to both '{owners[name]}' and '{path}'. "
                        "Give each array a name of its own."
                    )
                owners[name] = path
            if convert is not None:
                entry, array = _converted(entry, array, convert, path)
            entries[entry.path], arrays[entry.path] = entry, array
    return entries, arrays


def _naming(rename: Any, paths: list[str]) -> Callable[[str], Names]:
    if rename is None:
        return str
    if callable(rename):
        return rename
    if not isinstance(rename, Mapping):
        raise TypeError(f"rename must be a dict of prefixes or a function, but got {rename!r}.")
    renamed, known = by_prefix(rename), prefixes_of(paths)
    unused = [old for old in rename if old.removesuffix(".") not in known]
    if unused:
        reverse = {new: old for old, new in rename.items()}
        is_reversed = all(old.removesuffix(".") in known for old in reverse)
        hint = f"Did you mean rename={reverse}?" if is_reversed else f"They look like {paths[:3]}."
        raise CheckpointError(
            f"rename matches no path of the target with {unused}. Here it maps the target's "
            f"prefixes, which end at a dot, to the stored ones. {hint}"
        )
    return renamed


def _pieces(
    entry: Entry, array: np.ndarray, names_of: Callable[[str], Names]
) -> list[tuple[Entry, np.ndarray]]:
    """What to store of one variable: its array, or each row of it, with an entry."""
    names = {path: names_of(path) for path in (entry.path, *entry.aliases)}
    paths = [path for path, name in names.items() if name is not None]
    paths.sort(key=lambda path: names[path] == path)  # those that were renamed come first
    if not paths:
        return []
    given: list[Any] = [names[path] for path in paths]
    if all(isinstance(name, str) for name in given):
        return [(_named(entry, given), array)]
    for name in given:
        is_list = isinstance(name, list | tuple) and all(isinstance(row, str) for row in name)
        if not is_list or entry.shape[:1] != (len(name),):
            raise CheckpointError(
                f"rename gave {name!r:.200} for '{paths[0]}', of the shape {entry.shape}. It must "
                "return a string, None, or a list with a string for each row."
            )
    row = dataclasses.replace(entry, shape=entry.shape[1:])
    rows = enumerate(zip(*given, strict=True))
    return [(_named(row, row_names), array[i, ...]) for i, row_names in rows]


def _named(entry: Entry, names: Sequence[str]) -> Entry:
    first, *others = dict.fromkeys(names)
    return dataclasses.replace(entry, path=first, aliases=tuple(others))


def _converted(
    entry: Entry, array: np.ndarray, convert: Convert, path: str
) -> tuple[Entry, np.ndarray]:
    given = array.view()
    given.flags.writeable = False  # on a CPU it is the variable's own memory
    result = np.asarray(unwrap(converted(convert, path, given)))
    if not result.dtype.isnative or not np.may_share_memory(result, array):
        # This copies, as `convert` may fill the same buffer again.
        result = result.astype(result.dtype.newbyteorder("="))
    if (result.shape, result.dtype) != (array.shape, array.dtype):
        entry = dataclasses.replace(
            entry, shape=result.shape, dtype=result.dtype.name, key_shape=()
        )
    return entry, result
