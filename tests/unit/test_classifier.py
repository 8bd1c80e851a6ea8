"""Classifying images, through `Classifier` and the command line."""

import io
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from cil.runtime import BackendError, Classifier, PictureError
from support.images import LABELS, make_image, make_images, write_dataset


def test_prediction_lists_its_candidates_best_first(classifier):
    prediction = classifier.classify(make_image("corn", 20))
    scores = [candidate.score for candidate in prediction.candidates]
    assert prediction.label == "corn"
    assert prediction.domain == "default"
    assert prediction.score == scores[0]
    assert scores == sorted(scores, reverse=True)


def test_every_image_type_gives_the_same_prediction(classifier, tmp_path):
    array = make_image("corn", 20)
    path = tmp_path / "corn.png"
    Image.fromarray(array).save(path)
    expected = classifier.classify(array)
    for image in (path, str(path), path.read_bytes(), Image.open(io.BytesIO(path.read_bytes()))):
        assert classifier.classify(image) == expected
    assert classifier.classify(array[..., ::-1], bgr=True) == expected


def test_prediction_does_not_depend_on_the_batch_or_the_thread(classifier):
    images = [make_image(label, 20, brightness) for label in LABELS for brightness in (1, 0.2)]
    expected = [classifier.classify(image) for image in images]
    assert classifier.classify_many(images) == expected
    assert classifier.classify_many(np.array(images[::-1])) == expected[::-1]
    assert classifier.classify_many(images * 8) == expected * 8  # Enough images for the bulk back end.
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(classifier.classify, images * 4)) == expected * 4


def test_iterator_may_reuse_its_buffer(classifier):
    def iterate_in_one_buffer(images):
        buffer = np.zeros_like(images[0])
        for image in images:
            buffer[:] = image
            yield buffer

    predictions = classifier.classify_many(iterate_in_one_buffer([make_image(label, 20) for label in LABELS]))
    assert [prediction.label for prediction in predictions] == list(LABELS)
    assert classifier.add("grape", iterate_in_one_buffer(make_images("grape"))).added == 8


def test_each_box_gives_one_prediction_in_order(classifier):
    frame = np.hstack([make_image("fig", 20), make_image("apple", 21)])
    boxes = np.array([(64, 0, 128, 64), (-5, -5, 64, 70)], np.float32)
    expected = [classifier.classify(make_image("apple", 21)), classifier.classify(make_image("fig", 20))]
    assert classifier.classify_boxes(frame, boxes) == expected
    assert classifier.classify_boxes(frame[..., ::-1], boxes, bgr=True) == expected
    assert classifier.classify_boxes(frame, []) == []


def test_classify_many_raises_for_an_unreadable_image(classifier):
    with pytest.raises(PictureError):
        classifier.classify_many([make_image("fig", 20), b"junk"])


def test_classify_each_yields_the_error_of_an_unreadable_image_and_continues(classifier):
    error, prediction = classifier.classify_each([b"junk", make_image("fig", 20)])
    assert isinstance(error, PictureError)
    assert prediction.label == "fig"


def test_classifying_writes_no_file(bundle_directory, tmp_path):
    expected_paths = sorted(tmp_path.rglob("*"))
    with Classifier.load(bundle_directory) as classifier:
        classifier.classify(make_image("fig", 20))
    assert sorted(tmp_path.rglob("*")) == expected_paths


def test_closed_classifier_refuses_to_classify(classifier):
    classifier.close()
    with pytest.raises(BackendError) as error_info:
        classifier.classify(make_image("fig", 20))
    assert error_info.value.code == "classifier_closed"


def test_classify_command_prints_one_line_for_each_image_including_unreadable_ones(run_cli, bundle_directory, tmp_path):
    directory = write_dataset(tmp_path / "data", ["egg"], range(20, 22))
    (directory / "egg/1.jpg").write_bytes(b"")
    result = run_cli("classify", bundle_directory, directory, "--json", exit_code=1)
    error_line, *prediction_lines = result.json_lines
    assert set(error_line) == {"path", "error", "code"}
    assert [set(line) for line in prediction_lines] == [
        {"path", "label", "score", "confidence", "reason", "domain", "candidates"}
    ] * 2
    assert prediction_lines[0]["label"] == "egg"
    assert set(prediction_lines[0]["candidates"][0]) == {"label", "score"}
    assert "1.jpg is empty" in result.stderr
    path = directory / "egg/20.png"
    assert run_cli("classify", bundle_directory, path).stdout.split("\t")[:2] == [str(path), "egg"]


def test_wrong_usage_exits_with_status_2(run_cli, bundle_directory, dataset_directory):
    for arguments in (
        ["classify", bundle_directory],
        ["add", bundle_directory, "label"],
        ["add", bundle_directory, "a", "--from", dataset_directory],
        ["export", "--out", "x"],
    ):
        assert "Usage" in run_cli(*arguments, exit_code=2).stderr


def test_missing_extra_gives_the_install_command(run_cli, bundle_directory, dataset_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    result = run_cli("classify", bundle_directory, dataset_directory, "--backend", "cpu", exit_code=1)
    assert 'pip install ".[cpu]"' in result.stderr
