"""Where a variable keeps its value. A `Variable` is the user's handle on one `Cell`.

Cached traces refer to cells and never to variables, so that they keep no model alive.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.sharding import Sharding

from statevar import _jax

BATCH_AXIS = "batch"

#: Orders the births of cells and modules against the opening of frames.
next_serial = itertools.count().__next__

#: Held while buffers that a compiled step may donate are looked at.
buffer_lock = threading.RLock()

#: An array, a tracer, or a `Holder` that stands for one.
Stored: TypeAlias = Any


class _Epochs:
    """Stamps that let a warm call skip its checks. Each takes a new serial on a change."""

    __slots__ = ("holders", "structure", "traces")

    def __init__(self) -> None:
        self.structure = -1  # a watched attribute, a container or a variable's type
        self.holders = -1  # which cells keep their value in which `Holder`
        self.traces = -1  # something that invalidates every cached trace


epochs = _Epochs()


class Layout(NamedTuple):
    """What is known about a variable's axes."""

    batch_axis: int | None = None
    axis_names: tuple[str | None, ...] | None = None
    sharding: Sharding | None = None

    def without_axis(self, axis: int) -> Layout:
        """The layout of one lane or row."""
        batch, names, sharding = self
        if batch == axis:
            batch = None
        elif batch is not None and batch > axis:
            batch -= 1
        if names is not None:
            names = names[:axis] + names[axis + 1 :]
        return Layout(batch, names, _spliced(sharding, axis, axis + 1, ()))

    def with_axis(self, axis: int) -> Layout:
        """The layout of a stack of these."""
        batch, names, sharding = self
        if batch is not None and batch >= axis:
            batch += 1
        if names is not None:
            names = (*names[:axis], None, *names[axis:])
        return Layout(batch, names, _spliced(sharding, axis, axis, (None,)))


def _spliced(
    sharding: Sharding | None, start: int, stop: int, entries: tuple[None, ...]
) -> Sharding | None:
    """`sharding` after `spec[start:stop] = entries`."""
    if not isinstance(sharding, jax.NamedSharding):
        return None
    spec = tuple(sharding.spec)
    return sharding.update(spec=jax.P(*spec[:start], *entries, *spec[stop:]))


def mesh_sharding(value: Stored) -> Sharding | None:
    """The sharding of a concrete value that lives on a mesh or on several devices, else None."""
    sharding = getattr(value, "sharding", None)
    if isinstance(sharding, jax.NamedSharding):
        return sharding if isinstance(sharding.mesh, jax.sharding.Mesh) else None
    return sharding if sharding is not None and sharding.num_devices > 1 else None


class Owner(NamedTuple):
    """A module or container that something was put on, and the name that it has there."""

    ref: weakref.ref[Any]
    name: str

    def is_other_than(self, obj: object) -> bool:
        """False once the owner has been collected, too."""
        owner = self.ref()
        return owner is not None and owner is not obj


class Holder:
    """Stands in a cell for a value that is not a plain array which anyone may keep."""

    __slots__ = ()

    def share(self, cell: Cell) -> Stored:
        """The value as an array that stays valid. Called with `buffer_lock` held."""
        raise NotImplementedError

    def look(self, cell: Cell) -> Stored:
        """The same, for a caller that has done with the array before it lets go of the lock."""
        return self.share(cell)

    def adopt(self, value: Stored) -> bool:
        """Take an assigned value if it suits, which spares steps from preparing all cells again."""
        return False

    def release(self) -> None:
        """The cell is about to take another value."""


class Binding:
    """A variable's value as one frame sees it.

    Attributes:
        aval: The value's type. It is None for a pytree leaf that is no array.
        stale: Whether plain JAX would freeze this value into compiled code.
        written: Whether the value was assigned in this frame.
    """

    __slots__ = ("aval", "layout", "stale", "value", "written")

    def __init__(self, value: Stored, aval: _jax.Aval, layout: Layout, stale: bool = False) -> None:
        self.value = value
        self.aval = aval
        self.layout = layout
        self.stale = stale
        self.written = False

    def shared(self) -> Stored:
        """The array, or a `Placeholder` if there is none."""
        return self.value

    def check_write(self, cell: Cell, value: Stored) -> None:
        """Raise if this binding cannot take `value`."""

    def store(self, value: Stored) -> None:
        self.value = value
        self.aval = value.aval
        self.stale = False
        self.written = True


class Cell(Binding):
    """A variable's own binding, and its identity for frames and cached traces.

    Attributes:
        site: The file and line that made the variable, for messages.
        born: When it was made, as a serial.
        home: The trace that it was made under, or None.
        tracked: Whether it joins a `VariableStack` when it is touched.
        is_stream: Whether it holds random keys, which each lane of a `vmap` needs its own of.
        is_frozen: Whether plain JAX may have its value in a cached trace.
        is_rebuilt: Whether it was made as a pytree, as by `jax.lax.stop_gradient(variable)`.
        owners: The modules and containers that it was put on.
        followers: Variables, such as optimizer state, that go to devices along with this one.
        fast_aval: The type that an eager write may store with no further work, if there is one.
    """

    __slots__ = (
        "__weakref__",
        "born",
        "fast_aval",
        "followers",
        "home",
        "is_frozen",
        "is_rebuilt",
        "is_stream",
        "owners",
        "site",
        "tracked",
        "variable",
    )

    #: How the variable presents its arrays, if it is constrained or structured.
    form: Any = None

    def __init__(self, variable: Any, value: Stored, layout: Layout, site: str | None) -> None:
        _jax.check_assumptions()
        super().__init__(value, value.aval, layout)
        self.variable = weakref.ref(variable)
        self.site = site
        self.born = next_serial()
        self.home = birth_trace()
        self.tracked = True
        self.is_stream = self.is_rebuilt = self.is_frozen = False
        self.owners: tuple[Owner, ...] = ()
        self.followers: tuple[weakref.ref[Any], ...] = ()
        self.fast_aval: _jax.Aval | None = None
        self.adopt_type(value)

    @property
    def parts(self) -> tuple[Cell, ...]:
        """The cells with the variable's arrays. A plain variable has just this one."""
        return (self,)

    def home_trace(self) -> _jax.Trace:
        """The trace under which the variable's own value may be used."""
        return _jax.EAGER if self.home is None else self.home()

    def shared(self) -> Stored:
        value = self.value
        if isinstance(value, Holder):
            with buffer_lock:
                value = self.value  # a step in another thread may have replaced it meanwhile
                if isinstance(value, Holder):
                    value = value.share(self)
        return value

    def store(self, value: Stored) -> None:
        with buffer_lock:
            self.thaw()
            if not (isinstance(self.value, Holder) and self.value.adopt(value)):
                self.replace(value)
            self.adopt_type(value)

    def freeze(self) -> None:
        """Plain JAX is putting the value into a cached trace. So every write must call `thaw`."""
        self.is_frozen, self.fast_aval = True, None
        frozen_cells.add(self)
        epochs.holders = next_serial()  # compiled steps then look at their cells again

    def thaw(self) -> None:
        """The variable is about to have another value. JAX cannot forget just one trace."""
        if self.is_frozen:
            jax.clear_caches()
            # A trace that is under way will be cached yet, with what it has read of the others.
            for cell in [self] if _jax.is_staging() else list(frozen_cells):
                cell.is_frozen = False
                frozen_cells.discard(cell)

    def replace(self, value: Stored) -> None:
        """Swap between a plain array and a holder of the same type."""
        old = self.value
        if isinstance(old, Holder) or isinstance(value, Holder):
            epochs.holders = next_serial()
            if isinstance(old, Holder):
                old.release()
        self.value = value

    def adopt_type(self, value: Stored) -> None:
        """Take the type and sharding of `value`, and tell cached traces if they are new."""
        aval, sharding = value.aval, self.layout.sharding
        if not isinstance(value, _jax.Tracer):
            found = mesh_sharding(value)
            # An abstract value that names no devices leaves the planned sharding as it is.
            if found is not None or not isinstance(value, Holder):
                sharding = found
        if aval != self.aval or sharding != self.layout.sharding:
            self.aval = aval
            self.relayout(self.layout._replace(sharding=sharding))
        self.fast_aval = aval if self.home is None and sharding is None else None

    def relayout(self, layout: Layout) -> None:
        self.layout = layout
        self.fast_aval = None
        epochs.structure = next_serial()

    def __str__(self) -> str:
        """How messages name the variable."""
        variable = self.variable()
        kind = "variable" if variable is None else type(variable).__name__
        path = _known_path(self.owners)
        name = f"{kind} '{path}'" if path else f"the {kind}"
        return f"{name} (made at {self.site})" if self.site else name


frozen_cells: weakref.WeakSet[Cell] = weakref.WeakSet()


def birth_trace() -> weakref.ref[_jax.Trace] | None:
    """The `home` of what is made now. It is weak, or JAX would report a leaked trace."""
    trace = _jax.current_trace()
    return None if trace is _jax.EAGER or trace is None else weakref.ref(trace)


def _known_path(owners: tuple[Owner, ...]) -> str:
    """The path up through the modules that were last seen holding a variable."""
    names: list[str] = []
    passed: dict[int, object] = {}
    while True:
        living = ((owner, name) for ref, name in owners if (owner := ref()) is not None)
        owner, name = next(living, (None, ""))
        if owner is None or id(owner) in passed:
            return ".".join(reversed(names))
        passed[id(owner)] = owner
        names.append(name)
        owners = owner._watch_state.owners
