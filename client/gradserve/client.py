"""The blocking client."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Self, Unpack

import grpc

from gradserve import errors, messages
from gradserve.options import OptionKeywords, Options
from gradserve.results import ModelInfo, Result
from gradserve.samples import Batch, Entry, Sample, batch_entries, sample_entries
from gradserve.v1 import explain_pb2 as pb
from gradserve.v1.explain_pb2_grpc import ExplainServiceStub

DEFAULT_ADDRESS = "127.0.0.1:50051"


class Client:
    """A connection to a gradserve server. One client may be shared between threads.

    `credentials`, from `grpc.ssl_channel_credentials`, turn TLS on. `token` is sent with every call.
    `timeout` is in seconds. `version` 0 is the version in service. Failures raise `gradserve.Error`.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        token: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
    ) -> None:
        options = [("grpc.max_receive_message_length", -1)]
        if credentials:
            self._channel = grpc.secure_channel(address, credentials, options)
        else:
            self._channel = grpc.insecure_channel(address, options)
        self._metadata = (("authorization", f"Bearer {token.strip()}"),) if token else ()
        self._stub = ExplainServiceStub(self._channel)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def explain(
        self,
        model: str,
        sample: Sample,
        *,
        version: int = 0,
        timeout: float | None = None,
        **options: Unpack[OptionKeywords],
    ) -> Result:
        """Explains an array, a dict of named arrays, or an image file's bytes."""
        return self._call(model, version, sample_entries(sample), 1, Options(**options), timeout)[0]

    def explain_batch(
        self,
        model: str,
        batch: Batch,
        *,
        version: int = 0,
        timeout: float | None = None,
        **options: Unpack[OptionKeywords],
    ) -> list[Result]:
        """Explains, in one call, an array with a leading batch axis, a list of samples, or a dict of these."""
        return self._call(model, version, *batch_entries(batch), Options(**options), timeout)

    def explain_stream(
        self,
        model: str,
        samples: Iterable[Sample],
        *,
        version: int = 0,
        timeout: float | None = None,
        **options: Unpack[OptionKeywords],
    ) -> Iterator[Result]:
        """Yields one result per sample, in order. A sample that fails yields a result with `error` set.

        `samples` is read on another thread, as fast as the server takes them. `timeout` covers the whole stream.
        """
        chosen = Options(**options)
        local_errors: deque[errors.Error | None] = deque()
        source_failure: list[Exception] = []

        def requests() -> Iterator[pb.ExplainStreamRequest]:
            try:
                for sample in samples:
                    message = pb.ExplainStreamRequest()
                    try:
                        messages.write_request(message.request, model, version, sample_entries(sample), 1, chosen)
                        local_errors.append(None)
                    except errors.Error as error:
                        message.Clear()  # Sent empty, so that its reply holds its place in the order.
                        local_errors.append(error)
                    yield message
            except Exception as error:  # gRPC would swallow it and cancel the answers still to come.
                source_failure.append(error)

        replies = self._stub.ExplainStream(requests(), timeout=timeout, metadata=self._metadata)
        try:
            with _own_errors():
                for reply in replies:
                    if local_error := local_errors.popleft():
                        yield Result(request_id=reply.request_id, error=local_error)
                    else:
                        yield messages.read_stream_result(reply)
        finally:
            replies.cancel()
        if source_failure:
            raise source_failure[0]

    def list_models(self, *, timeout: float | None = None) -> list[ModelInfo]:
        with _own_errors():
            reply = self._stub.ListModels(pb.ListModelsRequest(), timeout=timeout, metadata=self._metadata)
        return [messages.read_model_info(info) for info in reply.models]

    def get_model(self, model: str, *, version: int = 0, timeout: float | None = None) -> ModelInfo:
        with _own_errors():
            reply = self._stub.GetModel(
                pb.GetModelRequest(model=model, version=version), timeout=timeout, metadata=self._metadata
            )
        return messages.read_model_info(reply.model)

    def _call(
        self, model: str, version: int, entries: list[Entry], count: int, options: Options, timeout: float | None
    ) -> list[Result]:
        request = pb.ExplainRequest()
        messages.write_request(request, model, version, entries, count, options)
        with _own_errors():
            return messages.read_results(self._stub.Explain(request, timeout=timeout, metadata=self._metadata))


@contextmanager
def _own_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise errors.from_status(error.code(), error.details() or "") from None
