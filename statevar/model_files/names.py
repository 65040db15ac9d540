"""The names of classes and functions in a model file, and which of them loading may use."""

from __future__ import annotations

import difflib
import functools
import importlib
import inspect
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp

from statevar._util.dtypes import DTYPES
from statevar._util.user_code import is_ours
from statevar.graph.callables import closure_of
from statevar.interop.flax_base import FlaxWrapper
from statevar.model_files import flax_objects
from statevar.state.containers import VarDict, VarList
from statevar.state.module import Module
from statevar.state.variable import Variable


def _names(module: str, names: str) -> frozenset[str]:
    return frozenset(f"{module}.{name}" for name in names.split())


TRANSFORMS = _names(
    "statevar",
    "grad hessian jacfwd jacrev jit make_jaxpr pure remat value_and_grad vector_grad vmap",
)
OPTIMIZERS = _names(
    "optax",
    "adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan amsgrad fromage lamb lars "
    "lbfgs lion nadam nadamw noisy_sgd novograd optimistic_gradient_descent polyak_sgd radam "
    "rmsprop rprop sgd sign_sgd sm3 yogi",
)
#: These give closures, which are stored as the call that made them.
FACTORIES = _names(
    "jax.nn.initializers",
    "constant delta_orthogonal glorot_normal glorot_uniform he_normal he_uniform lecun_normal "
    "lecun_uniform normal orthogonal truncated_normal uniform variance_scaling",
) | _names(
    "optax",
    "constant_schedule cosine_decay_schedule exponential_decay join_schedules linear_schedule "
    "piecewise_constant_schedule polynomial_schedule warmup_cosine_decay_schedule",
)
#: Everything that loads with no `allow=`, besides imported subclasses. docs/ lists it.
TRUSTED = frozenset().union(
    TRANSFORMS,
    OPTIMIZERS,
    FACTORIES,
    flax_objects.SETTINGS,
    _names(
        "statevar",
        "Module Optimizer Parameter RandomState TrainVar VarDict VarList Variable VariableView",
    ),
    _names("statevar", "interval positive"),
    _names("jax.experimental.sparse", "BCOO BCSR COO CSC CSR"),
    _names(
        "jax.nn",
        "celu elu gelu glu hard_sigmoid hard_silu hard_swish hard_tanh identity leaky_relu "
        "log_sigmoid log_softmax mish relu relu6 selu sigmoid silu soft_sign softmax softplus "
        "sparse_plus sparse_sigmoid squareplus standardize swish tanh",
    ),
    _names(
        "jax.nn.initializers",
        "kaiming_normal kaiming_uniform ones xavier_normal xavier_uniform zeros",
    ),
    _names("jax.numpy", "abs cos exp expm1 log log1p ones sign sin sqrt square tanh zeros"),
    _names("jax.numpy", " ".join(DTYPES)),
    _names("numpy", " ".join(name for name, dtype in DTYPES.items() if dtype.isbuiltin == 1)),
    _names("builtins", "bool complex dict float int list set str tuple"),
    _names("collections", "Counter OrderedDict defaultdict"),
    _names("types", "SimpleNamespace"),
)

# Public homes of what libraries define in private modules, which move between releases.
_HOMES = (
    "jax.numpy",
    "jax.nn",
    "jax.nn.initializers",
    "jax.lax",
    "jax.random",
    "jax.scipy.special",
    "jax.experimental.sparse",
    "jax",
    "optax",
    "numpy",
    "brainunit",
    "distrax",
    "unxt",
)
_CONSTRAINTS = "numpyro.distributions.constraints"
_BASES = (Module, Variable, VarList, VarDict)


def name_of(obj: Any) -> str | None:
    """The dotted name by which another process can find a class or function, if there is one."""
    if isinstance(obj, type(jnp.float32)):
        return f"jax.numpy.{obj.dtype.name}"
    short = getattr(obj, "__name__", None)
    if is_ours(obj) and getattr(sys.modules["statevar"], str(short), None) is obj:
        return f"statevar.{short}"
    if isinstance(short, str):
        for home in flax_objects.HOMES if flax_objects.is_flax_class(obj) else _HOMES:
            if getattr(sys.modules.get(home), "__dict__", {}).get(short) is obj:
                return f"{home}.{short}"
    if type(obj).__module__ == _CONSTRAINTS:  # NumPyro compares these by identity
        constants = vars(sys.modules[_CONSTRAINTS]).items()
        return next((f"{_CONSTRAINTS}.{name}" for name, one in constants if one is obj), None)
    name = f"{getattr(obj, '__module__', None)}.{getattr(obj, '__qualname__', short)}"
    if flax_objects.is_flax_class(obj) and _lookup(name) is not obj:
        return None  # `nn.remat` and Linen's other transforms make classes
    if isinstance(obj, type):
        # A class that a notebook has since defined again is still meant by its name.
        return None if "<" in name else name
    if _lookup(name) is obj:
        return name
    return _trusted_by_id().get(id(obj))


def is_superseded(cls: type, name: str) -> bool:
    """Whether the name of a class now means another one, as after a notebook's cell ran again."""
    return isinstance(current := _lookup(name), type) and current is not cls


def call_that_made(closure: Any) -> tuple[str, dict[str, Any]] | None:
    """The trusted factory and arguments that give an equal closure, such as a schedule."""
    if not isinstance(closure, types.FunctionType):
        return None
    short = closure.__code__.co_qualname.partition(".")[0]
    for name in FACTORIES:
        factory = _lookup(name) if name.endswith(f".{short}") else None
        if factory is None or getattr(factory, "__globals__", None) is not closure.__globals__:
            continue
        held = closure_of(closure)
        parameters = inspect.signature(factory).parameters.values()
        arguments = {p.name: held[p.name] for p in parameters if p.name in held}
        try:
            twin = factory(**arguments)
            if twin.__code__ is closure.__code__ and closure_of(twin) == held:
                return name, arguments
        except (TypeError, ValueError):  # the closure does not hold all that it was made from
            return None
    return None


@functools.cache
def _trusted_by_id() -> dict[int, str]:
    """For those, such as `optax.nadam`, that do not know their own name."""
    return {id(found): name for name in sorted(TRUSTED) if (found := _lookup(name)) is not None}


def _lookup(name: str) -> Any:
    """What `name` means among the imported modules, or None. No code runs."""
    parts = name.split(".")
    for cut in range(len(parts) - 1, 0, -1):
        found: Any = sys.modules.get(".".join(parts[:cut]))
        for part in parts[cut:]:
            is_namespace = issubclass(type(found), types.ModuleType | type)
            found = vars(found).get(part) if is_namespace else None
        if found is not None:
            return found.__func__ if type(found) is staticmethod else found
    return None


def _is_trusted(name: str) -> bool:
    if name in TRUSTED:
        return True
    return flax_objects.is_flax_name(name) and flax_objects.is_flax_class(_lookup(name))


def _imported(name: str) -> Any:
    module, *parts = name.split(".")
    found = importlib.import_module(module)
    for part in parts:
        if not hasattr(found, part) and hasattr(found, "__path__") and part != "__main__":
            found = importlib.import_module(f"{found.__name__}.{part}")
        else:
            found = getattr(found, part)
    return found


def _subclasses() -> Iterator[type]:
    pending: list[type] = list(_BASES)
    while pending:
        below: list[type] = type.__subclasses__(pending.pop())
        found = [cls for cls in below if cls is not FlaxWrapper]
        yield from found
        pending += found


class Names:
    """Finds what a file names, as far as `allow` lets it."""

    def __init__(self, allow: Any) -> None:
        self._given: dict[str, Any] = {}
        self._prefixes: list[str] = []
        self._found: dict[str, Any] = {}
        is_one = isinstance(allow, str | type | Mapping) or not isinstance(allow, Iterable)
        for item in [allow] if is_one else allow:
            if isinstance(item, Mapping):
                self._given.update(item)
            elif isinstance(item, str | types.ModuleType):
                self._prefixes.append(getattr(item, "__name__", item))  # type: ignore[arg-type]
            elif callable(item) and (name := name_of(item)):
                self._given[name] = item
            else:
                raise TypeError(
                    "allow takes importable classes and functions, modules, their dotted names, "
                    f"and dicts from a stored name to what it now means, but got {item!r}."
                )

    @property
    def has_allowances(self) -> bool:
        return bool(self._given or self._prefixes)

    @functools.cached_property
    def _classes(self) -> dict[str, set[type]]:
        classes: dict[str, set[type]] = {}
        for cls in _subclasses():
            name = name_of(cls) if is_ours(cls) else None
            classes.setdefault(name or f"{cls.__module__}.{cls.__qualname__}", set()).add(cls)
        return classes

    def is_allowed(self, name: str) -> bool:
        """Whether the caller vouched for `name`."""
        return name in self._given or any(f"{name}.".startswith(f"{p}.") for p in self._prefixes)

    def vouches_for(self, obj: object) -> bool:
        given = any(obj is other for other in self._given.values())
        return given or self.is_allowed(name_of(obj) or "")

    def may_use(self, name: str) -> bool:
        return _is_trusted(name) or self.is_allowed(name) or name in self._classes

    def hint(self, name: str) -> str:
        known = [*TRUSTED, *self._classes, *self._given]
        moved = [other for other in known if other.endswith(f".{name.rpartition('.')[2]}")]
        close = difflib.get_close_matches(name[:200], known, n=1, cutoff=0.9) or sorted(moved)
        return f"; did you mean {close[0]}?" if close else ""

    def find(self, name: str) -> Any:
        if name not in self._found:
            self._found[name] = self._find(name)
        return self._found[name]

    def _find(self, name: str) -> Any:
        if name in self._given:
            return self._given[name]
        if name in self._classes:
            classes, current = self._classes[name], _lookup(name)
            if len(classes) > 1 and current not in classes:
                raise ValueError(f"several classes are named {name}. Pass the right one in allow=")
            return current if current in classes else next(iter(classes))
        if not self.may_use(name):
            raise ValueError(f"it names {name}, which needs allow={[name]}")
        try:
            found = _imported(name)
        except (ImportError, AttributeError) as error:
            raise ValueError(
                f"{name} cannot be imported ({error}). If it has moved, pass "
                f"allow={{{name!r}: its_replacement}}"
            ) from None
        # An allowed module does not vouch for what it has merely imported.
        if not _is_trusted(name) and name not in self._prefixes and not self.vouches_for(found):
            raise ValueError(f"{name} is defined elsewhere, so it needs allow={[name]}")
        return found
