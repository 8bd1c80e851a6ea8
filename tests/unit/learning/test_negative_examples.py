"""Negative examples, and the classes that overrule them."""

import numpy as np
import pytest

from cil.runtime import Classifier
from support.images import LABELS, make_image, make_images

NEGATIVES = make_images("grape", range(30, 38))
QUERIES = make_images("grape", range(20, 26))


def predict_labels(classifier, images):
    return [prediction.label for prediction in classifier.classify_many(images)]


def get_overrule_warnings(lesson):
    return [warning.fields for warning in lesson.warnings if warning.code == "negatives_overruled"]


def make_counterfeits(indices):
    """Return images of "fig" with one corner replaced."""
    is_corner = np.pad(np.ones((16, 32, 1), bool), ((48, 0), (32, 0), (0, 0)))
    return [np.where(is_corner, make_image("sticker", index), make_image("fig", index)) for index in indices]


def test_negative_examples_make_similar_images_unknown(classifier):
    queries = make_counterfeits(range(20, 26))
    assert predict_labels(classifier, queries).count("fig") >= 5
    classifier.add_none(make_counterfeits(range(30, 38)))
    assert predict_labels(classifier, queries) == [None] * 6
    assert predict_labels(classifier, [make_image(label, 20) for label in LABELS]) == list(LABELS)
    assert classifier.labels == list(LABELS)
    assert classifier.contents().none_examples == 8


def test_class_overrules_negative_examples_of_the_same_object_without_deleting_them(classifier):
    classifier.add_none(NEGATIVES)
    lesson = classifier.add("grape", make_images("grape"))
    assert classifier.contents().none_examples == 8
    assert predict_labels(classifier, QUERIES) == ["grape"] * 6
    assert get_overrule_warnings(lesson) == [{"count": 8, "labels": ["grape"]}]


def test_overruled_negative_examples_still_reject_their_own_images(classifier):
    classifier.add("grape", make_images("grape"))
    classifier.add_none(NEGATIVES)
    assert predict_labels(classifier, NEGATIVES) == [None] * 8


def test_removing_the_class_restores_the_effect_of_the_negative_examples(classifier):
    classifier.add_none(NEGATIVES)
    expected = classifier.classify_many(QUERIES)
    classifier.add("grape", make_images("grape"))
    classifier.remove("grape")
    assert classifier.classify_many(QUERIES) == expected


def test_overruling_does_not_depend_on_the_order_of_addition(classifier, bundle_directory, tmp_path):
    classifier.add_none(NEGATIVES)
    classifier.add("grape", make_images("grape"))
    with Classifier.load(bundle_directory, tmp_path / "reversed.db", "cpu") as reversed_classifier:
        reversed_classifier.add("grape", make_images("grape"))
        lesson = reversed_classifier.add_none(NEGATIVES)
        assert reversed_classifier.classify_many(QUERIES) == classifier.classify_many(QUERIES)
    assert get_overrule_warnings(lesson) == [{"count": 8, "labels": ["grape"]}]


def test_unrelated_false_accepts_of_one_class_are_not_overruled(classifier):
    images = [
        (0.6 * make_image("fig", index) + 0.4 * make_image(f"s{index}", 0)).astype(np.uint8) for index in range(12)
    ]
    # The distance limits reject these images already. Overruling depends on the base threshold alone.
    threshold = classifier.model.scorer.rules["default"].threshold
    best_candidates = [classifier.classify(image).candidates[0] for image in images]
    false_accepts = [
        image
        for image, candidate in zip(images, best_candidates, strict=True)
        if candidate.label == "fig" and candidate.score >= threshold
    ]
    assert len(false_accepts) >= 4
    classifier.add_none(false_accepts)
    assert predict_labels(classifier, false_accepts) == [None] * len(false_accepts)
    assert classifier.model.scorer.overruled_negatives == {}


@pytest.mark.slow
def test_host_keeps_overruled_negative_examples_through_an_export(classifier, run_directory, tmp_path):
    from cil.export import export
    from cil.trainer import train

    classifier.add_none(NEGATIVES)
    train(classifier.store.database.path, run_directory)
    lesson = train([(image, None, "grape") for image in make_images("grape")], run_directory).lesson
    export(run_directory, tmp_path / "updated", precisions=["int8"])
    with Classifier.load(tmp_path / "updated", backend="cpu") as updated:
        assert updated.contents().none_examples == 8
        assert predict_labels(updated, QUERIES) == ["grape"] * 6
    assert get_overrule_warnings(lesson) == [{"count": 8, "labels": ["grape"]}]
