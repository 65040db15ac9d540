import inspect
import re
import subprocess
import sys
from pathlib import Path

import statevar as sv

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


def test_only_one_module_uses_jax_internals():
    sources = {
        path.name: path.read_text("utf-8") for path in Path(sv.__file__).parent.rglob("*.py")
    }
    assert [name for name, text in sources.items() if "jax._src" in text] == []
    users = [name for name, text in sources.items() if re.search(r"\bjax\.(core|extend)\b", text)]
    assert users == ["_jax.py"]
