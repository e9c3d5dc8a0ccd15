"""Reads from a server's metrics where its time went."""

import http.client
import urllib.request
from collections import Counter
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from gradserve_server.errors import cause

_STAGES = "gradserve_stage_duration_seconds"
_BATCHES = "gradserve_batch_size"


class StageSplit:
    """The server's mean time in each stage, as the difference of two readings of its metrics."""

    def __init__(self, url: str | None, model: str) -> None:
        self._url, self._model = url, model
        self._problem = "" if url else "Give --metrics with this server's metrics address."
        self._before = self._read()

    def since_start(self) -> dict[str, Any]:
        grown = self._read() - self._before
        counts = {
            stage: count for (name, stage), count in grown.items() if name == f"{_STAGES}_count"
        }
        if self._problem or not counts:
            return {
                "unavailable": self._problem or f"{self._url} counted no answer from this model."
            }
        return {
            "answered": int(max(counts.values())),
            "stage_ms": {
                stage: 1000 * grown[f"{_STAGES}_sum", stage] / count
                for stage, count in counts.items()
            },
            "mean_batch": grown[f"{_BATCHES}_sum", ""] / max(grown[f"{_BATCHES}_count", ""], 1),
        }

    def _read(self) -> Counter[tuple[str, str]]:
        totals: dict[tuple[str, str], Any] = {}
        if self._url and not self._problem:
            try:
                with urllib.request.urlopen(self._url, timeout=5) as page:
                    families = list(text_string_to_metric_families(page.read().decode()))
            except (OSError, ValueError, http.client.HTTPException) as error:
                self._problem = f"Cannot read {self._url}: {cause(error)}"
            else:
                ours = [
                    one
                    for family in families
                    for one in family.samples
                    if one.labels.get("model") == self._model
                ]
                totals = {(one.name, one.labels.get("stage", "")): one.value for one in ours}
        return Counter(totals)
