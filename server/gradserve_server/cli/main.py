"""Parses the command line."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

from gradserve import Error
from gradserve.client import DEFAULT_ADDRESS
from gradserve_server.cli import connection, explain_flags

_SOURCE_HELP = (
    "a .keras or .h5 file, a model.json with its weights, a SavedModel folder, a keras-hub preset "
    "such as hf://timm/resnet50.a1_in1k, or module:function"
)
_QUIET_LIBRARIES = {
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "GRPC_VERBOSITY": "NONE",
    "HF_HUB_VERBOSITY": "error",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gradserve", description="Grad-CAM maps over gRPC.")
    commands = parser.add_subparsers(dest="command", required=True)
    model_options = argparse.ArgumentParser(add_help=False)
    model_options.add_argument(
        "--config", type=Path, metavar="FILE.toml", help="models and their settings"
    )
    model_options.add_argument(
        "--trust-code",
        action="store_true",
        help="let the sources named here run the code stored in them",
    )

    commands.add_parser("demo", help="explain a photo with a pretrained ResNet-50")

    serve = commands.add_parser("serve", parents=[model_options], help="serve models")
    serve.add_argument("models", nargs="*", metavar="NAME=SOURCE", help=f"SOURCE is {_SOURCE_HELP}")
    serve.add_argument(
        "--listen", default=DEFAULT_ADDRESS, metavar="HOST:PORT", help="default: %(default)s"
    )
    serve.add_argument(
        "--metrics-listen",
        default=connection.DEFAULT_METRICS_ADDRESS,
        metavar="HOST:PORT",
        help="default: %(default)s",
    )

    serve.add_argument(
        "--repository",
        type=Path,
        metavar="DIR",
        help="serve DIR/NAME/VERSION/, and follow its changes",
    )
    serve.add_argument(
        "--tls-cert", type=Path, metavar="FILE", help="the server's certificate chain, as PEM"
    )
    serve.add_argument("--tls-key", type=Path, metavar="FILE", help="its private key, as PEM")
    serve.add_argument(
        "--tls-client-ca",
        type=Path,
        metavar="FILE",
        help="require client certificates signed by these",
    )
    serve.add_argument(
        "--token-file",
        type=Path,
        metavar="FILE",
        help="require one of these bearer tokens, one a line",
    )
    serve.add_argument(
        "--allow-unauthenticated",
        action="store_true",
        help="listen beyond loopback without tokens or mutual TLS",
    )
    serve.add_argument(
        "--log-format", choices=["text", "json"], default="text", help="default: %(default)s"
    )
    serve.add_argument(
        "--log-requests", action="store_true", help="log each request's id, model, code and time"
    )

    explain = commands.add_parser(
        "explain", parents=[connection.flags()], help="write maps and pictures for files"
    )
    explain_flags.add_flags(explain)

    inspect = commands.add_parser(
        "inspect", parents=[model_options], help="show a model's inputs, outputs and layers"
    )
    inspect.add_argument(
        "source", metavar="SOURCE", help=f"{_SOURCE_HELP}; or a model's name in --config"
    )
    inspect.add_argument(
        "--engines", action="store_true", help="build and time each engine, and fill the cache"
    )

    check = commands.add_parser(
        "check", parents=[model_options], help="find the layer and method to serve"
    )
    check.add_argument(
        "source", metavar="SOURCE", help=f"{_SOURCE_HELP}; or a model's name in --config"
    )
    check.add_argument(
        "files", nargs="+", metavar="FILE", help="samples, as `gradserve explain` takes them"
    )
    check.add_argument(
        "--layer",
        action="append",
        default=[],
        help="may be repeated; default: up to three resolutions",
    )
    check.add_argument(
        "--method", action="append", default=[], help="may be repeated; default: all"
    )
    check.add_argument(
        "--samples", type=_between(int, 1, 10**6), default=32, help="at most; default: %(default)s"
    )
    check.add_argument(
        "--seconds",
        type=_between(float, 0, 1e6),
        default=180,
        help="begin no sample after this; default: %(default)s",
    )
    check.add_argument(
        "--seed", type=_between(int, 0, 2**32), default=0, help="default: %(default)s"
    )
    check.add_argument(
        "--engines", action="store_true", help="build and time the engines that serving would use"
    )
    check.add_argument("--preprocessed", action="store_true", help="skip the model's preprocessing")
    check.add_argument("--json", action="store_true", help="print one JSON object")
    explain_flags.add_table_flags(check)

    bench = commands.add_parser(
        "bench", parents=[connection.flags()], help="load a running server, and time it"
    )
    seconds = _between(float, 0.01, 3600)
    bench.add_argument(
        "--seconds", type=seconds, default=10, help="how long to send; default: %(default)s"
    )
    bench.add_argument(
        "--callers",
        type=_between(int, 1, 1024),
        help="calls in flight; default: 1, or 64 with --rate",
    )
    bench.add_argument(
        "--rate", type=_between(float, 0.01, 1e6), help="requests a second; default: a closed loop"
    )
    bench.add_argument(
        "--stream", action="store_true", help="give each caller a stream, in place of unary calls"
    )
    bench.add_argument(
        "--size", type=_between(int, 1, 2**24), nargs="+", default=[], help="the open axes' sizes"
    )
    bench.add_argument(
        "--seed", type=_between(int, 0, 2**32), default=0, help="of the input; default: %(default)s"
    )
    bench.add_argument(
        "--timeout",
        type=seconds,
        default=30,
        help="seconds to wait for a call; default: %(default)s",
    )
    bench.add_argument(
        "--metrics", metavar="HOST:PORT", help="the server's metrics address or URL, for its stages"
    )
    bench.add_argument("--json", action="store_true", help="print one JSON object")
    return parser


def _between(kind: Callable[[str], float], least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}, but got {text}")
        return value

    return number


def main() -> None:
    arguments = _parser().parse_args()
    for name, value in _QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    os.environ["KERAS_BACKEND"] = "tensorflow"
    try:
        importlib.import_module(f"gradserve_server.cli.{arguments.command}").run(arguments)
    except Error as error:
        sys.exit(f"gradserve: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
