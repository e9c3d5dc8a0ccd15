"""Parses the command line."""

import argparse
import importlib
import os
import sys
from pathlib import Path

from gradserve import Error
from gradserve.client import DEFAULT_ADDRESS

_SOURCE_HELP = (
    "a .keras or .h5 file, a model.json with its weights, a SavedModel folder, a keras-hub preset "
    "such as hf://timm/resnet50.a1_in1k, or module:function"
)
_QUIET_LIBRARIES = {"TF_CPP_MIN_LOG_LEVEL": "3", "GRPC_VERBOSITY": "NONE", "HF_HUB_VERBOSITY": "error"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gradserve", description="Grad-CAM maps over gRPC.")
    commands = parser.add_subparsers(dest="command", required=True)
    model_options = argparse.ArgumentParser(add_help=False)
    model_options.add_argument("--config", type=Path, metavar="FILE.toml", help="models and their settings")
    model_options.add_argument(
        "--trust-code", action="store_true", help="let the sources named here run the code stored in them"
    )

    commands.add_parser("demo", help="explain a photo with a pretrained ResNet-50")

    serve = commands.add_parser("serve", parents=[model_options], help="serve models")
    serve.add_argument("models", nargs="*", metavar="NAME=SOURCE", help=f"SOURCE is {_SOURCE_HELP}")
    serve.add_argument("--listen", default=DEFAULT_ADDRESS, metavar="HOST:PORT", help="default: %(default)s")
    serve.add_argument("--metrics-listen", default="127.0.0.1:9464", metavar="HOST:PORT", help="default: %(default)s")

    serve.add_argument("--repository", type=Path, metavar="DIR", help="serve DIR/NAME/VERSION/, and follow its changes")
    serve.add_argument("--tls-cert", type=Path, metavar="FILE", help="the server's certificate chain, as PEM")
    serve.add_argument("--tls-key", type=Path, metavar="FILE", help="its private key, as PEM")
    serve.add_argument("--tls-client-ca", type=Path, metavar="FILE", help="require client certificates signed by these")
    serve.add_argument("--token-file", type=Path, metavar="FILE", help="require one of these bearer tokens, one a line")
    serve.add_argument(
        "--allow-unauthenticated", action="store_true", help="listen beyond loopback without tokens or mutual TLS"
    )
    serve.add_argument("--log-format", choices=["text", "json"], default="text", help="default: %(default)s")
    serve.add_argument("--log-requests", action="store_true", help="log each request's id, model, code and time")

    inspect = commands.add_parser("inspect", parents=[model_options], help="show a model's inputs, outputs and layers")
    inspect.add_argument("source", metavar="SOURCE", help=f"{_SOURCE_HELP}; or a model's name in --config")
    inspect.add_argument("--engines", action="store_true", help="build and time each engine, and fill the cache")
    return parser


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
