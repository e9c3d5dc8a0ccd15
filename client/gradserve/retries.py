"""Decides whether to try again, and when. It does no I/O, so that both clients share it."""

import logging
import random
import re
import time

import grpc
from grpc import StatusCode

from gradserve import errors

# A server that stops cancels the calls that it had not yet begun.
RETRIED = frozenset({StatusCode.UNAVAILABLE, StatusCode.CANCELLED})
_UNREACHABLE_SECONDS = 3
_QUIET_SECONDS = 5
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0
# Only its wording tells gRPC's own UNAVAILABLE from a server's.
_UNREACHABLE = re.compile(
    r"failed to connect|all backends failing|errors resolving|resolution failed|address list"
)

log = logging.getLogger("gradserve")


def own_error(error: grpc.RpcError) -> errors.Error:
    return errors.from_status(error.code(), error.details() or "")


def is_unreachable(error: errors.Error) -> bool:
    return error.code == StatusCode.UNAVAILABLE and bool(_UNREACHABLE.search(str(error)))


class Backoff:
    """One run of failures, from the first to the next success."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._began = self._last_reached = time.monotonic()
        self._ceiling = _FIRST_PAUSE
        self._warned = False

    def pause(self, error: errors.Error, seconds_left: float, *, patient: bool) -> float:
        """Returns the seconds to wait before the next try, or raises if there is to be none.

        Unless `patient`, it soon gives up on an address where nothing answers, which is most often a mistake.
        """
        now = time.monotonic()
        if is_unreachable(error):
            problem = (
                f"Cannot reach a gradserve server at {self._address}. "
                f"Check that it runs there, and that both sides agree on TLS: the certificate must be trusted, "
                f"and must name this host. ({error})"
            )
        else:
            problem, self._last_reached = (
                f"The server at {self._address} is unavailable: {error}",
                now,
            )
        pause = self._ceiling * random.uniform(0.5, 1)
        self._ceiling = min(2 * self._ceiling, _LONGEST_PAUSE)
        # A try with no time left would end in DEADLINE_EXCEEDED, and hide the cause.
        if pause + _FIRST_PAUSE > seconds_left or (
            not patient and now + pause > self._last_reached + _UNREACHABLE_SECONDS
        ):
            raise errors.Unavailable(problem) from None
        if now > self._began + _QUIET_SECONDS and not self._warned:
            self._warned = True
            log.warning("%s Still trying.", problem)
        return pause
