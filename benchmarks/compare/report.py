"""Markdown tables and a chart, from the results alone."""

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.compare import rows

VERDICTS = {True: "met", False: "**missed**", None: ""}
MET, MISSED = "#2a7ab0", "#d9822b"


def markdown(results):
    main = [(*line[:5], VERDICTS[line.met]) for line in rows.lines(results)]
    sides, starts, problems = [], [], []
    for model, found in results["models"].items():
        problems += [f"- {model}, {what}: {why}" for what, why in found["failures"].items()]
        for name, side in sorted(
            found.get("race", {}).items(), key=lambda item: item[1].get("p50_ms", 0)
        ):
            if "dropped" in side:
                problems.append(f"- {model}: {name} was dropped. {side['dropped']}")
            else:
                sides.append(
                    (model, name, f"{side['p50_ms']:.2f}", side["calls"], f"{side['error']:.0e}")
                )
        if "cold" in found:
            cached = _start_cells(found["start"]) if "start" in found else ("", "")
            starts.append((model, found["engine"], *_start_cells(found["cold"]), *cached))
    machine = results["machine"]
    versions = "; ".join(
        f"{where}: " + ", ".join(f"{library} {version}" for library, version in libraries.items())
        for where, libraries in results["versions"].items()
    )
    parts = [
        f"{machine['cores']} cores of {machine['processor']}. {versions}.",
        _table(("Work", "gradserve", "Against", "Result", "Target", "Verdict"), main),
        _table(("Model", "Side", "Median, ms", "Calls", "Error"), sides),
        _table(("Model", "Engine", "Cold start", "Its peak", "Cached start", "Its peak"), starts),
        "\n".join(problems),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def chart(results, path):
    """Returns whether there was anything to draw."""
    lines = [line for line in rows.lines(results) if line.speed_up]
    if not lines:
        return False
    figure = Figure(figsize=(9, 1.3 + 0.3 * len(lines)), layout="constrained")
    axes, places = figure.subplots(), range(len(lines))
    colours = [MET if line.met else MISSED for line in lines]
    axes.barh(places, [line.speed_up - 1 for line in lines], 0.6, left=1, color=colours)
    axes.scatter([line.aim for line in lines], places, 170, "black", marker="|", zorder=3)
    for place, line in enumerate(lines):
        axes.annotate(line.result, (1, place), xycoords=("axes fraction", "data"), va="center")
    labels = [line.work + (f"  vs  {_rival(line)}" if line.against else "") for line in lines]
    least, most = (
        min(1, *(line.speed_up for line in lines)),
        max(max(line.speed_up, line.aim) for line in lines),
    )
    ticks = [
        tick
        for tick in (0.25, 0.5, 1, 2, 3, 5, 10, 20, 50, 100)
        if least * 0.9 <= tick <= most * 1.5
    ]
    axes.set(xscale="log", xlim=(least * 0.9, most * 1.5), ylim=(len(lines) - 0.5, -0.5))
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(places, labels)
    axes.set_xlabel("A tick is the target. Orange misses it.")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("How many times faster gradserve is, gRPC included")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gradserve"}):
        figure.savefig(path, metadata={"Date": None})
    return True


def _rival(line):
    return line.against.partition(" (")[0].rsplit(", ", 1)[0]


def _start_cells(start):
    return f"{start['seconds']:.1f} s", f"{start['peak_mb'] / 1000:.2f} GB"


def _table(header, body):
    cells = [header, ["---"] * len(header), *body] if body else []
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in cells)
