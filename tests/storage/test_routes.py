"""Orbax writes and reads each checkpoint in a folder. The direct route keeps the same promises."""

import asyncio
import errno
import signal
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts

import statevar as sv
from statevar.checkpoints import routes
from statevar.checkpoints.routes import direct_reader, direct_writer, through_orbax
from tests.storage.checkpoint_helpers import Net, bits, filled, names_in, stored_value
from tests.storage.store_promises import *  # noqa: F403
from tests.storage.store_promises import Folder, run_steps


@pytest.fixture
def use_route(monkeypatch):
    """The direct route is the one that a folder gets while Python exits."""
    return lambda name: monkeypatch.setattr(routes, "is_exiting", lambda: name == "direct")


@pytest.fixture(params=["orbax", "direct"])
def store(request, tmp_path, use_route):
    use_route(request.param)
    return Folder(tmp_path / "store", uses_attempts=False)


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize(("writing", "reading"), [("orbax", "direct"), ("direct", "orbax")])
def test_each_route_reads_what_the_other_wrote(tmp_path, use_route, writing, reading, pack):
    def make(seed):
        rows = jax.NamedSharding(jax.make_mesh((8,), ("x",)), jax.P("x"))
        values = np.random.default_rng(seed).random((8, 300), np.float32)
        return [Net(seed), filled(seed, large=True), sv.Variable(jax.device_put(values, rows))]

    use_route(writing)
    sv.save(tmp_path / "c", make(1), pack=pack)
    use_route(reading)
    sv.restore(tmp_path / "c", target := make(2))
    assert bits(target) == bits(make(1))


def test_a_folder_needs_nothing_but_orbax(tmp_path, monkeypatch):
    for module in (direct_reader, direct_writer):
        monkeypatch.delattr(module, "ts")
    sv.save(tmp_path / "ours", filled(1, large=True))
    ocp.PyTreeCheckpointer().save(tmp_path / "theirs", {"w": np.ones(2)})
    released = Path(__file__).parent / "data/attempts/checkpoint"
    assert stored_value(tmp_path / "ours") == stored_value(tmp_path / "theirs") == 1
    assert sv.load_arrays(released)["w"].tolist() == [1.5, 2.5]


def test_only_one_module_imports_orbax():
    files = Path(sv.__file__).parent.rglob("*.py")
    importers = [file for file in files if "\n        import orbax" in file.read_text("utf-8")]
    assert importers == [Path(through_orbax.__file__)]


def test_logging_and_the_event_loop_are_left_as_they_were(tmp_path):
    script = """if True:
        import asyncio, logging, statevar as sv
        from statevar.checkpoints.routes import through_orbax

        loop = asyncio.new_event_loop()
        asyncio.set_event_loop(loop)
        sv.save("c", w := sv.Variable(3))
        sv.restore("c", w)
        assert asyncio.get_event_loop() is loop
        assert (type(logging.root.handlers), logging.root.handlers) == (list, [])

        def configure_meanwhile(array, usual=through_orbax._for_orbax):
            logging.basicConfig(format="mine: %(message)s")
            return usual(array)

        through_orbax._for_orbax = configure_meanwhile
        sv.save("d", w)
        logging.warning("heard")
    """
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "mine: heard\n")


def test_in_a_running_event_loop_and_under_a_name_with_wildcards(tmp_path):
    async def as_in_a_notebook():
        sv.save(tmp_path / "lr[0.1]*?" / "c", filled(1, large=True))
        return stored_value(tmp_path / "lr[0.1]*?" / "c")

    assert asyncio.run(as_in_a_notebook()) == 1


def test_ctrl_c_stops_a_save_between_arrays(tmp_path, monkeypatch):
    written, for_orbax = [], through_orbax._for_orbax

    def interrupt(array):
        if not written:
            signal.pthread_kill(through_orbax.threading.main_thread().ident, signal.SIGINT)
        written.append(array)
        return for_orbax(array)

    monkeypatch.setattr(through_orbax, "_BATCH_BYTES", 1 << 10)
    monkeypatch.setattr(through_orbax, "_for_orbax", interrupt)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            sv.save(tmp_path / "c", [sv.Variable(256) for _ in range(500)], pack=False)
    finally:
        signal.signal(signal.SIGINT, before)
    assert len(written) < 500 and names_in(tmp_path) == []


@pytest.mark.parametrize("where", ["stat", "read_bytes", "arrays"])
def test_a_disk_that_does_not_answer_is_no_damage(store, monkeypatch, where):
    run, usual = run_steps(store, [1, 2]), getattr(Path, where, None)

    def fail(path, **options):
        if path.parts[-2:] == ("step_2", "statevar.json"):
            raise OSError(errno.EIO, "Input/output error")
        return usual(path, **options)

    def fail_to_open(*args, **options):
        raise ValueError("UNKNOWN: Failed to read: Input/output error [os_error_code='5']")

    monkeypatch.setattr(*((Path, where, fail) if usual else (ts, "open", fail_to_open)))
    with pytest.raises(sv.CheckpointError, match="Input/output error") as raised:
        run.restore()
    assert "damaged" not in str(raised.value)
