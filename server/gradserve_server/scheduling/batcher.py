"""One model's queue. It has no timer: a batch is whatever arrived while the engine was busy."""

import asyncio
import math
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from gradserve import Unavailable
from gradserve_server import metrics
from gradserve_server.engines.runner import Answer, Work
from gradserve_server.models.jobs import Job
from gradserve_server.models.model import Model, Route

# A run shorter than this stays on the event loop, since a hop to a thread and back costs a tenth of it.
_INLINE_SECONDS = 0.001


@dataclass(eq=False, slots=True)
class Ticket:
    job: Job
    done: asyncio.Future[None]
    answers: list[Answer | Exception] = field(default_factory=list)
    submitted: float = field(default_factory=time.perf_counter)
    compute_seconds: float = 0
    queue_seconds: float = 0


class Batcher:
    """Lives on the event loop. A large request runs a batch at a time, taking turns with the others."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, f"gradserve-{model.name}")
        self._waiting: deque[Ticket] = deque()
        self._bytes = 0
        self._busy = False
        metrics.QUEUE_DEPTH.labels(model.name).set_function(lambda: len(self._waiting))

    def refuse_if_full(self) -> None:
        limits = self.model.limits
        if len(self._waiting) >= limits.queue_requests or self._bytes >= limits.queue_bytes:
            raise Unavailable(f"Model {self.model.name!r} is overloaded: its queue is full. Try again shortly.")

    def submit(self, job: Job) -> Ticket:
        ticket = Ticket(job, self._loop.create_future())
        self._waiting.append(ticket)
        self._bytes += job.input_bytes
        if not self._busy:
            self._busy = True
            self._loop.call_soon(self._run_next)
        return ticket

    def cancel(self, ticket: Ticket) -> None:
        """Drops whatever has not been computed, and frees its place in the queue at once."""
        ticket.done.cancel()
        if ticket in self._waiting:
            self._waiting.remove(ticket)
            self._bytes -= ticket.job.input_bytes

    def _run_next(self) -> None:
        if not self._waiting:
            self._busy = False
            return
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
        for ticket, count in shares:
            own, answers = answers[:count], answers[count:]
            ticket.answers += own
            ticket.compute_seconds += seconds
            failed = any(isinstance(answer, Exception) for answer in own)
            if len(ticket.answers) < len(ticket.job.works) and not (failed or ticket.done.cancelled()):
                self._waiting.append(ticket)
                continue
            self._bytes -= ticket.job.input_bytes
            ticket.queue_seconds = time.perf_counter() - ticket.submitted - ticket.compute_seconds
            if not ticket.done.cancelled():
                ticket.done.set_result(None)
        self._loop.call_soon(self._run_next)
