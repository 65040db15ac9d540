"""Small stateful programs, as nested tuples, and the changes made to the model between calls.

A program is a list of statements, each of which maps a vector `x` to a new one.
"""

from hypothesis import strategies as st

LANES = 2
STEPS = 2
DEPTH = 4

#: One variable of each of the other kinds: with scalar bounds, with bounds by element, with a
#: bijector that couples the elements, frozen, and a wrapped Flax parameter.
KINDS = ["rate", "bounded", "summed", "frozen", "flax"]
#: One array of a dict, of a quantity and of a sparse matrix.
INSIDE = ["item", "volts", "entries"]
WHOLE = ["a", "b", "c", "tie", *KINDS, *INSIDE]
#: Overlapping views: name -> (origin, index).
VIEWS = {"left": ("a", slice(0, 2)), "middle": ("a", slice(1, 3)), "picked": ("b", [3, 0])}
VIEWS["rates"] = ("rate", slice(2, 4))
PLACES = [*WHOLE, *VIEWS]

ONE_BODY = ["jit", "remat", "vmap", "scan", "scan_remat", "for_loop", "fori_loop", "while_loop"]
#: These pass `x` in and out in a dict, and find it there by its position.
ONE_BODY += ["jit_of_dict", "scan_of_dict", "shard_map"]
DERIVATIVES = ["grad", "vjp", "jacfwd", "jvp"]
TWO_BODIES = ["cond", "switch", "lane_cond"]
#: These are Python's own `try`, `if` and `with`, not transforms.
ROLLING_BACK = ["stack", "temporarily"]
PYTHON = ["attempt", "if_training", "twice", *ROLLING_BACK]
#: JAX's own, which cache by function. Inside a staged transform of ours they may read variables.
PLAIN = ["plain_jit", "plain_scan", "plain_cond", "plain_checkpoint"]
NOT_STAGED = {"vmap", *DERIVATIVES, *PYTHON, *PLAIN}
WRITING = {"write", "bump", "draw", "count", "hidden"}

#: Within a `shard_map` the oracle knows only one kind of lane, the device. And there JAX's reverse
#: mode sums over the devices, which no loop in Python does.
NOT_ON_DEVICES = {"shard_map", "vmap", "lane_cond", "hidden", "grad", "vjp"}
#: What may not occur anywhere inside a statement of each kind.
RULED_OUT = {"shard_map": NOT_ON_DEVICES, "grad": {"while_loop"}, "vjp": {"while_loop"}}
RULED_OUT |= dict.fromkeys(PLAIN, WRITING)


@st.composite
def statements(draw, around=()):
    """`around` has the kinds of the statements that this one is inside."""
    left_out = set().union(*(RULED_OUT.get(kind, ()) for kind in around))
    if NOT_STAGED.issuperset(around):
        left_out.update(PLAIN)

    def one_of(kinds):
        return draw(st.sampled_from([kind for kind in kinds if kind not in left_out]))

    if around and (len(around) == DEPTH or draw(st.integers(0, 9)) < 6):
        # In lanes a write that depends on `x` must be refused, so it is made rare there.
        in_lanes = "vmap" in around or "shard_map" in around
        writes = ["bump"] * 3 + ["write"] if in_lanes else ["bump", "write", "write", "write"]
        others = ["read", "read", "draw", "draw", "count", "layers", "gain", "hidden", "fail"]
        return one_of([*writes, *others, "setting", "setting"]), draw(st.sampled_from(PLACES))
    kind = one_of(ONE_BODY + DERIVATIVES + TWO_BODIES + (PYTHON + PLAIN if around else ["jit"] * 4))
    sizes = {"min_size": 1, "max_size": 2} if around else {"min_size": 2, "max_size": 4}
    bodies = st.lists(statements((*around, kind)), **sizes)
    if kind in PLAIN and WRITING.isdisjoint(left_out):
        # One function is used before and after a write to what it reads.
        place = draw(st.sampled_from(PLACES))
        return "twice", [(kind, [("read", place), *draw(bodies)]), ("bump", place)]
    return kind, *(draw(bodies) for _ in range(2 if kind in TWO_BODIES else 1))


changes = st.tuples(
    st.sampled_from(
        ["none", "look", "assign", "assign", "mode", "gain", "append", "rebind", "resize", "fail"]
        + ["setting", "unread"] * 3
    ),
    st.sampled_from(PLACES),
)


def cases(settings):
    """The outermost statement, the changes between its calls, whether small arrays are packed, and
    in which of these places the setting is kept."""
    return st.tuples(
        statements(),
        st.lists(changes, min_size=1, max_size=3),
        st.booleans(),
        st.sampled_from(settings),
    )
