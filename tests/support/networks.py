"""Gives untrained networks weights that prove something."""

import keras
import numpy as np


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
    norms = [layer for layer in model._flatten_layers() if isinstance(layer, keras.layers.BatchNormalization)]
    for norm in norms:
        norm.momentum = 0
    if norms:
        model(inputs, training=True)
    for norm in norms:
        norm.momentum = 0.99
        norm.moving_variance.assign(norm.moving_variance + 0.1 * np.mean(norm.moving_variance))
    return model
