"""What was found for each candidate, and the rule that picks one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gradserve.results import Array

RANDOM = "random"
_MAX_BLANK = 0.1
_MIN_CHANGE = 0.1
RULE = (
    f"A candidate passes if at most {_MAX_BLANK:.0%} of its maps are blank, its change is at least {_MIN_CHANGE}, and "
    "its gain is over its standard error. Of those within one standard error of the best gain, the first wins."
)


class Finding(NamedTuple):
    """For one sample. NaN stands for what could not be measured."""

    deletion: float
    insertion: float
    drop: float
    blank: float = math.nan
    change: float = math.nan
    milliseconds: float = math.nan


@dataclass(eq=False)
class Candidate:
    layer: str
    method: str
    findings: list[Finding] = field(default_factory=list)
    skipped: str = ""
    """Why it was not measured."""

    @property
    def summary(self) -> dict[str, float | None]:
        """Means over the samples, but the median of the times."""
        summary: dict[str, float | None] = {}
        columns = np.reshape(self.findings, (-1, len(Finding._fields))).T
        for name, column in zip((*Finding._fields, "gain"), (*columns, self.gains), strict=True):
            known = column[~np.isnan(column)]
            summary[name] = (
                float((np.median if name == "milliseconds" else np.mean)(known))
                if known.size
                else None
            )
        return summary | {
            "gain_error": _standard_error(self.gains) if len(self.findings) > 1 else None
        }

    @property
    def gains(self) -> Array:
        """A random map's gain is 0, since its reverse is as likely as itself."""
        return np.array([one.insertion - one.deletion for one in self.findings])

    @property
    def faults(self) -> list[str]:
        if self.method == RANDOM or self.skipped:
            return []
        summary = self.summary
        faults = {
            "often blank": (summary["blank"] or 0) > _MAX_BLANK,
            "ignores the head": summary["change"] is not None and summary["change"] < _MIN_CHANGE,
            "no better than random": self.gains.mean() <= _standard_error(self.gains),
        }
        return [fault for fault, found in faults.items() if found]


def recommend(candidates: Sequence[Candidate]) -> Candidate | None:
    """Applies `RULE`. Time plays no part, so that two runs agree."""
    passed = [one for one in candidates if one.method != RANDOM and not (one.skipped or one.faults)]
    if not passed:
        return None
    best = max(passed, key=lambda one: one.gains.mean())
    return next(
        one
        for one in passed
        if (behind := best.gains - one.gains).mean() <= _standard_error(behind)
    )


def _standard_error(values: Array) -> float:
    return float(values.std(ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else 0
