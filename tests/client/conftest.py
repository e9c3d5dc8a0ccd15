import pytest

import gradserve
from tests.client.drivers import async_client


@pytest.fixture(scope="session", params=[gradserve.Client, async_client], ids=["sync", "async"])
def connect(request):
    return request.param


@pytest.fixture(scope="session")
def either(connect, server):
    with connect(server.address) as client:
        yield client
