"""The progress bar of a long save or restore."""

from __future__ import annotations

from typing import Any

import tqdm

DELAY_SECONDS = 1.0


def bytes_bar(label: str, total: int, shown: bool = True) -> Any:
    """A bar that appears only on a terminal, and only once the work has proved slow."""
    return tqdm.tqdm(
        desc=label,
        total=total,
        unit="B",
        unit_scale=True,
        unit_divisor=1024,
        delay=DELAY_SECONDS,
        leave=False,
        disable=None if shown else True,
    )
