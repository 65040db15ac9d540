"""The operators, methods and conversions that let a variable act as its array."""

# mypy: disable-error-code="assignment, override"
from __future__ import annotations

import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from statevar._util.trees import PyTree, map_leaves


def unwrap(value: Any) -> Any:
    return value._operand() if isinstance(value, ArrayLike) else value


def values_in(tree: PyTree) -> PyTree:
    """`tree` with each variable replaced by its value."""
    return map_leaves(unwrap, tree, lambda node: isinstance(node, ArrayLike))


def _binary(op: Callable[[Any, Any], Any]) -> Callable[[Any, Any], jax.Array]:
    return lambda self, other: op(self._operand(), unwrap(other))


def _unary(op: Callable[[Any], Any]) -> Callable[[Any], jax.Array]:
    return lambda self: op(self._operand())


def _arithmetic(
    op: Callable[[Any, Any], Any],
) -> tuple[
    Callable[[Any, Any], jax.Array], Callable[[Any, Any], jax.Array], Callable[[Any, Any], Any]
]:
    """An operator's plain, reflected and in-place methods."""

    def in_place(self: Any, other: Any) -> Any:
        self._before_in_place(sys._getframe(1))
        self.value = op(self._operand(), unwrap(other))
        return self

    return _binary(op), _binary(lambda a, b: op(b, a)), in_place


if TYPE_CHECKING:

    class _TypedAsArray(jax.Array):
        """To type checkers a variable is an array, so that JAX's functions take it.

        JAX says that the members below give `Self`, but here they give plain arrays.
        """

        T: jax.Array
        imag: jax.Array
        mT: jax.Array
        real: jax.Array

        @property
        def value(self) -> jax.Array: ...
        def __abs__(self) -> jax.Array: ...
        def __invert__(self) -> jax.Array: ...
        def __neg__(self) -> jax.Array: ...
        def __pos__(self) -> jax.Array: ...
        def conj(self) -> jax.Array: ...
        def conjugate(self) -> jax.Array: ...
        def copy(self) -> jax.Array: ...
        def flatten(self, order: str = "C") -> jax.Array: ...
        def ravel(self, order: str = "C", **options: Any) -> jax.Array: ...
        def repeat(self, repeats: Any, axis: int | None = None, **options: Any) -> jax.Array: ...
        def reshape(self, *shape: Any, order: str = "C", out_sharding: Any = ...) -> jax.Array: ...
        def round(self, decimals: int = 0) -> jax.Array: ...
        def sort(self, axis: int | None = -1, **options: Any) -> jax.Array: ...
        def squeeze(self, axis: int | Sequence[int] | None = None) -> jax.Array: ...
        def swapaxes(self, axis1: int, axis2: int) -> jax.Array: ...
        def take(self, indices: Any, axis: int | None = None, **options: Any) -> jax.Array: ...
        def to_device(self, device: Any) -> jax.Array: ...
        def transpose(self, *axes: Any) -> jax.Array: ...
        def view(self, dtype: Any = None) -> jax.Array: ...

else:
    _TypedAsArray = object


class ArrayLike(_TypedAsArray):
    __slots__ = ()
    __array_priority__ = 200  # NumPy then leaves `ndarray + variable` to us

    __add__, __radd__, __iadd__ = _arithmetic(operator.add)
    __sub__, __rsub__, __isub__ = _arithmetic(operator.sub)
    __mul__, __rmul__, __imul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(operator.truediv)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__, __imod__ = _arithmetic(operator.mod)
    __pow__, __rpow__, __ipow__ = _arithmetic(operator.pow)
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic(operator.matmul)
    __and__, __rand__, __iand__ = _arithmetic(operator.and_)
    __or__, __ror__, __ior__ = _arithmetic(operator.or_)
    __xor__, __rxor__, __ixor__ = _arithmetic(operator.xor)
    __lshift__, __rlshift__, __ilshift__ = _arithmetic(operator.lshift)
    __rshift__, __rrshift__, __irshift__ = _arithmetic(operator.rshift)
    __divmod__, __rdivmod__ = _arithmetic(divmod)[:2]
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __eq__, __ne__ = _binary(operator.eq), _binary(operator.ne)  # type: ignore[assignment]
    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __abs__, __invert__ = _unary(abs), _unary(operator.invert)
    __hash__ = object.__hash__

    def _operand(self) -> Any:
        """The value to compute with. Outside transforms, `value` may be in host memory."""
        return self.value

    def _before_in_place(self, caller: types.FrameType) -> None:
        """An operator such as `+=` is about to assign the value."""

    def __jax_array__(self) -> jax.Array:
        return self.value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        try:
            return np.asarray(self.__jax_array__(), dtype, copy=copy)
        except jax.errors.TracerArrayConversionError as error:
            error.add_note(
                "A variable was given to NumPy inside a transform. A library such as NumPyro does "
                "that with whatever is not a JAX array, so give it the variable's .value."
            )
            raise

    def __bool__(self) -> bool:
        return bool(self.value)

    def __int__(self) -> int:
        return int(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __complex__(self) -> complex:
        return complex(self.value)

    def __index__(self) -> int:
        return operator.index(self.value)

    def __round__(self, ndigits: int | None = None) -> jax.Array:
        return self.value.__round__(ndigits)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec) if spec else str(self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a variable with no axes")
        return self.shape[0]

    def __iter__(self) -> Iterator[jax.Array]:
        return iter(self.value)

    def __reversed__(self) -> Iterator[jax.Array]:
        return iter(self.value[::-1])

    def __contains__(self, item: Any) -> bool:
        value = self.value
        return item in value if isinstance(value, dict) else bool((value == unwrap(item)).any())

    def block_until_ready(self) -> Self:
        jax.block_until_ready(self.value)
        return self


def _method(name: str) -> Callable[..., Any]:
    def method(self: ArrayLike, *args: Any, **kwargs: Any) -> Any:
        kwargs = {key: unwrap(value) for key, value in kwargs.items()}
        return getattr(self._operand(), name)(*map(unwrap, args), **kwargs)

    method.__name__ = name
    method.__doc__ = f"`jax.Array.{name}` of the value."
    return method


_METHODS = """
    __dlpack__ __dlpack_device__ addressable_data all any argmax argmin argpartition argsort astype
    byteswap choose clip compress conj conjugate copy copy_to_host_async cumprod cumsum devices
    diagonal dot flatten is_deleted is_ready item max mean min nonzero on_device_size_in_bytes prod
    ptp ravel repeat reshape round searchsorted sort squeeze std sum swapaxes take to_device tobytes
    tolist trace transpose var view
"""
_PROPERTIES = """
    addressable_shards committed device flat format global_shards is_fully_addressable
    is_fully_replicated
"""
for _name in _METHODS.split():
    setattr(ArrayLike, _name, _method(_name))
for _name in _PROPERTIES.split():
    setattr(ArrayLike, _name, property(operator.attrgetter(f"value.{_name}")))
for _name in ("T", "at", "imag", "mT", "real"):
    setattr(ArrayLike, _name, property(lambda self, name=_name: getattr(self._operand(), name)))  # type: ignore[misc]
