"""Change detection, label hysteresis, and aggregation of predictions."""

import numpy as np
import pytest

from cil.runtime import Candidate, Prediction
from cil.runtime.video.smoothing import LabelSmoother, combine_predictions, make_thumbnail, measure_change
from support.images import make_image


def make_prediction(label, confidence, **scores):
    candidates = tuple(Candidate(name, scores[name]) for name in sorted(scores, key=scores.get, reverse=True))
    return Prediction(label, candidates[0].score, "default", candidates, confidence)


@pytest.mark.parametrize(
    ("labels", "window_size", "expected"),
    [("aabababba", 3, "aaaaaaaaa"), ("abbbb", 3, "aaabb"), ("abcbcbc", 3, "aaabbbb"), ("abab", 1, "abab")],
)
def test_label_is_kept_until_enough_consecutive_frames_disagree(labels, window_size, expected):
    smoother = LabelSmoother(window_size)
    smoothed = [smoother.add_prediction(Prediction(label, 0.5, "default", ())).label for label in labels]
    assert "".join(smoothed) == expected


def test_change_detection_ignores_noise_and_detects_a_small_object():
    image = make_image("apple", 0, size=640)
    first, second = (image + np.random.default_rng(0).normal(0, 5, (2, *image.shape))).clip(0, 255).astype(np.uint8)
    assert measure_change(make_thumbnail(first), make_thumbnail(second)) < 0.04
    second[300:324, 300:324] ^= 128
    assert measure_change(make_thumbnail(first), make_thumbnail(second)) > 0.04


def test_disagreeing_crop_lowers_the_combined_confidence():
    correct = make_prediction("a", 0.9, a=0.7, b=0.1)
    incorrect = make_prediction("b", 0.6, a=0.4, b=0.5)
    combined = combine_predictions([correct, incorrect, correct])
    assert (combined.label, combined.score, combined.confidence) == ("a", 0.6, 0.6)


def test_object_is_unknown_if_most_of_its_crops_are():
    known = make_prediction("a", 0.9, a=0.7, b=0.1)
    unknown = make_prediction(None, 0.2, a=0.2, b=0.1)
    assert combine_predictions([known, unknown, unknown]).label is None
