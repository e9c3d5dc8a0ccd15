"""Converts a graph to LiteRT in a child process.

The converter holds the GIL for seconds, takes gigabytes, prints freely and can crash.
"""

import dataclasses
import os
import threading

import loky
import tensorflow as tf

from gradserve_server.engines.lowering import OVERRIDES
from gradserve_server.errors import cause
from gradserve_server.graph import Graph

_TIMEOUT_SECONDS = 900
_IDLE_SECONDS = 10
_lock = threading.Lock()


class Unconvertible(Exception):
    """The converter refuses this graph, and would do so again."""


def convert(graph: Graph, signature: list[tf.TensorSpec]) -> bytes:
    """Returns a model with one signature, whose tensors are named "in0", "in1"... and "out0", "out1"..."""
    if any(weight.dtype == tf.resource for weight in graph.weights.values()):
        raise Unconvertible("it has a lookup table")
    variables = [name for name, weight in graph.weights.items() if isinstance(weight, tf.Variable)]
    arrays = {name: weight.numpy() for name, weight in graph.weights.items()}
    with _lock:
        child = _child()
        try:
            job = child.submit(_convert_here, dataclasses.replace(graph, weights=arrays), variables, signature)
            return job.result(_TIMEOUT_SECONDS)
        except (TimeoutError, KeyboardInterrupt):
            child.shutdown(wait=False, kill_workers=True)
            raise


def _child() -> loky.ProcessPoolExecutor:
    """One child, kept for a while, since a model needs several conversions and TensorFlow is slow to import."""
    return loky.get_reusable_executor(
        max_workers=1,
        timeout=_IDLE_SECONDS,
        initializer=_silence,
        env={"CUDA_VISIBLE_DEVICES": "", "TF_CPP_MIN_LOG_LEVEL": "3", "TF_ENABLE_ONEDNN_OPTS": "0"},
    )


def _silence() -> None:
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)


def _convert_here(graph: Graph, variables: list[str], signature: list[tf.TensorSpec]) -> bytes:
    module = tf.Module()
    module.weights = [tf.Variable(graph.weights[name]) for name in variables]
    graph.weights.update(zip(variables, module.weights, strict=True))

    def run(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = graph.replay(dict(zip(graph.inputs, inputs, strict=True)), graph.outputs, OVERRIDES)
        return {f"out{index}": output for index, output in enumerate(outputs)}

    named = [tf.TensorSpec(spec.shape, spec.dtype, f"in{index}") for index, spec in enumerate(signature)]
    try:
        function = tf.function(run, autograph=False).get_concrete_function(*named)
        return tf.lite.TFLiteConverter.from_concrete_functions([function], module).convert()
    except (MemoryError, OSError):
        raise
    except Exception as error:
        raise Unconvertible(cause(error)) from None
