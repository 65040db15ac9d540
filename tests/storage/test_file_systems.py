"""File systems that lack something, imitated on a local one."""

import errno
import fcntl
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import statevar as sv
from statevar.checkpoints.formats import manifest
from statevar.checkpoints.stores import drafts
from tests.storage.checkpoint_helpers import files_of, filled, names_in, stored_value
from tests.storage.store_promises import *  # noqa: F403
from tests.storage.store_promises import Folder


def failing_with(code):
    def fail(*args):
        raise OSError(code, os.strerror(code))

    return fail


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", failing_with(errno.ENOLCK))
    return Folder(tmp_path / "store", uses_attempts=True)


def test_no_renaming_of_folders(tmp_path, monkeypatch):
    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, failing_with(errno.ENOTSUP))
    with sv.Checkpointer(tmp_path, filled(1), keep=1) as run:
        run.save(1), run.save(2), run.save(2)
    assert (names_in(tmp_path), stored_value(tmp_path)) == (["step_2"], 1)


def test_no_fcntl(tmp_path):
    script = """if True:
        import sys
        sys.modules["fcntl"] = None
        import statevar as sv
        [getattr(sv, name) for name in sv.__all__]
        sv.save("c", sv.Variable(3))
        sv.save("c", sv.Variable(3), overwrite=True)
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert stored_value(tmp_path / "c") == 0


def test_a_lock_that_other_nodes_do_not_see(tmp_path, monkeypatch):
    arrived, go_on, encode = threading.Event(), threading.Event(), manifest.encode
    monkeypatch.setattr(fcntl, "flock", lambda *args: None)
    monkeypatch.setattr(
        manifest, "encode", lambda x: arrived.set() or (go_on.wait(30) and encode(x))
    )
    with sv.Checkpointer(tmp_path, filled(1)) as run:
        run.save(1)
        arrived.wait(30)
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(drafts, "_machine", lambda: "0" * 8)
            sv.Checkpointer(tmp_path, filled(0))
        go_on.set()
    assert (names_in(tmp_path), stored_value(tmp_path)) == (["step_1"], 1)


def test_debris_of_another_node_goes_after_a_day(tmp_path):
    for name, age in (("fresh", 60), ("stale", 90_000)):
        draft = f"new-00000000-1-{int(time.time()) - age}-00000000"
        (tmp_path / f".{name}.statevar-work" / draft).mkdir(parents=True)
    sv.Checkpointer(tmp_path, filled(0))
    assert names_in(tmp_path) == [".fresh.statevar-work"]


def test_nfs_keeps_a_deleted_file_that_is_open(tmp_path, monkeypatch):
    unlink, close, hidden = os.unlink, os.close, []

    def hide(path, **options):
        if Path(path).name != "lock":
            return unlink(path, **options)
        hidden.append(Path(path).rename(Path(path).with_name(".nfs0001")))

    monkeypatch.setattr(os, "unlink", hide)
    monkeypatch.setattr(os, "close", lambda fd: (close(fd), hidden and unlink(hidden.pop())))
    sv.save(tmp_path / "c", filled(1))
    assert names_in(tmp_path) == ["c"]


def test_files_that_are_links(tmp_path):
    sv.save(tmp_path / "real", filled(1, large=True))
    for name in files_of(tmp_path / "real"):
        (link := tmp_path / "linked" / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(tmp_path / "real" / name)
    assert stored_value(tmp_path / "linked") == 1


def test_stored_files_that_were_written_without_locks():
    """Their layout is that of an object store."""
    stored = Path(__file__).parent / "data" / "attempts"
    assert manifest.read(stored / "checkpoint").attempt
    assert sv.load_arrays(stored / "checkpoint")["w"].tolist() == [1.5, 2.5]
    assert sv.load_model(stored / "model").w.tolist() == [1.5, 2.5]
