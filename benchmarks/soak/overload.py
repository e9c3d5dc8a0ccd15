"""ResNet-50 at five times its capacity for a minute, from callers with a deadline of one second."""

import time
from collections import Counter

import numpy as np

from benchmarks.soak.common import EXPLAIN, repeating, resnet_50, saved
from gradserve.v1 import explain_pb2 as pb
from tests.support.serving import serving

DEADLINE, SECONDS, FACTOR = 1.0, 60, 5


def at_fixed_rate(call, content, rate, seconds):
    """Returns each call's status code, and the seconds from when it was due until its answer."""
    start, outcomes, calls = time.perf_counter(), [], []
    for number in range(int(rate * seconds)):
        due = start + number / rate
        time.sleep(max(due - time.perf_counter(), 0))
        calls.append(future := call.future(content, timeout=DEADLINE))
        future.add_done_callback(
            lambda done, due=due: outcomes.append((done.code().name, time.perf_counter() - due))
        )
        calls = [one for one in calls if not one.done()]
    return outcomes, calls


def run(folder):
    model = {"source": saved(resnet_50(), folder / "resnet.keras"), "preprocessing": "tf"}
    pixels = np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)
    tensor = pb.Tensor(dtype=pb.DATA_TYPE_UINT8, shape=pixels.shape, data=pixels.tobytes())
    content = pb.ExplainRequest(inputs=[pb.Input(tensor=tensor)]).SerializeToString()
    with serving(folder, {"resnet": model}) as server:
        call = server.channel.unary_unary(EXPLAIN)

        def timed():
            start = time.perf_counter()
            call(content)
            return time.perf_counter() - start

        usual = np.median([timed() for _ in range(50)])
        start = time.perf_counter()
        with repeating(*[timed] * 4) as done:
            time.sleep(20)
        capacity = len(done) / (time.perf_counter() - start)

        start = time.perf_counter()
        outcomes, pending = at_fixed_rate(call, content, FACTOR * capacity, SECONDS)
        ended = time.perf_counter()
        for one in pending:
            one.code()
        goodput = sum(code == "OK" for code, _ in outcomes) / (time.perf_counter() - start)
        while timed() > 1.5 * usual and time.perf_counter() < ended + 30:
            pass
        recovery = time.perf_counter() - ended

    codes = Counter(code for code, _ in outcomes)
    slowest = max(seconds for code, seconds in outcomes if code == "OK")
    refusal = np.median([seconds for code, seconds in outcomes if code == "UNAVAILABLE"])
    yield (
        f"goodput {goodput:.1f}/s, {goodput / capacity:.0%} of {capacity:.1f}/s",
        goodput >= 0.9 * capacity,
    )
    yield (
        f"{dict(codes)}; slowest answer {slowest:.2f} s; refusals take {refusal * 1000:.1f} ms",
        set(codes) == {"OK", "UNAVAILABLE"},
    )
    yield f"back to usual latency in {recovery:.2f} s", recovery <= 2
