"""Several targets and layers, contrasts and similarity, through a server."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import gradserve
from tests.support.eager import assert_close, gradcam, signed_map
from tests.support.networks import noise
from tests.support.serving import metric

IMAGE, SERIES = noise(20, 28, 3), noise(64, 3)
RAW = {"resize": False, "normalize": False}


@pytest.mark.parametrize("name", ["image", "xla"])
def test_several_targets_at_several_layers(server, models, name):
    runs = metric(server, "gradserve_batch_size_count", model=name)
    result = server.client.explain(
        name, IMAGE, target=[3, "ant" if name == "image" else 0], layer=["features", "early"], **RAW
    )
    assert metric(server, "gradserve_batch_size_count", model=name) == runs + 2
    asked = [("features", 3), ("features", 0), ("early", 3), ("early", 0)]
    assert [(one.layer, one.target) for one in result.maps] == asked
    assert (result.layer, result.options.layer, result.options.target) == (
        "features",
        ("features", "early"),
        (3, 0),
    )
    for one in result.maps:
        expected = gradcam(models["image"], IMAGE, one.layer, final="final", target=one.target)
        assert np.abs(one.heatmap - expected.raw).max() <= 1e-4 * np.abs(expected.signed).max()
        assert one.score == pytest.approx(expected.outputs[one.target], abs=1e-5)


def test_each_sample_of_a_batch_keeps_its_own_layers(client):
    batch, layers = noise(21, 20, 28, 3), ["early", "pool", "features"]
    for sample, result in zip(
        batch, client.explain_batch("image", batch, layer=layers, method="layercam"), strict=True
    ):
        for layer, one in zip(layers, result.maps, strict=True):
            assert_close(
                one.heatmap, client.explain("image", sample, layer=layer, method="layercam").heatmap
            )


@given(
    pair=st.lists(st.integers(0, 4), min_size=2, max_size=2, unique=True),
    name=st.sampled_from(["image", "xla"]),
)
def test_a_contrast_is_the_difference_of_two_logits(client, models, pair, name):
    this, that = pair
    expected = gradcam(
        models["image"],
        IMAGE,
        "features",
        final="final",
        score=lambda logits: logits[this] - logits[that],
    )
    signed, result = signed_map(client.explain, name, IMAGE, target=this, contrast=that)
    assert_close(signed, expected.signed)
    assert (result.target, result.options.contrast) == (this, that)
    assert result.score == pytest.approx(expected.outputs[this], abs=1e-5)


def test_without_a_target_a_contrast_explains_the_best_other_classes(client):
    order = np.argsort(-client.explain("image", IMAGE).outputs).tolist()
    assert client.explain("image", IMAGE, contrast=order[1]).target == order[0]
    result = client.explain("image", IMAGE, contrast=order[0], top_k=3)
    assert ([one.target for one in result.maps], result.predicted) == (order[1:4], order[0])
    assert client.explain("fixed", SERIES, contrast=2).target != 2


def cosine_to(vector):
    return lambda embedding: (
        tf.reduce_sum(embedding * vector) / tf.norm(embedding) / np.linalg.norm(vector)
    )


@given(seed=st.integers(0, 2**31), scale=st.sampled_from([1e-60, 1, 1e200]))
def test_similarity_is_the_cosine(client, models, seed, scale):
    vector = noise(6, seed=seed)
    expected = gradcam(models["embedding"], SERIES, "features", score=cosine_to(vector))
    signed, result = signed_map(
        client.explain, "embedding", SERIES, similar_to=vector.astype(float) * scale
    )
    assert_close(signed, expected.signed)
    assert (result.target, result.label, result.score) == (
        -1,
        None,
        pytest.approx(expected.value, abs=1e-5),
    )


def test_ablation_measures_the_drop_in_similarity(client, models):
    model, vector = models["embedding"], noise(6)
    found, (kernel, bias) = gradcam(model, SERIES, "features"), model.layers[-1].get_weights()
    whole, *without = (
        float(
            cosine_to(vector)((found.activations.mean(axis=0) * kept @ kernel + bias).astype("f4"))
        )
        for kept in 1 - np.eye(13, 12, -1)
    )
    signed, _ = signed_map(
        client.explain, "embedding", SERIES, similar_to=vector, method="ablationcam"
    )
    assert_close(signed, found.activations @ (whole - np.array(without)) / abs(whole))


def test_similarity_to_itself_is_blank_and_not_noise(client):
    result = client.explain(
        "embedding", SERIES, similar_to=client.explain("embedding", SERIES).outputs
    )
    assert (result.blank, result.score) == (True, pytest.approx(1))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("series", {"target": []}, "target is an empty list"),
        ("series", {"target": [0, 4]}, "0 to 3, but got 4"),
        ("series", {"target": [0, 1.5]}, "class index or a label"),
        ("series", {"target": [0, 1], "top_k": 2}, "both target and top_k"),
        ("series", {"target": [0, 1], "contrast": 1}, "both a target and the contrast"),
        ("series", {"top_k": 4, "contrast": 1}, "from 1 to 3 but got 4"),
        ("series", {"target": [0] * 5}, r"5 targets are past the limit of 4 \(limits.top_k\)"),
        ("series", {"layer": ["early"] * 2}, "'early' is named twice"),
        ("series", {"layer": ["early"] * 17}, r"limits.layers"),
        ("series", {"layer": ["early", "late"]}, "no layer 'late'"),
        ("linear", {"contrast": 0}, "nothing to contrast"),
        ("linear", {"similar_to": [1]}, "is no vector"),
        ("embedding", {"similar_to": np.ones(5)}, r"6 values, but similar_to is \(5,\)"),
        ("embedding", {"similar_to": np.ones((2, 3))}, r"6 values, but similar_to is \(2, 3\)"),
        ("embedding", {"similar_to": np.zeros(6)}, "no direction"),
        ("embedding", {"similar_to": np.full(6, np.nan)}, "no direction"),
        ("embedding", {"similar_to": np.ones(6), "contrast": 0}, "both contrast and similar_to"),
        ("series", {"format": "gif"}, "no format 'gif'.*'png'"),
        ("series", {"format": "uint8", "normalize": False}, "only a normalised map"),
        ("series", {"regions": 50}, "fraction from 0 to 1, but got 50"),
    ],
)
def test_what_cannot_be_asked_is_refused(client, name, options, message):
    with pytest.raises((gradserve.InvalidArgument, gradserve.ResourceExhausted), match=message):
        client.explain(name, SERIES, **options)
