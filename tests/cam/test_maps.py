"""The rules of what a map is, through a server."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gradserve
from tests.support.eager import assert_close, gradcam, signed_map
from tests.support.fields import over_input
from tests.support.networks import noise

IMAGE, SERIES = noise(20, 28, 3), noise(64, 3)
seeds = st.integers(0, 2**31)


@pytest.mark.parametrize("name", ["image", "xla"])
def test_defaults_on_an_image(client, models, name):
    result = client.explain(name, IMAGE)
    expected = gradcam(models["image"], IMAGE, "features", final="final")
    assert_close(result.heatmap, over_input(expected.map, models["image"], "features", (20, 28)))
    assert_close(result.outputs, expected.outputs)
    assert (result.layer, result.target, result.predicted) == (
        "features",
        expected.target,
        expected.target,
    )
    assert result.score == pytest.approx(expected.outputs[expected.target], abs=1e-5)
    assert result.heatmap.dtype == np.float32
    assert not result.blank


def test_defaults_on_a_series(client, models):
    expected = gradcam(models["series"], SERIES, "features", final="final")
    assert_close(
        client.explain("series", SERIES).heatmap,
        over_input(expected.map, models["series"], "features", (64,)),
    )


@given(
    seed=seeds,
    layer=st.sampled_from(["early", "pool", "conv", "norm", "features", "last_pool"]),
    target=st.integers(0, 4),
    score=st.sampled_from(["logit", "output"]),
    counterfactual=st.booleans(),
)
def test_any_options_match_eager(client, models, seed, layer, target, score, counterfactual):
    image = noise(20, 28, 3, seed=seed)
    final = "final" if score == "logit" else None
    expected = gradcam(
        models["image"], image, layer, final=final, target=target, sign=-1 if counterfactual else 1
    )
    options = {
        "layer": layer,
        "target": target,
        "score": score,
        "counterfactual": counterfactual,
        "resize": False,
    }
    result = client.explain("image", image, normalize=False, **options)
    assert np.abs(result.heatmap - expected.raw).max() <= 1e-4 * np.abs(expected.signed).max()
    assert result.blank == (not expected.raw.any())
    assert client.explain("image", image, **options).heatmap.max() == (0 if result.blank else 1)


@pytest.mark.parametrize("name", ["image", "xla"])
def test_top_k_gives_the_best_classes_in_order(client, models, name):
    for image, result in zip(
        images := noise(5, 20, 28, 3),
        client.explain_batch(name, images, top_k=3, resize=False),
        strict=True,
    ):
        assert [one.target for one in result.maps] == np.argsort(-result.outputs)[:3].tolist()
        for one in result.maps:
            expected = gradcam(models["image"], image, "features", final="final", target=one.target)
            np.testing.assert_allclose(one.heatmap, expected.map, atol=1e-4)
            assert one.score == pytest.approx(expected.outputs[one.target], abs=1e-5)


def test_a_label_is_its_index(client):
    result = client.explain("image", IMAGE, target="dog")
    assert (result.target, result.label, result.options.target) == (3, "dog", 3)
    np.testing.assert_array_equal(
        result.heatmap, client.explain("image", IMAGE, target=np.int64(3)).heatmap
    )


def test_the_models_defaults_yield_to_the_request(client):
    result = client.explain("fixed", SERIES)
    assert (result.target, result.layer) == (2, "early")
    assert client.explain("fixed", SERIES, target=0).target == 0
    assert client.explain("fixed", SERIES, top_k=1).target == result.predicted


@pytest.mark.parametrize(("target", "sign"), [(1, 1), (0, -1)])
@pytest.mark.parametrize("score", ["logit", "output"])
def test_a_sigmoid_unit_is_two_classes(client, models, target, sign, score):
    result = client.explain(
        "binary", SERIES, target=target, score=score, normalize=False, resize=False
    )
    expected = gradcam(
        models["binary"], SERIES, "features", final="final" if score == "logit" else None, sign=sign
    )
    assert_close(result.heatmap, expected.raw)
    probability = expected.outputs[0]
    assert result.score == pytest.approx(probability if target else 1 - probability, abs=1e-6)
    assert result.label == ["no", "yes"][target]


def test_the_threshold_splits_a_sigmoid_unit(client):
    batch = np.stack(
        [np.full((64, 3), level) * noise(3, seed=seed) for seed in range(16) for level in (1, 4)]
    )
    for name, threshold in (("binary", 0.5), ("strict", 0.999)):
        results = client.explain_batch(name, batch)
        assert [one.target for one in results] == [
            int(one.outputs[0] >= threshold) for one in results
        ]
    assert any(0.5 < one.outputs[0] < 0.999 for one in results)
    assert any(one.outputs[0] < 0.5 for one in results)


def test_a_linear_unit_is_explained_upwards_unless_it_is_binary(client, models):
    candidates = [np.full((64, 3), 4) * noise(3, seed=seed) for seed in range(32)]
    negative = next(
        series for series in candidates if client.explain("linear", series).score < 0
    ).astype(np.float32)
    for name, sign in (("linear", 1), ("logit", -1)):
        signed, result = signed_map(client.explain, name, negative)
        assert_close(signed, gradcam(models["linear"], negative, "features", sign=sign).signed)
        assert (result.target, result.score) == (0, sign * result.outputs[0])


@given(
    seeds=st.lists(seeds, min_size=1, max_size=20), name=st.sampled_from(["image", "series", "xla"])
)
def test_a_map_is_the_same_alone_batched_and_streamed(client, seeds, name):
    shape = client.get_model(name).inputs[0].shape
    batch = np.stack([noise(*shape, seed=seed) * 10.0 ** (seed % 5 - 2) for seed in seeds])
    batched, streamed = client.explain_batch(name, batch), list(client.explain_stream(name, batch))
    for sample, *others in zip(batch, batched, streamed, strict=True):
        alone = client.explain(name, sample)
        for other in others:
            np.testing.assert_allclose(other.heatmap, alone.heatmap, atol=1e-4)
            assert other.target == alone.target


@given(seed=seeds, scale=st.sampled_from([1e-9, 1e-20, 1e4, 1e12]))
def test_tiny_inputs_and_a_saturated_softmax_give_the_same_map(client, seed, scale):
    """Without biases, scaling the input scales every logit, and leaves the normalised map alone."""
    series = noise(64, 1, seed=seed)
    usual, scaled = client.explain("single", series), client.explain("single", series * scale)
    assert scaled.score == pytest.approx(1 if scale > 1 else 0.25)
    assert scaled.target == usual.target
    assert_close(scaled.heatmap, usual.heatmap)


def test_nothing_positive_is_zeros_and_blank(client):
    result = client.explain("single", np.zeros((64, 1)))
    assert result.blank
    np.testing.assert_array_equal(result.heatmap, np.zeros(64))


@given(
    seed=seeds,
    exponent=st.integers(-45, 38),
    score=st.sampled_from(["logit", "output"]),
    normalize=st.booleans(),
)
def test_a_map_is_never_nan(client, seed, exponent, score, normalize):
    series = np.clip(noise(64, 3, seed=seed), -3, 3) * 10.0**exponent
    try:
        heatmap = client.explain("series", series, score=score, normalize=normalize).heatmap
    except gradserve.InvalidArgument as error:
        assert exponent > 30
        assert "NaN, infinity" in str(error)
    else:
        assert np.isfinite(heatmap).all()
        assert heatmap.min() >= 0


def test_a_missing_channel_axis_is_accepted(client):
    batch = noise(3, 64, 1)
    expected = [one.heatmap for one in client.explain_batch("single", batch)]
    np.testing.assert_allclose(
        client.explain("single", batch[0, :, 0]).heatmap, expected[0], atol=1e-5
    )
    np.testing.assert_array_equal(
        [one.heatmap for one in client.explain_batch("single", batch[..., 0])], expected
    )


def test_open_lengths_share_a_batch_without_padding(client, models):
    batch = [noise(length, 1, seed=length) for length in (40, 17, 333, 40)]
    for series, result in zip(batch, client.explain_batch("open", batch), strict=True):
        expected = gradcam(models["open"], series, "features", final="final")
        assert_close(
            result.heatmap, over_input(expected.map, models["open"], "features", (len(series),))
        )
    assert [client.explain("open", series).engine for series in batch[:2]] == ["litert", "graph"]
