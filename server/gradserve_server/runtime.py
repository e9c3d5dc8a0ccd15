"""Process-wide TensorFlow settings, and memory."""

import contextlib
import ctypes
import gc
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf

from gradserve_server import metrics
from gradserve_server.errors import LoadError, suggest

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_REUSED_BYTES, _LARGEST_REUSED_WHILE_LOADING = 32 * 2**20, 2**20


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


def reuse_large_buffers(largest: int = _LARGEST_REUSED_BYTES) -> None:
    """Or glibc may return each request's buffers to the system, which doubles the cost of receiving an image."""
    if sys.platform == "linux":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, largest)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2 * largest)


@contextlib.contextmanager
def weights_apart() -> Iterator[None]:
    """Gives each large buffer pages of its own. In a thread's heap, a model's would stay after it is unloaded."""
    reuse_large_buffers(_LARGEST_REUSED_WHILE_LOADING)
    try:
        yield
    finally:
        reuse_large_buffers()


def release_mapped_pages(file: Path) -> None:
    """Lets go of the pages of a file that is mapped read-only. Any that is needed again is read back."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        if line.endswith(os.fsencode(file.name)):
            start, stop = (int(address, 16) for address in line.split()[0].split(b"-"))
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED)


def release_memory() -> None:
    """Hands freed memory back to the system, which glibc does not do unasked."""
    gc.collect()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
