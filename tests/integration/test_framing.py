"""Whether an example is a crop or a whole frame stays with it through relabeling, merging, import and export."""

import shutil

import pytest

from cil.export import export
from cil.runtime import Classifier
from cil.runtime.errors import DataError
from cil.runtime.store.bundle import Bundle
from cil.runtime.store.state import State
from cil.trainer import train
from support.images import LABELS, make_image, make_images
from support.released_formats import FORMATS_DIRECTORY
from support.stores import get_state_path

EXPECTED_COUNTS = {"crop": 3, "frame": 4}


@pytest.fixture
def state_path(classifier):
    classifier.add("grape", make_image("grape", 0), [(0, 0, 20, 20), (4, 4, 28, 28)])
    classifier.add("grape", make_image("grape", 1), framing="crop")
    classifier.add("grape", make_images("grape", range(2, 6)))
    return get_state_path(classifier)


def test_contents_count_boxes_and_declared_crops_as_crops(classifier, state_path):
    counts = {info.label: (info.crop_examples, info.frame_examples) for info in classifier.contents().classes}
    assert counts == dict.fromkeys(LABELS, (0, 8)) | {"grape": (3, 4)}


def test_relabeled_example_keeps_its_framing(classifier, state_path):
    classifier.add("hazel", make_image("grape", 1))
    assert [example.framing for example in classifier.examples("hazel")] == ["crop"]


def test_framing_survives_a_merge(bundle_directory, state_path, tmp_path):
    other = State(Bundle(bundle_directory), tmp_path / "other.db")
    other.merge_state(state_path)
    assert other.read_catalog().framing_counts["grape"] == EXPECTED_COUNTS


@pytest.mark.slow
@pytest.mark.parametrize("state_name", ["bundle.state.db", "new.db"])
def test_framing_survives_an_import_and_an_export(run_directory, state_path, tmp_path, state_name):
    train(state_path, run_directory)
    export(run_directory, tmp_path / "updated", precisions=("int8",))
    with Classifier.load(tmp_path / "updated", tmp_path / state_name, "cpu") as updated:
        assert updated.model.catalog.framing_counts["grape"] == EXPECTED_COUNTS


def test_examples_of_format_3_have_no_framing(tmp_path):
    directory = shutil.copytree(FORMATS_DIRECTORY / "3", tmp_path / "copy")
    catalog = State(Bundle(directory / "bundle"), directory / "state.db").read_catalog()
    assert {framing for counts in catalog.framing_counts.values() for framing in counts} == {None}


def test_unknown_framing_is_refused(classifier):
    with pytest.raises(DataError, match="framing must be"):
        classifier.add("grape", make_images("grape"), framing="box")
