"""Each method, through a server, against NumPy."""

import itertools

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from keras import layers

import gradserve
from gradserve_server import Explainer
from tests.support import zoo
from tests.support.eager import assert_close, by_method, gradcam
from tests.support.fields import over_input
from tests.support.networks import enliven, noise
from tests.support.serving import metric, request, serving
from tests.support.waiting import wait_until

METHODS = ("gradcam", "gradcam++", "xgradcam", "hirescam", "layercam", "ablationcam", "eigencam")
IMAGE = noise(20, 28, 3)


def raw_map(explain, *arguments, **options):
    return explain(*arguments, resize=False, normalize=False, **options).heatmap


def assert_rectified(actual, signed):
    assert np.abs(actual - np.maximum(signed, 0)).max() <= 1e-4 * np.abs(signed).max() > 0


@pytest.mark.parametrize("name", ["image", "xla"])
def test_the_methods_match_numpy_and_differ_from_each_other(server, models, name):
    found = gradcam(models["image"], IMAGE, "features", final="final")
    compilations = metric(server, "gradserve_compilations_total")
    maps = [server.client.explain(name, IMAGE, method=method).heatmap for method in METHODS]
    assert metric(server, "gradserve_compilations_total") == compilations
    for method, heatmap in zip(METHODS, maps, strict=True):
        raw = np.maximum(by_method(method, found), 0)
        assert_close(heatmap, over_input(raw / raw.max(), models["image"], "features", (20, 28)))
    assert min(np.abs(one - other).max() for one, other in itertools.combinations(maps, 2)) > 0.02


@given(
    seed=st.integers(0, 2**31),
    method=st.sampled_from(METHODS),
    layer=st.sampled_from(["early", "pool", "features"]),
    target=st.integers(0, 4),
    score=st.sampled_from(["logit", "output"]),
    counterfactual=st.booleans(),
)
def test_any_method_with_any_options_matches_numpy(
    client, models, seed, method, layer, target, score, counterfactual
):
    image, final = noise(20, 28, 3, seed=seed), "final" if score == "logit" else None
    found = gradcam(
        models["image"], image, layer, final=final, target=target, sign=-1 if counterfactual else 1
    )
    options = {"layer": layer, "target": target, "score": score, "counterfactual": counterfactual}
    assert_rectified(
        raw_map(client.explain, "image", image, method=method, **options), by_method(method, found)
    )


@pytest.mark.parametrize(
    ("shape", "kind", "filters"),
    [((40, 2), layers.Conv1D, 8), ((7, 2), layers.Conv1D, 300), ((6, 7, 8, 1), layers.Conv3D, 8)],
    ids=["series", "more channels than positions or rows", "volume"],
)
def test_series_and_volumes(shape, kind, filters):
    model = enliven(
        zoo.stack(shape, zoo.conv("features", filters, kind), *zoo.classify(layers.Flatten)), None
    )
    explainer, sample = Explainer(model, engine="graph"), noise(*shape)
    found = gradcam(model, sample, "features", final="final")
    for method in METHODS:
        assert_rectified(
            raw_map(explainer.explain, sample, method=method), by_method(method, found)
        )


@pytest.mark.parametrize("method", METHODS)
def test_a_batch_and_a_stream_give_what_single_calls_give(client, method):
    batch, options = noise(7, 64, 3), {"method": method, "top_k": 2, "normalize": False}
    alone = np.array(
        [
            [one.heatmap for one in client.explain("series", sample, **options).maps]
            for sample in batch
        ]
    )
    for results in (
        client.explain_batch("series", batch, **options),
        client.explain_stream("series", batch, **options),
    ):
        assert_close(np.array([[one.heatmap for one in result.maps] for result in results]), alone)


@pytest.mark.parametrize("method", METHODS)
def test_no_activation_at_all_is_blank_and_not_nan(client, method):
    result = client.explain("single", np.zeros((64, 1)), method=method)
    assert result.blank
    assert not result.heatmap.any()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "sample", [np.full((40, 1), 3e38), np.ones((7, 1))], ids=["overflows", "too short"]
)
def test_a_sample_that_gives_no_map_is_the_callers_fault(client, method, sample):
    with pytest.raises(gradserve.InvalidArgument):
        client.explain("open", sample, method=method)


def test_a_vanishing_denominator_counts_as_nothing():
    """The first channel has g = 1 and ΣA = -2, so 2 + g·ΣA is 0."""
    steps = [layers.Conv1D(2, 1, name="features"), layers.Flatten(), layers.Dense(1)]
    model = zoo.stack((2, 2), *steps)
    model.set_weights([np.eye(2)[None], np.zeros(2), np.ones((4, 1)), np.zeros(1)])
    heatmap = raw_map(
        Explainer(model, engine="graph").explain, [[1, 2], [-3, 4]], method="gradcam++"
    )
    np.testing.assert_allclose(heatmap, np.array([2, 4]) * 2 / (2 + 6), rtol=1e-6)


def test_eigencam_ignores_the_class(client):
    first, second = client.explain("image", IMAGE, method="eigencam", top_k=2).maps
    np.testing.assert_array_equal(first.heatmap, second.heatmap)
    alone = client.explain("image", IMAGE, method="eigencam", target=second.target)
    assert_close(alone.heatmap, first.heatmap)
    assert second.score == alone.score < first.score


def test_ablation_of_class_zero_of_a_sigmoid_scores_one_less_p(client, models):
    series = noise(64, 3)
    found = gradcam(models["binary"], series, "features", target=0, sign=-1)
    drops = [(found.value - found.score_without(k)) / (1 + found.value) for k in range(12)]
    heatmap = raw_map(
        client.explain, "binary", series, method="ablationcam", target="no", score="output"
    )
    assert_rectified(heatmap, found.activations @ drops)


@pytest.mark.parametrize("batch_size", [None, 1], ids=["mixes its samples", "fixed batch"])
def test_a_head_that_cannot_be_batched_is_ablated_singly(batch_size):
    class Centring(layers.Layer):
        def call(self, inputs):
            centred = inputs - 0.5 * keras.ops.mean(inputs, axis=0)
            return keras.ops.reshape(inputs, (1, 38, 8)) if batch_size else centred

    steps = [zoo.conv("features", kind=layers.Conv1D), Centring(), *zoo.classify(layers.Flatten)]
    model = enliven(keras.Sequential([keras.Input((40, 2), batch_size), *steps]), None)
    explainer, sample = Explainer(model, engine="graph", layer="features"), noise(40, 2)
    found = gradcam(model, sample, "features", final="final")
    assert_rectified(
        raw_map(explainer.explain, sample, method="ablationcam"), by_method("ablationcam", found)
    )


def test_an_ablation_lets_other_calls_pass_and_stops_at_its_deadline(tmp_path):
    """In full it would take many minutes: 16,384 runs of a head with 2 billion multiplications."""
    steps = [
        layers.Conv1D(16384, 1, name="features"),
        layers.Conv1D(512, 1),
        *zoo.classify(layers.GlobalMaxPooling1D),
    ]
    zoo.stack((250, 1), *steps).save(tmp_path / "m.keras")
    with serving(
        tmp_path, {"m": {"source": "m.keras", "engine": "graph", "layer": "features"}}
    ) as server:
        call = request("m", sample := noise(250, 1), options={"method": "ablationcam"})
        ablation = server.stub.Explain.future(call)
        wait_until(lambda: metric(server, "gradserve_batch_size_count"))
        assert server.client.explain("m", sample, timeout=60).heatmap.shape == (250,)
        assert ablation.cancel()

        def expire_and_count_runs():
            with pytest.raises(gradserve.DeadlineExceeded):
                server.client.explain("m", sample, method="ablationcam", timeout=0.5)
            wait_until(lambda: metric(server, "gradserve_in_flight_requests") == 0)
            return metric(server, "gradserve_batch_size_count")

        # Ablations run one at a time. The third run shows that the cancelled one ended, the fourth
        # that the third did.
        wait_until(lambda: expire_and_count_runs() >= 4, 60)
