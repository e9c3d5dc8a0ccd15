"""Carries messages between two processes: each lies in shared memory, and a socket announces it."""

import copyreg
import mmap
import os
import pickle
import socket
from typing import Any

import numpy as np

_FIRST_BYTES = 2**20
_MOST_KEPT_BYTES = 2**25
_SIZE_BYTES = 8


class Channel:
    """One end. The ends take turns, so a single block of memory serves both directions."""

    def __init__(self, socket_descriptor: int, memory_descriptor: int) -> None:
        self._socket = socket.socket(fileno=socket_descriptor)
        try:
            self._memory = mmap.mmap(memory_descriptor, 0)
        finally:
            os.close(memory_descriptor)

    @classmethod
    def open_to(cls, control: socket.socket) -> "Channel":
        """Makes a channel, and hands its far end to the process behind `control`."""
        near, far = socket.socketpair()
        with near, far, open(os.memfd_create("gradserve"), "r+b") as memory:
            memory.truncate(_FIRST_BYTES)
            channel = cls(os.dup(near.fileno()), os.dup(memory.fileno()))
            socket.send_fds(control, [b"c"], [far.fileno(), memory.fileno()])
        return channel

    def send(self, message: Any) -> None:
        self._memory.seek(0)
        pickler = pickle.Pickler(self, protocol=5)
        pickler.dispatch_table = copyreg.dispatch_table | {np.ndarray: _reduce_array}
        pickler.dump(message)
        self._socket.sendall(self._memory.tell().to_bytes(_SIZE_BYTES))

    def write(self, content: Any) -> None:
        """Takes a part of a message from the pickler."""
        end = self._memory.tell() + memoryview(content).nbytes
        if end > len(self._memory):
            self._memory.resize(max(end + _FIRST_BYTES, self._memory.size()))
        self._memory.write(content)

    def receive(self) -> Any:
        """Raises `EOFError` or `ConnectionError` if the other process has gone."""
        announcement = self._socket.recv(_SIZE_BYTES, socket.MSG_WAITALL)
        if len(announcement) < _SIZE_BYTES:
            raise EOFError
        size = int.from_bytes(announcement)
        if size > len(self._memory):
            self._memory.resize(self._memory.size())
        # This copies arrays out, as it must: TensorFlow may keep one past the next message.
        message = pickle.loads(self._memory)
        if size > _MOST_KEPT_BYTES:
            self._memory.madvise(mmap.MADV_REMOVE)
        return message

    def close(self) -> None:
        self._socket.close()
        self._memory.close()


def _reduce_array(array: Any) -> Any:
    """Pickles an array of numbers sooner than NumPy does, since its type goes by name."""
    if array.dtype.kind not in "biuf" or not (array.size and array.flags.c_contiguous):
        return array.__reduce_ex__(4)
    return np.ndarray, (array.shape, array.dtype.str, pickle.PickleBuffer(array))
