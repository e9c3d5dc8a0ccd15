"""Heat must land on the pixel that caused it, whatever the model does to its input on the way."""

import keras
import numpy as np
import pytest
from keras import layers

from gradserve_server import Explainer


def copying(size=1, padding="valid"):
    """A convolution that passes on the centre of its window."""
    return layers.Conv2D(
        1,
        size,
        padding=padding,
        kernel_initializer=lambda shape, dtype: np.pad([[[[1.0]]]], [[size // 2]] * 2 + [[0]] * 2),
    )


def explain_spike(shape, *steps):
    model = keras.Sequential([keras.Input(shape), *steps, copying(), layers.GlobalAveragePooling2D()])
    spike = np.zeros((16, 24, 1))
    spike[9, 14] = 1
    return Explainer(model, engine="graph", deterministic=True).explain(spike)


@pytest.mark.parametrize(
    "steps",
    [
        lambda: [layers.Cropping2D(((6, 1), (0, 8)))],
        lambda: [copying(3, "same"), layers.Cropping2D(((8, 0), (4, 0)))],
        lambda: [layers.ZeroPadding2D(((0, 9), (7, 0))), copying(3, "same")],
        lambda: [layers.ZeroPadding2D(3), copying(7)],
        lambda: [layers.ZeroPadding2D(((5, 0), (0, 0))), copying(), layers.Cropping2D(((5, 0), (2, 0)))],
        lambda: [layers.Lambda(lambda x: x[:, ::-1]), layers.Cropping2D(((3, 0), (0, 0))), layers.Permute((2, 1, 3))],
        lambda: [copying(), layers.UpSampling2D((2, 3))],
    ],
    ids=["crop", "crop after a filter", "pad", "pad for a filter", "pad and crop", "flip, crop, turn", "upsample"],
)
def test_a_spike_stays_where_it_is(steps):
    result = explain_spike((16, 24, 1), *steps())
    assert result.heatmap.shape == (16, 24)
    assert np.argwhere(result.heatmap > 0.01).tolist() == [[9, 14]]


@pytest.mark.parametrize(
    ("shape", "step"),
    [
        ((None, None, 1), lambda: layers.Cropping2D(((4, 0), (0, 0)))),
        ((None, None, 1), lambda: layers.Resizing(16, 16, crop_to_aspect_ratio=True)),
        ((16, 24, 1), lambda: layers.Resizing(24, 24, pad_to_aspect_ratio=True)),
    ],
    ids=["crop of any size", "crop to a square", "letterbox"],
)
def test_a_map_that_cannot_be_placed_is_not_stretched(shape, step):
    result = explain_spike(shape, step())
    assert not result.options.resize
    assert result.heatmap.shape == step()(np.zeros((1, 16, 24, 1))).shape[1:3]
