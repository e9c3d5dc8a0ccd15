"""Requests joined by hand mean what the generated classes would have written."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import gradserve
from gradserve import requests, wire
from gradserve.v1 import explain_pb2 as pb

DTYPES = (
    arrays.boolean_dtypes()
    | arrays.integer_dtypes()
    | arrays.unsigned_integer_dtypes()
    | arrays.floating_dtypes()
)
TENSORS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=20))
# Around the lengths at which a varint grows.
IMAGES = st.builds(
    lambda edge, less: b"x" * max(edge - less, 0),
    st.sampled_from([0, 2**7, 2**14, 2**21]),
    st.integers(0, 12),
)
CONTENTS = (
    IMAGES
    | TENSORS
    | TENSORS.map(np.transpose)
    | TENSORS.filter(np.ndim).map(lambda array: array[::-2])
)
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "target": st.integers(0, 9) | st.text() | st.lists(st.integers(0, 9), min_size=1),
        "regions": st.sampled_from([True, 1, 1.0, 0.25]),
        "normalize": st.booleans(),
        "mask": TENSORS,
    },
)


@settings(max_examples=100)
@given(
    st.text(), st.integers(0, 2**40), OPTIONS, st.lists(st.tuples(st.text(), CONTENTS), max_size=3)
)
def test_they_parse_to_the_same_message(model, version, options, entries):
    expected = pb.ExplainRequest(
        model=model, version=version, sample_count=3, accept_large_reply=True
    )
    if options:
        wire.write_options(gradserve.Options(**options), expected.options)
    for name, content in entries:
        if isinstance(content, bytes):
            expected.inputs.add(name=name, image=content)
        else:
            wire.write_tensor(content, expected.inputs.add(name=name).tensor)
    header = requests.header(model, version, 3, options)
    assert pb.ExplainRequest.FromString(requests.serialise(header, entries)) == expected
    assert (
        pb.ExplainStreamRequest.FromString(
            requests.serialise(header, entries, streamed=True)
        ).request
        == expected
    )


def test_equal_options_of_different_types_are_not_confused():
    headers = [requests.header("m", 0, 1, {"regions": value}) for value in (True, 1)]
    assert [pb.ExplainRequest.FromString(header).options.regions for header in headers] == [0.5, 1]


def test_a_tensor_is_copied_once():
    array = np.zeros(2**22, np.float32)
    tracemalloc.start()
    try:
        requests.serialise(b"", [("", array)], streamed=True)
        assert array.nbytes < tracemalloc.get_traced_memory()[1] < 1.01 * array.nbytes
    finally:
        tracemalloc.stop()


def test_what_no_message_can_hold_is_refused_before_it_is_copied():
    with pytest.raises(gradserve.ResourceExhausted, match="2 GiB"):
        requests.serialise(b"", [("", np.broadcast_to(np.float32(0), 2**38))])
