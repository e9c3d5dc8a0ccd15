"""Cuts the graph at a layer, and joins the head to the maths."""

import copy
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from gradserve import InvalidArgument
from gradserve_server.cam.methods import gradcam, rectify
from gradserve_server.compiler.analysis.analyse import Analysis
from gradserve_server.compiler.analysis.endings import on_logits
from gradserve_server.compiler.analysis.layers import Layer
from gradserve_server.compiler.analysis.lookups import replay_guarded
from gradserve_server.compiler.analysis.masks import find_masks, unmasked
from gradserve_server.compiler.analysis.outputs import Output
from gradserve_server.compiler.graph.flattening import CUSTOM_GRADIENT
from gradserve_server.compiler.graph.graph import Graph, producer
from gradserve_server.compiler.graph.ops import Node, shape_of
from gradserve_server.compiler.scores import Question, Selection
from gradserve_server.engines.base import Cut, Program
from gradserve_server.errors import cause


def cut(model: str, analysis: Analysis, output: Output, layer: Layer, device: str) -> Program:
    assert layer.grid
    graph = analysis.traced.graph
    halves = _Halves(model, analysis, output, layer)
    batch = 1 if analysis.seen.batch == 1 else None
    tensors = (graph.inputs, graph.outputs, halves.cut, layer.tensors, [output.tensor])
    where = (
        [graph.places(some) for some in tensors],
        layer.grid,
        output.class_axis,
        output.scoring,
    )
    return Program(
        model=model,
        key=repr((graph.digest, where)),
        trunk_key=repr((graph.digest, graph.places(graph.inputs), graph.places(halves.cut))),
        structure=repr((graph.with_constants_as_weights.structure_digest, where)),
        device=device,
        inputs=[
            tf.TensorSpec([batch, *spec.shape[1:]], spec.dtype)
            for spec in analysis.traced.inputs.values()
        ],
        mask=tf.TensorSpec([None] * (1 + len(mask_shape(output.shape, output)))),
        channels=layer.grid.channels,
        head_growth=_head_growth(analysis, layer, halves.cut),
        halves=halves,
    )


def mask_shape(shape: Sequence[int | None], output: Output) -> tuple[int | None, ...]:
    return tuple(size for axis, size in enumerate(shape) if axis != output.class_axis)


class _Halves:
    def __init__(self, model: str, analysis: Analysis, output: Output, layer: Layer) -> None:
        assert layer.grid
        self._graph = graph = analysis.traced.graph
        self._output, self._layer, self._grid = output, layer, layer.grid
        self._lookups = analysis.guarded_lookups
        self._refusal = f"Layer {layer.name!r} of model {model!r} cannot be explained"
        downstream = graph.descendants(layer.tensors)
        for name in downstream & graph.ancestors([output.tensor]):
            if CUSTOM_GRADIENT in (node := graph.nodes[name]).attr and not _is_swish(graph, node):
                raise InvalidArgument(
                    f"{self._refusal}: a tf.custom_gradient comes after it. Choose a later layer."
                )
        self._logits = output.ending.after(graph, layer.tensors)
        self._masks = find_masks(
            analysis, layer, _side_inputs(analysis, layer, downstream, [output.tensor])
        )
        side_inputs = _side_inputs(analysis, layer, downstream, graph.outputs)
        self.cut = list(
            dict.fromkeys([*layer.tensors, *side_inputs, *(mask.tensor for mask in self._masks)])
        )

    @property
    def weights(self) -> list[Any]:
        return list(self._graph.with_constants_as_weights.weights.values())

    def with_weights(self, weights: Sequence[Any]) -> "_Halves":
        graph, other = self._graph.with_constants_as_weights, copy.copy(self)
        other._graph = dataclasses.replace(
            graph, weights=dict(zip(graph.weights, weights, strict=True))
        )
        return other

    def trunk(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return replay_guarded(self._graph, self._lookups, inputs, self.cut)

    def head(
        self,
        cut: Cut,
        questions: tf.Tensor,
        mask: tf.Tensor | None = None,
        vector: tf.Tensor | None = None,
    ) -> list[tf.Tensor]:
        asked, batch = Question(*tf.unstack(questions, axis=1)), shape_of(questions)[0]
        stray_ids = tf.unstack(cut[-1], len(self._lookups)) if self._lookups else []
        cut = [tf.identity(tensor) for tensor in cut[: len(self.cut)]]
        outputs, logits, explained = self._predict(cut, batch)
        chosen = self._select(logits, explained, asked, mask, vector)
        seeds = [
            chosen.seed * tf.reshape(weight, [-1, 1, 1])
            for weight in (asked.logit_weight, asked.output_weight)
        ]
        activations = cut[: len(self._layer.tensors)]
        try:
            gradients = tf.gradients([logits, explained], activations, seeds)
        except LookupError as error:
            raise InvalidArgument(f"{self._refusal}: {cause(error)}") from None
        if any(gradient is None for gradient in gradients):
            raise InvalidArgument(f"{self._refusal}: no gradient reaches it.")

        views = [self._grid.view(tensors, batch) for tensors in (activations, gradients)]
        flat = [tf.reshape(view, [batch, -1, self._grid.channels]) for view in views]
        has_gradient = tf.cast(tf.reduce_max(tf.abs(flat[1]), axis=2) > 0, tf.float32)
        reached = tf.ones([batch, 1])
        for steps in self._masks:
            reached *= unmasked(steps, cut[self.cut.index(steps.tensor)], has_gradient, batch)
        maps = rectify(gradcam(*flat) * reached, tf.reshape(asked.normalize, [-1, 1]))
        maps = tf.reshape(maps, shape_of(views[0])[:-1])
        # A saturated output has no gradient either, but that is what was asked for.
        is_asked = tf.cast(tf.reduce_max(tf.abs(seeds[0]), axis=[1, 2]) > 0, tf.float32)
        no_gradient = is_asked * (1 - tf.reduce_max(has_gradient, axis=1))
        summary = [
            chosen.target,
            chosen.score,
            no_gradient,
            *(tf.fill([batch], stray) for stray in stray_ids),
        ]
        return [maps, tf.stack(summary, axis=1), chosen.ranking, *outputs, reached, *flat]

    def ablated(
        self, cut: Cut, question: tf.Tensor, mask: tf.Tensor, vector: tf.Tensor, dropped: tf.Tensor
    ) -> tf.Tensor:
        asked, rows = Question(*tf.unstack(question, axis=1)), tf.shape(dropped)[0]
        cut = cut[: len(self.cut)]
        chosen = self._select(*self._predict(cut, 1)[1:], asked, mask, vector)
        repeated = [_repeated(tensor, rows) for tensor in cut]
        activations, others = (
            repeated[: len(self._layer.tensors)],
            repeated[len(self._layer.tensors) :],
        )
        view = self._grid.view(activations, rows)
        in_view = tf.reshape(dropped, [rows, *[1] * len(self._grid.positions), self._grid.channels])
        # The view only moves values about, so its gradient moves them back to the layer's own layout.
        zeroed = tf.gradients(view, activations, tf.broadcast_to(in_view, tf.shape(view)))
        kept = [tensor - tensor * where for tensor, where in zip(activations, zeroed, strict=True)]
        return self._output.scoring.value(
            *self._predict([*kept, *others], rows)[1:], asked, chosen, vector
        )

    def _predict(
        self, cut: Cut, batch: tf.Tensor | int
    ) -> tuple[list[tf.Tensor], tf.Tensor, tf.Tensor]:
        """Returns the model's outputs, and then by position the logits and the values of the one explained."""
        outputs, explained, logits = self._forward(dict(zip(self.cut, cut, strict=True)))
        explained = self._by_position(explained, batch)
        return outputs, explained if logits is None else self._by_position(logits, batch), explained

    def _select(
        self,
        logits: tf.Tensor,
        explained: tf.Tensor,
        asked: Question,
        mask: tf.Tensor | None,
        vector: tf.Tensor | None,
    ) -> Selection:
        if mask is not None and self._output.scoring.dense:
            mask = tf.reshape(mask, [tf.shape(mask)[0], -1, 1])
        return self._output.scoring.select(logits, explained, asked, mask, vector)

    def _forward(
        self, feeds: dict[str, tf.Tensor]
    ) -> tuple[list[tf.Tensor], tf.Tensor, tf.Tensor | None]:
        """Returns the model's outputs, the explained one, and that as it would be without its last activations."""
        graph, explained = self._graph, self._output.tensor
        after_logits = graph.descendants(self._logits)
        tail = {node.name: node for node in self._output.ending.tail if node.name in after_logits}
        operands = [
            tensor
            for node in tail.values()
            for tensor in node.input
            if producer(tensor) not in tail
        ]
        fetches = [*graph.outputs, explained, *self._logits.values(), *operands]
        values = dict(zip(fetches, graph.replay(feeds, fetches), strict=True))
        outputs = [values[tensor] for tensor in graph.outputs]
        if not self._logits:
            return outputs, values[explained], None
        bypass = {tensor: values[tensor] for tensor in operands}
        bypass |= {result: values[logits] for result, logits in self._logits.items()}
        (logits,) = graph.replay(bypass, [explained], functools.partial(on_logits, graph))
        return outputs, values[explained], logits

    def _by_position(self, output: tf.Tensor, batch: tf.Tensor | int) -> tf.Tensor:
        """Returns (batch, position, unit)."""
        rank, class_axis = 1 + len(self._output.shape), 1 + self._output.class_axis
        if class_axis < rank - 1:
            output = tf.transpose(
                output, [*range(class_axis), *range(class_axis + 1, rank), class_axis]
            )
        return tf.reshape(tf.cast(output, tf.float32), [batch, -1, self._output.scoring.units])


def _repeated(tensor: tf.Tensor, times: tf.Tensor) -> tf.Tensor:
    return tf.tile(tensor, [times, *[1] * (rank - 1)]) if (rank := tensor.shape.rank) else tensor


def _head_growth(analysis: Analysis, layer: Layer, cut: list[str]) -> float:
    downstream = analysis.traced.graph.descendants(layer.tensors)
    sizes = {tensor: math.prod(shape) for tensor, shape in analysis.seen.shapes.items()}
    computed = sum(size for tensor, size in sizes.items() if producer(tensor) in downstream)
    return computed / sum(sizes.get(tensor, 1) for tensor in cut)


def _side_inputs(
    analysis: Analysis, layer: Layer, downstream: set[str], outputs: list[str]
) -> list[str]:
    """What `outputs` read from the trunk beside the layer: skip connections, other inputs, other outputs."""
    graph = analysis.traced.graph
    found: dict[str, None] = {}
    visited = set(layer.tensors)
    pending = list(reversed(outputs))
    dependent = graph.descendants(graph.inputs) | set(map(producer, graph.inputs))
    while pending:
        if (tensor := pending.pop()) in visited or (name := producer(tensor)) not in dependent:
            continue
        visited.add(tensor)
        # A recurrent layer's list of steps cannot leave a function, so the head makes it again.
        if name in downstream or analysis.seen.dtypes[tensor] == tf.variant:
            pending += graph.nodes[name].input
        else:
            found[tensor] = None
    return list(found)


def _is_swish(graph: Graph, node: Node) -> bool:
    """TensorFlow's swish has a custom gradient only to save memory: differentiating its ops gives the same."""
    product = graph.nodes[producer(node.input[0])]
    return product.op == "Mul" and any(
        graph.nodes[producer(one)].op == "Sigmoid" for one in product.input
    )
