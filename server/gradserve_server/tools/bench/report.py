"""What `gradserve bench` prints without `--json`."""

from collections.abc import Mapping
from typing import Any


def as_text(report: Mapping[str, Any]) -> str:
    load, server = report["load"], report["server"]
    pace = f"{load['rate']:g} a second" if load["rate"] else "closed loop"
    lines = {
        "Model": f"{report['model']}, {report['engine']} on {report['device']}",
        "Input": ", ".join(f"{name!r} {shape}" for name, shape in report["inputs"].items()),
        "Load": f"{'streamed' if load['stream'] else 'unary'}, {pace}, callers: {load['callers']}",
        "Answered": f"{report['answered']} in {report['seconds']:.1f} s, {report['per_second']:.1f} a second",
    }
    if report["answered"]:
        lines["Latency"] = ", ".join(
            f"{name} {report[f'{name}_ms']:.2f} ms" for name in ("p50", "p99", "max")
        )
    lines["Errors"] = (
        ", ".join(f"{count} {code}" for code, count in report["errors"].items()) or "none"
    )
    if report["unsent"]:
        lines["Unsent"] = (
            f"{report['unsent']} were due, but every caller was busy. The rate was not reached."
        )
    lines["Client"] = f"{report['client_cpus']:.2f} CPUs"
    if "unavailable" in server:
        lines["Server"] = f"No stage split. {server['unavailable']}"
    else:
        stages = ", ".join(f"{stage} {ms:.2f} ms" for stage, ms in server["stage_ms"].items())
        lines["Server"] = (
            f"{stages} (means of {server['answered']}), mean batch {server['mean_batch']:.1f}"
        )
    return "\n".join(f"{title:9}{text}" for title, text in lines.items())
