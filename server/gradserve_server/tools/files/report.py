"""What `gradserve explain` prints: results on stdout, and failures and progress on stderr."""

import dataclasses
import json
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from gradserve import Map, ModelInfo, Region, Result

_MAX_FILE_WIDTH, _MAX_LABEL_WIDTH = 48, 24
_ALWAYS = ("target", "label", "score", "heatmap_path", "picture_path")


class Saved(NamedTuple):
    map: Map
    heatmap_path: Path
    picture_path: Path | None = None


class Report:
    """Lines are printed as they come, so the table's widths are chosen beforehand."""

    def __init__(self, files: Collection[str], model: ModelInfo, *, as_json: bool) -> None:
        self.explained = self.failed = 0
        self._as_json = as_json
        labels = [label for output in model.outputs for label in output.labels]
        self._file_width = min(max(map(len, ["FILE", *files])), _MAX_FILE_WIDTH)
        self._label_width = min(max(map(len, ["LABEL", *labels])), _MAX_LABEL_WIDTH)
        self._shares_screen = sys.stdout.isatty()
        self._progress = tqdm(total=len(files), unit=" samples", leave=False, disable=None)

    def success(self, file: str, index: int | None, result: Result, maps: list[Saved]) -> None:
        if not (self._as_json or self.explained):
            self._print_row("FILE", "TARGET", "LABEL", result.score_kind.upper(), "RESULT")
        for one, heatmap_path, picture_path in maps:
            if not self._as_json:
                where = f"{picture_path or heatmap_path}{' (blank map)' * one.blank}"
                where += " (no gradient at this layer)" if one.no_gradient else ""
                where += f" (layer {one.layer})" * (len(result.options.layers) > 1)
                where += (
                    f" (top region {_extent(one.regions[0])}, of {len(one.regions)})"
                    if one.regions
                    else ""
                )
                target = "-" if one.target < 0 else str(one.target)
                self._print_row(
                    _name(file, index), target, one.label or "-", f"{one.score:.4g}", where
                )
                continue
            paths = str(heatmap_path), picture_path and str(picture_path)
            self._print_object(
                file,
                index,
                **dict(zip(_ALWAYS, (one.target, one.label, one.score, *paths), strict=True)),
                score_kind=one.score_kind,
                blank=one.blank,
                no_gradient=one.no_gradient,
                align=one.align,
                layer=one.layer,
                method=result.options.method,
                counterfactual=result.options.counterfactual,
                contrast=result.options.contrast,
                regions=[dataclasses.asdict(region) for region in one.regions],
                box=result.box and result.box._asdict(),
                predicted=result.predicted,
                predicted_label=result.predicted_label,
                model=result.model,
                model_version=result.model_version,
                fingerprint=result.fingerprint,
                request_id=result.request_id,
                error=None,
            )
        self.explained += 1
        self._advance(index)

    def failure(self, file: str, index: int | None, message: str) -> None:
        self.failed += 1
        self.note(f"{_name(file, index)}: {message}")
        if self._as_json:
            self._print_object(file, index, **dict.fromkeys(_ALWAYS), error=message)
        self._advance(index)

    def note(self, text: str) -> None:
        tqdm.write(f"gradserve: {_printable(text)}", file=sys.stderr)

    def close(self) -> None:
        self._progress.close()

    def _advance(self, index: int | None) -> None:
        # A file counts as one sample until it shows more.
        self._progress.total = (self._progress.total or 0) + bool(index)
        self._progress.update()

    def _print_row(self, file: str, target: str, label: str, score: str, where: str) -> None:
        file, label, where = map(_printable, (file, label, where))
        self._print(
            f"{file:{self._file_width}}  {target:>6}  {label:{self._label_width}}  {score:>11}  {where}"
        )

    def _print_object(self, file: str, index: int | None, **fields: Any) -> None:
        self._print(json.dumps({"file": file, "index": index, **fields}))

    def _print(self, line: str) -> None:
        if self._shares_screen:
            tqdm.write(line)
        else:
            print(line, flush=True)


def _name(file: str, index: int | None) -> str:
    return file if index is None else f"{file}[{index}]"


def _extent(region: Region) -> str:
    return str(
        [f"{start}:{stop}" for start, stop in zip(region.start, region.stop, strict=True)]
    ).replace("'", "")


def _printable(text: str) -> str:
    """A name may hold a line break or a terminal's escape code."""
    return (
        text
        if text.isprintable()
        else "".join(one if one.isprintable() else ascii(one)[1:-1] for one in text)
    )
