"""Choosing how each variable enters and leaves an executable: as it is, donated, or in a pack.

The choice follows from the jaxpr alone, never from timing or from what ran before. XLA rounds
differently for different layouts, and a resumed run must round as the original did.
"""

from __future__ import annotations

import collections
import enum
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.sharding import Sharding

from statevar import _jax
from statevar._jax import jaxprs
from statevar._util.dtypes import is_key
from statevar.runtime import pack_math

# Measured on CPU; docs/explanation/performance.md gives the reasons.
DONATE_FROM_BYTES = 1 << 17
DONATE_FROM_COUNT = 4
SLIGHT_STATE_BYTES = 1 << 25
MOST_WORK_PER_BYTE = 20
PACK_UP_TO_BYTES = 1 << 12
PACK_FROM_COUNT = 48
PACK_FROM_SHARE = 3 / 4
PACK_LENGTH = 16
FEWEST_OF_ONE_FORMULA = 8

#: Some variables, as positions in the list of how each is accessed.
Group: TypeAlias = list[int]


class Carrier(enum.Enum):
    """What kind of array carries a port's values."""

    PLAIN = enum.auto()
    KEY_DATA = enum.auto()
    PACK = enum.auto()


class Port(NamedTuple):
    """One array that goes in or out of the executable, for one variable or a pack of them."""

    carrier: Carrier
    #: The positions of its variables among the jaxpr's inputs, or () if it is only written.
    #: A pack that is only read has None for the rows that are not needed.
    inputs: tuple[int | None, ...]
    #: The same among the jaxpr's outputs, or () if it is only read.
    outputs: tuple[int, ...]
    dtype: Any
    sharding: Sharding | None
    is_donated: bool = False


class Access(NamedTuple):
    """How a jaxpr uses one variable."""

    #: Its positions among the inputs and the outputs, if it is read and if it is written.
    input: int | None
    output: int | None
    aval: _jax.Aval
    #: Whether it is read and written, and ends with the type that it came with.
    is_updated: bool
    sharding: Sharding | None

    @property
    def nbytes(self) -> int:
        return self.aval.size * self.aval.dtype.itemsize


def choose_ports(
    jaxpr: _jax.Jaxpr, uses: Sequence[Access], may_donate: bool, may_pack: bool
) -> list[tuple[Port, Group]]:
    """The ports, each with its variables. Those that are written come first."""
    chosen: list[tuple[Carrier, Group]] = []
    small: dict[_jax.Aval, Group] = collections.defaultdict(list)
    for i, use in enumerate(uses):
        if is_key(use.aval.dtype):
            chosen.append((Carrier.KEY_DATA, [i]))
        elif may_pack and _fits_in_a_pack(use):
            small[use.aval].append(i)
        else:
            chosen.append((Carrier.PLAIN, [i]))
    for group in _packs(jaxpr, uses, list(small.values())):
        chosen.append((Carrier.PACK if len(group) > 1 else Carrier.PLAIN, group))
    sizes = [uses[i].nbytes for carrier, (i, *_) in chosen if _can_donate(carrier, uses[i])]
    donates = may_donate and _donation_pays(jaxpr, sizes)
    ports = [
        (_port(carrier, [uses[i] for i in group], donates), group) for carrier, group in chosen
    ]
    return sorted(ports, key=lambda pair: not pair[0].outputs)


def _can_donate(carrier: Carrier, use: Access) -> bool:
    """A key that was read shares its data, and packs are too few to gain by it."""
    return use.is_updated and carrier is Carrier.PLAIN


def _donation_pays(jaxpr: _jax.Jaxpr, sizes: list[int]) -> bool:
    """It saves an allocation for each array, and costs a copy of each that the user reads."""
    if len(sizes) < DONATE_FROM_COUNT and max(sizes, default=0) < DONATE_FROM_BYTES:
        return False
    # XLA's CPU backend uses fresh results as scratch space too. Without them a step with much work
    # needs a larger block of its own, and from 32 MiB on, the allocator clears that at each call.
    is_slight = sum(sizes) < SLIGHT_STATE_BYTES and jax.default_backend() == "cpu"
    most_work = max(MOST_WORK_PER_BYTE * sum(sizes), SLIGHT_STATE_BYTES)
    return not is_slight or jaxprs.bytes_computed(jaxpr) < most_work


def _fits_in_a_pack(use: Access) -> bool:
    is_small = 0 < use.nbytes <= PACK_UP_TO_BYTES
    return use.is_updated and is_small and use.sharding is None and pack_math.can_stack(use.aval)


def _port(carrier: Carrier, members: list[Access], donates: bool) -> Port:
    inputs = tuple(use.input for use in members if use.input is not None)
    outputs = tuple(use.output for use in members if use.output is not None)
    is_donated = donates and _can_donate(carrier, members[0])
    return Port(carrier, inputs, outputs, members[0].aval.dtype, members[0].sharding, is_donated)


def _packs(jaxpr: _jax.Jaxpr, uses: Sequence[Access], by_type: list[Group]) -> Iterator[Group]:
    """Cut groups of one type into packs, or into single variables if there are too few."""
    count = sum(len(group) for group in by_type if len(group) > 1)
    if count >= max(PACK_FROM_COUNT, PACK_FROM_SHARE * sum(use.is_updated for use in uses)):
        groups, length = list(_by_formula(jaxpr, uses, by_type)), PACK_LENGTH
    else:
        groups, length = by_type, 1
    for group in groups:
        for start in range(0, len(group), length):
            yield group[start : start + length]


def _by_formula(
    jaxpr: _jax.Jaxpr, uses: Sequence[Access], groups: Iterable[Group]
) -> Iterator[Group]:
    """Split the groups so that `pack_math` can update whole packs."""
    written = {i: use.output for i, use in enumerate(uses) if use.output is not None}
    signatures = dict(zip(written, pack_math.signatures(jaxpr, [*written.values()]), strict=True))
    for group in groups:
        families: dict[int, Group] = collections.defaultdict(list)
        for i in sorted(group, key=lambda i: signatures[i].first_consumer):
            families[signatures[i].formula].append(i)
        mixed: Group = []
        for family in families.values():
            if len(family) >= FEWEST_OF_ONE_FORMULA:
                yield family
            else:
                mixed += family
        yield sorted(mixed)
