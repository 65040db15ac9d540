"""The switches for donation and packing, which `sv.configure` sets."""

from __future__ import annotations

import dataclasses

from statevar.core.cell import epochs, next_serial


@dataclasses.dataclass
class Settings:
    donation: bool = True
    packing: bool = True

    def change(self, donation: bool, packing: bool) -> None:
        if (donation, packing) != (self.donation, self.packing):
            self.donation, self.packing = donation, packing
            epochs.traces = epochs.structure = next_serial()  # every program was made for the old


settings = Settings()
