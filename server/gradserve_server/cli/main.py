"""Parses the command line, and runs the command that it names."""

import argparse
import importlib
import os
import signal
import sys

from gradserve import Error
from gradserve_server.cli.flags import bench, check, demo, explain, inspect, serve

_COMMANDS = {
    "demo": demo,
    "serve": serve,
    "explain": explain,
    "inspect": inspect,
    "check": check,
    "bench": bench,
}
"""Each command's flags. The command itself is the `run` of the module of that name in `cli`."""
_QUIET_LIBRARIES = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "GRPC_VERBOSITY": "NONE",
    "HF_HUB_VERBOSITY": "error",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gradserve", description="Grad-CAM maps over gRPC.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, flags in _COMMANDS.items():
        flags.add_flags(commands.add_parser(name, help=flags.HELP))
    return parser


def main() -> None:
    arguments = _parser().parse_args()
    for name, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    os.environ["KERAS_BACKEND"] = "tensorflow"
    try:
        command = importlib.import_module(f"gradserve_server.cli.{arguments.command}")
        command.run(arguments)
    except Error as error:
        sys.exit(f"gradserve: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
