"""A request's options, checked against a model and resolved."""

import dataclasses
from collections.abc import Collection, Sequence

import numpy as np

from gradserve import InvalidArgument, Options, ResourceExhausted
from gradserve.options import Target
from gradserve.results import Array
from gradserve.samples import as_array, fits
from gradserve_server.cam.methods import METHODS
from gradserve_server.compiler.analysis.layers import Layer
from gradserve_server.compiler.cut import mask_shape
from gradserve_server.compiler.scores import NO_CLASS, TOP_CLASS, Question
from gradserve_server.errors import quote
from gradserve_server.geometry.alignment import ALIGNMENTS
from gradserve_server.request.inputs import show
from gradserve_server.request.model import Model
from gradserve_server.request.placement import Placement
from gradserve_server.request.runner import Ask

PICTURES = ("png", "jpeg")
_FORMATS = ("float32", "uint8", *PICTURES, "none")
_SCORES = ("logit", "output", "combined_logits")
_EXCLUSIVE = (("target", "sample_targets", "top_k", "similar_to"), ("contrast", "similar_to"))


class Plan:
    """Construction raises for bad options. Requests with the same options may share a plan."""

    def __init__(self, model: Model, options: Options) -> None:
        self.model, self.output = model, model.find_output(options.output)
        layers = self._layers(options)
        self.routes = [(self.output, layer) for layer in layers]
        self.placements = [
            Placement(layer, model.inputs, self.output.reach(layer), options.align)
            for layer in layers
        ]
        _check_name("method", options.method, METHODS)
        _check_name("score", options.score, _SCORES)
        _check_name("format", options.format, _FORMATS)
        if options.align is not None:
            _check_name("align", options.align, ALIGNMENTS)
        options = dataclasses.replace(options, score=self._score(options, layers))
        if options.format == "uint8" and not options.normalize:
            raise InvalidArgument(
                "The format 'uint8' holds only a normalised map. Use 'float32', or normalize."
            )
        self.ask = self._ask(options)
        self.sample_asks = self._sample_asks(options)
        """One for each sample, where each has a target of its own."""

        question, names = self.ask.question, tuple(layer.name for layer in layers)
        target = None if question.target < 0 or self.sample_asks else question.target
        self.options = dataclasses.replace(
            options,
            layer=names if isinstance(options.layer, tuple) else names[0],
            output=self.output.name,
            target=self.ask.targets if isinstance(options.target, tuple) else target,
            contrast=None if question.rival == NO_CLASS else question.rival,
            sample_targets=tuple(ask.question.target for ask in self.sample_asks) or None,
            mask=None,
            similar_to=None,
        )
        self._reported: dict[frozenset[str | None], Options] = {}

    def options_for(self, alignments: frozenset[str | None]) -> Options:
        """The options to report, given how a reply's maps are aligned. None stands for a map that is not placed."""
        if alignments not in self._reported:
            align = next(iter(alignments)) if len(alignments) == 1 else None
            resize = self.options.resize and None not in alignments
            self._reported[alignments] = dataclasses.replace(
                self.options, align=align, resize=resize
            )
        return self._reported[alignments]

    def _layers(self, options: Options) -> list[Layer]:
        if (count := len(options.layers)) > (limit := self.model.limits.layers):
            raise ResourceExhausted(
                f"{count} layers are past the limit of {limit} (limits.layers)."
            )
        layers = [self.model.find_layer(self.output, name) for name in options.layers] or [
            self.output.default_layer
        ]
        for layer in layers:
            if layers.count(layer) > 1:
                raise InvalidArgument(f"The layer {layer.name!r} is named twice. Name each once.")
        return layers

    def _score(self, options: Options, layers: list[Layer]) -> str:
        """What is differentiated. It is the output itself unless every layer has logits after it."""
        if options.score == "output" or options.similar_to is not None:
            return "output"
        used = {
            self.output.differentiated(self.model.analysis.traced.graph, layer) for layer in layers
        }
        return used.pop() if len(used) == 1 else "output"

    def _sample_asks(self, options: Options) -> list[Ask]:
        targets = options.sample_targets if isinstance(options.sample_targets, tuple) else ()
        if len(targets) > (limit := self.model.limits.batch):
            raise ResourceExhausted(
                f"{len(targets)} sample_targets are past the limit of {limit} (limits.batch)."
            )
        asks = []
        for target in targets:
            (index,) = self._find_targets([target], self.ask.question.rival)
            asks.append(
                dataclasses.replace(self.ask, question=self.ask.question._replace(target=index))
            )
        return asks

    def _find_targets(self, targets: Sequence[Target], rival: int) -> tuple[int, ...]:
        indices = tuple(self.output.find_target(self.model.name, target) for target in targets)
        if rival in indices:
            raise InvalidArgument(
                f"Class {rival} is both a target and the contrast. Contrast it with another."
            )
        return indices

    def _ask(self, options: Options) -> Ask:
        for names in _EXCLUSIVE:
            given = [name for name in names if getattr(options, name) is not None]
            if len(given) > 1:
                raise InvalidArgument(f"Got both {given[0]} and {given[1]}. Send one of them.")
        sign, mask = -1.0 if options.counterfactual else 1.0, self._mask(options)
        if options.similar_to is not None:
            question = Question(TOP_CLASS, 0, sign, bool(options.normalize))
            return Ask(question, options.method, vector=self._vector(as_array(options.similar_to)))

        find, output = self.output.find_target, self.output
        rival = NO_CLASS if options.contrast is None else find(self.model.name, options.contrast)
        count = self._count(options, output.scoring.classes - (rival != NO_CLASS))
        targets = self._find_targets(options.targets, rival)
        default = (
            TOP_CLASS if options.top_k or output.default_target == rival else output.default_target
        )
        weights = (sign * (options.score != "output"), sign * (options.score == "output"))
        question = Question(
            targets[0] if targets else default, *weights, bool(options.normalize), rival
        )
        return Ask(question, options.method, count, targets, mask)

    def _count(self, options: Options, classes: int) -> int:
        """How many maps a layer gives, where there are that many classes to choose from."""
        name, limit = self.model.name, self.model.limits.top_k
        if not classes:
            raise InvalidArgument(
                f"Model {name!r} has one target, so there is nothing to contrast it with."
            )
        if options.top_k is not None and not 1 <= options.top_k <= classes:
            raise InvalidArgument(
                f"Model {name!r} takes a top_k from 1 to {classes} but got {options.top_k}."
            )
        if (count := int(options.top_k or len(options.targets) or 1)) > limit:
            what = f"A top_k of {count} is" if options.top_k else f"{count} targets are"
            raise ResourceExhausted(f"{what} past the limit of {limit} (limits.top_k).")
        return count

    def _mask(self, options: Options) -> Array | None:
        if options.mask is None:
            return None
        if not self.output.scoring.dense:
            raise InvalidArgument(
                f"Got a mask, but output {self.output.name!r} has no positions for it to choose."
            )
        mask, wanted = as_array(options.mask), mask_shape(self.output.shape, self.output)
        if not fits(mask.shape, wanted) or not mask.size:
            raise InvalidArgument(
                f"Output {self.output.name!r} takes a mask of {show(wanted)} but got {mask.shape}."
            )
        if not np.isfinite(mask).all():
            raise InvalidArgument(
                "The mask holds NaN or infinity. Use 0 for outside and 1 for inside."
            )
        return (mask != 0).astype(np.float32)

    def _vector(self, vector: Array) -> Array:
        name, scoring = self.output.name, self.output.scoring
        if not scoring.is_vector:
            raise InvalidArgument(
                f"Got similar_to, but output {name!r}, of {show(self.output.shape)}, is no vector."
            )
        if vector.squeeze().shape != (scoring.units,):
            raise InvalidArgument(
                f"Output {name!r} has {scoring.units} values, but similar_to is {vector.shape}."
            )
        vector = vector.astype(np.float64).ravel()
        if not 0 < (largest := np.abs(vector).max()) < np.inf:
            raise InvalidArgument(
                "similar_to has no direction: it is all zeros, or holds NaN or infinity."
            )
        return (vector / largest / np.linalg.norm(vector / largest)).astype(np.float32)


def _check_name(kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise InvalidArgument(
            f"There is no {kind} {quote(str(name))}. Choose from {', '.join(map(repr, known))}."
        )
