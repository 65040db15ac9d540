"""Saving a whole model, structure included, and loading it without its constructor."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax

from statevar._util.user_code import warn
from statevar.checkpoints.formats import manifest
from statevar.checkpoints.snapshot import between_steps
from statevar.checkpoints.stores import drafts, store_for
from statevar.checkpoints.stores.failures import explained
from statevar.checkpoints.stores.files import has_bytes, version_of
from statevar.checkpoints.stores.locations import PathLike, holds_checkpoint, locate, surviving
from statevar.errors import CheckpointError
from statevar.model_files import text as text_format
from statevar.model_files.codecs import Codec, codecs_in_order
from statevar.model_files.decoder import Decoder
from statevar.model_files.encoder import Encoder
from statevar.model_files.floats import apply_floats, mark_floats
from statevar.model_files.index import Index
from statevar.model_files.names import Names
from statevar.model_files.values import (
    ARRAYS,
    WEIGHTS,
    ValueReader,
    place_values,
    require_values,
    write_values,
)

FORMAT = "statevar-model"
VERSION = 1
MOST_TEXT_BYTES = 256 << 20

_FORMATS = {".json": "json", ".yaml": "yaml", ".yml": "yaml"}
_MARK = re.compile(rf"""format["']?\s*:\s*["']?{FORMAT}""")
_ATTEMPT = re.compile(rf"""attempt["']?\s*:\s*["']?({drafts.PATTERN.pattern})""")


def describe(model: Any, *, codecs: Iterable[Codec] = ()) -> dict[str, Any]:
    """The structure of a model as JSON-ready data: what `save_model` writes to `model.json`.

    Args:
        model: A module, or anything else that a model file can hold. It may be abstract.
        codecs: Asked before the registered and the built-in ones.

    Returns:
        Nested dicts and lists.

    Raises:
        CheckpointError: If part of the model cannot be stored.

    Examples:
        >>> model = sv.Module()
        >>> model.width = 8
        >>> sv.describe(model)["model"]
        {'$module': 'statevar.Module', 'width': 8}
    """
    return _document(model, Encoder(codecs_in_order(codecs)), combine=False, weights=True)[0]


def save_model(
    path: PathLike,
    model: Any,
    *,
    format: str = "json",
    combine: bool = False,
    weights: bool = True,
    codecs: Iterable[Codec] = (),
    overwrite: bool = False,
) -> None:
    """Write a model's structure and values. A crash leaves the old or the new one whole.

    Args:
        path: The folder to make, or with `combine` the file.
        model: A module, or anything else that a model file can hold.
        format: `"json"` or `"yaml"`. A combined file named `.yaml` or `.yml` is always YAML.
        combine: Whether to write one text file, with at most 1,000,000 values inline.
        weights: Whether to store the values of variables. Without them, they load as zeros.
        codecs: Asked before the registered and the built-in ones.
        overwrite: Whether to replace a model at `path`. Nothing else is ever replaced.

    Raises:
        CheckpointError: If it cannot be stored or written. What was stored before is unharmed.

    Examples:
        >>> model = sv.Module()
        >>> model.w = sv.TrainVar(1.0)
        >>> sv.save_model("model.yaml", model, combine=True)
        >>> sv.load_model("model.yaml")
        Module(w=TrainVar(float32[], 1.0))
    """
    with between_steps("save a model"):
        _save(locate(path), model, format, combine, weights, codecs, overwrite)


def _save(
    target: Path,
    model: Any,
    format: str,
    combine: bool,
    weights: bool,
    codecs: Iterable[Codec],
    overwrite: bool,
) -> None:
    format = _chosen_format(format, target if combine else None)
    if jax.process_count() > 1:
        raise CheckpointError("save_model works in one process. Under jax.distributed use sv.save.")
    encoder = Encoder(codecs_in_order(codecs))
    document, others = _document(model, encoder, combine=combine, weights=weights, saving=True)
    content = _content(document, format)
    for name in encoder.superseded:
        warn(
            f"The model holds a class named {name}, but that name now means another class, which "
            "is the one that loading will build. If that is not meant, give it a name of its own."
        )
    stored = (node.get("$stored", "") for node, _, _ in encoder.arrays)
    has_weights = any(where.startswith(WEIGHTS) for where in stored)
    store = store_for(target)
    if combine:
        store.write_file(target, lambda new: new.write_bytes(content), overwrite, _check_ours)
        return
    with store.draft(target, f"model.{format}", overwrite, _check_ours) as draft:
        location, attempt = draft.site
        write_values(locate(location) / (attempt or ""), model, has_weights, others)
        draft.commit(_content({**document, "attempt": attempt}, format) if attempt else content)


def _content(document: dict[str, Any], format: str) -> bytes:
    try:
        text = text_format.to_yaml(document) if format == "yaml" else text_format.to_json(document)
        content = text.removesuffix("\n").encode() + b"\n"
    except ValueError as error:
        raise CheckpointError(f"Cannot write the model as {format.upper()}: {error}") from error
    if len(content) > MOST_TEXT_BYTES:
        raise CheckpointError(
            f"The model's structure takes more than {MOST_TEXT_BYTES >> 20} MiB of text, so it "
            "would not load. Keep long lists of numbers in arrays."
        )
    return content


def load_model(path: PathLike, *, allow: Any = (), codecs: Iterable[Codec] = ()) -> Any:
    """Build the model that `save_model` stored. No constructor runs.

    By default the file may name statevar's types, subclasses of `Module` and `Variable` that are
    already imported, and common activations, initializers and Optax factories.

    Args:
        path: A model's folder, the structure file in it, or a combined file.
        allow: What else the file may name: classes, functions, modules, or the dotted names of any
            of them, which are imported. A dict maps stored names to what they mean now.
        codecs: Used before the registered ones.

    Returns:
        The model. Its variables are not sharded.

    Raises:
        CheckpointError: If the file is damaged, has a mistake, or names what is not allowed.

    Examples:
        >>> model = sv.Module()
        >>> model.w, model.activation = sv.TrainVar(1.0), jax.nn.relu
        >>> sv.save_model("model", model)
        >>> sv.load_model("model")
        Module(w=TrainVar(float32[], 1.0), activation=relu)
    """
    with between_steps("load a model"):
        return _load(locate(path), Names(allow), codecs_in_order(codecs))


def _load(given: Path, names: Names, codecs: dict[str, Codec]) -> Any:
    with explained(f"read {given}"):
        file = _structure_file(surviving(given))
        before = version_of(file)
        text, document = _read(file)
    index = Index(file, text, document["model"])
    index.require_allowed(names)
    reader = ValueReader(file.parent / document.get("attempt", ""), document["weights"])
    model = Decoder(index, names, codecs, reader).decode(document["model"])
    with explained(f"read {given}"):
        if version_of(file) != before:  # the values may be those of a newer save
            raise CheckpointError(f"{given} was replaced while it was being read. Try again.")
    if reader.zeroed:
        warn(
            f"{given} was saved with weights=False, so its variables hold zeros. "
            "Assign them, or fill them with sv.restore."
        )
    return model


def _document(
    model: Any, encoder: Encoder, *, combine: bool, weights: bool, saving: bool = False
) -> tuple[dict[str, Any], dict[str, Any]]:
    document = {"format": FORMAT, "version": VERSION, "weights": bool(weights)}
    document["model"] = encoder.encode(model)
    if saving and weights:
        require_values(encoder.arrays)
    others = place_values(model, encoder.arrays, combine=combine, weights=weights)
    mark_floats(document)
    return document, others


def _chosen_format(format: str, file: Path | None) -> str:
    chosen = _FORMATS.get(f".{format}".lower())
    if chosen is None:
        raise ValueError(f"format must be 'json' or 'yaml', but got {format!r}.")
    by_name = chosen if file is None else _FORMATS.get(file.suffix.lower(), chosen)
    if (chosen, by_name) == ("yaml", "json"):
        raise ValueError(f"format='yaml' does not suit the name {file}. End it with .yaml.")
    return by_name


def _structure_file(path: Path) -> Path:
    if not path.exists():
        raise CheckpointError(f"There is no model at {path}: the path does not exist.")
    if path.is_file():
        return path
    found = [file for suffix in _FORMATS if (file := path / f"model{suffix}").is_file()]
    if len(found) > 1:
        names = " and ".join(file.name for file in found)
        raise CheckpointError(f"{path} holds {names}. Remove one, or give its path.")
    if not found:
        advice = " It is a checkpoint, with values only: use sv.restore."
        raise CheckpointError(
            f"There is no model.json or model.yaml in {path}.{advice * holds_checkpoint(path)}"
        )
    return found[0]


def _text(file: Path) -> str:
    if has_bytes(file, MOST_TEXT_BYTES + 1):
        raise ValueError(f"it is larger than {MOST_TEXT_BYTES >> 20} MiB")
    content = file.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise ValueError(f"line {line} is not UTF-8 text. Save the file as UTF-8") from None


def _read(file: Path) -> tuple[str, dict[str, Any]]:
    try:
        text = _text(file)
        if not text.strip():
            raise ValueError("it is empty")
        by_content = "json" if text.lstrip().startswith("{") else "yaml"
        is_json = _FORMATS.get(file.suffix.lower(), by_content) == "json"
        return text, _checked_header(
            text_format.from_json(text) if is_json else text_format.from_yaml(text)
        )
    except (ValueError, OverflowError, RecursionError) as error:
        raise CheckpointError(f"Cannot load {file}: {error}.") from None


def _checked_header(document: Any) -> dict[str, Any]:
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f"it is not a model file, which has the line `format: {FORMAT}`")
    apply_floats(document)
    version = document.get("version")
    if type(version) not in (int, float):
        raise ValueError(f"version must be a number with no quotes, not {version!r:.60}")
    if version != VERSION:
        raise ValueError(
            f"it has the version {version!r:.60}, and this statevar reads version {VERSION}. "
            "For a newer file, upgrade statevar"
        )
    if "attempt" in document and not drafts.PATTERN.fullmatch(str(document["attempt"])):
        raise ValueError("attempt must be the name of the folder that has its values")
    if document.keys() - {"attempt"} != {"format", "version", "weights", "model"}:
        raise ValueError(
            f"its keys must be format, version, weights and model, not {list(document)!s:.200}"
        )
    if type(document["weights"]) is not bool:
        raise ValueError("weights must be true or false")
    return document


def _check_ours(path: Path) -> str | None:
    """Raise unless statevar wrote all that is at `path`. Gives the attempt that is committed."""
    advice = "statevar deletes only what it wrote: move that away, or pick another path."
    file = None
    with contextlib.suppress(CheckpointError, ValueError):
        found = _structure_file(path)
        file = found if _MARK.search(_text(found)) else None
    if file is None:
        raise CheckpointError(f"{path} is not a statevar model. {advice}")
    children = sorted(path.iterdir()) if path.is_dir() else []
    for child in children:
        if child.name in (WEIGHTS, ARRAYS):
            manifest.check_ours(child)
        elif child != file and not drafts.PATTERN.fullmatch(child.name):
            raise CheckpointError(f"{path} also holds {child.name}. {advice}")
    attempt = _ATTEMPT.search(_text(file))
    return attempt and attempt[1]
