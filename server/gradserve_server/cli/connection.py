"""The connection to a running server that a command's flags describe."""

import argparse

import grpc

from gradserve_server.errors import LoadError
from gradserve_server.text_files import read_text, read_tokens

DEFAULT_METRICS_ADDRESS = "127.0.0.1:9464"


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
