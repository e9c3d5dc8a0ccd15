"""Writes the XLA engine's own function as StableHLO, for `gpu_replay` to run without TensorFlow.

ResNet-18 goes with its trained weights. ResNet-50's kernels are seeded on both sides, to keep the
export under 64 MiB.
"""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import json
from importlib.resources import files

import keras
import keras_hub
import numpy as np
import tensorflow as tf

from benchmarks.gpu_bundle import BATCHES, FOLDER, MODELS, program_key, seeded_kernel, shifted
from gradserve import Options
from gradserve_server.engines import xla
from gradserve_server.engines.base import HeadResults, sample_questions
from gradserve_server.engines.program import questions_spec, specs_of
from gradserve_server.request.options import Plan
from gradserve_server.serving.in_process import InProcessModel
from gradserve_server.settings import Limits, ModelSettings

PHOTO = files("gradserve_server.cli").joinpath("chelsea.png").read_bytes()
SEEDED = {"resnet50"}


def forward(halves, arguments):
    """The prediction alone. Nothing reads the gradient, so it is pruned."""
    questions = tf.constant(sample_questions(arguments[0].shape[0]))
    results = xla.whole(halves, [*arguments, questions])
    return HeadResults.from_list(results, has_views=False).outputs


def opened(network):
    return InProcessModel("gpu", network, ModelSettings(device="CPU:0"), Limits())


def seed(network, variables):
    """Returns the kernels' shapes. The statistics are fitted anew, or activations would explode."""
    shapes = {
        name: tuple(variable.shape)
        for name, variable in variables.items()
        if name.endswith("/kernel")
    }
    for name, shape in shapes.items():
        variables[name].assign(seeded_kernel(name, shape))
    for layer in network._flatten_layers():
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0
            # Weak residual branches, as training gives. Strong ones magnify rounding.
            layer.gamma.assign(
                np.full(layer.gamma.shape, 0.1 if layer.name.endswith("_3_bn") else 1)
            )
            layer.beta.assign(np.full(layer.beta.shape, 0.2))
    network(shifted(opened(network).inputs[0].prepare(PHOTO, False).array, 8), training=True)
    return shapes


def stablehlo(function, arguments, tf32):
    """TensorFlow writes the precision into each convolution and product as it lowers them."""
    tf.config.experimental.enable_tensor_float_32_execution(tf32)
    lowered = tf.function(function.concrete, jit_compile=True).experimental_get_compiler_ir
    text = lowered(*arguments, *function.resident)("stablehlo")
    tf.config.experimental.enable_tensor_float_32_execution(False)
    assert ("HIGHEST" in text) != tf32
    return np.frombuffer(text.encode(), np.uint8)


def export(name):
    network = keras_hub.models.ImageClassifier.from_preset(f"hf://timm/{name}.a1_in1k")
    variables = {"/".join(variable.path.split("/")[-2:]): variable for variable in network.weights}
    seeded = seed(network, variables) if name in SEEDED else {}
    model = opened(network)
    (route,) = model.runners
    plain = model.traced.route(route)
    image = model.inputs[0].prepare(PHOTO, False).array
    question = np.array([Plan(model, Options()).query.question], np.float32)

    # The graph knows its weights by position, and PyTorch needs them by name.
    weights = {key: variable.numpy() for key, variable in variables.items()}
    names = {(value.shape, value.tobytes()): key for key, value in weights.items()}
    resident = []
    for place, value in enumerate(map(np.asarray, plain.program.halves.weights)):
        resident.append(names.get((value.shape, value.tobytes()), f"constant/{place}"))
        weights[resident[-1]] = value

    answers = [
        plain.answer([row[None]], question).as_list() for row in shifted(image, max(BATCHES))
    ]
    maps, _, _, outputs = map(np.concatenate, zip(*answers, strict=True))
    assert maps.any(axis=(1, 2)).all(), "Blank maps would agree for nothing."
    contents = {"image": image, "question": question, "maps": maps, "outputs": outputs}
    for batch in BATCHES:
        images = shifted(image, batch)
        whole = xla.function(plain.program, xla.whole, [*specs_of([images]), questions_spec(batch)])
        alone = xla.function(plain.program, forward, specs_of([images]))
        for tf32 in (False, True):
            contents[program_key("whole", batch, tf32)] = stablehlo(
                whole, [images, question.repeat(batch, 0)], tf32
            )
            contents[program_key("forward", batch, tf32)] = stablehlo(alone, [images], tf32)
    contents |= {f"weight {key}": value for key, value in weights.items() if key not in seeded}
    manifest = {"resident": resident, "seeded": seeded, "tensorflow": tf.__version__}
    np.savez_compressed(path := FOLDER / f"{name}.npz", manifest=json.dumps(manifest), **contents)
    print(f"{path}: {path.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in MODELS:
        export(name)
