"""`gradserve check`."""

import argparse
import heapq
import json
import random
import sys
import textwrap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from gradserve import Error
from gradserve.samples import Sample
from gradserve_server.cam.methods import DEFAULT_METHOD
from gradserve_server.cli.inspect import open_source, print_table, toml
from gradserve_server.compiler.lowering import conversion
from gradserve_server.errors import LoadError
from gradserve_server.request.model import Model
from gradserve_server.tools.check.candidates import choose_layers
from gradserve_server.tools.check.checker import Checker
from gradserve_server.tools.check.verdict import RULE, Candidate, recommend
from gradserve_server.tools.files.folders import list_files
from gradserve_server.tools.files.reading import read_samples, suffixes

_FEW_SAMPLES = 10
_LINE = 116


def run(arguments: argparse.Namespace) -> None:
    with tqdm(desc="Loading", bar_format="{desc}", leave=False, disable=None):
        model = open_source(arguments)
        checker = Checker(
            model, choose_layers(model, arguments.layer), arguments.method, arguments.seed
        )
        works, problems = [], list[LoadError]()
        for name, sample in _draw_samples(arguments, model, problems):
            with _blaming(name, problems):
                works.append((name, checker.prepare(sample, preprocessed=arguments.preprocessed)))
    if not works:
        raise problems[0]
    for problem in problems:
        print(f"gradserve: Left out {problem}", file=sys.stderr)
    if arguments.engines:
        with tqdm(
            desc="Building each layer's engines", bar_format="{desc}", leave=False, disable=None
        ):
            model.warm()
            conversion.stop()

    deadline = time.monotonic() + arguments.seconds
    with tqdm(
        total=len(works) * len(checker.candidates), unit=" maps", leave=False, disable=None
    ) as progress:
        for name, work in works:
            progress.set_description(f"Sample {checker.count + 1} of {len(works)}")
            with _blaming(name):
                checker.add(work, progress.update)
            if time.monotonic() > deadline:
                break
    names = [name for name, _ in works]
    (_print_json if arguments.json else _print_report)(model, checker, names, arguments)


def _draw_samples(
    arguments: argparse.Namespace, model: Model, problems: list[LoadError]
) -> list[tuple[str, Sample]]:
    """At random, since files are often sorted by class. Only as many files are read as samples are wanted."""
    inputs, chance = model.info.inputs, random.Random(arguments.seed)
    listing = list_files(arguments.files, kinds := suffixes(inputs))
    for problem in listing.unreadable:
        raise LoadError(f"Cannot list {problem.filename!r}: {problem.strerror}.")
    if not (files := list(listing.files)):
        raise LoadError(f"Found no file to check: the model takes {', '.join(sorted(kinds))}.")
    chance.shuffle(files)

    def samples() -> Iterator[tuple[str, Sample]]:
        for file in files[: arguments.samples]:
            with _blaming(file, problems):
                for read in read_samples(
                    Path(file), inputs, columns=arguments.columns, decimal=arguments.decimal
                ):
                    yield file if read.index is None else f"{file}[{read.index}]", read.sample

    return heapq.nsmallest(arguments.samples, samples(), key=lambda _: chance.random())


@contextmanager
def _blaming(name: str, problems: list[LoadError] | None = None) -> Iterator[None]:
    """Names the sample in an error, which it adds to `problems` if there are such, and else raises."""
    try:
        yield
    except Error as error:
        if problems is None:
            raise LoadError(f"{name!r}: {error}") from None
        problems.append(LoadError(f"{name!r}: {error}"))


def _print_json(
    model: Model, checker: Checker, names: list[str], arguments: argparse.Namespace
) -> None:
    best = recommend(checker.candidates)
    report = {
        "output": model.default_output.name,
        "score": "value" if _is_regression(model) else "probability",
        "seed": arguments.seed,
        "samples": names[: checker.count],
        "out_of_time": checker.count < len(names),
        "engines": sorted(checker.engines),
        "candidates": [
            {
                "layer": one.layer,
                "method": one.method,
                **one.summary,
                "faults": one.faults,
                "skipped": one.skipped or None,
            }
            for one in checker.candidates
        ],
        "recommended": best and {"layer": best.layer, "method": best.method},
    }
    print(json.dumps(report))


def _print_report(
    model: Model, checker: Checker, names: list[str], arguments: argparse.Namespace
) -> None:
    best, regression = recommend(checker.candidates), _is_regression(model)
    score = "the output's value" if regression else "the target's probability"
    rows = [
        ["layer", "method", "deletion", "insertion", "gain", "drop", "blank", "change", "ms", ""]
    ]
    rows += [_row(one, one is best, regression) for one in checker.candidates]
    print_table(f"{checker.count} sample{'s' * (checker.count > 1)}, scored by {score}", rows)

    engines = " and ".join(sorted(checker.engines))
    notes = [
        "Lower is better for deletion and drop. Gain is insertion less deletion, ± its standard error. Change is how "
        "far the map moves when the weights after the layer are made random, from 0 to 1.",
        f"ms is the model and the map alone, on {engines} as serving would choose, without decoding, resizing or gRPC."
        if arguments.engines
        else "ms is on the plain graph. Serving is usually faster: --engines times what it would run.",
        RULE,
    ]
    if any(one.skipped for one in checker.candidates):
        notes.append("A method that is named with --method is never skipped.")
    if checker.count < len(names):
        notes.append(
            f"Stopped after {checker.count} of {len(names)} samples. Raise --seconds for more."
        )
    if checker.count < _FEW_SAMPLES:
        notes.append(f"With fewer than {_FEW_SAMPLES} samples, chance can decide the order.")
    print("", *(textwrap.fill(note, _LINE) for note in notes), "", sep="\n")
    print(
        _advice(model, best)
        if best
        else "No candidate passes. Try more samples, or other layers with --layer."
    )


def _row(candidate: Candidate, recommended: bool, regression: bool) -> list[str]:
    summary, score = candidate.summary, ".3g" if regression else ".3f"

    def cell(name: str, style: str) -> str:
        return "-" if summary[name] is None else format(summary[name], style)

    gain = cell("gain", score) + (
        f" ± {cell('gain_error', score)}" if summary["gain_error"] else ""
    )
    remark = f"skipped: {candidate.skipped}" if candidate.skipped else ", ".join(candidate.faults)
    return [
        *(
            candidate.layer,
            candidate.method,
            cell("deletion", score),
            cell("insertion", score),
            gain,
        ),
        *(
            cell("drop", score if regression else ".0%"),
            cell("blank", ".0%"),
            cell("change", ".2f"),
        ),
        *(cell("milliseconds", ".1f"), "<- recommended" if recommended else remark),
    ]


def _advice(model: Model, best: Candidate) -> str:
    output = model.default_output.name
    table = f"models.{toml(model.name) if '.' in model.name else model.name}"
    table += f".outputs.{toml(output)}" * (output in model.settings.outputs)
    method = f", method={toml(best.method)}" * (best.method != DEFAULT_METHOD)
    return (
        f"Serve {best.method} at {best.layer!r}.\n"
        f"  In the settings, under [{table}]:  layer = {toml(best.layer)}\n"
        f"  In the call:  client.explain({toml(model.name)}, sample{method})"
    )


def _is_regression(model: Model) -> bool:
    return model.default_output.scoring.task == "regression"
