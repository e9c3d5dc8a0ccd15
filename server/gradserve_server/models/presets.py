"""keras-hub presets, with the labels and preprocessing that they carry."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from gradserve_server.errors import LoadError, cause
from gradserve_server.models.stored_code import refuse_code_in_config
from gradserve_server.settings import Preprocessing

IMAGENET_CLASSES = 1000
_DOWNLOAD_ADVICE = "Check its name and your network connection."
_PILLOW_FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic"}


def is_remote(source: str) -> bool:
    if "://" in source:
        return True
    if not source.replace("_", "").replace(".", "").isalnum() or "_" not in source:
        return False
    import keras_hub

    return source in keras_hub.models.ImageClassifier.presets


def load(preset: str, *, trust_code: bool) -> tuple[Any, tuple[str, ...] | None, Preprocessing | None]:
    import keras_hub

    config, task = _read_json(preset, "config.json"), _read_json(preset, "task.json")
    if not config:
        raise LoadError(f"It has no config.json, or could not be downloaded. {_DOWNLOAD_ADVICE}")
    if not trust_code:
        refuse_code_in_config([config, task])
    if "class_name" in config and not task:
        raise LoadError("It is a backbone with no trained classifier, so its predictions would be random.")
    model = keras_hub.models.ImageClassifier.from_preset(preset)

    labels = None
    if names := config.get("id2label"):
        labels = tuple(names[index] for index in sorted(names, key=int))
    elif model.num_classes == IMAGENET_CLASSES:
        labels = imagenet_labels()
    preprocessing = carried_preprocessing(model)
    # keras-hub does not read this file, and leaves such a model with no preprocessing at all.
    if preprocessing is None and (processor := _read_json(preset, "preprocessor_config.json")):
        preprocessing = _from_image_processor(processor, model.input_shape[1:3])
    return model, labels, preprocessing


def imagenet_labels() -> tuple[str, ...]:
    import keras_hub

    in_order = -np.arange(IMAGENET_CLASSES)[None]
    return tuple(name for name, _ in keras_hub.utils.decode_imagenet_predictions(in_order, IMAGENET_CLASSES)[0])


def carried_preprocessing(model: Any) -> Preprocessing | None:
    """What a keras-hub task applies in `predict`, and does not apply when it is called."""
    converter = getattr(getattr(model, "preprocessor", None), "image_converter", None)
    if converter is None:
        return None
    if converter.pad_to_aspect_ratio:
        raise LoadError("Its preprocessor pads images, which is not supported. Crop or stretch them instead.")
    return Preprocessing(
        size=converter.image_size,
        crop=converter.crop_to_aspect_ratio,
        interpolation=converter.interpolation,
        antialias=converter.antialias,
        scale=1.0 if converter.scale is None else converter.scale,
        mean=0.0 if converter.offset is None else np.negative(converter.offset).tolist(),
    )


def _from_image_processor(config: dict[str, Any], size: tuple[int, int]) -> Preprocessing:
    normalizes = config.get("do_normalize", True)
    return Preprocessing.model_validate(
        {
            "size": size if all(size) else None,
            "crop": bool(config.get("do_center_crop")),
            "interpolation": _PILLOW_FILTERS.get(config.get("resample", 2), "bilinear"),
            "antialias": True,  # Pillow, which these processors use, always does.
            "scale": config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1.0,
            "mean": config.get("image_mean", 0.5) if normalizes else 0.0,
            "std": config.get("image_std", 0.5) if normalizes else 1.0,
        }
    )


def _read_json(preset: str, name: str) -> dict[str, Any]:
    """Empty if the preset has no such file."""
    from keras_hub.src.utils.preset_utils import get_file

    try:
        path = Path(get_file(preset, name))
    except FileNotFoundError:
        return {}
    except Exception as error:  # Each hub's client has errors of its own.
        raise LoadError(f"It could not be downloaded. {_DOWNLOAD_ADVICE} ({cause(error)})") from error
    return json.loads(path.read_bytes())
