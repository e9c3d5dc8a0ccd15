"""Sends one request again and again, and times each answer. Nothing is retried."""

import queue
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import grpc
import numpy as np

from gradserve.v1 import explain_pb2 as pb

CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_retries", 0)]
_SERVICE = pb.DESCRIPTOR.services_by_name["ExplainService"].full_name
_CODE_NAMES = {code.value[0]: code.name for code in grpc.StatusCode}

Metadata = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Load:
    """With no `rate`, each caller sends as soon as it is answered. With one, the callers share an even schedule."""

    seconds: float
    callers: int = 1
    rate: float | None = None
    stream: bool = False
    timeout: float = 10


@dataclass
class Outcome:
    seconds: float = 0
    latencies: list[float] = field(default_factory=list)
    """Of the requests that succeeded, in seconds from when each was due."""
    errors: Counter[str] = field(default_factory=Counter)
    unsent: int = 0
    """Requests that were due, but for which no caller came free in time."""
    last_replies: list[pb.ExplainResponse] = field(default_factory=list)
    """Each caller's last answer."""

    def summary(self) -> dict[str, Any]:
        p50, p99, worst = (
            np.percentile(self.latencies, [50, 99, 100]).tolist() if self.latencies else [None] * 3
        )
        milliseconds = {"p50_ms": p50, "p99_ms": p99, "max_ms": worst}
        return {
            "seconds": self.seconds,
            "answered": len(self.latencies),
            "per_second": len(self.latencies) / self.seconds,
            **{name: value and value * 1000 for name, value in milliseconds.items()},
            "errors": dict(self.errors.most_common()),
            "unsent": self.unsent,
        }


def apply(
    load: Load, channel: grpc.Channel, request: pb.ExplainRequest, metadata: Metadata = ()
) -> Outcome:
    """Stops sending after `load.seconds`, and returns at most `load.timeout` later."""
    kind = _StreamCaller if load.stream else _UnaryCaller
    content = (
        pb.ExplainStreamRequest(request=request) if load.stream else request
    ).SerializeToString()
    callers = [kind(load, channel, content, metadata) for _ in range(load.callers)]
    outcome, stopped = Outcome(), threading.Event()
    turns, errors = count(), []
    start = time.perf_counter()
    end = start + load.seconds

    def keep_calling(caller: _UnaryCaller | _StreamCaller) -> None:
        while (now := time.perf_counter()) < end:
            due = start + next(turns) / load.rate if load.rate else now
            if due >= end or stopped.wait(due - now):
                return
            if (code := caller.call()) == "OK":
                outcome.latencies.append(time.perf_counter() - due)
            else:
                errors.append(code)

    with ThreadPoolExecutor(load.callers) as pool:
        try:
            list(pool.map(keep_calling, callers))
        finally:
            stopped.set()
    outcome.seconds = max(time.perf_counter() - start, load.seconds)
    outcome.errors.update(errors)
    if load.rate:
        outcome.unsent = max(
            int(load.rate * load.seconds) - len(outcome.latencies) - len(errors), 0
        )
    outcome.last_replies = [reply for caller in callers if (reply := caller.close())]
    return outcome


class _UnaryCaller:
    def __init__(
        self, load: Load, channel: grpc.Channel, content: bytes, metadata: Metadata
    ) -> None:
        self._timeout, self._content, self._metadata = load.timeout, content, metadata
        self._method: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(
            f"/{_SERVICE}/Explain"
        )
        self._reply = b""

    def call(self) -> str:
        """Returns the status code's name."""
        try:
            self._reply = self._method(
                self._content, timeout=self._timeout, metadata=self._metadata
            )
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    def close(self) -> pb.ExplainResponse | None:
        return pb.ExplainResponse.FromString(self._reply) if self._reply else None


class _StreamCaller:
    """One message at a time on a stream of its own, which is opened again if it breaks."""

    def __init__(
        self, load: Load, channel: grpc.Channel, content: bytes, metadata: Metadata
    ) -> None:
        self._content, self._metadata = content, metadata
        self._deadline = time.monotonic() + load.seconds + load.timeout
        self._method: grpc.StreamStreamMultiCallable[bytes, pb.ExplainStreamResponse] = (
            channel.stream_stream(
                f"/{_SERVICE}/ExplainStream", None, pb.ExplainStreamResponse.FromString
            )
        )
        self._reply: pb.ExplainResponse | None = None
        self._open()

    def call(self) -> str:
        self._outbox.put(self._content)
        try:
            if (reply := next(self._replies, None)) is not None:
                if not reply.code:
                    self._reply = reply.response
                return _CODE_NAMES[reply.code]
            code = "UNKNOWN"  # The stream ended without the answer.
        except grpc.RpcError as error:
            code = error.code().name
        self.close()
        self._open()
        return code

    def close(self) -> pb.ExplainResponse | None:
        self._outbox.put(b"")
        return self._reply

    def _open(self) -> None:
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._replies: Iterator[pb.ExplainStreamResponse] = self._method(
            iter(self._outbox.get, b""),
            timeout=self._deadline - time.monotonic(),
            metadata=self._metadata,
        )
