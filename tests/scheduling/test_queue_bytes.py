"""Small photos that decode to large tensors must not slip past the queue's limit, nor their replies
be cut off.
"""

import contextlib
import io
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import loky
import pytest
from PIL import Image

from gradserve.v1 import explain_pb2 as pb
from gradserve.v1.explain_pb2_grpc import ExplainServiceStub
from gradserve_server.tools.load_generator import CHANNEL_OPTIONS
from gradserve_server.transport.auth import split_address
from tests.support import zoo
from tests.support.gate import LEVEL, behind_a_gate
from tests.support.serving import metric, serving
from tests.support.waiting import wait_until


def gated_model():
    return behind_a_gate(zoo.stack((512, 512, 3), zoo.conv(), *zoo.classify()))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gate")
    model = {
        "source": f"{__name__}:gated_model",
        "engine": "graph",
        "deterministic": True,
        "trust_code": True,
    }
    model["preprocessing"] = {"scale": 2 * LEVEL / 255}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GATE_FOLDER", str(folder))
        # A request holds 4.2 MB, so two do not fit.
        with serving(
            folder, {"m": model}, limits={"queue_bytes": 5_000_000, "drain_seconds": 90}
        ) as server:
            server.held, server.open = folder / "held", folder / "open"
            yield server


@pytest.fixture(autouse=True)
def close_the_gate(server):
    for file in (server.held, server.open):
        file.unlink(missing_ok=True)


def photo():
    Image.new("RGB", (8, 8), "white").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def request(**fields):
    return pb.ExplainRequest(model="m", inputs=[{"image": photo()}], **fields)


def test_unary_calls_are_refused_and_streams_wait(server):
    held = server.stub.Explain.future(request())  # A bare stub, since the client would retry.
    wait_until(server.held.exists)
    for call in [server.stub.Explain.future(request()) for _ in range(7)]:
        assert call.code().name == "UNAVAILABLE"
        assert "limits.queue_bytes" in call.details()
    with ThreadPoolExecutor(3) as pool:
        streams = pool.map(
            lambda _: list(server.client.explain_stream("m", [photo()] * 2)), range(3)
        )
        server.open.touch()
        assert held.code().name == "OK"
        assert [result.error for results in streams for result in results] == [None] * 6
    assert metric(server, "gradserve_refusals_total", reason="overloaded") == 7
    assert (
        metric(server, "gradserve_in_flight_requests")
        == metric(server, "gradserve_queue_depth")
        == 0
    )


def test_streams_that_begin_together_do_not_all_find_room(server):
    together, message = (
        threading.Barrier(loky.cpu_count() + 12, timeout=60),
        pb.ExplainStreamRequest(request=request()),
    )

    def one_message():
        together.wait()
        yield message

    streams = [server.stub.ExplainStream(one_message()) for _ in range(together.parties)]
    wait_until(server.held.exists)
    accepted = metric(server, "gradserve_in_flight_requests")
    server.open.touch()
    assert [reply.code for stream in streams for reply in stream] == [0] * together.parties
    assert 0 < accepted <= loky.cpu_count()


def test_shutdown_waits_for_a_reply_that_is_still_on_its_way(server):
    """It stops the server, so it comes last."""
    with (
        stalling(server.address) as (address, flowing),
        grpc.insecure_channel(address, CHANNEL_OPTIONS) as channel,
    ):
        call = ExplainServiceStub(channel).Explain.future(
            request(options={"top_k": 4}, accept_large_reply=True)
        )
        wait_until(server.held.exists)
        flowing.clear()
        server.open.touch()
        server.process.terminate()
        with pytest.raises(
            subprocess.TimeoutExpired
        ):  # With nothing to wait for, it is gone in four seconds.
            server.process.wait(5)
        flowing.set()
        assert [one.heatmap.shape for one in call.result().explanations[0].maps] == [[512, 512]] * 4
    assert server.process.wait(60) == 0


@contextlib.contextmanager
def stalling(address):
    """Relays one connection. Replies pass only while the event is set."""
    (flowing := threading.Event()).set()

    def relay(source, sink, wait):
        with contextlib.suppress(OSError):
            while (content := source.recv(2**16)) and wait():
                sink.sendall(content)
            sink.shutdown(socket.SHUT_WR)

    def connect():
        with listener.accept()[0] as caller, socket.socket() as upstream:
            upstream.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
            upstream.connect(split_address(address))
            threading.Thread(
                target=relay, args=(caller, upstream, lambda: True), daemon=True
            ).start()
            relay(upstream, caller, flowing.wait)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=connect, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", flowing
