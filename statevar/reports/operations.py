"""A traced model as one flat list of operations, each with the layer call that it belongs to."""

from __future__ import annotations

import dataclasses
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from statevar import _jax
from statevar.reports.interception import TAG, TracedCall

ACTIVATIONS = frozenset(
    """celu elu gelu glu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid log_softmax mish
    relu relu6 selu sigmoid silu soft_sign softmax softplus sparse_plus squareplus tanh""".split()  # noqa: SIM905
)
#: Library functions that are shown whole, not as the primitives that they are made of.
FUNCTIONS = ACTIVATIONS | {"dot_product_attention", "mean", "resize", "standardize", "var", "where"}

_LIBRARIES = (_jax.JAX_DIR, f"{os.sep}flax{os.sep}")
_PLAIN_NAMES = {
    "concatenate": "concat",
    "conv_general_dilated": "conv",
    "dot_general": "matmul",
    "logistic": "sigmoid",
    "reduce_window_max": "max pool",
    "reduce_window_min": "min pool",
    "reduce_window_sum": "pool",
    "reduce_window": "pool",
}


@dataclasses.dataclass(eq=False)
class Call:
    """One call of a layer in the traced program."""

    traced: TracedCall
    parent: Call | None
    #: How often it runs: the steps of the loops and the lanes of the maps around it.
    repeats: int = 1

    def __post_init__(self) -> None:
        self.layer = self.traced.layer
        #: From the model's own call down to this one.
        self.lineage: tuple[Call, ...] = (*(self.parent.lineage if self.parent else ()), self)


@dataclasses.dataclass(eq=False)
class Value:
    aval: _jax.Aval
    #: For the carry of a loop, what it is at the next step.
    fed_back: Value | None = None


@dataclasses.dataclass
class Operation:
    """`name` is `mark` where a call returns an array, and `enter` or `leave` at a loop's edge."""

    name: str
    call: Call | None
    inputs: list[Value]
    outputs: list[Value]
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: The same for the primitives that one line of the user's code made with one of `FUNCTIONS`.
    site: int | None = None


class Flattener:
    def __init__(self, traced: Sequence[TracedCall]) -> None:
        self._traced = traced
        self.operations: list[Operation] = []

    def run(
        self, jaxpr: _jax.Jaxpr, inputs: Sequence[Value], outer: Call | None = None, steps: int = 1
    ) -> list[Value]:
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip(jaxpr.invars[::-1], inputs[::-1], strict=False))

        def value_of(var: Any) -> Value:
            return (None if isinstance(var, _jax.Literal) else values.get(var)) or Value(var.aval)

        # A scope with no mark beside it is a remnant of a trace that a transform threw away.
        marks = {tag: eqn for eqn in reversed(jaxpr.eqns) if (tag := _mark_of(eqn))}
        calls: dict[str, Call] = {}
        for eqn in jaxpr.eqns:
            call = outer
            # The backward pass keeps the scopes of the forward one, but is no call of its layers.
            scopes = str(eqn.source_info.name_stack).partition("transpose(")[0]
            for tag in re.findall(f"{TAG}[0-9]+", scopes):
                if tag in marks:
                    if tag not in calls:
                        calls[tag] = self._new_call(tag, marks[tag], call, steps)
                    call = calls[tag]
            outputs = self._expand(eqn, list(map(value_of, eqn.invars)), call, steps)
            values.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(value_of, jaxpr.outvars))

    def _new_call(self, tag: str, mark: Any, parent: Call | None, steps: int) -> Call:
        traced = self._traced[int(tag.removeprefix(TAG))]
        size = traced.sizes[0] if traced.sizes else 0
        lanes = math.prod(mark.outvars[0].aval.shape) // size if size else 1
        return Call(traced, parent, steps * lanes)

    def _expand(self, eqn: Any, inputs: list[Value], call: Call | None, steps: int) -> list[Value]:
        primitive, params = eqn.primitive.name, eqn.params
        bodies = list(_bodies(params))
        outputs = [Value(var.aval) for var in eqn.outvars]
        function, site = _function_of(eqn, bodies)
        is_backward = "transpose(" in str(eqn.source_info.name_stack)
        name = "mark" if _mark_of(eqn) else function or _PLAIN_NAMES.get(primitive, primitive)
        if is_backward:
            name, site = "grad", 0
        elif function or not bodies:
            pass
        elif primitive == "cond":
            branches = [self.run(body, inputs[1:], call, steps) for body in bodies]
            for output, *options in zip(outputs, *branches, strict=True):
                self.operations.append(Operation("cond", call, [inputs[0], *options], [output]))
            return outputs
        elif primitive == "while":
            test, body = params["cond_nconsts"], params["body_nconsts"]
            carry = [self._enter(value, value.aval, call) for value in inputs[test + body :]]
            self.run(params["cond_jaxpr"], inputs[:test] + carry, call, steps)
            results = self.run(
                params["body_jaxpr"], inputs[test : test + body] + carry, call, steps
            )
            return self._close_loop(carry, results, outputs, call)
        elif _has_signature(bodies[0], eqn) and len(bodies) == 1:
            if primitive == "scan":
                return self._scan(bodies[0], inputs, outputs, call, steps * params["length"])
            return self.run(bodies[0], inputs, call, steps)
        else:  # how the inputs reach these bodies is unknown, so each may depend on all
            for body in filter(_has_marks, bodies):
                given = [Value(var.aval) for var in body.invars]
                self.operations.append(Operation(name, call, inputs, given))
                inputs = inputs + self.run(body, given, call, steps)
        self.operations.append(Operation(name, call, inputs, outputs, params, site))
        return outputs

    def _scan(
        self, body: Any, inputs: list[Value], outputs: list[Value], call: Call | None, steps: int
    ) -> list[Value]:
        # What is sliced or stacked has one more axis outside. JAX's own counts differ by version.
        carried = sum(
            a.aval.ndim == b.aval.ndim for a, b in zip(outputs, body.outvars, strict=True)
        )
        whole = sum(a.aval.ndim == b.aval.ndim for a, b in zip(inputs, body.invars, strict=True))
        inner = [self._enter(a, b.aval, call) for a, b in zip(inputs, body.invars, strict=True)]
        results = self.run(body, inner, call, steps)
        return self._close_loop(inner[whole - carried : whole], results, outputs, call)

    def _close_loop(
        self, carry: list[Value], results: list[Value], outputs: list[Value], call: Call | None
    ) -> list[Value]:
        for value, following in zip(carry, results, strict=False):
            value.fed_back = following
        loop = {"fed_back": set(results[: len(carry)])}
        for result, output in zip(results, outputs, strict=True):
            self.operations.append(Operation("leave", call, [result], [output], loop))
        return outputs

    def _enter(self, value: Value, aval: _jax.Aval, call: Call | None) -> Value:
        self.operations.append(Operation("enter", call, [value], [Value(aval)]))
        return self.operations[-1].outputs[0]


def _mark_of(eqn: Any) -> str | None:
    name = eqn.params.get("name") if eqn.primitive.name == "name" else None
    return name if isinstance(name, str) and name.startswith(TAG) else None


def _has_marks(jaxpr: _jax.Jaxpr) -> bool:
    return any(_mark_of(eqn) or any(map(_has_marks, _bodies(eqn.params))) for eqn in jaxpr.eqns)


def _bodies(params: dict[str, Any]) -> Iterator[_jax.Jaxpr]:
    for value in params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if _jax.is_jaxpr(item):
                yield getattr(item, "jaxpr", item)


def _has_signature(body: _jax.Jaxpr, eqn: Any) -> bool:
    return (len(body.invars), len(body.outvars)) == (len(eqn.invars), len(eqn.outvars))


def _function_of(eqn: Any, bodies: list[_jax.Jaxpr]) -> tuple[str | None, int | None]:
    """The outermost of `FUNCTIONS` that the user's code called to make `eqn`, and from where."""
    found: tuple[str | None, int | None] = None, None
    if eqn.primitive.name == "jit" and (name := eqn.params["name"].lstrip("_")) in FUNCTIONS:
        found = name, None
    traceback = eqn.source_info.traceback
    codes, positions = traceback.raw_frames() if traceback else ((), ())
    for i, code in enumerate(codes):
        if not any(library in code.co_filename for library in _LIBRARIES):
            break
        if code.co_name in FUNCTIONS:
            found = code.co_name, hash(tuple(positions[i + 1 :]))
    # A user's function may have the same name, and call layers.
    return (None, None) if found[0] and any(map(_has_marks, bodies)) else found
