"""Where the process's large buffers live, and when they go back to the system."""

import contextlib
import ctypes
import gc
import mmap
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_REUSED_BYTES, _LARGEST_REUSED_WHILE_LOADING = 32 * 2**20, 2**20
_MADV_COLLAPSE, _HUGE_PAGE_BYTES = 25, 2**21
_TENSOR_ALIGNMENT = 64

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def reuse_large_buffers(largest: int = _LARGEST_REUSED_BYTES) -> None:
    """Or glibc may return each request's buffers to the system, which doubles the cost of receiving an image."""
    if _libc:
        _libc.mallopt(_M_MMAP_THRESHOLD, largest)
        _libc.mallopt(_M_TRIM_THRESHOLD, 2 * largest)


@contextlib.contextmanager
def weights_apart() -> Iterator[None]:
    """Gives each large buffer pages of its own. In a thread's heap, a model's would stay after it is unloaded."""
    reuse_large_buffers(_LARGEST_REUSED_WHILE_LOADING)
    try:
        yield
    finally:
        reuse_large_buffers()


def release_freed() -> None:
    """Hands freed memory back to the system, which glibc does not do unasked."""
    gc.collect()
    if _libc:
        _libc.malloc_trim(0)


def release_mapped_pages(file: Path) -> None:
    """Lets go of the pages of a file that is mapped read-only. Any that is needed again is read back."""
    for pages, _, name in _mappings():
        if _libc and name.endswith(os.fsencode(file.name)):
            _libc.madvise(
                ctypes.c_void_p(pages.start), ctypes.c_size_t(len(pages)), mmap.MADV_DONTNEED
            )


def gather_huge_pages() -> None:
    """Asks for huge pages wherever they would take no more memory. A network then runs about 4% faster."""
    size, resident = (
        ctypes.c_size_t(_HUGE_PAGE_BYTES),
        ctypes.create_string_buffer(_HUGE_PAGE_BYTES // mmap.PAGESIZE),
    )
    for pages, access, name in _mappings():
        if _libc and access == b"rw-p" and name in (b"", b"[heap]"):
            for start in pages[
                -pages.start % _HUGE_PAGE_BYTES : 1 - _HUGE_PAGE_BYTES : _HUGE_PAGE_BYTES
            ]:
                if (
                    not _libc.mincore(ctypes.c_void_p(start), size, resident)
                    and resident.raw.count(0) < 16
                ):
                    _libc.madvise(ctypes.c_void_p(start), size, _MADV_COLLAPSE)


def paged_out(tensors: Mapping[str, tf.Tensor], folder: Path) -> dict[str, tf.Tensor]:
    """The same tensors in a nameless file, from which the system reads what is used, when it is used."""
    with tempfile.TemporaryFile(dir=folder) as file:
        starts = {}
        for name, tensor in tensors.items():
            starts[name] = file.seek(-file.tell() % _TENSOR_ALIGNMENT, os.SEEK_CUR)
            file.write(memoryview(tensor))
        file.flush()
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return {
        name: tf.experimental.dlpack.from_dlpack(
            np.ndarray(tensor.shape, tensor.dtype.as_numpy_dtype, pages, starts[name]).__dlpack__()
        )
        for name, tensor in tensors.items()
    }


def _mappings() -> Iterator[tuple[range, bytes, bytes]]:
    """Each one's addresses, access and name."""
    for line in Path("/proc/self/maps").read_bytes().splitlines() if _libc else ():
        addresses, access, _, _, _, *name = line.split(maxsplit=5)
        yield (
            range(*(int(address, 16) for address in addresses.split(b"-"))),
            access,
            b"".join(name),
        )
