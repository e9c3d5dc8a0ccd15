"""Carries messages between two processes: over a socket, with arrays in shared memory."""

import os
import pickle
import socket
from multiprocessing.connection import Connection
from typing import Any

_SMALLEST_SHARED_BYTES = 2**14
_MOST_KEPT_BYTES = 2**25


class Channel:
    """One end. The ends take turns, so a single block of memory serves both directions."""

    def __init__(self, socket_descriptor: int, memory_descriptor: int) -> None:
        self._connection = Connection(socket_descriptor)
        self._memory = open(memory_descriptor, "r+b", buffering=0)  # noqa: SIM115

    @classmethod
    def open_to(cls, control: socket.socket) -> "Channel":
        """Makes a channel, and hands its far end to the process behind `control`."""
        near, far = socket.socketpair()
        memory = os.memfd_create("gradserve")
        with far:
            channel = cls(near.detach(), memory)
            socket.send_fds(control, [b"c"], [far.fileno(), memory])
        return channel

    def send(self, message: Any) -> None:
        sizes: list[int] = []

        def keep_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            content = buffer.raw()
            if len(content) < _SMALLEST_SHARED_BYTES:
                return True
            self._memory.seek(sum(sizes))
            sizes.append(len(content))
            while content:
                content = content[self._memory.write(content) :]
            return False

        pickled = pickle.dumps(message, protocol=5, buffer_callback=keep_in_pickle)
        self._connection.send_bytes(pickle.dumps((sizes, pickled)))

    def receive(self) -> Any:
        """Raises EOFError or OSError if the other process has gone."""
        sizes, pickled = pickle.loads(self._connection.recv_bytes())
        # Copied out, since TensorFlow may keep an array that the next message would overwrite.
        buffers = [bytearray(size) for size in sizes]
        if buffers:
            self._memory.seek(0)
        for buffer in buffers:
            unread = memoryview(buffer)
            while unread:
                unread = unread[self._memory.readinto(unread) :]
        if sum(sizes) > _MOST_KEPT_BYTES:
            self._memory.truncate(0)
        return pickle.loads(pickled, buffers=buffers)

    def close(self) -> None:
        self._connection.close()
        self._memory.close()
