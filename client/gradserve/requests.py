"""Serialises requests with one copy of their data.

Filling in a message and serialising it copies a tensor four times. Protobuf takes fields in any order, so here the
generated classes write the small fields, and each array is joined on behind a tag and a length.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradserve import wire
from gradserve.errors import ResourceExhausted
from gradserve.options import Options
from gradserve.samples import Entry
from gradserve.v1 import explain_pb2 as pb

_MAX_BYTES = 2**31 - 1
_LENGTH_DELIMITED = 2
_PLAIN_TYPES = frozenset({str, int, float, bool, type(None)})


def header(model: str, version: int, count: int, options: Mapping[str, Any]) -> bytes:
    """An `ExplainRequest` less its inputs."""
    plain = _PLAIN_TYPES.issuperset(map(type, options.values()))
    return (_remembered_header if plain else _header)(model, version, count, **options)


def serialise(head: bytes, entries: list[Entry], *, streamed: bool = False) -> bytes:
    """An `ExplainRequest` or, if `streamed`, an `ExplainStreamRequest`. `head` comes from `header`."""
    parts: list[Any] = [b"", head]
    size = len(head)
    for name, content in entries:
        if isinstance(content, bytes):
            opening, length = _image_opening(name, len(content)), len(content)
        else:
            opening, length = (
                _tensor_opening(name, content.dtype, content.shape, content.nbytes),
                content.nbytes,
            )
        parts += opening, content
        size += len(opening) + length
    if streamed:
        parts[0] = _field(pb.ExplainStreamRequest.REQUEST_FIELD_NUMBER, b"", size)
    if size + len(parts[0]) > _MAX_BYTES:
        raise ResourceExhausted(
            f"The request has {size} bytes, past gRPC's limit of 2 GiB. Split it."
        )
    return b"".join([part if isinstance(part, bytes) else _in_wire_order(part) for part in parts])


def _header(model: str, version: int, count: int, /, **options: Any) -> bytes:
    request = pb.ExplainRequest(
        model=model, version=version, sample_count=count, accept_large_reply=True
    )
    if options:
        wire.write_options(Options(**options), request.options)
    return request.SerializeToString()


_remembered_header = functools.lru_cache(256, typed=True)(
    _header
)  # Typed, as regions=True is not regions=1.


def _in_wire_order(array: Any) -> Any:
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<"))


def _image_opening(name: str, length: int) -> bytes:
    return _input_opening(name, _field(pb.Input.IMAGE_FIELD_NUMBER, b"", length), length)


@functools.lru_cache(256)
def _tensor_opening(name: str, dtype: np.dtype[Any], shape: tuple[int, ...], length: int) -> bytes:
    wire.write_tensor(np.empty(0, dtype), tensor := pb.Tensor())
    tensor.shape[:] = shape
    fields = tensor.SerializeToString() + _field(pb.Tensor.DATA_FIELD_NUMBER, b"", length)
    return _input_opening(name, _field(pb.Input.TENSOR_FIELD_NUMBER, fields, length), length)


def _input_opening(name: str, content: bytes, length: int) -> bytes:
    return _field(
        pb.ExplainRequest.INPUTS_FIELD_NUMBER,
        pb.Input(name=name).SerializeToString() + content,
        length,
    )


def _field(number: int, start: bytes, to_follow: int) -> bytes:
    """The opening of a field whose value is `start` and then `to_follow` more bytes."""
    opening, length = bytearray([number << 3 | _LENGTH_DELIMITED]), len(start) + to_follow
    while length > 0x7F:  # A varint: seven bits a byte, lowest first.
        opening.append(length & 0x7F | 0x80)
        length >>= 7
    opening.append(length)
    return bytes(opening) + start
