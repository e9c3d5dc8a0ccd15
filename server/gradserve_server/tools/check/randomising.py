"""Runs a model's trained trunk into a head with random kernels (Adebayo et al. 2018)."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gradserve_server.compiler.analysis.layers import Layer
from gradserve_server.compiler.graph.graph import producer
from gradserve_server.engines.base import Halves, Program
from gradserve_server.request.model import Model
from gradserve_server.request.runner import Runner

# The ops that mix channels. A recurrent layer's kernels are operands of its loop.
_MIXING = ("Conv", "MatMul", "Einsum", "While")


class RandomHeads:
    """Only kernels are drawn, whether variables or frozen. Biases, variances and other constants keep their values."""

    def __init__(self, model: Model, layers: Sequence[Layer]) -> None:
        self._model, self._graph = model, model.analysis.traced.graph.with_constants_as_weights
        self._kernels = {layer: self._kernels_after(layer) for layer in layers}
        with tf.device(model.device):
            # Variables, so that a new draw needs no new trace.
            self._drawn = {
                name: tf.Variable(self._graph.weights[name], trainable=False)
                for name in set().union(*self._kernels.values())
            }

    def runner(self, layer: Layer, program: Program) -> Runner | None:
        """None if no kernel comes after the layer."""
        if not self._kernels[layer]:
            return None
        drawn = [self._drawn.get(name) for name in self._graph.weights]
        halves: Any = _Spliced(program.halves, drawn)
        return Runner(dataclasses.replace(program, halves=halves), self._model.analysis.probe)

    def draw(self, seed: Sequence[int]) -> None:
        """Each unit keeps its own scale, so that the normalisation after it neither explodes nor dies."""
        for place, (name, weight) in enumerate(self._graph.weights.items()):
            if name in self._drawn:
                trained = np.asarray(weight)
                scale = np.sqrt(np.mean(np.square(trained), axis=tuple(range(trained.ndim - 1))))
                noise = np.random.default_rng([*seed, place]).standard_normal(
                    trained.shape, np.float32
                )
                self._drawn[name].assign(scale * noise)

    def _kernels_after(self, layer: Layer) -> set[str]:
        graph = self._graph
        head = graph.descendants(layer.tensors) & graph.ancestors(
            [self._model.default_output.tensor]
        )
        mixing = [
            graph.nodes[name]
            for name in head
            if any(kind in graph.nodes[name].op for kind in _MIXING)
        ]
        data = {tensor for tensor in graph.consumers if producer(tensor) in graph.data_nodes}
        operands = graph.ancestors([tensor for node in mixing for tensor in node.input], stop=data)
        return {
            name
            for name in operands & graph.weights.keys()
            if graph.weights[name].dtype in (np.float32, np.float64)
            and math.prod(graph.weights[name].shape[:-1]) > 1
        }


class _Spliced:
    """`Halves` whose trunk keeps every trained weight, even one that it shares with the head."""

    def __init__(self, trained: Halves, drawn: list[tf.Variable | None]) -> None:
        self._trained, self._drawn, self.trunk = trained, drawn, trained.trunk

    def __getattr__(self, name: str) -> Any:
        """Called while the head is traced, so the variables are read in each run."""
        weights = [
            own if drawn is None else drawn if isinstance(own, tf.Variable) else drawn.read_value()
            for own, drawn in zip(self._trained.weights, self._drawn, strict=True)
        ]
        return getattr(self._trained.with_weights(weights), name)
