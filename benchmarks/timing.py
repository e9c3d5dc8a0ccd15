"""Times rivals in turns, so that the machine's moods fall on all of them alike."""

import statistics
import time

CALLS_PER_TURN = 10


def interleaved_medians(sides, seconds):
    """Returns each side's median in milliseconds. A turn's first call, which finds the caches cold, is not counted."""
    times = {name: [] for name in sides}
    for call in sides.values():
        call()
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        for name, call in sides.items():
            call()
            for _ in range(CALLS_PER_TURN):
                start = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) * 1000 for name, values in times.items()}
