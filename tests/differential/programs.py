"""Small stateful programs, as nested tuples, and the changes made to the model between calls.

A program is a list of statements, each of which maps a vector `x` to a new one.
"""

from hypothesis import strategies as st

from tests.differential.python_state import SETTINGS

LANES = 2
STEPS = 2
DEPTH = 4

WHOLE = ["a", "b", "c", "tie"]
#: Overlapping views: name -> (origin, index).
VIEWS = {"left": ("a", slice(0, 2)), "middle": ("a", slice(1, 3)), "picked": ("b", [3, 0])}
PLACES = [*WHOLE, *VIEWS]

ONE_BODY = ["jit", "remat", "vmap", "scan", "scan_remat", "for_loop", "fori_loop", "while_loop"]
#: These pass `x` in and out in a dict, and find it there by its position.
ONE_BODY += ["jit_of_dict", "scan_of_dict", "shard_map"]
DERIVATIVES = ["grad", "vjp", "jacfwd", "jvp"]
TWO_BODIES = ["cond", "switch", "lane_cond"]
#: These are Python's own `try`, `if` and `with VariableStack()`, not transforms.
PYTHON = ["attempt", "if_training", "stack"]
#: Within a `shard_map` the oracle knows only one kind of lane, the device. And there JAX's reverse
#: mode sums over the devices, which no loop in Python does.
NOT_ON_DEVICES = {"shard_map", "vmap", "lane_cond", "hidden", "grad", "vjp"}


@st.composite
def statements(draw, depth, in_vmap, in_reverse_mode, on_devices=False, top=False):
    left_out = NOT_ON_DEVICES if on_devices else set()
    if not top and (depth == 0 or draw(st.integers(0, 9)) < 6):
        # Under vmap a write that depends on `x` must be refused, so it is made rare there.
        writes = ["bump"] * 3 + ["write"] if in_vmap else ["bump", "write", "write", "write"]
        others = ["read", "read", "draw", "draw", "count", "layers", "gain", "hidden", "fail"]
        others = [kind for kind in [*others, "setting", "setting"] if kind not in left_out]
        return draw(st.sampled_from(writes + others)), draw(st.sampled_from(PLACES))
    kinds = ONE_BODY + DERIVATIVES + TWO_BODIES + (["jit"] * 4 if top else PYTHON)
    left_out = left_out | {"while_loop"} if in_reverse_mode else left_out
    kind = draw(st.sampled_from([kind for kind in kinds if kind not in left_out]))
    inner = statements(
        depth - 1,
        in_vmap or kind in ("vmap", "shard_map"),
        in_reverse_mode or kind in ("grad", "vjp"),
        on_devices or kind == "shard_map",
    )
    bodies = 2 if kind in TWO_BODIES else 1
    return kind, *(
        draw(st.lists(inner, min_size=2 if top else 1, max_size=4 if top else 2))
        for _ in range(bodies)
    )


changes = st.tuples(
    st.sampled_from(
        ["none", "look", "assign", "assign", "mode", "gain", "append", "rebind", "resize", "fail"]
        + ["setting"] * 3
    ),
    st.sampled_from(PLACES),
)

#: The outermost statement, the changes between its calls, whether small arrays are packed, and
#: where the setting is kept.
cases = st.tuples(
    statements(DEPTH, False, False, top=True),
    st.lists(changes, min_size=1, max_size=3),
    st.booleans(),
    st.sampled_from(list(SETTINGS)),
)
