"""Small photos that decode to large tensors must not slip past the queue's limit."""

import io
from concurrent.futures import ThreadPoolExecutor

from PIL import Image

from gradserve.v1 import explain_pb2 as pb
from tests.support import zoo
from tests.support.gate import LEVEL, behind_a_gate
from tests.support.serving import metric, serving
from tests.support.waiting import wait_until


def gated_model():
    return behind_a_gate(zoo.stack((512, 512, 3), zoo.conv(), *zoo.classify()))


def test_unary_calls_are_refused_and_streams_wait(tmp_path, monkeypatch):
    monkeypatch.setenv("GATE_FOLDER", str(tmp_path))
    Image.new("RGB", (8, 8), "white").save(file := io.BytesIO(), "PNG")
    model = {"source": f"{__name__}:gated_model", "engine": "graph", "deterministic": True, "trust_code": True}
    model["preprocessing"] = {"scale": 2 * LEVEL / 255}
    # A request holds 4.2 MB, so two do not fit.
    with serving(tmp_path, {"m": model}, limits={"queue_bytes": 5_000_000}) as server, ThreadPoolExecutor(3) as pool:
        # A bare stub, since the client would retry.
        request = pb.ExplainRequest(model="m", inputs=[{"image": file.getvalue()}])
        held = server.stub.Explain.future(request)
        wait_until((tmp_path / "held").exists)
        for call in [server.stub.Explain.future(request) for _ in range(7)]:
            assert call.code().name == "UNAVAILABLE"
            assert "limits.queue_bytes" in call.details()
        streams = pool.map(lambda _: list(server.client.explain_stream("m", [file.getvalue()] * 2)), range(3))
        (tmp_path / "open").touch()
        assert held.code().name == "OK"
        assert [result.error for results in streams for result in results] == [None] * 6
        assert metric(server, "gradserve_refusals_total", reason="overloaded") == 7
        assert metric(server, "gradserve_in_flight_requests") == metric(server, "gradserve_queue_depth") == 0
