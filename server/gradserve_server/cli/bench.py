"""`gradserve bench`: loads a running server, and reports what its callers and its own metrics saw."""

import argparse
import dataclasses
import http.client
import json
import sys
import time
import urllib.request
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import grpc
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from gradserve import Client, InvalidArgument, wire
from gradserve.client import DEFAULT_ADDRESS
from gradserve.results import Array, InputInfo, ModelInfo
from gradserve.v1 import explain_pb2 as pb
from gradserve_server.cli import connection
from gradserve_server.errors import cause
from gradserve_server.tools.load_generator import CHANNEL_OPTIONS, Load, apply

_CALLERS_AT_A_RATE = 64
_CONNECT_SECONDS = 5  # The client keeps trying a wrong address until its time is up.
_STAGES = "gradserve_stage_duration_seconds"
_BATCHES = "gradserve_batch_size"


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
        stages = _StageSplit(metrics_url(arguments.address, arguments.metrics), model.name)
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
    print(json.dumps(report) if arguments.json else _as_text(report))
    sys.exit(1 if outcome.errors else 0)


def make_sample(model: ModelInfo, sizes: Sequence[int], seed: int) -> dict[str, Array]:
    random = np.random.default_rng(seed)
    if sizes and not any(None in one.shape for one in model.inputs):
        raise InvalidArgument(f"Model {model.name!r} has no open axis. Leave --size out.")
    sample = {}
    for one in model.inputs:
        shape = _filled(one, sizes)
        # Integers may be indices into a table, and any table has rows 0 and 1.
        values = (
            random.standard_normal(shape)
            if "float" in one.dtype
            else random.integers(2, size=shape)
        )
        sample[one.name] = np.asarray(values, one.dtype)
    return sample


def make_request(model: str, sample: Mapping[str, Array]) -> pb.ExplainRequest:
    request = pb.ExplainRequest(model=model)
    for name, array in sample.items():
        wire.write_tensor(array, request.inputs.add(name=name).tensor)
    return request


def metrics_url(address: str, given: str | None) -> str | None:
    """The default metrics port says nothing of a server at another address."""
    if given:
        return given if given.startswith(("http://", "https://")) else f"http://{given}/metrics"
    return (
        f"http://{connection.DEFAULT_METRICS_ADDRESS}/metrics"
        if address == DEFAULT_ADDRESS
        else None
    )


def _filled(one: InputInfo, sizes: Sequence[int]) -> tuple[int, ...]:
    open_axes = one.shape.count(None)
    if open_axes and len(sizes) not in (1, open_axes):
        raise InvalidArgument(
            f"Input {one.name!r} takes {one.shape}, but --size has {len(sizes)} values. "
            "Give one for each open axis, or one for them all, such as --size 224."
        )
    remaining = iter(list(sizes) * open_axes)
    return tuple(next(remaining) if size is None else size for size in one.shape)


class _StageSplit:
    """The server's mean time in each stage, as the difference of two readings of its metrics."""

    def __init__(self, url: str | None, model: str) -> None:
        self._url, self._model = url, model
        self._problem = "" if url else "Give --metrics with this server's metrics address."
        self._before = self._read()

    def since_start(self) -> dict[str, Any]:
        grown = self._read() - self._before
        counts = {
            stage: count for (name, stage), count in grown.items() if name == f"{_STAGES}_count"
        }
        if self._problem or not counts:
            return {
                "unavailable": self._problem or f"{self._url} counted no answer from this model."
            }
        return {
            "answered": int(max(counts.values())),
            "stage_ms": {
                stage: 1000 * grown[f"{_STAGES}_sum", stage] / count
                for stage, count in counts.items()
            },
            "mean_batch": grown[f"{_BATCHES}_sum", ""] / max(grown[f"{_BATCHES}_count", ""], 1),
        }

    def _read(self) -> Counter[tuple[str, str]]:
        totals: dict[tuple[str, str], Any] = {}
        if self._url and not self._problem:
            try:
                with urllib.request.urlopen(self._url, timeout=5) as page:
                    families = list(text_string_to_metric_families(page.read().decode()))
            except (OSError, ValueError, http.client.HTTPException) as error:
                self._problem = f"Cannot read {self._url}: {cause(error)}"
            else:
                ours = [
                    one
                    for family in families
                    for one in family.samples
                    if one.labels.get("model") == self._model
                ]
                totals = {(one.name, one.labels.get("stage", "")): one.value for one in ours}
        return Counter(totals)


def _as_text(report: Mapping[str, Any]) -> str:
    load, server = report["load"], report["server"]
    pace = f"{load['rate']:g} a second" if load["rate"] else "closed loop"
    lines = {
        "Model": f"{report['model']}, {report['engine']} on {report['device']}",
        "Input": ", ".join(f"{name!r} {shape}" for name, shape in report["inputs"].items()),
        "Load": f"{'streamed' if load['stream'] else 'unary'}, {pace}, callers: {load['callers']}",
        "Answered": f"{report['answered']} in {report['seconds']:.1f} s, {report['per_second']:.1f} a second",
    }
    if report["answered"]:
        lines["Latency"] = ", ".join(
            f"{name} {report[f'{name}_ms']:.2f} ms" for name in ("p50", "p99", "max")
        )
    lines["Errors"] = (
        ", ".join(f"{count} {code}" for code, count in report["errors"].items()) or "none"
    )
    if report["unsent"]:
        lines["Unsent"] = (
            f"{report['unsent']} were due, but every caller was busy. The rate was not reached."
        )
    lines["Client"] = f"{report['client_cpus']:.2f} CPUs"
    if "unavailable" in server:
        lines["Server"] = f"No stage split. {server['unavailable']}"
    else:
        stages = ", ".join(f"{stage} {ms:.2f} ms" for stage, ms in server["stage_ms"].items())
        lines["Server"] = (
            f"{stages} (means of {server['answered']}), mean batch {server['mean_batch']:.1f}"
        )
    return "\n".join(f"{title:9}{text}" for title, text in lines.items())
