"""`gradserve inspect`."""

import argparse
import json
import logging
from collections.abc import Sequence

from gradserve import ModelInfo
from gradserve_server.cli.sources import find_model
from gradserve_server.compiler import devices, tuning
from gradserve_server.compiler.compile import open_model
from gradserve_server.compiler.lowering import conversion
from gradserve_server.request.inputs import show
from gradserve_server.request.model import Model


def run(arguments: argparse.Namespace) -> None:
    model = open_source(arguments)
    _print_model(model.info)
    if not arguments.config:
        print(f"\n{_starter_settings(model, arguments.source)}")
    if arguments.engines:
        _print_engines(model)


def open_source(arguments: argparse.Namespace) -> Model:
    """Opens a source, or the model of that name or source in the settings file, without building its engines."""
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    devices.configure_process()
    name, settings, folder = find_model(arguments)
    own = settings.models[name]
    return open_model(name, own.source, own, settings.limits, folder, warm=False)


def _print_model(info: ModelInfo) -> None:
    print_table(
        "Inputs",
        [
            (one.name, show(one.shape), one.dtype, "takes encoded images" * one.accepts_images)
            for one in info.inputs
        ],
    )
    print_table(
        "\nOutputs",
        [
            (
                one.name,
                show(one.shape),
                one.task or "cannot be explained",
                f"{one.classes} targets" * bool(one.task),
            )
            for one in info.outputs
        ],
    )
    defaults = {one.default_layer for one in info.outputs}
    print_table(
        "\nLayers (positions, channels)",
        [(one.name, show(one.shape), "<- default" * (one.name in defaults)) for one in info.layers],
    )


def _starter_settings(model: Model, source: str) -> str:
    output = model.default_output
    lines = [
        "# Starter settings, for --config",
        f"[models.{model.name}]",
        f"source = {toml(source)}",
    ]
    if len(model.outputs) > 1:
        lines.append(f"output = {toml(output.name)}")
    lines += [f"layer = {toml(output.default_layer.name)}", f"task = {toml(output.scoring.task)}"]
    if model.settings.trust_code:
        lines.append("trust_code = true")
    if not output.labels:
        lines.append(f'# labels = "labels.txt"  # {output.scoring.classes} lines, or a list')
    if any(one.is_picture and not one.accepts_images for one in model.inputs):
        lines.append(
            '# preprocessing = { mode = "tf", antialias = false }  # as in training; needed for encoded images'
        )
    if not model.compiled_shapes:
        lines.append(
            f"# shapes = [{list(model.analysis.sample_shapes[0])}]  # the sizes to make fast"
        )
    return "\n".join(lines)


def _print_engines(model: Model) -> None:
    runner = model.runners[model.default_output, model.default_output.default_layer]
    trials = tuning.run_trials(
        runner.program, runner.plain, model.analysis.probe(1), tuning.engines_for(model.device)
    )
    rows = [
        (trial.engine, f"dropped: {trial.failure}", "")
        if trial.failure
        else (
            trial.engine,
            f"{trial.seconds * 1000:.2f} ms",
            f"differs from the plain graph by {trial.difference:.1e}",
        )
        for trial in trials
    ]
    print_table(f"\nEngines on {model.device}", rows)
    del trials
    model.warm()
    conversion.stop()
    print(
        f"Serving would use {model.info.engine}, with the batch sizes {list(model.info.batch_sizes)}."
    )


def print_table(title: str, rows: Sequence[Sequence[str]]) -> None:
    print(title)
    cells = [[cell if cell.isprintable() else repr(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  " + "  ".join(map(str.ljust, row, widths)).rstrip())


def toml(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)  # A JSON string is a TOML string.
