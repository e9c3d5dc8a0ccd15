"""The table: the models that each row needs, what is measured on them, and the targets."""

import statistics
from typing import NamedTuple

OURS = "gradserve"
RESNET = "timm-ResNet50"
SERIES = "Conv1D"
MOBILE = ("MobileNetV2", "EfficientNetB0")
# Any name in keras.applications will do.
# Nothing in gradserve was tuned for speed on these families.
SIX = ("DenseNet121", "InceptionV3", "Xception", "NASNetMobile", "ConvNeXtTiny", "VGG16")

MATRIX_SIZE = 2048
CALLERS = 32
LIBRARIES = ("Xplique", "tf-keras-vis", "Captum", "TorchCAM", "pytorch-grad-cam")
TUNED = tuple(f"tuned {name}" for name in LIBRARIES[2:])
FUNCTIONS = ("tf.function", "tf.function, XLA")
FORWARD = ("forward pass", "forward pass, XLA")
MATMULS = ("NumPy matmul", "TensorFlow matmul")


class Line(NamedTuple):
    work: str
    ours: str
    against: str
    result: str
    target: str = ""
    met: bool | None = None
    speed_up: float | None = None
    """For the chart, with the least that meets the target."""
    aim: float | None = None


class Row(NamedTuple):
    models: tuple[str, ...]
    lines: object
    """From a model's name and all that was measured on it to lines of the table."""
    rivals: tuple[str, ...] = ()
    """Timed in turns with gradserve."""
    trial: str | None = None
    """A measurement of its own, named in `trials.TRIALS`."""


def table(six=SIX):
    def race(models, rivals, aim, work="{}"):
        return Row(
            tuple(models),
            lambda name, found: [_race_line(work.format(name), found, rivals, aim)],
            rivals,
        )

    return {
        "resnet": race([RESNET], LIBRARIES, 2),
        "mobile": race(MOBILE, LIBRARIES, 6),
        "tuned": race([RESNET], TUNED, 2),
        "tuned-mobile": race(MOBILE, TUNED, 6),
        "six": race(six, FUNCTIONS, 1.2),
        "forward": race(six, FORWARD, 1),
        "stream": race([SERIES], ("tf-keras-vis",), 20, "{}, streamed"),
        "callers": Row((SERIES,), _callers_lines, trial="callers"),
        "tail": Row((SERIES, MOBILE[0], RESNET), _tail_lines, trial="tail"),
        "start": Row((SERIES, MOBILE[0], RESNET), _start_lines, trial="start"),
        "memory": Row((RESNET,), _memory_lines, trial="memory"),
        "peak": Row((RESNET,), _peak_lines, MATMULS),
    }


def lines(results):
    rows, all_lines = table(results["six"]), []
    for name in results["rows"]:
        row, own = rows[name], []
        for model in row.models:
            found = results["models"].get(model, {})
            measured = (row.trial or "race") in found
            own += (
                row.lines(model, found)
                if measured
                else [Line(f"{model} ({name})", "", "", "not measured")]
            )
        if name == "six" and all(line.speed_up for line in own):
            mean = statistics.geometric_mean(line.speed_up for line in own)
            own.append(Line(f"Those {len(own)}, geometric mean", "", "", *_judged(mean, 2.5)))
        all_lines += own
    return all_lines


def _judged(speed_up, aim):
    return f"{speed_up:.2f}×", f"{aim:g}×", speed_up >= aim, speed_up, aim


def _race_line(work, found, rivals, aim):
    times = {name: side["p50_ms"] for name, side in found["race"].items() if "p50_ms" in side}
    ours, best = times[OURS], min(times.keys() & rivals, key=times.get, default=None)
    if best is None:
        return Line(work, f"{ours:.2f} ms", "every rival was dropped", "", f"{aim:g}×", False)
    dropped = "".join(f"; without {name}" for name in rivals if name not in times)
    return Line(
        work,
        f"{ours:.2f} ms",
        f"{best}, {times[best]:.2f} ms{dropped}",
        *_judged(times[best] / ours, aim),
    )


def _callers_lines(name, found):
    def describe(side):
        return f"{side['per_second']:.0f} a second, p99 {side['p99_ms']:.1f} ms"

    for kind, sides in found["callers"].items():
        best = max(sides.keys() - {OURS}, key=lambda name: sides[name]["per_second"])
        ours, theirs = sides[OURS], sides[best]
        judged = _judged(ours["per_second"] / theirs["per_second"], 3)
        line = Line(
            f"{name}, {CALLERS} callers, {kind}",
            describe(ours),
            f"{best}, {describe(theirs)}",
            *judged,
        )
        yield line._replace(
            target="3×, at a lower p99", met=line.met and ours["p99_ms"] < theirs["p99_ms"]
        )


def _tail_lines(name, found):
    tail = found["tail"]
    ratio = tail["p99_ms"] / tail["p50_ms"]
    work = f"{name} at 70% of {tail['capacity']:.0f} a second"
    ours = f"p99 {tail['p99_ms']:.2f} ms, of {tail['answered']} calls"
    yield Line(
        work, ours, f"its p50, {tail['p50_ms']:.2f} ms", f"{ratio:.2f}×", "within 3×", ratio <= 3
    )


def _start_lines(name, found):
    ours, theirs = found["start"]["seconds"], found["start"]["import_and_load_seconds"]
    figures = (f"{ours:.1f} s", f"import and load, {theirs:.1f} s", f"{ours / theirs:.2f}×")
    yield Line(f"{name}, start with a warm cache", *figures, "within 0.3×", ours <= 0.3 * theirs)


def _memory_lines(name, found):
    ours, theirs = found["memory"][OURS], found["memory"]["plain server"]
    figures = (f"{ours:.0f} MB", f"plain server, {theirs:.0f} MB", f"{ours / theirs:.2f}×")
    yield Line(f"{name}, resident memory", *figures, "within 0.35×", ours <= 0.35 * theirs)


def _peak_lines(name, found):
    race = found["race"]
    fastest = min(race[side].get("min_ms", float("inf")) for side in MATMULS)
    peak, ours = 2 * MATRIX_SIZE**3 / fastest / 1e6, found["flops"] / race[OURS]["p50_ms"] / 1e6
    against = f"matrix multiplication, {peak:.0f} GFLOP/s"
    share = f"{ours / peak:.0%}" if peak else "not measured"
    yield Line(
        f"{name}, share of peak",
        f"{ours:.0f} GFLOP/s, counted as direct convolution",
        against,
        share,
    )
