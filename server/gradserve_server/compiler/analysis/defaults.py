"""Decides which layers can explain an output, and which one does by default."""

from collections.abc import Callable

import tensorflow as tf

from gradserve_server.compiler.analysis.analyse import Analysis
from gradserve_server.compiler.analysis.endings import Ending
from gradserve_server.compiler.analysis.layers import Layer
from gradserve_server.compiler.analysis.layouts import size_of, sources_of
from gradserve_server.compiler.analysis.reach import Reach
from gradserve_server.compiler.graph import kinds
from gradserve_server.compiler.graph.graph import Graph, producer
from gradserve_server.compiler.graph.ops import Node
from gradserve_server.geometry.formulas import Evaluator

_BLOCK_GRADIENTS = {"ArgMax", "ArgMin", "StopGradient"}
_LAYERS_PER_PROBE = 24


def layers_reaching(analysis: Analysis, logits: str) -> list[Layer]:
    """Lists the feature maps whose positions get a gradient from `logits`, from input to output."""
    upstream = analysis.traced.graph.ancestors([logits], stop=_gradient_barriers(analysis))
    layers = [
        layer
        for layer in analysis.layers.all
        if layer.grid and producer(layer.tensors[-1]) in upstream
    ]
    # After a transformer's last attention block, only the class token reaches the score.
    suspects = [layer for layer in layers if layer.grid and layer.grid.tokens]
    while suspects:
        latest = suspects[-_LAYERS_PER_PROBE:]
        suspects = suspects[:-_LAYERS_PER_PROBE]
        unreached = _without_gradient(analysis, latest, logits)
        layers = [layer for layer in layers if layer not in unreached]
        if len(unreached) < len(latest):
            break
    return layers


def default_layer(
    analysis: Analysis, layers: list[Layer], reaches: dict[str, Reach], output: str
) -> Layer | None:
    """Chooses the last of `layers` that computes features, among those with the most useful map.

    Returns None if there are no features, or if no layer has several positions that reach the
    score. A map of one position would be the same for every sample.
    """
    features = [layer for layer in layers if _computes_features(analysis, layer, output)]
    if not features:
        return None
    trial = Evaluator(analysis.seen.sample_shapes)

    def has_several_positions(layer: Layer) -> bool:
        return _positions_reached(layer, reaches, trial) > 1

    def lies_over_an_input(layer: Layer) -> bool:
        return _axis_count(layer) > 0 or _is_spectrogram(analysis, layer)

    candidates = list(filter(has_several_positions, features))
    if not candidates:
        candidates = list(filter(has_several_positions, layers))
    if not candidates:
        return None
    candidates = _preferring(candidates, lies_over_an_input)
    if not _axis_count(candidates[-1]):
        return candidates[-1]
    # Later layers may have pooled one of the input's axes away.
    return max(reversed(candidates), key=_axis_count)


def before_scores(analysis: Analysis, layers: list[Layer], output: str, units: int) -> list[Layer]:
    """Leaves out the class scores of an output at each position, and what is made from them."""
    earlier = _before_last_weights(analysis, layers, output, units)
    if earlier:
        return earlier
    # In a residual network every layer may be added to the output, so only that is left out.
    graph = analysis.traced.graph
    own = {output}
    while graph.node_of(output).op in kinds.PASSIVE:
        output = graph.data_inputs(graph.node_of(output))[0]
        own.add(output)
    return [layer for layer in layers if own.isdisjoint(layer.tensors)]


def before_pooled_scores(
    analysis: Analysis, layers: list[Layer], ending: Ending, output: str, units: int
) -> list[Layer]:
    """Leaves out the scores of a head that pools a probability from each position, if it can.

    Such a weakly supervised head has a score layer that saturates.
    """
    if ending.activation not in ("Sigmoid", "Softmax") or ending.is_direct:
        return layers
    axes = [axis for logits in ending.logits.values() for axis in analysis.layouts[logits].axes]
    for axis in axes:
        is_lost = any(factor.lost for factor in axis)
        if size_of(axis) > 1 and (sources_of(axis) or is_lost):
            return _before_last_weights(analysis, layers, output, units) or layers
    return layers


def parallel_branch(analysis: Analysis, layers: list[Layer], default: Layer) -> Layer | None:
    """Finds the end of a branch that the default layer's map leaves out.

    Such a branch neither feeds the default layer nor follows it.
    """
    graph = analysis.traced.graph
    in_line = graph.ancestors(default.tensors) | graph.descendants(default.tensors)
    for layer in reversed(layers):
        if layer.computes and producer(layer.tensors[0]) not in in_line:
            return layer
    return None


def _gradient_barriers(analysis: Analysis) -> set[str]:
    """Names the tensors that no gradient passes through."""
    graph = analysis.traced.graph
    barriers = set()
    for tensor, dtype in analysis.seen.dtypes.items():
        is_differentiable = dtype.is_floating or dtype.is_complex or dtype == tf.variant
        if not is_differentiable or graph.node_of(tensor).op in _BLOCK_GRADIENTS:
            barriers.add(tensor)
    return barriers


def _before_last_weights(
    analysis: Analysis, layers: list[Layer], output: str, units: int
) -> list[Layer]:
    """Lists the layers before the scores, or none if no features are among them.

    The scores reach back to the last weights on each path. A detector has a path for each scale.
    """
    graph = analysis.traced.graph
    scores: set[str] = set()
    pending = [output]
    while pending:
        tensor = pending.pop()
        if tensor in scores:
            continue
        scores.add(tensor)
        node = graph.node_of(tensor)
        if node.op not in kinds.WEIGHTED or _only_upsamples(analysis, node, units):
            pending += graph.data_inputs(node)
    earlier = [layer for layer in layers if scores.isdisjoint(layer.tensors)]
    if any(_computes_features(analysis, layer, output) for layer in earlier):
        return earlier
    return []


def _preferring(layers: list[Layer], is_better: Callable[[Layer], bool]) -> list[Layer]:
    """Returns the better layers, or all of them if none is better."""
    return [layer for layer in layers if is_better(layer)] or layers


def _computes_features(analysis: Analysis, layer: Layer, output: str) -> bool:
    is_input = analysis.layouts[layer.tensors[0]].is_input
    return layer.computes and not is_input and not _is_gate(analysis.traced.graph, layer, output)


def _is_gate(graph: Graph, layer: Layer, output: str) -> bool:
    """Whether a layer is one channel beside the main path, and so holds attention weights."""
    if not layer.grid or layer.grid.channels > 1:
        return False
    around_the_layer = graph.ancestors([output], stop=layer.tensors)
    on_both_paths = around_the_layer & graph.ancestors(layer.tensors)
    return any(producer(tensor) in on_both_paths for tensor in graph.inputs)


def _only_upsamples(analysis: Analysis, node: Node, units: int) -> bool:
    """Whether a node is a transposed convolution from class scores to class scores, as in FCN."""
    if node.op not in kinds.TRANSPOSED_CONVOLUTIONS:
        return False
    kernel_shape = analysis.seen.shapes[node.input[1]]
    return kernel_shape[-2:] == (units, units)


def _positions_reached(layer: Layer, reaches: dict[str, Reach], trial: Evaluator) -> int:
    """Counts the positions of a layer that reach the score, at the trial shapes."""
    assert layer.grid
    reach = reaches.get(layer.tensors[0], {})
    count = 1
    for factor in layer.grid.positions:
        if factor.source in reach:
            count *= int(trial.value(reach[factor.source]).sum())
        else:
            count *= factor.size
    return count


def _is_spectrogram(analysis: Analysis, layer: Layer) -> bool:
    """Whether a layer runs along a series' own time, and along an axis that the model made.

    Such features make a better default than the bare transform.
    """
    layout = analysis.layouts[layer.tensors[0]]
    if len(layout.axes) != 4 or len(layout.filtered_along) != 1:
        return False
    followed = [axis for axis in layout.axes[1:3] if sources_of(axis)]
    return len(followed) == 1 and len(followed[0]) == 1


def _axis_count(layer: Layer) -> int:
    """Counts the input's axes that a layer's positions run along."""
    return len(layer.grid.sources) if layer.grid else 0


def _without_gradient(analysis: Analysis, layers: list[Layer], logits: str) -> list[Layer]:
    """Runs the model on noise, and lists the layers whose positions got no gradient."""
    graph = analysis.traced.graph
    tensors = [tensor for layer in layers for tensor in layer.tensors]

    def largest_gradients(*inputs: tf.Tensor) -> list[tf.Tensor]:
        score, *activations = graph.replay(graph.input_feeds(inputs), [logits, *tensors])
        # The sine keeps the classes' gradients from cancelling, as a softmax's do.
        gradients = iter(tf.gradients(tf.sin(score), activations, unconnected_gradients="zero"))
        largest = []
        for layer in layers:
            assert layer.grid
            view = layer.grid.view([next(gradients) for _ in layer.tensors], batch=1)
            largest.append(tf.reduce_max(tf.abs(view)))
        return largest

    probe = [tf.constant(array) for array in analysis.probe(1)]
    function = tf.function(largest_gradients, autograph=False).get_concrete_function(*probe)
    magnitudes = function(*probe)
    return [layer for layer, magnitude in zip(layers, magnitudes, strict=True) if magnitude == 0]
