"""Checkpoints on a real S3 server. `nox -s buckets` runs these, in a network of their own."""

import contextlib
import itertools
import os
import random
import subprocess
import sys
import uuid
import warnings

import numpy as np
import orbax.checkpoint as ocp
import pytest

import statevar as sv
from statevar.checkpoints.stores import objects
from tests.storage.checkpoint_helpers import files_of, filled, stored_value
from tests.storage.store_promises import *  # noqa: F403
from tests.storage.store_promises import attempts, run_steps
from tests.storage.test_durability import kill_a_writer, worker  # noqa: F401

pytestmark = pytest.mark.skipif(
    "STATEVAR_ISOLATED" not in os.environ, reason="see `nox -s buckets`"
)


@pytest.fixture(scope="module", autouse=True)
def server():
    from tests.buckets.server import serving

    with serving() as server:
        yield server


class Bucket:
    refuses_rivals = uses_attempts = True

    def __init__(self, client):
        self.client, self.name = client, uuid.uuid4().hex
        client.create_bucket(Bucket=self.name)

    def path(self, name):
        return f"s3://{self.name}/{name}"

    def names(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.name, Prefix=f"{prefix}/"
        )
        return [row["Key"][len(prefix) + 1 :] for page in pages for row in page.get("Contents", [])]

    def read(self, name):
        return self.client.get_object(Bucket=self.name, Key=name)["Body"].read()

    def write(self, name, data):
        if data is None:
            self.client.delete_object(Bucket=self.name, Key=name)
        else:
            self.client.put_object(Bucket=self.name, Key=name, Body=data)


@pytest.fixture
def store(server):
    yield Bucket(server.client)
    server.fault = lambda method, path: None


def test_a_mistyped_bucket_is_refused(server):
    for use in (sv.save, sv.restore, sv.Checkpointer):
        with pytest.raises(sv.CheckpointError, match="no such bucket"):
            use("s3://mistyped/c", filled(1))
    assert "mistyped" not in [bucket["Name"] for bucket in server.client.list_buckets()["Buckets"]]


def test_listings_that_take_several_pages(store, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "7")
    assert run_steps(store, range(1, 5), keep=3).steps == [2, 3, 4]


def test_requests_are_tried_again(store, server):
    count = itertools.count()
    server.fault = lambda method, path: 503 if next(count) % 7 == 0 else None
    sv.save(store.path("c"), filled(1, large=True))
    assert stored_value(store.path("c")) == 1


def test_a_commit_whose_answer_is_lost(store, server):
    faults = ["lose"]

    def lose_once(method, path):
        return faults.pop() if faults and method == "PUT" and path.endswith(".json") else None

    server.fault = lose_once
    sv.save(store.path("c"), filled(1))
    assert (faults, stored_value(store.path("c"))) == ([], 1)


def test_an_outage_is_no_damage(store, server, monkeypatch):
    run = run_steps(store, [1, 2])
    monkeypatch.setattr(
        "statevar.checkpoints.stores.objects._RETRIES", {"max_retries": 1, "initial_delay": "1ms"}
    )
    server.fault = lambda method, path: 503 if "step_2" in path and "/d/" in path else None
    with pytest.raises(sv.CheckpointError, match="cannot be read") as caught:
        run.restore()
    assert "damaged" not in str(caught.value)


def resume_and_save(store):
    """Restore step 3, save step 4 and prune step 3. Gives the step restored, if it got so far."""
    state, restored = filled(0), None
    with contextlib.suppress(sv.CheckpointError), warnings.catch_warnings(action="ignore"):
        run = sv.Checkpointer(store.path("run"), state, keep=1, best=("loss", "min"))
        restored = run.restore()
        assert (restored, state["small"][0]) == (3, 3)
        state["small"][...] = 4
        run.save(4, {"loss": 2})
        run.wait()
    return restored


@pytest.mark.parametrize("fault", [400, 403, 500, 503, "drop"])
def test_a_failure_at_any_request_loses_no_step(store, server, monkeypatch, fault):
    with sv.Checkpointer(store.path("run"), state := filled(0), best=("loss", "min")) as run:
        for step in (2, 3):
            state["small"][...] = step
            run.save(step, {"loss": step - 2})
    original = {f"run/{name}": store.read(f"run/{name}") for name in store.names("run")}
    monkeypatch.setattr(objects, "_RETRIES", {"max_retries": 1, "initial_delay": "1ms"})
    requests = []
    server.fault = lambda *request: requests.append(request)
    assert resume_and_save(store) == 3
    stride = int(os.environ.get("STATEVAR_FAULT_STRIDE", "1"))
    for first in range(random.Random(str(fault)).randrange(stride), len(requests), stride):
        copy, count, failing = Bucket(server.client), itertools.count(), []
        server.fault = lambda *request: None
        for name, data in original.items():
            copy.write(name, data)

        def fail(*request, first=first, count=count, failing=failing):
            """One request, and the repeat of it that would otherwise hide the failure."""
            if next(count) == first:
                failing += [request] * (1 if fault in (400, 403) else 2)
            return failing.pop() and fault if request in failing else None

        server.fault = fail
        resume_and_save(copy)
        server.fault = lambda *request: None
        run = sv.Checkpointer(copy.path("run"), filled(0))
        assert run.steps in ([2, 3], [2, 3, 4], [2, 4]), requests[first]
        assert [stored_value(copy.path(f"run/step_{step}")) for step in run.steps] == run.steps
        assert not copy.names("run/set_aside")


def test_a_server_that_never_answers(store, server, monkeypatch):
    sv.save(store.path("c"), filled(1, large=True))
    monkeypatch.setattr(objects, "_PATIENCE_SECONDS", 1.0)
    monkeypatch.setattr(objects, "_SLOWEST_RATE", 1 << 30)
    uses = {
        "PUT": lambda: sv.save(store.path("c"), filled(2), overwrite=True),
        "GET": lambda: sv.load_arrays(store.path("c")),
    }
    try:
        for hanging, use in uses.items():
            server.fault = lambda method, path, m=hanging: (
                "hang" if method == m and "/d/" in path else None
            )
            with pytest.raises(sv.CheckpointError, match="did not answer in time"):
                use()
    finally:
        server.released.set()
    server.fault = lambda *request: None
    assert stored_value(store.path("c")) == 1


def test_a_good_save_prints_nothing(store, capfd):
    sv.save(store.path("c"), filled(1))
    assert (stored_value(store.path("c")), capfd.readouterr().err) == (1, "")


def test_the_region_is_left_to_be_found_at_amazon(monkeypatch):
    assert objects._bucket_spec("s3", "any")["aws_region"] == "us-east-1"
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert "aws_region" not in objects._bucket_spec("s3", "any")


def test_a_step_of_orbax_with_no_commit_file_is_unfinished(store, tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (1, 2):
            manager.save(step, args=ocp.args.StandardSave({"w": np.float32([step])}))
    for name, data in files_of(tmp_path).items():
        if not name.startswith(("2/commit_success", "2/_CHECKPOINT")):
            store.write(f"run/{name}", data)
    assert stored_value(store.path("run")) == 1


@pytest.mark.parametrize("mode", ["overwrite", "background"])
def test_kill_at_any_moment(store, worker, mode):  # noqa: F811
    rng, latest = random.Random(0), 0
    path = store.path("run/c" if mode == "overwrite" else "run")

    def read_meanwhile():
        assert stored_value(path) > latest

    for _ in range(int(os.environ.get("STATEVAR_KILLS", "8")) // 2):
        confirmed = kill_a_writer(worker, mode, store.path("run"), latest + 1, rng, read_meanwhile)
        latest = int(stored_value(path))
        assert latest in (confirmed, confirmed + 1)
    if mode == "overwrite":
        sv.save(path, filled(0), overwrite=True)
    else:
        run_steps(store, [latest + 5], keep=1)
    assert len(attempts(store, "run")) == 1


def test_two_processes_write_shards(store):
    script = """if True:
        import sys, jax, numpy as np, statevar as sv
        jax.distributed.initialize(
            sys.argv[1], 2, int(sys.argv[3]), coordinator_bind_address=sys.argv[1],
            cluster_detection_method="deactivate",
        )
        sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
        def make(values):
            return sv.Variable(jax.make_array_from_callback((4,), sharding, values.__getitem__))
        with sv.Checkpointer(sys.argv[2], make(np.arange(4.0)), keep=1) as run:
            run.save(1), run.save(2)
        w = make(np.zeros(4))
        assert sv.Checkpointer(sys.argv[2], w).restore() == 2
        assert w.value.addressable_data(0)[0] == 2 * int(sys.argv[3])
    """
    command = [sys.executable, "-c", script, "127.0.0.1:45001", store.path("run")]
    workers = [subprocess.Popen([*command, str(rank)]) for rank in range(2)]
    try:
        assert [worker.wait(90) for worker in workers] == [0, 0]
    finally:
        for process in workers:
            process.kill()
            process.wait()
    assert sv.load_arrays(store.path("run"))["value"].tolist() == [0, 1, 2, 3]
