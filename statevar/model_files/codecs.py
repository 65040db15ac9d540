"""`Codec`: how users teach model files about their own types."""

from __future__ import annotations

import abc
from collections.abc import Iterable
from typing import Any, TypeVar

T = TypeVar("T")

_registered: dict[str, Codec] = {}


class Codec(abc.ABC):
    """Stores objects in a model file by turning them into simpler ones.

    Attributes:
        name: Stands in the file, and finds the codec again at loading.

    Examples:
        >>> from fractions import Fraction
        >>> class Fractions(sv.Codec):
        ...     name = "fraction"
        ...
        ...     def accepts(self, obj):
        ...         return isinstance(obj, Fraction)
        ...
        ...     def encode(self, obj):
        ...         return [obj.numerator, obj.denominator]
        ...
        ...     def decode(self, data):
        ...         return Fraction(*data)
        >>> sv.save_model("model", [Fraction(1, 3)], codecs=[Fractions()])
        >>> sv.load_model("model", codecs=[Fractions()])
        [Fraction(1, 3)]
    """

    name: str

    @abc.abstractmethod
    def accepts(self, obj: Any) -> bool:
        """Whether this codec stores `obj`. It is asked about every object of the model."""

    @abc.abstractmethod
    def encode(self, obj: Any) -> Any:
        """Data that other codecs can store, such as a dict of numbers, arrays and variables."""

    @abc.abstractmethod
    def decode(self, data: Any) -> Any:
        """The object again. `data` comes from a file, so treat it as untrusted."""


def register_codec(codec: T) -> T:
    """Use a codec in every later save and load, and return it.

    It comes before those registered earlier, and replaces one of the same name.

    Args:
        codec: A codec, or a codec class that takes no arguments, so this works as a decorator.

    Returns:
        `codec`.

    Examples:
        >>> from decimal import Decimal
        >>> @sv.register_codec
        ... class Decimals(sv.Codec):
        ...     name = "decimal"
        ...
        ...     def accepts(self, obj):
        ...         return isinstance(obj, Decimal)
        ...
        ...     def encode(self, obj):
        ...         return str(obj)
        ...
        ...     def decode(self, data):
        ...         return Decimal(data)
        >>> sv.describe(Decimal("0.1"))["model"]
        {'$codec': 'decimal', '$data': '0.1'}
    """
    ready = _checked(codec)
    _registered.pop(ready.name, None)
    _registered[ready.name] = ready
    return codec


def codecs_in_order(given: Iterable[Codec]) -> dict[str, Codec]:
    """By name: those given to a call, then the registered ones."""
    found: dict[str, Codec] = {}
    for codec in map(_checked, given if isinstance(given, Iterable) else [given]):
        if found.setdefault(codec.name, codec) is not codec:
            raise ValueError(f"Two codecs are named {codec.name!r}. Give each its own name.")
    return found | {name: c for name, c in reversed(_registered.items()) if name not in found}


def _checked(given: Any) -> Codec:
    codec = given() if isinstance(given, type) else given
    lacking = [m for m in ("accepts", "encode", "decode") if not callable(getattr(codec, m, None))]
    if not isinstance(getattr(codec, "name", None), str) or not codec.name:
        lacking.insert(0, "name")
    if lacking:
        raise TypeError(
            "A codec has a `name` string and the methods accepts, encode and decode, but "
            f"{type(codec).__name__} lacks {', '.join(lacking)}. Derive it from sv.Codec."
        )
    return codec
