"""Merging one device's state into another's."""

import pytest

from cil.runtime import Classifier
from support.images import LABELS, make_image, make_images
from support.stores import get_state_path


@pytest.fixture
def second(bundle_directory, tmp_path):
    with Classifier.load(bundle_directory, tmp_path / "second.db", "cpu") as second:
        yield second


def test_merge_is_a_union_and_is_idempotent(classifier, second):
    state = get_state_path(classifier)
    classifier.add("grape", make_images("grape", range(4)))
    second.add("grape", make_images("grape", range(3, 8)))
    second.add("hazel", make_images("hazel"))
    content = state.read_bytes()
    report = classifier.merge(get_state_path(second), dry_run=True)
    assert state.read_bytes() == content
    assert (report.added, report.new_classes, report.namesakes) == (12, ("hazel",), ("grape",))
    assert classifier.merge(get_state_path(second)) == report
    second.merge(state)
    assert classifier.classify(make_image("hazel", 20)) == second.classify(make_image("hazel", 20))
    content = state.read_bytes()
    assert classifier.merge(get_state_path(second)).changes == 0
    assert state.read_bytes() == content


def test_classes_of_one_name_stay_separate_if_one_is_renamed_before_the_merge(classifier, second):
    classifier.add("box", make_images("grape"))
    second.add("box", make_images("hazel"))
    second.rename("box", "crate")
    assert classifier.merge(get_state_path(second)).namesakes == ()
    predictions = classifier.classify_many([make_image("grape", 20), make_image("hazel", 20)])
    assert [prediction.label for prediction in predictions] == ["box", "crate"]


@pytest.mark.parametrize("should_purge", [False, True])
def test_removed_examples_stay_removed(classifier, second, should_purge):
    second.add("hazel", make_images("hazel"))
    classifier.merge(get_state_path(second))
    classifier.remove("hazel")
    if should_purge:
        classifier.purge()
    second.add("grape", make_images("grape"))
    assert classifier.merge(get_state_path(second)).stayed_removed == 8
    assert second.merge(get_state_path(classifier)).removed == 8
    for device in (classifier, second):
        assert device.labels == [*LABELS, "grape"]
        assert len(device.store.database.list_crop_hashes()) == (8 if should_purge else 16)


def test_undo_of_a_merge_is_local_and_the_merge_can_be_repeated(run_cli, classifier, second, bundle_directory):
    second.add("hazel", make_images("hazel"))
    assert "8 examples added" in run_cli("merge", bundle_directory, get_state_path(second)).stdout
    classifier.undo()
    second.merge(get_state_path(classifier))
    assert "hazel" not in classifier.labels
    assert "hazel" in second.labels
    classifier.merge(get_state_path(second))
    assert "hazel" in classifier.labels


def test_later_change_applies_even_if_the_clock_went_back(classifier, monkeypatch):
    classifier.add("grape", make_images("grape"))
    monkeypatch.setattr("time.time_ns", lambda: 1)
    classifier.remove("grape")
    assert classifier.labels == list(LABELS)
