"""One request on its way through a model: checked and prepared before the engine, made into results after."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradserve import InvalidArgument, Map, Options, ResourceExhausted, Result
from gradserve.results import Array
from gradserve.samples import Entry, as_array
from gradserve_server.cam.methods import METHODS
from gradserve_server.cam.scores import TOP_CLASS, Question
from gradserve_server.engines.runner import Answer, Work
from gradserve_server.errors import quote, suggest
from gradserve_server.models.cutting import mask_shape
from gradserve_server.models.inputs import Prepared, fits, show
from gradserve_server.models.model import Model
from gradserve_server.models.placement import Placement

_SCORES = ("logit", "output")
# Together these keep a photo's reply under gRPC's default limit of 4 MB.
_SMALL_REPLY_MAP_BYTES = 2_500_000
_SMALL_REPLY_OUTPUT_BYTES = 1_000_000


class Job:
    """Construction raises for a bad request, so that only good ones ever share a batch."""

    def __init__(
        self, model: Model, entries: Sequence[Entry], options: Options, count: int = 0, *, large_reply: bool = True
    ) -> None:
        """`count` is the number of samples that the caller means, or 0 for any."""
        self.model, self._large_reply = model, large_reply
        self._output = model.find_output(options.output)
        layer = model.find_layer(self._output, options.layer)
        self.route = (self._output, layer)
        self._placement = Placement(layer, model.inputs)
        question, top_k, mask = self._question(options), self._top_k(options), self._mask(options)
        self.options = dataclasses.replace(
            options,
            layer=layer.name,
            output=self._output.name,
            target=None if question.target == TOP_CLASS else question.target,
            mask=None,
        )

        self._samples: list[list[Prepared]] = []
        self.input_bytes = self.reply_bytes = 0
        for sample in zip(*self._columns(entries, count), strict=True):
            prepared = [one.prepare(data, options.preprocessed) for one, data in zip(model.inputs, sample, strict=True)]
            self._samples.append(prepared)
            self.input_bytes += sum(one.array.nbytes for one in prepared)
            self.reply_bytes += model.output_bytes + 4 * top_k * self._placement.elements(prepared, self.options)
            self._check_size()
        if options.resize and not all(map(self._placement.is_aligned, self._samples)):
            self.options = dataclasses.replace(self.options, resize=False)
        self.works = [Work([one.array for one in prepared], question, top_k, mask) for prepared in self._samples]

    @property
    def held_bytes(self) -> int:
        """The memory that it takes until it is answered."""
        mask = self.works[0].mask
        return self.input_bytes + self.reply_bytes + (0 if mask is None else mask.nbytes)

    def results(self, answers: Sequence[Answer | Exception], request_id: str) -> list[Result]:
        choices = (self.model.choice_for(self.route, work.shapes) for work in self.works)
        engine = "+".join(dict.fromkeys(choice.engine if choice else "graph" for choice in choices))
        pairs = zip(answers, self._samples, strict=True)
        return [self._result(answer, sample, engine, request_id) for answer, sample in pairs]

    def _result(self, answer: Answer | Exception, sample: list[Prepared], engine: str, request_id: str) -> Result:
        if isinstance(answer, Exception):
            raise answer
        model, output = self.model, self._output
        self._check_mask_shape(answer)
        small = not self._large_reply and any(one.encoded for one in sample)
        max_elements = _SMALL_REPLY_MAP_BYTES // (4 * len(answer.maps) * len(self._samples)) if small else None
        maps = tuple(
            Map(
                self._placement.place(raw.heatmap, sample, self.options, max_elements),
                raw.target,
                output.label(raw.target),
                raw.score,
                blank=not raw.heatmap.any(),
                layer=self.route[1].name,
                input=self._placement.input,
                axes=self._placement.axes(sample),
            )
            for raw in answer.maps
        )
        outputs: dict[str, Array | None] = {}
        room = _SMALL_REPLY_OUTPUT_BYTES / len(self._samples) if small else math.inf
        for name, value in zip(model.analysis.traced.output_names, answer.outputs, strict=True):
            outputs[name] = value if value.nbytes <= room else None
            room -= value.nbytes if value.nbytes <= room else 0
        predicted = int(answer.ranking.argmax())
        return Result(
            request_id=request_id,
            maps=maps,
            predicted=predicted,
            predicted_label=output.label(predicted),
            named_outputs=outputs,
            box=self._placement.box(sample),
            model=model.name,
            model_version=model.version,
            fingerprint=model.fingerprint,
            engine=engine,
            options=self.options,
        )

    def _question(self, options: Options) -> Question:
        if options.method not in METHODS:
            raise InvalidArgument(
                f"There is no method {quote(str(options.method))}. {suggest(str(options.method), METHODS)}"
            )
        if options.score not in _SCORES:
            raise InvalidArgument(f"There is no score {quote(str(options.score))}. {suggest('', _SCORES)}")
        target = self._output.default_target if options.top_k is None else TOP_CLASS
        if options.target is not None:
            target = self._output.find_target(self.model.name, options.target)
        sign = -1.0 if options.counterfactual else 1.0
        return Question(
            target, sign * (options.score == "logit"), sign * (options.score == "output"), bool(options.normalize)
        )

    def _top_k(self, options: Options) -> int:
        if options.top_k is None:
            return 1
        if options.target is not None:
            raise InvalidArgument("Got both target and top_k. Send one of them.")
        classes = self._output.scoring.classes
        if not 1 <= options.top_k <= classes:
            raise InvalidArgument(
                f"Model {self.model.name!r} takes a top_k from 1 to {classes} but got {options.top_k}."
            )
        if options.top_k > (limit := self.model.limits.top_k):
            raise ResourceExhausted(f"A top_k of {options.top_k} is past the limit of {limit} (limits.top_k).")
        return int(options.top_k)

    def _mask(self, options: Options) -> Array | None:
        if options.mask is None:
            return None
        if not self._output.scoring.dense:
            raise InvalidArgument(f"Got a mask, but output {self._output.name!r} has no positions for it to choose.")
        mask, wanted = as_array(options.mask), mask_shape(self._output.shape, self._output)
        if not fits(mask.shape, wanted) or not mask.size:
            raise InvalidArgument(f"Output {self._output.name!r} takes a mask of {show(wanted)} but got {mask.shape}.")
        if not np.isfinite(mask).all():
            raise InvalidArgument("The mask holds NaN or infinity. Use 0 for outside and 1 for inside.")
        return (mask != 0).astype(np.float32)

    def _check_mask_shape(self, answer: Answer) -> None:
        """An output of any size shows its shape only once it is computed."""
        if (mask := self.works[0].mask) is not None:
            shape = answer.outputs[self.model.analysis.traced.output_names.index(self._output.name)].shape
            if mask.shape != (wanted := mask_shape(shape, self._output)):
                raise InvalidArgument(f"Output {self._output.name!r} takes a mask of {wanted} but got {mask.shape}.")

    def _columns(self, entries: Sequence[Entry], count: int) -> list[list[Any]]:
        """Each input's samples."""
        model, limit = self.model, self.model.limits.batch
        inputs = {one.name: one for one in model.inputs}
        columns: dict[str, list[Any]] = {name: [] for name in inputs}
        for name, content in entries:
            name = model.inputs[0].name if not name and len(inputs) == 1 else name
            if name not in inputs:
                problem = f"has no input {quote(name)}" if name else "has several inputs, so each must be named"
                raise InvalidArgument(f"Model {model.name!r} {problem}. {suggest(name, inputs)}")
            samples = inputs[name].split(content, self.options.preprocessed, expects_batch=count > 1)
            if len(columns[name]) + len(samples) > limit:
                raise ResourceExhausted(
                    f"The batch is past the limit of {limit} samples (limits.batch). Split it, or stream it."
                )
            columns[name].extend(samples)
        sizes = {name: len(column) for name, column in columns.items()}
        if not (found := max(sizes.values())):
            raise InvalidArgument(f"Model {model.name!r} got an empty batch. Send at least one sample.")
        if min(sizes.values()) != found:
            raise InvalidArgument(f"Model {model.name!r} needs as many samples for each input, but got {sizes}.")
        if count and count != found:
            shapes = " and ".join(show(one.shape) for one in model.inputs)
            raise InvalidArgument(
                f"Model {model.name!r} takes {shapes} per sample, so the data holds {found} samples and not {count}. "
                "Use explain for one sample and explain_batch for several."
            )
        return list(columns.values())

    def _check_size(self) -> None:
        limits = self.model.limits
        if self.reply_bytes > limits.reply_bytes:
            raise ResourceExhausted(
                f"The reply would be past the limit of {limits.reply_bytes} bytes (limits.reply_bytes). "
                "Ask for fewer samples or classes, or set resize to false."
            )
        if self.input_bytes > limits.queue_bytes:
            raise ResourceExhausted(
                f"The decoded batch is past the limit of {limits.queue_bytes} bytes (limits.queue_bytes). Split it."
            )
