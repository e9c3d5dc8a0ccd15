"""The connection to a running server that a command's flags describe."""

import argparse
from pathlib import Path

import grpc

from gradserve_server.errors import LoadError
from gradserve_server.text_files import read_text, read_tokens

DEFAULT_METRICS_ADDRESS = "127.0.0.1:9464"


def token(arguments: argparse.Namespace) -> str | None:
    """The first token in `--token-file`, if that is given."""
    if not arguments.token_file:
        return None
    return read_tokens(arguments.token_file)[0]


def credentials(arguments: argparse.Namespace) -> grpc.ChannelCredentials | None:
    """The channel's TLS credentials, or None unless a flag asks for TLS."""
    if bool(arguments.tls_cert) != bool(arguments.tls_key):
        raise LoadError("Mutual TLS needs both --tls-cert and --tls-key.")
    if not (arguments.tls or arguments.tls_ca or arguments.tls_cert):
        return None
    return grpc.ssl_channel_credentials(
        root_certificates=_read_pem(arguments.tls_ca),
        private_key=_read_pem(arguments.tls_key),
        certificate_chain=_read_pem(arguments.tls_cert),
    )


def _read_pem(path: Path | None) -> bytes | None:
    if path is None:
        return None
    return read_text(path).encode()
