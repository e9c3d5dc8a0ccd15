"""The device, and TensorFlow's process-wide settings.

A server owns its processes, and sets them once. `Explainer` is a guest in its caller's, and leaves
them as they were.
"""

import contextlib
import logging
import threading

import tensorflow as tf

from gradserve_server.errors import LoadError, suggest


def configure_process() -> None:
    """Sets TensorFlow up for exact float32, and to take a GPU's memory only as it needs it."""
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    tf.config.experimental.enable_tensor_float_32_execution(False)
    for gpu in tf.config.list_physical_devices("GPU"):
        with contextlib.suppress(RuntimeError, ValueError):  # The GPU is in use already.
            tf.config.experimental.set_memory_growth(gpu, True)


def choose_device(wanted: str | None) -> str:
    """Returns `wanted`, else the first GPU, else the CPU."""
    devices = [device.name.removeprefix("/device:") for device in tf.config.list_logical_devices()]
    default = "GPU:0" if "GPU:0" in devices else "CPU:0"
    device = (wanted or default).upper()
    if device not in devices:
        raise LoadError(f"TensorFlow sees no device {wanted!r}. {suggest(device, devices)}")
    return device


def is_accelerator(device: str) -> bool:
    return not device.startswith("CPU")


def memory_in_use(device: str) -> int:
    """The bytes of a GPU's memory that this process holds."""
    return tf.config.experimental.get_memory_info(device)["current"]


class _TensorFloat32Off:
    """Keeps TF32 off while any thread is inside. The last to leave puts back what the first found.

    TensorFlow has one such switch for the whole process, which a GPU's kernels read in each run.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0
        self._was_on = False

    def __enter__(self) -> None:
        with self._lock:
            self._inside += 1
            if tf.config.experimental.tensor_float_32_execution_enabled():
                self._was_on = True
                tf.config.experimental.enable_tensor_float_32_execution(False)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._inside -= 1
            if self._was_on and not self._inside:
                self._was_on = False
                tf.config.experimental.enable_tensor_float_32_execution(True)


_tensor_float_32_off = _TensorFloat32Off()


def exact_float32(device: str) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which `device` computes in full float32. Threads may share it."""
    return _tensor_float_32_off if _has_tensor_float_32(device) else contextlib.nullcontext()


def _has_tensor_float_32(device: str) -> bool:
    return device.startswith("GPU")
