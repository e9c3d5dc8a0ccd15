"""Failures, each carrying its gRPC status code."""

from grpc import StatusCode


class Error(Exception):
    """The base of every gradserve failure."""

    code = StatusCode.UNKNOWN


class InvalidArgument(Error):
    """An input or an option is wrong."""

    code = StatusCode.INVALID_ARGUMENT


class NotFound(Error):
    """The server has no such model or version."""

    code = StatusCode.NOT_FOUND


class ResourceExhausted(Error):
    """The request is past a limit. Sending it again will not help."""

    code = StatusCode.RESOURCE_EXHAUSTED


class Unavailable(Error):
    """The server is unreachable, overloaded, loading or draining. Try again."""

    code = StatusCode.UNAVAILABLE


class Unauthenticated(Error):
    """The server wants a token, and got none or a wrong one."""

    code = StatusCode.UNAUTHENTICATED


class DeadlineExceeded(Error):
    """No answer came within the timeout."""

    code = StatusCode.DEADLINE_EXCEEDED


class Internal(Error):
    """The server is at fault. Its log has the details, under the request id."""

    code = StatusCode.INTERNAL


_BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}


def from_status(code: StatusCode, message: str) -> Error:
    error = _BY_CODE.get(code, Error)(message)
    error.code = code
    return error
