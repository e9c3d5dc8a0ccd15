import itertools
import subprocess
import sys

import numpy as np
import pytest

import gradserve
from tests.support.networks import noise

SERIES = np.round(noise(64, 3) * 8)


def test_it_imports_without_tensorflow():
    check = "import sys, gradserve; sys.exit(bool({'tensorflow', 'gradserve_server', 'cv2'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.mark.parametrize(
    "form",
    [SERIES.astype(dtype) for dtype in (">f4", "f8", "f2", ">i2", "i8")]
    + [np.asfortranarray(SERIES), np.repeat(SERIES, 2, axis=0)[::2], SERIES.tolist(), {"series": SERIES}],
)
def test_any_form_of_array_gives_the_same_map(client, form):
    heatmap = client.explain("series", form).heatmap
    np.testing.assert_array_equal(heatmap, client.explain("series", SERIES).heatmap)
    assert heatmap.flags.writeable


def test_a_failed_sample_keeps_its_place_in_a_stream(client):
    results = list(client.explain_stream("series", [SERIES, "text", SERIES.T, SERIES]))
    assert [type(result.error) for result in results] == [type(None), *[gradserve.InvalidArgument] * 2, type(None)]
    assert "str data" in str(results[1].error)
    with pytest.raises(gradserve.InvalidArgument, match="Transpose"):
        _ = results[2].heatmap
    np.testing.assert_allclose(results[0].heatmap, results[3].heatmap, atol=1e-5)


def test_a_failing_source_raises_after_its_samples_are_answered(client):
    def source():
        yield SERIES
        raise KeyError("mine")

    results = client.explain_stream("series", source())
    assert next(results).error is None
    with pytest.raises(KeyError, match="mine"):
        next(results)


def test_an_endless_source_can_be_left(client):
    results = client.explain_stream("series", itertools.repeat(SERIES))
    assert all(result.error is None for result in itertools.islice(results, 200))
    results.close()
