"""The measures, in NumPy. A map here has the sample's rank, with size 1 along its channels."""

from collections.abc import Callable

import numpy as np
import scipy.fft
import scipy.special
import scipy.stats

from gradserve.results import Array
from gradserve_server.cam.tasks import Scoring

STEPS = 8


def comparable_score(scoring: Scoring, score: float, target: int, logits: Array) -> float:
    """The target's probability, with or without a last activation. A quantity stays as it is."""
    if scoring.activation or not scoring.task.has_classes:
        return score
    if scoring.task.classes_compete:
        return float(scipy.special.softmax(logits.astype(np.float64))[target])
    return float(scipy.special.expit(score))


class Occlusion:
    """One sample's score as parts of the sample are hidden behind the mean of each channel."""

    def __init__(
        self, sample: Array, axes: tuple[int, ...], score: Callable[[Array], float]
    ) -> None:
        self._sample = sample
        self._score = score
        self._mean = sample.mean(axis=axes, keepdims=True, dtype=np.float64).astype(np.float32)
        self.whole = score(sample)
        """The score with nothing hidden."""
        self.hidden = self._score_showing(np.zeros(()))
        """The score with everything hidden."""

    def areas(self, heatmap: Array, tie_breaker: Array) -> tuple[float, float]:
        """The areas under the score as the hottest positions are deleted, and as they are inserted.

        See Petsiuk et al. 2018. `tie_breaker` orders the positions that are equally hot.
        """
        hottest_first = np.lexsort((-tie_breaker.ravel(), -heatmap.ravel()))
        ranks = np.empty(heatmap.size, np.intp)
        ranks[hottest_first] = np.arange(heatmap.size)
        ranks_in_place = ranks.reshape(heatmap.shape)

        masks = [ranks_in_place < heatmap.size * step // STEPS for step in range(1, STEPS)]
        deleted = [self._score_showing(~mask) for mask in masks]
        inserted = [self._score_showing(mask) for mask in masks]
        deletion = _area([self.whole, *deleted, self.hidden])
        insertion = _area([self.hidden, *inserted, self.whole])
        return deletion, insertion

    def drop(self, heatmap: Array, *, relative: bool) -> float:
        """What the score loses when the sample is faded by the map (Chattopadhay et al. 2018)."""
        lost = max(self.whole - self._score_showing(heatmap), 0)
        if relative and lost:
            return lost / self.whole
        return lost

    def _score_showing(self, share: Array) -> float:
        """The score when each position shows that share of the sample, and the rest is the mean."""
        hidden_share = 1 - share.astype(np.float32)
        mixed = share * self._sample + hidden_share * self._mean
        if self._sample.dtype.kind != "f":
            mixed = np.rint(mixed)
        return self._score(mixed.astype(self._sample.dtype))


def _area(scores: list[float]) -> float:
    """The area under scores that are spread evenly from 0 to 1."""
    return float(np.trapezoid(scores)) / STEPS


def random_like(signed: Array, random: np.random.Generator) -> Array:
    """A map with the mean and the spectrum of `signed`, and so as smooth, with its heat anywhere.

    White noise would be an unfair rival: it cuts a sample into specks, which upset a model whatever
    they hide.
    """
    if not np.ptp(signed):
        return random.standard_normal(signed.shape, np.float32)
    signs = random.choice(np.array([-1, 1], np.float32), signed.shape)
    signs.flat[0] = 1  # The first coefficient holds the mean.
    spectrum = scipy.fft.dctn(signed, norm="ortho")
    return scipy.fft.idctn(spectrum * signs, norm="ortho")


def change(heatmap: Array, other: Array) -> float:
    """One less the rank correlation of two maps: 0 if they agree, and 1 if unrelated or opposed."""
    # A flat map has no ranks. It agrees only with another flat map.
    if not (np.ptp(heatmap) and np.ptp(other)):
        return float(np.ptp(heatmap) != np.ptp(other))
    ranks = scipy.stats.rankdata(heatmap)
    other_ranks = scipy.stats.rankdata(other)
    correlation = float(np.corrcoef(ranks, other_ranks)[0, 1])
    return 1 - max(correlation, 0)
