"""A stream's account of the samples that have no result yet. It does no I/O and takes no lock."""

import copy
import math
import re
import time
from collections import deque
from typing import NamedTuple

from grpc import StatusCode

from gradserve import errors, messages, requests, retries
from gradserve.endpoint import Endpoint
from gradserve.results import Result, in_notebook, with_sample
from gradserve.samples import Sample, sample_entries
from gradserve.v1 import explain_pb2 as pb

# Reading stops at either, and resumes at half. Half is still above what a server takes from one stream.
_MAX_SAMPLES, _MAX_BYTES = 512, 64 * 2**20
_MAX_BREAKS = 3
_BROKEN = re.compile(
    r"Socket closed|Connection reset|Broken pipe|Stream removed|End of TCP stream|recvmsg|sendmsg"
)
_TOO_LARGE = "larger than max"


class Pending(NamedTuple):
    """A sample that has already failed is sent as an empty message, whose reply holds its place in the order."""

    content: bytes
    error: errors.Error | None = None
    sample: Sample | None = None


class Ledger:
    """Samples go in by `add`, out to the server by `take`, and are settled in order by `answer`."""

    def __init__(self, endpoint: Endpoint, header: bytes, timeout: float | None) -> None:
        self._endpoint, self._header = endpoint, header
        self._unsent: deque[Pending] = deque()
        self._in_flight: deque[Pending] = deque()
        self._bytes = 0
        self._suspects = 0
        self._breaks = 0
        self._backoff: retries.Backoff | None = None
        self._worked = False
        self._timed = timeout is not None
        self._patience = math.inf if self._timed else endpoint.timeout
        self._waiting_since = 0.0
        self.deadline = math.inf if timeout is None else time.monotonic() + timeout
        self.full = False
        self.ended = False
        self.source_failure: BaseException | None = None

    def prepare(self, sample: Sample) -> Pending:
        """Serialises at once, since the source may reuse its buffer. Safe on any thread."""
        try:
            entries = sample_entries(sample)
            content = requests.serialise(self._header, entries, streamed=True)
        except errors.Error as error:
            return Pending(b"", error.with_traceback(None))
        if not in_notebook():
            return Pending(content)
        kept = copy.deepcopy(dict(entries))
        return Pending(content, sample=kept.get("", kept))

    def add(self, pending: Pending) -> None:
        if not (count := self._count):
            self._waiting_since = max(self._waiting_since, time.monotonic())
        self._unsent.append(pending)
        self._bytes += len(pending.content)
        self.full = count + 1 >= _MAX_SAMPLES or (count > 0 and self._bytes >= _MAX_BYTES)

    def end(self, failure: BaseException | None = None) -> None:
        self.ended, self.source_failure = True, failure

    @property
    def can_send(self) -> bool:
        """After a failure, suspects go one at a time, so that a second failure points at one sample."""
        return bool(self._unsent) and not (self._suspects and self._in_flight)

    @property
    def wants_more(self) -> bool:
        """Whether a sender with nothing to send may go to the source, where it could block with suspects unsent."""
        return not (self.full or self.ended or self._unsent)

    @property
    def all_sent(self) -> bool:
        return self.ended and not self._unsent

    @property
    def settled(self) -> bool:
        return self.ended and not self._count

    def take(self) -> bytes:
        self._in_flight.append(pending := self._unsent.popleft())
        return pending.content

    def rewind(self) -> None:
        """A new call begins, which has been sent nothing."""
        self._unsent.extendleft(reversed(self._in_flight))
        self._in_flight.clear()

    def answer(self, reply: pb.ExplainStreamResponse) -> Pending:
        """Settles the oldest sample, or raises `Unavailable` if it must be sent again."""
        if reply.code == StatusCode.UNAVAILABLE.value[0]:
            raise errors.Unavailable(reply.message)
        pending = self._in_flight.popleft()
        self._bytes -= len(pending.content)
        if self._suspects:
            self._suspects -= 1
        self._worked, self._breaks, self._backoff, self._waiting_since = True, 0, None, math.inf
        if self.full:
            count = self._count
            self.full = 2 * count > _MAX_SAMPLES or (count > 1 and 2 * self._bytes > _MAX_BYTES)
        return pending

    def listen(self) -> None:
        """The caller wants the next result. The time that it spent on the last is not the server's silence."""
        self._waiting_since = time.monotonic()

    def patience_left(self) -> float:
        """The seconds until the server has owed a result for too long."""
        waited = time.monotonic() - self._waiting_since if self._count else 0
        return self._patience - max(waited, 0)

    def after_failure(self, error: errors.Error | None) -> float:
        """Returns the seconds to wait before the next call, or raises if the stream cannot go on.

        `error` is None if the call ended early with no complaint.
        """
        error = error or errors.Internal("The stream ended with samples unanswered.")
        if self._endpoint.closed:
            raise errors.from_status(
                StatusCode.CANCELLED, "The client was closed during the stream."
            )
        if error.code != StatusCode.UNAVAILABLE and time.monotonic() >= self.deadline:
            raise errors.DeadlineExceeded(
                "The stream outlasted its `timeout`, which covers all of it."
            )
        if error.code == StatusCode.CANCELLED and self.patience_left() <= 0:
            raise errors.DeadlineExceeded(
                f"The server at {self._endpoint.address} has sent no result for {self._patience:g} s. "
                "If the model is that slow, give the client a longer `timeout`."
            )
        if error.code == StatusCode.RESOURCE_EXHAUSTED and _TOO_LARGE in str(error):
            self._suspects = len(self._in_flight)
            if self._suspects == 1:
                self._fail_oldest(
                    errors.ResourceExhausted(f"{error}. Send less, or raise limits.message_bytes.")
                )
            return 0
        if _is_break(error):
            self._note_break(error)
        elif error.code not in retries.RETRIED:
            raise error
        self._suspects = max(
            self._suspects, 1
        )  # One sample is enough to ask whether the server is back.
        self._backoff = self._backoff or retries.Backoff(self._endpoint.address)
        left = min(self.patience_left(), self.deadline - time.monotonic())
        return self._backoff.pause(error, left, patient=self._worked or self._timed)

    def _note_break(self, error: errors.Error) -> None:
        self._suspects = max(self._suspects, len(self._in_flight))
        if len(self._in_flight) == 1 and self._in_flight[0].content:
            self._breaks += 1
            self.listen()  # Each restart gets the whole of the patience.
            if self._breaks == _MAX_BREAKS:
                advice = "It may be what stops the server: see the server's log."
                self._fail_oldest(
                    errors.Internal(
                        f"The stream broke {_MAX_BREAKS} times on this sample alone. {advice} ({error})"
                    )
                )

    def _fail_oldest(self, error: errors.Error) -> None:
        self._bytes -= len(self._in_flight[0].content)
        self._in_flight[0] = Pending(b"", error)

    @property
    def _count(self) -> int:
        return len(self._unsent) + len(self._in_flight)


def _is_break(error: errors.Error) -> bool:
    """Whether a live call was cut off, as by a crash. Loading, draining and being away are no sample's doing."""
    if error.code == StatusCode.UNAVAILABLE:
        return bool(_BROKEN.search(str(error))) and not retries.is_unreachable(error)
    return error.code == StatusCode.INTERNAL


def result_of(pending: Pending, reply: pb.ExplainStreamResponse) -> Result:
    if pending.error:
        return Result(request_id=reply.request_id, error=pending.error)
    return with_sample(messages.read_stream_result(reply), pending.sample)
