"""Interleaved timing, so that every contender meets the same machine."""

import statistics
import time

import jax

# A batch starts on an idle device and ends with a wait, which must not dominate a quick step.
FEWEST_CALLS = 20
LONGEST_BATCH_SECONDS = 0.2


def per_call(calls, seconds=0.04, rounds=15):
    """The median seconds per call of each function, whose last result is waited for."""

    def batch(name, count):
        call = calls[name]
        start = time.perf_counter()
        for _ in range(count):
            result = call()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / count

    counts = {}
    for name in calls:
        batch(name, 1)
        once = batch(name, 2)
        counts[name] = max(
            min(FEWEST_CALLS, int(LONGEST_BATCH_SECONDS / once)), round(seconds / once), 1
        )
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name in calls:
            times[name].append(batch(name, counts[name]))
    return {name: statistics.median(samples) for name, samples in times.items()}
