"""Other people's trained models, as they saved them."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.support.eager import assert_close, gradcam, signed_map
from tests.support.networks import noise
from tests.support.serving import serving

SOURCES = {
    "gunpoint": "gunpoint/model.hdf5",
    "ecg": "ecg-avb/model.json",
    "cifar": "cifar_resnet.h5",
    "person": "vww_96.h5",
    "keywords": "kws-savedmodel",
}


@pytest.fixture(scope="module")
def client(data, tmp_path_factory):
    models = {
        name: {"source": str(data / path), "deterministic": name != "gunpoint"}
        for name, path in SOURCES.items()
    }
    with serving(tmp_path_factory.mktemp("real"), models) as server:
        yield server.client


def test_gunpoint_matches_its_authors_published_maps(client, data):
    series = np.loadtxt(data / "gunpoint/GunPoint_TEST.txt")[:, 1:]
    published = np.maximum(np.load(data / "gunpoint/published_cam.npy"), 0)
    assert published.shape == (150, 150)
    for results in (
        [client.explain("gunpoint", one, normalize=False) for one in series],
        client.explain_batch("gunpoint", series, normalize=False),
        list(client.explain_stream("gunpoint", series, normalize=False)),
    ):
        assert_close(150 * np.stack([one.heatmap for one in results]), published)
        assert results[0].layer == "activation_8"


@pytest.mark.parametrize(
    ("name", "layer"),
    [("ecg", "activation_4"), ("cifar", "activation_6"), ("person", "activation_26")],
)
def test_keras_2_files_match_eager(client, data, name, layer):
    if name == "ecg":
        model = tf_keras.models.model_from_json((data / SOURCES[name]).read_text())
        model.load_weights(data / "ecg-avb/weights.h5")
    else:
        model = tf_keras.models.load_model(data / SOURCES[name], compile=False)
    sample = np.cumsum(noise(*model.input_shape[1:]), axis=0) * (10 if name == "cifar" else 0.05)
    signed, result = signed_map(client.explain, name, sample)
    assert result.layer == layer
    expected = gradcam(model, sample, layer, final=model.layers[-1].name)
    assert_close(signed, expected.signed)
    assert_close(result.outputs, expected.outputs)


def test_a_bare_saved_model_matches_its_network_written_out(client, data):
    """The reference is rebuilt from the checkpoint, since a SavedModel cannot be run layer by
    layer.
    """
    loaded = tf.saved_model.load(str(data / SOURCES["keywords"]))
    weights = {one.name.removesuffix(":0"): one for one in loaded.variables}
    sample = 5 * noise(49, 10, 1)

    def numbered(stem, number):
        return f"{stem}_{number}" if number else stem

    def finish(hidden, layer, number):
        parts = ("moving_mean", "moving_variance", "beta", "gamma")
        statistics = [
            weights[f"{numbered('batch_normalization', number)}/{part}"] for part in parts
        ]
        return tf.nn.relu(
            tf.nn.batch_normalization(hidden + weights[f"{layer}/bias"], *statistics, 1e-3)
        )

    hidden = finish(tf.nn.conv2d(sample[None], weights["conv2d/kernel"], 2, "SAME"), "conv2d", 0)
    for block in range(4):
        depthwise, pointwise = numbered("depthwise_conv2d", block), f"conv2d_{block + 1}"
        hidden = tf.nn.depthwise_conv2d(
            hidden, weights[f"{depthwise}/depthwise_kernel"], [1] * 4, "SAME"
        )
        hidden = finish(hidden, depthwise, 2 * block + 1)
        hidden = finish(
            tf.nn.conv2d(hidden, weights[f"{pointwise}/kernel"], 1, "SAME"),
            pointwise,
            2 * block + 2,
        )
    with tf.GradientTape() as tape:
        tape.watch(hidden)
        logits = (
            tf.reshape(tf.nn.avg_pool2d(hidden, (25, 5), (25, 5), "VALID"), [1, -1])
            @ weights["dense/kernel"]
        )
        logits += weights["dense/bias"]
        score = tf.reduce_max(logits)
    expected = np.maximum(
        hidden[0].numpy() @ tape.gradient(score, hidden).numpy().mean(axis=(0, 1, 2)), 0
    )

    result = client.explain("keywords", sample, resize=False, normalize=False)
    assert result.layer == "activation_8"
    assert_close(result.outputs, tf.nn.softmax(logits)[0].numpy())
    assert_close(result.heatmap, expected)
