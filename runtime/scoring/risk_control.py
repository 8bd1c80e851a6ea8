"""Selective classification with statistical guarantees: fitting a rejection rule that meets a calibration target."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Literal

import numpy as np

from ..common.formatting import format_count, format_percent
from ..errors import DataError, Message
from ..results import TradeOff
from .rejection import ClassScores, RejectionRule, limit_reranked_confidence

RISK = 0.1  # The probability that a guarantee fails because the calibration sample is unrepresentative.
DEFAULT_ACCEPT = 0.95

_CALIBRATION_BIN_COUNT = 10
_BISECTION_STEP_COUNT = 30
_ROUNDING_MARGIN = 1e-3  # Stored embeddings are float16, so an image's live score or confidence differs by up to this.


def compute_binomial_cdf(count: int, trial_count: int, rate: float) -> float:
    """Return the probability of at most `count` events in `trial_count` trials, for a `rate` strictly in (0, 1)."""
    if count >= trial_count:
        return 1.0
    event_counts = np.arange(count)
    log_ratios = np.log((trial_count - event_counts) / (event_counts + 1) * rate / (1 - rate))
    log_probabilities = trial_count * math.log1p(-rate) + np.cumsum([0.0, *log_ratios])
    return float(np.exp(np.logaddexp.reduce(log_probabilities)))


def is_error_rate_supported(error_count: int, trial_count: int, rate: float, mid_p: bool = False) -> bool:
    """Test whether a sample shows that the true error rate is at most `rate`, by a one-sided binomial test.

    Args:
        error_count: The number of errors in the sample.
        trial_count: The size of the sample.
        rate: The error rate to verify.
        mid_p: Whether to use the mid-p value. With few errors, the exact test is much more conservative than `RISK`
            requires, and the mid-p test is not.

    Returns:
        Whether the p-value is at most `RISK`.
    """
    if error_count >= rate * trial_count:
        return False
    p_value = compute_binomial_cdf(error_count, trial_count, rate)
    if mid_p:
        lower_p_value = compute_binomial_cdf(error_count - 1, trial_count, rate) if error_count else 0
        p_value = (p_value + lower_p_value) / 2
    return p_value <= RISK


def compute_error_bound(error_count: int, trial_count: int, mid_p: bool = False) -> float:
    """Compute the one-sided Clopper-Pearson upper bound of an error rate.

    Args:
        error_count: The number of errors in the sample.
        trial_count: The size of the sample.
        mid_p: Whether to compute the mid-p bound instead.

    Returns:
        The lowest rate for which `is_error_rate_supported` is true.
    """
    low = 0.0
    high = 1.0
    for _ in range(_BISECTION_STEP_COUNT):
        middle = (low + high) / 2
        if is_error_rate_supported(error_count, trial_count, middle, mid_p):
            high = middle
        else:
            low = middle
    return high


def compute_min_trials(rate: float) -> int:
    """Return the number of error-free trials that are needed to verify an error rate of at most `rate`."""
    return math.ceil(math.log(RISK) / math.log1p(-rate))


def compute_calibration_error(
    confidences: Sequence[float] | np.ndarray, is_correct: Sequence[bool] | np.ndarray
) -> float:
    """Compute the expected calibration error over ten bins of equal width.

    Args:
        confidences: The confidence of each prediction, [images].
        is_correct: Whether each prediction is correct, [images].

    Returns:
        The mean absolute difference between confidence and accuracy, weighted by bin size.
    """
    values = np.asarray(confidences, float)
    bins = np.minimum(values * _CALIBRATION_BIN_COUNT, _CALIBRATION_BIN_COUNT - 1).astype(int)
    return float(np.abs(np.bincount(bins, values - np.asarray(is_correct, float))).sum() / len(values))


@dataclass(frozen=True)
class RiskCoverageCurve:
    """The number of accepted predictions and of errors among them, at each threshold.

    Attributes:
        thresholds: The distinct scores in descending order, [points].
        answer_counts: The number of predictions whose score reaches each threshold, [points].
        error_counts: The number of those predictions that are wrong, [points].
    """

    thresholds: np.ndarray
    answer_counts: np.ndarray
    error_counts: np.ndarray

    @classmethod
    def from_scores(
        cls, scores: Sequence[float] | np.ndarray, is_wrong: Sequence[bool] | np.ndarray
    ) -> "RiskCoverageCurve":
        """Return the curve of predictions with the given `scores` and `is_wrong` flags, each of shape [images]."""
        negated, point_indices, counts = np.unique(-np.asarray(scores, float), return_inverse=True, return_counts=True)
        error_counts = np.bincount(point_indices, np.asarray(is_wrong, float), len(negated))
        return cls(-negated, np.cumsum(counts), np.cumsum(error_counts).astype(int))

    @property
    def precision(self) -> np.ndarray:
        """The fraction of the accepted predictions that are correct at each threshold, [points]."""
        return 1 - self.error_counts / self.answer_counts


@dataclass(frozen=True)
class CalibrationTarget:
    """The goal of a calibration. At most one attribute is set; with none, `accept` is `DEFAULT_ACCEPT`.

    Attributes:
        accept: The fraction of the images of known classes that must get a label.
        false_accepts: The maximum fraction of the images of unknown classes that may get a label.
        min_precision: The minimum fraction of the labels that must be correct.

    Raises:
        DataError: Several attributes are set, or one is out of range.
    """

    accept: float | None = None
    false_accepts: float | None = None
    min_precision: float | None = None

    def __post_init__(self) -> None:
        if sum(value is not None for value in (self.accept, self.false_accepts, self.min_precision)) > 1:
            raise DataError(
                "Give only one of accept, false_accepts and min_precision, because each determines the others.",
                code="calibration_targets_conflict",
            )
        if self.accept is not None and not 0 < self.accept <= 1:
            raise _make_range_error("accept", self.accept, "above 0 and at most 1, such as 0.95")
        if self.false_accepts is not None and not 0 <= self.false_accepts < 1:
            raise _make_range_error("false_accepts", self.false_accepts, "at least 0 and below 1, such as 0.05")
        if self.min_precision is not None and not 0.001 <= self.min_precision < 1:
            raise _make_range_error("min_precision", self.min_precision, "at least 0.001 and below 1, such as 0.95")

    def get_parameter(self) -> tuple[Literal["accept", "false_accepts", "min_precision"], float]:
        """Return the name and the value of the attribute that is in effect."""
        if self.false_accepts is not None:
            return "false_accepts", float(self.false_accepts)
        if self.min_precision is not None:
            return "min_precision", float(self.min_precision)
        return "accept", float(self.accept or DEFAULT_ACCEPT)


def _make_range_error(parameter: str, value: float, valid_range: str) -> DataError:
    return DataError(
        f"{parameter} must be {valid_range}, but it is {value}.",
        code="calibration_target_out_of_range",
        parameter=parameter,
        value=value if math.isfinite(value) else str(value),
    )


@dataclass(frozen=True)
class CalibrationSet:
    """The scores and the ground truth of held-out images.

    Attributes:
        scores: The head's scores for each image.
        is_known: Whether the true class of each image is one of the head's classes, [images].
        is_correct: Whether the best candidate is the true class, [images].
        is_reranked: Whether a baseline method replaced the head's best candidate, [images].
    """

    scores: Sequence[ClassScores]
    is_known: np.ndarray
    is_correct: np.ndarray
    is_reranked: np.ndarray

    @cached_property
    def effective_scores(self) -> np.ndarray:
        """The best score of each image, or minus infinity if it is vetoed, because no threshold accepts it."""
        return np.array([-np.inf if scores.is_vetoed else scores.best_score for scores in self.scores])

    @cached_property
    def _confidence_inputs(self) -> np.ndarray:
        return np.array([(scores.best_score, scores.runner_up_score) for scores in self.scores]).T

    def select_images(self, mask: np.ndarray) -> "CalibrationSet":
        """Return the images for which the boolean `mask`, [images], is true."""
        scores = list(compress(self.scores, mask))
        return CalibrationSet(scores, self.is_known[mask], self.is_correct[mask], self.is_reranked[mask])

    def apply_rule(self, rule: RejectionRule) -> tuple[np.ndarray, np.ndarray]:
        """Return a mask of the images that get a label under `rule`, and the confidences. Both are [images]."""
        predictions = rule.decide_labels(self.scores, "")
        confidences = np.array([prediction.confidence for prediction in predictions])
        confidences = np.where(self.is_reranked, limit_reranked_confidence(confidences), confidences)
        is_accepted = np.array([prediction.label is not None for prediction in predictions], bool)
        return is_accepted & (confidences >= rule.min_confidence), confidences

    def compute_trade_off(self, rule: RejectionRule, is_answered: np.ndarray | None = None) -> TradeOff:
        """Return the rates that `rule` achieves on these images, or those of the mask `is_answered` if it is given."""
        if is_answered is None:
            is_answered, _ = self.apply_rule(rule)
        return TradeOff(
            threshold=rule.threshold,
            accepted=_compute_fraction(is_answered[self.is_known]),
            false_accepts=_compute_fraction(is_answered[~self.is_known]),
            min_confidence=rule.min_confidence,
            answered=float(is_answered.mean()),
            precision=_compute_fraction(self.is_correct[is_answered]),
        )

    def refit_confidence(self, rule: RejectionRule) -> RejectionRule:
        """Return `rule` with its confidence model fitted to these images, or unchanged if no class is known."""
        if not self.is_known.any():
            return rule
        best_scores, runner_up_scores = self._confidence_inputs[:, ~self.is_reranked]
        is_correct = self.is_correct[~self.is_reranked]
        model = rule.confidence_model.refit_to_calibration(best_scores, runner_up_scores, is_correct)
        return replace(rule, confidence_model=model)


def override_rule(
    rule: RejectionRule, threshold: float | None = None, min_confidence: float | None = None
) -> RejectionRule:
    """Return `rule` with a fixed `threshold`, a `min_confidence`, or both. A value of None keeps the rule's own."""
    parameters = rule.export_parameters()
    if min_confidence is not None:
        parameters["min_confidence"] = min_confidence
    return rule.apply_calibration(threshold, parameters)


def _compute_fraction(mask: np.ndarray) -> float | None:
    return float(mask.mean()) if len(mask) else None


def fit_rule(
    target: CalibrationTarget, calibration_set: CalibrationSet, rule: RejectionRule
) -> tuple[RejectionRule, list[Message]]:
    """Set the threshold or the minimum confidence of a rule so that it meets a target.

    Args:
        target: The target to meet.
        calibration_set: The held-out images.
        rule: The rule to start from.

    Returns:
        The fitted rule, and warnings about the limits of the guarantee.

    Raises:
        DataError: The images cannot verify the target.
    """
    if target.false_accepts is not None:
        return _fit_false_accept_rate(target.false_accepts, calibration_set, rule)
    if not calibration_set.is_known.any():
        raise DataError(
            "No calibration image belongs to a known class. Give each directory the name of its class.",
            code="no_known_images",
        )
    if target.min_precision is not None:
        return _fit_precision(target.min_precision, calibration_set, rule)
    return _fit_accept_rate(target.accept or DEFAULT_ACCEPT, calibration_set, rule)


def fit_alternative_rules(
    target: CalibrationTarget, calibration_set: CalibrationSet, rule: RejectionRule
) -> list[RejectionRule]:
    """Fit the rules of other common targets, to show the trade-off.

    Args:
        target: The requested target. It selects either precision targets or threshold targets.
        calibration_set: The held-out images.
        rule: The rule to start from.

    Returns:
        One rule for each target that the images can verify.
    """
    if target.min_precision is None:
        rules = []
        targets = [CalibrationTarget(accept=rate) for rate in (1, 0.99, 0.95, 0.9, 0.8, 0.5)]
        targets += [CalibrationTarget(false_accepts=rate) for rate in (0, 0.01, 0.05, 0.2)]
    else:
        rules = [rule]
        targets = [CalibrationTarget(min_precision=rate) for rate in (0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99)]
    for alternative_target in targets:
        with suppress(DataError):
            alternative_rule, _ = fit_rule(alternative_target, calibration_set, rule)
            rules.append(alternative_rule)
    return rules


def _lower_cutoff(cutoff: float, values: np.ndarray) -> float:
    """Move `cutoff` toward the next lower of `values`, so that rounding does not move a value across it."""
    gap = cutoff - values[values < cutoff].max(initial=-np.inf)
    return cutoff - float(min(gap / 2, _ROUNDING_MARGIN))


def _fit_accept_rate(
    rate: float, calibration_set: CalibrationSet, rule: RejectionRule
) -> tuple[RejectionRule, list[Message]]:
    """Set the highest threshold that accepts the fraction `rate` of the images of known classes."""
    known_scores = calibration_set.effective_scores[calibration_set.is_known]
    image_count = len(known_scores)
    scores = np.sort(known_scores[np.isfinite(known_scores)])[::-1]
    required_count = max(math.ceil(rate * image_count - 1e-9), 1)
    warnings = []
    if image_count * (1 - rate) < 3:
        text = f"With {format_count(image_count, 'image')}, the accept rate is only a rough estimate."
        warnings.append(Message("calibration_set_small", text, {"image_count": image_count}))
    if len(scores) < required_count:
        fraction = 1 - len(scores) / image_count
        text = (
            f"{format_percent(fraction)} of the images of known classes are nearer to a negative example than to any "
            "class, so no threshold accepts them. Add some of them as examples, or delete those negative examples."
        )
        if not len(scores):
            raise DataError(text, code="known_images_vetoed", fraction=fraction)
        warnings.append(Message("known_images_vetoed", text, {"fraction": fraction}))
    return override_rule(rule, _lower_cutoff(float(scores[:required_count][-1]), scores)), warnings


def _fit_false_accept_rate(
    rate: float, calibration_set: CalibrationSet, rule: RejectionRule
) -> tuple[RejectionRule, list[Message]]:
    """Set the lowest threshold whose false accept rate is verified to be at most `rate`."""
    scores = np.sort(calibration_set.effective_scores[~calibration_set.is_known])[::-1]
    image_count = len(scores)
    if not image_count:
        raise DataError(
            "Calibrating false_accepts needs images that belong to no known class. Add a directory of such images.",
            code="unknown_images_required",
        )
    bound = compute_error_bound(0, image_count)
    bound_text = (
        f"With {format_count(image_count, 'image')} of unknown classes, the lowest false accept rate that can be "
        f"verified is {format_percent(bound)}."
    )
    warnings = []
    allowed_count = 0
    if rate:
        error_counts = range(int(rate * image_count), -1, -1)
        allowed_count = next((n for n in error_counts if is_error_rate_supported(n, image_count, rate)), None)
    else:
        warnings.append(Message("false_accept_bound", bound_text, {"image_count": image_count, "bound": bound}))
    if allowed_count is None:
        required_count = compute_min_trials(rate)
        raise DataError(
            f"{bound_text} A rate of {format_percent(rate)} needs at least {required_count:,}. Add more such images.",
            code="too_few_unknown_images",
            image_count=image_count,
            required_count=required_count,
            false_accepts=rate,
            bound=bound,
        )
    # If the negative examples alone veto enough images, the threshold is kept: it still has to reject the images
    # that resemble no negative example.
    score = scores[allowed_count]
    threshold = None
    if np.isfinite(score):
        threshold = -_lower_cutoff(-float(score), -calibration_set.effective_scores)
    return override_rule(rule, threshold), warnings


def _fit_precision(
    precision: float, calibration_set: CalibrationSet, rule: RejectionRule
) -> tuple[RejectionRule, list[Message]]:
    """Set the lowest minimum confidence whose precision is verified to be at least `precision`."""
    error_rate = 1 - precision
    is_above_threshold, confidences = calibration_set.apply_rule(rule)
    image_count = int(is_above_threshold.sum())
    required_count = compute_min_trials(error_rate)
    if image_count < required_count:
        raise DataError(
            f"Verifying a precision of {format_percent(precision)} needs at least {required_count:,} images that are "
            f"not rejected as unknown, even if all are correct, but there are {image_count:,}. Add images, or lower "
            "min_precision.",
            code="too_few_calibration_images",
            image_count=image_count,
            required_count=required_count,
            min_precision=precision,
        )
    is_wrong = ~calibration_set.is_correct
    curve = RiskCoverageCurve.from_scores(confidences[is_above_threshold], is_wrong[is_above_threshold])
    # For each error count, only the point with the most answers is a candidate. The highest coverage is tried first.
    points = np.flatnonzero(np.diff(curve.error_counts, append=image_count + 1))[::-1]
    for point in points:
        error_count = int(curve.error_counts[point])
        if is_error_rate_supported(error_count, int(curve.answer_counts[point]), error_rate, mid_p=True):
            warnings = []
            if calibration_set.is_known.all():
                text = "Every calibration image belongs to a known class, so the precision holds only for such images."
                warnings.append(Message("no_unknown_images", text))
            min_confidence = _lower_cutoff(float(curve.thresholds[point]), curve.thresholds)
            return override_rule(rule, min_confidence=max(min_confidence, 0.0)), warnings

    best_point = points[np.argmin((curve.error_counts[points] + 2) / curve.answer_counts[points])]
    raise _make_precision_error(precision, int(curve.error_counts[best_point]), int(curve.answer_counts[best_point]))


def _make_precision_error(precision: float, error_count: int, answer_count: int) -> DataError:
    """Return the error for a `precision` that even the best point of the curve, with these counts, cannot verify."""
    achievable_percent = math.floor(100 * (1 - compute_error_bound(error_count, answer_count, mid_p=True)))
    summary = (
        f"A precision of {format_percent(precision)} cannot be verified: {error_count:,} of the {answer_count:,} most "
        f"confident predictions are wrong, which verifies {achievable_percent}%."
    )
    values = {
        "min_precision": precision,
        "error_count": error_count,
        "answer_count": answer_count,
        "achievable_precision": achievable_percent / 100,
    }
    if error_count < (1 - precision) * answer_count:
        return DataError(
            f"{summary} Too few predictions are confident. Add calibration images, or lower min_precision.",
            code="too_few_confident_predictions",
            **values,
        )
    return DataError(
        f"{summary} Add examples of the classes that cil eval lists as confused, or lower min_precision.",
        code="too_many_wrong_predictions",
        **values,
    )
