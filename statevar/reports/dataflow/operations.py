"""A traced model as one flat list of operations, each with the layer call that it belongs to."""

from __future__ import annotations

import dataclasses
import math
import os
import re
from collections.abc import Sequence
from typing import Any

from statevar import _jax
from statevar._jax import costs, jaxprs
from statevar.reports.dataflow.recorder import TAG, TracedCall
from statevar.reports.dataflow.routines import Routine, routine_of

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
    #: An aval, but not always that of an array.
    aval: Any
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
    #: For all steps of the loops around it.
    cost: costs.Cost = costs.Cost()  # noqa: RUF009
    #: The solver or derivative that it is a part of.
    routine: Routine | None = None


class Flattener:
    def __init__(self, traced: Sequence[TracedCall]) -> None:
        self._traced = traced
        self.operations: list[Operation] = []

    def run(
        self, jaxpr: _jax.Jaxpr, inputs: Sequence[Value], outer: Call | None = None, steps: int = 1
    ) -> list[Value]:
        """Add the operations of `jaxpr`, which runs `steps` times in the call `outer`."""
        # From the end, since the inputs of an equation may start with the constants of its body.
        values = dict(zip(jaxpr.invars[::-1], inputs[::-1], strict=False))

        def value_of(var: Any) -> Value:
            return (None if isinstance(var, _jax.Literal) else values.get(var)) or Value(var.aval)

        # A scope with no mark beside it is a remnant of a trace that a transform threw away.
        marks = {tag: eqn for eqn in reversed(jaxpr.eqns) if (tag := _mark_of(eqn))}
        calls: dict[str, Call] = {}
        for eqn in jaxpr.eqns:
            call = outer
            # The backward pass keeps the scopes of the forward one, but is no call of its layers.
            scopes, _ = jaxprs.forward_scopes(eqn)
            for tag in re.findall(f"{TAG}[0-9]+", scopes):
                if tag in marks:
                    if tag not in calls:
                        calls[tag] = self._new_call(tag, marks[tag], call, steps)
                    call = calls[tag]
            first = len(self.operations)
            outputs = self._expand(eqn, list(map(value_of, eqn.invars)), call, steps)
            if (routine := routine_of(eqn)) is not None:
                for operation in self.operations[first:]:
                    operation.routine = routine
            values.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(value_of, jaxpr.outvars))

    def _new_call(self, tag: str, mark: _jax.Equation, parent: Call | None, steps: int) -> Call:
        traced = self._traced[int(tag.removeprefix(TAG))]
        size = traced.sizes[0] if traced.sizes else 0
        lanes = math.prod(jaxprs.shape_of(mark.outvars[0])) // size if size else 1
        return Call(traced, parent, steps * lanes)

    def _expand(
        self, eqn: _jax.Equation, inputs: list[Value], call: Call | None, steps: int
    ) -> list[Value]:
        primitive, params = jaxprs.primitive_name(eqn), jaxprs.parameters(eqn)
        bodies = list(jaxprs.bodies(eqn))
        outputs = [Value(var.aval) for var in eqn.outvars]
        function, site = _function_of(eqn, bodies)
        _, is_backward = jaxprs.forward_scopes(eqn)
        name = "mark" if _mark_of(eqn) else function or _PLAIN_NAMES.get(primitive, primitive)
        if is_backward:
            name, site = "grad", 0
        elif function or not bodies or primitive == "pallas_call":
            pass
        elif primitive == "cond":
            branches = [self.run(body, inputs[1:], call, steps) for body in bodies]
            for output, *options in zip(outputs, *branches, strict=True):
                self.operations.append(Operation("cond", call, [inputs[0], *options], [output]))
            return outputs
        elif primitive == "while":
            loop = jaxprs.while_loop(eqn)
            first_of_body = loop.test_constants
            first_carried = first_of_body + loop.body_constants
            carry = [self._enter(value, value.aval, call) for value in inputs[first_carried:]]
            unknown = costs.Cost(0, frozenset({costs.FURTHER_PASSES}))
            self.operations.append(Operation("while", call, [], [], cost=unknown))
            self.run(loop.test, inputs[:first_of_body] + carry, call, steps)
            results = self.run(loop.body, inputs[first_of_body:first_carried] + carry, call, steps)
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
        is_counted = is_backward or function or not any(map(_has_marks, bodies))
        cost = costs.cost(eqn).times(steps) if is_counted else costs.Cost()
        self.operations.append(Operation(name, call, inputs, outputs, params, site, cost))
        return outputs

    def _scan(
        self,
        body: _jax.Jaxpr,
        inputs: list[Value],
        outputs: list[Value],
        call: Call | None,
        steps: int,
    ) -> list[Value]:
        # What is sliced or stacked has one more axis outside. JAX's own counts differ by version.
        carried = _count_same_rank(outputs, body.outvars)
        unsliced = _count_same_rank(inputs, body.invars)
        inner = [self._enter(a, b.aval, call) for a, b in zip(inputs, body.invars, strict=True)]
        results = self.run(body, inner, call, steps)
        return self._close_loop(inner[unsliced - carried : unsliced], results, outputs, call)

    def _close_loop(
        self, carry: list[Value], results: list[Value], outputs: list[Value], call: Call | None
    ) -> list[Value]:
        for value, following in zip(carry, results, strict=False):
            value.fed_back = following
        loop = {"fed_back": set(results[: len(carry)])}
        for result, output in zip(results, outputs, strict=True):
            self.operations.append(Operation("leave", call, [result], [output], loop))
        return outputs

    def _enter(self, value: Value, aval: object, call: Call | None) -> Value:
        self.operations.append(Operation("enter", call, [value], [Value(aval)]))
        return self.operations[-1].outputs[0]


def _count_same_rank(outside: list[Value], inside: Sequence[_jax.Atom]) -> int:
    pairs = zip(outside, inside, strict=True)
    return sum(value.aval.ndim == len(jaxprs.shape_of(atom)) for value, atom in pairs)


def _mark_of(eqn: _jax.Equation) -> str | None:
    name = jaxprs.checkpoint_name(eqn)
    return name if isinstance(name, str) and name.startswith(TAG) else None


def _has_marks(jaxpr: _jax.Jaxpr) -> bool:
    return any(_mark_of(eqn) or any(map(_has_marks, jaxprs.bodies(eqn))) for eqn in jaxpr.eqns)


def _has_signature(body: _jax.Jaxpr, eqn: _jax.Equation) -> bool:
    return (len(body.invars), len(body.outvars)) == (len(eqn.invars), len(eqn.outvars))


def _function_of(eqn: _jax.Equation, bodies: list[_jax.Jaxpr]) -> tuple[str | None, int | None]:
    """The outermost of `FUNCTIONS` that the user's code called to make `eqn`, and from where."""
    found: tuple[str | None, int | None] = None, None
    if (name := (jaxprs.called_name(eqn) or "").lstrip("_")) in FUNCTIONS:
        found = name, None
    codes, positions = jaxprs.python_stack(eqn)
    for i, code in enumerate(codes):
        if not any(library in code.co_filename for library in _LIBRARIES):
            break
        if code.co_name in FUNCTIONS:
            found = code.co_name, hash(tuple(positions[i + 1 :]))
    # A user's function may have the same name, and call layers.
    return (None, None) if found[0] and any(map(_has_marks, bodies)) else found
