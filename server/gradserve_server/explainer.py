"""The server's core without a socket."""

import uuid
from typing import Any, Unpack

from gradserve import ModelInfo, Options, Result
from gradserve.options import OptionKeywords
from gradserve.results import with_sample
from gradserve.samples import Batch, Entry, Sample, batch_entries, sample_entries, with_samples
from gradserve_server.engines import conversion
from gradserve_server.models.jobs import Job
from gradserve_server.models.opening import open_model
from gradserve_server.models.plans import Plan
from gradserve_server.settings import Limits, ModelSettings, validate


class Explainer:
    """Explains a Keras model in memory, or any source that `gradserve serve` takes.

    The keywords are a model's keys in the settings file, such as `labels`, `layer` and `engine`. The
    weights are read once, here: make a new `Explainer` after further training. Threads may share one.
    """

    def __init__(self, model_or_source: Any, *, name: str = "model", **settings: Any) -> None:
        try:
            self._model = open_model(name, model_or_source, validate(ModelSettings, settings), Limits())
        finally:
            conversion.stop(wait=True)

    @property
    def info(self) -> ModelInfo:
        return self._model.info

    def explain(self, sample: Sample, **options: Unpack[OptionKeywords]) -> Result:
        """As `gradserve.Client.explain`."""
        return with_sample(self._explain(sample_entries(sample), 1, Options(**options))[0], sample)

    def explain_batch(self, batch: Batch, **options: Unpack[OptionKeywords]) -> list[Result]:
        """As `gradserve.Client.explain_batch`."""
        entries, count = batch_entries(batch)
        return with_samples(self._explain(entries, count, Options(**options)), batch, entries)

    def _explain(self, entries: list[Entry], count: int, options: Options) -> list[Result]:
        job = Job(Plan(self._model, options), entries, count)
        answers = [answer for route in job.plan.routes for answer in self._model.compute(route, job.works)]
        return job.results(answers, uuid.uuid4().hex)
