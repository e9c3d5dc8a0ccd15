"""Streams the samples in files through a server, and pairs each with its result."""

import argparse
import functools
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gradserve import Client, Error, ModelInfo, Result
from gradserve.samples import Sample
from gradserve_server.tools.files import folders
from gradserve_server.tools.files.reading import FileSample, read_samples


class Answer(NamedTuple):
    file: str
    read: FileSample | None
    result: Result


def explain_files(
    client: Client,
    model: ModelInfo,
    listing: folders.Listing,
    arguments: argparse.Namespace,
    options: dict[str, Any],
) -> Iterator[Answer]:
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

    def unread() -> Iterator[Answer]:
        while waiting and isinstance(error := waiting[0][1], Error):
            yield Answer(waiting.popleft()[0], None, Result(request_id="", error=error))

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
        yield Answer(file, read, result)
    yield from unread()
