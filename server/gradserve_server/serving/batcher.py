"""A queue in front of a model's engines. A batch is whatever arrived while they were busy."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from gradserve import DeadlineExceeded
from gradserve_server import cores
from gradserve_server.processes.residents import start_up
from gradserve_server.request.batches import Batch, Progress, next_build, take_batch
from gradserve_server.request.model import Model
from gradserve_server.request.requests import Request
from gradserve_server.request.runner import Copies, LoadedBuild
from gradserve_server.request.samples import Answer

# A shorter run stays on the event loop, since a hop to a thread and back costs a tenth of it.
_INLINE_SECONDS = 0.001
# With this many samples there is a crowd, whose transport can go on while a thread runs them.
_INLINE_SAMPLES = 4


@dataclass(slots=True)
class Pace:
    """A moving average of the time that one request holds up the next."""

    seconds: float = 0

    def record(self, seconds: float) -> None:
        if self.seconds:
            self.seconds += (seconds - self.seconds) * 0.1
        else:
            self.seconds = seconds


@dataclass(eq=False, slots=True, kw_only=True)
class Queued(Progress):
    """A request from its entry into a queue until its last run ends."""

    queue: "Batcher"
    done: asyncio.Future[None]
    submitted: float = field(default_factory=time.perf_counter)
    compute_seconds: float = 0
    queue_seconds: float = 0

    def cancel(self) -> None:
        """Drops whatever has not been computed, and frees its place in the queue at once."""
        self.queue.cancel(self)


@dataclass(slots=True)
class _Run:
    """A batch on its way through an engine."""

    batch: Batch[Queued]
    on_copy: bool
    started: float = field(default_factory=time.perf_counter)
    seconds: float = 0
    start_up_seconds: float = 0
    """The part of `seconds` that says nothing of later runs."""
    answers: list[Answer | Exception] = field(default_factory=list)

    def check_cancelled(self) -> None:
        if all(queued.done.cancelled() for queued, _ in self.batch.owners):
            raise DeadlineExceeded("The caller has gone.")


class Batcher:
    """One queue, with threads of its own. It lives on the event loop.

    It runs one batch at a time on all of the cores or, for a crowd, several on copies of an engine.
    """

    def __init__(self, model: Model, name: str, on_leaving: Callable[[Queued], None]) -> None:
        self._model = model
        self._on_leaving = on_leaving
        self._loop = asyncio.get_running_loop()
        self._threads = ThreadPoolExecutor(cores.available(), name)
        self._threads.submit(int)  # Starts a thread, since failing to later would stall the queue.
        self.waiting: deque[Queued] = deque()
        self.pace = Pace()
        self._running = 0
        self._on_copies = False
        self._is_scheduled = False

    def submit(self, request: Request) -> Queued:
        queued = Queued(request, queue=self, done=self._loop.create_future())
        self.waiting.append(queued)
        if self._on_copies or not self._running:
            self._schedule()
        return queued

    def cancel(self, queued: Queued) -> None:
        queued.done.cancel()
        if queued in self.waiting:
            self.waiting.remove(queued)
            self._settle(queued)

    def _schedule(self) -> None:
        """Starts the next batch soon, but not at once, so that other arrivals can join it."""
        if self.waiting and not self._is_scheduled:
            self._is_scheduled = True
            self._loop.call_soon(self._start)

    def _start(self) -> None:
        self._is_scheduled = False
        while self.waiting:
            build = next_build(self.waiting)
            wants_copy = bool(build and build.copies and self._wants_another(build.copies))
            if not self._running:
                self._on_copies = wants_copy
            elif not (self._on_copies and wants_copy):
                return
            run = _Run(take_batch(self.waiting, None if wants_copy else build), wants_copy)
            self._running += 1
            if build and _is_brief(build, run.batch):
                self._compute(run)
                self._deliver(run)
                return
            self._threads.submit(self._compute_on_thread, run)

    def _wants_another(self, copies: Copies) -> bool:
        """Whether a copy is free, and enough samples are at hand.

        Once a crowd has gone the copies run dry, so that lone requests get all of the cores again.
        """
        if self._running >= copies.number:
            return False
        needed = max(copies.worth_from - self._running, 0)
        nearest = itertools.islice(self.waiting, needed)
        return sum(queued.request.runs - queued.taken for queued in nearest) >= needed

    def _compute(self, run: _Run) -> None:
        batch = run.batch
        start = time.perf_counter()
        start_up_before = start_up.seconds
        try:
            run.answers = self._model.compute(
                batch.route, batch.samples, batch.size, run.check_cancelled, run.on_copy
            )
        except Exception as error:
            run.answers = [error] * len(batch.samples)
        run.seconds = time.perf_counter() - start
        run.start_up_seconds = start_up.seconds - start_up_before

    def _compute_on_thread(self, run: _Run) -> None:
        self._compute(run)
        self._loop.call_soon_threadsafe(self._deliver_from_thread, run)

    def _deliver_from_thread(self, run: _Run) -> None:
        self._schedule()  # The engine gets its next batch before the replies are written.
        self._deliver(run)

    def _deliver(self, run: _Run) -> None:
        owners = dict.fromkeys([queued for queued, _ in run.batch.owners])
        seconds = time.perf_counter() - run.started - run.start_up_seconds
        self.pace.record(seconds / (len(owners) * self._running))
        self._running -= 1
        run.batch.record(run.answers, self.waiting)
        for queued in owners:
            queued.compute_seconds += run.seconds
            if queued.taken == queued.request.runs or queued not in self.waiting:
                self._settle(queued)
        self._schedule()

    def _settle(self, queued: Queued) -> None:
        """Ends a request that has left the queue, unless some of it is still running."""
        if len(queued.answers) < queued.taken:
            return
        self._on_leaving(queued)
        elapsed = time.perf_counter() - queued.submitted
        queued.queue_seconds = max(elapsed - queued.compute_seconds, 0)
        if not queued.done.cancelled():
            queued.done.set_result(None)


def _is_brief(build: LoadedBuild, batch: Batch[Queued]) -> bool:
    """Whether a batch is sure to end soon, and so is better run on the event loop."""
    samples = batch.samples
    if build.in_worker or len(samples) >= _INLINE_SAMPLES:
        return False
    if not samples[0].query.is_usual or any(sample.may_overflow for sample in samples):
        return False
    maps = sum([sample.query.count for sample in samples])
    return build.seconds[1] * maps < _INLINE_SECONDS
