"""Plain HTTP for Prometheus and for health probes.

It has threads of its own, so that it answers whatever the load.
"""

import socket
import threading
from collections.abc import Callable, Mapping
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from urllib.parse import urlsplit

from prometheus_client import MetricsHandler

from gradserve_server.errors import LoadError
from gradserve_server.transport.auth import split_address


def start(address: str, probes: Mapping[str, Callable[[], bool]]) -> str:
    """Starts serving /metrics and `probes`, which are by path.

    Returns the address, with its port filled in.
    """

    class Handler(MetricsHandler):
        """The handler of one HTTP request, for the metrics or for a probe."""

        timeout = 10

        def do_GET(self) -> None:
            path = urlsplit(self.path).path
            if path == "/metrics":
                super().do_GET()
            elif path not in probes:
                self.send_error(HTTPStatus.NOT_FOUND)
            elif probes[path]():
                self.send_response(HTTPStatus.OK)
                self.end_headers()
                self.wfile.write(b"ok\n")
            else:
                self.send_error(HTTPStatus.SERVICE_UNAVAILABLE)

    host, port = split_address(address)

    class Server(ThreadingHTTPServer):
        """An HTTP server for the host's version of IP."""

        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        server = Server((host.strip("[]"), port), Handler)
    except OSError as error:
        raise LoadError(
            f"Cannot serve metrics on {address}: {error.strerror}. Change --metrics-listen."
        ) from None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"{host}:{server.server_port}"
