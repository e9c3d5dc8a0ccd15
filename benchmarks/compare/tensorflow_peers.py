"""The TensorFlow libraries, on the very file that gradserve serves.

Each is told the class, and built once.
"""

import keras
import numpy as np
import scipy.ndimage
import tensorflow as tf

from benchmarks.compare.sides import min_max


def xplique(case):
    from xplique.attributions import GradCAM

    explainer = GradCAM(keras.saving.load_model(case["path"]), conv_layer=case["layer"])
    batch, one_hot = (
        case["sample"][None],
        np.eye(len(case["logits"]), dtype=np.float32)[[case["target"]]],
    )

    def explain():
        return min_max(explainer.explain(batch, one_hot).numpy()[0, ..., 0])

    # If it cannot run this model, the report should give its words and not those of the last line.
    explain()
    return explain, min_max(
        tf.image.resize(case["coarse"][..., None], batch.shape[1:-1], "bicubic").numpy()[..., 0]
    )


def tf_keras_vis(case):
    from tf_keras_vis.gradcam import Gradcam
    from tf_keras_vis.utils.scores import CategoricalScore

    explainer = Gradcam(keras.saving.load_model(case["path"]), clone=False)
    score, batch = CategoricalScore(case["target"]), case["sample"][None]

    def explain():
        return explainer(
            score, batch, penultimate_layer=case["layer"], seek_penultimate_conv_layer=False
        )[0]

    factors = np.divide(batch.shape[1:-1], case["coarse"].shape)
    return explain, min_max(scipy.ndimage.zoom(case["coarse"], factors, order=1))


SIDES = {"Xplique": xplique, "tf-keras-vis": tf_keras_vis}
