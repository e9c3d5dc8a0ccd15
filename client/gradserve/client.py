"""The blocking client."""

from collections.abc import Generator, Iterable
from typing import Any, Self, Unpack

import grpc

from gradserve import messages, requests
from gradserve.endpoint import DEFAULT_ADDRESS, DEFAULT_TIMEOUT, Endpoint, seconds_until
from gradserve.options import OptionKeywords, refuse_labels_as_target
from gradserve.resend_buffer import Ledger
from gradserve.results import ModelInfo, Result, with_sample
from gradserve.retries import Backoff, own_error
from gradserve.samples import Batch, Sample, batch_entries, sample_entries, with_samples
from gradserve.stream import Stream
from gradserve.v1 import explain_pb2 as pb

__all__ = ["DEFAULT_ADDRESS", "Client"]


class Client:
    """A connection to a gradserve server. One client may be shared between threads.

    `credentials`, from `grpc.ssl_channel_credentials`, turn TLS on. `token` is sent with every call. `timeout` is the
    seconds allowed to a call that names none, retries included; None is no limit. An empty `model` is the server's
    only one, and `version` 0 is the version in service. Failures raise `gradserve.Error`.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        token: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> None:
        self._endpoint = Endpoint(address, token, credentials, timeout)
        self._methods = self._endpoint.connect(grpc)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._endpoint.closed = True
        self._methods.channel.close()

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
        request = requests.serialise(
            requests.header(model, version, 1, options), sample_entries(sample)
        )
        return with_sample(
            messages.read_results(self._call(self._methods.explain, request, timeout))[0], sample
        )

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
        refuse_labels_as_target(options)
        entries, count = batch_entries(batch)
        request = requests.serialise(requests.header(model, version, count, options), entries)
        return with_samples(
            messages.read_results(self._call(self._methods.explain, request, timeout)),
            batch,
            entries,
        )

    def explain_stream(
        self,
        model: str,
        samples: Iterable[Sample],
        *,
        version: int = 0,
        timeout: float | None = None,
        **options: Unpack[OptionKeywords],
    ) -> Generator[Result, None, None]:
        """Yields one result per sample, in order. A sample that fails yields a result with `error` set.

        `samples` is read on another thread, a bounded way ahead. If the connection drops, what was unanswered is
        sent again. `timeout` covers the whole stream. Without one, the client's limits the wait for each result.
        """
        ledger = Ledger(self._endpoint, requests.header(model, version, 1, options), timeout)
        yield from Stream(self._methods, self._endpoint.metadata, ledger, samples).results()

    def list_models(self, *, timeout: float | None = None) -> list[ModelInfo]:
        return [
            messages.read_model_info(info)
            for info in self._call(self._methods.list_models, b"", timeout).models
        ]

    def get_model(
        self, model: str = "", *, version: int = 0, timeout: float | None = None
    ) -> ModelInfo:
        request = pb.GetModelRequest(model=model, version=version).SerializeToString()
        return messages.read_model_info(self._call(self._methods.get_model, request, timeout).model)

    def _call(self, method: Any, request: bytes, timeout: float | None) -> Any:
        endpoint, backoff = self._endpoint, None
        deadline = endpoint.deadline(timeout)
        while True:
            try:
                return method(request, timeout=seconds_until(deadline), metadata=endpoint.metadata)
            except grpc.RpcError as failure:
                error, backoff = own_error(failure), backoff or Backoff(endpoint.address)
                self._methods.block(
                    endpoint.after_failure(error, backoff, deadline, timeout), error
                )
