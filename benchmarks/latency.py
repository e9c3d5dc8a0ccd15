"""One image at a time: gradserve over gRPC against the best hand-written `tf.function` in this process."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import argparse
import tempfile
import threading
import time
from pathlib import Path

import cv2
import keras
import keras_hub
import numpy as np
import psutil
import tensorflow as tf

import gradserve
from benchmarks.timing import interleaved_medians
from gradserve_server.cli.child import ChildServer
from tests.support.networks import enliven

SIZE = 224
PRESET = "hf://timm/resnet50.a1_in1k"


def application(name, folder):
    images = np.random.default_rng(0).standard_normal((4, SIZE, SIZE, 3), np.float32)
    model = enliven(getattr(keras.applications, name)(weights=None, classifier_activation=None), images)
    model.save(path := Path(folder, f"{name}.keras"))
    pooling, dense = model.layers[-2:]
    return str(path), keras.Model(model.input, pooling.input), lambda features: dense(pooling(features))


def preset(name, folder):
    model = keras_hub.models.ImageClassifier.from_preset(PRESET)
    return PRESET, model.backbone, lambda features: model.output_dense(model.pooler(features))


MODELS = {"ResNet50": application, "timm-ResNet50": preset, "MobileNetV2": application}


def hand_written(trunk, head, *, xla):
    """As fast as we know how to write it: a fixed shape, and a tape around the head alone."""

    @tf.function(input_signature=[tf.TensorSpec((1, SIZE, SIZE, 3))], jit_compile=xla)
    def gradcam(image):
        features = trunk(image, training=False)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(features)
            logits = head(features)
            score = tf.reduce_max(logits)
        weights = tf.reduce_mean(tape.gradient(score, features), axis=(1, 2), keepdims=True)
        heat = tf.nn.relu(tf.reduce_sum(weights * features, axis=-1))[0]
        return heat / tf.reduce_max(heat), logits

    def explain(image):
        heat, logits = gradcam(image[None])
        logits.numpy()
        return cv2.resize(heat.numpy(), (SIZE, SIZE))

    return explain


def timed_start(server):
    """Returns the seconds until it is ready, and the peak memory in MB of it and its children together."""
    start, peak, ready = time.perf_counter(), 0, threading.Event()

    def watch():
        nonlocal peak
        parent = psutil.Process(server.process.pid)
        while not ready.wait(0.1):
            try:
                peak = max(peak, sum(one.memory_info().rss for one in [parent, *parent.children(recursive=True)]))
            except psutil.NoSuchProcess:
                continue

    threading.Thread(target=watch, daemon=True).start()
    try:
        server.__enter__()
    finally:
        ready.set()
    return time.perf_counter() - start, peak / 1e6


def measure(name, folder, seconds):
    source, trunk, head = MODELS[name](name, folder)
    cache = {"GRADSERVE_CACHE": str(Path(folder, name))}
    cold = timed_start(server := ChildServer(f"m={source}", environment=cache))
    server.stop()
    cached = timed_start(server := ChildServer(f"m={source}", environment=cache))
    image = np.random.default_rng(1).standard_normal((SIZE, SIZE, 3), np.float32)
    try:
        with gradserve.Client(server.address) as client:
            sides = {
                "tf.function": lambda explain=hand_written(trunk, head, xla=False): explain(image),  # noqa: B008
                "with XLA": lambda explain=hand_written(trunk, head, xla=True): explain(image),  # noqa: B008
                "gradserve": lambda: client.explain("m", image, preprocessed=True).heatmap,
            }
            error = np.abs(sides["gradserve"]() - sides["tf.function"]()).max()
            assert error <= 1e-4, f"{name}: the maps differ by {error}"
            times = interleaved_medians(sides, seconds)
            engine = client.get_model("m").engine
        resident = psutil.Process(server.process.pid).memory_info().rss / 1e6
    finally:
        server.stop()
    speed_up = min(times["tf.function"], times["with XLA"]) / times["gradserve"]
    print(f"{name}: " + ", ".join(f"{side} {ms:.2f} ms" for side, ms in times.items()) + f" ({engine})")
    print(f"  {speed_up:.2f}x the best hand-written function; maps differ by {error:.1e}")
    print(
        f"  cold start {cold[0]:.1f} s, peak {cold[1]:.0f} MB; cached start {cached[0]:.1f} s, peak {cached[1]:.0f} MB"
    )
    print(f"  resident while serving {resident:.0f} MB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--seconds", type=float, default=30, help="timing per model")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for model_name in arguments.models:
            measure(model_name, scratch, arguments.seconds)
