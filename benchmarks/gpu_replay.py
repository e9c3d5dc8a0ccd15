"""Runs what `gpu_export` wrote through JAX.

It checks the maps, and times them against a prediction and PyTorch. It needs JAX, NumPy and
PyTorch, and fails if an answer in float32 is not the CPU's.
"""

import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card.

import argparse
import json
import sys
from pathlib import Path

import jax
import jax.extend
import numpy as np
import torch

from benchmarks.gpu_bundle import BATCHES, FOLDER, MODELS, program_key, seeded_kernel, shifted
from benchmarks.gpu_torch import HookedGradCam
from benchmarks.timing import interleaved_medians

TOLERANCE = 1e-4
MAX_OVER_FORWARD = 1.1
# The map is further work, so below this XLA has compiled the prediction badly,
# and the ratio would flatter.
MIN_OVER_FORWARD = 0.9
MIN_OVER_PYTORCH = 2  # At a batch of 1.


def compiled(text, resident, device):
    """Like the engine's own call: arrays go to the device, and every result comes back."""
    options = jax.extend.backend.get_compile_options(num_replicas=1, num_partitions=1)
    executable = device.client.compile_and_load(text.tobytes().decode(), [device], options)
    return lambda *arrays: [
        np.asarray(one) for one in executable.execute([*jax.device_put(arrays, device), *resident])
    ]


def error(actual, expected):
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def verdict(met, judged):
    return ("met" if met else "MISSED") if judged else "not judged"


def replay(bundle, device, batches, seconds):
    """Prints a table, and returns the number of wrong answers."""
    manifest = json.loads(str(bundle["manifest"]))
    weights = {
        key.removeprefix("weight "): bundle[key] for key in bundle if key.startswith("weight ")
    }
    weights |= {name: seeded_kernel(name, shape) for name, shape in manifest["seeded"].items()}
    resident = jax.device_put([weights[name] for name in manifest["resident"]], device)
    on_gpu = device.platform == "gpu"
    rival = HookedGradCam(weights, "cuda" if on_gpu else "cpu")
    print(
        f"{'Seeded' if manifest['seeded'] else 'Trained'} weights, "
        f"exported by TensorFlow {manifest['tensorflow']}.\n"
    )
    print(
        "| TF32 | Batch | Map error | PyTorch's | Classes changed "
        "| gradserve, ms | Forward only | PyTorch "
        f"| Over forward only (at most {MAX_OVER_FORWARD}) "
        f"| Speed-up on PyTorch ({MIN_OVER_PYTORCH} at batch 1) |"
    )
    print("|---" * 10 + "|")

    def row(tf32, batch):
        whole, forward = (
            compiled(bundle[program_key(one, batch, tf32)], resident, device)
            for one in ("whole", "forward")
        )
        images, questions = shifted(bundle["image"], batch), bundle["question"].repeat(batch, 0)
        channels_first = np.ascontiguousarray(images.transpose(0, 3, 1, 2))
        sides = {
            "ours": lambda: whole(images, questions),
            "forward": lambda: forward(images),
            "torch": lambda: rival(channels_first),
        }
        ours, alone, theirs = (call() for call in sides.values())
        maps, outputs = bundle["maps"][:batch], bundle["outputs"][:batch]
        errors = [error(one[0], maps) for one in (ours, theirs)] + [
            error(one[-1], outputs) for one in (ours, alone)
        ]
        right = tf32 or np.max(errors) <= TOLERANCE
        changed = np.sum(ours[-1].argmax(axis=1) != outputs.argmax(axis=1))

        ms = interleaved_medians(sides, seconds)
        cost, lead = ms["ours"] / ms["forward"], ms["torch"] / ms["ours"]
        cells = [
            *("on" if tf32 else "off", batch, f"{errors[0]:.1e}", f"{errors[1]:.1e}", changed),
            *(f"{one:.2f}" for one in ms.values()),
            f"{cost:.2f}, {verdict(cost <= MAX_OVER_FORWARD, on_gpu and cost >= MIN_OVER_FORWARD)}",
            f"{lead:.2f}" + f", {verdict(lead >= MIN_OVER_PYTORCH, on_gpu)}" * (batch == 1),
        ]
        print(
            "|",
            " | ".join(map(str, cells)),
            "|" if right else f"| WRONG by {np.max(errors):.1e}",
            flush=True,
        )
        return right

    wrong = 0
    for tf32 in (False, True):
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
        wrong += sum(not row(tf32, batch) for batch in batches)
    return wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=FOLDER, help="default: %(default)s")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--batches", nargs="+", type=int, choices=BATCHES, default=BATCHES)
    parser.add_argument(
        "--seconds", type=float, default=4, help="for each row; default: %(default)s"
    )
    parser.add_argument("--cpu", action="store_true", help="try the script without a GPU")
    arguments = parser.parse_args()
    if not (arguments.cpu or (jax.default_backend() == "gpu" and torch.cuda.is_available())):
        sys.exit("JAX and PyTorch must both see a GPU. Add --cpu to try the script without one.")
    device = jax.devices("cpu" if arguments.cpu else "gpu")[0]
    torch.backends.cudnn.benchmark = True
    print(
        f"{device.device_kind}, JAX {jax.__version__}, PyTorch {torch.__version__}. "
        "Times include transfers."
    )
    wrong = 0
    for name in arguments.models:
        if not (path := arguments.folder / f"{name}.npz").exists():
            sys.exit(f"There is no {path}. `make gpu-export` writes it.")
        print(f"\n{name}. ", end="")
        wrong += replay(np.load(path), device, arguments.batches, arguments.seconds)
    if wrong:
        sys.exit(f"{wrong} rows in float32 differ from the CPU's answers by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
