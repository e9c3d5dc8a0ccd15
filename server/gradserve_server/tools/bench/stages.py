"""Reads from a server's metrics where its time went."""

import http.client
import urllib.request
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from gradserve_server.errors import cause

_STAGES = "gradserve_stage_duration_seconds"
_BATCHES = "gradserve_batch_size"
_TIMEOUT_SECONDS = 5
_NO_STAGE = ""

_Totals = dict[tuple[str, str], float]
"""One model's metrics, by name and stage."""


class StageSplit:
    """The server's mean time in each stage, as the difference of two readings of its metrics."""

    def __init__(self, url: str | None, model: str) -> None:
        self._url = url
        self._model = model
        self._problem = ""
        if not url:
            self._problem = "Give --metrics with this server's metrics address."
        self._before = self._read()

    def since_start(self) -> dict[str, Any]:
        """The means since this was made, or under "unavailable" the reason that there are none."""
        increases = _increases(self._before, self._read())
        if self._problem:
            return {"unavailable": self._problem}

        counts = []
        stage_ms = {}
        for (name, stage), count in increases.items():
            if name == f"{_STAGES}_count":
                seconds = increases.get((f"{_STAGES}_sum", stage), 0)
                stage_ms[stage] = 1000 * seconds / count
                counts.append(count)
        if not counts:
            return {"unavailable": f"{self._url} counted no answer from this model."}

        samples = increases.get((f"{_BATCHES}_sum", _NO_STAGE), 0)
        batches = increases.get((f"{_BATCHES}_count", _NO_STAGE), 1)
        return {
            "answered": int(max(counts)),
            "stage_ms": stage_ms,
            "mean_batch": samples / batches,
        }

    def _read(self) -> _Totals:
        """The totals now. After a failure, which is kept in `_problem`, there are none."""
        if not self._url or self._problem:
            return {}
        try:
            with urllib.request.urlopen(self._url, timeout=_TIMEOUT_SECONDS) as page:
                text = page.read().decode()
            families = list(text_string_to_metric_families(text))
        except (OSError, ValueError, http.client.HTTPException) as error:
            self._problem = f"Cannot read {self._url}: {cause(error)}"
            return {}
        totals: _Totals = {}
        for family in families:
            for sample in family.samples:
                if sample.labels.get("model") == self._model:
                    stage = sample.labels.get("stage", _NO_STAGE)
                    totals[sample.name, stage] = sample.value
        return totals


def _increases(before: _Totals, after: _Totals) -> _Totals:
    """How much each total grew. Those that did not grow are left out."""
    increases = {}
    for key, total in after.items():
        increase = total - before.get(key, 0)
        if increase > 0:
            increases[key] = increase
    return increases
