"""`gradserve serve`."""

import argparse
import gc
import logging
import os
import signal

import loky
import uvloop
from pythonjsonlogger.json import JsonFormatter

from gradserve_server.cli.sources import read_settings
from gradserve_server.errors import LoadError
from gradserve_server.transport.auth import Access

READY = "Ready on "
# A start makes millions of objects that stay, so until it is over the garbage collector runs seldom.
_STARTING_THRESHOLD, _SERVING_THRESHOLD = 50_000, gc.get_threshold()[0]


def run(arguments: argparse.Namespace) -> None:
    signal.signal(
        signal.SIGTERM, lambda *_: os._exit(0)
    )  # Until the server starts, there is nothing to finish.
    settings, folder = read_settings(arguments, _named_sources(arguments.models))
    if not (settings.models or arguments.repository):
        raise LoadError(
            "There is no model to serve. Type `gradserve serve NAME=SOURCE`, such as "
            "`gradserve serve mine=model.keras`, or give --config FILE.toml or --repository DIR."
        )
    _set_up_logging(arguments)
    tls_files = (arguments.tls_cert, arguments.tls_key, arguments.tls_client_ca)
    access = Access(
        arguments.listen, *tls_files, arguments.token_file, arguments.allow_unauthenticated
    )

    # TensorFlow and OpenCV count the machine's cores, and not the share of them that a container is allowed.
    for name in ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS", "OPENCV_FOR_THREADS_NUM"):
        os.environ.setdefault(name, str(loky.cpu_count()))
    gc.set_threshold(_STARTING_THRESHOLD)

    from gradserve_server.app import Server
    from gradserve_server.compiler import devices  # Slow: it imports TensorFlow.

    devices.configure_process()

    async def serve() -> None:
        await Server(settings, folder, arguments.repository, access).run(
            arguments.metrics_listen, _announce
        )

    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    status = 0
    try:
        uvloop.run(serve())
    except LoadError as error:
        logging.getLogger(__name__).error("%s", error)
        status = 1
    # Python's own exit would wait for a run, or crash in a load, that nobody wants any more.
    logging.shutdown()
    os._exit(status)


def _set_up_logging(arguments: argparse.Namespace) -> None:
    fields = "%(asctime)s %(levelname)s %(message)s"
    handler = logging.StreamHandler()
    handler.setFormatter(
        JsonFormatter(fields) if arguments.log_format == "json" else logging.Formatter(fields)
    )
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    # gRPC logs a traceback whenever a caller hangs up just as its reply is sent.
    logging.getLogger("grpc._cython.cygrpc").addFilter(
        lambda record: "ExecuteBatchError" not in repr(record.exc_info)
    )
    logging.getLogger("gradserve_server").setLevel(
        logging.DEBUG if arguments.log_requests else logging.INFO
    )


def _announce(address: str, metrics_address: str) -> None:
    gc.set_threshold(_SERVING_THRESHOLD)
    print(f"{READY}{address} with metrics at http://{metrics_address}/metrics", flush=True)


def _named_sources(pairs: list[str]) -> dict[str, str]:
    sources: dict[str, str] = {}
    for pair in pairs:
        name, _, source = pair.partition("=")
        if not source:
            raise LoadError(
                f"{pair!r} is not NAME=SOURCE. Type, say, `gradserve serve mine={pair.rstrip('=')}`."
            )
        if name in sources:
            raise LoadError(f"Two models are named {name!r}. Give each its own name.")
        sources[name] = source
    return sources
