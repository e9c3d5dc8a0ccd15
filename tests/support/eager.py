"""Grad-CAM in eager TensorFlow and NumPy. It shares no code with the server."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import tensorflow as tf


def find(model, name):
    (layer,) = {id(one): one for one in model._flatten_layers() if one.name == name}.values()
    return layer


@contextmanager
def replaced(layer, attribute, value):
    own = vars(layer).get(attribute)
    vars(layer)[attribute] = value
    try:
        yield
    finally:
        vars(layer).pop(attribute)
        if own is not None:
            vars(layer)[attribute] = own


def without_activation(layer):
    return (
        replaced(layer, "activation", tf.identity)
        if hasattr(layer, "activation")
        else (replaced(layer, "call", lambda inputs, **_: inputs))
    )


def batch_of_one(sample):
    return tf.nest.map_structure(lambda array: tf.constant(np.asarray(array)[None]), sample)


def gradcam(model, sample, layer, *, final=None, target=None, score=None, view=None, pick=None, sign=1):
    """Returns the signed map, the rectified one, the normalised one, the target and the model's output.

    `final` is the layer whose activation is skipped. `score` turns its output into the number to explain.
    `view` turns the list of the layer's outputs, one for each call, into (positions..., channel).
    """
    layer = find(model, layer) if isinstance(layer, str) else layer
    pick = pick or (lambda outputs: outputs)
    outputs = np.asarray(pick(model(batch_of_one(sample), training=False)))[0]
    seen, call = [], layer.call

    def watched(*args, **kwargs):
        result = call(*args, **kwargs)
        tape.watch(result)
        seen.append(result)
        return result

    skipping = without_activation(find(model, final)) if final else replaced(model, "unchanged", True)
    with tf.GradientTape(watch_accessed_variables=False) as tape, replaced(layer, "call", watched), skipping:
        logits = pick(model(batch_of_one(sample), training=False))[0]
        if score is None:
            logits = tf.reshape(logits, [-1])
            target = int(np.argmax(logits)) if target is None else target
        value = sign * (score(logits) if score else logits[target])
    gradients = tape.gradient(value, seen, unconnected_gradients="zero")
    view = view or (lambda calls: calls[0][0])
    activations, gradients = (view([np.asarray(one, np.float64) for one in part]) for part in (seen, gradients))
    signed = activations @ gradients.reshape(-1, gradients.shape[-1]).mean(axis=0)
    raw = np.maximum(signed, 0)
    return SimpleNamespace(signed=signed, raw=raw, map=raw / (raw.max() or 1), target=target, outputs=outputs)


def stretch(values, size):
    """Linear interpolation by the book: ends aligned for one axis, half-pixel centres for more."""
    for axis, length in enumerate(size):
        count = values.shape[axis]
        at = np.linspace(0, count - 1, length) if len(size) == 1 else (np.arange(length) + 0.5) * count / length - 0.5
        values = np.apply_along_axis(lambda line, at=at: np.interp(at, np.arange(len(line)), line), axis, values)
    return values


def assert_close(actual, expected, tolerance=1e-4):
    """Relative to the largest expected value, which must not be zero: blank maps would agree for nothing."""
    assert actual.shape == expected.shape
    assert np.abs(expected).max() > 0
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def signed_map(explain, *arguments, **options):
    """The server's map less its counterfactual: the map before its ReLU, which is never blank by chance."""
    ours, opposite = (
        explain(*arguments, resize=False, normalize=False, counterfactual=flip, **options) for flip in (False, True)
    )
    return ours.heatmap - opposite.heatmap, ours
