"""`Explainer` as a guest in its caller's process, beside a model that goes on training."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from gradserve_server import Explainer, LoadError, explainer
from gradserve_server.compiler import devices, weight_watch
from gradserve_server.compiler.weight_watch import WeightWatch
from gradserve_server.request.model import Model
from tests.support.eager import assert_close, gradcam, signed_map
from tests.support.networks import noise

SERIES = noise(16, 3)
QUICK = {"engine": "graph", "deterministic": True}
both_libraries = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras 3", "keras 2"])
tensor_float_32_is_on = tf.config.experimental.tensor_float_32_execution_enabled


def small_model(library, seed=0):
    library.utils.set_random_seed(seed)
    layers = library.layers
    steps = [
        layers.Conv1D(4, 3, name="features"),
        layers.GlobalAveragePooling1D(),
        layers.Dense(3, name="final"),
    ]
    return library.Sequential([library.Input((16, 3)), *steps])


def assert_follows(explainer, model):
    signed, result = signed_map(explainer.explain, SERIES)
    expected = gradcam(model, SERIES, "features")
    assert_close(signed, expected.signed)
    assert_close(result.outputs, expected.outputs)


@pytest.fixture
def loads(monkeypatch):
    calls, open_model = [], explainer.InProcessModel
    monkeypatch.setattr(
        explainer, "InProcessModel", lambda *arguments: calls.append(1) or open_model(*arguments)
    )
    return calls


@both_libraries
def test_every_way_of_changing_weights_is_followed(library, loads, tmp_path):
    model = small_model(library)
    small_model(library, seed=1).save_weights(path := str(tmp_path / "other.weights.h5"))
    kernel = model.layers[-1].kernel

    def fit(jit_compile):
        model.compile(library.optimizers.SGD(0.5), "mse", jit_compile=jit_compile)
        model.fit(noise(4, 16, 3), noise(4, 3), verbose=0)

    changes = [
        lambda: model.load_weights(path),
        lambda: fit(jit_compile=False),
        lambda: fit(jit_compile=True),
        lambda: kernel.assign(noise(4, 3)),
        lambda: kernel.assign_add(noise(4, 3, seed=1)),
        lambda: model.set_weights(small_model(library, seed=2).get_weights()),
    ]
    explainer = Explainer(model, **QUICK)
    fingerprints = {explainer.info.fingerprint}
    for change in changes:
        change()
        assert_follows(explainer, model)
        fingerprints.add(explainer.info.fingerprint)
    assert len(fingerprints) == len(loads) == 1 + len(changes)

    model.set_weights(model.get_weights())
    model.evaluate(noise(4, 16, 3), noise(4, 3), verbose=0)
    assert_follows(explainer, model)
    assert len(loads) == 1 + len(changes)


@pytest.fixture(params=[0, 100], ids=["in one function", "op by op"])
def both_readers(request, monkeypatch):
    monkeypatch.setattr(weight_watch, "_WORTH_A_FUNCTION", request.param)


@both_libraries
def test_unchanged_values_are_not_read(library, both_readers, monkeypatch):
    model = small_model(library)
    watch = WeightWatch(model)
    with monkeypatch.context() as patch:
        patch.setattr(weight_watch, "as_bytes", lambda _: pytest.fail("The values were compared."))
        assert not watch.has_changed()
    model.layers[-1].bias.assign_add([0, 1e-30, 0])
    assert watch.has_changed()


@both_libraries
def test_the_smallest_change_is_noticed_after_sparse_updates_too(library, both_readers):
    """A sparse update puts a variable in a mode where it is written in place, and copied when it is
    read.
    """
    model = small_model(library)
    bias = model.layers[-1].bias
    variable = bias.value if library is keras else bias
    for place in (0, 1):
        watch = WeightWatch(model)
        assert not watch.has_changed()
        variable.scatter_nd_add([[place]], [1e-30])
        assert watch.has_changed()


def test_weights_that_keras_does_not_list_or_adds_later_are_noticed():
    model = small_model(keras)
    model.layers[0].gain = tf.Variable(1.0)
    watch = WeightWatch(model)
    model.layers[0].gain.assign(2.0)
    assert watch.has_changed()
    watch = WeightWatch(model)
    model.layers[-1].enable_lora(1)
    assert watch.has_changed()


@both_libraries
def test_mirrored_weights_are_watched(library, both_readers):
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        model = small_model(library)
    watch = WeightWatch(model)
    assert not watch.has_changed()
    model.layers[-1].kernel.assign(noise(4, 3))
    assert watch.has_changed()


def test_a_saved_model_in_memory_is_followed(tmp_path):
    small_model(tf_keras).save(tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    explainer = Explainer(loaded, **QUICK)
    before = explainer.explain(SERIES).outputs
    loaded.variables[-1].assign_add([1, 2, 3])
    assert_close(explainer.explain(SERIES).outputs, before + np.float32([1, 2, 3]))


def test_threads_load_changed_weights_once(loads):
    model = small_model(keras)
    explainer = Explainer(model, **QUICK)
    model.layers[-1].kernel.assign(noise(4, 3))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(explainer.explain, [SERIES] * 8))
    assert_close(
        np.stack([result.outputs for result in results]), np.tile(model(SERIES[None]), (8, 1))
    )
    assert len(loads) == 2


def test_a_load_that_fails_never_falls_back_on_old_weights(monkeypatch):
    def refuse(*arguments):
        raise LoadError("No room.")

    model = small_model(keras)
    shared = Explainer(model, **QUICK)
    model.layers[-1].kernel.assign(noise(4, 3))
    with monkeypatch.context() as patch:
        patch.setattr(explainer, "InProcessModel", refuse)
        for _ in range(2):
            with pytest.raises(LoadError, match="No room"):
                shared.explain(SERIES)
    assert_follows(shared, model)


@pytest.mark.parametrize("callers_choice", [True, False])
def test_tf32_is_off_while_any_thread_uses_a_gpu_and_then_as_it_was(
    monkeypatch, request, callers_choice
):
    """The CPU stands in for a GPU.

    The first thread to enter leaves while the second is still computing.
    """
    switch = tf.config.experimental.enable_tensor_float_32_execution
    was_on = tensor_float_32_is_on()
    request.addfinalizer(lambda: switch(was_on))
    switch(callers_choice)
    seen, warm, compute = [], Model.warm, Model.compute
    monkeypatch.setattr(devices, "_has_tensor_float_32", lambda device: True)
    monkeypatch.setattr(
        Model, "warm", lambda model: seen.append(tensor_float_32_is_on()) or warm(model)
    )
    explainer = Explainer(small_model(keras), **QUICK)
    assert tensor_float_32_is_on() == callers_choice

    entered, first_has_left = threading.Event(), threading.Event()

    def compute_late(*arguments):
        entered.set()
        assert first_has_left.wait(60)
        seen.append(tensor_float_32_is_on())
        return compute(*arguments)

    monkeypatch.setattr(Model, "compute", compute_late)
    with ThreadPoolExecutor(1) as pool:
        with devices.exact_float32("GPU:0"):
            second = pool.submit(explainer.explain, SERIES)
            assert entered.wait(60)
        first_has_left.set()
        second.result()
    assert (seen, tensor_float_32_is_on()) == ([False, False], callers_choice)


IN_A_CALLERS_PROCESS = """
import gc, logging, os, random, signal, sys
from unittest import mock
import numpy as np
import tensorflow as tf
from tests.support.networks import series_model

def process_state():
    loggers = [logging.getLogger(name) for name in (None, "tensorflow", "absl")]
    return {
        "tf32": tf.config.experimental.tensor_float_32_execution_enabled(),
        "logging": [(logger.level, list(logger.handlers)) for logger in loggers],
        "environment": dict(os.environ),
        "path": list(sys.path),
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "numpy": np.geterr(),
        "random": (random.getstate(), np.random.get_state()[1].tolist()),
    }

model = series_model()
os.chdir(sys.argv[1])
before = process_state()
from gradserve_server import Explainer
gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
with mock.patch.object(tf.config, "list_physical_devices", return_value=[gpu]):
    with mock.patch.object(tf.config.experimental, "set_memory_growth") as set_memory_growth:
        sys.kept_model = model
        Explainer("own_module:build", engine="graph", deterministic=True).explain(np.ones((64, 3)))
after = process_state()
assert before["tf32"] and not set_memory_growth.called
assert after == before, [key for key in before if after[key] != before[key]]
"""


def test_the_callers_process_is_left_as_it_was(tmp_path, pytestconfig):
    (tmp_path / "own_module.py").write_text("import sys\ndef build(): return sys.kept_model")
    command = [sys.executable, "-c", IN_A_CALLERS_PROCESS, tmp_path]
    run = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
