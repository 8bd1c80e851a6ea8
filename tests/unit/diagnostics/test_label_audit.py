"""`cil audit`, `audit`, and the label check that follows an add operation."""

import numpy as np
import pytest
from PIL import Image

from cil.runtime import Classifier, audit
from support.images import LABELS, make_image, make_images, write_dataset


@pytest.fixture
def mislabeled_path(tmp_path):
    """An image of an egg, in the directory of the new class `grape`."""
    path = write_dataset(tmp_path / "new", ["grape"]) / "grape/really-egg.png"
    Image.fromarray(make_image("egg", 20)).save(path)
    return path


@pytest.fixture
def add_result(run_cli, bundle_directory, mislabeled_path):
    return run_cli("add", bundle_directory, "--from", mislabeled_path.parents[1], "--json")


def test_add_reports_a_mislabeled_image(add_result):
    assert [(row["name"], row["likely"]) for row in add_result.json["doubtful"]] == [("really-egg.png", "egg")]
    fields_by_code = {warning["code"]: warning["fields"] for warning in add_result.json["warnings"]}
    assert fields_by_code["suspected_label_error"] == {"name": "really-egg.png", "label": "grape", "likely": "egg"}
    assert "Warning: [suspected_label_error] 'really-egg.png'" in add_result.stderr


def test_audit_lists_every_example_with_the_mislabeled_one_first(run_cli, bundle_directory, add_result):
    rows = run_cli("audit", bundle_directory, "--json").json_lines
    assert len(rows) == 8 * len(LABELS) + 9
    assert rows[0] == add_result.json["doubtful"][0]
    scores = [row["doubt"] for row in rows]
    assert scores == sorted(scores, reverse=True)
    assert not any(row["doubtful"] for row in rows[1:])
    assert all(row["likely"] in (row["label"], None) for row in rows[1:])


def test_audit_reports_a_mislabeled_image_until_it_is_relabeled(run_cli, bundle_directory, mislabeled_path, add_result):
    assert "really-egg.png  grape  egg" in run_cli("audit", bundle_directory).stdout
    assert not run_cli("add", bundle_directory, "egg", mislabeled_path, "--json").json["doubtful"]
    assert "Probably mislabeled: 0 of 57" in run_cli("audit", bundle_directory).stdout


@pytest.mark.slow
def test_correctly_labeled_examples_keep_their_labels_beside_a_mislabeled_one(classifier):
    # An image's hash seeds its augmentations, so each set of images is another random trial.
    accuracies = []
    for first_index in range(0, 80, 10):
        images = make_images("grape", range(first_index, first_index + 8))
        classifier.add("grape", [*images, make_image("egg", 20 + first_index)])
        mislabeled, *others = audit(classifier).examples
        assert (mislabeled.label, mislabeled.likely) == ("grape", "egg")
        accuracies.append(np.mean([example.likely == example.label for example in others]))
        classifier.undo()
    assert np.mean(accuracies) > 0.99


@pytest.mark.slow
def test_run_and_its_bundle_give_the_same_audit(run_cli, run_directory, tmp_path):
    data = tmp_path / "more"
    (data / "fig").mkdir(parents=True)
    Image.fromarray(make_image("corn", 20)).save(data / "fig/really-corn.png")
    run_cli("train", data, "--out", run_directory)
    run_cli("export", run_directory, "--out", tmp_path / "shop", "--precision", "int8")

    run_row = run_cli("audit", run_directory, "--json").json_lines[0]
    assert (run_row["name"], run_row["label"], run_row["likely"]) == ("really-corn.png", "fig", "corn")
    assert audit(run_directory).examples[0].hash == run_row["hash"]
    bundle_result = run_cli("audit", tmp_path / "shop", "--json")
    assert bundle_result.json_lines[0]["hash"] == run_row["hash"]
    assert "[bundle_examples_unnamed]" in bundle_result.stderr


def test_audit_of_an_empty_bundle_warns_that_there_are_no_classes(run_cli, empty_bundle_directory):
    assert "[nothing_to_audit]" in run_cli("audit", empty_bundle_directory).stderr


def test_single_class_and_single_example_get_no_score(run_cli, empty_bundle_directory):
    with Classifier.load(empty_bundle_directory) as classifier:
        result = classifier.add("good", make_images("fig"))
        assert result.classes[0].held_out is None
        assert result.warnings[-1].code == "single_class"
        classifier.add("other", make_image("egg", 0))
        assert classifier.add("good", make_image("fig", 9)).classes[0].held_out == 1
    result = run_cli("audit", empty_bundle_directory, "--json")
    last = result.json_lines[-1]
    assert (last["label"], last["likely"], last["doubt"], last["doubtful"]) == ("other", "other", None, False)
    assert "[examples_not_auditable] 1 example " in result.stderr
