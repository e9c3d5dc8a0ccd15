"""Drives a ledger over asyncio gRPC calls."""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable
from typing import Any

import grpc
import numpy as np

from gradserve import errors
from gradserve.endpoint import seconds_until
from gradserve.resend_buffer import Ledger, Pending, result_of
from gradserve.results import Result
from gradserve.samples import Sample

Source = Iterable[Sample] | AsyncIterable[Sample]
_STATUS_SECONDS = 0.05


class AsyncStream:
    """The source has a task of its own, because gRPC cancels the one that feeds a call when that call ends."""

    def __init__(
        self, open_call: Callable[[float | None], Any], ledger: Ledger, samples: Source
    ) -> None:
        self._open_call, self._ledger, self._samples = open_call, ledger, samples
        self._room, self._sendable = asyncio.Event(), asyncio.Event()
        self._over = False

    async def results(self) -> AsyncGenerator[Result, None]:
        ledger = self._ledger
        reader = asyncio.create_task(self._read())
        try:
            while True:
                ledger.rewind()
                error: errors.Error | None = None
                try:
                    call = self._open_call(seconds_until(ledger.deadline))
                except grpc.aio.UsageError as closed:
                    raise errors.from_status(grpc.StatusCode.CANCELLED, str(closed)) from None
                helpers = [
                    asyncio.create_task(work(call)) for work in (self._send, self._cancel_if_silent)
                ]
                try:
                    async for reply in call:
                        pending = ledger.answer(reply)
                        if not ledger.full:
                            self._room.set()
                        if ledger.can_send:
                            self._sendable.set()
                        yield result_of(pending, reply)
                        ledger.listen()
                except grpc.RpcError:
                    error = await _why_ended(call)
                except errors.Unavailable as refusal:
                    error = refusal
                except asyncio.CancelledError:
                    if (task := asyncio.current_task()) and task.cancelling():
                        raise
                    error = errors.from_status(grpc.StatusCode.CANCELLED, "The call was cancelled.")
                finally:
                    for one in (call, *helpers):
                        one.cancel()
                if ledger.settled:
                    break
                await asyncio.sleep(ledger.after_failure(error))
        finally:
            self._over = True
            self._room.set()
            reader.cancel()
        if ledger.source_failure:
            raise ledger.source_failure

    async def _send(self, call: Any) -> None:
        ledger, sender = self._ledger, asyncio.current_task()
        # A write that fails after the call has ended would replace its status with INTERNAL.
        call.add_done_callback(lambda _: sender and sender.cancel())
        with contextlib.suppress(
            grpc.RpcError, asyncio.InvalidStateError
        ):  # The replies will say why.
            while not ledger.all_sent:
                if ledger.can_send:
                    await call.write(ledger.take())
                else:
                    self._sendable.clear()
                    await self._sendable.wait()
            await call.done_writing()

    async def _cancel_if_silent(self, call: Any) -> None:
        while (left := self._ledger.patience_left()) > 0:
            await asyncio.sleep(left)
        call.cancel()

    async def _read(self) -> None:
        samples, failure = self._samples, None
        try:
            if isinstance(samples, list | tuple | np.ndarray):
                samples = _each(samples)
            if isinstance(samples, AsyncIterable):
                async for sample in samples:
                    await self._add(self._ledger.prepare(sample))
            else:
                failure = await self._read_on_thread(samples)
        except (
            Exception,
            asyncio.CancelledError,
        ) as error:  # A source may await something that was cancelled.
            failure = error
        self._ledger.end(failure)
        self._sendable.set()

    async def _read_on_thread(self, samples: Iterable[Sample]) -> BaseException | None:
        """Any other iterable may block. The thread is a daemon, as the loop's executor would be waited for at exit."""
        loop = asyncio.get_running_loop()
        outcome: concurrent.futures.Future[BaseException | None] = concurrent.futures.Future()
        outcome.set_running_or_notify_cancel()

        def read() -> None:
            failure = None
            try:
                for sample in samples:
                    pending = self._ledger.prepare(sample)
                    if not self._over:
                        asyncio.run_coroutine_threadsafe(self._add(pending), loop).result()
                    if self._over:
                        break
            except BaseException as error:
                failure = error
            outcome.set_result(failure)

        threading.Thread(target=read, daemon=True).start()
        return await asyncio.wrap_future(outcome)

    async def _add(self, pending: Pending) -> None:
        self._ledger.add(pending)
        self._sendable.set()
        await asyncio.sleep(0)  # A source that never waits would hold up the loop.
        while self._ledger.full and not self._over:
            self._room.clear()
            await self._room.wait()


async def _why_ended(call: Any) -> errors.Error:
    if await call.code() == grpc.StatusCode.INTERNAL:
        # When a write fails first, grpc.aio makes up this status, and the real one comes a moment later.
        await asyncio.sleep(_STATUS_SECONDS)
    return errors.from_status(await call.code(), await call.details())


async def _each(samples: Iterable[Sample]) -> AsyncIterator[Sample]:
    for sample in samples:
        yield sample
