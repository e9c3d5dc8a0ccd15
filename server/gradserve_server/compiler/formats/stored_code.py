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
    for table in _tables(config):
        kind, details = table.get("class_name"), table.get("config")
        if isinstance(kind, str) and (
            kind.rpartition(">")[2] in _CODE_LAYERS or kind == "__lambda__"
        ):
            name = f" {quote(str(details.get('name', '')))}" if isinstance(details, dict) else ""
            raise LoadError(
                f"Its {kind.strip('_')} layer{name} would run code stored in the file. {_ADVICE}"
            )


def refuse_host_ops(nodes: Iterable[Node]) -> None:
    for node in nodes:
        if node.op in _HOST_OPS:
            raise LoadError(f"Its {node.op} op would run Python or touch files. {_ADVICE}")


def _tables(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tables(item)
