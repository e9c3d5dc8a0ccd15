"""`gradserve serve`."""

import argparse
import logging

import uvloop

from gradserve_server.cli.sources import read_settings
from gradserve_server.errors import LoadError

READY = "Ready on "


def run(arguments: argparse.Namespace) -> None:
    settings, folder = read_settings(arguments, _named_sources(arguments.models))
    if not settings.models:
        raise LoadError(
            "There is no model to serve. Type `gradserve serve NAME=SOURCE`, such as "
            "`gradserve serve mine=model.keras`, or `gradserve serve --config FILE.toml`."
        )
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("gradserve_server").setLevel(logging.INFO)

    from gradserve_server.rpc.server import serve  # Slow: it imports TensorFlow.

    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    uvloop.run(serve(settings, folder, arguments.listen, arguments.metrics_listen, _announce))


def _announce(address: str, metrics_address: str) -> None:
    print(f"{READY}{address} with metrics at http://{metrics_address}/metrics", flush=True)


def _named_sources(pairs: list[str]) -> dict[str, str]:
    sources: dict[str, str] = {}
    for pair in pairs:
        name, _, source = pair.partition("=")
        if not source:
            raise LoadError(f"{pair!r} is not NAME=SOURCE. Type, say, `gradserve serve mine={pair.rstrip('=')}`.")
        if name in sources:
            raise LoadError(f"Two models are named {name!r}. Give each its own name.")
        sources[name] = source
    return sources
