"""Puts legal ids into the made-up samples that a model is tried on while it loads."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from gradserve.results import Array
from gradserve_server.compiler.analysis.lookups import Lookup, replacing_stray_ids
from gradserve_server.compiler.graph.tracing import Traced

Shapes = tuple[tuple[int, ...], ...]

# Far enough for a year. Anything that is further from 0 keeps its noise, and the guard reads row 0 for it.
_TRIED_VALUES = (*range(4096), *range(-256, 0))
_MOST_VALUES = 16
_NUDGE = 101


class _Bounds(NamedTuple):
    """For each value of one input's sample: whether it becomes an id, and then the legal range."""

    is_id: Array
    lowest: Array
    highest: Array


class LegalIds:
    """Learns by trial which of a sample's values become ids, and what those may be. So any arithmetic will do."""

    def __init__(self, traced: Traced, lookups: Sequence[Lookup]) -> None:
        self._traced, self._lookups = traced, lookups
        self._bounds: dict[Shapes, list[_Bounds]] = {}

    def fill_in(self, batches: list[Array], random: np.random.Generator) -> list[Array]:
        """Returns each input's batch with random legal values wherever it holds ids."""
        if not self._lookups:
            return batches
        shapes = tuple(batch.shape[1:] for batch in batches)
        if shapes not in self._bounds:
            self._bounds[shapes] = self._find_bounds(batches)
        filled = []
        for batch, (is_id, lowest, highest) in zip(batches, self._bounds[shapes], strict=True):
            ids = random.integers(lowest, np.maximum(lowest, highest), batch.shape, endpoint=True)
            filled.append(np.where(is_id, ids.astype(batch.dtype), batch))
        return filled

    def _find_bounds(self, batches: list[Array]) -> list[_Bounds]:
        samples = [batch[:1] for batch in batches]
        bounds = [
            _Bounds(
                is_id=np.zeros(sample.shape, bool),
                lowest=np.full(sample.shape, min(_TRIED_VALUES)),
                highest=np.full(sample.shape, max(_TRIED_VALUES)),
            )
            for sample in samples
        ]
        for lookup in self._lookups:
            if lookup.is_learned:
                continue
            trial = _Trial(self._traced, self._lookups, lookup, samples)
            values = trial.legal_values()
            for place in lookup.inputs if values else ():
                is_id, lowest, highest = bounds[place]
                is_read = trial.values_read(place, values[0])
                is_id |= is_read
                np.maximum(lowest, min(values), out=lowest, where=is_read)
                np.minimum(highest, max(values), out=highest, where=is_read)
        return bounds


class _Trial:
    """Computes one lookup's ids from samples that are shaped like `samples`."""

    def __init__(
        self, traced: Traced, lookups: Sequence[Lookup], lookup: Lookup, samples: list[Array]
    ) -> None:
        graph = traced.graph

        def ids(*inputs: tf.Tensor) -> tf.Tensor:
            feeds = dict(zip(graph.inputs, inputs, strict=True))
            return graph.replay(feeds, [lookup.ids], replacing_stray_ids(lookups))[0]

        self._function = tf.function(ids, autograph=False).get_concrete_function(*samples)
        self._lookup, self._samples = lookup, samples

    def legal_values(self) -> list[int]:
        """The first run of whole numbers that give legal ids when they fill the inputs."""
        from_first = itertools.dropwhile(lambda value: not self._is_legal(value), _TRIED_VALUES)
        return list(itertools.islice(itertools.takewhile(self._is_legal, from_first), _MOST_VALUES))

    def values_read(self, place: int, legal_value: int) -> Array:
        """Marks the values of one input that the ids depend on, by changing one row or column at a time."""
        samples, nudged = self._filled(legal_value), self._filled(legal_value + _NUDGE)[place]
        sample, usual_ids = samples[place], self._ids(samples)
        is_read = np.ones(sample.shape, bool)
        for axis in range(1, sample.ndim):
            for index in range(sample.shape[axis]):
                part = (slice(None),) * axis + (slice(index, index + 1),)
                samples[place] = sample.copy()
                samples[place][part] = nudged[part]
                if np.array_equal(self._ids(samples), usual_ids):
                    is_read[part] = False
        return is_read

    def _is_legal(self, value: int) -> bool:
        ids = self._ids(self._filled(value))
        return bool(np.all((ids >= 0) & (ids < self._lookup.rows)))

    def _filled(self, value: int) -> list[Array]:
        return [np.full(sample.shape, value).astype(sample.dtype) for sample in self._samples]

    def _ids(self, samples: list[Array]) -> Array:
        return self._function(*map(tf.constant, samples)).numpy()
