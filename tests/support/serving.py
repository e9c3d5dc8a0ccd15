"""Real servers for tests."""

import urllib.error
import urllib.parse
import urllib.request
from contextlib import contextmanager

import grpc
import tomli_w
from prometheus_client.parser import text_string_to_metric_families

import gradserve
from gradserve.v1 import explain_pb2 as pb
from gradserve.v1.explain_pb2_grpc import ExplainServiceStub
from gradserve_server.tools.child_server import ChildServer


@contextmanager
def serving(folder, models, *arguments, **tables):
    """The server gains `client` and `stub`."""
    config = folder / "settings.toml"
    config.write_text(tomli_w.dumps({"models": models, **tables}))
    with (
        ChildServer("--config", str(config), *arguments) as server,
        gradserve.Client(server.address) as server.client,
        grpc.insecure_channel(server.address) as server.channel,
    ):
        server.stub = ExplainServiceStub(server.channel)
        yield server
        server.process.kill()  # An orderly stop lingers, and has tests of its own.


def samples(server):
    with urllib.request.urlopen(server.metrics_url) as page:
        return [
            one
            for family in text_string_to_metric_families(page.read().decode())
            for one in family.samples
        ]


def metric(server, name, **labels):
    return sum(
        one.value
        for one in samples(server)
        if one.name == name and labels.items() <= one.labels.items()
    )


def probe(url, path):
    try:
        with urllib.request.urlopen(urllib.parse.urljoin(url, path)) as page:
            return page.status
    except urllib.error.HTTPError as error:
        return error.code


def request(model, array, **fields):
    tensor = pb.Tensor(
        dtype=pb.DATA_TYPE_FLOAT32, shape=array.shape, data=array.astype("<f4").tobytes()
    )
    return pb.ExplainRequest(model=model, inputs=[pb.Input(tensor=tensor)], **fields)
