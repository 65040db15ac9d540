import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import statevar as sv

SCRIPT = Path(__file__).parents[2] / "examples" / "digits.py"


def command(directory):
    return [sys.executable, "-W", "error::UserWarning", SCRIPT, "--directory", directory]


def finish(directory):
    return subprocess.run(command(directory), capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
def test_it_learns_and_a_killed_run_ends_with_the_same_weights(tmp_path, compiled_once):
    whole = finish(tmp_path / "whole")
    assert float(re.search(r"accuracy: ([\d.]+)%", whole)[1]) >= 97

    killed = tmp_path / "killed"
    with subprocess.Popen(command(killed), stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not any(killed.glob("step_*[0-9]")):
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -9
    resumed = finish(killed)
    assert int(re.match(r"Resuming after epoch (\d+)", resumed)[1]) < 60
    assert resumed.endswith(whole)
    ends = [sv.load_arrays(tmp_path / name) for name in ("whole", "killed")]
    assert {k: v.tobytes() for k, v in ends[0].items()} == {
        k: v.tobytes() for k, v in ends[1].items()
    }
