"""keras-hub presets, with the labels and preprocessing that they carry."""

import json
import logging
from pathlib import Path
from typing import Any

import numpy as np

from gradserve_server.compiler.formats import detectors
from gradserve_server.compiler.formats.stored_code import refuse_code_in_config
from gradserve_server.errors import LoadError, cause
from gradserve_server.request.preprocess import ResizeThenCrop
from gradserve_server.settings import ModelSettings, Preprocessing

IMAGENET_CLASSES = 1000
_DOWNLOAD_ADVICE = "Check its name and your network connection."
_PILLOW_FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic"}
_TIMM_DEFAULT_CROP = 0.875
# keras-hub converts these timm architectures' backbones, and leaves their classifiers as they were initialised.
_TIMM_WITHOUT_CLASSIFIER = ("mobilenetv5",)
# Older configs of these transformers processors give `size` as one number, which is then the shorter side.
_SIZED_BY_SHORTER_SIDE = ("Bit", "CLIP", "ConvNext", "MobileNet", "MobileViT")
_CONVNEXT_UNCROPPED_FROM = 384

log = logging.getLogger(__name__)


def is_remote(source: str) -> bool:
    if "://" in source:
        return True
    if not source.replace("_", "").replace(".", "").isalnum() or "_" not in source:
        return False
    import keras_hub

    return (
        source in keras_hub.models.ImageClassifier.presets
        or source in keras_hub.models.ObjectDetector.presets
    )


def load(
    preset: str, settings: ModelSettings
) -> tuple[Any, tuple[str, ...] | None, Preprocessing | None]:
    """Returns a preset's model, its labels and its preprocessing."""
    config, task = _read_json(preset, "config.json"), _read_json(preset, "task.json")
    if not config:
        raise LoadError(f"It has no config.json, or could not be downloaded. {_DOWNLOAD_ADVICE}")
    if not settings.trust_code:
        refuse_code_in_config([config, task])
    task_class = _task_class(task)
    detectors.refuse_without_task([task_class], settings)
    _refuse_missing_classifier(config, task)
    model = task_class.from_preset(preset)
    if task and model.has_task_weights() and not _find_file(preset, "task.weights.h5"):
        raise LoadError(
            "It has no task.weights.h5, so its last layers would be random. "
            "Copy that file into the preset, or save the trained model again with `save_to_preset`."
        )

    labels = None
    if names := config.get("id2label"):
        labels = tuple(names[index] for index in sorted(names, key=int))
    elif model.num_classes == IMAGENET_CLASSES:
        labels = imagenet_labels()

    # keras-hub keeps only a part of what timm and transformers publish, or nothing at all.
    if "input_size" in config.get("pretrained_cfg", {}):
        return model, labels, _from_timm(config["pretrained_cfg"])
    preprocessing = carried_preprocessing(model)
    processor = _read_json(preset, "preprocessor_config.json") if "model_type" in config else {}
    if processor and (preprocessing is None or _processor_crop(processor)):
        preprocessing = _from_image_processor(processor, model.input_shape[1:3])
    return model, labels, preprocessing


def _task_class(task: dict[str, Any]) -> Any:
    """Returns the class that a task.json names. Given another, keras-hub would put new layers on the backbone."""
    import keras_hub
    from keras_hub.src.utils.preset_utils import check_config_class

    if not task:
        return keras_hub.models.ImageClassifier
    named = check_config_class(task)
    if not issubclass(named, keras_hub.models.ImageClassifier | keras_hub.models.ObjectDetector):
        raise LoadError(
            f"It is a preset of {named.__name__}, not of an image classifier. "
            "Load it with keras-hub, save it as a .keras file, and name that instead."
        )
    return named


def _refuse_missing_classifier(config: dict[str, Any], task: dict[str, Any]) -> None:
    """Refuses a preset for which keras-hub would make up a classifier, or fail without saying why."""
    if "class_name" in config:  # keras-hub's own
        has_classifier = bool(task)
    elif "model_type" in config:  # transformers
        has_classifier = any(
            "ForImageClassification" in name for name in config.get("architectures") or ()
        )
    else:  # timm
        has_classifier = config.get("num_classes") != 0
    if not has_classifier:
        raise LoadError(
            "It is a backbone with no trained classifier, so its predictions would be random. "
            "Name a preset that was trained to classify."
        )
    if str(config.get("architecture")).startswith(_TIMM_WITHOUT_CLASSIFIER):
        raise LoadError(
            f"keras-hub does not read the classifier of timm's {config['architecture']}, so its predictions would be "
            "random. Name a preset in keras-hub's own format instead."
        )


def imagenet_labels() -> tuple[str, ...]:
    import keras_hub

    in_order = -np.arange(IMAGENET_CLASSES)[None]
    return tuple(
        name
        for name, _ in keras_hub.utils.decode_imagenet_predictions(in_order, IMAGENET_CLASSES)[0]
    )


def carried_preprocessing(model: Any) -> Preprocessing | None:
    """What a keras-hub task applies in `predict`, and does not apply when it is called."""
    converter = getattr(getattr(model, "preprocessor", None), "image_converter", None)
    if converter is None:
        return None
    scaling = Preprocessing(
        scale=1.0 if converter.scale is None else converter.scale,
        mean=0.0 if converter.offset is None else np.negative(converter.offset).tolist(),
    )
    if converter.pad_to_aspect_ratio and detectors.is_detector(type(model)):
        # The published detectors all pad. They are served only on request, and then without that step.
        log.warning(
            "The preprocessor of %s pads images. They will be scaled, but not padded.",
            type(model).__name__,
        )
        return scaling
    if converter.pad_to_aspect_ratio:
        raise LoadError(
            "Its preprocessor pads images, which is not supported. Crop or stretch them instead."
        )
    has_size = converter.image_size is not None or None not in model.inputs[0].shape[1:]
    return Preprocessing(
        size=converter.image_size,
        crop=converter.crop_to_aspect_ratio and has_size,
        interpolation=converter.interpolation,
        antialias=converter.antialias,
        scale=scaling.scale,
        mean=scaling.mean,
    )


def _from_timm(config: dict[str, Any]) -> Preprocessing:
    """Returns what timm's `create_transform` does for evaluation, given a `pretrained_cfg`."""
    size = config["input_size"][1:]
    fraction = config.get("crop_pct") or _TIMM_DEFAULT_CROP
    interpolation = config.get("interpolation", "bicubic")
    return ResizeThenCrop(
        size=size,
        resized=(int(size[0] / fraction), int(size[1] / fraction)),
        crop=min(fraction, 1),
        crop_mode=config.get("crop_mode") or "center",
        rounds_margin=True,
        interpolation=interpolation if interpolation in _PILLOW_FILTERS.values() else "bilinear",
        antialias=True,
        scale=1 / 255,
        mean=config["mean"],
        std=config["std"],
    )


def _from_image_processor(config: dict[str, Any], size: tuple[int, int]) -> Preprocessing:
    """Returns what a transformers processor does, given its config and the size that the model takes."""
    normalizes = config.get("do_normalize", True)
    fields = {
        "size": size if all(size) else None,
        "interpolation": _PILLOW_FILTERS.get(config.get("resample", 2), "bilinear"),
        "antialias": True,  # Pillow, which these processors use, always does.
        "scale": config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1.0,
        "mean": config.get("image_mean", 0.5) if normalizes else 0.0,
        "std": config.get("image_std", 0.5) if normalizes else 1.0,
    }
    crop = _processor_crop(config)
    if crop is None:
        return Preprocessing.model_validate(fields)
    fraction = min(*np.divide(crop["size"], crop["resized"]), 1)
    return ResizeThenCrop.model_validate(fields | crop | {"crop": fraction, "rounds_margin": False})


def _processor_crop(config: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the `size`, `resized` and `crop_mode` of a transformers processor, or None if it does not crop."""
    size = config.get("size")
    if config.get("crop_pct") and size:  # ConvNeXt's processor, whose `size` is that of the crop.
        cropped = _height_and_width(size)
        if cropped[0] >= _CONVNEXT_UNCROPPED_FROM:
            return None
        shorter_side = int(cropped[0] / config["crop_pct"])
        return {"size": cropped, "resized": (shorter_side, shorter_side), "crop_mode": "center"}
    if not (config.get("do_center_crop") and size):
        return None
    if isinstance(size, dict):
        keeps_shape = "shortest_edge" in size
    else:
        processor = config.get("image_processor_type") or config.get("feature_extractor_type", "")
        keeps_shape = processor.startswith(_SIZED_BY_SHORTER_SIDE)
    return {
        "size": _height_and_width(config.get("crop_size") or size),
        "resized": _height_and_width(size),
        "crop_mode": "center" if keeps_shape else "squash",
    }


def _height_and_width(size: int | dict[str, int]) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    if "shortest_edge" in size:
        return size["shortest_edge"], size["shortest_edge"]
    return size["height"], size["width"]


def _read_json(preset: str, name: str) -> dict[str, Any]:
    """Empty if the preset has no such file."""
    path = _find_file(preset, name)
    return json.loads(path.read_bytes()) if path else {}


def _find_file(preset: str, name: str) -> Path | None:
    """Returns one of a preset's files, downloaded if need be, or None if it has no such file."""
    from keras_hub.src.utils.preset_utils import get_file

    try:
        return Path(get_file(preset, name))
    except FileNotFoundError:
        return None
    except Exception as error:  # Each hub's client has errors of its own.
        raise LoadError(
            f"It could not be downloaded. {_DOWNLOAD_ADVICE} ({cause(error)})"
        ) from error
