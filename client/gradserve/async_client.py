"""The asyncio client."""

import asyncio
import functools
import weakref
from collections.abc import AsyncGenerator
from typing import Any, Self, Unpack

import grpc

from gradserve import messages, requests
from gradserve.async_stream import AsyncStream, Source
from gradserve.endpoint import DEFAULT_ADDRESS, DEFAULT_TIMEOUT, Endpoint, Methods, seconds_until
from gradserve.options import OptionKeywords, refuse_labels_as_target
from gradserve.resend_buffer import Ledger
from gradserve.results import ModelInfo, Result, with_sample
from gradserve.retries import Backoff, own_error
from gradserve.samples import Batch, Sample, batch_entries, sample_entries, with_samples
from gradserve.v1 import explain_pb2 as pb


class AsyncClient:
    """`Client` for asyncio, with the same arguments. It belongs to the event loop that first calls it."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        token: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        self._endpoint = Endpoint(address, token, credentials, timeout)
        self._streams: weakref.WeakSet[Any] = weakref.WeakSet()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._endpoint.closed = True
        for call in list(self._streams):  # Older gRPC leaves them running.
            call.cancel()
        await self._methods.channel.close()

    async def explain(
        self,
        model: str,
        sample: Sample,
        *,
        version: int = 0,
        timeout: float | None = None,
        **options: Unpack[OptionKeywords],
    ) -> Result:
        """As `Client.explain`."""
        request = requests.serialise(
            requests.header(model, version, 1, options), sample_entries(sample)
        )
        return with_sample(
            messages.read_results(await self._call(self._methods.explain, request, timeout))[0],
            sample,
        )

    async def explain_batch(
        self,
        model: str,
        batch: Batch,
        *,
        version: int = 0,
        timeout: float | None = None,
        **options: Unpack[OptionKeywords],
    ) -> list[Result]:
        """As `Client.explain_batch`."""
        refuse_labels_as_target(options)
        entries, count = batch_entries(batch)
        request = requests.serialise(requests.header(model, version, count, options), entries)
        return with_samples(
            messages.read_results(await self._call(self._methods.explain, request, timeout)),
            batch,
            entries,
        )

    def explain_stream(
        self,
        model: str,
        samples: Source,
        *,
        version: int = 0,
        timeout: float | None = None,
        **options: Unpack[OptionKeywords],
    ) -> AsyncGenerator[Result, None]:
        """As `Client.explain_stream`, for `async for`.

        An async iterable, a list, a tuple or an array is read on the event loop. Any other iterable may block, so it
        is read on a thread.
        """
        ledger = Ledger(self._endpoint, requests.header(model, version, 1, options), timeout)
        return AsyncStream(self._open_stream, ledger, samples).results()

    async def list_models(self, *, timeout: float | None = None) -> list[ModelInfo]:
        reply = await self._call(self._methods.list_models, b"", timeout)
        return [messages.read_model_info(info) for info in reply.models]

    async def get_model(
        self, model: str = "", *, version: int = 0, timeout: float | None = None
    ) -> ModelInfo:
        request = pb.GetModelRequest(model=model, version=version).SerializeToString()
        return messages.read_model_info(
            (await self._call(self._methods.get_model, request, timeout)).model
        )

    @functools.cached_property
    def _methods(self) -> Methods:
        """Made on first use, since a channel binds to the running loop and the client may be older than that."""
        return self._endpoint.connect(grpc.aio)

    def _open_stream(self, seconds: float | None) -> Any:
        self._streams.add(
            call := self._methods.explain_stream(timeout=seconds, metadata=self._endpoint.metadata)
        )
        return call

    async def _call(self, method: Any, request: bytes, timeout: float | None) -> Any:
        endpoint, backoff = self._endpoint, None
        deadline = endpoint.deadline(timeout)
        while True:
            try:
                return await method(
                    request, timeout=seconds_until(deadline), metadata=endpoint.metadata
                )
            except grpc.RpcError as failure:
                backoff = backoff or Backoff(endpoint.address)
                await asyncio.sleep(
                    endpoint.after_failure(own_error(failure), backoff, deadline, timeout)
                )
