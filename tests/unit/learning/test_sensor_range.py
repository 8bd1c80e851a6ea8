"""Recording and applying the sensor range of images that have more than 8 bits."""

import logging

import numpy as np
import pytest
from PIL import Image

from cil.runtime import Classifier, DataError, audit, evaluate
from cil.runtime.images.sensor_range import estimate_sensor_range, format_sensor_range
from support.images import LABELS, make_image


def make_depth_image(label, index, floor_depth=800):
    """Return a relief of up to 60 mm above the floor, with a few zeros for missing readings."""
    depths = (floor_depth - make_image(label, index).mean(2) * 60 / 255).round().astype(np.uint16)
    depths[::9, ::9] = 0
    return depths


def write_depth_dataset(directory, labels):
    for label in labels:
        (directory / label).mkdir(parents=True)
        for index in range(3):
            Image.fromarray(make_depth_image(label, index)).save(directory / label / f"{index}.png")
    return directory


def list_warning_codes(result):
    return [warning.code for warning in result.warnings]


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ((300, 3900), np.uint16, (0, 4095)),
        ((0.1, 1.01), np.float32, (0, 1)),
        ((740, 800), np.uint16, (725, 815)),
        ((-20, 20), np.float32, (-30, 30)),
    ],
)
def test_estimate_is_a_standard_scale_or_the_readings_with_a_margin(values, dtype, expected):
    image = np.repeat(np.array(values, dtype), 5000).reshape(100, 100)
    image[0, :2] = 0, 60000  # A missing reading, and a hot pixel.
    assert estimate_sensor_range([image]) == expected


def test_first_add_operation_records_the_range_for_files_arrays_and_boxes(empty_bundle_directory, tmp_path):
    frame = make_depth_image("apple", 0)
    with Classifier.load(empty_bundle_directory, backend="cpu") as classifier:
        assert np.ptp(classifier.pixels(frame[1:9, 1:9])) <= 1
        lesson = classifier.add_folder(write_depth_dataset(tmp_path / "data", LABELS[:3]))
        low, high = classifier.sensor_range
        assert 700 < low < high < 830
        assert format_sensor_range((low, high)) in " ".join(lesson.notes)
    with Classifier.load(empty_bundle_directory, backend="cpu") as classifier:
        pixels = classifier.pixels(frame)
        assert pixels.std() > 15
        assert (pixels == classifier.pixels(tmp_path / "data/apple/0.png")).all()
        assert (classifier.preprocess_boxes(frame, [(9, 9, 40, 40)])[0] == classifier.pixels(frame[9:40, 9:40])).all()
        # The absolute depth is preserved.
        assert classifier.pixels(make_depth_image("apple", 0, floor_depth=790)).mean() < pixels.mean() - 15
        assert evaluate(classifier, tmp_path / "data").taught == 9
        with pytest.raises(DataError) as error_info:
            classifier.add("fig", frame, sensor_range=(0, 5000))
        assert error_info.value.code == "sensor_range_mismatch"
        for label in LABELS[:3]:
            classifier.remove(label)
        classifier.add("fig", iter([frame]), sensor_range=(0, 5000))
        assert classifier.sensor_range == (0, 5000)


def test_requested_range_is_recorded_for_an_iterator_that_starts_with_an_8_bit_image(empty_bundle_directory):
    images = iter([make_image("apple", 0), make_depth_image("apple", 1)])
    with Classifier.load(empty_bundle_directory, backend="cpu") as classifier:
        classifier.add("apple", images, sensor_range=(700, 850))
        assert classifier.sensor_range == (700, 850)


def test_clipping_is_reported_by_add_and_evaluate_and_logged_once_by_classify(empty_bundle_directory, caplog):
    distant_image = make_depth_image("fig", 0, floor_depth=2000)
    with Classifier.load(empty_bundle_directory, backend="cpu") as classifier, caplog.at_level(logging.WARNING, "cil"):
        assert "sensor_values_clipped" not in list_warning_codes(classifier.add("apple", make_depth_image("apple", 0)))
        assert "sensor_values_clipped" in list_warning_codes(evaluate(classifier, [(distant_image, None, "fig")]))
        assert "sensor_values_clipped" in list_warning_codes(classifier.add("fig", distant_image))
        classifier.classify_many([distant_image, distant_image])
    assert [record.code for record in caplog.records].count("sensor_values_clipped") == 1


@pytest.mark.slow
def test_range_passes_from_a_device_to_a_run_and_its_bundle_and_no_other_is_accepted(
    run_cli, empty_bundle_directory, tiny_encoder, tmp_path
):
    from cil.export import export
    from cil.trainer import train
    from cil.trainer.run import Run

    run_path = tmp_path / "run"
    directory = write_depth_dataset(tmp_path / "data", LABELS[:2])
    run_cli("add", empty_bundle_directory, "--from", directory, "--range", 700, 850, "--state", tmp_path / "a.db")
    run_cli("add", empty_bundle_directory, "--from", directory, "--range", 0, 4095, "--state", tmp_path / "b.db")
    train(tmp_path / "a.db", run_path, encoder=tiny_encoder)
    assert train(directory, run_path).lesson.added == 0
    assert Run(run_path).read_catalog().sensor_range == (700, 850)
    with pytest.raises(DataError) as error_info:
        train(tmp_path / "b.db", run_path)
    assert error_info.value.code == "sensor_range_conflict"
    export(run_path, tmp_path / "bundle", precisions=["int8"])
    with Classifier.load(tmp_path / "bundle", backend="cpu") as classifier:
        assert classifier.sensor_range == (700, 850)
        assert classifier.classify(directory / "bean/0.png").candidates[0].label == "bean"
    assert len(audit(run_path).examples) == 6
