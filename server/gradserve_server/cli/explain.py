"""`gradserve explain`: reads, streams, draws and writes, all at once."""

import argparse
import dataclasses
import errno
import functools
import os
import signal
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import cv2

from gradserve import Client, Error, InvalidArgument, ModelInfo, NotFound, Options, Result
from gradserve.drawing import draw
from gradserve.samples import Sample
from gradserve_server.cli import connection
from gradserve_server.errors import LoadError
from gradserve_server.tools.files import folders
from gradserve_server.tools.files.reading import FileSample, arrays, read_samples, suffixes
from gradserve_server.tools.files.report import Report, Saved

_PICTURE_SUFFIXES = {"jpeg": ".jpg", "png": ".png"}
_WRITERS = min(os.cpu_count() or 1, 8)
_MAX_UNWRITTEN = 4 * _WRITERS
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EROFS)


class _Answer(NamedTuple):
    file: str
    read: FileSample | None
    result: Result


def run(arguments: argparse.Namespace) -> None:
    cv2.setNumThreads(0)  # Whole pictures are drawn side by side instead.
    options = _options(arguments)
    token, credentials = connection.token(arguments), connection.credentials(arguments)
    with Client(
        arguments.address, token=token, credentials=credentials, timeout=arguments.timeout
    ) as client:
        model = _find_model(client, arguments)
        listing = folders.list_files(arguments.files, kinds := suffixes(model.inputs))
        taken = f"model {model.name!r} takes {', '.join(sorted(kinds))}"
        if not (listing.files or listing.unreadable):
            raise LoadError(f"Found no file to explain: {taken}.")
        try:
            arguments.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise LoadError(
                f"Cannot make the folder {str(arguments.out)!r}: {error.strerror}."
            ) from None
        report = Report(listing.files, model, as_json=arguments.json)
        try:
            with closing(report):
                if listing.skipped:
                    report.note(f"Passed over {listing.skipped} other files or links: {taken}.")
                for problem in listing.unreadable:
                    report.failure(problem.filename, None, f"Cannot list it: {problem.strerror}.")
                _save_all(
                    _answers(client, model, listing, arguments, options), listing, arguments, report
                )
        except OSError as error:  # From printing.
            os.dup2(
                os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno()
            )  # Python flushes again as it exits.
            is_closed = isinstance(error, BrokenPipeError)
            sys.exit(
                128 + signal.SIGPIPE
                if is_closed
                else f"gradserve: Cannot print the results: {error.strerror}."
            )
    if report.failed:
        raise LoadError(f"{report.failed} of {report.explained + report.failed} failed.")


def _find_model(client: Client, arguments: argparse.Namespace) -> ModelInfo:
    try:
        return client.get_model(arguments.model, version=arguments.version)
    except (InvalidArgument, NotFound) as error:
        raise (
            error if arguments.model else LoadError(f"{error} Give its name to --model.")
        ) from None


def _options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Each option has a flag of its own name, but for `sample_targets`, since files are sent one by one."""
    options = {}
    for option in dataclasses.fields(Options):
        value = getattr(arguments, option.name, None)
        if isinstance(value, Path):
            try:
                (value,) = arrays.load(value, [option.name])
            except Error as error:
                raise LoadError(f"{str(value)!r}: {error}") from None
        options[option.name] = value[0] if isinstance(value, list) and len(value) == 1 else value
    return options


def _answers(
    client: Client,
    model: ModelInfo,
    listing: folders.Listing,
    arguments: argparse.Namespace,
    options: dict[str, Any],
) -> Iterator[_Answer]:
    """In order, with a file that cannot be read in its place."""
    waiting: deque[tuple[str, FileSample | Error]] = deque()

    def samples() -> Iterator[Sample]:
        for file in listing.files:
            try:
                for read in read_samples(
                    Path(file), model.inputs, columns=arguments.columns, decimal=arguments.decimal
                ):
                    waiting.append((file, read))
                    yield read.sample
            except Error as error:
                waiting.append(
                    (file, type(error)(*error.args))
                )  # Its traceback would hold the file's contents.

    def unread() -> Iterator[_Answer]:
        while waiting and isinstance(error := waiting[0][1], Error):
            yield _Answer(waiting.popleft()[0], None, Result(request_id="", error=error))

    @functools.cache
    def refusal_of_no_sample() -> str:
        try:
            return str(client.explain_batch(model.name, [], version=arguments.version, **options))
        except Error as error:
            return str(error)

    for result in client.explain_stream(
        model.name, samples(), version=arguments.version, **options
    ):
        if (
            result.error and str(result.error) == refusal_of_no_sample()
        ):  # Then the fault is in the options.
            raise result.error
        yield from unread()
        file, read = waiting.popleft()
        assert isinstance(read, FileSample)
        yield _Answer(file, read, result)
    yield from unread()


def _save_all(
    answers: Iterator[_Answer],
    listing: folders.Listing,
    arguments: argparse.Namespace,
    report: Report,
) -> None:
    unwritten: deque[tuple[_Answer, Future[list[Saved]]]] = deque()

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


def _save(answer: _Answer, place: Path, arguments: argparse.Namespace) -> list[Saved]:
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


def _report(answer: _Answer, saving: Future[list[Saved]], out: Path, report: Report) -> None:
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
