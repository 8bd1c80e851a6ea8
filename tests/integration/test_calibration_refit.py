"""A calibration is a target with held-out images. It holds through every change, or makes the predictions unknown."""

import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from cil.runtime import Classifier, DataError
from cil.runtime.diagnostics.quality import build_quality_report
from cil.runtime.store.operations import Calibrate
from cil.trainer import calibrate
from support.images import LABELS, make_image, make_images
from support.stores import build_other_run, get_state_path, import_state, list_warning_codes, update_bundle

NIGHT_BRIGHTNESS = 0.4
ALL_LABELS = (*LABELS, "grape", "hazel")


def make_triples(labels, indices, brightness=1.0):
    return [(make_image(label, index, brightness), None, label) for label in labels for index in indices]


def make_difficult_triples(indices):
    """Return images of `ALL_LABELS`, of which every other one is blended with 30 to 60% of another class."""
    triples = []
    for index in indices:
        generator = np.random.default_rng(index)
        for label in ALL_LABELS:
            other_label = str(generator.choice([other for other in ALL_LABELS if other != label]))
            weight = generator.uniform(0.3, 0.6) * (index % 2)
            pixels = (1 - weight) * make_image(label, index) + weight * make_image(other_label, index)
            triples.append((pixels.astype(np.uint8), None, label))
    return triples


def measure_precision_and_coverage(classifier, triples):
    predictions = classifier.classify_many([image for image, _, _ in triples])
    pairs = zip(predictions, triples, strict=True)
    is_correct = [prediction.label == label for prediction, (_, _, label) in pairs if prediction.label]
    return np.mean(is_correct), len(is_correct) / len(triples)


def get_warning(result, code):
    (warning,) = [warning for warning in result.warnings if warning.code == code]
    return warning


def count_stored_images(classifier):
    database = classifier.store.database
    return len(database.list_crop_hashes() | {example_hash for example_hash, _ in database.list_vector_keys()})


def assert_everything_is_unknown(classifier, cause):
    predictions = classifier.classify_many(make_images("apple", range(90, 93)))
    assert {(prediction.label, prediction.reason) for prediction in predictions} == {(None, "calibration_unusable")}
    assert classifier.contents().calibration == "unusable"
    assert get_warning(classifier.contents(), "calibration_unusable").fields["cause"] == cause


@pytest.fixture
def other_run_directory(build_once, dataset_directory, tmp_path):
    return shutil.copytree(build_other_run(build_once, dataset_directory), tmp_path / "other-run")


@pytest.mark.slow
def test_precision_target_holds_through_an_add_a_merge_and_an_encoder_update(
    classifier, bundle_directory, other_run_directory, tmp_path
):
    test_triples = make_difficult_triples(range(200, 280))
    assert measure_precision_and_coverage(classifier, test_triples)[0] < 0.93  # The default rule misses the target.
    classifier.calibrate(make_difficult_triples(range(100, 150)), min_precision=0.95)
    results = [measure_precision_and_coverage(classifier, test_triples)]

    classifier.add("grape", make_images("grape"))
    results.append(measure_precision_and_coverage(classifier, test_triples))
    with Classifier.load(bundle_directory, tmp_path / "other.db", "cpu") as other:
        other.add("hazel", make_images("hazel"))
    report = classifier.merge(tmp_path / "other.db")
    assert report.coverage_before < report.coverage_after
    results.append(measure_precision_and_coverage(classifier, test_triples))
    classifier.close()
    with update_bundle(other_run_directory, bundle_directory) as updated:
        results.append(measure_precision_and_coverage(updated, test_triples))
        status = updated.calibration_status
    with Classifier.load(bundle_directory, backend="cpu") as reloaded:
        assert reloaded.calibration_status == status

    assert min(precision for precision, _ in results) >= 0.93
    assert min(coverage for _, coverage in results) > 0.3
    assert (status.status, status.images) == ("current", 400)


def test_add_reports_the_coverage_before_and_after(classifier):
    chosen = classifier.calibrate(make_triples(ALL_LABELS, range(20, 32)), min_precision=0.9).chosen
    lesson = classifier.add("grape", make_images("grape"))
    assert lesson.coverage_before == chosen.answered
    assert lesson.coverage_after == classifier.calibration_status.coverage
    assert lesson.coverage_after > lesson.coverage_before


@pytest.mark.parametrize("arguments", [("remove", "grape"), ("join", "grape", "fig")])
def test_removal_reports_the_coverage_before_and_after(classifier, bundle_directory, run_cli, arguments):
    classifier.add("grape", make_images("grape"))
    classifier.calibrate(make_triples([*LABELS, "grape"], range(20, 24)), accept=0.5)
    old_coverage = classifier.calibration_status.coverage
    output = run_cli(arguments[0], bundle_directory, *arguments[1:]).stdout
    assert f"{old_coverage:.1%} before, {classifier.refresh_model().get_coverage():.1%} after" in output


def test_add_that_lowers_the_coverage_gives_a_warning(classifier):
    classifier.calibrate(make_triples(LABELS, range(20, 35)), min_precision=0.95)
    lesson = classifier.add("apple twin", make_images("apple", range(40, 48)))
    assert get_warning(lesson, "coverage_fell").fields == {
        "before": lesson.coverage_before,
        "after": lesson.coverage_after,
    }


def test_need_for_more_examples_follows_the_coverage_at_the_target(classifier):
    (uncalibrated,) = classifier.add("grape", make_images("grape", range(3))).classes
    classifier.undo()
    classifier.calibrate(make_triples(ALL_LABELS[:-1], range(20, 32)), min_precision=0.9)
    (calibrated,) = classifier.add("grape", make_images("grape", range(3))).classes
    assert uncalibrated.needs_more
    assert classifier.calibration_status.class_coverages["grape"] >= 0.5
    assert not calibrated.needs_more
    assert "grape" not in [row.label for row in build_quality_report(classifier.model).weak]


def test_class_without_held_out_images_is_unverified(classifier):
    classifier.calibrate(make_triples(LABELS, range(20, 24)))
    classifier.rename("fig", "figue")
    lesson = classifier.add("grape", make_images("grape"))
    assert get_warning(lesson, "classes_not_calibrated").fields == {"labels": ["grape"]}
    assert classifier.contents().calibration_details.unverified_classes == ("grape",)


def test_held_out_images_follow_a_class_that_is_added_and_renamed_later(classifier):
    classifier.calibrate(make_triples(ALL_LABELS[:-1], range(20, 24)))
    classifier.add("grape", make_images("grape"))
    classifier.rename("grape", "raisin")
    assert classifier.calibration_status.unverified_classes == ()


def test_held_out_images_are_not_examples_until_they_are_added(classifier):
    scores = classifier.classify(make_image("fig", 90)).candidates
    classifier.calibrate(make_triples(LABELS, range(20, 24)))
    assert classifier.examples() == []
    assert classifier.classify(make_image("fig", 90)).candidates == scores
    assert classifier.add("fig", make_image("fig", 20)).added == 1
    assert classifier.calibration_status.images == 23
    classifier.undo()
    assert classifier.calibration_status.images == 24


def test_each_domain_has_its_own_threshold(classifier):
    classifier.add_folder(make_triples(LABELS, range(10, 14), NIGHT_BRIGHTNESS), domain="night")
    day = make_triples(LABELS, range(20, 25))
    night = make_triples(LABELS, range(20, 25), NIGHT_BRIGHTNESS)
    classifier.calibrate(day + night, accept=0.5)
    assert classifier.thresholds["night"] != classifier.thresholds["default"]
    assert measure_precision_and_coverage(classifier, day)[1] == 0.5
    assert measure_precision_and_coverage(classifier, night)[1] == 0.5


def test_domain_without_held_out_images_is_unverified(classifier):
    classifier.calibrate(make_triples(LABELS, range(20, 25)))
    lesson = classifier.add_folder(make_triples(LABELS, range(10, 14), NIGHT_BRIGHTNESS), domain="night")
    assert get_warning(lesson, "domains_not_calibrated").fields == {"domains": ["night"]}


def test_target_that_the_images_no_longer_support_makes_everything_unknown(classifier):
    classifier.calibrate(make_triples(LABELS, range(20, 30)), min_precision=0.95)
    lesson = classifier.add_folder(make_triples(LABELS, range(20, 25)))
    assert "calibration_unusable" in list_warning_codes(lesson)
    assert lesson.coverage_after == 0
    assert_everything_is_unknown(classifier, "too_few_calibration_images")
    classifier.undo()
    assert classifier.classify(make_image("apple", 0)).label == "apple"


@pytest.mark.slow
def test_another_encoder_without_crops_makes_everything_unknown(bundle_directory, other_run_directory):
    with Classifier.load(bundle_directory, backend="cpu", keep_pictures=False) as classifier:
        classifier.calibrate(make_triples(LABELS, range(20, 24)))
    with update_bundle(other_run_directory, bundle_directory) as updated:
        assert_everything_is_unknown(updated, "calibration_images_lost")
        updated.reset_calibration()
        assert updated.classify(make_image("apple", 0)).label == "apple"


def test_fixed_calibration_of_another_encoder_makes_everything_unknown(classifier):
    with classifier.store.open_transaction() as transaction:
        transaction.operations.append(Calibrate(0.1, "another digest"))
    classifier.refresh_model()
    assert_everything_is_unknown(classifier, "calibration_other_encoder")


def test_undo_restores_the_previous_calibration(classifier):
    classifier.calibrate(make_triples(LABELS, range(20, 24)), accept=0.5)
    thresholds = classifier.thresholds
    classifier.calibrate(make_triples(LABELS, range(30, 34)), accept=1)
    assert classifier.thresholds != thresholds
    classifier.undo()
    assert classifier.thresholds == thresholds


def test_purge_erases_the_held_out_images_of_removed_classes_and_earlier_calibrations(classifier):
    classifier.add("secret", make_images("secret", range(2)))
    classifier.calibrate(make_triples(LABELS, range(30, 32)))
    classifier.calibrate(make_triples([*LABELS, "secret"], range(20, 24)))
    classifier.remove("secret")
    assert classifier.purge() == 2 + 12 + 4
    assert count_stored_images(classifier) == 24
    assert b"secret" not in get_state_path(classifier).read_bytes()
    classifier.reset_calibration()
    classifier.purge()
    assert count_stored_images(classifier) == 0


def test_purge_erases_a_deleted_example_that_was_also_held_out(classifier):
    classifier.calibrate(make_triples(LABELS, range(20, 24)))
    classifier.add("fig", make_image("fig", 20))
    classifier.delete(classifier.examples("fig")[0].hash)
    classifier.purge()
    assert count_stored_images(classifier) == 23


def test_merge_carries_a_calibration_and_its_purge(classifier, bundle_directory, tmp_path):
    classifier.calibrate(make_triples(LABELS, range(20, 24)), accept=0.5)
    with Classifier.load(bundle_directory, tmp_path / "other.db", "cpu") as other:
        other.merge(get_state_path(classifier))
        assert other.thresholds == classifier.thresholds
        classifier.reset_calibration()
        classifier.purge()
        other.merge(get_state_path(classifier))
        assert count_stored_images(other) == 0


def test_min_confidence_applies_with_and_without_a_calibration(classifier):
    image = (make_image("fig", 90) * 0.6 + make_image("egg", 90) * 0.4).astype(np.uint8)
    classifier.set_min_confidence(0.999999)
    assert classifier.classify(image).label is None
    assert classifier.contents().min_confidence == 0.999999
    classifier.calibrate(make_triples(LABELS, range(20, 24)), accept=1)
    classifier.set_min_confidence(0.999999)
    assert classifier.calibration_status.coverage < 1
    classifier.set_min_confidence(0)
    assert classifier.calibration_status.coverage == 1
    with pytest.raises(DataError, match="below 1"):
        classifier.set_min_confidence(80)


def test_min_confidence_alone_keeps_the_default_rule(classifier):
    default_rule = classifier.model.scorer.rules["default"]
    classifier.set_min_confidence(0.01)
    assert default_rule.distance_limits is not None
    assert classifier.model.scorer.rules["default"].distance_limits is not None
    assert classifier.thresholds == {"default": default_rule.min_score}


@pytest.mark.slow
def test_calibration_of_a_run_travels_in_its_bundle(run_directory, bundle_directory):
    calibration = calibrate(run_directory, make_triples(ALL_LABELS[:-1], range(20, 30)), accept=0.5)
    with update_bundle(run_directory, bundle_directory) as device:
        assert device.thresholds == pytest.approx(calibration.thresholds)
        lesson = device.add("grape", make_images("grape"))
        assert (lesson.coverage_before, lesson.coverage_after) == (30 / 70, 35 / 70)
        device.calibrate(make_triples(LABELS, range(40, 44)), accept=1)
        assert device.calibration_status.target == {"accept": 1}
        import_state(device, run_directory)
        device.undo()
    with update_bundle(run_directory, bundle_directory) as device:
        assert (device.calibration_status.target, device.calibration_status.coverage) == ({"accept": 0.5}, 0.5)
        device.reset_calibration()
        assert device.calibration_status is None


def test_unknown_table_in_a_state_is_ignored(classifier, bundle_directory):
    classifier.add("grape", make_images("grape"))
    with closing(sqlite3.connect(get_state_path(classifier))) as connection:
        connection.execute("CREATE TABLE later_feature (data BLOB)")
    with Classifier.load(bundle_directory, backend="cpu") as reloaded:
        reloaded.purge()
        assert "grape" in reloaded.labels


def test_add_that_harms_an_earlier_class_reports_the_figures(classifier):
    lesson = classifier.add("apple twin", make_images("apple", range(40, 72)))
    recall = get_warning(lesson, "class_recall_fell").fields
    accuracy = get_warning(lesson, "domain_accuracy_fell").fields
    assert (recall["labels"], recall["before"]) == (["apple"], [1])
    assert accuracy["before"] - accuracy["after"] == pytest.approx((1 - recall["after"][0]) / len(LABELS))


def test_harmless_add_reports_no_regression(classifier):
    assert list_warning_codes(classifier.add("grape", make_images("grape"))) == []


def test_out_of_domain_fraction_falls_when_the_domain_is_added(classifier):
    assert classifier.model.compute_out_of_domain_fraction() is None
    classifier.classify_many([image for image, _, _ in make_triples(LABELS, range(20, 25))])
    assert classifier.model.compute_out_of_domain_fraction() < 0.1
    classifier.classify_many([image for image, _, _ in make_triples(LABELS, range(20, 25), NIGHT_BRIGHTNESS)])
    assert classifier.model.compute_out_of_domain_fraction() > 0.4
    classifier.add_folder(make_triples(LABELS, range(10, 16), NIGHT_BRIGHTNESS), domain="night")
    assert classifier.model.compute_out_of_domain_fraction() < 0.1
