"""The server's own failures, and the wording that its messages share."""

import difflib
import re
from collections.abc import Iterable

from grpc import StatusCode

from gradserve import Error, Unavailable

_MAX_QUOTED = 80
_MAX_CAUSE = 400


class LoadError(Error):
    """A model, its settings or the server cannot be set up."""

    code = StatusCode.FAILED_PRECONDITION


class Refusal(Unavailable):
    """A request turned away for now. `reason` labels it in the metrics."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def quote(text: str) -> str:
    """A caller's text made fit for a message: escaped, and short enough for gRPC's metadata."""
    return repr(text if len(text) <= _MAX_QUOTED else text[:_MAX_QUOTED] + "...")


def suggest(wanted: str, known: Iterable[str]) -> str:
    """A sentence listing what is known, or the closest of it if that is too much to list."""
    names = list(known)
    if len(names) <= 6 or (
        len(names) <= 12 and not difflib.get_close_matches(wanted[:_MAX_QUOTED], names)
    ):
        return f"Choose from {', '.join(map(repr, names))}." if names else "There are none."
    return f"Closest: {difflib.get_close_matches(wanted[:_MAX_QUOTED], names, n=1, cutoff=0)[0]!r}."


def cause(error: BaseException) -> str:
    """Another library's exception as one line."""
    text = str(
        getattr(
            error, "message", error.args[0] if isinstance(error, KeyError) and error.args else error
        )
    )
    # TensorFlow puts a stack trace first; Keras colours the cause and lists arguments after it.
    text = re.sub(
        r"(?s)^.*Detected at node.*?\n\n(?=\S)(?!Detected)|\x1b\[\d+m|Arguments received by.*",
        "",
        text,
    )
    text = re.sub(r"\[\[.*?\]\]|\[Op:.*?\]|\{\{.*?\}\}|File \".*", "", text)
    return " ".join(text.split())[:_MAX_CAUSE] or type(error).__name__
