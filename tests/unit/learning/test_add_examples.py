"""Adding, removing and renaming classes on a device."""

import re
import unicodedata

import numpy as np
import pytest
from PIL import Image

from cil.runtime import Classifier, DataError, NotFoundError, PictureError
from support.images import LABELS, make_image, make_images, write_dataset

QUERIES = [make_image(label, 20) for label in (*LABELS, "grape")]


def count_examples(classifier):
    return {info.label: info.examples for info in classifier.contents().classes}


def predict_labels(classifier, images):
    return [prediction.label for prediction in classifier.classify_many(images)]


def predict_scores(classifier, images):
    return [prediction.score for prediction in classifier.classify_many(images)]


def make_burst(image, frame_count, noise_amplitude, seed=0):
    noise = np.random.default_rng(seed).integers(-noise_amplitude, noise_amplitude + 1, (frame_count, *image.shape))
    return (image + noise).clip(0, 255).astype(np.uint8)


@pytest.fixture
def empty_classifier(empty_bundle_directory):
    with Classifier.load(empty_bundle_directory, backend="cpu") as classifier:
        yield classifier


def test_added_class_works_at_once_and_after_a_restart(classifier, bundle_directory):
    lesson = classifier.add("grape", make_images("grape"))
    assert lesson.added == 8
    assert lesson.classes[0].held_out == 1
    assert not lesson.classes[0].needs_more
    assert predict_labels(classifier, QUERIES) == [*LABELS, "grape"]
    with Classifier.load(bundle_directory, backend="cpu") as reloaded:
        assert reloaded.classify_many(QUERIES) == classifier.classify_many(QUERIES)


def test_empty_bundle_predicts_unknown_with_no_candidates(empty_classifier):
    prediction = empty_classifier.classify(QUERIES[0])
    assert prediction.label is None
    assert prediction.candidates == ()


def test_device_learns_the_same_scores_as_the_host(empty_classifier, classifier, dataset_directory):
    empty_classifier.add_folder(dataset_directory)
    host_scores = predict_scores(classifier, QUERIES[:6])
    assert predict_labels(empty_classifier, QUERIES[:6]) == list(LABELS)
    assert predict_scores(empty_classifier, QUERIES[:6]) == pytest.approx(host_scores, abs=0.05)


@pytest.mark.parametrize(("method_name", "arguments"), [("remove", ["grape"]), ("undo", [])])
def test_removing_a_class_restores_every_score(classifier, method_name, arguments):
    classifier.add("hazel", make_images("hazel"))
    expected_predictions = classifier.classify_many(QUERIES)
    expected_thresholds = classifier.thresholds
    classifier.add("grape", make_images("grape"))
    getattr(classifier, method_name)(*arguments)
    assert classifier.classify_many(QUERIES) == expected_predictions
    assert classifier.thresholds == pytest.approx(expected_thresholds)


def test_duplicates_are_not_counted_twice(classifier, dataset_directory):
    classifier.add("grape", make_images("grape", range(4)))
    lesson = classifier.add("grape", make_images("grape", [2, 3, 4, 4]))
    assert (lesson.added, lesson.duplicates) == (1, 3)
    assert classifier.add_folder(dataset_directory).duplicates == 48
    assert classifier.add("fig", dataset_directory / "fig/0.png").change is None
    assert count_examples(classifier) == dict.fromkeys(LABELS, 8) | {"grape": 5}


def test_later_label_replaces_the_earlier_one_and_is_reported(classifier, dataset_directory):
    classifier.add("grape", make_images("grape"))
    images = [make_image("grape", 0), dataset_directory / "fig/0.png"]
    lesson = classifier.add("apple", images)
    assert [(example.old, example.new) for example in lesson.relabelled] == [("grape", "apple"), ("fig", "apple")]
    assert predict_labels(classifier, images) == ["apple"] * 2
    assert count_examples(classifier)["grape"] == 7


def test_result_names_a_similar_class_and_asks_for_more_examples(classifier):
    report = classifier.add("twin", make_images("corn", range(30, 36))).classes[0]
    assert report.resembles == "corn"
    assert report.needs_more


def test_class_with_one_example_has_no_recall(classifier):
    assert classifier.add("grape", make_image("grape", 0)).classes[0].held_out is None


def test_boxes_belong_to_one_frame_or_one_to_each_image(classifier):
    frame = np.hstack(make_images("grape", range(4)))
    assert classifier.add("grape", frame, [(64 * index, 0, 64 * index + 64, 64) for index in range(4)]).added == 4
    assert classifier.add("grape", [frame[..., ::-1]] * 2, [(0, 0, 64, 64), (0, 0, 60, 60)], bgr=True).added == 1
    assert classifier.classify(make_image("grape", 20)).label == "grape"
    with pytest.raises(PictureError) as error_info:
        classifier.add("grape", [frame] * 2, [(0, 0, 9, 9)] * 3)
    assert error_info.value.code == "box_count_mismatch"


def test_invalid_image_or_label_adds_nothing(classifier):
    with pytest.raises(PictureError):
        classifier.add("grape", [*make_images("grape"), b"junk"])
    for label in ("", "  ", "a\nb", "x" * 256, None):
        with pytest.raises(DataError):
            classifier.add(label, make_images("grape"))
    with pytest.raises(DataError) as error_info:
        classifier.add("grape", [])
    assert error_info.value.code == "no_images"
    assert classifier.labels == list(LABELS)
    assert not classifier.history()
    assert not classifier.store.database.list_crop_hashes()


def test_labels_are_stored_as_normalized_text(classifier):
    for index, label in enumerate(["../a/b", "'; DROP TABLE meta; --", "é", unicodedata.normalize("NFD", "é")]):
        classifier.add(label, make_image("grape", index))
    assert count_examples(classifier).items() >= {"../a/b": 1, "'; DROP TABLE meta; --": 1, "é": 2}.items()
    assert classifier.add("Fig ", make_image("grape", 9)).warnings[0].code == "similar_names"


def test_class_of_the_bundle_is_masked_renamed_and_restored(classifier):
    expected = classifier.classify_many(QUERIES)
    classifier.rename("apple", "pomme")
    assert classifier.remove("bean") == 8
    assert classifier.classify(QUERIES[0]).label == "pomme"
    assert "bean" not in [candidate.label for candidate in classifier.classify(QUERIES[1]).candidates]
    assert [classifier.undo().summary for _ in range(2)] == ["remove class 'bean'", "rename class 'apple' to 'pomme'"]
    assert classifier.classify_many(QUERIES) == expected
    with pytest.raises(NotFoundError) as error_info:
        classifier.undo()
    assert error_info.value.code == "nothing_to_undo"
    classifier.undo(classifier.history()[-1].id)
    assert "pomme" in classifier.labels


def test_released_name_starts_a_new_class(classifier):
    classifier.rename("apple", "pomme")
    classifier.remove("bean")
    classifier.add("apple", make_images("grape", range(3)))
    classifier.add("bean", make_images("hazel", range(2)))
    assert count_examples(classifier).items() >= {"pomme": 8, "apple": 3, "bean": 2}.items()
    with pytest.raises(DataError) as error_info:
        classifier.rename("apple", "fig")
    assert error_info.value.code == "name_taken"
    with pytest.raises(NotFoundError) as error_info:
        classifier.remove("aple")
    assert error_info.value.fields["suggestions"][0] == "apple"


@pytest.mark.slow
def test_corrections_take_effect_in_a_large_class(empty_classifier):
    empty_classifier.add("apple", make_images("apple", range(500)))
    for label in LABELS[1:]:
        empty_classifier.add(label, make_images(label, range(10)))
    images = make_images("peeled", range(30))
    misclassified = [image for image in images if empty_classifier.classify(image).label != "apple"]
    assert empty_classifier.add("apple", misclassified[:5]).corrections == 5
    assert predict_labels(empty_classifier, misclassified[:15]) == ["apple"] * 15
    assert predict_labels(empty_classifier, QUERIES[:6]) == list(LABELS)


@pytest.mark.slow
def test_large_class_does_not_dominate_a_small_one(empty_classifier):
    empty_classifier.add("apple", make_images("apple", range(500)))
    empty_classifier.add("bean", make_images("bean", range(5)))
    assert predict_labels(empty_classifier, make_images("bean", range(20, 30))) == ["bean"] * 10


@pytest.mark.slow
def test_burst_of_frames_neither_outweighs_distinct_examples_nor_raises_the_threshold(classifier):
    classifier.add("grape", make_images("grape", range(10)))
    queries = make_images("grape", range(20, 30))
    scores = predict_scores(classifier, queries)
    threshold = classifier.thresholds["default"]
    burst = make_burst(make_image("grape", 0), 100, 2)
    assert classifier.add("grape", burst).added == 100
    assert predict_scores(classifier, queries) == pytest.approx(scores, abs=0.12)
    assert classifier.thresholds["default"] <= threshold + 0.01
    assert classifier.add("still", burst[:, ::-1]).warnings[0].code == "near_duplicate_examples"


@pytest.mark.slow
def test_burst_of_frames_resembles_only_a_class_that_scores_above_the_threshold(empty_classifier):
    for label in LABELS[:4]:
        empty_classifier.add(label, make_image(label, 0))
    # "bean" scores near the threshold here, and the noise seeds the augmentations, so the results are averaged.
    reports = []
    excess_scores = []
    for seed in range(10):
        reports += empty_classifier.add("fig", make_burst(make_image("fig", 0), 8, 6, seed)).classes
        runner_up = empty_classifier.classify(make_image("fig", 0)).candidates[1]
        excess_scores.append(runner_up.score - empty_classifier.thresholds["default"])
        empty_classifier.undo()
    assert np.mean(excess_scores) < 0
    assert np.mean([report.resembles is None for report in reports]) > 0.5
    assert all(report.needs_more for report in reports)


def test_examples_are_listed_saved_and_deleted(run_cli, bundle_directory, tmp_path):
    run_cli("add", bundle_directory, "grape", write_dataset(tmp_path / "data", ["grape"], range(3)))
    examples = run_cli("examples", bundle_directory, "grape", "--json", "--save", tmp_path / "crops").json["examples"]
    assert [example["name"] for example in examples] == ["0.png", "1.png", "2.png"]
    with Image.open(tmp_path / "crops" / f"{examples[0]['hash']}.jpg") as crop:
        assert crop.size == (224, 224)
    run_cli("delete", bundle_directory, examples[1]["hash"][:8])
    listing = run_cli("examples", bundle_directory).stdout
    assert "1.png" not in listing
    assert "2.png" in listing
    assert "delete 1 example" in run_cli("history", bundle_directory).stdout
    assert "no example" in run_cli("delete", bundle_directory, "abc", exit_code=1).stderr


def test_add_command_stores_the_readable_images_and_reports_the_others(run_cli, bundle_directory, tmp_path):
    directory = write_dataset(tmp_path / "data", ["grape", "hazel"], range(3))
    (directory / "grape/bad.jpg").write_bytes(b"")
    result = run_cli("add", bundle_directory, "--from", directory, "--json", exit_code=1)
    assert result.json["added"] == 6
    assert "bad.jpg" in result.stderr
    contents = run_cli("list", bundle_directory, "--json").json
    assert contents["state"] == f"{bundle_directory}.state.db"
    assert contents["state_examples"] == 6


def test_class_directories_added_under_one_label_cause_a_warning_and_a_summary(run_cli, bundle_directory, tmp_path):
    directory = write_dataset(tmp_path / "new", ["grape", "hazel"])
    run_cli("add", bundle_directory, "--from", directory)
    result = run_cli("add", bundle_directory, "new", directory)
    assert re.search(r"Relabell?ed 8 \w+: grape -> new", result.stdout)
    assert "use --from" in result.stderr
    assert re.search(r"\nnew +16 +16\n", run_cli("list", bundle_directory).stdout)
    assert "are listed" in run_cli("examples", bundle_directory, "fig").stderr


def test_boxes_of_a_frame_give_the_same_scores_as_their_crops(empty_bundle_directory, tmp_path):
    crops = [(image, None, label) for label in ("apple", "bean") for image in make_images(label, range(4))]
    frame = np.hstack([image for image, _, _ in crops])
    boxes = [(frame, (64 * index, 0, 64 * index + 64, 64), label) for index, (_, _, label) in enumerate(crops)]
    scores = {}
    for name, triples in (("crops", crops), ("boxes", boxes)):
        with Classifier.load(empty_bundle_directory, tmp_path / f"{name}.db", "cpu") as classifier:
            classifier.add_folder(triples)
            scores[name] = predict_scores(classifier, make_images("apple", range(10, 14)))
    assert scores["boxes"] == pytest.approx(scores["crops"], abs=1e-4)
