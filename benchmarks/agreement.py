"""Each method's map from a gradserve server against pytorch-grad-cam's, on equal weights and input.

Three differences are printed. The first is of the maps as each side returns them. The second scales
ours from minimum to maximum, as the library does. The third gives its map our definition and
scaling, and must be rounding alone.
"""

import argparse
import itertools
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import cv2
import numpy as np

from benchmarks.compare.sides import min_max
from benchmarks.workers import Worker, peer_python
from tests.support.serving import serving

METHODS = ("gradcam", "gradcam++", "xgradcam", "hirescam", "layercam", "ablationcam", "eigencam")
MODEL = "resnet18.a1_in1k"
LAYERS = {4: "stack3_block1_out", 3: "stack2_block1_out"}  # By timm's number for the stage.
TOLERANCE = 1e-4


def image():
    pixels = cv2.imread(str(files("gradserve_server.cli") / "chelsea.png"), cv2.IMREAD_COLOR_RGB)
    return np.float32(
        (cv2.resize(pixels, (224, 224)) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    )


def compare(methods, client, peer):
    """Prints a line for each map, and returns how many disagree."""
    sample, disagreements = image(), 0
    logits = client.explain("m", sample, preprocessed=True).outputs
    # One class with a score of each sign, since Ablation-CAM's definitions part at a negative one.
    targets = [
        int(logits.argmax()),
        int(np.where(logits < min(logits.max(), 0), logits, -np.inf).argmax()),
    ]
    print(
        f"{'Stage':7}{'Logit':7}{'Method':13}"
        f"{'Returned':10}{'Min-max':10}{'Aligned':10}Definition changed"
    )
    for (stage, layer), target, method in itertools.product(LAYERS.items(), targets, methods):
        ours = client.explain(
            "m", sample, preprocessed=True, layer=layer, target=target, method=method
        ).heatmap
        theirs, aligned, change = peer.call(
            "agreement_peer:maps", MODEL, sample, stage, method, target
        )
        gaps = [
            np.abs(one - other).max()
            for one, other in ((ours, theirs), (min_max(ours), theirs), (ours, aligned))
        ]
        agrees = ours.any() and gaps[-1] <= TOLERANCE
        disagreements += not agrees
        figures = "".join(f"{gap:<10.1e}" for gap in gaps)
        print(
            f"{stage:<7}{logits[target]:<7.2f}{method:13}{figures}{change}"
            f"{'' if agrees else ' DISAGREES'}",
            flush=True,
        )
    return disagreements


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", choices=METHODS, nargs="+", default=METHODS)
    arguments = parser.parse_args()
    with (
        Worker(peer_python("torch")) as peer,
        tempfile.TemporaryDirectory() as folder,
        serving(Path(folder), {"m": {"source": f"hf://timm/{MODEL}"}}) as server,
    ):
        disagreements = compare(arguments.methods, server.client, peer)
    sys.exit(f"{disagreements} maps disagree." if disagreements else 0)


if __name__ == "__main__":
    main()
