"""`gradserve explain` on a folder, start-up included, against a bare stream of the same data.

Run as `python -m benchmarks.files`. The ECG model needs GRADSERVE_TEST_DATA.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from importlib.resources import files
from pathlib import Path

import cv2
import numpy as np

import gradserve
from gradserve.drawing import draw
from gradserve_server.tools.child_server import ChildServer
from gradserve_server.tools.files.reading import read_samples

PHOTO_SIZE = (500, 375)  # The most common size in ImageNet.
LEADS = "I,II,III,aVR,aVL,aVF,V1,V2,V3,V4,V5,V6"
WARM_UP = 32


def write_photos(folder, count):
    """Different crops of one photo."""
    random = np.random.default_rng(0)
    pixels = cv2.imread(str(files("gradserve_server.cli") / "chelsea.png"))
    for number in range(count):
        top, left, bottom, right = random.integers(1, 40, 4)
        path = folder / f"{number:04}.jpg"
        cv2.imwrite(
            path,
            cv2.resize(pixels[top:-bottom, left:-right], PHOTO_SIZE),
            [cv2.IMWRITE_JPEG_QUALITY, 90],
        )
        yield path.read_bytes()


def write_ecgs(folder, count):
    """Synthetic beats, each a P, an R and a T wave: 4 seconds of 12 leads at 500 Hz, in mV."""
    random = np.random.default_rng(0)
    seconds = np.arange(2000)[:, None] / 500
    for number in range(count):
        phase = seconds % random.uniform(0.7, 1.1)
        waves = [(0.15, random.uniform(0.02, 0.2), 0.025), (1, 0.35, 0.012), (0.3, 0.58, 0.045)]
        beat = sum(height * np.exp(-(((phase - at) / width) ** 2)) for height, at, width in waves)
        leads = (beat * random.normal(0.5, 0.7, 12) + random.normal(0, 0.005, (2000, 12))).round(3)
        table = np.hstack([seconds, leads])
        np.savetxt(
            folder / f"{number:04}.csv", table, "%.3f", ",", header=f"time,{LEADS}", comments=""
        )
        yield leads.astype(np.float32)


def stream(client, samples):
    start = time.perf_counter()
    for result in client.explain_stream("model", samples):
        assert result.error is None, result.error
    return time.perf_counter() - start


def command(address, folder, count, *flags):
    """Returns the seconds that passed, and the seconds of CPU that the command took."""
    with tempfile.TemporaryDirectory() as out:
        line = [
            sys.executable,
            "-m",
            "gradserve_server",
            "explain",
            folder,
            "--address",
            address,
            "--out",
            out,
        ]
        before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        printed = subprocess.run(
            [*line, "--json", *flags], check=True, stdout=subprocess.PIPE
        ).stdout
        seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    assert len(printed.splitlines()) == count
    return seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def cpu_milliseconds(work, repeats=200):
    return (
        min(timeit.repeat(work, timer=time.process_time, number=repeats, repeat=3)) / repeats * 1000
    )


def table_parts(client, path):
    """What one table costs to read and to draw, and how much of the drawing is JPEG's own."""
    inputs = client.get_model("model").inputs
    (read,) = read_samples(path, inputs)
    result = client.explain("model", read.sample)
    pixels = cv2.imdecode(
        np.frombuffer(draw(result, read.sample, channels=read.channels), np.uint8), cv2.IMREAD_COLOR
    )
    cv2.setNumThreads(0)  # As in the command.
    parts = {
        "reading": lambda: list(read_samples(path, inputs)),
        "the picture": lambda: draw(result, read.sample, channels=read.channels, format="jpeg"),
        "of it JPEG": lambda: cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 90]),
    }
    return ", ".join(f"{name} {cpu_milliseconds(work):.2f}" for name, work in parts.items())


def compare(title, source, write, count, rounds):
    with (
        tempfile.TemporaryDirectory() as folder,
        ChildServer(f"model={source}") as server,
        gradserve.Client(server.address) as client,
    ):
        samples = list(write(Path(folder), count))
        stream(client, samples[:WARM_UP])
        streams, commands = [], {"with pictures": [], "--picture none": []}
        for _ in range(rounds):
            streams.append(stream(client, samples))
            commands["with pictures"].append(command(server.address, folder, count))
            commands["--picture none"].append(
                command(server.address, folder, count, "--picture", "none")
            )
        start_up, _ = command(server.address, min(Path(folder).iterdir()), 1)
        print(
            f"{title}, {count} files, engine {client.get_model('model').engine}, median of {rounds}"
        )
        if write is write_ecgs:
            print(f"  ms of CPU for one file: {table_parts(client, min(Path(folder).iterdir()))}")
    streamed = statistics.median(streams)
    print(f"  {'explain_stream':16}{count / streamed:8.1f} a second")
    for name, runs in commands.items():
        seconds, cpu = map(statistics.median, zip(*runs, strict=True))
        print(
            f"  {name:16}{count / seconds:8.1f} a second, {streamed / seconds:4.0%} of the stream, "
            f"{cpu / count * 1000:.1f} ms of CPU a file"
        )
    print(f"  One file alone takes {start_up:.2f} s.", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["photos", "ecg"])
    arguments = parser.parse_args()
    sizes = arguments.count, arguments.rounds
    if arguments.only != "ecg":
        compare("ResNet-50 on JPEG photos", "hf://timm/resnet50.a1_in1k", write_photos, *sizes)
    if arguments.only != "photos":
        if data := os.environ.get("GRADSERVE_TEST_DATA"):
            compare(
                "The ECG model on CSV files", Path(data, "ecg-avb/model.json"), write_ecgs, *sizes
            )
        else:
            print(
                "Skipped the ECG model: GRADSERVE_TEST_DATA does not name a folder of real models."
            )


if __name__ == "__main__":
    main()
