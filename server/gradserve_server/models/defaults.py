"""Decides which layers can explain an output, and which one does by default."""

import tensorflow as tf

from gradserve_server.graph import producer
from gradserve_server.models.analysis import Analysis
from gradserve_server.models.layers import PASSIVE_OPS, Layer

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
    layers = [layer for layer in analysis.layers.all if layer.grid and producer(layer.tensors[-1]) in upstream]
    # After a transformer's last attention block, only the class token reaches the score.
    suspects = [layer for layer in layers if layer.grid and layer.grid.tokens]
    while suspects:
        suspects, latest = suspects[:-_LAYERS_PER_PROBE], suspects[-_LAYERS_PER_PROBE:]
        unreached = _without_gradient(analysis, latest, logits)
        layers = [layer for layer in layers if layer not in unreached]
        if len(unreached) < len(latest):
            break
    return layers


def default_layer(analysis: Analysis, layers: list[Layer], logits: str, dense: bool) -> Layer | None:
    """The last layer that computes features, or the last before one of the input's axes was pooled away."""
    graph = analysis.traced.graph
    # In a segmentation model, the class scores are a feature map too.
    scores = {logits}
    while dense and (node := graph.nodes[producer(logits)]).op in PASSIVE_OPS:
        scores.add(logits := node.input[0])

    def is_gate(layer: Layer) -> bool:
        """One channel beside the main path holds attention weights, not features."""
        assert layer.grid
        return layer.grid.channels == 1 and any(
            producer(tensor) in graph.ancestors([logits], stop=layer.tensors) & graph.ancestors(layer.tensors)
            for tensor in graph.inputs
        )

    candidates = [layer for layer in layers if layer.computes and not (dense and scores & {*layer.tensors})]
    features = [layer for layer in candidates if not analysis.layouts[layer.tensors[0]].is_input and not is_gate(layer)]
    if not features or not _axis_count(features[-1]):
        return features[-1] if features else None
    return max(reversed(features), key=_axis_count)


def parallel_branch(analysis: Analysis, layers: list[Layer], default: Layer) -> Layer | None:
    """The end of a branch that neither feeds the default layer nor follows it, and that its map leaves out."""
    graph = analysis.traced.graph
    in_line = graph.ancestors(default.tensors) | graph.descendants(default.tensors)
    beside = [layer for layer in layers if layer.computes and producer(layer.tensors[0]) not in in_line]
    return beside[-1] if beside else None


def _axis_count(layer: Layer) -> int:
    return len(layer.grid.sources) if layer.grid else 0


def _without_gradient(analysis: Analysis, layers: list[Layer], logits: str) -> list[Layer]:
    graph = analysis.traced.graph
    tensors = [tensor for layer in layers for tensor in layer.tensors]

    def largest_gradients(*inputs: tf.Tensor) -> list[tf.Tensor]:
        score, *found = graph.replay(dict(zip(graph.inputs, inputs, strict=True)), [logits, *tensors])
        gradients = iter(tf.gradients(tf.sin(score), found, unconnected_gradients="zero"))
        views = [layer.grid.view([next(gradients) for _ in layer.tensors], 1) for layer in layers if layer.grid]
        return [tf.reduce_max(tf.abs(view)) for view in views]

    probe = [tf.constant(array) for array in analysis.probe(1)]
    largest = tf.function(largest_gradients, autograph=False).get_concrete_function(*probe)(*probe)
    return [layer for layer, gradient in zip(layers, largest, strict=True) if gradient == 0]
