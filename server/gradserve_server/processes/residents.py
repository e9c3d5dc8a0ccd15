"""Objects whose methods we call without knowing whether they live here or in a child."""

import contextlib
import itertools
import pkgutil
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from gradserve_server.processes.channel import Channel
from gradserve_server.processes.children import Child
from gradserve_server.processes.notices import Notice

_numbers = itertools.count()


class _StartUp(threading.local):
    """The time that each thread has spent in a child's first answers, which include its start."""

    seconds = 0.0


start_up = _StartUp()


class ChildDied(Exception):
    """A child process ended before it answered."""


class Resident(Protocol):
    """An object, wherever it lives. Another resident of the same place may be an argument."""

    def make(self) -> None:
        """Makes it now, so that no call has to wait for that."""

    def call(self, method: str, *arguments: Any) -> Any:
        """Returns a copy of the method's result."""

    def derive(self, method: str, *arguments: Any) -> "Resident":
        """The method's result, left where it is. It may not be made until it is first used."""


class Local:
    """An object of this process."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def make(self) -> None:
        pass

    def call(self, method: str, *arguments: Any) -> Any:
        values = [given.value if isinstance(given, Local) else given for given in arguments]
        return getattr(self.value, method)(*values)

    def derive(self, method: str, *arguments: Any) -> "Local":
        return Local(self.call(method, *arguments))


class Reference(NamedTuple):
    """Stands for a remote object in a message."""

    number: int


class Call(NamedTuple):
    """A call of an object's method or, with no object, of a function named as `module:name`."""

    target: Any
    name: str
    arguments: tuple[Any, ...]


class Order(NamedTuple):
    """What a child is to do: forget some objects, make others, and then make a call."""

    drop: list[int]
    make: list[tuple[int, Call]]
    call: Call | None


class Reply(NamedTuple):
    """A child's answer to an order."""

    result: Any
    error: Exception | None
    made: int
    """How many of the objects were made, before any error."""
    notices: list[Notice]


def perform(call: Call, resolve: Callable[[Any], Any]) -> Any:
    if call.target is None:
        function = pkgutil.resolve_name(call.name)
    else:
        function = getattr(resolve(call.target), call.name)
    return function(*map(resolve, call.arguments))


class _Life:
    """One run of a host's process, from its start to its death."""

    def __init__(self, child: Child) -> None:
        self.child = child
        self.made: set[int] = set()
        self.calls_in_flight = 0
        self.idle_channels: queue.SimpleQueue[Channel] = queue.SimpleQueue()


class Remote:
    """An object in a host's process. It remembers how it is made, and so outlasts that process."""

    def __init__(self, host: "Host", recipe: Call) -> None:
        self.recipe = recipe
        self.number = next(_numbers)
        self._host = host
        weakref.finalize(self, host.unwanted.put, self.number)

    def make(self) -> None:
        self._host.call(Call(self, "__sizeof__", ()))

    def call(self, method: str, *arguments: Any) -> Any:
        return self._host.call(Call(self, method, arguments))

    def derive(self, method: str, *arguments: Any) -> "Remote":
        return Remote(self._host, Call(self, method, arguments))


class Host:
    """A child process that starts when it is first needed, and again after it dies.

    Threads may share it.
    """

    def __init__(self, start: Callable[[], Child]) -> None:
        self._start = start
        self._life: _Life | None = None
        self._lock = threading.Lock()
        self.unwanted: queue.SimpleQueue[int] = queue.SimpleQueue()
        """The numbers of objects that nothing refers to any more."""
        self.deaths = 0
        """How often the process has ended without being told to."""

    @property
    def is_running(self) -> bool:
        with self._lock:
            return self._living() is not None

    def resident(self, function: str, *arguments: Any) -> Remote:
        """What a function, named as `module:name`, returns in the child."""
        return Remote(self, Call(None, function, arguments))

    def run(self, function: str, *arguments: Any) -> Any:
        """Returns a copy of what a function, named as `module:name`, returns in the child."""
        return self.call(Call(None, function, arguments))

    def call(self, call: Call | None) -> Any:
        """Makes whatever the call needs that the process lacks, and then the call.

        With no call, it only has the process forget unwanted objects. Raises `ChildDied`.
        """
        with self._lock:
            life = self._life = self._living() or _Life(self._start())
            life.calls_in_flight += 1
            dropped = []
            while not self.unwanted.empty():
                dropped.append(self.unwanted.get())
            life.made.difference_update(dropped)
        to_make: dict[int, Call] = {}
        is_starting = not life.child.has_answered
        began = time.perf_counter()
        try:
            sent = call and _by_reference(call, life.made, to_make)
            reply = self._exchange(life, Order(dropped, list(to_make.items()), sent))
            life.made.update(list(to_make)[: reply.made])
        finally:
            if is_starting:
                start_up.seconds += time.perf_counter() - began
            with self._lock:
                life.calls_in_flight -= 1
        for function, arguments in reply.notices:
            function(*arguments)
        if reply.error:
            raise reply.error
        return reply.result

    def tidy(self) -> None:
        """Has the process forget unwanted objects, and stops it if it then holds none."""
        if self.is_running and not self.unwanted.empty():
            with contextlib.suppress(ChildDied):
                self.call(None)
        with self._lock:
            if self._life and not (self._life.made or self._life.calls_in_flight):
                self._end()

    def stop(self) -> None:
        """Calls in flight raise `ChildDied`."""
        with self._lock:
            self._end()

    def _exchange(self, life: _Life, order: Order) -> Reply:
        """Each caller has a channel to itself, and so a thread of the child's."""
        try:
            try:
                channel = life.idle_channels.get_nowait()
            except queue.Empty:
                channel = life.child.open_channel()
            channel.send(order)
            reply = channel.receive()
        except (EOFError, ConnectionError) as error:
            with self._lock:
                if self._life is life:
                    self.deaths += 1
                    self._end()
            raise ChildDied from error
        life.child.has_answered = True
        life.idle_channels.put(channel)
        return reply

    def _living(self) -> _Life | None:
        """The process, unless it has died. The caller holds the lock."""
        if self._life and self._life.child.has_died:
            self.deaths += 1
            self._end()
        return self._life

    def _end(self) -> None:
        """The caller holds the lock."""
        if self._life:
            self._life.child.stop()
        self._life = None


def _by_reference(call: Call, made: set[int], to_make: dict[int, Call]) -> Call:
    """The call as it is sent. Adds the objects that it lacks to `to_make`, in order."""

    def referring(value: Any) -> Any:
        if not isinstance(value, Remote):
            return value
        if value.number not in made and value.number not in to_make:
            to_make[value.number] = _by_reference(value.recipe, made, to_make)
        return Reference(value.number)

    return Call(referring(call.target), call.name, tuple(map(referring, call.arguments)))
