"""Decides which layers can explain an output, and which one does by default."""

from collections.abc import Callable

import tensorflow as tf

from gradserve_server.compiler.analysis.analyse import Analysis
from gradserve_server.compiler.analysis.layers import Layer
from gradserve_server.compiler.analysis.layouts import sources_of
from gradserve_server.compiler.analysis.reach import Reach
from gradserve_server.compiler.graph import kinds
from gradserve_server.compiler.graph.graph import Graph, producer
from gradserve_server.compiler.graph.ops import Node
from gradserve_server.geometry.formulas import Evaluator

_BLOCK_GRADIENTS = {"ArgMax", "ArgMin", "StopGradient"}
_LAYERS_PER_PROBE = 24


def layers_reaching(analysis: Analysis, logits: str) -> list[Layer]:
    """The feature maps whose positions get a gradient from `logits`, from input to output."""
    graph, dtypes = analysis.traced.graph, analysis.seen.dtypes
    barriers = {
        tensor
        for tensor, dtype in dtypes.items()
        if not (dtype.is_floating or dtype.is_complex or dtype == tf.variant)
        or graph.nodes[producer(tensor)].op in _BLOCK_GRADIENTS
    }
    upstream = graph.ancestors([logits], stop=barriers)
    layers = [
        layer
        for layer in analysis.layers.all
        if layer.grid and producer(layer.tensors[-1]) in upstream
    ]
    # After a transformer's last attention block, only the class token reaches the score.
    suspects = [layer for layer in layers if layer.grid and layer.grid.tokens]
    while suspects:
        suspects, latest = suspects[:-_LAYERS_PER_PROBE], suspects[-_LAYERS_PER_PROBE:]
        unreached = _without_gradient(analysis, latest, logits)
        layers = [layer for layer in layers if layer not in unreached]
        if len(unreached) < len(latest):
            break
    return layers


def default_layer(
    analysis: Analysis, layers: list[Layer], reaches: dict[str, Reach], output: str
) -> Layer | None:
    """The last of `layers` that computes features, among those that would give the most useful map."""
    features = [layer for layer in layers if _computes_features(analysis, layer, output)]
    if not features:
        return None
    trial = Evaluator(analysis.seen.sample_shapes)
    features = _preferring(features, lambda layer: _positions_reached(layer, reaches, trial) > 1)
    features = _preferring(
        features, lambda layer: _axis_count(layer) > 0 or _is_spectrogram(analysis, layer)
    )
    if not _axis_count(features[-1]):
        return features[-1]
    return max(
        reversed(features), key=_axis_count
    )  # Later layers may have pooled one of the input's axes away.


def before_scores(analysis: Analysis, layers: list[Layer], output: str, units: int) -> list[Layer]:
    """The layers that are not the class scores of an output at each position, nor made from them.

    The scores are everything back to the last weights on each path, as a detector has one path for each scale.
    """
    graph = analysis.traced.graph
    scores: set[str] = set()
    pending = [output]
    while pending:
        tensor = pending.pop()
        node = graph.nodes[producer(tensor)]
        if tensor not in scores and (
            node.op not in kinds.WEIGHTED or _only_upsamples(analysis, node, units)
        ):
            pending += graph.data_inputs(node)
        scores.add(tensor)
    earlier = [layer for layer in layers if scores.isdisjoint(layer.tensors)]
    if any(_computes_features(analysis, layer, output) for layer in earlier):
        return earlier
    # In a residual network every layer may be added to the output, so only the output itself is left out.
    own = {output}
    while graph.nodes[producer(output)].op in kinds.PASSIVE:
        output = graph.data_inputs(graph.nodes[producer(output)])[0]
        own.add(output)
    return [layer for layer in layers if own.isdisjoint(layer.tensors)]


def parallel_branch(analysis: Analysis, layers: list[Layer], default: Layer) -> Layer | None:
    """The end of a branch that neither feeds the default layer nor follows it, and that its map leaves out."""
    graph = analysis.traced.graph
    in_line = graph.ancestors(default.tensors) | graph.descendants(default.tensors)
    beside = [
        layer for layer in layers if layer.computes and producer(layer.tensors[0]) not in in_line
    ]
    return beside[-1] if beside else None


def _preferring(layers: list[Layer], is_better: Callable[[Layer], bool]) -> list[Layer]:
    return [layer for layer in layers if is_better(layer)] or layers


def _computes_features(analysis: Analysis, layer: Layer, output: str) -> bool:
    is_input = analysis.layouts[layer.tensors[0]].is_input
    return layer.computes and not is_input and not _is_gate(analysis.traced.graph, layer, output)


def _is_gate(graph: Graph, layer: Layer, output: str) -> bool:
    """One channel beside the main path holds attention weights, not features."""
    if not layer.grid or layer.grid.channels > 1:
        return False
    on_both_paths = graph.ancestors([output], stop=layer.tensors) & graph.ancestors(layer.tensors)
    return any(producer(tensor) in on_both_paths for tensor in graph.inputs)


def _only_upsamples(analysis: Analysis, node: Node, units: int) -> bool:
    """A transposed convolution from class scores to class scores, as in a fully convolutional network."""
    return node.op in kinds.TRANSPOSED_CONVOLUTIONS and analysis.seen.shapes[node.input[1]][
        -2:
    ] == (units, units)


def _positions_reached(layer: Layer, reaches: dict[str, Reach], trial: Evaluator) -> int:
    assert layer.grid
    reach = reaches.get(layer.tensors[0], {})
    count = 1
    for factor in layer.grid.positions:
        count *= (
            int(trial.value(reach[factor.source]).sum()) if factor.source in reach else factor.size
        )
    return count


def _is_spectrogram(analysis: Analysis, layer: Layer) -> bool:
    """Features over a series' own time, and over an axis that the model made. They beat the bare transform."""
    layout = analysis.layouts[layer.tensors[0]]
    if len(layout.axes) != 4 or len(layout.filtered_along) != 1:
        return False
    followed = [axis for axis in layout.axes[1:3] if sources_of(axis)]
    return len(followed) == 1 and len(followed[0]) == 1


def _axis_count(layer: Layer) -> int:
    return len(layer.grid.sources) if layer.grid else 0


def _without_gradient(analysis: Analysis, layers: list[Layer], logits: str) -> list[Layer]:
    graph = analysis.traced.graph
    tensors = [tensor for layer in layers for tensor in layer.tensors]

    def largest_gradients(*inputs: tf.Tensor) -> list[tf.Tensor]:
        score, *found = graph.replay(
            dict(zip(graph.inputs, inputs, strict=True)), [logits, *tensors]
        )
        gradients = iter(tf.gradients(tf.sin(score), found, unconnected_gradients="zero"))
        views = [
            layer.grid.view([next(gradients) for _ in layer.tensors], 1)
            for layer in layers
            if layer.grid
        ]
        return [tf.reduce_max(tf.abs(view)) for view in views]

    probe = [tf.constant(array) for array in analysis.probe(1)]
    largest = tf.function(largest_gradients, autograph=False).get_concrete_function(*probe)(*probe)
    return [layer for layer, gradient in zip(layers, largest, strict=True) if gradient == 0]
