"""The gradserve server. `Explainer` is its core without a socket."""

from typing import TYPE_CHECKING, Any

from gradserve_server.errors import LoadError

if TYPE_CHECKING:
    from gradserve_server.explainer import Explainer

__all__ = ["Explainer", "LoadError"]


def __getattr__(name: str) -> Any:
    # Imported on demand: it brings in TensorFlow, which `gradserve --help` should not wait for.
    if name == "Explainer":
        from gradserve_server.explainer import Explainer

        return Explainer
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
