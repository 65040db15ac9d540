"""Interleaved timing, so that every contender meets the same machine."""

import statistics
import time

# A batch starts on an idle device and ends with a wait, which must not dominate a slow step.
FEWEST_CALLS = 20


def per_call(contenders, seconds=0.04, rounds=15):
    """The median seconds per call of each `name: (call, wait)`, where `wait` drains the device."""

    def batch(name, calls):
        call, wait = contenders[name]
        start = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        return (time.perf_counter() - start) / calls

    calls = {}
    for name in contenders:
        batch(name, 3)
        calls[name] = max(FEWEST_CALLS, round(seconds / batch(name, 5)))
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name in contenders:
            times[name].append(batch(name, calls[name]))
    return {name: statistics.median(samples) for name, samples in times.items()}
