"""Two replicas behind the published service config.

One is stopped politely, started again, and then killed.
"""

import signal
import time
from collections import Counter
from pathlib import Path

import grpc

from benchmarks.soak.common import EXPLAIN, repeating, saved
from gradserve_server.tools.child_server import ChildServer
from tests.support.networks import noise, series_model
from tests.support.serving import metric, request
from tests.support.waiting import free_address, wait_until

SERVICE_CONFIG = Path(__file__).parents[2] / "deploy/service-config.json"


def run(folder):
    source = f"m={saved(series_model(), folder / 'series.keras')}"
    content, address = request("m", noise(64, 3)).SerializeToString(), free_address()
    options = [("grpc.service_config", SERVICE_CONFIG.read_text())]
    with (
        ChildServer(source) as steady,
        grpc.insecure_channel(f"ipv4:{steady.address},{address}", options) as channel,
    ):
        call = channel.unary_unary(EXPLAIN)
        for stop in (signal.SIGTERM, signal.SIGKILL):
            with ChildServer(source, "--listen", address) as other:
                with repeating(*[lambda: call.future(content).code().name] * 16) as codes:
                    wait_until(
                        lambda other=other: (
                            metric(other, "gradserve_requests_total", code="OK") > 2000
                        )
                    )
                    start = time.perf_counter()
                    other.process.send_signal(stop)
                    status, seconds = other.process.wait(60), time.perf_counter() - start
                    time.sleep(3)
                counts = Counter(codes)
                yield (
                    f"{stop.name}: {dict(counts)}; exit status {status} after {seconds:.1f} s",
                    set(counts) == {"OK"},
                )
                if stop == signal.SIGTERM:
                    yield (
                        "SIGTERM ends in status 0" if status == 0 else "SIGTERM ends in a failure",
                        status == 0,
                    )
