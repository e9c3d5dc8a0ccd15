"""Compares gradserve with its rivals. docs/bench.md says how."""

import argparse
import hashlib
import json
import pickle
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import cpuinfo
import loky

import gradserve
from benchmarks.compare import report, rows, sides, trials
from benchmarks.compare.race import WrongAnswer, race
from benchmarks.workers import ROOT, Worker, WorkerError, peer_python

FOLDER = ROOT / "build/bench"
RECIPE = ("benchmarks/compare/models.py", "tests/support/networks.py", "tests/support/eager.py")
PEERS = {
    "tensorflow": ("xplique", "tf-keras-vis", "tensorflow"),
    "torch": ("captum", "torchcam", "grad-cam", "torch"),
}


def saved_case(name):
    """Built once, and again whenever the code that builds it changes."""
    recipe = hashlib.sha256(b"".join((ROOT / path).read_bytes() for path in RECIPE)).hexdigest()
    model, record = (FOLDER / "models" / f"{name}.{suffix}" for suffix in ("keras", "pickle"))
    if (
        model.exists()
        and record.exists()
        and (case := pickle.loads(record.read_bytes()))["recipe"] == recipe
    ):
        return case | {"path": str(model)}
    with Worker(TF_ENABLE_ONEDNN_OPTS="0") as worker:  # oneDNN can crash under an eager tape.
        case = worker.call("compare.models:build", name, str(model)) | {"recipe": recipe}
    record.write_bytes(pickle.dumps(case))
    return case


def measure(name, wanted, seconds):
    """Takes all that the rows in `wanted` need of one model, from one server."""
    found = {"failures": {}}

    @contextmanager
    def step(title):
        began = time.monotonic()
        try:
            yield
        except (WorkerError, WrongAnswer, gradserve.Error) as error:
            found["failures"][title] = str(error)
        print(
            f"{name}, {title}: {found['failures'].get(title, 'done')} "
            f"({time.monotonic() - began:.0f} s)",
            flush=True,
        )

    with step("in all"), tempfile.TemporaryDirectory() as cache:
        case = saved_case(name)
        with trials.started(case, cache) as server, gradserve.Client(server.address) as client:
            found |= {
                "cold": server.start,
                "engine": client.get_model("m").engine,
                "flops": case["flops"],
            }
            if rivals := {rival for row in wanted for rival in row.rivals}:
                with step("race"):
                    found["race"] = race(case, server.address, rivals, seconds)
            for title, trial in trials.TRIALS.items():
                if any(row.trial == title for row in wanted):
                    with step(title):
                        found[title] = trial(case, server, seconds)
    return found


def versions():
    found = {"gradserve": sides.versions("tensorflow", "keras", "ai-edge-litert", "grpcio")}
    for environment, libraries in PEERS.items():
        with (
            suppress(WorkerError),
            Worker(peer_python(environment)) as worker,
        ):  # Each row reports a missing peer.
            found[f"{environment} peers"] = worker.call("compare.sides:versions", *libraries)
    return found


def run(arguments):
    table = rows.table(arguments.six)
    chosen = {name: row for name, row in table.items() if name in (arguments.rows or table)}
    machine = {"processor": cpuinfo.get_cpu_info()["brand_raw"], "cores": loky.cpu_count()}
    results = {
        "machine": machine,
        "versions": versions(),
        "rows": list(chosen),
        "six": arguments.six,
        "models": {},
    }
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    for model in dict.fromkeys(model for row in chosen.values() for model in row.models):
        if model in (arguments.only or [model]):
            wanted = [row for row in chosen.values() if model in row.models]
            results["models"][model] = measure(model, wanted, arguments.seconds)
        arguments.json.write_text(json.dumps(results, indent=1))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument(
        "rows", nargs="*", metavar="ROW", help=f"{', '.join(rows.table())}; default: all"
    )
    parser.add_argument(
        "--six", nargs="+", default=rows.SIX, metavar="NAME", help="from keras.applications"
    )
    parser.add_argument(
        "--only", nargs="+", metavar="MODEL", help="leave the rows' other models out"
    )
    parser.add_argument(
        "--seconds", type=float, default=20, help="of each measurement; default: %(default)s"
    )
    parser.add_argument(
        "--json", type=Path, default=FOLDER / "results.json", help="the table goes beside it"
    )
    parser.add_argument("--chart", type=Path, default=FOLDER / "results.svg", help=".svg or .png")
    parser.add_argument(
        "--report",
        action="store_true",
        help="measure nothing: make the table and chart from --json",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - rows.table().keys():
        parser.error(f"there is no row {unknown.pop()!r}. Choose from {', '.join(rows.table())}.")
    if not arguments.report:
        run(arguments)
    results = json.loads(arguments.json.read_text())
    arguments.json.with_suffix(".md").write_text(text := report.markdown(results), encoding="utf-8")
    print(f"\n{text}\nResults: {arguments.json}")
    if report.chart(results, arguments.chart):
        print(f"Chart: {arguments.chart}")
    sys.exit(any(found["failures"] for found in results["models"].values()))


if __name__ == "__main__":
    main()
