"""A pytest plugin that makes chance repeat itself. It needs nothing of the server."""

import random

import hypothesis
import pytest

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
    max_examples=30,
    database=None,
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Keras seeds a new layer's weights from Python's generator, so they would depend on the tests
    before.
    """
    random.seed(0)
