import os
import tempfile
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# oneDNN can crash under an eager tape. Servers get the setting back, so that they run as users' do.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
import tensorflow as tf

tf.matmul([[1.0]], [[1.0]])
del os.environ["TF_ENABLE_ONEDNN_OPTS"]

import hypothesis  # noqa: E402
import pytest  # noqa: E402

from tests.support import networks  # noqa: E402
from tests.support.serving import serving  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
hypothesis.settings.load_profile("seeded")

LABELS = ["ant", "bee", "cat", "dog", "eel"]


@pytest.fixture(scope="session", autouse=True)
def empty_cache():
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADSERVE_CACHE", folder)
        yield


@pytest.fixture(scope="session")
def data():
    if "GRADSERVE_TEST_DATA" not in os.environ:
        pytest.skip("GRADSERVE_TEST_DATA does not name a folder of real models")
    return Path(os.environ["GRADSERVE_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def models():
    return {
        "image": networks.image_model(),
        "series": networks.series_model(),
        "single": networks.series_model(1, use_bias=False),
        "binary": networks.series_model(units=1, activation="sigmoid"),
        "linear": networks.series_model(units=1, activation=None),
        "embedding": networks.series_model(units=6, activation=None),
        "open": networks.series_model(1, None),
    }


@pytest.fixture(scope="session")
def folder(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in models.items():
        model.save(folder / f"{name}.keras")
    return folder


@pytest.fixture(scope="session")
def server(folder, empty_cache):
    """One server for most tests, with the engines left to race unless a test needs a certain one."""
    quick = {"engine": "graph"}
    settings = {
        "image": {"source": "image.keras", "labels": LABELS, "layers": ["early"]},
        "series": {"source": "series.keras"},
        "single": {"source": "single.keras"},
        "binary": {"source": "binary.keras", "labels": ["no", "yes"], **quick},
        "strict": {"source": "binary.keras", "threshold": 0.999, **quick},
        "linear": {"source": "linear.keras", **quick},
        "logit": {"source": "linear.keras", "task": "binary", **quick},
        "fixed": {"source": "series.keras", "default_target": 2, "layer": "early", "deterministic": True, **quick},
        "embedding": {"source": "embedding.keras", **quick},
        "open": {"source": "open.keras", "shapes": [[40, 1]], "engine": "litert"},
        "xla": {"source": "image.keras", "engine": "xla"},
    }
    with serving(
        folder,
        settings,
        limits={"batch": 64, "open_positions": 100_000, "reply_bytes": 2**22, "message_bytes": 2**21, "top_k": 4},
    ) as server:
        yield server


@pytest.fixture(scope="session")
def client(server):
    return server.client
