"""The client's side of the protocol: reads replies."""

import functools
from collections.abc import Iterable

from grpc import StatusCode

from gradserve import errors, wire
from gradserve.options import Options
from gradserve.results import (
    Box,
    InputInfo,
    LayerInfo,
    Map,
    ModelInfo,
    OutputInfo,
    Region,
    Result,
    Shape,
)
from gradserve.v1 import explain_pb2 as pb

_STATUS_CODES = {code.value[0]: code for code in StatusCode}


def read_results(response: pb.ExplainResponse) -> list[Result]:
    options = _read_options(response.options.SerializeToString())
    return [
        Result(
            request_id=response.request_id,
            maps=tuple(map(_read_map, answer.maps)),
            predicted=answer.predicted,
            predicted_label=answer.predicted_label or None,
            named_outputs={
                output.name: wire.read_tensor(output.tensor).copy() for output in answer.outputs
            },
            box=_read_box(answer.box) if answer.HasField("box") else None,
            model=response.model,
            model_version=response.model_version,
            fingerprint=response.fingerprint,
            engine=response.engine,
            options=options,
        )
        for answer in response.explanations
    ]


def read_stream_result(reply: pb.ExplainStreamResponse) -> Result:
    if reply.code:
        error = errors.from_status(_STATUS_CODES[reply.code], reply.message)
        return Result(request_id=reply.request_id, error=error)
    return read_results(reply.response)[0]


def read_model_info(info: pb.ModelInfo) -> ModelInfo:
    return ModelInfo(
        name=info.name,
        version=info.version,
        fingerprint=info.fingerprint,
        engine=info.engine,
        device=info.device,
        inputs=tuple(
            InputInfo(
                i.name, i.dtype, _read_shape(i.shape), i.accepts_images, tuple(i.position_axes)
            )
            for i in info.inputs
        ),
        outputs=tuple(
            OutputInfo(
                o.name, _read_shape(o.shape), o.task, o.classes, tuple(o.labels), o.default_layer
            )
            for o in info.outputs
        ),
        layers=tuple(
            LayerInfo(layer.name, _read_shape(layer.shape), layer.warm) for layer in info.layers
        ),
        default_layer=info.default_layer,
        batch_sizes=tuple(info.batch_sizes),
    )


@functools.lru_cache(256)
def _read_options(content: bytes) -> Options:
    """Replies mostly repeat their options, and checking them costs as much as reading the rest."""
    return wire.read_options(pb.Options.FromString(content))


def _read_map(one: pb.Map) -> Map:
    return Map(
        # Copied, so that callers may write to their arrays.
        heatmap=wire.read_tensor(one.heatmap).copy() if one.HasField("heatmap") else None,
        target=one.target,
        label=one.label or None,
        score=one.score,
        blank=one.blank,
        layer=one.layer,
        input=one.input,
        axes=tuple(one.axes),
        regions=tuple(
            Region(tuple(r.start), tuple(r.stop), tuple(r.peak), r.peak_value, r.share)
            for r in one.regions
        ),
        picture=one.picture or None,
        align=one.align or None,
        spans=tuple([(span.start, span.stop) for span in one.spans]),
        score_kind=one.score_kind or "value",
        no_gradient=one.no_gradient,
    )


def _read_box(box: pb.Box) -> Box:
    return Box(box.x, box.y, box.width, box.height)


def _read_shape(sizes: Iterable[int]) -> Shape:
    return tuple(None if size < 0 else size for size in sizes)
