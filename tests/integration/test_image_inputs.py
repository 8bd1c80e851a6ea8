"""Classification of detector rows, and classification without the optional image libraries."""

import io
import platform
import sys

import numpy as np
import pillow_heif
import pytest

from cil.runtime import Classifier, PictureError
from cil.runtime.images import preprocessing
from support.photos import PHOTO, make_input_spec


@pytest.fixture
def disable_pic_scale(monkeypatch):
    """A function that simulates a platform without pic-scale, given "not installed" or a CPU architecture."""

    def simulate_platform(reason):
        if reason == "not installed":
            monkeypatch.setitem(sys.modules, "pic_scale", None)
        else:
            monkeypatch.setattr(platform, "machine", lambda: reason)
        preprocessing._import_pic_scale.cache_clear()

    yield simulate_platform
    preprocessing._import_pic_scale.cache_clear()


def test_detector_rows_without_pixels_get_an_empty_prediction(classifier):
    frame = np.asarray(PHOTO)
    rows = np.array(
        [[0, 0, 50, 50, 0.9, 3], [20.1, 5, 20.3, 60, 0.8, 1], [400, 0, 450, 9, 0.7, 1], [9, 9, 99, 99, 0.6, 0]]
    )
    first, subpixel, outside, last = classifier.classify_boxes(frame, rows)
    assert [first, last] == classifier.classify_many([frame[:50, :50], frame[9:99, 9:99]])
    assert subpixel == outside
    assert (subpixel.label, subpixel.candidates, subpixel.confidence) == (None, (), 0)


def test_missing_heic_extra_fails_only_the_heic_image(classifier, monkeypatch):
    buffer = io.BytesIO()
    pillow_heif.from_pillow(PHOTO).save(buffer)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    error, prediction = classifier.classify_each([buffer.getvalue(), PHOTO])
    assert isinstance(error, PictureError)
    assert error.fields["extra"] == "heic"
    assert prediction == classifier.classify(PHOTO)


@pytest.mark.parametrize("reason", ["not installed", "aarch64"])
def test_pillow_resamples_where_pic_scale_is_unavailable(disable_pic_scale, reason):
    disable_pic_scale(reason)
    pixels = preprocessing.resize_to_input(PHOTO, make_input_spec(224, "pic-scale"))
    np.testing.assert_array_equal(pixels, preprocessing.resize_to_input(PHOTO, make_input_spec(224, "pillow")))


@pytest.mark.slow
def test_scores_agree_with_and_without_pic_scale(
    get_pretrained_bundle, image_sets_directory, disable_pic_scale, tmp_path
):
    pytest.importorskip("pic_scale")
    grocery = image_sets_directory / "grocery-mini"
    labels = ["Avocado", "Banana", "Kiwi", "Lemon", "Oatly-Oat-Milk", "Pineapple"]
    test_images = [path for label in labels for path in sorted((grocery / "test" / label).iterdir())[:4]]
    with Classifier.load(get_pretrained_bundle("clip-b32"), state=tmp_path / "state.db", backend="cpu") as classifier:
        for label in labels:
            classifier.add(label, sorted((grocery / "train" / label).iterdir())[:3])
        expected = classifier.classify_many(test_images)
        disable_pic_scale("not installed")
        actual = classifier.classify_many(test_images)
    differences = np.abs([first.score - second.score for first, second in zip(actual, expected, strict=True)])
    assert [prediction.label for prediction in actual] == [prediction.label for prediction in expected]
    assert 0 < differences.max() < 0.03
