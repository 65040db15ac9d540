"""The resident memory of this process, on Linux."""

from pathlib import Path


def resident(field):
    """In bytes: `VmRSS` is the present figure, and `VmHWM` the peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def peak_growth(work):
    """How far the resident memory rises during `work`, in bytes."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    work()
    return resident("VmHWM") - before
