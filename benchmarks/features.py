"""Each feature through each interface, on a small model and a large one."""

import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import tempfile
from pathlib import Path

import cv2
import keras
from keras import layers

from benchmarks.timing import interleaved_medians
from gradserve_server import Explainer
from tests.support.networks import enliven, noise
from tests.support.serving import serving

RESNET = "hf://timm/resnet50.a1_in1k"
PHOTO = Path(__file__).parents[1] / "server/gradserve_server/cli/chelsea.png"


def report(title, sides, seconds):
    """Each side is a call and the number of samples in it."""
    times = interleaved_medians({name: call for name, (call, _) in sides.items()}, seconds)
    print(title, *(f"  {name}: {ms / sides[name][1]:.2f} ms a sample" for name, ms in times.items()), sep="\n")


def main(folder):
    convolutions = [layers.Conv1D(filters, 5, strides=2, activation="relu") for filters in (16, 32, 32, 64)]
    head = [layers.GlobalAveragePooling1D(), layers.Dense(5, "softmax")]
    small = enliven(keras.Sequential([keras.Input((1000, 12)), *convolutions, *head]), None)
    small.save(folder / "small.keras")
    explainer, series, batch = Explainer(small), noise(1000, 12), noise(64, 1000, 12)
    pixels = cv2.imread(str(PHOTO))
    tensor, jpeg = cv2.resize(pixels, (224, 224)), cv2.imencode(".jpg", cv2.resize(pixels, (4000, 3000)))[1].tobytes()
    with serving(folder, {"small": {"source": "small.keras"}, "resnet": {"source": RESNET}}) as server:
        client = server.client
        sides = {
            "Explainer": (lambda: explainer.explain(series), 1),
            "unary": (lambda: client.explain("small", series), 1),
            "unary, top_k=5": (lambda: client.explain("small", series, top_k=5), 1),
            "batch of 64": (lambda: client.explain_batch("small", batch), 64),
            "stream of 64": (lambda: list(client.explain_stream("small", batch)), 64),
        }
        report("Conv1D on (1000, 12)", sides, 8)
        sides = {
            "uint8 tensor": (lambda: client.explain("resnet", tensor), 1),
            "top_k=5": (lambda: client.explain("resnet", tensor, top_k=5), 1),
            "12-megapixel JPEG": (lambda: client.explain("resnet", jpeg), 1),
            "unlisted layer, one stage back": (lambda: client.explain("resnet", tensor, layer="stack2_block5_out"), 1),
            "stream of 8": (lambda: list(client.explain_stream("resnet", [tensor] * 8)), 8),
        }
        report("Pretrained ResNet-50", sides, 15)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
