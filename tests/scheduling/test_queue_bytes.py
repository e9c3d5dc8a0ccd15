"""Small photos that decode to large tensors must not slip past the queue's limit."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

from PIL import Image

from gradserve.v1 import explain_pb2 as pb
from tests.support import zoo
from tests.support.serving import metric, serving


def test_unary_calls_are_refused_and_streams_wait(tmp_path):
    zoo.stack((512, 512, 3), zoo.conv(), zoo.conv(filters=64), *zoo.classify()).save(tmp_path / "m.keras")
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG")
    model = {"source": "m.keras", "engine": "graph", "preprocessing": "tf"}
    # A request holds 4.2 MB, so two do not fit.
    with serving(tmp_path, {"m": model}, limits={"queue_bytes": 5_000_000}) as server, ThreadPoolExecutor(8) as pool:
        together = threading.Barrier(8)

        def unary(_):
            together.wait()
            # A bare stub, since the client would retry.
            call = server.stub.Explain.future(pb.ExplainRequest(model="m", inputs=[{"image": file.getvalue()}]))
            assert call.code().name in ("OK", "UNAVAILABLE")
            return call.details()

        refusals = list(filter(None, pool.map(unary, range(8))))
        assert refusals
        assert all("limits.queue_bytes" in refusal for refusal in refusals)
        streams = pool.map(lambda _: list(server.client.explain_stream("m", [file.getvalue()] * 2)), range(3))
        assert [result.error for results in streams for result in results] == [None] * 6
        assert metric(server, "gradserve_in_flight_requests") == metric(server, "gradserve_queue_depth") == 0
