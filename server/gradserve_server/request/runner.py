"""Keeps one program resident, and runs samples through it in batches of the sizes that were warmed."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradserve.results import Array
from gradserve_server import metrics
from gradserve_server.cam.methods import ABLATION, CLASS_BLIND, DEFAULT_METHOD, METHODS
from gradserve_server.compiler import tuning
from gradserve_server.compiler.scores import Question
from gradserve_server.engines.ablation import Ablation
from gradserve_server.engines.base import VIEWS, Cut, Executable, Program, sample_questions
from gradserve_server.engines.reference import PlainGraph, method_function

SampleShapes = tuple[tuple[int, ...], ...]
GoOn = Callable[[], None]
"""Called between runs. It raises if nobody wants the answer any more."""
_NORMALIZE = Question._fields.index("normalize")


@dataclass(frozen=True, eq=False)
class Ask:
    """What is asked of each sample of a request."""

    question: Question
    method: str = DEFAULT_METHOD
    count: int = 1
    """The number of maps."""
    targets: tuple[int, ...] = ()
    """The class of each map. Without them, the maps after the first are of the next best classes."""
    mask: Array | None = None
    vector: Array | None = None

    @functools.cached_property
    def is_usual(self) -> bool:
        """Whether an engine's own trunk and head are all that it takes."""
        return self.method == DEFAULT_METHOD and self.mask is None and self.vector is None

    @functools.cached_property
    def kind(self) -> tuple[object, ...]:
        """Samples of one kind and shape can share a batch."""
        return self.method, None if self.mask is None else self.mask.shape, self.vector is None


class Work(NamedTuple):
    """One sample, ready for the model."""

    inputs: list[Array]
    shapes: SampleShapes
    ask: Ask


class RawMap(NamedTuple):
    heatmap: Array
    target: int
    score: float
    peak: float
    no_gradient: bool


class Answer(NamedTuple):
    maps: list[RawMap]
    ranking: Array
    outputs: list[Array]
    stray_ids: Sequence[float] = ()
    """For each guarded lookup, an id that was out of range somewhere in the batch, or else 0."""


class Runner:
    """`probe` makes samples of any one shape that the model takes. Threads may share a runner."""

    def __init__(self, program: Program, probe: tuning.Probe) -> None:
        self.program, self._probe = program, probe
        self.plain = PlainGraph(program)
        self.choices: dict[SampleShapes, tuning.Choice] = {}
        self._any_shape = tuning.Choice("graph", {1: self.plain.executable}, {1: np.inf})
        self._ablation = Ablation(program, self.plain, lambda: self._trial_cut)
        self._batch_sizes = metrics.BATCH_SIZE.labels(program.model)

    def compile(self, probe: tuning.Probe, *, pinned: str | None, batching: bool) -> None:
        """Races the engines at the probe's shapes."""
        choice = tuning.choose(self.program, self.plain, probe, pinned=pinned, batching=batching)
        self.choices[tuple(array.shape[1:] for array in probe(1))] = choice

    def warm(self, *, any_shape: bool) -> None:
        """Runs all else that a request could need."""
        if any_shape:
            self.plain.trunk(self._probe(1))
        self.plain.head(self._trial_cut, sample_questions(1), False)
        _ = self._ablation.runs_in_batches
        del self._trial_cut
        if not any_shape and all(choice.engine != "graph" for choice in self.choices.values()):
            self.plain.free_trunk()
        _warm_methods(self.program.device)

    def choice_for(self, shapes: SampleShapes) -> tuning.Choice:
        return self.choices.get(shapes, self._any_shape)

    def run(self, works: Sequence[Work], go_on: GoOn, side_by_side: bool = False) -> list[Answer]:
        """`works` have the same shapes, and ask for the same kind of thing. `side_by_side` leaves cores to others."""
        choice = self.choice_for(works[0].shapes)
        if side_by_side and choice.side_by_side:
            return [
                self._run_batch(choice.side_by_side.executable, 1, [work], go_on)[0]
                for work in works
            ]
        answers: list[Answer] = []
        while waiting := len(works) - len(answers):
            size = (
                1
                if waiting == 1 or works[0].ask.method == ABLATION
                else choice.batch_size_for(waiting)
            )
            batch = works[len(answers) : len(answers) + size]
            answers += self._run_batch(choice.executables[size], size, batch, go_on)
        return answers

    @functools.cached_property
    def _trial_cut(self) -> Cut:
        inputs = self._probe(1)
        return (
            self.choice_for(tuple(array.shape[1:] for array in inputs)).executables[1].trunk(inputs)
        )

    def _run_batch(
        self, executable: Executable, size: int, works: Sequence[Work], go_on: GoOn
    ) -> list[Answer]:
        self._batch_sizes.observe(len(works))
        padded = [*works, *[works[0]] * (size - len(works))]
        inputs = [_stack(column) for column in zip(*[work.inputs for work in padded], strict=True)]
        asks = [work.ask for work in padded]
        questions = np.array([ask.question for ask in asks], np.float32)
        if all(ask.is_usual and ask.count == 1 for ask in asks):
            return _answers(executable.answer(inputs, questions), len(works))

        ask_head = functools.partial(
            self._ask_head, executable, executable.trunk(inputs), asks, go_on
        )
        method = asks[0].method
        answers = _answers(ask_head(questions, method), len(works))
        wanted = [
            ask.targets or _best_first(answer, ask)
            for answer, ask in zip(answers, asks, strict=False)
        ]
        for turn in range(1, max(map(len, wanted))):
            go_on()
            rows = [row for row, targets in enumerate(wanted) if turn < len(targets)]
            questions[rows, 0] = [wanted[row][turn] for row in rows]
            further = _answers(
                ask_head(questions, DEFAULT_METHOD if method == CLASS_BLIND else method), len(works)
            )
            for row in rows:
                (one,), first = further[row].maps, answers[row].maps[0]
                answers[row].maps.append(
                    first._replace(target=one.target, score=one.score)
                    if method == CLASS_BLIND
                    else one
                )
        return answers

    def _ask_head(
        self,
        executable: Executable,
        cut: Cut,
        asks: list[Ask],
        go_on: GoOn,
        questions: Array,
        method: str,
    ) -> list[Array]:
        mask = (
            None
            if asks[0].mask is None
            else _stack([ask.mask for ask in asks if ask.mask is not None])
        )
        vector = (
            None
            if asks[0].vector is None
            else _stack([ask.vector for ask in asks if ask.vector is not None])
        )
        if mask is None and vector is None:
            results = executable.head(cut, questions, method != DEFAULT_METHOD)
        else:
            results = self.plain.head(cut, questions, method != DEFAULT_METHOD, mask, vector)
        if method == DEFAULT_METHOD:
            return results
        reached, activations, evidence = results[-VIEWS:]
        if method == ABLATION:
            questions = np.column_stack(
                [results[1][:, 0], questions[:, 1:]]
            )  # A near tie must not change the class.
            evidence = self._ablation.scores(cut, questions, mask, vector, go_on)[None, None]
        (maps,) = method_function(method, self.program.device)(
            reached, activations, evidence, questions[:, _NORMALIZE]
        )
        return [maps.numpy().reshape(results[0].shape), *results[1:-VIEWS]]


def _answers(results: list[Array], count: int) -> list[Answer]:
    maps, summaries, rankings, *outputs = results
    peaks = maps.reshape(len(maps), -1).max(axis=1, initial=-np.inf).tolist()
    return [
        Answer(
            [RawMap(maps[row], int(target), score, peaks[row], bool(no_gradient))],
            rankings[row],
            [output[row] for output in outputs],
            stray_ids,
        )
        for row, (target, score, no_gradient, *stray_ids) in enumerate(summaries[:count].tolist())
    ]


def _best_first(answer: Answer, ask: Ask) -> Sequence[int]:
    if ask.count == 1:
        return [answer.maps[0].target]
    order = np.argsort(-answer.ranking, kind="stable")
    return order[order != ask.question.rival][: ask.count].tolist()


def _stack(arrays: Sequence[Array]) -> Array:
    return arrays[0][None] if len(arrays) == 1 else np.stack(arrays)


@functools.cache
def _warm_methods(device: str) -> None:
    view = np.ones((1, 1, 1), np.float32)
    for method in METHODS.keys() - {DEFAULT_METHOD}:
        method_function(method, device)(
            view[0], view, np.tile(view, 1 + (method == ABLATION)), view[0, 0]
        )
