"""Takes every measure of every candidate, one sample at a time."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradserve import InvalidArgument, Options
from gradserve.results import Array
from gradserve.samples import Sample, sample_entries
from gradserve_server.cam.methods import ABLATION, DEFAULT_METHOD, METHODS
from gradserve_server.compiler.analysis.layers import Layer
from gradserve_server.compiler.cut import cut
from gradserve_server.request.inputs import Prepared
from gradserve_server.request.model import Model
from gradserve_server.request.options import Plan
from gradserve_server.request.placement import Overlay, Placement
from gradserve_server.request.postprocess import own_map
from gradserve_server.request.requests import Job
from gradserve_server.request.runner import Answer, GoOn, RawMap, Runner, Work
from gradserve_server.tools.check import measures
from gradserve_server.tools.check.randomising import RandomHeads
from gradserve_server.tools.check.verdict import RANDOM, Candidate, Finding

_ABLATION_SECONDS = 3.0
_RANDOM_MAPS = 2
_SAME_MAP = 1e-4


class _TooSlow(Exception):
    pass


class Checker:
    """Without `methods` it tries all, but leaves out Ablation-CAM at any layer where that is slow."""

    def __init__(
        self, model: Model, layers: Sequence[Layer], methods: Sequence[str] = (), seed: int = 0
    ) -> None:
        self._model, self._output, self._seed, self._limits_ablation = (
            model,
            model.default_output,
            seed,
            not methods,
        )
        names = list(dict.fromkeys(methods or METHODS))
        for name in names:
            Plan(model, Options(method=name))
        self._candidates = {
            layer: [Candidate(layer.name, name) for name in (RANDOM, *names)] for layer in layers
        }
        for layer in layers:
            if (route := (self._output, layer)) not in model.runners:
                program = cut(model.name, model.analysis, *route, model.device)
                model.runners[route] = Runner(program, model.analysis.probe)
        self._placements = {
            layer: Placement(layer, model.inputs, self._output.reach(layer)) for layer in layers
        }
        self._heads = RandomHeads(model, layers)
        self._randomised = {
            one: self._heads.runner(one, model.runners[self._output, one].program) for one in layers
        }
        self.engines: set[str] = set()
        """Those that the times were taken on."""
        self.count = 0

    @property
    def candidates(self) -> list[Candidate]:
        return [candidate for own in self._candidates.values() for candidate in own]

    def prepare(self, sample: Sample, *, preprocessed: bool = False) -> Work:
        """Checks and preprocesses a sample as serving does."""
        return Job(
            Plan(self._model, Options(preprocessed=preprocessed)), sample_entries(sample), 1
        ).works[0]

    def add(self, work: Work, advance: Callable[[], object] = lambda: None) -> None:
        """Measures one sample, for the target that serving would choose. Calls `advance` after each candidate."""
        target = self._answer(self._output.default_layer, work).maps[0].target
        self._heads.draw([self._seed, self.count])
        for layer in self._candidates:
            self._add_at(layer, self._asking(work, target=target), advance)
        self.count += 1

    def _add_at(self, layer: Layer, work: Work, advance: Callable[[], object]) -> None:
        chance, *candidates = self._candidates[layer]
        target, relative = int(work.ask.question.target), self._output.scoring.task != "regression"
        occlusion, over_input = self._occlusion(layer, work)
        choice = self._model.choice_for((self._output, layer), work.shapes)
        self.engines.add(choice.engine if choice else "graph")

        def measured(heatmap: Array, tie_breaker: Array) -> Finding:
            laid = over_input(heatmap)
            areas = occlusion.areas(laid, over_input(tie_breaker - tie_breaker.min()))
            return Finding(*areas, occlusion.drop(laid, relative=relative))

        upward, downward = (
            self._heatmap(
                layer, self._asking(work, target=target, normalize=False, counterfactual=flip)
            )
            for flip in (False, True)
        )
        random = np.random.default_rng([self._seed, self.count])
        noises = [measures.random_like(upward - downward, random) for _ in range(_RANDOM_MAPS)]
        found = [measured(np.maximum(one, 0) / (max(one.max(), 0) or 1), one) for one in noises]
        # Deleting by a map is inserting by its reverse, which is as random. So both areas estimate one number.
        area = float(np.mean([(one.deletion, one.insertion) for one in found]))
        chance.findings.append(Finding(area, area, float(np.mean([one.drop for one in found]))))
        advance()

        # Behind pooling and one dense layer, several methods give one map. It is measured once, so they tie exactly.
        known: list[tuple[Array, Finding]] = []
        for candidate in candidates:
            asked = self._asking(work, target=target, method=candidate.method)
            if not self.count and candidate.method != DEFAULT_METHOD:
                candidate.skipped = self._warm(layer, asked)
            if not candidate.skipped:
                start = time.perf_counter()
                heatmap = self._heatmap(layer, asked)
                milliseconds = (time.perf_counter() - start) * 1000
                same = next(
                    (one for other, one in known if np.abs(heatmap - other).max() < _SAME_MAP), None
                )
                known.append((heatmap, finding := same or measured(heatmap, noises[0])))
                blank, change = float(not heatmap.any()), self._change(layer, asked, heatmap)
                candidate.findings.append(
                    finding._replace(blank=blank, change=change, milliseconds=milliseconds)
                )
            advance()

    def _occlusion(
        self, layer: Layer, work: Work
    ) -> tuple[measures.Occlusion, Callable[[Array], Array]]:
        """Returns a function that lays a map over the input, too. The model's other inputs stay whole."""
        placement, overlay = self._overlay(layer, work, self._answer(layer, work).maps[0].heatmap)
        axes = placement.axes
        sent = placement.sent([Prepared(array, array.shape) for array in work.inputs])
        sample = sent.array
        shape = [size if axis in axes else 1 for axis, size in enumerate(sample.shape)]

        def score(altered: Array) -> float:
            inputs = [altered if array is sample else array for array in work.inputs]
            try:
                answer = self._answer(self._output.default_layer, work._replace(inputs=inputs))
            except InvalidArgument as error:
                raise InvalidArgument(
                    f"With part or all of it replaced by its mean: {error}"
                ) from None
            found = answer.maps[0]
            return measures.comparable_score(
                self._output.scoring, found.score, found.target, answer.ranking
            )

        def over_input(heatmap: Array) -> Array:
            return overlay.resized(heatmap, placement.frames(sent)).reshape(shape)

        return measures.Occlusion(sample, axes, score), over_input

    def _warm(self, layer: Layer, work: Work) -> str:
        """Returns a reason to skip the candidate, if there is one."""
        limit = (
            _ABLATION_SECONDS if self._limits_ablation and work.ask.method == ABLATION else math.inf
        )
        for _ in range(2):  # The first try also traces the head.
            with contextlib.suppress(_TooSlow):
                self._answer(layer, work, functools.partial(_stop_after, time.monotonic() + limit))
                return ""
        return f"over {limit:g} s a map"

    def _change(self, layer: Layer, work: Work, heatmap: Array) -> float:
        if (runner := self._randomised[layer]) is None or not heatmap.any():
            return math.nan
        other = self._as_served(layer, work, runner.run([work], lambda: None)[0].maps[0])
        return measures.change(heatmap, other) if np.isfinite(other).all() else math.nan

    def _asking(self, work: Work, **options: Any) -> Work:
        return work._replace(ask=Plan(self._model, Options(**options)).ask)

    def _heatmap(self, layer: Layer, work: Work) -> Array:
        return self._as_served(layer, work, self._answer(layer, work).maps[0])

    def _as_served(self, layer: Layer, work: Work, raw: RawMap) -> Array:
        _, overlay = self._overlay(layer, work, raw.heatmap)
        return own_map(raw, overlay, normalize=work.ask.question.normalize)[0]

    def _overlay(self, layer: Layer, work: Work, heatmap: Array) -> tuple[Placement, Overlay]:
        placement = self._placements[layer]
        overlay = placement.overlay(work.shapes, heatmap.shape)
        if overlay is None:
            raise InvalidArgument(
                f"At this size, layer {layer.name!r} cannot be laid over the input. List the size first in `shapes`."
            )
        return placement, overlay

    def _answer(self, layer: Layer, work: Work, go_on: GoOn = lambda: None) -> Answer:
        (answer,) = self._model.compute((self._output, layer), [work], go_on)
        if isinstance(answer, Exception):
            raise answer
        return answer


def _stop_after(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise _TooSlow
