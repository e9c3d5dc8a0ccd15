"""Builds a model with live weights, and works out the answer that every side must give.

It runs in a worker.
"""

import functools
import math
from pathlib import Path

import cv2
import keras
import numpy as np
from keras import layers

from benchmarks.compare.rows import RESNET, SERIES
from benchmarks.workers import ROOT
from tests.support.eager import gradcam, stretch
from tests.support.fields import over_input
from tests.support.networks import enliven, noise

PHOTO = ROOT / "server/gradserve_server/cli/chelsea.png"


def build(name, path):
    """Saves a flat model that gives logits.

    Returns the case: all that the sides need, and the right answer.
    """
    model, sample = {RESNET: _timm_resnet, SERIES: _series}.get(name, _application)(name)
    layer = last_feature_map(model)
    expected = gradcam(model, sample, layer)
    if not expected.raw.any():
        raise ValueError(f"The map of {name} is blank, so it would check nothing.")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    model.save(path)
    return {
        "name": name,
        "path": path,
        "sample": sample,
        "layer": layer.name,
        "target": expected.target,
        "logits": expected.outputs,
        "coarse": expected.map,
        "stretched": stretch(expected.map, sample.shape[:-1]),
        "map": over_input(expected.map, model, layer, sample.shape[:-1]),
        "flops": _flops(model),
    }


def last_feature_map(model):
    def is_feature_map(operation):
        shape = getattr(operation.output, "shape", ())
        thins = any(word in type(operation).__name__ for word in ("Pool", "Dropout"))
        return len(shape) == len(model.input_shape) and math.prod(shape[1:-1]) > 1 and not thins

    return next(filter(is_feature_map, reversed(model.operations)))


def photo(size):
    pixels = cv2.imread(str(PHOTO), cv2.IMREAD_COLOR_RGB)
    return cv2.resize(pixels, size[::-1], interpolation=cv2.INTER_AREA).astype(np.float32)


def _timm_resnet(name):
    import keras_hub

    preset = keras_hub.models.ImageClassifier.from_preset("hf://timm/resnet50.a1_in1k")
    backbone = preset.backbone
    flat = keras.Model(
        backbone.input, layers.Dense(1000)(layers.GlobalAveragePooling2D()(backbone.output))
    )
    flat.layers[-1].set_weights(preset.output_dense.get_weights())
    model = keras.models.clone_model(flat, keras.Input((224, 224, 3)))
    model.set_weights(flat.get_weights())
    return model, np.asarray(preset.preprocessor(photo((224, 224))[None]))[0]


def _series(name):
    convolutions = [
        layers.Conv1D(filters, 5, strides=2, activation="relu") for filters in (16, 32, 32, 64)
    ]
    hidden = inputs = keras.Input((1000, 12))
    for layer in (*convolutions, layers.GlobalAveragePooling1D(), layers.Dense(5)):
        hidden = layer(hidden)
    return enliven(keras.Model(inputs, hidden), None), noise(1000, 12)


def _application(name):
    keras.utils.set_random_seed(0)
    make = functools.partial(
        getattr(keras.applications, name), weights=None, classifier_activation=None
    )
    if (model := make()).input_shape[1] is None:
        model = make(input_shape=(224, 224, 3))
    image = photo(model.input_shape[1:3])
    if not any(
        isinstance(layer, layers.Rescaling | layers.Normalization)
        for layer in model._flatten_layers()
    ):
        image = image / 127.5 - 1
    return enliven(model, np.stack([image, image[::-1], image[:, ::-1], image[..., ::-1]])), image


def _flops(model):
    """Counts the operations of the plain convolutions and dense layers, done directly.

    There are two for each weight at each position.
    """
    counted = [
        layer
        for layer in model.layers
        if isinstance(layer, layers.Conv1D | layers.Conv2D | layers.Dense)
    ]
    return sum(
        2 * math.prod(layer.kernel.shape) * math.prod(layer.output.shape[1:-1]) for layer in counted
    )
