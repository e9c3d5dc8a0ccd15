"""One model's queues, and what is let into them."""

import asyncio
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import loky

from gradserve import Options
from gradserve_server import metrics
from gradserve_server.cam.methods import ABLATION
from gradserve_server.errors import Refusal
from gradserve_server.request.model import Model
from gradserve_server.request.options import Plan
from gradserve_server.request.requests import Job
from gradserve_server.serving.batcher import Lane, Pace, Ticket

# Runs slow down as refusing takes its share of the cores, so a deadline must leave room.
_WAIT_MARGIN = 2
_PLANS_KEPT, _LARGEST_KEPT_OPTIONS = 256, 1024

_T = TypeVar("_T")


class Batcher:
    """Lives on the event loop. It has its own threads, so that a flood for one model cannot starve another."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.series = metrics.ModelSeries(model.name)
        self.width = max(
            (one.width for runner in model.runners.values() for one in runner.choices.values()),
            default=1,
        )
        """The most samples that it works on at once."""
        self._loop = asyncio.get_running_loop()
        self._usual = Lane(model, f"gradserve-{model.name}", self._leave)
        # An ablation can take a hundred times as long as any other request, so those do not wait behind it.
        self._slow = Lane(model, f"gradserve-{model.name}-ablation", self._leave)
        self._helpers = ThreadPoolExecutor(loky.cpu_count(), f"gradserve-{model.name}-codec")
        self.stream_decoders = asyncio.Semaphore(loky.cpu_count())
        self._with_helpers = 0
        self._bytes = 0
        self._plans: dict[bytes, Plan] = {}
        self._released = asyncio.Event()
        self._helper_pace = Pace()

    @property
    def depth(self) -> int:
        return len(self._usual.waiting) + len(self._slow.waiting) + self._with_helpers

    def plan(self, options: bytes, read: Callable[[], Options]) -> Plan | None:
        """Callers mostly repeat their options, so plans are kept by the serialised form that `read` parses.

        None for options so large that they should be read off the event loop.
        """
        if len(options) > _LARGEST_KEPT_OPTIONS:
            return None
        if (plan := self._plans.get(options)) is None:
            if len(self._plans) >= _PLANS_KEPT:
                self._plans.clear()
            plan = self._plans[options] = Plan(self.model, read())
        return plan

    def refuse_if_overloaded(
        self, plan: Plan | None, size: int, seconds_left: float | None
    ) -> None:
        """Also refuses a call that would miss its deadline in the queue, while it can still go elsewhere."""
        limits = self.model.limits
        if self.depth >= limits.queue_requests:
            problem = f"{self.depth} requests are waiting (limits.queue_requests)"
        elif self._bytes and self._bytes + size > limits.queue_bytes:
            problem = f"{self._bytes} bytes are waiting (limits.queue_bytes)"
        elif (
            seconds_left is not None
            and (wait := self._wait(self._lane(plan))) * _WAIT_MARGIN > seconds_left
        ):
            problem = f"the queue is about {wait:.2f} s long, too long for this call's deadline"
        else:
            return
        raise Refusal(
            "overloaded", f"Model {self.model.name!r} is overloaded: {problem}. Try again shortly."
        )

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
        self._bytes += job.held_bytes
        return self._lane(job.plan).submit(job)

    def cancel(self, ticket: Ticket) -> None:
        """Drops whatever has not been computed, and frees its place in the queue at once."""
        self._lane(ticket.job.plan).cancel(ticket)

    def _lane(self, plan: Plan | None) -> Lane:
        return self._slow if plan and plan.ask.method == ABLATION else self._usual

    def _leave(self, ticket: Ticket) -> None:
        self._release(ticket.job.held_bytes)

    def _release(self, size: int) -> None:
        self._bytes -= size
        self._released.set()

    def _wait(self, lane: Lane) -> float:
        """For those ahead, the one running, and the caller's own turn. With none ahead, any call may try."""
        if not (ahead := len(lane.waiting) + (self._with_helpers if lane is self._usual else 0)):
            return -math.inf
        return (ahead + 2) * lane.pace.seconds + self._with_helpers * self._helper_pace.seconds
