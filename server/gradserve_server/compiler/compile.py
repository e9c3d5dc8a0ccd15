"""From a source and its settings to a model that is ready to serve."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import tensorflow as tf

from gradserve import Error
from gradserve_server import memory
from gradserve_server.compiler import devices
from gradserve_server.compiler.formats import detectors, presets, sources
from gradserve_server.compiler.formats.stored_code import refuse_host_ops
from gradserve_server.compiler.graph.graph import Graph
from gradserve_server.compiler.graph.tracing import Traced, trace
from gradserve_server.engines import cache
from gradserve_server.engines.base import difference, sample_questions
from gradserve_server.errors import LoadError
from gradserve_server.request.model import Model
from gradserve_server.request.preprocess import ResizeThenCrop
from gradserve_server.request.runner import Runner
from gradserve_server.settings import Limits, ModelSettings

_TRACE_TOLERANCE = 0.03  # The model itself may compute in 16 bits.
_WORTH_PAGING_VALUES = 2**14


def open_model(
    name: str,
    source: Any,
    settings: ModelSettings,
    limits: Limits,
    folder: Path = Path(),
    *,
    warm: bool = True,
) -> Model:
    """`source` is a model in memory, or says where to find one. Relative paths start from `folder`."""
    stored = isinstance(source, str | os.PathLike)
    try:
        device = devices.choose_device(settings.device)
        with devices.exact_float32(device):
            # The model itself stays on the host. Only the graph's copy of its weights goes to the device.
            with tf.device("CPU:0" if stored else None):
                if stored:
                    loaded = sources.load(os.fspath(source), settings, folder)
                else:
                    loaded = sources.Loaded(
                        source, preprocessing=presets.carried_preprocessing(source)
                    )
            detectors.refuse_without_task(detectors.classes_in(loaded.model), settings)
            traced = trace(loaded.model, settings.inputs, device)
            if stored and not settings.trust_code:
                refuse_host_ops(traced.graph.nodes.values())
            model = Model(name, traced, _with_carried(settings, loaded), limits, folder, device)
            if warm:
                model.warm()
                _check_trace(model, traced)
                if stored:
                    _page_out(traced.graph, model.runners.values())
        traced.eager.clear()
        del loaded
    except Error as error:
        origin = f" from {os.fspath(source)!r}" if stored else ""
        raise LoadError(f"Cannot load model {name!r}{origin}. {error}") from error.__cause__
    memory.release_freed()
    return model


def _page_out(graph: Graph, runners: Collection[Runner]) -> None:
    """LiteRT has its own copy of the weights, so the graph's is needed only for a layer that was not listed."""
    if {choice.engine for runner in runners for choice in runner.choices.values()} != {"litert"}:
        return
    in_use = {id(weight) for runner in runners for weight in runner.plain.resident}
    large = {
        name: weight
        for name, weight in graph.weights.items()
        if id(weight) not in in_use
        and not isinstance(weight, tf.Variable)
        and weight.dtype == tf.float32
        if weight.shape.num_elements() >= _WORTH_PAGING_VALUES
    }
    if large:
        with contextlib.suppress(OSError):  # Without a cache to write to, they stay in memory.
            graph.replace_weights(memory.paged_out(large, cache.folder()))


def _check_trace(model: Model, traced: Traced) -> None:
    """Python code can act otherwise when it does not know a size, and no engine's race would show that."""
    if not (model.analysis.layers.open_sources and traced.eager):
        return
    probe = model.analysis.probe(1)
    try:
        expected = traced.eager[0](*map(tf.constant, probe))
    except tf.errors.OpError:  # Channels first, say, which eager TensorFlow cannot run on a CPU.
        return
    answers = next(iter(model.runners.values())).plain.executable.answer(probe, sample_questions(1))
    floats = [
        (ours, theirs)
        for ours, theirs in zip(answers[3:], expected, strict=True)
        if theirs.dtype.is_floating
    ]
    if difference(*zip(*floats, strict=True)) > _TRACE_TOLERANCE:
        raise LoadError(
            "Under tf.function with open sizes, it gives other outputs than when it is called. "
            "Fix the sizes with `inputs`."
        )


def _with_carried(settings: ModelSettings, loaded: sources.Loaded) -> ModelSettings:
    """A preset's labels and preprocessing fill in whatever the settings leave unsaid."""
    filled: dict[str, Any] = {"labels": settings.labels or loaded.labels}
    if carried := loaded.preprocessing:
        own = (
            settings.preprocessing[0].model_dump(exclude_unset=True)
            if settings.preprocessing
            else {}
        )
        if own.keys() & {"scale", "mean", "std"}:  # These three only make sense together.
            own = {"scale": 1.0, "mean": 0.0, "std": 1.0} | own
        if isinstance(carried, ResizeThenCrop) and own.keys() & {
            "size",
            "crop",
            "interpolation",
            "antialias",
        }:
            carried = carried.as_crop_then_resize()
        filled["preprocessing"] = (carried.model_copy(update=own),)
    return settings.model_copy(update=filled)
