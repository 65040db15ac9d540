import doctest
import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import jax
import pytest

import statevar as sv
from statevar._jax import assumptions, jaxprs, traces
from statevar.model_files import codecs

PINNED = Path(__file__).with_name("public_api.txt")


def signature(function):
    try:
        found = inspect.signature(function)
    except (TypeError, ValueError):
        return ""
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def _is_class(name, value):
    return isinstance(value, type) and value.__name__ == name


def public_api():
    for name in sv.__all__:
        value = getattr(sv, name)
        is_error = isinstance(value, type) and issubclass(value, Exception)
        yield name + ("" if is_error else signature(value))
        for member, item in sorted(vars(value).items()) if _is_class(name, value) else ():
            item = getattr(item, "__func__", item)
            # Samplers follow whatever `jax.random` has, and `list` and `dict` fix their methods.
            is_ours = getattr(item, "__qualname__", name).startswith(value.__name__)
            if not member.startswith("_") and is_ours:
                yield f"{name}.{member}{signature(item) if inspect.isfunction(item) else ''}"
    yield from (f"typing.{name}" for name in sv.typing.__all__)


def test_public_names_and_signatures_are_pinned():
    """Lines may be added to the pinned file. Changing or removing one breaks users' programs."""
    assert list(public_api()) == PINNED.read_text().splitlines()


def test_importing_loads_no_heavy_library_and_starts_no_backend():
    script = """
import sys, statevar, jax
print(*{name.split('.')[0] for name in sys.modules} & {'orbax', 'flax', 'optax', 'rich', 'tqdm'})
jax.config.update('jax_num_cpu_devices', 3)  # refused once a backend has started
print(jax.device_count('cpu'))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.split() == ["3"], result.stderr


@pytest.mark.parametrize("name", [name for name in sv.__all__ if name != "BATCH_AXIS"])
def test_the_example_in_the_docstring(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(codecs, "_registered", {})
    names = {"sv": sv, "jax": jax, "jnp": jax.numpy}
    example = doctest.DocTestParser().get_doctest(getattr(sv, name).__doc__, names, name, None, 0)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    result = doctest.DocTestRunner(optionflags=flags).run(example)
    assert result.attempted and not result.failed


@pytest.mark.parametrize("name", [name for name in sv.__all__ if name != "BATCH_AXIS"])
def test_tools_find_the_source_and_the_types(name):
    item = getattr(sv, name)
    assert re.search(rf"(def|class) {item.__name__}\b", inspect.getsource(item))
    members = vars(item).values() if isinstance(item, type) else ()
    for each in (item, *filter(inspect.isfunction, members)):
        typing.get_type_hints(each)


def test_only_display_hooks_and_tables_import_by_name():
    """import-linter cannot see such an import."""
    package, found = Path(sv.__file__).parent, set()
    for path in package.rglob("*.py"):
        if re.search(r"""(import_module|resolve_name)\(f?["']statevar""", path.read_text("utf-8")):
            found.add(path.relative_to(package).as_posix())
    assert found == {"__init__.py", "_compat.py", "state/module.py", "state/variable.py"}


def test_compilations_are_heard(compilations):
    """Other tests assert that this list stays empty, as it would if JAX renamed its event."""
    jax.jit(lambda x: x + 1)(1.0)
    assert len(compilations) == 1


def test_only_one_folder_knows_the_insides_of_jax():
    package = Path(sv.__file__).parent
    for path in package.rglob("*.py"):
        text = path.read_text("utf-8")
        assert not re.search(r"\b(jax|orbax\.checkpoint)\._src", text), path
        insides = r"\bjax\.(core|extend)\b|\.(primitive\.bind|source_info|consts|parent_trace)\b"
        assert path.parent.name == "_jax" or not re.search(insides, text), path


RENAMES = {
    "parent_trace": (traces, "enclosing_traces", lambda trace: iter([trace])),
    "class": (traces, "_UNCACHED_TRACES", frozenset({"BatchTrace", "JVPTrace"})),
    "batch_dim": (traces, "differs_by_lane", lambda value, trace: False),
    "callbacks": (jaxprs, "is_callback", lambda equation: False),
}


@pytest.mark.parametrize("name", RENAMES)
def test_a_jax_that_is_not_as_assumed_is_refused_at_first_use(name, monkeypatch):
    monkeypatch.setattr(*RENAMES[name])
    assumptions.check_assumptions.cache_clear()
    for first_use in (lambda: sv.Variable(1.0), lambda: sv.grad(abs)(1.0)):
        with pytest.raises(sv.StateError, match=f"JAX {jax.__version__}.*{name}"):
            first_use()


@pytest.mark.parametrize(
    "around",
    [jax.jit, jax.grad, jax.checking_leaks(), jax.disable_jit(), jax.ensure_compile_time_eval()],
)
def test_the_first_use_may_be_under_any_transform(around):
    assumptions.check_assumptions.cache_clear()
    assert around(lambda x: sv.Variable(x) * 1)(1.0) == 1


FUNCTIONS = {name: item for name in sv.__all__ if inspect.isfunction(item := getattr(sv, name))}
METHODS = [
    sv.Checkpointer.save,
    sv.Checkpointer.restore,
    sv.Optimizer.update,
    sv.Optimizer.minimize,
]


@pytest.mark.parametrize("function", [*FUNCTIONS.values(), *METHODS], ids=lambda f: f.__qualname__)
def test_a_docstring_has_every_argument_and_the_result(function):
    found, text = inspect.signature(function), inspect.getdoc(function)
    listed = re.findall(r"^    \**(\w+): ", text.partition("Args:")[2].split("\n\n")[0], re.M)
    assert listed == [name for name in found.parameters if name != "self"]
    assert ("Returns:" in text) == (found.return_annotation not in ("None", "Iterator[None]"))
