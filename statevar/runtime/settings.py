"""`configure`: the settings of compiled functions."""

from __future__ import annotations

import contextlib
import dataclasses
import os

from statevar.cells.watch_state import epochs, next_serial


@dataclasses.dataclass
class Settings:
    donation: bool = True
    packing: bool = True
    watch: bool = True
    verify: bool = os.environ.get("STATEVAR_VERIFY", "").lower() not in ("", "0", "false")

    def change(self, new: dict[str, bool]) -> None:
        if not new.items() <= vars(self).items():
            vars(self).update(new)
            epochs.traces = epochs.structure = next_serial()  # every program was made for the old


settings = Settings()


def configure(
    *,
    donation: bool | None = None,
    packing: bool | None = None,
    watch: bool | None = None,
    verify: bool | None = None,
) -> contextlib.AbstractContextManager[object]:
    """Change how functions are compiled, for all threads.

    The change takes effect at once, and compiled functions are traced again. A setting that you
    leave out stays as it is.

    Args:
        donation: Whether a step may write its results over the variables' old values.
        packing: Whether many small variables are passed to a step as a few stacked arrays.
        watch: Whether globals, closures and ordinary objects are watched for changes. With False,
            only modules and variables are, and all else keeps the value that it had at the first
            trace, as in `jax.jit`.
        verify: For tests and debugging. With True, every call traces the function again, and
            raises `TraceError` if the cached program differs. The environment variable
            `STATEVAR_VERIFY=1` turns this on from the start.

    Returns:
        A context manager. In a `with` statement, the change is undone at the end of the block.

    Examples:
        >>> total = sv.Variable(0.0)
        >>> with sv.configure(donation=False, packing=False):
        ...     sv.jit(total.update)(1.0)
        >>> print(total.value)
        1.0
    """
    given = {"donation": donation, "packing": packing, "watch": watch, "verify": verify}
    undo = contextlib.ExitStack()
    undo.callback(settings.change, dataclasses.asdict(settings))
    settings.change({name: bool(value) for name, value in given.items() if value is not None})
    return undo
