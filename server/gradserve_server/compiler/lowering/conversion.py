"""Converts a graph to LiteRT in a child process.

The converter holds the GIL for seconds, takes gigabytes, prints freely and can crash.
"""

import contextlib
import dataclasses
import os
import threading
import time
from concurrent.futures import BrokenExecutor
from pathlib import Path

import loky
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from gradserve_server.compiler.graph.graph import Graph
from gradserve_server.compiler.lowering.rewrites import lowering
from gradserve_server.errors import cause

_TIMEOUT_SECONDS = 900
_lock = threading.Lock()
_children: list[loky.ProcessPoolExecutor] = []


class Unconvertible(Exception):
    """The converter refuses this graph, and would do so again."""


def convert(graph: Graph, signature: list[tf.TensorSpec]) -> bytes:
    """Returns a LiteRT model with the same inputs and outputs, in the same order."""
    if any(weight.dtype == tf.resource for weight in graph.weights.values()):
        raise Unconvertible("it has a lookup table")
    variables = [name for name, weight in graph.weights.items() if isinstance(weight, tf.Variable)]
    arrays = {name: weight.numpy() for name, weight in graph.weights.items()}
    with _lock:
        try:
            job = _child().submit(
                _convert_here, dataclasses.replace(graph, weights=arrays), variables, signature
            )
            return job.result(_TIMEOUT_SECONDS)
        except (BrokenExecutor, TimeoutError, KeyboardInterrupt):
            stop()
            raise


def stop(*, wait: bool = False) -> None:
    """Ends the child, so that it holds no memory while models are served. `wait` lets a conversion finish."""
    with _lock if wait else contextlib.nullcontext():
        while _children:
            _children.pop().shutdown(kill_workers=True)


def _child() -> loky.ProcessPoolExecutor:
    """Kept between conversions, since a model needs several and TensorFlow is slow to import."""
    if not _children:
        environment = {
            "CUDA_VISIBLE_DEVICES": "",
            "TF_CPP_MIN_LOG_LEVEL": "3",
            "TF_ENABLE_ONEDNN_OPTS": "0",
        }
        _children.append(
            loky.ProcessPoolExecutor(
                1, initializer=_set_up_child, initargs=(os.getpid(),), env=environment
            )
        )
    return _children[0]


def _set_up_child(parent: int) -> None:
    """It yields to requests, is the first to go if memory runs out, and does not outlive the server."""

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()
    os.nice(10)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)


def _convert_here(graph: Graph, variables: list[str], signature: list[tf.TensorSpec]) -> bytes:
    graph.weights.update({name: tf.Variable(graph.weights[name]) for name in variables})

    def run(*inputs: tf.Tensor) -> list[tf.Tensor]:
        return graph.replay(
            dict(zip(graph.inputs, inputs, strict=True)), graph.outputs, lowering(graph)
        )

    try:
        function = tf.function(run, autograph=False).get_concrete_function(*signature)
        if variables:
            function = convert_variables_to_constants_v2(function, lower_control_flow=False)
        # Given a function instead of a GraphDef, the converter takes three times as long and twice the memory.
        converter = tf.compat.v1.lite.TFLiteConverter(
            function.graph.as_graph_def(), function.inputs, function.outputs
        )
        return converter.convert()
    except (MemoryError, OSError):
        raise
    except Exception as error:
        raise Unconvertible(cause(error)) from None
