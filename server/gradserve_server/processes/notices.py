"""Lets code that may run in a child have something done in the parent, such as counting."""

import logging
import queue
from collections.abc import Callable
from typing import Any

Notice = tuple[Callable[..., None], tuple[Any, ...]]

_waiting: list[queue.SimpleQueue[Notice]] = []


def notify(function: Callable[..., None], *arguments: Any) -> None:
    """Calls a module's function: now or, from a child, in the parent at the next reply."""
    if is_child():
        _waiting[0].put((function, arguments))
    else:
        function(*arguments)


def is_child() -> bool:
    """Whether this process is one of our own children."""
    return bool(_waiting)


def start_collecting() -> None:
    _waiting.append(queue.SimpleQueue())


def collect() -> list[Notice]:
    notices = []
    try:
        while not _waiting[0].empty():
            notices.append(_waiting[0].get_nowait())
    except queue.Empty:  # Another thread has taken it.
        pass
    return notices


def write_log(logger: str, level: int, text: str) -> None:
    logging.getLogger(logger).log(level, "%s", text)
