"""Process-wide TensorFlow settings."""

import contextlib

import tensorflow as tf

from gradserve_server import metrics
from gradserve_server.errors import LoadError, suggest


def choose_device(wanted: str | None) -> str:
    """Returns `wanted`, else the first GPU, else the CPU, with TensorFlow set up for exact float32."""
    tf.config.experimental.enable_tensor_float_32_execution(False)
    for gpu in tf.config.list_physical_devices("GPU"):
        with contextlib.suppress(RuntimeError, ValueError):  # The caller's program has set the GPU up already.
            tf.config.experimental.set_memory_growth(gpu, True)
    devices = [device.name.removeprefix("/device:") for device in tf.config.list_logical_devices()]
    device = (wanted or ("GPU:0" if "GPU:0" in devices else "CPU:0")).upper()
    if device not in devices:
        raise LoadError(f"TensorFlow sees no device {wanted!r}. {suggest(device, devices)}")
    if device.startswith("GPU"):
        metrics.GPU_MEMORY.labels(device).set_function(
            lambda: tf.config.experimental.get_memory_info(device)["current"]
        )
    return device
