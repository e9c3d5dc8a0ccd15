"""The flags of the commands that call a running server, and the connection that they describe."""

import argparse
from pathlib import Path

import grpc

from gradserve.client import DEFAULT_ADDRESS
from gradserve_server.errors import LoadError
from gradserve_server.text_files import read_text, read_tokens

DEFAULT_METRICS_ADDRESS = "127.0.0.1:9464"


def flags() -> argparse.ArgumentParser:
    parent = argparse.ArgumentParser(add_help=False)
    group = parent.add_argument_group("the server")
    group.add_argument(
        "--address", default=DEFAULT_ADDRESS, metavar="HOST:PORT", help="default: %(default)s"
    )
    group.add_argument(
        "--model", default="", metavar="NAME", help="default: the server's only model"
    )
    group.add_argument(
        "--token-file", type=Path, metavar="FILE", help="send the first token in this file"
    )
    group.add_argument("--tls", action="store_true", help="use TLS, trusting the usual authorities")
    group.add_argument(
        "--tls-ca", type=Path, metavar="FILE", help="use TLS, trusting these certificates, as PEM"
    )
    group.add_argument(
        "--tls-cert", type=Path, metavar="FILE", help="use mutual TLS with this certificate chain"
    )
    group.add_argument("--tls-key", type=Path, metavar="FILE", help="its private key, as PEM")
    return parent


def token(arguments: argparse.Namespace) -> str | None:
    return read_tokens(arguments.token_file)[0] if arguments.token_file else None


def credentials(arguments: argparse.Namespace) -> grpc.ChannelCredentials | None:
    """None unless a flag asks for TLS."""
    files = (arguments.tls_ca, arguments.tls_key, arguments.tls_cert)
    if bool(arguments.tls_cert) != bool(arguments.tls_key):
        raise LoadError("Mutual TLS needs both --tls-cert and --tls-key.")
    if not (arguments.tls or any(files)):
        return None
    return grpc.ssl_channel_credentials(
        *(read_text(path).encode() if path else None for path in files)
    )
