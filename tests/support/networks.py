"""Gives untrained networks weights that prove something."""

import keras
import numpy as np
from keras import layers


def enliven(model, inputs, seed=0):
    """Default weights let activations vanish. These keep every layer's scale near 1 on `inputs`."""
    random = np.random.default_rng(seed)
    for weight in model.weights:
        if weight.name == "kernel" and len(weight.shape) > 1:
            fan_in = np.prod(weight.shape[:2] if "depthwise" in weight.path else weight.shape[:-1])
            weight.assign(random.normal(0, np.sqrt(2 / fan_in), weight.shape))
        elif weight.name in ("bias", "beta"):
            weight.assign(random.normal(0.2, 0.1, weight.shape))
        elif weight.name == "gamma" or "layer_scale" in weight.path:
            weight.assign(random.uniform(0.2, 0.6, weight.shape))
    norms = [
        layer
        for layer in model._flatten_layers()
        if isinstance(layer, keras.layers.BatchNormalization)
    ]
    for norm in norms:
        norm.momentum = 0
    if norms:
        model(inputs, training=True)
    for norm in norms:
        norm.momentum = 0.99
        norm.moving_variance.assign(norm.moving_variance + 0.1 * np.mean(norm.moving_variance))
    return model


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def image_model():
    """Not square, with a head that is not linear."""
    model = keras.Sequential(
        [
            keras.Input((20, 28, 3)),
            layers.Conv2D(6, 3, activation="relu", name="early"),
            layers.MaxPooling2D(name="pool"),
            layers.Conv2D(8, 3, name="conv"),
            layers.BatchNormalization(name="norm"),
            layers.ReLU(name="features"),
            layers.MaxPooling2D(name="last_pool"),
            layers.Dropout(0.5, name="dropout"),
            layers.Flatten(name="flat"),
            layers.Dense(16, activation="tanh"),
            layers.Dense(5, activation="softmax", name="final"),
        ]
    )
    return enliven(model, noise(8, 20, 28, 3))


def series_model(channels=3, length=64, *, units=4, activation="softmax", use_bias=True):
    inputs = keras.Input((length, channels), name="series")
    hidden = layers.Conv1D(8, 5, strides=2, activation="relu", use_bias=use_bias, name="early")(
        inputs
    )
    hidden = layers.Conv1D(12, 3, activation="relu", use_bias=use_bias, name="features")(hidden)
    hidden = layers.GlobalAveragePooling1D()(hidden)
    outputs = layers.Dense(units, activation=activation, use_bias=use_bias, name="final")(hidden)
    return enliven(keras.Model(inputs, outputs), None)
