"""One member of every keras.applications family, and keras-hub's Swin: bare, and under a
transfer-learning head.
"""

import keras
import keras_hub
import numpy as np
import pytest
from keras import layers

from tests.support.eager import assert_close, find, gradcam, signed_map, stretch
from tests.support.fields import over_input
from tests.support.networks import enliven
from tests.support.serving import serving

pytestmark = pytest.mark.sweep

SHAPE = (128, 160, 3)
LAST_FEATURE_MAPS = {
    "ConvNeXtTiny": None,  # A residual sum, which is an op and not a layer.
    "DenseNet121": "relu",
    "EfficientNetB0": "top_activation",
    "EfficientNetV2B0": "top_activation",
    "InceptionResNetV2": "conv_7b_ac",
    "InceptionV3": "mixed10",
    "MobileNet": "conv_pw_13_relu",
    "MobileNetV2": "out_relu",
    "MobileNetV3Small": "activation_17",
    "NASNetMobile": "activation_187",
    "ResNet50": "conv5_block3_out",
    "ResNet50V2": "post_relu",
    "VGG16": "block5_conv3",
    "Xception": "block14_sepconv2_act",
}


def photos(count, shape=SHAPE):
    """Blocks of colour with noise on them, from 0 to 255."""
    random = np.random.default_rng(0)
    blocks = (
        random.uniform(20, 235, (count, shape[0] // 32, shape[1] // 32, 3))
        .repeat(32, 1)
        .repeat(32, 2)
    )
    return (blocks + random.uniform(-20, 20, blocks.shape)).astype(np.float32)


def check(model, image, layer, final, folder, view=None):
    model.save(folder / "model.keras")
    with serving(folder, {"m": {"source": "model.keras", "deterministic": True}}) as server:
        actual, _ = signed_map(server.client.explain, "m", image)
        resized = server.client.explain("m", image)
    expected = gradcam(model, image, layer, final=final, view=view)
    error = np.abs(actual - expected.signed).max() / np.abs(expected.signed).max()
    print(
        f"\n{folder.name}: {resized.layer} on {resized.engine}, {resized.options.align}, error "
        f"{error:.1e}"
    )
    assert_close(actual, expected.signed)
    if view:  # Patches tile the image.
        assert_close(resized.heatmap, stretch(expected.map, image.shape[:2]))
    else:
        assert_close(resized.heatmap, over_input(expected.map, model, layer, image.shape[:2]))
    return resized.layer


@pytest.mark.parametrize("nested", [False, True], ids=["bare", "nested"])
@pytest.mark.parametrize("family", LAST_FEATURE_MAPS)
def test_family(family, nested, tmp_path):
    keras.backend.clear_session()
    model = base = getattr(keras.applications, family)(
        weights=None, input_shape=SHAPE, include_top=not nested
    )
    rescales = any(
        isinstance(layer, layers.Rescaling | layers.Normalization)
        for layer in base._flatten_layers()
    )
    images = photos(8) if rescales else photos(8) / 127.5 - 1
    if nested:
        head = [
            layers.GlobalAveragePooling2D(),
            layers.Dropout(0.2),
            layers.Dense(64, "relu"),
            layers.Dense(7, "softmax"),
        ]
        model = keras.Sequential([keras.Input(SHAPE), layers.RandomFlip(), base, *head])
    enliven(model, images)
    base.trainable = False

    name = LAST_FEATURE_MAPS[family]
    if name:
        layer = find(model, name)
    elif nested:  # Without its top, ConvNeXt ends in a normalisation.
        name = (layer := base.layers[-1]).name
    else:
        layer = [op for op in base.operations if type(op).__name__ == "Add"][-1]
    assert name in (None, check(model, images[0], layer, model.layers[-1].name, tmp_path))


def test_swin(tmp_path):
    shape = (224, 224, 3)
    backbone = keras_hub.models.SwinTransformerBackbone(
        image_shape=shape, embed_dim=24, depths=(2, 2, 2, 2), num_heads=(1, 2, 4, 8), window_size=7
    )
    head = [layers.GlobalAveragePooling1D(), layers.Dense(7, "softmax", name="final")]
    model = enliven(keras.Sequential([keras.Input(shape), backbone, *head]), None)
    check(
        model,
        photos(1, shape)[0] / 127.5 - 1,
        backbone,
        "final",
        tmp_path,
        lambda calls: calls[0].reshape(7, 7, -1),
    )
