"""`gradserve explain`: reads, streams, draws and writes, all at once."""

import argparse
import dataclasses
import os
import signal
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import cv2

from gradserve import Client, Error, InvalidArgument, ModelInfo, NotFound, Options
from gradserve_server.cli import connection
from gradserve_server.errors import LoadError
from gradserve_server.tools.files import folders
from gradserve_server.tools.files.explaining import explain_files
from gradserve_server.tools.files.reading import arrays, suffixes
from gradserve_server.tools.files.report import Report
from gradserve_server.tools.files.saving import save_all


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
                save_all(
                    explain_files(client, model, listing, arguments, options),
                    listing,
                    arguments,
                    report,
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
