"""Reads a model repository: DIR/NAME/VERSION/, with optional settings at either level."""

import os
from pathlib import Path
from typing import Any

from gradserve_server.errors import LoadError
from gradserve_server.settings import MODEL_NAME, ModelSettings, read_table, validate

SETTINGS_FILE = "settings.toml"
Stamp = frozenset[tuple[object, ...]]
"""Changes whenever a version's files do, or its model's settings, or a file that those name."""
Versions = dict[int, tuple[Path, Stamp]]


def scan(root: Path) -> dict[str, Versions | OSError]:
    """A folder that cannot be read costs that model alone. Hidden ones, such as a copy in progress, are passed over."""
    found: dict[str, Versions | OSError] = {}
    for model in sorted(root.iterdir()):
        try:
            if MODEL_NAME.fullmatch(model.name) and model.is_dir():
                found[model.name] = versions_in(model)
        except OSError as error:
            found[model.name] = error
    return found


def versions_in(model: Path) -> Versions:
    entries, settings = sorted(model.iterdir()), model / SETTINGS_FILE
    named = settings.read_bytes() if settings.is_file() else b""
    shared = _stamp(
        [
            one
            for one in entries
            if one == settings or (os.fsencode(one.name) in named and one.is_file())
        ]
    )
    return {
        int(entry.name): (entry, shared | _stamp(_files_under(entry)))
        for entry in entries
        if entry.name.isascii()
        and entry.name.isdigit()
        and 0 < int(entry.name) < 2**63
        and entry.is_dir()
    }


def read_settings(folder: Path) -> ModelSettings:
    """A version's own keys replace its model's."""
    table: dict[str, Any] = {}
    for path in (folder.parent / SETTINGS_FILE, folder / SETTINGS_FILE):
        table |= _with_labels_anchored(read_table(path), path.parent) if path.is_file() else {}
    return validate(
        ModelSettings, table if "source" in table else table | {"source": _only_model(folder)}
    )


def _with_labels_anchored(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    outputs = table.get("outputs")
    for output in (table, *(outputs.values() if isinstance(outputs, dict) else ())):
        if (
            isinstance(output, dict)
            and isinstance(labels := output.get("labels"), str)
            and labels != "imagenet"
        ):
            output["labels"] = str(folder.absolute() / labels)
    return table


def _only_model(folder: Path) -> str:
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    if {"saved_model.pb", "model.json", "config.json"} & set(names):
        return str(folder.absolute())
    models = [name for name in names if name.lower().endswith((".keras", ".h5", ".hdf5"))]
    if len(models) != 1:
        raise LoadError(
            f"{str(folder)!r} must hold one model, but has {models or 'none'}. Or name it with `source`."
        )
    return models[0]


def _files_under(folder: Path) -> list[Path]:
    files, visited = [folder], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        visited.add(os.path.realpath(parent))
        folders[:] = [
            name for name in folders if os.path.realpath(Path(parent, name)) not in visited
        ]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return files


def _stamp(files: list[Path]) -> Stamp:
    stamps: set[tuple[object, ...]] = set()
    for path in files:
        try:
            status = path.stat()
        except OSError as error:
            stamps.add((path, error.errno))
        else:  # A folder's time also changes for hidden files, which do not count.
            content = () if path.is_dir() else (status.st_size, status.st_mtime_ns, status.st_ino)
            stamps.add((path, status.st_mode, status.st_uid, status.st_gid, *content))
    return frozenset(stamps)
