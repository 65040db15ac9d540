"""Writers for test_durability.py to kill.

It imports everything once, and forks a fresh process for each line `mode folder` of its input.
"""

import itertools
import os
import sys

import numpy as np
import orbax.checkpoint  # noqa: F401

import statevar as sv
from statevar.checkpoints.stores import folders


def write_until_killed(mode, folder):
    """Prints `pid` when it starts, and each number once its save is known to be complete."""
    state = {"small": sv.Variable(5), "large": sv.Variable(100_000)}
    run = sv.Checkpointer(folder, state, keep=2)
    run.restore()
    if mode == "two-renames":
        folders._exchange = lambda a, b: False
    print(os.getpid(), flush=True)
    for number in itertools.count(int(sys.stdin.readline())):
        for variable in state.values():
            variable.value = np.full(variable.shape, number, np.float32)
        if mode == "background":
            run.save(number)
            run.wait()
        else:
            name = f"c{number}" if mode == "new" else "c"
            sv.save(f"{folder}/{name}", state, overwrite=True)
        os.write(1, b"%d\n" % number)  # `print` may be killed before its newline


while line := sys.stdin.readline():
    if (pid := os.fork()) == 0:
        try:
            write_until_killed(*line.rstrip("\n").split(" ", 1))
        finally:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    print("ended", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
