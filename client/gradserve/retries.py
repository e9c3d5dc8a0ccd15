"""Decides whether to try again, and when. It does no I/O, so that both clients share it."""

import logging
import random
import time

from grpc import StatusCode

from gradserve import errors, grpc_failures

# A server that stops cancels the calls that it had not yet begun.
RETRIED = frozenset({StatusCode.UNAVAILABLE, StatusCode.CANCELLED})
_UNREACHABLE_SECONDS = 3
_QUIET_SECONDS = 5
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0

log = logging.getLogger("gradserve")


class Backoff:
    """The growing pauses in one run of failures, from the first failure to the next success."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._began = time.monotonic()
        self._last_reached = self._began
        self._ceiling = _FIRST_PAUSE
        self._warned = False

    def pause(self, error: errors.Error, seconds_left: float, *, patient: bool) -> float:
        """Returns the seconds to wait before the next try, or raises if there is to be none.

        Unless `patient`, it soon gives up on an address where nothing answers, which is most often
        a mistake.
        """
        now = time.monotonic()
        if grpc_failures.is_unreachable(error):
            problem = (
                f"Cannot reach a gradserve server at {self._address}. "
                "Check that it runs there, and that both sides agree on TLS: "
                f"the certificate must be trusted, and must name this host. ({error})"
            )
        else:
            problem = f"The server at {self._address} is unavailable: {error}"
            self._last_reached = now

        pause = self._ceiling * random.uniform(0.5, 1)
        self._ceiling = min(2 * self._ceiling, _LONGEST_PAUSE)

        # A try with no time left would end in DEADLINE_EXCEEDED, and hide the cause.
        out_of_time = pause + _FIRST_PAUSE > seconds_left
        long_unreachable = now + pause > self._last_reached + _UNREACHABLE_SECONDS
        if out_of_time or (long_unreachable and not patient):
            raise errors.Unavailable(problem) from None

        if now > self._began + _QUIET_SECONDS and not self._warned:
            self._warned = True
            log.warning("%s Still trying.", problem)
        return pause
