"""Runs a model's trained trunk into a head with random kernels (Adebayo et al. 2018)."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradserve_server.compiler.analysis.layers import Layer
from gradserve_server.compiler.graph.graph import producer
from gradserve_server.description import Route
from gradserve_server.engines.program import Halves
from gradserve_server.engines.reference import PlainGraph
from gradserve_server.processes.residents import Local
from gradserve_server.request.runner import Runner
from gradserve_server.serving.in_process import InProcessModel

# The ops that mix channels. A recurrent layer's kernels are operands of its loop.
_MIXING = ("Conv", "MatMul", "Einsum", "While")


class RandomHeads:
    """Random kernels for all that comes after some layers, whether variables or frozen.

    Biases, variances and other constants keep their values.
    """

    def __init__(self, model: InProcessModel, layers: Sequence[Layer]) -> None:
        self._model = model
        self._output = model.traced.outputs[model.description.default_output.name]
        self._graph = model.traced.analysis.traced.graph.with_constants_as_weights
        self._kernels = {layer: self._kernels_after(layer) for layer in layers}
        with tf.device(model.description.device):
            # Variables, so that a new draw needs no new trace.
            self._drawn = {
                name: tf.Variable(self._graph.weights[name], trainable=False)
                for name in set().union(*self._kernels.values())
            }

    def runner(self, layer: Layer) -> Runner | None:
        """None if no kernel comes after the layer."""
        if not self._kernels[layer]:
            return None
        program = self._model.traced.route(Route(self._output.name, layer.name)).program
        drawn = [self._drawn.get(name) for name in self._graph.weights]
        halves: Any = _Spliced(program.halves, drawn)
        plain = PlainGraph(dataclasses.replace(program, halves=halves))
        return Runner(self._model.name, Local(plain), builds={})

    def draw(self, seed: Sequence[int]) -> None:
        """Each unit keeps its scale, so that a normalisation after it neither explodes nor dies."""
        for place, (name, weight) in enumerate(self._graph.weights.items()):
            if name not in self._drawn:
                continue
            trained = np.asarray(weight)
            scale = np.sqrt(np.mean(np.square(trained), axis=tuple(range(trained.ndim - 1))))
            random = np.random.default_rng([*seed, place])
            self._drawn[name].assign(scale * random.standard_normal(trained.shape, np.float32))

    def _kernels_after(self, layer: Layer) -> set[str]:
        graph = self._graph
        head = graph.descendants(layer.tensors) & graph.ancestors([self._output.tensor])
        mixed = []
        for name in head:
            node = graph.nodes[name]
            if any(kind in node.op for kind in _MIXING):
                mixed += node.input
        data = {tensor for tensor in graph.consumers if producer(tensor) in graph.data_nodes}
        weights = graph.ancestors(mixed, stop=data) & graph.weights.keys()
        return {name for name in weights if _is_kernel(graph.weights[name])}


def _is_kernel(weight: Any) -> bool:
    return weight.dtype in (np.float32, np.float64) and math.prod(weight.shape[:-1]) > 1


class _Spliced:
    """`Halves` whose trunk keeps every trained weight, even one that it shares with the head."""

    def __init__(self, trained: Halves, drawn: list[tf.Variable | None]) -> None:
        self._trained = trained
        self._drawn = drawn
        self.trunk = trained.trunk

    def __getattr__(self, name: str) -> Any:
        """This is called while the head is traced, so the variables are read in each run."""
        weights = []
        for trained, drawn in zip(self._trained.weights, self._drawn, strict=True):
            if drawn is None:
                weights.append(trained)
            elif isinstance(trained, tf.Variable):
                weights.append(drawn)
            else:
                weights.append(drawn.read_value())
        return getattr(self._trained.with_weights(weights), name)
