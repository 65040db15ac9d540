"""The places in which a program can keep a setting, other than a module's own attribute."""

_PRELUDE = """
import argparse, dataclasses, types
import jax.numpy as jnp, numpy as np

@dataclasses.dataclass
class Config:
    k: float = 0.0

class Layer:
    k = 0.0
    def constant(self): return 0.0

def closure():
    k = 0.0
    def change(new):
        nonlocal k
        k = new
    return (lambda: k), change

k, array, layer, config, options = 0.0, jnp.zeros(()), Layer(), Config(), argparse.Namespace(k=0.0)
table, mask, (get, put) = {"rates": [0.0]}, np.zeros(4), closure()
settings = types.ModuleType("settings")
settings.k = model.a.k = 0.0
model.config, model.mask = Config(), np.zeros(4)
plain, look_up = {"k": 0.0}, lambda given, key: given[key]
"""

#: Changes something beside each setting.
_CHANGE_OTHERS = """
other = len(table)
for holder in config, options, settings, layer, Layer, model, model.config:
    holder.other = other
table[other] = plain["other"] = other
table["rates"].append(other)
"""

#: An expression that reads the setting, which is 0 at first, and a statement that makes it `new`.
SETTINGS = {
    "global": ("k", "k = new"),
    "global array": ("array", "array = jnp.float32(new)"),
    "closure": ("get()", "put(new)"),
    "dataclass": ("config.k", "config.k = new"),
    "rebound dataclass": ("config.k", "config = Config(new)"),
    "dataclass on a module": ("model.config.k", "model.config.k = new"),
    "namespace": ("options.k", "options.k = new"),
    "item": ("table['rates'][0]", "table['rates'][0] = new"),
    "dict to a helper": ("look_up(plain, 'k')", "plain['k'] = new"),
    "numpy": ("mask", "mask[:] = new"),
    "numpy on a module": ("model.mask", "model.mask[:] = new"),
    "attribute of a variable": ("model.a.k", "model.a.k = new"),
    "settings module": ("settings.k", "settings.k = new"),
    "class attribute": ("layer.k", "Layer.k = new"),
    "method": ("layer.constant()", "Layer.constant = (lambda k: lambda self: k)(new)"),
    "class": ("layer.k", "layer.__class__ = type('Other', (Layer,), {'k': new})"),
}


class Setting:
    """A script with one setting. It runs in a scope of its own, so that no case sees another's."""

    def __init__(self, name, model):
        reading, self._change = SETTINGS[name]
        self._scope = {"__name__": "__main__", "model": model}
        exec(_PRELUDE, self._scope)
        self.read = eval(f"lambda: {reading}", self._scope)

    def change_others(self):
        exec(_CHANGE_OTHERS, self._scope)

    def change(self, new):
        self._scope["new"] = new
        exec(self._change, self._scope)
