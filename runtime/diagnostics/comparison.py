"""Paired comparison of two evaluations of the same images, to detect a regression after an update."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..common.formatting import format_count, format_names
from ..errors import DataError
from ..scoring.risk_control import compute_binomial_cdf
from .evaluation import Evaluation, Outcome, compute_metrics

SIGNIFICANCE_LEVEL = 0.05  # Applies to the test over all images, and to the family of per-class tests.


@dataclass(frozen=True)
class Difference:
    """An image whose prediction became better or worse.

    Attributes:
        path: The path or the name of the image.
        hash: The content hash of the image.
        label: The true label.
        before: The predicted label before the update, or None for unknown.
        after: The predicted label after the update, or None for unknown.
    """

    path: str
    hash: str
    label: str
    before: str | None
    after: str | None


@dataclass(frozen=True)
class ClassComparison:
    """The effect of an update on one class.

    Attributes:
        label: The class name.
        pictures: The number of compared images.
        mended: The number of fixed images.
        broken: The number of regressed images.
        regression: Whether the class is significantly worse, or was recognized before and no longer exists.
    """

    label: str
    pictures: int
    mended: int
    broken: int
    regression: bool


@dataclass(frozen=True)
class Comparison:
    """The effect of an update, over the images that neither classifier has as examples.

    Attributes:
        regression: Whether there is a regression overall or in any class.
        overall_regression: Whether the test over all images is significant.
        p_value: The p-value of the test over all images.
        before: The metrics before the update, as `compute_metrics` returns them.
        after: The metrics after the update.
        classes: The classes in which a prediction became better or worse, worst first.
        mended: The fixed images, whose prediction became better.
        broken: The regressed images, whose prediction became worse.
    """

    regression: bool
    overall_regression: bool
    p_value: float
    before: dict[str, Any]
    after: dict[str, Any]
    classes: tuple[ClassComparison, ...]
    mended: tuple[Difference, ...]
    broken: tuple[Difference, ...]

    def verdict(self) -> str:
        """Return an English summary: the numbers of fixed and regressed images, and where there is a regression."""
        counts = f"{format_count(len(self.mended), 'image')} fixed and {len(self.broken):,} regressed."
        scopes = []
        if self.overall_regression:
            scopes.append("overall")
        regressed_labels = [row.label for row in self.classes if row.regression]
        if regressed_labels:
            scopes.append(f"in {format_names(regressed_labels)}")
        if scopes:
            return f"{counts} There is a regression {' and '.join(scopes)}."
        if len(self.broken) > len(self.mended):
            return f"{counts} No regression: the difference is not statistically significant."
        return f"{counts} No regression."


def compare(after: Evaluation, before: Evaluation) -> Comparison:
    """Compare two evaluations image by image. A correct label ranks above unknown, and unknown above a wrong label.

    Args:
        after: The evaluation after the update.
        before: The evaluation of the same data before the update.

    Returns:
        The fixed and the regressed images, and the result of the significance tests.

    Raises:
        DataError: The evaluations have no image in common.
    """
    outcomes_before = {outcome.image_key: outcome for outcome in before.outcomes}
    pairs = [(outcomes_before[new.image_key], new) for new in after.outcomes if new.image_key in outcomes_before]
    if not pairs:
        raise DataError(
            "There is no image to compare on. Give images that neither bundle has as examples.",
            code="no_common_images",
        )

    fixed = []
    regressed = []
    gains_by_label = defaultdict(list)
    for old, new in pairs:
        gain = _rank_outcome(new) - _rank_outcome(old)
        gains_by_label[new.label].append(gain)
        difference = Difference(new.name, new.hash, new.label, old.prediction.label, new.prediction.label)
        if gain > 0:
            fixed.append(difference)
        elif gain < 0:
            regressed.append(difference)

    counts_by_label = {label: _count_changes(gains) for label, gains in gains_by_label.items()}
    # A class that no longer exists can never be predicted, so it needs no significance test.
    removed_labels = {old.label for old, new in pairs if _rank_outcome(old) > 0 and not new.known}
    regressed_labels = _find_regressed_labels(counts_by_label) | removed_labels
    classes = [
        ClassComparison(label, len(gains_by_label[label]), fixed_count, regressed_count, label in regressed_labels)
        for label, (fixed_count, regressed_count) in counts_by_label.items()
        if fixed_count or regressed_count
    ]
    classes.sort(key=lambda row: (not row.regression, row.mended - row.broken, row.label))

    p_value = _compute_p_value(len(fixed), len(regressed))
    is_significant = p_value <= SIGNIFICANCE_LEVEL
    return Comparison(
        regression=is_significant or bool(regressed_labels),
        overall_regression=is_significant,
        p_value=p_value,
        before=compute_metrics([old for old, _ in pairs]),
        after=compute_metrics([new for _, new in pairs]),
        classes=tuple(classes),
        mended=tuple(fixed),
        broken=tuple(regressed),
    )


def _rank_outcome(outcome: Outcome) -> int:
    """Return 1 for a correct label, 0 for unknown, and -1 for a wrong label."""
    if not outcome.is_accepted:
        return 0
    return 1 if outcome.prediction.label == outcome.label else -1


def _count_changes(gains: Sequence[int]) -> tuple[int, int]:
    """Return the numbers of positive and of negative `gains`."""
    return sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)


def _compute_p_value(fixed_count: int, regressed_count: int) -> float:
    """Return the p-value of McNemar's exact one-sided test, whose alternative is that regressions are more likely."""
    return compute_binomial_cdf(fixed_count, fixed_count + regressed_count, 0.5)


def _find_regressed_labels(counts_by_label: Mapping[str, tuple[int, int]]) -> set[str]:
    """Return the labels whose (fixed, regressed) counts are significant under Tarone's Bonferroni correction.

    The correction does not count a class that has too few changes to reach significance.
    """
    min_p_values = sorted(0.5 ** sum(counts) for counts in counts_by_label.values())
    test_count = len(min_p_values)
    for count in range(1, len(min_p_values)):
        if min_p_values[count] > SIGNIFICANCE_LEVEL / count:
            test_count = count
            break
    corrected_level = SIGNIFICANCE_LEVEL / test_count
    return {label for label, counts in counts_by_label.items() if _compute_p_value(*counts) <= corrected_level}
