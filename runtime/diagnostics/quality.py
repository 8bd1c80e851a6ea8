"""The quality report, which estimates how well each class is recognized by leave-one-out cross-validation."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ..learning.calibration import judge_class_coverages
from ..learning.leave_one_out import MIN_CLASS_EXAMPLES, MIN_RECALL, LeaveOneOutReport
from ..learning.model import ModelSnapshot
from ..results import AuditedExample
from ..store.catalog import Catalog
from .label_audit import score_examples


@dataclass(frozen=True)
class WeakClass:
    """A class that has too few examples or a low recall.

    Attributes:
        label: The class name.
        examples: The number of examples.
        recognised: The leave-one-out recall, or None if the class does not have two distinct examples.
    """

    label: str
    examples: int
    recognised: float | None


@dataclass(frozen=True)
class ConfusedPair:
    """Two classes that are confused with each other.

    Attributes:
        labels: The class names, sorted.
        pictures: The number of examples of either class that are predicted as the other.
    """

    labels: tuple[str, str]
    pictures: int


@dataclass(frozen=True)
class OperatingPoint:
    """The coverage and the precision at one minimum confidence.

    Attributes:
        min_confidence: The minimum confidence.
        answered: The fraction of the examples that get a label.
        precision: The fraction of those labels that are correct, or None if no example gets a label.
    """

    min_confidence: float
    answered: float
    precision: float | None


@dataclass(frozen=True)
class Quality:
    """The quality report of a model.

    Attributes:
        judged: The number of examples that `recognised` is measured on.
        recognised: The leave-one-out accuracy, or None if there are fewer than two classes.
        weak: The weak classes, worst first.
        confused: The confused pairs of classes, worst first.
        doubtful: The state's probably mislabeled examples whose label has not been confirmed, worst first.
        min_confidence: The current minimum confidence.
        curve: The operating point at each whole percent of confidence. It is empty if no example can be scored.
    """

    judged: int
    recognised: float | None
    weak: list[WeakClass]
    confused: list[ConfusedPair]
    doubtful: list[AuditedExample]
    min_confidence: float
    curve: list[OperatingPoint]


def build_quality_report(model: ModelSnapshot) -> Quality:
    """Compute the quality report from the stored examples. No lock is held, so changes can be made concurrently.

    Args:
        model: The model.

    Returns:
        The report. It is empty if the model has no classes.

    Raises:
        DataError: Another process has purged examples since `model` was built.
    """
    scorer = model.scorer
    if scorer.head is None:
        return Quality(judged=0, recognised=None, weak=[], confused=[], doubtful=[], min_confidence=0.0, curve=[])
    report, examples = score_examples(model)

    has_several_classes = len(scorer.head.labels) > 1
    scored_examples = [example for example in examples if example.doubt is not None and has_several_classes]
    # An adapter has been trained on these examples, so their scores are optimistic even when they are left out.
    adapter_hashes = set(model.statistics.sample.hashes).difference(scorer.unseen_sample.hashes)
    unbiased_examples = [example for example in scored_examples if example.hash not in adapter_hashes]
    return Quality(
        judged=len(unbiased_examples),
        recognised=_compute_accuracy(unbiased_examples),
        weak=_find_weak_classes(model, examples),
        confused=_find_confused_pairs(scored_examples),
        doubtful=[example for example in scored_examples if _needs_review(model.catalog, example)],
        min_confidence=max(rule.min_confidence for rule in scorer.rules.values()),
        curve=_compute_curve(report.select_examples(scorer.unseen_sample.hashes)) if unbiased_examples else [],
    )


def get_confirmation_setting_name(catalog: Catalog, example_hash: str) -> str:
    """Return the name of the setting that records that a user has confirmed an example's label.

    The name contains the id of the add operation, so relabeling the example discards the confirmation.

    Args:
        catalog: The catalog of the state.
        example_hash: The hash of an example in `catalog.examples`.
    """
    return f"kept/{catalog.examples[example_hash].add.id}"


def _needs_review(catalog: Catalog, example: AuditedExample) -> bool:
    """Return whether `example` is probably mislabeled, is in the state, and has not been confirmed."""
    if not example.doubtful or example.hash not in catalog.examples:
        return False
    return get_confirmation_setting_name(catalog, example.hash) not in catalog.settings


def _compute_accuracy(examples: Sequence[AuditedExample]) -> float | None:
    """Return the fraction of the scored `examples` that get their own label, or None if none has a score."""
    is_correct = [example.likely == example.label for example in examples if example.doubt is not None]
    return round(sum(is_correct) / len(is_correct), 3) if is_correct else None


def _find_confused_pairs(examples: Sequence[AuditedExample]) -> list[ConfusedPair]:
    pair_counts = Counter(
        (min(example.label, example.likely), max(example.label, example.likely))
        for example in examples
        if example.likely and example.likely != example.label
    )
    return [ConfusedPair(labels, example_count) for labels, example_count in pair_counts.most_common()]


def _find_weak_classes(model: ModelSnapshot, examples: Sequence[AuditedExample]) -> list[WeakClass]:
    catalog = model.catalog
    needs_more = judge_class_coverages(model)
    example_counts: Counter[str] = Counter()
    for (label, _), count in catalog.counts.items():
        example_counts[label] += count
    examples_by_label = defaultdict(list)
    for example in examples:
        examples_by_label[example.label].append(example)

    weak_classes = []
    for label in catalog.labels:
        recall = _compute_accuracy(examples_by_label[label])
        # The sample in a large bundle may contain no example of a class, which does not make the class weak.
        has_low_recall = bool(examples_by_label[label]) and (recall or 0) < MIN_RECALL
        if needs_more.get(label, has_low_recall or example_counts[label] < MIN_CLASS_EXAMPLES):
            weak_classes.append(WeakClass(label, example_counts[label], recall))
    return sorted(weak_classes, key=lambda row: (row.recognised or 0, row.examples, row.label))


def _compute_curve(report: LeaveOneOutReport) -> list[OperatingPoint]:
    confidences, is_correct = report.compute_confidences()
    if not len(is_correct):
        return []
    curve = []
    for percent in range(100):
        min_confidence = percent / 100
        is_accepted = confidences >= min_confidence
        precision = round(float(is_correct[is_accepted].mean()), 3) if is_accepted.any() else None
        curve.append(OperatingPoint(min_confidence, round(float(is_accepted.mean()), 3), precision))
    return curve
