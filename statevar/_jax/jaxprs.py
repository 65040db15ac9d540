"""Reading and rewriting jaxprs, JAX's record of a traced function as a list of equations."""

from __future__ import annotations

import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.core
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

#: Up to JAX 0.10, one with values for its constants is a `ClosedJaxpr`, which has the same fields.
Jaxpr: TypeAlias = core.Jaxpr
Equation: TypeAlias = core.JaxprEqn
Var: TypeAlias = core.Var
Literal: TypeAlias = core.Literal
#: An input of an equation, or an output of a jaxpr.
Atom: TypeAlias = Var | Literal

#: The primitives that compute each element of their result from the same element of each input.
ELEMENTWISE = frozenset(
    {
        *("add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "max", "min"),
        *("sqrt", "rsqrt", "square", "pow", "integer_pow", "exp", "expm1", "log", "log1p"),
        *("tanh", "logistic", "sin", "cos", "floor", "ceil", "convert_element_type"),
        *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "select_n"),
    }
)


def is_jaxpr(value: object) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)  # type: ignore[attr-defined]


def constants(jaxpr: Jaxpr) -> Sequence[object]:
    """The values that `jaxpr` closes over, if it carries them."""
    return jaxpr.consts if isinstance(jaxpr, core.ClosedJaxpr) else ()  # type: ignore[attr-defined]


def open_jaxpr(closed: Jaxpr) -> Jaxpr:
    """The same computation with its constants as leading inputs, and none of their values."""
    inputs = [*closed.constvars, *closed.invars]
    debug_info = closed.debug_info._replace(arg_names=None)
    return Jaxpr(
        [], inputs, closed.outvars, closed.eqns, closed.effects, debug_info, closed.is_high
    )


def with_results(jaxpr: Jaxpr, equations: list[Equation], results: list[Atom]) -> Jaxpr:
    """A jaxpr with the inputs of `jaxpr`, and other equations and results."""
    debug_info = jaxpr.debug_info._replace(result_paths=None)
    return Jaxpr([], jaxpr.invars, results, equations, jaxpr.effects, debug_info, jaxpr.is_high)


def eval_jaxpr(jaxpr: Jaxpr, *inputs: object) -> list[jax.Array]:
    """Run an open jaxpr, under whatever trace is current."""
    return jax.core.eval_jaxpr(jaxpr, [], *inputs)


def embed(jaxpr: Jaxpr, *inputs: jax.Array) -> list[jax.Array]:
    """As `eval_jaxpr` under a `jit`, but without tracing each equation again."""
    call = primitives.closed_call_p
    has_same_types = all(
        jax.typeof(x) == var.aval for x, var in zip(inputs, jaxpr.invars, strict=True)
    )
    if call.name != "eval_jaxpr" or not has_same_types:  # JAX 0.10 has no such primitive
        return eval_jaxpr(jaxpr, *inputs)
    return call.bind(*inputs, call_jaxpr=jaxpr)


def shape_of(atom: Atom) -> tuple[int, ...]:
    """Tokens and other values that are no arrays have no axes."""
    return atom.aval.shape if isinstance(atom.aval, jax.core.ShapedArray) else ()


def bytes_computed(jaxpr: Jaxpr) -> int:
    """The size of the results of all equations together, as a rough measure of the work."""
    avals = (var.aval for equation in jaxpr.eqns for var in equation.outvars)
    return sum(a.size * a.dtype.itemsize for a in avals if isinstance(a, jax.core.ShapedArray))


def primitive_name(equation: Equation) -> str:
    return equation.primitive.name


def is_callback(equation: Equation) -> bool:
    return "callback" in equation.primitive.name or equation.primitive.name == "debug_print"


def identity(atom: Atom) -> Hashable:
    """Equal for atoms that are known to have the same value. Literals cannot be hashed."""
    if isinstance(atom, Literal):
        return atom.aval, np.asarray(atom.val).tobytes()
    return atom


def operation(equation: Equation) -> Hashable:
    """Equal for equations that do the same thing to inputs of the same types."""
    input_types = tuple(atom.aval for atom in equation.invars)
    return equation.primitive, tuple(equation.params.items()), input_types


def apply(equation: Equation, *inputs: object) -> jax.Array:
    """Do what an equation with one result does, to other inputs."""
    return equation.primitive.bind(*inputs, **equation.params)


def needed_for(jaxpr: Jaxpr, results: Sequence[Atom]) -> tuple[set[Hashable], list[Equation]]:
    """The identities of the values that `results` depend on, and the equations to run for them."""
    live, needed = set(map(identity, results)), []
    for equation in reversed(jaxpr.eqns):
        if equation.effects or not live.isdisjoint(equation.outvars):
            live.update(map(identity, equation.invars))
            needed.append(equation)
    return live, needed[::-1]


def inlined(jaxpr: Jaxpr, wanted: Callable[[Jaxpr], bool]) -> Jaxpr:
    """`jaxpr` with the equations of the inner `jit`s that are `wanted` in place of their calls."""
    equations: list[Equation] = []
    #: What stands for each result of a call that is gone.
    replaced: dict[Atom, Atom] = {}
    for equation in jaxpr.eqns:
        operands = _renamed(equation.invars, replaced)
        if not (_is_plain_call(equation) and wanted(equation.params["jaxpr"])):
            equations.append(equation.replace(invars=operands))
            continue
        body = equation.params["jaxpr"]
        names: dict[Atom, Atom] = dict(zip(body.invars, operands, strict=True))
        for step in body.eqns:
            # Several calls may share one body, so each gets variables of its own.
            names.update({var: Var(var.aval) for var in step.outvars})
            inputs, results = _renamed(step.invars, names), _renamed(step.outvars, names)
            equations.append(step.replace(invars=inputs, outvars=results))
        replaced.update(zip(equation.outvars, _renamed(body.outvars, names), strict=True))
    return with_results(jaxpr, equations, _renamed(jaxpr.outvars, replaced))


def with_tracers_lifted(closed: Jaxpr) -> tuple[Jaxpr, list[object]]:
    """`open_jaxpr` and its constants, among which are now the tracers that inner `jit`s held.

    JAX leaves a tracer there if a derivative rule closes over it, and then cannot compile that.
    """
    jaxpr, count = open_jaxpr(closed), len(constants(closed))
    inputs = {id(x): (x, var) for x, var in zip(constants(closed), jaxpr.invars, strict=False)}
    equations, opened = [], []
    for equation in jaxpr.eqns:
        if _holds_tracers(equation):
            body, held = with_tracers_lifted(equation.params["jaxpr"])
            for value, var in zip(held, body.invars, strict=False):
                inputs.setdefault(id(value), (value, Var(var.aval)))
            operands = [*(inputs[id(value)][1] for value in held), *equation.invars]
            equation = equation.replace(invars=operands, params=equation.params | {"jaxpr": body})
            opened.append(body)
        equations.append(equation)
    invars = [*(var for _, var in inputs.values()), *jaxpr.invars[count:]]
    jaxpr = Jaxpr([], invars, jaxpr.outvars, equations, jaxpr.effects, jaxpr.debug_info)
    lifted = inlined(jaxpr, lambda body: any(body is other for other in opened))
    return lifted, [value for value, _ in inputs.values()]


def _holds_tracers(equation: Equation) -> bool:
    if equation.primitive.name != "jit":
        return False
    body = equation.params["jaxpr"]
    is_held = any(isinstance(value, jax.core.Tracer) for value in constants(body))
    return is_held or any(map(_holds_tracers, body.eqns))


def _renamed(atoms: Sequence[Atom], names: dict[Atom, Atom]) -> list[Any]:
    return [atom if isinstance(atom, Literal) else names.get(atom, atom) for atom in atoms]


def _is_plain_call(equation: Equation) -> bool:
    if equation.primitive.name != "jit" or constants(equation.params["jaxpr"]):
        return False
    shardings = (*equation.params["in_shardings"], *equation.params["out_shardings"])
    return not any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)


def bodies(equation: Equation) -> Iterator[Jaxpr]:
    """The jaxprs inside an equation, such as the body of a loop or the branches of a `cond`."""
    for value in equation.params.values():
        for item in value if isinstance(value, tuple) else (value,):
            if is_jaxpr(item):
                yield item


class WhileLoop(NamedTuple):
    """The inputs of a `while` are the constants of the test, those of the body, and the carry."""

    test: Jaxpr
    test_constants: int
    body: Jaxpr
    body_constants: int


def while_loop(equation: Equation) -> WhileLoop:
    names = "cond_jaxpr", "cond_nconsts", "body_jaxpr", "body_nconsts"
    return WhileLoop(*(equation.params[name] for name in names))


def parameters(equation: Equation) -> dict[str, Any]:
    """The settings of an operation, under the names that its function in `jax.lax` gives them."""
    return equation.params


def called_name(equation: Equation) -> str | None:
    """The name of the function, if this is a call of a `jax.jit`."""
    return equation.params["name"] if equation.primitive.name == "jit" else None


def checkpoint_name(equation: Equation) -> str | None:
    """The name, if `jax.ad_checkpoint.checkpoint_name` made this equation."""
    return equation.params["name"] if equation.primitive.name == "name" else None


def name_scopes(jaxpr: Jaxpr) -> list[object]:
    """Those of each equation, in the bodies of others too."""
    found: list[object] = []
    for equation in jaxpr.eqns:
        found += equation.source_info.name_stack, *map(name_scopes, bodies(equation))
    return found


def forward_scopes(equation: Equation) -> tuple[str, bool]:
    """The `jax.named_scope`s around an equation, and whether it is part of a backward pass.

    A backward pass keeps the scopes of the forward one, after a mark. Those are left out.
    """
    scopes, mark, _ = str(equation.source_info.name_stack).partition("transpose(")
    return scopes, bool(mark)


def python_lines(equation: Equation) -> list[tuple[str, int]]:
    """The files and lines that were running when an equation was made, innermost first."""
    traceback = equation.source_info.traceback
    return [(frame.file_name, frame.line_num) for frame in traceback.frames] if traceback else []


def python_stack(equation: Equation) -> tuple[Sequence[types.CodeType], Sequence[int]]:
    """The code that was running when an equation was made, innermost first, and where in each."""
    traceback = equation.source_info.traceback
    return traceback.raw_frames() if traceback else ((), ())
