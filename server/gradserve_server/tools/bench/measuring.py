"""Warms a server up, and then measures it under a load."""

import dataclasses
import time
from typing import Any

import grpc

from gradserve.v1 import explain_pb2 as pb
from gradserve_server.tools.bench.stages import StageSplit
from gradserve_server.tools.load_generator import Load, Metadata, apply


def measure(
    load: Load,
    channel: grpc.Channel,
    request: pb.ExplainRequest,
    *,
    metadata: Metadata,
    metrics_url: str | None,
) -> dict[str, Any]:
    """Applies a load, and returns what the callers and the server's metrics saw, ready for JSON."""
    warm_up = dataclasses.replace(load, seconds=load.seconds / 10)
    apply(warm_up, channel, request, metadata)

    stages = StageSplit(metrics_url, request.model)
    cpu_before = time.process_time()
    outcome = apply(load, channel, request, metadata)
    cpu_seconds = time.process_time() - cpu_before
    return {
        "load": dataclasses.asdict(load),
        **outcome.summary(),
        "client_cpus": cpu_seconds / outcome.seconds,
        "server": stages.since_start(),
    }
