"""One request, from its bytes to its reply's bytes, counted exactly once."""

import contextlib
import functools
import logging
import random
import time

from grpc import StatusCode

from gradserve import Error, Internal, InvalidArgument, ResourceExhausted, wire
from gradserve.v1 import explain_pb2 as pb
from gradserve_server import metrics
from gradserve_server.errors import Refusal
from gradserve_server.request.model import Model
from gradserve_server.request.options import PICTURES, Plan
from gradserve_server.request.requests import Job
from gradserve_server.serving.admission import Batcher
from gradserve_server.serving.batcher import Ticket
from gradserve_server.serving.registry import Registry
from gradserve_server.transport.grpc import messages

_MAX_ID_LENGTH = 256
# Past this, decoding or encoding takes over a millisecond, and moves off the event loop.
_INLINE_BYTES, _INLINE_MAPS = 2**20, 16

log = logging.getLogger(__name__)


class Exchange:
    """`start` and `finish` never raise for a bad request: they leave the cause in `code` and `message`."""

    def __init__(self, registry: Registry, *, streamed: bool) -> None:
        self._registry, self._streamed = registry, streamed
        self._started = time.perf_counter()
        self._model = metrics.UNKNOWN_MODEL
        self._request_id = ""
        self._batcher: Batcher | None = None
        self._ticket: Ticket | None = None
        self._decode_seconds = 0.0
        self._counted = False
        self.code, self.message = StatusCode.OK, ""

    @property
    def held_bytes(self) -> int:
        """The memory that it holds until it is answered."""
        return self._ticket.job.held_bytes if self._ticket else 0

    @property
    def width(self) -> int:
        return self._batcher.width if self._batcher else 1

    async def start(self, content: bytes, seconds_left: float | None = None) -> None:
        """Checks the request and queues it."""
        try:
            request = self._parse(content)
            self._model = self._registry.known_name(request.model)
            batcher = self._registry.find(self._model, request.version)
            if len(content) > (limit := batcher.model.limits.message_bytes):
                raise ResourceExhausted(
                    f"The message has {len(content)} bytes, past the limit of {limit} (limits.message_bytes). Split it."
                )
            plan = batcher.plan(
                request.options.SerializeToString(), lambda: wire.read_options(request.options)
            )
            if plan is None or _is_heavy_to_decode(request, len(content), batcher.model):
                # Its decoded size is unknown, so streams must not all find the same room.
                async with batcher.stream_decoders if self._streamed else contextlib.nullcontext():
                    await self._admit(batcher, plan, len(content), seconds_left)
                    job = await batcher.off_loop(
                        lambda: _read_job(batcher.model, plan, request), len(content)
                    )
            else:
                await self._admit(batcher, plan, len(content), seconds_left)
                job = _read_job(batcher.model, plan, request)
            if not self._streamed:  # Only now is its decoded size known.
                batcher.refuse_if_overloaded(job.plan, job.held_bytes, None)
            self._decode_seconds = time.perf_counter() - self._started
            self._ticket = batcher.submit(job)
        except Exception as error:
            self._fail(error)

    async def finish(self) -> bytes:
        """Returns the serialised reply. For a unary call that failed, there is none."""
        if (ticket := self._ticket) and (batcher := self._batcher):
            try:
                await ticket.done
                encode, size = (
                    functools.partial(self._encode, ticket, batcher.series),
                    ticket.job.reply_bytes,
                )
                reply = (
                    await batcher.off_loop(encode, size)
                    if _is_heavy_to_encode(ticket.job)
                    else encode()
                )
                self._count(StatusCode.OK)
                return reply
            except Exception as error:
                self._fail(error)
        self._count(self.code)
        if not self._streamed:
            return b""
        failure = pb.ExplainStreamResponse(
            request_id=self._request_id, code=self.code.value[0], message=self.message
        )
        return failure.SerializeToString()

    def abandon(self, code: StatusCode) -> None:
        """The caller has gone: what has not been computed never will be."""
        if self._ticket and self._batcher:
            self._batcher.cancel(self._ticket)
        self._count(code)

    async def _admit(
        self, batcher: Batcher, plan: Plan | None, size: int, seconds_left: float | None
    ) -> None:
        if self._streamed:
            await batcher.wait_for_room()
        else:
            batcher.refuse_if_overloaded(plan, size, seconds_left)
        self._batcher = batcher
        batcher.series.in_flight.inc()

    def _parse(self, content: bytes) -> pb.ExplainRequest:
        if self._streamed:
            request = messages.parse(pb.ExplainStreamRequest, content).request
        else:
            request = messages.parse(pb.ExplainRequest, content)
        self._request_id = request.request_id[:_MAX_ID_LENGTH] or f"{random.getrandbits(128):032x}"
        if (length := len(request.request_id)) > _MAX_ID_LENGTH:
            raise InvalidArgument(
                f"request_id has {length} characters, but may have at most {_MAX_ID_LENGTH}."
            )
        return request

    def _encode(self, ticket: Ticket, series: metrics.ModelSeries) -> bytes:
        start = time.perf_counter()
        results = ticket.job.results(
            [ticket.answers[run] for run in range(ticket.taken)], self._request_id
        )
        if self._streamed:
            message = pb.ExplainStreamResponse(request_id=self._request_id)
            messages.write_response(results, message.response)
            reply = message.SerializeToString()
        else:
            messages.write_response(results, response := pb.ExplainResponse())
            reply = response.SerializeToString()
        blanks = [one.blank for result in results for one in result.maps]
        series.maps.inc(len(blanks))
        if any(blanks):
            series.blank_maps.inc(sum(blanks))
        seconds = (
            self._decode_seconds,
            ticket.queue_seconds,
            ticket.compute_seconds,
            time.perf_counter() - start,
        )
        for stage, duration in zip(series.stages, seconds, strict=True):
            stage.observe(duration)
        return reply

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, Error):
            log.error(
                "Request %r failed.", self._request_id, exc_info=error, extra=self._log_fields
            )
            error = Internal(
                f"The server failed on request {self._request_id!r}. Its log has the details."
            )
        self.code, self.message = error.code, str(error)
        if isinstance(error, Refusal | ResourceExhausted):
            metrics.REFUSALS.labels(
                self._model, error.reason if isinstance(error, Refusal) else "too_large"
            ).inc()

    def _count(self, code: StatusCode) -> None:
        if self._counted:
            return
        self._counted = True
        if self._batcher:
            self._batcher.series.in_flight.dec()
        metrics.count_call(
            self._model, "ExplainStream" if self._streamed else "Explain", code.name, self._started
        )
        if log.isEnabledFor(logging.DEBUG):
            fields = self._log_fields | {
                "code": code.name,
                "seconds": time.perf_counter() - self._started,
            }
            log.debug(
                "Request %(request_id)r to %(model)r: %(code)s in %(seconds).4f s.",
                fields,
                extra=fields,
            )

    @property
    def _log_fields(self) -> dict[str, object]:
        return {"request_id": self._request_id, "model": self._model}


def _is_heavy_to_decode(request: pb.ExplainRequest, size: int, model: Model) -> bool:
    """A few bytes can stand for much work: an encoded image, or small tensors that are to be enlarged."""
    if size > _INLINE_BYTES or len(request.inputs) > len(model.inputs):
        return True
    resizes = not request.options.preprocessed and any(
        one.size for one in model.settings.preprocessing
    )
    return any(
        entry.HasField("image") or (resizes and len(entry.tensor.shape) > 3)
        for entry in request.inputs
    )


def _is_heavy_to_encode(job: Job) -> bool:
    is_large = job.reply_bytes > _INLINE_BYTES or job.map_count > _INLINE_MAPS
    return is_large or bool(job.options.regions) or job.options.format in PICTURES


def _read_job(model: Model, plan: Plan | None, request: pb.ExplainRequest) -> Job:
    plan = plan or Plan(model, wire.read_options(request.options))
    return Job(
        plan,
        messages.read_entries(request),
        request.sample_count,
        large_reply=request.accept_large_reply,
    )
