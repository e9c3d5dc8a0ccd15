"""One request's way through the server, in any protocol. It is counted exactly once."""

import contextlib
import functools
import logging
import random
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from gradserve import Error, Internal, InvalidArgument, Options, ResourceExhausted, Result
from gradserve.samples import Entry
from gradserve_server import metrics
from gradserve_server.errors import Refusal
from gradserve_server.request.model import Model
from gradserve_server.request.options import PICTURES, Plan
from gradserve_server.request.requests import Request
from gradserve_server.serving.admission import Admission
from gradserve_server.serving.batcher import Queued
from gradserve_server.serving.registry import Registry

_MAX_ID_LENGTH = 256
# Past these, decoding or encoding takes over a millisecond, and moves off the event loop.
_INLINE_BYTES = 2**20
_INLINE_MAPS = 16

Encode = Callable[[Sequence[Result]], bytes]

log = logging.getLogger(__name__)


class Message(Protocol):
    """A request as a transport has parsed it. Whatever takes time is left to its methods."""

    request_id: str
    model: str
    version: int
    size: int
    """Its bytes on the wire."""
    sample_count: int
    accepts_large_reply: bool

    def serialized_options(self) -> bytes:
        """Equal only for equal options."""

    def options(self) -> Options: ...

    def entries(self) -> list[Entry]: ...

    def ranks(self) -> list[int | None]:
        """The number of axes of each entry, or None for an encoded image."""


class Call:
    """One request, from its arrival to its reply.

    `start` and `finish` never raise for a bad request. They leave the cause in `error`.
    """

    def __init__(self, registry: Registry, rpc: str, *, streamed: bool) -> None:
        """`rpc` labels it in the metrics. If it is `streamed`, it waits for room in the queue."""
        self._registry = registry
        self._rpc = rpc
        self._streamed = streamed
        self._started = time.perf_counter()
        self._model_name = metrics.UNKNOWN_MODEL
        self._admission: Admission | None = None
        self._queued: Queued | None = None
        self._decode_seconds = 0.0
        self._is_counted = False
        self.request_id = ""
        self.error: Error | None = None

    @property
    def held_bytes(self) -> int:
        """The memory that it holds until it is answered."""
        return self._queued.request.held_bytes if self._queued else 0

    @property
    def width(self) -> int:
        """The most samples that its model works on at once."""
        return self._admission.width if self._admission else 1

    async def start(self, parse: Callable[[], Message], seconds_left: float | None = None) -> None:
        """Checks the request and queues it."""
        try:
            message = parse()
            admission = self._find_model(message)
            request = await self._read(admission, message, seconds_left)
            if not self._streamed:  # Only now is its decoded size known.
                admission.refuse_if_overloaded(request.held_bytes)
            self._decode_seconds = time.perf_counter() - self._started
            self._queued = admission.submit(request)
        except Exception as error:
            self._fail(error)

    async def finish(self, encode: Encode) -> bytes | None:
        """Returns the encoded results, or None if the request failed."""
        reply = None
        queued = self._queued
        if queued and self._admission:
            try:
                await queued.done
                work = functools.partial(self._reply, queued, encode, self._admission.series)
                if _is_heavy_to_encode(queued.request):
                    reply = await self._admission.off_loop(work, queued.request.reply_bytes)
                else:
                    reply = work()
            except Exception as error:
                self._fail(error)
        self._count(self.error.code.name if self.error else "OK")
        return reply

    def abandon(self, code: str) -> None:
        """The caller has gone, so what has not been computed never will be."""
        if self._queued:
            self._queued.cancel()
        self._count(code)

    def _find_model(self, message: Message) -> Admission:
        self.request_id = message.request_id[:_MAX_ID_LENGTH] or f"{random.getrandbits(128):032x}"
        if len(message.request_id) > _MAX_ID_LENGTH:
            raise InvalidArgument(
                f"request_id has {len(message.request_id)} characters, but may have at most "
                f"{_MAX_ID_LENGTH}."
            )
        self._model_name = self._registry.known_name(message.model)
        admission = self._registry.find(self._model_name, message.version)
        limit = admission.model.limits.message_bytes
        if message.size > limit:
            raise ResourceExhausted(
                f"The message has {message.size} bytes, past the limit of {limit} "
                "(limits.message_bytes). Split it."
            )
        return admission

    async def _read(
        self, admission: Admission, message: Message, seconds_left: float | None
    ) -> Request:
        """Admits the request, and then decodes it."""
        model = admission.model
        plan = admission.plan(message.serialized_options(), message.options)

        def read() -> Request:
            own_plan = plan or Plan(model, message.options())
            return Request(
                own_plan,
                message.entries(),
                message.sample_count,
                large_reply=message.accepts_large_reply,
            )

        if plan and not _is_heavy_to_decode(message, model, plan.options):
            await self._admit(admission, plan, message.size, seconds_left)
            return read()
        # Its decoded size is unknown, so streams must not all find the same room.
        async with admission.stream_decoders if self._streamed else contextlib.nullcontext():
            await self._admit(admission, plan, message.size, seconds_left)
            return await admission.off_loop(read, message.size)

    async def _admit(
        self, admission: Admission, plan: Plan | None, size: int, seconds_left: float | None
    ) -> None:
        if self._streamed:
            await admission.wait_for_room()
        else:
            admission.refuse_if_overloaded(size)
        if seconds_left is not None:
            admission.refuse_if_late(plan, seconds_left)
        self._admission = admission
        admission.series.in_flight.inc()

    def _reply(self, queued: Queued, encode: Encode, series: metrics.ModelSeries) -> bytes:
        start = time.perf_counter()
        results = queued.request.results(queued.answers, self.request_id)
        reply = encode(results)
        blanks = [finished.blank for result in results for finished in result.maps]
        series.maps.inc(len(blanks))
        if any(blanks):
            series.blank_maps.inc(sum(blanks))
        series.decode.observe(self._decode_seconds)
        series.queue.observe(queued.queue_seconds)
        series.compute.observe(queued.compute_seconds)
        series.encode.observe(time.perf_counter() - start)
        return reply

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, Error):
            log.error("Request %r failed.", self.request_id, exc_info=error, extra=self._log_fields)
            error = Internal(
                f"The server failed on request {self.request_id!r}. Its log has the details."
            )
        # Its traceback would keep the samples, and this call, until the next garbage collection.
        self.error = error.with_traceback(None)
        if isinstance(error, Refusal):
            metrics.REFUSALS.labels(self._model_name, error.reason).inc()
        elif isinstance(error, ResourceExhausted):
            metrics.REFUSALS.labels(self._model_name, "too_large").inc()

    def _count(self, code: str) -> None:
        if self._is_counted:
            return
        self._is_counted = True
        if self._admission:
            self._admission.series.in_flight.dec()
        metrics.count_call(self._model_name, self._rpc, code, self._started)
        if log.isEnabledFor(logging.DEBUG):
            seconds = time.perf_counter() - self._started
            fields = self._log_fields | {"code": code, "seconds": seconds}
            line = "Request %(request_id)r to %(model)r: %(code)s in %(seconds).4f s."
            log.debug(line, fields, extra=fields)

    @property
    def _log_fields(self) -> dict[str, object]:
        return {"request_id": self.request_id, "model": self._model_name}


def _is_heavy_to_decode(message: Message, model: Model, options: Options) -> bool:
    """A few bytes can stand for much work: an encoded image, or a batch that is to be enlarged."""
    if message.size > _INLINE_BYTES:
        return True
    ranks = message.ranks()
    if len(ranks) > len(model.inputs) or None in ranks:
        return True
    resizes = any(preprocessing.size for preprocessing in model.description.preprocessing)
    return resizes and not options.preprocessed and any(rank and rank > 3 for rank in ranks)


def _is_heavy_to_encode(request: Request) -> bool:
    is_large = request.reply_bytes > _INLINE_BYTES or request.map_count > _INLINE_MAPS
    return is_large or bool(request.options.regions) or request.options.format in PICTURES
