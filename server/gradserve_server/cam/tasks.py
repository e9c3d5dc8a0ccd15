"""What an output means, and what can be asked of it."""

from dataclasses import dataclass, field
from typing import NamedTuple

TOP_CLASS = NO_CLASS = -1
FOREGROUND = -2
"""As a target: the top class other than 0, if any position has one."""


@dataclass(frozen=True)
class Task:
    """A kind of prediction."""

    name: str
    has_classes: bool = True
    """False if its units are quantities."""
    classes_compete: bool = False
    """Whether its logits become probabilities by a softmax, and not by a sigmoid for each."""
    default_target: int = TOP_CLASS

    def __repr__(self) -> str:
        return repr(self.name)  # A model's fingerprint holds this.


CLASSIFICATION = Task("classification", classes_compete=True)
MULTILABEL = Task("multilabel")
BINARY = Task("binary")
REGRESSION = Task("regression", has_classes=False)
SEGMENTATION = Task("segmentation", classes_compete=True, default_target=FOREGROUND)


class Question(NamedTuple):
    """One sample's options, as a row of floats, so that no option causes a compilation."""

    target: int
    logit_weight: float
    output_weight: float
    normalize: bool
    rival: int = NO_CLASS
    """The class whose score is subtracted from the target's."""


@dataclass(frozen=True)
class Scoring:
    """How to read one output."""

    task: Task
    units: int
    activation: str | None
    """The final softmax or sigmoid, if there is one."""
    threshold: float
    dense: bool
    """Whether there is a prediction at each of several positions."""
    ranks_by_output: bool = field(default=False, repr=False)
    """Whether the logits may favour another class than the output, as an ensemble's can."""

    @property
    def two_sided(self) -> bool:
        """Whether a single unit stands for two classes."""
        return self.units == 1 and self.task.has_classes

    @property
    def has_threshold(self) -> bool:
        return self.two_sided or self.activation == "Sigmoid"

    @property
    def is_vector(self) -> bool:
        """Whether it can be compared with an embedding."""
        return self.units > 1 and not self.dense

    @property
    def classes(self) -> int:
        return 2 if self.two_sided else self.units
