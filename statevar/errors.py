"""The exceptions and warnings that statevar raises."""


class StateError(Exception):
    """The base of statevar's errors."""


class MathError(StateError, ValueError):
    """A value does not fit its variable."""


class ShapeError(MathError):
    """A value, an axis or an index does not fit a variable's shape."""


class OutOfRangeError(ShapeError, IndexError):
    """A concrete index lies outside a variable."""


class DTypeError(MathError):
    """A value does not fit a variable's dtype."""


class MismatchError(MathError):
    """Values do not pair up with the variables that they are meant for."""


class TraceError(StateError):
    """State was used in a way that a transform cannot reproduce."""


class CheckpointError(StateError):
    """A checkpoint or model file cannot be written, read or applied."""


class StaleReadWarning(UserWarning):
    """Plain JAX is about to freeze a variable's value into compiled code."""
