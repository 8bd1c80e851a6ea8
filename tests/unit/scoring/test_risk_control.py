"""The statistical guarantees of calibration."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import beta, binom

from cil.runtime import Candidate, DataError
from cil.runtime.scoring.rejection import ClassScores, ConfidenceModel, RejectionRule
from cil.runtime.scoring.risk_control import (
    CalibrationSet,
    CalibrationTarget,
    compute_binomial_cdf,
    compute_error_bound,
    fit_rule,
)

BASE_RULE = RejectionRule(0.0, ConfidenceModel(0.0, 10.0, 0.0, -1.0))
LOW_SCORES = np.linspace(0.01, 0.3, 200)


def make_calibration_set(scores, is_known, is_correct=None):
    class_scores = [ClassScores((Candidate("a", score), Candidate("b", 0.0)), -1.0) for score in scores]
    is_correct = is_known if is_correct is None else is_correct
    return CalibrationSet(class_scores, np.array(is_known), np.array(is_correct), np.zeros(len(is_known), bool))


def capture_fit_error(is_known, **target):
    calibration_set = make_calibration_set(LOW_SCORES[: len(is_known)], is_known)
    with pytest.raises(DataError) as error_info:
        fit_rule(CalibrationTarget(**target), calibration_set, BASE_RULE)
    return error_info.value


@pytest.mark.parametrize(("error_count", "trial_count"), [(0, 1), (0, 45), (3, 132), (40, 1000), (4900, 100_000)])
def test_error_bound_is_the_clopper_pearson_bound(error_count, trial_count):
    expected_probability = binom.cdf(error_count, trial_count, 0.05)
    expected_bound = beta.ppf(0.9, error_count + 1, trial_count - error_count)
    assert compute_binomial_cdf(error_count, trial_count, 0.05) == pytest.approx(expected_probability)
    assert compute_error_bound(error_count, trial_count) == pytest.approx(expected_bound, abs=1e-6)


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=50), st.floats(0.01, 1))
def test_threshold_is_the_highest_that_meets_the_accept_rate(score_thousandths, rate):
    scores = np.array(score_thousandths) / 1000
    rule, _ = fit_rule(CalibrationTarget(accept=rate), make_calibration_set(scores, [True] * len(scores)), BASE_RULE)
    assert np.mean(scores >= rule.threshold) >= rate - 1e-9
    lowest_accepted = scores[scores >= rule.threshold].min()
    assert np.mean(scores > lowest_accepted) < rate
    assert lowest_accepted - rule.threshold <= 0.001 + 1e-9  # The margin for the rounding of stored embeddings.


@pytest.mark.parametrize("image_count", [45, 300])
def test_false_accept_rate_holds_on_new_images(image_count):
    generator = np.random.default_rng(0)
    true_rates = []
    for _ in range(200):
        calibration_set = make_calibration_set(generator.random(image_count), [False] * image_count)
        rule, _ = fit_rule(CalibrationTarget(false_accepts=0.05), calibration_set, BASE_RULE)
        true_rates.append(1 - rule.threshold)  # The scores are uniform.
    assert np.mean(np.array(true_rates) <= 0.05) > 0.85
    assert np.median(true_rates) > 0.01


def test_min_precision_holds_on_new_images_at_a_small_cost_in_coverage():
    def compute_true_accuracy(scores):
        return 1 / (1 + np.exp(3 - 10 * scores))

    generator = np.random.default_rng(0)
    population = np.linspace(0, 1, 2001)
    base_rule = RejectionRule(0.0, ConfidenceModel(0.0, 1.0, 0.0, -1.0))
    precisions = []
    coverages = []
    for _ in range(100):
        scores = generator.random(300)
        is_correct = generator.random(300) < compute_true_accuracy(scores)
        calibration_set = make_calibration_set(scores, [True] * 300, is_correct)
        with suppress(DataError):
            rule, _ = fit_rule(CalibrationTarget(min_precision=0.95), calibration_set, base_rule)
            is_answered = rule.confidence_model.compute_confidence(population, 0.0) >= rule.min_confidence
            precisions.append(compute_true_accuracy(population[is_answered]).mean())
            coverages.append(is_answered.mean())
    oracle_coverage = np.mean(np.cumsum(compute_true_accuracy(population[::-1])) / np.arange(1, 2002) >= 0.95)
    assert np.mean(np.array(precisions) >= 0.94) >= 0.9
    assert sum(coverages) / 100 > 0.75 * oracle_coverage


def test_min_precision_is_refused_with_one_image_too_few():
    error = capture_fit_error([True] * 44, min_precision=0.95)
    assert error.code == "too_few_calibration_images"
    assert error.fields == {"image_count": 44, "required_count": 45, "min_precision": 0.95}


def test_min_precision_is_verified_with_the_required_image_count():
    calibration_set = make_calibration_set(LOW_SCORES[:45], [True] * 45)
    rule, _ = fit_rule(CalibrationTarget(min_precision=0.95), calibration_set, BASE_RULE)
    assert calibration_set.apply_rule(rule)[0].all()


def test_min_precision_is_refused_if_too_many_predictions_are_wrong():
    assert capture_fit_error([True, False] * 100, min_precision=0.95).code == "too_many_wrong_predictions"


def test_min_precision_is_refused_if_too_few_predictions_are_confident():
    error = capture_fit_error([False] * 175 + [True] * 25, min_precision=0.95)
    assert error.code == "too_few_confident_predictions"
    assert error.fields == {"min_precision": 0.95, "error_count": 0, "answer_count": 25, "achievable_precision": 0.93}


def test_false_accept_rate_is_refused_with_too_few_unknown_images():
    error = capture_fit_error([False] * 20, false_accepts=0.05)
    assert error.code == "too_few_unknown_images"
    assert error.fields["required_count"] == 45
    assert error.fields["bound"] == pytest.approx(0.109, abs=5e-4)


@pytest.mark.parametrize(
    ("target", "code"),
    [
        ({"min_precision": 95}, "calibration_target_out_of_range"),
        ({"min_precision": float("nan")}, "calibration_target_out_of_range"),
        ({"min_precision": 0.9, "accept": 0.9}, "calibration_targets_conflict"),
    ],
)
def test_invalid_target_is_refused(target, code):
    with pytest.raises(DataError) as error_info:
        CalibrationTarget(**target)
    assert error_info.value.code == code
