"""Draws and writes results on several threads, and reports them in order."""

import argparse
import dataclasses
import errno
import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from gradserve import Error
from gradserve.drawing import draw
from gradserve_server.errors import LoadError
from gradserve_server.tools.files import folders
from gradserve_server.tools.files.explaining import Answer
from gradserve_server.tools.files.report import Report, Saved

_PICTURE_SUFFIXES = {"jpeg": ".jpg", "png": ".png"}
_WRITERS = min(os.cpu_count() or 1, 8)
_MAX_UNWRITTEN = 4 * _WRITERS
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


def save_all(
    answers: Iterator[Answer],
    listing: folders.Listing,
    arguments: argparse.Namespace,
    report: Report,
) -> None:
    unwritten: deque[tuple[Answer, Future[list[Saved]]]] = deque()

    def report_written(at_most_left: int) -> None:
        while unwritten and (len(unwritten) > at_most_left or unwritten[0][1].done()):
            _report(*unwritten.popleft(), arguments.out, report)

    with ThreadPoolExecutor(_WRITERS) as writers:
        try:
            for answer in answers:
                place = arguments.out / listing.files[answer.file]
                unwritten.append((answer, writers.submit(_save, answer, place, arguments)))
                report_written(_MAX_UNWRITTEN)
        finally:  # Whatever stopped the run, what is on disk gets its line.
            report_written(0)


def _save(answer: Answer, place: Path, arguments: argparse.Namespace) -> list[Saved]:
    _, read, result = answer
    if result.error:
        raise result.error
    assert read
    saved = []
    for number, one in enumerate(result.maps):
        contents = {".npy": folders.npy(one.heatmap)}
        if suffix := _PICTURE_SUFFIXES.get(arguments.picture):
            style = {"format": arguments.picture, "max_side": arguments.picture_size}
            alone = dataclasses.replace(result, maps=(one,))
            contents[suffix] = draw(alone, read.sample, channels=read.channels, **style)
        tag = f".sample{read.index}" * (read.index is not None) + f".map{number}" * (
            len(result.maps) > 1
        )
        saved.append(Saved(one, *folders.write_new(place, tag, contents)))
    return saved


def _report(answer: Answer, saving: Future[list[Saved]], out: Path, report: Report) -> None:
    index = answer.read.index if answer.read else None
    error = saving.exception()
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        raise LoadError(
            f"Cannot write to {str(out)!r}: {error.strerror}. Stopped after {report.explained} samples."
        )
    if isinstance(error, OSError):
        report.failure(
            answer.file, index, f"Cannot write its result to {str(out)!r}: {error.strerror}."
        )
    elif isinstance(error, Error):
        report.failure(answer.file, index, str(error))
    else:
        report.success(answer.file, index, answer.result, saving.result())
