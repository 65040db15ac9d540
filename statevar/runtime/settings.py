"""`configure`: turning off what makes compiled functions fast."""

from __future__ import annotations

import contextlib
import dataclasses

from statevar.cells.watch_state import epochs, next_serial


@dataclasses.dataclass
class Settings:
    donation: bool = True
    packing: bool = True

    def change(self, donation: bool, packing: bool) -> None:
        if (donation, packing) != (self.donation, self.packing):
            self.donation, self.packing = donation, packing
            epochs.traces = epochs.structure = next_serial()  # every program was made for the old


settings = Settings()


def configure(
    *, donation: bool | None = None, packing: bool | None = None
) -> contextlib.AbstractContextManager[object]:
    """Turn buffer donation or the packing of small variables on or off, for all threads.

    The change takes effect at once, and compiled functions are traced again. In a `with`
    statement it is undone at the end of the block.

    Examples:
        >>> total = sv.Variable(0.0)
        >>> with sv.configure(donation=False, packing=False):
        ...     sv.jit(total.update)(1.0)
        >>> print(total.value)
        1.0
    """
    undo = contextlib.ExitStack()
    undo.callback(settings.change, settings.donation, settings.packing)
    settings.change(
        settings.donation if donation is None else bool(donation),
        settings.packing if packing is None else bool(packing),
    )
    return undo
