"""A model in service: analysed, cut at each listed layer, and resident on its device."""

import functools
import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf

from gradserve import InvalidArgument, LayerInfo, ModelInfo, OutputInfo, ResourceExhausted
from gradserve_server.compiler.analysis.analyse import analyse
from gradserve_server.compiler.analysis.layers import Layer
from gradserve_server.compiler.analysis.outputs import Output, read_output
from gradserve_server.compiler.cut import cut
from gradserve_server.compiler.graph.tracing import Traced
from gradserve_server.compiler.overflow import OverflowCheck, magnitude
from gradserve_server.compiler.tuning import Choice
from gradserve_server.errors import LoadError, cause, quote, suggest
from gradserve_server.request.inputs import Input
from gradserve_server.request.runner import Answer, GoOn, Runner, SampleShapes, Work
from gradserve_server.settings import Limits, ModelSettings, OutputSettings, Preprocessing

Route = tuple[Output, Layer]
_UNLISTED_LAYERS_KEPT = 16


class Model:
    """Threads may share one."""

    def __init__(
        self,
        name: str,
        traced: Traced,
        settings: ModelSettings,
        limits: Limits,
        folder: Path,
        device: str,
    ) -> None:
        self.name, self.version, self.settings, self.limits, self.device = (
            name,
            1,
            settings,
            limits,
            device,
        )
        self.compiled_shapes = _shapes_to_compile(traced, settings)
        if len(self.compiled_shapes) > limits.compiled_shapes:
            raise LoadError(
                f"`shapes` is past the limit of {limits.compiled_shapes} (limits.compiled_shapes)."
            )
        self.analysis = analyse(traced, self.compiled_shapes[0] if self.compiled_shapes else None)
        self.outputs = self._read_outputs(folder)
        self.default_output = next(iter(self.outputs.values()))
        layers = [self.default_output.default_layer, *reversed(self.analysis.layers.all)]
        self.inputs = [
            Input(name, self.analysis, place, layers, limits) for place in range(len(traced.inputs))
        ]
        for preprocessing in settings.preprocessing:
            self._input_for(preprocessing).declare(preprocessing)
        self.output_bytes = sum(
            4 * math.prod(self.analysis.seen.shapes[one][1:]) for one in traced.graph.outputs
        )
        self.runners = {route: self._new_runner(route) for route in self._listed_routes()}
        self._overflow = OverflowCheck(self.analysis, device)
        self._unlisted = functools.lru_cache(_UNLISTED_LAYERS_KEPT)(self._new_runner)

        described = [
            (one.scoring, one.labels, one.default_layer.name, one.default_target)
            for one in self.outputs.values()
        ]
        identity = (
            traced.graph.digest,
            described,
            [table.identity for table in settings.preprocessing],
        )
        self.fingerprint = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]

    def warm(self) -> None:
        try:
            for runner in self.runners.values():
                for shapes in self.compiled_shapes:
                    probe = functools.partial(self.analysis.probe, shapes=shapes)
                    batching = self.analysis.seen.batch > 1 and not self.settings.deterministic
                    runner.compile(probe, pinned=self.settings.engine, batching=batching)
                runner.warm(any_shape=bool(self.analysis.layers.open_sources))
        except tf.errors.OpError as error:
            raise LoadError(f"It does not run on a trial input: {cause(error)}") from error

    def find_output(self, name: str | None) -> Output:
        if name is None:
            return self.default_output
        if name not in self.outputs:
            raise InvalidArgument(
                f"Model {self.name!r} has no output {quote(name)} that can be explained. {suggest(name, self.outputs)}"
            )
        return self.outputs[name]

    def find_layer(self, output: Output, name: str | None) -> Layer:
        if name is None:
            return output.default_layer
        return output.check_layer(self.name, self.analysis.layers.find(self.name, name))

    def choice_for(self, route: Route, shapes: SampleShapes) -> Choice | None:
        """The engine that was warmed for such samples. Without one, they run singly on the plain graph."""
        runner = self.runners.get(route)
        return runner.choices.get(shapes) if runner else None

    def may_overflow(self, work: Work) -> bool:
        """Whether a sample's values are so large that it needs a second, slower run to look for an overflow."""
        return magnitude(work.inputs) > self._overflow.limit

    def compute(
        self,
        route: Route,
        works: Sequence[Work],
        go_on: GoOn = lambda: None,
        side_by_side: bool = False,
    ) -> list[Answer | Exception]:
        """A sample that fails gets its error in its place, and costs no other its answer."""
        runner = self.runners.get(route) or self._unlisted(route)
        if len(works) == 1:
            return self._run(runner, works, go_on, side_by_side)
        alike = defaultdict(list)
        for place, work in enumerate(works):
            alike[work.shapes, work.ask.kind].append(place)
        answers: dict[int, Answer | Exception] = {}
        for places in alike.values():
            answers.update(
                zip(
                    places,
                    self._run(runner, [works[place] for place in places], go_on),
                    strict=True,
                )
            )
        return [answers[place] for place in range(len(works))]

    @property
    def info(self) -> ModelInfo:
        default = self.runners[self.default_output, self.default_output.default_layer]
        choice = default.choice_for(tuple(self.analysis.sample_shapes))
        explainable = set().union(*(output.layers for output in self.outputs.values()))
        warm = {layer for _, layer in self.runners}
        return ModelInfo(
            name=self.name,
            version=self.version,
            fingerprint=self.fingerprint,
            engine=choice.engine,
            device=self.device,
            inputs=tuple(one.info for one in self.inputs),
            outputs=tuple(
                map(
                    self._output_info,
                    self.analysis.traced.output_names,
                    self.analysis.traced.graph.outputs,
                )
            ),
            layers=tuple(
                LayerInfo(layer.name, layer.grid.shape, layer in warm)
                for layer in self.analysis.layers.all
                if layer.grid and layer in explainable
            ),
            default_layer=self.default_output.default_layer.name,
            batch_sizes=tuple(choice.executables),
        )

    def _output_info(self, name: str, tensor: str) -> OutputInfo:
        if (output := self.outputs.get(name)) is None:
            return OutputInfo(name, self.analysis.seen.shapes[tensor][1:], "", 0, (), "")
        scoring = output.scoring
        shape = output.shape if output.tensor == tensor else self.analysis.seen.shapes[tensor][1:]
        return OutputInfo(
            name, shape, scoring.task, scoring.classes, output.labels, output.default_layer.name
        )

    def _run(
        self, runner: Runner, works: Sequence[Work], go_on: GoOn, side_by_side: bool = False
    ) -> list[Answer | Exception]:
        """Runs samples together. If any of them spoils the batch, each runs again alone."""
        try:
            answers = runner.run(works, go_on, side_by_side)
            if len(works) == 1 or not any(any(answer.stray_ids) for answer in answers):
                return [
                    self._checked(answer, work) for answer, work in zip(answers, works, strict=True)
                ]
        except Exception as error:  # Each engine has its own ways to fail.
            go_on()
            if len(works) == 1:
                return [self._blame(error, works[0])]
        return [self._run(runner, [work], go_on)[0] for work in works]

    def _blame(self, error: Exception, work: Work) -> Exception:
        """Only a size that could not be checked beforehand makes a failure the caller's."""
        message = f"Model {self.name!r} cannot run on a sample of shape {' and '.join(map(str, work.shapes))}"
        message += "" if work.ask.mask is None else f" with a mask of shape {work.ask.mask.shape}"
        if not self.analysis.layers.open_sources:
            return error
        if isinstance(error, tf.errors.ResourceExhaustedError):
            return ResourceExhausted(f"{message}: its device ran out of memory.")
        return (
            InvalidArgument(f"{message}: {cause(error)}")
            if isinstance(error, tf.errors.InvalidArgumentError)
            else error
        )

    def _checked(self, answer: Answer, work: Work) -> Answer | Exception:
        """Returns the answer, or the reason why it cannot be trusted."""
        for lookup, stray in zip(self.analysis.guarded_lookups, answer.stray_ids, strict=True):
            if stray:
                return InvalidArgument(f"Model {self.name!r} {lookup.describe_stray(stray)}")
        layer = self._overflow.overflowing_layer(work.inputs) if self.may_overflow(work) else None
        if layer is not None:
            return InvalidArgument(
                f"Model {self.name!r} computes NaN, infinity or nearly that in layer {layer!r} from this sample, "
                f"whose values reach {magnitude(work.inputs):.3g} in size. Check its scale, and look for fill values."
            )
        finite = all(math.isfinite(raw.score + raw.peak) for raw in answer.maps)
        if finite and not math.isnan(
            answer.ranking[answer.ranking.argmax()]
        ):  # NaN wins an argmax.
            return answer
        return InvalidArgument(
            f"Model {self.name!r} computes NaN, infinity or nothing at all from this sample. Check its scale and size."
        )

    def _new_runner(self, route: Route) -> Runner:
        return Runner(cut(self.name, self.analysis, *route, self.device), self.analysis.probe)

    def _listed_routes(self) -> list[Route]:
        routes = [(output, output.default_layer) for output in self.outputs.values()]
        for name in self.settings.layers:
            layer = self.analysis.layers.find(self.name, name)
            reached = [output for output in self.outputs.values() if layer in output.layers] or [
                self.default_output
            ]
            routes += [(output, output.check_layer(self.name, layer)) for output in reached]
        return list(dict.fromkeys(routes))

    def _input_for(self, preprocessing: Preprocessing) -> Input:
        names = [one.name for one in self.inputs]
        if preprocessing.input in names:
            return self.inputs[names.index(preprocessing.input)]
        if preprocessing.input:
            raise LoadError(
                f"It has no input {preprocessing.input!r}. {suggest(preprocessing.input, names)}"
            )
        candidates = [one for one in self.inputs if one.is_picture] or self.inputs
        if len(candidates) > 1:
            raise LoadError(
                f"Say which input the preprocessing is for, with `input`. {suggest('', names)}"
            )
        return candidates[0]

    def _read_outputs(self, folder: Path) -> dict[str, Output]:
        """Returns those that can be explained, the default first."""
        names, settings = self.analysis.traced.output_names, self.settings
        for name in filter(None, [settings.output, *settings.outputs]):
            if name not in names:
                raise LoadError(f"It has no output {name!r}. {suggest(name, names)}")
        outputs: dict[str, Output] = {}
        for name in sorted(names, key=lambda name: name != settings.output):
            own = settings.outputs.get(name, OutputSettings())
            if (
                not outputs
            ):  # The top-level keys describe the default output, unless its own table sets them.
                own = settings.model_copy(update=own.model_dump(exclude_unset=True))
            if output := read_output(self.name, self.analysis, name, own, folder):
                outputs[name] = output
            elif name == settings.output or name in settings.outputs:
                raise LoadError(f"No gradient flows from output {name!r} to a feature map.")
        if not outputs:
            raise LoadError(
                "No output has a gradient to a feature map with more than one position, so there is nothing "
                "for Grad-CAM to show."
            )
        return outputs


def _shapes_to_compile(traced: Traced, settings: ModelSettings) -> list[SampleShapes]:
    """The model's own shapes if they are fixed, else those that its settings name."""
    own = {name: tuple(spec.shape[1:]) for name, spec in traced.inputs.items()}
    for preprocessing in settings.preprocessing:
        for name, shape in own.items():
            if (
                preprocessing.size
                and preprocessing.input in (None, name)
                and shape.count(None) == 2
            ):
                sizes = iter(preprocessing.size)
                own[name] = tuple(size or next(sizes) for size in shape)
    found = [tuple(own.values())] if all(map(all, own.values())) else []
    for entry in settings.shapes:
        named = own | (entry if isinstance(entry, dict) else dict.fromkeys(list(own)[:1], entry))
        if named.keys() != own.keys() or not all(
            all(shape) and traced.inputs[name].shape[1:].is_compatible_with(shape)
            for name, shape in named.items()
        ):
            wanted = {name: tuple(spec.shape[1:]) for name, spec in traced.inputs.items()}
            raise LoadError(f"`shapes` lists {entry}, which does not fill in the inputs {wanted}.")
        found.append(tuple(named.values()))
    if not found and settings.engine not in (None, "graph"):
        raise LoadError(
            f"It takes inputs of any size, so the engine {settings.engine!r} needs `shapes` to compile for."
        )
    return list(dict.fromkeys(found))
