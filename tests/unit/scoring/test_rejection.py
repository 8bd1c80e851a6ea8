"""The confidence model and the default threshold."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from cil.runtime.scoring.leave_one_out import LeaveOneOutScores
from cil.runtime.scoring.rejection import ConfidenceModel, RejectionRule, compute_default_threshold
from cil.runtime.scoring.risk_control import compute_calibration_error


def compute_single_class_threshold(own_scores):
    no_scores = np.full(len(own_scores), -1.0)
    scores = LeaveOneOutScores(np.array(own_scores), no_scores, no_scores, no_scores)
    return compute_default_threshold(scores, np.ones(len(own_scores)), np.array([len(own_scores)]))


def test_a_few_outliers_do_not_lower_the_threshold():
    threshold = compute_single_class_threshold([0.75] * 5 + [0.1] * 3)
    assert threshold == compute_single_class_threshold([0.75] * 8)
    assert threshold > compute_single_class_threshold([0.1] * 8)


def test_threshold_has_a_lower_bound():
    assert compute_single_class_threshold([0.1] * 8) > 0.3


def test_examples_from_one_capture_session_do_not_raise_the_threshold_far():
    assert compute_single_class_threshold([0.98] * 8) < 0.45


def test_confidence_fit_converges_to_logistic_regression():
    generator = np.random.default_rng(0)
    runner_up_scores = generator.uniform(0.1, 0.6, 20_000)
    scores = runner_up_scores + generator.uniform(0, 0.2, len(runner_up_scores))
    true_probabilities = ConfidenceModel(-2.0, 14.0, 4.0, 0.0).compute_confidence(scores, runner_up_scores)
    is_correct = generator.random(len(scores)) < true_probabilities
    prior = ConfidenceModel(0.0, 40.0, 3.0, 0.0)
    model = prior.refit_to_calibration(scores, runner_up_scores, is_correct)
    confidences = model.compute_confidence(scores, runner_up_scores)

    features = np.c_[np.log((1.02 - runner_up_scores) / (1.02 - scores)), scores - 0.5]
    reference = LogisticRegression(alpha=1e-6, tol=1e-8).fit(features, is_correct)
    assert confidences == pytest.approx(reference.predict_proba(features)[:, 1], abs=0.005)
    assert compute_calibration_error(confidences, is_correct) < 0.01
    assert compute_calibration_error(prior.compute_confidence(scores, runner_up_scores), is_correct) > 0.1


def test_calibration_separates_a_single_class_from_similar_objects():
    scores = np.r_[np.linspace(0.86, 0.93, 60), np.linspace(0.75, 0.85, 40)]
    is_correct = np.arange(100) < 60
    runner_up_scores = np.full(100, -1.0)
    prior = ConfidenceModel(-0.3, 22.0, 5.0, 0.2)
    model = prior.refit_to_calibration(scores, runner_up_scores, is_correct)
    confidences = model.compute_confidence(scores, runner_up_scores)
    assert prior.compute_confidence(scores, runner_up_scores).min() > 0.99
    assert confidences[is_correct].mean() > 0.9
    assert confidences[~is_correct].mean() < 0.1


def test_calibration_parameters_use_their_stored_names():
    stored = {"bias": 1.0, "lead_weight": 2.0, "score_weight": 3.0, "background": 0.1, "min_confidence": 0.7}
    rule = RejectionRule(0.3, ConfidenceModel(0.0, 0.0, 0.0, 0.0)).apply_calibration(0.4, stored)
    assert rule == RejectionRule(0.4, ConfidenceModel(1.0, 2.0, 3.0, 0.1), 0.7, checks_conditions=False)
    assert rule.export_parameters() == stored
