"""Two copies of one state, as on cloned disks, behave as separate devices when they merge."""

import shutil

import pytest

from cil.runtime import Classifier
from support.images import make_images
from support.stores import get_state_path


@pytest.fixture
def clone(classifier, bundle_directory, tmp_path):
    """A classifier on a copy of the state of `classifier`, taken after "grape" was added to it."""
    classifier.add("grape", make_images("grape", range(3)))
    path = shutil.copy(get_state_path(classifier), tmp_path / "clone.db")
    with Classifier.load(bundle_directory, path, "cpu") as clone:
        yield clone


def test_undo_of_the_other_copys_change_stays_local(classifier, clone):
    change_id = clone.add("hazel", make_images("hazel", range(3))).change
    classifier.merge(get_state_path(clone))
    classifier.undo(change_id)
    clone.merge(get_state_path(classifier))
    assert "hazel" in clone.labels
    assert "hazel" not in classifier.labels


def test_undo_of_a_change_from_before_the_copy_leaves_the_other_copy(classifier, clone):
    classifier.undo()
    clone.merge(get_state_path(classifier))
    classifier.merge(get_state_path(clone))
    assert "grape" in clone.labels
    assert "grape" not in classifier.labels


def test_undo_does_not_reach_the_other_copy_through_a_third_device(classifier, clone, bundle_directory, tmp_path):
    classifier.undo()
    with Classifier.load(bundle_directory, tmp_path / "third.db", "cpu") as third:
        third.merge(get_state_path(classifier))
        clone.merge(get_state_path(third))
    assert "grape" in clone.labels


def test_image_that_both_copies_add_survives_one_undo(classifier, clone):
    change_id = clone.add("hazel", make_images("hazel", range(3))).change
    classifier.merge(get_state_path(clone))
    classifier.add("hazel", make_images("hazel", range(3)))
    clone.undo(change_id)
    classifier.merge(get_state_path(clone))
    assert "hazel" in classifier.labels


def test_undo_of_a_copys_own_later_change_still_propagates(classifier, clone):
    clone.add("hazel", make_images("hazel", range(3)))
    classifier.merge(get_state_path(clone))
    clone.undo()
    classifier.merge(get_state_path(clone))
    assert "hazel" not in classifier.labels
