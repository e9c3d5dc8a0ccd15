"""The server's side of the protocol: reads requests and writes replies."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from gradserve import InvalidArgument, Map, ModelInfo, Options, Result, wire
from gradserve.results import Shape
from gradserve.samples import Entry
from gradserve.v1 import explain_pb2 as pb

_M = TypeVar("_M", bound=Message)


def parse(kind: type[_M], content: bytes) -> _M:
    try:
        return kind.FromString(content)
    except DecodeError:
        raise InvalidArgument(
            f"The message ({len(content)} bytes) is not a {kind.DESCRIPTOR.full_name}."
        ) from None


def read_entries(request: pb.ExplainRequest) -> list[Entry]:
    entries: list[Entry] = []
    for place, entry in enumerate(request.inputs):
        content = entry.WhichOneof("content")
        if content is None:
            raise InvalidArgument(
                f"Input {place} of the request holds neither a tensor nor an image."
            )
        entries.append(
            (entry.name, entry.image if content == "image" else wire.read_tensor(entry.tensor))
        )
    return entries


def write_response(results: Sequence[Result], response: pb.ExplainResponse) -> None:
    first = results[0]
    response.request_id, response.model, response.model_version = (
        first.request_id,
        first.model,
        first.model_version,
    )
    response.fingerprint, response.engine = first.fingerprint, first.engine
    response.options.CopyFrom(_options_message(first.options))
    for result in results:
        explanation = response.explanations.add(
            predicted=result.predicted, predicted_label=result.predicted_label
        )
        for one in result.maps:
            _write_map(one, explanation.maps.add())
        for name, value in result.named_outputs.items():
            output = explanation.outputs.add(name=name)
            if value is not None:
                wire.write_tensor(value, output.tensor)
        if result.box:
            explanation.box.CopyFrom(pb.Box(**result.box._asdict()))


@functools.lru_cache(256)
def _options_message(resolved: Options) -> pb.Options:
    wire.write_options(resolved, message := pb.Options())
    return message


def _write_map(one: Map, message: pb.Map) -> None:
    message.target, message.label, message.score, message.blank = (
        one.target,
        one.label or "",
        one.score,
        one.blank,
    )
    message.layer, message.input = one.layer, one.input
    message.axes.extend(one.axes)
    message.align = one.align or ""
    message.score_kind = one.score_kind
    message.no_gradient = one.no_gradient
    for start, stop in one.spans:
        message.spans.add(start=start, stop=stop)
    if one.heatmap is not None:
        wire.write_tensor(one.heatmap, message.heatmap)
    if one.picture:
        message.picture = one.picture
    for region in one.regions:
        message.regions.add(**dataclasses.asdict(region))


def model_info(info: ModelInfo) -> pb.ModelInfo:
    return pb.ModelInfo(
        name=info.name,
        version=info.version,
        fingerprint=info.fingerprint,
        engine=info.engine,
        device=info.device,
        inputs=[
            pb.InputInfo(
                name=one.name,
                dtype=one.dtype,
                shape=_sizes(one.shape),
                accepts_images=one.accepts_images,
                position_axes=one.position_axes,
            )
            for one in info.inputs
        ],
        outputs=[
            pb.OutputInfo(
                name=one.name,
                shape=_sizes(one.shape),
                task=one.task,
                classes=one.classes,
                labels=one.labels,
                default_layer=one.default_layer,
            )
            for one in info.outputs
        ],
        layers=[
            pb.LayerInfo(name=one.name, shape=_sizes(one.shape), warm=one.warm)
            for one in info.layers
        ],
        default_layer=info.default_layer,
        batch_sizes=info.batch_sizes,
    )


def _sizes(shape: Shape) -> list[int]:
    return [-1 if size is None else size for size in shape]
