"""The exceptions and warnings that statevar raises."""

from statevar._compat import pickled_as


class StateError(Exception):
    """The base of statevar's errors.

    Examples:
        >>> abstract = sv.Variable(jax.ShapeDtypeStruct((2,), jnp.float32))
        >>> abstract.value
        Traceback (most recent call last):
        statevar.errors.StateError: Cannot read the Variable (made at ...): it is abstract, ...
    """


class MathError(StateError, ValueError):
    """A value does not fit its variable.

    Examples:
        >>> try:
        ...     sv.Variable((2,)).value = jnp.zeros(3)
        ... except sv.MathError as error:
        ...     print(type(error).__name__)
        ShapeError
    """


class ShapeError(MathError):
    """A value, an axis or an index does not fit a variable's shape.

    Examples:
        >>> sv.Variable((2,)).value = jnp.zeros(3)
        Traceback (most recent call last):
        statevar.errors.ShapeError: Cannot assign to ...: expected shape (2,), but got (3,). ...
    """


@pickled_as("range error")
class OutOfRangeError(ShapeError, IndexError):
    """A concrete index lies outside a variable."""


class DTypeError(MathError):
    """A value does not fit a variable's dtype.

    Examples:
        >>> sv.Variable((), jnp.int32).value = 1.5
        Traceback (most recent call last):
        statevar.errors.DTypeError: Cannot assign to ...: expected dtype int32, but got float32. ...
    """


@pickled_as("mismatch error")
class MismatchError(MathError):
    """Values do not pair up with the variables that they are meant for."""


class TraceError(StateError):
    """State was used in a way that a transform cannot reproduce.

    Examples:
        >>> total = sv.Variable(0.0)
        >>> jax.jit(total.update)(1.0)
        Traceback (most recent call last):
        statevar.errors.TraceError: Writing ... inside a plain JAX transform would leak a tracer ...
    """


class CheckpointError(StateError):
    """A checkpoint or model file cannot be written, read or applied.

    Examples:
        >>> sv.restore("nowhere", sv.Variable(0.0))
        Traceback (most recent call last):
        statevar.errors.CheckpointError: There is no checkpoint at ...: the path does not exist.
    """


class StateWarning(UserWarning):
    """The base of statevar's warnings. Each says that a program may not do what it seems to.

    Examples:
        >>> import warnings
        >>> with warnings.catch_warnings(action="error", category=sv.StateWarning):
        ...     sv.Variable([1, 2])
        Traceback (most recent call last):
        statevar.errors.StateWarning: Variable([1, 2]) makes zeros of shape (1, 2). ...
    """


class RetraceWarning(StateWarning):
    """A function keeps being traced again, because Python state that it reads keeps changing.

    Examples:
        >>> import warnings
        >>> scaled = sv.jit(lambda x: gain * x)
        >>> with warnings.catch_warnings(action="error"):
        ...     for gain in range(20):
        ...         y = scaled(1.0)
        Traceback (most recent call last):
        statevar.errors.RetraceWarning: ... because the global gain changed from 11 to 12. ...
    """


class StaleReadWarning(StateWarning):
    """Plain JAX is about to freeze a variable's value into compiled code.

    Examples:
        >>> import warnings
        >>> gain = sv.Parameter(2.0)
        >>> @jax.jit
        ... def scaled(x):
        ...     with sv.VariableStack():
        ...         return gain * x
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     y = scaled(1.0)
        >>> caught[0].category.__name__
        'StaleReadWarning'
    """
