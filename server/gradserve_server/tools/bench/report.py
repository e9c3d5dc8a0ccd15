"""What `gradserve bench` prints without `--json`."""

from collections.abc import Mapping
from typing import Any


def as_text(report: Mapping[str, Any]) -> str:
    """The object that `--json` prints, as a titled line for each topic."""
    inputs = [f"{name!r} {shape}" for name, shape in report["inputs"].items()]
    errors = [f"{count} {code}" for code, count in report["errors"].items()]
    lines = {
        "Model": f"{report['model']}, {report['engine']} on {report['device']}",
        "Input": ", ".join(inputs),
        "Load": _describe_load(report["load"]),
        "Answered": (
            f"{report['answered']} in {report['seconds']:.1f} s, "
            f"{report['per_second']:.1f} a second"
        ),
    }
    if report["answered"]:
        latencies = {name: report[f"{name}_ms"] for name in ("p50", "p99", "max")}
        lines["Latency"] = _describe_times(latencies)
    lines["Errors"] = ", ".join(errors) or "none"
    if report["unsent"]:
        lines["Unsent"] = (
            f"{report['unsent']} were due, but every caller was busy. The rate was not reached."
        )
    lines["Client"] = f"{report['client_cpus']:.2f} CPUs"
    lines["Server"] = _describe_server(report["server"])
    return "\n".join(f"{title:9}{text}" for title, text in lines.items())


def _describe_load(load: Mapping[str, Any]) -> str:
    kind = "streamed" if load["stream"] else "unary"
    pace = "closed loop"
    if load["rate"]:
        pace = f"{load['rate']:g} a second"
    return f"{kind}, {pace}, callers: {load['callers']}"


def _describe_server(server: Mapping[str, Any]) -> str:
    if "unavailable" in server:
        return f"No stage split. {server['unavailable']}"
    stages = _describe_times(server["stage_ms"])
    return f"{stages} (means of {server['answered']}), mean batch {server['mean_batch']:.1f}"


def _describe_times(milliseconds: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.2f} ms" for name, value in milliseconds.items())
