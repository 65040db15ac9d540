"""Crashes, full disks, other writers and other people's files.

`STATEVAR_KILLS=200 pytest tests/storage/test_durability.py -k kill` runs the long version.
"""

import concurrent.futures
import errno
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest

import statevar as sv
from statevar.checkpoints.stores import folders
from tests.storage.checkpoint_helpers import files_of, filled, names_in, stored_value

KILLS = int(os.environ.get("STATEVAR_KILLS", "8"))
MODES = ["new", "overwrite", "two-renames", "background"]


@pytest.fixture(scope="module")
def worker():
    command = [sys.executable, Path(__file__).with_name("crash_worker.py")]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
    ) as process:
        yield process


def kill_a_writer(worker, mode, folder, first, rng, meanwhile=lambda: None):
    """Kill it at a random moment after its first saves. Returns the last save it confirmed."""
    print(mode, folder, file=worker.stdin)
    pid = int(worker.stdout.readline())
    try:
        print(first, file=worker.stdin)
        worker.stdout.readline()
        start, confirmed = time.monotonic(), int(worker.stdout.readline())
        delay = rng.uniform(0, 2) * (time.monotonic() - start)
        meanwhile()
        time.sleep(delay)
    finally:
        os.kill(pid, signal.SIGKILL)
    while not (line := worker.stdout.readline()).startswith("ended"):
        confirmed = int(line)
    assert line == "ended -9\n"
    return confirmed


@pytest.mark.parametrize("mode", MODES)
def test_kill_at_any_moment(tmp_path, worker, mode):
    rng, latest = random.Random(0), 0
    for _ in range(-(-KILLS // len(MODES))):
        confirmed = kill_a_writer(worker, mode, tmp_path, latest + 1, rng)
        visible = [name for name in names_in(tmp_path) if not name.startswith(".")]
        if mode in ("new", "background"):
            values = [stored_value(tmp_path / name) for name in visible]
            assert values == [int(name.lstrip("cstep_")) for name in visible]
            assert mode == "new" or 2 <= len(values) <= 3
        else:
            values = [stored_value(tmp_path / "c")]
        latest = int(max(values))
        assert latest in (confirmed, confirmed + 1)
        for name in visible if mode == "new" else ():
            shutil.rmtree(tmp_path / name)
    sv.save(tmp_path / "next", filled(0))
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_crash_between_any_two_file_operations(tmp_path, monkeypatch, can_exchange):
    """Random kills seldom hit the short moments, so keep a copy of the folder at each of them."""
    folder, moments, busy = tmp_path / "run", [], []
    state = filled(1)
    run = sv.Checkpointer(folder, state, keep=1)
    run.save(1)
    run.wait()

    def watched(operation):
        def call(*args, **kwargs):
            if not busy:
                busy.append(True)
                moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
                busy.clear()
            return operation(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        exchange = folders._exchange if can_exchange else lambda a, b: False
        patch.setattr(folders, "_exchange", watched(exchange))
        patch.setattr(folders, "_sync_tree", lambda path: None)
        for name in ("rename", "replace", "rmdir", "fsync"):
            patch.setattr(os, name, watched(getattr(os, name)))
        for step, value in [(1, 2), (2, 3)]:  # an overwrite, then a new step and pruning
            state["small"][...] = value
            run.save(step)
            run.wait()
    seen = []
    for moment in moments:
        value = stored_value(moment)
        after = sv.Checkpointer(moment, target := filled(0))
        assert not list(moment.glob(".*"))
        assert all(stored_value(moment / f"step_{step}") for step in after.steps)
        after.restore()
        assert target["small"][0] == value
        seen.append(value)
    assert seen == sorted(seen)
    assert set(seen) == {1, 2, 3}


def test_everything_is_synced_before_the_swap_and_the_swap_after(tmp_path, monkeypatch):
    synced, fsync = {}, os.fsync

    def record(descriptor):
        synced[os.fstat(descriptor).st_ino] = (tmp_path / "c").exists()
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record)
    sv.save(tmp_path / "c", filled(1, large=True))
    for path in (tmp_path / "c", *(tmp_path / "c").rglob("*")):
        assert synced[path.stat().st_ino] is False
    assert synced[tmp_path.stat().st_ino] is True


def test_a_write_that_the_system_cuts_short(tmp_path):
    sv.save(tmp_path / "c", filled(1, large=True))
    before, limits = files_of(tmp_path / "c"), resource.getrlimit(resource.RLIMIT_FSIZE)
    large = sv.Variable(8 << 20)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20, limits[1]))
    try:
        with pytest.raises(sv.CheckpointError, match=r"Cannot write .*File too large"):
            sv.save(tmp_path / "c", large, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files_of(tmp_path / "c") == before
    sv.save(tmp_path / "c", filled(2), overwrite=True)
    assert stored_value(tmp_path / "c") == 2


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_full_disk_or_an_interrupt_at_the_last_moment(tmp_path, monkeypatch, error):
    sv.save(tmp_path / "c", filled(1))
    before = files_of(tmp_path)

    def fail(descriptor):
        raise error

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(sv.CheckpointError if isinstance(error, OSError) else KeyboardInterrupt):
        sv.save(tmp_path / "c", filled(2), overwrite=True)
    assert (files_of(tmp_path), names_in(tmp_path)) == (before, ["c"])


def test_a_read_only_folder():
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as name:  # tmp_path's parents are closed to other users
        folder, state = Path(name), filled(1)
        with sv.Checkpointer(folder, state) as run:
            run.save(1)
        run.restore()
        folder.chmod(0o555)
        os.seteuid(user or 65534)  # permissions do not bind root
        try:
            assert sv.Checkpointer(folder, state).restore() == 1
            with pytest.raises(sv.CheckpointError, match="Permission denied"):
                sv.save(folder / "step_1", state, overwrite=True)
        finally:
            os.seteuid(user)
        assert stored_value(folder) == 1


def test_an_unawaited_save_finishes_at_exit_or_fails_the_program(tmp_path):
    (tmp_path / "file").write_text("")
    script = """if True:
        import logging, statevar as sv
        bad, good = (sv.Checkpointer(path, sv.Variable(3)) for path in ("file/run", "run"))
        assert not logging.root.handlers
        bad.save(1)
        good.save(1)
    """
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 1
    assert done.stderr.startswith("statevar.CheckpointError: The background save of step 1 failed")
    assert stored_value(tmp_path / "run") == 0


@pytest.mark.parametrize("overwrite", [True, False])
def test_writers_to_one_path_take_turns(tmp_path, monkeypatch, overwrite):
    meet, lock, rivals = threading.Barrier(4, timeout=120), folders._lock, []

    def lock_together(work, wait):
        if wait:
            rivals.append(meet.wait())
        return lock(work, wait)

    monkeypatch.setattr(folders, "_lock", lock_together)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        saves = [
            pool.submit(sv.save, tmp_path / "c", filled(i, large=True), overwrite=overwrite)
            for i in range(4)
        ]
    winners = [i for i, save in enumerate(saves) if save.exception() is None]
    assert (len(rivals), len(winners)) == (4, 4 if overwrite else 1)
    assert all("already exists" in str(s.exception()) for s in saves if s.exception())
    assert stored_value(tmp_path / "c") in winners
    assert names_in(tmp_path) == ["c"]


def test_two_processes_writing_to_one_path(tmp_path, worker):
    saved, rng = threading.Event(), random.Random(0)

    def await_a_save_of_ours():
        saved.clear()
        assert saved.wait(120), "this process never got a turn"

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        other = pool.submit(
            kill_a_writer, worker, "overwrite", tmp_path, 1, rng, await_a_save_of_ours
        )
        while not other.done():
            sv.save(tmp_path / "c", filled(-1, large=True), overwrite=True)
            saved.set()
            time.sleep(0.02)
    assert stored_value(tmp_path / "c") in (-1, other.result(), other.result() + 1)


def test_nothing_is_deleted_that_statevar_did_not_write(tmp_path):
    sv.save(tmp_path / "annotated", filled(1))
    for name in ("annotated/d/notes.txt", "photos/cat.jpg", "file", "fake/statevar.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    before = files_of(tmp_path)
    for name in names_in(tmp_path):
        with pytest.raises(sv.CheckpointError, match="deletes only what it wrote"):
            sv.save(tmp_path / name, filled(2), overwrite=True)
    assert files_of(tmp_path) == before


def test_an_empty_folder_may_be_saved_to(tmp_path):
    sv.save(tmp_path, filled(1))
    assert stored_value(tmp_path) == 1
