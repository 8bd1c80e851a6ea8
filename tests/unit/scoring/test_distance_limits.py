"""The distance limits of the default rule, on synthetic embeddings that share a background as under a fixed camera."""

from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from cil.runtime.results import Candidate
from cil.runtime.scoring.rejection import ClassScores, ConfidenceModel, DistanceLimits, RejectionRule
from cil.runtime.scoring.scorer import Scorer
from cil.runtime.scoring.statistics import ExampleTable, compute_statistics
from cil.runtime.scoring.whitening import normalize_rows
from support.embeddings import AUGMENTED_SPEC, WIDTH, make_examples

CLASS_MEANS = np.random.default_rng(0).normal(size=(12, WIDTH)) + 2


def make_embeddings(class_index, count, spread=0.6, seed=1):
    noise = np.random.default_rng([seed, class_index]).normal(0, spread, (count, WIDTH))
    return normalize_rows(CLASS_MEANS[class_index] + noise).astype(np.float32)


def make_scorer(embeddings_by_class, spec=AUGMENTED_SPEC, **options):
    embeddings = np.concatenate(embeddings_by_class)
    labels = [str(index) for index, rows in enumerate(embeddings_by_class) for _ in rows]
    generator = np.random.default_rng(2)
    hashes = [generator.bytes(16).hex() for _ in labels]
    table = ExampleTable.from_embeddings(hashes, labels, ["default"] * len(labels), embeddings, embeddings)
    augmentations = embeddings[:, None] + generator.normal(0, 0.02, (len(labels), 2, WIDTH)).astype(np.float32)
    return Scorer(compute_statistics(replace(table, augmentations=augmentations)), ["default"], spec, **options)


def predict_all(scorer, embeddings):
    return [scorer.predict_label(embedding, "default") for embedding in embeddings]


def measure_acceptance(scorer, class_index, spread=0.6):
    predictions = predict_all(scorer, make_embeddings(class_index, 100, spread, seed=9))
    return np.mean([prediction.label is not None for prediction in predictions])


@pytest.mark.parametrize("image_count", [3, 7, 45])
def test_batch_gets_the_predictions_of_its_single_images(image_count):
    scorer = make_scorer([make_embeddings(index, 6) for index in range(8)])
    embeddings = np.concatenate([make_embeddings(index, 4, seed=9) for index in range(12)])[-image_count:]
    domains = ["default"] * image_count
    predictions = scorer.decide_labels(scorer.score_embeddings(embeddings, domains), domains)
    for prediction, expected in zip(predictions, predict_all(scorer, embeddings), strict=True):
        assert (prediction.label, prediction.reason) == (expected.label, expected.reason)
        assert (prediction.score, prediction.confidence) == pytest.approx(
            (expected.score, expected.confidence), abs=1e-4
        )


def test_further_domain_with_uniform_examples_accepts_images_as_varied_as_the_first_domain():
    tables = [make_examples(1, [12] * 6), make_examples(2, [12] * 6, "night")]
    class_means = compute_statistics(tables[0]).groups.embeddings.repeat(12, axis=0)
    tables[1] = replace(tables[1], embeddings=normalize_rows(class_means + tables[1].embeddings))
    scorer = Scorer(compute_statistics(ExampleTable.concatenate(tables)), ["default", "night"], AUGMENTED_SPEC)
    queries = make_examples(3, [20] * 6).embeddings
    assert np.mean([scorer.predict_label(query, "night").label is not None for query in queries]) > 0.85


def test_single_class_rejects_another_object_on_the_same_background():
    scorer = make_scorer([make_embeddings(0, 20)])
    assert measure_acceptance(scorer, 0) >= 0.9
    assert measure_acceptance(scorer, 5) <= 0.05


def test_confidence_is_low_for_an_untaught_class():
    scorer = make_scorer([make_embeddings(0, 20)])
    known = predict_all(scorer, make_embeddings(0, 50, seed=9))
    untaught = predict_all(scorer, make_embeddings(5, 50))
    assert np.median([prediction.confidence for prediction in known]) > 0.9
    assert np.median([prediction.confidence for prediction in untaught]) < 0.1


@pytest.mark.parametrize("spread", [0.01, 0.3])
def test_burst_of_similar_frames_accepts_later_images(spread):
    assert measure_acceptance(make_scorer([make_embeddings(0, 30, spread)]), 0) >= 0.9


@pytest.mark.parametrize("class_count", [1, 6])
def test_one_image_a_class_accepts_later_images(class_count):
    scorer = make_scorer([make_embeddings(index, 1) for index in range(class_count)])
    assert measure_acceptance(scorer, 0) >= 0.9


def test_class_of_one_image_is_accepted_among_large_classes():
    scorer = make_scorer([make_embeddings(index, 30 if index else 1) for index in range(6)])
    assert measure_acceptance(scorer, 0) >= 0.9


def test_diverse_class_is_accepted_among_compact_classes():
    scorer = make_scorer([make_embeddings(index, 30, 0.5 if index else 0.9) for index in range(12)])
    assert measure_acceptance(scorer, 0, spread=0.9) >= 0.9


def test_example_beyond_the_limit_keeps_its_label():
    scorer = make_scorer([np.vstack([make_embeddings(0, 3000), make_embeddings(0, 90, spread=1.4, seed=3)])])
    predictions = predict_all(scorer, scorer.statistics.sample.embeddings.astype(np.float32))
    assert min(prediction.score for prediction in predictions) < scorer.thresholds["default"]
    assert {prediction.label for prediction in predictions} == {"0"}


def test_threshold_separates_the_predictions_of_a_single_class():
    scorer = make_scorer([make_embeddings(0, 20)])
    predictions = predict_all(scorer, make_embeddings(0, 100, spread=0.7, seed=9))
    is_accepted = [prediction.label is not None for prediction in predictions]
    assert set(is_accepted) == {False, True}
    assert is_accepted == [prediction.score >= scorer.thresholds["default"] for prediction in predictions]


def test_bare_minimum_confidence_keeps_the_limits():
    scorer = make_scorer([make_embeddings(0, 20)], calibration=(None, {"min_confidence": 0.01}))
    assert measure_acceptance(scorer, 5) <= 0.05


def test_stored_threshold_replaces_the_limits():
    scorer = make_scorer([make_embeddings(0, 20)], calibration=(0.3, {}))
    predictions = predict_all(scorer, make_embeddings(5, 100))
    is_accepted = [prediction.label is not None for prediction in predictions]
    assert any(is_accepted)
    assert is_accepted == [prediction.score >= 0.3 for prediction in predictions]


def test_sample_size_shrinkage_has_no_limits():
    scorer = make_scorer([make_embeddings(0, 20)], structs.replace(AUGMENTED_SPEC, shrinkage="sample-size"))
    assert scorer.rules["default"].distance_limits is None


@pytest.mark.parametrize(
    ("best_score", "runner_up_score", "negative_score", "min_confidence", "expected_reason"),
    [
        (0.8, 0.1, -1.0, 0.0, None),
        (0.2, 0.1, -1.0, 0.0, "low_score"),
        (0.2, 0.1, 0.25, 0.0, "low_score"),
        (0.5, 0.1, -1.0, 0.0, "low_score"),
        (0.7, 0.69, -1.0, 0.0, "low_margin"),
        (0.8, 0.1, 0.9, 0.0, "negative_example"),
        (0.8, 0.1, -1.0, 0.6, "low_confidence"),
    ],
)
def test_reason_names_the_cause(best_score, runner_up_score, negative_score, min_confidence, expected_reason):
    rule = RejectionRule(0.3, ConfidenceModel(0.0, 0.0, 0.0, 0.2), min_confidence, DistanceLimits({"a": -1.0}))
    scores = ClassScores((Candidate("a", best_score), Candidate("b", runner_up_score)), negative_score)
    (prediction,) = rule.decide_labels([scores], "default")
    assert prediction.reason == expected_reason
    assert prediction.label == (None if expected_reason else "a")


def test_uniform_examples_of_several_classes_accept_a_clear_match():
    scorer = make_scorer([make_embeddings(index, 12, spread=0.45) for index in range(4)])
    predictions = predict_all(scorer, make_embeddings(0, 100, spread=0.75, seed=9))
    clear_matches = [item for item in predictions if item.score > 0.76 and item.candidates[1].score < 0.2]
    assert len(clear_matches) > 20
    assert all(prediction.label == "0" for prediction in clear_matches)
