"""Drives a ledger over blocking gRPC calls."""

import threading
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import grpc

from gradserve import errors, retries
from gradserve.endpoint import Methods, seconds_until
from gradserve.resend_buffer import Ledger, result_of
from gradserve.results import Result
from gradserve.samples import Sample


class Stream:
    """The source is read by gRPC's own sending thread, and replies by the caller's, so no sample changes threads."""

    def __init__(
        self, methods: Methods, metadata: Any, ledger: Ledger, samples: Iterable[Sample]
    ) -> None:
        self._methods, self._metadata, self._ledger = methods, metadata, ledger
        self._source = iter(samples)
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._reading = False
        self._attempt = 0

    def results(self) -> Generator[Result, None, None]:
        ledger = self._ledger
        try:
            while True:
                error = yield from self._one_call()
                with self._lock:
                    if ledger.settled:
                        break
                    pause = ledger.after_failure(error)
                self._methods.block(pause, error)
        finally:
            self._dismiss_sender()
        if ledger.source_failure:
            raise ledger.source_failure

    def _one_call(self) -> Generator[Result, None, errors.Error | None]:
        ledger, over = self._ledger, threading.Event()
        self._dismiss_sender()
        try:
            call = self._methods.explain_stream(
                self._requests(self._attempt), seconds_until(ledger.deadline), self._metadata
            )
        except ValueError as error:  # The channel is closed.
            return errors.Error(str(error))
        try:
            threading.Thread(target=self._cancel_if_silent, args=(call, over), daemon=True).start()
            for reply in call:
                with self._lock:
                    pending = ledger.answer(reply)
                    if ledger.can_send or not ledger.full:
                        self._changed.notify_all()
                yield result_of(pending, reply)
                ledger.listen()
        except grpc.RpcError as error:
            return retries.own_error(error)
        except errors.Unavailable as error:
            return error
        finally:
            over.set()
            call.cancel()
        return None

    def _dismiss_sender(self) -> None:
        with self._lock:
            self._attempt += 1
            self._ledger.rewind()
            self._changed.notify_all()

    def _requests(self, attempt: int) -> Iterator[bytes]:
        """An earlier call's thread may still be blocked in the source. What it reads is not lost."""
        ledger = self._ledger
        while True:
            with self._lock:
                if attempt != self._attempt or ledger.all_sent:
                    return
                if ledger.can_send:
                    content = ledger.take()
                elif self._reading or not ledger.wants_more:
                    self._changed.wait()
                    continue
                else:
                    content, self._reading = None, True
            if content is None:
                self._read()
            else:
                yield content

    def _read(self) -> None:
        pending, failure = None, None
        try:
            pending = self._ledger.prepare(next(self._source))
        except StopIteration:
            pass
        except (
            BaseException
        ) as error:  # gRPC would swallow it and cancel the answers still to come.
            failure = error
        with self._lock:
            if pending:
                self._ledger.add(pending)
            else:
                self._ledger.end(failure)
            self._reading = False
            self._changed.notify_all()

    def _cancel_if_silent(self, call: Any, over: threading.Event) -> None:
        while (left := self._ledger.patience_left()) > 0:
            if over.wait(min(left, threading.TIMEOUT_MAX / 2)):
                return
        call.cancel()
