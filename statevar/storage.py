"""The modules of `statevar.storage` that version 1 pickles name, as aliases of today's."""

import sys

from statevar.checkpoints import checkpointer, save_restore
from statevar.checkpoints.formats import entries
from statevar.model_files import codecs, save_load

_ALIASES = {
    "checkpoint": save_restore,
    "checkpointer": checkpointer,
    "codecs": codecs,
    "entries": entries,
    "model_files": save_load,
}

# Python imports this module on its way to one below it, and then looks in `sys.modules` first.
sys.modules.update({f"{__name__}.{name}": module for name, module in _ALIASES.items()})
globals().update(_ALIASES)
