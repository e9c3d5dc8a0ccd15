"""What a call promises."""

import itertools
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import gradserve
from gradserve.v1 import explain_pb2 as pb
from tests.support.eager import assert_close, gradcam
from tests.support.fields import over_input
from tests.support.networks import noise
from tests.support.serving import metric, request, samples

SERIES = noise(64, 3)

BARE_STUB = """
import json, struct, sys, grpc
from gradserve.v1 import explain_pb2 as pb, explain_pb2_grpc as rpc
assert "gradserve.client" not in sys.modules and "numpy" not in sys.modules
values = json.load(sys.stdin)
tensor = pb.Tensor(dtype=pb.DATA_TYPE_FLOAT32, shape=[64, 3], data=struct.pack("<192f", *values))
reply = rpc.ExplainServiceStub(grpc.insecure_channel(sys.argv[1])).Explain(
    pb.ExplainRequest(model="series", inputs=[pb.Input(tensor=tensor)]))
print(json.dumps(struct.unpack("<64f", reply.explanations[0].maps[0].heatmap.data)))
"""


def test_a_freshly_generated_stub_gets_the_same_answer(server, models, tmp_path, pytestconfig):
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{pytestconfig.rootpath / 'protos'}"]
    subprocess.run(
        [*protoc, "--python_out=.", "--grpc_python_out=.", "gradserve/v1/explain.proto"],
        cwd=tmp_path,
        check=True,
    )
    (tmp_path / "gradserve/__init__.py").touch()  # Hides our client.
    command = [sys.executable, "-c", BARE_STUB, server.address]
    heatmap = json.loads(
        subprocess.check_output(
            command, cwd=tmp_path, input=json.dumps(SERIES.ravel().tolist()), text=True
        )
    )
    np.testing.assert_array_equal(heatmap, server.client.explain("series", SERIES).heatmap)
    assert_close(
        np.array(heatmap),
        over_input(
            gradcam(models["series"], SERIES, "features", final="final").map,
            models["series"],
            "features",
            (64,),
        ),
    )


def test_a_reply_can_be_audited(server):
    reply = server.stub.Explain(request("series", SERIES, request_id="mine"))
    info = server.client.get_model("series")
    assert (reply.request_id, reply.model, reply.model_version) == ("mine", "series", 1)
    assert (reply.fingerprint, reply.engine) == (info.fingerprint, info.engine)
    resolved = {
        "layer": "features",
        "output": "final",
        "method": "gradcam",
        "score": "logit",
        "format": "float32",
    }
    assert reply.options == pb.Options(normalize=True, resize=True, align="field", **resolved)
    assert len({server.client.explain("series", SERIES).request_id for _ in range(3)}) == 3


def test_the_fingerprint_follows_weights_and_settings(client):
    prints = {info.name: info.fingerprint for info in client.list_models()}
    assert (
        len({prints[name] for name in ("series", "fixed", "binary", "strict", "linear", "logit")})
        == 6
    )


def test_a_model_is_described(client):
    info = client.get_model("image")
    assert info.inputs[0].shape == (20, 28, 3)
    assert (info.outputs[0].task, info.outputs[0].labels[2], info.default_layer) == (
        "classification",
        "cat",
        "features",
    )
    assert info.layers[0] == gradserve.LayerInfo("early", (18, 26, 6), warm=True)
    assert [layer.name for layer in info.layers if layer.warm] == ["early", "features"]
    assert info in client.list_models()
    assert client.get_model("open").layers[-1].shape == (None, 12)
    assert client.get_model("fixed").batch_sizes == (1,)


def test_health_and_reflection(server):
    health = health_pb2_grpc.HealthStub(server.channel)
    for name in ("", "gradserve.v1.ExplainService", "series"):
        assert (
            health.Check(health_pb2.HealthCheckRequest(service=name)).status
            == health_pb2.HealthCheckResponse.SERVING
        )
    reflected = ProtoReflectionDescriptorDatabase(server.channel)
    assert "gradserve.v1.ExplainService" in reflected.get_services()
    methods = reflected.FindFileContainingSymbol("gradserve.v1.ExplainService").service[0].method
    assert [method.name for method in methods] == [
        "Explain",
        "ExplainStream",
        "ListModels",
        "GetModel",
    ]


def test_a_stream_keeps_order_and_survives_bad_messages(server):
    inputs = [
        ("image", noise(20, 28, 3)),
        ("series", SERIES),
        ("series", SERIES.T),
        ("nobody", SERIES),
    ] * 40
    contents = [
        pb.ExplainStreamRequest(request=request(*one, request_id=str(place))).SerializeToString()
        for place, one in enumerate(inputs)
    ]
    stream = server.channel.stream_stream("/gradserve.v1.ExplainService/ExplainStream")
    garbled, *replies = map(
        pb.ExplainStreamResponse.FromString, stream(iter([b"\xff\xff", *contents]))
    )
    assert (garbled.code, garbled.HasField("response")) == (3, False)
    assert [reply.request_id for reply in replies] == [str(place) for place in range(160)]
    assert [reply.code for reply in replies] == [0, 0, 3, 5] * 40
    assert [reply.response.model for reply in replies] == ["image", "series", "", ""] * 40


def test_unary_calls_are_answered_beside_200_idle_streams(server):
    done = threading.Event()

    def one_then_silence():
        yield pb.ExplainStreamRequest(request=request("series", SERIES))
        done.wait()

    streams = [server.stub.ExplainStream(one_then_silence(), timeout=120) for _ in range(200)]
    try:
        assert [next(stream).code for stream in streams] == [0] * 200
        assert all(server.client.explain("series", SERIES, timeout=30).maps for _ in range(20))
        assert all(stream.is_active() for stream in streams)
    finally:
        done.set()
    assert [list(stream) for stream in streams] == [[]] * 200


def test_a_sender_that_never_reads_is_slowed_and_not_refused(server):
    sent, enough = itertools.count(), threading.Event()
    message = pb.ExplainStreamRequest(request=request("image", noise(20, 28, 3)))

    def flood():
        while not enough.is_set() and next(sent) < 50_000:
            yield message

    with grpc.insecure_channel(server.address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        replies = type(server.stub)(channel).ExplainStream(flood(), timeout=120)
        before = None
        while before != (before := repr(sent)):
            time.sleep(0.5)
        enough.set()
        codes = [reply.code for reply in replies]
    assert len(codes) == next(sent) < 50_000
    assert set(codes) == {0}


def test_concurrent_requests_are_batched_and_a_bad_one_fails_no_other(server, models):
    good = [noise(64, 3, seed=seed) for seed in range(8)]
    expected = [gradcam(models["series"], one, "features", final="final", target=1) for one in good]
    overflowing = np.full((64, 3), 3e38)

    def call(place):
        if place % 5 == 0:
            with pytest.raises(gradserve.InvalidArgument):
                server.client.explain("series", overflowing if place % 2 else SERIES.T)
        else:
            result = server.client.explain(
                "series", good[place % 8], target=1, resize=False, top_k=None
            )
            np.testing.assert_allclose(result.heatmap, expected[place % 8].map, atol=1e-4)

    def totals():
        return np.array(
            [
                metric(server, f"gradserve_batch_size_{part}", model="series")
                for part in ("sum", "count")
            ]
        )

    before = totals()
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(call, range(600)))
    computed, runs = totals() - before
    assert computed == 540
    assert runs < computed


def test_1000_mixed_requests_compile_nothing(server):
    random = np.random.default_rng(0)
    shapes = {
        "image": (20, 28, 3),
        "xla": (20, 28, 3),
        "series": (64, 3),
        "binary": (64, 3),
        "open": None,
    }
    before = metric(server, "gradserve_compilations_total")
    for _ in range(1000):
        name = str(random.choice(list(shapes)))
        flags = ("counterfactual", "normalize", "resize", "tile_channels", "preprocessed")
        options = {flag: random.random() < 0.5 for flag in flags}
        options |= [{}, {"target": random.integers(2)}, {"top_k": 2}][random.integers(3)]
        options |= {"layer": "early"} if name == "image" and random.random() < 0.5 else {}
        batch = noise(
            random.choice([1, 1, 2, 3, 5, 17]), *shapes[name] or (random.integers(30, 50), 1)
        )
        results = server.client.explain_batch(
            name, batch, score=str(random.choice(["logit", "output"])), **options
        )
        assert len(results) == len(batch)
    assert metric(server, "gradserve_compilations_total") == before > 0

    # No other test may ask this model for this layer, or it would be compiled already.
    assert server.client.explain("single", SERIES[:, 0], layer="early").engine == "graph"
    assert metric(server, "gradserve_compilations_total") == before + 2  # Its trunk and its head.


def test_a_deterministic_model_gives_the_same_bytes_under_load(client):
    alone = client.explain("fixed", SERIES).heatmap.tobytes()
    with ThreadPoolExecutor(8) as pool:
        batches = list(
            pool.map(
                lambda size: client.explain_batch("fixed", [SERIES, *noise(size, 64, 3)]), range(24)
            )
        )
    assert {batch[0].heatmap.tobytes() for batch in batches} == {alone}


def test_metrics_count_what_happened_and_hold_no_callers_text(server):
    counters = {
        ("gradserve_requests_total", "rpc=Explain,code=OK"): 1,
        ("gradserve_requests_total", "rpc=ExplainStream,code=OK"): 2,
        ("gradserve_requests_total", "rpc=ExplainStream,code=INVALID_ARGUMENT"): 1,
        ("gradserve_request_duration_seconds_count", "rpc=ExplainStream"): 3,
        ("gradserve_blank_maps_total", "model=single"): 1,
        ("gradserve_batch_size_sum", "model=single"): 3,
    } | {
        ("gradserve_stage_duration_seconds_count", f"stage={one}"): 3
        for one in ("decode", "queue", "compute", "encode")
    }

    def read():
        labels = [
            {"model": "single", **dict(pair.split("=") for pair in text.split(","))}
            for _, text in counters
        ]
        return np.array(
            [metric(server, name, **own) for (name, _), own in zip(counters, labels, strict=True)]
        )

    before = read()
    server.client.explain("single", np.zeros(64))
    list(server.client.explain_stream("single", [SERIES[:, 0], SERIES, SERIES[:, 1]]))
    with pytest.raises(gradserve.NotFound):
        server.client.explain("secret-name", SERIES)
    assert (read() - before).tolist() == list(counters.values())

    everything = samples(server)
    assert "secret" not in repr(everything)
    assert metric(server, "gradserve_requests_total", model="_unknown", code="NOT_FOUND") >= 1
    assert metric(server, "gradserve_model_info", model="xla", version="1", engine="xla") == 1
    assert [one.value for one in everything if one.name == "gradserve_queue_depth"] == [0] * 11
    bounds = {
        one.labels["le"]
        for one in everything
        if one.name == "gradserve_request_duration_seconds_bucket"
    }
    assert {"0.0001", "10.0"} <= bounds
