"""Traces any model into one flat graph, and says which layer each op belongs to."""

import functools
import itertools
import re
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from gradserve_server.compiler.graph.conditionals import settle_conditionals
from gradserve_server.compiler.graph.flattening import flatten
from gradserve_server.compiler.graph.graph import Graph
from gradserve_server.compiler.graph.ops import shape_of
from gradserve_server.errors import LoadError, cause
from gradserve_server.settings import InputSettings

_MARKER = re.compile(r"gradserve(\d+)call(_\d+)?")
_CALL_OP = re.compile(r"(Stateful)?PartitionedCall(_\d+)?")


class Call(NamedTuple):
    """One call of a layer."""

    scope: str
    """The start of the names of its ops."""
    name: str


@dataclass(frozen=True)
class Traced:
    graph: Graph
    inputs: dict[str, tf.TensorSpec]
    output_names: list[str]
    calls: dict[str, tuple[Call, ...]]
    """For each node, the layers that were running when it was made, outermost first."""
    name: str
    fixed_batch: int
    """The batch size that the model declares, or 0."""
    eager: list[Callable[..., list[tf.Tensor]]]
    """The model itself, to check the graph against. Emptied after loading, to free it."""


def trace(model: Any, declared: Mapping[str, InputSettings], device: str) -> Traced:
    if hasattr(model, "layers") and callable(getattr(model, "call", None)):
        return _trace_keras(model, declared, device)
    if signatures := getattr(model, "signatures", None):
        return _trace_saved_model(model, signatures, device)
    raise LoadError(
        f"It is a {type(model).__name__}, not a Keras model or a SavedModel with a signature."
    )


def _trace_keras(model: Any, declared: Mapping[str, InputSettings], device: str) -> Traced:
    declared_inputs, structures = _keras_inputs(model, declared)

    def call_with(structure: Any, *tensors: tf.Tensor) -> Any:
        return model(tf.nest.map_structure(lambda place: tensors[place], structure), training=False)

    layers = list({id(layer): layer for layer in _sublayers(model)}.values())
    with _marked(layers):
        calls_to_try = [functools.partial(call_with, structure) for structure in structures]
        graph, inputs, names, eager = _trace(model, calls_to_try, declared_inputs, device)
    if names == _numbered("output", len(names)) and len(
        getattr(model, "output_names", None) or ()
    ) == len(names):
        names = list(model.output_names) if len(set(model.output_names)) == len(names) else names

    def calls(node: str) -> tuple[Call, ...]:
        markers = _MARKER.finditer(node)
        return tuple(Call(node[: marker.end()], layers[int(marker[1])].name) for marker in markers)

    return Traced(
        graph,
        inputs,
        names,
        {node: calls(node) for node in graph.nodes},
        model.name,
        _batch(declared_inputs),
        [eager],
    )


def _trace_saved_model(model: Any, signatures: Mapping[str, Any], device: str) -> Traced:
    if "serving_default" not in signatures and len(signatures) > 1:
        raise LoadError(
            f"It has the signatures {sorted(signatures)}, and none is called 'serving_default'."
        )
    signature = signatures.get("serving_default") or next(iter(signatures.values()))
    specs = dict(sorted(signature.structured_input_signature[1].items()))
    call = [lambda *tensors: signature(**dict(zip(specs, tensors, strict=True)))]
    graph, inputs, names, _ = _trace(model, call, specs, device)
    # Keras 3 opens each layer's scope twice, so that its ops land under "name_1".
    suffix = r"_\d+$" if hasattr(model, "_all_variables") else "$"
    return Traced(graph, inputs, names, _calls_from_scopes(graph, suffix), "", _batch(specs), [])


def _batch(inputs: dict[str, tf.TensorSpec]) -> int:
    return next(iter(inputs.values())).shape[0] or 0


def _trace(
    model: Any, calls: Sequence[Callable[..., Any]], inputs: dict[str, tf.TensorSpec], device: str
) -> tuple[Graph, dict[str, tf.TensorSpec], list[str], Callable[..., list[tf.Tensor]]]:
    """Uses the first of `calls` that works, and returns it with its outputs flattened."""
    names: list[str] = []

    def flat_call(call: Callable[..., Any], *tensors: tf.Tensor) -> list[tf.Tensor]:
        outputs = _named(call(*tensors), "output")
        names[:] = outputs
        return list(outputs.values())

    for name, spec in inputs.items():
        if not spec.shape.rank or not (
            spec.dtype.is_floating or spec.dtype.is_integer or spec.dtype.is_bool
        ):
            raise LoadError(
                f"Its input {name!r} is {spec.dtype.name} of shape {spec.shape}, not a batch of numbers."
            )
    failure = None
    # Some hand-written `call`s branch on a tensor, which takes the slower AutoGraph, or need the batch size.
    for batch, autograph, call in itertools.product((None, 1), (False, True), calls):
        specs = {
            name: tf.TensorSpec([batch, *spec.shape[1:]], spec.dtype)
            for name, spec in inputs.items()
        }
        try:
            function = tf.function(
                flat := functools.partial(flat_call, call), autograph=autograph
            ).get_concrete_function(*specs.values())
        except Exception as error:
            failure = failure or error
            continue
        specs = {
            name: tf.TensorSpec(spec.shape, _raised(spec.dtype)) for name, spec in specs.items()
        }
        graph = settle_conditionals(flatten(function, device), list(specs.values()))
        has_tables = any(weight.dtype == tf.resource for weight in graph.weights.values())
        if has_tables or any("PyFunc" in node.op for node in graph.nodes.values()):
            weakref.finalize(
                graph, [model, function].clear
            )  # Tables and callbacks die with what made them.
        return graph, specs, names, flat
    assert failure is not None
    raise LoadError(f"It cannot be traced by tf.function: {cause(failure)}") from failure


def _raised(dtype: tf.DType) -> tf.DType:
    return tf.float32 if dtype in (tf.float16, tf.bfloat16) else dtype


def _keras_inputs(
    model: Any, declared: Mapping[str, InputSettings]
) -> tuple[dict[str, tf.TensorSpec], list[Any]]:
    """Returns the inputs by name, and the forms that the model's argument may have, with each input's place in it."""
    if declared:
        specs = {
            name: tf.TensorSpec(
                [None, *(None if size == -1 else size for size in one.shape)], one.dtype
            )
            for name, one in declared.items()
        }
        places = {name: place for place, name in enumerate(specs)}
        return specs, [0, places] if len(specs) == 1 else [places, list(places.values())]
    if getattr(model, "inputs", None):
        nest = model.inputs[0] if len(model.inputs) == 1 else model.inputs
        nest = getattr(model, "input", nest)
    elif hasattr(model, "save_spec") and (recorded := model.save_spec()):
        nest = recorded[0][0]
    elif shapes := (model.get_build_config() or {}).get("input_shape"):
        nest = _specs_from_shapes(shapes)
    else:
        raise LoadError(
            "It does not record its input's shape. Call it once on a batch, or declare "
            "`inputs = { image = { shape = [224, 224, 3] } }`."
        )
    named = _named(nest, "input")
    if not isinstance(nest, Mapping):
        own = [str(getattr(one, "name", None) or "").partition(":")[0] for one in named.values()]
        named = (
            dict(zip(own, named.values(), strict=True))
            if all(own) and len(set(own)) == len(own)
            else named
        )
    by_identity = {id(one): place for place, one in enumerate(named.values())}
    specs = {name: tf.TensorSpec(one.shape, one.dtype) for name, one in named.items()}
    return specs, [tf.nest.map_structure(lambda one: by_identity[id(one)], nest)]


def _specs_from_shapes(shapes: Any) -> Any:
    if isinstance(shapes, Mapping):
        return {name: _specs_from_shapes(shape) for name, shape in shapes.items()}
    if isinstance(shapes[0], int | None):
        return tf.TensorSpec(shapes)
    return [_specs_from_shapes(shape) for shape in shapes]


def _named(nest: Any, stem: str) -> dict[str, Any]:
    """Flattens tensors, keeping a dict's own names and order."""
    if isinstance(nest, Mapping):
        return {
            name: one for key, part in nest.items() for name, one in _named(part, str(key)).items()
        }
    flat = [one for one in tf.nest.flatten(nest) if one is not None]
    return dict(zip(_numbered(stem, len(flat)), flat, strict=True))


def _numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{place}" for place in range(count)]


def _sublayers(parent: Any) -> Iterator[Any]:
    """Every layer at any depth, less the private parts of Keras's own, such as attention's projections."""
    for layer in parent._flatten_layers(include_self=False, recursive=False):
        if not _is_built_in(parent) or not _is_built_in(layer):
            yield layer
        yield from _sublayers(layer)


def _is_built_in(layer: Any) -> bool:
    return type(layer).__module__.startswith(("keras.src.layers.", "tf_keras.src.layers."))


@contextmanager
def _marked(layers: list[Any]) -> Iterator[None]:
    """While open, each layer makes its ops under a scope of its own, and ends in a tensor of its own."""

    def marking(call: Callable[..., Any], place: int) -> Callable[..., Any]:
        @functools.wraps(call)
        def marked_call(*args: Any, **kwargs: Any) -> Any:
            with tf.name_scope(f"gradserve{place}call"):
                result = call(*args, **kwargs)
                parts = tf.nest.flatten(result)
                if (
                    not parts
                    or not isinstance(first := parts[0], tf.Tensor)
                    or not first.dtype.is_floating
                ):
                    return result
                parts[0] = tf.identity(first)
                if hasattr(first, "_keras_mask"):
                    parts[0]._keras_mask = first._keras_mask
                return tf.nest.pack_sequence_as(result, parts)

        return marked_call

    # Written to __dict__, since Keras tracks and restricts what is assigned to a layer.
    originals = [vars(layer).get("call") for layer in layers]
    try:
        for place, layer in enumerate(layers):
            vars(layer)["call"] = marking(_repaired_call(layer), place)
        yield
    finally:
        for layer, original in zip(layers, originals, strict=True):
            vars(layer).pop("call", None)
            if original is not None:
                vars(layer)["call"] = original


def _repaired_call(layer: Any) -> Callable[..., Any]:
    """Given any number of frames under tf.function, Keras 3's TimeDistributed runs one for each sample instead."""
    call = layer.call
    if not isinstance(layer, keras.layers.TimeDistributed):
        return call

    def frames_as_samples(
        inputs: tf.Tensor, training: bool | None = None, mask: tf.Tensor | None = None
    ) -> tf.Tensor:
        if inputs.shape[1] is not None:
            return call(inputs, training=training, mask=mask)
        frames = tf.reshape(inputs, [-1, 1, *shape_of(inputs)[2:]])
        mask = None if mask is None else tf.reshape(mask, [-1, 1, *shape_of(mask)[2:]])
        outputs = call(frames, training=training, mask=mask)
        return tf.reshape(outputs, [*shape_of(inputs)[:2], *shape_of(outputs)[2:]])

    return frames_as_samples


def _calls_from_scopes(graph: Graph, suffix: str) -> dict[str, tuple[Call, ...]]:
    """A SavedModel has no layers, but its ops keep the name scopes that the layers opened."""
    chains = {}
    children = defaultdict(set)
    for node in graph.data_nodes:
        parts = node.split("/")[:-1]
        chain = chains[node] = [
            Call("/".join(parts[: depth + 1]), re.sub(suffix, "", part))
            for depth, part in enumerate(parts)
            if not _CALL_OP.fullmatch(part)
        ]
        for parent, child in itertools.pairwise(chain):
            children[parent].add(child)

    def layers_only(chain: list[Call]) -> tuple[Call, ...]:
        # A lone scope inside a layer, such as "batchnorm", is that layer's own working.
        is_inner = len(chain) > 2 and len(children[chain[-2]]) == 1
        return tuple(chain[:-1] if is_inner else chain)

    return {node: layers_only(chains.get(node, [])) for node in graph.nodes}
