"""The switches for donation and packing."""

from __future__ import annotations

import contextlib
import dataclasses

from statevar.core.cell import epochs, next_serial


@dataclasses.dataclass
class _Settings:
    donation: bool = True
    packing: bool = True


settings = _Settings()


def configure(
    *, donation: bool | None = None, packing: bool | None = None
) -> contextlib.AbstractContextManager[object]:
    """Turn buffer donation or the packing of small variables on or off, for all threads.

    The change takes effect at once, and compiled functions are traced again. In a `with`
    statement it is undone at the end of the block.
    """
    undo = contextlib.ExitStack()
    undo.callback(_apply, settings.donation, settings.packing)
    _apply(
        settings.donation if donation is None else bool(donation),
        settings.packing if packing is None else bool(packing),
    )
    return undo


def _apply(donation: bool, packing: bool) -> None:
    if (donation, packing) != (settings.donation, settings.packing):
        settings.donation, settings.packing = donation, packing
        epochs.traces = epochs.structure = next_serial()
