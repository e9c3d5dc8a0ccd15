"""Finds what a model file would run, before anything loads it."""

from collections.abc import Iterable, Iterator
from typing import Any

from gradserve_server.compiler.graph.ops import Node
from gradserve_server.errors import LoadError, quote

_CODE_LAYERS = {"Lambda", "TFSMLayer", "TorchModuleWrapper", "JaxLayer", "FlaxLayer"}
# Checkpoint ops are in every SavedModel, and are not among these.
_HOST_OPS = {"EagerPyFunc", "MatchingFiles", "PyFunc", "PyFuncStateless", "ReadFile", "WriteFile"}
_ADVICE = (
    "If you trust where it came from, set `trust_code = true` for this model, or pass --trust-code."
)


def refuse_code_in_config(config: Any) -> None:
    """Raises LoadError if a Keras config has a layer that would run stored code."""
    for entry in _nested_dicts(config):
        class_name = entry.get("class_name")
        if not isinstance(class_name, str) or not _runs_code(class_name):
            continue
        layer = f"{class_name.strip('_')} layer"
        layer_config = entry.get("config")
        if isinstance(layer_config, dict):
            name = str(layer_config.get("name", ""))
            layer += f" {quote(name)}"
        raise LoadError(f"Its {layer} would run code stored in the file. {_ADVICE}")


def refuse_host_ops(nodes: Iterable[Node]) -> None:
    """Raises LoadError if one of the ops would run Python or touch files."""
    for node in nodes:
        if node.op in _HOST_OPS:
            raise LoadError(f"Its {node.op} op would run Python or touch files. {_ADVICE}")


def _runs_code(class_name: str) -> bool:
    without_package = class_name.rpartition(">")[2]  # A registered class is "package>Name".
    return without_package in _CODE_LAYERS or class_name == "__lambda__"


def _nested_dicts(value: Any) -> Iterator[dict[str, Any]]:
    """Yields every dict in parsed JSON, at any depth."""
    if isinstance(value, dict):
        yield value
        for item in value.values():
            yield from _nested_dicts(item)
    elif isinstance(value, list):
        for item in value:
            yield from _nested_dicts(item)
