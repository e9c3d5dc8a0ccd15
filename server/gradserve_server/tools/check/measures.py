"""The measures, in NumPy. A map here has the sample's rank, with size 1 along its channels."""

from collections.abc import Callable

import numpy as np
import scipy.fft
import scipy.special
import scipy.stats

from gradserve.results import Array
from gradserve_server.compiler.scores import Scoring

STEPS = 8


def comparable_score(scoring: Scoring, score: float, target: int, logits: Array) -> float:
    """The target's probability, whether or not the model ends in an activation. A regression keeps its value."""
    if scoring.activation or scoring.task == "regression":
        return score
    if scoring.task == "classification":
        return float(scipy.special.softmax(logits.astype(np.float64))[target])
    return float(scipy.special.expit(score))


class Occlusion:
    """Hides parts of one sample behind the mean of each of its channels, and watches the score."""

    def __init__(
        self, sample: Array, axes: tuple[int, ...], score: Callable[[Array], float]
    ) -> None:
        self._sample, self._score = sample, score
        self._mean = sample.mean(axis=axes, keepdims=True, dtype=np.float64).astype(np.float32)
        self.whole, self.hidden = score(sample), self._showing(np.zeros(()))

    def areas(self, heatmap: Array, tie_breaker: Array) -> tuple[float, float]:
        """The areas under the score as the hottest positions are deleted, and inserted (Petsiuk et al. 2018)."""
        ranks = np.empty(heatmap.size, np.intp)
        ranks[np.lexsort((-tie_breaker.ravel(), -heatmap.ravel()))] = np.arange(heatmap.size)
        hottest = [
            ranks.reshape(heatmap.shape) < heatmap.size * step // STEPS for step in range(1, STEPS)
        ]
        deletion = [self.whole, *(self._showing(~part) for part in hottest), self.hidden]
        insertion = [self.hidden, *map(self._showing, hottest), self.whole]
        return float(np.trapezoid(deletion)) / STEPS, float(np.trapezoid(insertion)) / STEPS

    def drop(self, heatmap: Array, *, relative: bool) -> float:
        """What the score loses when the sample is faded by the map (Chattopadhay et al. 2018)."""
        lost = max(self.whole - self._showing(heatmap), 0)
        return lost / self.whole if relative and lost else lost

    def _showing(self, share: Array) -> float:
        mixed = share * self._sample + (1 - share.astype(np.float32)) * self._mean
        return self._score(
            (mixed if self._sample.dtype.kind == "f" else np.rint(mixed)).astype(self._sample.dtype)
        )


def random_like(signed: Array, random: np.random.Generator) -> Array:
    """A map with the mean and the spectrum of `signed`, and so as smooth as it, but with its heat anywhere.

    White noise would be an unfair rival: it cuts a sample into specks, which upset a model whatever they hide.
    """
    if not np.ptp(signed):
        return random.standard_normal(signed.shape, np.float32)
    signs = random.choice(np.array([-1, 1], np.float32), signed.shape)
    signs.flat[0] = 1
    return scipy.fft.idctn(scipy.fft.dctn(signed, norm="ortho") * signs, norm="ortho")


def change(one: Array, other: Array) -> float:
    """One less the rank correlation of two maps: 0 if they agree, and 1 if they are unrelated or opposed."""
    if not (np.ptp(one) and np.ptp(other)):
        return float(np.ptp(one) != np.ptp(other))
    return 1 - max(
        float(np.corrcoef(scipy.stats.rankdata(one), scipy.stats.rankdata(other))[0, 1]), 0
    )
