"""The four calls of ExplainService."""

import asyncio
import functools
import time
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

import grpc

from gradserve import Error, ResourceExhausted
from gradserve.v1 import explain_pb2 as pb
from gradserve_server import metrics
from gradserve_server.errors import Refusal
from gradserve_server.serving.pipeline import Call
from gradserve_server.serving.registry import Registry
from gradserve_server.settings import Limits
from gradserve_server.transport.grpc import messages
from gradserve_server.transport.grpc.aborting import Context, abort

NAME = pb.DESCRIPTOR.services_by_name["ExplainService"].full_name
# A stream is not read while two batches of it, or this much, are unanswered. That slows its sender.
_WINDOW_BYTES = 32 * 2**20
_CLOCK_SKEW_SECONDS = 0.01


class Service:
    """Answers gRPC's calls from the models in a registry."""

    def __init__(self, registry: Registry, limits: Limits) -> None:
        self._registry = registry
        self._limits = limits
        self._stream_readers: set[asyncio.Task[None]] = set()
        self._unary_calls: set[asyncio.Task[Any]] = set()

    def handlers(self) -> dict[str, "grpc.RpcMethodHandler[Any, Any]"]:
        """Calls parse for themselves, since gRPC would end a stream at a message that it cannot."""
        return {
            "Explain": grpc.unary_unary_rpc_method_handler(self._explain),
            "ExplainStream": grpc.stream_stream_rpc_method_handler(self._explain_stream),
            "ListModels": grpc.unary_unary_rpc_method_handler(self._list_models),
            "GetModel": grpc.unary_unary_rpc_method_handler(self._get_model),
        }

    async def drain(self) -> None:
        """Returns when all that was accepted is answered. Streams then end with UNAVAILABLE."""
        for reader in self._stream_readers:
            reader.cancel()
        while self._unary_calls or self._stream_readers:
            await asyncio.sleep(0.01)

    async def _explain(self, content: bytes, context: Context) -> bytes | None:
        call = Call(self._registry, "Explain", streamed=False)
        task = asyncio.current_task()
        if task:  # It ends only when the reply has been sent.
            self._unary_calls.add(task)
            task.add_done_callback(self._unary_calls.discard)
        try:
            parse = functools.partial(messages.read_unary, content)
            await call.start(parse, context.time_remaining())
            reply = await call.finish(messages.write_unary)
        except asyncio.CancelledError:
            call.abandon(_why_cancelled(context))
            raise
        if call.error:
            await abort(context, call.error)
        return reply

    async def _explain_stream(self, requests: AsyncIterator[bytes], context: Context) -> None:
        await self._refuse_past_the_limit(context)
        window = _Window()
        reader = asyncio.create_task(self._read_stream(context, window))
        self._stream_readers.add(reader)
        reader.add_done_callback(lambda _: window.close())
        if self._registry.draining:
            reader.cancel()
        try:
            while await _write_reply(context, window):
                pass
        finally:
            self._stream_readers.discard(reader)
            reader.cancel()
            for call in window.calls:
                call.abandon(_why_cancelled(context))
        if reader.cancelled():
            message = "The server is shutting down. Send again what is unanswered."
            await abort(context, Refusal("draining", message))
        reader.result()

    async def _refuse_past_the_limit(self, context: Context) -> None:
        limit = self._limits.streams
        if len(self._stream_readers) < limit:
            return
        error = ResourceExhausted(f"{limit} streams are open, the limit (limits.streams).")
        metrics.count_refusal("ExplainStream", error.code.name, "too_large")
        await abort(context, error)

    async def _read_stream(self, context: Context, window: "_Window") -> None:
        while await self._read_message(context, window):
            pass

    async def _read_message(self, context: Context, window: "_Window") -> bool:
        """Starts one call. False at the stream's end.

        It is a function of its own, so that an idle stream holds no message and no model.
        """
        content = await context.read()
        if content is grpc.aio.EOF:
            return False
        call = Call(self._registry, "ExplainStream", streamed=True)
        try:
            await call.start(functools.partial(messages.read_streamed, content))
        except asyncio.CancelledError:
            call.abandon("UNAVAILABLE" if self._registry.draining else _why_cancelled(context))
            raise
        del content
        await window.add(call)
        return True

    async def _list_models(self, content: bytes, context: Context) -> bytes:
        started = time.perf_counter()
        models = [messages.model_info(model.info) for model in self._registry.ready]
        metrics.count_call("", "ListModels", "OK", started)
        return pb.ListModelsResponse(models=models).SerializeToString()

    async def _get_model(self, content: bytes, context: Context) -> bytes:
        started = time.perf_counter()
        name = metrics.UNKNOWN_MODEL
        try:
            request = messages.parse(pb.GetModelRequest, content)
            name = self._registry.known_name(request.model)
            info = self._registry.find(name, request.version).model.info
        except Error as error:
            metrics.count_call(name, "GetModel", error.code.name, started)
            await abort(context, error)
        metrics.count_call(name, "GetModel", "OK", started)
        return pb.GetModelResponse(model=messages.model_info(info)).SerializeToString()


class _Window:
    """A stream's unanswered calls, in order, between its one reader and its one writer."""

    def __init__(self) -> None:
        self.calls: deque[Call] = deque()
        self._bytes = 0
        self._closed = False
        self._added = asyncio.Event()
        self._removed = asyncio.Event()

    async def add(self, call: Call) -> None:
        """Returns when there is room for another."""
        self.calls.append(call)
        self._bytes += call.held_bytes
        self._added.set()
        while len(self.calls) > 2 * call.width or self._bytes >= _WINDOW_BYTES:
            self._removed.clear()
            await self._removed.wait()

    async def oldest(self) -> Call | None:
        """None once the window is closed and empty."""
        while not (self.calls or self._closed):
            self._added.clear()
            await self._added.wait()
        return self.calls[0] if self.calls else None

    def remove_oldest(self) -> None:
        self._bytes -= self.calls.popleft().held_bytes
        self._removed.set()

    def close(self) -> None:
        self._closed = True
        self._added.set()


async def _write_reply(context: Context, window: _Window) -> bool:
    """Answers the oldest call. False at the stream's end."""
    call = await window.oldest()
    if call is None:
        return False
    reply = await call.finish(messages.write_streamed)
    if call.error:
        reply = messages.write_streamed_failure(call.request_id, call.error)
    await context.write(reply)
    window.remove_oldest()
    return True


def _why_cancelled(context: Context) -> str:
    """The status code that the caller saw. Its clock fires a little before ours."""
    remaining = context.time_remaining()
    if remaining is not None and remaining < _CLOCK_SKEW_SECONDS:
        return "DEADLINE_EXCEEDED"
    return "CANCELLED"
