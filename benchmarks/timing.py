"""Times rivals in turns, so that the machine's moods fall on all of them alike."""

import functools
import statistics
import time

TURN_SECONDS = 0.3


def turn(call):
    """Returns the seconds of each call in a turn.

    The first, which finds the caches cold, is not counted.
    """
    call()
    times, end = [], time.perf_counter() + TURN_SECONDS
    while (start := time.perf_counter()) < end or not times:
        call()
        times.append(time.perf_counter() - start)
    settle()
    return times


def settle():
    """Waits until our thread pools leave the cores to the next side.

    They spin for a while after their work.
    """
    for _ in range(30):
        before = time.process_time()
        time.sleep(0.03)
        if time.process_time() - before < 0.003:
            return


def in_turns(turns, seconds):
    """Goes round `turns`, at least once, until the time is up. Joins the lists that each gives."""
    results = {name: [] for name in turns}
    end = time.monotonic() + seconds
    while True:
        for name, take_turn in turns.items():
            results[name] += take_turn()
        if time.monotonic() >= end:
            return results


def interleaved_medians(sides, seconds):
    """Returns each call's median in milliseconds."""
    for call in sides.values():
        call()
    times = in_turns({name: functools.partial(turn, call) for name, call in sides.items()}, seconds)
    return {name: statistics.median(values) * 1000 for name, values in times.items()}
