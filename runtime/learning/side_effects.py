"""Measuring what an add operation did to the calibration, and to the classes and domains that it did not touch."""

from dataclasses import replace

import numpy as np

from ..common.formatting import format_names, format_percent, quote_name
from ..errors import Message
from ..results import Lesson
from ..scoring.scorer import Scorer
from ..scoring.statistics import ExampleTable, group_indices
from .calibration import judge_class_coverages
from .model import ModelSnapshot

_MIN_REPORTED_DROP = 0.05  # Of the calibration's coverage, or of a domain's accuracy.
_MIN_REPORTED_CLASS_DROP = 0.3
_MIN_REGRESSION_COUNT = 3  # A smaller net number of newly misclassified examples is noise.
_MAX_COMPARED_EXAMPLES = 512  # In each domain.
_MAX_SCORED_PAIRS = 2_000_000  # The number of (example, class) pairs that are scored for one model.


def report_side_effects(before: ModelSnapshot, after: ModelSnapshot, lesson: Lesson) -> Lesson:
    """Compare the models around an add operation.

    Args:
        before: The model before the operation.
        after: The model after it.
        lesson: The result of the operation.

    Returns:
        `lesson`, with the calibration's coverage and a warning for each regression.
    """
    lesson = replace(lesson, warnings=(*lesson.warnings, *_find_regressions(before, after)))
    return _report_calibration(before, after, lesson)


def _find_regressions(before: ModelSnapshot, after: ModelSnapshot) -> list[Message]:
    """Return warnings about the domains and the classes that got no new example, and whose accuracy fell."""
    if before.scorer.head is None or after.scorer.head is None or after.ranker is not None:
        return []
    sample = before.scorer.unseen_sample
    old_counts = before.catalog.counts
    new_counts = after.catalog.counts
    sample = sample[np.array([new_counts[group] == old_counts[group] for group in sample.list_groups()], bool)]
    max_count = int(np.clip(_MAX_SCORED_PAIRS // len(after.scorer.head.labels), 64, _MAX_COMPARED_EXAMPLES))
    rows = [index for indices in group_indices(sample.domains).values() for index in indices[:max_count]]
    examples = sample[np.array(rows, int)]
    if not len(examples):
        return []
    was_correct, was_valid = _classify_left_out(before.scorer, examples)
    is_correct, is_valid = _classify_left_out(after.scorer, examples)
    is_valid &= was_valid

    def find_drops(names: np.ndarray, min_drop: float) -> list[tuple[str, float, float, int]]:
        """Return each of `names` whose accuracy fell, with both accuracies and its example count, worst first."""
        drops = []
        for name, indices in group_indices(names[is_valid]).items():
            old_count = int(was_correct[is_valid][indices].sum())
            new_count = int(is_correct[is_valid][indices].sum())
            if old_count - new_count >= max(_MIN_REGRESSION_COUNT, min_drop * len(indices)):
                drops.append((name, old_count / len(indices), new_count / len(indices), len(indices)))
        return sorted(drops, key=lambda drop: drop[2] - drop[1])

    warnings = []
    for domain, old_accuracy, new_accuracy, count in find_drops(examples.domains, _MIN_REPORTED_DROP):
        text = (
            f"The leave-one-out accuracy of {count:,} earlier examples in domain {quote_name(domain)} fell from "
            f"{format_percent(old_accuracy)} to {format_percent(new_accuracy)}. Add more images like the new ones, "
            "or undo this change."
        )
        fields = {"domain": domain, "before": old_accuracy, "after": new_accuracy, "count": count}
        warnings.append(Message("domain_accuracy_fell", text, fields))
    if drops := find_drops(examples.labels, _MIN_REPORTED_CLASS_DROP):
        labels = [label for label, *_ in drops]
        _, old_accuracy, new_accuracy, _ = drops[0]
        text = (
            f"The leave-one-out recall of {format_names(labels, 3)} fell; that of {quote_name(labels[0])} from "
            f"{format_percent(old_accuracy)} to {format_percent(new_accuracy)}. Add more examples of those classes, "
            "or undo this change."
        )
        fields = {"labels": labels, "before": [drop[1] for drop in drops], "after": [drop[2] for drop in drops]}
        warnings.append(Message("class_recall_fell", text, fields))
    return warnings


def _classify_left_out(scorer: Scorer, examples: ExampleTable) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each example's own class ranks first when it is left out, and whether that can be measured."""
    assert scorer.head is not None
    is_correct = np.zeros(len(examples), bool)
    is_valid = np.zeros(len(examples), bool)
    for indices in group_indices(examples.domains).values():
        scores = scorer.head.score_leave_one_out(examples[np.array(indices)])
        is_valid[indices] = scores.is_valid
        is_correct[indices] = scores.is_valid & (scores.own >= scores.runner_up)
    # An example that the lookup assigns to another domain must be classified correctly there too.
    for index in np.flatnonzero(is_correct):
        key = examples.keys[index].astype(np.float32)
        domain = scorer.router.find_domain(key)
        if domain != examples.domains[index]:
            image_scores = scorer.score_embedding(examples.embeddings[index].astype(np.float32), domain, key)
            is_correct[index] = image_scores.candidates[0].label == examples.labels[index]
    return is_correct, is_valid


def _report_calibration(before: ModelSnapshot, after: ModelSnapshot, lesson: Lesson) -> Lesson:
    """Add the coverages and the calibration's warnings, and judge `needs_more` by coverage where it is measured."""
    status = after.calibration_status
    if status is None:
        return lesson
    old_coverage = before.get_coverage()
    new_coverage = status.coverage
    warnings = list(status.warnings)
    if old_coverage is not None and new_coverage is not None and old_coverage - new_coverage >= _MIN_REPORTED_DROP:
        text = (
            f"The calibration's coverage fell from {format_percent(old_coverage)} to {format_percent(new_coverage)} "
            "of its held-out images. Add more examples of the classes that are confused, or undo this change."
        )
        warnings.append(Message("coverage_fell", text, {"before": old_coverage, "after": new_coverage}))
    needs_more = judge_class_coverages(after)
    classes = tuple(
        replace(report, needs_more=needs_more.get(report.label, report.needs_more)) for report in lesson.classes
    )
    return replace(
        lesson,
        classes=classes,
        coverage_before=old_coverage,
        coverage_after=new_coverage,
        warnings=(*lesson.warnings, *warnings),
    )
