"""The race, the cache, the device and LiteRT's rewritten ops, through `Explainer`."""

import errno
import gc
import os
import re
import shutil
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf
from keras import layers

from gradserve_server import Explainer, LoadError
from gradserve_server.compiler import tuning
from gradserve_server.compiler.lowering import conversion
from gradserve_server.engines import cache, litert, xla
from gradserve_server.engines.base import Executable, questions_spec, specs_of
from gradserve_server.engines.reference import PlainGraph
from tests.support import zoo
from tests.support.eager import assert_close, gradcam, signed_map
from tests.support.networks import enliven, image_model, noise, series_model

SERIES = noise(64, 3)
STOP_CONVERTER = conversion.stop


@pytest.fixture(autouse=True)
def one_converter(monkeypatch):
    """Keeps the converter's process between tests, since it is slow to start."""
    monkeypatch.setattr(conversion, "stop", lambda wait=False: None)


@pytest.fixture(scope="module", autouse=True)
def stop_converter():
    yield
    conversion.stop()


@pytest.fixture
def conversions(monkeypatch, tmp_path):
    monkeypatch.setenv("GRADSERVE_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "_winners", {})
    calls = []
    monkeypatch.setattr(
        litert, "convert", lambda *arguments: calls.append(1) or conversion.convert(*arguments)
    )
    return calls


def executable(explainer):
    (runner,) = explainer._model.runners.values()
    (choice,) = runner.choices.values()
    return choice.executables[1]


def check(explainer, model, sample, layer="features"):
    signed, result = signed_map(explainer.explain, sample)
    assert_close(signed, gradcam(model, sample, layer, final="final").signed)
    return result


@pytest.mark.parametrize("engine", ["graph", "xla", "litert"])
def test_each_engine_matches_eager(models, engine):
    explainer = Explainer(models["image"], engine=engine, deterministic=True)
    assert check(explainer, models["image"], noise(20, 28, 3)).engine == engine


def test_the_cache_follows_the_weights_and_survives_damage(conversions):
    def converted(model):
        conversions.clear()
        result = check(Explainer(model, engine="litert", deterministic=True), model, SERIES)
        return len(conversions), result.fingerprint

    count, fingerprint = converted(model := series_model())
    assert count == 2  # The trunk and the head.
    assert converted(series_model()) == (0, fingerprint)
    for entry in cache.folder().iterdir():
        entry.write_bytes(entry.read_bytes()[:-1] + b"?")
    assert converted(model) == (2, fingerprint)
    model.layers[-1].bias.assign_add([1e-3, 0, 0, 0])
    count, changed = converted(model)
    assert (count, changed == fingerprint) == (2, False)


def test_an_unwritable_cache_costs_only_time(monkeypatch, tmp_path, models, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GRADSERVE_CACHE", str(tmp_path / "file"))
    check(
        Explainer(models["series"], engine="litert", deterministic=True), models["series"], SERIES
    )
    assert "Cannot write to the engine cache" in caplog.text


def test_a_full_disk_is_left_as_it_was_found(monkeypatch, tmp_path):
    def no_room(content):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setenv("GRADSERVE_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "_checksum", no_room)
    cache.write(b"content", "key")
    assert not any(cache.folder().iterdir())


def test_engines_that_fail_or_disagree_are_dropped(monkeypatch, conversions, models):
    def fast_and_wrong(program, plain, probe):
        answers, cut = (
            plain.executable.answer(probe, tuning.sample_questions(1)),
            plain.trunk(probe),
        )
        return Executable(lambda _: [np.asarray(one) * 1.01 for one in cut], lambda *_: answers)

    monkeypatch.setitem(tuning.ENGINES, "litert", fast_and_wrong)
    monkeypatch.setitem(tuning.ENGINES, "xla", lambda *_: 1 / 0)
    assert check(Explainer(models["series"]), models["series"], SERIES).engine == "graph"
    with pytest.raises(
        LoadError, match="'litert' cannot run it: it disagrees with the plain graph"
    ):
        Explainer(models["series"], engine="litert")


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["crash", "hang"])
def test_a_conversion_that_dies_costs_that_engine_and_only_this_once(
    monkeypatch, conversions, models, fault
):
    with monkeypatch.context() as patch:
        patch.setattr(conversion, "stop", STOP_CONVERTER)
        patch.setattr(conversion, "_TIMEOUT_SECONDS", 2)
        patch.setattr(conversion, "_convert_here", lambda *_: os.kill(os.getpid(), int(fault)))
        assert (
            check(Explainer(models["series"], deterministic=True), models["series"], SERIES).engine
            != "litert"
        )
    conversions.clear()
    Explainer(models["series"], deterministic=True)
    assert conversions


def test_xla_leaves_the_head_to_tensorflow_where_the_two_disagree(monkeypatch, models):
    monkeypatch.setattr(xla, "heads_agree", lambda *_: False)
    explainer = Explainer(models["series"], engine="xla", deterministic=True)
    assert executable(explainer).fused is None
    check(explainer, models["series"], SERIES)


def engine_of(executable):
    return (
        "xla"
        if executable.fused
        else "litert"
        if isinstance(executable.trunk.__self__, litert.Model)
        else "graph"
    )


def test_the_fastest_engine_wins(monkeypatch, conversions, models):
    for fastest, bias in (("xla", 1), ("graph", 2)):
        monkeypatch.setattr(
            tuning, "_seconds", lambda one, _, name=fastest: 1 if engine_of(one) == name else 2
        )
        tuning._winners.clear()
        (model := series_model()).layers[-1].bias.assign_add([bias] * 4)
        assert Explainer(model).info.engine == fastest


def test_retrained_models_share_what_xla_compiled_and_nothing_else():
    def trained(seed):
        """The statistics are constants in the graph, and the LSTM's weights are variables."""
        scaling = layers.Normalization(mean=[seed, 0, 1], variance=[1, 2, 1 + seed])
        steps = [
            scaling,
            zoo.conv("features", kind=layers.Conv1D),
            *zoo.classify(lambda: layers.LSTM(4)),
        ]
        return enliven(zoo.stack((64, 3), *steps), None, seed)

    old, new = trained(0), trained(1)
    first = Explainer(old, engine="xla", deterministic=True)
    count, graph = len(xla._compiled), weakref.ref(first._model.analysis.traced.graph)
    weights = [weakref.ref(one) for one in graph().weights.values()]
    second = Explainer(new, engine="xla", deterministic=True)
    assert len(xla._compiled) == count
    assert executable(second).fused
    check(first, old, SERIES)
    check(second, new, SERIES)
    del first
    gc.collect()
    assert not any(reference() is not None for reference in [graph, *weights])


def test_loops_that_differ_only_in_their_wiring_share_nothing():
    class Cell(layers.Layer):
        state_size, output_size = (8, 8), 8

        def call(self, inputs, states):
            return (new := tf.tanh(inputs + 0.5 * states[self.read])), [new, inputs]

    for read in (0, 1):
        (cell := Cell()).read = read
        steps = [
            zoo.conv("features", kind=layers.Conv1D),
            *zoo.classify(lambda cell=cell: layers.RNN(cell)),
        ]
        model = enliven(zoo.stack((64, 3), *steps), None)
        check(Explainer(model, engine="xla", deterministic=True, layer="features"), model, SERIES)


def test_a_retrained_model_keeps_its_winner_without_a_race(monkeypatch, conversions):
    monkeypatch.setattr(tuning, "_seconds", lambda one, _: 1 if engine_of(one) == "litert" else 2)
    Explainer(series_model())
    compiled = []
    monkeypatch.setitem(tuning.ENGINES, "xla", lambda *_: compiled.append("xla"))
    retrained = enliven(series_model(), None, seed=5)
    assert check(Explainer(retrained), retrained, SERIES).engine == "litert"
    assert not compiled


def test_a_large_network_skips_xla_and_keeps_no_second_copy_of_its_weights(
    monkeypatch, conversions, tmp_path
):
    monkeypatch.setattr(tuning, "_seconds", lambda one, _: 1 if engine_of(one) == "litert" else 2)
    steps = [
        layers.Conv1D(1501, 1, activation="relu", name=name)
        for name in ("first", "second", "features")
    ]
    model = enliven(zoo.stack((64, 3), *steps, *zoo.classify(layers.GlobalAveragePooling1D)), None)
    model.save(tmp_path / "large.keras")
    compiled = len(xla._compiled)
    explainer = Explainer(tmp_path / "large.keras", deterministic=True)
    shutil.rmtree(folder := cache.folder())
    assert (check(explainer, model, SERIES).engine, len(xla._compiled)) == ("litert", compiled)
    converted, own = mappings = sorted(
        (
            one
            for one in psutil.Process().memory_maps(grouped=False)
            if one.path.startswith(str(folder))
        ),
        key=lambda one: not one.path.removesuffix(" (deleted)").endswith(".entry"),
    )
    assert all(one.rss < one.size / 3 for one in (converted, own)), mappings

    # The graph's own weights are in the file, and an unlisted layer reads them from there.
    start, stop = (int(address, 16) for address in own.addr.split("-"))
    kernels = [
        one
        for one in explainer._model.analysis.traced.graph.weights.values()
        if one.shape == (1, 1501, 1501)
    ]
    assert [start <= np.frombuffer(one, np.uint8).ctypes.data < stop for one in kernels] == [
        True,
        True,
    ]
    signed, _ = signed_map(
        lambda sample, **options: explainer.explain(sample, layer="second", **options), SERIES
    )
    assert_close(signed, gradcam(model, SERIES, "second", final="final").signed)


def test_a_model_that_mixes_its_samples_is_never_batched():
    class Centring(layers.Layer):
        def call(self, inputs):
            return inputs - 0.5 * tf.reduce_mean(inputs, axis=0)

    model = keras.Sequential([keras.Input((64, 3)), Centring(), series_model()])
    explainer = Explainer(model, engine="graph")
    assert explainer.info.batch_sizes == (1,)
    together = explainer.explain_batch([SERIES, 5 * noise(64, 3, seed=1)] * 2, resize=False)
    assert_close(together[0].heatmap, gradcam(model, SERIES, "features", final="final").map)


def test_the_users_model_is_left_alone_and_its_new_weights_are_used():
    model = series_model()
    attributes = [set(vars(layer)) for layer in model.layers]
    explainer = Explainer(model, engine="graph")
    assert ["call" in vars(layer) for layer in model.layers] == [
        "call" in own for own in attributes
    ]
    for weight in model.weights:
        weight.assign_add(0.1 * noise(*weight.shape))
    check(explainer, model, SERIES)


def test_threads_may_share_an_explainer(models):
    explainer, batch = (
        Explainer(models["series"], engine="litert", deterministic=True),
        noise(200, 64, 3),
    )
    with ThreadPoolExecutor(8) as pool:
        shared = [result.heatmap for result in pool.map(explainer.explain, batch)]
    np.testing.assert_array_equal(
        shared, [result.heatmap for result in explainer.explain_batch(batch)]
    )


def litert_ops(explainer):
    free = executable(explainer).trunk.__self__._free
    free.put(interpreter := free.get())
    return [op["op_name"] for op in interpreter._get_ops_details()]


@pytest.mark.parametrize(
    ("size", "channels", "padding"), [((27, 30), 128, "same"), ((16, 16), 256, "valid")]
)
def test_winograd_convolutions_match_eager(size, channels, padding):
    features = zoo.conv("features", channels, padding=padding)
    model = enliven(zoo.stack((*size, channels), features, *zoo.classify()), None)
    explainer = Explainer(model, engine="litert", deterministic=True)
    assert "CONV_2D" not in litert_ops(explainer)
    check(explainer, model, noise(*size, channels))


@pytest.mark.parametrize("size", [(12, 16), (11, 15)])
def test_skipping_unread_pixels_matches_eager(size):
    stem = zoo.conv(padding="same")(inputs := keras.Input((*size, 3)))
    branch = zoo.through(
        stem,
        layers.Conv2D(8, (3, 2), padding="same"),
        layers.BatchNormalization(),
        layers.Conv2D(8, 1),
    )
    joined = layers.ReLU()(stem + branch)
    features = layers.Add(name="features")(
        [layers.Conv2D(8, 1, strides=2, padding=one)(joined) for one in ("same", "valid")]
    )
    model = enliven(keras.Model(inputs, zoo.through(features, *zoo.classify())), noise(4, *size, 3))
    explainer = Explainer(model, engine="litert", deterministic=True)
    assert "DEPTHWISE_CONV_2D" in litert_ops(explainer)
    check(explainer, model, noise(*size, 3))


@pytest.mark.parametrize(
    ("head", "kind"),
    [
        (
            lambda: [layers.MaxPooling2D((3, 2)), layers.Flatten(), layers.Dense(9, "relu6")],
            litert.Model,
        ),
        (
            lambda: [layers.AveragePooling2D((3, 4)), layers.Flatten(), layers.Dense(9, "sigmoid")],
            litert.Model,
        ),
        (
            lambda: [layers.Flatten(), layers.Dense(9, "relu"), layers.LayerNormalization()],
            litert.Model,
        ),
        (lambda: [layers.MaxPooling2D(3, strides=2), layers.Flatten()], PlainGraph),
    ],
)
def test_heads_run_in_litert_where_they_can(head, kind):
    model = enliven(
        zoo.stack(zoo.IMAGE, zoo.conv("features"), *head(), *zoo.classify(layers.Identity)), None
    )
    explainer = Explainer(model, engine="litert", deterministic=True)
    assert isinstance(executable(explainer).head.__self__, kind)
    for sample in (
        noise(*zoo.IMAGE),
        np.ones(zoo.IMAGE, np.float32),
    ):  # A flat image ties every pooling window.
        check(explainer, model, sample)


def test_a_head_with_many_weights_is_not_converted(monkeypatch, conversions, models):
    monkeypatch.setattr(litert, "_MOST_HEAD_WEIGHTS", 120 * 16 - 1)
    explainer = Explainer(models["image"], engine="litert", deterministic=True)
    assert (len(conversions), type(executable(explainer).head.__self__)) == (1, PlainGraph)
    check(explainer, models["image"], noise(20, 28, 3))


def whole_function(explainer, sample):
    (runner,) = explainer._model.runners.values()
    count = len(xla._compiled)
    function = xla.function(
        runner.program, xla.whole, [*specs_of([sample[None]]), questions_spec(1)]
    )
    assert len(xla._compiled) == count, "It is not the function that serves requests."
    return function


def test_xla_is_one_computation_with_resident_weights_and_small_results():
    function = whole_function(
        Explainer(image_model(), engine="xla", deterministic=True), noise(20, 28, 3)
    )
    assert function.concrete.function_def.attr["_XlaMustCompile"].b
    given = [noise(1, 20, 28, 3), tuning.sample_questions(1), *function.resident]
    program = tf.function(function.concrete, jit_compile=True).experimental_get_compiler_ir(*given)(
        "hlo"
    )
    arguments, results = re.search(
        r"entry_computation_layout=\{\((.*)\)->\((.*)\)\}", program
    ).groups()
    assert {"f32[1,20,28,3]", "f32[3,3,3,6]", "f32[120,16]"} <= set(
        re.findall(r"f32\[.*?\]", arguments)
    )
    assert re.findall(r"f32\[(.*?)\]", results) == ["1,7,11", "1,3", "1,5", "1,5"]


ON_A_SECOND_DEVICE = """
import tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
from gradserve_server import Explainer
from gradserve_server.compiler import tuning
from tests.engines.test_engines import SERIES, check, series_model, whole_function

tuning.is_accelerator = lambda device: device == "CPU:1"
tuning._MIN_BATCH_GAIN = 0
explainer = Explainer(series_model(), device="CPU:1")
assert (explainer.info.device, explainer.info.engine, explainer.info.batch_sizes) == ("CPU:1", "xla", (1, 8, 64))
function = whole_function(explainer, SERIES)
weights = function.resident
assert weights and all(weight.backing_device.endswith("CPU:1") for weight in weights)
assert function(SERIES[None], tuning.sample_questions(1))[0].backing_device.endswith("CPU:1")
check(explainer, series_model(), SERIES)

tuning.ENGINES["xla"] = lambda *_: 1 / 0
assert check(Explainer(series_model(), device="CPU:1"), series_model(), SERIES).engine == "graph"
"""


def test_the_gpu_path_on_a_second_logical_device(pytestconfig):
    """Logical devices can be set only before TensorFlow starts, hence the process."""
    run = subprocess.run(
        [sys.executable, "-c", ON_A_SECOND_DEVICE],
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
