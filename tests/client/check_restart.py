"""A real server is restarted in the middle of two long streams, one from each client."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tomli_w

import gradserve
from gradserve_server.tools.child_server import ChildServer
from tests.client.drivers import async_client
from tests.support.networks import noise
from tests.support.serving import metric
from tests.support.waiting import free_address


def test_ten_thousand_results_in_order_and_none_twice(models, folder, tmp_path):
    stops = [signal.SIGTERM, signal.SIGKILL]
    samples = noise(10_000, 64, 3)
    expected = np.asarray(models["series"](samples))
    assert np.abs(np.diff(expected, axis=0)).max(axis=1).min() > 1e-5, (
        "Neighbours must be told apart."
    )
    settings = {"models": {"m": {"source": str(folder / "series.keras"), "engine": "graph"}}}
    (tmp_path / "s.toml").write_text(tomli_w.dumps(settings))
    address = free_address()
    step = len(samples) // (len(stops) + 1) + 1
    meeting = threading.Barrier(3, timeout=150)

    def consume(connect):
        outputs = []
        with connect(address, timeout=120) as client:
            for result in client.explain_stream("", iter(samples)):
                outputs.append(result.outputs)
                if len(outputs) % step == 0:
                    meeting.wait()
        return outputs

    with contextlib.ExitStack() as servers, ThreadPoolExecutor() as pool:

        def start():
            return servers.enter_context(
                ChildServer("--config", str(tmp_path / "s.toml"), "--listen", address)
            )

        server = start()
        streams = [pool.submit(consume, connect) for connect in (gradserve.Client, async_client)]
        for stop in stops:
            meeting.wait()
            server.process.send_signal(stop)
            assert server.process.wait(60) == (0 if stop == signal.SIGTERM else -stop)
            server = start()
        for stream in streams:
            np.testing.assert_allclose(stream.result(), expected, atol=3e-6, rtol=0)
        assert metric(server, "gradserve_requests_total", code="OK") > step
