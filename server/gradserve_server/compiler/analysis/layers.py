"""Lists a model's layers, and names them."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from gradserve_server.compiler.analysis.grids import Grid, grid_of
from gradserve_server.compiler.analysis.layouts import Layout
from gradserve_server.compiler.analysis.shapes import Observation
from gradserve_server.compiler.graph import kinds
from gradserve_server.compiler.graph.graph import producer
from gradserve_server.compiler.graph.traced import Call, Traced


@dataclass(frozen=True, eq=False)
class Layer:
    """One call of a layer, or its calls on all of the frames of one input."""

    name: str
    path: tuple[str, ...]
    tensors: tuple[str, ...]
    """One tensor, or one for each frame."""
    grid: Grid | None
    """None if it is not a feature map."""
    computes: bool
    """False for pooling, dropout, reshaping, and layers that hold other layers."""


class Layers:
    """A model's layers, from input to output."""

    def __init__(self, traced: Traced, seen: Observation, layouts: dict[str, Layout]) -> None:
        self._layouts = layouts
        frames = {layout.frame[0].source for layout in layouts.values() if layout.frame}
        self._frame_sources = {source for source in frames if source}
        self.positions = frozenset().union(*(layout.filtered_along for layout in layouts.values()))
        """The input axes that features are computed along anywhere in the model."""
        self.open_sources = frozenset(
            (place, axis)
            for place, spec in enumerate(traced.inputs.values())
            for axis, size in enumerate(spec.shape[1:])
            if size is None
        )

        layers = []
        for path, calls in _calls_by_path(traced, seen).items():
            layers += self._unnamed_layers(path, calls)
        order = {name: place for place, name in enumerate(traced.graph.nodes)}
        layers.sort(key=lambda layer: order[producer(layer.tensors[-1])])
        self.all = _named(layers)
        self.by_name = {layer.name: layer for layer in self.all}

    def _unnamed_layers(self, path: tuple[str, ...], calls: list[tuple[str, bool]]) -> list[Layer]:
        """One layer if the calls are the frames of one input. Otherwise each has its number."""
        tensors = tuple(tensor for tensor, _ in calls)
        grid = self._grid(tensors)
        if grid or len(calls) == 1:
            _, computes = calls[0]
            return [Layer("", path, tensors, grid, computes)]
        return [
            Layer(f":{number}", path, (tensor,), self._grid((tensor,)), computes)
            for number, (tensor, computes) in enumerate(calls)
        ]

    def _grid(self, tensors: tuple[str, ...]) -> Grid | None:
        layouts = [self._layouts[tensor] for tensor in tensors]
        positions = layouts[0].filtered_along or self.positions
        if not layouts[0].is_input:
            positions |= self._frame_sources
        return grid_of(layouts, positions, self.open_sources)


def _named(layers: list[Layer]) -> list[Layer]:
    """Gives each layer its own name or, where another has that too, its whole path."""
    uses = Counter(path[-1] for path in {layer.path for layer in layers})
    named = []
    for layer in layers:
        name = layer.path[-1]
        if uses[name] > 1:
            name = "/".join(layer.path)
        named.append(replace(layer, name=name + layer.name))
    return named


def _own_call(node: str) -> Call:
    return Call(node, node.rpartition("/")[2])


def _calls_by_path(
    traced: Traced, seen: Observation
) -> dict[tuple[str, ...], list[tuple[str, bool]]]:
    """Each call's output, and whether it computes features.

    An op outside any plain layer is a layer itself.
    """
    graph = traced.graph
    nodes = [
        name for name in graph.nodes if name in graph.data_nodes and f"{name}:0" in seen.dtypes
    ]
    nodes = [
        name
        for name in nodes
        if seen.dtypes[f"{name}:0"].is_floating and f"{name}:0" not in graph.inputs
    ]
    containers = {call for name in nodes for call in traced.calls[name][:-1]}
    outputs: dict[tuple[Call, ...], str] = {}
    computing = set()
    for name in nodes:
        chain = traced.calls[name]
        if graph.nodes[name].op not in kinds.PASSIVE:
            if not chain or chain[-1] in containers:
                chain = (*chain, _own_call(name))
            computing.add(chain)
        elif graph.nodes[name].op == "Identity" and chain:
            # A layer that holds others and ends in an op of its own lends that op its name.
            last = producer(graph.nodes[name].input[0])
            if outputs.pop((*chain, _own_call(last)), None):
                computing.add(chain)
        for depth in range(len(chain), 0, -1):
            outputs[chain[:depth]] = f"{name}:0"
    calls = defaultdict(list)
    for chain, tensor in outputs.items():
        calls[tuple(call.name for call in chain)].append((tensor, chain in computing))
    return calls
