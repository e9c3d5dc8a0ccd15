"""What both clients know of their server: how to connect to it, and how long to keep trying."""

import contextlib
import math
import time
from typing import Any, NamedTuple

import grpc

from gradserve import errors, retries
from gradserve.v1 import explain_pb2 as pb

DEFAULT_ADDRESS = "127.0.0.1:50051"
DEFAULT_TIMEOUT = 300.0
"""Long enough for a server to restart, or for the largest batch on a model that takes 250 ms a sample."""

_SERVICE = pb.DESCRIPTOR.services_by_name["ExplainService"].full_name
_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.lb_policy_name", "round_robin"),
    # gRPC's own pauses grow to two minutes, so a server that is back would go unnoticed.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 5000),
    # Despite its name, how long one attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 5000),
    # Makes gRPC drop a connection whose data goes unacknowledged. Servers refuse pings under five minutes apart.
    ("grpc.keepalive_time_ms", 360_000),
)


class Methods(NamedTuple):
    """A channel and its calls, which take serialised requests."""

    channel: Any
    explain: Any
    explain_stream: Any
    list_models: Any
    get_model: Any

    def block(self, seconds: float, error: errors.Error | None) -> None:
        """Pauses after `error`, on a blocking channel."""
        end = time.monotonic() + seconds
        if error and retries.is_unreachable(error):
            # In older gRPC, a channel that has no call waiting looks at its sockets only every five seconds.
            with contextlib.suppress(grpc.RpcError, ValueError):
                self.channel.unary_unary("/grpc.health.v1.Health/Check")(
                    b"", seconds, wait_for_ready=True
                )
        time.sleep(max(end - time.monotonic(), 0))


class Endpoint:
    def __init__(
        self,
        address: str,
        token: str | None,
        credentials: grpc.ChannelCredentials | None,
        timeout: float | None,
    ) -> None:
        if token and not ((token := token.strip()).isascii() and token.isprintable()):
            raise errors.InvalidArgument(
                "A token is one line of ASCII. From a file of several, pass one line."
            )
        if not (timeout is None or timeout > 0):
            raise errors.InvalidArgument(
                f"timeout must be seconds above 0, or None for no limit, but got {timeout}."
            )
        self.address, self._credentials = address, credentials
        self.metadata = (("authorization", f"Bearer {token}"),) if token else None
        self.timeout = math.inf if timeout is None else timeout
        self.closed = False

    def connect(self, library: Any) -> Methods:
        """`library` is `grpc` or `grpc.aio`."""
        if self._credentials:
            channel = library.secure_channel(self.address, self._credentials, _CHANNEL_OPTIONS)
        else:
            channel = library.insecure_channel(self.address, _CHANNEL_OPTIONS)
        return Methods(
            channel,
            channel.unary_unary(f"/{_SERVICE}/Explain", None, pb.ExplainResponse.FromString),
            channel.stream_stream(
                f"/{_SERVICE}/ExplainStream", None, pb.ExplainStreamResponse.FromString
            ),
            channel.unary_unary(f"/{_SERVICE}/ListModels", None, pb.ListModelsResponse.FromString),
            channel.unary_unary(f"/{_SERVICE}/GetModel", None, pb.GetModelResponse.FromString),
        )

    def deadline(self, timeout: float | None) -> float:
        return time.monotonic() + (self.timeout if timeout is None else timeout)

    def after_failure(
        self, error: errors.Error, backoff: retries.Backoff, deadline: float, timeout: float | None
    ) -> float:
        """Returns the seconds to wait before repeating a unary call, or raises its error."""
        if self.closed or error.code not in retries.RETRIED:
            raise error from None
        return backoff.pause(error, deadline - time.monotonic(), patient=timeout is not None)


def seconds_until(deadline: float) -> float | None:
    """As gRPC takes a timeout."""
    return None if deadline == math.inf else deadline - time.monotonic()
