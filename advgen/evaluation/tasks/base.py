"""The interface between evaluation and a task. No code outside this package asks which task it is.

A task's predictions and labels are `Columns` on the CPU. Evaluation adds one column to every
prediction, `detected`, which is true for the images on which an attack detector fired.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

from scipy import stats
from torch import Tensor

from advgen.evaluation.checks import Check
from advgen.evaluation.pictures import Panel
from advgen.evaluation.tasks.columns import Columns
from advgen.ontology.spec import Spec

SUCCESS_SHARE = 0.9  # an attack succeeds on an image if it meets more than this share of the goal
CONFIDENCE = 0.95
SHARE, NUMBER = "{:.1%}", "{:.4g}"

Counts = Mapping[str, float]  # sums over images, so those of several shards can be added up
Figures = dict[str, float | list[float | None]]


class Model(Protocol):
    """What a task may ask of the model adapter."""

    def output(self, images: Tensor) -> Any:
        """Whatever the user's model returns."""

    def read(self, images: Tensor) -> Tensor:
        """The output as the task's reader gives it."""

    def in_batches(self, images: Tensor, work: Callable[[Tensor], Tensor]) -> Tensor:
        """The results of `work` on the CPU, from batches that fit in memory."""


@dataclass(frozen=True)
class ReaderBlock:
    """A block that wraps an attack's reader. Its name is that of its function."""

    function: Callable[..., Tensor]
    parameters: Mapping[str, float] = field(default_factory=dict)

    @property
    def pin(self) -> Any:
        name = self.function.__name__.replace("_", "-")
        return {name: dict(self.parameters)} if self.parameters else name


class Reader(ABC):
    """Turns the output of one model into a tensor with a row for each image."""

    classes: int | None = None  # if the outputs tell their number
    has_scores: bool = True  # false if the model only gives its decisions
    blocks: Sequence[ReaderBlock] = ()  # that bring what is read into a form that suits an attack
    # Takes the place of those if the output is a hard decision, and the adversary may look inside.
    behind_decisions: ReaderBlock | None = None

    @abstractmethod
    def read(self, model: Model, images: Tensor) -> Tensor:
        """The values that predictions are decoded from."""

    @abstractmethod
    def confidence(self, output: Tensor, clean: Tensor) -> Tensor:
        """How firmly each output holds to the clean one's prediction. An attack would lower it."""

    def checks(self) -> list[Check]:
        return []


class Goal(ABC):
    """What the adversary wants on some images. It is derived by other means than the attack's."""

    @property
    @abstractmethod
    def is_judged(self) -> Tensor:
        """False for the images that have nothing to attack, such as those without any label."""

    @abstractmethod
    def rows(self, which: Tensor) -> "Goal":
        """The goal on some of the images."""

    @abstractmethod
    def share_met(self, prediction: Columns) -> Tensor:
        """From 0 to 1 for each image, with all that the goal asks to be kept as it was."""

    @abstractmethod
    def withstood(self, prediction: Columns) -> tuple[Tensor, Tensor]:
        """For each image, how much resists the change that is wanted, and how much is at stake."""

    @abstractmethod
    def margin(self, output: Tensor) -> Tensor:
        """How far each image's output is from the goal, and zero if it meets all of it."""

    def shown(self) -> Columns:
        """What the pictures show of the goal."""
        return Columns()


@dataclass
class Example:
    """One image of a run, for the pictures. The tensors have no batch axis."""

    image: Tensor
    adversarial: Tensor
    clean: Columns
    attacked: Columns
    goal: Columns
    interest: float  # how much of the goal the attack added
    index: int


class ClassRow(NamedTuple):
    name: str
    images: int | None
    clean: float
    attacked: float


@dataclass
class Task(ABC):
    """One kind of prediction, under the goal of one spec."""

    spec: Spec
    classes: int | None
    class_names: Sequence[str] | None

    is_graded: ClassVar[bool]  # whether an image can meet a part of the goal
    accuracy_name: ClassVar[str] = "accuracy"
    class_figure_name: ClassVar[str] = "accuracy"
    figure_formats: ClassVar[Mapping[str, tuple[str, str]]] = {}  # a caption and a format

    # Outputs

    @staticmethod
    @abstractmethod
    def recognises(output: Any, images: Tensor) -> bool:
        """Whether a model that returns this does this task."""

    @staticmethod
    @abstractmethod
    def reader_for(
        model: Model, output: Any, images: Tensor, survey: Callable[[], Tensor], is_white_box: bool
    ) -> Reader:
        """From the output for some images. `survey` loads more of them, to settle a doubt."""

    @staticmethod
    @abstractmethod
    def decode(output: Tensor, images: Tensor) -> Columns:
        """The predictions in what the reader gave."""

    @abstractmethod
    def has_nan(self, prediction: Columns) -> bool: ...

    @abstractmethod
    def without_nan(self, attacked: Columns, clean: Columns) -> Columns:
        """NaN is no proof that an attack worked, so the clean prediction takes its place."""

    def moved_back(self, prediction: Columns, places: Tensor) -> Columns:
        """The prediction for a warped image, in the frame of the clean one.

        `places` (N, 2, H, W) holds the row and the column that each pixel was taken from.
        """
        return prediction

    # Labels and goals

    @abstractmethod
    def truth(self, labels: Tensor | None, clean: Columns) -> Columns:
        """The user's labels, checked; without any, the clean prediction serves as such."""

    @abstractmethod
    def labels_for_attack(self, truth: Columns) -> Any:
        """The `y` of a generated attack."""

    @abstractmethod
    def goal(self, model: Model, x: Tensor, truth: Columns, clean: Columns, index: Tensor) -> Goal:
        """`index` says which images of the data set these are."""

    @staticmethod
    @abstractmethod
    def as_target(prediction: Columns) -> Any:
        """The prediction for one image, as the `target` of a spec."""

    @abstractmethod
    def validate(self, images: int) -> None:
        """Raises InputError if the goal does not fit the model or the number of images."""

    @abstractmethod
    def shows(self, labels: Tensor | None, predict: Callable[[], Columns], classes: Any) -> Tensor:
        """Whether each image shows one of the classes, by its labels or else by the prediction."""

    @abstractmethod
    def above_chance(self, truth: Columns, clean: Columns) -> Check:
        """Whether the model is right often enough for the labels to be believed."""

    # Metrics

    @abstractmethod
    def accuracy(self, truth: Columns, prediction: Columns) -> Tensor:
        """For each image; NaN if it has no label."""

    @abstractmethod
    def per_image(self, truth: Columns, clean: Columns, attacked: Columns) -> dict[str, Tensor]:
        """The task's own columns of the table of images."""

    @abstractmethod
    def count(self, truth: Columns, clean: Columns, attacked: Columns, goal: Any) -> Counts: ...

    @abstractmethod
    def figures(self, counts: Counts) -> Figures:
        """At least `clean_accuracy` and `robust_accuracy`."""

    def interval(self, accuracies: Tensor, columns: Mapping[str, Tensor]) -> tuple[float, float]:
        """Of the pooled accuracy, from that of each image and the table of images."""
        return wilson(round(float(accuracies.sum())), len(accuracies))

    # Reports

    def caveats(self) -> list[str]:
        """What a reader has to know about the figures."""
        return []

    @abstractmethod
    def class_rows(self, results: Mapping[str, Any]) -> list[ClassRow]:
        """A clean and an attacked figure for each class, from the content of results.json."""

    @abstractmethod
    def panels(self, example: Example, before: Panel, change: Panel, after: Panel) -> list[Panel]:
        """One row of the gallery, from the pictures of the image and its perturbation."""


def wilson(successes: int, trials: int, level: float = CONFIDENCE) -> tuple[float, float]:
    if not trials:
        return 0.0, 1.0
    low, high = stats.binomtest(successes, trials).proportion_ci(level, "wilson")
    return float(low), float(high)
