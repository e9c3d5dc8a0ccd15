"""Grad-CAM in eager TensorFlow and NumPy. It shares no code with the server."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import gen_nn_ops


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


def to_first_maximum(volumes, pooled, gradient, ksize, strides, padding, data_format):
    """3-D max pooling's gradient, window by window.

    TensorFlow's own CPU kernel gives it to every tied value.
    """
    volumes, gradient = np.asarray(volumes), np.asarray(gradient)
    overhang = (np.array(gradient.shape) - 1) * strides + ksize - volumes.shape
    margin = np.maximum(overhang, 0) // 2 if padding == b"SAME" else 0
    result = np.zeros_like(volumes)
    for place in np.ndindex(gradient.shape):
        start = np.multiply(place, strides) - margin
        window = tuple(map(slice, np.maximum(start, 0), start + ksize))
        first = np.unravel_index(volumes[window].argmax(), volumes[window].shape)
        result[window][first] += gradient[place]
    return tf.constant(result)


def gradcam(
    model, sample, layer, *, final=None, target=None, score=None, view=None, pick=None, sign=1
):
    """Returns the signed, rectified and normalised maps, the target and the model's output.

    `final` is the layer whose activation is skipped. `score` turns its output into the number to
    explain.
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

    def skipping():
        return (
            without_activation(find(model, final)) if final else replaced(model, "unchanged", True)
        )

    with (
        tf.GradientTape(watch_accessed_variables=False) as tape,
        replaced(layer, "call", watched),
        skipping(),
    ):
        logits = last = pick(model(batch_of_one(sample), training=False))[0]
        if score is None:
            logits = tf.reshape(logits, [-1])
            target = int(np.argmax(logits)) if target is None else target
        value = sign * (score(logits) if score else logits[target])
    with mock.patch.object(gen_nn_ops, "max_pool3d_grad", to_first_maximum):
        gradients, seed = tape.gradient(value, [seen, last], unconnected_gradients="zero")
    view = view or (lambda calls: calls[0][0])
    activations, gradients = (
        view([np.asarray(one, np.float64) for one in part]) for part in (seen, gradients)
    )
    signed = activations @ gradients.reshape(-1, gradients.shape[-1]).mean(axis=0)
    raw = np.maximum(signed, 0)

    def score_without(channel):
        """Runs the whole network again.

        Numbering the layer's values shows where `view` takes a channel from.
        """
        starts = np.cumsum([0, *(np.size(one) for one in seen)])
        numbers = [
            start + np.arange(np.size(one)).reshape(one.shape)
            for start, one in zip(starts, seen, strict=False)
        ]
        keeps = (~np.isin(one, view(numbers)[..., channel]) for one in numbers)

        def zeroed(*args, **kwargs):
            return call(*args, **kwargs) * next(keeps)

        with replaced(layer, "call", zeroed), skipping():
            return np.sum(np.float64(pick(model(batch_of_one(sample), training=False))[0]) * seed)

    found = {
        "activations": activations,
        "gradients": gradients,
        "value": float(value),
        "score_without": score_without,
    }
    return SimpleNamespace(
        signed=signed, raw=raw, map=raw / (raw.max() or 1), target=target, outputs=outputs, **found
    )


def by_method(method, found):
    """The signed map of any method, in NumPy, from what `gradcam` found."""
    a, g = (one.reshape(-1, one.shape[-1]) for one in (found.activations, found.gradients))
    total = a.sum(axis=0)
    match method:
        case "gradcam":
            flat = a @ g.mean(axis=0)
        case "gradcam++":  # The paper's long form, with second and third derivatives.
            alpha = np.divide(g**2, 2 * g**2 + total * g**3, out=np.zeros_like(g), where=g > 0)
            flat = a @ (alpha * np.maximum(g, 0)).sum(axis=0)
        case "xgradcam":
            flat = a @ (g * np.divide(a, total, out=np.zeros_like(a), where=total != 0)).sum(axis=0)
        case "hirescam":
            flat = np.einsum("pc,pc->p", a, g)
        case "layercam":
            flat = np.einsum("pc,pc->p", a, np.maximum(g, 0))
        case "ablationcam":
            flat = a @ [
                (found.value - found.score_without(k)) / abs(found.value) for k in range(a.shape[1])
            ]
        case "eigencam":
            left, sizes, _ = np.linalg.svd(a - a.mean(axis=0), full_matrices=False)
            flat = (
                left[:, 0] * sizes[0] * np.sign(np.corrcoef(left[:, 0], (a**2).sum(axis=1))[0, 1])
            )
    return flat.reshape(found.signed.shape)


def stretch(values, size):
    """Linear interpolation by the book, with half-pixel centres."""
    for axis, length in enumerate(size):
        count = values.shape[axis]
        at = (np.arange(length) + 0.5) * count / length - 0.5
        values = np.apply_along_axis(
            lambda line, at=at: np.interp(at, np.arange(len(line)), line), axis, values
        )
    return values


def assert_close(actual, expected, tolerance=1e-4):
    """Relative to the largest expected value, which must not be zero: blank maps would agree for
    nothing.
    """
    assert actual.shape == expected.shape
    assert np.abs(expected).max() > 0
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def signed_map(explain, *arguments, **options):
    """The server's map less its counterfactual: the map before its ReLU, which is never blank by
    chance.
    """
    ours, opposite = (
        explain(*arguments, resize=False, normalize=False, counterfactual=flip, **options)
        for flip in (False, True)
    )
    return ours.heatmap - opposite.heatmap, ours
