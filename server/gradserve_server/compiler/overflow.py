"""Finds an overflow inside a model, which a later ReLU, tanh or normalisation could hide.

Looking at every tensor is slow, and no fast engine can. So each model has a limit on a sample's
values, far below where it overflows. Only a sample that is past the limit gets a second run, which
watches each op.
"""

import bisect
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from gradserve.results import Array
from gradserve_server.compiler.analysis.analyse import Analysis
from gradserve_server.compiler.analysis.lookups import layer_of, replacing_stray_ids
from gradserve_server.compiler.graph import kinds
from gradserve_server.compiler.graph.graph import Builder, Graph, producer
from gradserve_server.compiler.graph.ops import Node
from gradserve_server.compiler.graph.traced import Traced
from gradserve_server.description import magnitude
from gradserve_server.engines import cache
from gradserve_server.engines.functions import Function, traced
from gradserve_server.errors import EngineFailure

# Engines fold and reorder the arithmetic, so a value this near to the largest float may overflow on
# one of them.
_HEADROOM = 1024
# Its fourth power still leaves a factor of 1e19 for the weights. Only an exponential needs less.
_USUAL_LIMIT = 2.0**16
_EXPONENTIAL_OPS = {"Cosh", "Cumprod", "Exp", "Expm1", "Prod", "Sinh"}
_TRIED_MAGNITUDES = [2.0**exponent for exponent in range(4, 128, 4)]
_LARGEST_TRIED_INTEGER = 256
_SUMMING_OPS = {"AvgPool", "AvgPool3D", "Mean", "Prod", "ResizeBicubic", "ScaleAndTranslate", "Sum"}
# These move, pick or squash values. An infinity from a logarithm or a root is no overflow either.
_SAFE_OPS = (kinds.PASSIVE - _SUMMING_OPS - {"Cast"}) | set(
    """
    Abs ClipByValue ConcatV2 GatherV2 Maximum Minimum Neg Select SelectV2 StopGradient
    Equal Greater GreaterEqual IsFinite IsInf IsNan Less LessEqual NotEqual
    Log Log1p Relu Relu6 Rsqrt Sigmoid Sign Softmax Sqrt Tanh
    OnesLike Placeholder ZerosLike
    """.split()  # noqa: SIM905
)


class OverflowCheck:
    """Watches one model for overflows. Threads may share it."""

    def __init__(self, analysis: Analysis, device: str) -> None:
        self._analysis = analysis
        self._device = device

    @property
    def first_limit(self) -> float:
        """The magnitude up to which a sample needs no check."""
        if _grows_exponentially(self._analysis.traced.graph):
            return self.measured_limit
        return _USUAL_LIMIT

    @functools.cached_property
    def measured_limit(self) -> float:
        """A limit from trials of this very model. It is cached, since it takes a dozen runs."""
        key = (self._analysis.traced.graph.digest, self._analysis.sample_shapes, "overflow limit")
        return cache.remembered(key, self._measure_limit)

    def overflowing_layer(self, inputs: Sequence[Array]) -> str | None:
        """Runs one sample, and names the first layer in which it overflows."""
        nodes = self._find_overflows([array[None] for array in inputs])
        return layer_of(self._analysis.traced, nodes[0]) if nodes else None

    @functools.cached_property
    def _find_overflows(self) -> Callable[[list[Array]], list[str]]:
        """Traced on first use, since few servers ever need it."""
        return self._trace(replacing_stray_ids(self._analysis.lookups))

    def _measure_limit(self) -> float:
        """Halfway, on a log scale, from a usual sample to the largest that did not overflow."""
        probe = self._analysis.probe(1)
        if not any(array.dtype.kind == "f" for array in probe):
            return math.inf
        usual = max(magnitude(probe), 1)
        build = _with_small_integers(self._analysis, replacing_stray_ids(self._analysis.lookups))
        find_overflows = self._trace(build)

        def overflows(largest: float) -> bool:
            factors = (largest / usual, -largest / usual)
            try:
                return any(find_overflows(_scaled(probe, factor)) for factor in factors)
            except EngineFailure:
                return True

        safe = _TRIED_MAGNITUDES[: bisect.bisect_left(_TRIED_MAGNITUDES, True, key=overflows)]
        return math.sqrt(usual * max([usual, *safe]))

    def _trace(self, build: Builder) -> Callable[[list[Array]], list[str]]:
        """Returns a function from a batch of one to the nodes in which it overflows."""
        watch = _Watch(self._analysis.traced, build, self._device)
        # What overflows on a usual sample is meant to, as where a mask adds the lowest float.
        by_design = set(watch.overflows(self._analysis.probe(1)))
        return lambda inputs: [name for name in watch.overflows(inputs) if name not in by_design]


class _Watch:
    """The model's forward pass, made to return how large its tensors get."""

    def __init__(self, model: Traced, build: Builder, device: str) -> None:
        self._graph = model.graph
        self._build = build
        data_nodes = [
            node for name, node in model.graph.nodes.items() if name in model.graph.data_nodes
        ]
        self._nodes = [node for node in data_nodes if node.op not in _SAFE_OPS]
        self._ceilings: dict[str, float] = {}
        """The largest safe value of each tensor that is measured, in the order of the results."""
        signature = [
            tf.TensorSpec([1, *spec.shape[1:]], spec.dtype) for spec in model.inputs.values()
        ]
        self._function = Function(traced(self._measure, signature, device), device)

    def overflows(self, inputs: list[Array]) -> list[str]:
        """The nodes that read only finite values, and yet read or wrote one that is too large."""
        peaks = dict(zip(self._ceilings, map(float, self._function(*inputs)), strict=True))
        # Put this way round, NaN is too large as well.
        too_large = {name for name, peak in peaks.items() if not peak <= self._ceilings[name]}
        non_finite = {name for name in too_large if not math.isfinite(peaks[name])}
        return [
            node.name
            for node in self._nodes
            if too_large.intersection(self._tensors_of(node)) and non_finite.isdisjoint(node.input)
        ]

    def _measure(self, *inputs: tf.Tensor) -> list[tf.Tensor]:
        names = list(dict.fromkeys(name for node in self._nodes for name in self._tensors_of(node)))
        tensors = self._graph.replay(self._graph.input_feeds(inputs), names, self._build_op)
        peaks = []
        for name, tensor in zip(names, tensors, strict=True):
            if tensor.dtype.is_floating:
                self._ceilings[name] = float(tensor.dtype.max) / _HEADROOM
                peaks.append(tf.reduce_max(tf.abs(tensor)))
        return peaks

    def _build_op(self, node: Node, operands: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        # Dividing by zero is no overflow, and models that do so discard the result.
        if node.op == "RealDiv":
            return [tf.math.divide_no_nan(*operands)]
        return self._build(node, operands)

    def _tensors_of(self, node: Node) -> list[str]:
        """What a node reads from the data, and its result."""
        tensors = [*self._graph.data_inputs(node), f"{node.name}:0"]
        if node.op.startswith("FusedBatchNorm") and node.attr["is_training"].b:
            # The variance, where Keras 2 uses this op for layer norm.
            tensors.append(f"{node.name}:2")
        return tensors


def _grows_exponentially(graph: Graph) -> bool:
    nodes = [graph.nodes[name] for name in graph.data_nodes]
    exponents = [producer(node.input[1]) for node in nodes if node.op == "Pow"]
    has_data_as_exponent = not graph.data_nodes.isdisjoint(exponents)
    return has_data_as_exponent or any(node.op in _EXPONENTIAL_OPS for node in nodes)


def _scaled(probe: list[Array], factor: float) -> list[Array]:
    """Gives all floats one sign, so that they do not cancel in a sum."""
    return [np.abs(array) * factor if array.dtype.kind == "f" else array for array in probe]


def _with_small_integers(analysis: Analysis, build: Builder) -> Builder:
    """Clips floats that are cast to integers, since a huge one could become a size or a count."""

    def clipping(node: Node, operands: list[tf.Tensor]) -> Sequence[tf.Tensor]:
        casts_data = node.op == "Cast" and node.name in analysis.traced.graph.data_nodes
        if (
            casts_data
            and operands[0].dtype.is_floating
            and tf.as_dtype(node.attr["DstT"].type).is_integer
        ):
            operands = [
                tf.clip_by_value(operands[0], -_LARGEST_TRIED_INTEGER, _LARGEST_TRIED_INTEGER)
            ]
        return build(node, operands)

    return clipping
