"""Inputs ten times the usual size.

Linear growth is 10 times; the mark allows a fifth more for caches and noise.
"""

import time
from pathlib import Path

import cv2
import numpy as np

from benchmarks.soak.common import family, kilobytes, saved
from tests.support import zoo
from tests.support.networks import image_model, noise, series_model
from tests.support.serving import serving

MARK = 12


def jpeg(height, width):
    return cv2.imencode(
        ".jpg", np.random.default_rng(0).integers(0, 60, (height, width, 3), np.uint8)
    )[1].tobytes()


KINDS = {
    "series of 200,000 steps": (
        lambda: series_model(3, None),
        {},
        lambda scale: [noise(200_000 * scale, 3)],
    ),
    "image of 0.4 megapixels": (
        zoo.any_height_and_width,
        {},
        lambda scale: [noise(400, 1000 * scale, 3)],
    ),
    "JPEG of 12 megapixels": (
        image_model,
        {"preprocessing": {}},
        lambda scale: [jpeg(3000, 4000 * scale)],
    ),
    "batch of 100 series": (
        lambda: series_model(12, 2000),
        {},
        lambda scale: noise(100 * scale, 2000, 12),
    ),
}


def status_megabytes(server, key):
    return sum(kilobytes(process, "status", key) for process in family(server)) / 1000


def run(folder):
    for name, (build, settings, batch_at) in KINDS.items():
        with serving(
            folder, {"m": {"source": saved(build(), folder / "m.keras"), **settings}}
        ) as server:
            idle, costs = status_megabytes(server, "VmRSS"), []
            for scale in (1, 10):
                batch, times = batch_at(scale), []
                for process in family(server):
                    Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Resets the peak.
                for _ in range(5):
                    start = time.perf_counter()
                    server.client.explain_batch("m", batch)
                    times.append(time.perf_counter() - start)
                costs.append((np.median(times) * 1000, status_megabytes(server, "VmHWM") - idle))
        (time_1, memory_1), (time_10, memory_10) = costs
        yield (
            f"{name}: {time_1:.0f} to {time_10:.0f} ms, {time_10 / time_1:.1f}x",
            time_10 <= MARK * time_1,
        )
        yield (
            f"{name}: {memory_1:.0f} to {memory_10:.0f} MB, {memory_10 / memory_1:.1f}x",
            memory_10 <= MARK * memory_1,
        )
