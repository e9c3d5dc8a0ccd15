"""A queue in front of a model's engines. It has no timer: a batch is whatever arrived while the engine was busy."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from gradserve import DeadlineExceeded
from gradserve_server.cam.methods import ABLATION
from gradserve_server.engines.runner import Answer, Work
from gradserve_server.models.jobs import Job
from gradserve_server.models.model import Model, Route

# A run shorter than this stays on the event loop, since a hop to a thread and back costs a tenth of it.
_INLINE_SECONDS = 0.001


@dataclass(slots=True)
class Pace:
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

    @property
    def remaining(self) -> tuple[Route, list[Work]]:
        return self.job.remaining(len(self.answers))


Shares = list[tuple[Ticket, int]]
"""The requests in a batch, and how many samples each has in it."""


class Lane:
    """Lives on the event loop, and has one thread. A large request runs a batch at a time, taking turns."""

    def __init__(self, model: Model, name: str, on_leaving: Callable[[Ticket], None]) -> None:
        self._model, self._on_leaving = model, on_leaving
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, name)
        self._thread.submit(int)  # Starts the thread now, since failing to later would stall the queue.
        self.waiting: deque[Ticket] = deque()
        self.pace = Pace()
        self._busy = False
        self._turn_started = 0.0

    def submit(self, job: Job) -> Ticket:
        self.waiting.append(ticket := Ticket(job, self._loop.create_future()))
        if not self._busy:
            self._busy = True
            self._loop.call_soon(self._run_next)
        return ticket

    def cancel(self, ticket: Ticket) -> None:
        ticket.done.cancel()
        if ticket in self.waiting:
            self.waiting.remove(ticket)
            self._on_leaving(ticket)

    def _run_next(self) -> None:
        if not self.waiting:
            self._busy = False
            return
        self._turn_started = time.perf_counter()
        route, shares, works, seconds = self._take_batch()
        if seconds < _INLINE_SECONDS:
            self._deliver(shares, *self._compute(route, shares, works))
        else:
            self._thread.submit(
                lambda: self._loop.call_soon_threadsafe(self._deliver, shares, *self._compute(route, shares, works))
            )

    def _take_batch(self) -> tuple[Route, Shares, list[Work], float]:
        """Takes the first sample waiting and those that can join it. Returns how long they are sure to take, too."""
        route, (first, *_) = self.waiting[0].remaining
        choice = self._model.choice_for(route, first.shapes)
        room = max(choice.seconds) if choice and first.ask.method != ABLATION else 1
        shares, works = [], list[Work]()
        while self.waiting and len(works) < room and (remaining := self.waiting[0].remaining)[0] == route:
            taken = remaining[1][: room - len(works)]
            shares.append((self.waiting.popleft(), len(taken)))
            works += taken
        if choice is None or not all(work.ask.is_usual and work.shapes == first.shapes for work in works):
            return route, shares, works, math.inf
        size = choice.batch_size_for(len(works))
        runs = math.ceil(len(works) / size) * max(work.ask.count for work in works)
        return route, shares, works, math.inf if choice.executables[size].may_wait else choice.seconds[size] * runs

    def _compute(self, route: Route, shares: Shares, works: list[Work]) -> tuple[list[Answer | Exception], float]:
        def go_on() -> None:
            if all(ticket.done.cancelled() for ticket, _ in shares):
                raise DeadlineExceeded("The caller has gone.")

        start = time.perf_counter()
        try:
            answers = self._model.compute(route, works, go_on)
        except Exception as error:
            answers = [error] * len(works)
        return answers, time.perf_counter() - start

    def _deliver(self, shares: Shares, answers: list[Answer | Exception], seconds: float) -> None:
        self.pace.record((time.perf_counter() - self._turn_started) / len(shares))
        for ticket, count in shares:
            own, answers = answers[:count], answers[count:]
            ticket.answers += own
            ticket.compute_seconds += seconds
            failed = any(isinstance(answer, Exception) for answer in own)
            if len(ticket.answers) < ticket.job.runs and not (failed or ticket.done.cancelled()):
                self.waiting.append(ticket)
                continue
            self._on_leaving(ticket)
            ticket.queue_seconds = time.perf_counter() - ticket.submitted - ticket.compute_seconds
            if not ticket.done.cancelled():
                ticket.done.set_result(None)
        self._loop.call_soon(self._run_next)
