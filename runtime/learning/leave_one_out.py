"""The leave-one-out report on stored examples, for post-add validation, the quality report and the label audit."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from ..common.formatting import format_names, quote_name
from ..common.names import NEGATIVE_LABEL
from ..errors import Message
from ..results import AuditedExample, Candidate, ClassReport, Lesson
from ..scoring.corrections import NEGATIVE_CLASS
from ..scoring.domains import WARNING_OUTLIER_RATIO
from ..scoring.leave_one_out import LeaveOneOutScores
from ..scoring.rejection import SCORE_DECIMALS, ClassScores
from ..scoring.scorer import Scorer
from ..scoring.statistics import ExampleTable, Group, group_indices
from ..store.transaction import NewExample
from .model import ModelSnapshot
from .tables import MissingVectorsError

MIN_CLASS_EXAMPLES = 5  # A class with fewer examples needs more.
MIN_RECALL = 0.8  # A class with a lower leave-one-out recall needs more examples.
LABEL_ERROR_THRESHOLD = 0.8  # An example with a higher label error score is probably mislabeled.

_SIMILAR_CLASS_MARGIN = 0.15  # Another class that scores within this of an example's own class resembles it.
_MIN_SIMILAR_FRACTION = 0.25  # The fraction of a class's examples for which that must hold.
_BATCH_SIZE = 1024  # rows
_MAX_SUMMARIZED_PER_GROUP = 32  # Post-add validation summarizes a group from this many examples.
_MAX_AUDITED_EXAMPLES = 4096  # Post-add validation checks the labels of this many added examples.
_MAX_LISTED_WARNINGS = 3


@dataclass(frozen=True)
class LeaveOneOutReport:
    """The leave-one-out scores of a set of examples, and the summaries that derive from them.

    Attributes:
        scorer: The scorer that the examples belong to. It has a head.
        hashes: The hash of each example, [examples].
        labels: The stored label of each example, [examples].
        domains: The domain of each example, [examples].
        weights: The weight of each example, [examples].
        scores: The leave-one-out scores.
    """

    scorer: Scorer
    hashes: np.ndarray
    labels: np.ndarray
    domains: np.ndarray
    weights: np.ndarray
    scores: LeaveOneOutScores

    def __len__(self) -> int:
        return len(self.hashes)

    def select_examples(self, hashes: Iterable[str]) -> "LeaveOneOutReport":
        """Return the report on the examples whose hash is in `hashes`."""
        selected_hashes = set(hashes)
        return self._select_rows(np.array([example_hash in selected_hashes for example_hash in self.hashes], bool))

    def audit_labels(self, file_names: Mapping[str, str]) -> list[AuditedExample]:
        """Check the label of each example.

        Args:
            file_names: The name of the source file, by example hash. Missing names are reported as empty.

        Returns:
            The examples in descending order of label error score. Those that have no score are last.
        """
        scores = self.scores
        error_scores = np.empty(len(self))
        thresholds = np.empty(len(self))
        for domain, indices in group_indices(self.domains).items():
            rule = self.scorer.default_rules[domain]
            # Only the margin counts, because an unusual image has a low score under its correct label too.
            margin_model = replace(rule.confidence_model, score_weight=0)
            confidences = margin_model.compute_confidence(scores.own[indices], scores.runner_up[indices])
            error_scores[indices] = (1 - confidences).round(SCORE_DECIMALS)
            thresholds[indices] = rule.threshold
        is_rejected = np.maximum(scores.own, scores.runner_up) < thresholds

        examples = []
        for index, (example_hash, label) in enumerate(zip(self.hashes, self.labels, strict=True)):
            if is_rejected[index]:
                predicted_label = None
            elif scores.runner_up[index] > scores.own[index]:
                predicted_label = self._class_labels[scores.runner_up_class[index]]
            else:
                predicted_label = label
            error_score = float(error_scores[index])
            examples.append(
                AuditedExample(
                    hash=example_hash,
                    name=file_names.get(example_hash, ""),
                    label=label,
                    likely=predicted_label,
                    doubt=None if np.isnan(error_score) else error_score,
                    doubtful=predicted_label != label and error_score >= LABEL_ERROR_THRESHOLD,
                )
            )
        return sorted(examples, key=lambda example: (example.doubt is None, -(example.doubt or 0), example.hash))

    def summarize_classes(self) -> list[ClassReport]:
        """Return the recall and the most similar class for each label in the report, sorted by label."""
        groups = self.scorer.statistics.groups
        group_rows = group_indices(groups.labels)
        reports = []
        for label, indices in sorted(group_indices(self.labels).items()):
            class_report = self._select_rows(indices)
            recall = class_report._compute_recall()
            total_weight = groups.weights[group_rows[label]].sum()
            reports.append(
                ClassReport(
                    label=label,
                    examples=int(groups.counts[group_rows[label]].sum()),
                    held_out=recall,
                    resembles=class_report._find_similar_class(),
                    needs_more=bool(recall is None or recall < MIN_RECALL or total_weight < MIN_CLASS_EXAMPLES - 1),
                )
            )
        return reports

    def compute_confidences(self) -> tuple[np.ndarray, np.ndarray]:
        """Apply the active rejection rules to the examples that have a valid score.

        Returns:
            The confidence of each, or -1 if no minimum confidence would accept it; and whether its best class is
            correct. Both have the shape [valid examples].
        """
        best_scores, second_scores, is_correct = self.scores.rank_scores()
        confidences = np.empty(len(best_scores))
        for index, row in enumerate(np.flatnonzero(self.scores.is_valid)):
            label = self.labels[row] if is_correct[index] else self._class_labels[self.scores.runner_up_class[row]]
            candidates = (Candidate(label, best_scores[index]), Candidate("", second_scores[index]))
            prediction = self.scorer.decide_label(ClassScores(candidates, -1.0), self.domains[row])
            confidences[index] = prediction.confidence if prediction.reason in (None, "low_confidence") else -1
        return confidences, is_correct

    @property
    def _class_labels(self) -> list[str]:
        assert self.scorer.head is not None
        return self.scorer.head.labels

    @property
    def _thresholds(self) -> np.ndarray:
        return np.array([self.scorer.rules[domain].threshold for domain in self.domains])

    def _select_rows(self, rows: np.ndarray | list[int]) -> "LeaveOneOutReport":
        scores = LeaveOneOutScores(*(getattr(self.scores, column.name)[rows] for column in fields(self.scores)))
        return LeaveOneOutReport(
            self.scorer, self.hashes[rows], self.labels[rows], self.domains[rows], self.weights[rows], scores
        )

    def _compute_recall(self) -> float | None:
        """Return the weighted fraction of the valid examples that get their own label, or None if none is valid."""
        scores = self.scores
        if not scores.is_valid.any():
            return None
        is_correct = (scores.own > scores.runner_up) & (scores.own >= self._thresholds)
        return round(float(np.average(is_correct[scores.is_valid], weights=self.weights[scores.is_valid])), 3)

    def _find_similar_class(self) -> str | None:
        """Return the label of the runner-up that is close for enough of the examples, if there is one."""
        scores = self.scores
        is_clearly_lower = scores.runner_up < scores.own - _SIMILAR_CLASS_MARGIN  # False where `own` is NaN.
        is_close = (scores.runner_up >= self._thresholds) & ~is_clearly_lower
        votes = np.bincount(scores.runner_up_class, np.where(is_close, self.weights, 0))
        if votes.max() < _MIN_SIMILAR_FRACTION * self.weights.sum():
            return None
        return self._class_labels[votes.argmax()]


def evaluate_examples(scorer: Scorer, tables: Iterable[ExampleTable]) -> LeaveOneOutReport:
    """Compute the leave-one-out report on some examples, with bounded memory.

    Args:
        scorer: A scorer that has a head.
        tables: Examples that the head was fitted to, with their weights.

    Returns:
        The report, in the order of the rows.
    """
    head = scorer.head
    assert head is not None
    row_columns = []
    score_columns = []
    for table in _iterate_batches(scorer.statistics.sample[:0], tables):
        scores = head.score_leave_one_out(table)
        row_columns.append((table.hashes, table.labels, table.domains, table.weights))
        score_columns.append([getattr(scores, column.name) for column in fields(scores)])
    hashes, labels, domains, weights = map(np.concatenate, zip(*row_columns, strict=True))
    scores = LeaveOneOutScores(*map(np.concatenate, zip(*score_columns, strict=True)))
    return LeaveOneOutReport(scorer, hashes, labels, domains, weights, scores)


def _iterate_batches(empty_table: ExampleTable, tables: Iterable[ExampleTable]) -> Iterator[ExampleTable]:
    """Concatenate consecutive `tables` into one or more batches of about `_BATCH_SIZE` rows."""
    pending_tables = []
    row_count = 0
    for table in tables:
        pending_tables.append(table)
        row_count += len(table)
        if row_count >= _BATCH_SIZE:
            yield ExampleTable.concatenate(pending_tables)
            pending_tables = []
            row_count = 0
    yield ExampleTable.concatenate([empty_table, *pending_tables])


def evaluate_all_examples(model: ModelSnapshot) -> LeaveOneOutReport:
    """Compute the leave-one-out report on every example whose embedding is available.

    Args:
        model: A model that has at least one class.

    Returns:
        The report on the store's examples, followed by the examples in the bundle's sample.

    Raises:
        MissingVectorsError: Another process has purged examples since the model was built.
    """
    own_examples = model.catalog.own_examples

    def iterate_tables() -> Iterator[ExampleTable]:
        for group in sorted({(example.label, example.domain) for example in own_examples}):
            table = model.load_group(group)
            if table is not None:
                yield table
        own_hashes = {example.hash for example in own_examples}
        sample = model.statistics.sample
        yield sample[np.array([example_hash not in own_hashes for example_hash in sample.hashes], bool)]

    return evaluate_examples(model.scorer, iterate_tables())


def validate_added_examples(model: ModelSnapshot, lesson: Lesson, examples: Sequence[NewExample]) -> Lesson:
    """Report how well the classes of an add operation are recognized, and what would improve them.

    Args:
        model: The model after the operation.
        lesson: The result of the operation.
        examples: The examples of the operation.

    Returns:
        `lesson` with its `classes` and `doubtful` fields set, and with additional warnings.
    """
    groups = {(example.label, example.domain) for example in examples}
    warnings = [
        *lesson.warnings,
        *_get_pending_domain_warnings(model, examples),
        *_get_lighting_warnings(model.scorer, groups),
    ]
    # The head's leave-one-out scores do not describe a baseline's classifier.
    if model.scorer.head is None or not model.method.uses_shared_head:
        return replace(lesson, warnings=tuple(warnings))

    stride = len(examples) // _MAX_AUDITED_EXAMPLES + 1
    file_names = {example.hash: example.name for example in examples[::stride] if example.label != NEGATIVE_LABEL}
    summarized_hashes: list[str] = []

    def iterate_tables() -> Iterator[ExampleTable]:
        for group in sorted(groups):
            table = model.load_group(group)
            if table is not None:
                summarized_hashes.extend(table.hashes[:_MAX_SUMMARIZED_PER_GROUP])
                is_selected = np.array([example_hash in file_names for example_hash in table.hashes], bool)
                is_selected[:_MAX_SUMMARIZED_PER_GROUP] = True
                yield table[is_selected]

    try:
        report = evaluate_examples(model.scorer, iterate_tables())
    except MissingVectorsError:  # Another process has already purged the examples.
        return replace(lesson, warnings=tuple(warnings))

    classes = report.select_examples(summarized_hashes).summarize_classes()
    if len(classes) <= _MAX_LISTED_WARNINGS:
        warnings += _get_duplicate_warnings(classes)
    has_competitor = len(model.scorer.head.labels) > 1 or NEGATIVE_CLASS in model.scorer.extra_prototypes.classes
    if classes and not has_competitor:
        classes = [replace(classes[0], held_out=None)]  # With no competitor, nearly any image would be recognized.
        warnings.append(_make_single_class_warning(classes[0].label))
    suspects = [example for example in report.select_examples(file_names).audit_labels(file_names) if example.doubtful]
    warnings += _get_label_error_warnings(suspects)
    return replace(lesson, classes=tuple(classes), doubtful=tuple(suspects), warnings=tuple(warnings))


def _get_pending_domain_warnings(model: ModelSnapshot, examples: Sequence[NewExample]) -> list[Message]:
    warnings = []
    for domain in dict.fromkeys(example.domain for example in examples):
        if domain in model.catalog.pending_domains:
            warning = model.catalog.describe_pending_domain(domain)
            text = f"{warning.text} Its examples are stored, and will be used from then on."
            warnings.append(replace(warning, text=text))
    return warnings


def _get_lighting_warnings(scorer: Scorer, groups: set[Group]) -> list[Message]:
    """Return one warning if any of `groups` is an outlier in its domain, or lies outside its main condition."""
    all_groups = scorer.statistics.groups
    outliers = all_groups[(scorer.outlier_ratios > WARNING_OUTLIER_RATIO) & (all_groups.counts > 1)]
    outlier_groups = set(outliers.list_groups())
    for domain, conditions in scorer.conditions.items():
        outlier_groups.update((label, domain) for label in set().union(*conditions.labels) - conditions.labels[0])
    labels = sorted({label for label, _ in outlier_groups & groups})
    if not labels:
        return []
    text = (
        f"The images of {format_names(labels)} differ from most others in lighting or background. If other classes "
        "will appear in those conditions too, add a few known classes there, and these images again, with "
        "--domain NAME."
    )
    return [Message("unusual_lighting", text, {"labels": labels})]


def _get_duplicate_warnings(classes: Sequence[ClassReport]) -> list[Message]:
    return [
        Message(
            "near_duplicate_examples",
            f"The images of {quote_name(report.label)} are nearly identical. Vary the angle, distance and lighting.",
            {"label": report.label},
        )
        for report in classes
        if report.held_out is None and report.examples > 1
    ]


def _make_single_class_warning(label: str) -> Message:
    text = (
        f"{quote_name(label)} is the only class, so any similar object gets its label, even a damaged one. Add the "
        "objects that it must be distinguished from, as another class or as negative examples (--none)."
    )
    return Message("single_class", text, {"label": label})


def _get_label_error_warnings(suspects: Sequence[AuditedExample]) -> list[Message]:
    """Return a warning for each of the first few `suspects`, and one that counts the others."""
    warnings = []
    for example in suspects[:_MAX_LISTED_WARNINGS]:
        subject = quote_name(example.name) if example.name else "An image"
        label = quote_name(example.label)
        if example.likely is None:
            text = f"{subject} is unlike the other images of {label}. Check its label."
        else:
            text = f"{subject} looks more like {quote_name(example.likely)} than {label}. Check its label."
        values = {"name": example.name, "label": example.label, "likely": example.likely}
        warnings.append(Message("suspected_label_error", text, values))
    unlisted_count = len(suspects) - _MAX_LISTED_WARNINGS
    if unlisted_count > 0:
        text = f"More labels may be wrong: {unlisted_count:,}. Run cil audit to list them."
        warnings.append(Message("more_label_errors", text, {"count": unlisted_count}))
    return warnings
