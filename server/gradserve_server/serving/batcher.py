"""A queue in front of a model's engines. It has no timer: a batch is whatever arrived while the engine was busy."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import loky

from gradserve import DeadlineExceeded
from gradserve_server.cam.methods import ABLATION
from gradserve_server.compiler.tuning import Choice
from gradserve_server.request.model import Model, Route
from gradserve_server.request.requests import Job
from gradserve_server.request.runner import Answer, Work

# A run shorter than this stays on the event loop, since a hop to a thread and back costs a tenth of it.
_INLINE_SECONDS, _INLINE_SAMPLES = 0.001, 4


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
    answers: dict[int, Answer | Exception] = field(default_factory=dict)
    """By the number of the run, since they may finish in any order."""
    taken: int = 0
    submitted: float = field(default_factory=time.perf_counter)
    compute_seconds: float = 0
    queue_seconds: float = 0


@dataclass(slots=True)
class _Batch:
    route: Route
    side_by_side: bool
    works: list[Work] = field(default_factory=list)
    places: list[tuple[Ticket, int]] = field(default_factory=list)
    started: float = field(default_factory=time.perf_counter)

    def go_on(self) -> None:
        if all(ticket.done.cancelled() for ticket, _ in self.places):
            raise DeadlineExceeded("The caller has gone.")


class Lane:
    """Lives on the event loop. A large request runs a batch at a time, taking turns with the others."""

    def __init__(self, model: Model, name: str, on_leaving: Callable[[Ticket], None]) -> None:
        self._model, self._on_leaving = model, on_leaving
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(loky.cpu_count(), name)
        self._threads.submit(
            int
        )  # Starts a thread now, since failing to later would stall the queue.
        self.waiting: deque[Ticket] = deque()
        self.pace = Pace()
        self._running = 0
        self._side_by_side = self._scheduled = False

    def submit(self, job: Job) -> Ticket:
        self.waiting.append(ticket := Ticket(job, self._loop.create_future()))
        if self._side_by_side or not self._running:
            self._schedule()
        return ticket

    def cancel(self, ticket: Ticket) -> None:
        ticket.done.cancel()
        if ticket in self.waiting:
            self.waiting.remove(ticket)
            self._settle(ticket)

    def _schedule(self) -> None:
        """Not at once, so that whatever else has arrived can join the batch."""
        if self.waiting and not self._scheduled:
            self._scheduled = True
            self._loop.call_soon(self._start)

    def _start(self) -> None:
        self._scheduled = False
        while self.waiting:
            first = self.waiting[0]
            route, (work,) = first.job.route_of(first.taken), first.job.works_from(first.taken, 1)
            choice = (
                None if work.ask.method == ABLATION else self._model.choice_for(route, work.shapes)
            )
            copies = choice.side_by_side if choice else None
            # Once the crowd has gone the copies run dry, so that lone requests get all of the cores again.
            is_crowded = bool(copies and self._has_at_hand(copies.worth_from - self._running))
            if not self._running:
                self._side_by_side = is_crowded
            elif not (
                self._side_by_side and is_crowded and copies and self._running < copies.copies
            ):
                return
            batch = self._take(route, max(choice.seconds) if choice else 1)
            self._running += 1
            if (
                choice
                and _is_brief(choice, batch.works)
                and not any(map(self._model.may_overflow, batch.works))
            ):
                self._deliver(batch, *self._compute(batch))
                return
            self._threads.submit(self._compute_and_deliver, batch)

    def _has_at_hand(self, count: int) -> bool:
        first = itertools.islice(self.waiting, max(count, 0))
        return sum(ticket.job.runs - ticket.taken for ticket in first) >= count

    def _take(self, route: Route, room: int) -> _Batch:
        batch = _Batch(route, self._side_by_side)
        while (
            self.waiting
            and len(batch.works) < room
            and (ticket := self.waiting[0]).job.route_of(ticket.taken) == route
        ):
            works = ticket.job.works_from(ticket.taken, room - len(batch.works))
            batch.works += works
            batch.places += [(ticket, ticket.taken + offset) for offset in range(len(works))]
            ticket.taken += len(works)
            self.waiting.popleft()
            if ticket.taken < ticket.job.runs:
                self.waiting.append(ticket)
        return batch

    def _compute(self, batch: _Batch) -> tuple[list[Answer | Exception], float]:
        start = time.perf_counter()
        try:
            answers = self._model.compute(batch.route, batch.works, batch.go_on, batch.side_by_side)
        except Exception as error:
            answers = [error] * len(batch.works)
        return answers, time.perf_counter() - start

    def _compute_and_deliver(self, batch: _Batch) -> None:
        self._loop.call_soon_threadsafe(self._deliver, batch, *self._compute(batch), True)

    def _deliver(
        self,
        batch: _Batch,
        answers: list[Answer | Exception],
        seconds: float,
        was_long: bool = False,
    ) -> None:
        tickets = dict.fromkeys([ticket for ticket, _ in batch.places])
        self.pace.record((time.perf_counter() - batch.started) / (len(tickets) * self._running))
        self._running -= 1
        if was_long:  # The engine gets its next batch before the replies are written.
            self._schedule()
        for (ticket, run), answer in zip(batch.places, answers, strict=True):
            ticket.answers[run] = answer
            if isinstance(answer, Exception) and ticket in self.waiting:  # It fails as a whole.
                self.waiting.remove(ticket)
        for ticket in tickets:
            ticket.compute_seconds += seconds
            if ticket.taken == ticket.job.runs or ticket not in self.waiting:
                self._settle(ticket)
        self._schedule()

    def _settle(self, ticket: Ticket) -> None:
        """Ends a ticket that has left the queue, unless some of it is still running."""
        if len(ticket.answers) == ticket.taken:
            self._on_leaving(ticket)
            ticket.queue_seconds = max(
                time.perf_counter() - ticket.submitted - ticket.compute_seconds, 0
            )
            if not ticket.done.cancelled():
                ticket.done.set_result(None)


def _is_brief(choice: Choice, works: list[Work]) -> bool:
    """Whether it is sure to end soon, with no crowd whose transport could go on meanwhile."""
    if len(works) >= _INLINE_SAMPLES or not all(
        work.ask.is_usual and work.shapes == works[0].shapes for work in works
    ):
        return False
    runs = sum([work.ask.count for work in works])
    return not choice.executables[1].may_wait and choice.seconds[1] * runs < _INLINE_SECONDS
