"""Keeps one program resident, and runs samples through it in batches of the sizes that were warmed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradserve.results import Array
from gradserve_server import metrics
from gradserve_server.cam.scores import Question
from gradserve_server.engines import race
from gradserve_server.engines.functions import PlainGraph
from gradserve_server.engines.program import Program, sample_questions

SampleShapes = tuple[tuple[int, ...], ...]


@dataclass(frozen=True, slots=True)
class Work:
    """One sample, ready for the model."""

    inputs: list[Array]
    question: Question
    top_k: int = 1
    mask: Array | None = None

    @property
    def shapes(self) -> SampleShapes:
        return tuple(array.shape for array in self.inputs)


class RawMap(NamedTuple):
    heatmap: Array
    target: int
    score: float


class Answer(NamedTuple):
    maps: list[RawMap]
    ranking: Array
    outputs: list[Array]


class Runner:
    """Serves one caller at a time."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.plain = PlainGraph(program)
        self.choices: dict[SampleShapes, race.Choice] = {}
        self._any_shape = race.Choice("graph", {1: self.plain}, {1: np.inf})
        self._batch_sizes = metrics.BATCH_SIZE.labels(program.model)

    def warm(self, probe: race.Probe, *, pinned: str | None, batching: bool) -> None:
        """Races the engines at the probe's shapes, and runs all that a request could need there."""
        choice = race.choose(self.program, self.plain, probe, pinned=pinned, batching=batching)
        self.choices[tuple(array.shape[1:] for array in probe(1))] = choice
        self._warm(choice, probe)

    def warm_any_shape(self, probe: race.Probe) -> None:
        self._warm(self._any_shape, probe)

    def choice_for(self, shapes: SampleShapes) -> race.Choice:
        return self.choices.get(shapes, self._any_shape)

    def run(self, works: Sequence[Work]) -> list[Answer]:
        """`works` have the same shapes."""
        choice = self.choice_for(works[0].shapes)
        answers: list[Answer] = []
        while waiting := len(works) - len(answers):
            size = choice.batch_size_for(waiting)
            answers += self._run_batch(choice, size, works[len(answers) : len(answers) + size])
        return answers

    def _warm(self, choice: race.Choice, probe: race.Probe) -> None:
        _, cut = choice.executables[1](probe(1), sample_questions(1), True)
        self.plain.head(cut, sample_questions(1))

    def _run_batch(self, choice: race.Choice, size: int, works: Sequence[Work]) -> list[Answer]:
        self._batch_sizes.observe(len(works))
        padded = [*works, *[works[0]] * (size - len(works))]
        inputs = [_stack(column) for column in zip(*(work.inputs for work in padded), strict=True)]
        questions = np.array([work.question for work in padded], np.float32)
        rounds = max(work.top_k for work in works)
        mask = _masks(padded)

        results, cut = choice.executables[size](inputs, questions, rounds > 1 or mask is not None)
        if mask is not None:
            results = self.plain.head(cut, questions, mask)
        maps, summaries, rankings, *outputs = results
        answers = [
            Answer([_raw_map(maps, summaries, row)], rankings[row], [output[row] for output in outputs])
            for row in range(len(works))
        ]
        if rounds > 1:
            best_first = np.argsort(-rankings, axis=1, kind="stable")
            for rank in range(1, rounds):
                questions[:, 0] = best_first[:, rank]
                maps, summaries, *_ = self.plain.head(cut, questions, mask)
                for row, work in enumerate(works):
                    if rank < work.top_k:
                        answers[row].maps.append(_raw_map(maps, summaries, row))
        return answers


def _raw_map(maps: Array, summaries: Array, row: int) -> RawMap:
    target, score = summaries[row].tolist()
    return RawMap(maps[row], int(target), score)


def _stack(arrays: Sequence[Array]) -> Array:
    return arrays[0][None] if len(arrays) == 1 else np.stack(arrays)


def _masks(works: Sequence[Work]) -> Array | None:
    masks = [work.mask for work in works if work.mask is not None]
    if not masks:
        return None
    return np.stack([np.full_like(masks[0], -1) if work.mask is None else work.mask for work in works])
