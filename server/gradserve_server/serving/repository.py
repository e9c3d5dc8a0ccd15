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
"""The folder and the stamp of each of a model's versions, by number."""

_VERSION_LIMIT = 2**63
# A folder that holds one of these is itself the model.
_MODEL_FOLDER_FILES = {"saved_model.pb", "model.json", "config.json"}
_MODEL_SUFFIXES = (".keras", ".h5", ".hdf5")


def scan(root: Path) -> dict[str, Versions | OSError]:
    """Returns each model's versions, or the error that kept its folder from being read.

    Hidden folders, such as a copy in progress, are passed over.
    """
    models: dict[str, Versions | OSError] = {}
    for folder in sorted(root.iterdir()):
        try:
            if MODEL_NAME.fullmatch(folder.name) and folder.is_dir():
                models[folder.name] = versions_in(folder)
        except OSError as error:
            models[folder.name] = error
    return models


def versions_in(model: Path) -> Versions:
    """Returns the versions in one model's folder."""
    entries = sorted(model.iterdir())
    shared_stamp = _stamp(_shared_files(model, entries))
    versions = {}
    for entry in entries:
        if _is_version_number(entry.name) and entry.is_dir():
            stamp = shared_stamp | _stamp(files_under(entry))
            versions[int(entry.name)] = (entry, stamp)
    return versions


def read_settings(folder: Path) -> ModelSettings:
    """Reads the settings of the version in `folder`. Its own keys replace its model's."""
    table: dict[str, Any] = {}
    for path in (folder.parent / SETTINGS_FILE, folder / SETTINGS_FILE):
        if path.is_file():
            file_table = read_table(path)
            _make_label_paths_absolute(file_table, path.parent)
            table |= file_table
    if "source" not in table:
        table["source"] = _only_model(folder)
    return validate(ModelSettings, table)


def _is_version_number(name: str) -> bool:
    return name.isascii() and name.isdigit() and 0 < int(name) < _VERSION_LIMIT


def _shared_files(model: Path, entries: list[Path]) -> list[Path]:
    """Picks out a model's settings file, and the files whose names appear in it."""
    settings_path = model / SETTINGS_FILE
    settings_text = b""
    if settings_path.is_file():
        settings_text = settings_path.read_bytes()
    shared = []
    for entry in entries:
        is_named = os.fsencode(entry.name) in settings_text
        if entry == settings_path or (is_named and entry.is_file()):
            shared.append(entry)
    return shared


def _make_label_paths_absolute(table: dict[str, Any], folder: Path) -> None:
    """Starts each path of labels from `folder`. The table has not been validated yet."""
    sections = [table]
    outputs = table.get("outputs")
    if isinstance(outputs, dict):
        sections += [output for output in outputs.values() if isinstance(output, dict)]
    for section in sections:
        labels = section.get("labels")
        if isinstance(labels, str) and labels != "imagenet":
            section["labels"] = str(folder.absolute() / labels)


def _only_model(folder: Path) -> str:
    """Returns the source of the one model in a version's folder."""
    names = sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    if _MODEL_FOLDER_FILES.intersection(names):
        return str(folder.absolute())
    models = [name for name in names if name.lower().endswith(_MODEL_SUFFIXES)]
    if len(models) != 1:
        raise LoadError(
            f"{str(folder)!r} must hold one model, but has {models or 'none'}. "
            "Or name it with `source`."
        )
    return models[0]


def files_under(folder: Path) -> list[Path]:
    """Lists a folder and the files at any depth that are not hidden. Links may form cycles."""
    files = [folder]
    visited = set()
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        visited.add(os.path.realpath(parent))
        subfolders[:] = [
            name for name in subfolders if os.path.realpath(Path(parent, name)) not in visited
        ]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return files


def _stamp(files: list[Path]) -> Stamp:
    return frozenset(_file_stamp(path) for path in files)


def _file_stamp(path: Path) -> tuple[object, ...]:
    try:
        status = path.stat()
    except OSError as error:
        return (path, error.errno)
    access = (path, status.st_mode, status.st_uid, status.st_gid)
    if path.is_dir():
        return access  # A folder's time also changes for hidden files, which do not count.
    return (*access, status.st_size, status.st_mtime_ns, status.st_ino)
