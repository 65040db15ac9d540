"""Every kind of variable against every operation, in 32 and in 64 bits.

A cell of the table is right, or it is listed in `REFUSED` and raises an error of ours that names
the variable. STATEVAR_BITS picks one precision.
"""

import os
import re
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

import jax
import pytest

import statevar as sv
from tests.table.kinds import KINDS
from tests.table.operations import OPERATIONS, Case

DERIVATIVES = ["grad*", "jacfwd", "jvp"]
MAPPINGS = ["vmap, axis*", "vmap, both axes", "vmap, mapped=", "vmap of a jit", "for_loop*"]
#: All others need the variable's value.
WITHOUT_A_VALUE = [
    "constrained",
    "eval_shape",
    "map_values",
    "temporarily",
    "temporarily in plain JAX",
]
WITHOUT_A_VALUE += ["stacked by vmap", "stack, assign", "deepcopy", "clone", "pickle", "pytree"]
WITHOUT_A_VALUE += ["checkpoint", "checkpoint, not packed", "Checkpointer", "safetensors"]
WITHOUT_A_VALUE += ["restore from a dict", "stats", "summary", "plot", "repr"]

#: The kinds, the operations as globs, and the reason as the error gives it.
REFUSED = [
    (["abstract"], OPERATIONS.keys() - WITHOUT_A_VALUE, "is abstract|has no value"),
    (["stream", "streams", "integer", "int4"], DERIVATIVES, "Cannot differentiate"),
    (["stream"], MAPPINGS, "nothing to map over"),
    (["sparse"], MAPPINGS, "no slice for each row|Cannot map .* of shape"),
    (["view"], MAPPINGS, "Cannot map over a view"),
    (["view"], ["stack_modules", "stacked by vmap"], "was made for 2 axes"),
    (["view"], ["temporarily in plain JAX"], "would let JAX freeze its value"),
    (["int4"], ["safetensors"], "safetensors cannot hold"),
]

#: Outside transforms, `.value` is the array on the host, which JAX does not mix with others.
REFUSED_BY_JAX = [("offloaded", "eager"), ("offloaded", "capture")]

_NAMES_THE_VARIABLE = re.compile(
    r"'state\.[\w.]+'|'(\w+\.)*(v|origin|layer|kernel)(\.\w+)?'|made at \S*kinds\.py"
)


PLACED = ("sharded", "offloaded", "by columns")


def placement(variable):
    """Of the array that is stored, which a read would fetch from the host."""
    leaf = jax.tree.leaves(variable)[0] if type(variable) is sv.TrainVar else None
    if not isinstance(leaf, jax.Array) or not leaf.committed:
        return None
    return leaf.sharding.shard_shape(leaf.shape), leaf.sharding.memory_kind, leaf.format.layout


def reason_for(kind, operation):
    for kinds, globs, reason in REFUSED:
        if kind in kinds and any(fnmatchcase(operation, glob) for glob in globs):
            return reason
    return None


@pytest.fixture(scope="module", params=map(int, os.getenv("STATEVAR_BITS", "32 64").split()))
def bits(request):
    # Not the context manager, which would leave out the threads that save.
    jax.config.update("jax_enable_x64", request.param == 64)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def folder():
    """pytest's `tmp_path` lists all earlier folders, which is slow with thousands of tests."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_cell(bits, operation, kind, folder):
    value = KINDS[kind].value()
    case = Case(KINDS[kind], value, KINDS[kind].model(value), folder)
    reason = reason_for(kind, operation)
    if (kind, operation) in REFUSED_BY_JAX:
        with pytest.raises(ValueError, match="memory_space"):
            OPERATIONS[operation](case)
    elif reason is None:
        before = placement(case.variable)
        OPERATIONS[operation](case)
        if kind in PLACED and operation != "shard":
            assert placement(case.variable) == before
    else:
        with pytest.raises(sv.StateError, match=reason) as refusal:
            OPERATIONS[operation](case)
        assert _NAMES_THE_VARIABLE.search(str(refusal.value))
