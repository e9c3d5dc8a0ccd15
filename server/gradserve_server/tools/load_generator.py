"""Sends one request again and again, and times each answer. Nothing is retried."""

import itertools
import queue
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import grpc
import numpy as np

from gradserve.v1 import explain_pb2 as pb

CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_retries", 0)]
_SERVICE = pb.DESCRIPTOR.services_by_name["ExplainService"].full_name
_CODE_NAMES = {code.value[0]: code.name for code in grpc.StatusCode}
_PERCENTILES = {"p50_ms": 50, "p99_ms": 99, "max_ms": 100}
_END_OF_STREAM = b""

Metadata = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Load:
    """The traffic to send: for how long, from how many callers and how fast."""

    seconds: float
    callers: int = 1
    rate: float | None = None
    """Requests a second, shared evenly. With none, each caller sends as soon as it is answered."""
    stream: bool = False
    """Whether each caller has a stream, in place of unary calls."""
    timeout: float = 10


@dataclass
class Outcome:
    """What the callers saw during one load."""

    seconds: float = 0
    latencies: list[float] = field(default_factory=list)
    """Of the requests that succeeded, in seconds from when each was due."""
    errors: Counter[str] = field(default_factory=Counter)
    """How many requests failed, by the name of their status code."""
    unsent: int = 0
    """Requests that were due, but for which no caller came free in time."""
    last_replies: list[pb.ExplainResponse] = field(default_factory=list)
    """Each caller's last answer."""

    def summary(self) -> dict[str, Any]:
        """The figures, ready for JSON. The percentiles are None if nothing was answered."""
        milliseconds: dict[str, float | None] = dict.fromkeys(_PERCENTILES)
        if self.latencies:
            for name, percentile in _PERCENTILES.items():
                milliseconds[name] = 1000 * float(np.percentile(self.latencies, percentile))
        return {
            "seconds": self.seconds,
            "answered": len(self.latencies),
            "per_second": len(self.latencies) / self.seconds,
            **milliseconds,
            "errors": dict(self.errors.most_common()),
            "unsent": self.unsent,
        }


def apply(
    load: Load, channel: grpc.Channel, request: pb.ExplainRequest, metadata: Metadata = ()
) -> Outcome:
    """Sends the request for `load.seconds`, and returns at most `load.timeout` later."""
    callers = _make_callers(load, channel, request, metadata)
    run = _Run(load)
    with ThreadPoolExecutor(load.callers) as pool:
        try:
            list(pool.map(run.keep_calling, callers))
        finally:
            run.stop()
    outcome = run.outcome()
    for caller in callers:
        reply = caller.close()
        if reply is not None:
            outcome.last_replies.append(reply)
    return outcome


class _UnaryCaller:
    """A caller that makes one unary call at a time."""

    def __init__(
        self, load: Load, channel: grpc.Channel, content: bytes, metadata: Metadata
    ) -> None:
        self._timeout = load.timeout
        self._content = content
        self._metadata = metadata
        self._method: grpc.UnaryUnaryMultiCallable[bytes, bytes]
        self._method = channel.unary_unary(f"/{_SERVICE}/Explain")
        self._reply = b""

    def call(self) -> str:
        """Sends the request, waits for its answer, and returns the status code's name."""
        try:
            self._reply = self._method(
                self._content, timeout=self._timeout, metadata=self._metadata
            )
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    def close(self) -> pb.ExplainResponse | None:
        """Returns the last answer that succeeded."""
        if not self._reply:
            return None
        return pb.ExplainResponse.FromString(self._reply)


class _StreamCaller:
    """A caller that sends one message at a time on its own stream, and reopens it if it breaks."""

    def __init__(
        self, load: Load, channel: grpc.Channel, content: bytes, metadata: Metadata
    ) -> None:
        self._content = content
        self._metadata = metadata
        self._deadline = time.monotonic() + load.seconds + load.timeout
        self._method: grpc.StreamStreamMultiCallable[bytes, pb.ExplainStreamResponse]
        self._method = channel.stream_stream(
            f"/{_SERVICE}/ExplainStream",
            response_deserializer=pb.ExplainStreamResponse.FromString,
        )
        self._reply: pb.ExplainResponse | None = None
        self._open()

    def call(self) -> str:
        """Sends the request, waits for its answer, and returns the status code's name."""
        self._outbox.put(self._content)
        try:
            reply = next(self._replies)
        except StopIteration:
            self._reopen()
            return "UNKNOWN"
        except grpc.RpcError as error:
            self._reopen()
            return error.code().name
        if not reply.code:
            self._reply = reply.response
        return _CODE_NAMES[reply.code]

    def close(self) -> pb.ExplainResponse | None:
        """Ends the stream, and returns the last answer that succeeded."""
        self._outbox.put(_END_OF_STREAM)
        return self._reply

    def _open(self) -> None:
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._replies: Iterator[pb.ExplainStreamResponse] = self._method(
            iter(self._outbox.get, _END_OF_STREAM),
            timeout=self._deadline - time.monotonic(),
            metadata=self._metadata,
        )

    def _reopen(self) -> None:
        self.close()
        self._open()


_Caller = _UnaryCaller | _StreamCaller


def _make_callers(
    load: Load, channel: grpc.Channel, request: pb.ExplainRequest, metadata: Metadata
) -> list[_Caller]:
    """The load's callers. The request is serialised once, so that sending it costs little."""
    if load.stream:
        content = pb.ExplainStreamRequest(request=request).SerializeToString()
        return [_StreamCaller(load, channel, content, metadata) for _ in range(load.callers)]
    content = request.SerializeToString()
    return [_UnaryCaller(load, channel, content, metadata) for _ in range(load.callers)]


class _Run:
    """The schedule and the records that the callers' threads share. It starts when it is made."""

    def __init__(self, load: Load) -> None:
        self._load = load
        self._turns = itertools.count()
        self._stopped = threading.Event()
        self._latencies: list[float] = []
        self._error_codes: list[str] = []
        self._start = time.perf_counter()
        self._end = self._start + load.seconds

    def keep_calling(self, caller: _Caller) -> None:
        """Calls whenever a request is due, until the time is up or the run is stopped."""
        while True:
            due = self._wait_for_turn()
            if due is None:
                return
            code = caller.call()
            if code == "OK":
                self._latencies.append(time.perf_counter() - due)
            else:
                self._error_codes.append(code)

    def stop(self) -> None:
        self._stopped.set()

    def outcome(self) -> Outcome:
        elapsed = time.perf_counter() - self._start
        unsent = 0
        if self._load.rate:
            scheduled = int(self._load.rate * self._load.seconds)
            sent = len(self._latencies) + len(self._error_codes)
            unsent = max(scheduled - sent, 0)
        return Outcome(
            seconds=max(elapsed, self._load.seconds),
            latencies=self._latencies,
            errors=Counter(self._error_codes),
            unsent=unsent,
        )

    def _wait_for_turn(self) -> float | None:
        """Waits until the next request is due and returns that time, or None if the run is over."""
        now = time.perf_counter()
        if now >= self._end:
            return None
        due = now
        if self._load.rate:
            due = self._start + next(self._turns) / self._load.rate
        if due >= self._end or self._stopped.wait(due - now):
            return None
        return due
