"""The measurements of a whole server: under load, at its start, and in memory."""

import functools
import statistics
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import grpc
import psutil

from benchmarks import timing
from benchmarks.compare.race import WrongAnswer, check
from benchmarks.compare.rows import CALLERS, OURS
from benchmarks.workers import Worker
from gradserve import wire
from gradserve_server.tools import load_generator
from gradserve_server.tools.bench.samples import make_request
from gradserve_server.tools.child_server import ChildServer

LOAD_MODEL = (
    "import sys, tensorflow, keras; keras.saving.load_model(sys.argv[1]); print(flush=True)"
)


@contextmanager
def started(case, cache):
    """Yields a server with default settings.

    It gains `start`: the seconds until it was ready, and its peak memory.
    """
    began, peak, ready = time.perf_counter(), 0, threading.Event()
    server = ChildServer(f"m={case['path']}", environment={"GRADSERVE_CACHE": cache})

    def watch():
        nonlocal peak
        while not ready.wait(0.2):
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, megabytes(server.process))

    threading.Thread(target=watch, daemon=True).start()
    with ExitStack() as stack:
        stack.callback(ready.set)
        stack.enter_context(server)
        server.cache, server.start = (
            cache,
            {"seconds": time.perf_counter() - began, "peak_mb": peak},
        )
        ready.set()
        yield server


def megabytes(process, kind="rss"):
    """The resident memory of a process and its descendants.

    As "rss", a page counts once for each mapping of it. As "pss", it counts once in all, but takes
    too long to read for a start to be watched.
    """
    parent = psutil.Process(process.pid)
    read = psutil.Process.memory_info if kind == "rss" else psutil.Process.memory_full_info
    return sum(getattr(read(member), kind) for member in [parent, *parent.children(True)]) / 1e6


def loaded(case, address, seconds, **plan):
    """Loads a server as `gradserve bench` does.

    Nothing may fail, and each caller's last map is checked.
    """
    with grpc.insecure_channel(address, load_generator.CHANNEL_OPTIONS) as channel:
        grpc.channel_ready_future(channel).result(10)
        request = make_request("m", {"": case["sample"]})
        outcome = load_generator.apply(
            load_generator.Load(seconds, timeout=60, **plan), channel, request
        )
    if outcome.errors or not outcome.last_replies:
        raise WrongAnswer(
            f"{len(outcome.latencies)} calls were answered, and these failed: "
            f"{dict(outcome.errors)}."
        )
    for reply in outcome.last_replies:
        check(wire.read_tensor(reply.explanations[0].maps[0].heatmap), case)
    return outcome


def callers(case, server, seconds):
    """The plain server is tried in several forms, and the table takes the best."""
    with Worker() as worker:
        turns = {}
        for kind, pools in (
            ("unary", (2, CALLERS)),
            ("streamed", (CALLERS,)),
        ):  # A stream holds a thread.
            addresses = {OURS: server.address}
            for threads in pools:
                for xla in (False, True):
                    name = f"plain server ({threads} threads{', XLA' * xla})"
                    addresses[name] = worker.call("compare.by_hand:serve", case, xla, threads)
            for name, address in addresses.items():
                plan = {"callers": CALLERS, "stream": kind == "streamed"}
                expected = case if name == OURS else case | {"map": case["stretched"]}
                loaded(expected, address, 0.2, **plan)
                turns[kind, name] = functools.partial(_load_turn, expected, address, plan)
        found = {}
        for (kind, name), outcomes in timing.in_turns(turns, 2 * seconds).items():
            latencies = [latency for outcome in outcomes for latency in outcome.latencies]
            joined = load_generator.Outcome(sum(outcome.seconds for outcome in outcomes), latencies)
            found.setdefault(kind, {})[name] = joined.summary()
    return found


def _load_turn(case, address, plan):
    return [loaded(case, address, 1, **plan)]


def tail(case, server, seconds):
    """Capacity is the throughput of a closed loop that keeps the server busy."""
    capacity = loaded(case, server.address, seconds / 3, callers=CALLERS).summary()["per_second"]
    outcome = loaded(case, server.address, seconds, callers=2 * CALLERS, rate=0.7 * capacity)
    return {"capacity": capacity, **outcome.summary()}


def start(case, server, seconds):
    def ours():
        with started(case, server.cache) as again:
            loaded(case, again.address, 0.1)
            return [again.start]

    def import_and_load():
        began = time.perf_counter()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([sys.executable, "-c", LOAD_MODEL, case["path"]], **pipes) as process:
            finished, took = process.stdout.readline(), time.perf_counter() - began
            process.kill()  # Its exit is no part of its start.
        if not finished:
            raise WrongAnswer("Keras did not load the model.")
        return [took]

    starts, plain = timing.in_turns({OURS: ours, "plain": import_and_load}, 1.5 * seconds).values()
    return {
        "starts": len(starts),
        "seconds": statistics.median(one["seconds"] for one in starts),
        "peak_mb": max(one["peak_mb"] for one in starts),
        "import_and_load_seconds": statistics.median(plain),
    }


def memory(case, server, seconds):
    """After the same load.

    Ours has started cold and served the other rows too; the plain one has no XLA to hold.
    """
    with Worker() as worker:
        plain = worker.call("compare.by_hand:serve", case, False, 4)
        for address in (server.address, plain):
            loaded(case, address, seconds / 4, callers=4)
        sides = {OURS: server.process, "plain server": worker.process}
        return {name: megabytes(process, "pss") for name, process in sides.items()}


TRIALS = {"memory": memory, "callers": callers, "tail": tail, "start": start}
