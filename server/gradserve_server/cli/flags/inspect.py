"""The flags of `gradserve inspect`."""

import argparse

from gradserve_server.cli.flags import common

HELP = "show a model's inputs, outputs and layers"


def add_flags(parser: argparse.ArgumentParser) -> None:
    common.add_model_flags(parser)
    common.add_source_argument(parser)
    parser.add_argument(
        "--engines", action="store_true", help="build and time each engine, and fill the cache"
    )
