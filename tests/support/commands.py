"""The `gradserve` command in the test's own process, which has imported TensorFlow already."""

import io
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

from gradserve_server.cli.main import main


def run_here(*arguments):
    """Returns its exit status, or the message that it exits with, and all that it printed."""
    with (
        mock.patch.object(sys, "argv", ["gradserve", *map(str, arguments)]),
        mock.patch.object(os, "environ", os.environ.copy()),
        redirect_stdout(printed := io.StringIO()),
        redirect_stderr(printed),
    ):
        try:
            main()
        except SystemExit as stop:
            return stop.code, printed.getvalue()
    return 0, printed.getvalue()
