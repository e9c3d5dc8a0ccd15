"""Each feature through each interface, on small and large inputs."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import argparse
import asyncio
import tempfile
import time
from functools import partial
from pathlib import Path

import cv2
import keras
import keras_hub
import numpy as np
import tensorflow as tf
from keras import layers

import gradserve
from benchmarks.timing import interleaved_medians
from gradserve_server import Explainer
from tests.support.networks import enliven, noise
from tests.support.serving import serving

RESNET, VIT = "hf://timm/resnet50.a1_in1k", "hf://google/vit-base-patch16-224"
PIXELS = cv2.imread(str(Path(__file__).parents[1] / "server/gradserve_server/cli/chelsea.png"))
TENSOR = cv2.resize(PIXELS, (224, 224))[..., ::-1].copy()
METHODS = ("gradcam++", "xgradcam", "hirescam", "layercam", "eigencam")
ABLATED_CHANNELS = 64


def report(title, sides, seconds):
    """Each side is a call, or a call and the number of samples in it. Ratios are to the first."""
    sides = {name: side if isinstance(side, tuple) else (side, 1) for name, side in sides.items()}
    times = interleaved_medians({name: call for name, (call, _) in sides.items()}, seconds)
    times = {name: ms / sides[name][1] for name, ms in times.items()}
    first = next(iter(times.values()))
    print(
        title,
        *(f"  {name}: {ms:.2f} ms, {ms / first:.2f}x" for name, ms in times.items()),
        sep="\n",
        flush=True,
    )


def convolutions(shape, kind=layers.Conv1D, pooling=layers.GlobalAveragePooling1D, size=5):
    steps = [kind(filters, size, strides=2, activation="relu") for filters in (16, 32, 32, 64)]
    return enliven(
        keras.Sequential([keras.Input(shape), *steps, pooling(), layers.Dense(5, "softmax")]), None
    )


def small(folder):
    (model := convolutions((1000, 12))).save(folder / "m.keras")
    explainer, series, batch = Explainer(model), noise(1000, 12), noise(64, 1000, 12)
    with serving(folder, {"m": {"source": "m.keras"}}) as server, asyncio.Runner() as runner:
        client, asynchronous = server.client, gradserve.AsyncClient(server.address)

        async def unary_calls():
            return [await asynchronous.explain("m", sample) for sample in batch]

        async def stream():
            return [result async for result in asynchronous.explain_stream("m", batch)]

        explain = partial(client.explain, "m", series)
        sides = {
            "unary": explain,
            "Explainer": partial(explainer.explain, series),
            "batch of 64": (partial(client.explain_batch, "m", batch), 64),
            "stream of 64": (lambda: list(client.explain_stream("m", batch)), 64),
            "async unary": (lambda: runner.run(unary_calls()), 64),
            "async stream of 64": (lambda: runner.run(stream()), 64),
            "top_k=5": partial(explain, top_k=5),
            "layercam": partial(explain, method="layercam"),
            "ablationcam": partial(explain, method="ablationcam"),
            "similar_to": partial(explain, similar_to=noise(5)),
            "regions alone": partial(explain, regions=True, format="none"),
            "PNG picture": partial(explain, format="png"),
        }
        report("Conv1D on (1000, 12)", sides, 10)
        runner.run(asynchronous.close())


def resnet(folder):
    jpeg = cv2.imencode(".jpg", cv2.resize(PIXELS, (4000, 3000)))[1].tobytes()
    with serving(folder, {"m": {"source": RESNET}}) as server:
        explain = partial(server.client.explain, "m", TENSOR)
        sides = {"uint8 tensor": explain, "top_k=5": partial(explain, top_k=5)}
        report(
            "ResNet-50", sides | {method: partial(explain, method=method) for method in METHODS}, 40
        )
        sides = {
            "uint8 tensor": explain,
            "regions": partial(explain, regions=True),
            "JPEG picture": partial(explain, format="jpeg"),
            "12-megapixel JPEG": partial(server.client.explain, "m", jpeg),
            "12-megapixel JPEG, and its picture": partial(
                server.client.explain, "m", jpeg, format="jpeg"
            ),
            "unlisted layer, one stage back": partial(explain, layer="stack2_block5_out"),
        }
        report("ResNet-50", sides, 12)
        ours = interleaved_medians({"": partial(explain, method="ablationcam")}, 1)[""] / 1000
    whole = ablation_through_the_network()
    print(
        f"  ablationcam: {ours:.2f} s, "
        f"{whole / ours:.0f}x faster than {whole:.0f} s through the whole network"
    )


def ablation_through_the_network():
    """Seconds for all 2,048 channels, scaled up from those timed, at the best of 3 batch sizes."""
    model = keras_hub.models.ImageClassifier.from_preset(RESNET)
    run = tf.function(
        lambda images, kept: model.output_dense(model.pooler(model.backbone(images) * kept))
    )
    times = []
    for size in (1, 8, 32):
        images, kept = (
            np.stack([noise(224, 224, 3)] * size),
            1 - np.eye(2048, dtype=np.float32)[:, None, None],
        )
        run(images, kept[:size])
        start = time.perf_counter()
        for first in range(0, ABLATED_CHANNELS, size):
            run(images, kept[first : first + size]).numpy()
        times.append(time.perf_counter() - start)
    return min(times) * 2048 / ABLATED_CHANNELS


def large(folder):
    convolutions((None, 12)).save(folder / "open.keras")
    convolutions((96, 96, 96, 1), layers.Conv3D, layers.GlobalAveragePooling3D, 3).save(
        folder / "volume.keras"
    )
    models = {
        "open": {"source": "open.keras"},
        "volume": {"source": "volume.keras"},
        "vit": {"source": VIT},
    }
    with serving(folder, models) as server:
        explain, volume = server.client.explain, noise(96, 96, 96, 1)
        sides = {
            "Conv1D of any length, on 1,000 steps": partial(explain, "open", noise(1000, 12)),
            "on 100,000 steps": partial(explain, "open", noise(100_000, 12)),
            "Conv3D on 96 x 96 x 96": partial(explain, "volume", volume),
            "its regions alone": partial(explain, "volume", volume, regions=True, format="none"),
            "ViT-B/16": partial(explain, "vit", TENSOR),
        }
        report("Other inputs", sides, 8)


if __name__ == "__main__":
    parts = {"small": small, "resnet": resnet, "large": large}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
