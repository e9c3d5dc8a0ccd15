"""Everything that the server uses of the private APIs of Keras, tf_keras and keras-hub.

Importing this module imports none of them, since each takes seconds.
"""

import json
from typing import Any

_BUILT_IN_LAYER_MODULES = ("keras.src.layers.", "tf_keras.src.layers.")


def is_layer(value: object) -> bool:
    """Whether this is a layer or a model, of either Keras 2 or Keras 3."""
    return hasattr(value, "_flatten_layers")


def all_layers(model: Any) -> list[Any]:
    """Returns a model and its layers at any depth."""
    return list(model._flatten_layers())


def child_layers(layer: Any) -> list[Any]:
    """Returns the layers directly inside a layer or a model."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def is_built_in_layer(layer: Any) -> bool:
    """Whether Keras itself defines this layer's class. A model is not such a layer."""
    return type(layer).__module__.startswith(_BUILT_IN_LAYER_MODULES)


def package_of(model_class: type) -> str:
    """Names the package that defines a class, such as "keras_hub"."""
    return model_class.__module__.partition(".")[0]


def is_keras_hub_config(config: dict[str, Any]) -> bool:
    """Whether the config.json of a .keras file describes one of keras-hub's classes."""
    return str(config.get("module")).startswith("keras_hub")


def copy_mask(source: Any, destination: Any) -> None:
    """Gives one tensor the mask that Keras has attached to another, if there is one."""
    if hasattr(source, "_keras_mask"):
        destination._keras_mask = source._keras_mask


def is_keras_3_export(saved_model: Any) -> bool:
    """Whether Keras 3's `export` wrote this loaded SavedModel."""
    return hasattr(saved_model, "_all_variables")


def saved_layer_configs(keras_metadata_pb: bytes) -> list[Any]:
    """Returns the config of each object in the keras_metadata.pb of a Keras 2 SavedModel."""
    from tf_keras.protobuf.saved_metadata_pb2 import SavedMetadata

    metadata = SavedMetadata.FromString(keras_metadata_pb)
    return [json.loads(node.metadata) for node in metadata.nodes]


def preset_class(config: dict[str, Any]) -> Any:
    """Returns the class that a config of a keras-hub preset names."""
    from keras_hub.src.utils.preset_utils import check_config_class

    return check_config_class(config)


def preset_file(preset: str, name: str) -> str:
    """Returns the path of a preset's file, downloaded if need be, or raises FileNotFoundError."""
    from keras_hub.src.utils.preset_utils import get_file

    return get_file(preset, name)
