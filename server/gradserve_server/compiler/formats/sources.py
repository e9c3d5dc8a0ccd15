"""Opens a model in whichever format its owner saved it."""

import importlib
import json
import pkgutil
import re
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from gradserve_server.compiler.formats import presets
from gradserve_server.compiler.formats.stored_code import refuse_code_in_config, refuse_host_ops
from gradserve_server.errors import LoadError, cause
from gradserve_server.settings import ModelSettings, Preprocessing

_IMPORT_PATH = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*")
_UNKNOWN_CLASS = re.compile(
    r"(?:Unknown [\w ]+: |Could not locate (?:class|function) )'?([\w>.-]*\w)"
)
_DAMAGE = (DecodeError, EOFError, json.JSONDecodeError, tf.errors.DataLossError, zipfile.BadZipFile)
_FORMATS = "a .keras or .h5 file, a model.json with its weights, a SavedModel folder, a keras-hub preset or module:function"


@dataclass(frozen=True)
class Loaded:
    model: Any
    labels: tuple[str, ...] | None = None
    preprocessing: Preprocessing | None = None


@dataclass(frozen=True)
class _Loader:
    settings: ModelSettings
    folder: Path

    def source(self, source: str) -> Loaded:
        path = self.folder / Path(source).expanduser()
        if not path.exists():
            if presets.is_remote(source):
                return self.preset(source)
            if _IMPORT_PATH.fullmatch(source):
                return Loaded(self.imported(source)())
            raise LoadError(f"There is no such file or folder. A source is {_FORMATS}.")
        for matches, load in _LOCAL_FORMATS:
            if matches(path):
                return load(self, path)
        if path.is_file() and path.suffix.lower() in (".keras", ".h5", ".hdf5"):
            raise LoadError(
                f"It is cut short or is not a {path.suffix} file ({path.stat().st_size} bytes)."
            )
        raise LoadError(f"It is not {_FORMATS}.")

    def keras_archive(self, path: Path) -> Loaded:
        with zipfile.ZipFile(path) as archive:
            if "config.json" not in archive.namelist():
                raise LoadError(
                    "It is a zip archive, but not a Keras model: it has no config.json."
                )
            config, metadata = (
                json.loads(archive.read(name)) for name in ("config.json", "metadata.json")
            )
        if str(config.get("module")).startswith("keras_hub"):
            importlib.import_module("keras_hub")  # Registers its classes.
        keras = self.keras_for(config, metadata.get("keras_version"))
        with _with_suffix(path, ".keras") as name:
            model = keras.models.load_model(
                name, self.custom_objects(), False, not self.settings.trust_code
            )
        return Loaded(model, preprocessing=presets.carried_preprocessing(model))

    def hdf5(self, path: Path) -> Loaded:
        with h5py.File(path) as file:
            config, version = file.attrs.get("model_config"), file.attrs.get("keras_version")
        if config is None:
            raise LoadError(
                "It holds weights but no architecture. Name the model.json that goes with it."
            )
        keras = self.keras_for(json.loads(config), version)
        with _with_suffix(path, ".h5") as name:
            return Loaded(
                keras.models.load_model(
                    name, self.custom_objects(), False, not self.settings.trust_code
                )
            )

    def json_and_weights(self, path: Path) -> Loaded:
        path = path / "model.json" if path.is_dir() else path
        config = json.loads(path.read_bytes())
        if not isinstance(config, dict) or "class_name" not in config:
            raise LoadError("It is JSON, but not a Keras model: it has no class_name.")
        keras = self.keras_for(config, config.get("keras_version"))
        found = sorted(
            one for one in path.parent.iterdir() if one.suffix.lower() in (".h5", ".hdf5")
        )
        weights = [one for one in found if one.name.startswith(f"{path.stem}.")] or found
        if len(weights) != 1:
            names = [one.name for one in weights] or "none"
            raise LoadError(
                f"It needs exactly one .h5 file of weights beside it, but found {names}."
            )
        if self.settings.trust_code and keras.__name__ == "keras":
            model = keras.saving.deserialize_keras_object(
                config, self.custom_objects(), safe_mode=False
            )
        else:
            model = keras.models.model_from_json(json.dumps(config), self.custom_objects())
        with h5py.File(weights[0]) as file:
            suffix = ".weights.h5" if "vars" in file else ".h5"
        with _with_suffix(weights[0], suffix) as name:
            model.load_weights(name)
        return Loaded(model)

    def saved_model(self, path: Path) -> Loaded:
        """Reads the graph alone. Where that is enough, a Lambda layer's Python never runs."""
        folder = path if path.is_dir() else path.parent
        graphs = [
            one.graph_def
            for one in SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs
        ]
        if not graphs:
            raise EOFError("saved_model.pb holds no graph")
        for graph in () if self.settings.trust_code else graphs:
            refuse_host_ops(
                [*graph.node, *(node for body in graph.library.function for node in body.node_def)]
            )
        model = tf.saved_model.load(str(folder))
        if model.signatures or not (metadata := folder / "keras_metadata.pb").exists():
            return Loaded(model)
        # Saved without traces, so only Keras can rebuild it.
        from tf_keras.protobuf.saved_metadata_pb2 import SavedMetadata

        config = [
            json.loads(node.metadata)
            for node in SavedMetadata.FromString(metadata.read_bytes()).nodes
        ]
        return Loaded(
            self.keras_for(config, "2.").models.load_model(
                str(folder), self.custom_objects(), False
            )
        )

    def preset(self, source: Path | str) -> Loaded:
        return Loaded(*presets.load(str(source), self.settings))

    def keras_for(self, config: Any, version: object) -> Any:
        """Keras 3 refuses many Keras 2 files, so each file goes to the library that wrote it."""
        if not self.settings.trust_code:
            refuse_code_in_config(config)
        written_by = version.decode() if isinstance(version, bytes) else str(version)
        return importlib.import_module(
            "tf_keras" if written_by.startswith(("1.", "2.")) else "keras"
        )

    def custom_objects(self) -> dict[str, Any]:
        named = self.settings.custom_objects.items()
        return {
            name: self.imported(value) if isinstance(value, str) else value for name, value in named
        }

    def imported(self, name: str) -> Any:
        if (folder := str(self.folder.resolve())) not in sys.path:
            sys.path.append(folder)
        return pkgutil.resolve_name(name)


def _is_hdf5(path: Path) -> bool:
    """HDF5 also looks for its signature at each power of two, where the weights in a .keras archive may begin."""
    if not h5py.is_hdf5(path):
        return False
    with path.open("rb") as file:
        return file.read(2) != b"PK"


_LOCAL_FORMATS: list[tuple[Callable[[Path], bool], Callable[[_Loader, Path], Loaded]]] = [
    (
        lambda path: path.name == "saved_model.pb" or (path / "saved_model.pb").exists(),
        _Loader.saved_model,
    ),
    (
        lambda path: path.suffix.lower() == ".json" or (path / "model.json").exists(),
        _Loader.json_and_weights,
    ),
    (lambda path: (path / "config.json").exists(), _Loader.preset),
    (_is_hdf5, _Loader.hdf5),
    (zipfile.is_zipfile, _Loader.keras_archive),
]


@contextmanager
def _with_suffix(path: Path, suffix: str) -> Iterator[str]:
    """Keras goes by a file's name, and we by its content."""
    with tempfile.TemporaryDirectory() as folder:
        (link := Path(folder, f"model{suffix}")).symlink_to(path.resolve())
        yield str(link)


def load(source: str, settings: ModelSettings, folder: Path) -> Loaded:
    """Relative paths and module names start from `folder`."""
    try:
        return _Loader(settings, folder).source(source)
    except LoadError:
        raise
    except (
        Exception
    ) as error:  # The libraries raise anything at all for a file that they cannot read.
        if unknown := _UNKNOWN_CLASS.findall(str(error)):
            name = unknown[-1]
            raise LoadError(
                f'It uses the custom object {name!r}. Add `custom_objects = {{ "{name}" = "module:name" }}`.'
            ) from error
        if isinstance(error, _DAMAGE) or "truncated file" in str(error):
            raise LoadError(f"It is damaged or cut short: {cause(error)}") from error
        raise LoadError(f"It cannot be read: {cause(error)}") from error
