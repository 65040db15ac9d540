import io
import json
import shutil
import subprocess
import sys

import numpy as np
import openpyxl
import pytest

import statevar as sv
from statevar.cli import main


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    model = {"w": sv.TrainVar(np.ones((2, 3))), "rng": sv.RandomState(0), "n": sv.Variable(np.nan)}
    with sv.Checkpointer(folder, model) as checkpointer:
        checkpointer.save(1)
        model["w"][0, 0] = 4
        model["rng"].split_key()
        checkpointer.save(2, metrics={"loss": 0.5}, metadata={"note": "\x1b[2J"})
    return folder


@pytest.fixture
def cli(capsys):
    def call(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        out, err = capsys.readouterr()
        assert "\x1b" not in out + err
        assert len(err.splitlines()) == (status == 2)
        if "--json" in arguments and status != 2:
            return json.loads(out, parse_constant=pytest.fail)
        return out + err

    return call


def test_show_reads_no_array(cli, run, monkeypatch):
    monkeypatch.delattr("statevar.checkpoints.formats.entries.Source.read")
    found = cli("show", run, "--json")
    assert (found["steps"], found["step"], found["metrics"]) == ([1, 2], 2, {"loss": 0.5})
    assert [(v["name"], v["shape"]) for v in found["variables"]] == [
        ("n", []),
        ("rng", []),
        ("w", [2, 3]),
    ]
    text = cli("show", run)
    assert "steps:    1, 2" in text
    assert "3 variables, 8 values, 36 Bytes" in text


def test_stats(cli, run, tmp_path):
    assert [row["mean"] for row in cli("stats", run, "--json")] == ["nan", None, 1.5]
    assert len(cli("stats", run, "--only", "w", "--only", "r*").splitlines()) == 2 + 2
    cli("stats", run, "-o", tmp_path / "a.xlsx", "--worksheet", "step 2")
    assert openpyxl.load_workbook(tmp_path / "a.xlsx")["step 2"]["A4"].value == "w"
    cli("stats", run, "-o", tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text().splitlines()[3].startswith("w,TrainVar,2x3,float32")


def test_diff_of_two_steps(cli, run):
    found = cli("diff", run / "step_1", run, "--json", status=1)
    rng, w = found["changed"]
    assert (rng["max_abs"], found["unchanged"]) == (None, ["n"])
    assert (w["differing"], w["max_abs"], w["mean_abs"], w["relative"]) == (1, 3, 0.5, 0.5)
    assert "No differences" in cli("diff", run, run / "step_2")


def test_diff_of_structure_and_of_hard_values(cli, tmp_path):
    a, b = tmp_path / "a.npz", tmp_path / "b.npz"
    np.savez(a, gone=1, shape=[1], cast=1, big=2**62, far=-(2**63), nan=1.0, **{"\x1b[2J": 0})
    np.savez(b, new=1, shape=[1, 1], cast=1.0, big=2**62 + 1, far=2**63 - 1, nan=np.nan)
    found = cli("diff", a, b, "--json", status=1)
    assert [row["name"] for row in found["added"] + found["removed"]] == ["new", "\x1b[2J", "gone"]
    amounts = {row["name"]: row["max_abs"] for row in found["changed"]}
    assert amounts == {"big": 1, "cast": 0, "far": 2.0**64, "nan": "inf", "shape": None}
    text = cli("diff", a, b, status=1)
    assert "1 -> 2" in text
    assert "int64 -> float64" in text
    assert "1 added, 2 removed, 5 changed, 0 unchanged" in text


def test_diff_of_a_variable_that_is_no_longer_trained(cli, tmp_path):
    a, b = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    sv.save_safetensors(a, sv.TrainVar(1.0))
    sv.save_safetensors(b, sv.Parameter(1.0))
    assert "TrainVar -> Parameter" in cli("diff", a, b, status=1)


@pytest.mark.parametrize("damage", [lambda d: d[:-1], lambda d: bytes(b ^ 1 for b in d)])
@pytest.mark.parametrize("pattern", ["statevar.json", "**/d/*"])
def test_verify_checks_every_step(cli, run, tmp_path, damage, pattern):
    assert cli("verify", run).count("checksums match") == 2
    copy = shutil.copytree(run, tmp_path / "run")
    for file in (copy / "step_1").glob(pattern):
        file.write_bytes(damage(file.read_bytes().rstrip()))
    found = cli("verify", copy, "--json", status=1)
    assert [step["ok"] for step in found["checkpoints"]] == [False, True]
    assert "DAMAGED" in cli("verify", copy, status=1)


def test_verify_says_when_there_are_no_checksums(cli, tmp_path):
    from safetensors.numpy import save_file

    save_file({"w": np.ones(2)}, tmp_path / "a.safetensors")
    assert "no checksums" in cli("verify", tmp_path / "a.safetensors")


def test_an_output_that_lacks_a_character_gets_its_escape(tmp_path, monkeypatch):
    sv.save(tmp_path / "τ", {"τ": sv.Variable(1.0)})
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(raw := io.BytesIO(), "ascii"))
    assert [main([command, str(tmp_path / "τ")]) for command in ("show", "verify")] == [0, 0]
    assert raw.getvalue().count(rb"\u03c4") == 3


def test_errors_take_one_line(cli, run, tmp_path):
    for command in ("show", "stats", "verify"):
        assert "does not exist" in cli(command, tmp_path / "no\nsuch", status=2)
    assert "no checkpoint" in cli("diff", run, tmp_path, "--json", status=2)
    assert ".xlsx or .csv" in cli("stats", run, "-o", "a.txt", status=2)
    assert "Add -o" in cli("stats", run, "--worksheet", "a", status=2)
    assert "No such file" in cli("stats", run, "-o", tmp_path / "no" / "a.csv", status=2)
    assert "No variable matches" in cli("stats", run, "--only", "x", status=2)


@pytest.mark.parametrize("arguments", [[], ["frobnicate"], ["diff", "a"]])
def test_usage_errors(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert "--help" in line


@pytest.mark.parametrize("command", ["show", "stats", "diff", "verify"])
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "--json" in capsys.readouterr().out


def test_as_a_program_whose_reader_has_gone(run):
    command = [sys.executable, "-m", "statevar", "show", run]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_text_in_an_npz_file_is_verified_like_numbers(cli, tmp_path):
    path = tmp_path / "labels.npz"
    np.savez(path, labels=np.array([b"cat"] * 9000 + [b"dog"]))
    cli("verify", path)
    path.write_bytes(path.read_bytes().replace(b"dog", b"fog"))
    cli("verify", path, status=1)
