"""The result types of the public API. `dataclasses.asdict` of a result is its JSON form."""

from dataclasses import dataclass, field
from typing import Any, Literal

from .errors import Message

Framing = Literal["crop", "frame"]  # Whether an example shows a box or a detected object, or a whole image.


@dataclass(frozen=True)
class ResultWithWarnings:
    """The base class of results that carry warnings.

    Attributes:
        warnings: Each warning, with its stable code and its fields.
        notes: The text of each warning.
    """

    warnings: tuple[Message, ...] = field(default=(), kw_only=True)
    notes: tuple[str, ...] = field(default=(), init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "notes", tuple(warning.text for warning in self.warnings))


@dataclass(frozen=True)
class ResultWithErrors(ResultWithWarnings):
    """The base class of results of operations that skip unreadable inputs.

    Attributes:
        errors: One error for each skipped input, with its stable code and its fields.
        unreadable: The text of each error.
    """

    errors: tuple[Message, ...] = field(default=(), kw_only=True)
    unreadable: tuple[str, ...] = field(default=(), init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "unreadable", tuple(error.text for error in self.errors))


@dataclass(frozen=True)
class Candidate:
    """One class and its score for an image.

    Attributes:
        label: The class name.
        score: A cosine similarity from -1 to 1. It is not a probability.
    """

    label: str
    score: float


@dataclass(frozen=True)
class Prediction:
    """The result of classifying one image.

    Attributes:
        label: The predicted class, or None if the image is rejected as unknown.
        score: The score of the best candidate, or 0 if there is no candidate.
        domain: The domain in which the image was scored.
        candidates: The highest-scoring classes, best first. A rejected image has them too.
        confidence: The estimated probability, from 0 to 1, that the best candidate is correct.
        reason: None if the image has a label. Otherwise a stable code for the cause, such as "low_score",
            "negative_example", "low_confidence" or "calibration_unusable".
    """

    label: str | None
    score: float
    domain: str
    candidates: tuple[Candidate, ...]
    confidence: float = 0.0
    reason: str | None = None


@dataclass(frozen=True)
class ClassInfo:
    """The example counts of one class.

    Attributes:
        label: The class name.
        examples: The total number of examples.
        taught: The number of examples that are not in the bundle.
        crop_examples: The number of examples that are boxes or detected objects.
        frame_examples: The number of examples that are whole images. Those of formats 1 to 3 are in neither count.
    """

    label: str
    examples: int
    taught: int
    crop_examples: int = 0
    frame_examples: int = 0


@dataclass(frozen=True)
class DomainInfo:
    """A summary of one domain.

    Attributes:
        name: The domain name.
        classes: The number of classes that have examples in the domain.
        examples: The number of examples in the domain.
        prompts: Whether the domain has trained prompts.
        missing: The number of additional shared classes that the domain needs before it becomes active.
    """

    name: str
    classes: int
    examples: int
    prompts: bool
    missing: int


@dataclass(frozen=True)
class CalibrationStatus(ResultWithWarnings):
    """The state of a calibration after the latest change. The figures are measured on its held-out images.

    Attributes:
        status: "current"; "unusable" if it makes every prediction of one or more domains unknown; "stale" if it is of
            format 1 or 2 and the classes have changed; or "pending" if the encoder has yet to embed its images.
        target: The requested rate by its name, such as `{"min_precision": 0.95}`. It is empty for formats 1 and 2.
        images: The number of held-out images in use.
        coverage: The fraction of them that get a label, or None if it is not measured.
        precision: The fraction of those labels that are correct, or None if there are none.
        class_coverages: For each class that has held-out images, the fraction of them that get a label.
        unverified_classes: The classes that have no held-out image.
        unverified_domains: The domains that have too few held-out images to verify the target by themselves.
        unusable_domains: The domains in which every prediction is unknown, because the target cannot be met.
    """

    status: str
    target: dict[str, float] = field(default_factory=dict, hash=False)
    images: int = 0
    coverage: float | None = None
    precision: float | None = None
    class_coverages: dict[str, float] = field(default_factory=dict, hash=False)
    unverified_classes: tuple[str, ...] = ()
    unverified_domains: tuple[str, ...] = ()
    unusable_domains: tuple[str, ...] = ()


@dataclass(frozen=True)
class Contents(ResultWithWarnings):
    """A summary of a run, or of a bundle with its state.

    Attributes:
        encoder: The encoder name.
        classes: The classes and their example counts.
        domains: The domains and their example counts.
        masked: The labels of the bundle's classes that the state has removed.
        none_examples: The number of negative examples.
        state: The path of the state, or of the run's database.
        state_examples: The number of examples in that file.
        calibration: The `status` of `calibration_details`, or None if the default rule applies.
        min_confidence: The stored confidence below which a prediction is unknown, or 0. A target may require more.
        calibration_details: The calibration's target and figures. Only a caller that builds the model sets it.
    """

    encoder: str
    classes: tuple[ClassInfo, ...]
    domains: tuple[DomainInfo, ...]
    masked: tuple[str, ...]
    none_examples: int
    state: str
    state_examples: int
    calibration: str | None
    min_confidence: float = 0.0
    calibration_details: CalibrationStatus | None = None


@dataclass(frozen=True)
class ExampleInfo:
    """The metadata of one stored example.

    Attributes:
        hash: The content hash, which identifies the example.
        label: The class name, or None for a negative example.
        domain: The domain name.
        name: The name of the source file, or an empty string.
        time: The time at which the example was added.
        device: The name of the device that added it.
        correction: Whether the image was misclassified when it was added.
        has_picture: Whether a crop of the image is stored.
        framing: "crop" for a box or a detected object, "frame" for a whole image, or None if it is not recorded.
    """

    hash: str
    label: str | None
    domain: str
    name: str
    time: str
    device: str
    correction: bool
    has_picture: bool
    framing: Framing | None = None


@dataclass(frozen=True)
class ChangeInfo:
    """One entry of the change history.

    Attributes:
        id: The change id, which `undo` and `redo` accept.
        time: The time at which the change was made.
        device: The name of the device that made it.
        summary: An English description. It may change in any release.
        undone: Whether the change is undone.
        undoes: The id of the change that this one undoes, if any.
        automatic: Whether the change was caused by another change or by a new bundle.
        code: A stable snake_case identifier of the kind of change.
        fields: The JSON-serializable values that `summary` mentions, by name.
        can_undo: Whether `undo` can be applied to the change.
        can_redo: Whether `redo` can be applied to the change.
        purged: Whether a purge has erased everything that the change added or removed.
    """

    id: str
    time: str
    device: str
    summary: str
    undone: bool
    undoes: str | None = None
    automatic: bool = False
    code: str = ""
    fields: dict[str, Any] = field(default_factory=dict, hash=False)
    can_undo: bool = False
    can_redo: bool = False
    purged: bool = False


@dataclass(frozen=True)
class Relabelled:
    """A stored example whose label an add operation changed.

    Attributes:
        name: The name of the source file, or a prefix of the example's hash.
        old: The previous label, or None for a negative example.
        new: The new label, or None for a negative example.
    """

    name: str
    old: str | None
    new: str | None


@dataclass(frozen=True)
class ClassReport:
    """The leave-one-out validation result of one class.

    Attributes:
        label: The class name.
        examples: The number of examples of the class.
        held_out: The leave-one-out recall, or None if the class has too few distinct examples or is the only class.
        resembles: The label of a class that scores almost as high on these examples, if there is one.
        needs_more: Whether the class needs more examples.
    """

    label: str
    examples: int
    held_out: float | None
    resembles: str | None
    needs_more: bool


@dataclass(frozen=True)
class AuditedExample:
    """The leave-one-out check of one example's label.

    Attributes:
        hash: The content hash of the example.
        name: The name of the source file, or an empty string.
        label: The stored label.
        likely: The label that is predicted when the example is left out, or None for unknown.
        doubt: The label error score from 0 to 1, or None if the class has no other distinct example.
        doubtful: Whether the stored label is probably wrong.
    """

    hash: str
    name: str
    label: str
    likely: str | None
    doubt: float | None
    doubtful: bool


@dataclass(frozen=True)
class Lesson(ResultWithErrors):
    """The result of an add operation.

    Attributes:
        added: The number of new examples.
        duplicates: The number of images that were already stored with the same label.
        corrections: The number of images that were misclassified before the operation.
        relabelled: The stored examples whose label changed.
        classes: The validation result of each class in the operation.
        change: The change id, which `undo` accepts, or None if nothing changed.
        doubtful: The added examples that are probably mislabeled, highest label error score first.
        domains: The domains to which the examples were assigned.
        coverage_before: The fraction of the calibration's held-out images that got a label before the operation, or
            None without such images.
        coverage_after: The same fraction after the rejection rule was refitted.
    """

    added: int
    duplicates: int
    corrections: int
    relabelled: tuple[Relabelled, ...]
    classes: tuple[ClassReport, ...]
    change: str | None
    doubtful: tuple[AuditedExample, ...] = ()
    domains: tuple[str, ...] = ()
    coverage_before: float | None = None
    coverage_after: float | None = None


@dataclass(frozen=True)
class MergeReport:
    """The result of merging another state into this one.

    Attributes:
        changes: The number of imported changes.
        added: The number of imported examples.
        removed: The number of local examples that the other state had removed.
        stayed_removed: The number of the other state's examples that a later local removal excludes.
        new_classes: The labels of the imported classes.
        namesakes: The labels of classes that both states created independently, and that the merge joins.
        dormant: The number of imported examples that are inactive, because they cannot be embedded for this bundle.
        coverage_before: The fraction of the calibration's held-out images that got a label before the merge, or None
            without such images or in a dry run.
        coverage_after: The same fraction after the rejection rule was refitted.
    """

    changes: int
    added: int
    removed: int
    stayed_removed: int
    new_classes: tuple[str, ...]
    namesakes: tuple[str, ...]
    dormant: int
    coverage_before: float | None = None
    coverage_after: float | None = None


@dataclass(frozen=True)
class TradeOff:
    """One operating point of the rejection rule, measured on the calibration images.

    Attributes:
        threshold: The minimum score.
        accepted: The fraction of the images of known classes that get a label, or None if there are none.
        false_accepts: The fraction of the images of unknown classes that get a label, or None if there are none.
        min_confidence: The minimum confidence.
        answered: The fraction of all images that get a label.
        precision: The fraction of those labels that are correct, or None if no image gets a label.
    """

    threshold: float
    accepted: float | None
    false_accepts: float | None
    min_confidence: float
    answered: float
    precision: float | None


@dataclass(frozen=True)
class SeldomAnswered:
    """A class for which fewer than half of the calibration images get a label.

    Attributes:
        label: The class name.
        pictures: The number of calibration images of the class.
        answered: The fraction of them that get a label.
    """

    label: str
    pictures: int
    answered: float


@dataclass(frozen=True)
class Calibration(ResultWithErrors):
    """The result of calibrating the rejection rule.

    Attributes:
        chosen: The operating point that meets the requested target. Its rates cover all domains. Its threshold and its
            minimum confidence are those of the domain with the most images.
        curve: That operating point and those of other common targets, in ascending order of strictness.
        known: The number of calibration images of known classes.
        foreign: The number of calibration images of unknown classes.
        taught: The number of images that were skipped because they are stored examples.
        seldom_answered: The classes with low coverage, lowest first.
        parameters: The confidence model's parameters and `min_confidence`, in the domain with the most images.
        thresholds: The threshold of each domain.
    """

    chosen: TradeOff
    curve: tuple[TradeOff, ...]
    known: int
    foreign: int
    taught: int
    seldom_answered: tuple[SeldomAnswered, ...]
    parameters: dict[str, float]
    thresholds: dict[str, float] = field(default_factory=dict)
