"""One request on its way through a model: checked and prepared before the engine, made into results after."""

import math
from collections.abc import Sequence
from typing import Any

from gradserve import InvalidArgument, ResourceExhausted, Result
from gradserve.options import SAMPLE_TARGETS_ADVICE
from gradserve.results import Array
from gradserve.samples import Entry
from gradserve_server.compiler.cut import mask_shape
from gradserve_server.errors import quote, suggest
from gradserve_server.request.inputs import Prepared, show
from gradserve_server.request.model import Route
from gradserve_server.request.options import PICTURES, Plan
from gradserve_server.request.placement import Overlay
from gradserve_server.request.postprocess import map_bytes, present
from gradserve_server.request.runner import Answer, Ask, Work

# Together these keep a photo's reply under gRPC's default limit of 4 MB.
_SMALL_REPLY_MAP_BYTES = 2_500_000
_SMALL_REPLY_OUTPUT_BYTES = 1_000_000


class Job:
    """Construction raises for a bad request, so that only good ones ever share a batch."""

    def __init__(
        self, plan: Plan, entries: Sequence[Entry], count: int = 0, *, large_reply: bool = True
    ) -> None:
        """`count` is the number of samples that the caller means, or 0 for any."""
        self.plan, self.model, self.options, self._large_reply = (
            plan,
            plan.model,
            plan.options,
            large_reply,
        )
        self._samples: list[list[Prepared]] = []
        self.works: list[Work] = []
        """One for each sample. Each is run once for each of the plan's routes, in that order."""
        self.input_bytes = self.reply_bytes = 0
        columns = self._columns(entries, count)
        for sample, ask in zip(
            zip(*columns, strict=True), self._asks(len(columns[0])), strict=True
        ):
            self._add(sample, ask)
        self.runs = len(self.works) * len(plan.routes)
        self.map_count = self.runs * plan.ask.count
        self.held_bytes = (
            self.input_bytes
            + self.reply_bytes
            + (0 if plan.ask.mask is None else plan.ask.mask.nbytes)
        )
        """The memory that it takes until it is answered."""

    def route_of(self, run: int) -> Route:
        return self.plan.routes[run // len(self.works)]

    def works_from(self, run: int, most: int) -> list[Work]:
        """Those of the runs from this one on that take the same route."""
        return self.works[(first := run % len(self.works)) : first + most]

    def results(self, answers: Sequence[Answer | Exception], request_id: str) -> list[Result]:
        good = [answer for answer in answers if isinstance(answer, Answer)]
        if len(good) < len(answers):
            raise next(answer for answer in answers if isinstance(answer, Exception))
        choices = [
            self.model.choice_for(route, work.shapes)
            for route in self.plan.routes
            for work in self.works
        ]
        engine = "+".join(
            dict.fromkeys([choice.engine if choice else "graph" for choice in choices])
        )
        count = len(self._samples)
        overlays = [
            self.plan.placements[run // count].overlay(
                self.works[run % count].shapes, answer.maps[0].heatmap.shape
            )
            for run, answer in enumerate(good)
        ]
        self.options = self.plan.options_for(
            frozenset([overlay.align if overlay else None for overlay in overlays])
        )
        return [
            self._result(good[row::count], overlays[row::count], sample, engine, request_id)
            for row, sample in enumerate(self._samples)
        ]

    def _asks(self, count: int) -> list[Ask]:
        """What is asked of each of that many samples."""
        plan = self.plan
        targets = plan.ask.targets
        if count > 1 and len(set(targets)) < len(targets):
            raise InvalidArgument(f"A batch's target names a class twice. {SAMPLE_TARGETS_ADVICE}")
        if plan.sample_asks and len(plan.sample_asks) != count:
            raise InvalidArgument(
                f"Got {len(plan.sample_asks)} sample_targets for {count} samples. Send one for each."
            )
        return plan.sample_asks or [plan.ask] * count

    def _add(self, sample: Sequence[Array | bytes], ask: Ask) -> None:
        plan, options = self.plan, self.options
        prepared = [
            one.prepare(data, options.preprocessed)
            for one, data in zip(self.model.inputs, sample, strict=True)
        ]
        if options.format in PICTURES:
            prepared = [
                one._replace(original=data) for one, data in zip(prepared, sample, strict=True)
            ]
            self.input_bytes += sum(
                len(data) if isinstance(data, bytes) else data.nbytes for data in sample
            )
        arrays = [one.array for one in prepared]
        self._samples.append(prepared)
        self.works.append(Work(arrays, tuple([array.shape for array in arrays]), ask))
        self.input_bytes += sum([array.nbytes for array in arrays])
        for placement in plan.placements:
            self.reply_bytes += self.model.output_bytes + plan.ask.count * map_bytes(
                placement, prepared, options
            )
        self._check_size()

    def _result(
        self,
        by_layer: list[Answer],
        overlays: list[Overlay | None],
        sample: list[Prepared],
        engine: str,
        request_id: str,
    ) -> Result:
        model, output, placements, answer = (
            self.model,
            self.plan.output,
            self.plan.placements,
            by_layer[0],
        )
        self._check_mask_shape(answer)
        small = not self._large_reply and (
            self.options.format in PICTURES or any(one.encoded for one in sample)
        )
        map_room = max(_SMALL_REPLY_MAP_BYTES // self.map_count, 4) if small else None
        predicted = int(answer.ranking.argmax())
        maps = [
            present(
                raw,
                predicted,
                output,
                placement,
                overlay,
                placement.sent(sample),
                self.options,
                map_room,
            )
            for placement, overlay, own in zip(placements, overlays, by_layer, strict=True)
            for raw in own.maps
        ]
        outputs: dict[str, Array | None] = {}
        room = _SMALL_REPLY_OUTPUT_BYTES / len(self._samples) if small else math.inf
        for name, value in zip(model.analysis.traced.output_names, answer.outputs, strict=True):
            outputs[name] = value if value.nbytes <= room else None
            room -= value.nbytes if value.nbytes <= room else 0
        return Result(
            request_id=request_id,
            maps=tuple(maps),
            predicted=predicted,
            predicted_label=output.label(predicted),
            named_outputs=outputs,
            box=placements[0].sent(sample).box,
            model=model.name,
            model_version=model.version,
            fingerprint=model.fingerprint,
            engine=engine,
            options=self.options,
        )

    def _check_mask_shape(self, answer: Answer) -> None:
        """An output of any size shows its shape only once it is computed."""
        if (mask := self.plan.ask.mask) is not None:
            output = self.plan.output
            shape = answer.outputs[self.model.analysis.traced.output_names.index(output.name)].shape
            if mask.shape != (wanted := mask_shape(shape, output)):
                raise InvalidArgument(
                    f"Output {output.name!r} takes a mask of {wanted} but got {mask.shape}."
                )

    def _columns(self, entries: Sequence[Entry], count: int) -> list[list[Any]]:
        """Each input's samples."""
        model, limit = self.model, self.model.limits.batch
        inputs = {one.name: one for one in model.inputs}
        columns: dict[str, list[Any]] = {name: [] for name in inputs}
        for name, content in entries:
            name = model.inputs[0].name if not name and len(inputs) == 1 else name
            if name not in inputs:
                problem = (
                    f"has no input {quote(name)}"
                    if name
                    else "has several inputs, so each must be named"
                )
                raise InvalidArgument(f"Model {model.name!r} {problem}. {suggest(name, inputs)}")
            samples = inputs[name].split(
                content, self.options.preprocessed, expects_batch=count > 1
            )
            if len(columns[name]) + len(samples) > limit:
                raise ResourceExhausted(
                    f"The batch is past the limit of {limit} samples (limits.batch). Split it, or stream it."
                )
            columns[name].extend(samples)
        sizes = {name: len(column) for name, column in columns.items()}
        if not (found := max(sizes.values())):
            raise InvalidArgument(
                f"Model {model.name!r} got an empty batch. Send at least one sample."
            )
        if min(sizes.values()) != found:
            raise InvalidArgument(
                f"Model {model.name!r} needs as many samples for each input, but got {sizes}."
            )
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
                "Ask for fewer samples, classes or layers, for a smaller format, or set resize to false."
            )
        if self.input_bytes > limits.queue_bytes:
            raise ResourceExhausted(
                f"The decoded batch is past the limit of {limits.queue_bytes} bytes (limits.queue_bytes). Split it."
            )
