"""Domains on the device and on the host, with and without prompts."""

import shutil
from unittest.mock import patch

import numpy as np
import pytest

from cil.export import export
from cil.runtime import Classifier, DataError, NotFoundError
from cil.trainer import prompt_tuning, train
from cil.trainer.run import Run
from support.images import LABELS, make_image, make_images, write_dataset

DIM = 0.35
DAY_IMAGES = [image for label in LABELS for image in make_images(label, range(40, 50))]
NIGHT_IMAGES = [image for label in LABELS for image in make_images(label, range(40, 50), DIM)]
EXPECTED_LABELS = np.repeat(LABELS, 10)


def compute_accuracy(predictions):
    return np.mean([prediction.candidates[0].label for prediction in predictions] == EXPECTED_LABELS)


@pytest.fixture(scope="module")
def night_directory(build_once):
    """Five of the six classes in low light. Read-only."""
    return build_once("night-dataset", lambda directory: write_dataset(directory, LABELS[:5], range(10, 22), DIM))


@pytest.fixture
def prompted_run_directory(build_once, artifacts_directory, night_directory, tmp_path):
    """A run whose domain "night" has prompts."""

    def build_run(directory):
        shutil.copytree(artifacts_directory / "run", directory / "run")
        with patch.object(prompt_tuning, "should_keep_prompts", return_value=True):
            assert train(night_directory, directory / "run", domain="night").domain.prompts_kept

    return shutil.copytree(build_once("night-prompts", build_run) / "run", tmp_path / "prompted-run")


def test_a_domain_added_on_the_device_restores_accuracy(classifier, night_directory):
    assert compute_accuracy(classifier.classify_many(NIGHT_IMAGES)) < 0.4
    classifier.add_folder(night_directory, domain="night")
    day_predictions = classifier.classify_many(DAY_IMAGES)
    night_predictions = classifier.classify_many(NIGHT_IMAGES)
    assert compute_accuracy(night_predictions) > 0.75
    assert compute_accuracy(day_predictions) > 0.95
    assert {prediction.domain for prediction in day_predictions} == {"default"}
    assert {prediction.domain for prediction in night_predictions} == {"night"}


def test_a_domain_can_be_forced_renamed_and_removed(run_cli, classifier, bundle_directory, night_directory):
    original_predictions = classifier.classify_many(NIGHT_IMAGES)
    classifier.add_folder(night_directory, domain="night")
    assert classifier.classify(DAY_IMAGES[0], domain="night").domain == "night"
    with pytest.raises(NotFoundError, match="night"):
        classifier.classify(DAY_IMAGES[0], domain="nite")
    run_cli("rename", bundle_directory, "night", "cellar", "--domain")
    domains = run_cli("list", bundle_directory, "--json").json["domains"]
    assert [domain["name"] for domain in domains] == ["default", "cellar"]
    assert classifier.remove_domain("cellar") == 60
    assert classifier.classify_many(NIGHT_IMAGES) == original_predictions


def test_examples_without_a_domain_are_assigned_by_the_lookup(classifier, night_directory):
    classifier.add_folder(night_directory, domain="night")
    classifier.add("grape", make_images("grape", range(6), DIM))
    classifier.add("hazel", make_images("hazel"))
    groups = {(example.label, example.domain) for example in classifier.examples()[60:]}
    assert groups == {("grape", "night"), ("hazel", "default")}
    predictions = classifier.classify_many([make_image("grape", 20), make_image("hazel", 20)])
    assert [prediction.label for prediction in predictions] == ["grape", "hazel"]


def test_a_domain_is_pending_until_it_shares_enough_classes(classifier):
    original_predictions = classifier.classify_many(NIGHT_IMAGES)
    warning = classifier.add("grape", make_images("grape", range(8), DIM), domain="night").warnings[0]
    assert warning.code == "domain_pending"
    assert warning.fields["missing_count"] == 5
    assert "apple" in warning.fields["suggestions"]
    assert classifier.classify_many(NIGHT_IMAGES) == original_predictions
    assert classifier.contents().domains[1].missing == 5
    with pytest.raises(DataError, match="5 more classes"):
        classifier.classify(NIGHT_IMAGES[0], domain="night")

    for label in LABELS[:5]:
        lesson = classifier.add(label, make_images(label, range(10, 18), DIM), domain="night")
    assert not lesson.warnings
    assert classifier.classify(make_image("grape", 20, DIM)).label == "grape"


def test_a_domain_stays_active_when_another_domain_gains_classes(empty_bundle_directory):
    with Classifier.load(empty_bundle_directory) as classifier:
        for domain, brightness in (("day", 1), ("night", DIM)):
            for label in LABELS[:2]:
                classifier.add(label, make_images(label, range(8), brightness), domain=domain)
        for label in LABELS[2:]:
            classifier.add(label, make_images(label), domain="day")
        assert list(classifier.thresholds) == ["day", "night"]


def test_the_host_refuses_a_domain_with_too_few_shared_classes(run_directory, tmp_path):
    data = write_dataset(tmp_path / "data", ["apple", "grape"], range(10, 14), DIM)
    with pytest.raises(DataError, match="4 more classes") as error_info:
        train(data, run_directory, domain="night")
    assert error_info.value.code == "too_few_shared_classes"
    assert len(Run(run_directory).list_examples()) == 48


@pytest.mark.slow
def test_the_host_reports_on_a_new_domain_and_then_requires_a_domain_name(
    run_cli, run_directory, night_directory, dataset_directory
):
    assert "held-out" in run_cli("train", night_directory, "--out", run_directory, "--domain", "night").stdout
    assert "--domain NAME" in run_cli("train", dataset_directory, "--out", run_directory, exit_code=1).stderr
    assert train(dataset_directory, run_directory, domain="default").lesson.added == 0


@pytest.mark.parametrize(("shared_class_count", "expected_counts"), [(5, (4, 6)), (6, (6, 0))])
def test_whole_classes_are_held_out_if_the_domain_lacks_some(
    run_directory, tmp_path, shared_class_count, expected_counts
):
    data = write_dataset(tmp_path / "night", LABELS[:shared_class_count], range(6), DIM)
    report = train(data, run_directory, domain="night", prompts=False).domain
    assert (report.seen_count, report.unseen_count) == expected_counts
    assert report.prompted is None


@pytest.mark.slow
def test_prompts_work_through_the_bundle_and_change_no_graph(
    run_cli, prompted_run_directory, bundle_directory, tmp_path
):
    int8_graphs = {*bundle_directory.glob("*int8*"), *bundle_directory.glob("*static*")}
    export(prompted_run_directory, bundle_directory, precisions=["int8"])
    assert set(bundle_directory.glob("*.onnx")) == int8_graphs
    with Classifier.load(bundle_directory) as classifier:
        assert [domain.prompts for domain in classifier.contents().domains] == [False, True]
        assert compute_accuracy(classifier.classify_many(NIGHT_IMAGES)) > 0.75
        assert compute_accuracy(classifier.classify_many(DAY_IMAGES)) > 0.95
        mixed_images = (DAY_IMAGES[0], NIGHT_IMAGES[0], DAY_IMAGES[11], NIGHT_IMAGES[11])
        batch = np.array([classifier.pixels(image) for image in mixed_images])
        assert classifier.classify_pixels(batch) == [classifier.classify_pixels(pixels[None])[0] for pixels in batch]

    day_data = write_dataset(tmp_path / "d/test", LABELS, range(40, 42))
    night_data = write_dataset(tmp_path / "n/test", LABELS, range(40, 42), DIM)
    rows = run_cli("eval", bundle_directory, day_data, night_data, "--json").json["domains"]
    assert [(row["name"], row["routed"]) for row in rows] == [("d/test", {"default": 12}), ("n/test", {"night": 12})]


def test_eval_accepts_a_directory_of_domains(run_cli, bundle_directory, night_directory, tmp_path):
    run_cli("add", bundle_directory, "--from", night_directory, "--domain", "night")
    for domain, brightness in (("default", 1), ("night", DIM)):
        write_dataset(tmp_path / "test" / domain, LABELS[:2], range(40, 42), brightness)
    assert "night 100.0%" in run_cli("eval", bundle_directory, tmp_path / "test").stdout


@pytest.mark.slow
def test_a_domain_of_the_device_survives_an_update_that_adds_prompts_for_it(
    classifier, prompted_run_directory, bundle_directory
):
    for label in (*LABELS[:5], "grape"):
        classifier.add(label, make_images(label, range(30, 38), DIM), domain="night")
    classifier.close()
    export(prompted_run_directory, bundle_directory, precisions=["int8"])
    with Classifier.load(bundle_directory) as updated:
        _, night = updated.contents().domains
        assert (night.name, night.prompts, night.examples) == ("night", True, 108)
        predictions = updated.classify_many(make_images("grape", range(40, 44), DIM))
        assert [prediction.label for prediction in predictions] == ["grape"] * 4
        assert len({fingerprint for _, fingerprint in updated.store.database.list_vector_keys()}) == 2


@pytest.mark.slow
def test_later_images_of_a_domain_are_embedded_with_its_prompts(prompted_run_directory, tmp_path):
    train(write_dataset(tmp_path / "more", ["grape"], range(8), DIM), prompted_run_directory, domain="night")
    run = Run(prompted_run_directory)
    grape_hashes = {example.hash for example in run.list_examples("grape")}
    fingerprints = {key[1] for key in run.database.list_vector_keys() if key[0] in grape_hashes}
    assert fingerprints == {run.read_catalog().fingerprints["night"]}
    run.remove_name("night", "domain")
    assert not run.read_catalog().fingerprints
    assert run.read_catalog().list_names("class") == list(LABELS)
