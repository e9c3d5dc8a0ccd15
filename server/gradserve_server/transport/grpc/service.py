"""The four calls of ExplainService."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc import StatusCode

from gradserve import Error
from gradserve.v1 import explain_pb2 as pb
from gradserve_server import metrics
from gradserve_server.serving.pipeline import Exchange
from gradserve_server.serving.registry import Registry
from gradserve_server.settings import Limits
from gradserve_server.transport.grpc import messages

NAME = pb.DESCRIPTOR.services_by_name["ExplainService"].full_name
# A stream is not read while two batches of it, or this much, are unanswered. That slows a fast sender.
_WINDOW_BYTES = 32 * 2**20

Context = grpc.aio.ServicerContext[Any, Any]


class Service:
    def __init__(self, registry: Registry, limits: Limits) -> None:
        self._registry, self._limits = registry, limits
        self._stream_readers: set[asyncio.Task[None]] = set()
        self._unary_calls: set[asyncio.Task[Any]] = set()

    def handlers(self) -> dict[str, "grpc.RpcMethodHandler[Any, Any]"]:
        """Calls parse for themselves: gRPC would end a stream at a message it cannot parse."""
        return {
            "Explain": grpc.unary_unary_rpc_method_handler(self._explain),
            "ExplainStream": grpc.stream_stream_rpc_method_handler(self._explain_stream),
            "ListModels": grpc.unary_unary_rpc_method_handler(
                self._list_models, None, pb.ListModelsResponse.SerializeToString
            ),
            "GetModel": grpc.unary_unary_rpc_method_handler(
                self._get_model, None, pb.GetModelResponse.SerializeToString
            ),
        }

    async def drain(self) -> None:
        """Returns when all that was accepted is answered. Streams then end with UNAVAILABLE."""
        for reader in self._stream_readers:
            reader.cancel()
        while self._unary_calls or self._stream_readers:
            await asyncio.sleep(0.01)

    async def _explain(self, content: bytes, context: Context) -> bytes:
        exchange = Exchange(self._registry, streamed=False)
        if call := asyncio.current_task():  # It ends only when the reply has been sent.
            self._unary_calls.add(call)
            call.add_done_callback(self._unary_calls.discard)
        try:
            await exchange.start(content, context.time_remaining())
            reply = await exchange.finish()
        except asyncio.CancelledError:
            exchange.abandon(_why_cancelled(context))
            raise
        if exchange.code != StatusCode.OK:
            # With `set_code`, an empty message would go out too, and gRPC never retries a call that got one.
            await context.abort(exchange.code, exchange.message)
        return reply

    async def _explain_stream(self, requests: AsyncIterator[bytes], context: Context) -> None:
        if len(self._stream_readers) >= (limit := self._limits.streams):
            metrics.REFUSALS.labels(metrics.UNKNOWN_MODEL, "too_large").inc()
            metrics.count_call(
                metrics.UNKNOWN_MODEL, "ExplainStream", "RESOURCE_EXHAUSTED", time.perf_counter()
            )
            await context.abort(
                StatusCode.RESOURCE_EXHAUSTED,
                f"{limit} streams are open, the limit (limits.streams).",
            )
        window = _Window()
        reader = asyncio.create_task(self._read_stream(context, window))
        self._stream_readers.add(reader)
        reader.add_done_callback(lambda _: window.close())
        if self._registry.draining:
            reader.cancel()
        try:
            while exchange := await window.oldest():
                await context.write(await exchange.finish())
                window.remove_oldest()
                del exchange  # Or an idle stream would keep its last model in memory.
        finally:
            self._stream_readers.discard(reader)
            reader.cancel()
            for exchange in window.exchanges:
                exchange.abandon(_why_cancelled(context))
        if reader.cancelled():
            await context.abort(
                StatusCode.UNAVAILABLE,
                "The server is shutting down. Send again what is unanswered.",
            )
        reader.result()

    async def _read_stream(self, context: Context, window: "_Window") -> None:
        while await self._read_message(context, window):
            pass

    async def _read_message(self, context: Context, window: "_Window") -> bool:
        """A function of its own, so that an idle stream holds neither its last message nor that one's model."""
        if (content := await context.read()) is grpc.aio.EOF:
            return False
        exchange = Exchange(self._registry, streamed=True)
        try:
            await exchange.start(content)
        except asyncio.CancelledError:
            exchange.abandon(
                StatusCode.UNAVAILABLE if self._registry.draining else _why_cancelled(context)
            )
            raise
        del content
        await window.add(exchange)
        return True

    async def _list_models(self, content: bytes, context: Context) -> pb.ListModelsResponse:
        started = time.perf_counter()
        reply = pb.ListModelsResponse(
            models=[messages.model_info(model.info) for model in self._registry.ready]
        )
        metrics.count_call("", "ListModels", "OK", started)
        return reply

    async def _get_model(self, content: bytes, context: Context) -> pb.GetModelResponse:
        started, name = time.perf_counter(), metrics.UNKNOWN_MODEL
        try:
            request = messages.parse(pb.GetModelRequest, content)
            name = self._registry.known_name(request.model)
            info = self._registry.find(name, request.version).model.info
        except Error as error:
            metrics.count_call(name, "GetModel", error.code.name, started)
            await context.abort(error.code, str(error))
        metrics.count_call(name, "GetModel", "OK", started)
        return pb.GetModelResponse(model=messages.model_info(info))


class _Window:
    """A stream's unanswered requests, in order, between its one reader and its one writer."""

    def __init__(self) -> None:
        self.exchanges: deque[Exchange] = deque()
        self._bytes = 0
        self._closed = False
        self._added, self._removed = asyncio.Event(), asyncio.Event()

    async def add(self, exchange: Exchange) -> None:
        """Returns when there is room for another."""
        self.exchanges.append(exchange)
        self._bytes += exchange.held_bytes
        self._added.set()
        while len(self.exchanges) > 2 * exchange.width or self._bytes >= _WINDOW_BYTES:
            self._removed.clear()
            await self._removed.wait()

    async def oldest(self) -> Exchange | None:
        """None once the window is closed and empty."""
        while not (self.exchanges or self._closed):
            self._added.clear()
            await self._added.wait()
        return self.exchanges[0] if self.exchanges else None

    def remove_oldest(self) -> None:
        self._bytes -= self.exchanges.popleft().held_bytes
        self._removed.set()

    def close(self) -> None:
        self._closed = True
        self._added.set()


def _why_cancelled(context: Context) -> StatusCode:
    # The caller's clock fires a little before ours.
    remaining = context.time_remaining()
    return (
        StatusCode.DEADLINE_EXCEEDED
        if remaining is not None and remaining < 0.01
        else StatusCode.CANCELLED
    )
