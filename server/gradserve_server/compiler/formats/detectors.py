"""Recognises object detectors, which are not supported yet."""

from collections.abc import Iterable
from typing import Any

from gradserve_server.errors import LoadError
from gradserve_server.private.keras import all_layers, is_layer, package_of
from gradserve_server.settings import ModelSettings

# By package and name, so that neither package has to be imported.
_KNOWN_CLASSES = {
    ("keras_hub", "ObjectDetector"),
    ("keras_cv", "FasterRCNN"),
    ("keras_cv", "MaskRCNN"),
    ("keras_cv", "RetinaNet"),
    ("keras_cv", "YOLOV8Detector"),
}


def is_detector(model_class: type) -> bool:
    """Whether a class is a known detector, or derives from one."""
    return any((package_of(base), base.__name__) in _KNOWN_CLASSES for base in model_class.__mro__)


def classes_in(model: Any) -> list[type]:
    """Returns the class of a model, and those of its layers at any depth."""
    if not is_layer(model):
        return [type(model)]
    return [type(layer) for layer in all_layers(model)]


def refuse_without_task(classes: Iterable[type], settings: ModelSettings) -> None:
    """Refuses a known detector, unless the settings say how to read one of its outputs."""
    if settings.task or any(output.task for output in settings.outputs.values()):
        return
    for model_class in classes:
        if is_detector(model_class):
            raise LoadError(
                f"{model_class.__name__} is an object detector, and detectors are not supported "
                "yet: a map would explain a sum over all of its candidate boxes, and its regions "
                "would not be detections. To explain a raw output all the same, set `task`, such "
                'as `task = "regression"`, and choose the output with `output`.'
            )
