"""Each bad request gets its code and a message naming the cause, and the server carries on."""

import grpc
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gradserve
from gradserve import InvalidArgument, NotFound, ResourceExhausted
from gradserve.v1 import explain_pb2 as pb
from tests.support.networks import noise
from tests.support.serving import request

SERIES = noise(64, 3)


def spoiled(value):
    series = SERIES.astype(np.float64)
    series[5, 1] = value
    return series


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"sample": SERIES.T},
            InvalidArgument,
            r"takes \(64, 3\) per sample but got \(3, 64\). Transpose",
        ),
        ({"sample": SERIES[:, 0]}, InvalidArgument, r"takes \(64, 3\) per sample but got \(64,\)"),
        ({"sample": 1.0}, InvalidArgument, r"but got \(\)"),
        ({"sample": [SERIES, SERIES]}, InvalidArgument, "holds 2 samples and not 1"),
        ({"sample": SERIES * 1j}, InvalidArgument, "complex64"),
        ({"sample": "photo.jpg"}, InvalidArgument, "an image file's bytes"),
        ({"sample": [[1], [1, 2]]}, InvalidArgument, "not a rectangular array"),
        (
            {"sample": spoiled(np.nan)},
            InvalidArgument,
            r"finite float32 values but got nan at \(5, 1\)",
        ),
        ({"sample": spoiled(-np.inf)}, InvalidArgument, "but got -inf"),
        ({"sample": spoiled(1e300)}, InvalidArgument, r"but got 1e\+300"),
        ({"sample": {"serie": SERIES}}, InvalidArgument, "no input 'serie'. Choose from 'series'"),
        ({"sample": b"\xff\xd8"}, InvalidArgument, "not an image. Send a tensor"),
        ({"model": "image", "sample": b"\xff\xd8"}, InvalidArgument, "Add `preprocessing`"),
        (
            {"model": "open", "sample": SERIES},
            InvalidArgument,
            r"takes \(any, 1\) per sample but got \(64, 3\)",
        ),
        ({"model": "open", "sample": np.zeros((0, 1))}, InvalidArgument, "empty tensor"),
        (
            {"model": "open", "sample": np.zeros(2)},
            InvalidArgument,
            r"cannot run on a sample of shape \(2, 1\)",
        ),
        (
            {"model": "open", "sample": np.zeros(100_001)},
            ResourceExhausted,
            "limits.open_positions",
        ),
        ({"model": "seris"}, NotFound, "no model 'seris'. Closest: 'series'"),
        ({"model": "x" * 100_000}, NotFound, r"no model 'x+\.\.\.'"),
        ({"model": ""}, InvalidArgument, "names no model"),
        ({"version": 7}, NotFound, "no version 7. It serves \\[1\\]"),
        ({"layer": "feature"}, InvalidArgument, "no layer 'feature'.*'features'"),
        ({"layer": "final"}, InvalidArgument, "not a feature map"),
        ({"layer": 3}, InvalidArgument, "layer must be a name"),
        ({"output": "other"}, InvalidArgument, "no output 'other'"),
        ({"target": 4}, InvalidArgument, "targets 0 to 3, but got 4"),
        ({"target": -1}, InvalidArgument, "targets 0 to 3, but got -1"),
        ({"target": 2**40}, InvalidArgument, "class index or a label"),
        ({"target": 1.5}, InvalidArgument, "class index or a label"),
        ({"target": "cat"}, InvalidArgument, "has no labels"),
        ({"model": "image", "target": "cow"}, InvalidArgument, "no label 'cow'. Choose from 'ant'"),
        ({"top_k": 0}, InvalidArgument, "top_k from 1 to 4 but got 0"),
        ({"top_k": 5}, InvalidArgument, "top_k from 1 to 4 but got 5"),
        (
            {"model": "image", "sample": noise(20, 28, 3), "top_k": 5},
            ResourceExhausted,
            "limits.top_k",
        ),
        ({"sample": np.zeros(2**21 + 1, np.uint8)}, ResourceExhausted, "limits.message_bytes"),
        ({"top_k": 2, "target": 1}, InvalidArgument, "both target and top_k"),
        ({"method": "gradcom"}, InvalidArgument, "no method 'gradcom'.*'gradcam'"),
        ({"score": "loss"}, InvalidArgument, "no score 'loss'. Choose from 'logit', 'output'"),
    ],
)
def test_a_bad_call(client, change, error, message):
    with pytest.raises(error, match=message) as raised:
        client.explain(**{"model": "series", "sample": SERIES, **change})
    assert isinstance(raised.value, gradserve.Error)
    assert raised.value.code == error.code
    assert client.explain("series", SERIES).heatmap.shape == (64,)


@pytest.mark.parametrize(
    ("model", "batch", "error", "message"),
    [
        ("series", [], InvalidArgument, "empty batch"),
        ("series", np.zeros((0, 64, 3)), InvalidArgument, "empty tensor"),
        ("series", SERIES, InvalidArgument, "holds 1 samples and not 64"),
        ("series", b"png", InvalidArgument, "A batch is an array or a list"),
        ("series", np.zeros((65, 64, 3)), ResourceExhausted, "limit of 64 samples"),
        ("open", np.zeros((11, 100_000), np.uint8), ResourceExhausted, "limits.reply_bytes"),
    ],
)
def test_a_bad_batch(client, model, batch, error, message):
    with pytest.raises(error, match=message):
        client.explain_batch(model, batch)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (
            {"tensor": {"dtype": 1, "shape": [64, 3], "data": bytes(10)}},
            r"\(64, 3\) takes 768 bytes but got 10",
        ),
        ({"tensor": {"shape": [64, 3], "data": bytes(768)}}, "Set a DataType"),
        ({"tensor": {"dtype": 99, "shape": [64, 3], "data": bytes(768)}}, "dtype 99"),
        ({"tensor": {"dtype": 1, "shape": [-64, -3], "data": bytes(768)}}, "cannot be negative"),
        ({"tensor": {"dtype": 1, "shape": [0, 2**62, 2**62]}}, "is empty"),
        ({"tensor": {"dtype": 1, "shape": [1] * 100, "data": bytes(4)}}, "100 axes"),
        ({}, "neither a tensor nor an image"),
    ],
)
def test_a_bad_tensor(server, entry, message):
    with pytest.raises(grpc.RpcError, match=message) as raised:
        server.stub.Explain(pb.ExplainRequest(model="series", inputs=[entry]))
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@settings(max_examples=200)
@given(
    edits=st.lists(st.tuples(st.integers(0, 60), st.integers(0, 255)), max_size=4),
    from_end=st.booleans(),
)
def test_a_damaged_message_is_never_the_servers_fault(server, edits, from_end):
    options = pb.Options(layer="features", top_k=2, score="logit", resize=True, tile_channels=True)
    content = bytearray(
        request("series", SERIES, options=options, request_id="id").SerializeToString()
    )
    for place, value in edits:
        content[-1 - place if from_end else place] = value
    call = server.channel.unary_unary("/gradserve.v1.ExplainService/Explain").future(bytes(content))
    assert call.code().name in ("OK", "INVALID_ARGUMENT", "NOT_FOUND")
