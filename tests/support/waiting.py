"""Helpers that need nothing of the server, so that the client's tests also run without it."""

import socket
import time

_reserved = []


def free_address():
    """Nothing listens there, though a server may.

    The port stays bound, so that the system gives it to nobody else.
    """
    _reserved.append(spare := socket.socket())
    spare.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    spare.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{spare.getsockname()[1]}"


def wait_until(condition, seconds=90, pause=0.05):
    """Returns what `condition` gave."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "It never came true."
        time.sleep(pause)
    return found
