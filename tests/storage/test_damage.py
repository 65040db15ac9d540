"""Damage is noticed and named, and never reaches a variable."""

import os
import shutil

import numpy as np
import pytest

import statevar as sv
from statevar.checkpoints.formats.sources import open_source
from statevar.checkpoints.stores.failures import is_failed_request
from tests.storage.checkpoint_helpers import bits, damage, edit_manifest, files_of, filled, flip


def make(seed):
    rng = np.random.default_rng(seed)
    sizes = {"tiny": 8, "packed": 65_536, "large": 100_000}
    return {name: sv.Variable(rng.random(size, np.float32)) for name, size in sizes.items()}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("damage") / "c"
    sv.save(path, make(0))
    return path


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "c")


def refusal(path):
    target = make(1)
    with pytest.raises(sv.CheckpointError) as raised:
        sv.restore(path, target)
    assert bits(target) == bits(make(1))
    with pytest.raises(sv.CheckpointError):
        sv.load_arrays(path)
    return str(raised.value)


@pytest.mark.parametrize("name", ["tiny", "packed", "large"])
def test_a_flipped_bit_names_its_variable(copy, name):
    assert open_source(copy).verify() == []
    damage(copy, make(0)[name])
    assert f"'{name}' cannot be read: it does not match its checksum" in refusal(copy)
    (problem,) = open_source(copy).verify()
    assert f"'{name}'" in problem


def test_the_good_variables_can_be_saved_from_a_damaged_checkpoint(copy):
    damage(copy, make(0)["large"])
    target = make(1)
    sv.restore(copy, target, only="packed")
    assert bits(target)["packed"] == bits(make(0))["packed"]


def test_flips_anywhere_in_any_file(copy):
    rng = np.random.default_rng(0)
    for name, data in files_of(copy).items():
        for position in rng.integers(0, len(data), 6):
            flip(copy / name, position)
            message = refusal(copy)
            assert name in message or "'packed'" in message or "'large'" in message
            flip(copy / name, position)
        assert open_source(copy).verify() == []  # so that each refusal is for its own flip


@pytest.mark.parametrize("harm", [os.unlink, lambda f: os.truncate(f, f.stat().st_size // 2)])
def test_a_missing_or_truncated_file_is_named(copy, harm):
    for name, data in files_of(copy).items():
        harm(copy / name)
        assert name in refusal(copy)
        (copy / name).write_bytes(data)
        assert open_source(copy).verify() == []


def test_arrays_of_another_checkpoint_are_not_accepted(copy, tmp_path):
    sv.save(tmp_path / "other", make(2))
    shutil.copy(copy / "statevar.json", tmp_path / "other")
    assert "damaged" in refusal(tmp_path / "other")


def claim_a_huge_file(data):
    data["files"]["_METADATA"][0] = 2**60
    data["variables"][0].update(shape=[2**40], chunk=[2**40])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.update(version=2), "version 2, which is newer.*Upgrade"),
        (lambda data: data.update(format="other"), "not a checkpoint's manifest"),
        (lambda data: data.pop("files"), "lacks the field 'files'"),
        (lambda data: data.update(variables=[3]), "damaged"),
        (lambda data: data["variables"][0].update(shape=[10**6, 10**6]), "more than is stored"),
        (lambda data: data["variables"][0].update(shape=[-1]), "impossible size"),
        (lambda data: data["variables"][0].update(shape=[10**30]), "impossible size"),
        (lambda data: data["variables"][0].update(chunk=[1]), "number of checksums"),
        (lambda data: data["variables"][0].update(dtype="object"), "dtype object"),
        (lambda data: data["variables"][0].update(array="elsewhere"), "'large' cannot be read"),
        (lambda data: data["variables"][2].update(offset=10**12), "'tiny' cannot be read"),
        (lambda data: data["variables"][2].update(path="large"), "twice"),
        (claim_a_huge_file, "_METADATA has"),
    ],
)
def test_a_bad_manifest_is_refused(copy, change, message):
    edit_manifest(copy, change)
    with pytest.raises(sv.CheckpointError, match=message):
        sv.load_arrays(copy)


@pytest.mark.parametrize("text", [b"", b"null", b"\xff\xfe", b"[" * 100_000], ids=range(4))
def test_a_manifest_that_is_no_json(copy, text):
    (copy / "statevar.json").write_bytes(text)
    assert "statevar.json is damaged" in refusal(copy)


def test_an_overwrite_during_a_read_is_not_called_damage(tmp_path):
    sv.save(tmp_path / "c", filled(1))
    source = open_source(tmp_path / "c")
    sv.save(tmp_path / "c", filled(2), overwrite=True)
    with pytest.raises(sv.CheckpointError, match="replaced or removed while"):
        source.read("small")


@pytest.mark.parametrize("code", ["", "INVALID_ARGUMENT: "])
@pytest.mark.parametrize(("status", "is_refusal"), [(400, True), (503, True), (404, False)])
def test_a_refused_request_is_no_damage(code, status, is_refusal):
    message = f"{code}Error opening \"zarr\" driver: No. [http_response_code='{status}']"
    assert is_failed_request(ValueError(message)) == is_refusal
