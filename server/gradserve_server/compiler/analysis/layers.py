"""Lists a model's feature maps, names them, and finds one by name."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from gradserve import InvalidArgument
from gradserve_server.compiler.analysis.grids import Grid, grid_of
from gradserve_server.compiler.analysis.layouts import Layout
from gradserve_server.compiler.analysis.shapes import Observation
from gradserve_server.compiler.graph import kinds
from gradserve_server.compiler.graph.graph import producer
from gradserve_server.compiler.graph.tracing import Call, Traced
from gradserve_server.errors import quote, suggest


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    path: tuple[str, ...]
    tensors: tuple[str, ...]
    """One tensor, or one for each frame."""
    grid: Grid | None
    """None if it is not a feature map."""
    computes: bool
    """False for pooling, dropout, reshaping, and layers that hold other layers."""


class Layers:
    def __init__(self, traced: Traced, seen: Observation, layouts: dict[str, Layout]) -> None:
        self._model_name = traced.name
        frames = {layout.frame[0].source for layout in layouts.values() if layout.frame}
        self.positions = frozenset().union(*(layout.filtered_along for layout in layouts.values()))
        """The input axes that features are computed along anywhere in the model."""
        self.open_sources = frozenset(
            (place, axis)
            for place, spec in enumerate(traced.inputs.values())
            for axis, size in enumerate(spec.shape[1:])
            if size is None
        )

        def grid(*tensors: str) -> Grid | None:
            own = [layouts[tensor] for tensor in tensors]
            stacked = {source for source in frames if source and not own[0].is_input}
            return grid_of(
                own, (own[0].filtered_along or self.positions) | stacked, self.open_sources
            )

        layers = []
        for path, calls in _calls_by_path(traced, seen).items():
            tensors = tuple(tensor for tensor, _ in calls)
            if len(calls) == 1 or grid(*tensors):
                layers.append(Layer("", path, tensors, grid(*tensors), calls[0][1]))
            else:
                layers += [
                    Layer(f":{at}", path, (one,), grid(one), own)
                    for at, (one, own) in enumerate(calls)
                ]

        uses = Counter(path[-1] for path in {layer.path for layer in layers})
        order = {name: place for place, name in enumerate(traced.graph.nodes)}
        self.all = [
            replace(
                layer,
                name=("/".join(layer.path) if uses[layer.path[-1]] > 1 else layer.path[-1])
                + layer.name,
            )
            for layer in sorted(layers, key=lambda layer: order[producer(layer.tensors[-1])])
        ]
        self._by_name = {layer.name: layer for layer in self.all}

    def find(self, model: str, name: str) -> Layer:
        """Takes a listed name, or the end of a layer's path."""
        if (layer := self._by_name.get(name)) is None:
            layer = self._search(model, name)
        if layer.grid is None:
            raise InvalidArgument(
                f"Layer {quote(name)} of model {model!r} is not a feature map with more than one position. "
                "GetModel lists those that are."
            )
        return layer

    def _search(self, model: str, name: str) -> Layer:
        matches = [
            layer
            for layer in self.all
            if any(full.endswith(f"/{name}") for full in self._full_names(layer))
        ]
        if len(matches) > 1:
            listed = ", ".join(repr(layer.name) for layer in matches[:12]) + (
                ", ..." if len(matches) > 12 else ""
            )
            raise InvalidArgument(
                f"Layer {quote(name)} occurs {len(matches)} times in model {model!r}. Say which: {listed}."
            )
        if not matches:
            closest = suggest(name, (layer.name for layer in self.all if layer.grid))
            raise InvalidArgument(
                f"Model {model!r} has no layer {quote(name)}. {closest} GetModel lists them all."
            )
        return matches[0]

    def _full_names(self, layer: Layer) -> tuple[str, str]:
        path = "/".join(("", self._model_name, *layer.path))
        return path, path + layer.name.rpartition(layer.path[-1])[2]


def _own_call(node: str) -> Call:
    return Call(node, node.rpartition("/")[2])


def _calls_by_path(
    traced: Traced, seen: Observation
) -> dict[tuple[str, ...], list[tuple[str, bool]]]:
    """Each call's output, and whether it computes features. An op outside any plain layer is a layer itself."""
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
