"""Confidence and calibration, through `Classifier` and the command line."""

import re

import numpy as np
import pytest
from PIL import Image

from cil.runtime import DataError
from support.images import LABELS, make_image, make_images, write_dataset


def blend_classes(first_label, second_label, index):
    return (make_image(first_label, index) / 2 + make_image(second_label, index) / 2).astype(np.uint8)


@pytest.fixture
def held_out_directory(tmp_path):
    return write_dataset(tmp_path / "held", [*LABELS, "s1", "s2", "s3"], range(20, 30))


def test_confidence_is_lower_for_blends_and_unknown_objects(classifier):
    images = [make_image("fig", 20), blend_classes("fig", "egg", 20), make_image("s1", 0)]
    known, blended, unknown = (prediction.confidence for prediction in classifier.classify_many(images))
    assert 0.9 < known <= 1
    assert 0 <= blended < known
    assert 0 <= unknown < known


@pytest.mark.parametrize("accept", [0.5, 0.95, 1])
def test_calibrate_and_eval_agree_with_negative_examples_and_corrections(
    run_cli, classifier, bundle_directory, tmp_path, accept
):
    classifier.add_none(make_images("fig", range(20, 24), 0.98))
    classifier.add("egg", [make_image("s1", 0), make_image("s1", 1), make_image("egg", 21, 0.5)])
    held_out_directory = write_dataset(tmp_path / "held", [*LABELS, "s1", "s2"], range(20, 28))
    result = run_cli("calibrate", bundle_directory, held_out_directory, "--accept", accept, "--json")
    figures = run_cli("eval", bundle_directory, held_out_directory, "--json").json
    for name in ("accepted", "false_accepts", "answered", "precision"):
        assert result.json["chosen"][name] == pytest.approx(figures[name])
    is_unreachable = accept != 0.5
    assert (figures["accepted"] < accept) == is_unreachable
    assert ("known_images_vetoed" in [warning["code"] for warning in result.json["warnings"]]) == is_unreachable
    assert ("no threshold accepts them" in result.stderr) == is_unreachable


@pytest.mark.slow
def test_min_precision_is_stored_and_counts_unknown_classes_as_errors(run_cli, bundle_directory, tmp_path):
    directory = write_dataset(tmp_path / "held", LABELS[:-1], range(20, 30))
    for label, blended_labels in (("fig", ("fig", "date")), ("hybrid", ("egg", "corn"))):  # Difficult, and unknown.
        (directory / label).mkdir()
        for index in range(10):
            Image.fromarray(blend_classes(*blended_labels, 30 + index)).save(directory / label / f"{index}.png")
    before = run_cli("classify", bundle_directory, directory, "--json").json_lines
    assert run_cli("eval", bundle_directory, directory, "--json").json["precision"] < 0.9

    refusal = run_cli("calibrate", bundle_directory, directory, "--min-precision", "0.99", exit_code=1)
    assert "needs at least 230 images" in refusal.stderr
    assert run_cli("list", bundle_directory, "--json").json["calibration"] is None

    result = run_cli("calibrate", bundle_directory, directory, "--min-precision", "0.9")
    figures = run_cli("eval", bundle_directory, directory, "--json").json
    after = run_cli("classify", bundle_directory, directory, "--json").json_lines
    assert re.search(r"\nfig +10", result.stdout)
    assert figures["precision"] >= 0.95
    assert figures["answered"] > 0.3
    assert [line["score"] for line in after] == [line["score"] for line in before]
    lowest_accepted = min(line["confidence"] for line in after if line["label"])
    assert all(line["confidence"] < lowest_accepted for line in after if not line["label"])

    run_cli("calibrate", bundle_directory, "--reset")
    assert run_cli("classify", bundle_directory, directory, "--json").json_lines == before


@pytest.mark.parametrize(("class_count", "expected"), [(4, [{"labels": ["egg", "fig"]}]), (6, [])])
def test_classes_without_calibration_images_are_reported(classifier, class_count, expected):
    triples = [(image, None, label) for label in LABELS[:class_count] for image in make_images(label, range(20, 24))]
    warnings = classifier.calibrate(triples, dry_run=True).warnings
    assert [warning.fields for warning in warnings if warning.code == "classes_not_calibrated"] == expected


def test_calibration_meets_the_requested_rate(run_cli, bundle_directory, held_out_directory):
    def evaluate_bundle():
        return run_cli("eval", bundle_directory, held_out_directory, "--json").json

    chosen = run_cli("calibrate", bundle_directory, held_out_directory, "--accept", "0.8", "--json").json["chosen"]
    assert chosen["accepted"] == 0.8
    assert evaluate_bundle()["accepted"] == 0.8
    dry_run = run_cli("calibrate", bundle_directory, held_out_directory, "--accept", "1", "--dry-run")
    assert "Would set" in dry_run.stdout
    assert evaluate_bundle()["accepted"] == 0.8
    run_cli("calibrate", bundle_directory, held_out_directory, "--false-accepts", "0.1")
    assert evaluate_bundle()["false_accepts"] <= 0.1
    run_cli("calibrate", bundle_directory, "--reset")
    assert run_cli("list", bundle_directory, "--json").json["calibration"] is None


def test_calibration_on_stored_examples_is_refused(classifier, dataset_directory):
    with pytest.raises(DataError) as error_info:
        classifier.calibrate(dataset_directory)
    assert error_info.value.code == "no_held_out_images"
    assert error_info.value.fields["skipped_count"] == 48


def test_accept_rate_in_percent_is_refused_with_an_example(classifier, held_out_directory):
    with pytest.raises(DataError, match=r"such as 0\.95") as error_info:
        classifier.calibrate(held_out_directory, accept=95)
    assert error_info.value.fields == {"parameter": "accept", "value": 95}


def test_min_confidence_is_set_and_listed_on_the_command_line(run_cli, bundle_directory, held_out_directory):
    run_cli("calibrate", bundle_directory, "--min-confidence", "0.8")
    assert "Minimum confidence: 0.8" in run_cli("list", bundle_directory).stdout
    predictions = run_cli("classify", bundle_directory, held_out_directory, "--json").json_lines
    assert min(prediction["confidence"] for prediction in predictions if prediction["label"]) >= 0.8
    run_cli("calibrate", bundle_directory, held_out_directory, "--min-confidence", "0.8", exit_code=2)
    run_cli("calibrate", bundle_directory, "--min-confidence", "80", exit_code=1)


def test_commands_report_the_coverage_and_an_unusable_calibration(run_cli, bundle_directory, tmp_path):
    directory = write_dataset(tmp_path / "held", ["apple"], range(20, 24))
    run_cli("calibrate", bundle_directory, directory, "--accept", "0.5")
    assert "current, accept=0.5, coverage 50" in run_cli("list", bundle_directory).stdout
    new_directory = write_dataset(tmp_path / "new", ["grape"]) / "grape"
    assert "Coverage of the held-out images: 50" in run_cli("add", bundle_directory, "grape", new_directory).stdout
    assert "every prediction is unknown" in run_cli("remove", bundle_directory, "apple").stderr
    assert run_cli("list", bundle_directory, "--json").json["calibration"] == "unusable"


@pytest.mark.slow
def test_run_is_calibrated_on_the_command_line(run_cli, run_directory, held_out_directory):
    run_cli("calibrate", run_directory, held_out_directory, "--accept", "0.8")
    assert run_cli("list", run_directory, "--json").json["calibration_details"]["target"] == {"accept": 0.8}
