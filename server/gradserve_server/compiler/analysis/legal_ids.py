"""Puts legal ids into the made-up samples that a model is tried on while it loads."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from gradserve.results import Array
from gradserve_server.compiler.analysis.lookups import Lookup, replacing_stray_ids
from gradserve_server.compiler.graph.traced import Traced

Shapes = tuple[tuple[int, ...], ...]

# Far enough for a year. Anything further from 0 keeps its noise, and the guard reads row 0 for it.
_TRIED_VALUES = (*range(4096), *range(-256, 0))
_MOST_VALUES = 16
_NUDGE = 101


class _Bounds(NamedTuple):
    """The legal range of each value in one input's sample, where that value becomes an id."""

    is_id: Array
    lowest: Array
    highest: Array


class LegalIds:
    """A source of legal ids for a model's lookups.

    It learns by trial which of a sample's values become ids, and what those may be. So the model
    may compute its ids with any arithmetic.
    """

    def __init__(self, traced: Traced, lookups: Sequence[Lookup]) -> None:
        self._traced = traced
        self._lookups = lookups
        self._bounds: dict[Shapes, list[_Bounds]] = {}

    def fill_in(self, batches: list[Array], random: np.random.Generator) -> list[Array]:
        """Returns each input's batch with random legal values wherever it holds ids."""
        if not self._lookups:
            return batches
        shapes = tuple(batch.shape[1:] for batch in batches)
        if shapes not in self._bounds:
            self._bounds[shapes] = self._find_bounds(batches)
        filled = []
        for batch, bounds in zip(batches, self._bounds[shapes], strict=True):
            highest = np.maximum(bounds.lowest, bounds.highest)
            ids = random.integers(bounds.lowest, highest, batch.shape, endpoint=True)
            filled.append(np.where(bounds.is_id, ids.astype(batch.dtype), batch))
        return filled

    def _find_bounds(self, batches: list[Array]) -> list[_Bounds]:
        """Starts each input from the widest bounds, and narrows them for each lookup."""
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
            if not values:
                continue
            for input_index in lookup.inputs:
                is_id, lowest, highest = bounds[input_index]
                is_read = trial.values_read(input_index, values[0])
                is_id |= is_read
                np.maximum(lowest, min(values), out=lowest, where=is_read)
                np.minimum(highest, max(values), out=highest, where=is_read)
        return bounds


class _Trial:
    """The part of a model that computes one lookup's ids, for inputs shaped like `samples`."""

    def __init__(
        self,
        traced: Traced,
        lookups: Sequence[Lookup],
        lookup: Lookup,
        samples: list[Array],
    ) -> None:
        graph = traced.graph
        build = replacing_stray_ids(lookups)

        def compute_ids(*inputs: tf.Tensor) -> tf.Tensor:
            (ids,) = graph.replay(graph.input_feeds(inputs), [lookup.ids], build)
            return ids

        self._function = tf.function(compute_ids, autograph=False).get_concrete_function(*samples)
        self._lookup = lookup
        self._samples = samples

    def legal_values(self) -> list[int]:
        """Returns the first run of whole numbers that give legal ids when they fill the inputs."""
        values: list[int] = []
        for value in _TRIED_VALUES:
            if self._is_legal(value):
                values.append(value)
            elif values:
                break
            if len(values) == _MOST_VALUES:
                break
        return values

    def values_read(self, input_index: int, legal_value: int) -> Array:
        """Marks the values of one input that the ids depend on.

        It changes one row or column at a time, and sees whether the ids change.
        """
        samples = self._filled(legal_value)
        usual_ids = self._ids(samples)
        sample = samples[input_index]
        nudged = self._filled(legal_value + _NUDGE)[input_index]
        is_read = np.ones(sample.shape, bool)
        for axis in range(1, sample.ndim):
            earlier_axes = (slice(None),) * axis
            for index in range(sample.shape[axis]):
                part = (*earlier_axes, slice(index, index + 1))
                samples[input_index] = sample.copy()
                samples[input_index][part] = nudged[part]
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
