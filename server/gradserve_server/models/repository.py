"""Reads a model repository: DIR/NAME/VERSION/, with optional settings at either level."""

import contextlib
import os
from pathlib import Path
from typing import Any

from gradserve_server.errors import LoadError
from gradserve_server.settings import MODEL_NAME, ModelSettings, read_table, validate

SETTINGS_FILE = "settings.toml"
Stamp = frozenset[tuple[str, int, int, int]]
"""Changes whenever a file of a version, or one beside the versions, does."""


def scan(root: Path) -> dict[str, dict[int, tuple[Path, Stamp]]]:
    """Anything else, such as a hidden folder that a copy is still filling, is passed over."""
    found = {}
    for model in sorted(root.iterdir()):
        if MODEL_NAME.fullmatch(model.name) and model.is_dir():
            entries = sorted(model.iterdir())
            shared = _stamp([entry for entry in entries if entry.is_file()])
            found[model.name] = {
                int(entry.name): (entry, shared | _stamp(_files_under(entry)))
                for entry in entries
                if entry.name.isascii() and entry.name.isdigit() and 0 < int(entry.name) < 2**63 and entry.is_dir()
            }
    return found


def read_settings(folder: Path) -> ModelSettings:
    """A version's own keys replace its model's."""
    table: dict[str, Any] = {}
    for path in (folder.parent / SETTINGS_FILE, folder / SETTINGS_FILE):
        table |= _with_labels_anchored(read_table(path), path.parent) if path.exists() else {}
    return validate(ModelSettings, table if "source" in table else table | {"source": _only_model(folder)})


def _with_labels_anchored(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    outputs = table.get("outputs")
    for output in (table, *(outputs.values() if isinstance(outputs, dict) else ())):
        if isinstance(output, dict) and isinstance(labels := output.get("labels"), str) and labels != "imagenet":
            output["labels"] = str(folder.absolute() / labels)
    return table


def _only_model(folder: Path) -> str:
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    if {"saved_model.pb", "model.json", "config.json"} & set(names):
        return str(folder.absolute())
    models = [name for name in names if name.lower().endswith((".keras", ".h5", ".hdf5"))]
    if len(models) != 1:
        raise LoadError(f"{str(folder)!r} must hold one model, but has {models or 'none'}. Or name it with `source`.")
    return models[0]


def _files_under(folder: Path) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def _stamp(files: list[Path]) -> Stamp:
    stamps = set()
    for path in files:
        with contextlib.suppress(FileNotFoundError):  # Renamed or removed since it was listed.
            if not path.name.startswith("."):
                status = path.stat()
                stamps.add((str(path), status.st_size, status.st_mtime_ns, status.st_ino))
    return frozenset(stamps)
