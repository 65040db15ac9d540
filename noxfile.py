"""Every check of the project. `nox` runs the usual ones; `nox -l` lists them all."""

import os
import shutil
import tempfile
from pathlib import Path

import nox

nox.needs_version = ">=2024.10.9"
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.sessions = ["lint", "layers", "types", "tests", "docs", "package"]

ROOT = Path(__file__).parent
_BENCHMARKS = ["checkpoints", "coba", "flax_step", "model_files", "reports"]


def _pytest(session: nox.Session, *arguments: str, env: dict[str, str] | None = None) -> None:
    session.run("pytest", "-n", "2", "--dist", "worksteal", *arguments, *session.posargs, env=env)


@nox.session
def tests(session: nox.Session) -> None:
    """The test suite, with the newest JAX that this Python supports. The table is in 32 bits."""
    session.install("-e", ".[test]")
    _pytest(session, env={"STATEVAR_BITS": "32"})


@nox.session(python="3.11", venv_backend="uv")
def lowest(session: nox.Session) -> None:
    """The tests, with the oldest Python and dependencies allowed. The table is in 64 bits."""
    # Resolved without the extras, so that the test tools are the newest that fit these versions.
    pins = str(Path(session.create_tmp(), "lowest.txt"))
    Path(pins).unlink(missing_ok=True)  # uv would keep the versions of an earlier run
    resolve = ["uv", "pip", "compile", "--quiet", "--resolution", "lowest-direct"]
    session.run_install(*resolve, "pyproject.toml", "--output-file", pins)
    session.install("-e", ".[test]", "--constraint", pins)
    _pytest(session, env={"STATEVAR_BITS": "64"})


@nox.session(venv_backend="uv")
def prerelease(session: nox.Session) -> None:
    """The test suite, with the newest version of every dependency, pre-releases included."""
    session.install("--upgrade", "--prerelease", "allow", "-e", ".[test]", silent=False)
    _pytest(session)


@nox.session
def slow(session: nox.Session) -> None:
    """The long examples, the notebooks, every optimizer, and faults planted in the engine."""
    session.install("-e", ".[test,docs]")
    _pytest(session, "-m", "slow")
    _pytest(session, "-m", "slow", "tests/manual")


@nox.session
def faults(session: nox.Session) -> None:
    """Only the planted faults."""
    session.install("-e", ".[test]")
    _pytest(session, "-m", "slow", "tests/differential")


@nox.session
def verified(session: nox.Session) -> None:
    """The examples under STATEVAR_VERIFY=1, which traces at every call."""
    session.install("-e", ".[test]")
    _pytest(session, "tests/examples", env={"STATEVAR_VERIFY": "1"})


@nox.session
def buckets(session: nox.Session) -> None:
    """Checkpoints on an S3 server, in a network that has loopback only. It needs `unshare`."""
    session.install("-e", ".[test]", "moto[server]")
    isolated = "python", "tests/buckets/isolated.py"
    # A failure is injected at every ninth request, or with STATEVAR_FAULT_STRIDE=1 at each.
    env = {"STATEVAR_FAULT_STRIDE": os.environ.get("STATEVAR_FAULT_STRIDE", "9")}
    session.run(*isolated, "python", "-m", "pytest", "tests/buckets", *session.posargs, env=env)


@nox.session
def device(session: nox.Session) -> None:
    """Rehearse on CPU the one command that measures an accelerator."""
    session.install("-e", ".[test]")
    rehearsal = "--platform", "cpu", "--rehearse", "--minutes", "30"
    session.run("python", "benchmarks/device.py", *rehearsal, *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Ruff on all code."""
    session.install("ruff")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def layers(session: nox.Session) -> None:
    """Each layer imports only from those below it."""
    session.install("import-linter")
    session.run("lint-imports", env={"PYTHONPATH": str(ROOT)})


@nox.session
def types(session: nox.Session) -> None:
    """mypy on the source. mypy and pyright on a user's correct code, and on their mistakes."""
    session.install("-e", ".", "mypy", "pyright[nodejs]", "types-PyYAML", "types-tqdm")
    session.run("mypy")
    users_code = "tests/typing/valid.py", "tests/typing/mistakes.py", "--explicit-package-bases"
    session.run("mypy", "--warn-unused-ignores", "--follow-imports=silent", *users_code)
    session.run("pyright", "--project", "tests/typing")


@nox.session
def docs(session: nox.Session) -> None:
    """Build the manual into site/, and run its code blocks."""
    session.install("-e", ".[test,docs]")
    session.run("mkdocs", "build", "--strict")
    session.run("pytest", "-n", "2", "tests/manual", *session.posargs)


@nox.session
def package(session: nox.Session) -> None:
    """Build the sdist and the wheel, and use the wheel and a git URL outside the checkout."""
    session.install("uv")
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        session.run("uv", "build", "--quiet", "--out-dir", "dist", str(ROOT))
        (wheel,) = Path("dist").resolve().glob("*.whl")
        shutil.copy(ROOT / "examples" / "digits.py", "digits.py")
        for name, source in {"wheel": wheel.as_uri(), "git": f"git+{ROOT.as_uri()}"}.items():
            python, command = (str(Path(folder, name, "bin", n)) for n in ("python", "statevar"))
            session.run("uv", "venv", "--quiet", "--python", f"{session.bin}/python", name)
            session.run(
                "uv", "pip", "install", "-q", "-p", python, f"statevar[examples] @ {source}"
            )
            session.run(
                python, "digits.py", "--directory", f"{name}-run", external=True, silent=True
            )
            for verb in ("show", "verify"):
                session.run(command, verb, f"{name}-run", external=True, silent=True)


@nox.session
def law(session: nox.Session) -> None:
    """10,000 generated programs against plain Python."""
    session.install("-e", ".[test]")
    env = {"STATEVAR_PROGRAMS": "10000"}
    session.run("pytest", "-s", "tests/differential", env=env)


@nox.session
def kills(session: nox.Session) -> None:
    """Kill 200 processes while they save, and check what each leaves."""
    session.install("-e", ".[test]")
    tests = "tests/storage/test_durability.py::test_kill_at_any_moment"
    session.run("pytest", tests, env={"STATEVAR_KILLS": "200"})


@nox.session
def gpt2(session: nox.Session) -> None:
    """The GPT-2 example against `transformers`. It downloads the model and PyTorch."""
    session.install("-e", ".[test]", "torch", "transformers")
    session.run("pytest", "-s", "tests/examples/check_gpt2_pretrained.py")


@nox.session
def llama(session: nox.Session) -> None:
    """The Llama example against `transformers`. It downloads SmolLM2 and PyTorch."""
    session.install("-e", ".[test]", "torch", "transformers")
    session.run("pytest", "-s", "tests/examples/check_llama_pretrained.py")


@nox.session
def resnet(session: nox.Session) -> None:
    """The fine-tuning example's ResNet-18 against `timm`. It downloads the model and PyTorch."""
    session.install("-e", ".[examples]", "pytest", "timm")
    session.run("pytest", "-s", "tests/examples/check_resnet_pretrained.py")


@nox.session
def bench(session: nox.Session) -> None:
    """The benchmarks of calls and assignment. Pass `-- --platform gpu` or `tpu` for a device."""
    plugin = {"gpu": ["jax[cuda13]"], "tpu": ["jax[tpu]"]}
    extra = [package for arg in session.posargs for package in plugin.get(arg.split("=")[-1], [])]
    session.install("-e", ".[examples]", "brainpy", "brainstate", "equinox", *extra)
    session.run("python", "benchmarks/run.py", *session.posargs)


@nox.session
@nox.parametrize("name", _BENCHMARKS, ids=_BENCHMARKS)
def measure(session: nox.Session, name: str) -> None:
    """One of the other benchmarks. Each fails if it misses a target."""
    session.install("-e", ".[examples]", "brainstate")
    session.run("python", f"benchmarks/{name}.py", *session.posargs)
