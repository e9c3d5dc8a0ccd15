"""Each load has a process of its own, and whatever befalls that costs only that load."""

import signal

import numpy as np
import pytest

from tests.support.processes import descendants, has_ended
from tests.support.serving import metric, serving
from tests.support.waiting import wait_until

SERIES = np.arange(8, dtype=np.float32)[:, None]
NET = """
import os, pathlib, time
import keras
import tensorflow as tf
from factor import FACTOR

def build():
    {first}
    ones = dict(kernel_initializer="ones", use_bias=False)
    return keras.Sequential([
        keras.Input((8, 1)),
        keras.layers.Conv1D(2, 1, **ones),
        keras.layers.GlobalAveragePooling1D(),
        keras.layers.Lambda(lambda mean: FACTOR * mean + {extra}),
        keras.layers.Dense(1, **ones),
    ])
"""
IN_PYTHON = "tf.ensure_shape(tf.numpy_function(lambda: tf.zeros(()).numpy(), [], tf.float32), ())"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("compilers") / "repository"
    publish(root, "a/1", factor=1)
    publish(root, "a/2", factor=2)
    publish(root, "b/1", factor=3, extra=IN_PYTHON)
    return root


@pytest.fixture(scope="module")
def own_server(root):
    with serving(root.parent, {}, "--repository", str(root)) as server:
        yield server


def publish(root, version, factor, first="", extra="0"):
    folder = root / version
    folder.mkdir(parents=True)
    (folder / "net.py").write_text(NET.format(first=first, extra=extra))
    (folder / "factor.py").write_text(f"FACTOR = {factor}")
    settings = 'source = "net:build"\ntrust_code = true\nengine = "graph"\nbatch_sizes = [1]\n'
    (folder / "settings.toml").write_text(settings + "versions_kept = 2\n")


def factor_of(server, model, **options):
    (output,) = server.client.explain(model, SERIES, **options).outputs
    return output / (2 * SERIES.mean())


def test_each_version_and_model_runs_its_own_code(own_server):
    assert factor_of(own_server, "a", version=1) == 1
    assert factor_of(own_server, "a", version=2) == 2
    assert factor_of(own_server, "b") == 3


def test_every_worker_comes_back(own_server):
    """One is shared, and the other holds a Python function."""
    workers = descendants(own_server)
    assert len(workers) == 2
    for process in workers:
        process.kill()
    wait_until(
        lambda: not any(process.is_running() for process in workers)
    )  # Nor are they zombies.
    wait_until(lambda: own_server.log.count("is started again") == 3)
    wait_until(lambda: len(descendants(own_server)) == 2)
    assert (factor_of(own_server, "a"), factor_of(own_server, "b")) == (2, 3)


@pytest.mark.parametrize(
    ("version", "fault", "message"),
    [
        (3, "os.abort()", "It crashed its compiler"),
        (4, "os.kill(os.getpid(), 9)", "killed, most likely for lack of memory"),
        (5, "raise SystemExit", "called exit"),
    ],
)
def test_a_compiler_that_dies_costs_that_load(own_server, root, version, fault, message):
    failures = metric(own_server, "gradserve_model_loads_total", result="failed")
    publish(root, f"a/{version}", factor=version, first=fault)
    wait_until(lambda: message in own_server.log)
    assert metric(own_server, "gradserve_model_loads_total", result="failed") == failures + 1
    assert factor_of(own_server, "a") == 2


def test_a_compiler_that_hangs_delays_no_call_and_dies_with_the_server(own_server, root):
    started = root.parent / "started"
    hang = f"pathlib.Path({str(started)!r}).touch(); time.sleep(600)"
    publish(root, "a/6", factor=6, first=hang)
    wait_until(started.exists)
    assert factor_of(own_server, "a") == 2
    children = descendants(own_server)
    assert len(children) == 4
    own_server.process.send_signal(signal.SIGKILL)
    wait_until(lambda: all(map(has_ended, children)), seconds=10)
