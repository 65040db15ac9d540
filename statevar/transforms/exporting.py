"""`export`: a function of variables as a program that runs without statevar."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack

import jax

from statevar._util.trees import PyTree, is_stateful
from statevar.cells import access
from statevar.cells.cell import Cell
from statevar.engine.arguments import Args, Kwargs
from statevar.engine.capture import named
from statevar.engine.isolation import IsolatingFrame
from statevar.engine.lanes import values_of_outer
from statevar.errors import TraceError
from statevar.graph.callables import Function, function_name
from statevar.graph.filters import variables
from statevar.graph.paths import Target
from statevar.state.terms import note_raw_mapping
from statevar.state.variable import Variable
from statevar.transforms.jit import jit
from statevar.transforms.pure import run_purely
from statevar.transforms.wrapper import api_boundary, require_callable


class _Options(TypedDict, total=False):
    platforms: Sequence[str] | None
    disabled_checks: Sequence[jax.export.DisabledSafetyCheck]


def export(
    fn: Function, target: Target | None, **options: Unpack[_Options]
) -> Callable[..., jax.export.Exported]:
    """As `jax.export.export`: call the result with arguments, or their types, to get an `Exported`.

    Args:
        fn: The function.
        target: With a target, what is exported is `pure(fn, target)`, from `(values, *args)` to
            `(new_values, output)`. The types of the values are the variables' own, unless a dict of
            them is given before the arguments. With None, the current values are built in, the
            signature is that of `fn`, and it may assign no variable.
        **options: As in `jax.export.export`, such as `platforms`.

    Returns:
        A function that takes example arguments, or their types, and gives a `jax.export.Exported`.

    Raises:
        TraceError: When that is called, if the target is None and `fn` assigns a variable.

    Examples:
        >>> gain = sv.Parameter(2.0)
        >>> any_length = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), jnp.float32)
        >>> exported = sv.export(lambda x: gain * x, None)(any_length)
        >>> print(exported.call(jnp.ones(3)))
        [2. 2. 2.]
    """
    require_callable(fn, "export")

    @api_boundary
    def for_arguments(*args: Any, **kwargs: Any) -> jax.export.Exported:
        leaf = next(filter(is_stateful, jax.tree.leaves((args, kwargs), is_stateful)), None)
        if leaf is not None:
            raise TypeError(
                f"An exported function takes only arrays, but got a {type(leaf).__name__}. Close "
                "over it, as in sv.export(lambda x: model(x), model)."
            )
        staged = jit(fn)  # so that plain JAX inside may read variables
        if target is None:
            program = _with_values_built_in(staged)
        else:
            program = functools.partial(run_purely, staged, target, None)
            types = {path: _stored_type(member) for path, member in variables(target).items()}
            note_raw_mapping(variables(target).values(), types)
            args = args if _starts_with_values(fn, types, args, kwargs) else (types, *args)
        jitted = jax.jit(named(program, function_name(fn)))
        return jax.export.export(jitted, **options)(*args, **kwargs)

    return for_arguments


def _stored_type(variable: Variable) -> PyTree:
    return variable._form.stored([_type_of(cell) for cell in variable._cells])


def _type_of(cell: Cell) -> jax.ShapeDtypeStruct:
    binding = access.typed(cell)
    return jax.ShapeDtypeStruct(
        binding.aval.shape, binding.aval.dtype, sharding=binding.layout.sharding
    )


def _starts_with_values(fn: Function, types: dict[str, Any], args: Args, kwargs: Kwargs) -> bool:
    if not args or not isinstance(args[0], dict) or args[0].keys() != types.keys():
        return False
    try:
        inspect.signature(fn).bind(*args[1:], **kwargs)
    except TypeError:  # so the dict is an argument of `fn`, with the same keys by chance
        return False
    return True


def _with_values_built_in(fn: Function) -> Function:
    def program(*args: Any, **kwargs: Any) -> object:
        with IsolatingFrame(check_other=_refuse_write) as frame:
            return values_of_outer(fn(*args, **kwargs), frame.opened)

    return program


def _refuse_write(cell: Cell, writing: bool) -> None:
    if writing:
        raise TraceError(
            f"Cannot assign {cell} in a function that is exported with its values built in. Give "
            "sv.export a target in place of None. If the model assigns it only while training, "
            "call eval() first."
        )
