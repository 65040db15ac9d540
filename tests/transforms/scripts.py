"""Small programs as text, each run as a script would be, with globals of its own."""

import textwrap

import statevar as sv

PRELUDE = """
import argparse, collections, dataclasses, enum, functools, operator, threading, types, typing
import jax, jax.numpy as jnp, numpy as np, optax, statevar as sv

@dataclasses.dataclass
class Config:
    k: float = 1.0
    epoch: int = 0

class Net(sv.Module): pass
class Plain: pass
m, cfg, k = Net(), Config(), 1.0
"""


def script(*parts):
    scope = {"__name__": "__main__"}
    for part in (PRELUDE, *parts):
        exec(textwrap.dedent(part), scope)
    return scope


def lines(text):
    return text.replace(" | ", "\n")


def counted(setup, statement):
    body = lines(statement)
    scope = script("traces = []", lines(setup), f"def f(x):\n traces.append(1)\n {body}\n return x")
    return scope, sv.jit(scope["f"])
