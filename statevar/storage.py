"""The modules of `statevar.storage` that version 1 pickles name, as aliases of today's."""

import sys
import types
from typing import Any

from statevar.checkpoints import checkpointer, exporting, save_restore
from statevar.checkpoints.formats import entries
from statevar.model_files import codecs, save_load

_ALIASES: dict[str, Any] = {
    "checkpoint": types.SimpleNamespace(
        **vars(save_restore), save_safetensors=exporting.save_safetensors
    ),
    "checkpointer": checkpointer,
    "codecs": codecs,
    "entries": entries,
    "model_files": save_load,
}

# Python imports this module on its way to one below it, and then looks in `sys.modules` first.
sys.modules.update({f"{__name__}.{name}": module for name, module in _ALIASES.items()})
globals().update(_ALIASES)
