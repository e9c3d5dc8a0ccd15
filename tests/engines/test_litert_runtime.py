"""`Network` against LiteRT's own `Interpreter`."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import ai_edge_litert
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from gradserve_server.engines import litert_runtime
from gradserve_server.engines.litert_runtime import Network

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.normal(0, 0.1, (64, 64)).astype(np.float32)
ROWS = RANDOM.normal(size=(4, 64)).astype(np.float32)
THREE = np.array(3, np.int32)
DTYPES = [np.float32, np.float64, np.int32, np.int64, np.uint8, np.bool_]

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def dense(rows):
    return [tf.nn.relu(rows @ WEIGHTS)]


def unusual_outputs(rows, scalar, unused):
    product = rows @ WEIGHTS
    return [scalar, tf.constant([1.0, 2.0]), product, product, tf.reduce_sum(rows), rows]


def every_dtype(*tensors):
    return [tf.transpose(tensor) if tensor.dtype != tf.float64 else tensor for tensor in tensors]


def repeat(body, rows, steps):
    return tf.while_loop(
        lambda _, step: step < steps,
        lambda state, step: (body(state, step), step + 1),
        (rows, 0),
    )


def loop(rows, steps):
    return repeat(lambda state, _: tf.tanh(state @ WEIGHTS), rows, steps)


def loop_of_varying_size(rows, steps):
    return repeat(lambda state, step: state + tf.reduce_sum(rows[:step], 0), rows, steps)


def open_shape(rows, length):
    return [rows[:length]]


def gather(rows, index):
    return [tf.gather(rows, index)]


def gather_after_loop(rows, index):
    state, _ = loop_of_varying_size(rows, tf.minimum(index, 3))
    return [state, tf.gather(state, index)]


ARGUMENTS = {
    dense: [ROWS],
    unusual_outputs: [ROWS, np.array(2.5, np.float32), ROWS],
    every_dtype: [np.arange(6).reshape(2, 3).astype(dtype) for dtype in DTYPES],
    loop: [ROWS, THREE],
    loop_of_varying_size: [ROWS, THREE],
    open_shape: [ROWS, THREE],
    gather: [ROWS, THREE],
    gather_after_loop: [ROWS, THREE],
}


def converted(body, folder: Path) -> tuple[Path, Path]:
    """Returns a model with a checksum after it, and a place for its packed weights."""
    signature = [tf.TensorSpec(array.shape, array.dtype) for array in ARGUMENTS[body]]
    function = tf.function(body, autograph=False).get_concrete_function(*signature)
    graph = function.graph.as_graph_def()
    content = tf.compat.v1.lite.TFLiteConverter(graph, function.inputs, function.outputs).convert()
    model = folder / "model.tflite"
    model.write_bytes(content + b"\x01\x02\x03\x04")
    return model, folder / "packed weights"


def interpreted(model: Path, arguments):
    interpreter = Interpreter(model_content=model.read_bytes())
    interpreter.allocate_tensors()
    for details, argument in zip(interpreter.get_input_details(), arguments, strict=True):
        interpreter.set_tensor(details["index"], argument)
    interpreter.invoke()
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def assert_same(outputs, expected):
    for output, wanted in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(output, wanted, strict=True)


def mappings_of(path: Path) -> int:
    return Path("/proc/self/maps").read_text().count(str(path))


@pytest.mark.parametrize("body", ARGUMENTS)
def test_outputs_are_the_interpreters_even_once_the_files_are_gone(body, tmp_path):
    model, packed = converted(body, tmp_path)
    expected = interpreted(model, ARGUMENTS[body])
    networks = [Network(model, packed, threads=1), Network(model, packed, threads=2)]
    assert sorted(tmp_path.iterdir()) == [model, packed]
    model.unlink()
    packed.unlink()
    for network in networks:
        assert_same(network.run(ARGUMENTS[body]), expected)
        assert_same(network.run(ARGUMENTS[body]), expected)
        assert_same(network.run(ARGUMENTS[body], count=1), expected[:1])


def test_a_later_run_leaves_earlier_outputs_alone(tmp_path):
    model, packed = converted(dense, tmp_path)
    network = Network(model, packed, threads=1)
    first = network.run([ROWS])
    second = network.run([ROWS[::-1]])
    assert_same(first, interpreted(model, [ROWS]))
    assert_same(second, interpreted(model, [ROWS[::-1]]))


@pytest.mark.parametrize("argument", [ROWS[:1], ROWS.astype(np.float64)])
def test_an_argument_is_neither_broadcast_nor_cast(argument, tmp_path):
    network = Network(*converted(dense, tmp_path), threads=1)
    with pytest.raises(ValueError, match=r"takes float32 \(4, 64\)"):
        network.run([argument])


@pytest.mark.parametrize("body", [gather, gather_after_loop])
def test_a_failure_tells_of_itself_alone_and_harms_no_later_run(body, tmp_path):
    model, packed = converted(body, tmp_path)
    network = Network(model, packed, threads=1)
    for _ in range(3):
        with pytest.raises(RuntimeError) as failure:
            network.run([ROWS, np.array(99, np.int32)])
        assert str(failure.value).count("out of bounds") == 1
        assert_same(network.run([ROWS, THREE]), interpreted(model, [ROWS, THREE]))


def test_packed_weights_that_are_damaged_are_neither_used_nor_changed(tmp_path):
    model, packed = converted(dense, tmp_path)
    Network(model, packed, threads=1)
    damaged = packed.read_bytes()[:1000]
    packed.write_bytes(damaged)
    assert_same(Network(model, packed, threads=1).run([ROWS]), interpreted(model, [ROWS]))
    assert packed.read_bytes() == damaged


@needs_proc
@pytest.mark.parametrize("body", [dense, loop])
def test_networks_map_the_packed_weights_until_they_are_dropped(body, tmp_path):
    model, packed = converted(body, tmp_path)
    first = Network(model, packed, threads=1)
    first.run(ARGUMENTS[body])
    assert packed.stat().st_size > WEIGHTS.nbytes
    packed.chmod(0o444)
    mapped_once = mappings_of(packed)
    second = Network(model, packed, threads=1)
    second.run(ARGUMENTS[body])
    assert mappings_of(packed) > mapped_once > 0
    del first, second
    assert mappings_of(tmp_path) == 0


@needs_proc
@pytest.mark.parametrize("threads", [1, 3])
def test_the_caller_is_one_of_the_threads(threads, tmp_path):
    model, packed = converted(dense, tmp_path)
    before = set(os.listdir("/proc/self/task"))
    network = Network(model, packed, threads)
    network.run([ROWS])
    assert len(set(os.listdir("/proc/self/task")) - before) == threads - 1


def test_other_threads_go_on_during_a_run(tmp_path):
    network = Network(*converted(loop, tmp_path), threads=1)
    network.run([ROWS, THREE])
    runner = threading.Thread(target=network.run, args=([ROWS, np.array(200_000, np.int32)],))
    ticks = 0
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # The runner keeps the GIL unless it gives it up.
    try:
        runner.start()
        while runner.is_alive():
            ticks += 1
            time.sleep(0.001)
    finally:
        sys.setswitchinterval(interval)
    assert ticks > 3


def test_it_needs_no_tensorflow_and_prints_only_xnnpacks_greeting(tmp_path):
    script = """
import pathlib, sys, numpy as np
from gradserve_server.engines.litert_runtime import Network
rows = np.ones((4, 64), np.float32)
for _ in range(2):
    network = Network(pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]), 1)
    network.run([rows, np.array(1, np.float32), rows])
assert "tensorflow" not in sys.modules
"""
    command = [sys.executable, "-c", script, *converted(unusual_outputs, tmp_path)]
    child = subprocess.run(command, capture_output=True, text=True, check=True)
    assert child.stdout == ""
    assert child.stderr in ("", "INFO: Created TensorFlow Lite XNNPACK delegate for CPU.\n")


def test_another_version_of_litert_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(ai_edge_litert, "__version__", "2.5.0")
    litert_runtime._library.cache_clear()
    with pytest.raises(RuntimeError, match=r"2\.5\.0 is installed"):
        Network(tmp_path / "model.tflite", tmp_path / "packed", threads=1)
