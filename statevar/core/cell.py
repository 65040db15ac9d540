"""Where a variable keeps its value. A `Variable` is the user's handle on one `Cell`."""

from __future__ import annotations

import itertools
import threading
import weakref
from typing import Any, NamedTuple

import jax

from statevar import _jax

BATCH_AXIS = "batch"

#: Orders the births of cells and modules against the opening of frames.
next_serial = itertools.count().__next__

#: Held while buffers that a compiled step may donate are looked at.
buffer_lock = threading.RLock()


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
    sharding: Any = None

    def without_axis(self, axis: int) -> Layout:
        batch, names, sharding = self
        if batch is not None:
            batch = None if batch == axis else batch - (batch > axis)
        if names is not None:
            names = names[:axis] + names[axis + 1 :]
        return Layout(batch, names, _respecified(sharding, axis, axis + 1, ()))

    def with_axis(self, axis: int) -> Layout:
        batch, names, sharding = self
        if batch is not None:
            batch += batch >= axis
        if names is not None:
            names = (*names[:axis], None, *names[axis:])
        return Layout(batch, names, _respecified(sharding, axis, axis, (None,)))


def _respecified(sharding: Any, start: int, stop: int, entries: tuple[None, ...]) -> Any:
    if not isinstance(sharding, jax.NamedSharding):
        return None
    spec = tuple(sharding.spec)
    return sharding.update(spec=jax.P(*spec[:start], *entries, *spec[stop:]))


def mesh_sharding(value: Any) -> Any:
    """The sharding of a concrete value that lives on a mesh or on several devices, else None."""
    sharding = getattr(value, "sharding", None)
    if isinstance(sharding, jax.NamedSharding):
        return sharding if isinstance(sharding.mesh, jax.sharding.Mesh) else None
    return sharding if sharding is not None and sharding.num_devices > 1 else None


class Holder:
    """Stands in a cell for a value that is not a plain array which anyone may keep."""

    __slots__ = ()

    def share(self, cell: Cell) -> Any:
        """The value as an array that stays valid. Called with `buffer_lock` held."""
        raise NotImplementedError

    def release(self) -> None:
        """The cell is about to take another value."""


class Binding:
    """A variable's value as one frame sees it."""

    __slots__ = ("aval", "layout", "stale", "value", "written")

    def __init__(self, value: Any, aval: _jax.Aval, layout: Layout, stale: bool = False) -> None:
        self.value = value
        self.aval = aval
        self.layout = layout
        self.stale = stale
        self.written = False

    def shared(self) -> Any:
        """The array, or a `Placeholder` if there is none."""
        return self.value

    def vet(self, cell: Cell, value: Any) -> None:
        """Raise if this binding cannot take `value`."""

    def store(self, value: Any) -> None:
        self.value = value
        self.aval = value.aval
        self.stale = False
        self.written = True


class Cell(Binding):
    """A variable's own binding, and its identity for frames and cached traces."""

    __slots__ = (
        "__weakref__",
        "born",
        "fast_aval",
        "followers",
        "home",
        "is_stream",
        "links",
        "site",
        "tracked",
        "variable",
    )

    def __init__(self, variable: Any, value: Any, layout: Layout, site: str | None) -> None:
        super().__init__(value, value.aval, layout)
        self.variable = weakref.ref(variable)
        self.site = site
        self.born = next_serial()
        self.home = birth_trace()
        self.tracked = True
        self.is_stream = False
        #: (weak owner, name) for each module or container that the variable was put on.
        self.links: tuple[tuple[weakref.ref[Any], str], ...] = ()
        #: Variables, such as optimizer state, that are placed on devices along with this one.
        self.followers: tuple[weakref.ref[Any], ...] = ()
        #: The type that an eager write may store with no further work, if there is one.
        self.fast_aval: _jax.Aval = None
        self.adopt_type(value)

    def shared(self) -> Any:
        value = self.value
        if isinstance(value, Holder):
            with buffer_lock:
                value = self.value
                if isinstance(value, Holder):
                    value = value.share(self)
        return value

    def store(self, value: Any) -> None:
        with buffer_lock:
            self.replace(value)
            self.adopt_type(value)

    def replace(self, value: Any) -> None:
        """Swap between a plain array and a holder of the same type."""
        old = self.value
        if isinstance(old, Holder) or isinstance(value, Holder):
            epochs.holders = next_serial()
            if isinstance(old, Holder):
                old.release()
        self.value = value

    def adopt_type(self, value: Any) -> None:
        aval, sharding = value.aval, self.layout.sharding
        if not isinstance(value, _jax.Tracer):
            found = mesh_sharding(value)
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
        variable = self.variable()
        kind = "variable" if variable is None else type(variable).__name__
        path = _known_path(self.links)
        name = f"{kind} '{path}'" if path else f"the {kind}"
        return f"{name} (made at {self.site})" if self.site else name


def birth_trace() -> weakref.ref[Any] | None:
    trace = _jax.current_trace()
    return None if trace is _jax.EAGER or trace is None else weakref.ref(trace)


def _known_path(links: Any) -> str:
    """The path up through the modules that were last seen holding a variable."""
    names: list[str] = []
    seen: dict[int, Any] = {}
    while living := [(ref(), name) for ref, name in links if ref() is not None]:
        owner, name = living[0]
        if id(owner) in seen:
            break
        seen[id(owner)] = owner
        names.append(name)
        links = owner._life.links
    return ".".join(reversed(names))
