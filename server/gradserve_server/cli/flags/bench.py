"""The flags of `gradserve bench`."""

import argparse

from gradserve_server.cli.flags import common

HELP = "load a running server, and time it"


def add_flags(parser: argparse.ArgumentParser) -> None:
    common.add_connection_flags(parser)
    seconds = common.between(float, 0.01, 3600)
    parser.add_argument(
        "--seconds", type=seconds, default=10, help="how long to send; default: %(default)s"
    )
    parser.add_argument(
        "--callers",
        type=common.between(int, 1, 1024),
        help="calls in flight; default: 1, or 64 with --rate",
    )
    parser.add_argument(
        "--rate",
        type=common.between(float, 0.01, 1e6),
        help="requests a second; default: a closed loop",
    )
    parser.add_argument(
        "--stream", action="store_true", help="give each caller a stream, in place of unary calls"
    )
    parser.add_argument(
        "--size",
        type=common.between(int, 1, 2**24),
        nargs="+",
        default=[],
        help="the open axes' sizes",
    )
    parser.add_argument(
        "--seed",
        type=common.seed,
        default=0,
        help="of the input; default: %(default)s",
    )
    parser.add_argument(
        "--timeout",
        type=seconds,
        default=30,
        help="seconds to wait for a call; default: %(default)s",
    )
    parser.add_argument(
        "--metrics", metavar="HOST:PORT", help="the server's metrics address or URL, for its stages"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
