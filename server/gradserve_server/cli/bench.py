"""`gradserve bench`: loads a running server, and reports what its callers and its own metrics saw."""

import argparse
import dataclasses
import json
import sys
import time

import grpc

from gradserve import Client
from gradserve.client import DEFAULT_ADDRESS
from gradserve_server.cli import connection
from gradserve_server.tools.bench.report import as_text
from gradserve_server.tools.bench.samples import make_request, make_sample
from gradserve_server.tools.bench.stages import StageSplit
from gradserve_server.tools.load_generator import CHANNEL_OPTIONS, Load, apply

_CALLERS_AT_A_RATE = 64
_CONNECT_SECONDS = 5  # The client keeps trying a wrong address until its time is up.


def run(arguments: argparse.Namespace) -> None:
    token, credentials = connection.token(arguments), connection.credentials(arguments)
    with Client(arguments.address, token=token, credentials=credentials) as client:
        model = client.get_model(arguments.model, timeout=min(arguments.timeout, _CONNECT_SECONDS))
        sample = make_sample(model, arguments.size, arguments.seed)
        # A refusal of this input is reported once, in the server's words, and not as thousands of codes.
        client.explain(model.name, sample, timeout=arguments.timeout)
    request = make_request(model.name, sample)
    callers = arguments.callers or (_CALLERS_AT_A_RATE if arguments.rate else 1)
    load = Load(arguments.seconds, callers, arguments.rate, arguments.stream, arguments.timeout)
    metadata = (("authorization", f"Bearer {token}"),) if token else ()
    if credentials:
        channel = grpc.secure_channel(arguments.address, credentials, CHANNEL_OPTIONS)
    else:
        channel = grpc.insecure_channel(arguments.address, CHANNEL_OPTIONS)
    with channel:
        apply(dataclasses.replace(load, seconds=load.seconds / 10), channel, request, metadata)
        stages = StageSplit(metrics_url(arguments.address, arguments.metrics), model.name)
        cpu_before = time.process_time()
        outcome = apply(load, channel, request, metadata)
        cpu_seconds = time.process_time() - cpu_before
    report = {
        "model": model.name,
        "engine": model.engine,
        "device": model.device,
        "inputs": {name: array.shape for name, array in sample.items()},
        "load": dataclasses.asdict(load),
        **outcome.summary(),
        "client_cpus": cpu_seconds / outcome.seconds,
        "server": stages.since_start(),
    }
    print(json.dumps(report) if arguments.json else as_text(report))
    sys.exit(1 if outcome.errors else 0)


def metrics_url(address: str, given: str | None) -> str | None:
    """The default metrics port says nothing of a server at another address."""
    if given:
        return given if given.startswith(("http://", "https://")) else f"http://{given}/metrics"
    return (
        f"http://{connection.DEFAULT_METRICS_ADDRESS}/metrics"
        if address == DEFAULT_ADDRESS
        else None
    )
