"""One sample at a time: gradserve over gRPC, in turns with rivals.

Each rival times its own call in process.
"""

import functools
import queue
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

import gradserve
from benchmarks import timing
from benchmarks.compare.rows import FORWARD, FUNCTIONS, MATMULS, OURS, SERIES
from benchmarks.compare.sides import difference
from benchmarks.workers import Worker, WorkerError, peer_python

OUR_TOLERANCE = 1e-4
RIVAL_TOLERANCE = 1e-3  # They add epsilons, and promise no precision.

# Each group has a process of its own, so that no library's hooks or crashes touch another.
GROUPS = [
    (("Xplique",), peer_python("tensorflow"), "tensorflow_peers"),
    (("tf-keras-vis",), peer_python("tensorflow"), "tensorflow_peers"),
    (("Captum", "tuned Captum"), peer_python("torch"), "torch_peers"),
    (("TorchCAM", "tuned TorchCAM"), peer_python("torch"), "torch_peers"),
    (("pytorch-grad-cam", "tuned pytorch-grad-cam"), peer_python("torch"), "torch_peers"),
    (FUNCTIONS, sys.executable, "by_hand"),
    (FORWARD, sys.executable, "by_hand"),
    (MATMULS, sys.executable, "matmul"),
]


class WrongAnswer(Exception):
    pass


def check(heatmap, case):
    if not (error := difference(heatmap, case["map"])) <= OUR_TOLERANCE:
        raise WrongAnswer(f"The map differs from eager TensorFlow's by {error:.1e}.")
    return error


def race(case, address, rivals, seconds):
    """Returns each side's times and error, or why it was dropped."""
    found, turns = {}, {}

    def enter(names, python, module):
        worker = None
        for name in (name for name in names if name in rivals):
            try:
                worker = worker or stack.enter_context(Worker(python))
                if (
                    not (error := worker.call("compare.sides:prepare", name, module, case))
                    <= RIVAL_TOLERANCE
                ):
                    raise WorkerError(f"Its answer is wrong by {error:.1e}.")
                found[name], turns[name] = (
                    {"error": error},
                    functools.partial(take_turn, worker, name),
                )
            except WorkerError as failure:
                found[name] = {"dropped": str(failure)}

    def take_turn(worker, name):
        try:
            return [] if "dropped" in found[name] else worker.call("compare.sides:turn", name)
        except WorkerError as failure:
            found[name] = {"dropped": str(failure)}
            return []

    with ExitStack() as stack:
        ours = _our_call(stack, address, case)
        found[OURS], turns[OURS] = (
            {"error": check(ours(), case)},
            functools.partial(timing.turn, ours),
        )
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda group: enter(*group), GROUPS))
        for name, times in timing.in_turns(turns, seconds).items():
            if "dropped" not in found[name]:
                least, median = np.percentile(times, [0, 50]) * 1000
                found[name] |= {"calls": len(times), "min_ms": least, "p50_ms": median}
        check(ours(), case)
    return found


def _our_call(stack, address, case):
    client = stack.enter_context(gradserve.Client(address))
    if case["name"] != SERIES:
        return lambda: client.explain("m", case["sample"]).heatmap
    outbox = queue.SimpleQueue()
    stack.callback(outbox.put, False)
    results = client.explain_stream("m", (case["sample"] for _ in iter(outbox.get, False)))

    def streamed():
        outbox.put(True)
        return next(results).heatmap

    return streamed
