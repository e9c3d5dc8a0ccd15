import functools
import itertools
import json
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
import trustme
from hypothesis import given
from hypothesis import strategies as st

from gradserve import wire
from gradserve.results import InputInfo, ModelInfo
from gradserve.v1 import explain_pb2 as pb
from gradserve.v1 import explain_pb2_grpc
from gradserve_server.cli import bench
from gradserve_server.tools import load_generator
from tests.support.commands import run_here
from tests.support.eager import assert_close, gradcam
from tests.support.fields import over_input
from tests.support.networks import noise
from tests.support.serving import metric, serving


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The load's clock.

    A caller's first look at it shows the start, so it gets a turn however late its thread is.
    """
    own = threading.local()

    def perf_counter():
        if threading.current_thread() is threading.main_thread():
            clock.start = time.perf_counter()
            return clock.start
        if not hasattr(own, "has_looked"):
            own.has_looked = True
            return clock.start
        return time.perf_counter()

    monkeypatch.setattr(
        load_generator,
        "time",
        clock := SimpleNamespace(perf_counter=perf_counter, monotonic=time.monotonic),
    )
    return clock


def command(server, *arguments):
    return run_here("bench", "--address", server.address, "--seconds", 0.3, *arguments)


@contextmanager
def stand_in(**methods):
    """A channel to a server whose calls do what the test says."""
    server = grpc.server(ThreadPoolExecutor(4))
    servicer = type("StandIn", (explain_pb2_grpc.ExplainServiceServicer,), methods)
    explain_pb2_grpc.add_ExplainServiceServicer_to_server(servicer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    with grpc.insecure_channel(f"127.0.0.1:{port}", load_generator.CHANNEL_OPTIONS) as channel:
        yield channel
    server.stop(0).wait()


@pytest.mark.parametrize("pace", [["--callers", 3], ["--rate", 40]], ids=["closed", "rate"])
@pytest.mark.parametrize(("kind", "rpc"), [([], "Explain"), (["--stream"], "ExplainStream")])
def test_it_counts_what_the_server_counts(server, pace, kind, rpc):
    before = metric(server, "gradserve_requests_total", model="series", rpc=rpc, code="OK")
    status, text = command(
        server, "--model", "series", "--metrics", server.metrics_url, "--json", *pace, *kind
    )
    report = json.loads(text)
    assert (status, report["errors"], report["inputs"]) == (0, {}, {"series": [64, 3]})
    assert 0 < report["answered"] == report["server"]["answered"]
    assert (
        report["answered"]
        <= metric(server, "gradserve_requests_total", model="series", rpc=rpc, code="OK") - before
    )
    assert list(report["server"]["stage_ms"]) == ["decode", "queue", "compute", "encode"]
    assert 0 < report["server"]["stage_ms"]["compute"] < report["max_ms"]
    assert 0 < report["p50_ms"] <= report["p99_ms"] <= report["max_ms"]
    if "--rate" in pace:
        assert report["answered"] + report["unsent"] == 12


@pytest.mark.parametrize("stream", [False, True])
def test_answers_under_load_are_right_and_refusals_are_counted(server, models, stream):
    sample, plan = noise(64, 3), load_generator.Load(0.2, callers=3, stream=stream)
    expected = over_input(
        gradcam(models["series"], sample, "features", final="final").map,
        models["series"],
        "features",
        (64,),
    )
    outcome = load_generator.apply(plan, server.channel, bench.make_request("series", {"": sample}))
    assert outcome.last_replies
    for reply in outcome.last_replies:
        assert_close(wire.read_tensor(reply.explanations[0].maps[0].heatmap), expected)

    before = metric(server, "gradserve_requests_total", model="series", code="INVALID_ARGUMENT")
    refused = load_generator.apply(
        plan, server.channel, bench.make_request("series", {"": sample.T})
    ).summary()
    count = (
        metric(server, "gradserve_requests_total", model="series", code="INVALID_ARGUMENT") - before
    )
    assert (refused["errors"], refused["answered"], refused["p50_ms"]) == (
        {"INVALID_ARGUMENT": count},
        0,
        None,
    )


def test_a_stall_is_charged_to_every_request_that_was_due_during_it(clock):
    def stall_once(self, request, context):
        clock.perf_counter = lambda: 0.5
        return pb.ExplainResponse()

    clock.perf_counter = lambda: 0
    with stand_in(Explain=stall_once) as channel:
        outcome = load_generator.apply(
            load_generator.Load(0.55, rate=10), channel, pb.ExplainRequest()
        )
    assert outcome.latencies == pytest.approx([0.5, 0.4, 0.3, 0.2, 0.1, 0])


def test_a_silent_server_ends_the_run_and_what_was_never_sent_is_reported(clock):
    def silent(self, request, context):
        gone = threading.Event()
        context.add_callback(gone.set)
        gone.wait(10)
        yield from ()

    clock.perf_counter = functools.partial(
        next, iter([0, 0]), 0.3
    )  # The start, the first turn, and the deadline.
    with stand_in(ExplainStream=silent) as channel:
        outcome = load_generator.apply(
            load_generator.Load(0.2, rate=50, stream=True, timeout=0.1),
            channel,
            pb.ExplainRequest(),
        )
    assert (sum(outcome.errors.values()), outcome.unsent, outcome.latencies) == (1, 9, [])


def test_a_broken_stream_is_counted_and_opened_again(clock):
    def answer_once(self, requests, context):
        next(requests)
        yield pb.ExplainStreamResponse()
        context.abort(grpc.StatusCode.UNAVAILABLE, "Draining.")

    clock.perf_counter = itertools.count(step=0.02).__next__
    with stand_in(ExplainStream=answer_once) as channel:
        outcome = load_generator.apply(
            load_generator.Load(0.5, stream=True), channel, pb.ExplainRequest(model="m")
        )
    assert len(outcome.latencies) > 1
    assert len(outcome.latencies) - outcome.errors["UNAVAILABLE"] in (0, 1)


def test_it_says_why_there_is_no_stage_split(server):
    assert "No stage split. Give --metrics" in command(server, "--model", "series")[1]
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        status, text = command(
            server, "--model", "series", "--metrics", f"127.0.0.1:{deaf.getsockname()[1]}"
        )
    assert status == 0
    assert "No stage split. Cannot read http://127.0.0.1:" in text
    assert bench.metrics_url("127.0.0.1:50051", None) == "http://127.0.0.1:9464/metrics"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "open"], "such as --size 224"),
        (["--model", "open", "--size", 40, 40], "--size has 2 values"),
        (["--model", "open", "--size", 200_000], "limits.open_positions"),
        (["--model", "series", "--size", 40], "has no open axis"),
        (["--model", "serie"], "'series'"),
        (["--seconds", "inf"], "must be from"),
        (["--rate", "nan"], "must be from"),
        (["--callers", 0], "must be from 1"),
        (["--tls-key", "key.pem"], "both --tls-cert and --tls-key"),
    ],
)
def test_it_says_what_is_wrong(server, arguments, message):
    status, text = command(server, *arguments)
    assert status
    assert message in f"{status}{text}"


def test_it_fills_open_sizes_without_importing_tensorflow(server):
    line = [
        "bench",
        "--address",
        server.address,
        "--model",
        "open",
        "--size",
        "40",
        "--seconds",
        "1",
    ]
    line += ["--metrics", server.metrics_url]
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "gradserve_server", *line],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0
    assert all(part in run.stdout for part in ("'series' (40, 1)", "p99", "compute"))
    assert "grpc" in run.stderr
    assert "tensorflow" not in run.stderr


def test_mutual_tls_and_a_token(folder, tmp_path):
    authority = trustme.CA()
    own = authority.issue_cert("127.0.0.1")
    for name, pem in (
        ("cert", own.cert_chain_pems[0]),
        ("key", own.private_key_pem),
        ("ca", authority.cert_pem),
    ):
        pem.write_to_path(tmp_path / name)
    (tmp_path / "tokens").write_text("# The first is sent.\nsecret\n")
    identity = ["--tls-cert", f"{tmp_path}/cert", "--tls-key", f"{tmp_path}/key"]
    token = ["--token-file", f"{tmp_path}/tokens"]
    model = {"source": str(folder / "series.keras"), "engine": "graph"}
    with serving(
        tmp_path, {"m": model}, *identity, *token, "--tls-client-ca", f"{tmp_path}/ca"
    ) as server:
        for kind in ([], ["--stream"]):
            status, text = command(
                server, *identity, *token, "--tls-ca", tmp_path / "ca", "--json", *kind
            )
            assert status == 0
            assert json.loads(text)["answered"]
        assert "The token is missing" in command(server, *identity, "--tls-ca", tmp_path / "ca")[0]


@given(
    shape=st.lists(st.none() | st.integers(1, 5), max_size=4),
    dtype=st.sampled_from(["float32", "float64", "int32", "uint8", "bool"]),
    seed=st.integers(0, 2**32),
)
def test_a_sample_fits_its_model_and_follows_its_seed(shape, dtype, seed):
    model = ModelInfo(
        "m", 1, "", "", "", (InputInfo("x", dtype, tuple(shape), False),), (), (), "", ()
    )
    sizes = list(range(6, 6 + shape.count(None)))
    array = bench.make_sample(model, sizes, seed)["x"]
    assert array.dtype == dtype
    assert [size if size < 6 else None for size in array.shape] == shape
    assert [size for size in array.shape if size >= 6] == sizes
    assert np.array_equal(array, bench.make_sample(model, sizes, seed)["x"])
