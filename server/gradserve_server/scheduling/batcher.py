"""One model's queue. It has no timer: a batch is whatever arrived while the engine was busy."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

import loky

from gradserve_server import metrics
from gradserve_server.engines.runner import Answer, Work
from gradserve_server.errors import Refusal
from gradserve_server.models.jobs import Job
from gradserve_server.models.model import Model, Route

# A run shorter than this stays on the event loop, since a hop to a thread and back costs a tenth of it.
_INLINE_SECONDS = 0.001
# Runs slow down as refusing takes its share of the cores, so a deadline must leave room.
_WAIT_MARGIN = 2

_T = TypeVar("_T")


@dataclass(slots=True)
class _Pace:
    """A moving average of the time that one request holds up the next."""

    seconds: float = 0

    def record(self, seconds: float) -> None:
        self.seconds += (seconds - self.seconds) * (0.1 if self.seconds else 1)


@dataclass(eq=False, slots=True)
class Ticket:
    job: Job
    done: asyncio.Future[None]
    answers: list[Answer | Exception] = field(default_factory=list)
    submitted: float = field(default_factory=time.perf_counter)
    compute_seconds: float = 0
    queue_seconds: float = 0


class Batcher:
    """Lives on the event loop. A large request runs a batch at a time, taking turns with the others.

    It has its own threads, so that a flood for one model cannot starve another.
    """

    def __init__(self, model: Model) -> None:
        self.model = model
        self.series = metrics.ModelSeries(model.name)
        self.largest_batch = max(model.info.batch_sizes)
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, f"gradserve-{model.name}")
        self._helpers = ThreadPoolExecutor(loky.cpu_count(), f"gradserve-{model.name}-codec")
        self._waiting: deque[Ticket] = deque()
        self._with_helpers = 0
        self._bytes = 0
        self._released = asyncio.Event()
        self._thread.submit(int)  # Starts the thread now, since failing to later would stall the queue.
        self._busy = False
        self._turn_started = 0.0
        self._turn_pace, self._helper_pace = _Pace(), _Pace()

    @property
    def depth(self) -> int:
        return len(self._waiting) + self._with_helpers

    def refuse_if_overloaded(self, size: int, seconds_left: float | None) -> None:
        """Also refuses a call that would miss its deadline in the queue, while it can still go elsewhere."""
        limits = self.model.limits
        if self.depth >= limits.queue_requests:
            problem = f"{self.depth} requests are waiting (limits.queue_requests)"
        elif self._bytes and self._bytes + size > limits.queue_bytes:
            problem = f"{self._bytes} bytes are waiting (limits.queue_bytes)"
        elif self.depth and seconds_left is not None and (wait := self._wait()) * _WAIT_MARGIN > seconds_left:
            problem = f"the queue is about {wait:.2f} s long, too long for this call's deadline"
        else:
            return
        raise Refusal("overloaded", f"Model {self.model.name!r} is overloaded: {problem}. Try again shortly.")

    async def wait_for_room(self) -> None:
        """Streams wait instead of being refused, and leave half of the queue to unary calls."""
        limits = self.model.limits
        while 2 * self.depth >= limits.queue_requests or 2 * self._bytes >= limits.queue_bytes:
            self._released.clear()
            await self._released.wait()

    async def off_loop(self, work: Callable[[], _T], size: int) -> _T:
        """Decodes or encodes on a helper thread. Meanwhile the request counts as queued."""
        self._with_helpers += 1
        self._bytes += size
        start, ahead = time.perf_counter(), self._with_helpers
        try:
            result = await self._loop.run_in_executor(self._helpers, work)
        finally:
            self._with_helpers -= 1
            self._release(size)
        self._helper_pace.record((time.perf_counter() - start) / ahead)
        return result

    def submit(self, job: Job) -> Ticket:
        ticket = Ticket(job, self._loop.create_future())
        self._waiting.append(ticket)
        self._bytes += job.held_bytes
        if not self._busy:
            self._busy = True
            self._loop.call_soon(self._run_next)
        return ticket

    def cancel(self, ticket: Ticket) -> None:
        """Drops whatever has not been computed, and frees its place in the queue at once."""
        ticket.done.cancel()
        if ticket in self._waiting:
            self._waiting.remove(ticket)
            self._release(ticket.job.held_bytes)

    def _release(self, size: int) -> None:
        self._bytes -= size
        self._released.set()

    def _wait(self) -> float:
        """For those ahead, the one running, and the caller's own turn."""
        return (self.depth + 2) * self._turn_pace.seconds + self._with_helpers * self._helper_pace.seconds

    def _run_next(self) -> None:
        if not self._waiting:
            self._busy = False
            return
        self._turn_started = time.perf_counter()
        route = self._waiting[0].job.route
        shares, works, seconds = self._take_batch(route)
        if seconds < _INLINE_SECONDS:
            self._deliver(shares, *self._compute(route, works))
        else:
            self._thread.submit(
                lambda: self._loop.call_soon_threadsafe(self._deliver, shares, *self._compute(route, works))
            )

    def _take_batch(self, route: Route) -> tuple[list[tuple[Ticket, int]], list[Work], float]:
        """Takes the first sample waiting and those that can join it. Returns how long they should take, too."""
        first = self._waiting[0]
        shapes = first.job.works[len(first.answers)].shapes
        choice = self.model.choice_for(route, shapes)
        room = max(choice.seconds) if choice else 1
        shares, works = [], list[Work]()
        while self._waiting and len(works) < room and (ticket := self._waiting[0]).job.route == route:
            self._waiting.popleft()
            taken = ticket.job.works[len(ticket.answers) :][: room - len(works)]
            shares.append((ticket, len(taken)))
            works += taken
        if choice is None or any(work.top_k > 1 or work.mask is not None or work.shapes != shapes for work in works):
            return shares, works, math.inf
        size = choice.batch_size_for(len(works))
        return shares, works, choice.seconds[size] * math.ceil(len(works) / size)

    def _compute(self, route: Route, works: list[Work]) -> tuple[list[Answer | Exception], float]:
        start = time.perf_counter()
        try:
            answers = self.model.compute(route, works)
        except Exception as error:
            answers = [error] * len(works)
        return answers, time.perf_counter() - start

    def _deliver(self, shares: list[tuple[Ticket, int]], answers: list[Answer | Exception], seconds: float) -> None:
        self._turn_pace.record((time.perf_counter() - self._turn_started) / len(shares))
        for ticket, count in shares:
            own, answers = answers[:count], answers[count:]
            ticket.answers += own
            ticket.compute_seconds += seconds
            failed = any(isinstance(answer, Exception) for answer in own)
            if len(ticket.answers) < len(ticket.job.works) and not (failed or ticket.done.cancelled()):
                self._waiting.append(ticket)
                continue
            self._release(ticket.job.held_bytes)
            ticket.queue_seconds = time.perf_counter() - ticket.submitted - ticket.compute_seconds
            if not ticket.done.cancelled():
                ticket.done.set_result(None)
        self._loop.call_soon(self._run_next)
