"""One request, from its bytes to its reply's bytes, counted exactly once."""

import asyncio
import functools
import logging
import random
import time

from google.protobuf.message import DecodeError
from grpc import StatusCode
from prometheus_client import Counter, Histogram

from gradserve import Error, Internal, InvalidArgument, wire
from gradserve.v1 import explain_pb2 as pb
from gradserve_server import metrics
from gradserve_server.models.jobs import Job
from gradserve_server.models.model import Model
from gradserve_server.rpc import messages
from gradserve_server.scheduling.batcher import Ticket
from gradserve_server.scheduling.registry import Registry

_MAX_ID_LENGTH = 256
# Past this, decoding or encoding takes over a millisecond, and moves off the event loop.
_INLINE_BYTES = 2**20

log = logging.getLogger(__name__)


class Exchange:
    """`start` and `finish` never raise for a bad request: they leave the cause in `error`."""

    def __init__(self, registry: Registry, *, streamed: bool) -> None:
        self._registry, self._streamed = registry, streamed
        self._started = time.perf_counter()
        self._model = metrics.UNKNOWN_MODEL
        self._request_id = ""
        self._ticket: Ticket | None = None
        self._decode_seconds = 0.0
        self._counted = False
        self.error: Error | None = None

    @property
    def held_bytes(self) -> int:
        """The memory that it holds until it is answered."""
        return self._ticket.job.input_bytes + self._ticket.job.reply_bytes if self._ticket else 0

    async def start(self, content: bytes) -> None:
        """Checks the request and queues it."""
        try:
            request = self._parse(content)
            self._model = self._registry.known_name(request.model)
            self._batcher = batcher = self._registry.find(self._model, request.version)
            if not self._streamed:  # A stream is bounded by its own window.
                batcher.refuse_if_full()
            if len(content) > _INLINE_BYTES or any(entry.HasField("image") for entry in request.inputs):
                job = await asyncio.to_thread(_read_job, batcher.model, request)
            else:
                job = _read_job(batcher.model, request)
            self._decode_seconds = time.perf_counter() - self._started
            self._ticket = batcher.submit(job)
        except Exception as error:
            self._fail(error)

    async def finish(self) -> bytes:
        """Returns the serialised reply. For a unary call that failed, there is none."""
        if ticket := self._ticket:
            try:
                await ticket.done
                large = ticket.job.reply_bytes > _INLINE_BYTES
                reply = await asyncio.to_thread(self._encode, ticket) if large else self._encode(ticket)
                self._count(StatusCode.OK)
                return reply
            except Exception as error:
                self._fail(error)
        assert self.error
        self._count(self.error.code)
        if not self._streamed:
            return b""
        failure = pb.ExplainStreamResponse(
            request_id=self._request_id, code=self.error.code.value[0], message=str(self.error)
        )
        return failure.SerializeToString()

    def abandon(self, code: StatusCode) -> None:
        """The caller has gone: what has not been computed never will be."""
        if self._ticket:
            self._batcher.cancel(self._ticket)
        self._count(code)

    def _parse(self, content: bytes) -> pb.ExplainRequest:
        try:
            if self._streamed:
                request = pb.ExplainStreamRequest.FromString(content).request
            else:
                request = pb.ExplainRequest.FromString(content)
        except DecodeError:
            raise InvalidArgument(f"The message ({len(content)} bytes) is not a gradserve.v1 request.") from None
        self._request_id = request.request_id[:_MAX_ID_LENGTH] or f"{random.getrandbits(128):032x}"
        if (length := len(request.request_id)) > _MAX_ID_LENGTH:
            raise InvalidArgument(f"request_id has {length} characters, but may have at most {_MAX_ID_LENGTH}.")
        return request

    def _encode(self, ticket: Ticket) -> bytes:
        start = time.perf_counter()
        results = ticket.job.results(ticket.answers, self._request_id)
        if self._streamed:
            message = pb.ExplainStreamResponse(request_id=self._request_id)
            messages.write_response(results, message.response)
            reply = message.SerializeToString()
        else:
            messages.write_response(results, response := pb.ExplainResponse())
            reply = response.SerializeToString()
        if blank := sum(one.blank for result in results for one in result.maps):
            metrics.BLANK_MAPS.labels(self._model).inc(blank)
        seconds = (self._decode_seconds, ticket.queue_seconds, ticket.compute_seconds, time.perf_counter() - start)
        for stage, duration in zip(_stages(self._model), seconds, strict=True):
            stage.observe(duration)
        return reply

    def _fail(self, error: Exception) -> None:
        if isinstance(error, Error):
            self.error = error
        else:
            log.error("Request %r failed.", self._request_id, exc_info=error)
            self.error = Internal(f"The server failed on request {self._request_id!r}. Its log has the details.")

    def _count(self, code: StatusCode) -> None:
        if not self._counted:
            self._counted = True
            count_call(self._model, "ExplainStream" if self._streamed else "Explain", code, self._started)


def count_call(model: str, rpc: str, code: StatusCode, started: float) -> None:
    requests, duration = _call_metrics(model, rpc, code)
    requests.inc()
    duration.observe(time.perf_counter() - started)


def _read_job(model: Model, request: pb.ExplainRequest) -> Job:
    entries, options = messages.read_entries(request), wire.read_options(request.options)
    return Job(model, entries, options, request.sample_count, large_reply=request.accept_large_reply)


# Looking labels up costs more than updating a metric.
@functools.cache
def _call_metrics(model: str, rpc: str, code: StatusCode) -> tuple[Counter, Histogram]:
    return metrics.REQUESTS.labels(model, rpc, code.name), metrics.REQUEST_DURATION.labels(model, rpc)


@functools.cache
def _stages(model: str) -> list[Histogram]:
    return [metrics.STAGE_DURATION.labels(model, stage) for stage in ("decode", "queue", "compute", "encode")]
