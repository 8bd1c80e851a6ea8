"""`cil eval`, `evaluate`, and the HTML report."""

import numpy as np
import pytest
from PIL import Image

from cil.runtime import evaluate
from cil.runtime.diagnostics.report import render_report
from support.images import make_image, write_dataset

UNKNOWN_LABEL = "<b>stranger"
IMAGE_COUNT = 13


@pytest.fixture
def held_out_directory(tmp_path):
    """Two known classes and an unknown one. The directory `fig` also contains an image of a bean."""
    directory = write_dataset(tmp_path / "test", ["fig", "apple", UNKNOWN_LABEL], range(20, 24))
    Image.fromarray(make_image("bean", 20)).save(directory / "fig/really-bean.png")
    return directory


def test_classes_are_matched_by_name(run_cli, bundle_directory, held_out_directory):
    metrics = run_cli("eval", bundle_directory, held_out_directory, "--json").json
    unknown_rows = run_cli("classify", bundle_directory, held_out_directory / UNKNOWN_LABEL, "--json").json_lines
    assert (metrics["pictures"], metrics["accuracy"], metrics["balanced_accuracy"]) == (IMAGE_COUNT, 8 / 9, 0.9)
    known_directories = [held_out_directory / "fig", held_out_directory / "apple"]
    known_rows = run_cli("classify", bundle_directory, *known_directories, "--json").json_lines
    assert metrics["accepted"] == sum(row["label"] is not None for row in known_rows) / 9
    assert metrics["false_accepts"] == sum(row["label"] is not None for row in unknown_rows) / 4
    assert metrics["confused"] == [{"label": "fig", "taken_for": "bean", "pictures": 1}]
    assert {row["label"]: row["accuracy"] for row in metrics["classes"]} == {
        UNKNOWN_LABEL: None,
        "apple": 1,
        "fig": 0.8,
    }


def test_json_has_the_codes_of_warnings_and_errors(run_cli, bundle_directory, held_out_directory):
    (held_out_directory / "fig/bad.jpg").touch()
    metrics = run_cli("eval", bundle_directory, held_out_directory, "--json", exit_code=1).json
    warnings = [(warning["code"], warning["fields"]) for warning in metrics["warnings"]]
    assert warnings == [("unknown_classes_in_data", {"labels": [UNKNOWN_LABEL]})]
    assert [error["code"] for error in metrics["errors"]] == ["image_empty"]
    assert metrics["unreadable"] == [metrics["errors"][0]["text"]]


def test_report_is_self_contained_and_escapes_labels(run_cli, bundle_directory, held_out_directory, tmp_path):
    report_path = tmp_path / "report.html"
    assert "confused with" in run_cli("eval", bundle_directory, held_out_directory, "--report", report_path).stdout
    html = report_path.read_text()
    assert 'alt="really-bean.png"' in html
    assert "data:image/jpeg" in html
    assert 'title="fig predicted as bean"' in html
    assert "&lt;b&gt;stranger" in html
    assert UNKNOWN_LABEL not in html
    assert "http" not in html.replace("http-equiv", "")


def test_report_shows_a_very_thin_image(run_cli, bundle_directory, held_out_directory, tmp_path):
    for label in ("apple", "fig"):  # The prediction is wrong for at least one of these labels.
        Image.new("RGB", (3000, 2), (len(label), 0, 0)).save(held_out_directory / label / "thin.png")
    run_cli("eval", bundle_directory, held_out_directory, "--report", tmp_path / "report.html")
    assert 'alt="thin.png"' in (tmp_path / "report.html").read_text()


def test_curve_is_the_precision_of_the_most_confident_predictions(run_cli, bundle_directory, held_out_directory):
    metrics = run_cli("eval", bundle_directory, held_out_directory, "--json").json
    rows = run_cli("classify", bundle_directory, held_out_directory, "--json").json_lines

    def compute_operating_point(predictions):
        is_correct = [f"/{row['candidates'][0]['label']}/" in row["path"] for row in predictions]
        return pytest.approx((len(predictions) / IMAGE_COUNT, np.mean(is_correct)))

    assert len(metrics["curve"]) > 3
    assert metrics["curve"][-1]["answered"] == 1
    for point in metrics["curve"]:
        confident_rows = [row for row in rows if row["confidence"] >= point["min_confidence"]]
        assert (point["answered"], point["precision"]) == compute_operating_point(confident_rows)
    assert (metrics["answered"], metrics["precision"]) == compute_operating_point([row for row in rows if row["label"]])


def test_training_images_are_skipped_and_counted(run_cli, bundle_directory, dataset_directory, tmp_path):
    report_path = tmp_path / "report.html"
    result = run_cli("eval", bundle_directory, dataset_directory, "--json", "--report", report_path)
    assert (result.json["pictures"], result.json["taught"], result.json["accuracy"]) == (0, 48, None)
    assert "[stored_examples_skipped] Skipped 48 images" in result.stderr
    assert "[no_held_out_images]" in result.stderr
    assert "Skipped 48 images" in report_path.read_text()


def test_images_added_on_the_device_are_skipped_and_counted(run_cli, bundle_directory, held_out_directory):
    run_cli("add", bundle_directory, "apple", held_out_directory / "apple/20.png")
    metrics = run_cli("eval", bundle_directory, held_out_directory, "--json").json
    assert (metrics["pictures"], metrics["taught"]) == (IMAGE_COUNT - 1, 1)


def test_boxes_from_a_reused_buffer_are_evaluated_and_shown(classifier):
    def iterate_triples():
        frame = np.zeros((64, 128, 3), np.uint8)
        for true_class, label in (("fig", "fig"), ("bean", "fig"), ("egg", "egg")):
            frame[:, 64:] = make_image(true_class, 20)[..., ::-1]
            yield frame, (64, 0, 128, 64), label

    evaluation = evaluate(classifier, {"camera": iterate_triples()}, bgr=True)
    assert [outcome.best for outcome in evaluation.outcomes] == ["fig", "bean", "egg"]
    assert render_report(evaluation, "").count("data:image/jpeg") == 1
