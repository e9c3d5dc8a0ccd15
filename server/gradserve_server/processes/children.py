"""Starts child processes that cannot outlive this one.

Each child holds the reading end of a pipe, its lifeline. When the writing end closes, because we
close it or die, the kernel kills the child, even one that is stuck in native code.
"""

import os
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import NamedTuple

FORK = b"f"
_ENTRY = "gradserve_server.processes.child"


class _Ends(NamedTuple):
    """The descriptors that a child starts with."""

    control: int
    lifeline: int


class Child:
    """A running process, which takes its orders over `control`."""

    def __init__(self) -> None:
        self.control, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
        reading, writing = os.pipe()
        self._lifeline = open(writing, "wb", buffering=0)  # noqa: SIM115
        self._far_ends = _Ends(far.detach(), reading)
        self._hang_up = select.poll()
        self._hang_up.register(self.control, select.POLLIN)
        self._process: subprocess.Popen[bytes] | None = None

    @classmethod
    def spawn(cls, environment: Mapping[str, str]) -> "Child":
        """Starts a new Python, which finds the same modules as this one."""
        child = cls()
        paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
        try:
            child._process = subprocess.Popen(
                [sys.executable, "-P", "-m", _ENTRY, *map(str, child._far_ends)],
                stdin=subprocess.DEVNULL,
                pass_fds=child._far_ends,
                env={**os.environ, "PYTHONPATH": paths, **environment},
            )
        finally:
            child._close_far_ends()
        return child

    def fork(self, module: str) -> "Child":
        """Has this child import `module`, and then copy itself."""
        copy = Child()
        try:
            socket.send_fds(self.control, [FORK + module.encode()], copy._far_ends)
        finally:
            copy._close_far_ends()
        return copy

    @property
    def has_died(self) -> bool:
        """It never writes to `control`, so any event there is its end closing."""
        return bool(self._hang_up.poll(0))

    def stop(self) -> None:
        self._lifeline.close()
        self.control.close()
        if self._process:
            self._process.kill()  # It may not hold its lifeline yet.
            self._process.wait()

    def _close_far_ends(self) -> None:
        for descriptor in self._far_ends:
            os.close(descriptor)


class Template:
    """A process that only imports slow libraries, so that its copies start at once.

    The copies share its memory too.
    """

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._child: Child | None = None
        self._lock = threading.Lock()

    def copy(self, module: str) -> Child:
        """A new process, in which `module` is imported already."""
        with self._lock:
            if self._child:
                try:
                    return self._child.fork(module)
                except OSError:  # It has died.
                    self._child.stop()
            self._child = Child.spawn(self._environment)
            return self._child.fork(module)

    def stop(self) -> None:
        """Frees its memory. Its copies go on, and the next `copy` starts it again."""
        with self._lock:
            if self._child:
                self._child.stop()
            self._child = None
