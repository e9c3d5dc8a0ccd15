"""Learns the shape of every tensor in a graph, for one shape of input."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from gradserve.results import Array
from gradserve_server.compiler.graph.graph import Builder, Graph, producer
from gradserve_server.compiler.graph.tracing import Traced
from gradserve_server.errors import LoadError, cause
from gradserve_server.geometry.formulas import SampleShapes

# Tried in turn for axes of any size. Powers of two survive any number of poolings and upsamplings.
_OPEN_SIZES = (2048, 512, 256, 128, 64, 32, 16, 8)
_MAX_ELEMENTS = 2**18
# For each op, which of its operands say where it moves elements.
_ARGUMENTS = {
    **dict.fromkeys(
        """
        All Any ArgMax ArgMin BatchToSpaceND EuclideanNorm ExpandDims Max Mean Min MirrorPad Pad PadV2 Prod ReverseV2
        Roll ScaleAndTranslate Slice SpaceToBatchND SplitV StridedSlice Sum Transpose
        """.split(),  # noqa: SIM905
        slice(1, None),
    ),
    "ConcatV2": slice(-1, None),
    "GatherV2": slice(-1, None),
    "Split": slice(1),
}


@dataclass(frozen=True)
class Observation:
    """What one trial run showed."""

    batch: int
    sample_shapes: SampleShapes
    has_open_sizes: bool
    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, tf.DType]
    values: dict[str, Array]
    """The arguments that say which axes an op works on, and how far it moves them."""


def observe(
    traced: Traced, declared: Sequence[tuple[int, ...]] | None, build: Builder
) -> Observation:
    """Uses a batch of two where the model allows, so that the batch axis can be followed."""
    specs = list(traced.inputs.values())
    has_open_sizes = any(None in spec.shape[1:].as_list() for spec in specs)
    failure: Exception | None = None
    for shapes in [declared] if declared else _plausible_shapes(specs):
        for batch in (1,) if specs[0].shape[0] == 1 else (2, 1):
            inputs = [
                np.ones((batch, *shape), spec.dtype.as_numpy_dtype)
                for spec, shape in zip(specs, shapes, strict=True)
            ]
            try:
                seen = _observe(traced.graph, inputs, has_open_sizes, build)
            except (ValueError, tf.errors.OpError) as error:
                failure = failure or error
                continue
            if all(seen.shapes[output][:1] == (batch,) for output in traced.graph.outputs):
                return seen
    if traced.fixed_batch > 1:
        raise LoadError(
            f"It runs only on batches of exactly {traced.fixed_batch}. Save it with an open batch size."
        )
    if failure is None:
        raise LoadError("One of its outputs has no batch axis.")
    raise LoadError(
        f"It does not run on a trial input: {cause(failure)} If it needs certain sizes, list them in `shapes`."
    )


def _plausible_shapes(specs: list[tf.TensorSpec]) -> list[tuple[tuple[int, ...], ...]]:
    def fill(shape: Sequence[int | None], guess: int, stretch: int) -> tuple[int, ...]:
        last = max((axis for axis, size in enumerate(shape) if not size), default=None)
        wide = stretch if list(shape).count(None) > 1 else 1
        return tuple(
            size or guess * (wide if axis == last else 1) for axis, size in enumerate(shape)
        )

    # Oblong first, since a model that crops or pads to a square shows it only then.
    filled = [
        tuple(fill(spec.shape[1:], guess, wide) for spec in specs)
        for wide in (2, 1)
        for guess in _OPEN_SIZES
    ]
    small = [shapes for shapes in filled if max(map(np.prod, shapes)) <= _MAX_ELEMENTS]
    return list(dict.fromkeys(small or filled[-1:]))


def _observe(
    graph: Graph, inputs: list[Array], has_open_sizes: bool, build: Builder
) -> Observation:
    dependent = graph.descendants(graph.inputs)
    tensors = [
        *graph.inputs,
        *graph.outputs,
        *(name for name in graph.consumers if producer(name) in dependent),
    ]
    arguments: list[str] = []
    for name, node in graph.nodes.items():
        if name in graph.data_nodes:
            arguments += node.input[_ARGUMENTS.get(node.op, slice(0))]
            if (
                node.op == "ConcatV2" or "Conv" in node.op
            ):  # For the shapes of class tokens and of kernels.
                tensors += node.input
    seen = Observation(
        len(inputs[0]), tuple(array.shape[1:] for array in inputs), has_open_sizes, {}, {}, {}
    )

    def not_known_statically(
        *feeds: tf.Tensor,
    ) -> tuple[dict[str, tf.Tensor], dict[str, tf.Tensor]]:
        found = graph.replay(
            dict(zip(graph.inputs, feeds, strict=True)), [*tensors, *arguments], build
        )
        shapes, values = {}, {}
        for name, tensor in zip(tensors, found, strict=False):
            seen.dtypes[name] = tensor.dtype
            if tensor.dtype in (tf.variant, tf.resource):
                seen.shapes[name] = ()
            elif tensor.shape.is_fully_defined():
                seen.shapes[name] = tuple(tensor.shape)
            else:
                shapes[name] = tf.shape(tensor)
        for name, tensor in zip(arguments, found[len(tensors) :], strict=True):
            if (value := tf.get_static_value(tensor)) is None:
                values[name] = tensor
            else:
                seen.values[name] = value
        return shapes, values

    function = tf.function(not_known_statically, autograph=False).get_concrete_function(*inputs)
    if function.outputs:
        shapes, values = function(*map(tf.constant, inputs))
        seen.shapes.update({name: tuple(shape.numpy().tolist()) for name, shape in shapes.items()})
        seen.values.update({name: value.numpy() for name, value in values.items()})
    return seen
