"""Each row of docs/signxai.md, against the computation that it describes."""

import cv2
import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.interpolate import interp1d

from tests.support.eager import assert_close
from tests.support.networks import noise

IMAGES, SERIES = noise(3, 20, 28, 3), noise(64, 3)


def output_gradcam(model, batch, layer, target):
    """The first sample's map, with gradients averaged over the whole batch."""
    both = keras.Model(model.inputs[0], [model.get_layer(layer).output, model.outputs[0]])
    with tf.GradientTape() as tape:
        activations, outputs = both(tf.constant(batch))
        score = outputs[:, target]
    weights = tf.reduce_mean(tape.gradient(score, activations), axis=range(activations.ndim - 1))
    heat = np.maximum(activations[0].numpy() @ weights.numpy(), 0)
    with np.errstate(invalid="ignore"):
        return heat / heat.max()


def along_time(heat, steps):
    return interp1d(np.arange(len(heat)), heat)(np.linspace(0, len(heat) - 1, steps))


@pytest.fixture
def image_options(client):
    return {
        "score": "output",
        "align": "stretch",
        "layer": "features",
        "target": client.explain("image", IMAGES[0]).predicted,
    }


@pytest.fixture
def series_options(client):
    return {
        "score": "output",
        "align": "ends",
        "layer": "features",
        "target": client.explain("series", SERIES).predicted,
    }


def test_compute_heatmap_on_an_image(client, models, image_options):
    expected = cv2.resize(
        output_gradcam(models["image"], IMAGES[:1], "features", image_options["target"]), (28, 20)
    )
    assert_close(client.explain("image", IMAGES[0], **image_options).heatmap, expected)


def test_relevancemap_at_the_layers_resolution(client, models, image_options):
    expected = output_gradcam(models["image"], IMAGES[:1], "features", image_options["target"])
    assert_close(
        client.explain("image", IMAGES[:1], resize=False, **image_options).heatmap, expected
    )


@pytest.mark.parametrize("series", [SERIES, SERIES[None]], ids=["(T, C)", "(1, T, C)"])
def test_a_series_is_repeated_over_its_channels(client, models, series_options, series):
    heat = along_time(
        output_gradcam(models["series"], SERIES[None], "features", series_options["target"]), 64
    )
    assert_close(
        client.explain("series", series, tile_channels=True, **series_options).heatmap,
        np.c_[heat, heat, heat],
    )


def test_a_series_of_one_channel_is_not_repeated(client, models):
    result = client.explain(
        "single", SERIES[:, :1], score="output", align="ends", tile_channels=True
    )
    heat = output_gradcam(models["single"], SERIES[None, :, :1], "features", result.target)
    assert_close(result.heatmap, along_time(heat, 64))


def test_unlike_theirs_each_sample_of_a_batch_gets_its_own_map(client, models, image_options):
    target = image_options["target"]
    results = client.explain_batch("image", IMAGES, resize=False, **image_options)
    alone = [
        np.nan_to_num(output_gradcam(models["image"], image[None], "features", target))
        for image in IMAGES
    ]
    assert_close(np.stack([one.heatmap for one in results]), np.stack(alone))
    assert (
        np.abs(output_gradcam(models["image"], IMAGES, "features", target) - alone[0]).max() > 0.01
    )


def test_unlike_theirs_nothing_positive_is_zeros(client, models):
    silence = np.zeros((64, 1), np.float32)
    assert np.isnan(output_gradcam(models["single"], silence[None], "features", 0)).all()
    result = client.explain("single", silence, score="output", target=0)
    assert result.blank
    assert not result.heatmap.any()


def test_unlike_theirs_the_default_score_survives_a_saturated_softmax(client):
    loud = SERIES[:, :1] * 1e6
    assert client.explain("single", loud, score="output").blank
    assert client.explain("single", loud).heatmap.max() > 0.5
